"""The approximate methods with extreme magnitudes, and under the memory limit."""

import itertools
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pgmc
from pgmc_runtime import TooLarge

PSI = "clique <a, b> psi = [[1, 1], [1, 3]];"
# In each model, P(b = 1) is 0.75 under the evidence.
LARGE_TERMS = {
    "observed": (f"node a, b; clique <a> energy = 1e20 * a; {PSI}", {"a": 1}),
    "same scope": (f"node a, b; clique <a, b> energy = 1e20 * a; {PSI}", {"a": 1}),
    "favored": (f"node a, b; clique <a, b> energy = -1e20 * a; {PSI}", {}),
    "forced by a zero": (
        f"node a, b, c; clique <a, b> energy = 1e20 * a; clique <a, c> psi = a == c; {PSI}",
        {"c": 1},
    ),
    "forced by a larger term": (
        f"node a, b; clique <a, b> energy = 1e20 * a; clique <a> energy = -1e30 * a; {PSI}",
        {},
    ),
    "two states remain": (
        "node b : 0..2; clique <b> energy = 1e20 * (b < 2); clique <b> psi = [1, 3, 0];",
        {},
    ),
    "outlier": (
        f"node a, b; node x : real; p(x | a, b) = normal(0, 2 - a); {PSI}",
        {"a": 1, "x": 999999999},
    ),
}


@pytest.mark.parametrize("name", LARGE_TERMS)
def test_large_term_does_not_absorb_other_factors(build, name):
    text, evidence = LARGE_TERMS[name]
    case = build(text).given(evidence)
    assert case.marginal("b", method="bp")[1] == pytest.approx(0.75)
    assert case.marginal("b", method="gibbs", seed=0)[1] == pytest.approx(0.75, abs=0.02)
    best = case.best(method="approx")
    assert best.states["b"] == 1 and best.info.optimal
    assert best.log_weight == pytest.approx(case.log_weight(method="bp"), rel=1e-12)


def make_penalized_model(seed, edges):
    """Return a spec with energies of 1e20 that can be avoided, and its exact log weights."""
    rng, lines = np.random.default_rng(seed), ["node s[6] : 0..2;"]
    states, feasible = list(itertools.product(range(3), repeat=6)), rng.integers(3, size=6)
    totals = [Fraction()] * len(states)
    for (i, j), is_large in itertools.product(edges, (False, True)):
        table = 1e20 * (rng.random((3, 3)) < 0.4) if is_large else rng.normal(size=(3, 3))
        table[feasible[i], feasible[j]] *= not is_large
        table -= is_large * 1e20 * rng.integers(2)
        lines.append(f"clique <s[{i}], s[{j}]> energy = {table.tolist()};")
        totals = [total - Fraction(table[s[i], s[j]]) for total, s in zip(totals, states)]
    maximum = max(totals)
    return "\n".join(lines), np.reshape([float(total - maximum) for total in totals], (3,) * 6)


@pytest.mark.parametrize("seed", range(8))
def test_bp_is_exact_on_trees_with_large_penalties(seed):
    text, logs = make_penalized_model(seed, [(0, 1), (1, 2), (1, 3), (3, 4), (4, 5)])
    joint = np.exp(logs) / np.exp(logs).sum()
    expected = [np.moveaxis(joint, i, 0).reshape(3, -1).sum(axis=1) for i in range(6)]
    result = pgmc.parse(text).compile().marginal("s", method="bp")
    assert_allclose(result.probs, expected, atol=1e-9)


@pytest.mark.parametrize("seed", range(8))
def test_map_is_found_on_cycles_with_large_penalties(seed):
    text, logs = make_penalized_model(seed, [(i, (i + k) % 6) for i in range(6) for k in (1, 2)])
    best = pgmc.parse(text).compile().best(method="approx")
    assert logs[*best.states["s"]] == 0


def test_unavoidable_large_terms_give_a_warning():
    model = pgmc.parse(f"""node a, b, c; {PSI} clique <a, c> energy = 1e20 * (a + c != 0);
        clique <b, c> energy = 1e20 * (b + c != 2);""").compile()
    results = [model.marginals(method=method, seed=0) for method in ("bp", "gibbs")]
    for result in (*results, model.best(method="approx")):
        assert "float64 loses" in str(result.info) and "exact" not in str(result.info)


CAUSES = "node a[10]; for i in 0..9 { p(a[i]) = bernoulli(0.1 + i / 20); } input u : real;"
TINY_ENTRIES = {
    "noisy_or": "node y; p(y | a[i] for i in 0..9) = noisy_or(a[i]: sigmoid(u + i) for i in 0..9);",
    "noisy_max": """node y : 0..2; p(y | a[i] for i in 0..9) =
        noisy_max(a[i]: [[1, 0, 0], [0.5, 1e-200 * (i + 1), 0.5]] for i in 0..9);""",
    "logistic": "node y; p(y | a[0], a[1]) = bernoulli(sigmoid(u + 2 * a[0] + a[1]));",
}


@pytest.mark.parametrize("u, y", [(-750, 1), (750, 0)])
@pytest.mark.parametrize("name", TINY_ENTRIES)
def test_tiny_entries_do_not_underflow(name, u, y):
    case = pgmc.parse(CAUSES + TINY_ENTRIES[name]).compile().given(u=u, y=y, a=[1] + [None] * 9)
    expected = case.marginal("a").probs
    assert case.log_weight(method="bp") == pytest.approx(case.log_weight())
    assert_allclose(case.marginal("a", method="bp").probs, expected, atol=1e-9)
    sampled = case.marginal("a", method="gibbs", iterations=40, chains=300, seed=0)
    assert_allclose(sampled.probs, expected, atol=0.04)
    best = case.best(method="approx", iterations=20)
    assert best.log_weight == pytest.approx(case.best().log_weight)


CHAIN = "node s[{}] : 1..{}; for i in 1..{} {{ clique <s[i-1], s[i]> energy = {}; }}"


@pytest.mark.parametrize(
    "text, options",
    [
        (CHAIN.format(500_000, 1000, 499_999, "s[i] != s[i-1]"), {"method": "bp"}),
        (CHAIN.format(2000, 1000, 1999, "i * (s[i] != s[i-1])"), {"method": "gibbs"}),
        (CHAIN.format(1000, 2, 999, "s[i] != s[i-1]"), {"method": "gibbs", "chains": 10**9}),
    ],
    ids=["states", "tables", "chains"],
)
def test_oversized_run_raises_too_large_before_allocation(text, options):
    model = pgmc.parse(text).compile()
    tracemalloc.start()
    try:
        with pytest.raises(TooLarge, match="the limit is 4.0 GiB"):
            model.marginal("s[0]", **options)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()
