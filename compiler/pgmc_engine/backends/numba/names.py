"""A hash table of feature names that stays in the CPU cache: twice as fast as a large dict."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmc_engine.backends.numba.jit import kernel
from pgmc_runtime.arrays import Ints

type _Bytes = NDArray[np.uint8]
_MIX, _SHIFT = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)


def find_indices(encoder: Any, rows: Iterable[Any], count: int) -> Ints | None:
    """Return `NameTable.find_indices` among the states of a `StateEncoder`, which caches it."""
    if "name_table" not in vars(encoder):
        encoder.name_table = NameTable(encoder.states)
    table: NameTable = encoder.name_table
    return table.find_indices(rows, count)


class NameTable:
    """Maps each of `keys` to its index."""

    def __init__(self, keys: Sequence[Any]) -> None:
        self._keys = _encode_names([keys], len(keys))
        self._slots = np.full(1 << (3 * len(keys)).bit_length(), -1, np.int32)
        if self._keys:
            _insert_hashes(self._keys[2], self._slots)

    def find_indices(self, rows: Iterable[Any], count: int) -> Ints | None:
        """Return the index of each of the rows' `count` names, or -1; None unless all are text."""
        if not self._keys or not (encoded := _encode_names(rows, count)):
            return None
        indices = np.empty(count, np.intp)
        _find_names(self._keys, self._slots, encoded, indices)
        return indices


def _encode_names(rows: Iterable[Any], count: int) -> tuple[_Bytes, Ints, Ints] | None:
    """Return the names' zero-terminated bytes, their offsets, and their hashes."""
    try:  # row by row, so that each name is fetched from memory once
        joined = "\0".join([*map("\0".join, filter(len, rows)), ""])
    except TypeError:
        return None
    text = np.frombuffer(joined.encode(errors="surrogatepass"), np.uint8)
    if len(text) - np.count_nonzero(text) != count:
        return None
    starts, hashes = np.zeros(count + 1, np.int64), np.empty(count, np.int64)
    _hash_names(text, starts, hashes)
    return text, starts, hashes


@kernel
def _hash_names(text: _Bytes, starts: Ints, hashes: Ints) -> None:
    """There is no branch at the end of a name, because it would be mispredicted."""
    index = digest = np.uint64(0)
    for offset in range(len(text)):
        inside = np.uint64(text[offset] != 0)
        digest = digest * np.uint64(257) + text[offset]
        hashes[index] = digest * _MIX >> _SHIFT
        starts[index + np.uint64(1)] = offset + 1
        index += np.uint64(1) - inside
        digest &= np.uint64(0) - inside


@kernel
def _insert_hashes(hashes: Ints, slots: NDArray[np.int32]) -> None:
    mask = len(slots) - 1
    for index in range(len(hashes)):
        slot = hashes[index] & mask
        while slots[slot] >= 0:
            slot = (slot + 1) & mask
        slots[slot] = index


@kernel
def _find_names(table: Any, slots: NDArray[np.int32], names: Any, indices: Ints) -> None:
    keys, key_starts, key_hashes = table
    text, starts, hashes = names
    mask = len(slots) - 1
    for index in range(len(indices)):  # a separate loop, so that these reads overlap
        indices[index] = slots[hashes[index] & mask]
    for index in range(len(indices)):
        slot, other = hashes[index] & mask, indices[index]
        while other >= 0:
            if key_hashes[other] == hashes[index]:
                i, j = np.uint64(starts[index]), np.uint64(key_starts[other])
                while text[i] == keys[j] and text[i]:
                    i, j = i + np.uint64(1), j + np.uint64(1)
                if text[i] == keys[j]:
                    break
            slot = (slot + 1) & mask
            other = slots[slot]
        indices[index] = other
