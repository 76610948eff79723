"""Structural queries on a model, which unroll a temporal model as far as each one requires."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from pgmc.analysis.bitsets import MAX_BITSET_VERTICES, BitsetIndex
from pgmc.analysis.graph import ModelGraph
from pgmc.analysis.independence import DSeparationResult, Illustrator, resolve_query
from pgmc.analysis.names import NameSets, NameTuple, NodeSet
from pgmc.analysis.separation import find_minimum_separator
from pgmc_engine.definition import Definition
from pgmc_engine.variables import VariableIndex
from pgmc_runtime import BadEvidence
from pgmc_runtime.cache import LruCache
from pgmc_runtime.errors import pluralize

MAX_CACHED_GRAPHS = 4
MAX_DOUBLINGS = 4


class GraphQueries:
    """Queries on one model's graph, and their caches.

    `steps` fixes the sequence length of a temporal model; with None, a result holds for any length.
    Each method raises `BadEvidence` for an unknown name or an invalid `steps`.
    """

    def __init__(self, definition: Definition, illustrate: Illustrator | None = None) -> None:
        self.definition, self._illustrate = definition, illustrate
        self.temporal_names = {node.name for node in definition.nodes if node.is_temporal}
        self._graphs = LruCache[ModelGraph](MAX_CACHED_GRAPHS)
        self._bitsets: BitsetIndex | None = None
        self._was_queried = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the caches."""
        return GraphQueries, (self.definition, self._illustrate)

    def get_graph(self, steps: int | None = None, names: Iterable[str] = ()) -> ModelGraph:
        """Return the graph; by default with steps enough for the repeating slice and `names`."""
        if not self.temporal_names:
            if steps is not None:
                raise BadEvidence("this model has no `time`, so it has no steps")
        elif steps is None:
            steps = max(self._initial_steps + self._max_lag, self._count_steps(names), 3)
        elif steps < (minimum := max(self._count_steps(names), 1)):
            length = pluralize(steps, "step")
            raise BadEvidence(f"the sequence has {length}, and this needs at least {minimum:,}")
        graphs = self._graphs
        return graphs.get(steps) or graphs.put(steps, ModelGraph(self.definition, steps))

    def test_separation(self, sets: NameSets, steps: int | None) -> DSeparationResult:
        """Return whether the third of `sets` d-separates the first two."""
        if steps is None and (index := self._bitsets) is not None:
            return DSeparationResult(index.graph, sets, self._illustrate, index.is_separated(sets))
        names = sum(sets, ())
        if steps is not None or not self.temporal_names:
            graph = self.get_graph(steps, names)
            if steps is None and self._was_queried and graph.vertex_count <= MAX_BITSET_VERTICES:
                self._bitsets = BitsetIndex(graph)  # too costly for a single query
            self._was_queried = True
            return DSeparationResult(graph, sets, self._illustrate)
        # A longer sequence only adds trails, so the first open trail is conclusive.
        length, increment = max(self._initial_steps, self._count_steps(names)), 1
        max_length = length + self._horizon * self._depends_on_future(names)
        while True:
            result = DSeparationResult(self.get_graph(length), sets, self._illustrate)
            result.holds_for_longer = True
            if not result or length == max_length or self._holds_for_any_future(result):
                return result
            length, increment = min(length + increment, max_length), 4 * increment

    def find_separator(self, sets: NameSets, steps: int | None) -> NodeSet | None:
        """Return a minimum set that, with the given one, d-separates the sides, or None."""
        left, right, given = sets
        for graph in self._grow_graph(self.get_graph(steps, (*left, *right, *given))):
            cut = find_minimum_separator(graph, resolve_query(graph, sets))
            names = None if cut is None else graph.get_names(cut)
            # No longer sequence has a smaller separator, so one that holds for all is a minimum.
            is_final = names is None or graph.steps == steps
            if is_final or self.test_separation((left, right, (*given, *(names or ()))), None):
                break
        return names

    def find_blanket(self, names: NameTuple, steps: int | None) -> NodeSet:
        """Return the Markov blanket of `names`."""

        def find_in(graph: ModelGraph) -> NodeSet:
            return graph.get_names(graph.find_blanket(graph.find_variables(names)))

        graph, lag = self.get_graph(steps, names), self._max_lag
        if graph.steps is None or steps is not None:
            return find_in(graph)
        for longer in self._grow_graph(self.get_graph(graph.steps + lag)):
            blanket = find_in(longer)
            if blanket == find_in(self.get_graph((longer.steps or 0) + lag + 1)):
                break
        return blanket

    def _grow_graph(self, graph: ModelGraph) -> Iterator[ModelGraph]:
        """Yield `graph` and graphs of doubling length, then raise."""
        for doubling in range(MAX_DOUBLINGS):
            yield self.get_graph(graph.steps and graph.steps << doubling)
        raise BadEvidence("this set grows with the sequence; give the sequence's length as `steps`")

    def _count_steps(self, names: Iterable[str]) -> int:
        """Return the length of the shortest sequence that has every step in `names`."""
        steps = (self._index.parse_name(name).step for name in names)
        return max((step + 1 for step in steps if step is not None), default=0)

    @cached_property
    def _index(self) -> VariableIndex:
        return VariableIndex(self.definition)

    @cached_property
    def _max_lag(self) -> int:
        return max((r.lag or 0 for t in self.definition.templates for r in t.scope), default=0)

    @cached_property
    def _initial_steps(self) -> int:
        """The length from which each further step adds the same factors."""
        templates = self.definition.templates
        steps = [ref.step for template in templates for ref in template.scope]
        for first, last, skip in (template.steps for template in templates if template.steps):
            steps += [first, last, *skip]
        return max(filter(None, steps), default=0) + 1

    def _depends_on_future(self, names: NameTuple) -> bool:
        """Return False if all steps after the last one in `names` are barren."""
        return not self.temporal_names.isdisjoint(names) or any(
            template.steps and (template.kind != "p" or template.scope[-1].lag != 0)
            for template in self.definition.templates
        )

    def _holds_for_any_future(self, result: DSeparationResult) -> bool:
        """Test with one potential on the interface, which opens all that later steps could."""
        if not self.temporal_names.isdisjoint(result.sets[0] + result.sets[1]):
            return False
        graph = ModelGraph(self.definition, result.steps, self._find_interface(result.graph))
        return bool(DSeparationResult(graph, result.sets))

    def _find_interface(self, graph: ModelGraph) -> list[int]:
        """Return the variables of `graph` that later steps may read."""
        interface: set[int] = set()
        for template in self.definition.templates:
            for ref in template.scope if template.steps else ():
                node, variables = graph.index.find_variables(ref.node)
                width = len(variables) // (graph.steps or 1)
                if ref.step is not None:
                    variables = variables[ref.step * width :][:width]
                elif ref.lag is not None:
                    variables = variables[len(variables) - ref.lag * width :]
                interface.update(() if node.is_input else variables)
        return sorted(interface)

    @cached_property
    def _horizon(self) -> int:
        """The number of further steps that can still open a trail.

        Later steps touch earlier ones through the interface and the query's two sides. Each further
        step can only activate more of these variables, and then connect more of them, and once a
        step changes nothing, no later one does. Each phase takes at most one step per variable.
        """
        return 2 * len(self._find_interface(self.get_graph(self._initial_steps))) + 2
