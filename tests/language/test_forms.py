"""Alternative syntactic forms lower to the same distribution."""

import random
from math import comb

import numpy as np
import pytest
from language.lowering_helpers import (
    assert_close,
    assert_rejected,
    compute_weights,
    enumerate_weights,
    lower_params,
    lower_text,
)

import pgmc
from pgmc.diagnostics import SpecError

PAIR = "{ clique <s[i], s[j]> psi = 1 + i*s[i] + j*s[j]; }"


@pytest.mark.parametrize(
    "loop",
    [
        "for i in 0..3, j in 0..3 if i < j",
        "for i, j in pairs(0..3)",
        "for i in (0..3), j in i+1..3",
    ],
)
def test_loops_over_pairs(loop):
    expected = f"node s[4]; for i in 0..3, j in 0..3 {{ if i < j {PAIR} }}"
    assert_close(compute_weights(f"node s[4]; {loop} {PAIR}"), compute_weights(expected))


def test_fullwidth_digits_and_curly_quotes():
    actual = lower_params(
        "node 色１：｛“青，绿”，‘黑’｝；＃ 注释\np（色１）＝【０．２５，0．75】；"
    )
    assert actual["p(色１)"].axes[0].states == ("青，绿", "黑")
    assert actual["p(色１)"].value.tolist() == [0.25, 0.75]


def test_a_node_named_uniform():
    assert_close(compute_weights("node uniform; p(uniform) = uniform;"), [0.5, 0.5])
    assert_close(compute_weights("node uniform; clique <uniform> psi = uniform;"), [0, 1])


def test_cliques_leave_out_a_node_without_edges():
    text = "node a, b, c; edge a -- b; p(c) = [0.2, 0.8]; for Q in cliques { clique Q psi = 2; }"
    assert_close(compute_weights(text).sum(axis=(0, 1)), [32 * 0.2, 32 * 0.8])


def test_a_generator_may_reuse_the_name_of_the_loop():
    text = """node s[3]; for i in 0..2 {
        p(s[i]) = [sum(0.25 for i in 0..i), 1 - sum(0.25 for i in 0..i)]; }"""
    assert_close(compute_weights(text)[0, 0, 0], 0.25 * 0.5 * 0.75)


@pytest.mark.parametrize(
    "statement",
    [
        "if N > 5 { p(typo) = uniform; }",
        "if N < 5 { } else { edge a -> typo; }",
        "for i in 1..0 { clique <s[i]> psi = w[calm] * typo; }",
        "clique <a> psi = 1 if N else typo;",
        "clique <a> psi = 1 + sum(i * typo for i in 1..0);",
        "for i in 1..0 { assert a _||_ s[typo]; }",
    ],
)
def test_undeclared_name_in_unreachable_code_is_an_error(statement):
    text = f"const N = 2; domain d = {{calm, wild}}; node a, s[2]; param w[d] = 1; {statement}"
    assert_rejected(text, "'typo' is not declared")
    lower_text(
        text + "; node typo;" if "(typo)" in text or "->" in text else text + "; const typo = 0;"
    )


def test_every_unknown_name_of_a_statement_is_reported():
    with pytest.raises(SpecError) as error:
        lower_text("node rain, wind, wet; p(wet | rian, wnid) = ...;")
    assert [d.hint for d in error.value.diagnostics] == [
        "did you mean 'rain'?",
        "did you mean 'wind'?",
    ]


@pytest.mark.parametrize("label", [str, "n{}".format])
def test_parents_from_a_file_of_edges(label, tmp_path):
    rng = random.Random(0)
    edges = [(u, v) for v in range(1, 60) for u in rng.sample(range(v), min(v, 2))]
    rows = "".join(f"{label(u)},{label(v)}\n" for u, v in edges)
    (tmp_path / "edges.csv").write_text("from,to\n" + rows)
    text = f"""domain site = {{{", ".join(map(label, range(60)))}}}; node s[site];
        for x in site {{ p(s[x] | s[u] for u, v in load("edges.csv") if v == x) = ...; }}"""
    actual = pgmc.parse(text, base=tmp_path).to_networkx().edges
    assert set(actual) == {(f"s[{label(u)}]", f"s[{label(v)}]") for u, v in edges}


def test_a_filter_over_many_states():
    states = [f"w{k}" for k in range(40)]
    text = f"""domain d = {{{", ".join(states)}}}; node a : d;
        clique <a> psi = 1 + sum(a == w for w in d if w != "w3" and w != "none");"""
    assert_close(compute_weights(text), enumerate_weights([states], lambda a: 1 + (a != "w3")))


@pytest.mark.parametrize(
    "formula",
    [
        "any(x) or any(y) or b",
        "all(x) and b and all(y)",
        "max(max(x), b, max(y))",
        "sum(x) > sum(y)",
        "sum(x) - 2*sum(y) + b <= -3",
        "sum(x) + 1 > 3 and sum(x) < 25",
    ],
)
def test_exactly_over_several_aggregates_needs_no_table(formula):
    size, prior = 40, 0.98 if "all" in formula else 0.03
    text = f"""node x[{size}], y[{size}], b, c; p(b) = uniform;
        for v in x {{ p(v) = bernoulli({prior}); }} for v in y {{ p(v) = bernoulli({prior}); }}
        p(c | x, y, b) = exactly({formula});"""
    ones = [[1] * k + [0] * (size - k) for k in range(size + 1)]
    binomial = [comb(size, k) * prior**k * (1 - prior) ** (size - k) for k in range(size + 1)]
    holds = enumerate_weights([ones, ones, (0, 1)], eval(f"lambda x, y, b: {formula}"))
    expected = np.einsum("i,j,ijk", binomial, binomial, holds).mean()
    assert_close(pgmc.parse(text).compile().marginal("c")[1], expected)


def test_a_const_may_be_a_range():
    text = "const sides = 1..6; node die : sides;"
    assert lower_text(text).definition.nodes[0].states == range(1, 7)
    assert lower_text(text, {"sides": "1..4"}).definition.nodes[0].states == range(1, 5)


def test_hints_for_syntax_of_other_languages():
    assert_rejected("node a : [low, high];", "listed in braces")
    assert_rejected("node a, b; p(b == 1 | a) = {0: 0.2; 1: 0.6};", "must be one probability")
    assert_rejected("node a, b; p(b | a) = noisy_or(a: 0.5, leak: 0.1);", "`else: strength`")
    assert_rejected(
        "node a; input u[60] : real; p(a | u) = bernoulli(sigmoid(sum(u)));", "out of the head"
    )


def test_only_the_columns_that_are_used_must_be_filled(tmp_path):
    (tmp_path / "s.csv").write_text("site,note\nA,\nB,windy\n")
    text = 'domain site = load("s.csv"); node s : site;'
    assert lower_text(text, base=tmp_path).definition.nodes[0].states == ("A", "B")
    assert_rejected(text.replace("site", "note"), "nothing under 'note'", base=tmp_path)
    (tmp_path / "s.csv").write_text("site,note,area\nA,,1\nB,windy,2\nTotal,,3\n")
    assert_rejected(text, "row of totals", base=tmp_path)
