"""Evaluates declarations. Each is evaluated on first use, so their order does not matter."""

from collections.abc import Mapping, Sequence
from typing import Any
from unicodedata import normalize

import numpy as np

from pgmc.ir import MAX_AXES
from pgmc.semantics import values
from pgmc.semantics.context import Context
from pgmc.semantics.csv_tables import are_numbers, read_array, read_domain_states
from pgmc.semantics.domains import BOOL, Axes, get_shape, parse_state
from pgmc.semantics.environment import Environment
from pgmc.semantics.errors import AlreadyReported, DiagnosticCollector, SemanticError, suggest_name
from pgmc.semantics.expressions import BUILT_IN_NAMES, ExpressionLowerer, Precomputed
from pgmc.semantics.iteration import list_items
from pgmc.semantics.limits import MAX_INSTANCES, MAX_STATES
from pgmc.semantics.resolver import NODE_TYPES, NameUse, Symbol, SymbolTable
from pgmc.semantics.tables import read_declared_array, read_vocabulary
from pgmc.semantics.terms import list_free_variables
from pgmc.semantics.values import ArrayValue, CsvTable, Element, TimeStep, Value
from pgmc.syntax import ast
from pgmc.syntax.parser import parse_value
from pgmc_engine.definition import Ref
from pgmc_engine.factors.expressions import Expr, call
from pgmc_runtime.errors import format_list
from pgmc_runtime.nodes import Domain, Node, Param, State

type Overrides = Mapping[str, object]
type States = Mapping[str, Sequence[State]]  # that close open domains, by name

_IN_PROGRESS = sentinel("_IN_PROGRESS")


class DeclarationEvaluator(Environment):
    """The environment that evaluates the declarations of a spec.

    Attributes:
        overrides: The const overrides; once evaluated, in a form that can be passed again.
    """

    def __init__(
        self, symbols: SymbolTable, errors: DiagnosticCollector, const: Overrides, states: States
    ) -> None:
        super().__init__(symbols, errors)
        self.overrides = {normalize("NFC", str(name)): value for name, value in const.items()}
        self._fitted_states = states
        self._values: dict[Symbol, Any] = {}  # None after an error

    def evaluate_declarations(self) -> None:
        """Evaluate every declaration, and leave `nodes` in source order."""
        declared, errors = self.symbols.declared, self.errors
        consts = [s.name.identifier for s in declared if s.kind is ast.ConstDeclaration]
        for name in self.overrides.keys() - consts - self.symbols.unparsed_names:
            hint = f"its consts are: {format_list(consts)}" if consts else "it has no consts"
            message = t"{errors.source.name} has no const {name!r}"
            errors.add_error(message, None, suggest_name(name, consts) or hint)
        element_count, locations = 0, {}
        for symbol in declared:
            with errors.catch_errors(symbol.name):
                self.evaluate_symbol(symbol)
                if symbol.kind is ast.NodeDeclaration:
                    locations[symbol.name.spelling] = symbol.name
                    element_count += self.nodes[symbol.name.spelling].element_count
                if element_count > MAX_INSTANCES:
                    errors.abort_compilation(f"the nodes have more than {MAX_INSTANCES:,} elements")
        self.nodes = {name: self.nodes[name] for name in locations}
        for name in (name for name in locations if name.endswith("]")):
            if (node := self.nodes.get(name.partition("[")[0])) and (node.axes or node.is_temporal):
                message = t"{name!r} would be mistaken for an element of {node.name!r}"
                errors.add_error(message, locations[name])

    def check_names(self) -> None:
        """Report undeclared names that evaluation skipped, and a spec that declares no nodes."""
        arrays = [value for value in self._values.values() if isinstance(value, ArrayValue | Node)]
        axes = {id(axis.states): axis for array in arrays for axis in array.axes}.values()
        has_invalid = None in self._values.values()  # such an array may have had any state
        groups: dict[tuple[int, str], list[NameUse]] = {}
        for use in self.symbols.uses:
            name, statement = use.name.identifier, use.statement
            if use.symbol or name in BUILT_IN_NAMES or isinstance(statement, ast.Declaration):
                continue
            matches = (self.matcher.find_index(use.name.spelling, axis) >= 0 for axis in axes)
            if not (use.is_index and (has_invalid or any(matches))):  # a state without quotes
                groups.setdefault((statement.start, name), []).append(use)
        for uses in groups.values():
            if not any(self.errors.has_error_at(use.name) for use in uses):
                with self.errors.catch_errors(uses[0].name):
                    raise self.make_undeclared_error(uses[0].name, sorted(uses[0].loop_scope))
        if not self.errors.diagnostics and all(node.is_input for node in self.nodes.values()):
            message = t"{self.errors.source.name} declares no nodes"
            self.errors.add_error(message, None, "start with `node a, b;`")

    def evaluate_symbol(self, symbol: Symbol) -> Value:
        if symbol not in self._values:
            self._values[symbol], value = _IN_PROGRESS, None
            with self.errors.catch_errors(symbol.name):
                value = self._evaluate_declaration(symbol)
            self._values[symbol] = value
        if self._values[symbol] is _IN_PROGRESS:
            raise SemanticError(t"{symbol.name.identifier!r} is defined in terms of itself")
        if self._values[symbol] is None:
            raise AlreadyReported
        return self._values[symbol]  # type: ignore[no-any-return]

    def _evaluate_declaration(self, symbol: Symbol) -> Any:
        match symbol.declaration, symbol.value:
            case ast.NodeDeclaration(is_input=is_input), _:
                node = self._evaluate_node(symbol, is_input)
                self.nodes[node.name] = node
                return node if symbol.axes else Element(Ref(node.name), node)
            case ast.DomainDeclaration(), ast.Domain() as states:
                domain = self._evaluate_states(symbol, states)
                # An alias of an open domain keeps the name by which that is fitted.
                is_alias = isinstance(states.states, ast.Name) and domain.name in self.domain_spans
                return domain if is_alias else domain._replace(name=symbol.name.spelling)
            case ast.ConstDeclaration(), ast.Expression() as value:
                return self._evaluate_const(symbol, value)
            case ast.ParamDeclaration(is_fixed=is_fixed), ast.Expression() as value:
                return self._evaluate_param(symbol, value, is_fixed)
        return TimeStep(0)

    def _evaluate_node(self, symbol: Symbol, is_input: bool) -> Node:
        name, time, declared = symbol.name.spelling, self.symbols.time, symbol.value
        times = [n for n in symbol.axes if time and ast.is_name(n, time.name.identifier)]
        if times and times[-1] is not symbol.axes[0]:
            raise SemanticError("the time variable can only be the first index", times[-1])
        axes = self._evaluate_axes(symbol.axes[len(times) :])
        for location, axis in zip(symbol.axes[len(times) :], axes):
            if axis.states is None or axis.name in self._fitted_states:
                raise SemanticError("a node array cannot be over an open domain", location)
        node = Node(name, Domain(range(2)), axes=axes, is_temporal=bool(times), is_input=is_input)
        if not isinstance(declared, ast.Domain):
            return node
        kind: Any = self.symbols.find_node_type(declared.states)
        if not kind:
            return node._replace(domain=self._evaluate_states(symbol, declared))
        sizes = ast.split_subscript(declared.states)[1]
        if len(sizes) > (kind == "real") or declared.fallback:
            raise SemanticError("expected `real`, `real[k]`, `count` or `features`", declared)
        if kind != "features":
            width = self._evaluate_axis(sizes[0]).size if sizes else None
            return node._replace(domain=None, kind=kind, width=width)
        if not is_input or axes:
            hint = "write `input f : features;`"
            raise SemanticError("only a single input can have features", declared, hint)
        parts = [self._fitted_states[name]] if name in self._fitted_states else []
        for other in self.symbols.values.values():
            is_weight = other.axes and ast.is_name(other.axes[0], symbol.name.identifier)
            is_param = other.kind is ast.ParamDeclaration
            if is_weight and is_param and other.value and not isinstance(other.value, ast.Open):
                parts.append(read_vocabulary(ExpressionLowerer(self), other.value))
        vocabulary = tuple({word: None for part in parts for word in part}) if parts else None
        return node._replace(domain=Domain(vocabulary, name), kind=kind)

    def _evaluate_states(self, symbol: Symbol, declared: ast.Domain) -> Domain:
        name, node = symbol.name.spelling, declared.states
        fallback = parse_state(other.text, other) if (other := declared.fallback) else None
        match node:
            case ast.Open():
                if name in self.domain_spans:
                    raise SemanticError(t"a domain and a node {name!r} cannot both be open", node)
                end = (symbol.declarator or symbol.name).end
                location = declared if declared.end == end else ast.Node(end, end)
                self.domain_spans[name] = self.errors.get_span(location)
                if name not in self._fitted_states:
                    return Domain(None, name, fallback)
                domain = Domain(_compact_states(self._fitted_states[name]), name)
            case ast.StateSet():
                domain = _make_domain([parse_state(n.text, n) for n in node.states], node.states)
            case ast.Collection() if any(map(ExpressionLowerer(self).is_undeclared, node.items)):
                if [*map(ast.get_identifier, node.items)] != ["False", "True"]:
                    raise SemanticError("states are listed in braces, as in {low, high}", node)
                domain = BOOL
            case _:
                domain = self._evaluate_axis(node, name)
        if fallback is None:
            return domain
        if domain.states is None:
            message = "an open domain's `else` state goes where it is declared"
            raise SemanticError(message, declared.fallback)
        index = self.matcher.find_index(fallback, domain)
        states = domain.states if index >= 0 else (*domain.states, fallback)
        return Domain(states, domain.name if isinstance(node, ast.Open) else None, states[index])

    def _evaluate_axes(self, nodes: ast.Expressions) -> Axes:
        if len(nodes) > MAX_AXES:
            raise SemanticError(f"an array can have at most {MAX_AXES} axes")
        return tuple(map(self._evaluate_axis, nodes))

    def _evaluate_axis(self, node: ast.Expression, column: str = "") -> Domain:
        """Return the domain of a size, a range, a list, a domain, a node, or a file's `column`."""

        def to_domain(value: Value) -> Domain:
            if isinstance(owner := value.node if isinstance(value, Element) else value, Node):
                if owner.domain is None:
                    raise SemanticError(t"{owner.name!r} is {owner.kind}, so it has no states")
                return owner.domain
            if isinstance(value, int | float | Expr):
                if not 0 < (size := context.to_integer(value, "a size")) <= MAX_STATES:
                    raise SemanticError(t"a size must be from 1 to {MAX_STATES:,}, not {size:,}")
                return Domain(range(size))
            domain = value if isinstance(value, Domain) else _list_states(context, value, column)
            if domain.states is not None and not domain.size:
                raise SemanticError("this has no states")
            return domain

        context = ExpressionLowerer(self)
        if isinstance(node, ast.Name) and node.identifier in self.symbols.domains:
            return to_domain(self.evaluate_symbol(self.symbols.domains[node.identifier]))
        if isinstance(node, ast.Name) and context.is_undeclared(node) and node.identifier != "bool":
            raise self.make_undeclared_error(node, [*NODE_TYPES, "bool"])
        return context.lower(node, to_domain)  # type: ignore[no-any-return]

    def _evaluate_const(self, symbol: Symbol, node: ast.Expression) -> Any:
        self.const_spans[name := symbol.name.identifier] = self.errors.get_span(node)
        context = ExpressionLowerer(self)
        context.is_override = name in self.overrides
        if not context.is_override:
            return self._read_const(context, symbol, node)
        try:
            override = _parse_override(context, self.overrides[name], node)
            value = self._read_const(context, symbol, override)
        except SemanticError as error:
            message = f"in the value given for {name}: {error.message}"
            raise SemanticError(message, hint=error.hint) from None
        self.overrides[name] = _to_python(context, value)
        return value

    def _read_const(self, context: ExpressionLowerer, symbol: Symbol, node: ast.Expression) -> Any:
        def to_constant(value: Value) -> Value:
            if isinstance(value, CsvTable) and all(map(are_numbers, value.columns)):
                value = value if value.is_verbatim else read_array(value)
            if isinstance(value, list) and _find_shape(value):
                value = context.to_numeric(value)
            if isinstance(value, ArrayValue | Expr) and list_free_variables(values.get_term(value)):
                raise SemanticError("a const cannot depend on a param or an input")
            if isinstance(value, TimeStep) or context.reads_open_domain:
                description = values.describe_value(value)
                raise SemanticError(t"a const cannot be {description} that is not yet known")
            return value

        if isinstance(node, ast.Open):
            raise SemanticError("a const needs a value", node, "make it a `param` to leave it open")
        if not (axes := self._evaluate_axes(symbol.axes)):
            return context.lower(node, to_constant)
        array = read_declared_array(context, node, axes, symbol)
        return array or ArrayValue(call("index", np.zeros([1] * len(axes))), axes)

    def _evaluate_param(self, symbol: Symbol, node: ast.Expression, is_fixed: bool) -> Value:
        name, axes = symbol.name.spelling, self._evaluate_axes(symbol.axes)
        context = ExpressionLowerer(self)
        for axis, location in zip(axes[1:], symbol.axes[1:]):
            if self.is_vocabulary(axis):
                raise SemanticError("features must be a param's first axis", location)
        if not axes and not isinstance(node, ast.Open | ast.KeyedTable):
            axes = values.get_axes(context.lower(node, context.to_numeric))
        array = not isinstance(node, ast.Open) and read_declared_array(context, node, axes, symbol)
        self.params[name] = Param(name, array.term.args[0] if array else None, axes, fixed=is_fixed)
        self.param_name_counts[name], self.value_spans[name] = 1, self.errors.get_span(node)
        return ArrayValue(call("param", name), axes) if axes else call("param", name)


def _list_states(context: ExpressionLowerer, value: Value, column: str) -> Domain:
    if isinstance(value, CsvTable):
        return _make_domain(read_domain_states(value, column))
    states = list_items(context, value)
    if not all(isinstance(state, str | int | float) and state == state for state in states):
        raise SemanticError("a state is a name, text or a number")
    return _make_domain([int(state) if isinstance(state, bool) else state for state in states])


def _make_domain(states: Sequence[State], locations: Sequence[ast.Node] = ()) -> Domain:
    """Return the domain of `states`, which must differ both as values and as text."""
    if len(set(states)) < len(states) or len({*map(str, states)}) < len(states):
        earlier: set[State] = set()
        for index, state in enumerate(states):
            if state in earlier or str(state) in earlier:
                location = locations[index] if locations else None
                raise SemanticError(t"the state {state!r} is listed twice", location)
            earlier |= {state, str(state)}
    return Domain(_compact_states(states))


def _compact_states(states: Sequence[State]) -> Sequence[State]:
    """Return a range for consecutive integers, so that state indices can be computed."""
    if len(states) and all(type(state) is int for state in states):
        run = range(int(states[0]), int(states[0]) + len(states))
        if abs(run.start) < 2**52 and list(run) == list(states):
            return run
    return tuple(states)


def _find_shape(value: Value) -> tuple[int, ...] | None:
    """Return the shape of a number, or of nested lists that make an array; otherwise None."""
    if isinstance(value, list):
        shape = _find_shape(value[0]) if value else None
        if shape is None or any(_find_shape(item) != shape for item in value[1:]):
            return None
        return (len(value), *shape)
    is_numeric = isinstance(value, ArrayValue | int | float | Expr)
    return get_shape(values.get_axes(value)) if is_numeric else None


def _parse_override(context: Context, value: Any, default: ast.Node, is_item: bool = False) -> Any:
    """Return the expression for an override: text from the command line, or a Python value."""
    span = default.start, default.end
    if isinstance(value, str):
        if is_item or (isinstance(default, ast.String) and not value.startswith(('"', "'"))):
            return Precomputed(*span, value)
        node = parse_value(value)
        is_builtin = ast.get_identifier(node) in ("True", "False", "inf")
        if node is None or (context.is_undeclared(node) and not is_builtin):
            raise SemanticError(t"{value!r} is not a number, a list or quoted text")
        return node
    if isinstance(value, list | tuple) and any(isinstance(x, list | tuple | str) for x in value):
        items = tuple(_parse_override(context, item, default, is_item=True) for item in value)
        return ast.Collection(*span, "[", items)
    if (array := np.asarray(value)).dtype.kind not in "biuf" or np.isnan(array).any():
        raise SemanticError(t"{value!r} is not a number, an array of numbers or text")
    return Precomputed(*span, values.make_constant(array.astype(np.float64)))


def _to_python(context: ExpressionLowerer, value: Value) -> object:
    """Return a const's value in a form that can be passed as an override."""
    if isinstance(value, ArrayValue | str | int | float):
        return value if isinstance(value, str) else values.get_constant(value)
    return [_to_python(context, item) for item in list_items(context, value)]
