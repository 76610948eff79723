"""Counts the values of a column, from which fitting takes open states and feature vocabularies."""

from collections import Counter
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np

from pgmc_engine.inputs.frames import TypedColumn
from pgmc_runtime import BadEvidence
from pgmc_runtime.columns import Codes, Likelihood, flatten_features, is_missing, list_cells


class CategoryCounts(Counter[Any]):
    """The counts of a categorical column. The keys are its categories, in order, used or not."""


def merge_counts(first: Counter[Any], second: Counter[Any]) -> Counter[Any]:
    """Return the sum of two counts. Unlike `+`, it keeps unused categories and their order."""
    if isinstance(second, CategoryCounts) and not isinstance(first, CategoryCounts):
        first, second = second, first
    (merged := first.copy()).update(second)
    return merged


def count_states(cells: Any, name: str) -> Counter[Any]:
    """Count the scalars in a column of the node `name`, at any depth, except missing values.

    Raises:
        BadEvidence: The column has state indices or likelihoods instead of states.
    """
    if isinstance(cells, Codes | Likelihood):
        raise BadEvidence(f"the states of {name} come from the data, so it must name them")
    if type(cells) is np.ndarray and cells.dtype.kind in "biuf":
        values, counts = np.unique(cells, return_counts=True)
        pairs: Any = zip(list_cells(values), counts.tolist())
    elif isinstance(cells, TypedColumn):
        counts = np.bincount(cells.indices.astype(np.intp) + 1, minlength=len(cells.values) + 1)
        pairs = zip(list_cells(cells.values), counts[1:].tolist())
    else:
        pairs = Counter(_flatten_cells(list_cells(cells))).items()
    is_categorical = getattr(cells, "is_categorical", False) is True
    result = CategoryCounts() if is_categorical else Counter()
    for value, count in pairs:
        if (count or is_categorical) and (type(value) is str or not is_missing(value)):
            result[value] = result.get(value, 0) + count
    return result


def _flatten_cells(cells: list[Any]) -> list[Any]:
    """Return the scalars in nested cells. Likelihoods and state indices name no state."""
    types = {t for t in set(map(type, cells)) if hasattr(t, "__len__") or t is Likelihood}
    if not (nested := {t for t in types if not issubclass(t, str | bytes)}):
        return cells
    return _flatten_cells([*(_list_items(c) if type(c) in nested else [c]) for c in cells])


def _list_items(cell: Any) -> list[Any]:
    if isinstance(cell, Codes | Likelihood | Mapping):
        return list(cell.values()) if isinstance(cell, Mapping) else []
    return list_cells(cell.ravel() if isinstance(cell, np.ndarray) else cell)


def count_features(rows: list[Any]) -> Counter[Any]:
    """Count the feature names in rows. An invalid row is left for the encoder to report.

    Raises:
        BadEvidence: A feature is not hashable.
    """
    if not set(map(type, rows := flatten_features(rows))) <= {list, tuple, dict}:
        rows = [row for row in rows if hasattr(row, "__len__") and not isinstance(row, str)]
    try:
        return Counter(chain.from_iterable(rows))
    except TypeError:
        raise BadEvidence("features must be names") from None
