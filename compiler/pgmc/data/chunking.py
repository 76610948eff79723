"""Cuts the rows of a file into chunks in which each sequence is whole."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pgmc.data.regrouping import regroup_rows
from pgmc_engine.inputs.grouping import factorize_keys
from pgmc_runtime.arrays import Ints


class Rows(NamedTuple):
    """Records that hold data. The fields are those of a `RecordBatch`, and `is_start`."""

    table: Any
    records: Ints
    progress: float
    is_start: NDArray[np.bool_]  # for each row: no sequence continues into it

    def select(self, start: int, stop: int) -> Rows:
        """Return a range of the rows."""
        rows = slice(start, stop)
        return Rows(self.table[rows], self.records[rows], self.progress, self.is_start[rows])


class Spans(NamedTuple):
    """The shortest ranges of records that hold whole sequences."""

    starts: Ints  # the first record of each, and then the end of the last
    max_interleaved_length: int  # among those that hold several sequences


def find_spans(key_batches: Iterable[tuple[Any, Ints]]) -> Spans:
    """Return the spans of a file, from the (sequence keys, records) of each batch."""
    extents, end = [np.zeros((3, 0), np.int64)], 0
    for column, records in key_batches:
        keys, indices = factorize_keys(column)
        hashes = np.fromiter(map(hash, keys), np.int64, len(keys))  # a collision merges two spans
        extents.append(np.vstack([hashes, _reduce_extents(indices, len(keys), records, records)]))
        end = int(records[-1]) + 1
    hashes, firsts, lasts = np.concatenate(extents, axis=1)
    distinct, indices = np.unique(hashes, return_inverse=True)
    firsts, lasts = _reduce_extents(indices, len(distinct), firsts, lasts)
    firsts, lasts = firsts[order := np.argsort(firsts)], lasts[order]
    is_start = np.append(-1, np.maximum.accumulate(lasts))[:-1] < firsts
    is_interleaved = np.diff(np.flatnonzero(is_start), append=len(is_start)) > 1
    starts = np.append(firsts[is_start], end)
    return Spans(starts, int(np.diff(starts)[is_interleaved].max(initial=0)))


def _reduce_extents(indices: Ints, key_count: int, firsts: Ints, lasts: Ints) -> Ints:
    """Return each key's minimum of `firsts` and maximum of `lasts`, shape (2, key_count)."""
    extents = np.full((2, key_count + 1), [[np.iinfo(np.int64).max], [-1]])  # the last is for nulls
    np.minimum.at(extents[0], indices, firsts)
    np.maximum.at(extents[1], indices, lasts)
    return extents[:, :-1]


def split_rows(parts: Iterable[Rows], max_rows: int) -> Iterator[Rows]:
    """Yield the same rows, at most `max_rows` at a time."""
    previous = 0.0
    for rows in parts:
        count = max(len(rows.records), 1)
        for start in range(0, count, max_rows):
            progress = previous + (rows.progress - previous) * min((start + max_rows) / count, 1)
            yield rows.select(start, start + max_rows)._replace(progress=progress)
        previous = rows.progress


def cut_at_starts(parts: Iterable[Rows]) -> Iterator[Rows]:
    """Yield the same rows, cut only where no sequence continues."""
    pending: list[Rows] = []
    for rows in parts:
        if len(starts := np.flatnonzero(rows.is_start)) and (pending or starts[-1]):
            yield _concatenate_rows([*pending, rows.select(0, starts[-1])])
            pending, rows = [], rows.select(starts[-1], len(rows.records))
        pending.append(rows)
    yield _concatenate_rows(pending)


def _concatenate_rows(parts: list[Rows]) -> Rows:
    tables, records, progress, is_start = zip(*parts)
    table = pa.concat_tables(tables)
    return Rows(table, np.concatenate(records), progress[-1], np.concatenate(is_start))


def group_by_hash(
    parts: Iterable[Rows], get_keys: Callable[[Any], Any], record_count: int, max_rows: int
) -> Iterator[Rows]:
    """Yield about `max_rows` rows at a time, grouped by the hash of `get_keys(table)`."""

    def assign_groups(rows: Rows) -> tuple[Any, Ints, Ints]:
        keys, indices = factorize_keys(get_keys(rows.table))
        hashes = np.array([*(zlib.crc32(str(key).encode()) for key in keys), 0])
        return rows.table, rows.records, hashes[indices] % (record_count // max_rows + 1)

    done = 0
    for table, records in regroup_rows(map(assign_groups, parts)):
        done += len(records)
        yield Rows(table, records, done / record_count, np.zeros(len(records), bool))
