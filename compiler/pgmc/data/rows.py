"""Data that is matched with a model, and its simplest form: a table in memory."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, NamedTuple
lazy import json

import numpy as np

from pgmc.data.columns import SEQUENCE, Column, HeaderMatcher, assemble_evidence, make_unique
from pgmc.data.counting import count_features, count_states, merge_counts
from pgmc.data.missing import MissingMarkers
from pgmc_engine.definition import Definition
from pgmc_engine.inputs.frames import split_frame
from pgmc_engine.inputs.grouping import group_rows
from pgmc_runtime import BadEvidence, ImpossibleEvidence
from pgmc_runtime.arrays import Ints
from pgmc_runtime.columns import (
    Codes,
    Likelihood,
    extract_columns,
    flatten_features,
    is_missing,
    is_sequence,
    list_cells,
)
from pgmc_runtime.errors import format_suggestion
from pgmc_runtime.nodes import ParsedName
lazy from pgmc_engine.inputs.sequences import has_step_axis

type Progress = Callable[[int, int], None] | None

MAX_CHUNK_ROWS = 1 << 19


class DataOptions(NamedTuple):
    """How a table is read."""

    by: str | None = None  # the column that assigns rows to sequences
    ignore: Collection[str] = ()  # columns to omit
    missing: Collection[Any] = ()  # values that are missing, besides nulls and empty cells
    columns: Sequence[str] | None = None  # the column names of a file that has no header
    decimal: str | None = None  # the decimal mark of a text file: "." or ","
    encoding: str | None = None  # the codec of a text file; the default is UTF-8
    keep: Collection[str] = ()  # columns to copy to each chunk's `kept`
    hidden: Collection[str] = ()  # nodes whose columns are not evidence


class Chunk(NamedTuple):
    """Rows that contain only whole sequences."""

    rows: Any  # as `given_rows` takes them
    records: Ints  # each row's position in the data; see `Locator`
    by: str | None = None  # the column of `rows` that numbers the sequences by first appearance
    kept: Mapping[str, Any] = {}  # columns that are copied to the output
    hints: Mapping[int, str] = {}  # by row: text to append to an error about it


class Locator(NamedTuple):
    """Adds the position in the data to errors. It can be pickled.

    Attributes:
        format_record: Returns the location of a record: a text file's line number, or else a row
            index. None if the model's own row numbers are right.
    """

    format_record: Callable[[int], str] | None = None

    @contextmanager
    def locate_errors(self, chunk: Chunk) -> Iterator[None]:
        """Convert an error about the rows or sequences of `chunk` to one about a record."""
        try:
            yield
        except (BadEvidence, ImpossibleEvidence) as error:
            if not self.format_record or not error.rows or not len(chunk.records):
                raise
            reason, row = error.reason, error.rows[0]
            if chunk.by:
                steps = np.flatnonzero(chunk.rows[chunk.by] == row)
                row = int(steps[min(error.step or 0, len(steps) - 1)])
                reason = "in the sequence that starts here, " * (error.step is None) + reason
            record = int(chunk.records[row])
            location = self.format_record(record)
            raise type(error)(reason, [record]).locate(location, chunk.hints.get(row, "")) from None


class Data:
    """A table whose header is matched with a model.

    Attributes:
        columns: What each column of evidence holds, by title.
        has_sequence_rows: Whether each row is a whole sequence, and not one step.
    """

    columns: Mapping[str, Column]
    locator: Locator
    has_sequence_rows: bool

    def count_values(self, nodes: Collection[str]) -> dict[str, Counter[Any]]:
        """Return how often each state of these nodes occurs, or each name among their features."""
        raise NotImplementedError

    def iter_chunks(
        self, definition: Definition, progress: Progress = None, max_rows: int = MAX_CHUNK_ROWS
    ) -> Iterator[Chunk]:
        """Yield at least one chunk. `definition` has the states of the domains that were open.

        A file's chunks have about `max_rows` rows at most, unless a sequence is longer.
        """
        raise NotImplementedError

    def is_ordered(self, max_rows: int) -> bool:
        """Return whether those chunks are consecutive in the data."""
        return True

    def _add_counts(self, counts: dict[str, Counter[Any]], title: str, cells: Any) -> None:
        node, _, _, step = self.columns[title]
        if node.kind != "features":
            counts[node.name] = merge_counts(counts[node.name], count_states(cells, node.name))
            return
        rows = self._read_features(title, cells)
        if self.has_sequence_rows and node.is_temporal and step is None:
            rows = [*row for row in rows if is_sequence(row)]
        counts[node.name].update(count_features(rows))

    def _read_features(self, title: str, cells: Any) -> list[Any]:
        node, _, _, step = self.columns[title]
        rows = list_cells(cells)
        if not (self.has_sequence_rows and node.is_temporal and step is None):
            return list(map(_read_feature_cell, rows))
        return rows

    def _make_chunk(
        self,
        definition: Definition,
        cells: Mapping[str, Any],
        records: Ints,
        sequences: Ints | None,
    ) -> Chunk:
        """Return the chunk for columns by title. `sequences` numbers the sequence of each step."""
        features = [
            title for title, column in self.columns.items() if column.node.kind == "features"
        ]
        cells = {**cells, **{title: self._read_features(title, cells[title]) for title in features}}
        rows = assemble_evidence(self.columns, cells)
        if sequences is not None:
            by = make_unique(SEQUENCE, [node.name for node in definition.nodes])
            return Chunk(rows | {by: sequences}, records, by)
        is_encoded = any(isinstance(column, Codes | Likelihood) for column in rows.values())
        if rows and (is_encoded or not self.has_sequence_rows):
            return Chunk(rows, records)
        lists = {name: list_cells(column) for name, column in rows.items()}
        mappings = [
            {name: column[row] for name, column in lists.items() if column[row] is not None}
            for row in range(len(records))
        ]
        return Chunk(mappings, records)


def _read_feature_cell(cell: Any) -> Any:
    """Text is names separated by spaces, or JSON. A null is no features."""
    if isinstance(cell, str):
        if cell.startswith(('["', '{"', "[]", "{}")):
            with suppress(ValueError, RecursionError):
                return json.loads(cell)
        return cell.split()
    return [] if is_missing(cell) else cell


class MemoryData(Data):
    """A frame, a mapping of columns, or a list of mappings: of rows, or of whole sequences."""

    def __init__(self, source: Any, definition: Definition, options: DataOptions) -> None:
        self._by, kept = options.by, [*filter(None, [options.by]), *options.keep]
        is_frame = hasattr(source, "columns") and not isinstance(source, Mapping)
        is_list = not (is_frame or isinstance(source, Mapping) or self._by is not None)
        matcher = HeaderMatcher(definition, allows_steps=definition.is_temporal and is_list)
        ignored = set(options.ignore) - set(kept)
        if is_frame:
            source, frame_row_count = split_frame(source, {*kept, *matcher.variable_index.nodes})
        cells, self._row_count = extract_columns(source, ignored)
        self._row_count = frame_row_count if is_frame else self._row_count
        if absent := [name for name in kept if name not in cells]:
            raise BadEvidence(
                f"there is no column {absent[0]!r}; {format_suggestion(absent[0], cells)}"
            )
        self._kept = {
            name: source[name] if is_frame else _list_objects(cells[name]) for name in kept
        }
        used = [title for title in cells if title not in options.ignore]
        self.columns = matcher.match_evidence(used, kept, options.hidden)
        markers = MissingMarkers(options.missing)
        self._cells = {t: markers.mask_column(cells[t], c.node) for t, c in self.columns.items()}
        self.has_sequence_rows = definition.is_temporal and (
            is_list
            or any(_has_sequence_cells(matcher.find_column(title), cells[title]) for title in used)
        )
        is_grouped = self._by is not None and not self.has_sequence_rows
        self.locator = Locator("row {}".format if is_grouped else None)

    def count_values(self, nodes: Collection[str]) -> dict[str, Counter[Any]]:
        counts: dict[str, Counter[Any]] = {name: Counter() for name in nodes}
        for title, column in self.columns.items():
            if column.node.name in counts:
                self._add_counts(counts, title, self._cells[title])
        return counts

    def iter_chunks(
        self, definition: Definition, progress: Progress = None, max_rows: int = MAX_CHUNK_ROWS
    ) -> Iterator[Chunk]:
        sequences = None
        if definition.is_temporal and not self.has_sequence_rows:
            sequences = np.zeros(self._row_count, np.int64)
            sequences = group_rows(self._kept[self._by], self._by)[1] if self._by else sequences
        chunk = self._make_chunk(definition, self._cells, np.arange(self._row_count), sequences)
        yield chunk._replace(kept=self._kept)


def _list_objects(cells: Any) -> Any:
    """An object array is written as text, as states are, whereas a list keeps its cells' type."""
    cells = cells.state_indices if isinstance(cells, Codes) else cells
    return cells.tolist() if getattr(cells, "dtype", None) == np.dtype(object) else cells


def _has_sequence_cells(column: Column | None, cells: Any) -> bool:
    if column is None:
        return False
    if not isinstance(cells, Codes | Likelihood):
        present = (c for c in cells if (len(c) if is_sequence(c) else not is_missing(c)))
        cells = list(islice(present, 1))
        cells = flatten_features(cells) if column.node.kind == "features" else cells
    node = column.node if column.name == column.node.name else column.node._replace(axes=())
    return has_step_axis(ParsedName(node, column.name, None), cells, 1)
