"""Gives types to the text columns of a file. The model's encoder then reads them as any others.

An invalid cell is passed on as its text, so that the encoder reports it or marks its row.
"""

import warnings
from collections.abc import Collection
from contextlib import suppress
from functools import cache, cached_property, partial
from math import isfinite
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pgmc.data.arrow import from_numpy
from pgmc.data.missing import MissingMarkers
from pgmc.tabular.cells import (
    NUMBER_PATTERN,
    NumberFormat,
    fold_name,
    index_by_folded,
    is_null_marker,
    parse_float,
    resembles_missing,
    unescape_formula,
)
from pgmc.tabular.csv_file import CsvFile
from pgmc.tabular.dialect import TableError
from pgmc_engine.inputs.frames import TypedColumn, read_arrow_numbers
from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.columns import to_column
from pgmc_runtime.errors import format_value
from pgmc_runtime.nodes import Domain, Node
from pgmc_runtime.states import UNKNOWN, StateEncoder

_BOOLEANS = {"false": False, "true": True}
_SAMPLE_SIZE = 100  # cells from which the decimal mark is first inferred


def nullify_empty(texts: Any) -> Any:
    """Return a pyarrow text array with a null for each empty cell."""
    if pc.all(has_text := pc.binary_length(texts).cast(pa.bool_())).as_py():
        return texts
    return pc.if_else(has_text, texts, pa.nulls(len(texts), texts.type))


def clean_column(file: CsvFile, texts: Any) -> Any:
    """Return a pyarrow text array without padding and escapes, and with nulls for empty cells."""
    texts = nullify_empty(pc.ascii_trim(texts, " \t"))
    if file.has_escapes and pc.any(pc.starts_with(texts, "'")).as_py():
        cells = [cell and unescape_formula(cell) for cell in texts.to_pylist()]
        return from_numpy(np.array(cells, object)).cast(pa.string())
    return texts


class TextDecoder:
    """Decodes one column of `file`, a batch at a time."""

    def __init__(
        self, file: CsvFile, node: Node, name: str, markers: MissingMarkers, decimal: str | None
    ) -> None:
        self._file, self._node, self._name, self._markers = file, node, name, markers
        self._number_format = NumberFormat(decimal, file.header.dialect.delimiter)
        self._has_decimal, self._warned_markers = decimal is not None, set[str]()

    @cached_property
    def _encoder(self) -> StateEncoder:
        return StateEncoder(self._node.domain or Domain(()))

    @cached_property
    def _states_by_folded(self) -> dict[str, Any]:
        states = {str(state): state for state in self._encoder.states}
        booleans = _BOOLEANS if set(states.values()) == {0, 1} else {}
        return booleans | {key: states[text] for key, text in index_by_folded(states).items()}

    @cached_property
    def _has_number_states(self) -> bool:
        return any(not isinstance(state, str) for state in self._encoder.states)

    def _clean(self, cells: list[str]) -> list[str | None]:
        """Return the text of each cell, or None if it is missing."""
        texts = [text or None for text in map(self._file.clean_cell, cells)]
        if markers := self._markers:
            return [None if t in markers or c in markers else t for t, c in zip(texts, cells)]
        return texts

    def read_texts(self, array: Any) -> TypedColumn:
        """Return a pyarrow text array as a column of cleaned text, with nulls."""
        column = to_column(array)
        return TypedColumn(self._clean(column.values), column.indices)

    def decode(self, array: Any, records: Ints) -> tuple[Any, dict[int, str]]:
        """Return the column for a pyarrow text array, and hints for invalid cells by row.

        Raises:
            TableError: A number is ambiguous. `records` has the line of each row.
        """
        if self._node.kind == "features":
            return self.read_texts(array), {}
        decode = self._decode_states if self._node.kind == "discrete" else self._decode_numbers
        column, invalid = decode(array, records)
        hint = "\n  hint: only an empty cell is missing, unless you pass --missing {!r}"
        return column, {
            row: hint.format(text)
            for text, row in invalid.items()
            if resembles_missing(text) or text.casefold() in ("-", ".", "none")
        }

    def _make_ambiguity_error(self, text: str, line: int) -> TableError:
        location, value = f"{self._file.label}:{line}", format_value(text)
        if self._has_decimal:
            mark = self._number_format.mark
            return TableError(
                f"{self._name} has {value}, but the decimal mark is {mark!r}", location
            )
        reason = f"{self._name} has {value}, which may be a fraction or have a thousands separator"
        return TableError(reason, location, "name the decimal mark: --decimal , or --decimal .")

    def _decode_states(self, array: Any, records: Ints) -> tuple[Any, dict[str, int]]:
        column, encoder = to_column(array), self._encoder
        values = self._clean(column.values)
        literals: Any = values
        if self._has_number_states:
            literals = self._number_format.to_literals([text or "" for text in values])
        # With an else state, any text is valid as it is.
        is_free_text = encoder.fallback_index != UNKNOWN and not self._has_number_states
        invalid, first_rows = {}, cache(partial(_find_first_rows, column.indices))
        for index, (cell, text, literal) in enumerate(zip(column.values, values, literals)):
            if text is None or (text == cell and is_free_text and not is_null_marker(text)):
                continue
            is_verbatim = cell in encoder and (text == cell or text not in encoder)
            if is_verbatim and not (self._has_decimal and encoder.states[encoder[cell]] != cell):
                values[index] = cell
            elif literal is not None:
                values[index] = self._match_loosely(literal, text)
                is_suspect = encoder.fallback_index == UNKNOWN or is_null_marker(text)
                if (
                    is_suspect
                    and encoder[values[index]] == encoder.fallback_index
                    and index in first_rows()
                ):
                    invalid[text] = first_rows()[index]
            elif index in first_rows():
                raise self._make_ambiguity_error(text, records[first_rows()[index]])
        if encoder.fallback_index != UNKNOWN:
            for text in invalid.keys() - self._warned_markers:
                self._warned_markers.add(text)
                location = f"{self._file.label}:{records[invalid[text]]}"
                message = f"{text!r} is read as the else state of {self._name}; see --missing"
                warnings.warn(f"{location}: {message}", stacklevel=1)
        return TypedColumn(values, column.indices), invalid

    def _match_loosely(self, literal: str, text: str) -> Any:
        """Return the one state that a spreadsheet may have respelled as `text`, or else `text`."""
        if self._encoder[literal] != UNKNOWN:  # with an else state, any text has its own meaning
            return literal
        whole, _, fraction = text.replace(",", ".").partition(".")
        if whole.lstrip("-").isdecimal() and fraction in ("0", "00") and whole in self._encoder:
            return whole
        return self._states_by_folded.get(fold_name(text), text)

    def _decode_numbers(self, array: Any, records: Ints) -> tuple[Any, dict[str, int]]:
        array, number_format = array.combine_chunks(), self._number_format
        number_format.to_literals([t or "" for t in self._clean(array[:_SAMPLE_SIZE].to_pylist())])
        while True:  # the cells that pyarrow cannot parse may show another decimal mark
            mark = number_format.mark
            numbers, rows = _parse_plain_numbers(array, mark)
            rest = self.read_texts(array.take(from_numpy(rows)))
            literals = number_format.to_literals([text or "" for text in rest.values])
            if number_format.mark == mark:
                break
        if None in literals:
            index = literals.index(None)
            raise self._make_ambiguity_error(
                rest.values[index], records[rows[rest.indices == index][0]]
            )
        parsed = list(map(parse_float, literals))
        if len(rows):
            numbers = numbers.copy()
            numbers[rows] = np.array(parsed, np.float64)[rest.indices]
        numbers = self._markers.mask_cells(numbers)
        is_invalid = np.array([v is None and bool(t) for v, t in zip(parsed, rest.values)], bool)
        if not is_invalid.any():
            return numbers, {}
        cells, invalid = numbers.tolist(), dict[str, int]()
        for row, index in zip(rows.tolist(), rest.indices.tolist()):
            if is_invalid[index]:
                cells[row] = rest.values[index]
                invalid.setdefault(cells[row], row)
        return cells, invalid


def _find_first_rows(indices: Ints) -> dict[int, int]:
    """Map each index that occurs to its first row. A dictionary may also have unused values."""
    return dict(zip(*(array.tolist() for array in np.unique(indices, return_index=True))))


def _parse_plain_numbers(texts: Any, mark: str | None) -> tuple[Floats, Ints]:
    """Return the numbers that pyarrow can parse, and the rows of the other nonempty cells."""
    if mark != ".":
        texts = pc.replace_substring(texts, ".", "!")
        texts = pc.replace_substring(texts, ",", ".") if mark else texts
    with suppress(pa.ArrowInvalid):
        array = nullify_empty(texts).cast(pa.float64())
        numbers = read_arrow_numbers(array, np.nan)
        if np.isfinite(numbers).sum() == len(array) - array.null_count:
            return numbers, np.zeros(0, np.int64)
    # Without a mark, the integers are needed too, as evidence of the column's format.
    is_plain = pc.match_substring_regex(texts, NUMBER_PATTERN if mark else "^$x")
    array = pc.if_else(is_plain, texts, pa.nulls(len(texts), texts.type)).cast(pa.float64())
    return read_arrow_numbers(array, np.nan), np.flatnonzero(~read_arrow_numbers(is_plain))


def infer_states(
    texts: Collection[str], domain: Domain, number_format: NumberFormat | None
) -> dict[str, Any]:
    """Return the value that each text of an open domain stands for: all have the same type.

    Args:
        texts: The distinct cells.
        domain: The open domain.
        number_format: The file's, if its numbers may be written other than as Python does.
    """
    if len(texts) > len(_BOOLEANS) and any(map(str.isalpha, texts)):
        return {text: text for text in texts}
    booleans = {text: _BOOLEANS.get(text.casefold()) for text in texts}
    literals = number_format.to_literals(list(texts)) if number_format else texts
    numbers = dict(zip(texts, map(_parse_exact_number, literals)))
    for values in [booleans] * (domain.fallback is None) + [numbers]:
        # 1 and 1.0 are two labels if both occur, as are True and TRUE.
        if None not in values.values() and len(set(values.values())) == len(values):
            return values
    return {text: text for text in texts}


def _parse_exact_number(text: str | None) -> float | None:
    """Return the number that prints as `text`. 007 and 1.50 are labels."""
    if not text or len(text) > 24 or (number := parse_float(text)) is None:
        return None
    number = int(text) if text.lstrip("-").isdecimal() else number
    return number if isfinite(number) and str(number) == text else None
