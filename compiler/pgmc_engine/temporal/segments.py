"""Layouts of sequence steps as rows, and the segmented scan that runs along them in numpy."""

from functools import cached_property
from itertools import pairwise
from math import sqrt
from typing import Any, NamedTuple, Protocol

import numpy as np

from pgmc_engine.factors.values import exponentiate_shifted
from pgmc_engine.temporal.numerics import normalize
from pgmc_engine.temporal.template import Rows
from pgmc_runtime.arrays import Floats, Ints, concatenate_ranges

ITERATION_NS = 10_000.0  # the overhead of one loop iteration, whatever the segment count
_CHECK_INTERVAL, _SAMPLE_COUNT = 4, 24
_MAX_ATTEMPTS, _MIN_PROGRESS = 24, 20  # the factor by which an attempt must reduce the distance
_MIN_UNBUFFERED_COUNT = 128  # segments, from which numpy's operand buffers cost more than they save


class ScanCosts(NamedTuple):
    """The cost model that sets the segment length."""

    row_ns: float
    iteration_ns: float
    mixing_steps: int  # after which a recursion is usually independent of its initial carry


class ScanOperator(Protocol):
    """A recursion over rows. The last axis of a carry is the segment."""

    reverse: bool
    stores_input: bool  # whether a row stores the carry that it receives, or the one it produces
    state_count: int  # the number of basis states
    guess: Any  # the speculative initial carry of a segment

    def apply(self, carry: Any, rows: Rows) -> Any:
        """Return the carry after `rows`, which has one row for each segment."""

    def compute_distances(self, a: Any, b: Any) -> Floats:
        """Return a distance for each segment; below 1 if the carries differ only by rounding."""

    def make_basis_state(self, index: int) -> Any:
        """Return the carry in which state `index` is certain."""

    def compute_transfer(self, ends: Any, segment_indices: Ints) -> Any:
        """Return each segment's transfer matrix row, after a run from a basis state to `ends`."""

    def apply_transfer(self, transfer: Any, start: Any) -> Any:
        """Return the final carry of a segment with this transfer matrix, from the carry `start`."""


class RowLayout:
    """Sequences concatenated, longest first. Its own `scan` is for steps with an empty separator.

    The methods from `exponentiate` on are the operations that the numba back end overrides.
    """

    def __init__(self, lengths: Ints) -> None:
        self.lengths, self.row_count = lengths, int(lengths.sum())
        self.first_rows: Ints = np.cumsum(lengths) - lengths

    def index_steps(self, starts: Ints) -> Rows:
        """Return, for each row, its step plus its sequence's entry of `starts`."""
        if len(starts) == 1:
            return slice(int(starts[0]), int(starts[0]) + self.row_count)
        return concatenate_ranges(starts, self.lengths)

    @cached_property
    def sequence_indices(self) -> Ints:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @cached_property
    def _previous_rows(self) -> Ints:
        return np.arange(-1, self.row_count - 1)

    def sum_by_sequence(self, values: Any) -> Any:
        """Return each sequence's sum of `values`, which has the shape (rows,) or (1,)."""
        if len(values) == 1:
            return self.lengths.astype(values.dtype) * values
        if len(self.lengths) == 1:
            return values.sum(keepdims=True)
        if values.dtype != object:
            return np.bincount(self.sequence_indices, values, len(self.lengths))
        np.add.at(sums := np.zeros(len(self.lengths), object), self.sequence_indices, values)
        return sums

    def shift_forward(self, outgoing: Any, initial: Any) -> Any:
        """Return each row's incoming carry: its predecessor's `outgoing` one, or `initial`."""
        incoming = outgoing.take(self._previous_rows, axis=-1, mode="clip")
        incoming[..., self.first_rows] = initial
        return incoming

    def scan(self, operator: ScanOperator, initial: Any) -> tuple[Any, Any]:
        """Return the stored carries (..., rows) and the final ones (..., sequences)."""
        incoming = np.broadcast_to(operator.guess, (*initial.shape[:-1], self.row_count))
        outgoing = operator.apply(incoming, slice(0, self.row_count))
        return incoming if operator.stores_input else outgoing, outgoing[..., self.first_rows]

    def exponentiate(self, logs: Floats) -> tuple[Floats, Floats]:
        """Return `exponentiate_shifted` over all axes but the last."""
        return exponentiate_shifted(logs, tuple(range(logs.ndim - 1)))

    def scatter_add(self, indices: Ints, values: Floats, count: int) -> Floats:
        """Sum the columns of `values` by their entry of `indices`; shape (len(values), count)."""
        return np.array([np.bincount(indices, row, count) for row in values], float)

    def smooth(self, alpha: Floats, beta: Floats, out: Floats | None) -> Floats:
        """Return the normalized product, (states, rows). It may be stored in `out.T`."""
        return normalize(alpha * beta, log_domain=False)

    def compute_density(self, values: Any, term: Any, evidence: Any) -> Any:
        """Return a term's table and log scale, or None if there is no fused kernel for it."""

    def compute_beliefs(self, result: Any, beta: Floats, weights: Floats, spec: Any) -> Any:
        """Return the outgoing states' belief and the outputs of `spec`, or None, likewise."""


class SingleStepLayout(RowLayout):
    """One step of each sequence. Its two messages may have different axes."""

    def shift_forward(self, outgoing: Any, initial: Any) -> Any:
        return initial

    def scan(self, operator: ScanOperator, initial: Any) -> tuple[Any, Any]:
        outgoing = operator.apply(initial, slice(0, self.row_count))
        return initial if operator.stores_input else outgoing, outgoing


class SegmentLayout(RowLayout):
    """Segments interleaved, longest first: the first row of each, then the second, and so on.

    A long sequence is split into segments. Each starts from a guess, and is then rerun from its
    neighbor's final carry until it reproduces its earlier result, so every boundary is verified.

    Args:
        lengths: Step counts in descending order, shape (sequence_count,).
        non_mixing: Operator types whose segment boundaries did not converge. Updated in place;
            these skip the speculative pass.
    """

    def __init__(self, lengths: Ints, costs: ScanCosts, non_mixing: set[type]) -> None:
        super().__init__(lengths)
        self.costs, self.non_mixing = costs, non_mixing
        span = sqrt(costs.mixing_steps * self.row_count * costs.row_ns / costs.iteration_ns)
        span = int(max(span, costs.mixing_steps)) | 1  # an even stride would thrash the cache
        self.is_split = lengths[0] > 3 * span
        # For each segment: its sequence, its first step and its step count.
        self.sequences: Ints = np.arange(len(lengths))
        self.starts, self.spans = np.zeros_like(self.sequences), lengths
        self.first_rows = self.last_segments = self.sequences  # segment i starts at row i
        if self.is_split:
            counts = -(-lengths // span)
            sequences, starts = self.sequences.repeat(counts), concatenate_ranges(0, counts) * span
            spans = np.minimum(lengths[sequences] - starts, span)
            order = np.argsort(-spans, kind="stable")
            self.sequences, self.starts, self.spans = sequences[order], starts[order], spans[order]
            self.time_order = in_time = np.argsort(order)
            ends, continued = np.cumsum(counts), np.flatnonzero(starts)
            self.first_rows, self.last_segments = in_time[ends - counts], in_time[ends - 1]
            self.neighbors = in_time[continued - 1], in_time[continued]
        self.active_counts = np.searchsorted(-self.spans, -np.arange(self.spans[0]))
        self.bounds = np.concatenate([[0], np.cumsum(self.active_counts)])
        self.iterations = list(map(slice, self.bounds[:-1].tolist(), self.bounds[1:].tolist()))

    def broadcast_to_rows(self, values: Ints, increment: int = 0) -> Ints:
        """Return each segment's value at each of its rows, plus `increment` for each iteration."""
        result = np.empty(self.row_count, np.intp)
        changes = (np.flatnonzero(np.diff(self.active_counts)) + 1).tolist()
        for start, stop in pairwise([0, *changes, len(self.active_counts)]):
            block = result[self.bounds[start] : self.bounds[stop]].reshape(stop - start, -1)
            np.add(values[: block.shape[1]], np.arange(start, stop)[:, None] * increment, out=block)
        return result

    def index_steps(self, starts: Ints) -> Rows:
        if len(self.spans) == 1:
            return super().index_steps(starts)
        return self.broadcast_to_rows(starts[self.sequences] + self.starts, 1)

    @cached_property
    def sequence_indices(self) -> Ints:
        return self.broadcast_to_rows(self.sequences)

    @cached_property
    def _previous_rows(self) -> Ints:
        counts = self.active_counts
        previous = np.arange(self.row_count) - np.repeat(np.roll(counts, 1), counts)
        if self.is_split:
            earlier, later = self.neighbors
            previous[later] = self.bounds[self.spans[earlier] - 1] + earlier
        return previous

    def scan(self, operator: ScanOperator, initial: Any) -> tuple[Any, Any]:
        scan = _SegmentedScan(self, operator, initial)
        with np.errstate():  # it also restores the buffer size
            if len(self.spans) >= _MIN_UNBUFFERED_COUNT:
                np.setbufsize(_MIN_UNBUFFERED_COUNT)
            scan.solve_boundaries() if self.is_split else scan.run_all(scan.starts)
        final_segments = self.first_rows if operator.reverse else self.last_segments
        return scan.stored, scan.ends.take(final_segments, axis=-1)


class _SegmentedScan:
    """One scan's initial and final carry of each segment, and its stored carry of each row."""

    def __init__(self, layout: SegmentLayout, operator: ScanOperator, initial: Any) -> None:
        self.layout, self.operator, self.direction = layout, operator, -1 if operator.reverse else 1
        self.stored = np.empty((*initial.shape[:-1], layout.row_count), initial.dtype)
        self.starts = initial.take(layout.sequences, axis=-1)
        self.ends = np.empty_like(self.starts)

    def _advance(self, carry: Any, rows: Rows) -> Any:
        outgoing = self.operator.apply(carry, rows)
        self.stored[..., rows] = carry if self.operator.stores_input else outgoing
        return outgoing

    def run_all(self, starts: Any) -> None:
        iterations = self.layout.iterations[:: self.direction]
        active = iterations[0].stop - iterations[0].start
        carry = starts[..., :active]
        for rows in iterations:
            if (count := rows.stop - rows.start) < active:
                self.ends[..., count:active], carry = carry[..., count:], carry[..., :count]
            elif count > active:
                carry = np.concatenate([carry, starts[..., active:count]], axis=-1)
            active, carry = count, self._advance(carry, rows)
        self.ends[..., :active] = carry

    def solve_boundaries(self) -> None:
        """Find every segment's true initial carry: by speculation, serially, or by transfers."""
        layout, operator, starts, costs = self.layout, self.operator, self.starts, self.layout.costs
        sources, targets = (side[:: self.direction] for side in layout.neighbors[:: self.direction])
        pass_ns = len(layout.iterations) * costs.iteration_ns + layout.row_count * costs.row_ns
        serial_passes = layout.row_count * (ITERATION_NS + 2 * costs.row_ns) / pass_ns
        fallback_passes = min(serial_passes, operator.state_count + 1)
        if type(operator) not in layout.non_mixing:
            starts[..., targets] = operator.guess
            self.run_all(starts)
            if self._converge(sources, targets, max(2, fallback_passes / 3)):
                return None
            layout.non_mixing.add(type(operator))
        if serial_passes == fallback_passes:
            return self._run_serially()
        transfers, segment_indices = [], layout.broadcast_to_rows(np.arange(len(layout.spans)))
        for index in range(operator.state_count):
            self.run_all(np.broadcast_to(operator.make_basis_state(index), starts.shape))
            transfers.append(operator.compute_transfer(self.ends, segment_indices))
        matrices = np.stack(transfers)
        for i, j in zip(sources.tolist(), targets.tolist()):
            starts[..., j] = operator.apply_transfer(matrices[..., i], starts[..., i])
        return self.run_all(starts)

    def _converge(self, sources: Ints, targets: Ints, min_attempts: float) -> bool:
        """Rerun segments until each starts where its source ends; False if that is too slow."""
        max_distance, count = np.inf, len(targets)
        for attempt in range(_MAX_ATTEMPTS):
            ends = self.ends.take(sources, axis=-1)
            distances = self.operator.compute_distances(ends, self.starts.take(targets, axis=-1))
            if not len(stale := np.flatnonzero(~(distances < 1))):
                return True
            progress = distances.max() * _MIN_PROGRESS < max_distance or 1.5 * len(stale) < count
            if attempt >= min_attempts and not progress and len(stale) > 2:
                break
            max_distance, count = distances.max(), len(stale)
            self.starts[..., targets[stale]] = ends[..., stale]
            self._rerun(np.sort(targets[stale]))
        return False

    def _rerun(self, segments: Ints) -> None:
        """Run these segments from their starts, each until it reproduces its stored carries."""
        operator, stored = self.operator, self.stored
        is_dense = 3 * len(segments) > segments[-1]  # then a slice of all is faster than indexing
        segments = np.arange(segments[-1] + 1) if is_dense else segments
        carry = self.starts.take(segments, axis=-1)
        for iteration, active in enumerate(self.layout.iterations[:: self.direction], 1):
            if segments[-1] >= active.stop - active.start:  # only in the forward direction
                count = int(np.searchsorted(segments, active.stop - active.start))
                self.ends[..., segments[count:]] = carry[..., count:]
                segments, carry = segments[:count], carry[..., :count]
                if not count:
                    return
            start = active.start
            rows = slice(start, start + len(segments)) if is_dense else start + segments
            incoming, carry, is_stale = carry, operator.apply(carry, rows), None
            new = incoming if operator.stores_input else carry
            old = None if iteration % _CHECK_INTERVAL else stored[..., rows]
            if old is not None and (not is_dense or self._is_mostly_converged(new, old)):
                is_stale = ~(operator.compute_distances(new, old) < 1)
            stored[..., rows] = new
            if is_stale is not None:
                is_dense, segments, carry = False, segments[is_stale], carry.compress(is_stale, -1)
                if not len(segments):
                    return
        self.ends[..., segments] = carry

    def _is_mostly_converged(self, new: Any, old: Any) -> bool:
        samples = new[..., :_SAMPLE_COUNT].copy(), old[..., :_SAMPLE_COUNT].copy()
        distances = self.operator.compute_distances(*samples)
        return bool(np.count_nonzero(distances < 1) > 0.75 * len(distances))

    def _run_serially(self) -> None:
        layout, direction = self.layout, self.direction
        initial = set((layout.last_segments if direction < 0 else layout.first_rows).tolist())
        for segment in layout.time_order[::direction].tolist():
            if segment in initial:
                carry = self.starts[..., segment : segment + 1]
            for row in (layout.bounds[: layout.spans[segment]] + segment)[::direction].tolist():
                carry = self._advance(carry, slice(row, row + 1))
            self.ends[..., segment : segment + 1] = carry
