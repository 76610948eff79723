"""States, domains and tables as .pgm literals that parse to the same values."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pgmc.formats.writing import format_rows
from pgmc.ir.naming import is_identifier, quote_text
from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.nodes import State

LINE_WIDTH = 100


def format_state(state: State) -> str:
    """Format a state, with quotes unless it is a number, a Boolean or an identifier."""
    if not isinstance(state, str):
        return str(state)
    return state if is_identifier(state) and state != "inf" else quote_text(state)


def format_domain(states: Sequence[State]) -> str:
    """Format a domain as `bool`, `1..6` or `{sunny, rainy}`."""
    if len(states) == 2 and states[0] is False and states[1] is True:
        return "bool"
    integers = [state for state in states if isinstance(state, int)]
    if len(integers) == len(states) > 2 and all(b == a + 1 for a, b in zip(integers, integers[1:])):
        return f"{states[0]}..{states[-1]}"
    return wrap_items("{", list(map(format_state, states)), "}")


def wrap_items(opening: str, items: Sequence[str], closing: str) -> str:
    """Join `items` with commas: on one line if they fit, and otherwise on indented lines."""
    if sum(map(len, items)) + 2 * len(items) < LINE_WIDTH - 20:
        return opening + ", ".join(items) + closing
    lines = [items[0]]
    for item in items[1:]:
        if len(lines[-1]) + len(item) + 5 > LINE_WIDTH:
            lines.append(item)
        else:
            lines[-1] += ", " + item
    return f"{opening}\n  " + ",\n  ".join(lines) + f"\n{closing}"


def format_array(values: Any) -> str:
    """Format a scalar, or nested lists with a line for each row if one line would be too long."""
    values = np.asarray(values, np.float64)
    if not values.ndim:
        return format_rows(values.reshape(1, 1))[0]
    items = [f"[{row}]" for row in format_rows(values.reshape(-1, values.shape[-1]), ", ")]
    fits_line = sum(map(len, items)) + 4 * len(items) < LINE_WIDTH - 20
    for axis in reversed(range(values.ndim - 1)):
        size, separator = values.shape[axis], ", " if fits_line else ",\n" + " " * (axis + 3)
        items = [f"[{separator.join(items[k : k + size])}]" for k in range(0, len(items), size)]
    return items[0] if fits_line or values.ndim == 1 else "\n  " + items[0]


def format_table(values: Floats, states: Sequence[Sequence[State]], rows: bool = True) -> str:
    """Format the right-hand side of a table statement.

    Args:
        values: The table, with one axis for each item of `states`.
        rows: If True, as for a CPT, the last axis is a list that is keyed by the other axes.
            If False, as for a potential, entries are keyed only if most of them are equal.
    """
    key_length = values.ndim - rows
    if not key_length or (not rows and not _is_mostly_constant(values)):
        return format_array(values)
    matrix = np.ascontiguousarray(values + 0.0).reshape(-1, values.shape[-1] if rows else 1)
    row_bytes = matrix.view(np.dtype((np.void, matrix.strides[0])))[:, 0]
    _, first_indices, row_ids = np.unique(row_bytes, return_index=True, return_inverse=True)
    texts = [f"[{text}]" if rows else text for text in format_rows(matrix[first_indices], ", ")]
    labels = [list(map(format_state, axis)) for axis in states[:key_length]]
    lines = list(_iter_keys(row_ids.reshape(values.shape[:key_length]), labels, ""))
    default_id, count = Counter(row_id for _, row_id in lines).most_common(1)[0]
    if count > 1 or len(lines) == 1:
        lines = [*(line for line in lines if line[1] != default_id), ("else", default_id)]
    return "{\n" + "".join(f"  {key}: {texts[row_id]};\n" for key, row_id in lines) + "}"


def _is_mostly_constant(values: Floats) -> bool:
    median = np.sort(values, axis=None)[values.size // 2]
    return values.size > 8 and 4 * int(np.count_nonzero(values != median)) <= values.size


def _iter_keys(row_ids: Ints, labels: list[list[str]], prefix: str) -> Iterator[tuple[str, int]]:
    """Yield (key, row id) pairs that cover each entry once, with `*` for a constant axis."""
    axis_labels = ["*"] if len(row_ids) > 1 and (row_ids == row_ids[0]).all() else labels[0]
    if row_ids.ndim == 1:
        yield from zip([prefix + label for label in axis_labels], row_ids.tolist())
    else:
        for label, inner_ids in zip(axis_labels, row_ids):
            yield from _iter_keys(inner_ids, labels[1:], f"{prefix}{label}, ")
