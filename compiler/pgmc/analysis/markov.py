"""The local, pairwise and global Markov statements of a graph, generated lazily."""

from collections.abc import Iterator

import numpy as np

from pgmc.analysis.graph import ModelGraph
from pgmc.analysis.junction import Triangulation
from pgmc_engine.graph import find_reachable
from pgmc_runtime.arrays import Ints

MAX_DIRECTED_VARIABLES = 100_000  # above it, finding each variable's descendants is too slow

type Independence = tuple[Ints, Ints, Ints]  # left, right and given, each in ascending order


def uses_directed_form(graph: ModelGraph) -> bool:
    """Return whether the statements are the directed ones, rather than the moral graph's."""
    return graph.definition.directed and graph.variable_count <= MAX_DIRECTED_VARIABLES


def generate_local(graph: ModelGraph) -> Iterator[Independence]:
    """Yield (node, non-descendants, parents), or in the undirected form (node, rest, blanket)."""
    variables, is_directed = graph.variables, uses_directed_form(graph)
    for variable in map(int, variables):
        given = sorted(graph.parents[variable] if is_directed else graph.find_blanket([variable]))
        descendants = find_reachable([variable], graph.children.__getitem__) if is_directed else ()
        is_excluded = np.zeros(graph.variable_count, np.bool_)
        is_excluded[[variable, *given, *descendants]] = True
        if len(others := variables[~is_excluded[variables]]):
            yield np.array([variable]), others, np.array(given, np.int64)


def generate_pairwise(graph: ModelGraph) -> Iterator[Independence]:
    """Yield each local statement for one other node at a time, with the remaining ones given."""
    pairs = set()
    for left, others, given in generate_local(graph):
        candidates = np.sort(np.concatenate([others, given]), kind="stable")
        for other in map(int, others):
            if (other, left[0]) not in pairs:
                pairs.add((int(left[0]), other))
                yield left, np.array([other]), candidates[candidates != other]


def generate_global(triangulation: Triangulation) -> Iterator[Independence]:
    """Yield the two sides of each of the junction tree's separators."""
    variables, parents = triangulation.graph.variables, triangulation.parents
    top_cliques = np.array([triangulation.top_clique[v] for v in variables.tolist()])
    for clique in range(1, len(parents)):
        in_subtree = [False] * clique + [True]
        for parent in parents[clique + 1 :]:
            in_subtree.append(in_subtree[parent])
        is_inside = np.array(in_subtree)[top_cliques]
        given = np.array(sorted(triangulation.get_separator(clique)), np.int64)
        sides = variables[is_inside], variables[~is_inside & ~np.isin(variables, given)]
        left, right = sorted(sides, key=lambda side: (len(side), side[0]))
        yield left, right, given
