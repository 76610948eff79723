"""Blocking: merges variables that hard constraints couple, so that one update moves them together.

No single-variable move leads from (off, off, off) to another row of an OR gate. A merged variable
whose states are the gate's four rows can reach them all.
"""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from pgmc_engine.approx.constraints import simplify_graph
from pgmc_engine.approx.graph import FactorGroup, Graph, Mask, States
from pgmc_runtime.arrays import Ints, concatenate_ranges

type Blocks = list[tuple[Ints, Mask]]  # scopes, and their allowed entries (*sizes, factors)

_MAX_STATE_COUNT = 32
_MAX_TABLE_SIZE = 4096
_MAX_TOTAL_SIZE = 1 << 24  # of all the tables that one round creates
_MAX_ROUNDS = 60


class StateMap(NamedTuple):
    """Variable v has the state `lookup[offsets[v] + state of roots[v] in the merged graph]`."""

    roots: Ints
    offsets: Ints
    lookup: Ints

    def compose(self, second: StateMap, sizes: Ints) -> StateMap:
        """Return this map followed by `second`. `sizes` are those of the newest graph."""
        roots = second.roots[self.roots]
        lengths = sizes[roots]
        intermediate = second.lookup[concatenate_ranges(second.offsets[self.roots], lengths)]
        lookup = self.lookup[np.repeat(self.offsets, lengths) + intermediate]
        return StateMap(roots, np.cumsum(lengths) - lengths, lookup)

    def expand_states(self, states: States) -> States:
        """Return the original variables' states, from those (chains, variables) of the roots."""
        return self.lookup.take(self.offsets + states.take(self.roots, axis=1))


def merge_variables(graph: Graph) -> tuple[Graph, StateMap | None]:
    """Merge the scopes of constraints whose allowed entries single-variable moves cannot connect.

    The new graph has the same variable indices: a block's root has the joint states, and its other
    variables have one state. The map is None if nothing was merged.
    """
    state_map: StateMap | None = None
    for _ in range(_MAX_ROUNDS):
        if not (blocks := _select_blocks(graph)):
            break
        roots, sizes = np.arange(len(graph.sizes)), graph.sizes.copy()
        for scopes, allowed in blocks:
            roots[scopes], sizes[scopes] = scopes[0], 1
            sizes[scopes[0]] = _compute_padded_size(allowed)
        table_sizes = (sizes[roots[g.scopes]].prod(axis=0, dtype=float).sum() for g in graph.groups)
        if sum(table_sizes) > _MAX_TOTAL_SIZE:
            break
        step, graph = _merge_blocks(graph, blocks, roots, sizes)
        state_map = step if state_map is None else state_map.compose(step, sizes)
    return graph, state_map


def _compute_padded_size(allowed: Mask) -> Ints:
    # Powers of two, since every distinct size needs its own blocks.
    rows = allowed.reshape(-1, allowed.shape[-1]).sum(axis=0)
    return np.asarray(2 ** np.ceil(np.log2(rows)).astype(np.int64))


def _select_blocks(graph: Graph) -> Blocks:
    """Return disjoint scopes to merge, preferring those with few joint states."""
    candidates = []
    for group in graph.hard_groups:
        if group.factor_count * prod(group.shape) > _MAX_TOTAL_SIZE:
            continue
        allowed = group.broadcast_tables() > -np.inf
        for slot in range(len(group.shape)):
            allowed &= graph.get_slot_unary(group, slot) > -np.inf
        small = np.flatnonzero(_compute_padded_size(allowed) <= _MAX_STATE_COUNT)
        split = small[~_are_connected(allowed[..., small])]
        if len(split):
            candidates.append((group.scopes[:, split], allowed[..., split]))
    if not candidates:
        return []
    growth = np.full(len(graph.sizes), np.inf)
    for group in graph.groups:
        max_growth = max(_MAX_TABLE_SIZE / prod(group.shape), 1) ** (1 / len(group.shape))
        growth[group.scopes] = np.minimum(growth[group.scopes], max_growth)
    rng, lowest, ranks = np.random.default_rng(0), np.full(len(graph.sizes), np.inf), []
    for scopes, allowed in candidates:
        joint = _compute_padded_size(allowed)
        fits = (joint <= (growth * graph.sizes + 1e-9)[scopes]).all(axis=0)
        ranks.append(np.where(fits, joint + rng.random(len(joint)), np.inf))
        np.minimum.at(lowest, scopes.ravel(), np.tile(ranks[-1], len(scopes)))
    selected = [(lowest[s] == r).all(axis=0) & (r < np.inf) for (s, _), r in zip(candidates, ranks)]
    return [(s[:, w], allowed[..., w]) for (s, allowed), w in zip(candidates, selected) if w.any()]


def _are_connected(allowed: Mask) -> Mask:
    """Return, for each factor, whether single-variable moves connect all its allowed entries."""
    flat = allowed.reshape(prod(allowed.shape[:-1]), -1)
    reached = (np.arange(len(flat))[:, None] == flat.argmax(axis=0)).reshape(allowed.shape)
    count = -1
    while count < (count := int(reached.sum())):
        for slot in range(allowed.ndim - 1):
            reached = reached.any(axis=slot, keepdims=True) & allowed
    return np.asarray((reached.reshape(flat.shape) == flat).all(axis=0))


def _merge_blocks(graph: Graph, blocks: Blocks, roots: Ints, sizes: Ints) -> tuple[StateMap, Graph]:
    lengths, starts = sizes[roots], np.cumsum(sizes) - sizes
    offsets, lookup = np.cumsum(lengths) - lengths, concatenate_ranges(0, lengths)
    lookup[lookup >= np.repeat(graph.sizes, lengths)] = 0
    unary = np.zeros(sizes.sum())
    for scopes, allowed in blocks:
        factors, *states = np.nonzero(np.moveaxis(allowed, -1, 0))
        rows = np.bincount(factors)
        for variables, state in zip(scopes, states):
            lookup[concatenate_ranges(offsets[variables], rows)] = state
        padding = sizes[scopes[0]] - rows
        unary[concatenate_ranges(starts[scopes[0]] + rows, padding)] = -np.inf
    values = graph.unary[np.repeat(graph.starts, lengths) + lookup]
    np.add.at(unary, concatenate_ranges(starts[roots], lengths), values)
    step = StateMap(roots, offsets, lookup)
    groups = [part for group in graph.groups for part in _rewrite_group(group, step, sizes)]
    return step, simplify_graph(Graph(sizes, unary, tuple(groups), graph.constant))


def _rewrite_group(group: FactorGroup, step: StateMap, sizes: Ints) -> Iterator[FactorGroup]:
    """Yield the group's factors over the roots of their variables."""
    roots = step.roots[group.scopes]
    first_slots = (roots[:, None] == roots).argmax(axis=0)  # the first slot with the same root
    kinds, inverse = np.unique(np.vstack([first_slots, sizes[roots]]), axis=1, return_inverse=True)
    for index, kind in enumerate(kinds.T):
        part = group.take(inverse.ravel() == index)
        first_slot, size = kind.reshape(2, -1)
        slots = np.unique(first_slot)
        axes = dict(zip(slots, np.indices((*size[slots], 1), sparse=True)))
        states = [step.lookup[step.offsets[v] + axes[i]] for v, i in zip(part.scopes, first_slot)]
        tables = part.tables[(*states, 0 if part.is_shared else np.arange(part.factor_count))]
        yield FactorGroup(step.roots[part.scopes[slots]], tables)
