"""Large log terms in long sequences, and the memory limit."""

import tracemalloc

import numpy as np
import pytest
from temporal.reference_hmm import assert_close

from pgmc_engine.temporal import inputs
from pgmc_runtime import TooLarge

OUTLIER = 999999999
SENSOR = """
    time t; node y[t]; node x[t] : real; param sd[y] = [1, 2];
    p(y[0]) = uniform; p(y[t] | y[t-1]) = [[0.9, 0.1], [0.3, 0.7]];
    p(x[t] | y[t]) = normal(0, sd[y[t]]);
"""


def assert_same_posterior(case, expected):
    assert_close(case.marginal("y").probs, expected.marginal("y").probs)
    assert_close(case.filtered("y").probs, expected.filtered("y").probs)
    assert case.best().states["y"].tolist() == expected.best().states["y"].tolist()


@pytest.mark.parametrize("length", [20, 3000])
@pytest.mark.parametrize("state", [0, {0}, None])
def test_outlier_under_an_allowed_state_needs_no_exact_rerun(build, monkeypatch, length, state):
    model, x = build(SENSOR), np.random.default_rng(0).normal(0, 1.5, length)
    x[7] = np.nan
    expected = model.given({"y[7]": 1 if state is None else 0}, x=x)
    monkeypatch.delattr(inputs, "interpret")
    case = model.given({"y[7]": state}, x=np.nan_to_num(x, nan=OUTLIER))
    for _ in range(4):
        assert_same_posterior(case, expected)


@pytest.mark.parametrize("length", [6, 700])
def test_outlier_under_a_forced_state_absorbs_nothing(build, length):
    model = build(SENSOR.replace("p(y[0]) = uniform", "p(y[0]) = [1, 0]"))
    x = np.append(np.nan, np.random.default_rng(0).normal(0, 1.5, length))
    assert_same_posterior(model.given(x=np.nan_to_num(x, nan=OUTLIER)), model.given(x=x))


def test_large_energies_cancel_across_steps(build):
    model = build("""
        time t; node y[t]; input u[t] : real;
        p(y[0]) = [0.25, 0.75]; p(y[t] | y[t-1]) = [[1, 0], [0, 1]];
        clique <y[t]> energy = u[t] * y[t];
    """)
    u = [1e20, *[0.0] * 300, -1e20]
    case = model.given(u=u)
    assert_close(case.marginal("y")[1], 0.75)
    assert_close(case.best().log_joint, np.log(0.75))
    assert_close(case.sample(2000, seed=0)["y"].mean(), 0.75, 0.04)
    assert_close(case.stream().marginal("y")[1], 0.75)
    assert_close(model.given(u=u[:2]).stream().forecast("y", u=u[-1:])[1], [0.75])
    assert_close(model.given({"y[0]": 0}, u=[-1e20, 1e20]).log_evidence(), np.log(0.25))


@pytest.mark.parametrize(
    "query",
    [
        lambda model: model.steps(10**9).marginal("y"),
        lambda model: model.steps(10**9).filtered("y"),
        lambda model: model.steps(10**9).best(),
        lambda model: model.steps(5).sample(10**10),
        lambda model: model.given(x=[0.5]).forecast("y", steps=10**9),
        lambda model: model.given(x=[0.5]).stream().forecast("y", steps=10**9),
        lambda model: model.given(x=[0.5]).stream().forecast("y", steps=10**7),
        lambda model: model.with_limit(1e6).steps(10**6).best(),
    ],
)
def test_oversized_query_raises_too_large_before_allocating(build, query):
    model = build(SENSOR)
    model.given(x=[0.5] * 3).stream().forecast("y")
    tracemalloc.start()
    try:
        with pytest.raises(TooLarge):
            query(model)
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def test_formula_over_an_observed_node_is_evaluated_in_bounded_chunks(build):
    model = build("""
        time t; node y[t]; node w[t] : 0..499; input u[t] : real;
        clique <y[t-1], y[t]> psi = [[2, 1], [1, 2]];
        clique <y[t], w[t]> energy = u[t] * y[t] * w[t] / 500;
    """).with_limit(4 << 20)
    model.given(w=[0] * 99, u=[0.0] * 99).log_weight()
    case = model.given(w=np.arange(20_000) % 500, u=np.zeros(20_000))
    tracemalloc.start()
    log_weight, peak = case.log_weight(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_close(log_weight, np.log(2) + 19_999 * np.log(3))
    assert peak < 8 << 20  # the whole table takes 160 MB


def test_too_many_global_assignments_raises_and_names_the_variables(build):
    model = build("""
        time t; node c[20]; node y[t];
        for i in 0..19 { clique <c[i], y[t]> psi = [[1, 2], [2, 1]]; }
    """)
    with pytest.raises(
        TooLarge, match=r"c\[0\].* 1,048,576 joint assignments; the maximum is 65,536"
    ):
        model.steps(3).filtered("y")
