"""Writes a table a chunk at a time, as CSV, TSV or Parquet. A file is replaced atomically."""

import csv
import gzip
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from io import StringIO
from pathlib import Path
from typing import IO, Any
lazy import json

import numpy as np
lazy import pyarrow as pa
lazy from pyarrow import compute as pc
lazy from pyarrow.csv import WriteOptions, write_csv
lazy from pyarrow.parquet import ParquetWriter

from pgmc.files import replace_atomically
from pgmc.tabular.cells import FORMULA_PATTERN, NUMBER_PATTERN, escape_formula
from pgmc_runtime.columns import is_missing, list_cells
from pgmc_runtime.states import list_spellings
lazy from pgmc.data.arrow import from_numpy, make_table, to_arrow

type Columns = Mapping[str, Any]
type Write = Callable[[Columns], None]

_DELIMITERS = {"": ",", ".csv": ",", ".txt": ",", ".tsv": "\t"}
_PARQUET_SUFFIXES = (".parquet", ".pq")
_CASTABLE_TYPES = ("string", "bool", "int", "uint", "float", "double", "decimal", "date", "time")
_BLOCK_CELL_COUNT = 1 << 19  # cells that are formatted at a time
_MIN_ARROW_ROWS = 2000  # fewer do not repay the import of pyarrow


def get_table_suffix(path: Path) -> str:
    """Return the suffix that names the format of an output table, or raise `ValueError`."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in (*_DELIMITERS, *_PARQUET_SUFFIXES):
        raise ValueError(f"cannot write {path}: end its name in .csv, .tsv or .parquet, or add .gz")
    return suffix


@contextmanager
def open_table_writer(path: Path | None, escape: bool = True) -> Iterator[Write]:
    """Yield a function that appends columns of rows.

    Args:
        path: The output file, or None for CSV on standard output.
        escape: Whether text that a spreadsheet would evaluate gets a leading apostrophe.
    """
    if path is None:
        sys.stdout.flush()
        yield _TextWriter(sys.stdout.buffer, ",", escape).write
        return
    suffix = get_table_suffix(path)
    with ExitStack() as stack:
        file: Any = stack.enter_context(stack.enter_context(replace_atomically(path)).open("wb"))
        if path.suffix.lower() == ".gz":
            file = stack.enter_context(gzip.GzipFile("", "wb", 1, file, mtime=0))
        if suffix in _PARQUET_SUFFIXES:
            yield _make_parquet_writer(file, stack)
        else:
            yield _TextWriter(file, _DELIMITERS[suffix], escape).write


class _TextWriter:
    def __init__(self, file: IO[bytes], delimiter: str, escape: bool) -> None:
        self._file, self._delimiter, self._escape = file, delimiter, escape
        self._has_header = False

    def write(self, columns: Columns) -> None:
        if not self._has_header:
            self._write_rows([self._escape_cells(list(columns))])
            self._has_header = True
        row_count = max(map(len, columns.values()), default=0)
        # The `csv` module formats a short numpy array, and pyarrow formats numbers as it writes.
        kinds = "biufOU" if row_count < _MIN_ARROW_ROWS else "iuf"
        arrays = [c if _has_kind(c, kinds) else self._format_array(c) for c in columns.values()]
        step = _BLOCK_CELL_COUNT // (len(columns) + 1) + 16
        for start in range(0, row_count, step):
            block = [array[start : start + step] for array in arrays]
            # An only cell that is empty needs its quotes.
            if row_count < _MIN_ARROW_ROWS or len(block) == 1 or not self._write_unquoted(block):
                self._write_rows(zip(*map(self._list_cells, block)))

    def _list_cells(self, array: Any) -> Any:
        is_formatted = not isinstance(array, np.ndarray)
        return array.to_pylist() if is_formatted else self._escape_cells(array.tolist())

    def _escape_cells(self, cells: list[Any]) -> list[Any]:
        if not self._escape or str not in set(map(type, cells)):
            return cells
        return [escape_formula(cell) if isinstance(cell, str) else cell for cell in cells]

    def _format_array(self, column: Any) -> Any:
        """Return a column as a pyarrow array of escaped text."""
        array = to_arrow(column)
        array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
        if (type_name := str(array.type)).startswith(_CASTABLE_TYPES):
            texts = array.cast(pa.string())
        else:
            texts = from_numpy(np.array(list(map(_format_cell, list_cells(array))), object))
        if type_name == "bool":
            return pc.ascii_capitalize(texts)
        if type_name.startswith("time"):  # the zeros depend on the source's unit
            return pc.replace_substring_regex(texts, r"\.0+($|[Z+-])", r"\1")
        is_formula = pc.match_substring_regex(texts, FORMULA_PATTERN)
        if not self._escape or pa.types.is_floating(array.type) or not pc.any(is_formula).as_py():
            return texts
        is_formula = pc.and_not(is_formula, pc.match_substring_regex(texts, NUMBER_PATTERN))
        return pc.if_else(is_formula, pc.utf8_replace_slice(texts, 0, 0, "'"), texts)

    def _write_rows(self, rows: Iterable[Iterable[Any]]) -> None:
        text = StringIO()
        csv.writer(text, delimiter=self._delimiter, lineterminator="\n").writerows(rows)
        self._file.write(text.getvalue().encode())

    def _write_unquoted(self, arrays: list[Any]) -> bool:
        """Write with pyarrow unless a cell needs quotes: it is faster, but quotes all or none."""
        options = WriteOptions(
            include_header=False, delimiter=self._delimiter, quoting_style="none"
        )
        with suppress(pa.ArrowInvalid):
            table = make_table({str(index): array for index, array in enumerate(arrays)})
            write_csv(table, text := pa.BufferOutputStream(), options)
            self._file.write(text.getvalue())
            return True
        return False


def _has_kind(column: Any, kinds: str) -> bool:
    return isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in kinds


def _format_cell(cell: Any) -> str | None:
    if isinstance(cell, list | dict):
        return json.dumps(cell, default=str, ensure_ascii=False)
    if isinstance(cell, bytes):
        with suppress(UnicodeError):
            return cell.decode()
    return None if is_missing(cell) else list_spellings(cell)[0]


def _make_parquet_writer(file: IO[bytes], stack: ExitStack) -> Write:
    writer = None

    def write(columns: Columns) -> None:
        nonlocal writer
        table = make_table(columns)
        writer = writer or stack.enter_context(ParquetWriter(file, table.schema))
        writer.write_table(table.cast(writer.schema))

    return write
