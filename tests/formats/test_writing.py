import gzip
import io
import json
import os
import subprocess
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pgmc
from pgmc import formats
from pgmc.cli import main
from pgmc.formats import write_model
from pgmc.formats.network import make_table_name
from pgmc.ir import IR
from pgmc_engine.definition import Definition, FactorTemplate, Ref, Table
from pgmc_engine.factors.values import compute_log_table
from pgmc_engine.variables import VariableIndex
from pgmc_runtime.nodes import Domain, Node, Param

NAMED_FORMATS = ["pgm", "bif", "net", "xdsl", "xml"]
SPECIAL_NAMES = [
    "a b",
    " a",
    "a,b",
    "(0,1]",
    "s[0]",
    "é",
    "色泽",
    "None",
    "1",
    "01",
    "1.50",
    "else",
]
SPECIAL_NAMES += ["if", "node", "table", "p", "a|b", "//", "%", "<&>", "a;", "{}", "\\", "`", "'"]
SPECIAL_NAMES += ["*", "#", "inf", "bool", "data"]


def make_network(domains, seed):
    """Random tables, with repeated rows and zeros, over nodes with these states."""
    rng, name_counts = np.random.default_rng(seed), Counter()
    nodes = [Node(name, Domain(tuple(states))) for name, states in domains.items()]
    order = [nodes[k] for k in rng.permutation(len(nodes))]
    params, templates = [], []
    for rank, child in enumerate(order):
        scope = [*(order[k] for k in rng.permutation(rank)[: rng.integers(4)]), child]
        rows = np.vstack([rng.dirichlet([0.1] * child.size, 3), np.eye(child.size)[:1]])
        table = rows[rng.integers(4, size=[node.size for node in scope[:-1]])]
        name = make_table_name("p", [node.name for node in scope], name_counts)
        params.append(Param(name, table, tuple(node.domain for node in scope), "p"))
        templates.append(
            FactorTemplate(name, "p", tuple(Ref(node.name) for node in scope), Table(name))
        )
    return IR("random", Definition(tuple(nodes), tuple(params), tuple(templates)))


def compute_joint(ir):
    """Each variable's states, and the product of all factors, with an axis for each variable."""
    variable_index = VariableIndex(ir.definition)
    values = {param.name: param.value for param in ir.definition.params}
    total, axes = np.ones(variable_index.sizes), list(range(variable_index.count))
    for template in ir.definition.templates:
        tables = np.exp(compute_log_table(template, variable_index, values))[..., 0]
        for instance, scope in enumerate(variable_index.get_scopes(template).tolist()):
            total = np.einsum(total, axes, tables[..., instance % tables.shape[-1]], scope, axes)
    return {
        variable_index.get_name(v): list(map(str, variable_index.get_node(v).states)) for v in axes
    }, total


def assert_same_distribution(actual, expected, by_name=True):
    (actual_states, actual_total), (states, total) = compute_joint(actual), compute_joint(expected)
    if by_name:
        assert {n: sorted(s) for n, s in actual_states.items()} == {
            n: sorted(s) for n, s in states.items()
        }
        actual_total = actual_total.transpose([list(actual_states).index(name) for name in states])
        orders = [[actual_states[name].index(s) for s in labels] for name, labels in states.items()]
        actual_total = actual_total[np.ix_(*orders)]
    np.testing.assert_allclose(actual_total, total, rtol=1e-12)


def write_and_read(ir, path):
    notes = write_model(ir, path)
    return pgmc.read(path).ir, notes


def draw_models(texts):
    numbers = st.lists(st.integers(-3, 3) | st.just(2.5), min_size=1, max_size=3, unique=True)
    states = st.lists(texts, min_size=1, max_size=3, unique=True) | numbers
    domains = st.dictionaries(texts, states, min_size=1, max_size=5)
    return st.builds(make_network, domains, st.integers(0, 99))


fast_settings = settings(max_examples=40, deadline=None, derandomize=True, database=None)


@pytest.mark.parametrize("suffix", NAMED_FORMATS)
@fast_settings
@given(ir=draw_models(st.sampled_from(SPECIAL_NAMES)))
def test_special_names_and_values_round_trip(suffix, ir, tmp_path_factory):
    actual, _ = write_and_read(ir, tmp_path_factory.getbasetemp() / f"special.{suffix}")
    assert_same_distribution(actual, ir)
    values = {param.name: param.value.tolist() for param in actual.definition.params}
    assert values == {param.name: param.value.tolist() for param in ir.definition.params}


@pytest.mark.parametrize("suffix", [*NAMED_FORMATS, "uai"])
@fast_settings
@given(
    ir=draw_models(
        st.text(st.characters() | st.sampled_from("\"'\n\r\t \0_x"), min_size=1, max_size=3)
    )
)
def test_any_name_is_kept_or_has_a_note(suffix, ir, tmp_path_factory):
    actual, notes = write_and_read(ir, tmp_path_factory.getbasetemp() / f"any.{suffix}")
    states = compute_joint(actual)[0]
    for name, labels in compute_joint(ir)[0].items():
        assert states.get(name) == labels or any(repr(name) in note for note in notes)
    if suffix != "xdsl":  # which lists parents first
        assert_same_distribution(actual, ir, by_name=False)


def test_renamed_name_does_not_collide(tmp_path):
    ir = make_network({"a b": ["0", "x0"], "a_b": ["u", "v"]}, 0)
    assert write_model(ir, tmp_path / "m.xdsl") == [
        "renamed the node 'a b' to 'a_b_2'",
        "renamed states of 'a b': '0' to 'x0_2'",
    ]


LOOPS = """
    node cause[3], sign[2]; node level : {low, mid, high}; node n : 0..3;
    param w = 0.7;
    for i in 0..2 { each p(cause[i]) = [0.8, 0.2]; }
    for j in 0..1 { p(sign[j] | cause[i] for i in 0..2) =
        noisy_or(cause[i]: w / (1 + i + j) for i in 0..2); }
    p(n | cause[i] for i in 0..2) = exactly(sum(cause[i] for i in 0..2));
    p(level | sign[0], sign[1]) = noisy_max(
        sign[0]: [[1, 0, 0], [0.2, 0.3, 0.5]], sign[1]: [[0.9, 0.1, 0], [0.1, 0.8, 0.1]]);
"""
MRF = """
    node s[3] : {-1, 1}; node a, b;
    p(a | s[0]) = bernoulli(sigmoid(s[0]));
    for i in 0..1 { clique <s[i], s[i+1]> energy = 40 * s[i] * s[i+1] + i; }
    clique <s[0], s[1], s[2], b> psi = {1, 1, 1, 1: 0; else: 2};
    clique <b> psi = [1, 3]; clique <b> psi = [2, 5];
"""


@pytest.mark.parametrize(
    ("text", "suffix"), [*((LOOPS, s) for s in [*NAMED_FORMATS, "uai"]), (MRF, "uai"), (MRF, "pgm")]
)
def test_arrays_loops_and_formulas_are_unrolled(text, suffix, tmp_path):
    ir = replace(pgmc.parse(text).ir, source=None)
    assert_same_distribution(
        write_and_read(ir, tmp_path / f"m.{suffix}.gz")[0], ir, by_name=suffix != "uai"
    )


@pytest.mark.parametrize("suffix", [*NAMED_FORMATS, "uai"])
def test_noisy_max_node_round_trips(suffix, load_sample, read_content, tmp_path):
    ir = read_content("gates.xdsl", load_sample("gates.xdsl"))
    actual, _ = write_and_read(ir, tmp_path / f"m.{suffix}")
    assert_same_distribution(actual, ir, by_name=suffix != "uai")
    assert isinstance(actual.definition.templates[-1].body, Table) == (
        suffix not in ("pgm", "xdsl")
    )


def make_noisy_or(count):
    return pgmc.parse(f"""
        node c[{count}], e, sign; for i in 0..{count - 1} {{ p(c[i]) = [0.9, 0.1]; }}
        p(e | c[i] for i in 0..{count - 1}) = noisy_or(c[i]: (i + 1) / 200 for i in 0..{count - 1});
        p(sign | e) = [[0.8, 0.2], [0.1, 0.9]];""").ir


def test_wide_noisy_or_is_not_expanded_in_xdsl(tmp_path):
    actual, notes = write_and_read(make_noisy_or(13), tmp_path / "m.xdsl")
    assert "listed the states of 'e' strongest first" in notes
    assert_same_distribution(actual, make_noisy_or(13))
    assert len(write_and_read(make_noisy_or(100), tmp_path / "m.xdsl")[0].definition.nodes) == 102
    with pytest.raises(pgmc.SpecError, match="full table"):
        write_model(make_noisy_or(100), tmp_path / "m.bif")


@pytest.mark.parametrize(
    ("text", "suffix", "message"),
    [
        (
            "time t; node y[t]; p(y[t]) = [0.5, 0.5];",
            "bif",
            "BIF cannot represent temporal nodes: y",
        ),
        ("input u : real; node a; clique <a> energy = u * a;", "uai", "cannot represent inputs: u"),
        ("node x : real; p(x) = normal(0, 1);", "net", "cannot represent real or count nodes: x"),
        ("node a, b; edge a -> b;", "xdsl", "cannot represent open tables: p"),
        ("node a : ...;", "xml", "cannot represent open domains: a"),
        ("node a; clique <a> psi = [1, 2];", "bif", "cannot represent potentials: clique<a>"),
        ("node a; clique <a> energy = 5000 * a;", "uai", "outside float64"),
    ],
)
def test_unsupported_feature_is_rejected(text, suffix, message, tmp_path):
    path = tmp_path / f"m.{suffix}"
    path.write_text("existing")
    with pytest.raises(pgmc.SpecError, match=message):
        write_model(pgmc.parse(text).ir, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["existing"]


def test_oversized_file_is_not_written(monkeypatch, tmp_path):
    monkeypatch.setattr(formats, "MAX_FILE_BYTES", 50)
    with pytest.raises(pgmc.SpecError, match="limit"):
        write_model(make_network({"a": "xy", "b": "xy"}, 0), tmp_path / "m.bif.gz")
    assert not list(tmp_path.iterdir())


def test_converted_spec_is_readable(load_sample, read_content, tmp_path):
    text = load_sample("garden.bif").replace("2 ] { dry, wet", "3 ] { spring, summer, autumn")
    text = text.replace("0.7, 0.3", "1 0 0").replace("0.95, 0.05", "1 0 0")
    text = text.replace("0.6, 0.4", "0.1 0.2 0.7").replace("default 0, 1", "default 0 0 1")
    write_model(read_content("m.bif", text), tmp_path / "m.pgm")
    assert (tmp_path / "m.pgm").read_text().splitlines() == [
        "domain spring_summer_autumn = {spring, summer, autumn};",
        "",
        "node season : spring_summer_autumn;",
        "node hose : {off, on};",
        "node lawn : spring_summer_autumn;",
        "",
        "p(season) = [0.5, 0.3, 0.2];",
        "",
        "p(hose | season) = {",
        "  spring: [0.9, 0.1];",
        "  summer: [0.4, 0.6];",
        "  autumn: [1, 0];",
        "};",
        "",
        "p(lawn | season, hose) = {",
        "  spring, off: [1, 0, 0];",
        "  summer, off: [1, 0, 0];",
        "  autumn, off: [0.1, 0.2, 0.7];",
        "  else: [0, 0, 1];",
        "};",
    ]


def test_spec_keeps_text_and_includes_overrides(tmp_path):
    text = "# comment\r\nconst N = 2,  M = N + 1;  # sizes\r\nnode a[M];\r\n"
    assert write_and_read(pgmc.parse(text).ir, tmp_path / "m.pgm")[0].source.text == text
    actual, _ = write_and_read(pgmc.parse(text, const={"N": "7"}).ir, tmp_path / "m.pgm")
    assert actual.source.text == text.replace("N = 2", "N = 7")


def encode_npy(values):
    content = io.BytesIO()
    np.save(content, values)
    return content.getvalue()


def test_loaded_files_are_copied_without_overwriting(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    (old / "data").mkdir(parents=True)
    new.mkdir()
    (old / "a.npy").write_bytes(encode_npy([0.25, 0.75]))
    (old / "data" / "a.npy").write_bytes(encode_npy([0.5, 0.5]))
    (new / "a.npy").write_text("existing")
    text = "node a, b; p(a) = load('a.npy'); p(b) = load('data/a.npy'); # load('a.npy')"
    ir = pgmc.parse(text, base=old).ir
    assert write_and_read(ir, old / "m.pgm")[0].source.text == text
    for _ in range(2):
        actual, notes = write_and_read(ir, new / "m.pgm")
        assert_same_distribution(actual, ir)
        assert len(notes) == 2
        assert actual.source.text.endswith("# load('a.npy')")
        assert {file.name for file in new.iterdir()} == {"m.pgm", "a.npy", "a-2.npy", "a-3.npy"}
    assert (new / "a.npy").read_text() == "existing"


@pytest.mark.parametrize("name", ["m.pgm", "m.bif"])
def test_write_does_not_replace_an_input(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.npy").write_bytes(encode_npy([0.25, 0.75]))
    pgmc.parse("node a; p(a) = load('t.npy');", base=".").write(name)
    spec = pgmc.read(name)
    (tmp_path / "link.net").symlink_to("t.npy" if name == "m.pgm" else name)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.chdir(tmp_path.parent)
    for output in (name, "link.net"):
        with pytest.raises(FileExistsError):
            spec.write(tmp_path / output)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("suffix", NAMED_FORMATS)
@pytest.mark.parametrize("name", ["a", "bool"])
def test_bool_domain_is_written(name, suffix, tmp_path):
    ir = make_network({name: (False, True), "b": (0, 1), "c": ("False", "True")}, 2)
    actual, _ = write_and_read(ir, tmp_path / f"m.{suffix}")
    assert_same_distribution(actual, ir)
    states = {node.name: node.states for node in actual.definition.nodes}
    assert type(states[name][1]) is (bool if suffix == "pgm" else str)
    assert (type(states["b"][1]), states["c"][1]) == (int, "True")
    assert pgmc.Spec(actual).compile().given({name: True}).marginal(name).probs[1] == 1


def test_convert_command(load_sample, tmp_path, capsys):
    source, target = tmp_path / "m.net", tmp_path / "M.UAI.GZ"
    source.write_text(load_sample("garden.net"))
    assert main(["convert", str(source), str(target)]) == 0
    assert gzip.decompress(target.read_bytes()).startswith(b"BAYES\n3\n3 2 2\n")
    assert "note: renamed the node 'season' to 'x0'" in capsys.readouterr().err
    assert main(["convert", str(source), str(source)]) == 1
    assert main(["convert", str(source), str(tmp_path / "m.docx")]) == 1
    assert main(["convert", str(source), str(tmp_path / "missing" / "m.bif")]) == 1
    assert "m.bif: No such file" in capsys.readouterr().err


PEER_SEED = 2  # gives a node three parents
PLAIN_DOMAINS = {"a": ["x", "y"], "b": ["u", "v", "w"], "c": ["k", "l", "m", "n"], "d": ["x", "y"]}


@pytest.mark.parametrize("suffix", ["bif", "net", "bifxml"])
def test_pyagrum_agrees(suffix, tmp_path):
    pyagrum = pytest.importorskip("pyagrum")
    ir = make_network(PLAIN_DOMAINS, PEER_SEED)
    write_model(ir, tmp_path / f"m.{suffix}")
    loaded = pyagrum.loadBN(str(tmp_path / f"m.{suffix}"))
    for template, param in zip(ir.definition.templates, ir.definition.params):
        table = loaded.cpt(template.scope[-1].node)
        axes = [table.names[::-1].index(ref.node) for ref in template.scope]
        np.testing.assert_allclose(table.toarray().transpose(axes), param.value, atol=1e-6)


READ_WITH_PGMPY = """
import json, pathlib, sys
from pgmpy import readwrite
files = []
for path in sys.argv[1:]:
    title = pathlib.Path(path).suffix[1:].upper()
    model = getattr(readwrite, f"{title}Reader")(path).get_model()
    tables = model.get_factors() if title == "UAI" else model.get_cpds()
    files.append([(list(table.variables), table.values.tolist()) for table in tables])
print(json.dumps(files))
"""


def read_with_pgmpy(*paths):
    """For each file, its tables by their variables. pgmpy does not install on Python 3.15."""
    if not (python := os.environ.get("PGMPY_PYTHON")):
        pytest.skip("PGMPY_PYTHON names no interpreter that has pgmpy")
    files = json.loads(subprocess.check_output([python, "-c", READ_WITH_PGMPY, *paths]))
    return [{tuple(names): np.array(values) for names, values in file} for file in files]


def test_pgmpy_agrees(tmp_path):
    ir = make_network(PLAIN_DOMAINS, PEER_SEED)
    assert max(len(template.scope) for template in ir.definition.templates) == 4
    paths = [tmp_path / f"m.{title}" for title in ["BIF", "NET", "XDSL", "XMLBIF"]]
    for path in paths:
        write_model(ir, path)
    mrf = pgmc.parse("node a; node b : 0..2; clique <a, b> psi = [[1, 2, 3], [4, 5, 6e-9]];")
    write_model(mrf.ir, tmp_path / "m.uai")
    *networks, factors = read_with_pgmpy(*paths, tmp_path / "m.uai")
    for loaded in networks:
        scopes = {names[0]: names for names in loaded}
        for template, param in zip(ir.definition.templates, ir.definition.params):
            names = scopes[template.scope[-1].node]
            axes = [names.index(ref.node) for ref in template.scope]
            np.testing.assert_allclose(loaded[names].transpose(axes), param.value, atol=1e-12)
    assert [table.tolist() for table in factors.values()] == [[[1, 2, 3], [4, 5, 6e-9]]]


def test_pgmpy_agrees_on_network_written_as_markov(tmp_path):
    ir = make_network(PLAIN_DOMAINS, PEER_SEED)
    assert "--markov" in write_model(ir, tmp_path / "m.uai")[-1]
    write_model(ir, tmp_path / "m.uai", markov=True)
    with pytest.raises(pgmc.SpecError, match="MARKOV"):
        write_model(ir, tmp_path / "m.bif", markov=True)
    (tables,) = read_with_pgmpy(tmp_path / "m.uai")
    names = {node.name: f"var_{k}" for k, node in enumerate(ir.definition.nodes)}
    for template, param in zip(ir.definition.templates, ir.definition.params):
        np.testing.assert_array_equal(tables[*(names[r.node] for r in template.scope)], param.value)
