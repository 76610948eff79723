"""Converts the frames and series of pandas, polars and pyarrow to the runtime's columns.

The libraries are recognized by their attributes and never imported, because a standalone module
has only numpy. A series becomes:

- a numpy array, if it has floats (a null is NaN), or integers or booleans without nulls;
- a list, if it has nested cells or arbitrary Python objects;
- a `TypedColumn` otherwise, so that a null is never a value and an integer never a float.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmc_runtime.arrays import Ints
from pgmc_runtime.columns import list_cells
from pgmc_runtime.errors import BadEvidence, format_list

_MIN_DICTIONARY_ROWS = 2000  # fewer rows of text are faster to match one by one
_ARROW_NUMBERS = {"halffloat": "f2", "float": "f4", "double": "f8"} | {
    f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


@dataclass(eq=False)
class TypedColumn(Sequence[Any]):
    """A dictionary-encoded column: cell i is `values[indices[i]]`, or null if the index is -1."""

    values: Any  # a list or an array
    indices: Ints
    is_categorical: bool = False  # `values` are declared categories, in order; some may be unused

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, row: Any) -> Any:
        return None if self.indices[row] < 0 else self.values[self.indices[row]]

    def __iter__(self) -> Iterator[Any]:
        return map([*list_cells(self.values), None].__getitem__, self.indices.tolist())

    def map_values(self, encode: Callable[[Any], NDArray[Any]], null_value: Any) -> NDArray[Any]:
        """Return `encode(self.values)` expanded to the rows, with `null_value` for each null."""
        encoded = encode(self.values)
        return np.append(encoded, np.array(null_value, encoded.dtype)).take(self.indices)


def format_label(label: Any) -> str:
    """Return the name for a column label. A MultiIndex label ("s", 3, 4) is `s[3,4]`."""
    if not isinstance(label, tuple):
        return str(label)
    name, *indices = [str(level) for level in label if level != ""] or [""]
    return f"{name}[{','.join(indices)}]" if indices else name


def split_frame(frame: Any, index_names: Collection[Any] = ()) -> tuple[dict[str, Any], int]:
    """Return the unconverted series of a frame by name, and its row count.

    Args:
        frame: A pandas or polars frame, or a pyarrow table.
        index_names: Names under which a level of a pandas index counts as a column.

    Raises:
        BadEvidence: The frame is lazy, or two columns have the same name.
    """
    if hasattr(type(frame), "collect") or hasattr(frame, "__dask_graph__"):
        raise BadEvidence("the data frame is lazy; call its collect() or compute() first")
    if hasattr(type(frame), "iloc"):
        pairs = [(format_label(label), series) for label, series in frame.items()]
        for level, name in enumerate(frame.index.names):
            if name is not None and name in index_names and name not in frame.columns:
                pairs.append((str(name), frame.index.get_level_values(level)))
    elif hasattr(frame, "column_names"):
        pairs = list(zip(frame.column_names, frame.columns))
    else:
        pairs = [(str(name), frame[name]) for name in frame.columns]
    return _to_unique_mapping(pairs, "columns"), len(frame)


def _to_unique_mapping(pairs: list[tuple[Any, Any]], noun: str) -> dict[Any, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        repeated = [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]
        raise BadEvidence(f"{noun} repeat: {format_list(repeated)}")
    return mapping


def to_labeled(value: Any) -> Any:
    """Return a pandas series as a mapping by its index, and a frame as one by its columns.

    Without labels, as with the default index of pandas, the result is an array.

    Raises:
        BadEvidence: A label repeats.
    """
    if is_frame := hasattr(type(value), "columns"):
        labels = getattr(value, "column_names", value.columns)
    else:
        labels = value.index if hasattr(type(value), "iloc") else None
    array = np.asarray(value)
    is_range = type(labels).__name__ == "RangeIndex" and list(labels) == [*range(len(labels))]
    if labels is None or is_range:
        return array
    return _to_unique_mapping(list(zip(labels, array.T if is_frame else array)), "labels")


def convert_series(series: Any) -> Any:
    """Return a series as a column, as described for this module. A frame is returned unchanged."""
    if hasattr(type(series), "columns"):
        return series
    if hasattr(type(series), "to_pylist"):
        return _convert_arrow(series)
    if hasattr(type(series), "to_physical"):
        return _convert_polars(series)
    if hasattr(type(series), "factorize"):
        return _convert_pandas(getattr(series, "array", series), series.dtype)
    return series.to_numpy()


def _mask_nulls(values: NDArray[Any], null_mask: NDArray[np.bool_]) -> Any:
    if not null_mask.any():
        return values
    if values.dtype.kind == "f":
        return np.where(null_mask, np.nan, values)
    indices = np.where(null_mask, -1, np.cumsum(~null_mask) - 1)
    return TypedColumn(values[~null_mask], indices)


def _convert_pandas(array: Any, dtype: Any) -> Any:
    if isinstance(dtype, np.dtype) and dtype.kind not in "mM":
        return np.asarray(array).tolist() if dtype.kind == "O" else np.asarray(array)
    if hasattr(dtype, "pyarrow_dtype"):
        return _convert_arrow(array.__arrow_array__())
    if hasattr(dtype, "categories"):
        categories = dtype.categories
        values = categories.to_numpy() if categories.dtype.kind in "biuf" else categories.tolist()
        return TypedColumn(values, array.codes, True)
    if hasattr(dtype, "numpy_dtype") and dtype.kind in "biuf":
        return _mask_nulls(array.to_numpy(dtype.numpy_dtype, na_value=0), array.isna())
    if len(array) < _MIN_DICTIONARY_ROWS and dtype.type is str:
        return array.to_numpy(object, na_value=None).tolist()
    indices, values = array.factorize()
    return TypedColumn(np.asarray(values, object).tolist(), indices)


def _convert_polars(series: Any) -> Any:
    dtype = series.dtype
    type_name = str(dtype.base_type())
    if dtype.is_float():
        return series.to_numpy()
    if (dtype.is_integer() and "128" not in type_name) or type_name == "Boolean":
        if not series.has_nulls():
            return series.to_numpy()
        return _mask_nulls(
            series.fill_null(strategy="zero").to_numpy(), series.is_null().to_numpy()
        )
    if type_name == "Enum":
        indices = series.to_physical().cast(int).fill_null(-1).to_numpy()
        return TypedColumn(dtype.categories.to_list(), indices, True)
    if type_name not in ("String", "Categorical") or len(series) < _MIN_DICTIONARY_ROWS:
        return series.to_list()
    series = series.cast(str)
    values = series.unique().drop_nulls()
    indices = series.replace_strict(values, np.arange(len(values)), default=-1, return_dtype=int)
    return TypedColumn(values.to_list(), indices.to_numpy())


def _join_chunks(array: Any) -> Any:
    if not hasattr(array, "chunks"):
        return array
    return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()  # which copies


def read_arrow_numbers(array: Any, fill_value: Any = 0) -> NDArray[Any]:
    """Return pyarrow numbers or booleans as a numpy array, with `fill_value` for each null.

    It reads the buffer, since `to_numpy` imports pandas, which takes longer than most commands.
    """
    array = _join_chunks(array)
    if str(array.type) == "bool":
        return read_arrow_numbers(array.cast("uint8"), fill_value).view(bool)
    dtype = np.dtype(_ARROW_NUMBERS[str(array.type)])
    if not len(array):
        return np.zeros(0, dtype)
    values = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
    if not array.null_count:
        return values
    return np.where(read_arrow_numbers(array.is_null()), fill_value, values)


def _convert_arrow(array: Any) -> Any:
    array = _join_chunks(array)
    type_name = str(array.type)
    if type_name == "bool" or type_name in _ARROW_NUMBERS:
        values: Any = read_arrow_numbers(array)
        return (
            _mask_nulls(values, read_arrow_numbers(array.is_null())) if array.null_count else values
        )
    if type_name.startswith("extension<pandas."):  # periods and intervals, stored as numbers
        dtype = array.type.to_pandas_dtype()
        return _convert_pandas(dtype.__from_arrow__(array), dtype)
    if type_name.removeprefix("large_").removesuffix("_view") in ("string", "binary"):
        try:  # some writers store text as bytes
            array = (
                array if type_name == "string" else array.cast("large_string")
            ).dictionary_encode()
        except ValueError:
            return array.to_pylist()
    elif not type_name.startswith("dictionary"):
        return array.to_pylist(maps_as_pydicts="strict")
    is_text = "string" in str(array.dictionary.type)
    values = array.dictionary.to_pylist() if is_text else _convert_arrow(array.dictionary)
    values = list(values) if isinstance(values, TypedColumn) else values
    indices = array.indices.cast("int32")
    if indices.null_count:  # without a branch for each row, which random nulls would mispredict
        raw = np.frombuffer(indices.buffers()[1], np.int32, len(indices), indices.offset * 4)
        indices = raw | -read_arrow_numbers(indices.is_null()).view(np.int8)
    else:
        indices = read_arrow_numbers(indices)
    return TypedColumn(values, indices, type_name.startswith("dictionary"))
