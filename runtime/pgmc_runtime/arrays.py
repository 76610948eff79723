"""Array types, ragged offsets, and sparse features."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.signedinteger[Any]]


def concatenate_ranges(starts: Ints | int, counts: Ints) -> Ints:
    """Return `count` consecutive integers from each `start`, concatenated."""
    return np.arange(counts.sum()) + np.repeat(counts - np.cumsum(counts) + starts, counts)  # type: ignore[no-any-return]


def compute_offsets(lengths: Any) -> Ints:
    """Return 0 followed by the cumulative sums of `lengths`."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=offsets[1:])
    return offsets


class Features(NamedTuple):
    """A sparse input in CSR form: row r has the features `indices[offsets[r]:offsets[r + 1]]`."""

    indices: Ints
    weights: Floats
    offsets: Ints

    def take(self, rows: slice | Ints) -> Features:
        """Return the selected rows."""
        counts = self.offsets[1:][rows] - (starts := self.offsets[:-1][rows])
        selected = concatenate_ranges(starts, counts)
        return Features(self.indices[selected], self.weights[selected], compute_offsets(counts))
