"""Real and count nodes, against scipy's densities."""

import numpy as np
import pytest
from scipy import stats

from pgmc_runtime import BadEvidence

MEANS = np.array([[0.0, 1.0], [3.0, -2.0]])
COVARIANCES = np.array([[[1.0, 0.5], [0.5, 2.0]], [[2.0, -1.0], [-1.0, 1.0]]])
TEXT = f"""
node z, w; node x[2] : real; node v : real[2]; node n : count;
param mu[z, 2] = {MEANS.tolist()}, cov[z, 2, 2] = {COVARIANCES.tolist()}, rate[z] = [0, 4];
p(z) = [0.75, 0.25]; p(w) = [0.5, 0.5];
for i in 0..1 {{ p(x[i] | z, w) = normal(z + 2*w + i, 1 + z); }}
p(v | z) = normal(mu[z], cov[z]);
p(n | z) = poisson(rate[z]);
"""
PRIOR = np.array([0.75, 0.25])


def assert_close(actual, expected, tolerance=1e-10):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.fixture
def model(build):
    return build(TEXT)


def test_densities_with_missing_values_and_outliers(model):
    rows = [{"v": [1, 2]}, {"v": [None, 60]}, {"n": 0}, {"n": 900}, {"x[1]": -80.0}, {}]
    logs = np.log(PRIOR) + [
        [stats.multivariate_normal(m, c).logpdf([1, 2]) for m, c in zip(MEANS, COVARIANCES)],
        stats.norm(MEANS[:, 1], COVARIANCES[:, 1, 1] ** 0.5).logpdf(60),
        stats.poisson([0, 4]).logpmf(0),
        stats.poisson([0, 4]).logpmf(900),
        np.logaddexp(*stats.norm([[1, 2], [3, 4]], [1, 2]).logpdf(-80)) + np.log(0.5),
        [0, 0],
    ]
    total = np.logaddexp(*logs.T)
    assert_close(model.given_rows(rows).log_evidence(), total)
    assert_close(model.given_rows(rows).marginal("z").probs, np.exp(logs - total[:, None]))
    assert_close([model.given(row).log_evidence() for row in rows], total)


def test_moments_match_the_samples(model):
    case = model.given(v=[None, 0.0], x=[None, 2.0])
    draws = case.sample(60_000, seed=0)
    assert draws["n"].dtype.kind == "i" and (draws["v"][:, 1] == 0).all()
    for name in ("x", "v", "n"):
        assert_close(case.marginal(name).mean, draws[name].mean(axis=0), 0.03)
        assert_close(case.marginal(name).variance, draws[name].var(axis=0), 0.05)
    centered = MEANS - PRIOR @ MEANS
    mixed = np.einsum("z,zij->ij", PRIOR, COVARIANCES + centered[:, :, None] * centered[:, None])
    assert_close(model.marginal("v").covariance, mixed)
    assert_close(
        model.given_rows([{"z": 1}, {"n": 2}, {"x": [5, 6]}]).marginal("x[0]").mean, [2, 2, 5]
    )


def test_extreme_outlier_raises_bad_evidence(model):
    rows = [{"x[0]": 1e9}, {"x[0]": 9.97e36}, {"v": [0, -1e200]}]
    assert_close(model.given_rows(rows, on_error="nan").marginal("z")[1], [1, np.nan, np.nan])
    with pytest.raises(BadEvidence, match="standard deviations"):
        model.given(rows[1]).log_evidence()


def test_invalid_density_params_raise_in_with_params(model):
    for params in ({"rate": [1, -1]}, {"cov": np.ones((2, 2, 2))}):
        with pytest.raises(BadEvidence):
            model.with_params(params)


def test_two_values_for_one_node_are_impossible(model):
    assert model.given(n=1).given(n=2).log_evidence() == -np.inf
    assert_close(model.given(n=1).given(n=1).log_evidence(), model.given(n=1).log_evidence())


@pytest.mark.parametrize(
    "given", [{"n": -1}, {"n": 1.5}, {"x[0]": np.inf}, {"x[0]": "a"}, {"v": [1]}]
)
def test_invalid_value_raises_bad_evidence(model, given):
    with pytest.raises(BadEvidence):
        model.given(given)


def test_many_instances_of_one_template_with_a_constant_scale(build):
    model = build("""
        node z; node x[300] : real; p(z) = [0.75, 0.25];
        for i in 0..299 { p(x[i] | z) = normal(z * i / 3000, 2); }
    """)
    x = model.sample(3, seed=0)["x"]
    x[0, :7] = np.nan
    densities = stats.norm(np.outer([0, 1], np.arange(300) / 3000), 2).logpdf(x[:, None])
    expected = np.logaddexp(*(np.log(PRIOR) + np.nansum(densities, axis=-1)).T)
    assert_close(model.given_rows({"x": x}).log_evidence(), expected)
    assert_close([model.given(x=row).log_evidence() for row in x], expected)
    assert model.log_evidence() == 0
