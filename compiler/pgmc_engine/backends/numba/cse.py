"""Kernels that lower contractions to sums of products, with common-subexpression elimination.

Every distinct number of a run has a slot. A term is a product of two slots, packed in 64 bits.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmc_engine.backends.numba.jit import inlined, kernel
from pgmc_runtime.arrays import Floats, Ints

type Slots = NDArray[np.uint32]
type Words = NDArray[np.uint64]
type Flags = NDArray[np.bool_]

ZERO, ONE = 0, 1  # the slots of these numbers; in the log domain, of -inf and 0

_MIX, _HALF, _LOW = np.uint64(0x9E3779B97F4A7C15), np.uint64(32), np.uint64(0xFFFFFFFF)


def make_hash_table(capacity: int) -> NDArray[np.int32]:
    """Return an empty table for `_intern`."""
    return np.zeros(2 << capacity.bit_length(), np.int32)


@inlined
def _intern(table: Any, words: Words, starts: Ints, count: int, end: int) -> int:
    """Return the id of the list `words[starts[count]:end]`: an equal earlier list's, or `count`."""
    begin, digest, list_id = starts[count], np.uint64(0), count
    for i in range(begin, end):
        digest = (digest ^ (digest >> _HALF) ^ words[i]) * _MIX
    bucket = np.int64(((digest ^ (digest >> _HALF)) * _MIX) >> _HALF) & (len(table) - 1)
    while table[bucket]:
        other = table[bucket] - 1
        i, j = begin, starts[other]
        if starts[other + 1] - j == end - begin:
            while i < end and words[i] == words[j]:
                i, j = i + 1, j + 1
        if i == end:
            list_id = other
            break
        bucket = (bucket + 1) & (len(table) - 1)
    table[bucket], starts[count + 1] = list_id + 1, end
    return list_id


@kernel
def label_rows(rows: Words, table: Any, words: Words, starts: Ints, labels: Slots) -> None:
    """Number the distinct rows in order of appearance. `words` and `starts` are scratch space."""
    count, width = 0, rows.shape[1]
    starts[0] = 0
    for row in range(len(rows)):
        for column in range(width):
            words[count * width + column] = rows[row, column]
        label = _intern(table, words, starts, count, (count + 1) * width)
        labels[row] = label
        count += label == count


@kernel
def select_columns(table: Floats, labels: Slots, zero: float, one: float) -> tuple[bool, Floats]:
    """Return whether the table agrees with its columns' labels, and a column for each label >= 2.

    Labels must first appear in ascending order, as `label_rows` gives them.
    """
    label_count = 2
    for label in labels:
        label_count = max(label_count, label + 1)
    columns, agrees = np.empty((len(table), label_count - 2)), True
    for row in range(len(table)):
        count = 2
        for column, label in enumerate(labels):
            if label == count:
                columns[row, label - 2] = table[row, column]
                count += 1
            expected = zero if label == ZERO else one if label == ONE else columns[row, label - 2]
            agrees &= table[row, column] == expected
    return agrees, columns


@kernel
def intern_sums(
    a: Slots, b: Slots, first: int, table: Any, terms: Words, starts: Ints, out: Slots
) -> int:
    """Give each distinct sum of a contraction a slot from `first` on, and return their count.

    `a` and `b` have the shape (batch, free, summed). `out` starts as ZERO.
    """
    count, offset = 0, 0
    starts[0] = 0
    nonzero = np.empty(a.shape[2], np.uint32)
    for batch in range(a.shape[0]):
        for row in range(a.shape[1]):
            nonzero_count = 0
            for k in range(a.shape[2]):
                nonzero[nonzero_count] = k
                nonzero_count += a[batch, row, k] != ZERO
            for column in range(b.shape[1] if nonzero_count else 0):
                begin = end = starts[count]
                for i in range(nonzero_count):
                    x, y = a[batch, row, nonzero[i]], b[batch, column, nonzero[i]]
                    terms[end] = np.uint64(max(x, y)) << _HALF | np.uint64(min(x, y))
                    end += y != ZERO
                if end == begin + 1 and terms[begin] & _LOW == np.uint64(ONE):
                    out[offset + column] = terms[begin] >> _HALF
                elif end > begin:
                    sum_id = _intern(table, terms, starts, count, end)
                    out[offset + column] = first + sum_id
                    count += sum_id == count
            offset += b.shape[1]
    return count


@kernel
def mark_live(live: Flags, first: int, starts: Ints, terms: Words) -> None:
    """Mark the operands of a step's live sums, whose slots start at `first`, as live."""
    for sum_id in range(len(starts) - 1):
        if live[first + sum_id]:
            for i in range(starts[sum_id], starts[sum_id + 1]):
                live[terms[i] & _LOW] = live[terms[i] >> _HALF] = True


@kernel
def renumber_terms(sums: Ints, starts: Ints, terms: Words, slots: Slots, out: Words) -> None:
    """Concatenate the terms of `sums` in `out`, with each slot mapped through `slots`."""
    end = 0
    for sum_id in sums:
        for i in range(starts[sum_id], starts[sum_id + 1]):
            x, y = slots[terms[i] >> _HALF], slots[terms[i] & _LOW]
            out[end] = np.uint64(x) << _HALF | np.uint64(y)
            end += 1
