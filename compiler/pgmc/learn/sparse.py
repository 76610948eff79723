"""Features as scipy CSR matrices, whose products are many times faster than numpy's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from pgmc_engine.factors.kernels import FeatureMatrix
from pgmc_runtime.arrays import Features, Floats, Ints


def make_csr_matrix(parts: Sequence[Features], feature_count: int) -> Any:
    """Return the rows of all `parts` as one matrix of shape (rows, feature_count)."""
    indices, weights, offsets = parts[0]
    if parts[1:]:
        indices = np.concatenate([part.indices for part in parts])
        weights = np.concatenate([part.weights for part in parts])
        counts = np.concatenate([offsets[:1], *(np.diff(part.offsets) for part in parts)])
        offsets = np.cumsum(counts, dtype=counts.dtype if len(weights) < 1 << 31 else np.int64)
    return csr_array((weights, indices, offsets), (len(offsets) - 1, feature_count))


def to_sparse_features(features: Features) -> SparseFeatures:
    """Return `features` with the index type that scipy uses without copying."""
    indices, weights, offsets = features
    dtype = np.int32 if len(indices) < 1 << 31 else np.int64
    return SparseFeatures(indices.astype(dtype), weights, offsets.astype(dtype))


class SparseFeatures(FeatureMatrix):
    """Features that multiply through scipy, and slice without copying."""

    def take(self, rows: slice | Ints) -> SparseFeatures:
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            return to_sparse_features(super().take(rows))
        first, last, _ = rows.indices(len(self.offsets) - 1)
        offsets = self.offsets[first : max(first, last) + 1]
        entries = slice(offsets[0], offsets[-1])
        return SparseFeatures(self.indices[entries], self.weights[entries], offsets - offsets[0])

    def multiply(self, matrix: Floats) -> Floats:
        width = int(np.prod(matrix.shape[1:]))
        sums: Floats = make_csr_matrix([self], len(matrix)) @ matrix.reshape(len(matrix), width)
        return sums.reshape(len(sums), *matrix.shape[1:])
