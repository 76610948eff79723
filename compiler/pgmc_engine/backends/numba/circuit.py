"""Lowers an op list to tapes: lists of sums of products, and of dense matrix products."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pgmc_engine.backends.numba import cse
from pgmc_engine.backends.numba.arithmetic import LOG_SUM, MAX, MIN_BLAS_WORK, SUM
from pgmc_engine.backends.numba.cse import ONE, ZERO, Slots, Words
from pgmc_engine.plan.ops import Axes, Contract, OpList, Value
from pgmc_runtime.arrays import Ints, concatenate_ranges

MAX_TERMS = 1 << 24  # in a circuit; the steps that would exceed this stay dense
_MIN_DENSE_WORK = 1024  # multiply-adds

# The cost model, in nanoseconds for one case.
_TERM_NS, _SUM_NS, _SIMD_TERM_NS, _EXP_NS = 0.55, 0.3, 0.22, 6.0
_MOVE_NS, _LOOP_NS, _BLAS_CALL_NS, _BLAS_TERM_NS = 0.6, 0.25, 100.0, 0.06
_MAX_CACHED_SLOTS, _CACHE_MISS_FACTOR = 1 << 18, 1.45


class Tape(NamedTuple):
    """See `evaluate_tape`. Its memory has `size` slots, and starts with the circuit's `inputs`."""

    runs: Ints
    reads: Slots
    inputs: Ints
    size: int


class _Step(NamedTuple):
    semiring: int
    is_dynamic: bool
    first_slot: int
    starts: Ints  # the offsets of each slot's terms
    terms: Words
    matrices: tuple[Slots, Slots] | None  # for a dense step, which has no terms
    time_ns: float


class Circuit:
    """Valid for any inputs that have zeros, ones and equal entries where the slots `inputs` say.

    `prepare` computes the slots `hoisted` from the constant inputs. The memory of `run` starts
    with the slots of the dynamic inputs, and then those hoisted values. `counts` has the number of
    slots up to the end of the dynamic inputs, and up to the end of all inputs.
    """

    def __init__(self, ops: OpList, inputs: Any, counts: Any, log_domain: bool, is_batched: bool):
        dynamic_count, slot_count = counts
        builder = _Builder(ops, inputs, slot_count, log_domain, is_batched)
        results = [builder.arrange(*output).ravel() for output in ops.roots + ops.outputs]
        required = np.concatenate([np.arange(dynamic_count), *results])
        self.run, slots, self.time_ns = builder.make_tape(True, required)
        self.roots, self.outputs = np.split(slots[required[dynamic_count:]], [len(ops.roots)])
        self.prepare, slots, _ = builder.make_tape(False, self.run.inputs[dynamic_count:])
        self.hoisted = slots[self.run.inputs[dynamic_count:]]


class _Builder:
    def __init__(self, ops: OpList, inputs: Any, count: int, log_domain: bool, is_batched: bool):
        self.ops, self.log_domain, self.is_batched = ops, log_domain, is_batched
        self.slot_count, self.free_terms, self.steps = count, MAX_TERMS, list[_Step]()
        self.values = {value.id: (slots, value.axes) for value, slots in zip(ops.inputs, inputs)}
        for op in ops.contractions:
            a, b = (*op.operands, None)[:2]
            # Following the stored order of the axes keeps the tape's reads close together.
            a_axes = self.values[op.operands[0].id][1]
            b_axes = self.values[b.id][1] if b else op.summed
            summed = tuple([v for v in a_axes if v in op.summed])
            batch = tuple([v for v in a_axes if v in b_axes and v not in summed])
            a_free = tuple([v for v in a_axes if v not in b_axes])
            b_free = tuple([v for v in b_axes if v not in a_axes])
            if ops.get_size(a_free) > ops.get_size(b_free):  # inner loops run along `b_free`
                a, b, a_free, b_free = b, a, b_free, a_free
            lhs = self._make_matrices(a, batch, a_free, summed)
            rhs = self._make_matrices(b, batch, b_free, summed)
            self.values[op.result.id] = self._contract(op, lhs, rhs), batch + a_free + b_free

    def arrange(self, value: Value | None, axes: Axes) -> Slots:
        """Return the slots of `value`, transposed and broadcast to `axes`."""
        shape = [self.ops.sizes[variable] for variable in axes]
        if value is None:
            return np.full(shape, ONE, np.uint32)
        slots, stored = self.values[value.id]
        slots = slots.reshape([self.ops.sizes[v] for v in stored])
        slots = slots.transpose([stored.index(v) for v in axes if v in stored])
        absent = tuple(i for i, variable in enumerate(axes) if variable not in stored)
        return np.broadcast_to(np.expand_dims(slots, absent), shape) if absent else slots

    def _make_matrices(self, value: Value | None, batch: Axes, free: Axes, summed: Axes) -> Slots:
        slots = np.array(self.arrange(value, batch + free + summed), order="C")
        return slots.reshape(self.ops.get_size(batch), self.ops.get_size(free), -1)

    def _estimate_sparse_ns(self, semiring: int, sums: int, terms: int) -> float:
        sum_ns, term_ns = (_SIMD_TERM_NS, _SIMD_TERM_NS) if self.is_batched else (_SUM_NS, _TERM_NS)
        return sums * sum_ns + terms * (term_ns + _EXP_NS * (semiring == LOG_SUM and terms > sums))

    def _contract(self, op: Contract, a: Slots, b: Slots) -> Slots:
        semiring = SUM if not self.log_domain else MAX if op.semiring == "max" else LOG_SUM
        size = a.shape[0] * a.shape[1] * b.shape[1]
        make_step = partial(_Step, semiring, op.result.is_dynamic, self.slot_count)
        terms, dense_ns = size * a.shape[2], np.inf
        if terms >= _MIN_DENSE_WORK:
            terms = int(np.vdot(np.count_nonzero(a, axis=1), np.count_nonzero(b, axis=1)))
            dense_ns = _estimate_dense_ns(semiring, len(a), a.shape[1], a.shape[2], b.shape[1])
        # Only trying shows how much CSE saves. It is tried unless BLAS is far ahead.
        fits = terms < self.free_terms or dense_ns == np.inf
        if fits and self._estimate_sparse_ns(semiring, 0, terms) < 8 * dense_ns:
            max_sums, result = min(size, terms), np.zeros(size, np.uint32)
            words, starts = np.empty(terms + 1, np.uint64), np.empty(max_sums + 2, np.int64)
            table = cse.make_hash_table(max_sums)
            sums = cse.intern_sums(a, b, self.slot_count, table, words, starts, result)
            terms = int(starts[sums])
            if (time_ns := self._estimate_sparse_ns(semiring, sums, terms)) <= dense_ns:
                self.free_terms -= terms
                self._add(make_step(starts[: sums + 1].copy(), words[:terms].copy(), None, time_ns))
                return result
        result = np.arange(self.slot_count, self.slot_count + size, dtype=np.uint32)
        b = b.transpose(0, 2, 1)
        if not (a.all() and b.all()):
            term_counts = (a != ZERO).astype(np.float32) @ (b != ZERO).astype(np.float32)
            result[term_counts.ravel() == 0] = ZERO
        self._add(make_step(np.zeros(size + 1, np.int64), np.zeros(0, np.uint64), (a, b), dense_ns))
        return result

    def _add(self, step: _Step) -> None:
        if len(step.starts) > 1:
            self.steps.append(step)
            self.slot_count += len(step.starts) - 1

    def make_tape(self, is_dynamic: bool, required: Ints) -> tuple[Tape, Slots, float]:
        """Return the live dynamic or constant steps, each slot's new index, and their time."""
        steps = [step for step in self.steps if step.is_dynamic == is_dynamic]
        live = np.zeros(self.slot_count, bool)
        live[required] = True
        for step in reversed(steps):
            if step.matrices:
                live[step.first_slot : step.first_slot + len(step.starts) - 1] = True
                live[step.matrices[0]] = live[step.matrices[1]] = True
            else:
                cse.mark_live(live, step.first_slot, step.starts, step.terms)
        counts = np.array([len(step.starts) - 1 for step in steps], np.int64)
        computed = concatenate_ranges(np.array([s.first_slot for s in steps], np.int64), counts)
        offsets = np.cumsum([0, *(len(step.terms) for step in steps)])
        starts = np.hstack([*(s.starts[:-1] + n for s, n in zip(steps, offsets)), offsets[-1:]])

        # Within a step, sums with the same number of terms form a run, whose loops are regular.
        sums = np.flatnonzero(live[computed])
        keys = (np.repeat(np.arange(len(steps)), counts) << 32 | np.diff(starts))[sums]
        order = np.argsort(keys, kind="stable")
        sums, keys, live[computed] = sums[order], keys[order], False
        inputs = np.flatnonzero(live)
        size, slots = len(inputs) + len(sums), np.zeros(self.slot_count, np.uint32)
        slots[np.concatenate([inputs, computed[sums]])] = np.arange(size)
        run_starts = np.flatnonzero(np.diff(keys, prepend=-1))
        run_steps, terms = np.divmod(keys[run_starts], 1 << 32)
        runs = np.zeros((len(run_starts), 7), np.int64)
        runs[:, 0] = np.array([step.semiring for step in steps], np.int64)[run_steps]
        runs[:, 1], runs[:, 4] = len(inputs) + run_starts, terms
        runs[:, 3] = np.diff(run_starts, append=len(sums))
        lengths = runs[:, 3] * terms
        runs[:, 2] = 2 * (np.cumsum(lengths) - lengths)

        words = np.empty(lengths.sum(), np.uint64)
        all_terms = np.concatenate([words[:0], *(step.terms for step in steps)])
        cse.renumber_terms(sums, starts, all_terms, slots, words)
        reads, offset = [words.view(np.uint32)], 2 * len(words)
        live_fraction = len(words) / max(len(all_terms), 1)
        time_ns = live_fraction * sum(step.time_ns for step in steps if not step.matrices)
        for run in np.flatnonzero(terms == 0):
            assert (step := steps[run_steps[run]]).matrices
            a, b = step.matrices
            runs[run, 2:] = offset, len(a), a.shape[2], a.shape[1], b.shape[2]
            reads += [slots[a].ravel(), slots[b].ravel()]
            offset, time_ns = offset + a.size + b.size, time_ns + step.time_ns
        time_ns *= _CACHE_MISS_FACTOR if size > _MAX_CACHED_SLOTS else 1
        return Tape(runs, np.concatenate(reads), inputs, size), slots, time_ns


def _estimate_dense_ns(semiring: int, count: int, m: int, terms: int, n: int) -> float:
    work, traffic = m * n * terms, (m + n) * terms + m * n
    if semiring == SUM and work >= MIN_BLAS_WORK:
        product_ns = _BLAS_CALL_NS + _BLAS_TERM_NS * work + 0.2 * traffic
    else:
        product_ns = 10 + 3 * m * terms + work * (_LOOP_NS + _EXP_NS * (semiring == LOG_SUM))
    return count * (product_ns + _MOVE_NS * traffic + 2 * (2 * m + terms))
