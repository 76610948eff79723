"""Kernels around a scan: backtracking, emission weights, smoothing and expected counts.

Arrays have the padded row layout of `scan_kernels`.
"""

from math import exp, inf
from typing import Any, NamedTuple

import numpy as np

from pgmc_engine.backends.numba import vectors as simd
from pgmc_engine.backends.numba.jit import inlined, kernel
from pgmc_engine.backends.numba.scan_kernels import EIGHT, FOUR, SIXTEEN, TWO, select_entry
from pgmc_engine.backends.numba.vectors import Lanes, add, load, multiply, simd_max, splat, store
from pgmc_engine.temporal.numerics import LOWEST, ROUNDING_OFFSET, TINY
from pgmc_runtime.arrays import Floats, Ints

_TILE_ROWS = 64


class BacktrackState(NamedTuple):
    """The inputs and the outputs of backtracking."""

    matrix_indices: Ints
    alpha_in: Floats  # (rows, width)
    offsets: Ints
    carries: Ints  # (draws, sequences): the last states, replaced by those before the first row
    paths: Ints  # (draws, rows): each row's outgoing state


@kernel
def backtrack(
    matrices: Floats, is_log: bool, uniforms: Floats, args: BacktrackState, first: int, last: int
) -> None:
    """Choose each incoming state: the first maximum or, with `uniforms` (draws, rows), a draw.

    `matrices` has the shape (matrix_count, outgoing states, incoming states).
    """
    matrix_indices, alpha_in, offsets, carries, paths = args
    size, cdf = matrices.shape[1], np.empty(matrices.shape[1])
    for sequence in range(first, last):
        for draw in range(len(carries)):
            state = np.uint64(carries[draw, sequence])
            for index in range(offsets[sequence + 1] - 1, offsets[sequence] - 1, -1):
                matrix = np.uint64(select_entry(matrix_indices, len(matrices), index))
                row, maximum, choice = np.uint64(index), -inf, 0
                paths[draw, row] = state
                for i in range(size if is_log else 0):
                    score = alpha_in[row, i] + matrices[matrix, state, i]
                    choice = i if score > maximum else choice
                    maximum = score if score > maximum else maximum
                if len(uniforms):
                    total, choice = 0.0, 0
                    for i in range(size):
                        a, b = alpha_in[row, i], matrices[matrix, state, i]
                        total += exp(a + b - maximum) if is_log else a * b
                        cdf[i] = total
                    for i in range(size - 1):
                        choice += cdf[i] <= uniforms[draw, row] * total
                state = np.uint64(choice)
            carries[draw, sequence] = state


@kernel
def backtrack_registers(
    lanes: Lanes, matrices: Floats, args: BacktrackState, first: int, last: int
) -> None:
    """`backtrack` for Viterbi with a message in registers; `matrices` is that of `Operands`.

    A row's backpointers become the octal digits of one number, so that computing them does not
    wait for the state that the next row chose.
    """
    (matrix_indices, alpha_in, offsets, carries, paths), width = args, len(lanes)
    digits = load(8.0 ** np.arange(width), 0, lanes)
    for sequence in range(first, last):
        state = carries[0, sequence]
        for row in range(offsets[sequence + 1] - 1, offsets[sequence] - 1, -1):
            offset = select_entry(matrix_indices, len(matrices), row) * width * width
            maxima = add(splat(alpha_in[np.uint64(row), 0], lanes), load(matrices, offset, lanes))
            pointers = splat(0.0, lanes)
            for i in range(1, width):
                transitions = load(matrices, offset + i * width, lanes)
                scores = add(splat(alpha_in[np.uint64(row), i], lanes), transitions)
                digit = multiply(splat(float(i), lanes), digits)
                pointers = simd.select_greater(scores, maxima, digit, pointers)
                maxima = simd_max(scores, maxima)
            paths[0, np.uint64(row)] = state
            state = int(simd.reduce_sum(pointers)) >> 3 * state & 7
        carries[0, sequence] = state


@kernel
def transpose_rows(table: Floats, padding: float, rows: Floats, log_scales: Floats) -> None:
    """Copy `table` (states, rows) to `rows`. With `log_scales`, exponentiate it, shifted."""
    (size, count), tile = table.shape, np.zeros((len(table) + 1, _TILE_ROWS))
    for start in range(0, count, _TILE_ROWS):
        length = min(_TILE_ROWS, count - start)
        if not len(log_scales):
            _transpose_tile(table, start, length, padding, rows, start)
            continue
        for state in range(size):
            for i in range(length):
                tile[state, i] = table[state, np.uint64(start + i)]
        _exponentiate_tile(tile, length, rows, log_scales, start)


@kernel
def pad_rows(table: Floats, padding: float, rows: Floats, log_scales: Floats) -> None:
    """`transpose_rows` for a `table` (rows, states) with at least 4 states; loads may overlap."""
    size, width, exponentiate = table.shape[1], rows.shape[1], len(log_scales) > 0
    for row in range(len(table)):
        source, offset, maxima = row * size, row * width, splat(LOWEST, FOUR)
        for i in range(0, size if exponentiate else 0, 4):
            maxima = simd_max(load(table, source + min(i, size - 4), FOUR), maxima)
        if exponentiate:
            log_scales[row] = simd.reduce_max(maxima)
        shift = splat(-simd.reduce_max(maxima) if exponentiate else 0.0, FOUR)
        store(rows, offset + width - 4, splat(-inf if exponentiate else padding, FOUR))
        for i in range(0, size, 4):
            part = load(table, source + min(i, size - 4), FOUR)
            store(rows, offset + min(i, size - 4), add(part, shift))
    if exponentiate:  # 16 at a time, because each has a long dependency chain
        for i in range(0, rows.size & ~15, 16):
            store(rows, i, simd.simd_exp(load(rows, i, SIXTEEN)))
        for i in range(rows.size & ~15, rows.size, 4):
            store(rows, i, simd.simd_exp(load(rows, i, FOUR)))


@kernel
def compute_normal_rows(
    values: Floats, terms: Floats, size: int, rows: Floats, log_scales: Floats
) -> float:
    """`transpose_rows` of normal log densities; `terms` is padded. Return the largest |value|."""
    width, tile = rows.shape[1], np.zeros((size + 1, _TILE_ROWS))
    for start in range(0, len(log_scales), _TILE_ROWS):
        length = min(_TILE_ROWS, len(values) - start)
        for state in range(size):
            mean, slope, peak = terms[0, state], terms[1, state], terms[2, state]
            for i in range(length):
                z = (values[np.uint64(start + i)] - mean) * slope
                tile[state, i] = peak - z * z if z == z else 0.0
        _exponentiate_tile(tile, length, rows, log_scales, start)
    for row in range(0 if len(log_scales) else len(values)):
        if values[row] != values[row]:
            for state in range(width):
                rows[row, state] = 0.0 if state < size else -inf
        elif width == 2:
            store(rows, 2 * row, _compute_log_normal(values[row], terms, 0, TWO))
        else:
            for j in range(0, width, 4):
                store(rows, row * width + j, _compute_log_normal(values[row], terms, j, FOUR))
    maxima, stop = splat(0.0, EIGHT), len(values) & ~7
    for row in range(0, stop, 8):
        part = load(values, row, EIGHT)
        maxima = simd_max(simd_max(part, multiply(part, splat(-1.0, EIGHT))), maxima)  # skips NaN
    for value in values[stop:]:
        maxima = simd_max(splat(abs(value), EIGHT), maxima)
    return float(simd.reduce_max(maxima))


@inlined
def _compute_log_normal(value: float, terms: Floats, state: int, lanes: Lanes) -> Any:
    """Return log densities that are rounded like `round_logs`."""
    width, offset = terms.shape[1], splat(ROUNDING_OFFSET, lanes)
    z = add(splat(-value, lanes), load(terms, state, lanes))
    z = multiply(z, load(terms, width + state, lanes))
    peak = add(load(terms, 2 * width + state, lanes), offset)
    logs = simd.multiply_add(multiply(z, z), splat(-1.0, lanes), peak)
    return add(logs, splat(-ROUNDING_OFFSET, lanes))


@inlined
def _exponentiate_tile(tile: Floats, count: int, rows: Floats, scales: Floats, start: int) -> None:
    """The last row of `tile` is scratch space for the maxima."""
    size = tile.size - _TILE_ROWS
    for i in range(0, count, 8):
        maxima = splat(LOWEST, EIGHT)
        for j in range(i, size, _TILE_ROWS):
            maxima = simd_max(load(tile, j, EIGHT), maxima)
        store(tile, size + i, maxima)
        shifts = multiply(maxima, splat(-1.0, EIGHT))
        for j in range(i, size, _TILE_ROWS):
            store(tile, j, simd.simd_exp(add(load(tile, j, EIGHT), shifts)))
    for i in range(count):
        scales[np.uint64(start + i)] = tile[-1, i]
    _transpose_tile(tile[:-1], 0, count, 0.0, rows, start)


@inlined
def _transpose_tile(
    x: Floats, first: int, count: int, pad: float, rows: Floats, start: int
) -> None:
    for state in range(0, rows.shape[1], 2):  # the width is even
        for i in range(count):
            column, row = np.uint64(first + i), np.uint64(start + i)
            rows[row, state] = x[state, column] if state < len(x) else pad
            rows[row, state + 1] = x[state + 1, column] if state + 1 < len(x) else pad


@kernel
def smooth_rows(alpha: Floats, beta: Floats, out: Floats) -> None:
    """Set `out`, which has no padding, to each row's normalized product."""
    size = out.shape[1]
    for row in range(len(alpha)):
        if size == 2:
            a, b = alpha[row, 0] * beta[row, 0], alpha[row, 1] * beta[row, 1]
            inverse = 1 / (a + b + TINY)
            out[row, 0], out[row, 1] = a * inverse, b * inverse
            continue
        totals, offset = splat(0.0, FOUR), row * alpha.shape[1]
        for i in range(offset, offset + size, 4):
            totals = simd.multiply_add(load(alpha, i, FOUR), load(beta, i, FOUR), totals)
        inverse = 1 / (simd.reduce_sum(totals) + TINY)
        for i in range(0, size - 3, 4):
            product = multiply(load(alpha, offset + i, FOUR), load(beta, offset + i, FOUR))
            store(out, row * size + i, multiply(product, splat(inverse, FOUR)))
        for i in range(size & ~3, size):
            out[row, i] = alpha[row, i] * beta[row, i] * inverse


@kernel
def compute_adjoints(
    operands: Any, alpha: Floats, beta: Floats, normalizers: Floats, weights: Floats, out: Floats
) -> None:
    """Set `out[0]` to each row's weighted belief, and `out[1]` to its matrix product's adjoint."""
    width, emissions, indices = alpha.shape[1], operands.weights, operands.weight_indices
    for row in range(len(alpha)):
        offset, emission = row * width, select_entry(indices, len(emissions), row) * width
        totals = splat(0.0, TWO)
        for i in range(offset, offset + width, 2):
            totals = simd.multiply_add(load(alpha, i, TWO), load(beta, i, TWO), totals)
        scale = weights[row] / simd.reduce_sum(totals) if weights[row] > 0 else 0.0
        adjoint_scale = splat(scale / normalizers[row] if weights[row] > 0 else 0.0, TWO)
        for i in range(0, width, 2):
            part = load(beta, offset + i, TWO)
            belief = multiply(part, load(alpha, offset + i, TWO))
            store(out, offset + i, multiply(belief, splat(scale, TWO)))
            adjoint = multiply(part, load(emissions, emission + i, TWO))
            store(out, alpha.size + offset + i, multiply(adjoint, adjoint_scale))


@kernel
def scatter_add_rows(indices: Ints, rows: Floats, sums: Floats) -> None:
    """Add each of `rows` to the row of `sums` that its entry of `indices` names."""
    width = rows.shape[1]
    for row in range(len(rows)):
        for i in range(0, width, 2):
            offset = indices[row] * width + i
            store(sums, offset, add(load(sums, offset, TWO), load(rows, row * width + i, TWO)))
