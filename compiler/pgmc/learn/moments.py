"""Weighted moments of real and count nodes, with imputation of a vector's missing components."""

from typing import Any, NamedTuple

import numpy as np

from pgmc_engine.factors.distributions import group_missing_patterns, select_cells
from pgmc_engine.factors.kernels import broadcast_with
from pgmc_runtime.arrays import Floats


class Moments(NamedTuple):
    """The moments of each cell: one parent assignment in one instance. A scalar has k = 1."""

    weight: Floats  # (*cells,)
    mean: Floats  # (*cells, k)
    scatter: Floats  # (*cells, k, k): the weighted sum of squares about `mean`

    def merge(self, other: Moments) -> Moments:
        """Return the moments of both samples together."""
        weight, delta = self.weight + other.weight, other.mean - self.mean
        fraction = (other.weight / np.where(weight > 0, weight, 1))[..., None]
        between = (self.weight[..., None] * fraction)[..., None] * compute_outer(delta)
        # Starting from the heavier sample keeps the mean exact when the other has no weight.
        from_self, from_other = self.mean + fraction * delta, other.mean - (1 - fraction) * delta
        mean = np.where(fraction < 0.5, from_self, from_other)
        return Moments(weight, mean, self.scatter + other.scatter + between)


class Observations(NamedTuple):
    """A continuous node's values, and their posterior weight in each cell."""

    weights: Floats  # (*cells, rows); 0 where the value is missing
    values: Floats  # broadcasts to (*cells, rows, k)
    covariance: Floats | None = None  # (*cells, rows, k, k), of the imputed components

    def compute_moments(self) -> Moments:
        """Return the moments over the rows."""
        weight = self.weights.sum(axis=-1)
        total = (self.weights[..., None, :] @ self.values)[..., 0, :]
        mean = total / np.where(weight > 0, weight, 1)[..., None]
        residuals = self.values.mT - mean[..., None]
        scatter = (residuals * self.weights[..., None, :]) @ residuals.mT
        if self.covariance is not None:
            scatter += np.einsum("...r,...rjk->...jk", self.weights, self.covariance)
        return Moments(weight, mean, scatter)


def compute_outer(vectors: Floats) -> Floats:
    """Return the outer product of each vector (..., k) with itself."""
    return vectors[..., :, None] * vectors[..., None, :]


def impute_observations(observed: Floats, weights: Floats, get_density: Any) -> Observations:
    """Replace the missing components of a vector by their conditional mean in each cell.

    Args:
        observed: Shape (instances, rows, k). NaN is a missing value.
        weights: Expected counts, shape (*cells, rows).
        get_density: Returns the node's `Density`; called only if a vector is partly missing.
    """
    if not (missing := np.isnan(observed)).any():
        return Observations(weights, observed)
    is_absent = missing.all(axis=-1)
    weights, values = weights * ~is_absent, np.where(missing, 0.0, observed)
    if not (missing.any(axis=-1) & ~is_absent).any():
        return Observations(weights, values)
    mean, factor = get_density()[3:]
    values, prior = broadcast_with(values, mean.shape, factor.shape[:-1]).copy(), factor @ factor.mT
    covariance = np.zeros((*values.shape, width := observed.shape[-1]))
    for present, cells in group_missing_patterns(np.moveaxis(missing, -1, 0)):
        if 0 < len(present) < width:
            center, joint = select_cells(mean, cells, 1), select_cells(prior, cells, 2)
            gain = np.linalg.solve(joint[..., present[:, None], present], joint[..., present, :])
            residual = (observed[cells] - center)[..., present]
            values[..., *cells, :] = (center + np.vecmat(residual, gain))[..., 0, :, :]
            covariance[..., *cells, :, :] = (joint - joint[..., present] @ gain)[..., 0, :, :, :]
    return Observations(weights, values, covariance)
