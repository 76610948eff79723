"""Each query that takes a method, with batches, continuous nodes, soft evidence and sequences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pgmc
from pgmc_runtime import BadEvidence, ImpossibleEvidence, TooLarge, likelihood

TREE = """
node a, b, c;
node x : real;
node n : count;
param mu[a] = [0, 2];
clique <a, b> psi = [[2, 1], [1, 3]];
clique <b, c> psi = [[2, 0], [1, 3]];
p(x | a) = normal(mu[a], 1);
p(n | b, c) = poisson(1 + b + 2 * c);
"""
GRID = """
const H = 100, W = 100, K = 2;
node s[H, W] : 0..K-1;
for i in 0..H-1, j in 0..W-1 {
  if i+1 < H { clique <s[i,j], s[i+1,j]> energy = 0.3 * (s[i,j] != s[i+1,j]); }
  if j+1 < W { clique <s[i,j], s[i,j+1]> energy = 0.3 * (s[i,j] != s[i,j+1]); }
}
"""
ROWS = {"b": [0, 0, "?", None], "c": [0, 1, 0, 1]}  # the second is impossible, the third bad


@pytest.fixture(scope="module")
def tree():
    return pgmc.parse(TREE).compile()


def compile_grid(**const):
    return pgmc.parse(GRID, const=const).compile()


def test_log_evidence(tree):
    case = tree.given(x=0.4, c=1)
    actual = case.log_evidence(method="bp")
    assert actual == pytest.approx(case.log_evidence()) and actual.info.converged
    batch = tree.given_rows(ROWS, on_error="nan")
    actual = batch.log_evidence(method="bp")
    assert_allclose(actual, batch.log_evidence())
    assert [info is None for info in actual.info] == [False, True, True, False]


def test_log_evidence_of_sequences():
    model = pgmc.parse("time t; node y[t]; clique <y[t-1], y[t]> psi = [[3, 1], [1, 2]];").compile()
    for case in (model.given(y=[0, None, 1]), model.given_rows([{"y": [1, 0]}, {"y": [0] * 4}])):
        assert_allclose(case.log_evidence(method="bp"), case.log_evidence())


def test_moments_of_continuous_nodes(tree):
    batch = tree.given_rows(ROWS, on_error="nan")
    actual, exact = (batch.marginals("x", "a", "n", method=method) for method in ("bp", None))
    assert_allclose(actual["a"].probs, exact["a"].probs)
    for name in ("x", "n"):
        assert_allclose(actual[name].mean, exact[name].mean)
        assert_allclose(actual[name].variance, exact[name].variance)
    sampled = tree.marginal("x", method="gibbs", seed=0)
    assert sampled.mean == pytest.approx(tree.marginal("x").mean, abs=0.05) and sampled.info.mixed
    with pytest.raises(BadEvidence, match="several parents"):
        tree.marginal("n", method="bp")


def test_map_may_omit_only_observed_nodes(tree):
    case = tree.given(c=0)
    assert case.best("b", "a", method="approx").states == case.best("b", "a").states
    with pytest.raises(BadEvidence, match="b must be observed or named"):
        case.best("a", method="approx")


def test_map_has_log_joint_if_z_is_tractable():
    small = compile_grid(H=4, W=5)
    assert small.best(method="approx").log_joint == pytest.approx(small.best().log_joint)
    for side in (30, 70):
        assert compile_grid(H=side, W=side).best(method="approx", iterations=1).log_joint is None


def test_seed_accepts_generator(tree):
    first, second = (
        tree.marginal("a", method="gibbs", seed=np.random.default_rng(1), chains=None).probs
        for _ in range(2)
    )
    assert np.array_equal(first, second)


def test_short_run_is_not_reported_as_mixed(tree):
    for seed in range(4):
        assert not tree.marginals(method="gibbs", iterations=2, chains=1, seed=seed).info.mixed


def test_likelihoods_on_large_array_multiply():
    model, rng = compile_grid(H=1, W=1100), np.random.default_rng(0)
    first, second = rng.random((2, 1, 1100, 2))
    more = {"s[0,3]": likelihood([1, 9]), "s[0,7]": 1}
    case = model.given(s=likelihood(first)).given(more).given(s=likelihood(second))
    product = first * second
    product[0, 3] *= [1, 9]
    product[0, 7] *= [0, 1]
    exact = model.given(s=likelihood(product)).marginal("s").probs
    assert_allclose(case.marginal("s", method="bp").probs, exact, atol=1e-10)
    assert_allclose(case.marginal("s").probs, exact, atol=1e-10)
    rows = {"s": likelihood(np.stack([first, second]))}
    batch = model.given(more).given(s=likelihood(second)).given_rows(rows)
    assert_allclose(batch.marginal("s", method="bp").probs[0], exact, atol=1e-10)
    with pytest.raises(ImpossibleEvidence):
        model.given(s=likelihood(product)).given({"s[0,7]": 0}).best(method="approx")


def test_wide_grid_raises_too_large_before_grounding(monkeypatch):
    model = compile_grid()
    with monkeypatch.context() as patch:
        patch.setattr("pgmc_engine.queries.structure.FactorGraph", None)
        for query in (model.marginals, model.log_z):
            with pytest.raises(TooLarge, match='method="bp"'):
                query()
    observed = np.zeros((100, 100))
    observed[50, 50] = np.nan
    assert model.given(s=observed).marginal("s[50,50]")[1] == pytest.approx(1 / (1 + np.exp(1.2)))


def test_dense_graph_raises_too_large_before_order_search(monkeypatch):
    monkeypatch.setattr("pgmc_engine.plan.ordering._FillGraph", None)
    model = pgmc.parse("""
        node v[90], h[70];
        for i in 0..89, j in 0..69 { clique <v[i], h[j]> energy = v[i] * h[j]; }
    """).compile()
    with pytest.raises(TooLarge, match='method="bp"'):
        model.marginals()
    monkeypatch.undo()
    assert model.given(v=[0] * 89 + [None]).marginal("v[89]")[1] < 1e-9


def test_oversized_tables_raise_too_large():
    model = pgmc.parse(GRID.replace("0.3", "(i + j)"), const={"K": 256}).compile()
    with pytest.raises(TooLarge, match="9,900 tables of 65,536 entries"):
        model.marginals(method="bp")
