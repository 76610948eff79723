"""Chooses the engine's solver for a query: exact or approximate, static or temporal."""

from functools import cached_property
from typing import Any

from pgmc_engine.model import CompiledModel, get_compiled_model
from pgmc_runtime.solver import Query, QueryResult, Solver
from pgmc_runtime.state import ModelState
lazy from pgmc_engine.approx.solver import ApproximateSolver
lazy from pgmc_engine.static_solver import StaticSolver
lazy from pgmc_engine.temporal.solver import TemporalSolver


def make_solver(state: ModelState) -> Solver:
    """Return the solver to which the runtime hands what its generated code does not answer."""
    compiled = get_compiled_model(state)
    if state.variable_index.is_temporal:
        return TemporalSolver(compiled)
    return _StaticDispatch(compiled, StaticSolver(compiled, state))


class _StaticDispatch:
    def __init__(self, compiled: CompiledModel, exact: Solver) -> None:
        self._compiled, self._exact = compiled, exact

    @cached_property
    def _approximate(self) -> Solver:
        return ApproximateSolver(self._compiled)

    def solve(self, query: Query, evidence: Any) -> QueryResult:
        solver = self._approximate if query.method or query.options else self._exact
        return solver.solve(query, evidence)
