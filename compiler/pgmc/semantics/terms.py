"""The algebra of terms: constant folding, lookups and free variables."""

from collections.abc import Hashable, Sequence
from math import isfinite, isnan, log, nan
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pgmc.semantics.errors import SemanticError
from pgmc.semantics.limits import MAX_OPERATION_DEPTH, MAX_OPERATIONS
from pgmc_engine.definition import Ref
from pgmc_engine.factors.expressions import ELEMENTWISE, Expr, call
from pgmc_engine.factors.formulas import Frame, Term
from pgmc_engine.factors.log_domain import derive_log
from pgmc_engine.factors.tables import evaluate_table
from pgmc_engine.factors.unroll import rewrite
from pgmc_runtime.arrays import Floats

MAX_EXACT_INTEGER = 2**53
MIN_NORMAL = float(np.finfo(float).smallest_normal)
_MARGIN = 1e-6  # closer to 1 than this, float64 loses digits of the complement
_SATURATING_OPS = ("exp", "sigmoid", "**")
_LOG_DOMAIN_OPS = (*_SATURATING_OPS, "+", "-", "*", "/", "log", "sqrt", "min", "max")


class Saturated(float):
    """A constant that float64 rounds to 0, or to nearly 1, such as exp(-800) or sigmoid(50).

    It acts as the rounded number, except in folding and inside a formula. There it is replaced by
    `term`, whose logarithm and complement stay accurate in the log domain.
    """

    term: Expr

    def with_term(self, term: Expr) -> Self:
        self.term = term
        return self


def to_entry(term: Term) -> Term:
    """Return a table entry as a plain number if float64 can hold it, and otherwise as a formula."""
    return term if not isinstance(term, Saturated) else float(term) if term > 0.5 else term.term


def narrow_number(value: float) -> int | float:
    """Return `value` as an int if it is exactly one, and otherwise as a float."""
    return int(value) if abs(value) < MAX_EXACT_INTEGER and value == int(value) else float(value)


def fold_operation(op: str, *args: Term) -> Term:
    """Return the operation `op` on `args`: a number if they are constants, or else an `Expr`.

    Raises:
        SemanticError: The constant is NaN, overflows or divides by zero.
    """
    if op in ("if", "choose") and isinstance(selector := args[0], int | float):
        return args[1 + int(selector if op == "choose" else not selector)]
    if any(isinstance(arg, Expr) for arg in args):
        if len(args) == 1 and op in ("+", "*", "min", "max"):
            return args[0]
        return Expr(op, tuple(_to_log_term(arg, 1e-100 * (op == "*")) for arg in args))
    numbers: Any = args
    if op in ("/", "//", "%") and not args[1] and not isinstance(args[1], Saturated):
        raise SemanticError("division by zero")
    with np.errstate(all="ignore"):
        value = float(ELEMENTWISE[op](*map(float, numbers)))
        types = set(map(type, args))
        is_inexact = op in _SATURATING_OPS or (op in _LOG_DOMAIN_OPS and types != {int})
        if is_inexact and (Saturated in types or is_saturated(value)):
            value = _fold_in_log_domain(op, numbers, value)
    if isnan(value):
        raise SemanticError("this is not a number")
    if not isfinite(value) and op != "log" and all(map(isfinite, numbers)):
        raise SemanticError("this number is too large", hint="float64 ends at about 1.8e308")
    return value if isinstance(value, Saturated) else narrow_number(value)


def is_saturated(values: Any) -> Any:
    """Return whether each of `values` may have underflowed, or have an inaccurate complement."""
    return (abs(values) < MIN_NORMAL) | (abs(values - 1) < _MARGIN)


def can_saturate(op: str, operands: Sequence[NDArray[Any]]) -> bool:
    """Return whether `op` on these arrays can round a result to 0 or 1."""
    has_tiny = (np.any((abs(values) < _MARGIN) & (values != 0)) for values in operands)
    return op in _SATURATING_OPS or (op in _LOG_DOMAIN_OPS and any(has_tiny))


def _to_log_term(term: Term, threshold: float) -> Term:
    """Write a positive constant below `threshold` as an `exp`, which selects the log domain."""
    if isinstance(term, Saturated):
        return term.term
    return call("exp", log(term)) if isinstance(term, float) and 0 < term < threshold else term


def _compute_log(term: Term) -> float:
    log_term = derive_log(term)
    return nan if log_term is None else evaluate_table(log_term, Frame({})).item()


def _fold_in_log_domain(op: str, args: Sequence[float], value: float) -> float:
    """Correct the float64 result `value` of `op`; it is `Saturated` if it has lost precision."""
    numbers = [arg if isinstance(arg, Saturated) else narrow_number(arg) for arg in args]
    term = call(op, *[_to_log_term(n, 1 if value < MIN_NORMAL else _MARGIN) for n in numbers])
    log_value = _compute_log(term.args[0] if op == "log" else term)
    if op == "log":
        return value if isnan(log_value) else log_value
    has_underflow = any(isinstance(n, Saturated) and n < MIN_NORMAL for n in numbers)
    if isfinite(log_value) and (op == "-" or has_underflow):
        value = float(np.exp(log_value))
    if value < MIN_NORMAL and isfinite(log_value):
        return Saturated(value).with_term(call("exp", log_value))
    if abs(value - 1) < _MARGIN:
        if isfinite(log_complement := _compute_log(call("-", 1, term))):
            logit = float(np.log1p(-np.exp(log_complement))) - log_complement
            return Saturated(value).with_term(call("sigmoid", logit))
        if op == "+" and 1 in term.args and [*map(type, term.args)] in ([int, Expr], [Expr, int]):
            return Saturated(value).with_term(term)  # the divisor of 1 / (1 + exp(-u))
    return value


def fold_complement(term: Term) -> Term:
    """Return 1 - `term`, without the subtraction where that could round the result to 0."""
    if isinstance(term, Expr) and term.op == "sigmoid":
        return call("sigmoid", call("neg", *term.args))
    return fold_operation("-", 1, term)


def fold_lookup(array: NDArray[Any], *indices: Term) -> Term:
    """Return `array[indices]`: a number if the indices are constants and select one entry."""
    if len(indices) < array.ndim or any(isinstance(index, Expr) for index in indices):
        return call("index", array, *indices)
    if isnan(value := array.item(*map(int, indices))):  # type: ignore[arg-type]
        raise SemanticError("this entry is not a number")
    return narrow_number(value)


def evaluate_entries(term: Term, frame: Frame) -> Floats | None:
    """Return `evaluate_table(term, frame)`, or None if an entry is beyond the range of float64."""
    values = evaluate_table(term, frame)
    if (log_term := derive_log(term)) is None:
        return values
    logs = evaluate_table(log_term, frame)
    if np.any(np.isfinite(logs) & (np.abs(logs) > -log(MIN_NORMAL))):
        return None
    is_inaccurate = (logs < log(_MARGIN)) | (np.isfinite(logs) & ~np.isfinite(values))
    return np.where(is_inaccurate, np.exp(logs), values)


def list_free_variables(term: Any) -> set[tuple[str, Any]]:
    """Return what `term` reads: ("loop", name), ("state", k), ("param", name), ("input", name).

    Raises:
        SemanticError: `term` exceeds a size limit. Every formula passes through here first.
    """
    variables: set[tuple[str, Any]] = set()
    level, size = [term], 0
    for _ in range(MAX_OPERATION_DEPTH):
        children: list[Any] = []
        for part in level:
            if isinstance(part, Expr):
                if part.op in ("loop", "state", "param", "features"):
                    variables.add(("param" if part.op == "features" else part.op, part.args[0]))
                children += part.args
            elif isinstance(part, tuple):
                if isinstance(part, Ref):
                    variables.add(("input", part.node))
                children += part
            if size + len(children) > MAX_OPERATIONS:
                raise SemanticError(f"this formula has more than {MAX_OPERATIONS:,} operations")
        if not children:
            return variables
        level, size = children, size + len(children)
    raise SemanticError(f"this formula is more than {MAX_OPERATION_DEPTH} operations deep")


def list_reads(term: Any, kind: str) -> set[Any]:
    """Return the free variables of one `kind`: "loop", "state", "param" or "input"."""
    return {name for other, name in list_free_variables(term) if other == kind}


def reads_only(term: Any, *kinds: str) -> bool:
    """Return whether every free variable of `term` is of one of these `kinds`."""
    return all(kind in kinds for kind, _ in list_free_variables(term))


def renumber_states(term: Term, scope_indices: Sequence[int]) -> Any:
    """Return `term` for a scope that has only the entries at `scope_indices`, in that order."""

    def renumber_state(part: Any) -> Expr | None:
        is_state = isinstance(part, Expr) and part.op == "state"
        return call("state", scope_indices.index(part.args[0])) if is_state else None

    return rewrite(term, renumber_state)


def make_key(part: Any) -> Hashable:
    """Return a key that is equal for structurally equal terms."""
    if isinstance(part, np.ndarray):
        return (part.shape, part.tobytes()) if part.size <= 64 else id(part)
    return tuple(map(make_key, part)) if isinstance(part, tuple) else part
