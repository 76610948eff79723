"""Parses text into the AST."""

import re
from dataclasses import replace
from functools import cache
from typing import Any

from lark import Lark, Token, UnexpectedInput

from pgmc.diagnostics import Source
from pgmc.syntax import ast
from pgmc.syntax.ast import Expression
from pgmc.syntax.recovery import ErrorRecovery
from pgmc.syntax.tokens import QUOTED, normalize_fullwidth
from pgmc_grammar import load_pgm_parser

type Children = list[Any]

_PLAIN_ROW = rf"""\s*+((?>[^:"'`]++|{QUOTED})++):\s*+(\[[^\]]*+\])\s*+[;,]?"""
_ROW_KEY = rf"{QUOTED}|[^\s,]+"


def parse_source(source: Source) -> ast.SyntaxTree:
    """Return the tree of any text. A syntax error gives a diagnostic and an `InvalidStatement`."""
    text = re.sub("^\ufeff", " ", normalize_fullwidth(source.text))
    parser: Any = _get_parser().parse_interactive(text, start="statements")
    recovery = ErrorRecovery(parser, text, source)
    while True:
        try:
            statements = parser.resume_parse()
        except UnexpectedInput as error:
            recovery.recover_from(error)
            continue
        statements = (*recovery.earlier_statements, *statements)
        return ast.SyntaxTree(0, len(text), statements, source, tuple(recovery.diagnostics))


def parse_value(text: str) -> Expression | None:
    """Return the tree of one expression or table, or None if `text` has a syntax error."""
    try:
        return _get_parser().parse(normalize_fullwidth(text), start="value")  # type: ignore[return-value]
    except UnexpectedInput:
        return None


@cache
def _get_parser() -> Lark:
    return load_pgm_parser(_TreeBuilder())


def _get_span(children: Children) -> tuple[Any, Any]:
    """Return the start of the first child and the end of the last, including parentheses."""
    first, last = children[0], children[-1]
    start = first.start_pos if isinstance(first, Token) else _get_outermost(first).start
    return start, last.end_pos if isinstance(last, Token) else _get_outermost(last).end


def _get_outermost(child: Any) -> Any:
    return child.parentheses[-1] if isinstance(child, Expression) and child.parentheses else child


def _drop_tokens(children: Children) -> tuple[Any, ...]:
    return tuple(child for child in children if not isinstance(child, Token))


def _make_leaf_builder(node_type: Any) -> Any:
    return staticmethod(lambda c: node_type(c[0].start_pos, c[0].end_pos, c[0].value))


def _make_chain_builder(node_type: Any) -> Any:
    return staticmethod(lambda c: node_type(*_get_span(c), (*map(str, c[1::2]),), (*c[::2],)))


def _make_node_builder(node_type: Any) -> Any:
    """For a rule whose children, other than tokens, are the fields of `node_type` in order."""
    return staticmethod(lambda c: node_type(*_get_span(c), *_drop_tokens(c)))


def _make_list_builder(node_type: Any) -> Any:
    """For a rule whose children, other than tokens, are the one field of `node_type`."""
    return staticmethod(lambda c: node_type(*_get_span(c), _drop_tokens(c)))


class _TreeBuilder:
    """lark calls the method that is named after a rule of the grammar, with the rule's children."""

    name = _make_leaf_builder(ast.Name)
    number = _make_leaf_builder(ast.Number)
    string = _make_leaf_builder(ast.String)
    number_list = _make_leaf_builder(ast.NumberList)
    state = _make_leaf_builder(ast.State)
    invalid = _make_leaf_builder(ast.InvalidStatement)
    sum = _make_chain_builder(ast.Sum)
    product = power = _make_chain_builder(ast.Product)
    comparison = _make_chain_builder(ast.Comparison)
    disjunction = conjunction = _make_chain_builder(ast.Logical)
    edge_chain = _make_chain_builder(ast.EdgeChain)
    open = _make_node_builder(ast.Open)
    range = _make_node_builder(ast.Range)
    cause = _make_node_builder(ast.Cause)
    conditional = _make_node_builder(ast.Conditional)
    if_statement = _make_node_builder(ast.IfStatement)
    state_set = _make_list_builder(ast.StateSet)
    edge_statement = _make_list_builder(ast.EdgeStatement)
    const_declaration = _make_list_builder(ast.ConstDeclaration)
    domain_declaration = _make_list_builder(ast.DomainDeclaration)
    time_declaration = _make_list_builder(ast.TimeDeclaration)
    statements = list
    references = modifiers = tuple
    clauses = staticmethod(_drop_tokens)

    def block(self, children: Children) -> ast.Block:
        return ast.Block(*_get_span(children), tuple(children[1]))

    def for_statement(self, children: Children) -> ast.ForStatement:
        return ast.ForStatement(*_get_span(children), _drop_tokens(children[:-1]), children[-1])

    def for_clause(self, children: Children) -> ast.ForClause:
        targets, has_parentheses = _drop_tokens(children[:-1]), children[0] == "("
        return ast.ForClause(*_get_span(children), targets, children[-1], has_parentheses)

    def node_declaration(self, children: Children) -> ast.NodeDeclaration:
        return ast.NodeDeclaration(*_get_span(children), (*children[1:],), children[0] == "input")

    def param_declaration(self, children: Children) -> ast.ParamDeclaration:
        is_fixed = children[0] == "fixed"
        return ast.ParamDeclaration(*_get_span(children), _drop_tokens(children), is_fixed)

    def declarator(self, children: Children) -> ast.Declarator:
        return ast.Declarator(*_get_span(children), children[0], [*children, None][1])

    def domain(self, children: Children) -> ast.Domain:
        return ast.Domain(*_get_span(children), children[0], children[2] if children[1:] else None)

    def cpd_head(self, children: Children) -> ast.CpdHead:
        state = children[4] if children[3] == "==" else None
        parents = children[-2] if children[-3] == "|" else ()
        return ast.CpdHead(*_get_span(children), children[2], state, parents)

    def clique_head(self, children: Children) -> ast.CliqueHead:
        has_brackets = children[1] == "<"
        scope = children[2] if has_brackets else (children[1],)
        return ast.CliqueHead(*_get_span(children), scope, has_brackets)

    def factor_statement(self, children: Children) -> ast.FactorStatement:
        modifiers, head, *keyword, value = children
        kind: Any = keyword[0].value if keyword else "p"
        span = _get_span([*modifiers, head, value])
        return ast.FactorStatement(*span, (*map(str, modifiers),), head, kind, value)

    def assert_statement(self, children: Children) -> ast.AssertStatement:
        span = _get_span([children[0], *children[-1]])
        return ast.AssertStatement(*span, children[1] == "not", *_drop_tokens(children))

    def query_statement(self, children: Children) -> ast.QueryStatement:
        return ast.QueryStatement(*_get_span([children[0], *children[-1]]), *children[1:])

    def keyed_table(self, children: Children) -> ast.KeyedTable:
        rows, split_keys = [], re.compile(_ROW_KEY).findall
        for child in children[1:-1]:
            if isinstance(child, ast.Row):
                rows.append(child)
                continue
            offset = child.start_pos
            for match in re.finditer(_PLAIN_ROW, child.value):
                start, end = match.span(2)
                value = ast.NumberList(offset + start, end := offset + end, match[2])
                rows.append(ast.Row(offset + match.start(1), end, (*split_keys(match[1]),), value))
        return ast.KeyedTable(*_get_span(children), tuple(rows))

    def row(self, children: Children) -> ast.Row:
        keys = tuple(token.value for token in children[:-1] if token.value not in ("(", ")"))
        return ast.Row(*_get_span(children), keys, children[-1], children[0] == "(")

    def unary(self, children: Children) -> ast.Unary:
        return ast.Unary(*_get_span(children), children[0].value, children[1])

    def membership(self, children: Children) -> ast.Membership:
        return ast.Membership(*_get_span(children), children[0], children[1] == "not", children[-1])

    def parenthesized(self, children: Children) -> Any:
        inner = children[1]
        return replace(inner, parentheses=(*inner.parentheses, ast.Node(*_get_span(children))))

    def collection(self, children: Children) -> ast.Collection:
        return ast.Collection(*_get_span(children), children[0].value, (*children[1:-1],))

    def call(self, children: Children) -> ast.Call:
        return ast.Call(*_get_span(children), children[0], (*children[1:-1],))

    def subscript(self, children: Children) -> ast.Subscript:
        return ast.Subscript(*_get_span(children), children[0], (*children[1:-1],))

    def generator(self, children: Children) -> ast.Generator:
        return ast.Generator(*_get_span([children[0], *children[1]]), *children)

    def leak(self, children: Children) -> ast.Cause:
        return ast.Cause(*_get_span(children), None, children[1])
