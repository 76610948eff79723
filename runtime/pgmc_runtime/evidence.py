"""Encoded evidence, as solvers read it: state indices and numbers, with the row axis last."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pgmc_runtime.arrays import Features, Floats, Ints, compute_offsets, concatenate_ranges
from pgmc_runtime.errors import BadEvidence
from pgmc_runtime.limits import Limits, check_result_size
from pgmc_runtime.nodes import NodeIndex


class Evidence(NamedTuple):
    """What is observed in each row of a batch. A single case is one row.

    Attributes:
        variables: The discrete variables that any row observes; ascending, contiguous int64.
        state_indices: Shape (variables, rows); -1 where missing.
        soft: Variable -> log weights (states, rows), from sets, likelihoods and contradictions.
            For a large array, the key is a range of variables, with an axis for it in front.
        values: Node -> (elements, rows), with k in front for real[k], or `Features`. It has the
            inputs (state indices, if discrete) and the continuous nodes; NaN where missing.
    """

    variables: Ints
    state_indices: Ints
    soft: Mapping[Any, Floats] = {}
    values: Mapping[str, Any] = {}

    @property
    def row_count(self) -> int:
        return self.state_indices.shape[1]  # type: ignore[no-any-return]

    @property
    def is_empty(self) -> bool:
        return not (len(self.variables) or self.soft or self.values)

    def take(self, rows: slice | Ints) -> Evidence:
        """Return the selected rows."""
        soft = {variable: logs[..., rows] for variable, logs in self.soft.items()}
        values = {name: take_rows(value, rows) for name, value in self.values.items()}
        return Evidence(self.variables, self.state_indices[:, rows], soft, values)

    def scatter(self, rows: Ints, row_count: int) -> Evidence:
        """Return `row_count` rows that are empty, except that the ascending `rows` are these."""

        def pad(array: Any, blank: float) -> Any:
            if isinstance(array, Features):
                return array._replace(offsets=compute_offsets(pad(np.diff(array.offsets), 0)))
            padded = np.full((*array.shape[:-1], row_count), blank, array.dtype)
            padded[..., rows] = array
            return padded

        soft = {variable: pad(logs, 0) for variable, logs in self.soft.items()}
        values = {name: pad(value, np.nan) for name, value in self.values.items()}
        return Evidence(self.variables, pad(self.state_indices, -1), soft, values)

    def drop_unobserved(self) -> Evidence:
        """Return the same evidence without the variables about which no row says anything."""
        kept = self.state_indices.max(axis=1, initial=-1) >= 0
        soft = {variable: logs for variable, logs in self.soft.items() if logs.any()}
        return Evidence(self.variables[kept], self.state_indices[kept], soft, self.values)

    def expand_soft(self) -> Evidence:
        """Return the same evidence with a key in `soft` for each variable, and no range."""
        soft = {key: logs for key, logs in self.soft.items() if not isinstance(key, range)}
        for key in self.soft.keys() - soft.keys():
            soft |= {v: soft.get(v, 0) + logs for v, logs in zip(key, self.soft[key])}
        return self._replace(soft=soft)

    def select_inputs(self, variable_index: NodeIndex) -> Evidence:
        """Return the inputs alone."""
        nodes = variable_index.nodes
        is_input = np.repeat(*zip(*((n.is_input, n.element_count) for n in nodes.values())))  # type: ignore[call-overload]
        values = {name: value for name, value in self.values.items() if nodes[name].is_input}
        kept = is_input[self.variables]
        return Evidence(self.variables[kept], self.state_indices[kept], {}, values)


def take_rows(value: Any, rows: slice | Ints) -> Any:
    """Return the selected rows of an entry of `Evidence.values`."""
    return value.take(rows) if isinstance(value, Features) else value[..., rows]


def make_empty_evidence(row_count: int = 1) -> Evidence:
    """Return rows in which nothing is observed."""
    return Evidence(np.zeros(0, np.int64), np.zeros((0, row_count), np.int8))


def merge_states(parts: Sequence[Evidence], row_count: int, sizes: Ints, values: Any) -> Evidence:
    """Return the product of the hard and soft evidence of `parts`, with these `values`.

    A part with one row applies to all rows. A contradiction becomes soft evidence of weight 0.
    """
    variables = np.concatenate([part.variables for part in parts])
    states = (part.state_indices for part in parts)
    indices = np.concatenate([s.repeat(row_count, 1) if s.shape[1] == 1 else s for s in states])
    weights = [item for part in parts for item in part.soft.items()]
    if (variables[1:] <= variables[:-1]).any():
        variables, inverse = np.unique(variables, return_inverse=True)
        unmerged, indices = indices, np.full((len(variables), row_count), -1, indices.dtype)
        indices[inverse] = unmerged
        for i in np.flatnonzero(np.bincount(inverse)[inverse] > 1):
            v, merged = int(variables[inverse[i]]), indices[inverse[i]]
            np.copyto(merged, unmerged[i], where=merged < 0)
            if (conflict := (unmerged[i] >= 0) & (unmerged[i] != merged)).any():
                weights.append((v, np.where(conflict, -np.inf, np.zeros((sizes[v], 1)))))
    soft: dict[Any, Floats] = {}
    for key, logs in weights:
        soft[key] = np.broadcast_to(soft.get(key, 0) + logs, (*logs.shape[:-1], row_count))
    return Evidence(variables, indices, soft, values)


class Sequences(NamedTuple):
    """A batch of sequences. To a `Case`, each is one row, as in `Evidence`."""

    steps: Evidence  # a row for each step
    static: Evidence  # a row for each sequence
    offsets: Ints  # sequence s has the steps offsets[s]:offsets[s + 1]
    has_fixed_length: Any  # False where only numbered steps are given

    @property
    def row_count(self) -> int:
        return len(self.has_fixed_length)

    @property
    def is_empty(self) -> bool:
        return not (self.steps.row_count or self.has_fixed_length[0]) and self.static.is_empty

    @property
    def lengths(self) -> Ints:
        return self.offsets[1:] - self.offsets[:-1]

    def take(self, sequences: Ints) -> Sequences:
        """Return the selected sequences, which may repeat."""
        lengths, static = self.lengths[sequences], self.static.take(sequences)
        steps = self.steps.take(concatenate_ranges(self.offsets[sequences], lengths))
        return Sequences(steps, static, compute_offsets(lengths), self.has_fixed_length[sequences])

    def select_inputs(self, variable_index: NodeIndex) -> Sequences:
        """Return the same lengths with the inputs alone."""
        steps, static = (part.select_inputs(variable_index) for part in self[:2])
        return self._replace(steps=steps, static=static)

    def locate_error(self, error: BadEvidence) -> BadEvidence:
        """Return `error` with its `rows` turned from steps into sequences, and its `step` set."""
        if error.rows:
            sequences = np.searchsorted(self.offsets, error.rows, side="right") - 1
            error.step = min(error.rows) - int(self.offsets[sequences.min()])
            error.rows = np.unique(sequences).tolist()
        return error

    def extend(self, lengths: Ints, limits: Limits) -> Sequences:
        """Return each sequence padded to its entry in `lengths` with empty steps."""
        if np.array_equal(lengths, self.lengths):
            return self
        offsets, arrays = compute_offsets(lengths), [*self.steps.soft.values()]
        arrays += [value for value in self.steps.values.values() if type(value) is np.ndarray]
        width = len(self.steps.variables) + 8 * sum(np.prod(array.shape[:-1]) for array in arrays)
        check_result_size(width * float(offsets[-1]), limits)
        steps = self.steps.scatter(concatenate_ranges(offsets[:-1], self.lengths), int(offsets[-1]))
        return self._replace(steps=steps, offsets=offsets)


def make_empty_sequence(length: int = 0, has_fixed_length: bool = False) -> Sequences:
    """Return one sequence in which nothing is observed."""
    steps, static = make_empty_evidence(length), make_empty_evidence()
    return Sequences(steps, static, np.array([0, length]), np.array([has_fixed_length]))
