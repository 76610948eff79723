"""Groups the rows of a table into sequences by a key column."""

from typing import Any

import numpy as np

from pgmc_engine.inputs.frames import TypedColumn
from pgmc_runtime.arrays import Ints
from pgmc_runtime.columns import Codes, is_missing, list_cells, to_column
from pgmc_runtime.errors import BadEvidence


def factorize_keys(keys: Any) -> tuple[list[Any], Ints]:
    """Return a column's distinct keys in order of appearance, and each row's index among them.

    The index of a row whose key is missing is -1.

    Raises:
        TypeError: A key is not hashable.
    """
    keys = keys.state_indices if isinstance(keys, Codes) else to_column(keys)
    array = keys.indices if isinstance(keys, TypedColumn) else keys
    run_starts: Any = None
    if type(array) is np.ndarray and array.dtype != object and array.ndim == 1:
        # Only the first key of each run is hashed.
        run_starts = np.flatnonzero(np.append(True, array[1:] != array[:-1])[: len(array)])
        keys = array[run_starts] if array is keys else TypedColumn(keys.values, array[run_starts])
    cells = list_cells(keys)
    index_by_key = dict.fromkeys(cells, -1)
    distinct = [key for key in index_by_key if type(key) in (str, int) or not is_missing(key)]
    index_by_key.update(zip(distinct, range(len(distinct))))
    indices = np.fromiter(map(index_by_key.__getitem__, cells), np.int64, len(cells))
    if run_starts is not None:
        indices = np.repeat(indices, np.diff(run_starts, append=len(array)))
    return distinct, indices


def group_rows(keys: Any, name: str) -> tuple[list[Any], Ints]:
    """Like `factorize_keys`, for the column `name` that assigns each row to a sequence.

    Raises:
        BadEvidence: A key is missing, or is not a scalar.
    """
    try:
        distinct, indices = factorize_keys(keys)
    except TypeError:
        raise BadEvidence(f"the column {name} has lists, which identify no sequence") from None
    if indices.min(initial=0) < 0:
        row = int(indices.argmin())
        raise BadEvidence(f"{name} is empty, so the row is in no sequence", [row]).locate(
            f"row {row}"
        )
    return distinct, indices
