"""The values that an expression can have at build time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pgmc.semantics.domains import get_shape, is_numeric, make_axes
from pgmc.semantics.terms import MAX_EXACT_INTEGER, Saturated, narrow_number
from pgmc_engine.definition import Ref
from pgmc_engine.factors.expressions import Expr, call
from pgmc_engine.factors.formulas import Term
from pgmc_runtime.nodes import Domain, Node, State


class StateValue(NamedTuple):
    """A state of `domain` whose index may be a formula."""

    state_index: Term
    domain: Domain
    is_declared: bool = True  # False for a file's column, where an absent state is not a typo


class ArrayValue(NamedTuple):
    """A vector, a matrix or a higher-rank array.

    Attributes:
        term: Its formula, whose value has `axes` in front.
        is_rounded: Whether its numbers were written in decimal.
        origin: The operation and operands that computed it, from which an entry is derived. A
            constant has one only if an entry may be `Saturated`.
    """

    term: Expr
    axes: tuple[Domain, ...]
    is_rounded: bool = False
    origin: tuple[str, list[Any]] | None = None


class Element(NamedTuple):
    """A scalar node, or an element of a node array. `ref.lag` counts back from t."""

    ref: Ref
    node: Node


class TimeStep(NamedTuple):
    """The step t + `offset`."""

    offset: int


class LoopColumn(NamedTuple):
    """The values of a loop variable: numbers, or indices into `labels`."""

    numbers: NDArray[Any]
    labels: Domain | None = None

    def select_states(self, rows: NDArray[Any]) -> list[State]:
        numbers = map(narrow_number, self.numbers[rows].tolist())
        states = self.labels and self.labels.states
        return [states[int(number)] for number in numbers] if states else [*numbers]


class CsvTable(NamedTuple):
    """The cells of a CSV file, by column."""

    name: str
    header: list[str]
    columns: list[list[str]]
    is_verbatim: bool  # whether every cell is text, even one that looks like a number
    converted: dict[int, LoopColumn]  # a cache, keyed by the identity of a column's cells


class CliqueSet(NamedTuple):
    """`cliques` or `maximal_cliques`."""

    is_maximal: bool


# A whole node array is its `Node`, and a range or a set of states is a `Domain`.
type Scalar = Term | str | StateValue | Element | TimeStep
type Value = Scalar | ArrayValue | CsvTable | CliqueSet | Node | Domain | list[Any]

_DESCRIPTIONS: dict[type, str] = {
    str: "text",
    StateValue: "a state",
    Element: "a node",
    TimeStep: "a time step",
    CsvTable: "the rows of a file",
    CliqueSet: "the graph's cliques",
    Domain: "a set of states",
    list: "a list",
}


class UnrollRequired(Exception):
    """The statement must be lowered once for each assignment of the loop variables `names`."""

    def __init__(self, names: set[str]) -> None:
        self.names = names


def make_loop_column(states: Sequence[State]) -> LoopColumn:
    if isinstance(states, range):
        return LoopColumn(np.arange(states.start, states.stop, states.step))
    if not any(isinstance(state, str) or abs(state) >= MAX_EXACT_INTEGER for state in states):
        return LoopColumn(np.array(states))
    labels: dict[State, int] = {}
    indices = [labels.setdefault(state, len(labels)) for state in states]
    return LoopColumn(np.array(indices), Domain(tuple(labels)))


def make_constant(array: NDArray[Any], is_rounded: bool = False) -> Any:
    """Return `array` as an `ArrayValue`, or as a number if it has no axes."""
    value = ArrayValue(call("index", array), make_axes(array.shape), is_rounded)
    return value if array.ndim else narrow_number(array.item())


def get_term(value: Term | ArrayValue) -> Term:
    return value.term if isinstance(value, ArrayValue | Saturated) else value


def get_axes(value: Value) -> tuple[Domain, ...]:
    return value.axes if isinstance(value, ArrayValue) else ()


def get_constant(value: Term | ArrayValue) -> Any:
    """Return the number or the numpy array of a constant; None if `value` is a formula."""
    if not isinstance(value, ArrayValue):
        return None if isinstance(value, Expr) else value
    op, args = value.term
    is_constant = op == "index" and not any(isinstance(index, Expr) for index in args[1:])
    return np.asarray(args[0][tuple(map(int, args[1:]))]) if is_constant else None


def has_saturated(value: Term | ArrayValue) -> bool:
    """Return whether a constant is `Saturated`, or is an array that may have such an entry."""
    return bool(value.origin) if isinstance(value, ArrayValue) else type(value) is Saturated


def is_text(value: Value) -> bool:
    if isinstance(value, StateValue):
        return value.domain.states is None or not is_numeric(value.domain)
    return isinstance(value, str)


def describe_value(value: Value) -> str:
    """Return a noun phrase for the type of `value`, for a message."""
    if isinstance(value, Node):
        return f"{value.name!r}, which needs an index"
    if isinstance(value, ArrayValue):
        return f"an array of shape {list(get_shape(value.axes))}"
    return _DESCRIPTIONS.get(type(value), "a number")
