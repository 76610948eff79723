"""Visit counts of Gibbs chains, and their convergence diagnostics."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pgmc_engine.approx.graph import Graph, Mask, States
from pgmc_engine.approx.info import MAX_R_HAT
from pgmc_runtime.arrays import Floats, Ints

_BATCH_COUNT = 8  # of each chain, for the effective sample size
_CHUNK_SIZE = 1 << 20


class Diagnostics(NamedTuple):
    """For each variable, the worst value over its states."""

    r_hat: Floats
    ess: Floats
    moved: Mask  # whether more than one state was visited


class VisitCounts:
    """Counts visits over `sweeps` sweeps, in memory that does not grow with their number."""

    def __init__(self, graph: Graph, order: Ints, chains: int, sweeps: int) -> None:
        """`order` has the variable in each column of the states, with the free ones first."""
        self._graph, self._order, self._chains, self._sweeps = graph, order, chains, sweeps
        batches = min(_BATCH_COUNT, sweeps)
        ends = [sweeps * (batch + 1) // batches for batch in range(batches)]
        self._ends, self._half = ends, ends[(batches - 1) // 2]
        self._done = self._flushed = 0
        dtype = np.min_scalar_type(sweeps // batches + 1)
        sizes = graph.sizes[order[: np.count_nonzero(graph.is_free)]]
        self._chunks = []
        for first, stop in pairwise([*np.flatnonzero(np.diff(sizes, prepend=0)), len(sizes)]):
            size = int(sizes[first])
            width = max(_CHUNK_SIZE // (size * chains), 1)
            self._chunks += [
                _ChunkCounts(size, slice(start, min(start + width, stop)), chains, dtype)
                for start in range(first, stop, width)
            ]

    def add_states(self, states: States) -> None:
        self._done += 1
        for chunk in self._chunks:
            chunk.add_states(states)
        if self._done in self._ends:
            for chunk in self._chunks:
                chunk.end_batch(self._done - self._flushed)
            self._flushed = self._done
        if self._done in (self._half, self._sweeps):
            for chunk in self._chunks:
                chunk.end_half(self._done - self._half * (self._done > self._half))

    def compute_marginals(self) -> Floats:
        result = (self._graph.unary > -np.inf).astype(np.float64)
        for chunk in self._chunks:
            states = self._graph.index_states(self._order[chunk.columns], len(chunk.visits))
            result[states] = chunk.visits / (self._chains * self._sweeps)
        return result

    def compute_diagnostics(self) -> Diagnostics:
        """Return split R-hat and the batch-means effective sample size of the state indicators."""
        draws, count = self._chains * self._sweeps, len(self._order)
        halves = self._chains * min(self._sweeps, 2)
        batches = self._chains * len(self._ends)
        result = Diagnostics(np.ones(count), np.full(count, float(draws)), np.zeros(count, bool))
        for chunk in self._chunks:
            variables = self._order[chunk.columns]
            mean = chunk.visits / draws
            # An indicator's variance is the sum of the between-run and within-run variances.
            variance = mean * (1 - mean)
            between = np.maximum(chunk.half_squares / draws - mean**2, 0)
            within = np.maximum(variance - between, 1 / draws)
            r_hat = np.sqrt(np.maximum((variance + between / max(halves - 1, 1)) / within, 1))
            result.r_hat[variables] = r_hat.max(axis=0)
            # The variance of the mean. Batch means underestimate it where R-hat is high.
            batch_error = (chunk.batch_squares / draws - mean**2) / max(batches - 1, 1)
            error = np.where(r_hat > MAX_R_HAT, between / max(halves - 1, 1), batch_error)
            ess = np.where(variance > 0, variance / np.maximum(error, 1e-300), draws)
            result.ess[variables] = np.minimum(ess.min(axis=0), draws)
            result.moved[variables] = variance.any(axis=0)
        return result


class _ChunkCounts:
    """The counts of some variables of one size. Those of state 0 follow from the others."""

    def __init__(self, size: int, columns: slice, chains: int, dtype: np.dtype) -> None:
        width = columns.stop - columns.start
        self.columns = columns
        self._states = np.arange(1, size, dtype=np.min_scalar_type(size))[:, None, None]
        self._batch = np.zeros((size - 1, chains, width), dtype)
        self._half = np.zeros((size - 1, chains, width), np.uint32)
        self.visits, self.batch_squares, self.half_squares = np.zeros((3, size, width))

    def add_states(self, states: States) -> None:
        values = states[:, self.columns]
        self._batch += values if len(self._states) == 1 else (values == self._states).view(np.uint8)

    def end_batch(self, length: int) -> None:
        _add_squares(self.batch_squares, self._batch, length)
        self._half += self._batch
        self._batch[...] = 0

    def end_half(self, length: int) -> None:
        _add_squares(self.half_squares, self._half, length)
        visits = self._half.sum(axis=1)
        self.visits[1:] += visits
        self.visits[0] += length * self._half.shape[1] - visits.sum(axis=0)
        self._half[...] = 0


def _add_squares(total: Floats, counts: States, length: int) -> None:
    first_counts = length - counts.sum(axis=0, dtype=counts.dtype)
    total[0] += np.einsum("cv,cv->v", first_counts, first_counts, dtype=float) / length
    total[1:] += np.einsum("scv,scv->sv", counts, counts, dtype=float) / length
