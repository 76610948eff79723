"""Lowers the AST of an expression to a value."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import combinations, product
from math import inf, prod
from typing import Any

import numpy as np

from pgmc.semantics import values
from pgmc.semantics.context import Context
from pgmc.semantics.domains import BOOL
from pgmc.semantics.errors import SemanticError, suggest_name
from pgmc.semantics.indexing import apply_indices
from pgmc.semantics.iteration import expand_generators, list_items
from pgmc.semantics.limits import MAX_LAG, MAX_NESTING, MAX_STATES
from pgmc.semantics.terms import MAX_EXACT_INTEGER, fold_operation, reads_only
from pgmc.semantics.values import ArrayValue, CliqueSet, Element, StateValue, TimeStep, Value
from pgmc.syntax import ast
from pgmc.syntax.tokens import parse_number, unquote_text
from pgmc_engine.factors.expressions import Expr
from pgmc_engine.factors.formulas import Term
from pgmc_runtime.arrays import Floats
from pgmc_runtime.errors import pluralize
from pgmc_runtime.nodes import Domain, Node

_NOISY_FORMS = ["noisy_or", "noisy_max", "noisy_min"]
_DISTRIBUTIONS = [*_NOISY_FORMS, "exactly", "bernoulli", "normal", "poisson", "uniform"]
_MATH_FUNCTIONS = ["exp", "log", "sqrt", "abs", "sigmoid"]
_IDENTITIES = {"sum": 0, "any": 0, "all": 1, "min": inf, "max": -inf}  # of the aggregates
_FUNCTIONS = [*_MATH_FUNCTIONS, *_IDENTITIES, "pairs", "len", "range", "load", *_DISTRIBUTIONS]
_CONSTANTS: dict[str, Value] = {
    "inf": inf,
    "True": True,  # a number, which also matches the text state True
    "False": False,
    "bool": BOOL,
    "cliques": CliqueSet(is_maximal=False),
    "maximal_cliques": CliqueSet(is_maximal=True),
}
_INFINITY_HINT = "infinity is written `inf`"
BUILT_IN_NAMES = frozenset([*_CONSTANTS, *_FUNCTIONS])


class Precomputed(ast.Expression):
    """A value that comes from Python, as a const override, and so has no text."""

    value: Value


class ExpressionLowerer(Context):
    """The context that lowers expressions.

    Attributes:
        is_override: Whether the nodes come from a const override, and not from the spec's text.
    """

    is_override = False
    _depth = 0

    def lower(self, node: ast.Expression, convert: Callable[[Value], Any] | None = None) -> Any:
        self._depth += 1
        try:
            if self._depth > MAX_NESTING:
                raise SemanticError(f"this is nested more than {MAX_NESTING} deep")
            value = self._lower_node(node)
            return convert(value) if convert else value
        except SemanticError as error:
            error.location = error.location or node
            raise
        finally:
            self._depth -= 1

    def _lower_node(self, node: ast.Expression) -> Any:
        match node:
            case ast.Name():
                return self._lower_name(node)
            case ast.Number():
                if abs(number := parse_number(node.text)) == inf:
                    raise SemanticError("this number is too large", hint=_INFINITY_HINT)
                return number
            case ast.Subscript():
                return self._lower_subscript(node)
            case ast.Sum():
                return self._lower_sum(node)
            case ast.Product():
                result, *operands = [self.lower(item, self.to_numeric) for item in node.operands]
                if set(node.operators) == {"*"}:
                    return self.apply_operation("*", result, *operands)
                for op, operand in zip(node.operators, operands):
                    result = self.apply_operation(op, result, operand)
                return result
            case ast.Comparison():
                return self._lower_comparison(node)
            case ast.Call():
                return self._lower_call(node)
            case ast.Unary(operator="not"):
                return fold_operation("not", self.lower(node.operand, self.to_boolean))
            case ast.Unary():
                value: Value = self.lower(node.operand, self.to_numeric)
                return self.apply_operation("neg", value) if node.operator == "-" else value
            case ast.String():
                return unquote_text(node.text)
            case ast.NumberList():
                return values.make_constant(parse_numbers([node]), is_rounded=True)
            case ast.Collection() | ast.Generator():
                items = node.items if isinstance(node, ast.Collection) else [node]
                return [value for value, _ in expand_generators(self, items, self.lower)]
            case ast.Range():
                first, last = self._lower_bounds([node.first, node.last])
                return _make_range(first, last + 1)
            case ast.Membership():
                test = self._lower_membership(node)
                return fold_operation("not", test) if node.is_negated else test
            case ast.Logical():
                return self._lower_logical(node)
            case ast.Conditional():
                return self._lower_conditional(node)
            case Precomputed():
                return node.value
            case ast.KeyedTable():
                hint = "declare it with its axes, as in `const cost[a] = {...};`, and use its name"
                raise SemanticError("keyed rows cannot be part of an expression", hint=hint)
            case ast.Cause():
                raise SemanticError("`cause: strength` belongs in noisy_or, noisy_max or noisy_min")
        raise SemanticError("'...' can only stand for a whole table, param or domain")

    def _lower_name(self, node: ast.Name) -> Value:
        if (name := node.identifier) in self.bindings:
            self.reads_block_variable |= name not in self.generator_names
            return self.bindings[name]
        if symbol := self.env.symbols.find_symbol(name):
            value = self.env.evaluate_symbol(symbol)
            if isinstance(value, ArrayValue) and value.term.op == "index":
                self.reads_open_domain |= any(axis.states is None for axis in value.axes)
            return value
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if name in _FUNCTIONS:
            raise SemanticError(f"{name!r} cannot stand alone here")
        raise self.env.make_undeclared_error(node, self.bindings, self.scope)

    def _lower_bounds(self, nodes: ast.Expressions) -> list[int]:
        return [self.lower(node, lambda v: self.to_integer(v, "a range's end")) for node in nodes]

    def _lower_subscript(self, node: ast.Subscript) -> Value:
        base, name = self.lower(node.base), ast.get_identifier(node.base) or "this"
        axes = base.axes if isinstance(base, ArrayValue | Node) else ()
        indices = [self._lower_index(index, axes) for index in node.indices]
        if not any(isinstance(index, ast.Range) for index in node.indices):
            return apply_indices(self, base, indices, name)
        options = [list_items(self, i) if isinstance(i, Domain) else [i] for i in indices]
        self.errors.count_steps(prod(map(len, options)))
        return [apply_indices(self, base, option, name) for option in product(*options)]

    def _lower_index(self, node: ast.Expression, axes: Sequence[Domain]) -> Any:
        """Lower an index, which may be a state without quotes."""
        if isinstance(node, ast.Name) and self.is_undeclared(node):
            labeled = (axis for axis in axes if not isinstance(axis.states, range))
            if any(self.matcher.find_index(node.spelling, axis) >= 0 for axis in labeled):
                return node.spelling
        return self.lower(node)

    def _lower_sum(self, node: ast.Sum) -> Value:
        def to_addend(value: Value) -> Value:
            return value if isinstance(value, TimeStep) else self.to_numeric(value)

        ops, parts = ("+", *node.operators), [self.lower(n, to_addend) for n in node.operands]
        steps = [index for index, part in enumerate(parts) if isinstance(part, TimeStep)]
        if is_temporal := len(steps) == 1 and ops[steps[0]] == "+":
            parts[steps[0]] = parts[steps[0]].offset
        if ops == ("+", "-"):
            total = self.apply_operation("-", *parts)
        else:
            parts = [p if s == "+" else self.apply_operation("neg", p) for s, p in zip(ops, parts)]
            total = self.apply_operation("+", *parts)
        if not is_temporal:
            return total
        if abs(offset := self.to_integer(total, "a lag")) > MAX_LAG:
            raise SemanticError(f"a lag can be at most {MAX_LAG:,} steps")
        return TimeStep(offset)

    def _lower_comparison(self, node: ast.Comparison) -> Value:
        sides, tests = [self.lower(operand, self.read_element) for operand in node.operands], []
        for op, *pair in zip(node.operators, sides, sides[1:]):
            is_equality = op in ("==", "!=")
            test = self.compare_equal(*pair) if is_equality else self.apply_operation(op, *pair)
            tests.append(self.apply_operation("not", test) if op == "!=" else test)
        return tests[0] if len(tests) == 1 else self.apply_operation("all", *tests)

    def _lower_membership(self, node: ast.Membership) -> Term:
        item, options = self.lower(node.element, self.read_element), node.collection
        if isinstance(options, ast.Range):
            first, last = (self.lower(n, self.to_number) for n in (options.first, options.last))
            number = self.to_number(item)
            is_integer = fold_operation("==", fold_operation("%", number, 1), 0)
            bounds = fold_operation(">=", number, first), fold_operation("<=", number, last)
            return fold_operation("all", *bounds, is_integer)
        items = self.lower(options, lambda value: list_items(self, value))
        if any(isinstance(option, Element) for option in items):
            raise SemanticError("`in` tests a value against states, not against nodes")
        matches = [self.to_number(self.compare_equal(item, option)) for option in items]
        return fold_operation("any", 0, *matches)

    def _lower_logical(self, node: ast.Logical) -> Value:
        is_or, terms = node.operators[0] == "or", list[Term]()
        with ExitStack() as guards:
            for operand in node.operands:
                term = self.lower(operand, self.to_number)
                short_circuits = not isinstance(term, Expr) and bool(term) == is_or
                if isinstance(term, Expr) or short_circuits or operand is node.operands[-1]:
                    terms.append(term)
                if short_circuits:
                    break
                if len(terms) < MAX_NESTING:
                    condition = fold_operation("not", term) if is_or else term
                    guards.enter_context(self.assume_condition(condition))
        if len(terms) > 1 and all(map(self.is_boolean_term, terms)):
            return fold_operation("any" if is_or else "all", *terms)
        result = terms.pop()  # as in Python, the result is the last operand that is evaluated
        for term in reversed(terms):
            result = fold_operation("if", term, *((term, result) if is_or else (result, 0)))
        return result

    def _lower_conditional(self, node: ast.Conditional) -> Value:
        if not isinstance(condition := self.lower(node.condition, self.to_boolean), Expr):
            return self.lower(node.then if condition else node.otherwise)  # type: ignore[no-any-return]
        with self.assume_condition(condition):
            branches = [self.lower(node.then, self.read_element)]
        with self.assume_condition(fold_operation("not", condition)):
            branches.append(self.lower(node.otherwise, self.read_element))
        if not any(map(values.is_text, branches)):
            return self.apply_operation("if", condition, *branches)
        indices, domain = self.unify_domains(branches)
        return StateValue(fold_operation("if", condition, *indices), domain)

    def _lower_call(self, node: ast.Call) -> Value:
        name, arguments = node.function.identifier, node.arguments
        if name in _MATH_FUNCTIONS:
            return self.apply_operation(name, self.lower(get_arguments(node)[0], self.to_numeric))
        if name in _IDENTITIES:
            return self._lower_aggregate(name, arguments)
        if name == "load":
            is_verbatim = [*map(ast.get_identifier, arguments[1:])] == ["text"]
            if len(arguments) != 1 + is_verbatim:
                raise SemanticError("load takes the name of a file", hint='write load("name.csv")')
            return self.load_file(arguments[0], is_verbatim)
        if name == "range":
            bounds = get_arguments(node, min(max(len(arguments), 1), 3))
            return _make_range(*self._lower_bounds(bounds))
        if name in ("len", "pairs"):
            value = self.lower(get_arguments(node)[0])
            if name == "len" and isinstance(value, ArrayValue | Domain | Node):
                axis = value if isinstance(value, Domain) else [*value.axes, Domain(None)][0]
                if axis.states is not None:
                    return axis.size
            items = list_items(self, value)
            self.errors.count_steps(0 if name == "len" else len(items) ** 2 // 2)
            return len(items) if name == "len" else [*map(list, combinations(items, 2))]
        if name in _DISTRIBUTIONS:
            message = f"{name}(...) can only be the whole right side of a `p`"
            raise SemanticError(message, node.function)
        similar = [other for other in _FUNCTIONS if other[0] == name[:1].lower()]
        hint = suggest_name(name, similar) or "choose from: " + ", ".join(_FUNCTIONS)
        raise SemanticError(t"there is no function {name!r}", node.function, hint)

    def _lower_aggregate(self, name: str, arguments: ast.Expressions) -> Value:
        convert = self.to_boolean if name in ("any", "all") else self.to_numeric
        identity = _IDENTITIES[name]
        if len(arguments) == 1 and not isinstance(arguments[0], ast.Generator):
            items = self.lower(arguments[0], lambda v: [*map(convert, list_items(self, v))])
        else:
            pairs = expand_generators(self, arguments, lambda n: self.lower(n, convert), True)
            items = [x if m == 1 else self.apply_operation("if", m, x, identity) for x, m in pairs]
        if not items and name in ("min", "max"):
            raise SemanticError(f"{name} of an empty collection has no value")
        return self.apply_operation("+" if name == "sum" else name, *(items or [identity]))

    def load_file(self, node: ast.Expression, is_verbatim: bool) -> Value:
        """Return the content of the file that `node` names; as text cells if `is_verbatim`."""

        def read_file(name: Value) -> Value:
            if isinstance(name, StateValue) and reads_only(name.state_index, "loop"):
                self.require_constant(name.state_index, "a file's name")
            if not isinstance(name, str):
                raise SemanticError("a file's name goes in quotes")
            if not self.is_override:
                self.env.files.spans[name, self.errors.get_span(node)] = None
            return self.env.files.load_file(name, is_verbatim)

        return self.lower(node, read_file)  # type: ignore[no-any-return]


def get_arguments(node: ast.Call, count: int = 1, hint: str = "") -> ast.Expressions:
    """Return the arguments of a call; raise `SemanticError` unless there are `count`."""
    if len(node.arguments) != count:
        name, expected = node.function.identifier, pluralize(count, "argument")
        raise SemanticError(f"{name} takes {expected}, not {len(node.arguments)}", hint=hint)
    return node.arguments


def join_numbers(nodes: Sequence[ast.NumberList]) -> str:
    """Return the numbers of all `nodes`, separated by commas."""
    return "".join("".join([node.text for node in nodes]).split()).replace("][", ",")[1:-1]


def parse_numbers(nodes: Sequence[ast.NumberList]) -> Floats:
    """Return the numbers of all `nodes` as one flat array."""
    if np.isinf(numbers := np.fromstring(join_numbers(nodes), sep=",")).any():
        raise SemanticError("a number here is too large", hint=_INFINITY_HINT)
    return numbers


def _make_range(*bounds: int) -> Domain:
    if bounds[2:] == (0,):
        raise SemanticError("a range's step cannot be 0")
    if max(map(abs, bounds)) >= MAX_EXACT_INTEGER or len(range(*bounds)) > MAX_STATES:
        raise SemanticError(f"a range can have at most {MAX_STATES:,} values")
    return Domain(range(*bounds))
