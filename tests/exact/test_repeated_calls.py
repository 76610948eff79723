"""Repeated queries are dispatched to other plans, which give the same results."""

import numpy as np
import pytest
from oracle import KINDS, RandomModel, log_sum

import pgmc
from pgmc_engine.queries import engine
from pgmc_runtime import ImpossibleEvidence, likelihood


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("kind", KINDS)
def test_one_query_under_changing_evidence(build, kind, monkeypatch):
    monkeypatch.setattr(engine, "_HOT_INDICATOR_PATTERNS", 4)
    for seed in range(4):
        oracle = RandomModel([seed, KINDS.index(kind)], kind, nodes=6, extreme=seed % 2)
        model, names = build(oracle.text), oracle.names[2:4]
        for _ in range(12):
            given, table = oracle.evidence(likelihood)
            case = model.given(given)
            assert_close(case.log_weight(), log_sum(table))
            if log_sum(table) == -np.inf:
                with pytest.raises(ImpossibleEvidence):
                    case.best()
                continue
            assert_close(case.marginal(names[0]).probs, oracle.posterior(table, names[0]))
            assert_close(case.joint(*names).probs, oracle.posterior(table, *names))
            for targets in (oracle.names, names):
                best, summed = case.best(*targets), oracle.summed_to(table, targets)
                assert_close(
                    [best.log_weight, summed[oracle.position(best.states, targets)]], summed.max()
                )


def test_ties_do_not_depend_on_earlier_calls(build):
    random = np.random.default_rng(0)
    pairs = [(i, j) for i in range(8) for j in range(i) if random.random() < 0.4]
    text = "node " + ", ".join(f"n{i}" for i in range(8)) + ";"
    text += "".join(f"clique <n{i}, n{j}> psi = [[1, 3], [3, 1]];" for i, j in pairs)
    used = build(text)
    for _ in range(15):
        given = {f"n{i}": int(random.integers(2)) for i in random.permutation(8)[:2]}
        assert used.given(given).best().states == build(text).given(given).best().states


@pytest.mark.parametrize("draws", [1, 3, 8])
def test_a_few_draws_at_a_time_follow_the_posterior(draws):
    for kind, extreme in (("directed", False), ("mixed", True)):
        oracle = RandomModel(5, kind, nodes=4, zeros=False, extreme=extreme)
        (given, table), random = oracle.evidence(likelihood), np.random.default_rng(0)
        case, counts = pgmc.parse(oracle.text).compile().given(given), np.zeros(oracle.sizes)
        for _ in range(1200 // draws):
            drawn = case.sample(draws, seed=random)
            for i in range(draws):
                counts[oracle.position({n: drawn[n][i] for n in drawn}, oracle.names)] += 1
        expected = 1200 * oracle.posterior(table, *oracle.names)
        assert (abs(counts - expected) <= 5 * np.sqrt(expected) + 2 * (expected > 1e-9)).all()


def test_intervention_cache_is_keyed_on_state_and_params(build):
    model = build("node a, b; p(a) = [0.5, 0.5]; p(b | a) = [[0.9, 0.1], [0.3, 0.7]];")
    changed = model.with_params({"p(b|a)": [[0.6, 0.4], [0.2, 0.8]]})
    for _ in range(2):
        actual = [one.do(a=state).marginal("b")[1] for one in (model, changed) for state in (0, 1)]
        assert_close(actual, [0.1, 0.7, 0.4, 0.8])
