"""The dispatch policy of exact static inference, and its one cache.

A pattern of evidence that recurs gets a plan of its own. A new pattern runs on an indicator plan,
which serves any evidence, once enough patterns have come for that to be faster than planning each.
A batch runs in chunks under one plan, or row by row where one row fills a chunk.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, cast

import numpy as np

from pgmc_engine.allocator import keep_freed_memory
from pgmc_engine.factors.graph import MAX_VARIABLES
from pgmc_engine.factors.tables import Params
from pgmc_engine.factors.values import FactorValues
from pgmc_engine.plan.probe import check_tractable
from pgmc_engine.plan.programs import ADVICE, PlanTooLarge
from pgmc_engine.plan.selection import Kind, QueryPattern, make_indicator_pattern
from pgmc_engine.queries.assignments import UniqueMapSolver
from pgmc_engine.queries.conditioning import plan_within_limits
from pgmc_engine.queries.factory import SEARCH_HOT, SEARCH_ONCE, SEARCH_STABLE, SolverFactory
from pgmc_engine.queries.solver import FastPath, PlanSolver, Result, Solve
from pgmc_engine.queries.structure import Structure
from pgmc_runtime.arrays import Floats, concatenate_ranges
from pgmc_runtime.cache import LruCache
from pgmc_runtime.errors import BadEvidence, TooLarge
from pgmc_runtime.evidence import Evidence
from pgmc_runtime.limits import Limits, check_memory, check_result_size

type Variables = tuple[int, ...]
type Request = tuple[Kind, Variables, bool]  # the kind, the targets, and `needs_weight`

_HOT_CALLS = 3  # of one pattern, from which it gets its own plan
_FAST_NS = 25_000  # an indicator plan that is faster serves recurring patterns too
_HOT_ROWS = 16  # in a batch, from which its order is searched for at length
_MIN_INDICATOR_PATTERNS = 3  # from which an indicator plan is made
_HOT_INDICATOR_PATTERNS = 25  # from which it is specialized to the targets, or compiled by numba
_PLANNING_NS_PER_VARIABLE = 250_000
_MIN_PROBED_VARIABLES = 8000


@dataclass(slots=True)
class _Route:
    """How a pattern of evidence, or a query under any evidence, is answered for now."""

    solve: Any = None
    call_count: int = 0
    is_final: bool = False
    fast_path: FastPath | None = None  # of a final route


class Engine:
    """Exact inference under one set of params and limits."""

    def __init__(self, structure: Structure, params: Params, limits: Limits, target: str) -> None:
        self.structure, self.params, self.limits = structure, params, limits
        self._uses_numba, self._pattern_count = target == "numba", 0
        self._continuous_names = [node.name for node in structure.continuous_nodes]
        self._cache: LruCache[Any] = LruCache(1024, self.limits.memory_bytes // 2)

    @cached_property
    def values(self) -> FactorValues:
        """The factors' tables. Raises `TooLarge` if the graph exceeds the planning budget."""
        check_memory("planning", self.structure.graph_bytes, self.limits.preparation_bytes, *ADVICE)
        return FactorValues(self.structure.graph, self.params, limits=self.limits)

    @cached_property
    def _factory(self) -> SolverFactory:
        return SolverFactory(self.structure, self.values, self._uses_numba)

    def answer(
        self,
        kind: Kind,
        targets: Variables,
        evidence: Evidence,
        options: tuple[Any, ...],
        needs_weight: bool,
        is_hot: bool = False,
        exact: bool = False,
    ) -> Result:
        """Answer the query for each row. Each solver class documents its `options` and its values.

        Args:
            evidence: If it has a single row, every variable in it must be observed.
            needs_weight: If false, a log weight only says whether its row is possible.
            is_hot: Whether the caller knows that this pattern recurs.
            exact: Whether to return log weights as integers of `ExactLogSemiring`.

        Raises:
            BadEvidence: Inputs make a factor invalid.
            TooLarge: The answer exceeds the limits.
        """
        if evidence.state_indices.shape[1] == 1:
            solve = self._dispatch((kind, targets, needs_weight), evidence, is_hot)
            return solve(evidence, options, exact)
        request = kind, targets, needs_weight
        try:
            return self._answer_batch(request, evidence, True, options, exact)
        except PlanTooLarge:  # a rerun of a chunk does not fit, but conditioning works row by row
            return self._answer_batch(request, evidence, False, options, exact)

    def _dispatch(self, request: Request, evidence: Evidence, is_hot: bool = False) -> Solve:
        """Return the function that answers one row of this pattern."""
        missing = b""
        if self._continuous_names:
            arrays = [evidence.values[name] for name in self._continuous_names]
            missing = np.isnan(np.concatenate(arrays, axis=None)).tobytes()
        key = request, missing, evidence.variables.tobytes(), *evidence.soft
        route: _Route = self._cache.get(key) or self._cache.put(key, _Route())
        final: Solve | None = route.solve if route.is_final else None
        return final or self._advance(route, key, evidence, is_hot)

    def run_fast_path(self, request: Request, evidence: Evidence) -> Floats | None:
        """Run the `FastPath` of this pattern, or a fast shared one. Return None if there is none.

        `evidence` is one row of hard discrete evidence.
        """
        route: _Route | None = self._cache.get((request, b"", evidence.variables.tobytes()))
        if not (route and route.fast_path):
            route = self._cache.get(request[:2])
        return route.fast_path(evidence) if route and route.fast_path else None

    def _advance(self, route: _Route, key: Any, evidence: Evidence, is_hot: bool) -> Solve:
        """Count a call of a pattern that has no final plan, and choose how to answer it."""
        (kind, targets, _), missing, *_ = key

        def plan(budget: int) -> Solve:
            pattern = self._make_pattern(key[0], evidence)
            solve, size, fast_path = plan_within_limits(self._factory, pattern, budget)
            final = (True, fast_path) if budget > SEARCH_ONCE else ()
            self._cache.put(key, _Route(solve, route.call_count, *final), size)
            return solve

        route.call_count += 1
        is_hot = is_hot or route.call_count >= _HOT_CALLS
        # Ties and seeded draws depend on the plan, so their plan must not depend on earlier calls.
        if kind in ("best", "top", "sample"):
            unique = kind == "best" and not is_hot and self._get_shared_route(kind, targets).solve
            if unique:
                return lambda *arguments: unique(*arguments) or plan(SEARCH_STABLE)(*arguments)
            return plan(SEARCH_STABLE)
        if is_hot:
            return plan(SEARCH_HOT)
        # A network's weight without evidence is exactly 1, which a sum would miss by rounding.
        has_evidence = len(evidence.variables) or evidence.soft or 0 in missing
        if not route.solve and kind != "counts" and (has_evidence or kind != "weight"):
            route.solve = self._get_shared_route(kind, targets).solve
        return route.solve or plan(SEARCH_ONCE)

    def _make_pattern(self, request: Request, evidence: Evidence) -> QueryPattern:
        """Return the pattern of all rows, or raise `TooLarge` if a quick probe rejects it."""
        index, indicated = self.structure.variable_index, set(evidence.soft)
        (kind, targets, needs_weight), variables = request, evidence.variables
        if len(partial := variables[evidence.state_indices.min(axis=1, initial=0) < 0]):
            graph, requested = self.values.graph, set(targets)
            for variable in partial.tolist():
                # A missing childless node is looked up like a state, as the sum over its CPT.
                cpd = graph.cpds.get(variable, -1)
                is_childless = graph.adjacent_factors[variable] == [cpd]
                is_summed = is_childless and kind != "sample" and variable not in requested
                if not is_summed or graph.factors[cpd].template in graph.computed:
                    indicated.add(variable)
        observed = tuple(v for v in variables.tolist() if v not in indicated)
        continuous = self.structure.find_observed_continuous(evidence)
        evidence_variables = observed, tuple(sorted(indicated)), continuous
        pattern = QueryPattern(kind, targets, *evidence_variables, needs_weight)
        if _MIN_PROBED_VARIABLES < index.count <= MAX_VARIABLES and not index.definition.directed:
            check_tractable(index, pattern, self.limits)
        return pattern

    def _get_shared_route(self, kind: Kind, targets: Variables) -> _Route:
        """Count a new pattern of this query, and return the route that all its patterns share."""
        route: _Route = self._cache.get(key := (kind, targets)) or self._cache.put(key, _Route())
        if route.is_final or not self.structure.order:  # without an order, it is too large or wide
            return route
        route.call_count += 1
        self._pattern_count += 1
        has_own_plan = kind in ("best", "joint")
        if (route.call_count if has_own_plan else self._pattern_count) < _MIN_INDICATOR_PATTERNS:
            return route
        is_final = has_own_plan or route.call_count >= _HOT_INDICATOR_PATTERNS
        if route.solve and not is_final:
            return route
        all_targets, solver = self._indicator_pattern.targets, None
        if has_own_plan or (is_final and 4 * len(targets) < len(all_targets)):
            solver = self._get_shared_solver(kind, targets, True)
        if not solver and not has_own_plan:
            is_hot = self._uses_numba and self._pattern_count >= _HOT_INDICATOR_PATTERNS
            solver = self._get_shared_solver("marginals", all_targets, is_hot)
        solve, fast_path = _select_targets(solver, targets) if solver else (None, None)
        is_fast = solver and is_final and solver.compile(solver.log_domain).time_ns < _FAST_NS
        route = _Route(solve, route.call_count, is_final, fast_path if is_fast else None)
        self._cache.put((kind, targets), route)
        return route

    @cached_property
    def _indicator_pattern(self) -> QueryPattern:
        return make_indicator_pattern(self.values.graph)

    def _get_shared_solver(self, kind: Kind, targets: Variables, is_hot: bool) -> PlanSolver | None:
        """Return the indicator plan's solver, if it fits and runs faster than planning does."""
        if entry := self._cache.get(key := (kind, targets, is_hot)):
            return cast(PlanSolver | None, entry[0])
        pattern, solver = self._indicator_pattern._replace(kind=kind, targets=targets), None
        with suppress(TooLarge):
            if kind == "best":
                problem = self._factory.make_problem(pattern)
                program = self.structure.get_program(problem, SEARCH_ONCE, False)
                made: PlanSolver = UniqueMapSolver(problem, program)
            else:
                made = self._factory.make_solver(pattern, is_hot=is_hot)
            if made.compile(made.log_domain).time_ns < _PLANNING_NS_PER_VARIABLE * len(made.sizes):
                solver = made
        self._cache.put(key, (solver,), solver.retained_bytes if solver else 0)
        return solver

    def iterate_chunks(
        self, request: Request, evidence: Evidence, use_chunks: bool = True
    ) -> Iterator[tuple[slice, Solve, Evidence]]:
        """Yield consecutive rows, the function that answers them, and their evidence."""
        if self.limits.memory_bytes >= self.limits.preparation_bytes:  # it allocates a large block
            keep_freed_memory()
        row_count, solve, chunk_rows = evidence.row_count, None, 1
        if use_chunks and request[0] != "top":
            pattern = self._make_pattern(request, evidence)
            key = pattern, SEARCH_HOT if row_count >= _HOT_ROWS else SEARCH_ONCE
            if not (entry := self._cache.get(key)):
                try:
                    solver = self._factory.make_solver(*key, is_batched=True)
                    entry = solver.solve, solver.chunk_rows
                    self._cache.put(key, entry, solver.retained_bytes)
                except TooLarge:
                    entry = self._cache.put(key, (None, 1))
            solve, chunk_rows = entry
        is_hot = not solve and row_count >= _HOT_CALLS and not (evidence.state_indices < 0).any()
        for start in range(0, row_count, chunk_rows):
            part = evidence.take(rows := slice(start, start + chunk_rows))
            part = part if solve else part.drop_unobserved()
            yield rows, solve or self._dispatch(request, part, is_hot), part

    def _answer_batch(
        self, request: Request, evidence: Evidence, use_chunks: bool, options: Any, exact: bool
    ) -> Result:
        (kind, targets, _), index = request, self.structure.variable_index
        sizes, row_count = index.sizes[list(targets)].tolist(), evidence.row_count
        shape = [sum(sizes) if kind == "marginals" else len(sizes)]
        shape = [prod(sizes)] if kind == "joint" else shape
        if kind in ("sample", "top"):  # "top" grows to the ranks that exist
            shape = [index.count, options[0]] if kind == "sample" else [len(targets) + 1, 0]
        check_result_size(8 * prod(shape) * row_count, self.limits)
        log_weights, errors = np.empty(row_count, object if exact else float), []
        values = np.zeros((*shape, 0), int if kind in ("best", "sample") else float)
        for rows, solve, part in self.iterate_chunks(request, evidence, use_chunks):
            try:
                log_weights[rows], chunk = solve(part, options, exact)
            except BadEvidence as error:
                error.rows = [rows.start + row for row in error.rows]
                errors.append(error)
                continue
            if chunk.shape[-1] == row_count and chunk.flags.writeable:
                return Result(log_weights, chunk)
            if not values.shape[-1]:
                values = np.empty((*shape, row_count), chunk.dtype)
            if kind == "top":
                rank_count = max(values.shape[1], chunk.shape[1])
                check_result_size(16 * len(values) * rank_count * row_count, self.limits)
                values, chunk = (_pad_ranks(array, rank_count) for array in (values, chunk))
            values[..., rows] = chunk
        if errors:
            errors[0].rows = [row for error in errors for row in error.rows]
            raise errors[0]
        return Result(log_weights, values)


def _pad_ranks(ranks: Floats, count: int) -> Floats:
    added = count - ranks.shape[1]
    return np.pad(ranks, ((0, 0), (0, added), (0, 0)), constant_values=-np.inf) if added else ranks


def _select_targets(solver: PlanSolver, targets: Variables) -> tuple[Any, FastPath | None]:
    """Return the `Solve` and the `FastPath` for `targets`, which are some of the solver's."""
    if isinstance(solver, UniqueMapSolver):
        return solver.solve_if_unique, None
    all_targets, fast_path = solver.pattern.targets, solver.make_fast_path()
    if targets == all_targets:
        return solver.solve, fast_path
    sizes = np.array([solver.sizes[variable] for variable in all_targets], np.int64)
    indices = np.searchsorted(all_targets, targets)
    states = concatenate_ranges((np.cumsum(sizes) - sizes)[indices], sizes[indices])

    def solve(evidence: Evidence, options: tuple[Any, ...], exact: bool) -> Result:
        log_weight, probs = solver.solve(evidence, options, exact)
        return Result(log_weight, probs.take(states, axis=0))

    def select(evidence: Evidence) -> Floats | None:
        return None if not fast_path or (probs := fast_path(evidence)) is None else probs[states]

    return solve, select
