"""The distributions of real and count nodes, one class each.

A distribution's fields are its parameters: arrays, or the formulas that give them. Its methods
take their values as a `mean` and a `scale` (a standard deviation, or a Cholesky factor), which
broadcast to (*parent sizes, 1, instances, rows). A vector's own axes follow those. NaN is a
missing value.
"""

from collections.abc import Iterator
from math import lgamma, log, pi
from typing import Any, NamedTuple

import numpy as np

from pgmc_engine.factors.kernels import FactorCheck, broadcast_with
from pgmc_runtime.arrays import Floats
from pgmc_runtime.errors import BadEvidence

type Generator = np.random.Generator

MIN_LOG_DENSITY = -0.5 * 1e12**2  # of a value under its nearest mean


class Normal(NamedTuple):
    """A scalar normal distribution."""

    mean: Any
    scale: Any

    @property
    def has_tail_limit(self) -> bool:
        """Whether a log density below MIN_LOG_DENSITY is an error."""
        return True

    def convert_parameters(
        self, check: FactorCheck, mean: Floats, scale: Floats
    ) -> tuple[Any, Any]:
        check.reject(~((scale > 0) & (scale < np.inf)), "a standard deviation that is not > 0")
        return mean, scale

    def compute_log_density(self, values: Floats, mean: Floats, scale: Floats) -> Floats:
        slope, peak = compute_normal_terms(scale)
        density = np.empty(broadcast_with(values, mean.shape, scale.shape).shape)
        np.multiply(np.subtract(values, mean, out=density), slope, out=density)
        return np.subtract(peak, np.square(density, out=density), out=density)

    def sample(self, observed: Floats, mean: Floats, scale: Floats, rng: Generator) -> Any:
        return mean + scale * rng.standard_normal(observed.shape)


class Poisson(NamedTuple):
    """A Poisson distribution of a count."""

    rate: Any

    @property
    def has_tail_limit(self) -> bool:
        return False

    def convert_parameters(self, check: FactorCheck, rate: Floats) -> tuple[Any, Any]:
        check.reject(rate < 0, "a negative rate")
        return rate, np.sqrt(rate)

    def compute_log_density(self, values: Floats, mean: Floats, scale: Floats) -> Any:
        counts, inverse = np.unique(np.nan_to_num(values), return_inverse=True)
        log_factorials = np.array([lgamma(count + 1) for count in counts])[inverse]
        return np.where(values == 0, 0, values * np.log(mean)) - mean - log_factorials

    def sample(self, observed: Floats, mean: Floats, scale: Floats, rng: Generator) -> Any:
        return rng.poisson(np.broadcast_to(mean, observed.shape))


class MultivariateNormal(NamedTuple):
    """A normal distribution of a vector, any of whose components may be missing."""

    mean: Any
    covariance: Any

    @property
    def has_tail_limit(self) -> bool:
        return True

    def convert_parameters(
        self, check: FactorCheck, mean: Floats, covariance: Any
    ) -> tuple[Any, Any]:
        check.reject(~np.isfinite(covariance), "a covariance that is not finite")
        mean = np.broadcast_to(mean, (len(covariance), *mean.shape[2 - covariance.ndim :]))
        covariance = np.moveaxis(covariance, (0, 1), (-2, -1))
        is_symmetric = np.isclose(covariance, covariance.mT).all(axis=(-1, -2))
        check.reject(~is_symmetric, "a covariance that is not symmetric")
        is_singular = np.linalg.eigvalsh(covariance)[..., 0] <= 0
        check.reject(is_singular, "a covariance that is not positive definite")
        return np.moveaxis(mean, 0, -1), np.linalg.cholesky(covariance)

    def compute_log_density(self, values: Floats, mean: Floats, scale: Floats) -> Floats:
        """`values` has the shape (k, instances, rows)."""
        if not (missing := np.isnan(values)).any():
            return _compute_complete_density(values, mean, scale)
        # The observed components are normal too, with the rest of the covariance left out.
        density = np.zeros(broadcast_with(values[0], mean.shape[:-1], scale.shape[:-2]).shape)
        covariance = scale @ scale.mT
        for observed, cells in group_missing_patterns(missing):
            block = select_cells(covariance, cells, 2)[..., observed[:, None], observed]
            center, part = select_cells(mean, cells, 1)[..., observed], values[:, *cells][observed]
            logs = _compute_complete_density(part[:, None], center, np.linalg.cholesky(block))
            density[..., *cells] = logs[..., 0, :]
        return density

    def sample(self, observed: Floats, mean: Floats, scale: Floats, rng: Generator) -> Any:
        draws = mean + np.matvec(scale, rng.standard_normal(observed.shape))
        if np.isnan(observed).all():
            return draws
        return condition_normal(draws, scale @ scale.mT, observed)[0]


Distribution = Normal | Poisson | MultivariateNormal


def compute_normal_terms(scale: Floats) -> tuple[Floats, Floats]:
    """Return (slope, peak), with which the log density is peak - (slope * (value - mean)) ** 2."""
    return 0.5**0.5 / scale, -np.log(scale) - log(2 * pi) / 2


def group_missing_patterns(missing: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each set of observed components in a (k, instances, rows) mask, and its cells."""
    order = np.lexsort(flat := missing.reshape(len(missing), -1))
    for group in np.split(order, np.flatnonzero(np.diff(flat[:, order]).any(axis=0)) + 1):
        yield np.flatnonzero(~flat[:, group[0]]), np.divmod(group, missing.shape[-1])


def select_cells(array: Floats, cells: Any, event_rank: int) -> Floats:
    """Return a mean (rank 1) or covariance (rank 2) at (instance, row) cells, as one instance."""
    if (lengths := array.shape[-event_rank - 2 : -event_rank]) == (1, 1):
        return array
    index = [indices * (length > 1) for indices, length in zip(cells, lengths)]
    return np.expand_dims(array[..., *index, *[slice(None)] * event_rank], -event_rank - 2)


def _compute_complete_density(values: Floats, mean: Floats, factor: Any) -> Floats:
    inverse, offset = np.linalg.inv(factor), np.moveaxis(values, 0, -1) - mean
    # One matrix for all rows makes a single product in BLAS.
    whitened = (
        offset @ inverse[..., 0, :, :].mT if inverse.shape[-3] == 1 else np.matvec(inverse, offset)
    )
    log_volume = np.log(np.diagonal(factor, axis1=-2, axis2=-1)).sum(axis=-1)
    squares: Floats = np.einsum("...k,...k->...", whitened, whitened)
    return -0.5 * squares - np.asarray(log_volume + len(values) * log(2 * pi) / 2)


def condition_normal(mean: Floats, covariance: Floats, observed: Floats) -> tuple[Any, Any]:
    """Return a vector's mean and covariance, given the components of `observed` other than NaN."""
    mask = ~np.isnan(observed)
    inner = np.where(mask[..., :, None] & mask[..., None, :], covariance, np.eye(mask.shape[-1]))
    gain = np.linalg.solve(inner, covariance * mask[..., :, None]).mT
    residual = np.where(mask, observed - mean, 0.0)
    return mean + np.matvec(gain, residual), covariance - gain @ covariance


def bind_density(check: FactorCheck, node_name: str, sizes: tuple[int, ...], body: Any) -> Density:
    """Check and convert a distribution whose fields are arrays; `sizes` are those of its scope."""
    values = [np.array(value, np.float64, copy=None, ndmin=len(sizes) + 2) for value in body]
    check.reject(~np.isfinite(values[0]), "a mean that is not finite")
    return Density(body, node_name, sizes, *body.convert_parameters(check, *values))


class Density(NamedTuple):
    """A continuous node's distribution with evaluated parameters; see `distributions`."""

    distribution: Any
    node_name: str
    sizes: tuple[int, ...]  # of the scope
    mean: Floats
    scale: Floats

    @property
    def is_vector(self) -> bool:
        return self.scale.ndim > self.mean.ndim

    def select_observed(self, values: Floats, elements: Any) -> Floats:
        """Return these elements of the node's `Evidence.values`, as (elements, rows), then k."""
        return np.moveaxis(values[:, elements], 0, -1) if self.is_vector else values[elements]

    @np.errstate(all="ignore")
    def compute_logs(self, values: Floats) -> Floats:
        """Return the log density of `values` as (*sizes, instances, rows); 0 where missing."""
        logs = self.distribution.compute_log_density(values, self.mean, self.scale)
        if (missing := np.isnan(values)).any():
            logs = np.where(missing.all(axis=0) if self.is_vector else missing, 0.0, logs)
        if not (logs.min(initial=0) > MIN_LOG_DENSITY or not self.distribution.has_tail_limit):
            is_far = ~(logs > MIN_LOG_DENSITY).reshape(-1, *logs.shape[-2:]).any(axis=0)
            reason = f"{self.node_name} is over 1e12 standard deviations from every mean, too far "
            reason += "for float64 to tell the means apart; if the value is missing, pass None"
            if is_far.any():
                raise BadEvidence(reason, np.flatnonzero(is_far.any(axis=0)))
        return broadcast_with(logs, (*self.sizes, 1, 1))

    def sample(self, index: list[Any], observed: Floats, rng: np.random.Generator) -> Floats:
        """Fill the NaNs of `observed`. `index` has the scope's states, an instance and a row."""
        zero = np.zeros((1,) * max(map(np.ndim, index)), np.intp)
        mean, scale = (a[*(i if n > 1 else zero for i, n in zip(index, a.shape))] for a in self[3:])
        draws = self.distribution.sample(observed, mean, scale, rng)
        return np.where(np.isnan(observed), draws, observed)

    def compute_moments(self, instance: int, weights: Floats, observed: Floats) -> Floats:
        """Return the moments of the mixture with the `weights` (*sizes, rows).

        The shape is (1 + k, k, rows): the mean, and then the rows of the covariance.
        """
        axes = tuple(range(len(self.sizes)))
        mean, scale = (np.asarray(a.take(instance, len(axes), mode="clip")) for a in self[3:])
        if not self.is_vector:
            mean, scale, observed = mean[..., None], scale[..., None, None], observed[..., None]
        mask, covariance = ~np.isnan(observed), scale @ scale.mT
        if (mask.any(axis=-1) != mask.all(axis=-1)).any():
            mean, covariance = condition_normal(mean, covariance, observed)
        center = np.where(mask, observed, (weights[..., None] * mean).sum(axis=axes))
        covariance = covariance + (mean - center)[..., :, None] * (mean - center)[..., None, :]
        covariance = (weights[..., None, None] * covariance).sum(axis=axes)
        covariance = np.where(mask[..., :, None] | mask[..., None, :], 0.0, covariance)
        return np.concatenate([center.T[None], covariance.T])
