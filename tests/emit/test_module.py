"""The source of generated modules: its imports, its size and its readability."""

import inspect
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from oracle import RandomModel
from runtime.examples import EXAMPLES

import pgmc
from pgmc.emit import load
from pgmc.learn import Options
from pgmc_runtime import INTERFACE

GARDEN = """
node sky : {sunny, stormy};
node hose, wet;
p(sky) = [0.7, 0.3];
p(hose | sky) = [[0.5, 0.5], [1, 0]];
p(wet | sky, hose) = {sunny, 0: [0.9, 0.1]; else: [0.2, 0.8]};
query sky, hose | wet;
"""
WET = 0.7 * 0.45 + 0.3 * 0.8


def run_python(directory, code, **environment):
    process = subprocess.run(
        [sys.executable, "-c", code],
        cwd=directory,
        env=os.environ | environment,
        capture_output=True,
    )
    assert process.returncode == 0, process.stderr.decode()
    return process.stdout


def test_repeated_declared_query_does_not_import_the_engine(tmp_path):
    (tmp_path / "garden.py").write_text(pgmc.parse(GARDEN).source())
    code = """if True:
        import sys
        from garden import model
        for _ in range(5):
            stormy = model.given(wet=1).marginal("sky")["stormy"]
        print(stormy, model.given(hose=1).marginal("wet")[1])
        assert sys.modules.keys().isdisjoint(["pgmc", "pgmc_engine"])
    """
    probabilities = [*map(float, run_python(tmp_path, code).split())]
    np.testing.assert_allclose(probabilities, [0.24 / WET, 0.8])


def test_emitted_marginals_function_is_what_runs():
    source = pgmc.parse(GARDEN).source()
    tampered = source.replace("return totals, posteriors", "raise LookupError")
    for evidence in ({"wet": 1}, {"sky": "sunny"}):
        with pytest.raises(LookupError):
            load(tampered, "garden").given(evidence).marginal("hose")


def test_build_is_deterministic(tmp_path):
    (tmp_path / "m.pgm").write_text(RandomModel(1, nodes=7).text + "query n0 | n1, n2;")
    code = "import pgmc; print(pgmc.read('m.pgm').source(standalone=True))"
    assert len({run_python(tmp_path, code, PYTHONHASHSEED=seed) for seed in "12"}) == 1


def test_standalone_module_names_the_required_python_version(monkeypatch):
    source = pgmc.parse(GARDEN).source(standalone=True)
    monkeypatch.setattr(sys, "version_info", (3, 14, 0))
    with pytest.raises(ImportError, match="needs Python 3.15"):
        load(source, "garden")


def test_other_runtime_interface_is_rejected():
    source = pgmc.parse(GARDEN).source().replace(f"interface({INTERFACE},", "interface(77,")
    with pytest.raises(ImportError, match=f"interface 77.*interface {INTERFACE}"):
        load(source, "garden")


def test_large_table_is_packed_and_a_long_loop_stays_a_loop(build):
    table = np.random.default_rng(0).dirichlet(np.ones(60), 60)
    text = f"""
        node c[4000] : 0..59; p(c[0]) = uniform;
        for i in 1..3999 {{ p(c[i] | c[i-1]) = {table.tolist()}; }}
    """
    spec = pgmc.parse(text)
    assert len(spec.source()) < 60_000
    model = pickle.loads(pickle.dumps(build(text)))
    assert np.array_equal(model.params["p(c[i]|c[i-1])"], spec.ir.definition.params[1].value)
    np.testing.assert_allclose(model.given({"c[0]": 3}).marginal("c[2]").probs, (table @ table)[3])


@pytest.mark.parametrize("standalone", [False, True])
def test_module_passes_ruff(tmp_path, standalone):
    pytest.importorskip("ruff")
    text = GARDEN + "param k = 2; node z; clique <z, wet> energy = k * z * wet;"
    (tmp_path / "garden.py").write_text(pgmc.parse(text).source(standalone=standalone))
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "garden.py"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout


@pytest.mark.parametrize("minimal", [False, True])
@pytest.mark.parametrize("name", ["mixture", "crf", "noisy_max_params_11", "grid_with_inputs"])
def test_module_has_no_undefined_or_redefined_name(name, minimal):
    pytest.importorskip("ruff")
    source = pgmc.parse(EXAMPLES[name].text).source(minimal=minimal)
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--ignore-noqa"]
    command += ["--select", "F811,F821", "--target-version", "py315", "-"]
    process = subprocess.run(command, input=source, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout


def test_formula_is_readable():
    source = pgmc.parse("""
        node rain, wet; param bias = -2, weight = 4; p(rain) = bernoulli(0.7);
        p(wet | rain) = bernoulli(sigmoid(bias + weight * rain));
    """).source()
    assert "P_RAIN = np.array([0.3, 0.7])\n" in source
    assert "def log_p_wet(rain, wet, bias, weight):\n    term = bias + weight * rain\n" in source
    assert "rain, wet = index_states(2, 2)\n" in source
    assert "def eliminate(contract, p_rain, p_wet):\n" in source


def test_formula_has_a_comment_in_spec_notation():
    source = pgmc.parse("""
        node sky : {sunny, stormy}; node s : {-1, 1}; node x : real; param k = 2;
        p(sky) = uniform; p(s) = uniform; p(x | s) = normal(k * s, 1);
        clique <sky, s> energy = 3 if sky == "stormy" else -s;
    """).source()
    assert "# p(x|s) = normal(k * s, 1)\n" in source
    assert "# clique<sky,s> energy = 3 if (sky == 'stormy') else (-s)\n" in source


def test_fit_signature_has_the_defaults_of_its_options():
    parameters = inspect.signature(pgmc.Spec.fit).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    assert defaults and Options(**defaults) == Options()
