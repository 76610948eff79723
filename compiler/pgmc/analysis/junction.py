"""The junction tree of the planner's elimination order."""

from dataclasses import dataclass
from math import inf, prod

from pgmc.analysis.graph import ModelGraph
from pgmc.analysis.names import NodeSet, format_set
from pgmc_engine.plan.ordering import find_order
from pgmc_engine.plan.programs import MAX_SEARCH_COST, search_order
from pgmc_runtime import TooLarge

MAX_ORDERED_VARIABLES = 100_000
MAX_WIDE_SEARCH_VARIABLES = 12_000  # up to here, even an intractable order is searched for
MAX_SCOPE_SIZE = 400  # the order search is cubic in this
MAX_TOTAL_ENTRIES = 1e50  # in all cliques, or a million times the largest factor's


class TreewidthTooLarge(TooLarge):
    """The search found no elimination order within the cost limit."""


@dataclass(frozen=True, repr=False)
class JunctionTree:
    """`edges` are pairs of indices into `cliques`, and each has its entry in `separators`.

    The first clique is the root, and each edge runs from an earlier clique to the next new one.
    An empty separator joins parts of the graph that have no edge between them.
    """

    cliques: tuple[NodeSet, ...]
    edges: tuple[tuple[int, int], ...]
    separators: tuple[NodeSet, ...]

    @property
    def width(self) -> int:
        """An upper bound on the graph's treewidth."""
        return max(map(len, self.cliques), default=1) - 1

    def __repr__(self) -> str:
        lines = [
            " -- ".join(map(format_set, (self.cliques[i], separator, self.cliques[j])))
            for (i, j), separator in zip(self.edges, self.separators)
        ]
        return "\n".join(lines or map(format_set, self.cliques))


class Triangulation:
    """An elimination order of the moral graph, and its tree of maximal cliques, root first."""

    def __init__(self, graph: ModelGraph) -> None:
        """Search for an order. It raises `TooLarge` if the graph exceeds a limit."""
        self.graph = graph
        if (count := len(graph.variables)) > MAX_ORDERED_VARIABLES:
            limit = f"the limit for a junction tree is {MAX_ORDERED_VARIABLES:,}"
            raise TooLarge(f"the model has {count:,} nodes; {limit}")
        scope_size = max((scopes.shape[1] for scopes in graph.scopes if len(scopes)), default=0)
        if scope_size > MAX_SCOPE_SIZE:
            limit = f"the limit for a junction tree is {MAX_SCOPE_SIZE}"
            raise TooLarge(f"a factor has {scope_size:,} nodes; {limit}")
        sizes = graph.index.sizes.tolist()
        for node in graph.definition.nodes:
            if node.kind == "discrete" and not node.states:  # an open domain
                first = graph.index.first_variable[node.name]
                sizes[first : first + node.element_count] = [2] * node.element_count
        scopes = [scope for scopes in graph.scopes for scope in scopes.tolist()]
        largest = max((prod((sizes[v] for v in s), start=1.0) for s in scopes), default=1.0)
        max_cost = min(max(MAX_TOTAL_ENTRIES, 1e6 * largest), 1e300)
        scopes += [[variable] for variable in graph.variables.tolist()]
        if count <= MAX_WIDE_SEARCH_VARIABLES:
            self.order = find_order(scopes, sizes, max_cost=max_cost)
        else:
            self.order, max_cost = search_order(scopes, sizes), MAX_SEARCH_COST
        if self.order.cost == inf:
            reason = f"each order tried needs over {max_cost:.0e} table entries"
            raise TreewidthTooLarge(f"the treewidth is too high: {reason}")
        self.cliques: list[frozenset[int]] = []
        self.parents: list[int] = []  # of each clique; -1 for the root
        self.top_clique: dict[int, int] = {}  # each variable's clique nearest the root
        self._build_cliques()

    def _build_cliques(self) -> None:
        """Insert the variables in reverse order; each one's neighbours then lie in one clique."""
        rank = {variable: i for i, variable in enumerate(self.order.variables)}
        for variable, neighbours in zip(self.order.variables[::-1], self.order.neighbors[::-1]):
            if neighbours:
                clique = self.top_clique[min(neighbours, key=rank.__getitem__)]
            else:
                clique = len(self.cliques) - 1
            if neighbours and len(neighbours) == len(self.cliques[clique]):
                self.cliques[clique] |= {variable}
            else:
                self.cliques.append(neighbours | {variable})
                self.parents.append(clique)
                clique = len(self.cliques) - 1
            self.top_clique[variable] = clique

    def get_separator(self, clique: int) -> frozenset[int]:
        """Return the variables that `clique` shares with its parent."""
        return self.cliques[clique] & self.cliques[self.parents[clique]]

    def build_tree(self, max_cliques: int | None = None) -> JunctionTree:
        """Return the tree, or the subtree of its first `max_cliques` cliques."""
        get_names, children = self.graph.get_names, range(1, len(self.cliques[:max_cliques]))
        return JunctionTree(
            tuple(map(get_names, self.cliques[:max_cliques])),
            tuple((self.parents[child], child) for child in children),
            tuple(get_names(self.get_separator(child)) for child in children),
        )
