"""Iteration: generators are expanded, and `for` blocks become loops of the factor template."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmc.semantics import terms, values
from pgmc.semantics.context import Context
from pgmc.semantics.csv_tables import check_header, read_loop_column, read_states, select_columns
from pgmc.semantics.domains import get_state
from pgmc.semantics.errors import SemanticError
from pgmc.semantics.indexing import select_elements, select_entry
from pgmc.semantics.limits import MAX_NESTING
from pgmc.semantics.loop_nest import LoopNest
from pgmc.semantics.values import ArrayValue, CsvTable, Element, LoopColumn, StateValue, Value
from pgmc.syntax import ast
from pgmc.syntax.recovery import GENERATOR_HINT
from pgmc_engine.definition import Ref
from pgmc_engine.factors.expressions import ELEMENTWISE, Expr, call
from pgmc_engine.factors.formulas import Range, Rows, Term, Where, evaluate_per_instance
from pgmc_engine.factors.unroll import rewrite
from pgmc_runtime.errors import pluralize
from pgmc_runtime.nodes import Domain, Node, State

_MIN_VECTORIZED_ITEMS = 33  # below this, a loop tests a generator's condition faster than numpy


def list_items(context: Context, value: Value) -> Sequence[Any]:
    """Return the items of a collection; raise `SemanticError` if `value` is none."""
    if isinstance(value, Node) and not value.is_temporal:
        return select_elements(context, value, Ref(value.name))
    if isinstance(value, Element) and value.node.width is not None:
        value = context.read_element(value)
    if isinstance(value, list | Domain):
        items = value if isinstance(value, list) else _require_states(context, value)
        context.errors.count_steps(len(items))
        return items
    if isinstance(value, ArrayValue):
        _require_states(context, value.axes[0])
        context.errors.count_steps(value.axes[0].size)
        return [select_entry(context, value, offset) for offset in range(value.axes[0].size)]
    if isinstance(value, CsvTable):
        check_header(value)
        context.errors.count_steps(len(value.columns[0]))
        return _zip_columns([read_states(value, index) for index in range(len(value.columns))])
    actual = values.describe_value(value)
    raise SemanticError(t"expected a range, a list or a domain, found {actual}")


def _zip_columns(columns: Sequence[list[State]]) -> list[Any]:
    return columns[0] if len(columns) == 1 else [list(row) for row in zip(*columns)]


def _require_states(context: Context, domain: Domain) -> Sequence[State]:
    if domain.states is None and not context.scope:
        raise SemanticError(t"the states of {domain.name!r} are not known until it is fitted")
    context.reads_open_domain |= domain.states is None
    return [0] if domain.states is None else domain.states


def _list_targets(clause: ast.ForClause) -> list[str]:
    return [target.identifier for target in clause.targets]


def expand_generators(
    context: Context, nodes: ast.Expressions, lower_item: Callable[[Any], Any], masks: bool = False
) -> list[tuple[Any, Term]]:
    """Apply `lower_item` to each of `nodes`, and to each item of the generators among them.

    Returns:
        Each result with its mask. That is 1, unless `masks` admits a generator's condition
        that is not known at build time.
    """
    results: list[tuple[Any, Term]] = []

    def expand_clauses(item: ast.Expression, clauses: ast.Clauses, mask: Term) -> None:
        if not clauses:
            results.append((lower_item(item), mask))
        elif isinstance(clause := clauses[0], ast.ForClause):
            items, rest = _filter_items(context, clause, clauses[1:])
            context.generator_names |= set(names := _list_targets(clause))
            for value in items:
                context.bindings.update(zip(names, _unpack_item(context, clause, value)))
                expand_clauses(item, rest, mask)
        elif isinstance(test := context.lower(clause, to_condition), Expr):
            with context.assume_condition(test):
                expand_clauses(item, clauses[1:], test if mask == 1 else call("all", mask, test))
        elif test:
            expand_clauses(item, clauses[1:], mask)

    def to_condition(value: Value) -> Term:
        test = context.to_boolean(value)
        return test if masks else context.require_constant(test, "this condition")

    for node, following in pairwise([*nodes, None]):
        assert node
        if not isinstance(node, ast.Generator):
            results.append((lower_item(node), 1))
            continue
        if isinstance(following, ast.Membership) and context.is_undeclared(following.element):
            message = t"expected `for` before {ast.get_identifier(following.element)!r}"
            raise SemanticError(message, following.element, GENERATOR_HINT)
        if len(node.clauses) > MAX_NESTING:
            raise SemanticError(f"this has more than {MAX_NESTING} clauses", node)
        outer = context.bindings, context.generator_names
        context.bindings = dict(context.bindings)
        try:
            expand_clauses(node.element, node.clauses, 1)
        finally:
            context.bindings, context.generator_names = outer
    return results


def _filter_items(context: Context, clause: ast.ForClause, rest: ast.Clauses) -> tuple[Any, Any]:
    """Return the items of `clause`, and the clauses of `rest` that remain to be applied."""
    value = _lower_collection(context, clause)
    if rest and isinstance(rest[0], ast.Expression):
        with suppress(SemanticError, values.UnrollRequired):  # they may not arise item by item
            if (items := _filter_rows(context, clause, value, rest[0])) is not None:
                return items, rest[1:]
    try:
        return list_items(context, value), rest
    except SemanticError as error:
        raise SemanticError(error.message, clause.collection, error.hint) from None


def _filter_rows(context: Context, clause: ast.ForClause, value: Value, node: Any) -> Any:
    """Return the items that satisfy the condition `node`; None unless numpy can test them all."""
    if isinstance(value, Domain) and value.states and len(clause.targets) == 1:
        columns = [context.env.get_loop_column(value)]
    else:
        columns = _list_columns(context, clause, value)
    if not columns or (count := len(columns[0].numbers)) < _MIN_VECTORIZED_ITEMS:
        return None
    inner, names = context.fork_context(), _list_targets(clause)
    inner.generator_names = context.generator_names.union(names)
    loops = dict(zip(bind_columns(inner, names, columns), (column.numbers for column in columns)))
    test = inner.lower(node, inner.to_boolean)
    if inner.reads_open_domain or terms.list_free_variables(test) - {("loop", n) for n in loops}:
        return None
    rows = np.flatnonzero(evaluate_per_instance(test, loops, count))
    context.reads_block_variable |= inner.reads_block_variable
    context.errors.count_steps(len(rows) + count // 500)
    return _zip_columns([column.select_states(rows) for column in columns])


def _list_columns(context: Context, clause: ast.ForClause, value: Value) -> list[LoopColumn]:
    """Return a column for each target, if `value` is a file or a constant array; else nothing."""
    if isinstance(value, CsvTable):
        check_header(value)
        columns = [read_loop_column(value, index) for index in range(len(value.columns))]
    else:
        is_array = isinstance(value, ArrayValue) and not (context.reads_open_domain or value.origin)
        numbers = values.get_constant(value) if is_array else None  # type: ignore[arg-type]
        if numbers is None or numbers.ndim != min(len(clause.targets), 2):
            return []
        columns = [*map(LoopColumn, np.atleast_2d(numbers.T))]
    _check_width(clause, len(columns))
    return columns


def _lower_collection(context: Context, clause: ast.ForClause) -> Value:
    value: Value = context.lower(clause.collection)
    return select_columns(value, _list_targets(clause)) if isinstance(value, CsvTable) else value


def _unpack_item(context: Context, clause: ast.ForClause, item: Value) -> Sequence[Value]:
    if len(clause.targets) == 1:
        return [item]
    parts = list_items(context, item) if isinstance(item, list | ArrayValue) else [item]
    _check_width(clause, len(parts))
    return parts


def _check_width(clause: ast.ForClause, width: int) -> None:
    if width != len(clause.targets):
        names = pluralize(len(clause.targets), "name")
        message = f"each item here has {pluralize(width, 'value')}, but the loop has {names}"
        raise SemanticError(message, clause.collection)


def enter_loop(context: Context, clause: ast.ForClause) -> Iterable[Context]:
    """Return the contexts inside a `for` block.

    That is `context` itself with a loop added, unless the items do not fit the rows of an array.
    """
    node, names = clause.collection, _list_targets(clause)
    item: Value

    def to_bound(value: Value) -> Term:
        return context.require_loop_term(context.to_number(value), "a range")

    if isinstance(node, ast.Range):
        _check_width(clause, 1)
        first, last = context.lower(node.first, to_bound), context.lower(node.last, to_bound)
        item = _add_range(context, names[0], last, first)
    elif columns := _list_columns(context, clause, value := _lower_collection(context, clause)):
        bind_columns(context, names, columns)
        return [context]
    elif isinstance(value, Domain) and value.states is not None:
        item = StateValue(_add_range(context, names[0], value.size - 1), value)
        item = context.to_number(item) if isinstance(value.states, range) else item
    elif isinstance(value, Node) and not value.is_temporal:
        offsets = tuple(_add_range(context, "#" + names[0], size - 1) for size in value.shape)
        item = Element(Ref(value.name, offsets), value)
    elif isinstance(value, ArrayValue) and not context.reads_open_domain:
        context.require_loop_term(value.term, "a loop")
        offset = _add_range(context, "#" + names[0], value.axes[0].size - 1)
        item = select_entry(context, value, offset)
    else:
        items = context.lower(node, lambda value: list_items(context, value))
        return _enter_rows(context, names, [_unpack_item(context, clause, item) for item in items])
    context.bindings.update(zip(names, _unpack_item(context, clause, item)))
    return [context]


def _enter_rows(context: Context, names: list[str], rows: list[Sequence[Any]]) -> Iterator[Context]:
    if rows and all(type(cell) in (str, int, float, bool) for row in rows for cell in row):
        bind_columns(context, names, [*map(values.make_loop_column, zip(*rows))])
        yield context
        return
    for row in rows:
        (inner := context.fork_context()).bindings.update(zip(names, row))
        yield inner


def _add_range(context: Context, name: str, last: Term, first: Term = 0) -> Expr:
    context.nest.add_loop(Range(name := context.nest.make_unique_name(name), first, last))
    return call("loop", name)


def bind_columns(context: Context, names: list[str], columns: list[LoopColumn]) -> list[str]:
    """Add a loop over the rows of `columns`, bind `names` to them, and return its variables."""
    variables = []
    for index, (name, (_, labels)) in enumerate(zip(names, columns)):
        variables.append(context.nest.make_unique_name(name + "'" * names[:index].count(name)))
        term = call("loop", variables[-1])
        context.bindings[name] = StateValue(term, labels, is_declared=False) if labels else term
    context.nest.add_loop(Rows(tuple(variables), _stack_columns([c.numbers for c in columns])))
    return variables


def _stack_columns(columns: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Return the matrix of `columns`, as integers if all values are."""
    rows = np.stack(columns, axis=1)
    is_exact = rows.dtype.kind != "f" or np.all((abs(rows) < 2**53) & (rows == rows.round()))
    return rows.astype(np.int64) if is_exact else rows


def add_condition(context: Context, condition: Term) -> None:
    """Keep the instances that satisfy `condition`. Each conjunct is a filter, as it reads less."""
    if isinstance(condition, Expr) and condition.op == "all":
        for conjunct in condition.args:
            add_condition(context, conjunct)
    elif isinstance(condition, Expr) or not condition:
        context.nest.add_loop(Where(condition))


def unroll_loops(context: Context, outer: Context, names: set[str]) -> Iterator[Context]:
    """Yield a context for each assignment of the loop variables `names`, as constants.

    Args:
        context: The context that raised `UnrollRequired`; it has the loops.
        outer: The context that the statement started in; it has the bindings.
    """
    unrolled, others = sorted(names), [name for name in context.nest.names if name not in names]
    context.errors.count_steps(context.nest.instance_count // 100)
    rows = _stack_columns(context.nest.evaluate_terms([call("loop", n) for n in unrolled + others]))
    _, first_rows, labels = np.unique(rows[:, : len(unrolled)], True, True, axis=0)
    context.errors.count_steps(20 * len(first_rows))
    groups = np.split(rows[np.argsort(labels, kind="stable")], np.cumsum(np.bincount(labels))[:-1])
    for group in (groups[index] for index in np.argsort(first_rows)):
        assignment = dict(zip(unrolled, map(terms.narrow_number, group[0].tolist())))
        nest = LoopNest()
        if others or len(group) > 1:
            nest.add_loop(Rows(tuple(others or unrolled), group[:, -len(others or unrolled) :]))
        constants = {name: _substitute(value, assignment) for name, value in outer.bindings.items()}
        yield type(context)(context.env, nest, constants)


def _substitute(value: Any, assignment: dict[str, int | float]) -> Any:
    """Return `value` with the numbers of `assignment` in place of loop variables."""

    def replace_term(term: Any) -> Any:
        if not isinstance(term, Expr) or terms.list_reads(term, "loop").isdisjoint(assignment):
            return None
        if term.op == "loop":
            return assignment[term.args[0]]
        args = rewrite(term.args, replace_term)
        if term.op in ELEMENTWISE or (term.op == "choose" and value is term):
            return terms.fold_operation(term.op, *args)
        return terms.fold_lookup(*args) if term.op == "index" else Expr(term.op, args)

    match value:
        case list():
            return [_substitute(item, assignment) for item in value]
        case StateValue():
            if isinstance(index := rewrite(value.state_index, replace_term), Expr):
                return value._replace(state_index=index)
            return get_state(value.domain, index)
        case Element():
            return value._replace(ref=rewrite(value.ref, replace_term))
        case ArrayValue(origin=origin):
            origin = origin and (origin[0], _substitute(origin[1], assignment))
            return value._replace(term=rewrite(value.term, replace_term), origin=origin)
    return rewrite(value, replace_term) if isinstance(value, Expr) else value
