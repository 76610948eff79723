"""The numba target's solvers. Each replaces the first passes of the numpy solver of its kind.

Its outputs are one array (values, rows). A list of outputs comes from a rerun on numpy.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from itertools import accumulate, count
from math import prod
from typing import Any

import numpy as np

from pgmc_engine.backends.numba import backtracking as kernels
from pgmc_engine.backends.numba.binding import BoundCircuit, pack_records
from pgmc_engine.backends.numba.circuit import MAX_TERMS
from pgmc_engine.backends.numba.jit import get_entry_point
from pgmc_engine.backends.numpy.printer import print_ops
from pgmc_engine.plan.programs import Compiled, estimate_evidence_size
from pgmc_engine.queries.assignments import KBestSolver, MapSolver
from pgmc_engine.queries.counting import CountSolver
from pgmc_engine.queries.inputs import Inputs, Problem
from pgmc_engine.queries.posteriors import JointSolver, MarginalSolver
from pgmc_engine.queries.sampling import SampleSolver
from pgmc_engine.queries.solver import FastPath, PlanSolver
from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.cache import LruCache
from pgmc_runtime.errors import TooLarge
from pgmc_runtime.evidence import Evidence

_MAX_SIZE = 16_000_000  # of all values of an op list that is compiled to a circuit
_ENTRY_BYTES, _TERM_BYTES = 64, 32  # at most, during that compilation
_MAX_COLD_WORK = 200  # multiply-adds per op, above which compiling costs more than one run saves
_SMALL_WORK = 300  # multiply-adds per op, up to which a circuit always beats numpy
_NUMPY_SPEED = 0.6  # the fraction of its estimated time that numpy takes on large ops
_MAX_CHUNK_ROWS, _CHUNK_SIZE, _RESULT_CHUNK_SIZE = 1 << 13, 1 << 20, 1 << 25
_NO_UNIFORMS, _FIRST_ROW = np.zeros((0, 0)), np.arange(1)


def make_circuit_solver(
    problem: Problem, get_program: Any, cache: LruCache[Any], is_batched: bool, is_hot: bool
) -> PlanSolver | None:
    """Return a solver, or None where numpy is faster: on plans of mostly large dense ops.

    Args:
        get_program: Returns the program for batches, or that for one case, which is compiled.
        cache: Holds circuits across changes of params.
    """
    program = get_program(False)
    is_small = program.plan.operations <= _MAX_COLD_WORK * len(program.plan.steps)
    if not (is_hot or is_small or cache.get(program)):
        return None
    ops = program.ops
    work, size = cache.get(program) or (sum(ops.list_clique_sizes()), ops.total_size)
    cache.put(program, (work, size))
    memory = _ENTRY_BYTES * size + _TERM_BYTES * min(work, MAX_TERMS)
    if size > _MAX_SIZE or memory > problem.values.limits.memory_bytes:
        return None
    solver = _SOLVERS[problem.pattern.kind](problem, program, is_batched)
    solver.cache, solver.circuits = cache, {}
    time_ns = solver.compile(solver.log_domain).time_ns
    if work <= _SMALL_WORK * (len(ops.contractions) + 10):
        return solver
    with suppress(TooLarge):
        program = get_program(is_batched)
    if not (numpy_ns := cache.get(key := (program, solver.log_domain))):
        numpy_ns = print_ops(program.ops, program.rows, solver.log_domain).time_ns
        cache.put(key, numpy_ns := numpy_ns / max(program.rows, 1))
    return solver if time_ns < _NUMPY_SPEED * numpy_ns else None


class _CircuitSolver(PlanSolver):
    cache: LruCache[Any]
    circuits: dict[bool, BoundCircuit]

    def list_groups(self) -> list[tuple[int, int]] | None:
        """Return `CircuitProgram.groups`, or None to leave the outputs unnormalized."""
        ops = self.program.ops
        return None if ops.backtracks else [(ops.get_size(axes), -1) for _, axes in ops.outputs]

    def _bind(self, log_domain: bool) -> BoundCircuit:
        inputs = Inputs(self.problem, log_domain, self.is_batched)
        cached = self.cache.get(key := (self.program, log_domain, self.is_batched))
        bound = BoundCircuit(inputs, self.program.ops, cached, self.list_groups(), self.min_root)
        self.cache.put(key, bound.labeled, bound.labeled.size_bytes)
        self.circuits[log_domain] = bound
        return bound

    def compile(self, log_domain: bool) -> Compiled:
        bound: Any = self.circuits.get(log_domain) or self._bind(log_domain)
        return Compiled(lambda: bound.run, bound.time_ns, bound.retained_bytes)

    @property
    def chunk_rows(self) -> int:
        bound, pattern = self.circuits[self.log_domain], self.pattern
        size = 1 + bound.value_count + 2 * (len(pattern.observed) + len(pattern.indicated))
        size += 2 * estimate_evidence_size(self.values.graph, pattern, self.selection)
        rows = min(_CHUNK_SIZE // size, _MAX_CHUNK_ROWS)
        if pattern.kind == "marginals" and not bound.formula_slots:
            rows = _RESULT_CHUNK_SIZE // (1 + bound.value_count)  # a single chunk needs no copy
        return max(min(max(rows, 16), self.values.limits.memory_bytes // (16 * size)), 1)

    def run(self, evidence: Evidence, states: Ints, log_domain: bool) -> tuple[Any, Any]:
        return (self.circuits.get(log_domain) or self._bind(log_domain)).run(evidence, states)

    @cached_property
    def offsets(self) -> list[int]:
        """Where each output starts among the values, and where the last ends."""
        ops = self.program.ops
        return [*accumulate((ops.get_size(axes) for _, axes in ops.outputs), initial=0)]

    def split_outputs(self, values: Floats) -> list[Floats]:
        """Return the outputs as the numpy back end has them."""
        rows = values.shape[1:] if self.is_batched else ()
        shapes = ([self.sizes[v] for v in axes] for _, axes in self.program.ops.outputs)
        parts = np.split(values, self.offsets[1:-1])
        return [part.reshape(*shape, *rows) for shape, part in zip(shapes, parts)]

    @cached_property
    def _backtracks(self) -> tuple[Ints, Ints, Ints]:
        return kernels.pack_backtracks(self.program.ops, self.offsets)

    def backtrack(self, states: Ints, outputs: Any, is_log: bool, rows: Ints, uniforms: Any) -> Any:
        """Return a path for each of `rows`, shape (variables, paths)."""
        paths = np.zeros((len(self.sizes), len(rows)), np.int32)
        paths[self.observed] = states
        kernels.backtrack(self._backtracks, outputs, is_log, rows, uniforms, paths)
        return paths


class _MarginalSolver(_CircuitSolver, MarginalSolver):
    def list_groups(self) -> list[tuple[int, int]]:
        pattern = self.pattern
        columns = dict(zip(pattern.observed, count())) | dict.fromkeys(self.selection.hidden, -1)
        unread = len(pattern.observed) + len(pattern.indicated)  # for a variable with one state
        return [(self.sizes[v], columns.get(v, unread)) for v in pattern.targets]

    def make_fast_path(self) -> FastPath | None:
        bound = self.circuits[self.log_domain]
        return None if bound.formula_slots else partial(bound.run_one, self.min_log_weight)

    def finish(self, part: Evidence, states: Ints, outputs: Any, is_log: bool, options: Any) -> Any:
        is_rerun = type(outputs) is list
        return super().finish(part, states, outputs, is_log, ()) if is_rerun else outputs


class _JointSolver(_CircuitSolver, JointSolver):
    def finish(self, part: Evidence, states: Ints, outputs: Any, is_log: bool, options: Any) -> Any:
        outputs, is_log = (outputs, is_log) if type(outputs) is list else ([outputs], False)
        return super().finish(part, states, outputs, is_log, ())


class _MapSolver(_CircuitSolver, MapSolver):
    @cached_property
    def _targets(self) -> Ints:
        return np.array(self.pattern.targets, np.intp)

    @cached_property
    def _backtrack_row(self) -> Callable[..., None]:
        """The kernel for the contiguous outputs of one row, without numba's dispatch."""
        prototypes = np.empty((0, 0)), True, _FIRST_ROW, _NO_UNIFORMS, np.empty((0, 0), np.int32)
        return get_entry_point(kernels.backtrack, self._backtracks, *prototypes)

    def finish(self, part: Evidence, states: Ints, outputs: Any, is_log: bool, options: Any) -> Any:
        if type(outputs) is list:
            return super().finish(part, states, outputs, is_log, ())
        if self.is_batched:
            paths = self.backtrack(
                states, outputs, is_log, np.arange(states.shape[1]), _NO_UNIFORMS
            )
        else:
            paths = np.zeros((len(self.sizes), 1), np.int32)
            paths[self.observed] = states
            self._backtrack_row(self._backtracks, outputs, is_log, _FIRST_ROW, _NO_UNIFORMS, paths)
        return paths.take(self._targets, axis=0)


class _KBestSolver(_CircuitSolver, KBestSolver):
    def run(self, evidence: Evidence, states: Ints, log_domain: bool) -> tuple[Any, Any]:
        log_weight, values = super().run(evidence, states, log_domain)
        return log_weight, self.split_outputs(values)


class _SampleSolver(_CircuitSolver, SampleSolver):
    """It consumes the generator's numbers in the same order as the numpy back end."""

    @cached_property
    def _forward_arrays(self) -> tuple[Ints, Ints, Floats]:
        steps, strides, start = [], list[tuple[int, int]](), 0
        for step in self.forward_steps:
            strides += step.strides
            steps.append((step.child, step.size, start, len(strides)))
            start += step.cdfs.size
        cdfs = np.concatenate([np.zeros(0), *(step.cdfs for step in self.forward_steps)])
        return pack_records(steps, 4), pack_records(strides, 2), cdfs

    def sample_backward(self, states: Ints, outputs: Any, is_log: bool, rows: Any, rng: Any) -> Any:
        if type(outputs) is list:
            return super().sample_backward(states, outputs, is_log, rows, rng).astype(np.int32)
        uniforms = rng.random((len(self.program.ops.backtracks), len(rows)))
        return self.backtrack(states[:, rows], outputs, is_log, rows, uniforms)

    def sample_forward(self, steps: Any, sampled: Ints, rows: Ints, rng: Any) -> None:
        if steps is not None:
            return super().sample_forward(steps, sampled, rows, rng)
        uniforms = rng.random((len(self.forward_steps), len(rows)))
        return kernels.sample_forward(*self._forward_arrays, uniforms, sampled)


class _CountSolver(_CircuitSolver, CountSolver):
    @cached_property
    def _packed(self) -> tuple[dict[Any, slice], tuple[Ints, Ints, Ints]] | None:
        """Each table's span in one array of counts, and the arguments of `scatter_counts`."""
        ends = [*accumulate(map(prod, self.shapes.values()), initial=0)]
        spans = dict(zip(self.shapes, map(slice, ends, ends[1:])))
        records, strides, offsets = [], list[tuple[int, int]](), [np.zeros(0, np.int64)]
        beliefs, end = iter(self.offsets), 0
        for has_belief, ops in self.scatters:
            belief = next(beliefs) if has_belief else -1
            for op in ops:
                if op.is_per_row:
                    return None
                instances, end = self.shapes[op.key][1], end + len(op.hidden_offsets)
                strides += [(column, stride * instances) for column, stride in op.strides]
                base = spans[op.key].start + op.instance
                offsets.append(base + op.hidden_offsets[:, 0] * instances)
                records.append((belief, -1 if op.child is None else op.child, end, len(strides)))
        return spans, (pack_records(records, 4), pack_records(strides, 2), np.concatenate(offsets))

    def add_counts(self, out: Any, result: Any, states: Ints, rows: Ints, weights: Floats) -> None:
        if type(beliefs := result.outputs) is list:
            return super().add_counts(out, result, states, rows, weights)
        beliefs[:, weights == 0] = 0
        if self._packed is None:
            result = result._replace(outputs=self.split_outputs(beliefs), log_domain=False)
            return super().add_counts(out, result, states, rows, weights)
        (spans, arrays), counts = self._packed, np.zeros(sum(t.size for t in out.values()))
        states = np.ascontiguousarray(states, np.int64)
        kernels.scatter_counts(arrays, beliefs, states, weights * 1.0, counts)
        for key, table in out.items():
            table += counts[spans[key]].reshape(table.shape)
        return None


_CLASSES = _CircuitSolver, _MarginalSolver, _JointSolver, _MapSolver, _KBestSolver, _SampleSolver
_SOLVERS = {cls.kind: cls for cls in (*_CLASSES, _CountSolver)}
