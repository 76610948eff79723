"""Encoded data of a static model, and its expected counts."""

from collections.abc import Callable
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from pgmc.learn.pseudo_likelihood import PseudoLikelihood
from pgmc.learn.summary import DataSummary, summarize_data
from pgmc_engine.factors.counts import ExpectedCounts
from pgmc_engine.factors.tables import make_reader
from pgmc_engine.factors.values import compute_log_table
from pgmc_engine.model import CompiledModel
from pgmc_engine.queries.expectation import compute_expected_counts
from pgmc_runtime import BadEvidence, ImpossibleEvidence
from pgmc_runtime.arrays import Features, Floats, Ints
from pgmc_runtime.case import Case
from pgmc_runtime.decoding import locate_first_error
from pgmc_runtime.evidence import Evidence, make_empty_evidence, make_empty_sequence
from pgmc_runtime.solver import NO_TARGETS, Query
lazy from pgmc.learn.sparse import to_sparse_features

type Visitor = Callable[[ExpectedCounts], None]


class Contradiction(BadEvidence, ImpossibleEvidence):
    """Data that has probability 0 at the starting values, and so at any that keep their zeros."""


def optimize_layout(evidence: Evidence) -> Evidence:
    """Return `evidence` with contiguous values and CSR features, which are faster to read."""
    values = dict(evidence.values)
    for name, value in values.items():
        if isinstance(value, Features):
            values[name] = to_sparse_features(value)
        elif value.strides[-1]:
            values[name] = np.ascontiguousarray(value)
    return evidence._replace(values=values)


def encode_rows(model: CompiledModel, rows: Any, by: str | None = None) -> tuple[Any, Any]:
    """Return the rows as they were given and as solvers take them. Raise for an invalid one."""
    is_temporal = model.variable_index.is_temporal
    batch = Case(model, make_empty_sequence() if is_temporal else make_empty_evidence())
    given = batch.given_rows(rows, by=by)._evidence
    prepared, errors = model.prepare(Query("weight", NO_TARGETS), given)
    if errors:
        raise locate_first_error(errors, "sequence" if is_temporal else "row")
    return given, prepared


class Rows:
    """Encoded rows. Duplicates are stored once, with their count in `row_weights`."""

    def __init__(self, model: CompiledModel, rows: Any) -> None:
        self.model = model
        evidence = encode_rows(model, rows)[1].drop_unobserved().expand_soft()
        self.summary: DataSummary = summarize_data(
            model.variable_index, evidence.row_count, evidence
        )
        self.evidence = optimize_layout(evidence)
        self.row_weights: Floats = np.ones(evidence.row_count)
        self.first_rows: Ints | None = None  # the original index of each stored row
        radices = (model.variable_index.sizes[evidence.variables] + 1).tolist()
        if not evidence.values and not evidence.soft and prod(radices) < 1 << 62:
            keys = np.zeros(evidence.row_count, np.int64)
            for radix, states in zip(radices, evidence.state_indices):
                keys *= radix
                keys += states
            _, self.first_rows, row_weights = np.unique(keys, return_index=True, return_counts=True)
            self.evidence, self.row_weights = (
                evidence.take(self.first_rows),
                row_weights.astype(np.float64),
            )

    def visit_counts(self, model: CompiledModel, visit: Visitor) -> float:
        """Return the log weight of the data. `visit` is called with its expected counts."""
        logs = np.empty(self.evidence.row_count)
        all_counts = compute_expected_counts(model.engine, self.evidence, self.row_weights, logs)
        return self._visit_and_sum(model, all_counts, logs, visit)

    def visit_pseudo_counts(
        self, model: CompiledModel, visit: Visitor, objective: PseudoLikelihood, squared: bool
    ) -> float:
        """Return the log pseudo-likelihood. `visit` is called with its counts."""
        logs = np.empty(self.evidence.row_count)
        all_counts = objective.compute_counts(model, self.evidence, self.row_weights, logs, squared)
        return self._visit_and_sum(model, all_counts, logs, visit)

    @cached_property
    def _inputs(self) -> tuple[Evidence, Floats]:
        model, row_weights = self.model, self.row_weights
        inputs = self.evidence.select_inputs(model.variable_index)
        if not inputs.values:
            inputs, row_weights = make_empty_evidence(), row_weights.sum(keepdims=True)
        return model.encoder.complete(inputs, model.numeric_nodes)[0], row_weights

    def visit_partition_counts(self, model: CompiledModel, visit: Visitor) -> float:
        """Return ln Z, summed over the rows. `visit` is called with its expected counts."""
        inputs, row_weights = self._inputs
        logs = np.empty(inputs.row_count)
        for counts in compute_expected_counts(model.engine, inputs, row_weights, logs):
            visit(counts)
        return float(logs @ row_weights)

    def _visit_and_sum(
        self, model: CompiledModel, all_counts: Any, logs: Floats, visit: Visitor
    ) -> float:
        try:
            for counts in all_counts:
                visit(counts)
        except BadEvidence as error:
            if error.rows:
                error.locate(f"row {error.rows[0]}")
            raise
        if len(impossible := np.flatnonzero(logs == -np.inf)):
            rows = impossible if self.first_rows is None else self.first_rows[impossible]
            cause = _explain_zero(
                model, self.evidence.take(impossible[[rows.argmin()]]).drop_unobserved()
            )
            raise Contradiction(cause, np.sort(rows)).locate(f"row {rows.min()}")
        return float(logs @ self.row_weights)


def _explain_zero(model: CompiledModel, row: Evidence) -> str:
    """Return a message that names a factor that is 0 at `row`, if all its nodes are observed."""
    variable_index, states = model.variable_index, np.full(model.variable_index.count, -1)
    states[row.variables], states[variable_index.sizes == 1] = row.state_indices[:, 0], 0
    for template in variable_index.definition.templates:
        if prod(variable_index.nodes[ref.node].size for ref in template.scope) > 1 << 20:
            continue
        table = compute_log_table(
            template, variable_index, model.params, make_reader(variable_index, row.values)
        )
        scopes = variable_index.get_scopes(template)
        indices, instances = states[scopes], np.arange(len(scopes)) * (table.shape[-2] > 1)
        is_zero = np.isneginf(table[*indices.T, instances, 0]) & (indices >= 0).all(axis=1)
        if is_zero.any():
            nodes = {v: variable_index.get_node(v) for v in scopes[is_zero.argmax()].tolist()}
            assignments = [
                f"{variable_index.get_name(v)}={node.states[states[v]]}"
                for v, node in nodes.items()
                if node.states
            ]
            where = f" at {', '.join(assignments)}" if assignments else ""
            return f"the spec rules this row out: {template.name} is 0{where}"
    return "the spec rules this row out: its zeros leave no way to fill in the rest"
