"""Removes large log terms that do not affect the posterior, before they absorb other factors.

An energy of 1e20 on an observed state, or an outlier's log density, is a constant of every
plausible assignment. Added to another factor's entries in float64, it would erase them.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import reduce
from itertools import chain

import numpy as np

from pgmc_engine.approx.constraints import simplify_graph
from pgmc_engine.approx.graph import FactorGroup, Graph, Mask, slice_group

_MAX_ORDINARY_LOG, _MAX_PRECISE_LOG = 1e6, 1e11
_UNDERFLOW_LOG = 800  # a state that is less likely by this log ratio has probability 0 in float64


def has_large_terms(group: FactorGroup) -> bool:
    """Return whether a finite log entry of `group` is large enough to absorb others."""
    lowest = group.tables.min(initial=0, where=group.tables > -np.inf)
    return bool(max(group.tables.max(initial=0), -lowest) > _MAX_ORDINARY_LOG)


def exclude_negligible_states(graph: Graph) -> Graph:
    """Return `graph` with -inf in `unary` for each state that zeros or large terms rule out.

    This is dead-end elimination: a state is negligible if its best case is far below another
    state's worst case. No tables are added together until each is shifted to a maximum of 0.
    """
    zeros = tuple(g._replace(tables=np.where(g.tables > -np.inf, 0, -np.inf)) for g in graph.groups)
    while True:
        support = simplify_graph(replace(graph, groups=zeros)).unary > -np.inf
        graph = replace(graph, unary=np.where(support, graph.unary, -np.inf))
        best, worst = graph.unary.copy(), graph.unary.copy()
        for group, mask in _mask_groups(graph, graph.groups):
            tables = group.tables - group.tables.max(group.axes, where=mask, initial=-np.inf)
            for slot, variables in enumerate(group.scopes):
                states = graph.index_states(variables, group.shape[slot])
                others = group.axes[:slot] + group.axes[slot + 1 :]
                np.add.at(best, states, tables.max(others, where=mask, initial=-np.inf))
                np.add.at(worst, states, tables.min(others, where=mask, initial=0))
        threshold = graph.reduce_states(np.maximum, worst) * (1 + 1e-12) - _UNDERFLOW_LOG
        if not (is_negligible := support & (best < np.repeat(threshold, graph.sizes))).any():
            return graph
        graph = replace(graph, unary=np.where(is_negligible, -np.inf, graph.unary))


def shift_large_terms(graph: Graph, groups: list[FactorGroup]) -> tuple[list[FactorGroup], float]:
    """Subtract from each large factor its maximum over the states that `graph` allows.

    Returns:
        The new groups, and the sum of the maxima.
    """
    result, log_scale = [group for group in groups if not has_large_terms(group)], 0.0
    for group, mask in _mask_groups(graph, filter(has_large_terms, groups)):
        maxima = group.tables.max(group.axes, where=mask, initial=-np.inf)
        result.append(group._replace(tables=np.where(mask, group.tables - maxima, 0.0)))
        log_scale += float(np.broadcast_to(maxima, group.factor_count).sum())
    return result, log_scale


def list_precision_warnings(graph: Graph, log_weight: float) -> list[str]:
    """Return a warning if a typical `log_weight` shows that the large terms cannot be avoided."""
    if abs(log_weight) < _MAX_PRECISE_LOG or not any(map(has_large_terms, graph.groups)):
        return []
    cause = f"conflicting factors leave log weights near {log_weight:.0e}"
    return [f"{cause}, so float64 loses the smaller factors; lower the large energies"]


def _mask_groups(graph: Graph, groups: Iterable[FactorGroup]) -> Iterator[tuple[FactorGroup, Mask]]:
    """Yield the factors over their free variables, each group with a mask of allowed entries."""
    states = np.where(graph.is_free, -1, graph.argmax(graph.unary))
    is_restricted = graph.reduce_states(np.minimum, graph.unary) == -np.inf
    for group in chain.from_iterable(slice_group(whole, states) for whole in groups):
        if not (is_masked := is_restricted[group.scopes].any(axis=0)).all():
            yield group.take(~is_masked), np.ones(1, bool)  # a shared table stays shared
        if (group := group.take(is_masked)).factor_count:
            masks = (graph.get_slot_unary(group, slot) > -np.inf for slot in group.axes)
            yield group._replace(tables=group.broadcast_tables()), reduce(np.logical_and, masks)
