"""Encodes a table whose rows are time steps, or whose cells are whole sequences."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from pgmc_engine.inputs.grouping import group_rows
from pgmc_runtime.arrays import Ints, compute_offsets
from pgmc_runtime.columns import Likelihood, extract_columns, is_sequence, list_cells
from pgmc_runtime.errors import BadEvidence, format_suggestion, format_value
from pgmc_runtime.evidence import Evidence, Sequences
from pgmc_runtime.nodes import NodeIndex, ParsedName
from pgmc_runtime.sequence_encoding import encode_sequences, split_first_axis, unwrap_array
from pgmc_runtime.state import ModelState


def has_step_axis(name: ParsedName, value: Any, outer_count: int = 0) -> bool:
    """Return whether `value` has an axis for the step, inside `outer_count` other axes."""
    cell, depth, node = unwrap_array(value), -outer_count, name.node
    while is_sequence(cell) and len(cell):
        cell, depth = unwrap_array(next(iter(cell))), depth + 1
    if node.kind == "features":
        return name.spans_steps and depth + isinstance(cell, Mapping) + is_sequence(cell) > 1
    depth += isinstance(cell, Mapping)  # the labelled elements of an array
    return name.spans_steps and depth > len(node.axes) + bool(node.width) + isinstance(
        value, Likelihood
    )


def encode_table(
    state: ModelState, table: Any, by: Any, ignore: Collection[Any]
) -> tuple[Sequences, list[BadEvidence], list[Any] | None, Ints | None]:
    """Encode a frame, a mapping of columns or a list of mappings; `by` may identify sequences.

    Returns:
        The sequences; the errors in their values; each sequence's value of `by`; and the table's
        row for each step, or None if that is the table's own order.
    """
    index, by = state.variable_index, None if by is None else str(by)
    if not index.is_temporal:
        raise BadEvidence("by groups rows into sequences, so it needs a temporal model")
    ignored = {ignore} if isinstance(ignore, str) else set(map(str, ignore))
    columns, row_count = extract_columns(table, ignored - {by}, [*index.nodes, by])
    if by is not None and by not in columns and row_count:
        raise BadEvidence(
            f"there is no column {format_value(by)} to group by; {format_suggestion(by, columns)}"
        )
    keys = None if by is None else columns.get(by, [])
    if by is not None and (by in ignored or by not in index.nodes):
        columns.pop(by, None)
    names = {name: index.parse_name(name) for name in columns}
    numbered = [name for name in names if names[name].step is not None]
    is_table = isinstance(table, Mapping) or hasattr(table, "columns")
    is_nested = any(has_step_axis(names[name], column, 1) for name, column in columns.items())
    if is_nested or (by is None and (numbered or not is_table)):
        cells = {name: split_first_axis(column) for name, column in columns.items()}
        encoded = encode_sequences(state.encoder, cells, row_count, state.limits)
        return *encoded, None if keys is None else list_cells(keys), None
    if numbered:
        raise BadEvidence(
            f"each row is a step here, so no column can be {format_value(numbered[0])}"
        )
    distinct, lengths, order = None, np.array([row_count] * bool(row_count), np.int64), None
    if by is not None:
        distinct, owners = group_rows(keys, by)
        lengths = np.bincount(owners)
        order = np.argsort(owners, kind="stable") if (owners[1:] < owners[:-1]).any() else None
    parts, errors = [], list[BadEvidence]()
    for is_temporal in (True, False):
        own = {
            n: column for n, column in columns.items() if names[n].node.is_temporal == is_temporal
        }
        evidence, invalid = state.encoder.encode_columns(own, row_count, state.limits)
        parts.append(evidence if order is None else evidence.take(order))
        errors += invalid
    for error in errors if order is not None else ():
        error.rows = np.argsort(order)[error.rows].tolist()  # type: ignore[arg-type]
    offsets = compute_offsets(lengths)
    static = _collapse_static(parts[1], offsets, index, errors)
    sequences = Sequences(parts[0], static, offsets, np.ones(len(lengths), bool))
    return sequences, [*map(sequences.locate_error, errors)], distinct, order


def _collapse_static(
    steps: Evidence, offsets: Ints, index: NodeIndex, errors: list[BadEvidence]
) -> Evidence:
    """Return a row for each sequence, from columns that repeat a value down it or are missing."""
    starts, lengths = offsets[:-1], np.diff(offsets)

    def collapse(name: str, cells: Any, is_present: Any, reduce: np.ufunc) -> Any:
        once = reduce.reduceat(cells, starts, axis=-1) if len(starts) else cells
        if (changes := is_present & (cells != np.repeat(once, lengths, axis=-1))).any():
            reason = f"{name} is static, so it cannot change within a sequence"
            errors.append(BadEvidence(reason, np.unique(changes.nonzero()[-1])))
        return once

    first, soft = steps.take(starts), {}
    for i, (variable, indices) in enumerate(zip(steps.variables.tolist(), steps.state_indices)):
        first.state_indices[i] = collapse(
            index.get_name(variable), indices, indices >= 0, np.maximum
        )
    for variable, logs in steps.soft.items():
        is_present = logs.any(axis=0)
        once = collapse(
            index.get_name(variable), np.where(is_present, logs, np.nan), is_present, np.fmax
        )
        soft[variable] = np.where(np.isnan(once), 0.0, once)
    dense = {name: value for name, value in steps.values.items() if isinstance(value, np.ndarray)}
    values = {
        name: collapse(name, value, ~np.isnan(value), np.fmax) for name, value in dense.items()
    }
    return Evidence(steps.variables, first.state_indices, soft, {**first.values, **values})
