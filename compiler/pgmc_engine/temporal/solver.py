"""The `Solver` for temporal models: a scan over time where one fits, or else the unrolled model."""

from contextlib import suppress
from functools import cached_property

import numpy as np

from pgmc_engine.factors.graph import MAX_VARIABLES
from pgmc_engine.model import CompiledModel
from pgmc_engine.temporal.engine import TemporalEngine, get_engine
from pgmc_engine.temporal.numerics import to_exact, to_float
from pgmc_engine.temporal.schedule import SequenceTooLong
from pgmc_runtime.errors import BadEvidence, TooLarge
from pgmc_runtime.evidence import Evidence, Sequences
from pgmc_runtime.solver import Query, QueryResult, Targets, gather_result
lazy from pgmc_engine.temporal.unrolled import UnrolledSolver


class TemporalSolver:
    """Answers queries on `Sequences`; see `pgmc_runtime.solver.Solver`."""

    def __init__(self, compiled: CompiledModel) -> None:
        self._compiled = compiled

    @cached_property
    def _engine(self) -> TemporalEngine:
        return get_engine(self._compiled)

    @cached_property
    def _unrolled(self) -> UnrolledSolver:
        return UnrolledSolver(self._compiled)

    def solve(self, query: Query, sequences: Sequences) -> QueryResult:
        try:
            result = self._run_scan(query, sequences)
        except BadEvidence as error:
            raise sequences.locate_error(error) from None
        except TooLarge as error:
            with suppress(TooLarge):
                if self._can_unroll(query, sequences) and not isinstance(error, SequenceTooLong):
                    return self._unrolled.solve(query, sequences)
            raise
        return result or self._unrolled.solve(query, sequences)

    def _can_unroll(self, query: Query, sequences: Sequences) -> bool:
        count = sequences.lengths.max(initial=0) * self._compiled.variable_index.count
        return query.kind != "filtered" and bool(count <= MAX_VARIABLES)

    def _run_scan(self, query: Query, data: Sequences) -> QueryResult | None:
        """Return None if the query needs the unrolled model, or is cheaper there."""
        kind, targets = query.kind, query.targets
        if query.method or query.options or kind in ("joint", "top", "information"):
            return None
        if kind == "best" and targets.min_length:
            return None
        engine, is_best = self._engine, kind == "best"
        if not (query.rng or query.is_exact or targets.continuous):
            hmm, result = engine.match_hmm(data, targets.variables, is_best), None
            if hmm and is_best:
                result = hmm.find_best_path(data.steps)
            elif hmm:
                result = hmm.compute_posteriors(data.steps, kind == "marginals")
            if result:
                return gather_result(query, result[0], result[1], data.offsets)
        variables = list_variables(targets)
        data = Sequences._make([*map(_simplify_evidence, data[:2]), *data[2:]])
        if engine.is_wide(data) and self._can_unroll(query, data):
            with suppress(TooLarge):
                return self._unrolled.solve(query, data)
        if kind == "weight":
            log_weights, arrays = engine.compute_log_weights(data)
        elif kind in ("marginals", "filtered"):
            log_weights, arrays = engine.compute_posteriors(data, variables, kind == "marginals")
        elif kind == "sample":
            log_weights, arrays = engine.find_paths(data, variables, query.size, query.rng)
        elif targets.names and not engine.can_maximize(data, variables):
            return None
        else:
            log_weights, arrays = engine.find_paths(data, variables, 1, None)
            arrays = {variable: paths[:, 0] for variable, paths in arrays.items()}
        log_weights = to_exact(log_weights) if query.is_exact else to_float(log_weights)
        return gather_result(query, log_weights, arrays, data.offsets)


def list_variables(targets: Targets) -> tuple[int, ...]:
    """Return the variables of all targets, the continuous ones included."""
    return sum([tuple(target.variables) for target in targets.continuous], targets.variables)


def _simplify_evidence(evidence: Evidence) -> Evidence:
    """Return it with soft evidence by variable, and without the values of unobserved nodes."""
    for name, value in evidence.values.items():
        if type(value) is np.ndarray and not any(value.strides) and np.isnan(value.flat[:1]).all():
            values = {other: array for other, array in evidence.values.items() if other != name}
            evidence = evidence._replace(values=values)
    return evidence.expand_soft() if evidence.soft else evidence
