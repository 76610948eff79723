"""The solver for exact samples."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pgmc_engine.backends.numpy import backtracking
from pgmc_engine.backends.numpy.backtracking import backtrack, sample_categorical, sample_one
from pgmc_engine.factors.values import FactorValues
from pgmc_engine.queries.precision import to_weights
from pgmc_engine.queries.solver import PlanSolver
from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.evidence import Evidence

_BLOCK_SIZE = 1 << 19
# Up to these many samples, a Python loop over them is faster than numpy.
_MAX_LOOPED_BACKWARD, _MAX_LOOPED_FORWARD = 4, 10


class ForwardStep(NamedTuple):
    """Samples a barren variable from its CPT."""

    child: int
    size: int
    strides: list[tuple[int, int]]  # (parent, its stride in `cdfs`)
    cdfs: Floats
    is_per_row: bool


class SampleSolver(PlanSolver):
    """Options: (draw count, generator). Values: state indices, shape (variables, draws, rows).

    The plan covers the evidence and its ancestors. The barren rest is sampled forward from those,
    so a network without evidence is sampled whatever its treewidth.
    """

    kind = "sample"

    @cached_property
    def _block_samples(self) -> int:
        width = max((prod(op.shape) for op in self.program.ops.backtracks), default=1)
        count = np.clip(8 * _BLOCK_SIZE // (8 * width + len(self.sizes)), 256, 1 << 14)
        return min(int(count), max(4 * _BLOCK_SIZE // width, 1))

    @cached_property
    def _dtype(self) -> np.dtype[Any]:
        return np.min_scalar_type(-max(self.sizes, default=1))

    @cached_property
    def forward_steps(self) -> list[ForwardStep]:
        """The steps, if no table depends on the evidence."""
        return self._make_forward_steps(self.values)

    def _make_forward_steps(self, values: FactorValues) -> list[ForwardStep]:
        graph, planned, steps = values.graph, self.selection.factors, []
        for factor in (graph.factors[i] for i in graph.topological_cpds if i not in planned):
            (cdfs, row_count), child = values.get_cdfs(factor), factor.scope[-1]
            strides, stride = [], row_count * self.sizes[child]
            for parent in factor.scope[-2::-1]:
                strides.append((parent, stride))
                stride *= self.sizes[parent]
            steps.append(ForwardStep(child, self.sizes[child], strides, cdfs, row_count > 1))
        return steps

    def finish(self, part: Evidence, states: Ints, outputs: Any, is_log: bool, options: Any) -> Any:
        (draw_count, rng), graph, steps = options, self.values.graph, None
        if graph.computed:
            steps = self._make_forward_steps(self.values.bind(part.values))
        total, block = draw_count * part.row_count, self._block_samples
        samples = np.zeros((graph.variable_index.count, total), self._dtype)
        for start in range(0, total, block):
            rows = np.arange(start, min(start + block, total)) % part.row_count
            sampled = self.sample_backward(states, outputs, is_log, rows, rng)
            self.sample_forward(steps, sampled, rows, rng)
            samples[:, start : start + block] = sampled[: len(samples)]
        return samples.reshape(len(samples), draw_count, part.row_count)

    def sample_backward(self, states: Ints, outputs: Any, is_log: bool, rows: Any, rng: Any) -> Any:
        """Return a sample of the plan's variables for each of `rows`: (variables, samples)."""

        def choose(weights: Floats) -> Ints:
            return sample_categorical(to_weights(weights, is_log), rng.random(len(rows)))

        def choose_one(uniforms: Iterator[float], weights: Floats) -> int:
            flat = weights.ravel()
            return sample_one(to_weights(flat, True) if is_log else flat, next(uniforms))

        ops, observed = self.program.ops.backtracks, self.pattern.observed
        sampled = np.zeros((len(self.sizes), len(rows)), self._dtype)
        if self.is_batched or len(rows) > _MAX_LOOPED_BACKWARD:
            assigned = dict(zip(observed, states[:, rows]))
            backtrack(ops, outputs, assigned, choose, is_log, rows)
            for variable, indices in assigned.items():
                sampled[variable] = indices
            return sampled
        for sample, uniforms in enumerate(rng.random((len(ops), len(rows))).T.tolist()):
            assigned = dict(zip(observed, states[:, 0].tolist()))
            backtrack(ops, outputs, assigned, partial(choose_one, iter(uniforms)), is_log)
            sampled[list(assigned), sample] = list(assigned.values())
        return sampled

    def sample_forward(self, steps: Any, sampled: Ints, rows: Ints, rng: Any) -> None:
        """Fill in the barren variables of `sampled`, by `steps` or else by `forward_steps`."""
        steps = self.forward_steps if steps is None else steps
        if len(rows) > _MAX_LOOPED_FORWARD:
            for child, size, strides, cdfs, is_per_row in steps:
                starts: Any = rows * size if is_per_row else 0
                for parent, stride in strides:
                    starts = starts + np.multiply(sampled[parent], stride, dtype=np.intp)
                sampled[child] = backtracking.search_cdfs(cdfs, starts, size, rng.random(len(rows)))
            return
        for sample, uniforms in enumerate(rng.random((len(steps), len(rows))).T.tolist()):
            states, row = sampled[:, sample].tolist(), int(rows[sample])
            for (child, size, strides, cdfs, is_per_row), uniform in zip(steps, uniforms):
                start = row * size * is_per_row
                for parent, stride in strides:
                    start += states[parent] * stride
                states[child] = bisect_right(cdfs.data, uniform, start, start + size - 1) - start
            sampled[:, sample] = states
