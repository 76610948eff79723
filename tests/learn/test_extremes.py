"""Fitting with extreme magnitudes, and under the memory limit."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pgmc
from pgmc_runtime import TooLarge

LOGISTIC = """input u : real; node y; param w = {}, b = 0;
    p(y | u) = bernoulli(sigmoid(w * u + b));"""
ENERGY_LOGISTIC = """input u : real; node y; param w = {}, b = 0;
    clique <y> energy = -y * (w * u + b);"""


def fit_params(text, data, **options):
    fit = pgmc.parse(text).fit(data, **options)
    assert fit.stopped == "converged" and np.diff(fit.history).min(initial=0) >= -1e-9 * len(data)
    return fit.spec.compile().params


def make_logistic_data():
    rng = np.random.default_rng(0)
    u = rng.normal(size=200)
    return {"u": u, "y": 1 * (rng.random(200) < 1 / (1 + np.exp(-2 * u - 0.5)))}


@pytest.mark.parametrize("text", [LOGISTIC, ENERGY_LOGISTIC])
def test_logits_of_750_have_finite_likelihoods_and_gradients(text):
    data = {"u": [750] * 4 + [0, 0], "y": [0, 1, 1, 1, 0, 1]}
    initial = pgmc.parse(text.format(1)).fit(data, max_iter=0)
    assert initial.spec.compile().params["w"] == 1
    assert initial.log_likelihood == pytest.approx(-750 + 2 * np.log(0.5))
    assert fit_params(text.format(1), data, tol=1e-12)["w"] * 750 == pytest.approx(np.log(3), 1e-4)


@pytest.mark.parametrize("text", [LOGISTIC, ENERGY_LOGISTIC])
@pytest.mark.parametrize("outlier", [1e5, 999999999])
def test_outlying_input_does_not_stop_the_search(text, outlier):
    data = make_logistic_data()
    expected = fit_params(text.format(0), data)
    actual = fit_params(text.format(0), {"u": [*data["u"], outlier], "y": [*data["y"], 1]})
    assert_allclose([actual["w"], actual["b"]], [expected["w"], expected["b"]], atol=0.01)


@pytest.mark.parametrize("cause_count", [1, 12])
def test_noisy_max_entries_do_not_underflow(cause_count):
    text = f"""node a[{cause_count}], y; param q = 1e-200;
        for i in 0..{cause_count - 1} {{ fixed p(a[i]) = uniform; }}
        p(y | a[i] for i in 0..{cause_count - 1}) =
          noisy_max(a[i]: [[1, 0], [q, 1 - q]] for i in 0..{cause_count - 1}, else: [1e-200, 1]);"""
    data = {"a": np.ones((2, cause_count), int), "y": [0, 1]}
    expected = 2 * cause_count * np.log(0.5) - 200 * (cause_count + 1) * np.log(10)
    assert pgmc.parse(text).fit(data, max_iter=0).log_likelihood == pytest.approx(expected)
    assert fit_params(text, data)["q"] == pytest.approx(1, abs=1e-4)


def test_outlier_does_not_stop_em():
    text = """node a, b; node x : real; p(a) = [0.5, 0.5]; p(b | a) = [[0.5, 0.5], [0.5, 0.5]];
        p(x) = normal(0, 1);"""
    data = {"a": [0, 0, 0, 1, 1] + [None] * 40, "b": [0, 0, 1, 1, 0] + [0] * 30 + [1] * 10}
    expected = fit_params(text, data | {"x": [0] * 45}, tol=1e-10)
    actual = fit_params(text, data | {"x": [999999999] + [0] * 44}, tol=1e-10, max_iter=500)
    assert_allclose(actual["p(b|a)"], expected["p(b|a)"], atol=1e-3)


def test_outlier_does_not_stop_lbfgs():
    text, data = LOGISTIC.format(0) + "node x : real; p(x) = normal(0, 1);", make_logistic_data()
    expected = fit_params(text, data)
    actual = fit_params(text, data | {"x": [999999999] + [0] * 199})
    assert_allclose([actual["w"], actual["b"]], [expected["w"], expected["b"]], atol=0.01)


@pytest.mark.parametrize("method", ["likelihood", "pseudo"])
@pytest.mark.parametrize("scope", ["a", "a, b"])
def test_large_energy_does_not_absorb_the_gradient(method, scope):
    text = f"""node a, b; param w = 0;
        clique <{scope}> energy = -1e20 * a; clique <b> energy = -w * b;"""
    fit = pgmc.parse(text).fit({"a": [1] * 4, "b": [0, 1, 1, 1]}, method=method, tol=1e-12)
    assert fit.stopped == "converged"
    assert fit.spec.compile().params["w"] == pytest.approx(np.log(3), abs=1e-5)
    assert fit.log_likelihood is None and "cancel" in str(fit)


def test_large_initial_weight_leaves_no_error_in_the_likelihood():
    text = "node a; param w = 1e17; clique <a> energy = 0.3 * a + w * a;"
    fit = pgmc.parse(text).fit({"a": [0, 1, 1, 1]}, l2=1e-9, tol=1e-12)
    expected = fit.spec.compile().given_rows({"a": [0, 1, 1, 1]}).log_evidence().sum()
    assert fit.log_likelihood == pytest.approx(expected)


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


IDS = np.arange(30_000)
OVERSIZED = {
    "cpt": ("node a, b : ...; edge a -> b;", {"a": IDS, "b": IDS}),
    "potential": ("node a, b : ...; edge a -- b;", {"a": IDS[:5000], "b": IDS[:5000]}),
    "transitions": ("time t; node y[t] : ...; edge y[t-1] -> y[t];", [{"y": IDS}]),
    "features": (
        "node y : ...; input f : features; param w[f, y] = ...; clique <y> energy = w[f, y];",
        {"y": IDS, "f": [[f"f{i}"] for i in IDS]},
    ),
    "formula": ("node a, b : ...; param w = 0; clique <a, b> psi = w;", {"a": IDS, "b": IDS}),
    "normals": ("node a, b : ...; node x : real; edge a -> x <- b;", dict.fromkeys("abx", IDS)),
    "counts": (
        """node s[20000] : 0..299; param w = 0;
        for i in 1..19999 { clique <s[i-1], s[i]> energy = w * (s[i] == s[i-1]); }""",
        {"s": np.zeros((1, 20_000), int)},
    ),
    "covariances": (
        "node a : ...; node x : real[100]; edge a -> x;",
        {"a": IDS, "x": np.zeros((len(IDS), 100), np.float32)},
    ),
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_oversized_params_raise_too_large_before_allocation(name):
    text, data = OVERSIZED[name]

    def fit_model():
        with pytest.raises(TooLarge, match="fewer states"):
            pgmc.parse(text).fit(data)

    assert measure_peak_bytes(fit_model) < 100 << 20


@pytest.mark.parametrize("edge, size", [("->", 760), ("--", 430)])
def test_peak_memory_stays_within_the_limit(edge, size):
    spec = pgmc.parse(f"node a, b : 1..{size}; edge a {edge} b;")
    data, options = {"a": [1, 2, None], "b": [1, 2, 3]}, {"max_iter": 6, "restarts": 3, "l2": 1}
    pgmc.parse("node a, b : 1..3; edge a -- b;").fit(data)  # imports scipy
    assert measure_peak_bytes(lambda: spec.fit(data, limit=64 << 20, **options)) < 64 << 20
    with pytest.raises(TooLarge):
        pgmc.parse(f"node a, b : 1..{size * 2}; edge a {edge} b;").fit(data, limit=64 << 20)


@pytest.mark.parametrize("method", ["likelihood", "pseudo"])
def test_per_row_counts_are_not_kept_beyond_the_limit(method):
    spec = pgmc.parse(
        "node y : 0..999; input u : real; param w = 0.1; clique <y> energy = w ** 2 * y * u;"
    )
    data = {"u": np.linspace(0, 1, 10_000), "y": np.arange(10_000) % 50}
    options = {"max_iter": 0, "method": method}
    expected, fits = spec.fit(data, **options), []
    peak = measure_peak_bytes(lambda: fits.append(spec.fit(data, limit=16 << 20, **options)))
    assert peak < 64 << 20
    assert fits[0].log_likelihood == pytest.approx(expected.log_likelihood)


def test_vector_statistics_are_computed_in_chunks_of_rows(monkeypatch):
    rng = np.random.default_rng(0)
    data = {"x": np.where(rng.random((50, 3)) < 0.2, np.nan, rng.normal(size=(50, 3)))}
    spec = pgmc.parse("node z; node x : real[3]; edge z -> x;")
    expected = spec.fit(data, max_iter=3).history
    monkeypatch.setattr("pgmc.learn.statistics._MAX_CHUNK_SIZE", 130)
    assert_allclose(spec.fit(data, max_iter=3).history, expected)
