"""Exact inference where one plan is too large: by branch and bound, or by cutset conditioning."""

from collections.abc import Collection
from contextlib import suppress
from functools import cache
from itertools import product
from math import prod
from typing import Any

import numpy as np

from pgmc_engine.plan.programs import PlanTooLarge
from pgmc_engine.plan.selection import QueryPattern
from pgmc_engine.queries.factory import SolverFactory
from pgmc_engine.queries.precision import EXACT, MIN_EXACT_LOG
from pgmc_engine.queries.search import BranchAndBound
from pgmc_engine.queries.solver import FastPath, PlanSolver, Result, Solve
from pgmc_runtime.errors import TooLarge
from pgmc_runtime.evidence import Evidence, merge_states

type Planned = tuple[Solve, int, FastPath | None]

_MAX_SLICES, _MAX_CUT_GROWTH = 4096, 13
_MIN_SEARCH_COST = 1e6  # of a plan, above which branch and bound is tried first


def plan_within_limits(factory: SolverFactory, pattern: QueryPattern, budget: int) -> Planned:
    """Return a function that answers one row, the bytes that it retains, and any fast path.

    `budget` is that of the order search.

    Raises:
        TooLarge: No exact method fits the limits.
    """
    search = _make_search(factory, pattern, budget) if pattern.maximizes else None
    if not search:
        return _plan_with_cutset(factory, pattern, budget)
    get_fallback = cache(lambda: _plan_with_cutset(factory, pattern, budget)[0])
    return lambda *arguments: search.solve(*arguments) or get_fallback()(*arguments), 0, None


def _make_search(factory: SolverFactory, pattern: QueryPattern, budget: int) -> Any:
    """Return a search if sums must precede maxima, and that makes the plan wide."""
    if len(pattern.targets) == len(factory.values.graph.sizes):
        return None
    problem, limits = factory.make_problem(pattern), factory.values.limits
    hidden = set((selection := problem.selection).hidden)
    sums_nothing = all(hidden.issuperset(op.scope) for op in selection.inputs)
    if sums_nothing or hidden.isdisjoint(pattern.targets):
        return None
    cost = factory.structure.get_order(problem, budget)[0].cost
    if cost > _MIN_SEARCH_COST:
        with suppress(TooLarge):
            return BranchAndBound(factory, problem, min(cost, limits.operations / 8))
    return None


def _plan_with_cutset(factory: SolverFactory, pattern: QueryPattern, budget: int) -> Planned:
    try:
        planned = factory.make_solver(pattern, budget), list[int]()
    except PlanTooLarge as error:
        planned = _extend_cutset(factory, pattern, [], error)

    def solve(evidence: Evidence, options: tuple[Any, ...], exact: bool) -> Result:
        solver, cutset = planned
        while True:
            try:
                if not cutset:
                    return solver.solve(evidence, options, exact)
                return _solve_slices(solver, cutset, evidence, options, exact)
            except PlanTooLarge as error:  # a rerun takes more memory than the first pass
                solver, cutset = _extend_cutset(factory, pattern, cutset, error)

    return solve, planned[0].retained_bytes, None if planned[1] else planned[0].make_fast_path()


def _extend_cutset(
    factory: SolverFactory, pattern: QueryPattern, cutset: list[int], cause: PlanTooLarge
) -> tuple[PlanSolver, list[int]]:
    """Return a solver that fits in memory once a larger cutset is observed, and that cutset."""
    graph, error = factory.values.graph, cause
    # A variable that marginal MAP sums out cannot be cut: the slices' maxima would not add up.
    allowed = set(pattern.targets if pattern.maximizes else range(graph.variable_index.count))
    allowed.difference_update(pattern.indicated)
    while added := _choose_cut_variables(error, allowed):
        cutset = sorted(cutset + added)
        if (slice_count := prod(graph.sizes[variable] for variable in cutset)) > _MAX_SLICES:
            break
        observed = tuple(sorted([*pattern.observed, *cutset]))
        try:
            solver = factory.make_solver(pattern._replace(observed=observed, needs_weight=True))
            solver.compile(True)
        except PlanTooLarge as next_error:
            error = next_error
            continue
        cost = slice_count * solver.program.plan.operations * cause.operation_cost
        if cost > factory.values.limits.operations:
            break
        return solver, cutset
    raise TooLarge(*cause.args) from None


def _choose_cut_variables(error: PlanTooLarge, allowed: Collection[int]) -> list[int]:
    """Return variables whose observation should bring the plan within the limit."""
    scopes, chosen = error.plan.scopes, list[int]()
    sizes = [float(error.plan.get_size(scope)) for scope in scopes]
    max_size = sum(sizes) / error.excess
    while sum(sizes) > max_size and len(chosen) < _MAX_CUT_GROWTH:
        totals: dict[int, float] = {}
        for scope, size in zip(scopes, sizes):
            for variable in scope:
                if variable in allowed and variable not in chosen:
                    totals[variable] = totals.get(variable, 0) + size
        if not totals:
            break
        chosen.append(best := max(totals, key=totals.__getitem__))
        divisor = error.plan.sizes[best]
        sizes = [size / divisor if best in scope else size for scope, size in zip(scopes, sizes)]
    return chosen


@np.errstate(all="ignore")
def _solve_slices(
    solver: PlanSolver, cutset: list[int], evidence: Evidence, options: Any, exact: bool
) -> Result:
    """Combine the answers under every assignment of `cutset`, by their exact log weights."""
    kind, sizes = solver.pattern.kind, solver.values.graph.variable_index.sizes
    total: Any = None
    for assignment in product(*(range(sizes[variable]) for variable in cutset)):
        fixed = Evidence(np.array(cutset), np.array(assignment)[:, None], {}, evidence.values)
        given = merge_states([evidence, fixed], evidence.row_count, sizes, fixed.values)
        log_weight, part = solver.solve(given, options, True)
        if total is None or total[0] < MIN_EXACT_LOG:
            total, values = log_weight, part
        elif kind == "best":
            total, values = (log_weight, part) if log_weight > total else (total, values)
        elif kind == "top":
            both, total = np.concatenate([values, part], axis=1), np.maximum(total, log_weight)
            values = both[:, np.argsort(-both[-1, :, 0], kind="stable")[: options[0]]]
        elif log_weight[0] > MIN_EXACT_LOG:
            pair = np.stack([total, log_weight])
            total = EXACT.sum(pair, 0)
            previous, current = np.exp(EXACT.decode(pair - total))
            if kind == "sample":  # each draw comes from this slice with the slice's probability
                values = np.where(options[1].random((options[0], 1)) < current, part, values)
            else:
                values = previous * values + current * part
    if kind == "top" and not exact:
        values = np.vstack([values[:-1].astype(float), EXACT.decode(values[-1:])])
    return Result(total if exact else EXACT.decode(total), values)
