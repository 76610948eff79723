"""The methods of a `Spec` that query its graph. Each imports what it needs on first use."""

from __future__ import annotations  # networkx's graphs are generic only in its stubs

from collections.abc import Iterator, Mapping
from functools import cached_property
from os import PathLike
from typing import Any

lazy import networkx as nx

from pgmc.analysis import MAX_LISTED
from pgmc.analysis.names import Names, NodeSet, to_name_sets, to_tuple
lazy from pgmc.analysis.independence import DSeparationResult
lazy from pgmc.analysis.junction import JunctionTree, Triangulation
lazy from pgmc.analysis.networkx_graphs import build_moral_graph, find_cliques, to_networkx
lazy from pgmc.analysis.queries import GraphQueries
lazy from pgmc.analysis.report import Analysis
lazy from pgmc.analysis.summary import analyse_model
lazy from pgmc.draw import Picture
lazy from pgmc.draw.pages import format_model, format_trails
lazy from pgmc.ir import IR


class Structure:
    """What a model's graph implies for any parameter values. Inputs always count as observed.

    A name is a node, an element such as `s[3,4]` or `y[3]`, or a whole array or sequence; an
    unknown one raises `BadEvidence`. For a temporal model, `steps` is the sequence length. Without
    it, the results of `independent`, `separator` and `blanket` hold for any length, and the other
    methods cover the first few steps. A graph beyond a method's size limit raises `TooLarge`.
    """

    def __init__(self, ir: IR) -> None:
        self.ir = ir

    @cached_property
    def _queries(self) -> GraphQueries:
        return GraphQueries(self.ir.definition, _illustrate_result)

    def independent(
        self, left: Names, right: Names, given: Names | None = (), *, steps: int | None = None
    ) -> DSeparationResult:
        """Test by d-separation whether `left` and `right` are independent given `given`.

        Returns:
            An object that is true if the graph implies the independence, and prints the trails.

        Raises:
            BadEvidence: A side is empty or has an input, or the three sets overlap.
        """
        return self._queries.test_separation(to_name_sets(left, right, given), steps)

    def separator(
        self, left: Names, right: Names, given: Names | None = (), *, steps: int | None = None
    ) -> NodeSet | None:
        """Return a minimum set that, with `given`, d-separates the sides; None if no set does."""
        return self._queries.find_separator(to_name_sets(left, right, given), steps)

    def blanket(self, nodes: Names, *, steps: int | None = None) -> NodeSet:
        """Return the Markov blanket, given which `nodes` are independent of all other nodes."""
        return self._queries.find_blanket(to_tuple(nodes), steps)

    def cliques(self, *, steps: int | None = None) -> Iterator[NodeSet]:
        """Lazily yield every clique of the moral graph, smallest first."""
        graph = self._queries.get_graph(steps)
        return map(graph.get_names, find_cliques(build_moral_graph(graph), maximal=False))

    def maximal_cliques(self, *, steps: int | None = None) -> Iterator[NodeSet]:
        """Lazily yield the cliques of the moral graph that lie in no larger clique."""
        graph = self._queries.get_graph(steps)
        return map(graph.get_names, find_cliques(build_moral_graph(graph), maximal=True))

    def moral_graph(self, *, steps: int | None = None) -> nx.Graph[str]:
        """Return the undirected graph that joins every two nodes of a factor."""
        return to_networkx(self._queries.get_graph(steps), moralize=True)

    def to_networkx(self, *, steps: int | None = None) -> nx.Graph[str]:
        """Return a `Graph` for an MRF, otherwise a `DiGraph` with each `--` edge both ways."""
        return to_networkx(self._queries.get_graph(steps))

    def junction_tree(self, *, steps: int | None = None) -> JunctionTree:
        """Return the junction tree of the planner's elimination order."""
        return Triangulation(self._queries.get_graph(steps)).build_tree()

    def analyse(self, *, most: int = MAX_LISTED, steps: int | None = None) -> Analysis:
        """Return what `pgmc analyse` prints, with at most `most` items in each list."""
        return analyse_model(self.ir, self._queries, most, steps)

    def draw(
        self,
        path: str | PathLike[str] | None = None,
        *,
        view: str = "graph",
        given: Names | Mapping[str, Any] | None = None,
        trail: tuple[Names, Names] | None = None,
        steps: int | None = None,
    ) -> Picture:
        """Return a picture of the model.

        Args:
            path: A file to save it to; `Picture.save` lists the formats and errors.
            view: "graph", "moral", "factor" or "junction".
            given: Names to shade, or a mapping of evidence, which also adds posterior bars.
            trail: The two sides of a d-separation query, whose trails are highlighted.
        """
        picture = Picture(self.ir, self._queries, view, given, trail, steps)
        if path is not None:
            picture.save(path)
        return picture

    def _repr_html_(self) -> str:
        return format_model(self.ir, self._queries.get_graph())


def _illustrate_result(result: DSeparationResult) -> str:
    """Defer the import of `pgmc.draw` until Jupyter displays a result."""
    return format_trails(result)
