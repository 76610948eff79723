"""Encodes the evidence that callers pass, for one case or for columns of rows."""

from collections.abc import Collection, Iterable, Mapping
from functools import cache
from itertools import chain, repeat
from math import isfinite
from operator import getitem
from typing import Any

import numpy as np

from pgmc_runtime.arrays import Features, Floats, Ints, compute_offsets
from pgmc_runtime.cache import LruCache
from pgmc_runtime.columns import encode_numbers, flatten_features, get_cell, list_cells, to_column
from pgmc_runtime.engine_loader import import_engine
from pgmc_runtime.errors import BadEvidence, format_value
from pgmc_runtime.evidence import Evidence, make_empty_evidence, merge_states
from pgmc_runtime.labels import align_labels, flatten_cells
from pgmc_runtime.limits import Limits, check_memory, make_limits
from pgmc_runtime.nodes import Node, NodeIndex
from pgmc_runtime.states import MISSING, SOFT, UNKNOWN, Codes, Likelihood, StateEncoder

_LARGE_ARRAY_SIZE = 1024  # elements; a likelihood on such an array stays one array

type EncodedRows = tuple[Evidence, list[BadEvidence]]


class EvidenceEncoder:
    """Turns values into `Evidence`. It depends on the nodes alone, so it outlives the params."""

    def __init__(self, index: NodeIndex, target: str) -> None:
        self.variable_index, self._uses_numba = index, target == "numba"
        self._encoders, self._get_scalar = dict[Any, StateEncoder](), cache(self._find_scalar)
        self._patterns, self._limits = LruCache[tuple[Any, ...]](256), make_limits()

    def get_state_encoder(self, node: Node) -> StateEncoder:
        """Return the encoder of the node's domain, which nodes with equal domains share."""
        if (encoder := self._encoders.get(node.name)) is None:
            assert node.domain is not None
            # 1, 1.0 and True are equal, so the types are part of the key.
            key = node.domain._replace(name=repr([*map(type, node.domain.states or ())]))
            encoder = self._encoders.get(key) or StateEncoder(node.domain)
            self._encoders[node.name] = self._encoders[key] = encoder
        return encoder

    def get_pattern(self, names: tuple[str, ...]) -> tuple[Any, ...]:
        """Return the discrete variables, their names and encoders, and the real nodes' names.

        Raises:
            KeyError: A name is not that of a scalar node, discrete or real.
        """
        if pattern := self._patterns.get(names):
            return pattern
        variables, ordered, encoders = [*zip(*sorted(map(self._get_scalar, names)))] or [()] * 3
        discrete = np.array(variables[(k := variables.count(-1)) :], np.int64)
        return self._patterns.put(names, (discrete, ordered[k:], encoders[k:], ordered[:k]))

    def _find_scalar(self, name: str) -> tuple[int, str, Any]:
        """Return a scalar node's variable, name and encoder; -1 and None if it is real."""
        node = self.variable_index.nodes[name]
        if node.kind == "real" and not (node.width or node.axes):
            return -1, name, None
        if node.axes or node.is_input or node.kind != "discrete":
            raise KeyError(name)
        return self.variable_index.first_variable[name], name, self.get_state_encoder(node)

    def find_features(self, node: Node, rows: list[Any], count: int) -> Ints:
        """Return the index of each of the rows' `count` feature names, or MISSING."""
        module = self._uses_numba and count >= 5000 and import_engine("backends.numba.names")
        encoder = self.get_state_encoder(node)
        result = module.find_indices(encoder, rows, count) if module else None
        try:
            indices = map(encoder.get, chain.from_iterable(rows), repeat(MISSING))
            return np.fromiter(indices, np.intp, count) if result is None else result
        except TypeError:
            raise BadEvidence(f"the features of {node.name} must be names") from None

    def encode_case(self, evidence: Mapping[str, Any]) -> Evidence:
        """Return one row, without its unobserved variables. Raise `BadEvidence` for a bad value."""
        try:  # the usual case: a state or a float for each of some scalar nodes
            names, get = tuple(evidence.keys()), evidence.__getitem__
            variables, ordered, encoders, reals = self.get_pattern(names)
            indices: list[Any] = [*map(getitem, encoders, map(get, ordered))]
            numbers = reals and [*map(get, reals)]
            if (not indices or min(indices) >= 0) and (not reals or isfinite(sum(numbers, 0.0))):
                values = dict(zip(reals, encode_numbers(numbers)[:, None, None])) if reals else {}
                return Evidence(variables, np.array(indices, np.int64)[:, None], {}, values)
        except KeyError, TypeError, ValueError, OverflowError:
            pass
        encoded, errors = self.encode_columns(evidence, None, self._limits)
        if errors:
            raise BadEvidence(errors[0].reason)
        return encoded.drop_unobserved()

    def encode_columns(self, columns: Any, row_count: int | None, limits: Limits) -> EncodedRows:
        """Return the evidence, and an error for the rows of each column's bad values.

        Each column has a cell for each row, or is the cell itself if `row_count` is None.
        """
        builder = _EvidenceBuilder(self, 1 if row_count is None else row_count, limits)
        for name, column in columns.items():
            builder.add_column(name, column, () if row_count is None else (row_count,))
        return builder.build(), builder.errors

    def combine(self, first: Evidence, second: Evidence) -> Evidence:
        """Return the product of both. Either may have one row, which then applies to all rows."""
        row_count = second.row_count if first.row_count == 1 else first.row_count
        builder = _EvidenceBuilder(self, row_count, self._limits)
        builder.parts += first, second
        for name, value in (*first.values.items(), *second.values.items()):
            builder.add_values(*self.variable_index.find_variables(name), value)
        return builder.build()

    def complete(self, evidence: Evidence, nodes: Iterable[Node]) -> EncodedRows:
        """Return `evidence` with `values` for all `nodes`, and errors for rows without an input."""
        added, errors = {}, []
        for node in nodes:
            if (value := evidence.values.get(node.name)) is None and node.is_input:
                raise BadEvidence(f"the input {node.name} is needed: pass it to given")
            if value is None:
                added[node.name] = np.broadcast_to(np.nan, _get_shape(node, evidence.row_count))
            elif node.is_input and node.kind != "features" and (missing := np.isnan(value)).any():
                rows = np.unique(missing.nonzero()[-1])
                errors.append(BadEvidence(f"the input {node.name} has a missing value", rows))
        return evidence._replace(values={**evidence.values, **added}) if added else evidence, errors


def _get_shape(node: Node, row_count: int) -> tuple[int, ...]:
    return *([node.width] if node.width else []), node.element_count, row_count


class _EvidenceBuilder:
    """Collects columns. A bad value is left out, and recorded in `errors`."""

    def __init__(self, encoder: EvidenceEncoder, row_count: int, limits: Limits) -> None:
        self.encoder, self.index, self.row_count = encoder, encoder.variable_index, row_count
        self.limits, self.soft_bytes, self.values = limits, 0, dict[str, Any]()
        self.parts, self.errors = list[Evidence](), list[BadEvidence]()

    def build(self) -> Evidence:
        if len(self.parts) < 2 and not any(part.soft for part in self.parts):
            part = self.parts[0] if self.parts else make_empty_evidence(self.row_count)
            return Evidence(part.variables, part.state_indices, {}, self.values)
        return merge_states(self.parts, self.row_count, self.index.sizes, self.values)

    def _add_error(self, reason: str, rows: Any) -> None:
        self.errors.append(BadEvidence(reason, np.unique(rows)))

    def add_soft(self, soft: dict[Any, Floats]) -> None:
        self.parts.append(make_empty_evidence(self.row_count)._replace(soft=soft))

    def add_column(self, name: str, column: Any, row_axis: tuple[int, ...]) -> None:
        node, variables = self.index.find_variables(name)
        axes = row_axis + (node.axes if name == node.name else ())
        if node.kind == "features":
            rows = list_cells(to_column(column)) if row_axis else [column]
            self.add_values(node, variables, self._encode_features(node, flatten_features(rows)))
        elif node.kind != "discrete":
            cells = flatten_cells(column, (*axes, node.width) if node.width else axes, name)
            self.add_values(node, variables, self._encode_numbers(node, variables, cells))
        elif isinstance(column, Likelihood) and node.domain and not node.is_input:
            if axes and hasattr(weights := column.weights, "iloc"):
                column = Likelihood(align_labels(weights, (*axes, node.domain), name))
            logs = self.encoder.get_state_encoder(node).encode_likelihood(column, name)
            if logs.shape != (shape := (*row_axis, *node.shape * (name == node.name), node.size)):
                raise BadEvidence(f"a likelihood for {name} has shape {logs.shape}, not {shape}")
            logs = logs.reshape(self.row_count, len(variables), node.size).transpose(1, 2, 0)
            is_large = len(variables) >= _LARGE_ARRAY_SIZE and not self.index.is_temporal
            self.add_soft({variables: logs} if is_large else dict(zip(variables, logs)))
        else:
            self._add_states(node, variables, flatten_cells(column, axes, name))

    def _add_states(self, node: Node, variables: range, cells: Any) -> None:
        encoder, count = self.encoder.get_state_encoder(node), len(variables)
        indices = encoder.encode_column(cells)
        if len(indices) and indices[indices.argmin()] < MISSING:
            if not node.is_input:
                self._add_soft_cells(encoder, variables, cells, np.flatnonzero(indices == SOFT))
            if len(bad := np.flatnonzero((indices == UNKNOWN) | node.is_input & (indices == SOFT))):
                name = self.index.get_name(variables[bad[0] % count])
                reason = encoder.format_error(get_cell(cells, int(bad[0])), name)
                self._add_error(reason, bad // count)
            indices = np.maximum(indices, MISSING)
        indices = np.ascontiguousarray(indices.reshape(self.row_count, count).T)
        self.parts.append(Evidence(np.arange(variables.start, variables.stop), indices))
        if node.is_input:
            self.add_values(node, variables, np.where(indices < 0, np.nan, indices))

    def _add_soft_cells(self, encoder: Any, variables: range, cells: Any, flat: Ints) -> None:
        rows, elements = np.divmod(flat, len(variables))
        distinct, shape = np.unique(elements).tolist(), (len(encoder.states), self.row_count)
        self.soft_bytes += 8 * len(distinct) * shape[0] * shape[1]
        advice = "pass fewer rows with sets or likelihoods at a time"
        check_memory("the soft evidence", self.soft_bytes, self.limits.preparation_bytes, advice)
        self.add_soft(soft := {variables[element]: np.zeros(shape) for element in distinct})
        for cell, row, element in zip(flat.tolist(), rows.tolist(), elements.tolist()):
            name = self.index.get_name(variables[element])
            try:
                if (logs := encoder.encode_likelihood(get_cell(cells, cell), name)).ndim > 1:
                    raise BadEvidence(f"a likelihood for {name} is a single list of weights")
                soft[variables[element]][:, row] = logs
            except BadEvidence as error:
                self._add_error(error.reason, [row])

    def _encode_numbers(self, node: Node, variables: range, cells: Any) -> Floats:
        if isinstance(cells, Codes):
            raise BadEvidence(f"{node.name} takes numbers, not codes")
        numbers, width = encode_numbers(cells), node.width or 1
        is_bad = np.isinf(numbers)
        if node.kind == "count":
            is_bad |= (numbers < 0) | (numbers > np.floor(numbers))
        if len(bad := is_bad.nonzero()[0]):
            name = self.index.get_name(variables[bad[0] // width % len(variables)])
            expected = "a count (0, 1, ...)" if node.kind == "count" else "a finite number"
            reason = f"{name} must be {expected}, not {format_value(get_cell(cells, int(bad[0])))}"
            self._add_error(reason, bad // (len(variables) * width))
            numbers[bad] = np.nan
        by_row: Floats = numbers.reshape(self.row_count, len(variables), width).T
        return by_row if node.width else by_row[0]

    def add_values(self, node: Node, variables: range, value: Any) -> None:
        """Store the values of these elements. One row applies to all; a conflict has weight 0."""
        stored, shape = self.values.get(name := node.name), _get_shape(node, self.row_count)
        if isinstance(value, Features):
            if stored is not None:
                raise BadEvidence(f"the input {node.name} is given twice")
            is_shared = len(value.offsets) != self.row_count + 1
            self.values[name] = value.take(np.zeros(self.row_count, int)) if is_shared else value
        elif stored is None and len(variables) == node.element_count:
            self.values[name] = value if value.shape == shape else np.broadcast_to(value, shape)
        else:
            if stored is None or stored.base is not None or len(variables) == node.element_count:
                stored = self.values[name] = np.full(shape, np.nan if stored is None else stored)
            first = variables.start - self.index.first_variable[node.name]
            part = stored[..., first : first + len(variables), :]
            np.copyto(part, value, where=np.isnan(part))
            conflict = ((part != value) & ~np.isnan(value)).any(axis=(0,) * bool(node.width))
            for i in np.flatnonzero(conflict.any(axis=1)).tolist():
                if node.is_input:
                    raise BadEvidence(f"the input {name} is given twice, with different values")
                self.add_soft({variables[i]: np.where(conflict[i], -np.inf, 0.0)[None]})

    def _encode_features(self, node: Node, rows: list[Any]) -> Features:
        if not (kinds := set(map(type, rows))) <= {list, tuple, dict}:
            for i, row in enumerate(rows):
                if isinstance(row, str) or not isinstance(row, Collection):
                    expected, rows[i] = "a list of names, or a mapping from names to weights", ()
                    self._add_error(f"{node.name} takes {expected}, not {format_value(row)}", [i])
        offsets = compute_offsets(np.fromiter(map(len, rows), np.intp, len(rows)))
        indices = self.encoder.find_features(node, rows, int(offsets[-1]))
        weights = np.ones(len(indices))
        if any(issubclass(kind, Mapping) for kind in kinds):
            given = (r.values() if isinstance(r, Mapping) else [1] * len(r) for r in rows)
            weights = encode_numbers(list(chain.from_iterable(given)))
            if len(bad := np.flatnonzero(~np.isfinite(weights))):
                bad_rows, weights[bad] = np.searchsorted(offsets, bad, "right") - 1, 0
                self._add_error(f"the weights of {node.name} must be finite numbers", bad_rows)
        known = indices >= 0  # a feature that the model has never seen has weight 0
        return Features(indices[known], weights[known], compute_offsets(known.astype(int))[offsets])
