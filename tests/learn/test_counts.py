"""Expected counts against enumeration."""

import re

import numpy as np
import pytest
from oracle import KINDS, RandomModel, log_sum

import pgmc
from pgmc_engine.model import get_compiled_model
from pgmc_engine.queries.expectation import compute_expected_counts


def make_random_rows(oracle, count):
    """Return rows with missing values, and each row's log weight of every assignment."""
    rows, tables = [], []
    missing_rate = oracle.random.choice([0, 0.3, 1], len(oracle.names))
    for _ in range(count):
        row, table = {}, oracle.log_table
        for axis, (name, size) in enumerate(zip(oracle.names, oracle.sizes)):
            row[name] = None
            if oracle.random.random() >= missing_rate[axis]:
                state_index = oracle.random.integers(size)
                row[name] = oracle.states[name][state_index]
                off = np.where(np.arange(size) == state_index, 0, -np.inf)
                table = table + off.reshape(-1, *[1] * (table.ndim - axis - 1))
        rows.append(row)
        tables.append(table)
    return rows, tables


def check_counts(oracle, count, limit=None):
    model = pgmc.parse(oracle.text).compile()
    model = model.with_limit(limit) if limit else model
    rows, tables = make_random_rows(oracle, count)
    weights, logs = oracle.random.integers(1, 4, count).astype(float), np.empty(count)
    evidence = model.given_rows(rows)._evidence.drop_unobserved()
    actual = {
        c.template: c.counts
        for c in compute_expected_counts(
            get_compiled_model(model._state).engine, evidence, weights, logs
        )
    }
    np.testing.assert_allclose(logs, list(map(log_sum, tables)), rtol=1e-9, atol=1e-9)
    possible = [(n, table) for n, table in zip(weights, tables) if log_sum(table) > -np.inf]
    for number, template in enumerate(model.definition.templates):
        names = [ref.node for ref in template.scope]
        entries = model.params[template.body.param]
        expected = sum((n * oracle.posterior(t, *names) for n, t in possible), 0 * entries)
        residual = expected - (actual[number][..., 0, 0] if number in actual else 0)
        if template.kind == "p":  # what is left out must be what the table itself would fill in
            residual = residual - entries * residual.sum(axis=-1, keepdims=True)
        np.testing.assert_allclose(residual, 0, atol=1e-8, err_msg=oracle.text)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("extreme", [False, True])
def test_counts_match_enumeration(kind, extreme):
    for seed in range(20):
        check_counts(RandomModel(seed, kind, extreme=extreme), 1 + seed)


@pytest.mark.parametrize("limit", [2500, 700], ids=["row by row", "in slices"])
def test_counts_match_under_small_memory_limit(limit):
    for seed in range(8):
        check_counts(RandomModel(seed, "mixed", nodes=7), 3, limit)


def test_em_never_lowers_its_objective():
    for seed in range(25):
        oracle = RandomModel(seed, "directed", nodes=5, zeros=False)
        rows, _ = make_random_rows(oracle, 30)
        rows[0]["n0"] = oracle.states["n0"][0]
        text = oracle.text if seed % 2 else re.sub(r"= \[.*;", "= ...;", oracle.text)
        fit = pgmc.parse(text).fit(rows, prior=seed % 3, max_iter=15, tol=0)
        assert np.diff(fit.history).min(initial=0) > -1e-9
        total = fit.spec.compile().given_rows(rows).log_evidence().sum()
        assert fit.log_likelihood == pytest.approx(total, abs=1e-8)


@pytest.mark.parametrize("kind", ["undirected", "mixed"])
def test_mrf_fit_is_no_worse_than_generating_model(kind):
    for seed in range(10):
        oracle = RandomModel(seed, kind, nodes=4)
        if log_sum(oracle.log_table) == -np.inf:
            continue
        spec = pgmc.parse(oracle.text)
        rows = dict(spec.compile().sample(200, seed=seed))
        rows["n1"] = [None if i % 3 == seed % 2 == 0 else s for i, s in enumerate(rows["n1"])]
        fit = spec.fit(rows, max_iter=30)
        before, after = (
            s.compile().given_rows(rows).log_evidence().sum() for s in (spec, fit.spec)
        )
        assert fit.log_likelihood == pytest.approx(after, abs=1e-7)
        assert after >= before - 1e-9
        assert np.diff(fit.history).min(initial=0) > -1e-9
        for name, written in spec.compile().params.items():
            assert not fit.spec.compile().params[name][written == 0].any()
