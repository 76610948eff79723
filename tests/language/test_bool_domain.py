"""The built-in domain `bool`, whose states are Python's False and True."""

import pytest
from language.lowering_helpers import (
    assert_close,
    assert_rejected,
    compute_weights,
    lower_params,
    lower_text,
)


def format_states(text, **options):
    return [repr(tuple(node.states)) for node in lower_text(text, **options).definition.nodes]


def test_bool_states_are_python_booleans_and_braced_states_are_text():
    text = "domain flag = bool; node a : bool, b : flag, c : a, d : {True, False}, e : {0, 1};"
    assert format_states(text) == [*["(False, True)"] * 3, "('True', 'False')", "(0, 1)"]


@pytest.mark.parametrize(
    ("declaration", "expected"),
    [("domain bool = {no, yes}", "('no', 'yes')"), ("const bool = 3", "(0, 1, 2)")],
)
def test_declared_name_shadows_bool(declaration, expected):
    text = f"node a : bool, b : [False, True]; {declaration};"
    assert format_states(text) == [expected, "(False, True)"]


@pytest.mark.parametrize(
    "statement",
    [
        "p(b | a) = {True: [0.2, 0.8]; False: [1, 0]}",
        "p(b | a) = {True: {True: 0.8, False: 0.2}; else: [1, 0]}",
        "p(b | a) = bernoulli(0.8 * a)",
        "p(b | a) = bernoulli(w[a])",
        "p(b | a) = bernoulli(w[True] if a == True else w[False])",
        "p(b | a) = bernoulli(sum(w[v] * (a == v) for v in bool))",
        "p(b == False | a) = 1 if not a else 0.2",
        "p(b | a) = noisy_or(a: 0.8)",
        "p(b | a) = noisy_max(a: {False: [1, 0]; True: [0.2, 0.8]})",
    ],
)
def test_bool_nodes_in_tables_and_formulas(statement):
    text = f"node a, b : bool; param w[bool] = [0, 0.8]; p(a) = uniform; {statement};"
    assert_close(2 * compute_weights(text), [[1, 0], [0.2, 0.8]])


def test_exactly_gives_a_bool_child():
    text = "node a, b, c : bool; p(a) = uniform; p(b) = uniform; p(c | a, b) = exactly(a and b);"
    assert_close(4 * compute_weights(text)[..., 1], [[0, 0], [0, 1]])


def test_open_domain_closes_with_booleans():
    text = "node a : ...; p(a) = bernoulli(0.25);"
    assert format_states(text, states={"a": (False, True)}) == ["(False, True)"]
    assert_close(compute_weights(text, states={"a": (False, True)}), [0.75, 0.25])


@pytest.mark.parametrize("states", ["{0, 1}", "{0.0, 1.0}"])
def test_bool_is_distinct_from_zero_and_one(states):
    nodes = f"node a : bool, b : {states};"
    assert_rejected(nodes + "param w[b] = 0; clique <a> energy = w[a];", "False, True")
    assert len(lower_params(nodes + "for v in [a, b] { clique v psi = ...; }")) == 2
