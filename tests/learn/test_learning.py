"""The fitted values of each kind of param."""

import numpy as np
import pytest

import pgmc
from pgmc_runtime import BadEvidence, TooLarge, Unfitted

TIGHT = {"tol": 1e-12, "max_iter": 2000}


def fit_params(text, data, **options):
    fit = pgmc.parse(text).fit(data, **options)
    assert fit.stopped == "converged"
    return fit.spec.compile().params


def assert_close(actual, expected, tol=1e-9):
    np.testing.assert_allclose(actual, expected, rtol=tol, atol=tol)


def make_samples(text, count, missing_rate=0.0, hidden=()):
    draws = pgmc.parse(text).compile().sample(count, seed=1)
    rng = np.random.default_rng(2)
    return {
        name: np.where(rng.random(values.shape) < missing_rate, np.nan, values)
        for name, values in draws.items()
        if name not in hidden
    }


RECOVERED = {
    "network": (
        "node a, b, c; p(a) = {}; p(b | a) = {}; p(c | b) = {};",
        [[0.3, 0.7], [[0.9, 0.1], [0.2, 0.8]], [[0.6, 0.4], [0.1, 0.9]]],
    ),
    "mixture": (
        "node z; node x : real; p(z) = {}; param mu[z] = {}, sd[z] = {};"
        "p(x | z) = normal(mu[z], sd[z]);",
        [[0.3, 0.7], [-3, 2], [0.5, 1]],
    ),
    "counts": (
        "node z; node n : count; p(z) = {}; param rate[z] = {}; p(n | z) = poisson(rate[z]);",
        [[0.3, 0.7], [1, 9]],
    ),
    "vectors": (
        "node z; node v : real[2]; p(z) = {}; param m[z, 2] = {}, S[z, 2, 2] = {};"
        "p(v | z) = normal(m[z], S[z]);",
        [[0.4, 0.6], [[-3, 0], [2, 1]], [[[1, 0.6], [0.6, 1]], [[0.5, -0.2], [-0.2, 1]]]],
    ),
    "noisy or": (
        "node a, b, e; p(a) = {}; p(b) = {}; param q[2] = {}, leak = {};"
        "p(e | a, b) = noisy_or(a: q[0], b: q[1], else: leak);",
        [[0.5, 0.5], [0.6, 0.4], [0.8, 0.4], 0.1],
    ),
    "ring": (
        "node s[5] : {{-1, 1}}; param J = {}, h = {};"
        "for i in 0..4 {{ clique <s[i], s[(i+1) % 5]> energy = -J*s[i]*s[(i+1) % 5] - h*s[i]; }}",
        [0.4, -0.2],
    ),
    "mixed": (
        "node a, b; p(a) = {}; param k = {}; clique <a, b> psi = k if a == b == 1 else 1;",
        [[0.7, 0.3], 3],
    ),
}


@pytest.mark.parametrize("name", RECOVERED)
def test_params_are_recovered_with_missing_values(name):
    template, truth = RECOVERED[name]
    data = make_samples(template.format(*truth), 12_000, missing_rate=0.15, hidden=["z"])
    actual = fit_params(template.format(*["..."] * len(truth)), data)
    for key, value in pgmc.parse(template.format(*truth)).compile().params.items():
        assert_close(actual[key], value, tol=0.06)


def test_pseudo_likelihood_fits_mrf_with_intractable_z():
    template = """node s[40, 40] : {{-1, 1}}; param J = {};
        for i in 0..39, j in 0..39 {{
          if i < 39 {{ clique <s[i,j], s[i+1,j]> energy = -J * s[i,j] * s[i+1,j]; }}
          if j < 39 {{ clique <s[i,j], s[i,j+1]> energy = -J * s[i,j] * s[i,j+1]; }}
        }}"""
    data = pgmc.parse(template.format(0.3)).compile().sample(6, seed=0, method="gibbs")
    spec = pgmc.parse(template.format("..."))
    with pytest.raises(TooLarge, match="pseudo"):
        spec.fit(dict(data))
    fit = spec.fit(dict(data), method="pseudo")
    assert (fit.stopped, fit.log_likelihood, fit.bic) == ("converged", None, None)
    assert_close(fit.spec.compile().params["J"], 0.3, tol=0.02)
    with pytest.raises(BadEvidence, match="needs every value"):
        spec.fit({"s[0,0]": [1, -1]}, method="pseudo")


@pytest.mark.parametrize("scale, shift", [(1, 0), (1e6, 0), (1e-6, 0), (10, 2000)])
def test_regressions_converge_in_any_units(scale, shift):
    rng = np.random.default_rng(0)
    u, noise = rng.normal(size=(2, 300))
    data = {"u": u * scale + shift, "x": 500 + 30 * u + 10 * noise}
    text = """input u : real; node x : real; param a = ..., b = ..., sd = ...;
        p(x | u) = normal(a + b * u, sd);"""
    actual = fit_params(text, data)
    slope, intercept = np.polyfit(data["u"], data["x"], 1)
    sd = np.std(data["x"] - slope * data["u"] - intercept)
    np.testing.assert_allclose([actual[n] for n in ("b", "sd")], [slope, sd], rtol=1e-3)


def test_l2_is_the_sum_of_squares_and_is_not_in_the_likelihood():
    fit = pgmc.parse("node a; param w = 0; clique <a> energy = -w * a;").fit(
        {"a": [1] * 9 + [0]}, l2=0.5, **TIGHT
    )
    w = fit.spec.compile().params["w"]
    probability = 1 / (1 + np.exp(-w))
    assert_close(9 - 10 * probability, 2 * 0.5 * w, tol=1e-6)
    assert_close(fit.log_likelihood, 9 * np.log(probability) + np.log(1 - probability))
    assert_close(fit.history[-1], fit.log_likelihood - 0.5 * w * w)


def test_normal_update_is_exact_for_distant_and_tied_params():
    x, z = 1e9 + np.array([0, 1, 2, 10, 14.0]), [0, 0, 0, 1, 1]
    text = "node z; node x : real; param mu[z] = [0, 0], sd = 1; p(x | z) = normal(mu[z], sd);"
    fit = pgmc.parse(text).fit({"z": z, "x": x})
    assert (fit.method, len(fit.history), fit.parameters) == ("counting", 1, 4)
    assert_close(fit.spec.compile().params["mu"] - 1e9, [1, 12], tol=1e-6)
    assert_close(fit.spec.compile().params["sd"], 2**0.5, tol=1e-6)
    assert_close(fit.bic, 4 * np.log(5) - 2 * fit.log_likelihood)
    text = "node z; node x : real; param mu = 0, sd[z] = [1, 1]; p(x | z) = normal(mu, sd[z]);"
    x -= 1e9
    actual = fit_params(text, {"z": z, "x": x})
    assert_close(np.average(x, weights=actual["sd"][z] ** -2), actual["mu"])
    assert_close(actual["sd"][0] ** 2, np.mean((x[:3] - actual["mu"]) ** 2))


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
@pytest.mark.parametrize("kind", ["real", "real[2]"])
def test_variance_floor_scales_with_data(unit, kind):
    x = unit * np.array([[1, 2], [1, 2], [3, 5], [4, 0], [8, 1]])
    data = {"z": [0, 0, 1, 1, 1], "x": x[:, 0] if kind == "real" else x}
    fit = pgmc.parse(f"node z; node x : {kind}; edge z -> x;").fit(data)
    actual = fit.spec.compile().params
    sd = actual["x_sd"][0] if kind == "real" else actual["x_cov"][0, 0, 0] ** 0.5
    assert_close(sd / x[:, 0].std(), 1e-5, tol=1e-8)
    assert "floor" in str(fit)


def test_stochastic_param_ties_cpts_and_keeps_zeros():
    text = """node a, b, c; param T[a, a] = [[0.5, 0.5], [0, 1]];
        p(b | a) = T[a]; p(c | b) = T[b];"""
    actual = fit_params(text, {"a": [0, 0, 1], "b": [0, 1, 1], "c": [0, 1, 1]}, prior=1)
    assert_close(actual["T"], [[0.6, 0.4], [0, 1]])


def test_probabilities_leave_and_reach_their_bounds():
    text = "node a, b; param q = 0, r = 0.5; p(a) = bernoulli(q); p(b) = bernoulli(r);"
    actual = fit_params(text, {"a": [1, 1, 1, 0], "b": [1] * 4}, **TIGHT)
    assert_close([actual["q"], actual["r"]], [0.75, 1], tol=1e-5)
    assert_close(
        fit_params(text, {"a": [1, 1], "b": [0, 1]}, prior=1, **TIGHT)["q"], 0.75, tol=1e-5
    )


def test_params_stay_in_formula_domain():
    text = "node a : 0..2; param q = 0.1, r = 0.1; p(a) = [q, r, 1 - q - r];"
    actual = fit_params(text, {"a": [0] * 60 + [1] * 39 + [2]}, **TIGHT)
    assert_close([actual["q"], actual["r"]], [0.6, 0.39], tol=1e-5)
    text = "node n : count; input u : real; param a = ..., b = ...; p(n | u) = poisson(a + b * u);"
    actual = fit_params(text, {"u": [0, 0, 1, 1], "n": [9, 11, 0, 1]}, **TIGHT)
    assert_close([actual["a"], actual["b"]], [10, -9.5], tol=1e-5)


def test_row_of_separate_params_raises_unfitted():
    with pytest.raises(Unfitted, match="1 - q"):
        pgmc.parse("node a; param q = 0.5, r = 0.5; p(a) = [q, r];").fit({"a": [0, 0, 1]})


def test_product_of_open_weights_escapes_saddle_point():
    text = "node a; param u = ..., v = ...; p(a) = bernoulli(sigmoid(u * v));"
    actual = fit_params(text, {"a": [1, 0, 0, 0]}, **TIGHT)
    assert_close(actual["u"] * actual["v"], np.log(1 / 3), tol=1e-5)


def test_latent_mrf_variable_explains_correlation():
    text = "node h, a, b; edge a -- h -- b;"
    fit = pgmc.parse(text).fit({"a": [0] * 5 + [1] * 5, "b": [0] * 4 + [1, 0] + [1] * 4}, **TIGHT)
    assert_close(fit.spec.compile().joint("a", "b").probs, [[0.4, 0.1], [0.1, 0.4]], tol=1e-4)
    assert fit.parameters == 5 and "never shows h" in str(fit)


def test_restarts_break_symmetry_and_are_seeded():
    spec = pgmc.parse("node z, a, b; p(z) = uniform; p(a | z) = uniform; p(b | z) = uniform;")
    data = {"a": [0, 1] * 5, "b": [0, 1] * 5}
    stuck = spec.fit(data)
    assert_close(stuck.log_likelihood, 10 * np.log(0.25))
    assert "restarts" in str(stuck)
    first, again, other = (spec.fit(data, restarts=3, seed=seed) for seed in (1, 1, 2))
    assert_close(first.log_likelihood, 10 * np.log(0.5), tol=1e-3)
    assert first.history == again.history != other.history


def test_unseen_parent_assignments_are_kept_and_listed():
    text = (
        "node a : {x, y, z}; node b, c; p(b | a) = [[0.5, 0.5], [0.9, 0.1], [1, 0]]; edge a -> c;"
    )
    fit = pgmc.parse(text).fit({"a": ["x", "x"], "b": [0, 0], "c": [1, 1]}, prior=1)
    assert_close(fit.spec.compile().params["p(b|a)"], [[0.75, 0.25], [0.9, 0.1], [1, 0]])
    assert_close(fit.spec.compile().params["p(c|a)"], [[0.25, 0.75], [0.5, 0.5], [0.5, 0.5]])
    assert fit.unseen == {"p(b|a)": ["a=y", "a=z"], "p(c|a)": ["a=y", "a=z"]}


def test_fixed_params_are_unchanged():
    text = "node x : real; fixed param mu = 1; param sd = 5; p(x) = normal(mu, sd);"
    actual = fit_params(text, {"x": [3.0, 3.0]})
    assert_close([actual["mu"], actual["sd"]], [1, 2])
    with pytest.raises(Unfitted, match="mu"):
        pgmc.parse(text.replace("= 1", "= ...")).fit({"x": [3.0]})


def test_sets_and_likelihoods_are_evidence():
    actual = fit_params("node a : 1..3; p(a) = ...;", {"a": [1, 2, 2, {1, 3}, 3]}, **TIGHT)
    assert_close(actual["p(a)"], [0.3, 0.4, 0.3], tol=1e-5)


@pytest.mark.parametrize("body", ["p(b | a) =", "clique <a, b> psi ="])
def test_impossible_data_error_names_row(body, tmp_path):
    spec = pgmc.parse(f"node a, b; {body} [[1, 0], [0.5, 0.5]];")
    with pytest.raises(BadEvidence, match=r"row 2: .* is 0 at a=0, b=1"):
        spec.fit({"a": [1, 0, 0, 0], "b": [1, 0, 1, 1]})
    (tmp_path / "d.csv").write_text("a,b\n1,1\n0,0\n0,1\n")
    with pytest.raises(BadEvidence, match=r"d.csv\D+4: .* is 0 at a=0, b=1"):
        spec.fit(tmp_path / "d.csv")


def test_max_iter_is_not_reported_as_convergence():
    spec = pgmc.parse("node a, b; edge a -- b;")
    data = {"a": [0, 0, 0, 1, 1, 1, 1], "b": [0, 0, 1, 0, 1, 1, 1]}
    for max_iter in range(3):
        fit = spec.fit(data, max_iter=max_iter)
        assert (fit.stopped, len(fit.history)) == ("max_iter", max_iter)
        assert "NOT converged" in str(fit)


@pytest.mark.parametrize(
    "data, options, message",
    [
        ({"a": []}, {}, "no observed value"),
        ({"a": [None]}, {}, "no observed value"),
        ({"aa": [1]}, {}, "did you mean 'a'"),
        ({"a": [1]}, {"prior": -1}, "prior must be"),
        ({"a": [1]}, {"tol": float("nan")}, "tol must be"),
        ({"a": [1]}, {"restarts": 1.5}, "restarts must be"),
        ({"a": [1]}, {"method": "best"}, "method must be"),
    ],
)
def test_invalid_data_or_options_raise_value_error(data, options, message):
    with pytest.raises(ValueError, match=message):
        pgmc.parse("node a;").fit(data, **options)


@pytest.mark.parametrize("kind", ["real", "real[2]"])
def test_variance_floor_preserves_distant_clusters(kind):
    z = np.arange(40) % 2
    x = np.random.default_rng(0).normal(1e8 * z, 1, (2, 40)).T
    actual = fit_params(
        f"node z; node x : {kind}; edge z -> x;", {"z": z, "x": x[:, 0] if kind == "real" else x}
    )
    assert_close(
        actual["x_sd"][1] ** 2 if kind == "real" else actual["x_cov"][1, 0, 0],
        x[1::2, 0].var(),
        1e-6,
    )


def test_saturated_initial_weight_is_fitted():
    text = "input u : real; node y; param w = 1; p(y | u) = bernoulli(sigmoid(w * u));"
    actual = fit_params(text, {"u": [1e4] * 4, "y": [0, 1, 1, 1]}, **TIGHT)
    assert_close(actual["w"] * 1e4, np.log(3), tol=1e-5)


def test_regression_on_more_than_32_inputs():
    rng = np.random.default_rng(0)
    u = rng.normal(size=(100, 40))
    data = {"u": u, "x": u.sum(axis=1) + rng.normal(size=100), "y": rng.integers(2, size=100)}
    text = """input u[40] : real; node x : real; node y; param w[40] = ..., v[40] = ...;
        p(x | u) = normal(sum(w[i] * u[i] for i in 0..39), 1);
        p(y | u) = bernoulli(sigmoid(v[0] * u[0]));"""
    assert_close(fit_params(text, data)["w"], np.linalg.lstsq(u, data["x"])[0], tol=1e-2)
