"""Lowers noisy_or, noisy_max, noisy_min and `exactly` over an aggregate without a dense table."""

from collections.abc import Callable, Iterator
from math import prod
from typing import Any, Literal

import numpy as np

from pgmc.semantics import domains, terms
from pgmc.semantics.const_eval import check_formula
from pgmc.semantics.context import Context
from pgmc.semantics.errors import SemanticError
from pgmc.semantics.iteration import expand_generators
from pgmc.semantics.tables import TableReader
from pgmc.semantics.terms import fold_lookup, fold_operation, list_reads, make_key
from pgmc.semantics.values import Element, StateValue, UnrollRequired, Value
from pgmc.syntax import ast
from pgmc_engine.definition import CausalIndependence, Contribution
from pgmc_engine.factors.expressions import Expr, call
from pgmc_engine.factors.formulas import Frame, Term
from pgmc_engine.factors.tables import evaluate_table
from pgmc_engine.factors.unroll import rewrite
from pgmc_runtime.nodes import Domain

type Reduction = Literal["max", "min", "sum"]

_REDUCTIONS: Any = {"+": "sum", "max": "max", "any": "max", "min": "min", "all": "min"}
_TOTAL = "<total>"  # the loop variable that stands for the aggregate
_MAX_TOTALS = 100_000
_MAX_CAUSE_ENTRIES = 2**20
_MAX_SMALL_TABLE_SIZE = 2**16


def _lower_causes(context: Context, node: ast.Call, lower_cause: Any) -> list[Contribution]:
    def lower_argument(item: ast.Expression) -> Any:
        if not isinstance(item, ast.Cause):
            raise SemanticError("expected `cause: strength`", item, "the leak is `else: strength`")
        return lower_cause(item)

    leaks = [item for item in node.arguments if isinstance(item, ast.Cause) and not item.condition]
    if leaks[1:]:
        raise SemanticError("there can be only one `else`", leaks[1])
    return [cause for cause, _ in expand_generators(context, node.arguments, lower_argument)]


def _make_cause(context: Context, levels: int, term: Term, location: Any = None) -> Contribution:
    """Return the cause whose probability `term` reads its level as the child's state.

    With a `location`, the entries are checked.
    """
    child = len(context.scope) - 1
    parents = sorted(list_reads(term, "state") - {child})
    domains.check_table_size(domains.make_axes([context.scope[i].node.size for i in parents]))
    probability = terms.renumber_states(term, [*parents, child])
    try:
        if location:
            check_formula(context, "p", probability, parents, levels)
    except SemanticError as error:
        raise SemanticError(error.message, location) from None
    return Contribution(tuple(parents), tuple(range(levels)), probability)


def _lower_condition(context: Context, cause: ast.Cause) -> Term:
    """Return whether a cause is present."""

    def to_condition(value: Any) -> Term:
        domain = value.node.domain if isinstance(value, Element) else None
        if domain and domain.states and not domains.is_binary(domain):
            name, states = value.node.name, domains.format_domain(domain)
            hint = t"name it: {name} == {domains.format_literal(domain.states[0])}: ..."
            raise SemanticError(t"which state of {name!r} is the cause, of {states}?", hint=hint)
        return context.require_parent_term(context.to_boolean(value))

    return context.lower(cause.condition, to_condition) if cause.condition else 1


def lower_noisy_or(context: Context, node: ast.Call, on_index: int) -> CausalIndependence:
    """Lower `noisy_or(...)`, whose causes set the child to the state at `on_index`."""
    level = context.child_state

    def to_strength(value: Value) -> Term:
        strength = context.require_parent_term(context.to_number(value))
        if isinstance(strength, int | float) and not 0 <= strength <= 1:
            raise SemanticError(f"a strength is a probability, so it cannot be {strength:g}")
        return strength

    def lower_cause(cause: ast.Cause) -> Contribution:
        is_active, on = _lower_condition(context, cause), context.lower(cause.strength, to_strength)
        on, off = terms.to_entry(on), terms.to_entry(terms.fold_complement(on))
        if not isinstance(on, Expr) and not isinstance(off, Expr):
            table = np.array([[1, 0], [off, on]], np.float64)
            return _make_cause(context, 2, fold_lookup(table, is_active, level))
        rows = fold_operation("if", is_active, on, 0), fold_operation("if", is_active, off, 1)
        return _make_cause(context, 2, call("if", level, *rows), cause.strength)

    causes = _lower_causes(context, node, lower_cause)
    causes = causes or [_make_cause(context, 2, call("not", level))]
    return CausalIndependence("max", tuple(causes), ((0, 1 - on_index), (1, on_index)))


def lower_noisy_extremum(context: Context, node: ast.Call) -> CausalIndependence:
    """Lower `noisy_max(...)` or `noisy_min(...)`, over the order of the child's states."""
    child, level = context.scope[-1].node, context.child_state
    op: Reduction = "max" if node.function.identifier == "noisy_max" else "min"
    no_effect = call("==", level, 0 if op == "max" else child.size - 1)

    def read_table(strength: ast.Expression, *parents: tuple[str, StateValue]) -> Term:
        axes = (*(value.domain for _, value in parents), child.domain or Domain(None))
        if any(axis.states is None for axis in axes):
            context.reads_open_domain = True
            return no_effect
        states = [*(value.state_index for _, value in parents), level]
        titles = [*(name for name, _ in parents), child.name]
        entries = TableReader(context, "p", axes, titles, states).read_table(strength)
        return fold_lookup(entries, *states) if isinstance(entries, np.ndarray) else entries

    def lower_cause(cause: ast.Cause) -> Contribution:
        value = cause.condition and context.lower(cause.condition)
        if cause.condition and isinstance(value, Element) and value.node.domain:
            parent = context.lower(cause.condition, context.read_element)
            context.require_parent_term(parent.state_index)
            probability = read_table(cause.strength, (value.node.name, parent))
        else:
            is_active = _lower_condition(context, cause)
            probability = fold_operation("if", is_active, read_table(cause.strength), no_effect)
        return _make_cause(context, child.size, probability, cause.strength)

    causes = _lower_causes(context, node, lower_cause)
    causes = causes or [_make_cause(context, child.size, no_effect)]
    return CausalIndependence(op, tuple(causes), tuple((k, k) for k in range(child.size)))


def decompose_aggregate(
    context: Context, term: Term, find_outcome: Callable[[float, bool], int]
) -> CausalIndependence | None:
    """Return `exactly(term)`, if the parents reach it through one any, all, max, min or sum.

    `find_outcome(value, is_required)` returns the child's state index for a value of `term`. If
    there is none, it raises an error where `is_required`, and otherwise returns -1.
    """
    if not terms.reads_only(term, "loop", "state"):
        return None
    sizes = [node.size for _, node in context.scope]
    is_small = len(sizes) < 30 and prod(sizes) <= _MAX_SMALL_TABLE_SIZE
    for aggregate, outer in _split_aggregates(term, should_merge=not is_small):
        if loops := list_reads(outer, "loop") - {_TOTAL}:
            if is_small:
                return None
            raise UnrollRequired(loops)
        op, causes = _REDUCTIONS[aggregate.op], _list_contributions(context, aggregate)
        if causes is None or (totals := _compute_totals(op, causes, is_small)) is None:
            continue
        results = np.broadcast_to(evaluate_table(outer, Frame({_TOTAL: totals}))[:, 0], len(totals))
        # Causes that share a parent may never reach a total; a small dense table decides that.
        outcomes = [find_outcome(result, not is_small) for result in results.tolist()]
        body = CausalIndependence(op, tuple(causes), tuple(zip(totals.tolist(), outcomes)))
        return body if min(outcomes) >= 0 else None
    return None


def _split_aggregates(term: Term, should_merge: bool) -> Iterator[tuple[Expr, Term]]:
    """Yield each aggregate through which alone `term` reads the parents, and the term around it."""

    def count_parents(aggregate: Expr) -> int:
        return max(len(list_reads(item, "state")) for item in aggregate.args)

    aggregates = {make_key(aggregate): aggregate for aggregate in _find_aggregates(term)}
    for aggregate in sorted(aggregates.values(), key=count_parents):
        if not list_reads(outer := _replace_aggregate(term, aggregate), "state"):
            yield aggregate, outer
    if should_merge:
        yield from _split_aggregates(rewrite(term, _merge_aggregates), should_merge=False)


def _find_aggregates(term: Any) -> Iterator[Expr]:
    if isinstance(term, Expr):
        if term.op in _REDUCTIONS and len(list_reads(term, "state")) > 1:
            yield term
        for arg in term.args:
            yield from _find_aggregates(arg)


def _replace_aggregate(term: Term, aggregate: Expr) -> Any:
    op, size, key = aggregate.op, len(aggregate.args), make_key(aggregate)

    def replace_match(part: Any) -> Expr | None:
        is_match = part.op == op and len(part.args) == size and make_key(part) == key
        return call("loop", _TOTAL) if is_match else None

    return rewrite(term, replace_match)


def _merge_aggregates(term: Any) -> Term | None:
    """Return one aggregate in place of several, as in `any(x) or b` and `sum(x) > sum(y)`."""
    op, args = term
    if op in ("any", "all", "max", "min"):
        items = [rewrite(arg, _merge_aggregates) for arg in args]
        return call(op, *[*(x.args if isinstance(x, Expr) and x.op == op else [x]) for x in items])
    if op in ("+", "-"):
        return fold_operation("+", *_list_addends(term, 1))
    if op in ("==", "!=", "<", "<=", ">", ">=") and all(list_reads(arg, "state") for arg in args):
        addends = _list_addends(call("-", *args), 1)
        return call(op, call("+", *addends), 0) if len(addends) > 2 else None
    return None


def _list_addends(term: Term, multiplier: int) -> list[Term]:
    """Return terms that add up to `multiplier * term`. A term of a single parent is not split."""
    if isinstance(term, Expr) and len(list_reads(term, "state")) > 1:
        op, args = term
        if signs := {"+": [1] * len(args), "-": [1, -1], "neg": [-1]}.get(op):
            return [*_list_addends(arg, sign * multiplier) for sign, arg in zip(signs, args)]
        others = [arg for arg in args if not isinstance(arg, int)]
        if op == "*" and len(others) == 1:
            coefficient = prod(arg for arg in args if isinstance(arg, int))
            return _list_addends(others[0], multiplier * coefficient)
        term = rewrite(term, _merge_aggregates)
    return [term if multiplier == 1 else fold_operation("*", term, multiplier)]


def _list_contributions(context: Context, aggregate: Expr) -> list[Contribution] | None:
    """Return a cause for each set of parents; None if one is too large, or is not finite."""
    groups: dict[tuple[int, ...], list[Term]] = {}
    for item in aggregate.args:
        groups.setdefault(tuple(sorted(list_reads(item, "state"))), []).append(item)
    causes, nest = [], context.nest
    for parents, items in groups.items():
        term = terms.renumber_states(fold_operation(aggregate.op, *items), parents)
        sizes, loops = tuple(context.scope[i].node.size for i in parents), list_reads(term, "loop")
        if len(sizes) > 20 or prod(sizes) * nest.count_assignments(loops) > _MAX_CAUSE_ENTRIES:
            return None
        frame = Frame(nest.expand_variables(loops).loops, {}, sizes)
        levels = np.unique(evaluate_table(term, frame))
        if np.isnan(levels).any() or (aggregate.op == "+" and np.isinf(levels).any()):
            return None
        probability = fold_operation("==", term, call("index", levels, call("state", len(parents))))
        causes.append(Contribution(parents, tuple(levels.tolist()), probability))
    return causes


def _compute_totals(op: Reduction, causes: list[Contribution], is_small: bool) -> Any:
    """Return every reachable total; None if there are too many, or rounding could merge them."""
    totals = None
    for levels in (np.array(cause.levels) for cause in causes):
        finite = levels[np.isfinite(levels)]
        # The runtime compares totals to nine decimals. A small dense table is exact instead.
        if np.any(np.abs(finite) > 1e12) or np.any(np.abs(finite - finite.round(6)) > 1e-12):
            return None
        if is_small and np.any(finite * 64 % 1):
            return None
        if totals is not None:
            if len(totals) * len(levels) > 50 * _MAX_TOTALS:
                return None
            levels = {"sum": np.add, "max": np.maximum, "min": np.minimum}[op].outer(totals, levels)
        if len(totals := np.unique(levels.round(9))) > _MAX_TOTALS:
            return None
    return totals
