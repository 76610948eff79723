"""Graph traversal for any vertex type."""

from collections.abc import Callable, Hashable, Iterable


def find_reachable[T: Hashable](
    starts: Iterable[T], get_neighbors: Callable[[T], Iterable[T]]
) -> set[T]:
    """Return `starts` and every vertex reachable from them, in linear time and without recursion.

    Args:
        starts: The vertices to start from.
        get_neighbors: Returns the successors of a vertex; called once for each vertex reached.
            If it returns the parents, the result is the ancestral set of `starts`.
    """
    reached = set(starts)
    queue = list(reached)
    for vertex in queue:
        for neighbor in get_neighbors(vertex):
            if neighbor not in reached:
                reached.add(neighbor)
                queue.append(neighbor)
    return reached
