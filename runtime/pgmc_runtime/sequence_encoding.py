"""Encodes sequences that are passed as one mapping each, with a list for each temporal node."""

from contextlib import suppress
from typing import Any

import numpy as np

from pgmc_runtime.arrays import Ints, compute_offsets
from pgmc_runtime.columns import encode_numbers, is_sequence, list_cells, to_column
from pgmc_runtime.encoding import EvidenceEncoder
from pgmc_runtime.errors import BadEvidence, format_value, pluralize
from pgmc_runtime.evidence import Evidence, Sequences, make_empty_sequence
from pgmc_runtime.limits import Limits, check_result_size
from pgmc_runtime.solver import Query
from pgmc_runtime.states import Codes, Likelihood, is_missing

type Encoded = tuple[Sequences, list[BadEvidence]]

_FIXED_SEQUENCE = make_empty_sequence(0, True)


def unwrap_array(value: Any) -> Any:
    """Return the array inside `codes` or `likelihood`, or any other value unchanged."""
    if isinstance(value, Likelihood):
        return value.weights
    return value.state_indices if isinstance(value, Codes) else value


def split_first_axis(value: Any) -> list[Any]:
    """Return the parts of a column along its first axis."""
    if isinstance(value, Codes | Likelihood):
        return [type(value)(np.asarray(part)) for part in unwrap_array(value)]
    is_frame = getattr(value, "ndim", 1) == 2 and hasattr(value, "to_numpy")
    return list(value.to_numpy()) if is_frame else list_cells(to_column(value))


def encode_sequence(encoder: EvidenceEncoder, evidence: Any, limits: Limits) -> Encoded:
    """Encode one sequence. Return it and the errors in its values."""
    nodes, lengths = encoder.variable_index.nodes, set()
    for name, value in evidence.items():
        is_list = type(value) is list or (type(value) is np.ndarray and value.ndim)
        lengths.add(len(value) if is_list and name in nodes and nodes[name].is_temporal else -1)
    if len(lengths) != 1 or -1 in lengths:
        return encode_sequences(encoder, {name: [v] for name, v in evidence.items()}, 1, limits)
    is_column = (length := lengths.pop()) and len(evidence) == 1 and getattr(value, "ndim", 1) == 1
    valid = _encode_valid_column(encoder, name, value) if is_column else None
    steps, errors = (valid, []) if valid else encoder.encode_columns(evidence, length, limits)
    sequences = Sequences(steps, _FIXED_SEQUENCE[1], np.array([0, length]), _FIXED_SEQUENCE[3])
    return sequences, errors and [*map(sequences.locate_error, errors)]


def _encode_valid_column(encoder: EvidenceEncoder, name: str, cells: Any) -> Evidence | None:
    """Encode the usual case, one scalar node's states or numbers; None for anything else."""
    try:
        variables, _, encoders, _ = encoder.get_pattern((name,))
    except KeyError:
        return None
    if encoders:
        indices = encoders[0].encode_column(cells)
        return Evidence(variables, indices[None]) if indices.item(indices.argmin()) >= -1 else None
    indices, numbers = np.empty((0, len(cells)), np.int8), encode_numbers(cells)
    is_valid = not np.count_nonzero(np.isinf(numbers))
    return Evidence(variables, indices, {}, {name: numbers[None]}) if is_valid else None


def encode_sequences(encoder: EvidenceEncoder, columns: Any, count: int, limits: Limits) -> Encoded:
    """Encode `count` sequences from columns that have a cell for each. Also return the errors."""
    names = {name: encoder.variable_index.parse_name(name) for name in columns}
    static_columns = {name: columns[name] for name in names if not names[name].node.is_temporal}
    static, errors = encoder.encode_columns(static_columns, count, limits)
    listed = {n: _get_lengths(n, columns[n], errors) for n in columns if names[n].spans_steps}
    lengths = np.maximum.reduce([np.full(count, -1), *listed.values()])
    is_fixed, lengths = lengths >= 0, lengths.clip(min=0)
    for name, size in listed.items():
        for i in (short := np.flatnonzero((size >= 0) & (size < lengths)))[:1]:
            longest = next(other for other in listed if listed[other][i] == lengths[i])
            reason = f"{name} has {pluralize(size[i], 'step')}, but {longest} has {lengths[i]}"
            errors.append(BadEvidence(reason, short, int(size[i])))
    numbered = {name: step for name in names if (step := names[name].step) is not None}
    present = {name: ~np.fromiter(map(is_missing, columns[name]), bool) for name in numbered}
    for name, step in numbered.items():
        for i in (late := np.flatnonzero(present[name] & is_fixed & (lengths <= step)))[:1]:
            reason = f"{name} is past the end: the length is {lengths[i]}"
            errors.append(BadEvidence(reason, late, step))
        lengths = np.where(present[name] & ~is_fixed, np.maximum(lengths, step + 1), lengths)
    offsets, elements = compute_offsets(lengths), {names[name].element for name in numbered}
    check_result_size(40 * len(elements) * (step_count := int(offsets[-1])), limits)
    single_steps: dict[str, Any] = {element: [None] * step_count for element in elements}
    for name, step in numbered.items():
        for i in np.flatnonzero(present[name] & (lengths > step)).tolist():
            if single_steps[names[name].element][offsets[i] + step] is not None:
                raise BadEvidence(f"step {step} of {names[name].element} is named twice")
            single_steps[names[name].element][offsets[i] + step] = columns[name][i]
    joined = {name: _concatenate_cells(columns[name], listed[name], lengths) for name in listed}
    steps, step_errors = encoder.encode_columns(joined, step_count, limits)
    if single_steps:
        more, more_errors = encoder.encode_columns(single_steps, step_count, limits)
        steps, step_errors = encoder.combine(steps, more), step_errors + more_errors
    sequences = Sequences(steps, static, offsets, is_fixed)
    return sequences, [*errors, *map(sequences.locate_error, step_errors)]


def _get_lengths(name: str, cells: Any, errors: list[BadEvidence]) -> Ints:
    """Return each sequence's length, or -1 where it lacks the column."""
    if (kinds := {*map(type, cells)}) <= {list, tuple} or (kinds == {np.ndarray} and cells[0].ndim):
        return np.fromiter(map(len, cells), np.int64, len(cells))
    arrays = list(map(unwrap_array, cells))
    lengths = np.array([len(array) if is_sequence(array) else -1 for array in arrays], np.int64)
    if bad := [i for i in np.flatnonzero(lengths < 0).tolist() if not is_missing(arrays[i])]:
        reason = f"{name} is temporal, so it takes a list with a value for each step, not "
        reason += f'{format_value(cells[bad[0]])}; one step is named as in {{"{name}[0]": ...}}'
        errors.append(BadEvidence(reason, bad))
    return lengths


def _concatenate_cells(cells: Any, sizes: Ints, lengths: Ints) -> Any:
    kinds = set(map(type, cells)) if np.array_equal(sizes, lengths) else {None}
    if len(cells) == 1 and kinds.isdisjoint({None, Likelihood}):
        return cells[0]
    if kinds in ({np.ndarray}, {Codes}, {Likelihood}):
        arrays = cells if kinds == {np.ndarray} else [np.asarray(unwrap_array(c)) for c in cells]
        with suppress(TypeError, ValueError):  # unless their types or their other axes differ
            whole = np.concatenate(arrays, casting="no")
            # An invalid likelihood goes cell by cell, so that its error has a step.
            if kinds != {Likelihood} or np.all((whole >= 0) & (whole < np.inf)):
                return whole if kinds == {np.ndarray} else type(cells[0])(whole)
    if kinds <= {list, tuple}:
        return [*cell for cell in cells]
    triples = zip(cells, sizes.tolist(), lengths.tolist())
    return [*(split_first_axis(cell) if size == n else [None] * n) for cell, size, n in triples]


def combine_sequences(encoder: EvidenceEncoder, first: Any, second: Any, limits: Limits) -> Encoded:
    """Return the product of both, and any length mismatches. One sequence applies to all."""
    count = second.row_count if first.row_count == 1 else first.row_count
    parts = [p if p.row_count == count else p.take(np.zeros(count, int)) for p in (first, second)]
    lengths, errors = np.maximum(parts[0].lengths, parts[1].lengths), []
    bad = np.flatnonzero(sum(p.has_fixed_length & (p.lengths < lengths) for p in parts))
    if len(bad):
        low, high = sorted(int(part.lengths[bad[0]]) for part in parts)
        errors.append(BadEvidence(f"the sequence is given two lengths, {low} and {high}", bad, low))
    steps = encoder.combine(*(part.extend(lengths, limits).steps for part in parts))
    static, is_fixed = encoder.combine(parts[0].static, parts[1].static), parts[0][3] | parts[1][3]
    return Sequences(steps, static, compute_offsets(lengths), is_fixed), errors


def extend_for_query(data: Any, query: Query, directed: bool, limits: Limits, errors: Any) -> Any:
    """Pad sequences of open length to the named steps. Append `errors` for those that are short."""
    needed, offsets = query.targets.min_length, data.offsets
    if (offsets[1] if len(offsets) == 2 else data.lengths.min(initial=needed + 1)) > needed:
        return data
    targets = query.targets.by_name.values()
    if directed and not any(t.node.is_temporal and t.step is None for t in targets):
        needed = max(needed, 1)  # later steps would change nothing
    lengths = np.maximum(data.lengths, needed * ~data.has_fixed_length)
    if len(empty := np.flatnonzero(lengths == 0)):
        reason = "the sequence has no steps; give a temporal node a list, or call steps(n)"
        errors.append(BadEvidence(reason, empty))
    for i in (short := np.flatnonzero(lengths < needed))[:1]:
        reason = f"the sequence has only {pluralize(lengths[i], 'step')}; see forecast"
        errors.append(BadEvidence(reason, short, needed - 1))
    return data.extend(lengths, limits)
