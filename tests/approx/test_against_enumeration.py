"""Each method on small random models, whose every assignment is enumerated."""

import numpy as np
import pytest
from oracle import KINDS, RandomModel, log_sum

from pgmc_runtime import ImpossibleEvidence, likelihood


class RandomTree(RandomModel):
    """Factors of two or three nodes that form no loop, some of them stated twice."""

    def __init__(self, seed, extreme):
        super().__init__(seed, "undirected", nodes=7, extreme=extreme)
        self.lines, self.log_table = self.lines[:7], np.zeros(self.sizes)
        self._add_clique([0])
        joined = 1
        while joined < 7:
            new = range(joined, min(joined + self.random.integers(1, 3), 7))
            scope = [int(self.random.integers(joined)), *new]
            for _ in range(self.random.integers(1, 3)):
                self._add_clique(self.random.permutation(scope).tolist())
            self._add_clique(scope[-1:])
            joined += len(new)
        self.text = "\n".join(self.lines)


def generate_cases(build, models):
    """Yield the cases with possible evidence; assert that every method raises on the others."""
    for oracle in models:
        given, table = oracle.evidence(likelihood)
        case = build(oracle.text).given(given)
        if table.max() > -np.inf:
            yield oracle, case, table
            continue
        for method in ("bp", "gibbs"):
            with pytest.raises(ImpossibleEvidence):
                case.marginals(method=method)
        with pytest.raises(ImpossibleEvidence):
            case.best(method="approx")


@pytest.mark.parametrize("extreme", [False, True])
def test_bp_is_exact_on_trees(build, extreme):
    for oracle, case, table in generate_cases(
        build, (RandomTree(seed, extreme) for seed in range(16))
    ):
        result = case.marginals(method="bp")
        assert result.info.tree and result.info.converged
        assert result.info.log_weight == pytest.approx(log_sum(table), abs=1e-9)
        for name in oracle.names:
            np.testing.assert_allclose(
                result[name].probs, oracle.posterior(table, name), atol=1e-10
            )


def test_map_is_proved_optimal_on_trees(build):
    for _, case, table in generate_cases(build, (RandomTree(seed, False) for seed in range(8))):
        best = case.best(method="approx")
        assert best.info.optimal and best.info.gap == 0
        assert best.log_weight == pytest.approx(table.max())


@pytest.mark.parametrize("kind", KINDS)
def test_map_is_found_and_bounded_on_cyclic_graphs(build, kind):
    models = (RandomModel(seed, kind, nodes=7, extreme=seed % 3 == 0) for seed in range(10))
    for oracle, case, table in generate_cases(build, models):
        best = case.best(method="approx", iterations=10)
        assert table[oracle.position(best.states, oracle.names)] == pytest.approx(best.log_weight)
        assert best.log_weight == pytest.approx(table.max())
        assert best.info.upper_bound >= table.max() - 1e-9


@pytest.mark.parametrize("kind", KINDS)
def test_bp_never_excludes_feasible_state(build, kind):
    for oracle, case, table in generate_cases(
        build, (RandomModel(seed, kind) for seed in range(10))
    ):
        result = case.marginals(method="bp")
        assert np.isfinite(result.info.log_weight)
        for name in oracle.names:
            assert result[name].probs.sum() == pytest.approx(1)
            assert (result[name].probs[oracle.posterior(table, name) > 0] > 0).all()


@pytest.mark.parametrize("kind", KINDS)
def test_gibbs_samples_are_feasible_and_match_posterior(build, kind):
    mixed = 0
    for oracle, case, table in generate_cases(
        build, (RandomModel(seed, kind) for seed in range(8))
    ):
        samples = case.sample(20, method="gibbs", iterations=8, seed=0)
        for i in range(20):
            states = {name: samples[name][i] for name in oracle.names}
            assert table[oracle.position(states, oracle.names)] > -np.inf
        result = case.marginals(method="gibbs", iterations=150, seed=0, chains=100)
        mixed += result.info.mixed
        for name in oracle.names if result.info.mixed else []:
            error = np.abs(result[name].probs - oracle.posterior(table, name)).max()
            assert error < 2.5 / np.sqrt(result.info.ess)
    assert mixed >= 3
