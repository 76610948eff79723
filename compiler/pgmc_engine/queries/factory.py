"""Makes the solver for a query pattern, on the numpy or the numba back end."""

from functools import partial
from typing import NamedTuple

from pgmc_engine.factors.values import FactorValues
from pgmc_engine.plan.selection import QueryPattern, select_factors
from pgmc_engine.queries.assignments import KBestSolver, MapSolver
from pgmc_engine.queries.counting import CountSolver
from pgmc_engine.queries.inputs import Problem
from pgmc_engine.queries.posteriors import JointSolver, MarginalSolver
from pgmc_engine.queries.sampling import SampleSolver
from pgmc_engine.queries.solver import PlanSolver
from pgmc_engine.queries.structure import Structure

# Budgets of the order search, as multiples of the time of one run of the resulting plan.
SEARCH_ONCE, SEARCH_STABLE, SEARCH_HOT = 1, 10, 300

_CLASSES = PlanSolver, MarginalSolver, JointSolver, MapSolver, KBestSolver, SampleSolver
_SOLVERS = {cls.kind: cls for cls in (*_CLASSES, CountSolver)}


class SolverFactory(NamedTuple):
    """What solvers are made from."""

    structure: Structure
    values: FactorValues
    uses_numba: bool

    def make_problem(self, pattern: QueryPattern) -> Problem:
        """Return what `pattern` needs of the model under these params."""
        selection = select_factors(self.values.graph, pattern, self.values.may_be_zero, True)
        return Problem(self.values, pattern, selection)

    def make_solver(
        self,
        pattern: QueryPattern,
        budget: int = SEARCH_ONCE,
        is_batched: bool = False,
        is_hot: bool = False,
    ) -> PlanSolver:
        """Return a compiled solver, or raise `TooLarge`. `is_hot` says that it will run often."""
        structure, problem = self.structure, self.make_problem(pattern)
        get_program = partial(structure.get_program, problem, budget)
        if self.uses_numba:
            from pgmc_engine.backends.numba.solvers import make_circuit_solver

            options = is_batched, is_hot or budget > SEARCH_ONCE
            if solver := make_circuit_solver(problem, get_program, structure.cache, *options):
                return solver
        solver = _SOLVERS[pattern.kind](problem, get_program(is_batched), is_batched)
        solver.compile(solver.log_domain)
        return solver
