"""How the kinds of build differ: what they import and run, and how they pickle and fail."""

import copy
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from runtime.examples import EXAMPLES

import pgmc
from pgmc.emit import load
from pgmc_runtime.dispatcher import Dispatcher

STATIC, TEMPORAL = EXAMPLES["mixture"], EXAMPLES["crf"]
COPY_FUNCTIONS = (copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value)))
BASIC_QUERIES = {
    "marginals": lambda model, rows: model.given(rows[0]).marginals(),
    "log_evidence": lambda model, rows: model.given(rows[0]).log_evidence(),
    "best": lambda model, rows: model.given(rows[0]).best(),
    "sample": lambda model, rows: model.given(rows[0]).sample(2, seed=0),
    "batch": lambda model, rows: model.given_rows(rows).marginals(),
}


def run_python(directory, code):
    command = [sys.executable, "-c", code]
    process = subprocess.run(command, cwd=directory, env=os.environ, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize("query", BASIC_QUERIES)
@pytest.mark.parametrize("example", [STATIC, TEMPORAL], ids=["static", "temporal"])
def test_emitted_elimination_is_what_runs(example, query):
    source = pgmc.parse(example.text).source()
    assert "= contract(" in source
    model = load(source.replace("= contract(", "= 1 // 0 + contract("), "tampered")
    with pytest.raises(ZeroDivisionError):
        BASIC_QUERIES[query](model, example.rows)


def test_emitted_formula_is_what_runs_in_the_engine_too():
    text = "node a, b; param k = 2; clique <a, b> psi = k + 1234 * a * b;"
    model = load(pgmc.parse(text).source().replace("1234", "4"), "tampered")
    assert model.marginal("a")[1] == pytest.approx(8 / 12)
    assert model.joint("a", "b")[1, 1] == pytest.approx(6 / 12)


def test_basic_queries_import_neither_the_engine_nor_the_compiler(tmp_path):
    for name, example in (("static", STATIC), ("temporal", TEMPORAL)):
        (tmp_path / f"{name}.py").write_text(pgmc.parse(example.text).source())
    code = f"""if True:
        import sys, static, temporal
        for model, rows in ((static.model, {STATIC.rows}), (temporal.model, {TEMPORAL.rows})):
            for case in (model.given(rows[0]), model.with_params(model.params).given_rows(rows)):
                case.marginals(), case.best(), case.sample(2, seed=0), case.log_weight()
        temporal.model.given(rows[0]).filtered("y")
        print(*sorted({{name.split(".")[0] for name in sys.modules if name.startswith("pgmc")}}))
    """
    assert run_python(tmp_path, code).split() == ["pgmc_runtime"]


def test_runtime_does_not_import_numpy_random(tmp_path):
    code = "import sys, pgmc_runtime; print('numpy.random' in sys.modules)"
    assert run_python(tmp_path, code).strip() == "False"


@pytest.mark.parametrize("name", ["grid_with_inputs", "crf"])
def test_best_computes_log_z_only_when_log_joint_is_read(name, target, monkeypatch):
    example, kinds, solve = EXAMPLES[name], [], Dispatcher.solve

    def record_kind(self, query, evidence):
        kinds.append(query.kind)
        return solve(self, query, evidence)

    monkeypatch.setattr(Dispatcher, "solve", record_kind)
    best = pgmc.parse(example.text).compile(target).given(example.rows[0]).best()
    assert best.states and best.log_weight and kinds == ["best"]
    assert best.log_joint == best.log_joint < 0 and kinds == ["best", "weight"]


@pytest.mark.parametrize("name", ["mixture", "crf", "noisy_or_params_3"])
def test_models_cases_and_results_can_be_copied(load_module, name):
    example = EXAMPLES[name]
    model, (node, *_) = load_module(example.text).model.with_params(example.params), example.nodes
    case, batch = model.given(example.rows[0]), model.given_rows(example.rows)
    for duplicate in COPY_FUNCTIONS:
        expected = pytest.approx(batch.log_evidence())
        assert duplicate(model).given_rows(example.rows).log_evidence() == expected
        assert duplicate(batch).log_evidence() == expected
        assert duplicate(case).log_evidence() == pytest.approx(case.log_evidence())
        for subject in (case, batch):
            for result in (
                subject.marginal(node),
                subject.marginals(),
                subject.best(),
                subject.sample(2),
            ):
                assert repr(duplicate(result)) == repr(result)
        assert duplicate(case.best()).log_joint == pytest.approx(case.best().log_joint)


@pytest.mark.parametrize("kind", ["default", "minimal", "standalone"])
def test_pickle_loads_in_another_process(tmp_path, kind):
    """A default build's pickle needs pgmc but not the module; the others need the module alone."""
    names, options = (
        ["mixture", "crf", "noisy_or_params_3"],
        {kind: True} if kind != "default" else {},
    )
    names = names[: 1 if kind == "standalone" else None]
    prelude = "import pickle, sys\n"
    if options:
        prelude += "sys.modules.update(pgmc=None, pgmc_runtime=None, pgmc_engine=None)\n"
    dump, query, expected = prelude, prelude, []
    for name in names:
        (tmp_path / f"{name}.py").write_text(pgmc.parse(EXAMPLES[name].text).source(**options))
        row = EXAMPLES[name].rows[0]
        dump += f"import {name}; pickle.dump({name}.model, open('{name}.pickle', 'wb'))\n"
        query += f"model = pickle.loads(pickle.dumps(pickle.load(open('{name}.pickle', 'rb'))))\n"
        query += f"for _ in range(4): print(model.given({row}).log_evidence())\n"
        expected += [EXAMPLES[name].make_reference(row).log_evidence] * 4
    run_python(tmp_path, dump)
    for name in () if options else names:
        (tmp_path / f"{name}.py").unlink()
    np.testing.assert_allclose(
        [*map(float, run_python(tmp_path, query).split())], expected, atol=1e-9
    )


@pytest.mark.parametrize("build_kind", ["numpy", "runtime_only", "minimal", "standalone"])
def test_engine_queries_run_or_name_the_standalone_build(load_module, build_kind):
    model = load_module("node a, b; p(a) = [0.4, 0.6]; p(b | a) = [[1, 0], [0.5, 0.5]];").model
    queries = {
        0.3: lambda: model.joint("a", "b")[1, 1],
        0.4: lambda: np.exp(model.top(2)[0].log_joint),
        0.5: lambda: model.do(a=1).marginal("b")[1],
        0.6: lambda: model.marginal("a", method="bp")[1],
        0.7: lambda: np.exp(model.best("b").log_joint),
    }
    for expected, query in queries.items():
        if build_kind in ("runtime_only", "minimal"):
            with pytest.raises(Exception, match="--standalone") as error:
                query()
            assert "ModelError" in [base.__name__ for base in error.type.__mro__]
        else:
            assert query() == pytest.approx(expected)


def test_names_and_states_stay_text(load_module):
    names = ["x\nraise SystemExit", '"""', "'''", "{{ 1/0 }}", "ﬁ", "fi", "a b", "a_b", "²", "\\"]
    names += ["\u2028", "\\N{", "\r", "np", "check", "lambda", "message", "m0", "Model", "run"]
    first, *quoted = [f"`{name.encode('unicode_escape').decode()}`" for name in names]
    links = [
        f'p({b} | {a}) = [1 - k, k] if {a} == "\\\\" else [1, 0];'
        for a, b in zip([first, *quoted], quoted)
    ]
    module = load_module(f"""
        node {first}, {", ".join(quoted)} : {{"');\\nraise SystemExit #\\"\\"\\"", "\\\\"}};
        param k = 0.5; p({first}) = [0, 1]; {" ".join(links)} query {quoted[0]} | {first};
    """)
    assert list(module.model.nodes) == names
    probs = [marginal["\\"] for marginal in module.model.marginals().values()]
    np.testing.assert_allclose(probs, 0.5 ** np.arange(len(names)))
    assert module.model.given({names[0]: "\\"}).marginal(names[1])["\\"] == pytest.approx(0.5)
    assert all(text in module.__doc__ for text in ("{{ 1/0 }}", '"""', "raise SystemExit #"))


@pytest.mark.parametrize(
    "name", ["states", "value", "mean", "sd", "density", "causes", "level", "Normal"]
)
def test_node_may_have_the_name_of_a_generated_variable(name):
    model = pgmc.parse(f"""
        node {name}, y; node x : real; param q = 0.5; p({name}) = bernoulli(q);
        p(y | {name}) = noisy_or({name}: q); p(x | {name}) = normal(q * {name}, q + {name});
    """).compile()
    assert model.marginal("y")[1] == model.marginal("x").mean == pytest.approx(0.25)


def test_standalone_traceback_shows_the_embedded_source(tmp_path):
    (tmp_path / "built.py").write_text(pgmc.parse(STATIC.text).source(standalone=True))
    code = """if True:
        import traceback, built
        try:
            built.model.steps(3)
        except built.BadEvidence:
            print(traceback.format_exc())
    """
    output = run_python(tmp_path, code)
    assert "pgmc_runtime/case.py" in output and "raise BadEvidence(" in output


def test_minimal_module_is_ordinary_code():
    source = pgmc.parse(STATIC.text).source(minimal=True)
    assert not [
        text for text in ("exec(", "meta_path", "from pgmc_", "import pgmc") if text in source
    ]
