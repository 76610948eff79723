"""The IR of a spec, other than its distribution."""

import numpy as np
import pytest
from language.lowering_helpers import (
    assert_close,
    assert_rejected,
    compute_weights,
    lower_params,
    lower_text,
)

from pgmc.semantics.implied import format_statement
from pgmc_engine.definition import Ref, Steps, Table
from pgmc_engine.factors.formulas import Range, Where
from pgmc_engine.variables import VariableIndex
from pgmc_runtime.arrays import Features
from pgmc_runtime.nodes import Domain


def test_node_declarations():
    nodes = lower_text("""
        node a, b : spin, c;
        domain spin = {-1, 1};
        node weather : {sunny, "very wet", in, `a\\tb`, 2.5};
        node `blood pressure` : real;  node v[2, spin] : real[3];  node n : count;
        node die : 1..N;  const N = 6;
        node spin : spin;  node node, p : 3;  node हिन्दी;
    """).definition.nodes
    by_name = {node.name: node for node in nodes}
    assert [node.name for node in nodes[:4]] == ["a", "b", "c", "weather"]
    assert by_name["a"].domain == by_name["spin"].domain == Domain((-1, 1), "spin")
    assert by_name["c"].states == range(2) and by_name["p"].states == range(3)
    assert by_name["weather"].states == ("sunny", "very wet", "in", "a\tb", 2.5)
    assert (by_name["v"].kind, by_name["v"].shape, by_name["v"].width) == ("real", (2, 2), 3)
    assert by_name["die"].states == range(1, 7)


def test_tables_are_params_named_by_their_heads():
    actual = lower_params("""node a, `b c`;
        fixed p(a) = [0.1, 0.9];
        p( `b c` | # the parent
           a ) = uniform;
        clique <a> psi = [1, 2];  clique < a > energy = [0, inf];  clique <a> psi = 1 + a;""")
    assert list(actual) == ["p(a)", "p(`b c`|a)", "clique<a>", "clique<a>#2"]
    assert actual["p(a)"].fixed and actual["p(a)"].value.tolist() == [0.1, 0.9]
    assert actual["clique<a>#2"].role == "energy"


@pytest.mark.parametrize(
    "row, accepted",
    [
        ("[0.33, 0.33, 0.33]", True),
        ("[0.330, 0.330, 0.330]", False),
        ("{1: 0.33, 2: 0.33, 3: 0.33}", True),
        ("{1: 0.330, 2: 0.330, 3: 0.330}", False),
        ("[3.3e-1, 33e-2, .33]", True),
        ("[0.3, 0.3, 0.3]", False),
        ("[1/3, 1/3, 1/3]", True),
        ("[1/3, 1/3, 1/3.01]", False),
        ("[0.33333333, 0.33333333, 0.333333]", True),
        ("third", True),
    ],
)
def test_row_sum_tolerance_follows_written_digits(row, accepted):
    text = f"const third = [0.33, 0.33, 0.33]; node a : 1..3; p(a) = {row};"
    if accepted:
        assert_close(lower_params(text)["p(a)"].value.sum(), 1)
    else:
        assert_rejected(text, "sums to")


def test_full_width_punctuation_a_bom_and_crlf():
    text = '\ufeffnode 天气：｛晴，"雨，雪"｝；\r\n# （注）\r\np（天气）＝［0.8，0.2］；\r\n'
    assert lower_text(text).definition.nodes[0].states == ("晴", "雨，雪")
    assert_close(compute_weights(text), [0.8, 0.2])


def test_true_and_false_match_text_states():
    text = """node a : {True, False}; node b; p(b | a) = exactly(a == False);
        clique <a, b> psi = {(True, 0): 2, (False, *): 3, else: True};"""
    assert_close(
        compute_weights(text.replace("node b;", "node b; p(a) = uniform;")), [[1, 0], [0, 1.5]]
    )


def test_grid_lowers_to_three_factor_templates():
    templates = lower_text(
        """const H = 4096, W = 4096; node s[H, W];
        for i in 0..H-1, j in 0..W-1 {
          if i+1 < H { edge s[i,j] -- s[i+1,j]; clique <s[i,j], s[i+1,j]> psi = ...; }
          if j+1 < W { edge s[i,j] -- s[i,j+1]; clique <s[i,j+1], s[i,j]> psi = ...; }
          if i == j { clique <s[i,i]> energy = s[i,j]; }
        }""",
        const={"H": 300, "W": "300"},
    ).definition.templates
    assert [[type(loop) for loop in template.loops] for template in templates] == [
        [Range, Range, Where]
    ] * 3


def test_else_blocks_and_loops_over_lists():
    text = """domain colour = {red, green}; node s[colour], a, b;
        const near = [["red", 2], ["green", 3]];
        for c, k in near { if c == "red" { clique <s[c]> psi = 1 + k * s[c]; }
                           else if k > 5 { clique <s[c]> psi = 0; }
                           else { clique <s[c]> psi = k - s[green]; } }
        for v in [a, b] { p(v) = [0.25, 0.75]; }"""
    assert_close(
        compute_weights(text), np.einsum("i,j,k,l", [1, 3], [3, 2], [0.25, 0.75], [0.25, 0.75])
    )
    assert list(lower_params(text)) == ["p(v)"]


def test_ragged_lists_of_parents():
    text = """const parents = [[], [0], [0, 1]]; node s[3];
        for j in 0..2 { p(s[j] | s[i] for i in parents[j]) =
          bernoulli((1 + sum(s[i] for i in parents[j])) / 4); }"""
    assert_close(compute_weights(text)[1, 1], [1 / 8 * 1 / 4, 1 / 8 * 3 / 4])


def test_axes_over_numbers_that_are_not_a_range():
    text = """domain id = {70000000001, 5, -3}; node s[id];
        for u, v in [[5, 70000000001], [-3, 5]] {
          clique <s[u], s[v]> psi = 1 + s[u] * (1 - s[v]); }"""
    assert_close(compute_weights(text), [[[1, 2], [2, 2]], [[1, 2], [1, 1]]])


@pytest.mark.parametrize(
    "value", ["[[1, 0], [0.75, 0.25], [0.5, 0.5]]", "[1 - i/4, i/4]", "T", "T[i]"]
)
def test_each_initializes_a_table_per_instance(value):
    text = f"""const T = [[1, 0], [0.75, 0.25], [0.5, 0.5]]; node s[3];
        for i in 0..2 {{ each p(s[i]) = {value}; }}"""
    assert_close(lower_params(text)["p(s[i])"].value, [[1, 0], [0.75, 0.25], [0.5, 0.5]])
    assert_close(compute_weights(text)[0], np.outer([0.75, 0.25], [0.5, 0.5]))


def test_instances_of_different_shapes_have_a_param_for_each_shape():
    text = "node a, b, c; edge a -- b -- c; for Q in cliques { each clique Q psi = VALUE; }"
    ir = lower_text(text.replace("VALUE", "..."))
    assert [[axis.size for axis in p.axes] for p in ir.definition.params] == [[3, 2], [2, 2, 2]]
    assert len(set(ir.value_spans.values())) == 1
    tables = "tables([[1, 2], [1, 3], [1, 5]], [[[1, 1], [1, 7]], [[1, 1], [1, 11]]])"
    assert_close(compute_weights(text.replace("VALUE", tables))[1], [[2, 10], [42, 2310]])


def test_a_fixed_formula_fixes_its_params():
    actual = lower_params("node a; param u = 1, v = 2; fixed clique <a> energy = u * a; ")
    assert (actual["u"].fixed, actual["v"].fixed) == (True, False)


def test_vectors_in_formulas():
    text = """node a, b : 0..2; param W[a, b] = [[1, 2, 1], [0, 1, 3], [2, 2, 4]];
        p(a) = uniform; p(b | a) = W[a] / sum(W[a]);"""
    assert_close(compute_weights(text) * 12, [[1, 2, 1], [0, 1, 3], [1, 1, 2]])


def test_small_complement_is_not_rounded_to_zero():
    assert compute_weights("node a; p(a) = bernoulli(sigmoid(50));")[0] == pytest.approx(
        np.exp(-50), abs=0
    )


def test_formulas_read_inputs():
    text = """input u[2] : real; input v : real[2]; input k : {lo, hi}; node a;
        param w[k, 2] = [[0, 0], [1, -1]];
        p(a | u[1]) = bernoulli(u[0] + u[1] + sum(w[k] * v));"""
    values = {
        "u": np.array([[0.1], [0.2]]),
        "v": np.array([[[0.5]], [[0.25]]]),
        "k": np.array([[1]]),
    }
    assert_close(compute_weights(text, values=values)[0, 0, 0, 0], [0.45, 0.55])


CRF = """time t; domain tags = {N, V}; node y[t] : tags; input f[t] : features;
    param w[f, tags] = VALUE; clique <y[t]> energy = -w[f[t], y[t]];"""


@pytest.mark.parametrize("value", ['{cap: [1, 0]; "7": [0, 2]}', "{cap, N: 1; 7, V: 2}"])
def test_weights_over_features(value):
    definition = lower_text(CRF.replace("VALUE", value)).definition
    assert definition.nodes[1].domain == definition.params[0].axes[0] == Domain(("cap", "7"), "f")
    text = CRF.replace("VALUE", value).replace("[t]", "").replace("time t;", "")
    features = Features(np.array([0, 1]), np.array([1.0, 0.5]), np.array([0, 2]))
    assert_close(compute_weights(text, values={"f": features})[:, 0], [np.e, np.e])


def test_open_domains_are_closed_by_name():
    text = """domain words = ... else "<unk>"; node w : words; node colour, size : ...;
        input f : features; param v[f, size] = ...;
        p(w | colour) = uniform; clique <size> energy = v[f, size];
        clique <w> psi = 1 + (w == "a");"""
    ir = lower_text(text)
    assert [f.body is None for f in ir.definition.templates] == [False, False, False, True]
    assert all(param.value is None for param in ir.definition.params)
    assert {name: span.text for name, span in ir.domain_spans.items()} == {
        "words": '... else "<unk>"',
        "colour": "",
        "size": "...",
    }
    states = {"words": ["a"], "colour": [1, 2], "size": ["1", "2"], "f": ["x"]}
    nodes, actual, templates = lower_text(text, states=states).definition
    assert nodes[0].domain == Domain(("a", "<unk>"), "words", "<unk>")
    assert [axis.name for axis in actual[0].axes] == ["f", "size"]
    assert nodes[2].states == ("1", "2") and all(template.body for template in templates)


def test_temporal_templates_have_step_ranges():
    templates = lower_text("""time t; node y[t]; input u[t] : real;
        p(y[0]) = ...; p(y[t+1] | y[t]) = ...; p(y[3] | y[1]) = ...;
        clique <y[t]> energy = y[t] * u[t-2];""").definition.templates
    assert [template.steps for template in templates] == [
        Steps(0, 0),
        Steps(1, None, (3,)),
        Steps(3, 3),
        Steps(2),
    ]
    assert templates[2].scope == (Ref("y", lag=2), Ref("y", lag=0))


IMPLIED = {
    "node a, b, c; edge a -> c <- b;": ["p(c|a,b)", "p(a)", "p(b)"],
    "node a, b, c; edge a -- b -- c, b -- a; clique <c, b> psi = 2;": ["clique<a,b>"],
    "node a, b; clique <a> psi = 2; edge a -> b;": ["p(b|a)"],
    "node z; node x : real; edge z -> x;": ["p(x|z)", "p(z)"],
    "time t; node y[t], x[t]; edge y[t-1] -> y[t] <- x[t];": [
        "p(y[0]|x[0])",
        "p(y[t]|y[t-1],x[t])",
        "p(x[t])",
    ],
    "time t; node y[t]; edge y[t] -- y[t+1]; clique <y[0], y[1]> psi = 2;": ["clique<y[t-1],y[t]>"],
    "node s[1..3]; for i in 1..2 { edge s[i] -> s[i+1]; }": ["p(s[j]|s[i])", "p(s[1])"],
    "domain d = {u, v, w}; node s[d], i; edge s[u] -- s[v] -- s[w];": ["p(i)", "clique<s[j],s[k]>"],
}


@pytest.mark.parametrize("text", IMPLIED)
def test_implied_tables_can_be_written_out(text):
    definition = lower_text(text).definition
    implied = [f for f in definition.templates if f.body is None or isinstance(f.body, Table)]
    assert [template.name for template in implied] == IMPLIED[text]
    reparsed = lower_text(
        text + "".join(format_statement(definition, template, "...") for template in implied)
    )
    assert set(reparsed.value_spans) == {param.name for param in definition.params}

    def list_factors(definition):
        variable_index = VariableIndex(definition)
        return {
            f.name: (variable_index.get_scopes(f).tolist(), f.steps) for f in definition.templates
        }

    assert list_factors(reparsed.definition) == list_factors(definition)


def test_assertions_and_queries():
    ir = lower_text("""time t; node a, s[2, 1..2], y[t, 2];
        assert not a⊥s | y[3, 1];
        for i in 0..1 { assert a_||_s[i, 2]; }
        query s[0], y; query a | s[0..1, 1]""")
    assert [(one.left, one.right, one.given, one.independent) for one in ir.assertions] == [
        (("a",), ("s",), ("y[3,1]",), False),
        (("a",), ("s[0,2]",), (), True),
        (("a",), ("s[1,2]",), (), True),
    ]
    assert [(query.targets, query.given) for query in ir.queries] == [
        (("s[0,1]", "s[0,2]", "y"), ()),
        (("a",), ("s[0,1]", "s[1,1]")),
    ]


CONSTS = """const N = 2, M = N + 1, row = [1, 1], mode = "off"; node a : M; node b;
    clique <b> psi = row * (2 if mode == "on" else 1);"""


@pytest.mark.parametrize(
    "const", [{"N": "4", "row": "[1, 2]", "mode": "on"}, {"N": 4.0, "row": (1, 2), "mode": '"on"'}]
)
def test_const_overrides(const):
    ir = lower_text(CONSTS, const)
    assert ir.definition.nodes[0].size == 5 and ir.const["N"] == 4
    assert_close(ir.definition.params[0].value, [2, 4])


@pytest.mark.parametrize(
    "const, message",
    [
        ({"n": 1}, "no const 'n'.*\n.*did you mean 'N'"),
        ({"N": "ten"}, "1:7: .*given for N: 'ten' is not a number"),
        ({"N": "1 +"}, "given for N"),
        ({"N": "[1, x]"}, "given for N"),
        ({"N": None}, "given for N"),
        ({"row": [[1, 2], 3]}, "differ in shape"),
    ],
)
def test_invalid_const_overrides_are_rejected(const, message):
    assert_rejected(CONSTS, message, const=const)
