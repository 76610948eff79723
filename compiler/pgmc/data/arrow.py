"""Converts columns to pyarrow arrays for output."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
lazy import narwhals

from pgmc_runtime.arrays import compute_offsets
from pgmc_runtime.columns import is_missing, list_cells, to_column
from pgmc_runtime.states import list_spellings


def from_numpy(values: NDArray[Any]) -> Any:
    """Like `pa.array`, which would import pandas. Objects become text; a masked cell is null."""
    is_null: Any = getattr(values, "mask", None)
    values = np.ascontiguousarray(values)
    if values.dtype.kind in "OUT":
        cells = values.tolist()
        texts = [b"" if cell is None else str(cell).encode() for cell in cells]
        is_null = np.array([cell is None for cell in cells]) if b"" in texts else None
        offsets = compute_offsets(np.fromiter(map(len, texts), np.int64, len(texts)))
        arrow_type, buffers = pa.large_string(), [offsets, b"".join(texts)]
    elif values.dtype.kind == "b":
        arrow_type, buffers = pa.bool_(), [np.packbits(values, bitorder="little")]
    elif values.dtype.kind in "iuf":
        arrow_type, buffers = pa.from_numpy_dtype(values.dtype), [values]
    else:
        return pa.array(values)
    validity = pa.py_buffer(np.packbits(~is_null, bitorder="little")) if np.ndim(is_null) else None
    return pa.Array.from_buffers(arrow_type, len(values), [validity, *map(pa.py_buffer, buffers)])


def to_arrow(column: Any) -> Any:
    """Return any column as an array whose type depends on its values, and not on their library."""
    if isinstance(column, np.ndarray) and column.ndim == 1:
        array = from_numpy(column)
    elif isinstance(column, pa.Array | pa.ChunkedArray):
        array = column
    else:
        array = _convert_objects(column)
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    if pa.types.is_dictionary(array.type):
        indices, values = array.indices.cast(pa.int32()), to_arrow(array.dictionary)
        return pa.DictionaryArray.from_arrays(indices, values, ordered=array.type.ordered)
    is_text = array.type in (pa.large_string(), pa.string_view(), pa.null())
    return array.cast(pa.string()) if is_text else array


def _convert_objects(column: Any) -> Any:
    """Return a series or a list as an array; as text if its cells have no common type."""
    if getattr(getattr(column, "dtype", None), "name", "") == "category":
        # pyarrow would turn a null among intervals into a value.
        typed = to_column(column)
        values = (
            [list_spellings(v)[0] for v in typed.values]
            if isinstance(typed.values, list)
            else typed.values
        )
        indices = pa.array(typed.indices, mask=typed.indices < 0)
        return pa.DictionaryArray.from_arrays(indices, values, ordered=column.dtype.ordered)
    with suppress(pa.ArrowException, OverflowError):
        if narwhals.dependencies.is_into_series(column):
            return narwhals.from_native(column, series_only=True).to_arrow()
        return pa.array(list_cells(column), from_pandas=True)
    return pa.array([None if is_missing(c) else list_spellings(c)[0] for c in list_cells(column)])


def make_table(columns: Mapping[str, Any]) -> Any:
    """Return a pyarrow table of any columns."""
    return pa.Table.from_arrays(list(map(to_arrow, columns.values())), list(columns))
