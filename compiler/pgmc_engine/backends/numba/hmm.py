"""The kernel of `temporal.hmm`: one call for each query on a short sequence.

The state axis is padded to a multiple of 8 SIMD lanes, with states that have the weight 0.
"""

from math import inf
from typing import Any

import numpy as np

from pgmc_engine.backends.numba import vectors as simd
from pgmc_engine.backends.numba.jit import inlined, kernel
from pgmc_engine.backends.numba.scan_kernels import EIGHT, accumulate
from pgmc_engine.backends.numba.vectors import add, load, simd_max, splat, store
from pgmc_engine.temporal.numerics import LOWEST, ROUNDING_OFFSET
from pgmc_runtime.arrays import Floats, Ints


class NumbaHmm:
    """The constructor and the methods of `temporal.hmm.NumpyHmm`."""

    def __init__(self, transitions: Floats, log_tables: list[Floats], normals: Floats) -> None:
        self.size = size = transitions.shape[1]
        self.matrices = np.zeros((2, size + 1, -(-size // 8) * 8))
        self.matrices[0, :, :size], self.matrices[1, :size, :size] = transitions, transitions[:-1].T
        offsets = np.cumsum([1, *map(len, log_tables)])[:-1]  # of each variable's state 0
        self.emissions = np.vstack([np.zeros((0, size)), *log_tables]).copy(), offsets, normals

    def run_forward(self, indices: Ints, values: Floats, other: Floats, smooth: bool) -> Any:
        probs = np.empty((indices.shape[1], self.size))
        args = *self.emissions, indices, values, other
        return *_run_forward(self.matrices, smooth, probs, args), probs

    def run_viterbi(self, indices: Ints, values: Floats, other: Floats) -> tuple[float, Ints]:
        path = np.empty(indices.shape[1], np.intp)
        args = *self.emissions, indices, values, other
        return _run_viterbi(self.matrices, path, args), path


@kernel
def _compute_log_emissions(args: Any) -> Floats:
    log_tables, offsets, normals, indices, values, other = args
    size = log_tables.shape[1]
    logs = np.empty((indices.shape[1], -(-size // 8) * 8))
    for t in range(len(logs)):
        for j in range(logs.shape[1]):
            logs[t, j] = -inf if j >= size else other[t, j] if len(other) else 0.0
        for i in range(len(offsets)):
            symbol = np.uint64(offsets[i] + indices[i, t])
            for j in range(size):
                logs[t, j] += log_tables[symbol, j]
        for i in range(len(normals)):
            for j in range(size if values[i, t] == values[i, t] else 0):
                z = (values[i, t] - normals[i, 0, j]) * normals[i, 1, j]
                logs[t, j] += (normals[i, 2, j] + ROUNDING_OFFSET - z * z) - ROUNDING_OFFSET
    return logs


@inlined
def _multiply_matrix(message: Floats, matrix: Floats, maximize: bool, out: Floats) -> None:
    """Set `out` to `message @ matrix[:-1]`, or to the max-plus product."""
    for j in range(0, len(out), 8):
        total = splat(-inf if maximize else 0.0, EIGHT)
        for i in range(len(matrix) - 1):
            row = load(matrix, i * len(out) + j, EIGHT)
            total = accumulate(splat(message[i], EIGHT), row, total, maximize)
        store(out, j, total)


@kernel
def _run_forward(matrices: Floats, smooth: bool, probs: Floats, args: Any) -> tuple[float, float]:
    emissions, width = _compute_log_emissions(args), matrices.shape[2]
    step_count, size = probs.shape
    message, log_scale, total = matrices[0, size].copy(), 0.0, 0.0
    for t in range(step_count):
        maxima = splat(LOWEST, EIGHT)
        for j in range(t * width, (t + 1) * width, 8):
            maxima = simd_max(load(emissions, j, EIGHT), maxima)
        log_scale, shift = (
            log_scale + simd.reduce_max(maxima),
            splat(-simd.reduce_max(maxima), EIGHT),
        )
        for j in range(t * width, (t + 1) * width, 8):
            store(emissions, j, simd.simd_exp(add(load(emissions, j, EIGHT), shift)))
    for t in range(step_count):
        for j in range(size):
            probs[t, j] = message[j] * emissions[t, j]
        _multiply_matrix(probs[t], matrices[0], False, message)
    message[:] = 1.0
    for t in range(step_count - 1, -1, -1):
        row_total = 0.0
        for j in range(size):
            probs[t, j], emissions[t, j] = probs[t, j] * message[j], emissions[t, j] * message[j]
            row_total += probs[t, j]
        total, inverse = row_total if t == step_count - 1 else total, 1 / row_total
        for j in range(size):
            probs[t, j] *= inverse
        if smooth:
            _multiply_matrix(emissions[t], matrices[1], False, message)
    return total, log_scale


@kernel
def _run_viterbi(matrices: Floats, path: Ints, args: Any) -> float:
    scores, size = _compute_log_emissions(args), matrices.shape[1] - 1
    message, state = matrices[0, size].copy(), size  # row `size` of the transposed matrix is 0
    for t in range(len(path)):
        for j in range(size):
            scores[t, j] += message[j]
        _multiply_matrix(scores[t], matrices[0], True, message)
    for t in range(len(path) - 1, -1, -1):
        maximum, choice = -inf, 0
        for i in range(size):
            score = scores[t, i] + matrices[1, state, i]
            choice, maximum = (i, score) if score > maximum else (choice, maximum)
        path[t] = state = choice
    return float(scores[-1, path[-1]])
