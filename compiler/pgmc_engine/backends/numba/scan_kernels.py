"""Kernels for a scan whose body is a transition matrix and a weight for each outgoing state.

Messages and weights are rows of one padded width: 2, 4, 8, or a larger multiple of 4. A kernel
runs the sequences from `first` up to, but not including, `last`.
"""

from math import exp, inf, log
from typing import Any, NamedTuple

import numpy as np

from pgmc_engine.backends.numba import vectors as simd
from pgmc_engine.backends.numba.jit import inlined, kernel
from pgmc_engine.backends.numba.vectors import Lanes, add, load, multiply, simd_max, splat, store
from pgmc_engine.temporal.numerics import LOWEST, TINY
from pgmc_runtime.arrays import Floats, Ints

# A message of at most this many states stays in registers; a wider one is processed in blocks.
MAX_REGISTER_STATES, BLOCK_WIDTH = 8, 16
TWO, FOUR, EIGHT, SIXTEEN = ((0,) * width for width in (2, 4, 8, BLOCK_WIDTH))
_MAX_DRIFT, _MAX_LOG_DRIFT = 1e12, 256.0  # of a message's total before it is normalized
_FLUSH = 1e-291  # adding and subtracting it clears subnormal numbers, which are slow


class Operands(NamedTuple):
    """The matrices and weights of all rows. See `select_entry` for empty indices."""

    matrices: Floats  # (matrix_count, sources of every block, block width)
    matrix_indices: Ints
    block_offsets: Ints  # where each block of outgoing states begins in `sources`
    sources: Ints  # the incoming states that have a nonzero transition into the block
    weights: Floats  # (weight_count, width)
    weight_indices: Ints
    offsets: Ints  # sequence s has the rows offsets[s]:offsets[s + 1]
    state_count: int  # without the padding


class ScanState(NamedTuple):
    """The options and the outputs of a scan; see `temporal.messages.MessageOperator`."""

    maximize: bool
    reverse: bool
    epsilon: float
    carries: Floats  # (sequences, width), updated in place
    stored: Floats  # (rows, width)
    normalizers: Floats  # (rows,)


@inlined
def select_entry(indices: Ints, count: int, row: int) -> int:
    """Return a row's index among `count` entries: without `indices`, its own or the only one."""
    return int(indices[np.uint64(row)]) if len(indices) else row if count > 1 else 0


@kernel
def run_scan(operands: Operands, state: ScanState, first: int, last: int) -> float:
    """Run a linear-domain or max-plus scan. Return the smallest entry of a linear forward pass."""
    width, args = state.carries.shape[1], (operands, state, first, last)
    if width == 2:
        return _scan_registers(*args, TWO)
    if width == 4:
        return _scan_registers(*args, FOUR)
    return _scan_registers(*args, EIGHT) if width == 8 else _scan_blocks(*args)


@inlined
def accumulate(a: Any, b: Any, total: Any, maximize: bool) -> Any:
    return simd_max(add(a, b), total) if maximize else simd.multiply_add(a, b, total)


@inlined
def _multiply_registers(x: Any, matrices: Floats, offset: int, is_max: bool, lanes: Lanes) -> Any:
    """Return the vector-matrix product. Two accumulators let their operations overlap."""
    width = len(lanes)
    a, b = splat(simd.extract_lane(x, 0), lanes), splat(simd.extract_lane(x, 1), lanes)
    row_a, row_b = load(matrices, offset, lanes), load(matrices, offset + width, lanes)
    even = add(a, row_a) if is_max else multiply(a, row_a)
    odd = add(b, row_b) if is_max else multiply(b, row_b)
    for i in range(2, width, 2):
        a, b = splat(simd.extract_lane(x, i), lanes), splat(simd.extract_lane(x, i + 1), lanes)
        even = accumulate(a, load(matrices, offset + i * width, lanes), even, is_max)
        odd = accumulate(b, load(matrices, offset + (i + 1) * width, lanes), odd, is_max)
    return simd_max(odd, even) if is_max else add(even, odd)


@kernel
def _scan_registers(ops: Operands, state: ScanState, first: int, last: int, lanes: Lanes) -> float:
    """The carry is normalized only when it drifts, so a step does not wait for a division."""
    matrices, matrix_indices, _, _, weights, weight_indices, offsets, size = ops
    maximize, reverse, epsilon, carries, stored, normalizers = state
    width, masks = len(lanes), np.zeros((2, len(lanes)))
    for i in range(width):
        masks[0, i], masks[1, i] = (epsilon, 0.0) if i < size else (0.0, inf)
    epsilons, padding, minima = load(masks, 0, lanes), load(masks, width, lanes), splat(inf, lanes)
    for sequence in range(first, last):
        start, stop, total, inverse = offsets[sequence], offsets[sequence + 1], 1.0, 1.0
        message = normalized = load(carries, sequence * width, lanes)
        for step in range(stop - start):
            row = stop - 1 - step if reverse else start + step
            offset = select_entry(matrix_indices, len(matrices), row) * width * width
            weight = load(weights, select_entry(weight_indices, len(weights), row) * width, lanes)
            if maximize:
                store(stored, row * width, message)
                message = add(_multiply_registers(message, matrices, offset, True, lanes), weight)
                maximum, normalizers[np.uint64(row)] = simd.reduce_max(message), 0.0
                if not abs(maximum) < _MAX_LOG_DRIFT or row == stop - 1:
                    normalizers[np.uint64(row)] = maximum
                    message = normalized = add(message, splat(-max(maximum, LOWEST), lanes))
                continue
            if reverse:
                store(stored, row * width, normalized)
                message = multiply(message, weight)
            message = _multiply_registers(message, matrices, offset, False, lanes)
            if not reverse:
                message = multiply(message, weight)
                if epsilon:
                    message = simd.multiply_add(splat(total, lanes), epsilons, message)
                entries = simd.multiply_add(message, splat(inverse, lanes), padding)
                minima = simd.simd_min(entries, minima)
            total = simd.reduce_sum(message)
            normalizer, inverse = total * inverse, 1 / (total + TINY)
            normalized = multiply(message, splat(inverse, lanes))
            if not reverse:
                normalizers[np.uint64(row)] = normalizer
                store(stored, row * width, normalized)
            if not 1 / _MAX_DRIFT < total < _MAX_DRIFT:
                message = add(add(normalized, splat(_FLUSH, lanes)), splat(-_FLUSH, lanes))
                total, inverse = 1.0, 1.0
        store(carries, sequence * width, normalized)
    return float(-simd.reduce_max(multiply(minima, splat(-1.0, lanes))))


@inlined
def _multiply_block(ops: Operands, is_max: bool, x: Floats, span: Any, lanes: Lanes) -> Any:
    """Return one block of the vector-matrix product.

    `span` is the matrix's offset and the block's range of sources, whose length is even.
    """
    matrices, sources, (base, start, stop) = ops.matrices, ops.sources, span
    even = odd = splat(-inf if is_max else 0.0, lanes)
    for i in range(start, stop, 2):
        a = splat(x[np.uint64(sources[np.uint64(i)])], lanes)
        b = splat(x[np.uint64(sources[np.uint64(i + 1)])], lanes)
        even = accumulate(a, load(matrices, base + i * BLOCK_WIDTH, lanes), even, is_max)
        odd = accumulate(b, load(matrices, base + (i + 1) * BLOCK_WIDTH, lanes), odd, is_max)
    return simd_max(even, odd) if is_max else add(even, odd)


@kernel
def _scan_blocks(ops: Operands, state: ScanState, first: int, last: int) -> float:
    matrices, matrix_indices, blocks, _, weights, weight_indices, offsets, size = ops
    maximize, reverse, epsilon, carries, stored, normalizers = state
    width, matrix_size, minima = carries.shape[1], matrices[0].size, splat(inf, FOUR)
    message, result = np.empty(width), np.empty(width + BLOCK_WIDTH)
    epsilons, padding = np.empty(width), np.empty(width)
    for i in range(width):
        epsilons[i], padding[i] = (epsilon, 0.0) if i < size else (0.0, inf)
    for sequence in range(first, last):
        start, stop = offsets[sequence], offsets[sequence + 1]
        for i in range(0, width, 4):
            store(message, i, load(carries, sequence * width + i, FOUR))
        for step in range(stop - start):
            row = stop - 1 - step if reverse else start + step
            base = select_entry(matrix_indices, len(matrices), row) * matrix_size
            weight = select_entry(weight_indices, len(weights), row) * width
            for i in range(0, width if maximize or reverse else 0, 4):
                part = load(message, i, FOUR)
                store(stored, row * width + i, part)
                if reverse:
                    store(message, i, multiply(part, load(weights, weight + i, FOUR)))
            for block in range(len(blocks) - 1):
                j, span = block * BLOCK_WIDTH, (base, blocks[block], blocks[block + 1])
                if j + 4 == width:  # the rest of the block is padding
                    store(result, j, _multiply_block(ops, maximize, message, span, FOUR))
                elif maximize:
                    store(result, j, _multiply_block(ops, True, message, span, SIXTEEN))
                else:
                    store(result, j, _multiply_block(ops, False, message, span, SIXTEEN))
            if maximize:
                maxima = splat(-inf, FOUR)
                for i in range(0, width, 4):
                    part = add(load(result, i, FOUR), load(weights, weight + i, FOUR))
                    store(message, i, part)
                    maxima = simd_max(part, maxima)
                maximum, normalizers[np.uint64(row)] = simd.reduce_max(maxima), 0.0
                if not abs(maximum) < _MAX_LOG_DRIFT or row == stop - 1:
                    normalizers[np.uint64(row)] = maximum
                    for i in range(width):
                        message[i] -= max(maximum, LOWEST)
                continue
            totals = splat(0.0, FOUR)
            for i in range(0, width, 4):
                part = load(result, i, FOUR)
                if not reverse:
                    factor = load(weights, weight + i, FOUR)
                    part = simd.multiply_add(part, factor, load(epsilons, i, FOUR))
                    store(result, i, part)
                    minima = simd.simd_min(add(part, load(padding, i, FOUR)), minima)
                totals = add(totals, part)
            total = normalizers[np.uint64(row)] = simd.reduce_sum(totals)
            inverse, flush = splat(1 / (total + TINY), FOUR), splat(_FLUSH, FOUR)
            for i in range(0, width, 4):
                part = simd.multiply_add(load(result, i, FOUR), inverse, flush)
                part = add(part, splat(-_FLUSH, FOUR))
                store(message, i, part)
                if not reverse:
                    store(stored, row * width + i, part)
        for i in range(0, width, 4):
            store(carries, sequence * width + i, load(message, i, FOUR))
    return float(-simd.reduce_max(multiply(minima, splat(-1.0, FOUR))))


@kernel
def run_log_scan(ops: Operands, state: ScanState, first: int, last: int) -> float:
    """Run a log-sum-exp scan. It returns 0, as it tracks no smallest entry."""
    matrices, matrix_indices, blocks, _, weights, weight_indices, offsets, size = ops
    _, reverse, _, carries, stored, normalizers = state
    message, result = np.empty(size), np.empty(size + BLOCK_WIDTH)
    for sequence in range(first, last):
        start, stop = offsets[sequence], offsets[sequence + 1]
        for step in range(stop - start):
            row = stop - 1 - step if reverse else start + step
            matrix = select_entry(matrix_indices, len(matrices), row)
            weight = select_entry(weight_indices, len(weights), row)
            for j in range(size):
                message[j] = carries[sequence, j]
                if reverse:
                    stored[row, j] = message[j]
                    message[j] += weights[weight, j]
            for block in range(len(blocks) - 1 if size > MAX_REGISTER_STATES else 0):
                span = matrix * matrices.shape[1] * BLOCK_WIDTH, blocks[block], blocks[block + 1]
                _log_multiply_block(ops, message, span, result[block * BLOCK_WIDTH :])
            maximum, total = -inf, 0.0
            for j in range(size):
                if size <= MAX_REGISTER_STATES:
                    shift, mass = -inf, 0.0
                    for i in range(size):
                        shift, mass = _add_exp(shift, mass, message[i] + matrices[matrix, i, j])
                    result[j] = shift + log(mass)
                result[j] += 0.0 if reverse else weights[weight, j]
                maximum, total = _add_exp(maximum, total, result[j])
            normalizers[row] = maximum + log(total)
            for j in range(size):
                carries[sequence, j] = result[j] - max(normalizers[row], LOWEST)
                if not reverse:
                    stored[row, j] = carries[sequence, j]
    return 0.0


@kernel
def _log_multiply_block(ops: Operands, x: Floats, span: Any, out: Floats) -> None:
    maxima = simd_max(_multiply_block(ops, True, x, span, SIXTEEN), splat(LOWEST, SIXTEEN))
    shifts, totals = multiply(maxima, splat(-1.0, SIXTEEN)), splat(0.0, SIXTEEN)
    for i in range(span[1], span[2]):
        row = load(ops.matrices, span[0] + i * BLOCK_WIDTH, SIXTEEN)
        terms = add(splat(x[ops.sources[i]], SIXTEEN), row)
        totals = add(totals, simd.simd_exp(add(terms, shifts)))
    for j in range(BLOCK_WIDTH):
        out[j] = simd.extract_lane(maxima, j) + log(simd.extract_lane(totals, j))


@inlined
def _add_exp(shift: float, total: float, term: float) -> tuple[float, float]:
    """Add exp(term) to the sum exp(shift) * total, and return its new (shift, total)."""
    if term > shift:
        return term, total * exp(shift - term) + 1 if total else 1.0
    return shift, total + exp(term - shift) if term > shift - 745 else total
