"""d-separation, trails, separators and trees on random graphs, against networkx and enumeration."""

from itertools import combinations

import networkx as nx
import pytest
from analysis.random_graphs import KINDS, generate_graphs

from pgmc.analysis import graph as graph_module
from pgmc.analysis import queries
from pgmc_runtime import BadEvidence

pytestmark = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(params=["small", "large"])
def representation(request, monkeypatch):
    """Large graphs have compressed adjacency lists, and no bit sets."""
    if request.param == "large":
        monkeypatch.setattr(graph_module, "MAX_LIST_VERTICES", 0)
        monkeypatch.setattr(queries, "MAX_BITSET_VERTICES", 0)


def check_trail(model, trail, left, right, given):
    """Assert that the trail and its steps are valid, and return the blocking steps."""
    assert trail[0] in left and trail[-1] in right
    assert len(set(trail)) == len(trail)
    for one, link, other in zip(trail, trail.links, trail[1:]):
        if link == "--":
            assert any({one, other} <= set(scope) for scope in model.potentials)
        else:
            assert model.dag.has_edge(*((one, other) if link == "->" else (other, one)))
    assert [step.node for step in trail.steps] == list(trail[1:-1])
    for step, arriving, leaving in zip(trail.steps, trail.links, trail.links[1:]):
        heads = (arriving == "->") + (leaving == "<-")
        assert step.role == ["tail-to-tail", "head-to-tail", "head-to-head"][heads]
        descendants = nx.descendants(model.dag, step.node) | {step.node}
        is_activated = bool(descendants & {*given, *model.potential_vertices})
        assert step.open == (is_activated if heads == 2 else step.node not in given)
        if "its observed descendant" in step.reason:
            assert step.reason.split()[-1] in descendants.intersection(given)
    return [step for step in trail.steps if not step.open]


def test_results_match_networkx_and_trails_are_valid(kind, representation):
    results = set()
    for model in generate_graphs(kind, 120, max_nodes=12):
        for _ in range(6):
            query = model.sample_query()
            result = model.spec.independent(*query)
            results.add(bool(result))
            assert bool(result) == model.is_separated(*query)
            if result:
                assert result.trail is None
                assert all(check_trail(model, trail, *query) for trail in result.blocked)
            else:
                assert not check_trail(model, result.trail, *query)
    assert results == {True, False}


def count_edges(trail):
    """A potential is a vertex of the searched graph, so an undirected link is two edges."""
    return len(trail.links) + trail.links.count("--")


def test_open_trail_is_shortest(kind):
    lengths = set()
    for model in generate_graphs(kind, 300, max_nodes=16):
        left, right, given = model.sample_query()
        given = {*given[:2], *model.potential_vertices}
        activated = given.union(*(nx.ancestors(model.dag, vertex) for vertex in given))
        moves = nx.DiGraph([("start", (name, "up")) for name in left])
        for parent, child in model.dag.edges:
            if parent not in given:
                moves.add_edges_from(((parent, way), (child, "down")) for way in ("up", "down"))
                ways = ("up", "down") if child in activated else ("up",)
                moves.add_edges_from(((child, way), (parent, "up")) for way in ways)
        moves.add_edges_from(((name, way), "end") for name in right for way in ("up", "down"))
        if trail := model.spec.independent(left, right, given - model.potential_vertices).trail:
            assert count_edges(trail) == nx.shortest_path_length(moves, "start", "end") - 2
            lengths.add(count_edges(trail))
    assert len(lengths) >= 3


def test_invalid_queries_raise_on_repeated_calls(kind):
    for model in generate_graphs(kind, 5):
        one, other = model.names[:2]
        invalid_queries = [
            (one, one),
            (one, other, one),
            (one, other, other),
            (one, []),
            (one, "nope"),
        ]
        for query in invalid_queries * 2:
            with pytest.raises(BadEvidence):
                model.spec.independent(*query)


def test_summary_of_other_trails_is_true(kind):
    checked = 0
    for model in generate_graphs(kind, 400, max_nodes=7):
        left, right, given = model.sample_query()
        result = model.spec.independent(left, right, given)
        skeleton = model.dag.to_undirected()
        paths = [path for start in left for path in nx.all_simple_paths(skeleton, start, right)]
        if "No trail" in str(result):
            assert not paths
        if "Any other trail" not in str(result):
            continue
        blockers = [step for trail in result.blocked for step in trail.steps if not step.open]
        closed = {step.node for step in blockers if step.role == "head-to-head"}
        if "below" in str(result):
            closed |= {lower for node in closed for lower in nx.descendants(model.dag, node)}
        observed = {step.node for step in blockers if step.role != "head-to-head"}
        for path in paths:
            checked += 1
            assert any(
                node in (closed if {before, after} <= set(model.dag.pred[node]) else observed)
                for before, node, after in zip(path, path[1:], path[2:])
            )
    assert checked > 20


def test_reported_independences_hold_in_joint_distribution(kind):
    checked = 0
    for model in generate_graphs(kind, 40, max_nodes=7):
        joint, analysis = model.sample_joint(), model.spec.analyse(most=100)
        statements = analysis.local_markov + analysis.pairwise_markov + analysis.global_markov
        independences = [(s.left, s.right, s.given) for s in statements]
        assert all(model.spec.independent(*independence) for independence in independences)
        independences += [
            q for q in (model.sample_query() for _ in range(8)) if model.spec.independent(*q)
        ]
        for name in model.names:
            blanket = model.spec.blanket(name)
            independences.append(([name], set(model.names) - blanket - {name}, blanket))
        checked += len(independences)
        assert all(model.is_independent_in(joint, *independence) for independence in independences)
    assert checked > 300


def test_separator_is_valid_and_minimum(kind, representation):
    sizes = set()
    for model in generate_graphs(kind, 150):
        left, right, given = model.sample_query()
        given = given[: model.rng.choice((0, 0, 1))]
        free = [name for name in model.names if name not in (*left, *right, *given)]
        actual = model.spec.separator(left, right, given)
        if actual is not None:
            assert actual <= set(free) and model.is_separated(left, right, [*given, *actual])
        for size in range(len(free) + 1 if actual is None else len(actual)):
            smaller = combinations(free, size)
            assert not any(model.is_separated(left, right, [*given, *other]) for other in smaller)
        sizes.add(None if actual is None else len(actual))
    assert {None, 0, 1, 2} <= sizes


def test_separator_size_matches_node_connectivity(kind):
    for model in generate_graphs(kind, 60, max_nodes=40):
        one, other = model.rng.sample(model.names, 2)
        roots = {one, other, *model.potential_vertices}
        moral = nx.moral_graph(
            model.dag.subgraph(roots.union(*(nx.ancestors(model.dag, end) for end in roots)))
        )
        moral.remove_nodes_from(model.potential_vertices)
        actual = model.spec.separator(one, other)
        if moral.has_edge(one, other):
            assert actual is None
        else:
            assert len(actual) == nx.node_connectivity(moral, one, other)
            assert model.is_separated([one], [other], actual)


def test_moral_graph_cliques_and_blankets_match_enumeration(kind):
    for model in generate_graphs(kind, 40, max_nodes=7):
        spec, moral = model.spec, model.build_moral_graph()
        assert set(map(frozenset, spec.moral_graph().edges)) == set(map(frozenset, moral.edges))
        complete = [
            frozenset(group)
            for size in range(1, len(model.names) + 1)
            for group in combinations(model.names, size)
            if all(moral.has_edge(*pair) for pair in combinations(group, 2))
        ]
        maximal = [clique for clique in complete if not any(clique < c for c in complete)]
        assert sorted(map(sorted, spec.cliques())) == sorted(map(sorted, complete))
        assert sorted(map(sorted, spec.maximal_cliques())) == sorted(map(sorted, maximal))
        assert all(spec.blanket(name) == set(moral[name]) for name in model.names)


def test_junction_tree_has_running_intersection_property(kind):
    for model in generate_graphs(kind, 60, max_nodes=16):
        tree = model.spec.junction_tree()
        tree_graph = nx.Graph(tree.edges)
        tree_graph.add_nodes_from(range(len(tree.cliques)))
        assert nx.is_tree(tree_graph)
        for scope in model.cpd_scopes + model.potentials:
            assert any(set(scope) <= clique for clique in tree.cliques)
        for name in model.names:
            containing = [i for i, clique in enumerate(tree.cliques) if name in clique]
            assert nx.is_connected(tree_graph.subgraph(containing))
        assert not any(a <= b or b <= a for a, b in combinations(tree.cliques, 2))
        assert list(tree.separators) == [tree.cliques[i] & tree.cliques[j] for i, j in tree.edges]
        assert tree.width == model.spec.analyse().treewidth_bound
