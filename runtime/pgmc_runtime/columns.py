"""Splits tables into columns, and reads their cells.

A column is a list, a numpy array (masked or not), `Codes`, or the engine's `TypedColumn`, to
which the engine converts the series of data frame libraries.
"""

from collections.abc import Collection, Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.engine_loader import import_engine
from pgmc_runtime.errors import BadEvidence, format_list

_NUMBER_TYPES = {int, float, bool, np.float64, np.float32, np.int64}


@dataclass(eq=False)
class Likelihood:
    """Soft evidence; see `likelihood`."""

    weights: Any


class Codes(NamedTuple):
    """State indices instead of states; see `codes`."""

    state_indices: Ints


def is_missing(value: object) -> bool:
    """Return whether `value` is None, NaN, or a null of numpy or pandas."""
    if isinstance(value, (float, np.generic, Number)):
        return bool(value != value)
    return value is None or type(value).__name__ in ("NAType", "NaTType", "MaskedConstant")


def extract_columns(table: Any, ignore: Any = (), index_names: Any = ()) -> tuple[Any, int]:
    """Return the columns of a table by name, and its row count.

    Args:
        table: A data frame, a mapping of columns, or an iterable of mappings.
        ignore: Names of columns to omit.
        index_names: Names under which a level of a pandas index counts as a column.

    Raises:
        BadEvidence: `table` is none of these, or its columns differ in length.
    """
    if hasattr(table, "columns") and not isinstance(table, Mapping):
        table, row_count = import_engine("inputs.frames").split_frame(table, index_names)
    elif isinstance(table, Mapping):
        lengths = {name: _count_rows(name, column) for name, column in table.items()}
        if len(named := {count: f"{name} has {count}" for name, count in lengths.items()}) > 1:
            raise BadEvidence(f"columns differ in length: {format_list(named.values())}")
        row_count = max(lengths.values(), default=0)
    else:
        rows = list(table) if isinstance(table, Iterable) else [table]
        if not all(issubclass(row_type, Mapping) for row_type in set(map(type, rows))):
            raise BadEvidence("rows must be a data frame, a mapping of columns or a list of rows")
        names, row_count = dict.fromkeys([*row for row in rows]), len(rows)
        table = {name: [row.get(name) for row in rows] for name in names}
    ignored = {ignore} if isinstance(ignore, str) else set(map(str, ignore))
    return {str(k): to_column(v) for k, v in table.items() if str(k) not in ignored}, row_count


def _count_rows(name: str, column: Any) -> int:
    column = column.state_indices if isinstance(column, Codes) else column
    if isinstance(column, Likelihood) and isinstance(column := column.weights, Mapping):
        column = next(iter(column.values()), None)
    if not is_sequence(column):
        raise BadEvidence(f"column {name!r} must be a list or an array, with a value for each row")
    return len(column)


def is_sequence(value: Any) -> bool:
    """Return whether `value` is an ordered collection of cells, and not one cell."""
    if type(value) is not list and isinstance(value, (str, bytes, Mapping, Set, Codes)):
        return False
    return hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0


def to_column(value: Any) -> Any:
    """Return a series of a data frame library as a column, and any other value unchanged."""
    is_series = hasattr(value, "to_numpy") and hasattr(value, "__len__")
    return import_engine("inputs.frames").convert_series(value) if is_series else value


def get_cell(cells: Any, index: int) -> Any:
    """Return one cell of a flat column."""
    return Codes(np.array(cells[0].flat[index])) if isinstance(cells, Codes) else cells[index]


def list_cells(cells: Any) -> list[Any]:
    """Return a new list of a column's cells. A float32 becomes the decimal that prints it."""
    if not isinstance(cells, np.ndarray):
        return list(to_column(cells))
    if (kind := cells.dtype.kind) == "f" and cells.itemsize < 8:
        cells = cells.astype(str).astype(float)
    return (cells.astype(f"{kind}8[us]") if kind in "mM" else cells).tolist()  # type: ignore[no-any-return]


def flatten_features(rows: list[Any]) -> list[Any]:
    """Return each row of a features input as a list of names, or a flat mapping to weights.

    As in CRFsuite, `{"word": "owls", "next": {"cap": 2}}` is `{"word:owls": 1, "next:cap": 2}`.
    """
    return [r if type(r) is list and r and type(r[0]) is str else _flatten_row(r) for r in rows]


def _flatten_row(features: Any) -> Any:
    if type(features) is list and set(map(type, features)) == {tuple}:  # a map, as pandas reads it
        features = {pair[0]: pair[-1] for pair in features}
    if not isinstance(features, Mapping) or set(map(type, features.values())) <= _NUMBER_TYPES:
        return features
    flat: dict[Any, Any] = {}
    for name, value in features.items():
        if isinstance(value := [value] if isinstance(value, str) else value, Collection):
            inner = value if isinstance(value, Mapping) else dict.fromkeys(map(str, value), 1)
            flat |= {f"{name}:{key}": weight for key, weight in _flatten_row(inner).items()}
        elif value is not None:  # a struct column has a null for each absent feature
            flat[name] = value
    return flat


def encode_numbers(cells: Any) -> Floats:
    """Return a new float64 array of a flat column: NaN if a cell is missing, inf if no number.

    A duration or a date is no number, since its tick count depends on its unit.
    """
    if hasattr(cells := to_column(cells), "map_values"):
        return cells.map_values(encode_numbers, np.nan)  # type: ignore[no-any-return]
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf":
        numbers: Any = cells.astype(np.float64).reshape(len(cells))
        return np.asarray(numbers.filled(np.nan) if hasattr(numbers, "mask") else numbers)
    if set(map(type, cells)) - _NUMBER_TYPES <= {type(None)}:
        with suppress(OverflowError):
            return np.array(cells, np.float64)
    return np.fromiter(map(_encode_number, cells), np.float64, len(cells))


def _encode_number(cell: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        is_number = not isinstance(cell, np.timedelta64 | np.datetime64 | np.complexfloating)
        if is_number and "_" not in str(cell) and (number := float(cell)) == number:  # not "nan"
            return number
    return np.nan if is_missing(cell) else np.inf
