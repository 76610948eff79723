"""Computes everything that `pgmc analyse` reports, truncating each list."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from math import inf

from pgmc.analysis import markov
from pgmc.analysis.costs import estimate_costs
from pgmc.analysis.factorisation import format_factorisation
from pgmc.analysis.graph import ModelGraph
from pgmc.analysis.junction import MAX_ORDERED_VARIABLES, TreewidthTooLarge, Triangulation
from pgmc.analysis.networkx_graphs import build_moral_graph, count_moral_edges, find_cliques
from pgmc.analysis.queries import GraphQueries
from pgmc.analysis.report import Analysis, EliminationStep, Statement
from pgmc.ir import IR
from pgmc_engine.plan.ordering import Order
from pgmc_runtime import TooLarge

MAX_COUNTED_CLIQUES = {"cliques": 1000, "maximal_cliques": 25_000}  # of exponentially many
MAX_MORAL_EDGES = 100_000
FACTORS_PER_ITEM = 5  # the factorisation has this many factors for each item of a list


@contextmanager
def _pause_garbage_collector() -> Iterator[None]:
    """An analysis allocates many small sets; scanning them for cycles would add a fifth to it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_pause_garbage_collector()
def analyse_model(ir: IR, queries: GraphQueries, max_items: int, steps: int | None) -> Analysis:
    """Return the analysis, with at most `max_items` items in each list and each set of names.

    Raises:
        ValueError: `max_items` is below 1, or `steps` is invalid for this model.
    """
    if max_items < 1:
        raise ValueError(f"most must be at least 1, not {max_items}")
    names = [name for query in ir.queries for name in (*query.targets, *query.given)]
    graph = queries.get_graph(steps, names if steps is None else ())
    formula = format_factorisation(ir.definition, graph, FACTORS_PER_ITEM * max_items)
    has_arrows = (graph.heads < graph.variable_count).any()
    analysis = Analysis(
        name=ir.name,
        kind="directed" if ir.definition.directed else "mixed" if has_arrows else "undirected",
        nodes=len(graph.variables),
        inputs=graph.variable_count - len(graph.variables),
        factors=sum(map(len, graph.scopes)),
        steps=graph.steps,
        factorisation=formula.text,
        latex=formula.latex,
        markov_of="parents" if markov.uses_directed_form(graph) else "blankets",
    )
    if not formula.is_complete:
        analysis.left_out["factorisation"] = "the factors and nodes that the dots stand for"
    builder = _AnalysisBuilder(analysis, graph, max_items)
    builder.add_cliques()
    builder.add_statements("local_markov", markov.generate_local(graph))
    builder.add_statements("pairwise_markov", markov.generate_pairwise(graph))
    analysis.costs = estimate_costs(ir, graph, builder.add_junction_tree())
    return analysis


@dataclass
class _AnalysisBuilder:
    """Sets the fields of `analysis`. A `key` is a field's name."""

    analysis: Analysis
    graph: ModelGraph
    max_items: int

    def truncate_items[T](self, key: str, items: Iterable[T], total: int | None = None) -> list[T]:
        count = self.max_items
        if len(prefix := list(islice(items, count + 1))) > count:
            omission = f"{total - count:,} of {total:,}" if total else f"all after {count:,}"
            self.analysis.left_out[key] = omission
        return prefix[:count]

    def omit_fields(self, reason: str, *keys: str) -> None:
        self.analysis.left_out.update(dict.fromkeys(keys, f"all, because {reason}"))

    def add_cliques(self) -> None:
        graph = self.graph
        if (
            len(graph.variables) > MAX_ORDERED_VARIABLES
            or count_moral_edges(graph.scopes) > MAX_MORAL_EDGES
        ):
            reason = f"over {MAX_ORDERED_VARIABLES:,} nodes or {MAX_MORAL_EDGES:,} edges"
            self.omit_fields(f"the moral graph has {reason}", *MAX_COUNTED_CLIQUES)
            return
        moral = build_moral_graph(graph)
        for key, max_count in MAX_COUNTED_CLIQUES.items():
            is_maximal, max_count = key == "maximal_cliques", max(max_count, self.max_items)
            candidates = (c for c in find_cliques(moral, is_maximal) if is_maximal or len(c) > 1)
            cliques = sorted(map(sorted, islice(candidates, max_count + 1)))
            cliques = cliques if is_maximal else sorted(cliques, key=len)
            total = len(cliques) if len(cliques) <= max_count else None
            names = map(graph.get_names, self.truncate_items(key, cliques, total))
            setattr(self.analysis, key, list(names))

    def add_statements(
        self, key: str, independences: Iterator[markov.Independence], total: int | None = None
    ) -> None:
        def make_statement(sets: markov.Independence) -> Statement:
            names = (tuple(self.graph.get_names(s[: self.max_items].tolist())) for s in sets)
            left, right, given = names
            return Statement(left, right, given, tuple(len(s[self.max_items :]) for s in sets))

        statements = map(make_statement, independences)
        setattr(self.analysis, key, self.truncate_items(key, statements, total))

    def add_junction_tree(self) -> Order | None:
        """Return the result of the elimination order search, or None if there was no search."""
        graph, analysis = self.graph, self.analysis
        try:
            triangulation = Triangulation(graph)
        except TooLarge as error:
            self.omit_fields(str(error), "junction_tree", "global_markov", "elimination")
            return Order([], [], inf) if isinstance(error, TreewidthTooLarge) else None
        order, cliques = triangulation.order, triangulation.cliques
        self.truncate_items("junction_tree", cliques, len(cliques))
        analysis.junction_tree = triangulation.build_tree(self.max_items)
        self.add_statements(
            "global_markov", markov.generate_global(triangulation), len(cliques) - 1
        )
        names = map(graph.index.get_name, order.variables)
        steps = map(EliminationStep, names, map(graph.get_names, order.neighbors))
        analysis.elimination = self.truncate_items("elimination", steps, analysis.nodes)
        analysis.treewidth_bound = max(map(len, order.neighbors), default=0)
        return order
