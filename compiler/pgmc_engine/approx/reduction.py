"""Eliminates the variables that are in a single factor exactly, and restores their states later.

Repeated rounds remove the trees that are attached to a graph, and the barren nodes of a Bayesian
network.
"""

from math import prod
from typing import NamedTuple

import numpy as np

from pgmc_engine.approx.conditionals import sample_states, to_scores
from pgmc_engine.approx.graph import FactorGroup, Graph, States, normalize_graph
from pgmc_engine.approx.grounding import GroundModel
from pgmc_engine.approx.merging import merge_variables
from pgmc_engine.approx.messages import log_sum_exp
from pgmc_runtime.arrays import Floats

_MAX_VARIABLES_PER_LEAF = 500  # a round with fewer leaves does not pay
_MAX_TOTAL_SIZE = 1 << 24


class _Leaves(NamedTuple):
    factors: FactorGroup  # the leaf is first in each scope
    unary: Floats  # (size, factors)

    def compute_logs(self, states: States) -> Floats:
        """Return the leaves' log weights given `states`, with shape (size, chains, factors)."""
        scopes, tables = self.factors
        instances = 0 if self.factors.is_shared else np.arange(self.factors.factor_count)
        others = [states.take(variables, axis=1) for variables in scopes[1:]]
        return tables[:, *others, instances] + self.unary[:, None]


class Reduction:
    """The graph for local moves: leaves are eliminated, and constrained variables are merged."""

    def __init__(self, model: GroundModel, maximize: bool) -> None:
        self._leaves: list[_Leaves] = []
        graph = model.table_graph
        while not model.implicit and (step := _eliminate_leaves(graph, maximize)):
            graph, leaves = step
            self._leaves += leaves
        self.graph, self._map = (graph, None) if model.implicit else merge_variables(graph)
        self.is_reduced = self.graph is not model.table_graph

    def expand_states(self, states: States, rng: np.random.Generator | None = None) -> States:
        """Return the model's states. Leaves are sampled with `rng`, or maximized without it."""
        states = np.array(self._map.expand_states(states) if self._map else states, np.int32)
        for leaves in reversed(self._leaves):
            logs = leaves.compute_logs(states)
            chosen = sample_states(to_scores(logs), rng) if rng else logs.argmax(axis=0)
            states[:, leaves.factors.scopes[0]] = chosen
        return states


def _eliminate_leaves(graph: Graph, maximize: bool) -> tuple[Graph, list[_Leaves]] | None:
    degrees = np.zeros(len(graph.sizes), np.intp)
    for group in graph.groups:
        degrees += np.bincount(group.scopes.ravel(), minlength=len(degrees))
    has_one_factor = degrees == 1
    if has_one_factor.sum() * _MAX_VARIABLES_PER_LEAF < max(np.count_nonzero(degrees), 1):
        return None
    unary, constant, groups, result = graph.unary.copy(), graph.constant, [], []
    for group in graph.groups:
        is_leaf = has_one_factor[group.scopes]
        slots = np.where(is_leaf.any(axis=0), is_leaf.argmax(axis=0), -1)
        if np.count_nonzero(slots >= 0) * prod(group.shape) > _MAX_TOTAL_SIZE:
            slots[:] = -1
        groups.append(group.take(slots < 0))
        for slot in np.unique(slots[slots >= 0]).tolist():
            others = [other for other in range(len(group.shape)) if other != slot]
            factors = group.take(slots == slot).permute_slots([slot, *others])
            indices = graph.index_states(factors.scopes[0], factors.shape[0])
            result.append(_Leaves(factors, graph.unary[indices]))
            unary[indices] = np.where(np.arange(len(indices)) == 0, 0, -np.inf)[:, None]
            joint = factors.tables + graph.get_slot_unary(factors, 0)
            tables = joint.max(axis=0) if maximize else log_sum_exp(joint, 0)
            message = FactorGroup(factors.scopes[1:], tables)
            # A CPT sums to 1, so its message is constant and couples the parents no more.
            allowed = sum(graph.get_slot_unary(message, k) for k in message.axes) > -np.inf
            maxima = tables.max(message.axes, where=allowed, initial=-np.inf)
            is_constant = maxima - tables.min(message.axes, where=allowed, initial=np.inf) < 1e-13
            constant += maxima[is_constant].sum()
            groups.append(message.take(~is_constant))
    if not result:
        return None
    return normalize_graph(Graph(graph.sizes, unary, tuple(groups), constant)), result
