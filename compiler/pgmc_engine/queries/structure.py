"""The graph and the plans of a static model, which do not depend on its params."""

from collections.abc import Sequence
from functools import cached_property
from math import inf, prod
from typing import Any

import numpy as np

from pgmc_engine.factors.graph import FactorGraph
from pgmc_engine.plan import programs
from pgmc_engine.plan.ordering import Order, find_order
from pgmc_engine.plan.probe import count_edges, has_few_factors
from pgmc_engine.plan.programs import ADVICE, MIN_CHUNK_ROWS, Program, check_operations
from pgmc_engine.queries.inputs import Problem
from pgmc_engine.variables import VariableIndex
from pgmc_runtime.cache import LruCache
from pgmc_runtime.errors import TooLarge
from pgmc_runtime.evidence import Evidence
from pgmc_runtime.limits import check_memory

_MAX_CHEAP_EDGES, _MAX_CHEAP_COST = 20_000, 1e8
# Measured memory of the planner's Python objects.
_GRAPH_BYTES_PER_EDGE, _PLAN_BYTES_PER_NODE = 200, 3000  # a node is an input or a variable


class Structure:
    """What all engines of a model share, whatever their params.

    Attributes:
        order: A good elimination order for the whole graph, or empty if it is large or wide.
        cache: Orders, programs, and the numba back end's circuits.
    """

    def __init__(self, variable_index: VariableIndex, order: Sequence[int] = ()) -> None:
        self.variable_index, self.order = variable_index, order
        self.cache: LruCache[Any] = LruCache(256, 1 << 29)
        nodes = variable_index.nodes.values()
        self.continuous_nodes = [n for n in nodes if not n.is_input and n.kind != "discrete"]

    @cached_property
    def graph(self) -> FactorGraph:
        return FactorGraph(self.variable_index)

    @cached_property
    def graph_bytes(self) -> int:
        """An estimate of the memory of `graph`, made without building it."""
        index = self.variable_index
        return _GRAPH_BYTES_PER_EDGE * (index.count + count_edges(index))

    @cached_property
    def is_cheap(self) -> bool:
        """Whether the partition function takes no more than about a second."""
        try:
            if not has_few_factors(self.variable_index, _MAX_CHEAP_EDGES):
                return False
            scopes = [factor.scope for factor in self.graph.factors]
        except TooLarge:
            return False
        return find_order(scopes, self.graph.sizes, budget=0, max_cost=_MAX_CHEAP_COST).cost < inf

    def find_observed_continuous(self, evidence: Evidence) -> tuple[int, ...]:
        """Return the continuous variables that have a value in some row."""
        variables: list[int] = []
        for node in self.continuous_nodes:
            is_missing = np.isnan(evidence.values[node.name]).all(axis=(0, 2) if node.width else 1)
            first = self.variable_index.first_variable[node.name]
            variables += (first + np.flatnonzero(~is_missing)).tolist()
        return tuple(variables)

    def get_order(self, problem: Problem, budget: int) -> tuple[Order, dict[Any, Program]]:
        """Return an elimination order, and the programs that have been made from it.

        Raises:
            TooLarge: Planning would exceed `limits.preparation_bytes`.
        """
        (_, pattern, selection), limits = problem, problem.values.limits
        variables = {variable for op in selection.inputs for variable in op.scope}
        size = _PLAN_BYTES_PER_NODE * (len(selection.inputs) + len(variables))
        check_memory("planning", self.graph_bytes + size, limits.preparation_bytes, *ADVICE)
        key = pattern.kind, selection.inputs, selection.hidden
        entry: tuple[Order, dict[Any, Program]] | None
        if not (entry := self.cache.get(key) or self.cache.get((*key, budget))):
            order = programs.find_pattern_order(self.graph, pattern, selection, budget, self.order)
            self.cache.put(key if order.final else (*key, budget), entry := (order, {}), size)
        return entry

    def get_program(self, problem: Problem, budget: int, is_batched: bool) -> Program:
        """Raise `TooLarge` for too much work, and for a batch whose rows are better run singly."""
        (values, pattern, selection), graph = problem, self.graph
        limits = values.limits
        if pattern.kind == "joint":
            size = 24 * prod(graph.sizes[variable] for variable in pattern.targets)
            check_memory("the joint table", size, limits.memory_bytes, "query fewer nodes")
        order, cached = self.get_order(problem, budget)
        check_operations(order.cost, limits)
        if (is_batched, limits) not in cached:
            parts = programs.plan_pattern(graph, pattern, selection, order.variables)
            program = Program(*parts, 0, limits)
            program.rows = is_batched and programs.choose_chunk_rows(graph, *problem[1:], program)
            if is_batched and program.rows < MIN_CHUNK_ROWS:
                raise TooLarge("a single row fills a chunk")
            cached[is_batched, limits] = program
        return cached[is_batched, limits]
