"""The state of lowering one statement, and the conversions and operations that depend on it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from math import prod
from typing import Any, Self
from unicodedata import normalize

import numpy as np

from pgmc.semantics import domains, terms, values
from pgmc.semantics.csv_tables import are_numbers, read_array
from pgmc.semantics.domains import format_domain, get_shape, is_numeric, make_axes
from pgmc.semantics.environment import Environment
from pgmc.semantics.errors import SemanticError
from pgmc.semantics.loop_nest import LoopNest, Witness
from pgmc.semantics.terms import fold_lookup, fold_operation, list_reads, make_key, reads_only
from pgmc.semantics.values import ArrayValue, Element, StateValue, Value, describe_value, get_term
from pgmc.syntax import ast
from pgmc_engine.definition import Ref
from pgmc_engine.factors.expressions import ELEMENTWISE, Expr, call
from pgmc_engine.factors.formulas import Term
from pgmc_runtime.nodes import Domain

_BOOLEAN_OPS = frozenset(["==", "!=", "<", "<=", ">", ">=", "not", "any", "all"])


class Context(ABC):
    """What is known inside one statement. Its methods raise `SemanticError` for invalid values.

    Attributes:
        nest: The enclosing `for` and `if` blocks.
        bindings: The value of each loop variable, by identifier.
        generator_names: The loop variables that generators bind.
        scope: The elements that the factor is over.
        input_refs: The inputs that formulas have read.
        reads_open_domain: Whether a formula needed states that only fitting will give.
        reads_block_variable: Whether a formula has read a variable of an enclosing block.
        lookup_cache: State indices of computed numbers, by term and axis.
    """

    def __init__(self, env: Environment, nest: LoopNest | None = None, bindings: Any = ()) -> None:
        self.env, self.errors, self.matcher = env, env.errors, env.matcher
        self.nest = copy(nest) if nest else LoopNest()
        self.bindings: dict[str, Value] = dict(bindings)
        self.generator_names: frozenset[str] = frozenset()
        self.scope: list[Element] = []
        self.input_refs: list[Ref] = []
        self.reads_open_domain = self.reads_block_variable = False
        self.lookup_cache: dict[Hashable, Term] = {}
        self._indices: dict[Hashable, int] = {}  # into `scope`, filled on first use
        self._guards: list[Term] = []

    @abstractmethod
    def lower(self, node: ast.Expression, convert: Callable[[Value], Any] | None = None) -> Any:
        """Return the value of `node`, passed through `convert`. An error is located at `node`."""

    def fork_context(self) -> Self:
        """Return a new context with the same loops and loop variables, and no scope."""
        return type(self)(self.env, self.nest, self.bindings)

    def is_undeclared(self, node: ast.Node) -> bool:
        """Return whether `node` is a name that is neither declared nor a loop variable."""
        name = ast.get_identifier(node)
        return name is not None and name not in self.bindings and name not in self.env.symbols

    @property
    def child_state(self) -> Expr:
        """The state index of the last element of the scope."""
        return call("state", len(self.scope) - 1)

    @contextmanager
    def assume_condition(self, condition: Term) -> Iterator[None]:
        """Within the block, indices need to be valid only where `condition` holds."""
        outer = self._guards
        if isinstance(condition, Expr):
            parts = condition.args if condition.op == "all" else [condition]
            self._guards = [*outer, *(part for part in parts if reads_only(part, "loop", "state"))]
        try:
            yield
        finally:
            self._guards = outer

    def find_witness(self, condition: Term, *requested: Term) -> Witness | None:
        """Return an instance at which `condition` and the assumed conditions hold."""
        witness = None
        for test in [condition, *[call("all", condition, *self._guards)] * bool(self._guards)]:
            states = sorted(list_reads((test, *requested), "state"))
            sizes = [self.scope[index].node.size for index in states]
            test, *others = (terms.renumber_states(term, states) for term in (test, *requested))
            if (witness := self.nest.find_witness(test, sizes, others)) is None:
                break
        return witness

    def format_witness(self, witness: Witness) -> str:
        """Return the end of a message, such as " when i = 3"; empty outside loops."""
        parts = []
        for name, value in self.bindings.items():
            term = value.state_index if isinstance(value, StateValue) else value
            if isinstance(term, Expr) and term.op == "loop" and term.args[0] in witness.loops:
                state: Any = witness.loops[term.args[0]]
                if isinstance(value, StateValue):
                    state = domains.get_state(value.domain, state)
                parts.append(f"{name} = {state!r}")
        return " when " + ", ".join(parts) if parts else ""

    def require_loop_term(self, term: Term, subject: str) -> Term:
        """Return `term`, which may read loop variables only. `subject` names it in the error."""
        if not reads_only(term, "loop"):
            raise SemanticError(f"{subject} cannot depend on a node, an input or a param")
        return term

    def require_constant(self, term: Term, subject: str) -> int | float:
        """Return `term` as a number. Raise `UnrollRequired` if it reads loop variables."""
        if isinstance(term, int | float):
            return term
        raise values.UnrollRequired(list_reads(self.require_loop_term(term, subject), "loop"))

    def require_parent_term(self, term: Term) -> Term:
        """Return `term`, a formula of a `p` that must not read the child."""
        if len(self.scope) - 1 in list_reads(term, "state"):
            raise SemanticError(t"this cannot read the child, {self.scope[-1].node.name!r}")
        return term

    def to_integer(self, value: Value, subject: str) -> int:
        if (number := self.require_constant(self.to_number(value), subject)) % 1:
            raise SemanticError(f"{subject} must be an integer, not {number}")
        return int(number)

    def read_element(self, value: Value) -> Value:
        """Return the state or the value of an `Element`; any other value is unchanged."""
        if not isinstance(value, Element):
            return value
        ref, node, name = *value, value.node.name
        if node.kind == "features":
            hint = t"declare `param w[{name}] = ...;`, and index w with this"
            raise SemanticError(t"{name!r} has features, which can only index a param", hint=hint)
        if node.domain and (index := self._find_in_scope(ref)) is not None:
            return StateValue(call("state", index), node.domain)
        if node.is_input:
            self.input_refs.append(ref)
            term = call("input", ref)
            if node.domain:
                return StateValue(term, node.domain)
            return term if node.width is None else ArrayValue(term, make_axes([node.width]))
        if not node.domain:
            raise SemanticError(t"{name!r} is a {node.kind} node, which no formula can read")
        if not self.scope:
            raise SemanticError(t"{name!r} is a node, but this must be known at build time")
        prefix = "this element of " * (ref != Ref(name))
        advice = "list it as a parent, or in the clique"
        raise SemanticError(t"{prefix}{name!r} is not in the statement's scope", hint=advice)

    def _find_in_scope(self, ref: Ref) -> int | None:
        self._indices = self._indices or {make_key(e.ref): i for i, e in enumerate(self.scope)}
        if (index := self._indices.get(make_key(ref))) is not None:
            return index
        for index, (other, _) in enumerate(self.scope):
            if other._replace(indices=()) == ref._replace(indices=()):
                tests = (fold_operation("!=", *pair) for pair in zip(ref.indices, other.indices))
                if not any(map(self.find_witness, tests)):
                    return index
        return None

    def to_numeric(self, value: Value) -> Term | ArrayValue:
        """Convert `value` to a number or an array of numbers."""
        match value := self.read_element(value):
            case Expr() | int() | float() | ArrayValue():
                return value
            case list():
                return self._stack_items(value)
            case StateValue():
                return self._get_state_number(value)
            case values.CsvTable():
                return self.to_numeric(read_array(value))
            case values.TimeStep():
                hint = "it can only index a node, as in y[t-1]; a numbered step is y[0]"
                raise SemanticError("time cannot be used as a number", hint=hint)
        raise SemanticError(t"expected a number, found {describe_value(value)}")

    def to_number(self, value: Value) -> Term:
        if isinstance(number := self.to_numeric(value), ArrayValue):
            raise SemanticError(t"expected one number, found {describe_value(number)}")
        return number

    def to_boolean(self, value: Value) -> Term:
        """Convert `value` to a term that is 1 or 0."""
        number = self.to_number(value)
        return number if self.is_boolean_term(number) else fold_operation("!=", number, 0)

    def is_boolean_term(self, term: Term) -> bool:
        if isinstance(term, Expr) and term.op == "state":
            return domains.is_binary(self.scope[term.args[0]].node.domain or Domain(()))
        return term.op in _BOOLEAN_OPS if isinstance(term, Expr) else term in (0, 1)

    def _get_state_number(self, value: StateValue) -> Term:
        index, states = value.state_index, value.domain.states
        self.reads_open_domain |= states is None
        if states is None or states == (False, True):
            return index
        if isinstance(states, range):
            scaled = index if states.step == 1 else fold_operation("*", index, states.step)
            return fold_operation("+", scaled, states.start) if states.start else scaled
        if is_numeric(value.domain):
            return fold_lookup(self.matcher.get_numbers(value.domain), index)
        texts = [state for state in states if isinstance(state, str)]
        text = next((text for text in texts if not are_numbers([text])), texts[0])
        if not value.is_declared:
            raise SemanticError(t"this can be {text!r}, which is not a number")
        message = t"this is text, one of {format_domain(value.domain)}, not a number"
        hint = f"compare it with a state: ... == {domains.format_literal(text)}"
        raise SemanticError(message, hint=hint)

    def _stack_items(self, collection: list[Value]) -> ArrayValue:
        items = [self.to_numeric(value) for value in collection]
        if len({get_shape(values.get_axes(item)) for item in items}) > 1:
            raise SemanticError("the items of this list differ in shape")
        axes = (*make_axes([len(items)]), *(values.get_axes(items[0]) if items else ()))
        domains.check_table_size(axes)
        numbers = [*map(values.get_constant, items)]
        if any(number is None for number in numbers):
            return ArrayValue(call("stack", *map(get_term, items)), axes, origin=("stack", items))
        self.errors.count_entries(prod(get_shape(axes)))
        is_rounded = bool(items) and all(isinstance(i, ArrayValue) and i.is_rounded for i in items)
        origin = ("stack", items) if any(map(values.has_saturated, items)) else None
        return ArrayValue(call("index", np.array(numbers, np.float64)), axes, is_rounded, origin)

    def apply_operation(self, op: str, *operands: Value) -> Term | ArrayValue:
        """Apply an elementwise operation. Arrays broadcast along their trailing axes."""
        items = [self.to_numeric(operand) for operand in operands]
        if not (arrays := [item for item in items if isinstance(item, ArrayValue)]):
            return fold_operation(op, *items)  # type: ignore[arg-type]
        shape = get_shape(axes := max((array.axes for array in arrays), key=len))
        for array in arrays:
            if get_shape(array.axes) != shape[-len(array.axes) :]:
                raise SemanticError(f"{describe_value(array)} does not broadcast to {list(shape)}")
        numbers = [*map(values.get_constant, items)]
        if any(number is None for number in numbers):
            return ArrayValue(call(op, *map(get_term, items)), axes, origin=(op, items))
        self.errors.count_entries(prod(shape))
        with np.errstate(all="ignore"):
            result = ELEMENTWISE[op](*(numbers := [np.asarray(n, np.float64) for n in numbers]))
        may_saturate = terms.can_saturate(op, numbers) and terms.is_saturated(result).any()
        origin = (op, items) if may_saturate or any(map(values.has_saturated, items)) else None
        return ArrayValue(call("index", result), axes, origin=origin)

    def compare_equal(self, left: Value, right: Value) -> Term | ArrayValue:
        """Return `left == right`, in which a state compares by its value."""
        left, right = self.read_element(left), self.read_element(right)
        if not isinstance(left, StateValue) and isinstance(right, StateValue | str):
            left, right = right, left
        if isinstance(left, str):
            if not isinstance(right, str | int | float):
                raise SemanticError(t"text cannot be compared with {describe_value(right)}")
            return int(normalize("NFC", left) == normalize("NFC", str(right)))
        if not isinstance(left, StateValue):
            return self.apply_operation("==", left, right)
        index, domain, is_declared = left
        if isinstance(right, StateValue) and domains.have_same_states(domain, right.domain):
            return fold_operation("==", index, right.state_index)
        if domain.states is None or (isinstance(right, StateValue) and not right.domain.states):
            self.reads_open_domain = True
            return call("==", index, 0)
        if isinstance(right, str | int | float):
            if (other := self.matcher.find_index(right, domain)) >= 0:
                return fold_operation("==", index, other)
            if is_declared and (isinstance(right, str) or not is_numeric(domain)):
                hint = domains.suggest_state(right, domain)
                raise SemanticError(t"{right!r} is not a state here", hint=hint)
            return 0
        if isinstance(right, StateValue) and not (is_numeric(domain) and is_numeric(right.domain)):
            mapping = self.matcher.map_indices(right.domain, domain)
            if is_declared and right.is_declared and mapping.max() < 0:
                first, second = format_domain(domain), format_domain(right.domain)
                raise SemanticError(t"these are never equal: {first} and {second} share no state")
            return fold_operation("==", index, fold_lookup(mapping, right.state_index))
        return self.apply_operation("==", left, right)

    def unify_domains(self, options: Sequence[Value]) -> tuple[list[Term], Domain]:
        """Return each option's state index in the union of their domains, and that union."""
        items = []
        for item in options:
            if not isinstance(item, StateValue | str | int | float):
                raise SemanticError(t"text cannot be mixed with {describe_value(item)} here")
            items.append(item if isinstance(item, StateValue) else StateValue(0, Domain((item,))))
        self.reads_open_domain |= any(item.domain.states is None for item in items)
        if self.reads_open_domain:
            return [item.state_index for item in items], Domain(None)
        union = Domain(tuple({state: None for item in items for state in item.domain.states or ()}))
        mappings = [self.matcher.map_indices(item.domain, union) for item in items]
        return [fold_lookup(m, item.state_index) for m, item in zip(mappings, items)], union
