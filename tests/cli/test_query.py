import json
import sys

import numpy as np
import pytest

import pgmc
from pgmc.cli.evidence import parse_evidence

PIXELS = [[0.5, -1], [0.2, 0.1]]


@pytest.fixture
def run_query(run_command):
    def reject_constant(constant):
        raise AssertionError(f"{constant} is not JSON")

    def run_query(command_line, *extra_args):
        result = run_command(f"query {command_line} --json", *extra_args)
        assert result.status == 0, result.err
        return json.loads(result.out, parse_constant=reject_constant)

    return run_query


def compile_model(name):
    return pgmc.read(f"{name}.pgm").compile()


def assert_marginal(printed, marginal):
    assert list(printed) == list(map(str, marginal.states))
    np.testing.assert_allclose(np.moveaxis(np.array(list(printed.values())), 0, -1), marginal.probs)


@pytest.mark.parametrize(
    "name, texts, evidence",
    [
        ("garden", ["sky=sunny,cloudy"], {"sky": {"sunny", "cloudy"}}),
        ("garden", ["sky={sunny, cloudy}", "sky=cloudy,stormy"], {"sky": "cloudy"}),
        ("garden", ["wet=1", "wet=1.0"], {"wet": 1}),
        ("garden", [" sky = sunny "], {"sky": "sunny"}),
        ("odd", ["a=b=<=50K", "a=b=c"], {"a=b": "<=50K", "a": "b=c"}),
        ("odd", ["a=b=x,y"], {"a=b": "x,y"}),
        ("odd", ["`a=b`={z}"], {"a=b": "{z}"}),
        ("odd", ['a=b={"x,y",=}'], {"a=b": {"x,y", "="}}),
        ("grid", ["s=1,,?,-1"], {"s": [["1", None], [None, "-1"]]}),
        ("grid", ["pixel=[[1,2],[3,4]]"], {"pixel": [[1, 2], [3, 4]]}),
        ("grid", ["s[0,1]=1"], {"s[0,1]": "1"}),
        ("weather", ["x=walk"], {"x": ["walk"]}),
        ("weather", ["x=walk,,{shop,clean},"], {"x": ["walk", None, {"shop", "clean"}, None]}),
        ("weather", ["x=walk,", "x=,shop"], {"x": ["walk", "shop"]}),
    ],
)
def test_evidence_syntax(name, texts, evidence):
    assert parse_evidence(texts, pgmc.read(f"{name}.pgm").ir.definition) == evidence


@pytest.mark.parametrize(
    "command_line, message",
    [
        ("garden.pgm --given sky=suny", "did you mean 'sunny'"),
        ("garden.pgm --given skie=sunny", "did you mean 'sky'"),
        ("garden.pgm wat", "did you mean 'wet'"),
        ("garden.pgm --given sky=", "no value"),
        ("garden.pgm --given sky={sunny", "cannot read"),
        ("garden.pgm --given sky=" + "[" * 5000, "cannot read"),
        ("garden.pgm --given sky=sunny --given sky=cloudy", "impossible"),
        ("garden.pgm --do sky=sunny --given sky=cloudy", "probability 0"),
        ("garden.pgm --given sky=stormy --given hose=1 --json", "probability 0"),
        ("garden.pgm --steps 3", "temporal"),
        ("garden.pgm --filtered", "temporal"),
        ("grid.pgm", "pixel"),
        ("grid.pgm --given pixel=1,2,3", "4 values"),
        ("grid.pgm --given pixel=@absent.npy", "absent.npy"),
        ("grid.pgm --given pixel=1,2,3,4 --do s[0,0]=1", "directed"),
    ],
)
def test_invalid_evidence(run_command, command_line, message):
    result = run_command(f"query {command_line}")
    assert (result.status, result.out) == (1, "") and message in result.err


def test_npy_file_must_be_a_plain_array(run_command, run_query, directory):
    np.save("pixel.npy", PIXELS)
    printed = run_query("grid.pgm --given pixel=@pixel.npy")["marginals"]["s"]
    assert_marginal(printed, compile_model("grid").given(pixel=PIXELS).marginal("s"))
    np.save("objects.npy", np.array(PIXELS, object))
    (directory / "short.npy").write_bytes((directory / "pixel.npy").read_bytes()[:-9])
    (directory / "empty.npy").touch()
    for name in ("objects", "short", "empty"):
        result = run_command(f"query grid.pgm --given pixel=@{name}.npy")
        assert result.status == 1 and f"{name}.npy is not" in result.err


def test_evidence_file_intersects_with_given(run_command, run_query, directory):
    (directory / "e.evid").write_text("1 2 1")
    assert run_query("garden.pgm --evidence e.evid") == run_query("garden.pgm --given wet=1")
    assert run_command("query garden.pgm --evidence e.evid --given wet=0").status == 1


def test_every_query_matches_library(run_query):
    case = compile_model("garden").given(wet=1)
    output = run_query("garden.pgm --given wet=1 sky")
    assert output["log_evidence"] == pytest.approx(case.log_evidence())
    assert_marginal(output["marginals"]["sky"], case.marginal("sky"))
    intervened = compile_model("garden").do(hose=1).given(wet=1).marginal("sky")
    assert_marginal(
        run_query("garden.pgm --do hose=1 --given wet=1")["marginals"]["sky"], intervened
    )
    assert run_query("garden.pgm --given wet=1 --best")["best"]["states"] == case.best().states
    best = run_query("garden.pgm hose --given wet=1 --best")["best"]
    assert best["log_joint"] == pytest.approx(case.best("hose").log_joint)
    top = run_query("garden.pgm --given wet=1 --top 3")["top"]
    assert [item["states"] for item in top] == [item.states for item in case.top(3)]
    joint = run_query("garden.pgm hose,sky --given wet=1 --joint")["joint"]
    np.testing.assert_allclose(joint["probs"], case.joint("hose", "sky").probs)
    nats = run_query("garden.pgm sky --given wet=1 --information")["information"]
    assert nats == pytest.approx(case.information("sky"))


def test_temporal_queries(run_query, run_command):
    given, case = "--given x=walk,,clean", compile_model("weather").given(x=["walk", None, "clean"])
    assert_marginal(run_query(f"weather.pgm y {given}")["marginals"]["y"], case.marginal("y"))
    assert_marginal(
        run_query(f"weather.pgm y {given} --filtered")["marginals"]["y"], case.filtered("y")
    )
    assert_marginal(
        run_query(f"weather.pgm x {given} --forecast 2")["marginals"]["x"],
        case.forecast("x", steps=2),
    )
    step = run_query("weather.pgm y[1] --steps 3 --given x[0]=walk --given x[2]=clean")["marginals"]
    assert step["y[1]"]["rain"] == pytest.approx(case.marginal("y").probs[1, 0])
    assert run_query(f"weather.pgm y {given} --best")["best"]["states"] == {
        "y": ["sun", "rain", "rain"]
    }
    assert "\ny[2] " in run_command(f"query weather.pgm y {given}").out
    assert "\nx[+2] " in run_command(f"query weather.pgm x {given} --forecast 2").out


def test_one_step_of_temporal_array(run_command, directory):
    (directory / "m.pgm").write_text("time t; node b[t, 2]; for i in 0..1 { p(b[t,i]) = uniform; }")
    rows = run_command("query m.pgm b[1] --given b[1]=0,1 --given b[0,1]=1").out.splitlines()
    assert [row.split() for row in rows[1:3]] == [
        ["b[1,0]", "1.0000", "0.0000"],
        ["b[1,1]", "0.0000", "1.0000"],
    ]


@pytest.mark.parametrize("flags", ["--method bp", "--method gibbs --seed 1 --iterations 400"])
def test_approximate_result_is_labeled(run_query, run_command, flags):
    command_line = f"grid.pgm --given pixel=0.5,-1,0.2,0.1 {flags}"
    output, exact = run_query(command_line), compile_model("grid").given(pixel=PIXELS).marginal("s")
    np.testing.assert_allclose(output["marginals"]["s"]["1"], exact[1], atol=0.05)
    assert output["log_evidence"] is None and output["approximate"]["method"] in flags
    assert run_query(command_line) == output
    assert "approximate" in run_command(f"query {command_line}").err


def test_warnings_go_to_standard_error(run_command):
    result = run_command("query grid.pgm --given pixel=0.5,-1,0.2,0.1 --method bp --iterations 1")
    assert result.status == 0 and "warning" in result.err and "warning" not in result.out


def test_intractable_partition_function_is_null(run_command, run_query, directory):
    (directory / "dense.pgm").write_text(
        "node s[60]; for i in 0..59, j in 0..i-1 { clique <s[i], s[j]> energy = s[i]*s[j]/99; }"
    )
    output = run_query("dense.pgm --best --given s=" + "1," * 59)
    assert output["log_evidence"] is None and output["best"]["log_joint"] is None
    result = run_command("query dense.pgm --limit 1M")
    assert result.status == 1 and "--method bp" in result.err and "--limit SIZE" in result.err
    assert "with_limit" not in result.err and "method=" not in result.err


def test_text_has_bars_only_in_terminal(run_command, monkeypatch):
    assert run_command("query garden.pgm hose").out == "hose  p\n0     0.6400\n1     0.3600\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert run_command("query garden.pgm sky").out.splitlines()[1] == "sunny   0.6000  " + "█" * 18
    assert "'two\\nlines'" in run_command("query odd.pgm a").out


@pytest.mark.parametrize(
    "command_line, message",
    [
        ("garden.pgm sky --given wet=1,hose=0", "hose= needs a flag of its own"),
        ("garden.pgm sky --given wet=1 hose=0", "needs a --given"),
        ("grid.pgm --given pixel=@p.csv", "only from a .npy file"),
        ("weather.pgm --do y=sun", "pass --steps"),
    ],
)
def test_evidence_mistakes_are_named(run_command, command_line, message):
    result = run_command(f"query {command_line}")
    assert result.status == 1 and message in result.err


def test_array_file_needs_no_at_sign(run_command):
    np.save("p.npy", [[1.0, 0], [0, -2]])
    plain, marked = (run_command(f"query grid.pgm --given pixel={at}p.npy") for at in ("", "@"))
    assert plain.status == 0 and plain.out == marked.out


def test_bool_node_in_evidence_and_output(run_command, run_query, directory):
    text = "node a, b : bool; p(a) = [0.7, 0.3]; p(b | a) = [[0.9, 0.1], [0.2, 0.8]];"
    (directory / "m.pgm").write_text(text)
    for flag in ("--given a=True", "--given a=true", "--do a=TRUE", "--given a={True}"):
        marginal = run_query(f"m.pgm b {flag}")["marginals"]["b"]
        assert marginal == pytest.approx({"False": 0.2, "True": 0.8})
    assert run_query("m.pgm --given a=False --best")["best"]["states"]["b"] is False
    assert "b     True" in run_command("query m.pgm --given a=True --best").out


def test_node_name_with_brackets_is_not_an_element(run_command, directory):
    (directory / "m.pgm").write_text(
        "time t; node y[t], `z[0]`; p(y[t]) = uniform; p(`z[0]`) = uniform;"
    )
    assert "pass --steps" in run_command("query m.pgm z[0]").err
    assert "1     1.0000" in run_command("query m.pgm z[0] --steps 1 --given z[0]=1").out


def test_named_step_sets_sequence_length(run_command):
    assert "rain  0.5800" in run_command("query weather.pgm y[1]").out


def test_intervention_applies_at_every_step(run_command):
    result = run_command("query weather.pgm x --steps 3 --do y=sun --json")
    assert json.loads(result.out)["marginals"]["x"]["walk"] == pytest.approx([0.6] * 3)
