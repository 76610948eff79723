"""Random directed, undirected and mixed models agree with enumeration on every call."""

import numpy as np
import pytest
from oracle import KINDS, RandomModel, log_sum

from pgmc_runtime import ImpossibleEvidence, likelihood

pytestmark = [
    pytest.mark.parametrize("extreme", [False, True], ids=["plain", "extreme"]),
    pytest.mark.parametrize("kind", KINDS),
]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-10)


def iterate_models(build, kind, extreme, count):
    for seed in range(count):
        oracle = RandomModel([seed, extreme, KINDS.index(kind)], kind, extreme=extreme)
        yield oracle, build(oracle.text)


def choose_names(oracle):
    return oracle.random.permutation(oracle.names)[: oracle.random.integers(1, 4)].tolist()


def test_one_case(build, kind, extreme):
    for oracle, model in iterate_models(build, kind, extreme, 25):
        log_z = log_sum(oracle.log_table)
        assert_close(model.log_z(), log_z)
        for _ in range(2):
            given, table = oracle.evidence(likelihood)
            case, names, weight = model.given(given), choose_names(oracle), log_sum(table)
            assert_close(case.log_weight(), weight)
            if weight == -np.inf:
                assert case.log_evidence() == -np.inf
                for ask in (case.marginals, case.joint, case.best):
                    with pytest.raises(ImpossibleEvidence):
                        ask(*names)
                continue
            assert_close(case.log_evidence(), weight - log_z)
            for _ in range(3):  # a pattern that recurs gets a plan of its own
                for targets in ([], names):
                    for name, marginal in case.marginals(*targets).items():
                        assert_close(marginal.probs, oracle.posterior(table, name))
            assert_close(case.joint(*names).probs, oracle.posterior(table, *names))


def test_best_and_top(build, kind, extreme):
    for oracle, model in iterate_models(build, kind, extreme, 25):
        given, table = oracle.evidence(likelihood)
        if log_sum(table) == -np.inf:
            continue
        for targets in ([], choose_names(oracle)):
            names = targets or oracle.names
            summed = oracle.summed_to(table, names)
            expected = np.sort(summed[summed > -np.inf])[::-1][:6]
            best, top = model.given(given).best(*targets), model.given(given).top(6, *targets)
            assert_close(best.log_joint, expected[0] - log_sum(oracle.log_table))
            assert_close([one.log_weight for one in top], expected)
            indices = [oracle.position(one.states, names) for one in [best, *top]]
            assert_close([summed[index] for index in indices], [expected[0], *expected])
            assert len(set(indices[1:])) == len(top)


def test_rows(build, kind, extreme):
    for oracle, model in iterate_models(build, kind, extreme, 15):
        rows, tables = zip(*(oracle.evidence(likelihood if i % 4 else None) for i in range(7)))
        if oracle.random.random() < 0.5:  # a complete column is sliced, and needs no indicator
            name = oracle.names[0]
            states = oracle.random.integers(oracle.sizes[0], size=7)
            rows, tables = zip(
                *((row, t) for row, t in zip(rows, tables) if name not in row),
                ({}, oracle.log_table),
            )
            rows = [row | {name: oracle.states[name][s]} for row, s in zip(rows, states)]
            picked = np.arange(oracle.sizes[0]).reshape(-1, *[1] * (len(oracle.names) - 1))
            tables = [np.where(picked == s, t, -np.inf) for t, s in zip(tables, states)]
        batch, names = model.given_rows(rows, on_error="nan"), choose_names(oracle)
        weights = np.array([log_sum(table) for table in tables])
        assert_close(batch.log_weight(), weights)
        every, few, joint = batch.marginals(), batch.marginals(*names), batch.joint(*names)
        best, top = batch.best(*names), batch.top(2)
        for row, table in enumerate(tables):
            if weights[row] == -np.inf:
                assert np.isnan(joint.probs[row]).all() and np.isnan(few[names[0]].probs[row]).all()
                assert best.states[names[0]][row] is None
                continue
            for name, marginal in [*every.items(), *few.items()]:
                assert_close(marginal.probs[row], oracle.posterior(table, name))
            assert_close(joint.probs[row], oracle.posterior(table, *names))
            summed = oracle.summed_to(table, names)
            states = {name: column[row] for name, column in best.states.items()}
            assert_close(
                [best.log_weight[row], summed[oracle.position(states, names)]], summed.max()
            )
            assert_close(
                [one.log_weight[row] for one in top], np.sort(table, None)[::-1][: len(top)]
            )
        if (weights == -np.inf).any():
            with pytest.raises(ImpossibleEvidence) as error:
                model.given_rows(rows).marginals(*names)
            assert error.value.rows == np.flatnonzero(weights == -np.inf).tolist()


def assert_drawn_from(oracle, table, draws):
    count = len(draws[oracle.names[0]])
    indices = [np.argmax(draws[n][:, None] == oracle.states[n], axis=1) for n in oracle.names]
    observed = np.bincount(np.ravel_multi_index(indices, oracle.sizes), minlength=table.size)
    expected = count * oracle.posterior(table, *oracle.names).ravel()
    assert not observed[expected < 1e-9].any()
    assert np.all(np.abs(observed - expected) < 5 * np.sqrt(expected) + 4)


def test_samples(build, kind, extreme):
    for oracle, model in iterate_models(build, kind, extreme, 15):
        cases = [({}, oracle.log_table), oracle.evidence(likelihood), oracle.evidence()]
        cases = [(given, table) for given, table in cases if log_sum(table) > -np.inf]
        draws = model.given_rows([given for given, _ in cases]).sample(4000, seed=1)
        for row, (given, table) in enumerate(cases):
            assert_drawn_from(oracle, table, model.given(given).sample(4000, seed=row))
            assert_drawn_from(oracle, table, {name: rows[row] for name, rows in draws.items()})


def test_information(build, kind, extreme):
    for oracle, model in iterate_models(build, kind, extreme, 10):
        given, table = oracle.evidence(likelihood)
        subject, *others = oracle.names
        if log_sum(table) == -np.inf:
            continue
        actual = model.given(given).information(subject, among=others)
        rows = model.given_rows([given, given]).information(subject, among=others)
        assert np.all(np.diff(list(actual.values())) < 1e-12)
        for name in others:
            joint = oracle.posterior(table, subject, name)
            entropies = [
                -np.sum(p[p > 0] * np.log(p[p > 0])) for p in (joint.sum(0), joint.sum(1), joint)
            ]
            assert_close([actual[name], *rows[name]], entropies[0] + entropies[1] - entropies[2])
