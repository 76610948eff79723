"""Name resolution: maps each use of a name to its declaration. It evaluates and loads nothing."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from unicodedata import normalize

from pgmc.ir.naming import RESERVED
from pgmc.semantics.errors import DiagnosticCollector, SemanticError
from pgmc.syntax import ast
from pgmc.syntax.tokens import COMMENT, QUOTED, QUOTES, WORD, format_character, unquote_text

NODE_TYPES = ("real", "count", "features")
_LITERALS = (ast.NumberList, ast.Number, ast.String, ast.StateSet)

type LoopScope = Mapping[str, Symbol]  # the loop variables around a node, by identifier
type _Entry = tuple[ast.Node, ast.Node | None, LoopScope]  # a node to visit, and its parent


@dataclass(frozen=True, eq=False)
class Symbol:
    """A declared name or a loop variable.

    Attributes:
        name: Where it is declared.
        declaration: The statement or clause that declares it.
        declarator: Its part of a declaration; None for a loop variable.
        value: Its value or its states, which a node may share with a later declarator.
    """

    name: ast.Name
    declaration: ast.Declaration | ast.ForClause
    declarator: ast.Declarator | None = None
    value: ast.Expression | None = None

    @property
    def kind(self) -> type:
        return type(self.declaration)

    @property
    def axes(self) -> ast.Expressions:
        return ast.split_subscript(self.declarator.target)[1] if self.declarator else ()


class NameUse(NamedTuple):
    """A name that an expression reads. Function names are not uses: a spec cannot declare any.

    Attributes:
        symbol: None for a built-in name, a state without quotes, or an undeclared name.
        statement: The top-level statement that contains it.
        is_index: Whether it is a whole index, which may be a state without quotes.
    """

    name: ast.Name
    symbol: Symbol | None
    statement: ast.Statement
    loop_scope: LoopScope
    is_index: bool


@dataclass
class SymbolTable:
    """The result of name resolution. Its keys are identifiers, which are in NFC.

    Attributes:
        declared: The symbols of the valid top-level declarations, in source order.
        values: Every top-level symbol other than a domain.
        domains: The domains, which have their own namespace: a node may share a domain's name.
        time: The time variable, if one is declared.
        uses: Every use of a name, in source order.
        unparsed_names: The words of invalid statements, which might have declared them.
    """

    declared: list[Symbol] = field(default_factory=list)
    values: dict[str, Symbol] = field(default_factory=dict)
    domains: dict[str, Symbol] = field(default_factory=dict)
    time: Symbol | None = None
    uses: list[NameUse] = field(default_factory=list)
    unparsed_names: set[str] = field(default_factory=set)

    def __contains__(self, identifier: object) -> bool:
        return identifier in self.values or identifier in self.domains

    def find_symbol(self, identifier: str, is_axis: bool = False) -> Symbol | None:
        """Return a top-level symbol. As an axis or as states, a name prefers a domain to a node."""
        first, second = (self.domains, self.values) if is_axis else (self.values, self.domains)
        return first.get(identifier) or second.get(identifier)

    def find_node_type(self, states: ast.Expression) -> str | None:
        """Return the one of `NODE_TYPES` that the states of a node declaration name, if any."""
        word = ast.get_identifier(ast.split_subscript(states)[0])
        return word if word in NODE_TYPES and word not in self.domains else None


def resolve_names(tree: ast.SyntaxTree, errors: DiagnosticCollector) -> SymbolTable:
    """Return the symbols and name uses of `tree`, and add invalid declarations to `errors`.

    An unresolved name is not an error yet, because it may be a state that a file defines.
    """
    table = SymbolTable()
    for statement in tree.statements:
        for symbol in _list_symbols(statement) if isinstance(statement, ast.Declaration) else ():
            with errors.catch_errors(symbol.name):
                _declare_symbol(table, symbol, errors)
    for statement in tree.statements:
        _resolve_uses(table, statement, errors)
    table.uses.sort(key=lambda use: use.name.start)
    return table


def _list_symbols(declaration: ast.Declaration) -> list[Symbol]:
    symbols, value = [], None
    for declarator in reversed(declaration.declarators):
        name, value = ast.split_subscript(declarator.target)[0], declarator.value or value
        assert isinstance(name, ast.Name)
        symbols.append(Symbol(name, declaration, declarator, value))
    return symbols[::-1]


def _declare_symbol(table: SymbolTable, symbol: Symbol, errors: DiagnosticCollector) -> None:
    name, kind = symbol.name.identifier, symbol.kind
    earlier = [scope[name] for scope in (table.values, table.domains) if name in scope]
    (table.domains if kind is ast.DomainDeclaration else table.values).setdefault(name, symbol)
    for other in earlier:
        if {kind, other.kind} != {ast.DomainDeclaration, ast.NodeDeclaration}:
            line = errors.get_span(other.name).line
            raise SemanticError(t"{name!r} is already declared, on line {line}")
    check_identifier(symbol.name.text, symbol.name)
    if symbol.name.text in RESERVED or not name:
        raise SemanticError(t"{name!r} cannot be a name", hint=name and f"write `{name}`")
    if kind is ast.TimeDeclaration:
        if table.time:
            raise SemanticError(t"the time variable is already {table.time.name.identifier!r}")
        table.time = symbol
    table.declared.append(symbol)


def check_identifier(text: str, location: ast.Node) -> None:
    """Raise `SemanticError` if the unquoted word `text` has a character that no name can have."""
    if text[0] not in QUOTES and not text.isidentifier():
        char = format_character(next((c for c in text if not f"a{c}".isidentifier()), text[0]))
        hint = "replace it, or write the name in backticks"
        raise SemanticError(f"{char} cannot be part of a name", location, hint)


def _resolve_uses(table: SymbolTable, root: ast.Statement, errors: DiagnosticCollector) -> None:
    # Syntax may be nested beyond Python's recursion limit.
    stack: list[_Entry] = [(root, None, {})]
    while stack:
        node, parent, scope = stack.pop()
        children: Sequence[ast.Node] = ()
        match node:
            case ast.Name(identifier=name):
                is_axis = type(parent) in (ast.Declarator, ast.Domain)
                symbol = scope.get(name) or table.find_symbol(name, is_axis)
                is_index = isinstance(parent, ast.Subscript) and node is not parent.base
                table.uses.append(NameUse(node, symbol, root, scope, is_index))
            case ast.KeyedTable():
                children = [row.value for row in node.rows]
            case ast.Call(arguments=children):
                if ast.match_call(node, "load") and ast.is_name(children[-1], "text"):
                    children = children[: max(len(children) - 1, 1)]
            case ast.Generator(element=body) | ast.ForStatement(body=body):
                stack += _enter_clauses(node.clauses, body, scope)
            case ast.Declaration() if parent:
                errors.is_complete = False
                hint = "move it out; a node array is declared once, as in `node s[10];`"
                for symbol in _list_symbols(node):
                    errors.add_error("a declaration cannot be inside a block", symbol.name, hint)
            case ast.Declarator():
                stack += [(axis, node, scope) for axis in ast.split_subscript(node.target)[1]]
                stack += [(node.value, root, scope)] if node.value else []
            case ast.Domain() if isinstance(root, ast.NodeDeclaration):
                is_type = table.find_node_type(node.states)
                children = ast.split_subscript(node.states)[1] if is_type else [node.states]
            case ast.InvalidStatement():
                words = filter(None, re.findall(f"{COMMENT}|({QUOTED}|{WORD})", node.text))
                table.unparsed_names |= {normalize("NFC", unquote_text(word)) for word in words}
            case _:
                children = node.list_children()
        stack += [(child, node, scope) for child in children if type(child) not in _LITERALS]


def _enter_clauses(clauses: ast.Clauses, body: ast.Node, scope: LoopScope) -> Iterator[_Entry]:
    """Yield stack entries in which each clause, and `body`, sees the earlier clauses' targets."""
    for clause in clauses:
        yield clause.collection if isinstance(clause, ast.ForClause) else clause, clause, scope
        if isinstance(clause, ast.ForClause):
            scope = {**scope, **{name.identifier: Symbol(name, clause) for name in clause.targets}}
    yield body, clauses[-1], scope
