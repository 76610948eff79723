"""A large log term absorbs no other factor, on any route."""

from fractions import Fraction

import numpy as np
import pytest
from oracle import KINDS, LargeTermModel, log_sum

import pgmc
from pgmc_engine.queries import conditioning, engine, precision, search
from pgmc_runtime import likelihood


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-9)


def list_cases(oracle, count):
    """Return possible evidence, each with its log table less an offset, and that offset."""
    cases = (oracle.evidence(likelihood if i % 3 == 0 else None) for i in range(count))
    return [(given, *oracle.add_large_terms(t)) for given, t in cases if log_sum(t) > -np.inf]


def check_case(oracle, case, table, offset):
    names = oracle.names[1:3]
    assert_close(case.log_weight(), float(offset) + log_sum(table))
    for name, marginal in [*case.marginals().items(), (names[0], case.marginal(names[0]))]:
        assert_close(marginal.probs, oracle.posterior(table, name))
    assert_close(case.joint(*names).probs, oracle.posterior(table, *names))
    for targets in (oracle.names, names):
        summed = oracle.summed_to(table, targets)
        assert_close(summed[oracle.position(case.best(*targets).states, targets)], summed.max())


@pytest.mark.parametrize("kind", KINDS)
def test_repeated_calls_across_the_dispatch_thresholds(build, kind, monkeypatch):
    monkeypatch.setattr(engine, "_HOT_INDICATOR_PATTERNS", 5)
    for seed in range(6):
        oracle = LargeTermModel([seed, KINDS.index(kind)], kind)
        model, cases = build(oracle.text), list_cases(oracle, 8)
        for given, table, offset in cases + cases[:1] * 4:
            check_case(oracle, model.given(given), table, offset)


@pytest.mark.parametrize("seed", range(12))
def test_batches(build, seed):
    oracle = LargeTermModel([seed, 10], KINDS[seed % 3])
    cases, names = list_cases(oracle, 12), oracle.names
    batch = build(oracle.text).given_rows([given for given, _, _ in cases])
    weights, marginals, joint = batch.log_weight(), batch.marginals(), batch.joint(*names[:2])
    best, draws, nats = batch.best(), batch.sample(2000, seed=0), batch.information("n0", ["n1"])
    for row, (_, table, offset) in enumerate(cases):
        assert_close(weights[row], float(offset) + log_sum(table))
        assert_close(joint.probs[row], pair := oracle.posterior(table, *names[:2]))
        entropies = [-p[p > 0] @ np.log(p[p > 0]) for p in (pair.sum(0), pair.sum(1), pair)]
        assert_close(nats["n1"][row], entropies[0] + entropies[1] - entropies[2])
        assert_close(table[oracle.position({n: best[n][row] for n in names}, names)], table.max())
        for name in names:
            assert_close(marginals[name].probs[row], expected := oracle.posterior(table, name))
            frequencies = [np.mean(draws[name][row] == state) for state in oracle.states[name]]
            np.testing.assert_allclose(frequencies, expected, atol=0.06)


@pytest.mark.parametrize("seed", range(10))
def test_top_orders_assignments_that_share_a_large_term(build, seed):
    oracle = LargeTermModel([seed, 11], nodes=4)
    given, table = oracle.evidence()
    indices = map(tuple, np.argwhere(table > -np.inf))
    if exact := {index: Fraction(table[index]) + oracle.large_table[index] for index in indices}:
        top = build(oracle.text).given(given).top(30)
        actual = [exact[oracle.position(one.states, oracle.names)] for one in top]
        expected = sorted(exact.values(), reverse=True)[:30]
        assert len(actual) == len(expected)
        assert_close([float(a - b) for a, b in zip(actual, expected)], 0)
        assert_close([one.log_weight for one in top], [float(weight) for weight in expected])


@pytest.mark.parametrize("seed", range(8))
def test_branch_and_bound(build, seed, monkeypatch):
    monkeypatch.setattr(conditioning, "_MIN_SEARCH_COST", 0)
    monkeypatch.setattr(search, "_MAX_CLIQUE_BITS", 2)
    monkeypatch.setattr(search, "_CALL_OPERATIONS", -(10**9))  # so that it never aborts
    oracle = LargeTermModel([seed, 12], nodes=6)
    model, names = build(oracle.text), oracle.names[:3]
    for given, table, _ in list_cases(oracle, 2):
        summed = oracle.summed_to(table, names)
        assert_close(
            summed[oracle.position(model.given(given).best(*names).states, names)], summed.max()
        )


FIELD = """node s[11]; for i in 0..10, j in i+1..10 {
    clique <s[i], s[j]> energy = ((7*i + 3*j*j) % 11 - 5.3) / 9 * (s[i] - 0.3) * s[j]; }"""


@pytest.mark.parametrize(
    "constant",
    [
        "clique <s[0]> energy = -1e20;",
        "clique <s[0], s[1]> energy = 1e20 * s[0]; clique <s[0], s[2]> energy = 1e20 * (1 - s[0]);",
    ],
)
def test_cutset_conditioning_ignores_a_large_constant(build, constant):
    expected, actual = build(FIELD), build(FIELD + constant).with_limit(12_000)
    assert_close(actual.marginal("s").probs, expected.marginal("s").probs)
    assert_close([one["s"] for one in actual.top(3)], [one["s"] for one in expected.top(3)])


def test_terms_that_read_inputs_cancel(build):
    model = build("""node a, b; input u : real; clique <a, b> psi = [[1, 2], [3, 4]];
        clique <a> energy = u * a; clique <a, b> energy = -u * a;""")
    inputs = [0, 1e20, -1e300, 5]
    assert_close([model.given(u=u).marginal("b")[1] for u in inputs], 0.6)
    assert_close(model.given_rows({"u": inputs}).marginal("b")[1], 0.6)
    assert_close(model.given_rows({"u": inputs}).log_weight(), np.log(10))


def test_terms_whose_partial_sums_overflow(build):
    terms = "".join(f"clique <a> energy = {sign}1.5e308 * a;" for sign in "  --")
    model = build(f"node a, b; clique <a, b> psi = [[1, 2], [3, 4]]; {terms}")
    assert_close([model.marginal("b")[1], model.given(a=1).marginal("b")[1]], [0.6, 4 / 7])


def test_an_outlier_that_no_state_explains_leaves_the_other_features(build, monkeypatch):
    monkeypatch.delattr(precision, "interpret")  # shifting each factor is enough
    model = build("""node c; node x, y : real; p(c) = [0.3, 0.7];
        p(x | c) = normal(0, 1); p(y | c) = normal(c, 1);""")
    expected = model.given(y=0.2).marginal("c")[1]
    assert_close([model.given(x=1e10, y=0.2).marginal("c")[1] for _ in range(5)], expected)
    assert_close(
        model.given_rows({"x": [1e10, None, 1], "y": [0.2] * 3}).marginal("c")[1], expected
    )


def test_expected_counts_with_an_outlier_in_one_row(target):
    spec = pgmc.parse("""node a, b; node x : real; p(a) = ...; p(b | a) = [[0.9, 0.1], [0.3, 0.7]];
        p(x | a) = normal(0, 1);""")
    data, options = {"b": [0, 1, 1, 0, 1]}, {"max_iter": 1, "target": target, "seed": 0}
    fits = [spec.fit(data | {"x": [x, 0, 0, 0, 0]}, **options) for x in (0.0, 1e10)]
    assert_close(*(fit.spec.compile().params["p(a)"] for fit in fits))
