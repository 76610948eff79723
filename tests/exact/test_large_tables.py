"""Code paths that only many states or many causes reach."""

import numpy as np
import pytest

from pgmc_engine.backends.numpy.kernels import log_dot


@pytest.mark.parametrize("scale", [1, 100, 3000])
@pytest.mark.parametrize("zeros", [0, 0.6, 0.95])
@pytest.mark.parametrize("terms", [2, 30])
def test_log_dot(terms, zeros, scale):
    random = np.random.default_rng(0)
    a, b = random.normal(0, scale, (terms, 3, 40, 1)), random.normal(0, scale, (terms, 3, 1, 50))
    a[random.random(a.shape) < zeros] = -np.inf
    b[1:, 0, 0, 0] = -np.inf
    np.testing.assert_allclose(log_dot(a, b), np.logaddexp.reduce(a + b), rtol=1e-13, atol=1e-13)


def test_information_about_a_node_with_many_states(build):
    random = np.random.default_rng(0)
    prior, table = random.dirichlet(np.ones(12)), random.dirichlet(np.ones(3), 12)
    model = build(
        f"node a : 1..12; node b, c : 0..2; p(a) = {prior.tolist()};"
        f"p(b | a) = {table.tolist()}; p(c | a) = {table.tolist()};"
    )
    joint = (prior * table[:, 1])[:, None] * table
    joint /= joint.sum()
    nats = (joint * np.log(joint / np.outer(joint.sum(axis=1), joint.sum(axis=0)))).sum()
    assert model.given(c=1).information("a") == pytest.approx({"b": nats})


def test_best_with_many_likely_causes(build):
    random = np.random.default_rng(0)
    priors, strengths = random.uniform(0.01, 0.7, 100), random.uniform(0.1, 0.9, 100)
    causes = [f"c{i}" for i in range(100)]
    text = "".join(f"node {c}; p({c}) = bernoulli({p});" for c, p in zip(causes, priors))
    listed = ", ".join(f"{c}: {strength}" for c, strength in zip(causes, strengths))
    model = build(f"{text} node s; p(s | {', '.join(causes)}) = noisy_or({listed});")
    # So many causes are likely that the sign is certain; without it, the causes are independent.
    for sign, on in ((1, priors), (0, priors * (1 - strengths))):
        states = model.given(s=sign).best().states
        assert [states[cause] for cause in causes] == (on > 1 - priors).tolist()
