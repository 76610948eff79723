"""Reads a Parquet file, or a directory of them, in batches."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet
lazy from pyarrow import dataset

from pgmc.tabular.csv_file import RecordBatch
from pgmc_runtime import BadEvidence
from pgmc_runtime.errors import format_list

_BATCH_CELL_COUNT = 3 << 18


class ParquetFile:
    """A file, or the files below a directory in natural order, with Hive partitions as columns.

    Attributes:
        index_names: The columns that store the index of a pandas frame.
        categorical_names: The columns whose dictionary is a list of declared categories.

    Raises:
        BadEvidence: A file is not valid Parquet, or its columns differ from those of the others.
    """

    def __init__(self, path: Path, label: str) -> None:
        self.path, self.label = path, label
        with self._report_errors():
            self._dataset = self._open_directory() if path.is_dir() else None
            self.schema = self._dataset.schema if self._dataset else self._open_file().schema_arrow
        self.names, self.types = self.schema.names, self.schema.types
        if len(set(self.names)) < len(self.names):
            raise BadEvidence(f"{label}: columns repeat among {format_list(self.names)}")
        index_columns = (self.schema.pandas_metadata or {}).get("index_columns", ())
        self.index_names = {name for name in index_columns if isinstance(name, str)}
        self.categorical_names = {
            field.name
            for field in self.schema
            if pa.types.is_dictionary(field.type)
            and b"_PL_CATEGORICAL2" not in (field.metadata or ())
        }

    @contextmanager
    def _report_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise BadEvidence(f"cannot read {self.label}: {error}") from None

    def _open_file(self, dictionary_names: list[str] | None = None) -> Any:
        return parquet.ParquetFile(
            self.path, read_dictionary=dictionary_names, pre_buffer=False, buffer_size=1 << 16
        )

    def _open_directory(self) -> Any:
        files = dataset.dataset(self.path, format="parquet").files
        if not files:
            raise BadEvidence(f"the directory {self.label} has no Parquet files")
        files.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
        parts = dataset.dataset(files, partitioning="hive", partition_base_dir=str(self.path))
        schemas = [fragment.physical_schema for fragment in parts.get_fragments()]
        for name, schema in zip(files, schemas):
            if set(schema.names) != set(schemas[0].names):
                raise BadEvidence(f"{name} and {files[0]} have different columns")
        schema = pa.unify_schemas([parts.schema, *schemas], promote_options="permissive")
        return dataset.dataset(
            files, schema, partitioning="hive", partition_base_dir=str(self.path)
        )

    def iter_batches(
        self, indices: Collection[int], dictionary_columns: Collection[int] = ()
    ) -> Iterator[RecordBatch]:
        """Yield the columns at `indices`. `dictionary_columns` may be dictionary-encoded."""
        fields = [self.schema.field(index) for index in indices]
        names, first = [field.name for field in fields], 0
        if any(
            (f.metadata or {}).get(b"ARROW:extension:name", b"").startswith(b"pandas.")
            for f in fields
        ):
            self._register_pandas_types()
        batch_size = max(_BATCH_CELL_COUNT // max(len(names), 8), 64)
        with self._report_errors():
            if self._dataset:
                row_count = self._dataset.count_rows()
                batches = self._dataset.to_batches(
                    columns=names, batch_size=batch_size, use_threads=False, fragment_readahead=1
                )
            else:
                encoded = map(self.schema.field, dictionary_columns)
                file = self._open_file([f.name for f in encoded if str(f.type).endswith("string")])
                row_count = file.metadata.num_rows
                batches = file.iter_batches(batch_size, columns=names, use_threads=False)
            for batch in filter(len, batches):
                table = (
                    pa.Table.from_batches([batch])
                    .select(names)
                    .rename_columns([*map(str, indices)])
                )
                yield RecordBatch(
                    table, np.arange(first, first := first + len(batch)), first / row_count
                )

    def iter_column(self, index: int) -> Iterator[RecordBatch]:
        """Yield one column."""
        return self.iter_batches([index])

    def _register_pandas_types(self) -> None:
        """Without them, a period would be read as its ordinal and an interval as a struct."""
        try:
            import pandas
        except ImportError:
            raise BadEvidence(f"{self.label} has periods or intervals, which need pandas") from None
        pa.array(pandas.interval_range(0, 1).array)  # the first conversion registers both types
        self._dataset = self._dataset and self._open_directory()
