"""Splits sequences into groups that run together, and each group's steps into time chunks."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from pgmc_engine.temporal import segments
from pgmc_engine.temporal.numerics import Domain
from pgmc_engine.temporal.scan import BoundTemplate, TimeChunk
from pgmc_engine.temporal.step import Step, StepProgram, StepQuery, get_program, get_step
from pgmc_engine.temporal.template import EvidenceSource, SliceKind
from pgmc_runtime.arrays import Ints, compute_offsets
from pgmc_runtime.errors import TooLarge
from pgmc_runtime.evidence import Sequences
from pgmc_runtime.limits import check_memory

_CHUNK_SIZE, _MAX_CHUNK_ROWS, _CHUNKS_PER_GROUP = 1 << 22, 1 << 18, 4
_ITERATION_SIZE, _MIN_GROUP_SIZE = 1 << 17, 64
_EXACT_SIZE_FACTOR = 24  # an exact log takes up to this many times the bytes of a float64


class SequenceTooLong(TooLarge):
    """The step count exceeds a limit, so the unrolled model would exceed it too."""


def check_sequence_memory(subject: str, size_bytes: int, budget_bytes: int, advice: str) -> None:
    """Call `check_memory` for a size that grows with the step count; raises `SequenceTooLong`."""
    try:
        check_memory(subject, size_bytes, budget_bytes, advice)
    except TooLarge as error:
        raise SequenceTooLong(*error.args) from None


class Schedule:
    """The groups and chunks of one query. `output_size` is its result's elements for each step."""

    def __init__(
        self, model: BoundTemplate, data: Sequences, query: StepQuery, output_size: int, draws: int
    ) -> None:
        if model.target == "numba" and data.steps.values:
            from pgmc_engine.backends.numba.features import to_numba_features

            data = data._replace(
                steps=data.steps._replace(values=to_numba_features(data.steps.values))
            )
        self.model, self.template, self.limit = model, model.template, model.limits.memory_bytes
        self.data, self.query, self.lengths = data, query, data.lengths
        self.output_size, self.draws = output_size, max(draws, 1)
        self.pattern = self.template.find_pattern(data.steps, data.static)
        self.domains: list[Domain] = ["linear", "log", "exact"]
        del self.domains[: query.maximize]
        self._last_kind = self.template.get_kind(int(self.lengths.max(initial=1)) - 1)[0]
        self._non_mixing: set[type] = set()
        self._cached_chunks: dict[bytes, list[TimeChunk]] = {}

    def _plan_step(self, kind: SliceKind) -> tuple[Step, StepProgram]:
        step = get_step(self.template, kind, self.pattern, self.query)
        return step, get_program(self.template, step.signature, self.limit)

    def _get_max_rows(self, kind: SliceKind, domain: Domain) -> int:
        (step, program), size = self._plan_step(kind), _CHUNK_SIZE
        if self._is_numba(kind, self.domains[0]):
            # Small chunks stay in the cache. Those of a large model cannot, and need huge pages.
            size = size // 2 if program.row_size < 128 else size * 2
        elif self.query.maximize:
            size *= 8  # without BLAS, even a large model needs many segments
        row_size = (program.row_size + self.output_size) * self.draws + step.table_size
        if domain == "exact":  # the interpreter materializes every clique
            row_size = (row_size + 2 * program.operations) * _EXACT_SIZE_FACTOR
        return max(1, min(min(size, self.limit // 32) // row_size, _MAX_CHUNK_ROWS))

    def _is_numba(self, kind: SliceKind, domain: Domain) -> bool:
        if self.model.target != "numba" or kind.is_initial or domain == "exact":
            return False
        from pgmc_engine.backends.numba.scan import is_numba_faster

        step, row_count = self._plan_step(kind)[0], self.data.steps.row_count
        is_faster = is_numba_faster(self.model.get_values(step, domain), row_count)
        return is_faster and not (self.draws > 1 and step.internal)

    @cached_property
    def groups(self) -> list[Ints]:
        """The indices of sequences of similar length, longest first."""
        if (count := len(self.lengths)) <= 1:
            return list(np.zeros((count, 1), np.intp))
        max_count = max_rows = self._get_max_rows(self._last_kind, self.domains[0])
        if not self._is_numba(self._last_kind, self.domains[0]):
            row_size = self._plan_step(self._last_kind)[1].row_size * self.draws
            max_count = min(max_rows, max(_ITERATION_SIZE // row_size, _MIN_GROUP_SIZE))
            max_rows *= _CHUNKS_PER_GROUP
        max_count = -(-count // -(-count // max_count))  # equal group sizes
        order = np.argsort(-self.lengths, kind="stable")
        offsets, bounds = compute_offsets(self.lengths[order]), [0]
        while (start := bounds[-1]) < count:
            stop = int(np.searchsorted(offsets, offsets[start] + max_rows, "right")) - 1
            bounds.append(max(start + 1, min(stop, start + max_count)))
        return np.split(order, bounds[1:-1])

    def check_memory(self, group: Ints, domain: Domain, keeps_tables: bool = False) -> None:
        """Raise `TooLarge` unless a group's forward pass can be kept for the backward pass."""
        step, program = self._plan_step(self._last_kind)
        size = int(self.lengths[group].sum()) * (program.input_size + 3)
        size += self.data.steps.row_count * step.table_size * keeps_tables
        size *= _EXACT_SIZE_FACTOR if domain == "exact" else 1
        check_sequence_memory("the forward pass", 8 * size, self.limit, "use filtered or stream")
        if self.draws > 1:  # one row's backtracking has the weights of a choice for each draw
            ops = program.forward.body
            size = max(program.size_out, *(ops.get_size(op.summed) for op in ops.contractions))
            budget = self.model.limits.result_bytes
            check_sequence_memory("sampling", 16 * size * self.draws, budget, "draw fewer paths")

    def get_cached_chunks(self, group: Ints, domain: Domain) -> Any:
        """Return `make_chunks`, cached for a query that is repeated under other params."""
        if domain != "linear":  # which sequences are rerun depends on the params
            return self.make_chunks(group, domain)
        if (key := group.tobytes()) not in self._cached_chunks:
            self._cached_chunks[key] = list(self.make_chunks(group, domain))
        return self._cached_chunks[key]

    def make_chunks(self, group: Ints, domain: Domain) -> Iterator[TimeChunk]:
        """Yield a group's chunks in time order."""
        lengths, step = self.lengths[group], 0
        while step < lengths[0]:
            kind, stop = self.template.get_kind(step)
            remaining = lengths[lengths > step] - step
            max_rows, span = self._get_max_rows(kind, domain), int(min(stop - step, remaining[0]))
            if np.minimum(remaining, span).sum() > max_rows:
                span = -(-span // -(-span // max(1, max_rows // len(remaining))))
            layout = self._make_layout(kind, np.minimum(remaining, span), domain)
            yield self._make_chunk(kind, layout, group[: len(remaining)], step)
            step += span

    def _make_layout(self, kind: SliceKind, lengths: Ints, domain: Domain) -> segments.RowLayout:
        program, overhead = self._plan_step(kind)[1], segments.ITERATION_NS
        if lengths[0] == 1:
            return segments.SingleStepLayout(lengths)
        if program.size_out == 1:
            return segments.RowLayout(lengths)
        if self._is_numba(kind, domain):
            from pgmc_engine.backends.numba.scan import NumbaLayout

            return NumbaLayout(lengths)
        row_ns, work = 5 + program.row_size, program.operations
        costs = segments.ScanCosts((row_ns + 0.05 * work) * self.draws, overhead + 0.5 * work, 40)
        if domain == "exact":  # one segment for each sequence
            costs = costs._replace(mixing_steps=int(lengths[0]))
        elif self.query.maximize:  # no BLAS, and a short inner loop for each multiply-add
            mixing_steps = 8 + int(row_ns**0.6)
            costs = segments.ScanCosts(row_ns + 0.55 * work, 2 * overhead + 40 * work, mixing_steps)
        return segments.SegmentLayout(lengths, costs, self._non_mixing)

    def _make_chunk(self, kind: SliceKind, layout: Any, sequences: Ints, step: int) -> TimeChunk:
        data, starts = self.data, self.data.offsets[sequences]
        rows = layout.index_steps(starts + step)

        def get_rows(lag: int | None, numbered_step: int | None) -> Any:
            # No factor reads a future step or one before the first, so any row can stand in.
            if numbered_step is not None:
                return (starts + min(numbered_step, step))[layout.sequence_indices]
            lag = lag if lag and lag <= step else 0
            if isinstance(rows, slice):
                return slice(rows.start - lag, rows.stop - lag)
            return rows - lag if lag else rows

        offsets = enumerate(self.template.offsets)
        sources: list[EvidenceSource] = [(i, data.steps, partial(get_rows, *t)) for i, t in offsets]
        sources.append((0, data.static, lambda: sequences[layout.sequence_indices]))
        evidence = self.template.gather_evidence(layout.row_count, sources)
        return TimeChunk(kind, self.pattern, layout, evidence, rows, sequences)
