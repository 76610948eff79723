"""Models whose steps are large enough for BLAS and einsum, and models past the memory limit."""

import tracemalloc

import numpy as np
import pytest
from oracle import KINDS, RandomModel

from pgmc_engine.queries import conditioning, search
from pgmc_runtime import TooLarge, codes, likelihood


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-10)


def make_dense_field(seed, scale=1.0):
    """Nine nodes of 2 to 7 states, and the logs of their whole table."""
    random = np.random.default_rng(seed)
    sizes = random.permutation([2, 2, 2, 3, 3, 4, 5, 6, 7])
    lines = [f"node n{i} : 0..{size - 1};" for i, size in enumerate(sizes)]
    table = np.zeros(sizes)
    for _ in range(10):
        scope = random.permutation(9)[: random.integers(2, 5)]
        energy = random.normal(0, scale, sizes[scope])
        lines.append(f"clique <{', '.join(f'n{i}' for i in scope)}> energy = {energy.tolist()};")
        shape = [size if i in scope else 1 for i, size in enumerate(sizes)]
        table = table - energy.transpose(np.argsort(scope)).reshape(shape)
    lines += [f"clique <n{i}> psi = 1;" for i in range(9)]
    return "\n".join(lines), table


def check_results(table, log_weight, probs, best):
    weights = np.exp(table - table.max())
    assert_close(log_weight, np.log(weights.sum()) + table.max())
    assert_close(best, table.max())
    for axis, actual in enumerate(probs):
        assert_close(actual, np.einsum(weights, range(9), [axis]) / weights.sum())


@pytest.mark.parametrize("scale", [1, 400])
@pytest.mark.parametrize("seed", range(6))
def test_large_steps(build, seed, scale):
    text, table = make_dense_field(seed, scale)
    model = build(text)
    probs = [marginal.probs for marginal in model.marginals().values()]
    check_results(table, model.log_weight(), probs, model.best().log_weight)
    first, last = np.array([0, 1, 1, 0]), np.array([-1, 0, 1, 1])
    batch = model.given_rows({"n0": codes(first), "n8": codes(last)})
    weights, marginals, best = batch.log_weight(), batch.marginals(), batch.best()
    index = np.indices(table.shape, sparse=True)
    for row in range(4):
        allowed = (index[0] == first[row]) & ((index[8] == last[row]) | (last[row] < 0))
        probs = [marginal.probs[row] for marginal in marginals.values()]
        check_results(np.where(allowed, table, -np.inf), weights[row], probs, best.log_weight[row])


def make_grid(side):
    return f"""
        const N = {side};
        node s[N, N] : {{-1, 1}};
        for i in 0..N-1, j in 0..N-1 {{ clique <s[i,j]> energy = (i - j) / 9 * s[i,j]; }}
        for i in 0..N-1, j in 0..N-2 {{
          clique <s[i,j], s[i,j+1]> energy = -0.3 * s[i,j] * s[i,j+1];
          clique <s[j,i], s[j+1,i]> energy = -0.4 * s[j,i] * s[j+1,i];
        }}
    """


def make_complete(nodes):
    return f"""
        node s[{nodes}] : {{-1, 1}};
        for i in 0..{nodes - 1}, j in i+1..{nodes - 1} {{
          clique <s[i], s[j]> energy = ((7*i + 3*j*j) % 11 - 5.3) / 19 * (s[i] + 0.3) * s[j];
        }}
    """


def measure_peak_memory(job):
    tracemalloc.start()
    try:
        return job(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_cutset_conditioning_is_exact_within_the_limit(build):
    unlimited, limit = build(make_complete(20)), 4 << 20
    limited = unlimited.with_limit(limit)
    expected, needed = measure_peak_memory(
        lambda: unlimited.given({"s[3]": {1}}).marginal("s").probs
    )
    actual, used = measure_peak_memory(lambda: limited.given({"s[3]": {1}}).marginal("s").probs)
    assert_close(actual, expected)
    assert used < limit < needed


def test_cutset_conditioning_answers_every_query(build):
    unlimited = build(make_complete(12))
    limited = unlimited.with_limit(16_000)
    assert_close(limited.log_z(), unlimited.log_z())
    assert_close(limited.joint("s[0]", "s[11]").probs, unlimited.joint("s[0]", "s[11]").probs)
    assert_close(limited.best().states["s"], unlimited.best().states["s"])
    assert_close(
        [one.log_weight for one in limited.top(4)], [one.log_weight for one in unlimited.top(4)]
    )
    probability = np.mean(limited.sample(5000, seed=1)["s"] == 1, axis=0)
    np.testing.assert_allclose(probability, unlimited.marginal("s")[1], atol=0.03)
    rows = {"s[0]": [1, None, -1]}
    assert_close(limited.given_rows(rows).log_evidence(), unlimited.given_rows(rows).log_evidence())


@pytest.mark.parametrize("side", [40, 1024])
def test_high_treewidth_raises_too_large_and_suggests_methods(build, side):
    with pytest.raises(TooLarge, match='method="bp"'):
        build(make_grid(side)).marginal("s[0,0]")


def test_huge_joint_raises_too_large(build):
    with pytest.raises(TooLarge, match="joint table"):
        build("node c[40]; for i in 0..39 { p(c[i]) = uniform; }").joint("c")


def test_ancestral_sampling_ignores_treewidth(build):
    model = build("""
        node g[50, 50];
        for i in 0..49, j in 0..49 {
          if i == 0 or j == 0 { p(g[i,j]) = uniform; }
          if i > 0 and j > 0 { p(g[i,j] | g[i-1,j], g[i,j-1]) = exactly(g[i-1,j] != g[i,j-1]); }
        }
    """)
    g = model.given({"g[1,1]": 1}).sample(20, seed=0)["g"]
    assert np.array_equal(g[:, 1:, 1:], g[:, :-1, 1:] ^ g[:, 1:, :-1]) and g[:, 1, 1].all()


def test_working_memory_does_not_grow_with_the_rows(build):
    model = build(make_grid(4))

    def working_memory(rows):
        batch = model.given_rows({"s[0,0]": codes(np.arange(rows) % 3 - 1)})
        return measure_peak_memory(batch.log_weight)[1] - 8 * rows

    working_memory(100)
    assert working_memory(200_000) < 1.5 * working_memory(20_000) + 200_000


@pytest.mark.parametrize("kind", KINDS)
def test_branch_and_bound_agrees_with_enumeration(build, kind, monkeypatch):
    monkeypatch.setattr(conditioning, "_MIN_SEARCH_COST", 0)
    monkeypatch.setattr(search, "_MAX_CLIQUE_BITS", 2)
    monkeypatch.setattr(search, "_CALL_OPERATIONS", -(10**9))  # so that it never gives up
    for seed in range(12):
        oracle = RandomModel(seed, kind, nodes=7)
        given, table = oracle.evidence(likelihood)
        summed = oracle.summed_to(table, oracle.names[:4])
        if summed.max() > -np.inf:
            case = build(oracle.text).given(given)
            actual = [case.best(*oracle.names[:4]), *case.top(5, *oracle.names[:4])]
            expected = np.sort(summed[summed > -np.inf])[::-1][:5]
            assert_close([one.log_weight for one in actual], [expected[0], *expected])
            for one in actual:
                assert_close(summed[oracle.position(one.states, oracle.names[:4])], one.log_weight)
