"""The generic graph traversal."""

from pgmc_engine.graph import find_reachable


def test_find_reachable_includes_starts_and_terminates_on_cycles():
    successors = {"a": "b", "b": "ca", "c": "", "d": "a", "e": ""}
    assert find_reachable("ae", successors.__getitem__) == set("abce")
    assert find_reachable([], successors.__getitem__) == set()


def test_find_reachable_expands_each_vertex_once_on_a_long_path():
    expanded = []

    def get_neighbors(vertex):
        expanded.append(vertex)
        return range(max(vertex - 2, 0), vertex)

    assert find_reachable([9_999, 9_999], get_neighbors) == set(range(10_000))
    assert len(expanded) == 10_000
