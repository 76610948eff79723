"""Compares and formats domains, and matches values with their states."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmc.ir import MAX_AXES, MAX_TABLE_SIZE
from pgmc.ir.naming import quote_text
from pgmc.semantics.errors import SemanticError, suggest_name
from pgmc.semantics.resolver import check_identifier
from pgmc.syntax import ast
from pgmc.syntax.tokens import parse_number, unquote_text
from pgmc_runtime.errors import format_list, truncate
from pgmc_runtime.nodes import Domain, State
from pgmc_runtime.states import StateEncoder

type Axes = tuple[Domain, ...]

BOOL = Domain((False, True))


def make_axes(shape: Sequence[int]) -> Axes:
    return tuple(Domain(range(size)) for size in shape)


def get_shape(axes: Sequence[Domain]) -> tuple[int, ...]:
    return tuple(axis.size for axis in axes)


def get_state(domain: Domain, index: float) -> State:
    return (domain.states or ())[int(index)]


def check_table_size(axes: Sequence[Domain], hint: str = "") -> None:
    """Raise `SemanticError` if a dense table over `axes` has too many entries or axes."""
    size = 1
    for axis in axes:
        size = min(size * max(axis.size, 1), MAX_TABLE_SIZE + 1)
    if size > MAX_TABLE_SIZE:
        raise SemanticError(f"this table has more than {MAX_TABLE_SIZE:,} entries", hint=hint)
    if len(axes) > MAX_AXES:
        raise SemanticError(f"this table has more than {MAX_AXES} axes", hint=hint)


def have_same_states(left: Domain, right: Domain) -> bool:
    """Return whether the states and their order agree. Open domains are compared by name."""
    if left.states is None or right.states is None:
        return left.states is right.states and left.name == right.name
    if left.size != right.size or is_boolean(left) != is_boolean(right):
        return False
    first, second = left.states, right.states
    return first is second or first == second or tuple(first) == tuple(second)


def is_boolean(domain: Domain) -> bool:
    return bool(domain.states and isinstance(domain.states[0], bool))


def is_numeric(domain: Domain) -> bool:
    states = domain.states or ()
    return isinstance(states, range) or not any(isinstance(state, str) for state in states)


def is_binary(domain: Domain) -> bool:
    """Return whether the states are 0 and 1, or False and True."""
    return domain.size == 2 and set(domain.states or ()) == {0, 1}


def parse_state(text: str, location: ast.Node) -> State:
    """Return the state that the text of an `ast.State`, or a key of an `ast.Row`, stands for."""
    if text[0] not in "+-.0123456789":
        check_identifier(text, location)
        return unquote_text(text)
    if abs(value := parse_number(text)) == np.inf:
        raise SemanticError("this number is too large", location)
    return value


class StateMatcher:
    """Matches values with states by the rules of evidence, except that no `else` state applies."""

    def __init__(self) -> None:
        # The keys are identities, so each entry also keeps its states alive.
        self._encoders: dict[int, tuple[object, StateEncoder]] = {}
        self._arrays: dict[object, tuple[object, NDArray[Any]]] = {}

    def find_index(self, value: State, domain: Domain) -> int:
        """Return the index of the state that `value` matches, or -1."""
        states = domain.states or ()
        if isinstance(states, range):  # an encoder would list up to MAX_STATES numbers
            with suppress(ValueError, OverflowError):
                number = float(value) if isinstance(value, str) else value
                return states.index(int(number)) if number == int(number) else -1
            return -1
        if len(states) <= 32 and value in states:  # faster than building an encoder
            return states.index(value)
        if id(states) not in self._encoders:
            self._encoders[id(states)] = states, StateEncoder(Domain(states))
        return max(self._encoders[id(states)][1][value], -1)

    def map_indices(self, source: Domain, target: Domain) -> NDArray[Any]:
        """Return the index in `target`, or -1, of each state of `source`."""
        if (key := (id(source.states), id(target.states))) not in self._arrays:
            indices = [self.find_index(state, target) for state in source.states or ()]
            self._arrays[key] = (source, target), np.array(indices, np.int64)
        return self._arrays[key][1]

    def get_numbers(self, domain: Domain) -> NDArray[Any]:
        """Return the states of a numeric domain, as the same array on every call."""
        if id(domain.states) not in self._arrays:
            self._arrays[id(domain.states)] = domain, np.array(domain.states, np.float64)
        return self._arrays[id(domain.states)][1]


def format_literal(state: State) -> str:
    """Return a state as a formula writes it."""
    return truncate(quote_text(state) if isinstance(state, str) else str(state))


def suggest_state(value: State, domain: Domain) -> str:
    """Return a hint for a `value` that is no state of `domain`."""
    is_text = isinstance(value, str) and not is_numeric(domain)
    suggestion = suggest_name(value, domain.states or ()) if is_text else ""
    return suggestion or f"choose from {format_domain(domain)}"


def format_domain(domain: Domain) -> str:
    states = domain.states
    if states is None:
        return f"the states of {domain.name}"
    if isinstance(states, range) and states.step == 1 and len(states) > 2:
        return f"{states[0]}..{states[-1]}"
    return "{" + format_list(states[:9], 9) + ", ..." * (len(states) > 9) + "}"
