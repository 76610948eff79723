"""Formulas as expression trees, which the compiler folds, differentiates and prints as numpy."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from pgmc_engine.factors.formulas import Expression, Frame, evaluate
from pgmc_engine.factors.kernels import choose, log_sigmoid, lookup, sigmoid, stack, sum_weights


def _make_variadic(operation: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *values: reduce(operation, values)


def _make_integer_valued(test: Callable[..., Any]) -> Callable[..., Any]:
    # numpy adds booleans as `or` and cannot negate them; Python counts them.
    return lambda *values: np.asarray(test(*values), np.int64)


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "+": _make_variadic(np.add),
    "-": np.subtract,
    # Integers would wrap around, and give 0 when divided by zero.
    "*": _make_variadic(partial(np.multiply, dtype=np.float64)),
    "/": np.true_divide,
    "//": partial(np.floor_divide, dtype=np.float64),
    "%": partial(np.mod, dtype=np.float64),
    "**": np.float_power,
    "neg": np.negative,
    "abs": np.abs,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "sigmoid": sigmoid,
    "min": _make_variadic(np.minimum),
    "max": _make_variadic(np.maximum),
    "==": _make_integer_valued(np.equal),
    "!=": _make_integer_valued(np.not_equal),
    "<": _make_integer_valued(np.less),
    "<=": _make_integer_valued(np.less_equal),
    ">": _make_integer_valued(np.greater),
    ">=": _make_integer_valued(np.greater_equal),
    "not": _make_integer_valued(np.logical_not),
    "any": _make_integer_valued(lambda *values: reduce(np.logical_or, values, False)),
    "all": _make_integer_valued(lambda *values: reduce(np.logical_and, values, True)),
    "if": np.where,
}
# Only `log_domain` introduces these, so they need no derivative.
_LOG_DOMAIN: dict[str, Any] = {
    "log_sigmoid": log_sigmoid,
    "logaddexp": np.logaddexp,
    "expm1": np.expm1,
}


class Expr(Expression):
    """One operation of a formula.

    Besides `ELEMENTWISE` (where `if` takes condition, then, otherwise), and the runtime's `loop`,
    `state` and `input`, the operations are:

        param(name, *indices)           an entry; fewer indices than axes give a vector
        index(array, *indices)          the same of a constant array
        features(name, ref, *indices)   the entries of a param, summed over an input's features
        choose(index, *options)         one of the options
        stack(*items)                   a vector of the items
        component(vector, index)        one entry of a vector
    """

    __slots__ = ()

    def evaluate(self, frame: Frame) -> Any:
        op, args = self
        if op in ("loop", "state", "input"):
            return super().evaluate(frame)
        values, rank = [evaluate(argument, frame) for argument in args], len(frame.sizes) + 2
        if function := ELEMENTWISE.get(op) or _LOG_DOMAIN.get(op):
            return function(*values)
        if op in ("param", "index"):
            return lookup(
                frame.params[args[0]] if op == "param" else args[0], *values[1:], rank=rank
            )
        if op == "features":
            assert frame.read is not None
            return sum_weights(frame.read(args[1]), frame.params[args[0]], *values[2:], rank=rank)
        if op == "stack":
            return stack(values, rank)
        return choose(values[0], values[1:]) if op == "choose" else choose(values[1], values[0])


def call(op: str, *args: Any) -> Expr:
    """Return the operation `op` applied to `args`."""
    return Expr(op, args)
