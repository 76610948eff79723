"""A model's graph as networkx graphs, and their cliques."""

from __future__ import annotations  # networkx's graphs are generic only in its stubs

from collections.abc import Iterable, Iterator
from itertools import combinations
from math import comb

import networkx as nx

from pgmc.analysis.graph import ModelGraph
from pgmc_runtime import TooLarge
from pgmc_runtime.arrays import Ints

MAX_EDGES = 10_000_000


def count_moral_edges(all_scopes: Iterable[Ints]) -> int:
    """Return the number of variable pairs in these scopes, duplicates included."""
    return sum(len(scopes) * comb(scopes.shape[1], 2) for scopes in all_scopes)


def _generate_pairs(all_scopes: list[Ints], edges_per_pair: int = 1) -> Iterator[tuple[int, int]]:
    if (count := edges_per_pair * count_moral_edges(all_scopes)) > MAX_EDGES:
        raise TooLarge(f"the graph would have {count:,} edges; the limit is {MAX_EDGES:,}")
    return (pair for scopes in all_scopes for s in scopes.tolist() for pair in combinations(s, 2))


def build_moral_graph(graph: ModelGraph) -> nx.Graph[int]:
    """Return the moral graph over variables, whose hashes are deterministic, unlike names'."""
    pairs = _generate_pairs(graph.scopes)
    moral: nx.Graph[int] = nx.Graph()
    moral.add_nodes_from(graph.variables.tolist())
    moral.add_edges_from(pairs)
    return moral


def find_cliques(moral: nx.Graph[int], maximal: bool) -> Iterator[list[int]]:
    """Lazily yield the maximal cliques, or all cliques from the smallest."""
    return iter(nx.find_cliques(moral) if maximal else nx.enumerate_all_cliques(moral))


def to_networkx(graph: ModelGraph, moralize: bool = False) -> nx.Graph[str]:
    """Return a `Graph` over names if `moralize` or for an MRF, and otherwise a `DiGraph`.

    Raises:
        TooLarge: There are over `MAX_EDGES` edges.
    """
    is_arrow, definition = graph.heads < graph.variable_count, graph.definition
    is_directed = not moralize and bool(definition.directed or is_arrow.any())
    scopes = [s for t, s in zip(definition.templates, graph.scopes) if t.kind != "p"]
    pairs = _generate_pairs(scopes, 2) if is_directed else _generate_pairs(graph.scopes)
    network: nx.Graph[str] = nx.DiGraph() if is_directed else nx.Graph()
    names = {variable: graph.index.get_name(variable) for variable in graph.variables.tolist()}
    for variable, name in names.items():
        node = graph.index.get_node(variable)
        network.add_node(name, kind=node.kind, states=node.states)
    if not is_directed:
        network.add_edges_from((names[u], names[v]) for u, v in pairs)
        return network
    for u, v in pairs:
        network.add_edges_from([(names[u], names[v]), (names[v], names[u])], directed=False)
    for u, v in zip(graph.tails[is_arrow].tolist(), graph.heads[is_arrow].tolist()):
        network.add_edge(names[u], names[v], directed=True)
    return network
