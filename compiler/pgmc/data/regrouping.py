"""Sorts rows into groups on disk, for files whose sequences are interleaved."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import pyarrow as pa

from pgmc.data.arrow import from_numpy, make_table
from pgmc_engine.inputs.frames import read_arrow_numbers
from pgmc_runtime.arrays import Ints


def regroup_rows(parts: Iterable[tuple[Any, Ints, Ints]]) -> Iterator[tuple[Any, Ints]]:
    """Take (table, records, group of each row), and yield each group's table and records."""
    offsets_by_group: dict[int, list[int]] = defaultdict(list)
    with TemporaryFile() as file:
        for table, records, groups in parts:
            table = table.add_column(0, "", from_numpy(records))
            order = np.argsort(groups, kind="stable")
            distinct, starts = np.unique(groups[order], return_index=True)
            for group, rows in zip(distinct.tolist(), np.split(order, starts[1:])):
                offsets_by_group[group].append(file.tell())
                with pa.ipc.new_stream(file, table.schema) as stream:
                    stream.write_table(table.take(from_numpy(rows)))
        for group in sorted(offsets_by_group):
            tables = []
            for offset in offsets_by_group[group]:
                file.seek(offset)
                tables.append(pa.ipc.open_stream(file).read_all())
            table = pa.concat_tables(tables)
            yield table.remove_column(0), read_arrow_numbers(table[0])


def restore_order(
    parts: Iterable[tuple[Mapping[str, Any], Ints]], max_rows: int
) -> Iterator[dict[str, Any]]:
    """Take (columns, records), and yield the columns sorted by record, `max_rows` at a time."""
    tables = ((make_table(columns), records, records // max_rows) for columns, records in parts)
    for table, records in regroup_rows(tables):
        yield dict(zip(table.column_names, table.take(from_numpy(np.argsort(records))).columns))
