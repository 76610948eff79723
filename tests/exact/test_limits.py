"""Memory stays within the limit, and large domains do not overflow the small integer types."""

import gc
import tracemalloc
from itertools import combinations

import numpy as np
import pytest

import pgmc
from pgmc_runtime import TooLarge, codes


def test_huge_result_raises_too_large(build):
    model = build("node x[20]; for i in 0..19 { p(x[i]) = [0.3, 0.7]; }")
    rows = model.given_rows({"x[0]": [0] * 5000})
    for call in (lambda: model.sample(10**10), lambda: rows.sample(10**6), lambda: rows.joint("x")):
        with pytest.raises(TooLarge, match=r"the result needs .*; the limit is 4.0 GiB"):
            call()
    assert model.with_limit(1000).sample(1000)["x"].shape == (1000, 20)


def test_huge_vector_result_raises_too_large(build):
    density = f"param mu[a, 100] = 0; p(x | a) = normal(mu[a], {np.eye(100).tolist()});"
    model = build(f"node a; node x : real[100]; p(a) = uniform; {density}")
    rows = model.given_rows({"a": codes(np.zeros(10**6, int))})
    for call in (lambda: model.sample(10**8), lambda: rows.marginal("x")):
        with pytest.raises(TooLarge, match="the result needs"):
            call()


def test_huge_formula_raises_too_large(build):
    text = "node x[500] : 0..99; for i in 1..499 { clique <x[i-1], x[i]> energy = x[i] / i; }"
    with pytest.raises(TooLarge, match=r"the formula of clique.* the limit is 100.0 MiB"):
        build(text).with_limit(100 << 20).marginal("x[0]")


def test_the_plans_of_many_patterns_stay_within_the_limit():
    names = [f"x{i}" for i in range(16)]
    scope, limit = ", ".join(names), 8 << 20
    model = pgmc.parse(f"node {scope}; clique <{scope}> energy = {'+'.join(names)};").compile()
    model = model.with_limit(limit)
    tracemalloc.start()
    for pattern in list(combinations(names, 8))[::250]:
        model.given(dict.fromkeys(pattern, 0)).sample()
    gc.collect()
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert retained_bytes < limit


@pytest.mark.parametrize("size", [127, 128, 129, 32_768, 50_000])
def test_many_states(build, size):
    tables = "p(a) = [0.4, 0.6]; p(b | a) = uniform; p(c | b) = uniform;"
    model = build(f"node a; node b : 0..{size - 1}; node c; {tables}")
    b, c = np.zeros((2, size)), np.tile([0.5, 0.5], (size, 1))
    b[:, -2:], c[-1] = [[0.5, 0.5], [0.1, 0.9]], [0.2, 0.8]
    model, last = model.with_params({"p(b|a)": b, "p(c|b)": c}), size - 1
    observed = [last, last - 1] * 10
    for column in (observed, np.array(observed * 5), codes(observed), [*observed, None]):
        rows = model.given_rows({"b": column})
        np.testing.assert_allclose(rows.marginal("c")[1][:2], [0.8, 0.5])
        np.testing.assert_allclose(np.exp(rows.log_evidence()[:2]), [0.74, 0.26])
        assert rows.best().states["b"][:20].tolist() == observed
        assert rows.sample(2)["b"][:20, 1].tolist() == observed
    for case, probability in ((model, 0.74), (model.given(c=1), 0.592 / 0.722)):
        assert case.best().states["b"] == last
        assert case.sample(1)["b"][0] >= last - 1
        assert (case.sample(2000, seed=0)["b"] == last).mean() == pytest.approx(
            probability, abs=0.04
        )


def test_planning_a_long_chain_is_bounded(build):
    steps = "for i in 1..19999 { p(s[i] | s[i-1]) = [[0.9, 0.1], [0.2, 0.8]]; }"
    model = build(f"node s[20000]; p(s[0]) = uniform; {steps}").with_limit(16 << 20)
    assert model.marginal("s[1]")[1] == pytest.approx(0.45)
    for case in (model, model.given_rows({"s[0]": [{0, 1}, {1}]})):
        with pytest.raises(TooLarge, match="planning needs .* the limit is 64.0 MiB"):
            case.marginals()


def test_top_with_a_huge_k_is_bounded_by_the_possible_assignments(build):
    model = build("node x[60]; for i in 0..59 { p(x[i]) = [0.3, 0.7]; }")
    for case in (model, model.given_rows([{}, {"x[0]": 1}])):
        with pytest.raises(TooLarge, match="k best assignments needs"):
            case.top(10**12)
    assert len(model.top(10**12, "x[0]", "x[1]")) == 4
    copies = "for i in 1..59 { p(x[i] | x[i-1]) = exactly(x[i-1]); }"
    assert len(build(f"node x[60]; p(x[0]) = uniform; {copies}").top(10**12)) == 2


def test_set_valued_columns_run_in_chunks_within_the_limit(build):
    model = build("node a, b : 0..299; p(a) = uniform; p(b | a) = uniform;").with_limit(8 << 20)
    batch = model.given_rows({"a": [{0, 1}, {2}] * 2000, "b": [{3, 4, 5}] * 4000})
    batch.joint("a")  # so that no import or compilation is measured
    model.given_rows({"a": [{0, 1}, {2}] * 20, "b": [{3}] * 40}).log_weight()
    tracemalloc.start()
    log_weights = batch.log_weight()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(np.exp(log_weights[:2]) * 300**2, [6, 3])
    assert peak_bytes < 8 << 20
