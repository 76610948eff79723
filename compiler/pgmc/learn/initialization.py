"""Initial params: the written values, and for open params, values that break symmetry."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pgmc.learn.problem import FitProblem, Params
from pgmc.learn.summary import ContinuousSummary
from pgmc_runtime.arrays import Floats

# Open weights try these in turn, until every formula is defined and the data is possible.
_INITIAL_WEIGHTS = (0.0, 0.1, 1.0, 0.01, -0.1, -1.0)
_MAX_CLUSTER_COUNT = 64
_BOUNDARY_MARGIN = 1e-3  # moves a value off the edge of its range, where it has no gradient


def generate_initial_params(problem: FitProblem, seed: int, restart: int) -> Iterator[Params]:
    """Yield candidate initial params for the run with index `restart`, in order of preference.

    Only run 0 keeps the written values unperturbed. The last candidates ignore written weights,
    which may make a formula undefined or the data impossible.
    """
    roles = problem.roles
    others = [param for name, param in roles.free.items() if name not in roles.stochastic_params]
    weights = [param.value for param in others if param.role == "weight"]
    open_count = sum(value is None for value in weights)
    candidates = [(weight, True) for weight in _INITIAL_WEIGHTS[: None if open_count else 1]]
    candidates += [(weight, False) for weight in _INITIAL_WEIGHTS if open_count < len(weights)]
    written = {name: p.value for name, p in roles.params.items() if p.value is not None}
    for weight, use_written in candidates:
        rng = np.random.default_rng([seed, restart])
        make = _Initializer(problem, rng, restart > 0, weight, use_written).make_value
        yield written | {name: np.asarray(make(name), np.float64) for name in roles.free}


class _Initializer(NamedTuple):
    problem: FitProblem
    rng: np.random.Generator
    is_restart: bool
    initial_weight: float
    use_written: bool

    def make_value(self, name: str) -> Floats:
        problem, roles, latent = self.problem, self.problem.roles, self.problem.latent_nodes
        param, shape = roles.params[name], problem.get_shape(name)
        templates = [roles.definition.templates[use.template] for use in roles.uses[name]]
        has_latent = any(ref.node in latent for t in templates for ref in t.scope)
        is_random = self.is_restart or (param.value is None and has_latent)
        if name in roles.stochastic_params:
            if not is_random:
                return problem.make_default_table(name)
            # A nearly uniform prior on the latent node keeps each of its states in use.
            rows = problem.compute_support(name) * self.rng.gamma(2 if shape[1:] else 20, 1, shape)
            return np.asarray(rows / np.maximum(rows.sum(axis=-1, keepdims=True), 1e-300))
        if param.role == "weight":
            return self._make_weight(name, is_random, has_latent)
        noise = self.rng.normal(0, 0.5 * is_random, shape)
        if param.role == "psi":
            return np.exp(noise) * (1 if param.value is None else param.value)
        return noise + (0 if param.value is None else param.value)

    def _make_weight(self, name: str, is_random: bool, has_latent: bool) -> Floats:
        problem, roles = self.problem, self.problem.roles
        use_written = self.use_written or not problem.compute_support(name).all()
        written, shape = roles.params[name].value if use_written else None, problem.get_shape(name)
        if node := problem.find_covariance_node(name):
            scale = problem.summary.continuous[node].scale
            pooled = np.broadcast_to(np.diag(scale**2), shape)
            return pooled if written is None else problem.floor_covariance(node, written)
        values = np.full(shape, self.initial_weight) if written is None else written.copy()
        # Zero is a saddle point of a product of open weights.
        if is_random or (written is None and any(use.is_multiplied for use in roles.uses[name])):
            size = np.where(np.isfinite(values), np.abs(values), 0)
            noise_scale = (0.3 if is_random else 0.01) * np.where(size > 0, size, 1)
            values = np.array(values + noise_scale * self.rng.normal(size=shape))
        for use, index in roles.list_constrained_uses(name) if written is None or is_random else ():
            summary, part = problem.summary.continuous.get(use.node or ""), values[index]
            if use.role in ("mean", "rate") and summary:
                if written is None or has_latent:
                    values[index] = self._choose_means(summary, part.shape, has_latent)
                if use.role == "rate":
                    values[index] = np.maximum(values[index], summary.mean[0] / 10 or 1)
            elif use.role in ("sd", "variance") and summary:
                values[index] = summary.scale.max() ** (1 + (use.role == "variance"))
            elif use.role == "probability":
                # Many strong causes would saturate a noisy-or.
                causes = getattr(roles.definition.templates[use.template].body, "causes", ())
                mean = 0.5 / max(1, sum(len(cause.parents) for cause in causes) ** 0.5)
                values[index] = mean * (self.rng.uniform(0.4, 1.6, part.shape) if is_random else 1)
            elif use.role == "positive":
                values[index] = np.exp(self.rng.normal(0, 0.5 * is_random, part.shape))
        is_probability, floor, _ = problem.get_bounds(name)
        if name in roles.closed_form_params:
            return np.maximum(values, floor)
        values = np.where(values <= floor, np.where(floor > 0, 2 * floor, _BOUNDARY_MARGIN), values)
        return np.where(is_probability & (values >= 1), 1 - _BOUNDARY_MARGIN, values)

    def _choose_means(self, summary: ContinuousSummary, shape: Any, has_latent: bool) -> Floats:
        """Return the data's mean or, under a latent parent, the means of the data's clusters."""
        width, size = len(summary.mean), int(np.prod(shape))
        if width > 1 and shape[-1:] != (width,):
            return np.full(shape, summary.mean.mean())
        if not has_latent or size == width or not len(summary.examples):
            return np.broadcast_to(summary.mean if width > 1 else summary.mean[0], shape)
        points = np.nan_to_num((summary.examples - summary.mean) / summary.scale)
        count = size // width
        if count > min(_MAX_CLUSTER_COUNT, len(points)):
            centers = points[self.rng.integers(len(points), size=count)]
            centers = centers + self.rng.normal(0, 0.1, centers.shape)
        else:
            runs = [self._run_kmeans(points, count) for _ in range(1 if self.is_restart else 4)]
            centers = min(runs, key=lambda run: _compute_distances(points, run).min(axis=1).sum())
            centers = centers[np.argsort(centers[:, 0])] if not self.is_restart else centers
        return (summary.mean + summary.scale * centers).reshape(shape)

    def _run_kmeans(self, points: Floats, count: int) -> Floats:
        """Return k-means++ seeds, refined by k-means except in a restart, which needs variety."""
        centers = points[[self.rng.integers(len(points))]]
        nearest = _compute_distances(points, centers)[:, 0] + 1e-12
        while len(centers) < count:
            center = points[[self.rng.choice(len(points), p=nearest / nearest.sum())]]
            centers = np.concatenate([centers, center])
            nearest = np.minimum(nearest, _compute_distances(points, center)[:, 0] + 1e-12)
        for _ in range(0 if self.is_restart else 5):
            membership = 1.0 * (_compute_distances(points, centers).argmin(axis=1) == np.c_[:count])
            sizes = membership.sum(axis=1, keepdims=True)
            centers = np.where(sizes > 0, membership @ points / np.maximum(sizes, 1), centers)
        return centers


def _compute_distances(points: Floats, centers: Floats) -> Floats:
    squares = (points**2).sum(axis=1)[:, None] + (centers**2).sum(axis=1) - 2 * points @ centers.T
    return np.asarray(np.maximum(squares, 0))
