"""Files from pyAgrum are read correctly or rejected, and files for it load or have a note."""

import re

import numpy as np
import pytest

import pgmc

pyagrum = pytest.importorskip("pyagrum")


def save_network(structure, path):
    pyagrum.initRandom(1)
    network = pyagrum.fastBN(structure)
    pyagrum.saveBN(network, str(path))
    return network


def assert_same_cpts(path, network):
    definition = pgmc.read(path).ir.definition
    for template, param in zip(definition.templates, definition.params, strict=True):
        cpt = network.cpt(template.scope[-1].node)
        axes = [cpt.names[::-1].index(ref.node) for ref in template.scope]
        np.testing.assert_allclose(cpt.toarray().transpose(axes), param.value, atol=1e-5)


@pytest.mark.parametrize("suffix", ["xdsl", "bif", "net", "bifxml"])
def test_cpts_match_pyagrum(suffix, tmp_path):
    path = tmp_path / f"m.{suffix}"
    assert_same_cpts(path, save_network("z[4]->c<-b[3]; a->c; b->d<-a; c->d", path))


@pytest.mark.parametrize("signature", ["<!--.*?-->", "<extensions>.*</extensions>"])
def test_either_xdsl_signature_is_enough(signature, tmp_path):
    network = save_network("a->c<-b[3]", path := tmp_path / "m.xdsl")
    path.write_text(re.sub(signature, "", path.read_text(), flags=re.DOTALL))
    assert_same_cpts(path, network)


def test_xdsl_from_unverified_version_is_rejected(tmp_path):
    save_network("a->c<-b", path := tmp_path / "m.xdsl")
    path.write_text(re.sub(r"aGrUM [\d.]+", "aGrUM 99.0", path.read_text()))
    with pytest.raises(pgmc.SpecError, match="pyAgrum"):
        pgmc.read(path)


def test_uai_is_rejected_only_if_order_matters(tmp_path):
    network = save_network("a->b[3]->c", path := tmp_path / "chain.uai")
    actual = pgmc.read(path).ir.definition.params[1].value
    np.testing.assert_allclose(actual, network.cpt("b").toarray(), atol=1e-5)
    save_network("a->c<-b", tmp_path / "bayes.uai")
    pyagrum.saveMRF(pyagrum.fastMRF("a--b"), str(tmp_path / "markov.uai"))
    for name in ("bayes.uai", "markov.uai"):
        with pytest.raises(pgmc.SpecError, match="pyAgrum"):
            pgmc.read(tmp_path / name)


@pytest.mark.parametrize("suffix", ["net", "bif"])
@pytest.mark.parametrize("is_state", [False, True])
@pytest.mark.parametrize(
    "text", ["a", "data", "experience", "table", "a b", "été", 'a"b', "a.b", "1a", "7", "s[0]"]
)
def test_name_loads_in_pyagrum_or_has_a_note(text, is_state, suffix, tmp_path):
    name, state = ("n", text) if is_state else (text, "u")
    spec = pgmc.parse(f"node `{name}` : {{'{state}', v}}; p(`{name}`) = uniform;")
    notes = spec.write(path := tmp_path / f"m.{suffix}")
    try:
        network = pyagrum.loadBN(str(path))
        is_loaded = network.variable(0).labels() == (state, "v")
    except pyagrum.GumException:
        is_loaded = False
    assert is_loaded != any("pyAgrum" in note for note in notes)
