"""Prints a formula's expression tree as the body of a numpy function."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from pgmc.emit.layout import format_items
from pgmc.emit.names import Identifiers
from pgmc_engine.definition import Ref
from pgmc_engine.factors.expressions import Expr
from pgmc_engine.factors.formulas import Frame, walk_operations
from pgmc_runtime.nodes import Param

_MAX_TEXT_LENGTH = 72  # a longer subexpression gets a statement of its own
_MIN_SHARED_LENGTH = 16  # so does one of this length that occurs several times
_ARGUMENT_ORDER = ("state", "input", "loop", "param", "constant")
_COMPARISON, _OR, _AND, _SUM, _PRODUCT, _UNARY, _ATOM = range(7)  # Python's precedences
_INFIX = {"+": _SUM, "-": _SUM, "*": _PRODUCT, "/": _PRODUCT, "//": _PRODUCT, "%": _PRODUCT}
_FUNCTIONS = {"**": "np.float_power", "sigmoid": "sigmoid", "log_sigmoid": "log_sigmoid"}
_FUNCTIONS |= {op: f"np.{op}" for op in ("abs", "exp", "log", "sqrt", "expm1", "logaddexp")}
_FUNCTIONS |= {"if": "np.where", "not": "np.logical_not"}


class _Type(IntEnum):
    BOOL, INT, FLOAT = range(3)


class _Text(NamedTuple):
    source: str
    type: _Type
    precedence: int = _ATOM
    bound: int | None = None  # if it is a valid index, a number that it stays below


class Argument(NamedTuple):
    """What a printed function takes: an op of the runtime's `Expression`, or a constant array."""

    op: str
    key: Any


class PrintedFormula(NamedTuple):
    arguments: dict[str, Argument]  # by identifier
    statements: list[str]
    result: str
    kernels: set[str]  # the functions that it calls, besides numpy's


class Scope(NamedTuple):
    """The entries that a formula's `state(k)` refers to."""

    names: Sequence[str] = ()
    sizes: Sequence[int | None] = ()  # None for an input, whose state index arrives as a float


def print_formula(term: Any, scope: Scope, params: Mapping[str, Param]) -> PrintedFormula:
    """Return code that gives the value of `Expr.evaluate` for `term`."""
    printer = _Printer(scope, params, Counter(map(id, walk_operations(term))))
    result = printer.print(term).source

    def get_position(item: tuple[str, Argument]) -> tuple[int, int]:
        op, key = item[1]
        return _ARGUMENT_ORDER.index(op), key if op == "state" else 0

    arguments = dict(sorted(printer.arguments.items(), key=get_position))
    return PrintedFormula(arguments, printer.statements, result, printer.kernels)


def format_number(value: Any) -> str:
    """Return Python source for a number."""
    text = repr(value.item() if isinstance(value, np.generic) else value)
    return text.replace("inf", "np.inf").replace("nan", "np.nan")


def name_ref(ref: Ref) -> str:
    """Return the stem of an identifier for the value that `ref` reads."""
    suffix = f"_{ref.step}" if ref.step is not None else f"_lag{ref.lag}" if ref.lag else ""
    return ref.node + suffix + "".join(f"_{i}" for i in ref.indices if isinstance(i, int))


class _Printer:
    def __init__(self, scope: Scope, params: Mapping[str, Param], counts: Counter[int]) -> None:
        self._scope, self._params, self._rank = scope, params, f"rank={len(scope.names) + 2}"
        self._identifiers, self._names = Identifiers(), dict[Any, str]()
        self._counts, self._shared = counts, dict[int, _Text]()  # by the `id` of a subtree
        self.arguments = dict[str, Argument]()
        self.statements, self.kernels = list[str](), set[str]()

    def _add_argument(self, op: str, key: Any, stem: str) -> str:
        identity = (key.dtype, key.shape, key.tobytes()) if op == "constant" else (op, repr(key))
        if identity not in self._names:
            self._names[identity] = name = self._identifiers.make(stem)
            self.arguments[name] = Argument(op, key)
        return self._names[identity]

    def _shorten(self, text: _Text, max_length: int = _MAX_TEXT_LENGTH) -> _Text:
        if len(text.source) <= max_length or text.source.isidentifier():
            return text
        self.statements.append(f"{(name := self._identifiers.make('term'))} = {text.source}")
        return _Text(name, text.type)

    def _print_operand(
        self, term: Any, precedence: int = _COMPARISON, min_type: _Type = _Type.BOOL
    ) -> _Text:
        return _convert(self._shorten(self.print(term)), precedence, min_type)

    def _print_call(self, function: str, arguments: Sequence[str], kind: _Type) -> _Text:
        self.kernels.update([function] * ("." not in function))
        return _Text(format_items(f"{function}(", arguments, ")", 14), kind)

    def _print_list(self, terms: Sequence[Any]) -> _Text:
        items = [self._print_operand(term, min_type=_Type.INT) for term in terms]
        source = format_items("[", [item.source for item in items], "]", 16)
        return self._shorten(_Text(source, max(item.type for item in items)))

    def print(self, term: Any) -> _Text:
        if isinstance(term, int | np.integer) and abs(int(term)) < 1 << 63:
            return _Text(str(int(term)), _Type.INT, _UNARY, int(term) + 1 if term >= 0 else None)
        if not isinstance(term, Expr):
            return _Text(format_number(float(term)), _Type.FLOAT, _UNARY)
        if self._counts[id(term)] == 1:
            return self._print_tree(term)
        if id(term) not in self._shared:
            self._shared[id(term)] = self._shorten(self._print_tree(term), _MIN_SHARED_LENGTH)
        return self._shared[id(term)]

    def _print_tree(self, term: Expr) -> _Text:
        op, args = term
        if op == "state":
            name = self._add_argument(op, args[0], self._scope.names[args[0]])
            return _Text(name, _Type.INT, _ATOM, self._scope.sizes[args[0]])
        if op == "loop":
            return _Text(self._add_argument(op, args[0], args[0]), _Type.INT)
        if op == "input":
            return _Text(self._add_argument(op, args[0], name_ref(args[0])), _Type.FLOAT)
        if op in ("param", "index", "features"):
            return self._print_lookup(op, args)
        if op in _INFIX and not any(isinstance(arg, Expr) for arg in args):
            with np.errstate(all="ignore"):  # Python's operators would raise where numpy's do not
                return self.print(term.evaluate(Frame({})))
        return self._print_operation(op, args)

    def _print_lookup(self, op: str, args: tuple[Any, ...]) -> _Text:
        terms = args[1 + (op == "features") :]
        indices = [self._print_operand(term, min_type=_Type.INT) for term in terms]
        sources = [index.source for index in indices]
        if op == "index":
            array, shape = self._add_argument("constant", args[0], "values"), args[0].shape
        else:
            array = self._add_argument("param", args[0], args[0])
            shape = tuple(axis.size for axis in self._params[args[0]].axes)
        if op == "features":
            features = self._add_argument("input", args[1], name_ref(args[1]))
            arguments = [features, array, *sources, self._rank]
            return self._print_call("sum_weights", arguments, _Type.FLOAT)
        kind = _Type.FLOAT if op == "param" or args[0].dtype.kind == "f" else _Type.INT
        if len(indices) < len(shape):
            return self._print_call("lookup", [array, *sources, self._rank], kind)
        if all(index.bound and index.bound <= size for index, size in zip(indices, shape)):
            return _Text(f"{array}[{', '.join(sources)}]" if sources else array, kind)
        return self._print_call("lookup", [array, *sources], kind)

    def _print_test(self, term: Any) -> _Text:
        text = self._print_operand(term)
        return text if text.type == _Type.BOOL else _Text(f"({text.source} != 0)", _Type.BOOL)

    def _print_operation(self, op: str, args: tuple[Any, ...]) -> _Text:
        if op in _INFIX:
            return self._print_arithmetic(op, args)
        if op in ("==", "!=", "<", "<=", ">", ">="):
            left, right = (self._print_operand(arg, _OR).source for arg in args)
            return _Text(f"{left} {op} {right}", _Type.BOOL, _COMPARISON)
        if op in ("any", "all"):
            symbol, precedence = ("|", _OR) if op == "any" else ("&", _AND)
            tests = [*map(self._print_test, args)] or [_Text(str(op == "all"), _Type.BOOL)]
            return self._reduce(tests, lambda a, b: _join(a, symbol, b, precedence, _Type.BOOL))
        if op == "stack":
            items = self._print_list(args)
            return self._print_call(op, [items.source, self._rank], items.type)
        if op == "choose":
            index, items = self._print_operand(args[0]), self._print_list(args[1:])
            return self._print_call(op, [index.source, items.source], items.type)
        if op == "neg":
            value = self._print_operand(args[0], _ATOM, _Type.INT)
            return _Text(f"-{value.source}", value.type, _UNARY)
        condition = [self._print_operand(args[0]).source] if op in ("if", "not") else []
        values = [self._print_operand(arg, min_type=_Type.INT) for arg in args[len(condition) :]]
        sources = [value.source for value in values]
        kind = max((value.type for value in values), default=_Type.BOOL)
        if op == "component":
            return self._print_call("choose", sources[::-1], values[0].type)
        if op in ("min", "max"):
            function = f"np.{op}imum"
            return self._reduce(
                values, lambda a, b: self._print_call(function, [a.source, b.source], kind)
            )
        kind = kind if op in ("if", "not", "abs") else _Type.FLOAT
        return self._print_call(_FUNCTIONS[op], [*condition, *sources], kind)

    def _print_arithmetic(self, op: str, args: tuple[Any, ...]) -> _Text:
        def combine(left: _Text, right: _Text) -> _Text:
            kind = _Type.FLOAT if op == "/" else max(left.type, right.type)
            # numpy adds booleans as `or`; integers would wrap around, and divide by zero to 0.
            min_type = _Type.INT if _INFIX[op] == _SUM else _Type.FLOAT
            left = left if kind >= min_type else _convert(left, _INFIX[op], min_type)
            return _join(left, op, right, _INFIX[op], max(kind, min_type))

        return self._reduce([self._shorten(self.print(arg)) for arg in args], combine)

    def _reduce(self, items: Sequence[_Text], combine: Callable[[_Text, _Text], _Text]) -> _Text:
        total = items[0]
        for item in items[1:]:
            total = combine(self._shorten(total, _MAX_TEXT_LENGTH + 8 - len(item.source)), item)
        return total


def _convert(text: _Text, precedence: int, min_type: _Type = _Type.BOOL) -> _Text:
    """Return `text` with at least this type, in parentheses if it binds less than `precedence`."""
    if text.type < min_type and text.source.lstrip("-").isdecimal():
        text = _Text(f"{text.source}.0", min_type, text.precedence)
    elif text.type < min_type:
        factor = 1.0 if min_type == _Type.FLOAT else 1
        text = _Text(f"{factor} * {_convert(text, _UNARY).source}", min_type, _PRODUCT)
    return text if text.precedence >= precedence else _Text(f"({text.source})", text.type)


def _join(left: _Text, symbol: str, right: _Text, precedence: int, kind: _Type) -> _Text:
    left, right = _convert(left, precedence), _convert(right, precedence + 1)
    return _Text(f"{left.source} {symbol} {right.source}", kind, precedence)
