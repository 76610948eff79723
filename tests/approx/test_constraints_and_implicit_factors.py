"""Hard constraints, implicit causal-independence factors, and their diagnostics."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import pgmc
from pgmc_engine.approx.graph import Graph
from pgmc_engine.approx.mixing import VisitCounts
from pgmc_runtime import ImpossibleEvidence, ModelError, TooLarge

SPECS = Path(__file__).parents[2] / "specs"
RING = """
const N = 3;
node c[N];
for i in 0..N-1 { clique <c[i], c[(i+1)%N]> psi = c[i] != c[(i+1)%N]; }
"""
CAUSES = "node a[10]; for i in 0..9 { p(a[i]) = bernoulli(0.1 + i / 20); }\n"
HEAD = "p(y | a[i] for i in 0..9) = "
WIDE_CPDS = {
    "noisy_or": f"node y; {HEAD} noisy_or(a[i]: 0.1 + i / 12 for i in 0..9);",
    "any": f"node y; {HEAD} exactly(any(a[i] for i in 0..9));",
    "min": f"node y; {HEAD} exactly(min(a[i] for i in 0..9));",
    "sum": f"node y; {HEAD} exactly(1 if sum(a[i] for i in 0..9) >= 3 else 0);",
    "noisy_max": f"""node y : 0..2;
        {HEAD} noisy_max(a[i]: [[1, 0, 0], [0.6, 0.3, 0.1]] for i in 0..9);""",
    "noisy_min": f"""node y : 0..2;
        {HEAD} noisy_min(a[i]: [[0, 0.05, 0.95], [0.1, 0.3, 0.6]] for i in 0..9);""",
}


def test_contradiction_around_cycle_raises_impossible_evidence(build):
    model = build(RING, N=7)
    for method in ("bp", "gibbs"):
        with pytest.raises(ImpossibleEvidence):
            model.marginals(method=method)
    with pytest.raises(ImpossibleEvidence):
        model.best(method="approx")


def test_gibbs_mixes_across_deterministic_cpd(build):
    case = build("""
        node a, b, either, seen;
        p(a) = [0.99, 0.01];
        p(b) = [0.95, 0.05];
        clique <a, b> psi = [[1, 2], [2, 1]];
        p(either | a, b) = exactly(1 if a == 1 or b == 1 else 0);
        p(seen | either) = [[0.95, 0.05], [0.02, 0.98]];
    """).given(seen=1)
    result = case.marginals(method="gibbs", seed=0)
    assert result.info.mixed
    for name, exact in case.marginals().items():
        np.testing.assert_allclose(result[name].probs, exact.probs, atol=0.015)


def test_gibbs_mixes_on_constrained_ring(build):
    model = build(RING + "clique <c[5]> psi = [1, 3];", N=200)
    result = model.marginals(method="gibbs", iterations=200, seed=0)
    assert result.info.mixed
    np.testing.assert_allclose(result["c"].probs[:, 1], [0.25, 0.75] * 100, atol=0.03)


def test_gibbs_warns_when_constraints_prevent_mixing(build):
    info = (
        build("""
            node p[8] : 1..8;
            for i in 0..7, j in i+1..7 { clique <p[i], p[j]> psi = p[i] != p[j]; }
        """)
        .marginals(method="gibbs", iterations=40, seed=0)
        .info
    )
    assert not info.mixed and "zeros" in str(info)
    json.dumps(dataclasses.asdict(info), allow_nan=False)


def test_gibbs_warns_when_couplings_prevent_mixing(build):
    model = build(RING.replace("psi =", "energy = 5000 if").replace("]; }", "] else 0; }"), N=9)
    info = model.marginals(method="gibbs", iterations=40, seed=0).info
    assert info.r_hat > 2 and info.ess < 2 * info.chains and "strong couplings" in str(info)


@pytest.mark.parametrize("stay", [0.5, 0.9])
def test_effective_sample_size_matches_autocorrelation(stay):
    chains, sweeps = 50, 800
    flips = np.random.default_rng(0).random((sweeps, chains, 1)) > stay
    visits = VisitCounts(Graph(np.array([2]), np.zeros(2), ()), np.array([0]), chains, sweeps)
    for states in (flips.cumsum(axis=0) % 2).astype(np.uint8):
        visits.add_states(states)
    r_hat, ess, _ = visits.compute_diagnostics()
    assert ess[0] == pytest.approx(chains * sweeps * (1 - stay) / stay, rel=0.2)
    assert 1 <= r_hat[0] < 1.02


def test_gibbs_samples_barren_nodes_independently(build):
    model = build("""
        node s[40];
        p(s[0]) = [0.3, 0.7];
        p(s[1] | s[0]) = exactly(s[0]);
        for i in 2..39 { p(s[i] | s[i-1], s[i-2]) = exactly((s[i-1] + s[i-2]) % 2); }
    """)
    result = model.marginals(method="gibbs", iterations=400, seed=0)
    assert result.info.mixed and result.info.ess > 5000
    np.testing.assert_allclose(result["s"].probs, model.marginal("s").probs, atol=0.02)


def test_bp_warns_when_not_converged(build):
    model = build(RING.replace("psi = c[i] != c[(i+1)%N]", "psi = [[9, 1], [2, 5]]"))
    info = model.marginals(method="bp", iterations=2).info
    assert not info.converged and "not converged" in str(info)
    assert model.marginals(method="bp").info.converged


def test_sudoku_is_solved_or_proved_impossible():
    model = pgmc.read(SPECS / "sudoku.pgm").compile()
    clues = "008060000020800000070000201007603500030001000400700002600020000000900007041050000"
    grid = np.array([int(digit) or None for digit in clues]).reshape(9, 9)
    best = model.given(cell=grid).best(method="approx")
    solved = np.asarray(best.states["cell"])
    for groups in (solved, solved.T, solved.reshape(3, 3, 3, 3).swapaxes(1, 2).reshape(9, 9)):
        assert (np.sort(groups) == np.arange(1, 10)).all()
    assert best.info.optimal and solved[0, :2].tolist() == [3, 5]
    grid[0, 0] = 9  # which clashes with no clue
    with pytest.raises(ImpossibleEvidence):
        model.given(cell=grid).best(method="approx")


@pytest.mark.parametrize("observed", [None, 0, 1])
@pytest.mark.parametrize("cpd", WIDE_CPDS)
def test_implicit_factors_match_exact_inference(cpd, observed):
    case = pgmc.parse(CAUSES + WIDE_CPDS[cpd]).compile().given(y=observed)
    exact, beliefs = case.marginals(), case.marginals(method="bp")
    sampled = case.marginals(method="gibbs", iterations=40, chains=300, seed=0)
    for name in exact:
        np.testing.assert_allclose(beliefs[name].probs, exact[name].probs, atol=1e-9)
        if sampled.info.mixed or cpd.startswith("noisy"):
            np.testing.assert_allclose(sampled[name].probs, exact[name].probs, atol=0.05)
    assert beliefs.info.log_weight == pytest.approx(case.log_weight())
    best = case.best(method="approx", iterations=20)
    assert best.log_weight == pytest.approx(case.given(best.states).log_weight())
    assert best.log_weight == pytest.approx(case.best().log_weight)
    assert best.info.upper_bound >= best.log_weight


def test_leaky_noisy_ors_with_shared_causes(build):
    case = build(f"""
        {CAUSES} node y[4], z;
        for j in 0..3 {{
          p(y[j] | a[i] for i in 0..9) =
            noisy_or(a[i]: ((i + 3*j) % 7 + 1) / 20 for i in 0..9, else: 0.02 * (j + 1));
        }}
        p(z | y[3]) = [[0.8, 0.2], [0.3, 0.7]];
    """).given(y=[1, 0, 1, None], z=1)
    exact = case.marginals()
    for options in ({"method": "bp"}, {"method": "gibbs", "iterations": 60, "chains": 300}):
        result = case.marginals(seed=0, **options)
        for name in exact:
            np.testing.assert_allclose(result[name].probs, exact[name].probs, atol=0.025)
    assert case.best(method="approx", iterations=20).log_weight == pytest.approx(
        case.best().log_weight
    )


def test_noisy_or_with_hundreds_of_parents():
    model = pgmc.parse("""
        node a[400], y;
        for i in 0..399 { p(a[i]) = [0.999, 0.001]; }
        p(y | a[i] for i in 0..399) = noisy_or(a[i]: 0.5 for i in 0..399);
    """).compile()
    assert model.marginals(method="bp")["y"][0] == pytest.approx(0.9995**400)
    samples = model.given(y=1).sample(2, method="gibbs", iterations=1, seed=0)
    assert samples["a"].any(axis=1).all()


def test_sum_with_too_many_totals_raises_too_large():
    model = pgmc.parse("""
        node a[300], y;
        for i in 0..299 { p(a[i]) = uniform; }
        p(y | a[i] for i in 0..299) = exactly(sum(a[i] for i in 0..299) % 2);
    """).compile()
    with pytest.raises(TooLarge, match="running totals"):
        model.marginals(method="bp")


def test_exhausted_search_is_not_reported_as_impossible(monkeypatch):
    for module in ("gibbs", "decoding", "methods"):
        monkeypatch.setattr(f"pgmc_engine.approx.{module}.SEARCH_BUDGET", 10_000_000)
    pigeons = pgmc.parse("""
        node p[12] : 1..11;
        for i in 0..11, j in i+1..11 { clique <p[i], p[j]> psi = p[i] != p[j]; }
    """).compile()
    assert "may be impossible" in str(pigeons.marginals(method="bp").info)
    for query in (lambda: pigeons.sample(1, method="gibbs"), lambda: pigeons.best(method="approx")):
        with pytest.raises(ModelError, match="did not prove"):
            query()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "bp", "dampin": 0.5}, TypeError, "did you mean 'damping'"),
        ({"method": "bp", "damping": 1}, ValueError, "damping must be"),
        ({"method": "bp", "iterations": 0}, ValueError, "iterations must be"),
        ({"method": "gibbs", "chains": 2.5}, ValueError, "chains must be"),
        ({"method": "gibbs", "iterations": 5, "warmup": 5}, ValueError, "less than iterations"),
    ],
)
def test_invalid_option_error_names_option(options, error, message):
    with pytest.raises(error, match=message):
        pgmc.parse(RING, const={"N": 4}).compile().marginals(**options)
