"""A small graph's vertex sets as integers, on which the d-separation search takes microseconds."""

from collections.abc import Iterable
from functools import reduce
from graphlib import TopologicalSorter
from operator import or_

from pgmc.analysis.graph import ModelGraph
from pgmc.analysis.separation import search_trails

MAX_BITSET_VERTICES = 4096  # memory is quadratic in the vertex count


def _to_bitset(vertices: Iterable[int]) -> int:
    return sum({1 << vertex for vertex in vertices})


class BitsetIndex:
    """Precomputed moves and ancestors of each vertex.

    Bit v is vertex v unobserved, and bit `vertex_count` + v is vertex v observed. A query enables
    at most one of the two, so the moves from each bit are the same for every query.
    """

    def __init__(self, graph: ModelGraph) -> None:
        self.graph, self._shift = graph, (shift := graph.vertex_count)
        parents = {vertex: graph.parents[vertex] for vertex in range(shift)}
        up = [_to_bitset(parents[vertex]) for vertex in parents]
        down = [_to_bitset(graph.children[vertex]) for vertex in parents]
        moves = [above | below | below << shift for above, below in zip(up, down)] + up
        self._by_bit_length = [(0, 0), *((1 << bit, targets) for bit, targets in enumerate(moves))]
        ancestors: dict[int, int] = {}
        for vertex in TopologicalSorter(parents).static_order():
            ancestors[vertex] = reduce(or_, (ancestors[p] for p in parents[vertex]), 1 << vertex)
        potentials = range(graph.variable_count, shift)
        self._potential_ancestors = reduce(or_, (ancestors[v] for v in potentials), 0)
        self._by_name: dict[str, tuple[int, int]] = {}  # its variables, and their ancestors
        self._by_given_name: dict[str, int] = {}  # its ancestors, and its variables observed
        for v in graph.variables.tolist():
            node, element = graph.index.get_node(v).name, graph.index.get_name(v)
            for name in [node] if element in graph.index.nodes else [node, element]:
                bits, above = self._by_name.get(name, (0, 0))
                self._by_name[name] = bits, above = bits | 1 << v, above | ancestors[v]
                self._by_given_name[name] = above | bits << shift

    def _expand(self, front: int, enabled: int) -> int:
        by_bit_length, reached = self._by_bit_length, 0
        while front:
            bit, targets = by_bit_length[front.bit_length()]
            front ^= bit
            reached |= targets
        return reached & enabled

    def is_separated(self, names: tuple[Iterable[str], ...]) -> bool | None:
        """Return whether the sets are d-separated; None for unindexed names or invalid sets."""
        left_names, right_names, given_names = names
        left, right, enabled, by_given_name = 0, 0, self._potential_ancestors, self._by_given_name
        try:
            for name in left_names:
                bits, ancestors = self._by_name[name]
                left, enabled = left | bits, enabled | ancestors
            for name in right_names:
                bits, ancestors = self._by_name[name]
                right, enabled = right | bits, enabled | ancestors
            for name in given_names:
                enabled |= by_given_name[name]
        except KeyError:
            return None
        observed = enabled >> self._shift
        if not left or not right or left & right or (left | right) & observed:
            return None
        return not search_trails(self._expand, enabled ^ observed, left, right)
