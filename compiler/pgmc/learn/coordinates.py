"""Maps params to one unconstrained vector, and adds the prior and the L2 penalty of each."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from pgmc.learn.moments import compute_outer
from pgmc.learn.problem import VARIANCE_FLOOR, FitProblem, Params
from pgmc_runtime.arrays import Floats


class Transform(Protocol):
    """A bijection between a param and its coordinates, which start at `initial`."""

    initial: Floats

    def to_value(self, x: Floats) -> Floats:
        """Return the param for the coordinates `x`."""

    def compute_gradient(self, x: Floats, value: Floats, raw: Floats) -> tuple[float, Floats]:
        """Return the log prior, and the objective's gradient from the likelihood's, `raw`."""

    def compute_curvature(self, x: Floats, value: Floats, squares: Floats) -> Floats:
        """Return the curvature along each coordinate, from that along the param's entries."""


class Coordinates:
    """The transforms of the params in `names`, concatenated. Other params keep their values."""

    def __init__(self, problem: FitProblem, params: Params, names: Sequence[str]) -> None:
        self.params = params
        self.transforms = {name: _make_transform(problem, name, params[name]) for name in names}
        ends = np.cumsum([0, *(len(transform.initial) for transform in self.transforms.values())])
        self.slices = dict(zip(names, map(slice, ends, ends[1:])))
        self.initial = np.concatenate([transform.initial for transform in self.transforms.values()])

    def to_params(self, x: Floats) -> Params:
        return self.params | {n: t.to_value(x[self.slices[n]]) for n, t in self.transforms.items()}

    def compute_gradient(self, x: Floats, params: Params, by_param: Params) -> tuple[float, Floats]:
        """Return the log prior, and the objective's gradient by `x` from `Statistics.gradients`."""
        log_prior, gradient = 0.0, np.empty(len(x))
        for name, transform in self.transforms.items():
            part, raw = self.slices[name], by_param.get(name, np.zeros(params[name].shape))
            term, gradient[part] = transform.compute_gradient(x[part], params[name], raw)
            log_prior += term
        return log_prior, gradient

    def compute_curvature(self, x: Floats, params: Params, squares: Params) -> Floats:
        """Return an estimate of the diagonal of the negated Hessian by `x`."""
        parts = []
        for name, transform in self.transforms.items():
            raw = squares.get(name, np.zeros(params[name].shape))
            parts.append(transform.compute_curvature(x[self.slices[name]], params[name], raw))
        return np.concatenate(parts)


def _make_transform(problem: FitProblem, name: str, value: Floats) -> Transform:
    if name in problem.roles.stochastic_params:
        return _Softmax(value, problem.prior)
    if problem.roles.params[name].role == "psi":
        return _LogTransform(value, problem.l2)
    if node := problem.find_covariance_node(name):
        return _CholeskyTransform(value, problem.units[node])
    is_probability, floor, is_penalized = problem.get_bounds(name)
    if is_penalized.all() and np.isneginf(floor).all() and np.isfinite(value).all():
        return _Identity(value, problem.l2)
    return _BoundedTransform(problem, name, value)


class _Identity:
    def __init__(self, value: Floats, l2: float) -> None:
        self.initial, self.shape, self.l2 = value.ravel(), value.shape, l2

    def to_value(self, x: Floats) -> Floats:
        return x.reshape(self.shape)

    def compute_gradient(self, x: Floats, value: Floats, raw: Floats) -> tuple[float, Floats]:
        gradient = x * (-2 * self.l2)
        gradient += raw.ravel()
        return -self.l2 * float(x @ x), gradient

    def compute_curvature(self, x: Floats, value: Floats, squares: Floats) -> Floats:
        return squares.ravel() + 2 * self.l2


class _BoundedTransform:
    """The logit of a probability, or the log of a value's offset above its floor."""

    def __init__(self, problem: FitProblem, name: str, value: Floats) -> None:
        self.written, self.support, self.prior = value, np.isfinite(value), problem.prior
        bounds: list[Any] = [array[self.support] for array in problem.get_bounds(name)]
        self.is_probability, floor, penalized = bounds
        self.l2, self.is_bounded = problem.l2 * penalized, floor > -np.inf
        self.floor, entries = np.where(self.is_bounded, floor, 0), value[self.support]
        offset = np.maximum(entries - self.floor, np.maximum(1e-6 * self.floor, 1e-300))
        odds = offset / np.where(self.is_probability, np.maximum(1 - entries, 1e-16), 1)
        self.initial = np.where(self.is_bounded, np.log(odds), entries)

    def _compute_offsets(self, x: Floats) -> Floats:
        return np.asarray(np.exp(np.where(self.is_probability, -np.logaddexp(0, -x), x)))

    def _compute_jacobian(self, x: Floats) -> Floats:
        complement = np.where(self.is_probability, np.exp(-np.logaddexp(0, x)), 1)
        return np.asarray(np.where(self.is_bounded, self._compute_offsets(x) * complement, 1))

    def to_value(self, x: Floats) -> Floats:
        value = self.written.copy()
        value[self.support] = np.where(self.is_bounded, self.floor + self._compute_offsets(x), x)
        return value

    def compute_gradient(self, x: Floats, value: Floats, raw: Floats) -> tuple[float, Floats]:
        entries, logits = value[self.support], x[self.is_probability]
        gradient = self._compute_jacobian(x) * (raw[self.support] - 2 * self.l2 * entries)
        gradient[self.is_probability] += self.prior * (1 - 2 * entries[self.is_probability])
        log_terms = np.logaddexp(0, logits).sum() + np.logaddexp(0, -logits).sum()
        return -float(self.l2 @ entries**2 + self.prior * log_terms), gradient

    def compute_curvature(self, x: Floats, value: Floats, squares: Floats) -> Floats:
        jacobian = self._compute_jacobian(x)
        return np.asarray((squares[self.support] + 2 * self.l2) * jacobian**2 + self.is_bounded)


class _LogTransform:
    """The logs of a psi table's nonzero entries."""

    def __init__(self, value: Floats, l2: float) -> None:
        self.support, self.l2 = value > 0, l2
        self.initial = np.log(value[self.support])

    def to_value(self, x: Floats) -> Floats:
        value = np.zeros(self.support.shape)
        value[self.support] = np.exp(x)
        return value

    def compute_gradient(self, x: Floats, value: Floats, raw: Floats) -> tuple[float, Floats]:
        return -self.l2 * float(x @ x), raw[self.support] - 2 * self.l2 * x

    def compute_curvature(self, x: Floats, value: Floats, squares: Floats) -> Floats:
        return squares[self.support] + (1 + 2 * self.l2)


class _Softmax:
    """The logs of a stochastic param's nonzero entries, up to a constant in each row."""

    def __init__(self, value: Floats, prior: float) -> None:
        self.support, self.prior = value > 0, prior
        self.initial = np.log(value[self.support])

    def to_value(self, x: Floats) -> Floats:
        logs = np.full(self.support.shape, -np.inf)
        logs[self.support] = x
        weights = np.exp(logs - logs.max(axis=-1, keepdims=True, initial=-1e300))
        return np.asarray(weights / np.maximum(weights.sum(axis=-1, keepdims=True), 1))

    def compute_gradient(self, x: Floats, value: Floats, raw: Floats) -> tuple[float, Floats]:
        counts = (raw + self.prior) * self.support
        gradient = counts - value * counts.sum(axis=-1, keepdims=True)
        log_prior = self.prior * float(np.log(value[self.support]).sum()) if self.prior else 0.0
        return log_prior, gradient[self.support]

    def compute_curvature(self, x: Floats, value: Floats, squares: Floats) -> Floats:
        return squares[self.support] + (1 + self.prior)


class _CholeskyTransform:
    """A covariance as floor + L L' in the data's units; L is triangular with a log diagonal."""

    def __init__(self, value: Floats, scale: Floats) -> None:
        self.units, self.eye = compute_outer(scale), np.eye(len(scale))
        self.lower = np.broadcast_to(np.tri(len(scale), dtype=bool), value.shape)
        self.diagonal = np.broadcast_to(self.eye > 0, value.shape)[self.lower]
        factor = np.linalg.cholesky(value / self.units - 0.99 * VARIANCE_FLOOR * self.eye)
        self.initial = factor[self.lower].astype(np.float64)
        self.initial[self.diagonal] = np.log(self.initial[self.diagonal])

    def _make_factor(self, x: Floats) -> Floats:
        factor = np.zeros(self.lower.shape)
        factor[self.lower] = np.where(self.diagonal, np.exp(x), x)
        return factor

    def to_value(self, x: Floats) -> Floats:
        factor = self._make_factor(x)
        product = factor @ factor.mT
        return np.asarray(((product + product.mT) / 2 + VARIANCE_FLOOR * self.eye) * self.units)

    def compute_gradient(self, x: Floats, value: Floats, raw: Floats) -> tuple[float, Floats]:
        by_factor = ((raw + raw.mT) * self.units) @ self._make_factor(x)
        return 0.0, by_factor[self.lower] * np.where(self.diagonal, np.exp(x), 1)

    def compute_curvature(self, x: Floats, value: Floats, squares: Floats) -> Floats:
        by_row = np.diagonal(squares * value * self.units, axis1=-2, axis2=-1)[..., None]
        result: Floats = np.broadcast_to(by_row, value.shape)[self.lower]
        return 1 + result * np.where(self.diagonal, np.exp(2 * x), 1)
