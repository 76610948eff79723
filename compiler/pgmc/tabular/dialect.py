"""Splits delimited text into records, and detects its delimiter and its header.

The standard `csv` reader is not used, since its limit on a cell's length is process-wide state.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from pgmc.tabular.cells import fold_name
from pgmc_runtime import BadEvidence

MAX_RECORD_LENGTH = 1 << 24  # characters
WHITESPACE = " \t"  # as a delimiter: any run of these characters
DELIMITERS = (",", "\t", ";", "|", " ", WHITESPACE)

_QUOTED_TEXT = re.compile(r'((?:[^"]++|"")*+)"')
_SEP_LINE = re.compile(r'"?sep=([,;|\t ])"?[,;]*\r?\n?')  # Excel's declaration of the delimiter
_OPEN_BRACKET = re.compile(r"\w\[[^]]*$")


class TableError(BadEvidence):
    """A file that is not a well-formed, unambiguous table. `hint` is the remedy, if known."""

    def __init__(self, reason: str, location: str = "", hint: str = "") -> None:
        super().__init__(reason)
        self.hint = hint
        self.locate(location, hint and f"\n  hint: {hint}")


class Record(NamedTuple):
    """One row of text. A blank line has no cells."""

    line: int
    last_line: int
    cells: list[str]


class Dialect(NamedTuple):
    """How cells are separated and quoted."""

    delimiter: str = ","
    is_quoted: bool = True  # in a token file, a quotation mark is an ordinary token

    def iter_records(
        self, lines: Iterable[str], label: str, first_line: int = 1
    ) -> Iterator[Record]:
        """Split `lines` of the file `label`. Spaces around an unquoted cell are kept.

        Raises:
            TableError: A quoted cell is not closed.
        """
        numbered = enumerate(lines, first_line)
        is_aligned = self.delimiter == WHITESPACE
        for number, line in numbered:
            if self.is_quoted and '"' in line:
                yield self._split_quoted(
                    line.lstrip(WHITESPACE * is_aligned), number, numbered, label
                )
            elif not line.strip(" \t\r\n".replace(self.delimiter * (self.delimiter == "\t"), "")):
                yield Record(number, number, [])
            elif is_aligned:
                yield Record(number, number, re.findall(r"[^ \t\r\n]+", line))
            else:
                yield Record(number, number, line.rstrip("\r\n").split(self.delimiter))

    def _split_quoted(
        self, line: str, first: int, lines: Iterator[tuple[int, str]], label: str
    ) -> Record:
        delimiter, is_aligned = re.escape(self.delimiter), self.delimiter == WHITESPACE
        padding = "" if " " in self.delimiter else " *"
        end = r"(?:[ \t]*[\r\n]*\Z|([ \t]+))" if is_aligned else rf"(?:({delimiter})|[\r\n]*\Z)"
        opening, closing = re.compile(f'{padding}"'), re.compile(padding + end)
        unquoted = re.compile(rf"([^{delimiter}\r\n]*+){end}")
        cells, offset, number = [], 0, first
        while True:
            cell_end = None
            if start := opening.match(line, offset):
                parts, position, length = [], start.end(), 0
                while not (rest := _QUOTED_TEXT.match(line, position)):
                    parts.append(line[position:])
                    (number, line), position = next(lines, (0, "")), 0
                    if not line or (length := length + len(line)) > MAX_RECORD_LENGTH:
                        raise _make_quote_error(label, first)
                cell = "".join([*parts, rest[1]]).replace('""', '"')
                cell_end = closing.match(line, rest.end())
                # In a TSV file, two stray quotation marks would merge the rows between them.
                if parts and (not cell_end or (self.delimiter == "\t" and "\t" in cell)):
                    raise _make_quote_error(label, first)
            if cell_end:
                cells.append(cell)
            else:  # text such as "a" b only starts with a quotation
                cell_end = unquoted.match(line, offset)
                assert cell_end
                cells.append(cell_end[1])
            if cell_end.groups()[-1] is None:
                return Record(first, number, cells)
            offset = cell_end.end()


def _make_quote_error(label: str, line: int) -> TableError:
    reason = "a quotation mark opens a cell here and does not close it"
    return TableError(reason, f"{label}:{line}", 'write a lone " as """"')


class Header(NamedTuple):
    """The column names of a file, and where its data starts."""

    dialect: Dialect
    names: list[str]
    line: int = 0  # 0 if the file has no header
    last_line: int = 0  # the data starts below it
    is_below_title: bool = False


def _sample_dialects(
    head: Sequence[str], label: str, dialects: Iterable[Dialect]
) -> Iterator[tuple[Dialect, list[Record]]]:
    """Yield each dialect with the records of `head` up to the first error."""
    declared = _SEP_LINE.fullmatch(head[0]) if head else None
    for dialect in dialects:
        if not declared or dialect.delimiter == declared[1]:
            records: list[Record] = []
            with suppress(TableError):
                records.extend(
                    dialect.iter_records(head[bool(declared) :], label, 1 + bool(declared))
                )
            yield dialect, [record for record in records if "".join(record.cells).strip()]


def _make_delimiter_error(label: str, first: Dialect, second: Dialect) -> TableError:
    reason = f"the delimiter may be {first.delimiter!r} or {second.delimiter!r}"
    return TableError(reason, label, f"name it in a first line: {'sep=' + second.delimiter!r}")


def detect_header(
    head: Sequence[str], label: str, delimiters: Sequence[str], is_expected: Callable[[str], bool]
) -> Header:
    """Return the record, split by the delimiter, that has the most expected column names.

    Without expected names, it is the first record that is not a title, split by the delimiter that
    gives most rows the same width.

    Args:
        head: The first lines of the file.
        label: The file's name in messages.
        delimiters: The candidates, the default first.
        is_expected: Whether a name is known to be that of a column.

    Raises:
        TableError: The file is empty, or two delimiters are equally plausible.
    """
    if not any(line.strip(" \t\r\n,;") for line in head):
        raise TableError(f"{label} is empty: it needs a header that names the columns")
    ranked = []
    for dialect, records in _sample_dialects(head, label, map(Dialect, delimiters)):
        widths_above: set[int] = set()
        for index, (line, last_line, names) in enumerate(records):
            if not all(map(is_expected, names)):
                names = _rejoin_brackets(names, dialect.delimiter)
            width = sum(bool(name.strip()) for name in names)
            is_data = width > 1 and width in widths_above  # a title is narrower than the header
            widths_above.add(width)
            rows = records[index + 1 :] if len(names) > 1 and not is_data else []
            fitting = sum(len(row.cells) == len(names) for row in rows)
            is_table = len(names) > 1 and 2 * fitting >= len(rows)
            if is_data or ((is_spaced := " " in dialect.delimiter) and not is_table):
                continue
            score = sum(map(is_expected, names))
            has_title = is_table and width == len(names) and _is_title(records[:index], line)
            header = Header(dialect, names, line, last_line, index > 0)
            ranked.append(
                ((score, has_title, -line, not is_spaced, is_table and fitting + 1), header)
            )
            if score > 1:
                break
    if not ranked:
        raise _make_quote_error(label, 1)
    ranked.sort(key=lambda item: item[0], reverse=True)
    (rank, best), (next_rank, second) = ranked[0], ranked[min(1, len(ranked) - 1)]
    if rank == next_rank and not rank[0] and all(rank[3:]) and best.names != second.names:
        raise _make_delimiter_error(label, best.dialect, second.dialect)
    return best


def _is_title(records: Sequence[Record], next_line: int) -> bool:
    """Whether `records` are comments, or a phrase that a blank line separates from `next_line`."""
    if not records or any("".join(record.cells[1:]).strip() for record in records):
        return False
    is_phrase = " " in records[0].cells[0].strip() and records[-1].last_line + 1 < next_line
    return all(r.cells[0].startswith("# ") for r in records) or (is_phrase and len(records) == 1)


def _rejoin_brackets(cells: list[str], delimiter: str) -> list[str]:
    """Rejoin a name such as s[3,4] that was written without quotes."""
    names: list[str] = []
    for cell in cells:
        if names and _OPEN_BRACKET.search(names[-1]) and any("]" in other for other in cells):
            names[-1] += delimiter + cell
        else:
            names.append(cell)
    return names


def detect_headerless(head: Sequence[str], label: str, names: Sequence[str]) -> Header:
    """Return the dialect in which the most lines of `head` have a cell for each of `names`.

    Raises:
        TableError: Two delimiters are equally plausible.
    """
    is_csv = label.lower().removesuffix(".gz").endswith(".csv")
    delimiters = ("\t", *DELIMITERS) if len(names) > 1 else ("," if is_csv else "\t",)
    dialects = [Dialect(delimiter, delimiter in ",;") for delimiter in dict.fromkeys(delimiters)]
    # The count of empty cells separates the token line ", PUNCT" from the CSV line "a, b".
    ranked = [
        ((len(rows), " " in dialect.delimiter or all(row[0] for row in rows)), dialect, records)
        for dialect, records in _sample_dialects(head, label, dialects)
        for rows in [[record.cells for record in records if len(record.cells) == len(names)]]
    ] or [((0, True), dialects[0], [])]
    ranked.sort(key=lambda item: (item[0][0], item[1].delimiter == "\t", item[0][1]), reverse=True)
    rank, dialect, records = ranked[0]
    for other_rank, other, _ in ranked[1:2]:
        # "a, b" is CSV and "a b" is not, but "1,5 NUM" may be either, unless the suffix decides.
        is_spaced = is_csv or all(cell[:1] == " " for r in records for cell in r.cells[1:])
        rivals = {*",;|"} if is_spaced else {*",;| "}
        if rank[0] and rank == other_rank and {dialect.delimiter, other.delimiter} < rivals:
            raise _make_delimiter_error(label, dialect, other)
    for line, last_line, cells in records[: len(names) > 1]:
        if [*map(fold_name, cells)] == [*map(fold_name, names)]:
            return Header(dialect, list(names), line, last_line)
    return Header(dialect, list(names), 0, int(bool(head and _SEP_LINE.fullmatch(head[0]))))
