"""Evaluates the statements and blocks of a spec, other than its declarations."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from pgmc.ir import Assertion, Query
from pgmc.semantics import iteration, scopes
from pgmc.semantics.context import Context
from pgmc.semantics.domains import get_state
from pgmc.semantics.environment import Environment
from pgmc.semantics.errors import SemanticError
from pgmc.semantics.expressions import ExpressionLowerer
from pgmc.semantics.factors import FactorBuilder
from pgmc.semantics.limits import MAX_NESTING
from pgmc.semantics.terms import fold_operation
from pgmc.semantics.undirected import enter_cliques
from pgmc.semantics.values import CliqueSet, Element, UnrollRequired, Value
from pgmc.syntax import ast
from pgmc_engine.definition import FactorTemplate
from pgmc_runtime.nodes import Node

type _Action = Callable[..., None]
type _Body = Sequence[ast.Statement | _Block]


class _Block(NamedTuple):
    """A `for` or an `if`, with only the statements of one pass. A condition is the last clause."""

    clauses: ast.Clauses
    body: _Body
    otherwise: _Body


class StatementEvaluator:
    """Collects a spec's factors, directed `arcs`, undirected `edges`, assertions and queries."""

    def __init__(self, env: Environment) -> None:
        self.env, self.errors, self.factors = env, env.errors, FactorBuilder(env)
        self.arcs: list[scopes.LocatedFactor] = []
        self.edges: list[scopes.LocatedFactor] = []
        self.assertions: list[Assertion] = []
        self.queries: list[Query] = []

    def evaluate_statements(self, statements: Sequence[ast.Statement]) -> None:
        """Evaluate the edges in a first pass, because `cliques` ranges over them, then the rest."""
        for self._is_edge_pass in (True, False):
            self._evaluate_body(ExpressionLowerer(self.env), self._select_statements(statements, 0))
        self.factors.add_table_params()

    def _select_statements(self, statements: Sequence[ast.Statement], depth: int) -> _Body:
        """Return the statements of this pass, within their blocks."""
        selected: list[ast.Statement | _Block] = []
        for node in statements:
            if not isinstance(node, ast.ForStatement | ast.IfStatement):
                selected += [node] * (isinstance(node, ast.EdgeStatement) == self._is_edge_pass)
                continue
            clauses = node.clauses if isinstance(node, ast.ForStatement) else (node.condition,)
            body, other = node.body.statements, isinstance(node, ast.IfStatement) and node.otherwise
            rest: Any = other.statements if isinstance(other, ast.Block) else [other] * bool(other)
            if (inner_depth := depth + len(clauses)) > MAX_NESTING:
                self.errors.add_error(f"this is nested more than {MAX_NESTING} deep", node)
                continue
            bodies = [self._select_statements(b, inner_depth) for b in (body, rest)]
            if any(bodies) or not (self._is_edge_pass or body or rest):
                selected.append(_Block(clauses, *bodies))
        return selected

    def _evaluate_body(self, outer: Context, body: _Body) -> None:
        for node in body:
            match node:
                case ast.FactorStatement():
                    self._run_action(outer, node.head, self.factors.add_factor, node)
                case ast.EdgeStatement():
                    for chain in node.chains:
                        for arrow, *ends in zip(chain.arrows, chain.endpoints, chain.endpoints[1:]):
                            location = ast.Node(ends[0].start, ends[1].end)
                            self._run_action(outer, location, self._add_edge, arrow, *ends)
                case ast.AssertStatement():
                    self._run_action(outer, node, self._add_assertion, node)
                case ast.QueryStatement():
                    self._run_action(outer, node, self._add_query, node)
                case _Block():
                    self._evaluate_block(outer, node)

    def _run_action(self, outer: Context, location: ast.Node, action: _Action, *args: Any) -> None:
        """Call `action` once for all instances of `outer`; or unroll the loops that it requires."""
        with self.errors.catch_errors(location):
            try:
                action(context := outer.fork_context(), *args)
            except UnrollRequired as unroll:
                error_count = len(self.errors.diagnostics)
                for inner in iteration.unroll_loops(context, outer, unroll.names):
                    self._run_action(inner, location, action, *args)
                    if len(self.errors.diagnostics) > error_count:
                        break

    def _evaluate_block(self, outer: Context, block: _Block) -> None:
        if not outer.nest.instance_count:
            return
        if not block.clauses:
            self._evaluate_body(outer, block.body)
        elif isinstance(clause := block.clauses[0], ast.ForClause):
            self._run_action(outer, clause.collection, self._evaluate_loop, clause, block)
        else:
            self._run_action(outer, clause, self._evaluate_branches, clause, block)

    def _evaluate_loop(self, context: Context, clause: ast.ForClause, block: _Block) -> None:
        for inner in self._enter_loop(context, clause):
            self.errors.count_steps(0 if inner is context else 10)
            self._evaluate_block(inner, block._replace(clauses=block.clauses[1:]))

    def _enter_loop(self, context: Context, clause: ast.ForClause) -> Iterable[Context]:
        value = isinstance(clause.collection, ast.Name) and context.lower(clause.collection)
        if not isinstance(value, CliqueSet):
            return iteration.enter_loop(context, clause)
        if self._is_edge_pass:
            raise SemanticError("the cliques come from the edges, so they cannot add any")
        if len(clause.targets) > 1:
            hint = "`pairs(Q)` gives a clique's pairs"
            raise SemanticError("a loop over cliques has one name", hint=hint)
        return enter_cliques(context, clause.targets[0].identifier, self.edges, value.is_maximal)

    def _evaluate_branches(self, context: Context, node: ast.Expression, block: _Block) -> None:
        def to_condition(value: Value) -> Value:
            return context.require_loop_term(context.to_boolean(value), "an `if` block")

        test = context.lower(node, to_condition)
        for body, condition in (block.body, test), (block.otherwise, fold_operation("not", test)):
            if body:
                iteration.add_condition(inner := context.fork_context(), condition)
                self._evaluate_block(inner, _Block((), body, ()))

    def _add_edge(self, context: Context, arrow: str, *ends: ast.Expression) -> None:
        scope = [scopes.lower_element(context, end) for end in ends][:: -1 if arrow == "<-" else 1]
        scopes.check_scope(context, scope, is_directed := arrow != "--")
        refs = tuple(element.ref for element in scope)
        template = FactorTemplate("", "p" if is_directed else "psi", refs, None)
        factor = scopes.locate_factor(context, template, ast.Node(ends[0].start, ends[1].end))
        (self.arcs if is_directed else self.edges).append(factor)

    def _add_assertion(self, context: Context, node: ast.AssertStatement) -> None:
        left, right, given = (_list_names(context, g) for g in (node.left, node.right, node.given))
        span = self.errors.get_span(node)
        self.assertions.append(Assertion(left, right, given, not node.is_negated, span))

    def _add_query(self, context: Context, node: ast.QueryStatement) -> None:
        self.queries.append(Query(*(_list_names(context, g) for g in (node.targets, node.given))))


def _list_names(context: Context, nodes: ast.Expressions) -> tuple[str, ...]:
    """Return the names of whole nodes and of elements, as callers write them."""

    def lower_names(node: ast.Expression) -> list[str]:
        if isinstance(value := scopes.lower_reference(context, node), Node):
            return [value.name]
        return [_format_element(context, e, node) for e in scopes.lower_elements(context, [node])]

    return tuple([*names for names, _ in iteration.expand_generators(context, nodes, lower_names)])


def _format_element(context: Context, element: Element, location: ast.Node) -> str:
    ref, node = element
    if ref.lag is not None:
        hint = t"write {node.name}[2], for instance"
        raise SemanticError("this needs a numbered step", location, hint)
    offsets = [context.require_constant(index, "an index") for index in ref.indices]
    labels = [ref.step] * (ref.step is not None) + [*map(get_state, node.axes, offsets)]
    return f"{node.name}[{','.join(map(str, labels))}]" if labels else node.name
