"""Viterbi backtracking and backward sampling: a reverse scan over a step's `Backtrack` ops."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from pgmc_engine.backends.numpy.backtracking import (
    backtrack,
    find_first_maximum,
    sample_categorical,
)
from pgmc_engine.factors.values import exponentiate_shifted
from pgmc_engine.plan.ops import Axes
from pgmc_engine.plan.passes import OutputSpec
from pgmc_engine.temporal.numerics import shift_to_float
from pgmc_engine.temporal.posteriors import iterate_step_densities
from pgmc_engine.temporal.scan import ForwardResult, TimeChunk
from pgmc_engine.temporal.template import Rows
from pgmc_runtime.arrays import Floats, Ints

type Rng = np.random.Generator | None  # None for the Viterbi path


class BacktrackOperator:
    """A `ScanOperator` whose carry has state indices: (separator variables, draws, segments).

    The random numbers belong to the rows, so a segment that is rerun from another state soon
    coalesces with its first run.

    Attributes:
        internal: Variable -> (draws, rows), for the chosen variables outside the separator.
        out: An array (draws, rows) in which a scan may store a one-variable separator.
    """

    guess = 0
    reverse = stores_input = True

    def __init__(self, result: ForwardResult, draws: int, rng: Rng, out: Ints | None) -> None:
        self.result, self.draws, self.rng, self.out = result, draws, rng, out
        self.step, self.program = result.values.step, result.values.program
        self.log_domain, self.state_count = result.values.log_domain, self.program.size_out
        self.ops = self.program.get_ops(OutputSpec(traceback="sum" if rng else "max"))
        self.shape, self.alpha_in = (draws, result.chunk.layout.row_count), result.alpha_in
        chosen = self.step.internal & {v for op in self.ops.backtracks for v in op.variables}
        self.internal = {variable: np.empty(self.shape, np.intp) for variable in chosen}

    @cached_property
    def _uniforms(self) -> Any:
        return self.rng and self.rng.random((len(self.ops.backtracks), *self.shape))

    @cached_property
    def _outputs(self) -> list[Any]:
        ops, dynamic = self.ops, self.result.inputs
        used = {*(v for op in ops.contractions for v in op.operands), *(v for v, _ in ops.outputs)}
        inputs = (x.take() if v in used else None for v, x in zip(ops.inputs[1:], dynamic))
        message = self.alpha_in.reshape(*self.program.shape_in, -1)
        return self.result.values.bind(ops)(message, *inputs)[1]

    def apply(self, carry: Ints, rows: Rows) -> Ints:
        uniforms = iter(self._uniforms[:, :, rows] if self.rng else ())

        def choose(weights: Floats) -> Ints:
            return _choose_states(weights, self.log_domain, next(uniforms, None))

        indices = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
        indices = indices if self.draws == 1 else np.tile(indices, self.draws)
        states = dict(zip(self.step.outgoing, carry.reshape(len(carry), -1)))
        backtrack(self.ops.backtracks, self._outputs, states, choose, self.log_domain, indices)
        for variable, array in self.internal.items():
            array[:, rows] = states[variable].reshape(self.draws, -1)
        return np.array([states[v] for v in self.step.incoming]).reshape(-1, *carry.shape[1:])

    def compute_distances(self, a: Ints, b: Ints) -> Floats:
        return np.asarray((a != b).any(axis=(0, 1)), float)

    def make_basis_state(self, index: int) -> Ints:
        return np.array(np.unravel_index(index, self.program.shape_out))[:, None, None]

    def compute_transfer(self, ends: Ints, segment_indices: Ints) -> Ints:
        return ends.copy()

    def apply_transfer(self, transfer: Ints, start: Ints) -> Ints:
        indices = np.ravel_multi_index(tuple(start), self.program.shape_out)
        return transfer[indices, :, np.arange(self.draws)].T


def _choose_states(weights: Any, log_domain: bool, uniforms: Any) -> Ints:
    """Return each column's first maximum or, with `uniforms`, a draw from it."""
    weights = shift_to_float(weights)
    if uniforms is None:
        return find_first_maximum(weights)
    weights = exponentiate_shifted(weights, (0,))[0] if log_domain else weights
    return sample_categorical(weights, uniforms.ravel())


def trace_paths(
    results: list[ForwardResult], variables: Axes, draws: int, rng: Rng, outputs: dict[int, Any]
) -> Iterator[tuple[TimeChunk, dict[int, Any]]]:
    """Consume `results`, last first; yield each chunk and its variables' states (draws, rows).

    `outputs` has arrays with a row for each step of all sequences; a result may be a view of one.
    """
    carry = None
    while results:
        result = results.pop()
        values, step, layout = result.values, result.values.step, result.chunk.layout
        final = np.tile(result.final[:, 0 if carry is None else carry.shape[-1] :], draws)
        last = _choose_states(final, values.log_domain, rng and rng.random(final.shape[1]))
        initial = np.array(np.unravel_index(last, values.program.shape_out))
        initial = initial.reshape(len(initial), draws, -1)
        initial = initial if carry is None else np.concatenate([carry, initial], axis=-1)
        view = result.get_output_view(outputs) if draws == 1 else None
        operator = BacktrackOperator(result, draws, rng, None if view is None else view.T)
        outgoing, carry = layout.scan(operator, initial)
        observed = result.chunk.evidence.state_indices
        states = {v: indices for v, indices in observed.items() if step.template.sizes[v] > 1}
        states |= dict(zip(step.outgoing, outgoing)) | operator.internal
        if step.looked_up or (rng and step.template.continuous_nodes):
            if step.incoming != (step.template.empty_in,):
                states |= dict(zip(step.incoming, layout.shift_forward(outgoing, carry)))
            _impute_childless(result, states, operator.shape, rng)
        local = (v for v in variables if step.kind.is_initial or v in step.template.temporal)
        yield result.chunk, {variable: states.get(variable, np.array(0)) for variable in local}


def _impute_childless(result: ForwardResult, states: dict[int, Any], shape: Any, rng: Rng) -> None:
    """Add the childless targets to `states`, with each missing value chosen given its parents."""
    step, template = result.values.step, result.values.step.template

    def get_states(variable: int) -> Ints:
        return np.broadcast_to(states[variable] if template.sizes[variable] > 1 else 0, shape)

    targets = step.looked_up & step.query.targets
    for factor in (term.factor for term in step.terms if term.factor.child in targets):
        *parents, child = factor.scope
        states[child] = np.broadcast_to(states.get(child, -1), shape).astype(np.intp)
        columns = np.zeros(np.count_nonzero(is_missing := states[child] < 0), np.intp)
        for parent in parents:
            columns = columns * template.sizes[parent] + get_states(parent)[is_missing]
        table = (
            result.values.factors.get_table(factor, False)[0].reshape(-1, template.sizes[child]).T
        )
        if rng:
            states[child][is_missing] = sample_categorical(table, rng.random(len(columns)), columns)
        else:
            states[child][is_missing] = table.argmax(axis=0)[columns]
    if rng:
        continuous = dict.fromkeys(template.list_variables(template.continuous_nodes))
        for variable, density, instance, observed, scope in iterate_step_densities(
            result, continuous
        ):
            index = [*map(get_states, scope), instance, np.arange(shape[1])]
            observed = np.broadcast_to(observed, (shape[0], *observed.shape))  # noqa: PLW2901
            states[variable] = density.sample(index, observed, rng)
