"""Hard constraints, the zeros of a model: arc consistency, and the search for a feasible state."""

from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pgmc_engine.approx.coloring import Adjacency, sort_unique
from pgmc_engine.approx.graph import Graph, Mask, make_impossible_error, normalize_graph
from pgmc_runtime.arrays import Floats, Ints

# Work is counted in table entries, not seconds, so that a seed always gives the same result.
_CALL_COST = 10_000  # the overhead of the numpy calls in one step
SEARCH_BUDGET = 6_000_000_000
_CHUNK_SIZE = 1 << 20
_MAX_PADDED_SIZE = 1 << 21


class _Tables(NamedTuple):
    allowed: Mask  # (*sizes, factors or 1)
    states: tuple[Ints, ...]  # for each variable of the scope: (size, factors)


class ConstraintSolver:
    """Arc consistency and backtracking search over the factors that have zeros."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.work = graph, 0
        self._state_variables = np.repeat(np.arange(len(graph.sizes)), graph.sizes)
        self._tables, scopes = _pad_constraints(graph)
        self._bounds = np.cumsum([0, *(scope.shape[1] for scope in scopes)])
        variables = np.concatenate([scope.T.ravel() for scope in scopes])
        arities = np.repeat([len(scope) for scope in scopes], np.diff(self._bounds))
        self._scopes = Adjacency(variables, np.cumsum(arities) - arities, arities)
        factors = np.repeat(np.arange(len(arities)), arities)
        self._factors = Adjacency.from_pairs(variables, factors, len(graph.sizes))
        self._failures = np.ones(len(graph.sizes))
        self._is_allowed = np.append(graph.unary > -np.inf, False)  # the last stands for padding
        self._trail: list[Ints] = []

    def find_supported_states(self) -> Mask:
        """Return the arc-consistent states, as a mask that is flat over states.

        Raises:
            ImpossibleEvidence: A constraint cannot be satisfied.
        """
        if not self._revise_factors(np.arange(self._bounds[-1])):
            raise make_impossible_error()
        return self._is_allowed[:-1]

    def _revise_factors(self, factors: Ints) -> bool:
        """Revise `factors` and those that they affect. Return False if one is unsatisfiable."""
        is_allowed = self._is_allowed
        while len(factors):
            removed = [np.zeros(0, np.intp)]
            cuts = np.searchsorted(factors, self._bounds).tolist()
            for (allowed, states), first, a, b in zip(self._tables, self._bounds, cuts, cuts[1:]):
                width = max(_CHUNK_SIZE // prod(allowed.shape[:-1]), 1)
                for start in range(a, b, width):
                    selected = factors[start : min(start + width, b)] - first
                    indices = [slot.take(selected, axis=1) for slot in states]
                    domains = [is_allowed[index] for index in indices]
                    joint = domains[0]
                    for domain in domains[1:]:
                        joint = joint[..., None, :] & domain
                    joint &= allowed if allowed.shape[-1] == 1 else allowed.take(selected, axis=-1)
                    self.work += (joint.size + _CALL_COST) * len(indices)
                    for index, domain in zip(indices, domains):
                        joint = joint.reshape(len(index), -1, len(selected))
                        supported = joint.any(axis=1)
                        removed.append(index[domain > supported])
                        joint = joint.any(axis=0)
                    if not (is_satisfied := joint[0]).all():
                        self._failures[self._scopes.gather(selected[~is_satisfied] + first)] += 1
                        return False
            factors = self._remove_states(np.concatenate(removed))
        return True

    def _remove_states(self, states: Ints) -> Ints:
        """Exclude allowed `states`, and return the factors to revise."""
        if not len(states):
            return states
        self._is_allowed[states] = False
        self._trail.append(states)
        self.work += 3 * _CALL_COST + 50 * len(states)
        return sort_unique(self._factors.gather(sort_unique(self._state_variables[states])))

    def _undo_trail(self, length: int) -> None:
        while len(self._trail) > length:
            self._is_allowed[self._trail.pop()] = True

    def find_assignment(self, scores: Floats, budget: int = SEARCH_BUDGET) -> Ints | None:
        """Return a feasible assignment, or None if the work `budget` runs out.

        It prefers states with high `scores`, which are flat over states. It assigns many variables
        at once while that succeeds, and fewer after a conflict.

        Raises:
            ImpossibleEvidence: There is no feasible assignment.
        """
        graph, limit = self.graph, self.work + budget
        decisions: list[tuple[Ints, int]] = []  # assigned states, and the prior trail length
        width = max_width = len(graph.sizes)
        root, failures, restart_limit = len(self._trail), 0, 50.0
        scores = np.maximum(scores, -1e300)
        while self.work < limit:
            states = graph.argmax(np.where(self._is_allowed[:-1], scores, -np.inf))
            variables = self._select_conflict_variables(states)[:width]
            if not len(variables):
                self._undo_trail(root)
                return states
            assigned = graph.starts[variables] + states[variables]
            decisions.append((assigned, len(self._trail)))
            others = np.zeros(len(graph.sizes), bool)
            others[variables] = True
            others = others[self._state_variables] & self._is_allowed[:-1]
            others[assigned] = False
            is_valid = self._revise_factors(self._remove_states(np.flatnonzero(others)))
            width = min(2 * width, max_width)
            is_latest = True
            while not is_valid:
                if not decisions:
                    raise make_impossible_error()
                selected, trail = decisions.pop()
                self._undo_trail(trail)
                width = max(len(selected) // 4, 1)
                max_width = max_width if is_latest else min(max_width, width)
                is_valid = len(selected) > 1 or self._revise_factors(self._remove_states(selected))
                failures, is_latest = failures + (len(selected) == 1), False
            if failures > restart_limit and decisions:
                self._undo_trail(decisions[0][1])
                decisions, failures, restart_limit = [], 0, restart_limit * 1.5
        self._undo_trail(root)
        return None

    def _select_conflict_variables(self, states: Ints) -> Ints:
        """Return at most one variable of each violated factor, the most constrained first."""
        violated = [np.zeros(0, np.intp)]
        for (allowed, slots), first, last in zip(self._tables, self._bounds, self._bounds[1:]):
            instances = np.arange(last - first) if allowed.shape[-1] > 1 else 0
            values: list[Any] = [states[self._state_variables[slot[0]]] for slot in slots]
            is_satisfied = allowed[*values, instances]
            violated.append(np.flatnonzero(~is_satisfied) + first)
        self.work += 12 * _CALL_COST + 30 * (len(self._scopes.values) + len(self._is_allowed))
        factors = np.concatenate(violated)
        if not len(factors):
            return factors
        variables, arities = self._scopes.gather(factors), self._scopes.lengths[factors]
        sizes = self.graph.reduce_states(np.add, self._is_allowed[:-1])[variables]
        # The jitter breaks ties in an order that is spread over the graph.
        jitter = variables * 0.6180339887498949 % 1
        priority = (sizes > 1) * self._failures[variables] / sizes * (1 + 1e-3 * jitter)
        maxima = np.repeat(np.maximum.reduceat(priority, np.cumsum(arities) - arities), arities)
        rank = np.zeros(len(states))
        rank[variables] = priority
        rank[variables[priority < maxima]] = 0
        selected = np.flatnonzero(rank)
        return selected[np.argsort(-rank[selected], kind="stable")]


def _pad_constraints(graph: Graph) -> tuple[list[_Tables], list[Ints]]:
    """Return the tables of allowed entries and their scopes, joining small groups of one arity."""
    tables, scopes = [], []
    for arity in sorted({len(group.shape) for group in graph.hard_groups}):
        groups = [group for group in graph.hard_groups if len(group.shape) == arity]
        shape = np.max([group.shape for group in groups], axis=0)
        is_small = prod(shape.tolist()) * sum(g.factor_count for g in groups) < _MAX_PADDED_SIZE
        for parts in [groups] if is_small else [[group] for group in groups]:
            scope = np.concatenate([part.scopes for part in parts], axis=1)
            allowed = parts[0].tables > -np.inf
            if len(parts) > 1:
                padding = [[(0, n) for n in (*(shape - part.shape), 0)] for part in parts]
                padded = map(np.pad, (part.broadcast_tables() > -np.inf for part in parts), padding)
                allowed = np.concatenate([*padded], axis=-1)
            slots = []
            for size, variables in zip(allowed.shape, scope):
                is_state = np.arange(size)[:, None] < graph.sizes[variables]
                states = graph.index_states(variables, size)
                slots.append(np.where(is_state, states, len(graph.unary)))
            tables.append(_Tables(allowed, tuple(slots)))
            scopes.append(scope)
    return tables, scopes


def simplify_graph(graph: Graph) -> Graph:
    """Return an equivalent graph with fewer factors, whose `unary` marks each unsupported state."""
    graph = normalize_graph(graph)
    while graph.hard_groups:
        is_allowed = ConstraintSolver(graph).find_supported_states()
        if np.array_equal(is_allowed, graph.unary > -np.inf):
            break
        graph = normalize_graph(replace(graph, unary=np.where(is_allowed, graph.unary, -np.inf)))
    return graph
