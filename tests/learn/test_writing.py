"""The fitted spec: its text, its states and its files."""

import json

import numpy as np
import pytest

import pgmc
from pgmc.cli import main
from pgmc_runtime import BadEvidence

PAIRS = {"a": ["x", "x", "x", "x", "y", "y"], "b": [0, 0, 0, 1, 1, 0]}


def get_text(fit):
    return fit.spec.ir.source.text


def write_and_read(fit, directory):
    """Return the model that is read back, after asserting that its params are identical."""
    fit.spec.write(directory / "fitted.pgm")
    model, before = pgmc.read(directory / "fitted.pgm").compile(), fit.spec.compile()
    assert model.nodes == before.nodes and model.params.keys() == before.params.keys()
    for name, value in model.params.items():
        np.testing.assert_array_equal(value, before.params[name])
    return model


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_only_values_are_rewritten(ending):
    template = """# Two nodes.
node a : {{x, y}};  node b;   # b is "#1"
fixed p(a) = [0.50, 0.50];
p(b | a) = {{
    y:   [{}];   # rare
    # the usual one
    x:   {{0: {}, 1: {}}};
}};
"""
    fit = pgmc.parse(template.format("0.1, 0.9", 0.3, 0.7).replace("\n", ending)).fit(PAIRS)
    assert get_text(fit) == template.format("0.5, 0.5", 0.75, 0.25).replace("\n", ending)


def test_reshaped_table_keeps_comments():
    fit = pgmc.parse("node a : {x, y}; node b;\np(b | a) = {\n  *: [0.5, 0.5]; # a guess\n};").fit(
        PAIRS
    )
    assert "{\n  # a guess\n  x: [0.75, 0.25];\n  y: [0.5, 0.5];\n};" in get_text(fit)


@pytest.mark.parametrize("end", ["", ";", " # no semicolon;", "; if 1 { assert not a _||_ b; }"])
def test_implied_tables_are_appended(end, tmp_path):
    fit = pgmc.parse("node b; node a : ...; edge a -> b" + end).fit(PAIRS)
    np.testing.assert_allclose(
        write_and_read(fit, tmp_path).params["p(b|a)"], [[0.75, 0.25], [0.5, 0.5]]
    )


@pytest.mark.parametrize(
    "text",
    [
        "node s[3]; for i in 0..1 { edge s[i] -> s[i+1]; }",
        "node s[3]; for i in 0..1 { edge s[i] -- s[i+1]; }",
        "node s[3]; for i in 0..1 { each p(s[i+1] | s[i]) = {0: [0.5, 0.5]; 1: [0.4, 0.6]}; }",
        "node s[3]; for j in 0..2 { p(s[j] | s[i] for i in 0..j-1) = ...; }",
        "node s[3]; edge s[0] -- s[1] -- s[2]; for Q in cliques { clique Q energy = ...; }",
        "node s[3]; param w = [0, 0, 0]; for i in 0..2 { clique <s[i]> energy = w[i] * s[i]; }",
    ],
)
def test_node_arrays_round_trip(text, tmp_path):
    rows = {"s": np.random.default_rng(0).integers(2, size=(60, 3))}
    fit = pgmc.parse(text).fit(rows)
    total = write_and_read(fit, tmp_path).given_rows(rows).log_evidence().sum()
    assert total == pytest.approx(fit.log_likelihood)
    assert fit.spec.fit(rows).log_likelihood == pytest.approx(total, abs=1e-3)


@pytest.mark.parametrize(
    "statement, shape",
    [
        ("for i in 0..1 { edge z -> x[i]; }", (2, 3)),
        ("for i in 0..1 { p(x[i] | z) = ...; }", (3,)),
        ("for i in 0..1 { each p(x[i] | z) = ...; }", (2, 3)),
    ],
)
def test_open_real_node_gets_normal(statement, shape, tmp_path):
    x, z = np.random.default_rng(0).normal(size=(9, 2)), ["a", "b", "c"] * 3
    fit = pgmc.parse(f"node z : ...; node x[2] : real; {statement}").fit({"x": x, "z": z})
    means = x.reshape(3, 3, 2).mean(axis=0).T
    np.testing.assert_allclose(
        write_and_read(fit, tmp_path).params["x_mean"], means if shape[1:] else means.mean(axis=0)
    )


def test_table_with_real_input_raises_spec_error():
    with pytest.raises(pgmc.SpecError, match="bernoulli"):
        pgmc.parse("input u : real; node a; edge u -> a;").fit({"u": [1.0], "a": [1]})


@pytest.mark.parametrize(
    "cells, states",
    [
        ("10 9 -1", (-1, 9, 10)),
        ("0.5 10 2", (0.5, 2, 10)),
        ("007 7", ("007", "7")),
        ("1 1.0", ("1", "1.0")),
        ("b B 2", ("2", "B", "b")),
    ],
)
def test_states_from_a_file(cells, states, tmp_path):
    (tmp_path / "d.csv").write_text("a,b\n" + "".join(f"{c},{c}\n" for c in cells.split()))
    model = write_and_read(pgmc.parse("node a, b : ...;").fit(tmp_path / "d.csv"), tmp_path)
    assert model.nodes == {"a": states, "b": states}
    np.testing.assert_allclose(model.marginal("a").probs, 1 / len(states))


@pytest.mark.parametrize(
    "values, states",
    [
        ([2.0, float("nan"), 1.0], (1, 2)),
        ([True, False, None], (False, True)),
        ([1, "1", "a"], ("1", "a")),
        (np.array(["b", "a"]), ("a", "b")),
    ],
)
def test_states_from_values(values, states, tmp_path):
    assert (
        write_and_read(pgmc.parse("node a : ...;").fit({"a": values}), tmp_path).nodes["a"]
        == states
    )


def test_rare_values_map_to_else_state(tmp_path):
    spec = pgmc.parse('domain d = ... else "?"; node a, b : d;')
    data = {"a": ["z", "?", "y"], "b": ["z", "?", "x"]}
    assert write_and_read(spec.fit(data, min_count=2), tmp_path).nodes["a"] == ("z", "?")
    assert write_and_read(spec.fit(data, min_count=9), tmp_path).nodes["a"] == ("?",)


def test_notes_report_suspicious_states():
    notes = pgmc.parse("node a : ...;").fit({"a": ["Red", "red", "?"]}).notes
    assert len(notes) == 2 and "'Red' and 'red'" in notes[0] and "--missing" in notes[1]
    (note,) = pgmc.parse("node a : ... else other;").fit({"a": ["Red", "red", "?"]}).notes
    assert "a=other" in note


def test_latent_node_requires_declared_states():
    with pytest.raises(BadEvidence, match="states of z"):
        pgmc.parse("node z : ...; node a; edge z -> a;").fit({"a": [0]})


@pytest.mark.parametrize("extra", [0, 2100])
def test_special_characters_in_states_and_features(extra, tmp_path):
    words = ["a\nb", "a\rb", "a\r\nb", '"', ",", " x ", "", "\ufeff", "1", "else", "*", "#", "é"]
    words += [f"w{number}" for number in range(extra)]
    rows = {"w": words, "f": [[word] for word in words], "y": [0, 1] * len(words)}
    rows["y"] = rows["y"][: len(words)]
    text = """node w : ... else other; node y; input f : features; param v[f, y] = ...;
        clique <y> energy = v[f, y];"""
    fit = pgmc.parse(text).fit(rows, l2=1)
    model = write_and_read(fit, tmp_path)
    assert model.nodes["w"] == (*sorted(words), "other")
    assert model.given_rows(rows).log_evidence().sum() == pytest.approx(fit.log_likelihood)
    assert len(get_text(fit)) < 2000 and len(list(tmp_path.iterdir())) == (5 if extra else 1)


def test_vocabulary_grows_and_may_be_empty(tmp_path):
    text = "node y; input f : features; param w[f] = {}; clique <y> energy = -w[f] * y;"
    rows = {"f": [["a"], ["a", "b"]], "y": [1, 1]}
    for written, count, size in (("...", 3, 0), ("...", 2, 1), ('{"c": 1}', 1, 3)):
        fit = pgmc.parse(text.format(written)).fit(rows, l2=1, min_count=count)
        assert write_and_read(fit, tmp_path).params["w"].shape == (size,)


def test_const_overrides_are_kept(tmp_path):
    spec = pgmc.parse("const K = 2; node a : 1..K; node b : ...;", const={"K": 3})
    assert write_and_read(spec.fit({"a": [1, 3], "b": ["x", "y"]}), tmp_path).nodes["a"] == (
        1,
        2,
        3,
    )


def test_command_fits_model_in_another_format(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pgmc.parse("node a, b : {x, y}; p(a) = uniform; p(b | a) = uniform;").write("m.bif")
    (tmp_path / "d.csv").write_text("id,a,b\n1,x,x\n2,x,?\n3,x,y\n4,y,y\n")
    common = ["fit", "m.bif", "d.csv", "--missing", "?", "--ignore", "id", "-o"]
    assert not main([*common, "f.pgm", "--json"])
    assert json.loads(capsys.readouterr().out)["stopped"] == "converged"
    assert not main([*common, "f.net"])
    assert "AIC" in capsys.readouterr().out
    for name in ("f.pgm", "f.net"):
        np.testing.assert_allclose(pgmc.read(name).compile().marginal("a").probs, [0.75, 0.25])
    assert main([*common, "f.txt"]) == main([*common, "no/f.pgm"]) == main([*common, "d.csv"]) == 1


@pytest.mark.parametrize("name", ["data.pgm", "link.bif"])
def test_fitted_spec_does_not_replace_data_file(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (data := tmp_path / "data.pgm").write_text("a,b\n0,1\n1,1\n")
    (tmp_path / "link.bif").symlink_to(data)
    spec = pgmc.parse("node a, b;").fit("data.pgm").spec.fit({"a": [0], "b": [1]}).spec
    monkeypatch.chdir(tmp_path.parent)
    with pytest.raises(FileExistsError):
        spec.write(tmp_path / name)
    assert data.read_text() == "a,b\n0,1\n1,1\n"


def test_side_file_does_not_replace_data_file(tmp_path):
    text = "a\n" + "".join(f"w{i}\n" for i in range(300))
    (data := tmp_path / "model.a.csv").write_text(text)
    model = write_and_read(pgmc.parse("node a : ...;").fit(data), tmp_path)
    assert data.read_text() == text and len(model.nodes["a"]) == 300
