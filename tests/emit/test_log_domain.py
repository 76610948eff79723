"""Formulas in the log domain keep tiny entries, and accept exactly the valid ones."""

import numpy as np
import pytest

import pgmc
from pgmc_runtime import BadEvidence

LOG_2 = np.log(2)


def compile_statement(statement):
    return pgmc.parse(f"node a, y; param w = 750, k = 1; p(a) = [0, 1]; {statement};").compile()


@pytest.mark.parametrize("argument", ["750", "w"])
@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("sigmoid(X) * sigmoid(X)", LOG_2 - 750),
        ("sigmoid(X) * (a == 1) * sigmoid(X) * (1 - sigmoid(-X))", np.log(3) - 750),
        ("sigmoid(X) ** 2", LOG_2 - 750),
        ("sqrt(sigmoid(X))", -LOG_2 - 750),
        ("1 - sqrt(exp(-2 * X))", -750),
        ("min(sigmoid(X), sigmoid(2 * X))", -750),
        ("max(sigmoid(X), 0.5)", -750),
        ("1 - max(exp(-X), exp(-2 * X), -1)", -750),
        ("1 - min(exp(-X), 0.5)", -750),
        ("1.5 * sigmoid(X) * sigmoid(X - 750)", -2 * LOG_2),
    ],
)
def test_tiny_complement_stays_positive(formula, expected, argument):
    model = compile_statement(f"p(y | a) = bernoulli({formula.replace('X', argument)})")
    assert model.given(y=0).log_evidence() == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    "statement",
    [
        "p(y | a) = bernoulli(k * sigmoid(w) * sigmoid(w))",
        "p(y | a) = bernoulli(sigmoid(a) ** k)",
        "clique <y> psi = min(exp(y), k)",
        "clique <y> psi = max(k * exp(y), k)",
        "clique <y> psi = sqrt(k * exp(y))",
        "clique <y> psi = (y == 1) * k * exp(y)",
        "clique <y> psi = 1 - (0.1 - k) * exp(y)",
    ],
)
def test_negative_entry_is_rejected(statement):
    model = compile_statement(statement)
    with pytest.raises(BadEvidence, match="negative"):
        model.with_params(k=-1)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("1 - (y - 2) * exp(k)", [1 + 2 * np.e, 1 + np.e]),
        ("(y == 1) * (2 * y - k) * exp(k)", [0, np.e]),
        ("max(exp(-k), 2 * y - k)", [1 / np.e, 1]),
    ],
)
def test_negative_subexpression_of_a_valid_entry_is_accepted(formula, expected):
    model = compile_statement(f"clique <y> psi = {formula}")
    np.testing.assert_allclose(np.exp(model.given_rows({"y": [0, 1]}).log_weight()), expected)


def test_nested_complements_grow_slowly():
    formula, expected = "sigmoid(k)", (sigmoid := 1 / (1 + np.exp(-1)))
    for _ in range(20):
        formula, expected = f"(1 - {formula} * sigmoid(k))", 1 - expected * sigmoid
    model = compile_statement(f"p(y) = bernoulli({formula})")
    assert model.marginal("y")[1] == pytest.approx(expected)
