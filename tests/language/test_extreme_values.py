"""Constant folding and lowering keep probabilities that float64 would round to 0."""

import numpy as np
import pytest
from language.lowering_helpers import lower_text

import pgmc

LOG_1E200 = 200 * np.log(10)


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("p(y | a) = bernoulli(sigmoid(750))", -750),
        ("p(y | a) = bernoulli(sigmoid(1e9))", -1e9),
        ("p(y | a) = bernoulli(sigmoid(750 * a))", -750),
        ("p(y | a) = bernoulli(1 - exp(-800))", -800),
        ("p(y | a) = bernoulli(1 - 1e-200)", -LOG_1E200),
        ("p(y | a) = bernoulli(exp(-1e-200))", -LOG_1E200),
        ("p(y | a) = bernoulli(1 / (1 + exp(-50)))", -50),
        ("p(y | a) = bernoulli(1.0 / (exp(-750) + 1.0))", -750),
        ("p(y | a) = bernoulli(sigmoid(40) * sigmoid(40))", np.log(2) - 40),
        ("p(y | a) = bernoulli(sigmoid(750) if a else 0.5)", -750),
        ("p(y | a) = bernoulli([0.5, sigmoid(750)][a])", -750),
        ("p(y | a) = bernoulli(sigmoid([0, 750])[a])", -750),
        ("const q = sigmoid(750); p(y | a) = bernoulli(q)", -750),
        ("const q = [[0, 0], [1, sigmoid(750)]]; p(y | a) = bernoulli(q[a, a])", -750),
        ("const q[a] = {0: 0.5, 1: sigmoid(750)}; p(y | a) = bernoulli(q[a])", -750),
        ("const q[a] = sigmoid([0, 750]); p(y | a) = bernoulli(q[1])", -750),
        ("const q[a, a] = sigmoid(750); p(y | a) = bernoulli(q[a, 1])", -750),
        ("for q in [sigmoid(750)] { p(y | a) = bernoulli(q); }", -750),
        ("p(y == 0 | a) = 1 - sigmoid(50)", -50),
        ("p(y == 0 | a) = 1e-200 * 1e-200", -2 * LOG_1E200),
        ("p(y == 0 | a) = 1e-200 * a * 1e-200", -2 * LOG_1E200),
        ("p(y == 0 | a) = 0.1 ** 400", -2 * LOG_1E200),
        ("p(y == 0 | a) = exp(-800) / 2 + exp(-800)", np.log(1.5) - 800),
        ("p(y == 0 | a) = exp(-801) / (exp(-800) + exp(-801))", -np.log1p(np.e)),
        ("p(y | a) = {0: uniform; 1: [1 - sigmoid(50), sigmoid(50)]}", -50),
        ("p(y | a) = {0: uniform; 1: [1 - sigmoid(750), sigmoid(750)]}", -750),
        ("p(y | a) = [[1, 0], [1e-200, 1]]", -LOG_1E200),
        ("p(y | a) = sigmoid([[0, 0], [-750, 750]])", -750),
        ("p(y | a) = 1 - sigmoid([[0, 0], [50, -50]])", -50),
        ("for k in [50] { each p(y | a) = {*: [1 - sigmoid(k), sigmoid(k)]}; }", -50),
        ("for k in [750] { each p(y | a) = {*: [1 - sigmoid(k), sigmoid(k)]}; }", -750),
        ("p(y | a) = noisy_or(a: sigmoid(40))", -40),
        ("p(y | a) = noisy_or(a: sigmoid(750), else: 1 - 1e-200)", -750 - LOG_1E200),
        ("param w = 750; p(y | a) = noisy_or(a: sigmoid(w))", -750),
        ("p(y | a) = noisy_max(a: [[1, 0], [1e-200, 1]], else: [1e-200, 1])", -2 * LOG_1E200),
        ("p(y | a) = noisy_max(a == 1: [exp(-800), 1])", -800),
        ("p(y | a) = noisy_min(a: [[0, 1], [exp(-800), 1]])", -800),
        ("clique <y, a> psi = exp(-800 * (1 - y))", -800),
        ("clique <y, a> psi = exp(800 * y)", -800),
        ("clique <y> psi = [exp(-800), 1]", -800),
        ("const E = [800, 0]; clique <y> psi = exp(-E)", -800),
        ("clique <y> energy = [-log(sigmoid(-750)), 0]", -750),
    ],
)
def test_tiny_probability_stays_positive(statement, expected):
    model = pgmc.parse(f"node a, y; p(a) = [0, 1]; {statement};").compile()
    assert model.given(a=1, y=0).log_evidence() == pytest.approx(expected, rel=1e-9)


def test_table_that_float64_can_hold_stays_a_param():
    text = """const mask = [[1, 0], [0, 1]]; node a, b;
        p(a) = [1 - sigmoid(50), sigmoid(50)]; clique <a, b> psi = mask * exp([0, -30]);"""
    first, second = lower_text(text).definition.params
    np.testing.assert_allclose(first.value, [np.exp(-50), 1], rtol=1e-12)
    np.testing.assert_allclose(second.value, [[1, 0], [0, np.exp(-30)]], rtol=1e-12)


@pytest.mark.parametrize("one", ["0.5 + 0.5", "0.1 * 10", "exp(0)", "1 - 0.0", "1 ** 0.5"])
def test_exact_zero_stays_zero(one):
    model = pgmc.parse(f"node y; p(y) = bernoulli({one});").compile()
    assert model.marginal("y")[0] == 0
