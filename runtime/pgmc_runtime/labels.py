"""Arranges a caller's nested or labelled values along the axes of a node array or a param."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from pgmc_runtime.columns import Codes, Likelihood, get_cell, is_missing, is_sequence, to_column
from pgmc_runtime.engine_loader import import_engine
from pgmc_runtime.errors import BadEvidence, Unfitted, format_suggestion
from pgmc_runtime.nodes import Domain, Param
from pgmc_runtime.states import StateEncoder

type Axes = Sequence[Domain | int]  # an int is the length of an axis without labels


def align_labels(value: Any, axes: Axes, name: str) -> Any:
    """Return a mapping or a pandas object as a list or array in the order of the axes' labels.

    A label that `value` lacks gets None. Any other value is returned unchanged.

    Raises:
        BadEvidence: A label is unknown or repeated.
    """
    if hasattr(value, "iloc") and any(isinstance(axis, Domain) for axis in axes):
        return import_engine("inputs.labels").align_pandas(value, axes, name)
    if not isinstance(value, Mapping) or not isinstance(axes[0], Domain):
        return value
    encoder, items = StateEncoder(axes[0]._replace(fallback=None)), dict[int, Any]()
    for key, item in value.items():  # a tuple has a label for each of several axes
        first, *rest = key if isinstance(key, tuple) and len(axes) > 1 else (key,)
        if (index := encoder.require_index(first, f"an axis of {name}")) in items and not rest:
            raise BadEvidence(f"{name} has two values for the label {first!r:.80}")
        inner = tuple(rest) if rest[1:] else rest and rest[0]
        items[index] = {**items.get(index, {}), inner: item} if rest else item
    return [items.get(index) for index in range(axes[0].size)]


def flatten_cells(value: Any, axes: Axes, name: str) -> Any:
    """Return the cells of `value` as one column, in row-major order. None stands for any part.

    Raises:
        BadEvidence: `value` does not have the shape of `axes`.
    """
    if not axes or (type(value) is list and axes == (len(value),)):
        return value if axes else [value]
    shape = tuple([axis if isinstance(axis, int) else axis.size for axis in axes])
    array = value.state_indices if isinstance(value, Codes) else value
    if isinstance(array, np.ndarray) and array.shape == shape:
        return value if isinstance(value, Codes) else array.ravel()
    if isinstance(value, Likelihood) and np.shape(value.weights)[:-1] == shape:
        return list(map(Likelihood, np.reshape(value.weights, (prod(shape), -1))))
    if is_missing(value := align_labels(value, axes, name)):
        return [None] * prod(shape)
    rank = getattr(value, "ndim", 1)
    value = np.asarray(value) if rank > 1 and hasattr(value, "to_numpy") else to_column(value)
    if not (is_sequence(value) and len(value) == shape[0] and rank <= len(shape)):
        actual = getattr(array, "shape", None) or (is_sequence(value) and (len(value),))
        raise BadEvidence(f"{name} needs values of shape {shape}, not {actual or 'a single value'}")
    if len(shape) == 1:
        return value
    parts, count = [flatten_cells(part, axes[1:], name) for part in value], prod(shape[1:])
    if parts and all(type(part) is np.ndarray and part.dtype == parts[0].dtype for part in parts):
        return np.concatenate(parts)
    return [*(p if type(p) is list else [get_cell(p, i) for i in range(count)]) for p in parts]


def convert_param(params: Mapping[str, Param], key: Any, value: Any) -> Param:
    """Return the param named `key` with a checked copy of `value`, aligned by any labels."""
    if (param := params.get(key) or params.get(str(key).replace(" ", ""))) is None:
        raise BadEvidence(f"there is no param {key!r:.80}; {format_suggestion(key, params)}")
    name, shape = param.name, tuple(axis.size for axis in param.axes)
    if any(axis.states is None for axis in param.axes):
        raise Unfitted(f"{name} has no shape until its states are fitted to data")
    cells = flatten_cells(value, param.axes, name)
    try:
        array = np.array(cells, np.float64).reshape(shape)
    except TypeError, ValueError:
        raise BadEvidence(f"{name} must be an array of numbers, with the shape {shape}") from None
    if np.isnan(array).any() or (param.role == "energy" and np.isneginf(array).any()):
        raise BadEvidence(f"{name} cannot have a missing value, NaN, or an energy of -inf")
    if param.role in ("p", "psi") and not np.all((array >= 0) & (array < np.inf)):
        raise BadEvidence(f"the entries of {name} must be finite and not negative")
    sums = array.sum(axis=-1, keepdims=True) if param.role == "p" else np.ones(())
    if (is_off := np.abs(sums - 1) > 1e-6).any():
        raise BadEvidence(f"a row of {name} sums to {sums[is_off][0]:.9g}, not 1")
    array /= np.where(np.abs(sums - 1) > 1e-15, sums, 1)
    return param._replace(value=array)
