"""Counts the planner's calls, so that disabling a fast path of the engine fails a test."""

from itertools import combinations, islice

import numpy as np
import pytest
from oracle import RandomModel
from scipy import stats

import pgmc
from pgmc_engine.factors import values
from pgmc_engine.queries.structure import Structure

ORACLE = RandomModel(3, "directed", nodes=12, zeros=False, states=2)
PATTERNS = [
    {name: ORACLE.states[name][0] for name in names} for names in combinations(ORACLE.names, 3)
]


@pytest.fixture
def planned(monkeypatch):
    """The pattern and the search budget of each request for a program."""
    calls, get_program = [], Structure.get_program

    def record(self, problem, search_budget, *arguments):
        calls.append((problem.pattern, search_budget))
        return get_program(self, problem, search_budget, *arguments)

    monkeypatch.setattr(Structure, "get_program", record)
    return calls


def test_a_recurring_pattern_is_planned_at_length_once(build, planned):
    case = build(ORACLE.text).given(PATTERNS[0])
    for _ in range(10):
        case.marginal("n11")
    assert [len(pattern.observed) for pattern, budget in planned if budget > 100] == [3]
    assert len(planned) <= 2


def test_changing_patterns_share_an_indicator_plan(build, planned):
    model = build(ORACLE.text)
    for evidence in PATTERNS[:60]:
        model.given(evidence).marginals()
    assert len(planned) <= 4


def test_one_target_under_changing_patterns_gets_its_own_indicator_plan(build, planned):
    model = build(ORACLE.text)
    for evidence in PATTERNS[:80]:
        model.given(evidence).marginal("n11")
    pattern, _ = planned[-1]
    assert (len(pattern.targets), len(pattern.indicated)) == (1, 12) and len(planned) <= 5


def test_a_unique_map_assignment_needs_no_plan_for_its_pattern(build, planned):
    model = build(ORACLE.text)
    for evidence in PATTERNS[:30]:
        model.given(evidence).best()
    assert 0 < len(planned) <= 3


def test_a_batch_is_planned_once(build, planned):
    build(ORACLE.text).given_rows(list(islice(PATTERNS, 100))).joint("n0", "n11")
    assert len(planned) == 1


@pytest.mark.parametrize("missing_rate", [0, 0.3])
def test_densities_with_constant_parameters_are_stacked(build, monkeypatch, missing_rate):
    rng, names = np.random.default_rng(0), [f"x{i}" for i in range(9)]
    means, data = rng.uniform(1, 3, (9, 3)), rng.poisson(2, (9, 20)) * 1.0
    text = "node c : 0..2; p(c) = uniform;"
    for i, name in enumerate(names):
        kind, form = ("real", "normal({}[c], 1.5)") if i < 6 else ("count", "poisson({}[c])")
        text += f"node {name} : {kind}; param m{i}[c] = {means[i].tolist()};"
        text += f"p({name} | c) = {form.format(f'm{i}')};"
    data[rng.random(data.shape) < missing_rate] = np.nan
    normal = stats.norm(means[:6, None], 1.5).logpdf(data[:6, :, None])
    poisson = stats.poisson(means[6:, None]).logpmf(data[6:, :, None])
    expected = np.exp(np.nansum([*normal, *poisson], axis=0)) / 3
    model = build(text)
    monkeypatch.delattr(values.FactorValues, "bind")  # which evaluates templates one by one
    batch = model.given_rows(dict(zip(names, data)))
    np.testing.assert_allclose(batch.joint("c").probs, expected / expected.sum(axis=1)[:, None])
    for row in [0, 1, 2] * 4:
        case = model.given(dict(zip(names, data[:, row])))
        np.testing.assert_allclose(case.log_weight(), np.log(expected[row].sum()))


def test_new_params_reuse_the_plans(monkeypatch):
    model = pgmc.parse(ORACLE.text).compile()
    expected = model.given(PATTERNS[0]).joint("n5", "n11").probs
    monkeypatch.delattr("pgmc_engine.plan.programs.search_order")
    actual = model.with_params(model.params).given(PATTERNS[0]).joint("n5", "n11").probs
    np.testing.assert_allclose(actual, expected)
