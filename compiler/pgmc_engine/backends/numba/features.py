"""The numba target's products of sparse features with a matrix of weights."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from pgmc_engine.backends.numba.jit import inlined, kernel
from pgmc_engine.backends.numba.scan_kernels import FOUR, SIXTEEN
from pgmc_engine.backends.numba.vectors import Lanes, load, multiply_add, prefetch, splat, store
from pgmc_engine.factors.kernels import FeatureMatrix
from pgmc_runtime.arrays import Features, Floats, Ints

_PREFETCH_DISTANCE = 24  # features; the rows of a large matrix are read in random order


def to_numba_features(values: Mapping[str, Any]) -> dict[str, Any]:
    return {n: NumbaFeatures(*v) if isinstance(v, Features) else v for n, v in values.items()}


class NumbaFeatures(FeatureMatrix):
    def take(self, rows: slice | Ints) -> NumbaFeatures:
        first = self.offsets[:-1][rows]
        starts = np.append(0, np.cumsum(self.offsets[1:][rows] - first))
        indices, weights = np.empty(starts[-1], np.int32), np.empty(starts[-1])
        _copy_rows(self.indices, self.weights, first.astype(np.int64), starts, indices, weights)
        return NumbaFeatures(indices, weights, starts)

    def rows_last(self, sums: Floats) -> Floats:
        return sums.T

    def multiply(self, matrix: Floats) -> Floats:
        flat = np.ascontiguousarray(matrix, float).reshape(len(matrix), prod(matrix.shape[1:]))
        flat.flags.writeable = False
        sums = np.empty((len(self.offsets) - 1, flat.shape[1]))
        _sum_rows(self.indices, self.weights, self.offsets, flat, sums)
        return sums.reshape(len(sums), *matrix.shape[1:])

    def add_transposed(self, gradient: Floats, factor: float, total: Floats) -> None:
        """Adds `factor` times each row's column of `gradient` to its features' rows of `total`."""
        _scatter_rows(self.indices, self.weights, self.offsets, gradient, factor, total)


@kernel
def _copy_rows(
    indices: Ints, weights: Floats, first: Ints, starts: Ints, out_indices: Ints, out: Floats
) -> None:
    for row in range(len(first)):
        for i in range(starts[row], starts[row + 1]):
            source = np.uint64(first[row] + i - starts[row])
            out_indices[np.uint64(i)], out[np.uint64(i)] = indices[source], weights[source]


@inlined
def _prefetch_rows(indices: Ints, starts: Ints, matrix: Floats, row: int) -> None:
    width = matrix.shape[1]
    first, last = starts[row] + _PREFETCH_DISTANCE, starts[row + 1] + _PREFETCH_DISTANCE
    for i in range(first, min(last, len(indices))):
        offset = indices[np.uint64(i)] * width
        prefetch(matrix, offset)
        prefetch(matrix, offset + width // 2)
        prefetch(matrix, offset + width - 1)


@inlined
def _sum_lanes(csr: Any, matrix: Floats, sums: Floats, row: int, column: int, lanes: Lanes) -> None:
    indices, weights, starts = csr
    total = splat(0.0, lanes)
    for i in range(starts[row], starts[row + 1]):
        vector = load(matrix, indices[np.uint64(i)] * matrix.shape[1] + column, lanes)
        total = multiply_add(splat(weights[np.uint64(i)], lanes), vector, total)
    store(sums, row * matrix.shape[1] + column, total)


@kernel
def _sum_rows(indices: Ints, weights: Floats, starts: Ints, matrix: Floats, sums: Floats) -> None:
    width = matrix.shape[1]
    for row in range(len(starts) - 1):
        _prefetch_rows(indices, starts, matrix, row)
        for column in range(0, width & ~15, 16):
            _sum_lanes((indices, weights, starts), matrix, sums, row, column, SIXTEEN)
        for column in range(width & ~15, width & ~3, 4):
            _sum_lanes((indices, weights, starts), matrix, sums, row, column, FOUR)
        for column in range(width & ~3, width):
            total = 0.0
            for i in range(starts[row], starts[row + 1]):
                total += weights[np.uint64(i)] * matrix[np.uint64(indices[np.uint64(i)]), column]
            sums[row, column] = total


@kernel
def _scatter_rows(
    indices: Ints, weights: Floats, starts: Ints, gradient: Floats, factor: float, total: Floats
) -> None:
    width = total.shape[1]
    vector = np.empty(width)
    for row in range(len(starts) - 1):
        _prefetch_rows(indices, starts, total, row)
        for column in range(width):
            vector[column] = gradient[column, row] * factor
        for i in range(starts[row], starts[row + 1]):
            feature, weight = indices[np.uint64(i)], weights[np.uint64(i)]
            for column in range(0, width & ~3, 4):
                offset = feature * width + column
                operands = splat(weight, FOUR), load(vector, column, FOUR)
                store(total, offset, multiply_add(*operands, load(total, offset, FOUR)))
            for column in range(width & ~3, width):
                total[np.uint64(feature), np.uint64(column)] += weight * vector[np.uint64(column)]
