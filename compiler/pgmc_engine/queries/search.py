"""Marginal MAP by branch and bound, where summing out the other variables first is too wide.

A plan that maximizes over some variables before it has summed over the rest gives an upper bound,
which is exact once every target is fixed. Partial assignments are extended best bound first.
"""

from contextlib import suppress
from heapq import heappop, heappush
from itertools import count, islice
from math import ceil, inf
from typing import Any

import numpy as np

from pgmc_engine.factors.graph import FactorGraph
from pgmc_engine.plan.ordering import Scopes, find_order, is_cost_within
from pgmc_engine.plan.programs import Program, plan_pattern
from pgmc_engine.queries.assignments import RANK_BYTES_PER_VARIABLE, pack_ranks
from pgmc_engine.queries.factory import SolverFactory
from pgmc_engine.queries.inputs import Problem
from pgmc_engine.queries.precision import EXACT, MIN_EXACT_LOG
from pgmc_engine.queries.solver import PlanSolver, Result
from pgmc_runtime.arrays import Ints
from pgmc_runtime.errors import TooLarge
from pgmc_runtime.evidence import Evidence, merge_states

_MAX_CLIQUE_BITS = 9  # a sum precedes the maxima while its clique has at most 2**this entries
_ROUND_ROWS = 64
_CALL_OPERATIONS = 1000  # the overhead of one contraction, in multiply-adds
_DEPTH_BONUS = EXACT.encode(1e-12).item()  # among bounds equal up to rounding, deepest first


class BranchAndBound:
    """Of two relaxed plans, follows the one whose bound on the evidence is tighter.

    Bounds are exact logarithms. The constructor raises `TooLarge` if one round would exceed
    `max_cost`.
    """

    def __init__(self, factory: SolverFactory, problem: Problem, max_cost: float) -> None:
        (values, pattern, selection), graph = problem, problem.values.graph
        self.targets, self.max_cost = list(pattern.targets), max_cost
        self.variable_count, self.max_bytes = len(graph.sizes), values.limits.preparation_bytes
        hidden = set(selection.hidden).intersection(pattern.targets)
        relaxed = pattern._replace(indicated=tuple(sorted(hidden.union(pattern.indicated))))
        selection = (problem := factory.make_problem(relaxed)).selection
        scopes, sizes, last = [op.scope for op in selection.inputs], graph.sizes, selection.hidden
        bits = _MAX_CLIQUE_BITS
        order = find_order(scopes, sizes, last=last, max_clique_bits=bits, max_cost=max_cost)
        if _ROUND_ROWS * order.cost + _CALL_OPERATIONS * len(scopes) > max_cost:
            raise TooLarge("one round of branch and bound would exceed its budget")
        self.relaxations = [_Relaxation(problem, order.variables, hidden)]
        other = _order_children_first(graph, scopes, set(last))
        if other and is_cost_within(4 * order.cost, scopes, sizes, other):
            with suppress(TooLarge):
                self.relaxations.append(_Relaxation(problem, other, hidden))

    def solve(self, evidence: Evidence, options: tuple[Any, ...], exact: bool) -> Result | None:
        """Return what `MapSolver` or `KBestSolver` would, or None if a budget runs out."""
        k, plan = max(options[0], 1) if options else 1, self.relaxations[0]
        if k * RANK_BYTES_PER_VARIABLE * (4 + len(self.targets)) > self.max_bytes:
            return None
        if len(self.relaxations) > 1:
            root: list[Ints] = [np.zeros(0, np.int32)]
            plan = min(self.relaxations, key=lambda plan: plan.compute_bounds(evidence, root))
        if (solutions := self._search(plan, evidence, k)) is None:
            return None
        states = np.zeros((max(len(solutions), 1), self.variable_count), np.int32)
        states[:, evidence.variables] = evidence.state_indices[:, 0]
        for row, (_, prefix) in zip(states, solutions):
            row[plan.branches] = prefix
        bounds = np.array([bound for bound, _ in solutions] or [2 * MIN_EXACT_LOG], object)
        log_weights, states = bounds if exact else EXACT.decode(bounds), states[:, self.targets]
        if not options:
            return Result(log_weights, states.T)
        k = min(options[0], len(solutions))
        return Result(log_weights[:1], pack_ranks(states[:k], log_weights[:k], len(self.targets)))

    def _search(self, plan: _Relaxation, evidence: Evidence, k: int) -> list[Any] | None:
        counter, depth, solutions = count(), len(plan.branches), list[tuple[int, Ints]]()
        heap: list[tuple[float, int, int, Ints]] = [(-inf, next(counter), 0, np.zeros(0, np.int32))]
        operations, max_depth, guesses = 0, -1, [0] * depth
        while heap and len(solutions) < k:
            # A round costs much the same however few its rows, so a best prefix that is deeper
            # than any before is followed down many levels at once, along guessed states.
            dives, groups = max_depth < len(heap[0][-1]) < depth, list[list[Ints]]()
            if dives:
                max_depth = len(heap[0][-1])
                groups = plan.dive(heappop(heap)[-1], guesses)
            rows = _ROUND_ROWS * dives
            while heap and rows < _ROUND_ROWS and len(solutions) < k:
                if len(heap[0][-1]) == depth and groups:
                    break  # a prefix that was just extended may still be better
                _, _, bound, prefix = heappop(heap)
                if len(prefix) == depth:
                    solutions.append((bound, prefix))
                else:
                    groups.append(plan.list_children(prefix))
                    rows += len(groups[-1])
            prefixes = [prefix for group in groups for prefix in group]
            operations += plan.estimate_cost(len(prefixes))
            if operations > self.max_cost or len(heap) * (350 + 4 * depth) > self.max_bytes:
                return None
            all_bounds = iter(plan.compute_bounds(evidence, prefixes))
            for group in groups:
                bounds, level = list(islice(all_bounds, len(group))), len(group[0]) - 1
                followed = guesses[level] if dives and group is not groups[-1] else -1
                if dives and max(bounds) > max(bounds[guesses[level]], MIN_EXACT_LOG):
                    guesses[level] = bounds.index(max(bounds))
                for state, (bound, prefix) in enumerate(zip(bounds, group)):
                    if bound > MIN_EXACT_LOG and state != followed:
                        priority = -bound - _DEPTH_BONUS * len(prefix)
                        heappush(heap, (priority, next(counter), bound, prefix))
        return solutions


class _Relaxation:
    """Bounds from one order. A prefix holds the states of the first few of `branches`."""

    def __init__(self, problem: Problem, order: list[int], hidden: set[int]) -> None:
        values, pattern, selection = problem
        plan, inputs, spec = plan_pattern(values.graph, pattern, selection, order)
        program = Program(plan, inputs, spec._replace(traceback=None), _ROUND_ROWS, values.limits)
        program.compile(True)
        self.solver = PlanSolver(problem, program, is_batched=True)
        self.sizes = values.graph.variable_index.sizes
        self.branches = np.array([v for v in reversed(order) if v in hidden], np.int64)
        self._row_cost, self._round_cost = plan.operations, _CALL_OPERATIONS * len(plan.steps)

    def estimate_cost(self, rows: int) -> int:
        return rows * self._row_cost + ceil(rows / _ROUND_ROWS) * self._round_cost

    def list_children(self, prefix: Ints) -> list[Ints]:
        size = self.sizes[self.branches[len(prefix)]]
        children = np.empty((size, len(prefix) + 1), np.int32)
        children[:, :-1], children[:, -1] = prefix, np.arange(size)
        return list(children)

    def dive(self, prefix: Ints, guesses: list[int]) -> list[list[Ints]]:
        """Return the children of `prefix`, those of its guessed child, and so on for one round."""
        groups, rows = list[list[Ints]](), 0
        for level in range(len(prefix), len(self.branches)):
            rows += self.sizes[self.branches[level]]
            if groups and rows > _ROUND_ROWS:
                break
            groups.append(self.list_children(prefix))
            prefix = groups[-1][guesses[level]]
        return groups

    def compute_bounds(self, evidence: Evidence, prefixes: list[Ints]) -> list[int]:
        order, bounds = np.argsort(self.branches), list[int]()
        for start in range(0, len(prefixes), _ROUND_ROWS):
            chunk = prefixes[start : start + _ROUND_ROWS]
            states = np.full((len(self.branches), len(chunk)), -1, np.int32)
            for row, prefix in enumerate(chunk):
                states[: len(prefix), row] = prefix
            rows = evidence.take(np.zeros(len(chunk), np.intp))
            fixed = Evidence(self.branches[order], states[order], {}, rows.values)
            bounds += self.solver.solve(
                merge_states([rows, fixed], rows.row_count, self.sizes, fixed.values), exact=True
            )[0].tolist()
        return bounds


def _order_children_first(graph: FactorGraph, scopes: Scopes, maximized: set[int]) -> list[int]:
    """Sum from effects to causes, and take each maximum once the adjacent sums are done.

    A maximum then depends only on earlier variables, as a decision would, so it loosens the bound
    little. The result is empty if a summed variable has no CPD.
    """
    planned = {variable for scope in scopes for variable in scope}
    children = (graph.factors[index].child for index in reversed(graph.topological_cpds))
    summed = planned - maximized
    ranks = {v: rank for rank, v in enumerate(children) if v in summed}
    if len(ranks) < len(summed):
        return []
    for scope in scopes:
        last = max((ranks[v] for v in scope if v in summed), default=-1)
        ranks |= {v: max(ranks.get(v, -1), last) for v in scope if v in maximized}
    return sorted(planned, key=lambda v: (ranks[v], v in maximized, -v))
