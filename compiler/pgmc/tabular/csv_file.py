"""Reads a delimited text file as batches of pyarrow text columns.

pyarrow parses each block of plain rows. It accepts malformed quotes and does not count lines, so
any other block is first split by `Dialect.iter_records`, which defines the syntax.
"""

import csv
import gzip
import io
import re
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple, Self
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from pgmc.tabular.cells import PADDING, parse_float, unescape_formula
from pgmc.tabular.dialect import (
    DELIMITERS,
    MAX_RECORD_LENGTH,
    WHITESPACE,
    Dialect,
    Record,
    TableError,
    detect_header,
    detect_headerless,
)
from pgmc.tabular.totals import check_totals
from pgmc_engine.inputs.frames import read_arrow_numbers
from pgmc_runtime.arrays import Ints
from pgmc_runtime.errors import pluralize

GZIP_MAGIC = b"\x1f\x8b"
HEAD_LINE_COUNT = 100  # lines from which the dialect is detected
_TAIL_ROW_COUNT = 1000
_MAX_SMALL_ROW_COUNT = 5000  # beyond it, a total is far larger than the cells above it
BLOCK_LENGTH = 1 << 22  # characters that are parsed at a time


class RecordBatch(NamedTuple):
    """Consecutive rows of a file. The columns of `table` are named by their indices."""

    table: Any
    records: Ints  # the line number of each row in a text file, or else its index
    progress: float  # the fraction of the file that has been read
    is_empty: NDArray[np.bool_] | None = None  # in a text file, the row has no value
    is_blank: NDArray[np.bool_] | None = None  # ... and no delimiter or quotes either


class CsvFile:
    """A delimited text file. Call `find_header` or `assume_columns`, and then `iter_batches`.

    Args:
        source: The path of a plain or gzipped file, or the content of a plain one.
        label: The file's name in messages.
        encoding: The name of a codec; None is UTF-8.

    Attributes:
        header: The dialect, and the lines of the header.
        names: The column names, without padding and escapes.
        checks_header: Whether a row that repeats the header is reported.
        checks_totals: Whether a row of totals is reported. The first full pass clears it.
        has_escapes: Whether `clean_cell` removes formula escapes.

    Raises:
        TableError: The file is malformed, ambiguous or in another encoding. So do all methods.
    """

    checks_header = checks_totals = has_escapes = True
    _rejects_nul = False

    def __init__(self, source: Path | bytes, label: str, encoding: str | None = None) -> None:
        self.source, self.label, self.encoding = source, label, encoding
        with self._open_text() as (stream, _):
            self.head = list(islice(self._iter_lines(stream), HEAD_LINE_COUNT))
        self.head[:1] = [line.removeprefix("\ufeff") for line in self.head[:1]]

    def find_header(
        self,
        is_expected: Callable[[str], bool] = lambda name: False,
        delimiters: Sequence[str] = DELIMITERS,
    ) -> Self:
        """Detect the dialect and the header (see `detect_header`), and return this file."""
        self._reject_nul("".join(self.head), 1)
        if self.head and self.head[0].startswith("```"):
            raise TableError(
                "this is a Markdown fence, not a header", f"{self.label}:1", "remove it"
            )
        is_known = cache(lambda name: is_expected(self.clean_cell(name)))
        self.header = detect_header(self.head, self.label, delimiters, is_known)
        self.names = [self.clean_cell(name) for name in self.header.names]
        # pandas labels columns 0, 1, ..., which is also a possible row.
        self.checks_header = None in map(parse_float, filter(None, self.names))
        return self

    def assume_columns(self, names: Sequence[str], dialect: Dialect | None = None) -> Self:
        """Name the columns of a file without a header, and return this file."""
        self._reject_nul("".join(self.head), 1)
        self.header, self.names = detect_headerless(self.head, self.label, names), list(names)
        self.header = self.header._replace(dialect=dialect or self.header.dialect)
        self.has_escapes = self.header.dialect.is_quoted or self.header.line > 0
        self.checks_header = False
        return self

    @property
    def types(self) -> list[Any]:
        """The pyarrow type of each column."""
        return [pa.string()] * len(self.names)

    def clean_cell(self, text: str) -> str:
        """Return a cell in NFC form, without its padding and its formula escape."""
        text = normalize("NFC", text.strip(PADDING))
        return unescape_formula(text) if self.has_escapes and text[:1] == "'" else text

    @contextmanager
    def _open_bytes(self) -> Iterator[tuple[Any, Callable[[], float]]]:
        """Yield the decompressed stream, and a function for the fraction that has been read."""
        if isinstance(self.source, bytes):
            yield io.BytesIO(self.source), lambda: 1.0
            return
        size = self.source.stat().st_size or 1
        try:
            with self.source.open("rb") as raw:
                stream = gzip.open(raw) if raw.peek(2)[:2] == GZIP_MAGIC else raw  # noqa: SIM115
                yield stream, lambda: raw.tell() / size
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise TableError(f"{self.label} is a damaged gzip file: {error}") from None

    @contextmanager
    def _open_text(self) -> Iterator[tuple[IO[str], Callable[[], float]]]:
        with self._open_bytes() as (stream, get_progress):
            try:
                text = io.TextIOWrapper(stream, self.encoding or "utf-8", newline="")
            except LookupError:
                raise TableError(f"unknown text encoding {self.encoding!r}") from None
            with text:
                try:
                    yield text, get_progress
                except UnicodeError as error:
                    # The decoder's input ends at the stream's position.
                    unread = len(getattr(error, "object", b"")) - getattr(error, "start", 0)
                    offset, _ = stream.tell() - unread, stream.seek(0)
                    line = 1 + sum(end <= offset for end in accumulate(map(len, stream)))
                    raise self._make_encoding_error(line) from None

    def _make_encoding_error(self, line: int) -> TableError:
        hint = 'name its encoding, as in --encoding cp1252 (encoding="cp1252"), or save it as UTF-8'
        reason = f"this is not {self.encoding or 'UTF-8'} text"
        return TableError(reason, f"{self.label}:{line}", hint)

    def _reject_nul(self, text: str, first_line: int) -> None:
        """NUL shows UTF-16 or a damaged file. After the first call, every block is checked."""
        self._rejects_nul = True
        if (offset := text.find("\0")) >= 0:
            raise self._make_encoding_error(first_line + text.count("\n", 0, offset))

    def _iter_lines(self, stream: IO[str]) -> Iterator[str]:
        while line := stream.readline(MAX_RECORD_LENGTH):
            if len(line) == MAX_RECORD_LENGTH:
                raise TableError(f"a line has over {MAX_RECORD_LENGTH:,} characters", self.label)
            yield line

    def iter_batches(self, dictionary_columns: Collection[int] = ()) -> Iterator[RecordBatch]:
        """Yield the rows below the header. A blank line above the last row is an empty row.

        Args:
            dictionary_columns: Indices of the columns to dictionary-encode.
        """
        if self.header.is_below_title and self.checks_totals:
            message = f"{self.label}:{self.header.line}: the lines above this header are skipped"
            warnings.warn(message, stacklevel=1)
        dictionary = pa.dictionary(pa.int32(), pa.string())
        indices = range(len(self.names))
        types = {str(i): dictionary if i in dictionary_columns else pa.string() for i in indices}
        tail: Any = None  # the arguments of `_check_totals`
        for index, batch in enumerate(self._read_blocks(types)):
            if batch.is_empty is not None and len(rows := np.flatnonzero(~batch.is_empty)):
                last_rows = batch.table[: rows[-1] + 1][-_TAIL_ROW_COUNT:]
                tail = last_rows, batch.records[rows[-1]], None if index else batch.table
            if tail and batch.progress > 1:  # before the caller rejects the row for another reason
                self._check_totals(*tail)
            yield batch._replace(progress=min(batch.progress, 1))
        if tail:
            self._check_totals(*tail)

    def iter_column(self, index: int) -> Iterator[RecordBatch]:
        """Yield the same rows as `iter_batches` with one column, and without its checks."""
        return self._read_blocks({str(index): pa.string()})

    def _check_totals(self, tail: Any, line: int, whole_table: Any) -> None:
        def read_column(index: int) -> Iterable[Any]:
            if whole_table is not None:
                return [whole_table[index]]
            return (batch.table[0] for batch in self.iter_column(index))

        if self.checks_totals:
            self.checks_totals, location = False, f"{self.label}:{line}"
            is_small = whole_table is not None and len(whole_table) <= _MAX_SMALL_ROW_COUNT
            check_totals(tail, read_column, is_small, self.header.dialect.delimiter, location)

    def _read_blocks(self, types: dict[str, Any]) -> Iterator[RecordBatch]:
        """Yield the columns in `types`. The progress of a batch that ends the file is infinite."""
        has_tabs = self.header.dialect.delimiter == "\t" and len(self.names) > 1
        spaces = " \r\n" if has_tabs else " \t\r\n"
        with self._open_text() as (stream, get_progress):
            lines, line = self._iter_lines(stream), self.header.last_line + 1
            deque(islice(lines, self.header.last_line), 0)
            start = next(lines, "").removeprefix("\ufeff" * (line == 1))
            while start:
                parts = [start, stream.read(BLOCK_LENGTH), next(lines, "")]
                for extra in lines:  # a block does not end in a blank line
                    parts.append(extra)
                    if extra.strip(spaces):
                        text = "".join(parts)
                        break
                else:
                    end = len((text := "".join(parts)).rstrip(spaces))
                    text = text[:end] + re.split("[\r\n]", text[end:], maxsplit=1)[0] * (end > 0)
                del parts
                if self._rejects_nul:
                    self._reject_nul(text, line)
                batch = self._parse_plain_block(text, line, types) if text else None
                if batch is not None:
                    line += len(batch.records)
                elif text:
                    records = self._split_block(text, line, lines)
                    line = records[-1].last_line + 1
                    batch = self._parse_records(records, types)
                start = next(lines, "")
                if batch is not None:
                    self._check_repeated_header(batch)
                    text = ""
                    yield batch._replace(progress=get_progress() if start else np.inf)

    def _parse_plain_block(self, text: str, line: int, types: dict[str, Any]) -> RecordBatch | None:
        """Return None unless each line of `text` is one well-formed row, or empty."""
        dialect, content = self.header.dialect, text.encode()
        if dialect.delimiter == WHITESPACE or (
            dialect.is_quoted and not _has_plain_quotes(content, dialect)
        ):
            return None
        try:
            table = self._parse(content, dialect, types)
        except pa.ArrowInvalid:
            return None
        is_newline = np.frombuffer(content, np.uint8)[:-1] == ord("\n")
        if len(table) != 1 + np.count_nonzero(is_newline):
            return None
        is_blank = (is_empty := _find_empty_rows(table)).copy()
        if len(rows := np.flatnonzero(is_empty)):
            offsets = np.concatenate([[0], np.flatnonzero(is_newline) + 1, [len(content)]])
            spans = map(slice, offsets[rows].tolist(), offsets[rows + 1].tolist())
            spaces = b" \t\r\n".replace(dialect.delimiter.encode(), b"")
            is_blank[rows] = [not content[span].strip(spaces) for span in spans]
        return RecordBatch(table, np.arange(line, line + len(table)), 0, is_empty, is_blank)

    def _split_block(self, text: str, line: int, next_lines: Iterator[str]) -> list[Record]:
        """Split `text`, and as many of `next_lines` as its last record needs."""
        lines, records = io.StringIO(text, newline="").readlines(), []
        for record in self.header.dialect.iter_records(chain(lines, next_lines), self.label, line):
            records.append(record)
            if record.last_line >= line + len(lines) - 1:
                break
        return records

    def _parse_records(self, records: list[Record], types: dict[str, Any]) -> RecordBatch | None:
        width, (delimiter, is_quoted) = len(self.names), self.header.dialect
        for line, _, cells in records:
            if len(cells) != width and "".join(cells).strip():
                hint = f"a cell that contains {delimiter[0]!r} needs double quotes"
                reason = f"expected {pluralize(width, 'column')}, found {len(cells)}"
                raise TableError(
                    reason, f"{self.label}:{line}", hint * (is_quoted and len(cells) > width)
                )
        is_blank = np.array([len(record.cells) != width for record in records])
        rows = (record.cells if len(record.cells) == width else [""] * width for record in records)
        table = self._parse(format_rows(rows), Dialect(), types)
        lines = np.array([record.line for record in records])
        return RecordBatch(table, lines, 0, _find_empty_rows(table), is_blank)

    def _parse(self, content: bytes, dialect: Dialect, types: dict[str, Any]) -> Any:
        names = list(map(str, range(len(self.names))))
        return read_csv(
            pa.BufferReader(content),
            ReadOptions(use_threads=False, block_size=len(content) + 1, column_names=names),
            ParseOptions(
                delimiter=dialect.delimiter,
                quote_char=dialect.is_quoted and '"',
                newlines_in_values=dialect.is_quoted,
                ignore_empty_lines=False,
            ),
            ConvertOptions(column_types=types, include_columns=list(types), check_utf8=False),
        )

    def _check_repeated_header(self, batch: RecordBatch) -> None:
        """Concatenated files repeat their header. In a single column, it may also be a value."""
        if not self.checks_header or batch.table.num_columns < len(self.names):
            return
        is_header = np.ones(len(batch.records), bool)
        for name, column in zip(self.header.names, batch.table.columns):
            is_header &= _match_cells(column, name.strip(PADDING + '"'), PADDING + '\ufeff"')
            if not is_header.any():
                return
        self.checks_header, location = False, f"{self.label}:{batch.records[is_header.argmax()]}"
        if len(self.names) > 1:
            raise TableError("this row repeats the header", location, "remove it")
        warnings.warn(f"{location}: this row repeats the header, but is read as data", stacklevel=1)


def format_rows(rows: Iterable[Iterable[str]]) -> bytes:
    """Return `rows` as UTF-8 CSV in which every cell is quoted."""
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


def _has_plain_quotes(content: bytes, dialect: Dialect) -> bool:
    """Whether the quotation marks pair up, and each pair encloses a whole cell."""
    if b'"' not in content:
        return True
    array = np.frombuffer(content, np.uint8)
    is_boundary = np.zeros(256, bool)
    is_boundary[list(f'{dialect.delimiter}"\r\n'.encode())] = True
    quotes = np.flatnonzero(array == ord('"'))
    before, after = (
        array.take(quotes[::2] - 1, mode="clip"),
        array.take(quotes[1::2] + 1, mode="clip"),
    )
    return len(quotes) % 2 == 0 and bool(is_boundary[before].all() and is_boundary[after].all())


def _match_cells(column: Any, text: str, padding: str) -> NDArray[np.bool_]:
    """Return whether each cell is `text`, apart from `padding`. `pc.equal` would import pandas."""
    array = column.chunk(0)  # a table is parsed as one block
    values = pc.utf8_trim(getattr(array, "dictionary", array), padding)
    is_match: NDArray[np.bool_] = read_arrow_numbers(pc.binary_length(values)) == len(text.encode())
    if text and is_match.any():
        is_match &= read_arrow_numbers(pc.starts_with(values, text))
    return is_match[read_arrow_numbers(array.indices)] if hasattr(array, "indices") else is_match


def _find_empty_rows(table: Any) -> NDArray[np.bool_]:
    is_empty = np.ones(len(table), bool)
    for column in table.columns:
        is_empty &= _match_cells(column, "", PADDING + "\r\n")
        if not is_empty.any():
            break
    return is_empty
