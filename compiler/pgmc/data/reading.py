"""Data in a file, which is read again for each pass: Parquet, or any of the text formats."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from pgmc.data.arrow import from_numpy
from pgmc.data.chunking import Rows, Spans, cut_at_starts, find_spans, group_by_hash, split_rows
from pgmc.data.columns import SEQUENCE, Column, HeaderMatcher, make_unique, split_at_commas
from pgmc.data.decoding import TextDecoder, clean_column, infer_states
from pgmc.data.missing import MissingMarkers
from pgmc.data.opening import ConlluFile, open_file
from pgmc.data.rows import MAX_CHUNK_ROWS, Chunk, Data, DataOptions, Locator, Progress
from pgmc.tabular.cells import NumberFormat, fold_name, index_by_folded
from pgmc.tabular.csv_file import CsvFile
from pgmc.tabular.dialect import TableError
from pgmc_engine.definition import Definition
from pgmc_engine.inputs.frames import TypedColumn
from pgmc_engine.inputs.grouping import group_rows
from pgmc_runtime import BadEvidence
from pgmc_runtime.columns import to_column
from pgmc_runtime.errors import format_suggestion, truncate
from pgmc_runtime.nodes import Node

_PROGRESS_TOTAL = 1000

type _Evidence = tuple[dict[str, Any], dict[int, str]]  # columns by title, and `Chunk.hints`


def open_file_data(path: Path, definition: Definition, options: DataOptions) -> FileData:
    """Open a file and match its header with a model; see `open_data`."""
    matcher, texts = HeaderMatcher(definition), [options.by or "", *options.ignore, *options.keep]
    named = {fold_name(name) for text in texts for name in (text, *split_at_commas(text))} - {""}
    file: Any = open_file(
        path, options, lambda t: fold_name(t) in named or bool(matcher.find_column(t))
    )
    is_text = isinstance(file, CsvFile)
    try:
        return (TextData if is_text else ParquetData)(file, matcher, options)
    except BadEvidence as error:
        error.locate(
            f"{file.label}:{file.header.line}" if is_text and file.header.line else file.label
        )
        raise


class FileData(Data):
    """What the formats share. In their pyarrow tables, each column is named by its index."""

    has_sequence_rows = _splits_at_blanks = _has_warned = False

    def __init__(
        self, file: Any, matcher: HeaderMatcher, options: DataOptions, optional: Collection[str]
    ) -> None:
        """The titles in `optional` need not match a node."""
        self._file, self._options, self._markers = file, options, MissingMarkers(options.missing)
        self._is_temporal, titles = matcher.variable_index.definition.is_temporal, file.names
        kept = [*([t] if t in titles else split_at_commas(t)) for t in options.keep]
        self._kept = {
            name: self._find_index(name) for name in [options.by, *kept] if name is not None
        }
        ignored = {fold_name(name) for name in options.ignore if name not in titles} | {""}
        self._used = [t for t in titles if t not in options.ignore and fold_name(t) not in ignored]
        optional = {*optional, *(titles[index] for index in self._kept.values())}
        self.columns = matcher.match_evidence(self._used, optional, options.hidden)
        self._indices = {title: i for i, title in enumerate(titles) if title in self.columns}
        discrete = {i for t, i in self._indices.items() if self.columns[t].node.kind == "discrete"}
        self._dictionary_columns = discrete - set(self._kept.values())

    def _find_index(self, name: str) -> int:
        titles: list[str] = self._file.names
        title = name if name in titles else index_by_folded(titles).get(fold_name(name))
        if title is None:
            raise BadEvidence(f"there is no column {name!r}; {format_suggestion(name, titles)}")
        return titles.index(title)

    def _iter_rows(self, indices: Collection[int]) -> Iterator[Rows]:
        """Yield the rows that are data, with at least the columns at `indices`."""
        raise NotImplementedError

    def _read_evidence(self, rows: Rows, definition: Definition) -> _Evidence:
        raise NotImplementedError

    def _read_kept(self, table: Any, name: str) -> Any:
        return table[str(self._kept[name])]

    @property
    def _by(self) -> str | None:
        """The column that groups steps into sequences, if each row is a step."""
        return None if self.has_sequence_rows else self._options.by

    @cached_property
    def _spans(self) -> Spans:
        assert self._by is not None
        batches = self._file.iter_column(self._kept[self._by])
        try:
            return find_spans((self._read_kept(b.table, self._by), b.records) for b in batches)
        except TypeError:
            raise BadEvidence(f"the column {self._by} has lists, which are no keys") from None

    def is_ordered(self, max_rows: int) -> bool:
        return self._by is None or self._spans.max_interleaved_length <= 2 * max_rows

    def _iter_marked_rows(self) -> Iterator[Rows]:
        """Yield all rows with the starts of spans marked, or else one empty part."""
        is_empty, starts = True, None if self._by is None else self._spans.starts
        for rows in self._iter_rows({*self._indices.values(), *self._kept.values()}):
            if starts is not None:
                rows.is_start[:] = (
                    starts.take(starts.searchsorted(rows.records), mode="clip") == rows.records
                )
            if len(rows.records):
                is_empty = False
                yield rows
        if is_empty:
            warnings.warn(f"{self._file.label} has no rows of data", stacklevel=1)
            table = pa.table({str(i): pa.nulls(0, t) for i, t in enumerate(self._file.types)})
            yield Rows(table, np.zeros(0, int), 1, np.zeros(0, bool))

    def iter_chunks(
        self, definition: Definition, progress: Progress = None, max_rows: int = MAX_CHUNK_ROWS
    ) -> Iterator[Chunk]:
        parts, sequence_count = self._iter_marked_rows(), 0
        has_step_rows = self._is_temporal and not self.has_sequence_rows
        if self._by is not None and not self.is_ordered(max_rows):
            get_keys = partial(self._read_kept, name=self._by)
            parts = group_by_hash(parts, get_keys, int(self._spans.starts[-1]), max_rows)
        else:
            parts = split_rows(parts, max_rows)
            parts = cut_at_starts(parts) if has_step_rows else parts
        for rows in parts:
            cells, hints = self._read_evidence(rows, definition)
            kept, sequences = {name: self._read_kept(rows.table, name) for name in self._kept}, None
            if self._by is not None:
                with self.locator.locate_errors(Chunk({}, rows.records)):
                    sequences = group_rows(kept[self._by], self._by)[1]
            elif has_step_rows:
                sequences = np.cumsum(rows.is_start) - self._splits_at_blanks
                if self._splits_at_blanks:
                    title = make_unique(SEQUENCE, [*kept, *self._file.names])
                    kept = {title: sequences + sequence_count, **kept}
                    sequence_count += int(rows.is_start.sum())
            chunk = self._make_chunk(definition, cells, rows.records, sequences)
            yield chunk._replace(kept=kept, hints=hints)
            if progress:
                progress(round(rows.progress * _PROGRESS_TOTAL), _PROGRESS_TOTAL)

    def count_values(self, nodes: Collection[str]) -> dict[str, Counter[Any]]:
        counts: dict[str, Counter[Any]] = {name: Counter() for name in nodes}
        indices = {t: i for t, i in self._indices.items() if self.columns[t].node.name in counts}
        for rows in self._iter_rows(indices.values()) if indices else ():
            for title, index in indices.items():
                self._add_counts(counts, title, self._read_values(title, rows.table[str(index)]))
        return counts

    def _read_values(self, title: str, array: Any) -> Any:
        """Return a column with nulls for missing values, without reference to any states."""
        raise NotImplementedError


class ParquetData(FileData):
    """A `ParquetFile`, whose columns have types as those of a frame do."""

    def __init__(self, file: Any, matcher: HeaderMatcher, options: DataOptions) -> None:
        super().__init__(file, matcher, options, file.index_names)
        self.locator = Locator(partial(_format_row, file.label))
        types = ((matcher.find_column(t), file.schema.field(t).type) for t in self._used)
        self.has_sequence_rows = self._is_temporal and any(_has_step_axis(*pair) for pair in types)

    def _iter_rows(self, indices: Collection[int]) -> Iterator[Rows]:
        for batch in self._file.iter_batches(sorted(indices) or [0], self._dictionary_columns):
            yield Rows(batch.table, batch.records, batch.progress, np.zeros(len(batch.table), bool))

    def _read_values(self, title: str, array: Any) -> Any:
        if isinstance(column := to_column(array), TypedColumn):
            column.is_categorical = title in self._file.categorical_names
        return self._markers.mask_column(column, self.columns[title].node)

    def _read_evidence(self, rows: Rows, definition: Definition) -> _Evidence:
        return {t: self._read_values(t, rows.table[str(i)]) for t, i in self._indices.items()}, {}


def _format_row(label: str, row: int) -> str:
    return f"{label}, row {row + 1}"


def _get_depth(arrow_type: Any) -> int:
    """Return how many nested lists a cell of this type has. A mapping counts as one."""
    if pa.types.is_map(arrow_type) or pa.types.is_struct(arrow_type):
        return 1
    return 1 + _get_depth(arrow_type.value_type) if pa.types.is_nested(arrow_type) else 0


def _has_step_axis(column: Column | None, arrow_type: Any) -> bool:
    """Return whether cells of this type have one more axis than a step of `column` has."""
    if column is None or pa.types.is_struct(arrow_type):
        return False
    node = column.node
    axis_count = len(node.axes) * (column.name == node.name)
    return _get_depth(arrow_type) > axis_count + bool(node.width or node.kind == "features")


class TextData(FileData):
    """A `CsvFile`, whose cells get types from the model, and whose blank lines have meanings."""

    def __init__(self, file: Any, matcher: HeaderMatcher, options: DataOptions) -> None:
        is_conllu = isinstance(file, ConlluFile)
        super().__init__(file, matcher, options, file.names if is_conllu else ())
        self.locator = Locator(partial("{}:{}".format, file.label))
        self._decoders: dict[tuple[str, int], TextDecoder] = {}
        self._is_ungrouped = self._is_temporal and options.by is None
        self._splits_at_blanks = self._is_ungrouped and (is_conllu or bool(options.columns))
        # Beside a column of dates or names, a row without any value is not an observation.
        has_labels = any(title and not matcher.find_column(title) for title in file.names)
        self._skips_empty_rows = has_labels or self._splits_at_blanks or options.by is not None
        if self.columns and all(t in map(str, c.node.states) for t, c in self.columns.items()):
            file.checks_header = False  # the header is also a valid row

    def _get_decoder(self, title: str, node: Node) -> TextDecoder:
        if (key := (title, id(node.domain))) not in self._decoders:
            self._decoders[key] = TextDecoder(
                self._file, node, title, self._markers, self._options.decimal
            )
        return self._decoders[key]

    def _read_kept(self, table: Any, name: str) -> Any:
        return clean_column(self._file, super()._read_kept(table, name))

    def _read_values(self, title: str, array: Any) -> Any:
        return self._get_decoder(title, self.columns[title].node).read_texts(array)

    def _read_evidence(self, rows: Rows, definition: Definition) -> _Evidence:
        nodes, cells, hints = {node.name: node for node in definition.nodes}, {}, dict[int, str]()
        for title, index in self._indices.items():
            decoder = self._get_decoder(title, nodes[self.columns[title].node.name])
            cells[title], column_hints = decoder.decode(rows.table[str(index)], rows.records)
            hints |= column_hints
        return cells, hints

    def count_values(self, nodes: Collection[str]) -> dict[str, Counter[Any]]:
        """The text of each domain is converted to booleans or numbers, if all of it is such."""
        counts, decimal = super().count_values(nodes), self._options.decimal
        delimiter, names_by_domain = self._file.header.dialect.delimiter, defaultdict(set)
        for node, *_ in self.columns.values():
            if node.name in counts and node.kind == "discrete" and node.domain:
                names_by_domain[node.domain].add(node.name)
        for domain, names in names_by_domain.items():
            locale = NumberFormat(decimal, delimiter) if decimal or delimiter == ";" else None
            values = infer_states({*counts[name] for name in names}, domain, locale)
            for name in names:
                counts[name] = Counter({values[text]: n for text, n in counts[name].items()})
        return counts

    def _iter_rows(self, indices: Collection[int]) -> Iterator[Rows]:
        """All columns are read, since any of them may show that a row is not empty."""
        file, follows_empty, has_data = self._file, True, False
        # The first column may hold row labels.
        unnamed = [
            i for i, t in enumerate(file.names) if i and not t and t not in self._options.ignore
        ]
        # In a table of one column, an empty cell looks like a blank line.
        keeps_blanks = len(file.names) == 1 and not (self._options.columns or self._is_temporal)
        for table, records, progress, is_empty, is_blank in file.iter_batches(
            self._dictionary_columns
        ):
            if index := next(
                (i for i in unnamed if any(map(str.strip, table[i].unique().to_pylist()))), 0
            ):
                location, hint = f"{file.label}:{file.header.line}", "name it, or pass --ignore ''"
                raise TableError(f"column {index + 1} has values but no name", location, hint)
            is_break = is_blank & (has_data | np.logical_or.accumulate(~is_blank))
            if self._is_ungrouped and not self._splits_at_blanks and is_break.any():
                raise self._make_blank_line_error(records[is_break.argmax()])
            is_start = np.append(follows_empty, is_empty[:-1]) & self._splits_at_blanks
            is_kept = ~is_empty if self._skips_empty_rows else ~is_blank | keeps_blanks
            if not self._has_warned and len(lines := records[is_kept & is_empty]):
                self._has_warned = True
                message = "this row has no values, so it counts as one in which nothing is observed"
                warnings.warn(f"{file.label}:{lines[0]}: {message}", stacklevel=1)
            follows_empty, has_data = is_empty[-1], True
            table = table if is_kept.all() else table.filter(from_numpy(is_kept))
            yield Rows(table, records[is_kept], progress, is_start[is_kept])

    def _make_blank_line_error(self, line: int) -> TableError:
        names, location = self._file.names, f"{self._file.label}:{line}"
        hint = f"if it does, pass --columns {truncate(','.join(names))}; if not, remove it"
        hint += ', or write "" for a step that is not observed' * (len(names) == 1)
        return TableError("this blank line may or may not end a sequence", location, hint)
