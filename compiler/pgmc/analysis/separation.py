"""d-separation: the search, open and blocked trails, and minimum separators."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from pgmc.analysis.graph import ModelGraph, fill_reachable


class SeparationQuery(NamedTuple):
    """Three disjoint sets of variables: are `left` and `right` d-separated by `observed`?"""

    left: set[int]
    right: set[int]
    observed: set[int]


type LevelHook[S] = Callable[[bool, S, S, S], tuple[S, S, bool]]


def search_trails[S: (int, set[int]), C](
    expand: Callable[[S, C], S],
    context: C,
    front: S,
    far_front: S,
    hook: LevelHook[S] | None = None,
) -> S:
    """Search for an open trail between two sets, breadth first from both, in linear time.

    Each side moves up to any unobserved parent, and down from an unobserved vertex to an activated
    child: one that is open as a collider. An open trail is a pair of such paths that meet. Vertex
    sets are all `set`s or all integer bit sets.

    Args:
        expand: Returns the vertices one move from a set, given `context`.
        front, far_front: The left and the right side, which are modified.
        hook: Takes (is_left, the new front, the other front, the vertices where they meet) after
            each level, and returns both fronts and whether to change sides. Without it the search
            ends when the sides meet or one is exhausted, so `expand` must count the sides'
            ancestors as activated: that changes where the sides meet, but not whether they do.

    Returns:
        Vertices that both sides have reached; none exactly if the sides are d-separated.
    """
    visited, far_visited, is_left = front, far_front, True
    while front:
        front = expand(front, context)
        if (common := front & far_visited) and hook is None:
            return common
        front ^= front & visited
        visited |= front
        if hook is not None:
            front, far_front, changes_side = hook(is_left, front, far_front, common)
            if not changes_side:
                continue
        elif not front:
            return front
        elif isinstance(front, int) and front.bit_count() < far_front.bit_count():
            continue  # the smaller front is cheaper to expand, and likelier to end
        front, far_front, is_left = far_front, front, not is_left
        visited, far_visited = far_visited, visited
    return visited & far_visited


def find_open_trail(
    graph: ModelGraph, query: SeparationQuery, activated: bytearray | None = None
) -> list[int] | None:
    """Return the vertices of a shortest open trail from left to right, or None if there is none.

    Args:
        activated: A 1 for each open collider; by default the ancestors of `query.observed`.
    """
    parents, children, (left, right, observed) = graph.parents, graph.children, query
    activated = activated or graph.find_ancestors(observed)
    sides, is_decided, max_depth = ([right], [left]), False, graph.vertex_count

    def expand(front: set[int], activated: bytearray) -> set[int]:
        reached = {c for v in front if v not in observed for c in children[v] if activated[c]}
        return reached.union([p for v in front for p in parents[v] if p not in observed])

    def record_level(
        is_left: bool, front: set[int], far_front: set[int], common: set[int]
    ) -> tuple[set[int], set[int], bool]:
        nonlocal is_decided, max_depth
        sides[is_left].append(front)
        if common:  # a trail of at most this length exists
            max_depth = min(max_depth, len(sides[0]) + len(sides[1]) - 2)
        # Moves between activated vertices are symmetric, so they add nothing once the sides meet or
        # one is exhausted. The other moves lead only upwards, and may yet give a shorter trail.
        if is_decided := is_decided or bool(common) or not front:
            is_shallow = len(sides[is_left]) < max_depth
            front = {v for v in front if is_shallow and not activated[v]}
            far_front = {v for v in far_front if not activated[v]}
        return front, far_front, bool(far_front) and not 0 < len(front) < len(far_front)

    if not (common := search_trails(expand, activated, set(left), set(right), record_level)):
        return None
    depths = [{v: i for i, level in enumerate(side) for v in level & common} for side in sides]
    trail = [meeting := min(common, key=lambda v: (depths[0][v] + depths[1][v], v))]
    for is_left in (True, False):
        trail.reverse()
        for level in reversed(sides[is_left][: depths[is_left][meeting]]):  # undo one move
            below = level.intersection(() if trail[-1] in observed else children[trail[-1]])
            trail.append(min(below or level.intersection(parents[trail[-1]]) - observed))
    return trail


def find_blocked_trails(graph: ModelGraph, query: SeparationQuery) -> Iterator[list[int]]:
    """Yield trails between d-separated sets, shortest first, each blocked at a new vertex.

    It ends when every other trail is blocked at a vertex that blocks one of these, or at a collider
    that descends from such a vertex. Each trail takes one search.
    """
    activated = graph.find_ancestors(query.observed)
    relaxed, assumed_open = query._replace(observed=set()), bytearray(b"\1" * graph.vertex_count)
    while trail := find_open_trail(graph, relaxed, assumed_open):
        yield trail
        for before, vertex, after in zip(trail, trail[1:], trail[2:]):
            if before not in graph.parents[vertex] or after not in graph.parents[vertex]:
                relaxed.observed.update({vertex} & query.observed)
            elif not activated[vertex]:
                fill_reachable(assumed_open, [vertex], graph.children, 0)


def find_minimum_separator(graph: ModelGraph, query: SeparationQuery) -> list[int] | None:
    """Return the fewest further variables that d-separate the sides, or None if none do.

    This is the minimum vertex cut nearest `query.left` in the moral graph of the query's ancestors,
    found by augmenting paths. That graph stays implicit, as a scope of k variables has k * k edges.
    """
    ancestors = graph.find_ancestors(set[int]().union(*query))
    predecessors: dict[int, int] = {}  # of each variable on a path of the current flow
    while True:
        entered, exited, sink = _search_residual_graph(graph, query, ancestors, predecessors)
        if sink is None:
            return [variable for variable in entered if variable not in exited]
        if (variable := exited[entered[sink]]) < 0:
            return None  # the two sides share a factor
        while variable >= 0:
            if (previous := entered[variable]) == variable:
                del predecessors[variable]
            else:
                predecessors[variable] = previous
            variable = exited[previous]


def _search_residual_graph(
    graph: ModelGraph, query: SeparationQuery, ancestors: bytearray, predecessors: dict[int, int]
) -> tuple[dict[int, int], dict[int, int], int | None]:
    """Search for an augmenting path, with each variable split into an entry and an exit.

    Returns:
        The exit before each entry reached, the entry before each exit reached (-1 for the sources),
        and the variable of `query.right` at which the path ends, or None.
    """
    unvisited, (left, right, observed) = bytearray(ancestors), query
    entered, exited, queue = dict.fromkeys(left, -1), dict.fromkeys(left, -1), list(left)
    for variable in queue:
        neighbors = [variable]
        for factor in (variable, *graph.children[variable]):
            if unvisited[factor]:
                unvisited[factor] = 0
                neighbors += graph.get_scope(factor)
        for neighbor in neighbors:
            if neighbor not in entered and neighbor not in observed:
                entered[neighbor] = variable
                if neighbor in right:
                    return entered, exited, neighbor
                if (successor := predecessors.get(neighbor, neighbor)) not in exited:
                    exited[successor] = neighbor
                    queue.append(successor)
    return entered, exited, None
