"""The result of a d-separation query, and its explanation."""

from collections.abc import Callable, Sequence
from functools import cached_property
from html import escape
from itertools import islice, pairwise
from typing import Any, NamedTuple

from pgmc.analysis.graph import ModelGraph
from pgmc.analysis.names import NameSets, format_element, format_names, format_statement
from pgmc.analysis.separation import SeparationQuery, find_blocked_trails, find_open_trail
from pgmc_runtime import BadEvidence
from pgmc_runtime.errors import format_value, pluralize

MAX_BLOCKED_TRAILS = 5
MAX_SEARCH_WORK = 1_000_000  # trails times vertices: a huge graph shows fewer blocked trails
MAX_LINE_NAMES = 12
COLLIDER = "head-to-head"
_ROLES = ("tail-to-tail", "head-to-tail", COLLIDER)  # by the number of arrowheads at the node

type Illustrator = Callable[[DSeparationResult], str]


class Step(NamedTuple):
    """An interior node of a trail. An undirected edge has a tail at both ends."""

    node: str
    role: str  # "head-to-head" (a collider), "tail-to-tail" (a fork) or "head-to-tail" (a chain)
    open: bool
    reason: str

    def __str__(self) -> str:
        role = f"a collider ({COLLIDER})" if self.role == COLLIDER else self.role
        return f"{format_element(self.node)} is {role} and {self.reason}"


class Trail(tuple[str, ...]):
    """The names along a trail. `links` join them, and `steps` describe the interior nodes."""

    links: tuple[str, ...]  # "->", "<-" or "--"
    steps: tuple[Step, ...]

    def __str__(self) -> str:
        parts = [f"{format_element(name)} {link}" for name, link in zip(self, self.links)]
        if (excess := len(parts) - MAX_LINE_NAMES) > 0:
            half = MAX_LINE_NAMES // 2
            parts[half:-half] = [f"({excess:,} more) {self.links[-half - 1]}"]
        return " ".join([*parts, format_element(self[-1])])

    def format_lines(self) -> list[str]:
        """Return the trail and a line for each step; a long one keeps blockers, then colliders."""
        steps, note = self.steps, []
        if (excess := len(steps) - MAX_LINE_NAMES) > 0:
            ranks = sorted((s.open, s.role != COLLIDER, i) for i, s in enumerate(steps))
            steps = tuple(steps[i] for i in sorted(rank[-1] for rank in ranks[:MAX_LINE_NAMES]))
            note = [f"({pluralize(excess, 'more node')} on this trail)"]
        return [f"  {self}", *[f"    {line}" for line in (*steps, *note)]]

    def to_dict(self) -> dict[str, Any]:
        """Return the trail as JSON data."""
        steps = [step._asdict() for step in self.steps]
        return {"nodes": list(self), "links": list(self.links), "steps": steps}


def resolve_query(graph: ModelGraph, sets: NameSets) -> SeparationQuery:
    """Return the variables of a query's three sets of names.

    Raises:
        BadEvidence: A name is unknown, a side is empty or has an input, or the sets overlap.
    """
    left, right, given = sets
    sources, sinks = set(graph.find_variables(left)), set(graph.find_variables(right))
    observed = set(graph.find_variables(given, skip_inputs=True))
    if not sources or not sinks:
        raise BadEvidence("name at least one node on each side")
    if shared := observed & sources or observed & sinks or sources & sinks:
        problem = "both queried and given" if shared <= observed else "on both sides"
        raise BadEvidence(f"{format_value(graph.index.get_name(min(shared)))} is {problem}")
    return SeparationQuery(sources, sinks, observed)


class DSeparationResult:
    """True if the graph implies the conditional independence. `str` explains the result.

    False does not imply a dependence: particular parameter values can satisfy more independences
    than the graph does.
    """

    holds_for_longer = False  # whether every longer sequence of a temporal model has this result

    def __init__(
        self,
        graph: ModelGraph,
        sets: NameSets,
        illustrate: Illustrator | None = None,
        is_separated: bool | None = None,
    ) -> None:
        """Search `graph`, unless `is_separated` is known. `illustrate` gives Jupyter's picture."""
        self.graph = graph
        self.sets = sets
        self._illustrate = illustrate
        self._is_separated = self._open_trail is None if is_separated is None else is_separated

    def __bool__(self) -> bool:
        return self._is_separated

    def __eq__(self, other: object) -> bool:
        is_comparable = isinstance(other, bool | DSeparationResult)
        return bool(self) == bool(other) if is_comparable else NotImplemented

    def __hash__(self) -> int:
        return hash(bool(self))

    def __repr__(self) -> str:
        return f"{self.headline}\n{self.explanation}"

    def _repr_html_(self) -> str:
        picture = self._illustrate(self) if self._illustrate else ""
        return f'{picture}<pre style="white-space: pre-wrap">{escape(str(self))}</pre>'

    @property
    def steps(self) -> int | None:
        """The length to which a temporal model was unrolled for the search."""
        return self.graph.steps

    @cached_property
    def trail(self) -> Trail | None:
        """A shortest open trail, or None if the sets are d-separated."""
        return None if self or not self._open_trail else self._describe_trail(self._open_trail)

    @property
    def blocked(self) -> tuple[Trail, ...]:
        """If the sets are d-separated, a few trails between them, blocked at different nodes."""
        return self._blocked_trails[0] if self else ()

    @property
    def statement(self) -> str:
        """The query in the syntax of `assert`."""
        sets, count = self.sets, MAX_LINE_NAMES
        return format_statement(*(format_names(s[:count], len(s[count:])) for s in sets))

    @property
    def headline(self) -> str:
        """The query and its result, on one line."""
        return f"{self.statement}: {'independent' if self else 'not implied by the graph'}"

    @property
    def explanation(self) -> str:
        """The open trail, or the nodes that block the trails."""
        if self.trail:
            lines = ["This trail is open:", *self.trail.format_lines()]
        elif self.blocked:
            lines = [line for trail in self.blocked for line in trail.format_lines()]
            lines = ["Every trail is blocked:", *lines, self._describe_other_trails()]
        elif any(node.is_input for node in self.graph.definition.nodes):
            lines = ["No trail joins them, unless through an input, which is always given."]
        else:
            lines = ["No trail joins them."]
        if self.steps is not None:
            suffix = "; a longer sequence has the same result" * self.holds_for_longer
            lines.append(f"The model was unrolled to {pluralize(self.steps, 'step')}{suffix}.")
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        """Return what `pgmc independent --json` prints."""
        return {
            "independent": bool(self),
            **dict(zip(("left", "right", "given"), map(list, self.sets))),
            "steps": self.steps,
            "trail": self.trail.to_dict() if self.trail else None,
            "blocked": [trail.to_dict() for trail in self.blocked],
            "explanation": str(self),
        }

    @cached_property
    def _query(self) -> SeparationQuery:
        return resolve_query(self.graph, self.sets)

    @cached_property
    def _open_trail(self) -> list[int] | None:
        return find_open_trail(self.graph, self._query)

    @cached_property
    def _blocked_trails(self) -> tuple[tuple[Trail, ...], bool]:
        """The trails, and whether the nodes that block them block all other trails too."""
        max_count = max(1, min(MAX_BLOCKED_TRAILS + 1, MAX_SEARCH_WORK // self.graph.vertex_count))
        trails = list(islice(find_blocked_trails(self.graph, self._query), max_count))
        described = tuple(map(self._describe_trail, trails[:MAX_BLOCKED_TRAILS]))
        return described, len(trails) < max_count

    def _describe_other_trails(self) -> str:
        trails, is_complete = self._blocked_trails
        if not is_complete:
            return "The nodes that block the other trails are not shown."
        blockers = [step for trail in trails for step in trail.steps if not step.open]
        name, *others = {step.node for step in blockers}
        text = "one of the same nodes" if others else format_element(name)
        colliders = self.graph.find_variables(s.node for s in blockers if s.role == COLLIDER)
        has_descendants = any(self.graph.children[vertex] for vertex in colliders)
        text += ", or at a collider below it" * has_descendants
        return f"Any other trail is blocked at {text}."

    def _describe_trail(self, vertices: Sequence[int]) -> Trail:
        graph, variables, links = self.graph, [vertices[0]], []
        for previous, vertex in pairwise(vertices):
            if vertex < graph.variable_count:
                variables.append(vertex)
                arrow = "->" if previous in graph.parents[vertex] else "<-"
                links.append(arrow if previous < graph.variable_count else "--")
        trail = Trail(map(graph.index.get_name, variables))
        roles = [_ROLES[(first == "->") + (second == "<-")] for first, second in pairwise(links)]
        trail.links = tuple(links)
        trail.steps = tuple(map(self._describe_step, variables[1:], trail[1:], roles))
        return trail

    def _describe_step(self, variable: int, name: str, role: str) -> Step:
        graph, is_observed = self.graph, variable in self._query.observed
        if is_observed or role != COLLIDER:
            is_open = not is_observed or role == COLLIDER
            state = "observed" if is_observed else "not observed"
            return Step(name, role, is_open, f"{state}, so it {'is open' if is_open else 'blocks'}")
        if (activator := self._activators.get(variable)) is None:
            return Step(name, role, False, "neither it nor a descendant is observed, so it blocks")
        if activator < graph.variable_count:
            cause = f"its observed descendant {format_element(graph.index.get_name(activator))}"
        else:
            scope = format_names(map(graph.index.get_name, graph.parents[activator]))
            cause = f"the potential on <{scope}>, which acts as an observed descendant"
        return Step(name, role, True, f"opened by {cause}")

    @cached_property
    def _activators(self) -> dict[int, int]:
        """Each vertex's nearest observed descendant or potential, itself included."""
        graph = self.graph
        queue = [*sorted(self._query.observed), *range(graph.variable_count, graph.vertex_count)]
        nearest = {vertex: vertex for vertex in queue}
        for vertex in queue:
            for parent in graph.parents[vertex]:
                if parent not in nearest:
                    nearest[parent] = nearest[vertex]
                    queue.append(parent)
        return nearest
