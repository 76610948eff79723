"""Rewrites formulas to give logarithms, so that an entry such as sigmoid(-750) stays positive."""

from math import inf
from typing import Any

from pgmc_engine.definition import CausalIndependence, Definition, FactorTemplate, Formula
from pgmc_engine.factors.expressions import Expr, call
from pgmc_engine.factors.formulas import Term, walk_operations

_BOOLEAN_OPS = ("==", "!=", "<", "<=", ">", ">=", "not", "any", "all")
_FIRST_OPTION = {"if": 1, "choose": 1, "stack": 0}  # of the arguments that are selected from
_LOG_TINY = -700.0  # below this log(x), (1 - x) ** k is 1 - k * x to all digits


def move_to_log_domain(definition: Definition) -> Definition:
    """Return `definition` with each formula that could underflow or overflow in the log domain."""
    return definition._replace(templates=tuple(map(_convert_template, definition.templates)))


def _convert_template(template: FactorTemplate) -> FactorTemplate:
    body = template.body
    if isinstance(body, CausalIndependence):
        causes = [
            cause._replace(probability=log, is_log=True)
            if (log := derive_log(cause.probability)) is not None and not cause.is_log
            else cause
            for cause in body.causes
        ]
        return template._replace(body=body._replace(causes=tuple(causes)))
    if not isinstance(body, Formula) or body.is_log:
        return template
    if template.kind == "energy":
        log = body.value.args[0] if _is_op(body.value, "neg") else None  # type: ignore[union-attr]
    else:
        log = derive_log(body.value)
    return template if log is None else template._replace(body=Formula(log, is_log=True))


def _is_op(term: Any, *ops: str) -> bool:
    return isinstance(term, Expr) and term.op in ops


def _is_nonnegative(term: Any) -> bool:
    if not isinstance(term, Expr):
        return bool(term >= 0)
    if term.op in ("+", "*", "/", "min", "max"):
        return (any if term.op == "max" else all)(map(_is_nonnegative, term.args))
    if term.op == "if":
        return all(map(_is_nonnegative, term.args[1:]))
    if term.op == "**":
        return _is_nonnegative(term.args[0])
    return term.op in ("exp", "abs", "sqrt", "state") or _is_probability(term)


def _is_probability(term: Any) -> bool:
    """Return whether `term` is from 0 to 1 for all values of its arguments."""
    if not isinstance(term, Expr):
        return bool(0 <= term <= 1)
    op, args = term
    if op in ("*", "min", "max", "sqrt", "if", "choose"):
        return all(map(_is_probability, args[_FIRST_OPTION.get(op, 0) :]))
    if op == "-":
        return _is_one(args[0]) and _is_probability(args[1])
    if op == "**":
        return _is_probability(args[0]) and _is_nonnegative(args[1])
    return op in ("sigmoid", *_BOOLEAN_OPS)


def _is_one(term: Any) -> bool:
    return not isinstance(term, Expr) and bool(term == 1)


def _derive_logs(terms: tuple[Any, ...]) -> list[Term] | None:
    """Return the logarithm of each term, or None if none of them gains by it."""
    logs = [derive_log(term) for term in terms]
    if all(log is None for log in logs):
        return None
    return [call("log", term) if log is None else log for term, log in zip(terms, logs)]


def _take_log(term: Any) -> Term:
    return call("log", term) if (log := derive_log(term)) is None else log


def derive_log(term: Any) -> Term | None:
    """Return log(term) in a form that is more accurate than `log` applied to it, or None."""
    if not isinstance(term, Expr):
        return None
    op, args = term
    if op in ("exp", "sigmoid"):
        return args[0] if op == "exp" else call("log_sigmoid", args[0])
    if op == "-" and _is_one(args[0]):
        return _derive_log_complement(args[1])
    if op == "component":
        vector = derive_log(args[0])
        return None if vector is None else call(op, vector, args[1])
    if op in _FIRST_OPTION:
        logs = _derive_logs(args[_FIRST_OPTION[op] :])
        return None if logs is None else call(op, *args[: _FIRST_OPTION[op]], *logs)
    if op == "**" and _is_nonnegative(args[0]):
        power = call("*", args[1], _take_log(args[0]))
        return call("if", call("==", args[1], 0), 0.0, power)  # 0 ** 0 is 1
    if op == "max" and _is_nonnegative(term):  # a negative argument is never selected
        args = tuple(a if _is_nonnegative(a) else call("abs", call(op, a, 0)) for a in args)
    if op in ("sqrt", "min") or (op == "max" and _is_nonnegative(term)):
        if (logs := _derive_logs(args)) is None:
            return None
        return call("*", 0.5, logs[0]) if op == "sqrt" else call(op, *logs)
    unsigned_count = sum(not _is_nonnegative(arg) for arg in args) if op in ("*", "/", "+") else 2
    # One factor of unknown sign is allowed: if it is negative, so is the entry, which is an error.
    if unsigned_count > (op != "+") or (logs := _derive_logs(args)) is None:
        return None
    if op != "+":
        total = call("+" if op == "*" else "-", *logs)
        for arg in args if op == "*" and unsigned_count else ():  # unless another factor is 0
            if _is_op(arg, "state", "if", *_BOOLEAN_OPS) and _is_nonnegative(arg):
                total = call("if", call("==", _take_log(arg), -inf), -inf, total)
        return total
    while len(logs) > 1:  # a balanced tree keeps long sums shallow
        pairs = [call("logaddexp", *pair) for pair in zip(logs[::2], logs[1::2])]
        logs = [*pairs, *logs[2 * len(pairs) :]]
    return logs[0]


def _derive_log_complement(term: Any) -> Term | None:
    """Return log(1 - term) without the subtraction, or None."""
    if not isinstance(term, Expr):
        return None
    op, args = term
    if op == "sigmoid":
        return call("log_sigmoid", call("neg", args[0]))
    if op == "-" and _is_one(args[0]):
        return _take_log(args[1])
    if op in ("min", "max"):
        return derive_log(call("min" if op == "max" else "max", *(call("-", 1, a) for a in args)))
    if op in ("*", "**", "sqrt") and _can_round_to_one(term):
        return _derive_product_complement(op, args)
    if op in ("if", "choose"):
        logs = _derive_logs(tuple(call("-", 1, option) for option in args[1:]))
        return None if logs is None else call(op, args[0], *logs)
    if op == "/" and _is_op(args[1], "+") and len(args[1].args) == 2:  # 1 - 1 / (1 + exp(x))
        for same, other in (args[1].args, args[1].args[::-1]):
            if repr(same) == repr(args[0]):
                return derive_log(call("/", other, args[1]))
    if (log := derive_log(term)) is None:
        return None
    if _is_nonnegative(term):
        return _complement_log(log)
    return call("if", call("<=", term, 0), call("log", call("-", 1, term)), _complement_log(log))


def _complement_log(log: Term) -> Term:
    """Return log(1 - exp(log))."""
    return call("log", call("neg", call("expm1", log)))


def _can_round_to_one(product: Expr) -> bool:
    """Return whether a product or power of probabilities may be within 1e-308 of 1."""
    factors = product.args if product.op == "*" else product.args[:1]
    if not all(_is_probability(f) and (isinstance(f, Expr) or f == 1) for f in factors):
        return False
    return any(term.op == "sigmoid" for term in walk_operations(factors))


def _derive_product_complement(op: str, args: tuple[Any, ...]) -> Term:
    """Return log(1 - op(*args)) from the complements of the factors."""
    if op != "*":
        exponent, log = args[1] if op == "**" else 0.5, _take_log(call("-", 1, args[0]))
        linear = call("+", log, call("log", call("max", exponent, 0)))
        general = _complement_log(_take_log(call(op, *args)))
        return call("if", call("<", log, _LOG_TINY), linear, general)
    # 1 - a * b = (1 - a) + a * (1 - b). `a` occurs twice, so it gets the shorter factors.
    factors, middle = sorted(args, key=lambda arg: len(repr(arg))), len(args) // 2
    if not middle:
        return _take_log(call("-", 1, args[0]))
    a, b = (p[0] if len(p) == 1 else call("*", *p) for p in (factors[:middle], factors[middle:]))
    second = call("+", _take_log(a), _take_log(call("-", 1, b)))
    return call("logaddexp", _take_log(call("-", 1, a)), second)
