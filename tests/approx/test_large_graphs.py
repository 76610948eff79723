"""Lattices, irregular graphs and hubs: schedules that small models do not exercise."""

import networkx as nx
import numpy as np
import pytest

import pgmc
from pgmc_engine.approx.coloring import color_graph

TORUS = """
const N = 128;
node s[N, N] : {-1, 1};
param J = 0.3;
for i in 0..N-1, j in 0..N-1 {
  clique <s[i,j], s[(i+1)%N,j]> energy = -J * s[i,j] * s[(i+1)%N,j];
  clique <s[i,j], s[i,(j+1)%N]> energy = -J * s[i,j] * s[i,(j+1)%N];
}
"""
IMAGE = """
const N = 64;
node s[N, N] : {-1, 1};
input pixel[N, N] : real;
for i in 0..N-1, j in 0..N-1 {
  clique <s[i,j]> energy = -s[i,j] * pixel[i,j];
  if i+1 < N { clique <s[i,j], s[i+1,j]> energy = -2 * s[i,j] * s[i+1,j]; }
  if j+1 < N { clique <s[i,j], s[i,j+1]> energy = -2 * s[i,j] * s[i,j+1]; }
}
"""


@pytest.mark.parametrize("coupling", [0.3, 0.6, -0.6])
def test_gibbs_matches_onsagers_energy(build, coupling):
    twice = 2 * abs(coupling)
    modulus = 2 * np.sinh(twice) / np.cosh(twice) ** 2
    angles = (np.arange(500) + 0.5) * np.pi / 1000
    elliptic = np.mean(1 / np.sqrt(1 - (modulus * np.sin(angles)) ** 2))
    exact = (1 + (2 * np.tanh(twice) ** 2 - 1) * elliptic) / np.tanh(twice)
    model = build(TORUS).with_params({"J": coupling})
    spins = np.asarray(model.sample(40, method="gibbs", iterations=160, seed=0)["s"], int)
    each = np.sign(coupling) * (spins * (np.roll(spins, 1, 1) + np.roll(spins, 1, 2))).mean((1, 2))
    assert abs(each.mean() - exact) < 4 * each.std() / np.sqrt(len(each))


def test_map_matches_minimum_cut(build):
    side = 20
    stripes = np.sign(np.sin(np.arange(side) / 3)[:, None] + np.cos(np.arange(side) / 4))
    pixels = np.rint(stripes + 2 * np.random.default_rng(0).normal(size=(side, side)))
    network = nx.grid_2d_graph(side, side)
    nx.set_edge_attributes(network, 4, "capacity")
    perfect = 2 * network.number_of_edges() + np.abs(pixels).sum()
    for site, pixel in np.ndenumerate(pixels):
        network.add_edge("up" if pixel > 0 else "down", site, capacity=2 * abs(int(pixel)))
    best = build(IMAGE, N=side).given(pixel=pixels).best(method="approx")
    assert best.log_weight == perfect - nx.minimum_cut_value(network, "up", "down")
    assert best.info.optimal


def test_bp_propagates_evidence_along_long_chain(build):
    result = (
        build("""
            node s[3000];
            for i in 1..2999 { clique <s[i-1], s[i]> psi = [[1, 1e-5], [1e-5, 1]]; }
        """)
        .given({"s[2999]": 1})
        .marginals(method="bp")
    )
    kept = ((1 - 1e-5) / (1 + 1e-5)) ** np.arange(2999, -1, -1)
    np.testing.assert_allclose(result["s"].probs[:, 1], (1 + kept) / 2, atol=1e-10)


def test_variables_with_thousands_of_neighbors(build):
    model = build("""
        node a : 0..2;
        node b, leaf[3000];
        clique <a> psi = [0.2, 0.3, 0.5];
        for i in 0..2999 {
          clique <a, leaf[i]> psi = [[0.501, 0.499], [0.5, 0.5], [0.498, 0.502]];
          clique <b, leaf[i]> psi = [[0.501, 0.499], [0.499, 0.501]];
        }
    """)
    exact = [0.2, 0.3, 0.5]
    np.testing.assert_allclose(model.marginals(method="bp")["a"].probs, exact, atol=0.001)
    sampled = model.marginals(method="gibbs", iterations=400, seed=0)
    np.testing.assert_allclose(sampled["a"].probs, exact, atol=0.06)


def test_gibbs_and_bp_agree_where_loops_are_long(build):
    model = build("""
        node s[10007] : 0..2;
        for i in 1..10006, k in 2..3 {
          clique <s[i**k * 7 % 10007 * i // 10007], s[i]> psi = [[2, 1, 1], [1, 1, 2], [1, 2, 1.5]];
        }
    """)
    sampled = model.marginals(method="gibbs", iterations=80, seed=0)
    errors = sampled["s"].probs - model.marginals(method="bp")["s"].probs
    assert np.abs(errors).mean() < 0.04 and np.abs(errors.mean(axis=0)).max() < 0.002


def test_gibbs_initializes_large_coloring_problem_feasibly(build):
    model = build("""
        node c[60, 60] : 1..5;
        for i in 0..59, j in 0..59 {
          if i < 59 { clique <c[i,j], c[i+1,j]> psi = c[i,j] != c[i+1,j]; }
          if j < 59 { clique <c[i,j], c[i,j+1]> psi = c[i,j] != c[i,j+1]; }
        }
    """)
    samples = model.sample(2, method="gibbs", iterations=2, seed=0)["c"]
    assert np.diff(samples, axis=1).all() and np.diff(samples, axis=2).all()


def test_targets_give_identical_samples():
    pytest.importorskip("numba")
    spec = pgmc.parse(IMAGE)
    pixels = np.random.default_rng(0).normal(size=(64, 64))
    generate_cases = [
        spec.compile(target=target).given(pixel=pixels) for target in ("numpy", "numba")
    ]
    first, second = (
        case.sample(4, method="gibbs", iterations=20, seed=3)["s"] for case in generate_cases
    )
    assert np.array_equal(first, second)
    assert not np.array_equal(
        first, generate_cases[0].sample(4, method="gibbs", iterations=20, seed=4)["s"]
    )


def test_kernel_runs_without_cache_directory():
    pytest.importorskip("numba")
    from pgmc_engine.backends.numba.jit import kernel

    namespace = {}
    exec("def double(x): return 2 * x", namespace)  # with no file, numba has nowhere to write
    assert kernel(namespace["double"])(21) == 42


@pytest.mark.parametrize("seed", range(20))
def test_coloring_is_proper_and_detects_forests(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(5, 300))
    pairs, triples = (
        np.array([rng.choice(count, arity, replace=False) for _ in range(number)], int)
        .reshape(-1, arity)
        .T
        for arity, number in ((2, rng.integers(count * (1 + seed % 3))), (3, seed % 2 * 3))
    )
    colors, forest = color_graph(count, [pairs, triples], "always" if seed % 4 else "never")
    factor_graph = nx.empty_graph(count)
    for factor, scope in enumerate([*pairs.T, *triples.T]):
        assert len(set(colors[scope])) == len(scope)
        factor_graph.add_edges_from((-1 - factor, variable) for variable in scope)
    assert forest == nx.is_forest(factor_graph)
