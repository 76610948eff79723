import gzip
import re
from itertools import product

import numpy as np
import pytest

import pgmc
from pgmc import Spec, SpecError
from pgmc.formats import read_evidence
from pgmc_engine.factors import tables
from pgmc_engine.variables import VariableIndex

GARDEN_FILES = [
    "garden.bif",
    "garden-quoted.bif",
    "garden.net",
    "garden.xdsl",
    "garden.xml",
    "garden-0.2.xml",
]
NODES = {"season": ("spring", "summer", "autumn"), "hose": ("off", "on"), "lawn": ("dry", "wet")}
TABLES = {
    "p(season)": [0.5, 0.3, 0.2],
    "p(hose|season)": [[0.9, 0.1], [0.4, 0.6], [1, 0]],
    "p(lawn|season,hose)": [[[0.7, 0.3], [0, 1]], [[0.95, 0.05], [0, 1]], [[0.6, 0.4], [0, 1]]],
}


def get_states(ir):
    return {node.name: tuple(node.states) for node in ir.definition.nodes}


def get_params(ir):
    return {param.name: param.value.tolist() for param in ir.definition.params}


def make_bif_node(state_list, count):
    return f"variable a {{ type discrete [{count}] {{ {state_list} }}; }}" + (
        f"probability (a) {{ table {'1 ' * count}; }}"
    )


@pytest.mark.parametrize("name", GARDEN_FILES)
@pytest.mark.parametrize(
    "transform",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n\n" + text.replace("\n", " \t\n\n"),
        lambda text: text.replace("\n", "\r"),
        str.rstrip,
    ],
)
def test_every_dialect_gives_same_network(name, transform, load_sample, read_content):
    ir = read_content(name, transform(load_sample(name)))
    assert (get_states(ir), get_params(ir)) == (NODES, TABLES)


@pytest.mark.parametrize("name", GARDEN_FILES)
def test_gzip_and_upper_case_suffix(name, load_sample, read_content):
    ir = read_content(name.upper() + ".GZ", gzip.compress(load_sample(name).encode()))
    assert get_params(ir) == TABLES
    assert ir.name == name.upper().rpartition(".")[0]


def test_xmlbif_with_bif_suffix(load_sample, read_content):
    assert get_params(read_content("m.bif", load_sample("garden.xml"))) == TABLES


def test_table_cache_distinguishes_domains(read_content):
    text = make_bif_node("x, y", 2) + make_bif_node("y, x", 2).replace(" a ", " b ").replace(
        "(a)", "(b)"
    )
    for child, parent in ["ca", "db", "ea"]:
        text += f"variable {child} {{ type discrete [2] {{u, v}}; }}"
        text += f"probability ({child} | {parent}) {{ (x) 1 0; (y) 0 1; }}"
    actual = get_params(read_content("m.bif", text))
    assert actual["p(c|a)"] == actual["p(e|a)"] == actual["p(d|b)"][::-1] == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("state_list", "expected"),
    [
        ("1, 0, -3", (1, 0, -3)),
        ("1, 2.5", (1, 2.5)),
        ("01, 2", ("01", "2")),
        ("1, 1.0", ("1", "1.0")),
        ("0.50, 1", ("0.50", "1")),
        ("1, None", ("1", "None")),
        ("very wet, dry", ("very wet", "dry")),
        ("<5 5-12 a/b", ("<5", "5-12", "a/b")),
        ('"a, b" "c // d" ""', ("a, b", "c // d", "")),
    ],
)
def test_states_keep_their_text(state_list, expected, read_content):
    actual = get_states(read_content("m.bif", make_bif_node(state_list, len(expected))))["a"]
    assert repr(actual) == repr(expected)


def test_bif_unquoted_names_with_spaces_and_brackets(load_sample, read_content):
    text = (
        load_sample("garden.bif").replace("season", "time of year").replace("summer", "hot (dry)")
    )
    ir = read_content("m.bif", text.replace("off", "(0-1]"))
    assert get_states(ir)["time of year"][1] == "hot (dry)"
    assert list(get_params(ir).values()) == list(TABLES.values())


def test_long_bif_table_in_any_order(read_content):
    values = np.random.default_rng(0).dirichlet([1, 1], (90, 90))
    keys = np.random.default_rng(1).permutation(list(product(range(90), repeat=2)))
    root = make_bif_node(", ".join(map(str, range(90))), 90)
    text = root + root.replace(" a ", " b ").replace("(a)", "(b)")
    text += "variable c { type discrete [2] {x, y}; } probability (c | a, b) {"
    text += "".join(f"({a}, {b}) {values[a, b, 0]}, {values[a, b, 1]};" for a, b in keys) + "}"
    np.testing.assert_allclose(
        get_params(read_content("m.bif", text))["p(c|a,b)"], values, rtol=1e-15
    )


def test_hugin_class_and_unlabeled_states(read_content):
    ir = read_content(
        "m.net",
        """class c { inputs = ();
        node n { subtype = number; states = ("" ""); state_values = (1 2.5); }
        node i { subtype = interval; states = ("" ""); state_values = (0 10 infinity); }
        node b { subtype = boolean; states = ("" ""); }
        potential (n) { data = (1 1); } potential (i |) { data = (1 1); }
        potential (b | n) { model_nodes = (); model_data = (n == 1); data = ((0 1)(1 0)); } }""",
    )
    assert get_states(ir) == {
        "n": (1, 2.5),
        "i": ("0 - 10", "10 - infinity"),
        "b": ("false", "true"),
    }


def test_deterministic_and_noisy_max_nodes(load_sample, read_content):
    ir = read_content("m.xdsl", load_sample("gates.xdsl"))
    assert get_params(ir) == {"p(load)": [0.5, 0.2, 0.3], "p(fan|load)": [[0, 1], [1, 0], [1, 0]]}
    by_load = [[0, 0, 1], [0.6, 0.3, 0.1], [0.2, 0.3, 0.5]]
    by_fan, leak = [[0.1, 0.7, 0.2], [0, 0, 1]], [0.01, 0.04, 0.95]
    expected = np.zeros((3, 2, 3))
    for load, fan, a, b, c in np.ndindex(3, 2, 3, 3, 3):
        expected[load, fan, min(a, b, c)] += by_load[load][a] * by_fan[fan][b] * leak[c]
    actual, _ = tables.compute_table(ir.definition.templates[-1], VariableIndex(ir.definition), {})
    np.testing.assert_allclose(actual[..., 0, 0], expected, atol=1e-15)


def test_uai_bayes_file_gives_cpts(load_sample, read_content):
    ir = read_content("m.uai", load_sample("garden.uai"))
    assert get_params(ir) == dict(zip(["p(x0)", "p(x1|x0)", "p(x2|x0,x1)"], TABLES.values()))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("MARKOV 1 2 1 1 0 2 .5 .5", {"clique<x0>": [0.5, 0.5]}),
        ("BAYES 1 2 1 1 0 2 .5 .4999999", {"clique<x0>": [0.5, 0.4999999]}),
        ("bayes 1 2 2 1 0 1 0 2 1 0 2 0 1", {"p(x0)": [1, 0], "clique<x0>": [0, 1]}),
        ("MARKOV 1 2 2 0 1 0 1 7 2 1 2", {"clique<x0>": [7, 7], "clique<x0>#2": [1, 2]}),
        ("MARKOV 2 1 3 0", {"clique<x0>": [1], "clique<x1>": [1, 1, 1]}),
        ("BAYES 2 1 1 2 2 0 1 2 1 0 1 1 1 1", {"clique<x0,x1>": [[1]], "clique<x1,x0>": [[1]]}),
    ],
)
def test_uai_tables_are_used_as_written(text, expected, read_content):
    assert get_params(read_content("m.uai", text)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "is empty"),
        ("0", {}),
        ("1\n0\n", {}),
        ("1 2 1", {"lawn": "wet"}),
        ("1\r\n1 2 1\r\n", {"lawn": "wet"}),
        ("2\n 0 2\n 1 0", {"season": "autumn", "hose": "off"}),
        ("1\n2 0 2 1 0", {"season": "autumn", "hose": "off"}),
        ("2 0 1", "3 numbers cannot be one evidence sample"),
        ("2\n1 0 1\n1 0 0", "has 2 evidence samples"),
        ("2\n1 0 1\n0", "has 2 evidence samples"),
        ("2\n0\n1\n2 1", "has 2 evidence samples"),
        ("1 2 1\n1 0 0", "has 2 evidence samples"),
        ("2 0 1 1 0", {"season": "summer", "hose": "off"}),
        ("2\n0 1\n1 0\n", {"season": "summer", "hose": "off"}),
        ("1\n2\n1", {"lawn": "wet"}),
        ("1 3 0", "a variable must be an integer from 0 to 2"),
        ("1 1 2", "the state of hose must be"),
        ("2 1 0 1 1", "two different states"),
        ("1 1 on", "'on' in the file is not"),
    ],
)
def test_evidence_file(text, expected, load_sample, read_content, tmp_path):
    ir, path = read_content("m.bif", load_sample("garden.bif")), tmp_path / "m.evid"
    path.write_bytes(text.encode())
    if isinstance(expected, dict):
        assert read_evidence(path, ir) == expected
    else:
        with pytest.raises(SpecError, match=expected):
            read_evidence(path, ir)


def test_net_with_unquoted_intervals(read_content):
    ir = read_content(
        "m.net", "node a { states = ([0;1[ [1;2] ); } potential (a) { data = (1 3); }"
    )
    assert ir.definition.nodes[0].states == ("[0;1[", "[1;2]")


def write_network(suffix, tables, tmp_path):
    """Write binary nodes a -> b, (a, b) -> c, with the numbers in `tables`, valid or not."""
    markers = np.arange(101, 108) / 1000
    rows = np.stack([markers, 1 - markers], axis=1)
    text = f"node a, b, c; p(a) = {rows[0].tolist()}; p(b | a) = {rows[1:3].tolist()};"
    text += f"p(c | a, b) = {rows[3:].reshape(2, 2, 2).tolist()};"
    pgmc.parse(text).write(path := tmp_path / f"m.{suffix}")
    numbers = iter(tables.split())
    path.write_text(re.sub(r"0\.[18]\d+", lambda _: next(numbers), path.read_text()))
    return path


@pytest.mark.parametrize("suffix", ["bif", "net", "xdsl", "xml", "uai"])
def test_round_off_negative_is_zero(suffix, tmp_path):
    path = write_network(suffix, ".5 .5  1 -5.9604645E-8  .5 .5" + " .5" * 8, tmp_path)
    assert pgmc.read(path).ir.definition.params[1].value[0].tolist() == [1, 0]


@pytest.mark.parametrize("suffix", ["bif", "net", "xdsl", "xml"])
def test_zero_row_needs_impossible_parent_assignment(suffix, tmp_path):
    """Each state of a and of b is possible, but b equals a."""
    path = write_network(suffix, ".5 .5  1 0  0 1  .9 .1  0 0  0 0  .3 .7", tmp_path)
    with pytest.warns(UserWarning, match=r"p\(c\|a,b\) are read as uniform"):
        assert pgmc.read(path).compile().marginal("c")[1] == pytest.approx(0.4)
    path = write_network(suffix, ".5 .5  1 0  1e-30 1  .9 .1  0 0  0 0  .3 .7", tmp_path)
    with pytest.raises(SpecError, match="for a=x?1, b=x?0 is all zeros"):
        pgmc.read(path)


def test_equal_tables_with_zero_rows_are_each_verified(get_error):
    text = "".join(f"node {name} {{ states = (u v); }}" for name in "abcd")
    text += "potential (a) { data = (1 0); } potential (b) { data = (1 1); }"
    text += "potential (c | a) { data = (3 1 0 0); } potential (d | b) { data = (3 1 0 0); }"
    (error,) = get_error("m.net", text).diagnostics
    assert "p(d|b) for b=v is all zeros" in error.message


def test_noisy_max_zero_row_of_impossible_state(load_sample, read_content):
    text = load_sample("gates.xdsl").replace("0.5 0.2 0.3", "0.7 0 0.3")
    expected = Spec(read_content("a.xdsl", text)).compile().marginal("noise").probs
    with pytest.warns(UserWarning, match="uniform"):
        ir = read_content("b.xdsl", text.replace("0.6 0.3 0.1", "0 0 0"))
    np.testing.assert_allclose(Spec(ir).compile().marginal("noise").probs, expected)
