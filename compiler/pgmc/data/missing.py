"""The values that `missing=` declares to be missing."""

import re
from collections.abc import Collection, Mapping, Set
from typing import Any

import numpy as np

from pgmc.tabular.cells import parse_float
from pgmc_engine.inputs.frames import TypedColumn
from pgmc_runtime.columns import Codes, Likelihood, is_sequence, list_cells
from pgmc_runtime.nodes import Node
from pgmc_runtime.states import list_spellings

_QUOTED = re.compile(r"""(["'])(.+)\1""")
_DECIMAL_COMMA = re.compile(r",(?!\d{3}$)")
_TRAILING_ZEROS = re.compile(r"(-?\d+)(?!,\d{3}$)(?:[.,]0+|([.,]\d*?[1-9])0*)")  # not 1,000


def _normalize_marker(text: str) -> str:
    """Remove enclosing quotes, and the zeros of -999.0 or -9.90."""
    text = quoted[2] if (quoted := _QUOTED.fullmatch(text)) else text
    return number[1] + (number[2] or "") if (number := _TRAILING_ZEROS.fullmatch(text)) else text


class MissingMarkers:
    """A set of values, matched alike as text and as numbers of any width."""

    def __init__(self, markers: Collection[Any]) -> None:
        self._texts = {_normalize_marker(text) for m in markers for text in list_spellings(m)}
        numbers = (parse_float(_DECIMAL_COMMA.sub(".", text)) for text in self._texts)
        self._numbers = [number for number in numbers if number is not None]

    def __contains__(self, value: Any) -> bool:
        return not self._texts.isdisjoint(map(_normalize_marker, list_spellings(value)))

    def __bool__(self) -> bool:
        return bool(self._texts)

    def mask_column(self, cells: Any, node: Node) -> Any:
        """Like `mask_cells`, for a column of `node`. A feature's name or weight is no marker."""
        if node.kind != "features" or not self._texts:
            return self.mask_cells(cells)
        return [None if isinstance(c, str) and c in self else c for c in list_cells(cells)]

    def mask_cells(self, cells: Any) -> Any:
        """Return a column, or a nested cell, with each marker replaced by a null."""
        if not self._texts or isinstance(cells, Codes | Likelihood | Set):
            return cells
        if isinstance(cells, Mapping):
            return {label: self.mask_cells(cell) for label, cell in cells.items()}
        if isinstance(cells, TypedColumn):
            is_marker = np.array([*map(self.__contains__, list_cells(cells.values)), True])
            values = [value for value in list_cells(cells.values) if value not in self]
            indices = np.where(is_marker, -1, np.cumsum(~is_marker) - 1)[cells.indices]
            return TypedColumn(values, indices, cells.is_categorical)
        if type(cells) is np.ndarray and cells.dtype.kind == "f":
            return np.where(np.isin(cells, np.array(self._numbers, cells.dtype)), np.nan, cells)
        if type(cells) is np.ndarray and cells.dtype.kind in "iu" and cells.ndim == 1:
            return self.mask_cells(TypedColumn(*np.unique(cells, return_inverse=True)))
        if is_sequence(cells):
            return list(map(self.mask_cells, list_cells(cells)))
        return None if cells in self else cells
