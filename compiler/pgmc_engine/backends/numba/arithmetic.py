"""The kernel that runs a tape. Lane `i` of slot `s` is `memory[s * len(lanes) + i]`."""

from math import exp, inf, log
from typing import Any

import numpy as np

from pgmc_engine.backends.numba import vectors as simd
from pgmc_engine.backends.numba.cse import Slots
from pgmc_engine.backends.numba.jit import inlined, kernel
from pgmc_engine.backends.numba.vectors import Lanes, add, load, multiply, multiply_add, store
from pgmc_runtime.arrays import Floats, Ints

SUM, MAX, LOG_SUM = range(3)  # the semirings: sum-product, max-sum, and logsumexp-sum
MIN_BLAS_WORK = 512  # multiply-adds in one matrix product
_NEGLIGIBLE_LOG = 40.0  # adding exp(-this) leaves a float of 1 or more as it is


@inlined
def _load_operands(memory: Floats, reads: Slots, offset: int, lanes: Lanes) -> tuple[Any, Any]:
    # An unsigned index spares numba its test for a negative one.
    a, b = reads[np.uint64(offset)], reads[np.uint64(offset + 1)]
    return load(memory, a * len(lanes), lanes), load(memory, b * len(lanes), lanes)


@kernel
def evaluate_tape(runs: Ints, reads: Slots, memory: Floats, lanes: Lanes) -> None:
    """Execute `runs` on `memory`.

    A run is (semiring, first slot to write, offset in `reads`, count, terms, m, n).

    If m is 0, it is `count` sums, and `reads` has two slots for each of their terms. Otherwise it
    is `count` matrix products, and `reads` has all (m, terms) matrices and then all (terms, n).
    """
    width = len(lanes)
    for run in range(len(runs)):
        semiring, offset, terms = runs[run, 0], runs[run, 2], runs[run, 4]
        first, last = runs[run, 1], runs[run, 1] + runs[run, 3]
        if runs[run, 5]:
            _run_dense(runs[run], reads, memory, width)
        elif semiring == LOG_SUM and terms > 1:
            _run_log_sums(runs[run], reads, memory, width)
        elif semiring != SUM:
            for slot in range(first, last):
                a, b = _load_operands(memory, reads, offset, lanes)
                best = add(a, b)
                for term in range(1, terms):
                    a, b = _load_operands(memory, reads, offset + 2 * term, lanes)
                    best = simd.simd_max(add(a, b), best)
                store(memory, slot * width, best)
                offset += 2 * terms
        elif terms == 1:
            for slot in range(first, last):
                a, b = _load_operands(memory, reads, offset, lanes)
                store(memory, slot * width, multiply(a, b))
                offset += 2
        elif terms == 2:
            for slot in range(first, last):
                a, b = _load_operands(memory, reads, offset, lanes)
                c, d = _load_operands(memory, reads, offset + 2, lanes)
                store(memory, slot * width, multiply_add(c, d, multiply(a, b)))
                offset += 4
        else:
            for slot in range(first, last):  # two totals, so that additions overlap
                a, b = _load_operands(memory, reads, offset, lanes)
                c, d = _load_operands(memory, reads, offset + 2, lanes)
                even, odd, end = multiply(a, b), multiply(c, d), offset + 2 * terms
                offset += 4
                while offset + 2 < end:
                    a, b = _load_operands(memory, reads, offset, lanes)
                    c, d = _load_operands(memory, reads, offset + 2, lanes)
                    even, odd = multiply_add(a, b, even), multiply_add(c, d, odd)
                    offset += 4
                if offset < end:
                    a, b = _load_operands(memory, reads, offset, lanes)
                    even = multiply_add(a, b, even)
                store(memory, slot * width, add(even, odd))
                offset = end


@kernel
def _run_log_sums(run: Ints, reads: Slots, memory: Floats, width: int) -> None:
    offset, terms = run[2], run[4]
    for slot in range(run[1], run[1] + run[3]):
        for lane in range(width):
            maximum, total = -inf, 0.0
            for i in range(offset, offset + 2 * terms, 2):
                term = memory[reads[i] * width + lane] + memory[reads[i + 1] * width + lane]
                if term > maximum:
                    maximum, total = term, total * exp(maximum - term) + 1 if total else 1.0
                elif term - maximum > -_NEGLIGIBLE_LOG:
                    total += exp(term - maximum)
            memory[slot * width + lane] = maximum + log(total)
        offset += 2 * terms


@inlined
def _gather(reads: Slots, offset: int, memory: Floats, matrices: Floats) -> None:
    width, rows, columns = matrices.shape
    for lane in range(width):
        for row in range(rows):
            start = np.uint64(offset + row * columns)
            for column in range(columns):
                slot = reads[start + np.uint64(column)]
                matrices[lane, row, column] = memory[np.uint64(slot * width + lane)]


@kernel
def _run_dense(run: Ints, reads: Slots, memory: Floats, width: int) -> None:
    semiring, first, offset, count, terms, m, n = run
    a, b, c = np.empty((width, m, terms)), np.empty((width, terms, n)), np.empty((m, n))
    for product in range(count):
        _gather(reads, offset + product * m * terms, memory, a)
        _gather(reads, offset + (count * m + product * n) * terms, memory, b)
        for lane in range(width):
            if semiring == SUM and m * n * terms >= MIN_BLAS_WORK:
                np.dot(a[lane], b[lane], c)
            else:
                _multiply_matrices(semiring, a[lane], b[lane], c)
            for i in range(m):
                start = (first + (product * m + i) * n) * width + lane
                for j in range(n):
                    memory[np.uint64(start + j * width)] = c[i, j]


@inlined
def _multiply_matrices(semiring: int, a: Floats, b: Floats, c: Floats) -> None:
    (m, terms), n = a.shape, b.shape[1]
    for i in range(m):
        for j in range(n):
            c[i, j] = 0.0 if semiring == SUM else -inf
        for k in range(terms):
            factor = a[i, k]
            if semiring == SUM:
                for j in range(n):
                    c[i, j] += factor * b[k, j]
            else:
                for j in range(n):
                    term = factor + b[k, j]
                    c[i, j] = term if term > c[i, j] else c[i, j]
        for j in range(n if semiring == LOG_SUM else 0):
            if c[i, j] > -inf:
                total = 0.0
                for k in range(terms):
                    shifted = a[i, k] + b[k, j] - c[i, j]
                    total += exp(shifted) if shifted > -_NEGLIGIBLE_LOG else 0.0
                c[i, j] += log(total)
