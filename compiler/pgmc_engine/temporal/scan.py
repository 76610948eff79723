"""The forward-backward algorithm over time chunks, and the checks that its domain was valid."""

from collections.abc import Iterable, Iterator, Mapping
from math import exp
from typing import Any, NamedTuple

import numpy as np

from pgmc_engine.allocator import keep_freed_memory
from pgmc_engine.factors.tables import Params
from pgmc_engine.factors.values import FactorValues
from pgmc_engine.plan.passes import OutputSpec
from pgmc_engine.temporal import numerics
from pgmc_engine.temporal.inputs import DynamicInput, StepValues
from pgmc_engine.temporal.messages import MessageOperator
from pgmc_engine.temporal.numerics import Domain, add_logs, promote_large
from pgmc_engine.temporal.segments import RowLayout
from pgmc_engine.temporal.step import Step, StepQuery, get_program, get_step
from pgmc_engine.temporal.template import EvidencePattern, SliceEvidence, SliceKind, SliceTemplate
from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.cache import LruCache
from pgmc_runtime.errors import BadEvidence
from pgmc_runtime.limits import make_limits

# One underflow loses under 1e-307, and the rest of a step multiplies that by at most its bound.
# So entries above the floor have lost nothing, and adding epsilon covers any loss.
_UNDERFLOW_FLOOR, _UNDERFLOW_EPSILON, _MAX_LOG_BOUND = 1e-270, 1e-285, 300.0
_TOLERANCE = 1e-12


class TimeChunk(NamedTuple):
    """Consecutive steps of one slice kind, from each of the leading sequences of a group."""

    kind: SliceKind
    pattern: EvidencePattern
    layout: RowLayout
    evidence: SliceEvidence
    rows: slice | Ints  # each row's index among the steps of all sequences
    sequences: Ints


class BoundTemplate:
    """A slice template under one set of params, one memory limit and one target."""

    def __init__(self, template: SliceTemplate, params: Params, limit: int, target: str) -> None:
        self.template, self.limits, self.target = template, make_limits(limit), target
        self.factors = FactorValues(template.graph, params, limits=self.limits)
        self._values: LruCache[StepValues] = LruCache(256)
        keep_freed_memory()

    def get_values(self, step: Step, domain: Domain) -> StepValues:
        """Return the cached `StepValues`. Raises `TooLarge` unless one row fits the limit."""
        if (values := self._values.get(key := (step, domain))) is None:
            program = get_program(self.template, step.signature, self.limits.memory_bytes)
            values = self._values.put(key, StepValues(step, program, self.factors, domain))
        return values


class ForwardResult(NamedTuple):
    """A time chunk after the forward pass. Messages have the shape (states, rows or sequences)."""

    chunk: TimeChunk
    values: StepValues
    inputs: list[DynamicInput]
    log_scales: list[Floats]
    initial: Floats  # each sequence's message before the chunk
    alpha: Floats  # each row's outgoing message or, for Viterbi, its incoming one
    normalizers: Floats
    final: Floats  # each sequence's message after the chunk

    @property
    def alpha_in(self) -> Any:
        """Each row's incoming message."""
        if self.values.step.query.maximize:
            return self.alpha
        return self.chunk.layout.shift_forward(self.alpha, self.initial)

    def list_log_weights(self) -> list[Any]:
        """Return terms, (rows or 1,) each, whose sum is each row's share of the log weight."""
        logs = self.normalizers if self.values.log_domain else np.log(self.normalizers)
        return [logs, *map(promote_large, self.log_scales)]

    def run_reverse_pass(self, spec: OutputSpec, seed: Floats) -> Any:
        """Return the outputs of `spec` for all rows, given the outgoing message's adjoint."""
        values, program, count = self.values, self.values.program, self.chunk.evidence.row_count
        run = values.bind(program.get_ops(spec._replace(seed=values.step.outgoing)), count == 1)
        message = self.alpha_in.reshape(*program.shape_in, count)
        inputs = (dynamic.take() for dynamic in self.inputs)
        return run(message, *inputs, seed.reshape(*program.shape_out, count))[1]

    def get_output_view(self, outputs: Mapping[int, Any]) -> Any:
        """Return this chunk's rows of the only outgoing variable's output, if they are a view."""
        (variable, *others), rows = self.values.step.outgoing, self.chunk.rows
        is_view = not others and variable in outputs and isinstance(rows, slice)
        return outputs[variable][rows] if is_view else None


class ForwardBackward:
    """One run over a group of sequences, longest first, in one domain.

    Attributes:
        log_weights: Shape (sequence_count,); exact integers if a term was large.
        needs_rerun: The mask of sequences whose results are invalid in this domain.
    """

    def __init__(self, model: BoundTemplate, query: StepQuery, domain: Domain, count: int) -> None:
        self.model, self.query, self.domain = model, query, domain
        self.log_weights, self.needs_rerun = np.zeros(count), np.zeros(count, bool)
        self._upper_bound: Floats | None = None

    def run_forward(
        self, chunks: Iterable[TimeChunk], carry: Any = None, needs_weights: bool = True
    ) -> Iterator[ForwardResult]:
        """Yield each chunk's result. Without `needs_weights`, a log weight is only -inf or not.

        Raises:
            BadEvidence: A value is invalid for its factor; `rows` index the steps of all sequences.
        """
        for chunk in chunks:
            step = get_step(self.model.template, chunk.kind, chunk.pattern, self.query)
            values, layout = self.model.get_values(step, self.domain), chunk.layout
            self.needs_rerun |= not values.log_domain and step.log_bound > _MAX_LOG_BOUND
            if self.needs_rerun.all():
                return
            try:
                inputs, log_scales = values.compute_inputs(chunk.evidence, layout)
            except BadEvidence as error:
                error.rows = sorted(np.r_[chunk.rows][error.rows].tolist())
                raise
            operator = MessageOperator(values, values.program.forward, inputs, layout.row_count)
            count = len(chunk.sequences)
            initial = operator.make_uniform(count) if carry is None else carry[:, :count]
            alpha, carry = layout.scan(operator, initial)
            totals = operator.normalizers
            result = ForwardResult(chunk, values, inputs, log_scales, initial, alpha, totals, carry)
            if self.domain == "linear":
                self._check_underflow(result, operator.min_entry)
            elif self.domain == "log" and (mask := numerics.find_large_terms(totals)) is not None:
                self.needs_rerun[layout.sequence_indices[mask]] = True
            if needs_weights or values.log_domain or step.scalars:
                sums = map(layout.sum_by_sequence, result.list_log_weights())
                sums = add_logs(self.log_weights[:count], *sums)
                self.log_weights = numerics.assign_logs(self.log_weights, slice(count), sums)
            yield result

    def _check_underflow(self, result: ForwardResult, min_entry: float | None) -> None:
        """Mark the sequences in which underflow may matter.

        Tiny entries are usually true zeros, or states that never recover. Underflow makes the pass
        a lower bound, so it is valid wherever an upper bound equals it.
        """
        values, layout, totals = result.values, result.chunk.layout, result.normalizers
        bound, count = exp(values.step.log_bound), len(layout.lengths)
        if self._upper_bound is None:
            min_entry = result.alpha.min() * totals.min() if min_entry is None else min_entry
            if min_entry > _UNDERFLOW_FLOOR * bound:
                return
            self._upper_bound = result.initial
        scan, epsilon = values.program.forward, _UNDERFLOW_EPSILON * bound
        operator = MessageOperator(values, scan, result.inputs, layout.row_count, epsilon)
        self._upper_bound = upper = layout.scan(operator, self._upper_bound[:, :count])[1]
        if (differs := ~(np.abs(operator.normalizers - totals) <= _TOLERANCE * totals)).any():
            self.needs_rerun[layout.sequence_indices[differs]] = True
        self.needs_rerun[:count] |= ~(np.abs(upper - result.final).max(axis=0) <= _TOLERANCE)

    def run_backward(self, forward: Iterable[ForwardResult]) -> Iterator[tuple[ForwardResult, Any]]:
        """Yield each chunk's result, last first, with its beta of shape (states, rows)."""
        results, carry = list(forward), None
        while results and not self.needs_rerun.all():
            result = results.pop()
            values, layout = result.values, result.chunk.layout
            scan = values.program.backward
            operator = MessageOperator(values, scan, result.inputs, layout.row_count)
            beta = operator.make_uniform(len(layout.lengths))
            if carry is not None:
                beta[:, : carry.shape[1]] = carry
            if results or layout.row_count > len(layout.lengths):
                beta, carry = layout.scan(operator, beta)
            yield result, beta
