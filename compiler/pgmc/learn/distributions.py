"""What fitting needs for each distribution of a real or count node: roles and derivatives."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from pgmc.learn.moments import Observations, compute_outer
from pgmc_engine.factors.distributions import MultivariateNormal, Normal, Poisson
from pgmc_runtime.arrays import Floats

# How a param is used, from the least constrained to the most.
type Role = Literal[
    "weight", "mean", "positive", "rate", "sd", "variance", "probability", "row",
    "covariance", "table",
]  # fmt: skip


class DistributionRules(NamedTuple):
    """Each tuple and each returned list has an item for each parameter of the distribution.

    Attributes:
        roles: The role of a param that gives the parameter.
        ranks: The number of axes of the parameter itself.
        compute_scores: (observations, mean, scale) -> the derivatives of the log density.
        compute_information: (mean, scale) -> the diagonal of the Fisher information.
    """

    roles: tuple[Role, ...]
    ranks: tuple[int, ...]
    compute_scores: Callable[[Observations, Floats, Floats], list[Any]]
    compute_information: Callable[[Floats, Floats], list[Any]]


def _compute_normal_scores(data: Observations, mean: Floats, scale: Floats) -> list[Any]:
    residual = (data.values[..., 0] - mean) / scale
    return [residual / scale, (residual * residual - 1) / scale]


def _compute_poisson_scores(data: Observations, rate: Floats, _: Floats) -> list[Any]:
    return [np.where(data.values[..., 0] == 0, 0, data.values[..., 0] / rate) - 1]


def _compute_vector_scores(data: Observations, mean: Floats, factor: Floats) -> list[Any]:
    by_mean = np.matvec(precision := compute_precision(factor), data.values - mean)
    imputed = 0 if data.covariance is None else precision @ data.covariance @ precision
    by_covariance = (compute_outer(by_mean) + imputed - precision) / 2
    return [np.moveaxis(by_mean, -1, 0), np.moveaxis(by_covariance, (-2, -1), (0, 1))]


def _compute_vector_information(_: Floats, factor: Floats) -> list[Any]:
    by_mean = np.moveaxis(np.linalg.diagonal(compute_precision(factor)), -1, 0)
    return [by_mean, by_mean[:, None] * by_mean]


def compute_precision(factor: Floats) -> Floats:
    """Return the inverse of each covariance, from Cholesky factors of shape (..., k, k)."""
    inverse = np.linalg.inv(factor)
    return inverse.mT @ inverse


DISTRIBUTION_RULES: dict[type, DistributionRules] = {
    Normal: DistributionRules(
        ("mean", "sd"), (0, 0), _compute_normal_scores, lambda _, sd: [sd**-2, 2 * sd**-2]
    ),
    Poisson: DistributionRules(("rate",), (0,), _compute_poisson_scores, lambda r, _: [1 / r]),
    MultivariateNormal: DistributionRules(
        ("mean", "covariance"), (1, 2), _compute_vector_scores, _compute_vector_information
    ),
}
