"""A factor's formula in ordinary notation, for the comment above it in a generated module."""

from collections.abc import Mapping, Sequence
from textwrap import shorten, wrap
from typing import Any

import numpy as np

from pgmc.emit.layout import LINE_WIDTH
from pgmc.emit.names import escape_comment
from pgmc_engine.definition import CausalIndependence, FactorTemplate, Formula, Ref
from pgmc_engine.factors.distributions import Distribution
from pgmc_engine.factors.expressions import Expr
from pgmc_runtime.nodes import Node, State

_INFIX = {"+", "-", "*", "/", "//", "%", "**", "==", "!=", "<", "<=", ">", ">="}
_MAX_TERMS = 120  # the rest of a longer formula is left to the code below the comment


def format_template(template: FactorTemplate, nodes: Mapping[str, Node]) -> list[str]:
    """Return the lines of a comment with the template's formula; none if it is a table."""
    body, notation = template.body, _Notation(template.scope, nodes)
    if isinstance(body, Formula):
        value = notation.format(body.value)
    elif isinstance(body, Distribution):
        value = f"{type(body).__name__.lower()}({notation.format_all(body)})"
    elif isinstance(body, CausalIndependence):
        value = f"the {body.op} of independent causes"
    else:
        return []
    kind = " energy" * (template.kind == "energy")
    name = f"log {template.name}" if getattr(body, "is_log", False) else template.name + kind
    return wrap(shorten(escape_comment(f"{name} = {value}"), 8 * LINE_WIDTH), LINE_WIDTH - 6)


def _is_state_index(term: Any, states: Sequence[State]) -> bool:
    return isinstance(term, int) and 0 <= term < len(states)


class _Notation:
    def __init__(self, scope: Sequence[Ref], nodes: Mapping[str, Node]) -> None:
        self._scope, self._nodes, self._term_count = scope, nodes, 0

    def format(self, term: Any, is_nested: bool = False) -> str:
        self._term_count += 1
        if self._term_count > _MAX_TERMS:
            return "..."
        if isinstance(term, Ref):
            return self._format_ref(term)
        if isinstance(term, np.ndarray):
            return str(term.tolist()) if term.size <= 12 else "[...]"
        if not isinstance(term, Expr):
            return f"({term})" if is_nested and str(term).startswith("-") else str(term)
        op, args = term
        if op == "state":
            # The formula reads an index, which is the state itself only if they are 0, 1, ...
            name, states = self._format_ref(self._scope[args[0]]), self._get_states(term)
            return name if states == range(len(states)) else f"index({name})"
        states = self._get_states(args[-1]) if op == "index" and len(args) == 2 else ()
        if 0 < len(states) <= _MAX_TERMS and args[0].tolist() == list(states):
            return self._format_ref(self._scope[args[1].args[0]])
        if op in ("loop", "input") or (op == "param" and len(args) == 1):
            return self.format(args[0])
        if op in ("param", "index"):
            return f"{self.format(args[0])}[{self.format_all(args[1:])}]"
        if op == "if":
            text = "{1} if {0} else {2}".format(*(self.format(arg, True) for arg in args))
        elif op in ("==", "!=") and _is_state_index(args[1], states := self._get_states(args[0])):
            text = f"{self._format_ref(self._scope[args[0].args[0]])} {op} {states[args[1]]!r}"
        elif op == "neg":
            text = f"-{self.format(args[0], True)}"
        elif op in _INFIX:
            text = f" {op} ".join(self.format(arg, True) for arg in args)
        else:
            return f"{op}({self.format_all(args)})"
        return f"({text})" if is_nested else text

    def format_all(self, terms: Sequence[Any]) -> str:
        return ", ".join(map(self.format, terms))

    def _get_states(self, term: Any) -> Sequence[State]:
        """Return the node's states if `term` is a state index, or else none."""
        is_state = isinstance(term, Expr) and term.op == "state"
        return self._nodes[self._scope[term.args[0]].node].states if is_state else ()

    def _format_ref(self, ref: Ref) -> str:
        step = [] if ref.step is None else [str(ref.step)]
        step += [] if ref.lag is None else [f"t-{ref.lag}" if ref.lag else "t"]
        indices = [*step, *map(self.format, ref.indices)]
        return f"{ref.node}[{','.join(indices)}]" if indices else ref.node
