"""Decides whether a query runs on the module's own code or on the engine."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

from pgmc_runtime.cache import LruCache
from pgmc_runtime.errors import EngineUnavailable, TooLarge
from pgmc_runtime.evidence import Evidence
from pgmc_runtime.program_solver import ProgramSolver
from pgmc_runtime.solver import Query, QueryResult, Solver

_BASIC_KINDS = ("weight", "marginals", "filtered", "best", "sample")
_HOT = 3  # a pattern of evidence gets a plan of its own at this use
_MANY_CALLS = 24  # after these, a plan for just a few targets pays
_FACTOR_NS, _OPERATION_NS, _PLANNING_NS = 100_000, 20, 250_000  # the last is for each variable
_MAX_TIME_NS, _MAX_SEEDED_TIME_NS = 20e6, 1.5e6


class Dispatcher:
    """A `Solver` that uses the module's code first, and the engine where that is faster.

    Results never depend on earlier calls: seeded draws choose by their size alone, and a best
    assignment that has a tie is left to the engine. Without an engine, the module's code does all.
    """

    def __init__(self, solvers: list[ProgramSolver], make_engine: Callable[[], Solver]) -> None:
        self._solvers, self._make_engine, self._uses = solvers, make_engine, LruCache[int](1024)

    @cached_property
    def _engine(self) -> Solver | None:
        with suppress(EngineUnavailable):
            return self._make_engine()
        return None

    def solve(self, query: Query, evidence: Any) -> QueryResult:
        if self._solvers and not (query.method or query.options) and query.kind in _BASIC_KINDS:
            pattern = evidence.variables.tobytes() if type(evidence) is Evidence else None
            key = query.kind, query.targets, pattern, query.is_seeded
            if (uses := self._uses.get(key) or 0) < _HOT or not self._engine:
                if result := self._run_program(query, evidence, key, uses + 1):
                    return result
                query.is_hot = uses + 1 == _HOT
        if not self._engine:
            raise EngineUnavailable
        return self._engine.solve(query, evidence)

    def _run_program(self, query: Query, evidence: Any, key: Any, uses: int) -> QueryResult | None:
        if not (solver := next((s for s in self._solvers if s.can_solve(query, evidence)), None)):
            return None
        program, is_static = solver.program, type(evidence) is Evidence
        is_plain = is_static and evidence.row_count == 1 and not (evidence.soft or query.is_exact)
        plan = program.marginals if is_plain and query.kind in _BASIC_KINDS[:2] else None
        calls = self._uses.put(key[:2], (self._uses.get(key[:2]) or 0) + 1)
        if plan:
            is_narrow = 4 * len(query.targets.sizes) < len(plan.variables) and calls > _MANY_CALLS
            is_slow = is_narrow or plan.time_ns > _PLANNING_NS * len(plan.variables)
            is_slow = program.targets is None and (self._uses.put(key, uses) >= _HOT or is_slow)
        else:
            steps, rows = (1, evidence.row_count) if is_static else (evidence.steps.row_count, 1)
            time_ns = steps * _OPERATION_NS * program.operations * rows * query.size
            time_ns += steps * _FACTOR_NS * len(program.stages[-1].factors)
            is_slow = time_ns > (_MAX_SEEDED_TIME_NS if query.is_seeded else _MAX_TIME_NS)
            is_slow |= not query.is_seeded and max(self._uses.put(key, uses), calls) >= _HOT
        if is_slow and self._engine:
            return None
        try:
            result = plan and solver.run_plan(query.targets, evidence)
            result = result or solver.solve(query, evidence)
        except TooLarge:
            if not self._engine:
                raise
            return None
        return None if result.is_tied and self._engine else result
