"""Interprets a CSV file that a spec loads: as states, loop values, an array or a table."""

import re
import warnings
from collections.abc import Sequence
from itertools import batched
from math import prod
from typing import Any
lazy from difflib import get_close_matches

import numpy as np

from pgmc.semantics.domains import StateMatcher, get_shape
from pgmc.semantics.errors import SemanticError
from pgmc.semantics.values import CsvTable, LoopColumn, make_constant, make_loop_column
from pgmc.syntax import ast
from pgmc.syntax.tokens import parse_number
from pgmc_runtime.errors import format_list, format_value, pluralize
from pgmc_runtime.nodes import Domain, State
lazy from pgmc.tabular.cells import NumberFormat, fold_name, is_null_marker, parse_float
lazy from pgmc.tabular.csv_file import CsvFile
lazy from pgmc.tabular.dialect import Dialect, Header, TableError

type Titles = Sequence[str]
type Labels = Sequence[State]
type Order = list[int] | None  # column indices, or None if the columns go by position

# A leading zero marks a code, such as 007, which must stay text.
_NUMBER = r"[-+]?+(?:(?:0|[1-9][0-9]*+)(?>\.[0-9]*+)?+|\.[0-9]++)(?>[eE][-+]?[0-9]++)?+"
_QUALIFIER = re.compile(r"^(?:p\()?(?:\w*? ?[=:_] ?)?(.+?)(?: ?\|.*)?\)?$")  # P(w=rain | a), p_rain


def read_csv_table(name: str, content: bytes, is_verbatim: bool) -> CsvTable:
    """Parse the UTF-8 `content` of the file `name`. If `is_verbatim`, every cell stays text.

    Raises:
        SemanticError: The file is malformed or ambiguous.
    """
    try:
        return (_read_verbatim if is_verbatim else _read_detected)(CsvFile(content, name))
    except TableError as error:
        message = f"{error.location or name}: {error.reason}"
        raise SemanticError(message, hint=error.hint or "") from None


def _read_columns(file: CsvFile, is_verbatim: bool) -> tuple[list[list[str]], list[int]]:
    """Return the cells by column, and the line number of each row."""
    columns: list[list[str]] = [[] for _ in file.names]
    lines: list[int] = []
    for batch in file.iter_batches():
        is_skipped: Any = batch.is_blank if is_verbatim else batch.is_empty
        rows = np.flatnonzero(~is_skipped).tolist()
        lines += batch.records[rows].tolist()
        for column, array in zip(columns, batch.table.columns):
            cells = map(array.to_pylist().__getitem__, rows)
            column += cells if is_verbatim else map(file.clean_cell, cells)
    return columns, lines


def _read_verbatim(file: CsvFile) -> CsvTable:
    first = next((row for row in Dialect().iter_records(file.head, file.label) if row.cells), None)
    if first is None:
        raise TableError("the file is empty", hint="it needs a header, then a row per line")
    file.header, file.names = Header(Dialect(), first.cells, *first[:2]), first.cells
    file.checks_header = file.checks_totals = False
    return CsvTable(file.label, file.names, _read_columns(file, True)[0], True, {})


def _read_detected(file: CsvFile) -> CsvTable:
    columns, lines = _read_columns(file.find_header(delimiters=",\t;"), False)
    header, location = file.names, f"{file.label}:{file.header.line}"
    used = [index for index, column in enumerate(columns) if header[index] or any(column)]
    if not header[used[0]] and used[1:] and columns[used[0]] == [*map(str, range(len(lines)))]:
        del used[0]  # the row numbers that pandas writes
    header, columns = [header[index] for index in used], [columns[index] for index in used]
    line_steps = np.diff([file.header.last_line, *lines[:3]]).tolist()
    is_title = line_steps[:2] == [2, 1] or (line_steps == [1, 2, 1] and " " in header[0])
    is_comment = all(text.startswith("# ") for text in [header[0], *(columns[0][:1] or [""])])
    if len(used) == 1 and (is_title or is_comment):
        hint = "remove it, or the blank line below it"
        raise TableError("this line may be a title", location, hint)
    starts_with_text = used[1:] and lines[2:] and not any(are_numbers(c[:1]) for c in columns)
    if starts_with_text and any(column[0] and are_numbers(column[1:]) for column in columns):
        message = "this row has no numbers, so it may be a second header; it is read as data"
        warnings.warn(f"{file.label}:{lines[0]}: {message}", stacklevel=1)
    if (delimiter := file.header.dialect.delimiter) != ",":
        columns = [_localize(column, delimiter, file.label) for column in columns]
    return CsvTable(file.label, header, columns, False, {})


def _localize(cells: list[str], delimiter: str, name: str) -> list[str]:
    """Return a column of numbers in any locale as literals, and any other column unchanged."""
    distinct = list(dict.fromkeys(cells))
    literals = dict(zip(distinct, NumberFormat(None, delimiter).to_literals(distinct)))
    if any(literal and parse_float(literal) is None for literal in literals.values()):
        return cells
    if ambiguous := [text for text in distinct if literals[text] is None]:
        message = f"in {name!r}, {format_value(ambiguous[0])} may be a fraction or an integer"
        hint = "separate cells by commas, and write numbers as in 1234.5"
        raise SemanticError(message, hint=hint)
    return [literals[cell] or "" for cell in cells]


def are_numbers(cells: list[str]) -> bool:
    """Return whether there are cells, and each is a number literal."""
    joined = "\n".join(cells)
    is_one_per_line = joined.count("\n") == len(cells) - 1
    return is_one_per_line and re.fullmatch(rf"{_NUMBER}(?>\n{_NUMBER})*+", joined) is not None


def check_header(table: CsvTable) -> None:
    """Raise `SemanticError` if the first row of the file may be data, which would be lost."""
    header, columns = table.header, table.columns
    # pandas labels columns 0, 1, ...; that cannot be a row of a matrix of floats.
    is_default = header == [*map(str, range(len(header)))]
    if table.is_verbatim or (is_default and all("." in x or "e" in x for c in columns for x in c)):
        return
    titles_recur = (any(title in column for column in columns) for title in header)
    if are_numbers(header) or (len(header) > 1 and all(titles_recur)):
        message = f"{table.name!r} starts with data, {format_list(header)}, and not with a header"
        raise SemanticError(message, hint="add a first line that names the columns")


def _match_titles(table: CsvTable, titles: Titles, matches: list[int], labels: Labels) -> Order:
    """Return the index in `titles` of each label, or None if the columns go by position.

    Args:
        table: The file.
        titles: Part of its header.
        matches: For each title, the index of the label that it names, or -1.
        labels: What the columns stand for, in positional order.

    Raises:
        SemanticError: Some labels have no title, and one resembles the title of another position.
    """
    pairs = sorted((index, position) for position, index in enumerate(matches) if index >= 0)
    if [index for index, _ in pairs] == list(range(len(labels))):
        return [position for _, position in pairs]
    unmatched = {fold_name(str(labels[i])): i for i in set(range(len(labels))) - set(matches)}
    candidates = [key for key in unmatched if key[2:]]
    for position, (title, index) in enumerate(zip(titles, matches)):
        if index < 0 and len(unmatched) < 1000:
            close = get_close_matches(fold_name(title)[:100], candidates, 1, 0.66)
            index = unmatched[close[0]] if close else position
        if index >= 0 and index != position:
            label = f"{format_value(labels[index])}, which belongs at another position"
            message = f"in {table.name!r}, the column {format_value(title)} may stand for {label}"
            raise SemanticError(message, hint=f"title the columns {format_list(labels)}")
    return None


def _match_names(table: CsvTable, names: Sequence[str], titles: Sequence[str]) -> list[int] | None:
    index_by_name = {fold_name(name): index for index, name in enumerate(names)}
    if len(index_by_name) < len(names):
        return None
    matches = [index_by_name.get(fold_name(title), -1) for title in titles]
    return _match_titles(table, titles, matches, names)


def _match_states(table: CsvTable, titles: Titles, domain: Domain, matcher: StateMatcher) -> Order:
    states = domain.states or ()
    matches = [matcher.find_index(title, domain) for title in titles]
    if -1 in matches:
        folded = {fold_name(str(state)): index for index, state in enumerate(states)}
        if set(states) == {0, 1}:
            folded |= {"false": states.index(0), "true": states.index(1)}
        for position, title in enumerate(map(fold_name, titles)):
            if matches[position] < 0:
                matches[position] = folded.get(title, folded.get(_QUALIFIER.sub(r"\1", title), -1))
    return _match_titles(table, titles, matches, states)


def select_columns(table: CsvTable, names: Sequence[str]) -> CsvTable:
    """Return the columns with these titles if the file has them all, and else all in order.

    Raises:
        SemanticError: Some titles contradict the order.
    """
    order = _match_names(table, names, table.header)
    if order is None:
        return table
    return table._replace(header=[*names], columns=[table.columns[index] for index in order])


def read_domain_states(table: CsvTable, name: str) -> list[State]:
    """Return the column titled `name`, or else the first.

    Raises:
        SemanticError: The header is in doubt, or another column's title resembles `name`.
    """
    check_header(table)
    (index,) = _match_names(table, [name], table.header) or [0]
    first_cells = {fold_name(cell) for column in table.columns for cell in column[:3]}
    if not table.is_verbatim and fold_name(name) in first_cells - {*map(fold_name, table.header)}:
        hint = f"remove the lines above it; if it is a state, name the column {name!r}"
        raise SemanticError(f"{table.name!r} seems to have a title above its header", hint=hint)
    return read_states(table, index)


def read_states(table: CsvTable, column: int) -> list[State]:
    """Return the cells of a column: numbers if all are, or else text.

    Raises:
        SemanticError: A cell is empty. Only a column that is not used may have missing values.
    """
    cells, title = table.columns[column], format_value(table.header[column])
    if table.is_verbatim:
        return [*cells]
    if "" in cells:
        row = format_value([other[cells.index("")] for other in table.columns])
        raise SemanticError(f"in {table.name!r}, the row {row} has nothing under {title}")
    if are_numbers(cells):
        return [*map(parse_number, cells)]
    if marker := next(filter(is_null_marker, dict.fromkeys(cells)), None):
        warnings.warn(f"{table.name}: {marker!r} under {title} is read as text", stacklevel=1)
    return [*cells]


def read_loop_column(table: CsvTable, index: int) -> LoopColumn:
    """Return a column as the values of a loop variable. The result is cached in `table`."""
    cells = table.columns[index]
    if id(cells) not in table.converted:
        numbers = np.array(cells, float) if not table.is_verbatim and are_numbers(cells) else None
        if numbers is not None and np.abs(numbers).max() < 2**53:
            table.converted[id(cells)] = LoopColumn(numbers)
        else:
            table.converted[id(cells)] = make_loop_column(read_states(table, index))
    return table.converted[id(cells)]


def _require_numbers(table: CsvTable, cells: list[str]) -> list[str]:
    """Return `cells` as number literals, or raise `SemanticError`."""
    cells = cells if are_numbers(cells) else _localize(cells, ",", table.name)
    if cells and not are_numbers(cells):
        invalid = format_value(next(cell for cell in cells if not are_numbers([cell])))
        raise SemanticError(f"{table.name!r} has {invalid} where a number belongs")
    return cells


def read_array(table: CsvTable) -> Any:
    """Return the file as a matrix, or as a vector if it has one column."""
    check_header(table)
    numbers = np.array([_require_numbers(table, cells) for cells in table.columns], np.float64).T
    return make_constant(numbers if table.columns[1:] else numbers[:, 0], is_rounded=True)


def _arrange_table(
    table: CsvTable, axes: Sequence[Domain], titles: Titles, matcher: StateMatcher
) -> tuple[list[list[str]], list[list[str]]]:
    """Return the key columns in axis order, and the entry columns in state order."""
    shape, columns, header = get_shape(axes), table.columns, table.header
    row_count, width = len(columns[0]), len(columns)
    if not row_count:
        raise SemanticError(f"{table.name!r} has no rows below its header")
    if width == 1 and shape == (row_count,):
        return [], [[cell] for cell in _require_numbers(table, columns[0])]
    if shape and row_count == prod(shape[:-1]) and width - shape[-1] in (0, len(shape) - 1):
        key_count = width - shape[-1]
    elif shape and width == len(shape) + 1 and row_count == prod(shape):
        key_count = len(shape)
    else:
        size = f"{pluralize(row_count, 'row')} of {pluralize(width, 'cell')}"
        message = f"{table.name!r} has {size} below its header, for the shape {list(shape)}"
        raise SemanticError(message, hint="give a row for each assignment of all axes but the last")
    # Key columns may be anywhere, unless a title could also be a state of the last axis.
    names, states = titles[:key_count], {fold_name(str(state)) for state in axes[-1].states or ()}
    candidates = header if states.isdisjoint(map(fold_name, names)) else header[:key_count]
    keys = _match_names(table, names, candidates) or list(range(key_count))
    entries = [index for index in range(width) if index not in keys]
    if key_count < len(shape):
        order = _match_states(table, [header[index] for index in entries], axes[-1], matcher)
        entries = [entries[index] for index in order] if order else entries
    return [columns[i] for i in keys], [_require_numbers(table, columns[i]) for i in entries]


def to_table_literal(
    table: CsvTable, node: ast.Node, axes: Sequence[Domain], titles: Titles, matcher: StateMatcher
) -> ast.Expression:
    """Return the table literal for a file with any key columns, then one entry or a whole row."""
    try:
        keys, entries = _arrange_table(table, axes, titles, matcher)
    except SemanticError as error:
        raise SemanticError(error.message, node, error.hint) from None
    span = node.start, node.end
    rows: list[ast.Expression] = [ast.NumberList(*span, f"[{','.join(r)}]") for r in zip(*entries)]
    if not keys:
        for length in get_shape(axes)[-2::-1]:
            rows = [ast.Collection(*span, "[", row) for row in batched(rows, length, strict=True)]
        return rows[0]
    if len(keys) == len(axes):
        rows = [ast.Number(*span, repr(parse_number(cell))) for cell in entries[0]]
    keyed = (ast.Row(*span, tuple(map(repr, key)), row) for key, row in zip(zip(*keys), rows))
    return ast.KeyedTable(*span, tuple(keyed))
