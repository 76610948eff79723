"""Runs `Backtrack` ops, for MAP assignments and backward sampling, and draws categoricals."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from pgmc_engine.plan.ops import Backtrack
from pgmc_runtime.arrays import Floats, Ints

type Chooser = Callable[[Floats], Any]
type States = dict[int, Any]  # variable -> its state index, or an array with one for each path


def backtrack(
    ops: Sequence[Backtrack],
    outputs: Any,
    states: States,
    choose: Chooser,
    is_log: bool,
    rows: Any = None,
) -> States:
    """Extend `states`, which has the plan's kept variables, with the variables of `ops`.

    Args:
        choose: Maps the result of `gather_weights` to a flat index for each path.
        rows: The row of each path, shape (paths,); None for one path through unbatched outputs.
    """
    for op in ops:
        index = choose(gather_weights(op, outputs, states, is_log, rows))
        if rows is not None and index.shape != rows.shape:
            index = np.broadcast_to(index, rows.shape)
        assign_states(op, index, states)
    return states


def gather_weights(op: Backtrack, outputs: Any, states: Any, is_log: bool, rows: Any = None) -> Any:
    """Return the weights of the op's assignments given `states`.

    The shape is `op.shape` without `rows`, and otherwise (assignments, paths or 1).
    """
    parts = []
    for output, axes in op.operands:
        table, index = outputs[output], [states[variable] for variable in axes]
        if rows is None:
            parts.append(table[..., *index])
            continue
        if table.ndim > len(op.shape) + len(axes):
            index += [rows] * (table.shape[-1] > 1)
            table = table if table.shape[-1] > 1 else table[..., 0]
        # `take` is several times faster, unless it must first copy the table.
        can_take = len(index) == 1 and table.flags.c_contiguous
        table = table.take(index[0], axis=-1) if can_take else table[..., *index]
        parts.append(table.reshape(prod(op.shape), -1))
    if len(parts) == 1:
        return parts[0]
    return parts[0] + parts[1] if is_log else parts[0] * parts[1]


def assign_states(op: Backtrack, flat_index: Any, states: States) -> None:
    """Store the assignment at `flat_index` of the op's variables in `states`."""
    if len(op.variables) > 1:
        for variable, size in zip(op.variables[:0:-1], op.shape[::-1]):
            flat_index, states[variable] = divmod(flat_index, size)
    states[op.variables[0]] = flat_index


def find_first_maximum(weights: Floats) -> Ints:
    """Return `weights.argmax(axis=0)`."""
    if (size := len(weights)) > 8 or weights.size < 128 * size * size:
        return np.asarray(weights.argmax(axis=0))
    # argmax scans the short axis column by column, which is many times slower than this.
    maximum, best = weights[0], (weights[min(1, size - 1)] > weights[0]).view(np.int8)
    for index in range(2, size):
        maximum = np.maximum(maximum, weights[index - 1])
        best = np.maximum(best, (weights[index] > maximum).view(np.int8) * index)
    return np.asarray(best, np.intp)


def sample_categorical(weights: Floats, uniforms: Floats, columns: Ints | None = None) -> Ints:
    """Return state indices, shape (samples,), by inverting the CDF.

    Args:
        weights: Unnormalized probabilities, shape (states, columns).
        uniforms: Values in [0, 1), shape (samples,).
        columns: The column for each sample. If None, sample i uses column i, or the only one.
    """
    size, column_count = weights.shape
    if column_count == 1 or columns is not None:
        starts = 0 if column_count == 1 or columns is None else columns * size
        return search_cdfs(compute_cdfs(weights.T), starts, size, uniforms)
    threshold = uniforms * np.add.reduce(weights)
    if size > 32:
        return np.asarray((np.cumsum(weights[:-1], axis=0) <= threshold).sum(axis=0))
    cumulative, indices = np.zeros(column_count), np.zeros(column_count, np.intp)
    for row in weights[:-1]:
        cumulative += row
        indices += cumulative <= threshold
    return indices


def sample_one(weights: Floats, uniform: float) -> int:
    """Return what `sample_categorical` gives for one column, without the overhead of arrays."""
    cdf: Any = list(accumulate(weights.tolist())) if len(weights) < 50 else weights.cumsum().data
    return bisect_right(cdf, uniform * cdf[-1], 0, len(cdf) - 1)


def compute_cdfs(weights: Floats) -> Floats:
    """Return the normalized cumulative sums along the last axis, flattened."""
    totals = np.cumsum(weights, axis=-1)
    return (totals / np.maximum(totals[..., -1:], 5e-324)).ravel()


def search_cdfs(cdfs: Floats, starts: Any, size: int, uniforms: Floats) -> Ints:
    """Return the first index above each uniform in `cdfs[start : start + size]`, else the last."""
    if size == 1:
        return np.zeros(len(uniforms), np.intp)
    low = starts
    while size > 1:
        half = size >> 1
        is_below = cdfs[half - 1 :].take(low) <= uniforms
        low, size = low + (is_below if half == 1 else half * is_below), size - half
    indices: Ints = low - starts
    return indices
