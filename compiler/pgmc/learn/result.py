"""The result of fitting, and its report."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations
from math import log, prod
from typing import Any

import numpy as np

from pgmc.learn.moments import compute_outer
from pgmc.learn.optimizer import Run, StopReason
from pgmc.learn.problem import VARIANCE_FLOOR, FitProblem
from pgmc_engine.definition import CausalIndependence, Table
from pgmc_engine.factors.tables import compute_table, list_value_refs, make_density, make_frame
from pgmc_runtime.errors import format_list, pluralize, truncate
lazy from pgmc.structure import Structure

_MAX_UNSEEN_COUNT = 1000  # of the parent assignments that are listed for one table
_MAX_CANCELLATION = 1e10  # of the log likelihood, which then still has about six digits
_STOP_DESCRIPTIONS = {
    "converged": "converged after {}",
    "max_iter": "NOT converged: stopped at the limit of {}",
    "stalled": "NOT converged: stalled after {}, at a kink or at the edge of a formula's domain",
}


@dataclass(frozen=True)
class Fit[Spec: Structure = Any]:
    """A fitted spec with its diagnostics. It prints as a report.

    Attributes:
        log_likelihood: Without `prior` and `l2`. None if the partition function is intractable,
            or so large that it cancels the data's log weight in float64.
        history: The objective, with `prior` and `l2`, after each iteration.
        rows: The number of rows, or of steps for a temporal model.
        parameters: The number of free parameters.
        unseen: For each table, the parent assignments that have no data.
    """

    spec: Spec = field(repr=False)
    log_likelihood: float | None
    history: list[float] = field(repr=False)
    stopped: StopReason
    method: str
    rows: int
    parameters: int
    unseen: dict[str, list[str]] = field(repr=False)
    notes: list[str] = field(repr=False)

    @property
    def aic(self) -> float | None:
        return self._compute_criterion(2)

    @property
    def bic(self) -> float | None:
        return self._compute_criterion(log(self.rows))

    def _compute_criterion(self, penalty: float) -> float | None:
        value = self.log_likelihood
        return None if value is None else penalty * self.parameters - 2 * value

    def __str__(self) -> str:
        return "\n".join([self.summary, *(f"note: {note}" for note in self.notes)])

    @property
    def summary(self) -> str:
        """The report without its notes."""
        rows = pluralize(self.rows, "step" if self.spec.ir.definition.is_temporal else "row")
        ending = _STOP_DESCRIPTIONS[self.stopped].format(pluralize(len(self.history), "iteration"))
        parameters = pluralize(self.parameters, "parameter")
        head = f"fitted {parameters} to {rows} by {self.method}; {ending}"
        if self.log_likelihood is None:
            return f"{head}\nlog likelihood, AIC and BIC are unknown: Z is too large to compute"
        criteria = f"AIC {self.aic:.2f}   BIC {self.bic:.2f}"
        return f"{head}\nlog likelihood {self.log_likelihood:.4f}   {criteria}"


def summarize_run(spec: Any, problem: FitProblem, run: Run, exact: Any, is_pseudo: bool) -> Fit:
    """Return the result of `run`. `exact` is the likelihood's `Statistics`, or None."""
    summary, unseen, notes = problem.summary, {}, [*_generate_notes(problem, run)]
    method = "counting" if summary.is_complete else "EM"
    if problem.roles.gradient_params:
        method = "pseudo-likelihood" if is_pseudo else "L-BFGS"
    for name in filter(problem.roles.closed_form_params.__contains__, problem.roles.free):
        if name in problem.roles.stochastic_params:
            counts = run.statistics.gradients.get(name, np.zeros(problem.get_shape(name)))
            is_unseen, default = (counts.sum(axis=-1) == 0) & (counts.shape[-1] > 1), "is uniform"
        else:
            is_unseen = problem.sum_weights(name, run.statistics.moments) == 0
            default = "keeps its initial value"
        if count := np.count_nonzero(is_unseen):
            listed = unseen[name] = _format_assignments(problem, name, is_unseen)
            default = default if problem.roles.params[name].value is None else "stays as written"
            rest = f" and {count - 5:,} more" if count > 5 else ""
            where = f" for {'; '.join(map(truncate, listed[:5]))}{rest}" if listed[0] else ""
            notes.append(f"{name} has no data{where}, and {default}{' there' * bool(where)}")
    value = exact.log_likelihood if exact else None
    if exact and exact.magnitude > _MAX_CANCELLATION * max(abs(exact[0]), summary.value_count):
        value = None
        notes.append(f"the log weight and ln Z are both near {exact.magnitude / 2:.0e}, and cancel")
    sizes = summary.row_count, _count_parameters(problem)
    return Fit(spec, value, run.history, run.stopped, method, *sizes, unseen, notes)


def _count_parameters(problem: FitProblem) -> int:
    roles, index, total = problem.roles, problem.variable_index, 0
    # Overlapping potentials share interaction terms: each subset of variables counts once.
    subsets: set[tuple[int, ...]] = set()
    for name, param in roles.free.items():
        support, uses = problem.compute_support(name), roles.uses[name]
        if name in roles.stochastic_params:
            total += int(np.maximum(support.sum(axis=-1) - 1, 0).sum())
        elif problem.find_covariance_node(name):
            total += support.size // support.shape[-1] * (support.shape[-1] + 1) // 2
        elif param.role == "weight":
            total += int(support.sum())
        else:
            template = roles.definition.templates[uses[0].template]
            assert isinstance(template.body, Table)
            table_count = len(support) if template.body.instance is not None else 1
            scopes = index.get_scopes(template)
            is_tied = len(uses) > 1 or len(scopes) != table_count or template.steps
            if is_tied or not support.all() or table_count << len(template.scope) > 1 << 20:
                total += int(support.sum()) - table_count
                continue
            for scope in np.sort(scopes).tolist():
                subsets.update(*(combinations(scope, k + 1) for k in range(len(scope))))
    sizes = index.sizes.tolist()
    modeled = (subset for subset in subsets if not all(index.get_node(v).is_input for v in subset))
    return total + sum(prod(sizes[v] - 1 for v in subset) for subset in modeled)


def _format_assignments(problem: FitProblem, name: str, mask: Any) -> list[str]:
    """Return the first parent assignments of the param `name` that `mask` selects, as text."""
    roles, axes = problem.roles, problem.roles.params[name].axes
    template, labels = roles.definition.templates[roles.uses[name][0].template], [""] * len(axes)
    if isinstance(template.body, Table):
        labels = ["instance "] * (len(axes) - len(template.scope))
        labels += [f"{ref.node}=" for ref in template.scope]
    indices = (np.unravel_index(i, mask.shape) for i in np.flatnonzero(mask)[:_MAX_UNSEEN_COUNT])
    return [
        ", ".join(f"{label}{(axis.states or ())[i]}" for label, axis, i in zip(labels, axes, index))
        for index in indices
    ]


def _generate_notes(problem: FitProblem, run: Run) -> Iterator[str]:
    """Yield the reasons to distrust the fitted values."""
    roles, summary, masks = problem.roles, problem.summary, problem.summary.observed_states
    hidden = [name for name in masks if name in summary.incomplete_nodes and not masks[name].any()]
    hidden += [name for name, node in summary.continuous.items() if not len(node.examples)]
    if hidden:
        yield f"the data never shows {format_list(hidden)}, so fitting took it as hidden"
    for name, mask in () if problem.prior else masks.items():
        node = roles.nodes[name]
        fallback = node.domain.fallback if node.domain and mask.any() else None
        if fallback is not None and not mask[:, node.states.index(fallback)].any():
            advice = "set prior or min_count"
            yield f"the data never shows {name}={fallback}, which new values need; {advice}"
    if names := [n for n in sorted(summary.latent_nodes) if _has_identical_states(problem, run, n)]:
        advice = "after a symmetric initialization; try restarts, or other initial values"
        yield f"some states of {format_list(names)} have identical parameters, as they do {advice}"
    for name, param in roles.free.items():
        is_weight = param.role == "weight" and name not in roles.stochastic_params
        if is_weight and _is_at_floor(problem, name, run.params[name]):
            yield f"{name} is at its floor: some state has too few distinct values for a variance"
    if names := [name for name in roles.constant_params if not roles.params[name].fixed]:
        cause = "it is only compared or rounded, so it has no gradient"
        yield f"{format_list(names)} stays as written: {cause}"


def _has_identical_states(problem: FitProblem, run: Run, name: str) -> bool:
    """Return whether two states of a node have the same effect on every other node."""
    index, effects = problem.variable_index, []
    for template in index.definition.templates:
        nodes = [ref.node for ref in template.scope]
        if name not in nodes or nodes[-1] == name and (template.kind == "p" or len({*nodes}) == 1):
            continue
        is_continuous = index.nodes[nodes[-1]].kind != "discrete"
        reads_inputs = len(list_value_refs(template)) > is_continuous
        if reads_inputs or isinstance(template.body, CausalIndependence):
            return False
        if is_continuous:
            arrays: Any = make_density(template, make_frame(template, index, run.params))[3:]
        else:
            arrays = compute_table(template, index, run.params)[:1]
        for array in arrays:
            by_state = np.moveaxis(array, nodes.index(name), 0)
            by_state = by_state.reshape(len(by_state), -1)
            effects.append(np.broadcast_to(by_state, (index.nodes[name].size, by_state.shape[1])))
    with np.errstate(over="ignore"):
        rounded = np.concatenate(effects, axis=1, dtype=np.float32) if effects else ()
    return len({row.tobytes() for row in rounded}) < len(rounded)


def _is_at_floor(problem: FitProblem, name: str, value: Any) -> bool:
    if node := problem.find_covariance_node(name):
        variances = np.linalg.eigvalsh(value / compute_outer(problem.units[node]))
        return bool((variances < 2 * VARIANCE_FLOOR * np.maximum(variances[..., -1:], 1)).any())
    floor = problem.get_bounds(name).floor
    return bool(((floor > 0) & (value < 1.5 * floor)).any())
