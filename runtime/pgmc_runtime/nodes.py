"""A model's nodes and params, and the numbering of its variables: one for each node element."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, count
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np

from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.errors import BadEvidence, format_suggestion, format_value

MAX_STEPS = 2_000_000_000

type State = str | int | float


class Domain(NamedTuple):
    """The states of a node, or the labels of an array's axis. A size n is `range(n)`."""

    states: Sequence[State] | None  # None until they are taken from data
    name: str | None = None  # every open domain has one: its own, or its node's
    fallback: State | None = None  # the `else` state, which is among `states`

    @property
    def size(self) -> int:
        return len(self.states or ())


class Node(NamedTuple):
    """A node or an input: a scalar one, or an array of elements that share a domain."""

    name: str
    domain: Domain | None  # the states, or the vocabulary of `features`; None for real and count
    kind: Literal["discrete", "real", "count", "features"] = "discrete"
    axes: tuple[Domain, ...] = ()  # time is not among them
    width: int | None = None  # k of real[k]
    is_temporal: bool = False
    is_input: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def element_count(self) -> int:
        return prod(self.shape)

    @property
    def states(self) -> Sequence[State]:
        """Empty unless the node is discrete and its states are known."""
        return (self.domain.states or ()) if self.domain and self.kind == "discrete" else ()

    @property
    def size(self) -> int:
        """The length of the node's axis in a table: 1 for a node without states."""
        return len(self.states) or 1


class Param(NamedTuple):
    """Values that `with_params` replaces and fitting learns: a `param` or a written table."""

    name: str  # "J", or a table's head without spaces: "p(c|a,b)", "clique<a,b>"
    value: Floats | None  # None while open; the rows of a `p` table sum to 1
    axes: tuple[Domain, ...] = ()
    role: Literal["weight", "p", "psi", "energy"] = "weight"
    fixed: bool = False


class ParsedName(NamedTuple):
    """A name in evidence or in a query: `y`, `y[3]`, `a[3]` or `a[3,1]`, with any step first."""

    node: Node
    element: str  # the name without its step
    step: int | None

    @property
    def spans_steps(self) -> bool:
        return self.node.is_temporal and self.step is None


class NodeIndex:
    """Maps names to variables and back. A temporal node is numbered once, for a single step."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes, self.nodes = nodes, {node.name: node for node in nodes}
        self.is_temporal = any(node.is_temporal for node in nodes)
        self._offsets = [0, *accumulate(node.element_count for node in nodes)]
        self.first_variable, self.count = dict(zip(self.nodes, self._offsets)), self._offsets[-1]
        self._labels: dict[str, list[dict[str, int]]] = {}

    @cached_property
    def sizes(self) -> Ints:
        """Each variable's number of states; 1 where it has none."""
        return np.repeat([node.size for node in self._nodes], np.diff(self._offsets))

    def get_node(self, variable: int) -> Node:
        """Return the node that `variable` is an element of."""
        return self._nodes[bisect_right(self._offsets, variable) - 1]

    def get_name(self, variable: int) -> str:
        """Return a name such as `a`, or `s[3,4]` for an element of an array."""
        if not (node := self.get_node(variable)).axes:
            return node.name
        indices = np.unravel_index(variable - self.first_variable[node.name], node.shape)
        labels = (str((axis.states or ())[int(i)]) for axis, i in zip(node.axes, indices))
        return f"{node.name}[{','.join(labels)}]"

    def find_variables(self, name: Any) -> tuple[Node, range]:
        """Return the node of `name` and its variables: all of an array's, or one element.

        Raises:
            BadEvidence: There is no such node or element.
        """
        if node := self.nodes.get(name):
            return node, range(first := self.first_variable[name], first + node.element_count)
        base, _, inside = str(name).partition("[")
        if not ((node := self.nodes.get(base)) and inside.endswith("]") and node.axes):
            suggestion = format_suggestion(base, self.nodes)
            raise BadEvidence(f"there is no node {format_value(name)}; {suggestion}")
        if len(labels := inside[:-1].split(",", len(node.axes) - 1)) != len(node.axes):
            raise BadEvidence(f"{format_value(name)} needs {len(node.axes)} indices")
        if base not in self._labels:
            self._labels[base] = [dict(zip(map(str, a.states or ()), count())) for a in node.axes]
        element = 0
        for axis, indices, label in zip(node.axes, self._labels[base], labels):
            if (index := indices.get(label, indices.get(label.strip().strip("\"'")))) is None:
                raise BadEvidence(f"{name!r:.80} is outside {base}, whose shape is {node.shape}")
            element = element * axis.size + index
        return node, range(first := self.first_variable[base] + element, first + 1)

    def parse_name(self, name: Any) -> ParsedName:
        """Split the step off the name of a temporal node. It raises as `find_variables` does."""
        base, _, inside = str(name).partition("[")
        node = self.nodes.get(base)
        if name in self.nodes or not (node and node.is_temporal and inside.endswith("]")):
            return ParsedName(self.find_variables(name)[0], name, None)
        step, comma, rest = inside[:-1].partition(",")
        if not step.strip().isdecimal() or len(step) > 12 or int(step) >= MAX_STEPS:
            raise BadEvidence(f"{format_value(name)} needs a step number from 0, as in {base}[3]")
        if comma and not node.axes:
            raise BadEvidence(f"{format_value(name)} has too many indices: {base} has only a step")
        element = f"{base}[{rest}]" if comma else base
        return ParsedName(self.find_variables(element)[0], element, int(step))


def require_count(value: Any, name: str) -> int:
    """Return `value` as an int, or raise `ValueError` unless it is a whole number from 0."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 0:
        raise ValueError(f"{name} must be a whole number that is not negative, not {value!r}")
    return int(value)
