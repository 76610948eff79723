"""Answers a query about a sequence on the unrolled static model, for what spans several steps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pgmc_engine.factors.graph import MAX_VARIABLES
from pgmc_engine.factors.kernels import FeatureMatrix
from pgmc_engine.factors.unroll import unroll
from pgmc_engine.model import CompiledModel
from pgmc_runtime.arrays import Features, Ints
from pgmc_runtime.cache import LruCache
from pgmc_runtime.decoding import ResultDecoder
from pgmc_runtime.errors import BadEvidence, TooLarge
from pgmc_runtime.evidence import Evidence, Sequences
from pgmc_runtime.solver import Query, QueryResult

_MAX_UNROLLED_VARIABLES = 20_000_000  # an exact plan has a lower limit of its own


class _StepFeatures(FeatureMatrix):
    """The features of one sequence, whose rows are the instances of a template, not cases."""

    def take(self, rows: slice | Ints) -> Features:
        return self  # every case of an unrolled model has the same sequence

    def select_steps(self, steps: Ints) -> _StepFeatures:
        return _StepFeatures(*super().take(steps.clip(0, len(self.offsets) - 2)))

    def index_rows(self) -> Ints:
        return super().index_rows()[:, None]


class UnrolledSolver:
    """A `Solver` that takes the sequences one at a time, with a static model for each length."""

    def __init__(self, compiled: CompiledModel) -> None:
        self._compiled = compiled
        self._models: LruCache[CompiledModel] = LruCache(64, MAX_VARIABLES)

    def unroll(self, sequence: Sequences) -> tuple[CompiledModel, Evidence]:
        """Return the static model for one sequence's length, and the sequence as its evidence."""
        compiled, length = self._compiled, sequence.steps.row_count
        if length * compiled.variable_index.count > _MAX_UNROLLED_VARIABLES:
            raise TooLarge(f"this query is about all steps at once, and {length:,} are too many")
        if (static := self._models.get(length)) is None:
            static = CompiledModel(
                unroll(compiled.definition, length), compiled.limit, compiled.target
            )
            self._models.put(length, static, length)
        return static, self._unroll_evidence(static, sequence)

    def _unroll_evidence(self, static: CompiledModel, sequence: Sequences) -> Evidence:
        index = self._compiled.variable_index

        def list_copies(variable: int, count: int) -> Any:
            node = index.get_node(variable)
            shift = (
                static.variable_index.first_variable[node.name] - index.first_variable[node.name]
            )
            return variable + shift + node.element_count * np.arange(count)

        variables, indices = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        soft, values = dict[int, Any](), dict(sequence.static.values)
        for part in (sequence.steps, sequence.static):
            variables += [list_copies(v, part.row_count) for v in part.variables.tolist()]
            indices += list(part.state_indices)
            for variable, logs in part.soft.items():
                soft |= dict(zip(list_copies(variable, part.row_count).tolist(), logs.T[..., None]))
        for name, value in sequence.steps.values.items():
            is_sparse = isinstance(value, Features)
            values[name] = (
                _StepFeatures(*value) if is_sparse else value.mT.reshape(*value.shape[:-2], -1, 1)
            )
        order = np.argsort(unsorted := np.concatenate(variables))
        return Evidence(
            unsorted[order], np.concatenate(indices)[order, None], soft, values
        ).drop_unobserved()

    def solve(self, query: Query, sequences: Sequences) -> QueryResult:
        if not sequences.row_count:
            raise BadEvidence("the batch has no sequences to answer for")
        decoders = []
        for row in range(sequences.row_count):
            static, evidence = self.unroll(sequences.take(np.array([row])))
            names = None if query.kind == "weight" else query.targets.names
            static_query = replace(query, targets=static.make_query(query.kind, names).targets)
            try:
                result = static.solver.solve(static_query, evidence)
                decoders.append(ResultDecoder(result, static_query, True))
            except BadEvidence as error:
                error.rows = [row] if error.rows else []
                raise
        return _concatenate_results(query, decoders, sequences.offsets)


def _concatenate_results(
    query: Query, decoders: Sequence[ResultDecoder], offsets: Ints
) -> QueryResult:
    """Return the result for all sequences, from that of each as a batch of one row."""
    results = [decoder.result for decoder in decoders]
    joined = QueryResult(np.concatenate([result.log_weight for result in results]), offsets=offsets)
    joined.has_normalizer = all(result.has_normalizer for result in results)
    if query.method:
        joined.info = np.concatenate([result.info for result in results])
    if query.kind == "top":
        for rank in range(max(len(result.ranks) for result in results)):
            ranked = [ResultDecoder(_get_rank(d, rank), d.query, True) for d in decoders]
            joined.ranks = [
                *joined.ranks,
                _concatenate_results(replace(query, kind="best"), ranked, offsets),
            ]
    elif query.kind == "joint":
        if any(result.labels != results[0].labels for result in results):
            raise BadEvidence(
                "the sequences differ in length, so joint needs named steps, as in y[3]"
            )
        joined.labels, joined.packed = results[0].labels, np.hstack([r.packed for r in results])
    elif query.kind == "information":  # a short sequence lacks the later names
        columns = [dict(zip(result.labels, result.packed[:, 0])) for result in results]
        joined.labels = list(dict.fromkeys([*column for column in columns]))
        nats = [[column.get(name, np.nan) for column in columns] for name in joined.labels]
        joined.packed = np.reshape(nats, (-1, len(columns)))
    else:
        values, step_values = dict[str, Any](), dict[str, Any]()
        for name, target in query.targets.by_name.items():
            arrays = [
                d.get_array(d.targets.by_name[name], query.kind == "marginals") for d in decoders
            ]
            if target.node.is_temporal and target.step is None:
                step_values[name] = np.concatenate(
                    [a[0].swapaxes(0, int(query.kind == "sample")) for a in arrays]
                )
            else:
                values[name] = np.concatenate(arrays)
        joined.values, joined.step_values = values, step_values
    return joined


def _get_rank(decoder: ResultDecoder, rank: int) -> QueryResult:
    if rank < len(decoder.result.ranks):
        return decoder.result.ranks[rank]
    return QueryResult(np.full(1, -np.inf), np.full((len(decoder.targets.variables), 1), -1))
