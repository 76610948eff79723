"""Matches the values that callers pass with the states of a domain."""

from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from functools import cached_property
from operator import itemgetter
from typing import Any
from unicodedata import normalize

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.columns import Codes, Likelihood, is_missing, list_cells
from pgmc_runtime.engine_loader import import_engine
from pgmc_runtime.errors import BadEvidence, format_suggestion, format_value
from pgmc_runtime.nodes import Domain, State

__all__ = ["Codes", "Likelihood", "StateEncoder", "codes", "is_missing", "likelihood"]

MISSING, UNKNOWN, SOFT = -1, -2, -3

_CELLS_PER_BLOCK = 1 << 16  # bounds the Python objects that exist at once


def likelihood(weights: ArrayLike | Mapping[Any, float]) -> Likelihood:
    """Return soft evidence: a weight for each state, in order or by label. It is not normalized.

    For a node array or a column of rows, `weights` may have those axes before the state axis.
    """
    return Likelihood(weights)


def codes(positions: ArrayLike) -> Codes:
    """Return evidence as state indices; -1 is a missing value.

    Raises:
        BadEvidence: `positions` are not integers.
    """
    array = np.asanyarray(positions)
    if array.dtype.kind not in "iub" and array.size:
        raise BadEvidence(f"codes must be integers, not {array.dtype}")
    if array.dtype == np.uint64:  # the largest value would wrap around to -1
        array = np.minimum(array, np.iinfo(np.int64).max)
    signed: Any = array if array.dtype.kind == "i" else array.astype(np.int64)
    return Codes(np.asarray(signed.filled(MISSING) if hasattr(signed, "mask") else signed))


def list_spellings(value: Any) -> list[str]:
    """Return the texts that stand for a value. The first is its text state: "2031-03-01"."""
    if isinstance(value, bool | np.bool_):
        return [str(value), str(value).lower(), str(value).upper()]
    text = str(value.astype("M8[us]").item() if isinstance(value, np.datetime64) else value)
    suffixes = ("",) if isinstance(value, str) else (" 00:00:00", ".0")
    return [normalize("NFC", text).removesuffix(suffix) for suffix in suffixes]


class StateEncoder(dict[Any, int]):
    """Maps any value to its state index, or to MISSING, UNKNOWN, or SOFT (a set or likelihood).

    Attributes:
        states: The states of the domain.
        dtype: The smallest signed integer type that holds every result.
        fallback_index: The result for a scalar that is no state: the `else` state, or UNKNOWN.
    """

    def __init__(self, domain: Domain) -> None:
        self.states: Sequence[State] = tuple(domain.states or ())
        super().__init__((state, index) for index, state in enumerate(self.states))
        self.fallback_index = UNKNOWN if domain.fallback is None else self[domain.fallback]
        self.dtype = np.min_scalar_type(-max(len(self.states) + 1, 4))
        others = [item for item in self.items() if not (type(item[0]) is str and item[0].isascii())]
        self._has_numbers = any(not isinstance(state, str) for state, _ in others)
        self.update({t: i for s, i in others for t in list_spellings(s) if t not in self})
        self[None] = self[np.nan] = MISSING
        # For small domains, `encode_column` packs these straight into an int8 buffer.
        self._bytes = {k: i % 256 for k, i in self.items()} if self.dtype == np.int8 else {}

    def __missing__(self, value: Any) -> int:
        if type(value) is str and not self._has_numbers:  # an unknown word, usually
            return self.get(normalize("NFC", value), self.fallback_index)
        if (is_null := is_missing(value)) or isinstance(value, (tuple, bytes, Set, Likelihood)):
            return MISSING if is_null else UNKNOWN if isinstance(value, (tuple, bytes)) else SOFT
        candidates: list[Any] = list_spellings(value)
        if self._has_numbers and "_" not in (text := candidates[0]):
            with suppress(ValueError):  # a large integer must not be rounded to its neighbor
                candidates.append(int(text) if text.strip("+- ").isdecimal() else float(text))
        return next((self[key] for key in candidates if key in self), self.fallback_index)

    def encode_value(self, value: Any) -> int:
        """Like `self[value]`, but also for unhashable values and for `Codes` of one index."""
        if isinstance(value, Codes) or (isinstance(value, np.ndarray) and not value.ndim):
            array = value.state_indices if isinstance(value, Codes) else value
            return UNKNOWN if array.ndim else int(self.encode_column(value)[0])
        try:
            return self[value]
        except TypeError:
            return SOFT if isinstance(value, Set) else UNKNOWN

    def encode_column(self, cells: Any) -> Ints:
        """Return a new flat array with the result for each cell of a column (see `columns`)."""
        if isinstance(cells, np.ndarray):
            cells = cells.ravel()
            if len(cells) > 64 and cells.dtype.kind in "biuf" and not hasattr(cells, "mask"):
                return self._encode_numeric(cells)
        elif isinstance(cells, Codes):
            result = (flat := cells.state_indices.ravel()).astype(self.dtype)
            if len(flat) and (flat.min() < MISSING or flat.max() >= len(self.states)):
                result[(flat < MISSING) | (flat >= len(self.states))] = UNKNOWN
            return result
        elif hasattr(cells, "map_values"):
            return cells.map_values(self.encode_column, MISSING)  # type: ignore[no-any-return]
        if len(cells) > _CELLS_PER_BLOCK and type(cells) in (list, np.ndarray):
            starts = range(0, len(cells), size := _CELLS_PER_BLOCK)
            return np.concatenate([self.encode_column(cells[i : i + size]) for i in starts])
        if len(cells := cells if type(cells) is list else list_cells(cells)) > 1:
            with suppress(KeyError, TypeError):  # unless a cell is not spelled as its state
                return np.frombuffer(bytearray(itemgetter(*cells)(self._bytes)), np.int8)
        try:
            return np.fromiter(map(self.__getitem__, cells), self.dtype, len(cells))
        except TypeError:
            return np.fromiter(map(self.encode_value, cells), self.dtype, len(cells))

    def _encode_numeric(self, cells: NDArray[Any]) -> Ints:
        if cells.dtype.kind != "f" and int(high := cells.max()) - int(low := cells.min()) < 64:
            span = [*map(type(low.item()), range(int(low), int(high) + 1))]
            if (table := self.encode_column(span)).tolist() == span:  # each is its own index
                return cells.astype(self.dtype)
            return np.asarray(table.take(np.subtract(cells, low, dtype=np.intp, casting="unsafe")))
        return self.encode_column(list_cells(keys := np.unique(cells)))[keys.searchsorted(cells)]

    def encode_likelihood(self, value: Likelihood | Set[Any], name: str) -> Floats:
        """Return the log weights of soft evidence on the node `name`, shape (..., state_count).

        Raises:
            BadEvidence: A label is no state, or the weights are invalid.
        """
        source = value.weights if isinstance(value, Likelihood) else dict.fromkeys(value, 1.0)
        if hasattr(source, "to_numpy"):
            source = import_engine("inputs.frames").to_labeled(source)
        is_labeled = isinstance(source, Mapping)
        indices = [self.require_index(label, name) for label in source] if is_labeled else []
        try:
            weights = np.array(list(source.values()) if is_labeled else source, np.float64)
        except TypeError, ValueError:
            raise BadEvidence(f"a likelihood for {name} must be numbers") from None
        if is_labeled:
            labeled, weights = weights, np.zeros((*weights.shape[1:], len(self.states)))
            weights[..., indices] = np.moveaxis(labeled, 0, -1)
        if weights.shape[-1:] != (size := len(self.states),):
            raise BadEvidence(f"a likelihood for {name} needs {size} weights, not {weights.shape}")
        if not np.all((weights >= 0) & (weights < np.inf)):
            raise BadEvidence(f"a likelihood for {name} must be finite and not negative")
        with np.errstate(divide="ignore"):
            return np.log(weights)

    def require_index(self, value: Any, name: str) -> int:
        """Return the state index of `value`, or raise `BadEvidence` about the node `name`."""
        if (index := self.encode_value(value)) < 0:
            raise BadEvidence(self.format_error(value, name))
        return index

    def format_error(self, value: Any, name: str) -> str:
        """Return the message for a `value` that is no state of the node `name`."""
        if isinstance(value, Codes):
            return f"the codes of {name} run from -1 to {len(self.states) - 1}: {value[0]}"
        if isinstance(value, list | tuple | np.ndarray):
            return f"{name} takes one state; use a set for one of several, or given_rows for cases"
        return f"{name} has no state {format_value(value)}; {format_suggestion(value, self.states)}"

    @cached_property
    def is_identity(self) -> bool:
        """Whether each state is its own index."""
        return self.array.dtype == np.intp and self.states == tuple(range(len(self.states)))

    @cached_property
    def array(self) -> NDArray[Any]:
        """The states as an array. Text is not fixed-width, which would pad every cell."""
        return np.array(self.states, object if str in map(type, self.states) else None)
