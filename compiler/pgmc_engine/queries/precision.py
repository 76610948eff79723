"""Reruns rows in which a large log term could absorb the other factors.

The first rerun shifts each factor by its maximum over the states that the row's evidence allows,
and adds the shifts as exact integers. Large terms remain only where another factor forces them
or where they cancel; the second rerun does all of its arithmetic on integers.
"""

from collections.abc import Iterator
from functools import cached_property
from math import inf
from typing import Any, NamedTuple

import numpy as np

from pgmc_engine.backends.numpy.interpreter import interpret
from pgmc_engine.factors.graph import Factor
from pgmc_engine.factors.values import FactorValues, exponentiate_shifted
from pgmc_engine.plan import programs
from pgmc_engine.plan.programs import InputSpec, Program, check_operations, check_plan_memory
from pgmc_engine.plan.selection import Selection
from pgmc_engine.queries.inputs import Indicators, Problem, slice_table
from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.evidence import Evidence
from pgmc_runtime.semirings import MAX_LOG_MAGNITUDE, ExactLogSemiring

EXACT = ExactLogSemiring()
MIN_EXACT_LOG = -1 << 1100  # an exact logarithm below this stands for -inf
_MIN_ORDINARY_LOG = -750.0  # the logarithm of any positive float64 is above this
_INTEGER_BYTES, _INTEGER_COST = 200, 500  # of one element; the cost is in float64 multiply-adds


class PassResult(NamedTuple):
    """One run of a plan on some rows.

    Attributes:
        log_weight: Shape (rows,), relative to `offset`; NaN where the run may have underflowed.
        min_log_weight: A relative log weight that is not above this has lost precision.
        offset: Exact logarithms, shape (rows,), or None for 0.
    """

    log_weight: Any
    outputs: Any
    log_domain: bool
    min_log_weight: float
    offset: Any = None

    @property
    def is_valid(self) -> Any:
        """For each row. Where there are large positive terms, even -inf may be an overflow."""
        is_impossible = (self.log_weight == -inf) & (self.min_log_weight < inf)
        return (self.log_weight > self.min_log_weight) | is_impossible

    def add_offset(self, log_weight: Any, exact: bool) -> Any:
        """Return relative log weights as absolute ones: exact integers, or else floats."""
        if self.offset is None and not exact:
            return log_weight
        if log_weight.dtype != object:
            log_weight = EXACT.encode(np.where(log_weight < inf, log_weight, 0))
        total = log_weight if self.offset is None else log_weight + self.offset
        return total if exact else EXACT.decode(total)


def to_weights(values: Any, log_domain: bool) -> Floats:
    """Return a pass's output as linear weights, up to a factor for each column."""
    if values.dtype == object:
        values = EXACT.split_maximum(values, 0)[0]
    return exponentiate_shifted(values, (0,))[0] if log_domain else values


def compute_min_log_weight(values: FactorValues, selection: Selection) -> float:
    """Return the log weight above which unshifted float64 arithmetic absorbs no factor.

    Without large positive terms to cancel them, large negative terms that matter show in the total.
    """
    graph, lowest = values.graph, 0.0
    factors = map(graph.factors.__getitem__, selection.factors)
    for template, factor in {factor.template: factor for factor in factors}.items():
        low, high = (-inf, 0) if template in graph.computed else values.get_log_range(factor)
        if high > MAX_LOG_MAGNITUDE:
            return inf
        lowest = min(lowest, low)
    return -MAX_LOG_MAGNITUDE if lowest < _MIN_ORDINARY_LOG else -inf


def _sum_exactly(logs: Floats) -> Any:
    """Return the sum over axis -2 as exact logarithms. Only large terms are converted singly."""
    is_large = np.abs(logs) > MAX_LOG_MAGNITUDE
    selected = is_large.any(axis=(*range(logs.ndim - 2), -1))
    large = EXACT.encode(np.where(is_large, logs, 0)[..., selected, :])
    return EXACT.encode(np.where(is_large, 0, logs).sum(axis=-2)) + large.sum(axis=-2)


class ShiftedPasses:
    """Both reruns of `program`. They are batched, and treat every input as dynamic.

    Attributes:
        shifted_rows: How many rows `run_shifted` may take at once.
        exact_rows: The same for `run_exact`.
    """

    def __init__(self, problem: Problem, program: Program, is_batched: bool) -> None:
        self._values, self._pattern, self._selection = values, pattern, selection = problem
        graph, plan, limits = values.graph, program.plan, program.limits
        self._program = program = Program(
            plan, InputSpec(range(plan.input_count)), program.spec, 1, limits
        )
        rows = is_batched and programs.choose_chunk_rows(graph, pattern, selection, program)
        self.shifted_rows = program.rows = max(rows, 1)
        self._cliques, size = self._program.ops.list_clique_sizes(), self._program.ops.total_size
        self._exact_bytes = _INTEGER_BYTES * (1 + size + 2 * max(self._cliques, default=0))
        self.exact_rows = max(1, min(rows, min(limits.memory_bytes, 1 << 27) // self._exact_bytes))
        self._indicators = Indicators(pattern.indicated, graph.sizes, True, True)

    @cached_property
    def _groups(self) -> list[tuple[tuple[int, ...], dict[Factor, list[int]]]]:
        """For the scalar factors and then each input: its scope, and instances by factor."""
        inputs = [op[1:] for op in self._selection.inputs if op.factors]
        groups = []
        for scope, indices in [((), self._selection.scalars), *inputs]:
            instances: dict[Factor, list[int]] = {}
            for factor in map(self._values.graph.factors.__getitem__, indices):
                child = factor.child if factor.child in factor.scope else None
                key = factor._replace(child=child, instance=0)
                instances.setdefault(key, []).append(factor.instance)
            groups.append((scope, instances))
        return groups

    def _iterate_terms(self, evidence: Evidence, states: Ints) -> Iterator[Floats]:
        """Yield the log factors of the scalars, then of each input: (*scope, count, rows).

        States that an indicator excludes are -inf.
        """
        graph, bound = self._values.graph, self._values.bind(evidence.values)
        observed, indicators = {v: i for i, v in enumerate(self._pattern.observed)}, list[Floats]()
        self._indicators.append(indicators, evidence)
        excluded = {v: logs == -inf for v, logs in zip(self._pattern.indicated, indicators)}
        for scope, groups in self._groups:
            parts = [] if groups else [np.zeros((1, evidence.row_count))]
            for factor, instances in groups.items():
                values = bound if factor.template in graph.computed else self._values
                logs = values.get_log_tables(factor, np.array(instances))
                logs = slice_table(logs, factor.scope, scope, observed, states)
                is_missing = factor.child in observed and states[observed[factor.child]] < 0
                parts.append(np.where(is_missing, 0, logs))
            terms = np.concatenate(parts, axis=-2)
            for axis, variable in enumerate(scope):
                if variable in excluded:
                    mask = np.expand_dims(excluded[variable], (*range(1, len(scope) - axis + 1),))
                    np.copyto(terms, -inf, where=mask)
            yield terms
        yield from (logs[..., None, :] for logs in indicators)

    def run_shifted(self, evidence: Evidence, states: Ints) -> PassResult:
        """Run in float64 on the shifted factors. `states` are those of `pattern.observed`."""
        inputs, shifts, lowest = [], [], 0.0
        for terms in self._iterate_terms(evidence, states):
            shifts.append(terms.max(axis=tuple(range(terms.ndim - 2))))
            shifted = terms - np.where(shifts[-1] > -inf, shifts[-1], 0)
            lowest = shifted.min(initial=lowest, where=terms > -inf)
            inputs.append(shifted.sum(axis=-2))
        roots, outputs = self._program.compile(True).prepare()(*inputs[1:])
        log_weight = sum(roots, inputs[0])
        if lowest < -1e290:  # then -inf may be an overflow
            log_weight[log_weight == -inf] = np.nan
        min_log_weight = -MAX_LOG_MAGNITUDE if lowest < _MIN_ORDINARY_LOG else -inf
        offset = _sum_exactly(np.concatenate(shifts))
        return PassResult(log_weight, outputs, True, min_log_weight, offset)

    def run_exact(self, evidence: Evidence, states: Ints) -> PassResult:
        """Run on exact integers, or raise `TooLarge`."""
        program, subject = self._program, "exact arithmetic on factors with very large log terms"
        check_operations(_INTEGER_COST * sum(self._cliques), program.limits, subject)
        budget = self._values.limits.preparation_bytes
        check_plan_memory(program.plan, self._exact_bytes, budget, _INTEGER_COST)
        scalar, *inputs = map(_sum_exactly, self._iterate_terms(evidence, states))
        roots, outputs = interpret(program.ops, inputs, EXACT)
        return PassResult(sum(roots, scalar), outputs, True, -inf, 0)

    def count_support(self, evidence: Evidence, states: Ints) -> float:
        """Return the number of assignments of the plan's variables that have a positive weight."""
        plan, limits = self._program.plan, self._program.limits
        plan = plan._replace(steps=[step._replace(maximize=False) for step in plan.steps])
        spec = self._program.spec._replace(traceback=None)
        run = Program(plan, self._program.inputs, spec, 1, limits).compile(True).prepare()
        terms = self._iterate_terms(evidence, states)
        scalar, *inputs = (np.where(logs.min(axis=-2) > -inf, 0, -inf) for logs in terms)
        return float(np.exp(sum(run(*inputs)[0], scalar)).item())
