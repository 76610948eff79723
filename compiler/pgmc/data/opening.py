"""Chooses the reader for a data file."""

import gzip
import re
import shutil
import sys
import zlib
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any

from pgmc.data.rows import DataOptions
from pgmc.files import create_temp_file
from pgmc.tabular.csv_file import GZIP_MAGIC, CsvFile, RecordBatch
from pgmc.tabular.dialect import DELIMITERS, Dialect, Header, Record
from pgmc_runtime import BadEvidence
lazy from pgmc.data.parquet import ParquetFile
lazy from pgmc.data.workbook import open_workbook

_NON_WORD = re.compile(r"#|\d+[-.]\d+$")  # the first cell of a CoNLL-U line
_PARQUET_MAGIC = b"PAR1"
_WORKBOOK_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_COMPRESSION_MAGICS = (b"BZh9", b"\xfd7zX", b"\x28\xb5\x2f\xfd")  # bzip2, xz and zstd


def open_file(path: Path, options: DataOptions, is_expected: Callable[[str], bool]) -> Any:
    """Return a `CsvFile` or a `ParquetFile`, by the first bytes; CoNLL-U is known by its suffix.

    Args:
        path: A file, a pipe, a directory of Parquet files, or "-" for standard input.
        options: Gives `columns`, `decimal` and `encoding`.
        is_expected: Whether a name is known to be that of a column.

    Raises:
        BadEvidence: The format is not supported, or the start of the file is malformed.
    """
    label, magic = "<stdin>" if str(path) == "-" else str(path), _PARQUET_MAGIC
    if str(path) == "-" or not (path.is_file() or path.is_dir()):  # a pipe can be read only once
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as pipe:
            path = _copy_stream(pipe)
    if path.is_file():
        try:
            with path.open("rb") as raw:
                stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == GZIP_MAGIC else raw
                if (magic := stream.peek(4)[:4]) in (
                    _PARQUET_MAGIC,
                    *_WORKBOOK_MAGICS,
                ) and stream is not raw:
                    path = _copy_stream(stream)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise BadEvidence(f"{label} is a damaged gzip file: {error}") from None
    name = label.lower().removesuffix(".gz")
    if magic in _WORKBOOK_MAGICS:
        return open_workbook(path, label, options.columns, is_expected)
    if magic in _COMPRESSION_MAGICS:
        raise BadEvidence(f"{label} is compressed, but not by gzip; unpack it first")
    if magic == _PARQUET_MAGIC and (path.is_dir() or not name.endswith((".csv", ".tsv"))):
        if options.columns:
            raise BadEvidence(f"{label} names its own columns, so it takes no --columns")
        return ParquetFile(path, label)
    if name.endswith(".conllu"):
        return ConlluFile(path, label, options)
    file = CsvFile(path, label, options.encoding)
    if options.columns:
        return file.assume_columns(options.columns)
    # In a file of one column, a decimal comma must not be taken for the default delimiter.
    delimiters = sorted(DELIMITERS, key=lambda delimiter: delimiter == options.decimal)
    return file.find_header(is_expected, delimiters)


def _copy_stream(stream: IO[bytes]) -> Path:
    path = create_temp_file()
    with path.open("wb") as file:
        shutil.copyfileobj(stream, file)
    return path


class ConlluFile(CsvFile):
    """The words of a CoNLL-U file, without comments, multiword ranges and empty nodes."""

    NAMES = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
    checks_header = checks_totals = has_escapes = False

    def __init__(self, path: Path, label: str, options: DataOptions) -> None:
        super().__init__(path, label, options.encoding)
        self.names = list(options.columns or self.NAMES)
        self.header = Header(Dialect("\t", is_quoted=False), self.names)

    def _parse_plain_block(self, text: str, line: int, types: dict[str, Any]) -> None:
        return None

    def _parse_records(self, records: list[Record], types: dict[str, Any]) -> RecordBatch | None:
        words = [r for r in records if not (r.cells and _NON_WORD.match(r.cells[0]))]
        for _, _, cells in words:  # "_" is a missing value, except as a word and its lemma
            first = 3 if cells[1:2] == ["_"] else 2
            cells[first:] = ["" if cell == "_" else cell for cell in cells[first:]]
        return super()._parse_records(words, types) if words else None
