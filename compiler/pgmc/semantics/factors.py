"""Lowers `p` and `clique` statements to factor templates, and their tables to params."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pgmc.ir import MAX_TABLE_SIZE
from pgmc.ir.naming import make_unique_name
from pgmc.semantics import scopes
from pgmc.semantics.const_eval import check_body, compute_instance_tables
from pgmc.semantics.context import Context
from pgmc.semantics.distributions import lower_distribution
from pgmc.semantics.domains import is_boolean, make_axes
from pgmc.semantics.environment import Environment
from pgmc.semantics.errors import AlreadyReported, SemanticError
from pgmc.semantics.tables import TABLE_LITERALS, TableReader, count_axes, lower_table_value
from pgmc.semantics.terms import fold_lookup, fold_operation, list_reads
from pgmc.semantics.values import CsvTable, get_axes, get_constant
from pgmc.syntax import ast
from pgmc.syntax.tokens import strip_trivia
from pgmc_engine.definition import Body, FactorTemplate, Formula, Table
from pgmc_engine.factors.expressions import call
from pgmc_engine.factors.formulas import Term
from pgmc_runtime.arrays import Floats
from pgmc_runtime.errors import pluralize
from pgmc_runtime.nodes import Domain, Param

type Statement = ast.FactorStatement


@dataclass
class _Table:
    """The table that a statement gives to those of its instances that have the same axes."""

    axes: tuple[Domain, ...]
    name: str = ""
    values: Floats | None = None
    has_instance_axis: bool = False  # whether `values` already has a table for each instance
    computed: list[Floats] = field(default_factory=list)  # the same, from loop variables
    instance_count: int = 0


class FactorBuilder:
    """Collects the factor templates of a spec in `located`."""

    def __init__(self, env: Environment) -> None:
        self.env, self.errors = env, env.errors
        self.located: list[scopes.LocatedFactor] = []
        # By the statement's offset, and then by the states of the table's axes.
        self._tables: dict[int, tuple[Statement, dict[Hashable, _Table]]] = {}

    def add_factor(self, context: Context, statement: Statement) -> None:
        """Add one template for all instances of the loops of `context`."""
        if isinstance(head := statement.head, ast.CpdHead):
            child = scopes.lower_element(context, head.child)
            scope = [*scopes.lower_elements(context, head.parents), child]
        else:
            scope = scopes.lower_elements(context, head.scope)
        scopes.check_scope(context, scope, statement.kind == "p")
        context.scope, context.reads_block_variable = scope, False
        name, body = strip_trivia(self.errors.get_span(head).text), None
        try:
            body = self._lower_body(context, statement, name)
        except SemanticError as error:  # the scope still counts, so that the graph can be checked
            self.errors.add_error(error.message, error.location or statement.value, error.hint)
        except AlreadyReported:
            pass
        template = FactorTemplate(name, statement.kind, tuple(ref for ref, _ in scope), body)
        self.located.append(scopes.locate_factor(context, template, head))

    def _lower_body(self, context: Context, statement: Statement, title: str) -> Body | None:
        head, body = statement.head, None
        if isinstance(head, ast.CpdHead) and not isinstance(statement.value, ast.Open):
            body = lower_distribution(context, head, statement.value)
        body = body or self._lower_table(context, statement, title)
        if isinstance(body, Table | None):
            return body
        if (params := list_reads(body, "param")) and "each" in statement.modifiers:
            hint = "give the param an axis, and index it with the loop's variable"
            raise SemanticError("`each` copies a table, but this formula has params", head, hint)
        for name in params if "fixed" in statement.modifiers else ():
            self.env.params[name] = self.env.params[name]._replace(fixed=True)
        if context.reads_open_domain:
            return None
        check_body(context, statement.kind, body)
        return body

    def _lower_table(self, context: Context, statement: Statement, title: str) -> Body | None:
        """Return a `Table`; a `Formula` if entries are computed; None for an open density."""
        node, is_each = statement.value, "each" in statement.modifiers
        axes = tuple(n.domain or Domain(()) for _, n in context.scope if n.kind == "discrete")
        if not (is_discrete := len(axes) == len(context.scope)) and isinstance(node, ast.Open):
            return None
        _, tables = self._tables.setdefault(statement.start, (statement, {}))
        key = tuple(a.name if a.states is None else (is_boolean(a), a.states) for a in axes)
        table = tables.get(key) or _Table(axes)
        if (alternatives := ast.match_call(node, "tables")) is not None:
            if (index := [*tables, key].index(key)) >= len(alternatives):
                raise SemanticError("the instances have more shapes than there are tables here")
            node = alternatives[index]
        if key not in tables or table.computed:
            if (term := _read_values(context, statement, node, table)) is not None:
                is_table = is_each and is_discrete and count_axes(context, node)
                if not is_table or (values := compute_instance_tables(context, term)) is None:
                    return Formula(term)
                check_body(context, statement.kind, Formula(term))
                table.computed.append(values)
            table.name = table.name or make_unique_name(title, self.env.param_name_counts)
            tables[key] = table
        first = table.instance_count
        table.instance_count += context.nest.instance_count
        if not is_each:
            return Table(table.name)
        counter = context.nest.add_counter()
        return Table(table.name, fold_operation("+", first, counter) if first else counter)

    def add_table_params(self) -> None:
        """Add a param for each written table, once all of its instances are counted."""
        for statement, tables in self._tables.values():
            with self.errors.catch_errors(statement.value):
                if 0 < len(tables) < len(ast.match_call(statement.value, "tables") or ()):
                    shapes = pluralize(len(tables), "shape")
                    raise SemanticError(f"there are more tables here than the instances' {shapes}")
                for table in tables.values():
                    self.env.params[table.name] = _make_param(statement, table)
                    self.env.value_spans[table.name] = self.errors.get_span(statement.value)


def _read_values(context: Context, statement: Statement, node: Any, table: _Table) -> Term | None:
    """Store the constant entries of `node` in `table`; or return a formula, if they vary."""
    axes, kind = table.axes, statement.kind
    titles = {i: n.name for i, (_, n) in enumerate(context.scope) if n.kind == "discrete"}
    states = [call("state", index) for index in titles]
    if isinstance(node, ast.Open):
        return None
    if any(axis.states is None for axis in axes) and not _is_formula(context, node):
        return None
    reader = TableReader(context, kind, axes, [*titles.values()], states)
    may_stack = "each" in statement.modifiers and not isinstance(node, ast.KeyedTable)
    if may_stack and count_axes(context, node) == len(axes) + 1:
        is_list = isinstance(node, ast.Collection)
        count = len(node.items) if is_list else context.lower(node, context.to_numeric).axes[0].size
        reader = TableReader(context, kind, (*make_axes([count]), *axes), ["each", *reader.titles])
        table.has_instance_axis = True
    if not isinstance(values := reader.read_table(node), np.ndarray):
        return values
    if not context.reads_block_variable and len(axes) == len(context.scope):
        table.values = None if context.reads_open_domain else values
        return None
    if table.has_instance_axis:
        raise SemanticError("a table for each instance cannot read loop variables or real inputs")
    return fold_lookup(values, *states)


def _is_formula(context: Context, node: ast.Expression) -> bool:
    """Return whether `node` can be lowered without the states of the table's axes."""
    if isinstance(node, TABLE_LITERALS) or ast.is_name(node, "uniform"):
        return False
    value = lower_table_value(context, node)
    return not isinstance(value, CsvTable) and (not get_axes(value) or get_constant(value) is None)


def _make_param(statement: Statement, table: _Table) -> Param:
    values, axes, count = table.values, table.axes, table.instance_count
    if "each" in statement.modifiers:
        axes = (*make_axes([count]), *axes)
        if table.computed:
            values = np.concatenate(table.computed)
        elif values is not None and not table.has_instance_axis:
            if count * values.size > MAX_TABLE_SIZE:
                raise SemanticError(f"these tables exceed {MAX_TABLE_SIZE:,} entries in all")
            values = np.repeat(values[None], count, axis=0)
        elif values is not None and len(values) != count:
            tables, instances = pluralize(len(values), "table"), pluralize(count, "instance")
            raise SemanticError(f"this has {tables}, but the statement has {instances}")
    return Param(table.name, values, axes, statement.kind, "fixed" in statement.modifiers)
