"""The fitting problem: each param's constraints, the log prior, and the closed-form M step."""

from collections.abc import Collection, Mapping
from functools import cache, cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pgmc.learn.distributions import DISTRIBUTION_RULES, compute_precision
from pgmc.learn.moments import Moments, compute_outer
from pgmc.learn.roles import ParamRoles
from pgmc.learn.statistics import Statistics
from pgmc.learn.summary import DataSummary
from pgmc_engine.factors.expressions import Expr
from pgmc_engine.factors.tables import make_density, make_frame
from pgmc_engine.variables import VariableIndex
from pgmc_runtime.arrays import Floats, Ints

type Params = dict[str, Floats]

VARIANCE_FLOOR = 1e-10  # as a fraction of the data's variance
_MIN_WEIGHT = 1e-200  # a cell with less posterior weight keeps its parameters
_MAX_TIED_ROUNDS = 200


class Bounds(NamedTuple):
    """The constraints on each entry of a param. A written value outside them cancels them."""

    is_probability: Any
    floor: Floats  # -inf where the entry may be negative
    is_penalized: Any


class FitProblem:
    """A model's params with the data summary and the regularization that define their optimum."""

    def __init__(
        self, roles: ParamRoles, summary: DataSummary, prior: float, l2: float, history_size: int
    ) -> None:
        """`history_size` is the number of correction pairs that L-BFGS may keep."""
        self.roles, self.summary, self.prior, self.l2 = roles, summary, prior, l2
        self.variable_index, self.history_size = VariableIndex(roles.definition), history_size
        self.units = {name: node.floor_unit for name, node in summary.continuous.items()}
        self.get_bounds, self.latent_nodes = cache(self._compute_bounds), summary.latent_nodes

    def get_shape(self, name: str) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.roles.params[name].axes)

    def find_covariance_node(self, name: str) -> str | None:
        """Return the first node that the param gives whole covariance matrices to, or None."""
        uses, rank = self.roles.uses[name], len(self.get_shape(name))
        nodes = (use.node for use in uses if use.role == "covariance")
        return next(nodes, None) if all(len(use.entries) <= rank - 2 for use in uses) else None

    def compute_support(self, name: str) -> Any:
        """Return a mask of the entries that may change: not a table's zeros, nor infinities."""
        if (param := self.roles.params[name]).value is None:
            return np.ones(self.get_shape(name), bool)
        is_table = name in self.roles.stochastic_params or param.role == "psi"
        return param.value > 0 if is_table else np.isfinite(param.value)

    def _compute_bounds(self, name: str) -> Bounds:
        shape, written = self.get_shape(name), self.roles.params[name].value
        is_probability, is_penalized = np.zeros(shape, bool), np.ones(shape, bool)
        floor = np.full(shape, -np.inf)
        for use, index in self.roles.list_constrained_uses(name):
            is_penalized[index] = use.role == "table"
            if use.role in ("sd", "variance") and use.node:
                variance = VARIANCE_FLOOR * self.units[use.node].min() ** 2
                floor[index] = variance if use.role == "variance" else variance**0.5
            elif use.role in ("positive", "rate", "probability"):
                floor[index], is_probability[index] = 0, use.role == "probability"
        if written is not None:
            is_outside = (written < 0) | (is_probability & (written > 1))
            is_probability[is_outside], floor[is_outside] = False, -np.inf
        return Bounds(is_probability, floor, is_penalized)

    def make_default_table(self, name: str) -> Floats:
        """Return the rows that a CPT keeps without data: the written ones, or uniform ones."""
        written, shape = self.roles.params[name].value, self.get_shape(name)
        return np.full(shape, 1 / shape[-1]) if written is None else written

    def compute_log_prior(self, params: Mapping[str, Floats], names: Collection[str]) -> float:
        """Return the Dirichlet term of the objective for the stochastic params among `names`."""
        names = sorted(self.roles.stochastic_params.intersection(names)) if self.prior else []
        logs = (np.log(params[name][self.compute_support(name)]).sum() for name in names)
        return self.prior * float(sum(logs))

    def floor_covariance(self, node: str, covariance: Floats) -> Floats:
        """Return the most likely covariance of `node` that has no variance below the floor."""
        units = compute_outer(self.units[node])
        standardized = (covariance + covariance.mT) / (2 * units)
        variances, directions = np.linalg.eigh(standardized)
        deficit = np.maximum(VARIANCE_FLOOR * np.maximum(variances[..., -1:], 1) - variances, 0)
        standardized += (directions * deficit[..., None, :]) @ directions.mT
        return np.asarray((standardized + standardized.mT) * (units / 2))

    def run_m_step(self, params: Params, statistics: Statistics) -> Params:
        """Return `params` with each closed-form param maximized for the expected `statistics`."""
        params = dict(params)
        for name in self.roles.closed_form_params & self.roles.stochastic_params:
            counts = statistics.gradients.get(name, np.zeros(self.get_shape(name)))
            has_data = counts.sum(axis=-1, keepdims=True) > 0
            counts = (counts + self.prior) * self.compute_support(name)
            counts /= np.where(has_data, counts.sum(axis=-1, keepdims=True), 1)
            params[name] = np.where(has_data, counts, self.make_default_table(name))
        # Means that are tied across unequal scales alternate with those scales.
        for _ in range(_MAX_TIED_ROUNDS if statistics.moments else 0):
            previous = params
            params = params | self._update_means(params, statistics.moments)
            params = params | self._update_scales(params, statistics.moments)
            if not self._has_tied_means or are_close(previous, params):
                break
        return params

    @cached_property
    def _cell_params(self) -> dict[int, list[tuple[str, Ints] | None]]:
        """By template: each cell's param and group index for its mean and its scale, if closed."""
        result: dict[int, list[tuple[str, Ints] | None]] = {}
        closed = self.roles.closed_form_params
        for index, template in enumerate(self.roles.definition.templates):
            body: Any = template.body
            if type(body) in DISTRIBUTION_RULES and self.roles.template_params[index] & closed:
                result[index] = [None] * len(body)
                for i, term in enumerate(body):
                    if isinstance(term, Expr) and term.op == "param" and term.args[0] in closed:
                        shape = self.get_shape(name := term.args[0])[: len(term.args) - 1]
                        groups: Any = np.arange(prod(shape)).reshape(shape)
                        frame = make_frame(template, self.variable_index, {name: groups})
                        groups = np.asarray(term.evaluate(frame))
                        result[index][i] = name, groups[..., 0] if groups.ndim else groups
        return result

    @cached_property
    def _has_tied_means(self) -> bool:
        names = [cells[0][0] for cells in self._cell_params.values() if cells[0]]
        return len(set(names)) < len(names) or any(
            np.unique(mean[1]).size < np.unique(np.add(mean[1], 1j * rest[0][1])).size
            for mean, *rest in self._cell_params.values()
            if mean and rest and rest[0]
        )

    def sum_weights(self, name: str, moments: Mapping[int, Moments]) -> Floats:
        """Return the posterior weight behind each mean, scale or rate of a closed-form param."""
        total = np.zeros(self.get_shape(name)[: len(self.roles.uses[name][0].entries)])
        for index, (weight, _, _) in moments.items():
            for param_name, groups in filter(None, self._cell_params[index]):
                if param_name == name:
                    np.add.at(total.reshape(-1), np.broadcast_to(groups, weight.shape), weight)
        return total

    def _evaluate_cells(self, index: int, params: Params) -> tuple[Floats, Floats]:
        """Return each cell's mean (..., k) and the Cholesky factor of its covariance."""
        template = self.roles.definition.templates[index]
        density = make_density(template, make_frame(template, self.variable_index, params))
        if density.is_vector:
            return density.mean[..., 0, :], density.scale[..., 0, :, :]
        return density.mean, density.scale[..., None]

    def _pool_cells(self, totals: dict[str, Any], name: str, groups: Ints, *sums: Any) -> None:
        """Add `sums`, each of shape (*cells, m, n), to the totals of the cells' `groups`."""
        groups = np.broadcast_to(groups, sums[0].shape[:-2]).ravel()
        count = prod(self.get_shape(name)) // prod(sums[-1].shape[-2:])
        totals.setdefault(name, [np.zeros((count, *part.shape[-2:])) for part in sums])
        for total, part in zip(totals[name], sums):
            np.add.at(total, groups, part.reshape(-1, *part.shape[-2:]))

    def _update_means(self, params: Params, moments: Mapping[int, Moments]) -> Params:
        totals, updated = dict[str, Any](), {}
        for index, (weight, mean, _) in moments.items():
            cells, *scales = self._cell_params[index]
            if cells:
                precision = np.eye(mean.shape[-1])
                if scales and (self._has_tied_means or not scales[0]):
                    precision = compute_precision(self._evaluate_cells(index, params)[1])
                weight = np.where(weight > _MIN_WEIGHT, weight, 0)[..., None, None] * precision
                self._pool_cells(totals, *cells, weight, weight @ mean[..., None])
        for name, (weight, total) in totals.items():
            means, has_data = params[name].reshape(total.shape).copy(), weight[:, 0, 0] > 0
            means[has_data] = np.linalg.solve(weight[has_data], total[has_data])
            updated[name] = means.reshape(self.get_shape(name))
        return updated

    def _update_scales(self, params: Params, moments: Mapping[int, Moments]) -> Params:
        totals, updated = dict[str, Any](), {}
        for index, (weight, mean, scatter) in moments.items():
            for cells in filter(None, self._cell_params[index][1:]):
                offset = mean - self._evaluate_cells(index, params)[0]
                offset, weight = np.where(weight[..., None] > 0, offset, 0), weight[..., None, None]
                self._pool_cells(totals, *cells, weight, scatter + weight * compute_outer(offset))
        for name, (weight, total) in totals.items():
            has_data = weight > _MIN_WEIGHT
            scale = (total / np.where(has_data, weight, 1)).reshape(self.get_shape(name))
            if node := self.find_covariance_node(name):
                scale = self.floor_covariance(node, scale)
            else:
                scale = np.maximum(np.sqrt(scale), self.get_bounds(name).floor)
            has_data = np.broadcast_to(has_data, total.shape).reshape(scale.shape)
            updated[name] = np.where(has_data, scale, params[name])
        return updated


def are_close(first: Mapping[str, Floats], second: Mapping[str, Floats]) -> bool:
    """Return whether two sets of params differ by no more than rounding."""
    pairs = ((value, second[name]) for name, value in first.items() if value is not second[name])
    return all(np.all(np.abs(a - b) <= 1e-13 * np.abs(a)) for a, b in pairs)
