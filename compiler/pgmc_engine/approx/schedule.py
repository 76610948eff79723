"""The update order: rectangular blocks of variables that share no factor.

A block has a column for each variable, and a row for each factor of that variable. A cell is thus
an edge of the factor graph. Short columns are padded with empty cells.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from pgmc_engine.approx.coloring import Striped, color_graph
from pgmc_engine.approx.graph import FactorGroup, Graph, argsort_keys, get_join_key, join_groups
from pgmc_runtime.arrays import Floats, Ints, concatenate_ranges

_MAX_PADDING = 4096  # padding of this size costs about as much as another block


class FactorSlice(NamedTuple):
    """The cells of a block whose tables, with the block's variable first, have one shape."""

    tables: Floats  # (size, *other variables' sizes, cells or 1)
    others: Ints  # (other variables, cells): the cells that the same factors have in other blocks


class Block(NamedTuple):
    size: int  # states of each variable
    variables: Ints
    depth: int  # rows
    first: int  # the index of its first cell; the rest follow row by row
    slices: tuple[FactorSlice, ...] = ()
    # Each cell's index in the concatenated slices, or their length for padding. None stands for the
    # identity.
    indices: Ints | None = None

    @property
    def cells(self) -> slice:
        return slice(self.first, self.first + self.depth * len(self.variables))


class Schedule:
    """Blocks in the order of their colors. Cells are indexed by size, and then by block."""

    def __init__(self, graph: Graph, size: int, striped: Striped, *extra_scopes: Ints) -> None:
        """`size` bounds a block's cells times states. `extra_scopes` only constrain the colors."""
        count, scopes = len(graph.sizes), [*(group.scopes for group in graph.groups), *extra_scopes]
        self.colors, self.is_forest = color_graph(count, scopes, striped)
        groups = _group_edges(graph.groups)
        endpoints = np.concatenate([np.zeros(0, np.int32), *(group.variables for group in groups)])
        degrees = np.bincount(endpoints, minlength=count)
        top_cells, widths = np.zeros((2, count), np.int32)
        blocks, cell_count = [], 0
        for variables in _partition_variables(graph, self.colors, degrees, size):
            depth, width = int(degrees[variables[0]]), len(variables)
            blocks.append(Block(int(graph.sizes[variables[0]]), variables, depth, cell_count))
            top_cells[variables], widths[variables] = cell_count + np.arange(width), width
            cell_count += depth * width
        cells = np.empty(len(endpoints), np.int32)  # first each edge's row, and then its cell
        cells[argsort_keys(endpoints)] = concatenate_ranges(0, degrees)
        cells = top_cells[endpoints] + cells * widths[endpoints]
        edges = np.full(cell_count, len(endpoints), np.int32)
        edges[cells] = np.arange(len(endpoints))
        self.variables = np.append(endpoints, np.int32(0))[edges]  # the variable of each cell
        bounds = np.cumsum([0, *(len(group.variables) for group in groups)])
        blocks = [_add_slices(block, edges[block.cells], groups, bounds, cells) for block in blocks]
        self.blocks = sorted(blocks, key=lambda block: self.colors[block.variables[0]])


class _EdgeGroup(NamedTuple):
    """Edges of the factor graph whose tables, with the edge's variable first, can be joined."""

    variables: Ints
    tables: Floats
    siblings: Ints  # the other edges of the same factors, indexed across all edge groups


def _group_edges(groups: Sequence[FactorGroup]) -> list[_EdgeGroup]:
    joinable: dict[object, list[tuple[int, int, FactorGroup]]] = {}
    for index, group in enumerate(groups):
        for slot in group.axes:
            view = FactorGroup(group.scopes[slot : slot + 1], np.moveaxis(group.tables, slot, 0))
            joinable.setdefault(get_join_key(view), []).append((index, slot, view))
    firsts, edge_count, result = [np.zeros(len(g.shape), np.int32) for g in groups], 0, []
    for index, slot, view in chain.from_iterable(joinable.values()):
        firsts[index][slot], edge_count = edge_count, edge_count + view.factor_count
    for parts in joinable.values():
        scopes, tables = join_groups([view for _, _, view in parts])
        others = [np.delete(firsts[i], k)[:, None] + np.arange(v.factor_count) for i, k, v in parts]
        result.append(_EdgeGroup(scopes[0], tables, np.hstack(others, dtype=np.int32)))
    return result


def _partition_variables(graph: Graph, colors: Ints, degrees: Ints, limit: int) -> Iterator[Ints]:
    """Yield the free variables in blocks of one size and color, by descending degree."""
    free = np.flatnonzero(graph.is_free)
    if not len(free):
        return
    free = free[argsort_keys(degrees.max() - degrees[free])]
    classes = graph.sizes[free] * (colors.max() + 1) + colors[free]
    order = argsort_keys(classes)
    for remaining in np.split(free[order], np.flatnonzero(np.diff(classes[order])) + 1):
        size = graph.sizes[remaining[0]]
        while len(remaining):
            depth = degrees[remaining[0]]
            padding = depth - degrees[remaining[: max(limit // (size * max(depth, 1)), 1)]]
            width = np.count_nonzero(padding == 0)
            if width * depth * size < _MAX_PADDING:  # a full rectangle is faster, if it is large
                width = np.searchsorted(np.cumsum(padding) * size, _MAX_PADDING, side="right")
            yield remaining[:width]
            remaining = remaining[width:]


def _add_slices(block: Block, edges: Ints, groups: list[Any], bounds: Ints, cells: Ints) -> Block:
    group_ids = np.searchsorted(bounds, edges, side="right") - 1
    indices = None
    if (np.diff(group_ids) < 0).any() or (group_ids[-1:] == len(groups)).any():
        order = argsort_keys(group_ids)[: np.count_nonzero(group_ids < len(groups))]
        indices = np.full(len(edges), len(order))
        indices[order] = np.arange(len(order))
        edges, group_ids = edges[order], group_ids[order]
    slices = []
    for start, stop in pairwise([*np.flatnonzero(np.diff(group_ids, prepend=-1)), len(edges)]):
        _, tables, siblings = groups[group_ids[start]]
        selected = edges[start:stop] - bounds[group_ids[start]]
        tables = tables if tables.shape[-1] == 1 else tables.take(selected, axis=-1)
        slices.append(FactorSlice(tables, cells[siblings.take(selected, axis=1)]))
    return block._replace(slices=tuple(slices), indices=indices)
