"""The abstract syntax tree (AST).

Nodes are immutable. They keep their parentheses and the text of their literals, in which
full-width characters are normalized. Equality ignores offsets, so that trees of differently
formatted text compare equal. `SyntaxTree.tokens` adds the comments, whitespace and punctuation.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, dataclass_transform
from unicodedata import normalize

from pgmc.diagnostics import Diagnostic, Source
from pgmc.syntax.tokens import Token, TokenKind, normalize_fullwidth, unquote_text

type Clauses = Sequence[ForClause | Expression]  # an expression is the condition of an `if`
type Expressions = Sequence[Expression]  # a tuple, in a node


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class _FrozenDataclass:
    """Makes its subclasses frozen dataclasses. Sharing these methods halves the import time."""

    def __init_subclass__(cls) -> None:
        if cls.__annotate__:
            dataclass(frozen=True, eq=False, repr=False)(cls)

    def _list_values(self) -> tuple[object, ...]:
        return tuple(vars(self)[f.name] for f in fields(self) if f.compare)  # type: ignore[arg-type]

    def __eq__(self, other: Any) -> bool:
        return type(self) is type(other) and self._list_values() == other._list_values()

    def __hash__(self) -> int:
        return hash(self._list_values())

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self._list_values()}"


class Node(_FrozenDataclass):
    """The characters `start` to `end` (exclusive) of a spec. A plain `Node` is only a location."""

    start: int = field(compare=False)
    end: int = field(compare=False)

    def list_children(self) -> list[Node]:
        """Return the nodes directly below this one, in source order."""
        values = map(vars(self).get, self.__match_args__)
        return [n for v in values for n in (v if type(v) is tuple else [v]) if isinstance(n, Node)]

    def walk_nodes(self) -> Iterator[Node]:
        """Yield this node and its descendants in preorder. The depth is not limited."""
        stack = [self]
        while stack:
            yield (node := stack.pop())
            stack += reversed(node.list_children())


class Expression(Node):
    """A formula or a table. `parentheses` locates each pair around its span, innermost first."""

    parentheses: tuple[Node, ...] = field(default=(), kw_only=True)


class Name(Expression):
    """An identifier, or any text in backticks."""

    text: str

    @property
    def spelling(self) -> str:
        """The name without backticks or escapes."""
        return unquote_text(self.text)

    @cached_property
    def identifier(self) -> str:
        """The key that matches a use to its declaration: unquoted, and in NFC."""
        return normalize("NFC", self.spelling)


class Number(Expression):
    """A number without a sign."""

    text: str


class String(Expression):
    """Quoted text. `text` includes the quotes."""

    text: str


class NumberList(Expression):
    """`[0.2, 0.8]`: a list of plain numbers. It is one leaf, so that large tables parse quickly."""

    text: str


class Open(Expression):
    """`...`"""


class Generator(Expression):
    """`element for ... in ... if ...`"""

    element: Expression
    clauses: Clauses


class Collection(Expression):
    """`[a, b]`, `(a, b)` or `{a, b}`."""

    bracket: str
    items: Expressions


class Range(Expression):
    """`first..last`"""

    first: Expression
    last: Expression


class Subscript(Expression):
    """`base[i, j]`"""

    base: Expression
    indices: Expressions


class Call(Expression):
    """`function(arguments)`"""

    function: Name
    arguments: Expressions


class Cause(Expression):
    """`condition: strength`, an argument of `noisy_or`. The leak, `else`, has no condition."""

    condition: Expression | None
    strength: Expression


class Unary(Expression):
    """`+a`, `-a` or `not a`."""

    operator: str
    operand: Expression


class Chain(Expression):
    """Operands joined by binary operators of one precedence level."""

    operators: tuple[str, ...]
    operands: Expressions


class Sum(Chain):
    """`a + b - c`"""


class Product(Chain):
    """`a * b / c // d % e`, or `a ** b`."""


class Comparison(Chain):
    """`a < b <= c`"""


class Logical(Chain):
    """`a and b and c`, or `a or b or c`."""


class Membership(Expression):
    """`element in collection`, or `not in`."""

    element: Expression
    is_negated: bool
    collection: Expression


class Conditional(Expression):
    """`then if condition else otherwise`"""

    then: Expression
    condition: Expression
    otherwise: Expression


class Row(Node):
    """`key, key: value`. Keys are as written: states with their quotes, `*` or `else`."""

    keys: tuple[str, ...]
    value: Expression
    has_parentheses: bool = False


class KeyedTable(Expression):
    """`{row; row}`"""

    rows: tuple[Row, ...]


class State(Node):
    """A name, quoted text or a signed number that stands for a state."""

    text: str


class StateSet(Expression):
    """`{low, high}`"""

    states: tuple[State, ...]


class Domain(Expression):
    """The states of a node or of a domain: `states else fallback`."""

    states: Expression
    fallback: State | None


class ForClause(Node):
    """`targets in collection`, in a `for` statement or a generator."""

    targets: tuple[Name, ...]
    collection: Expression
    has_parentheses: bool = False


class Statement(Node):
    """A statement. Its span excludes the final `;`."""


class InvalidStatement(Statement):
    """Text that the parser skipped after a syntax error."""

    text: str


class Declarator(Node):
    """`name[axes]`, with the states or the value that directly follow it."""

    target: Name | Subscript
    value: Expression | None


class Declaration(Statement):
    """A keyword and its declarators."""

    declarators: tuple[Declarator, ...]


class NodeDeclaration(Declaration):
    """`node a, b : states` or `input ...`. States also apply to the declarators before them."""

    is_input: bool


class DomainDeclaration(Declaration):
    """`domain name = states`"""


class ConstDeclaration(Declaration):
    """`const name[axes] = value`"""


class ParamDeclaration(Declaration):
    """`param w[axes] = value`, or `fixed param ...`."""

    is_fixed: bool


class TimeDeclaration(Declaration):
    """`time name`"""


class EdgeChain(Node):
    """`a -> b <- c -- d`"""

    arrows: tuple[str, ...]
    endpoints: Expressions


class EdgeStatement(Statement):
    """`edge chain, chain`"""

    chains: tuple[EdgeChain, ...]


class CpdHead(Node):
    """`p(child == state | parents)`"""

    child: Expression
    state: State | None
    parents: Expressions


class CliqueHead(Node):
    """`clique <scope>`; the brackets are optional around one item."""

    scope: Expressions
    has_brackets: bool


class FactorStatement(Statement):
    """A `p` or a `clique` statement. Its modifiers are `fixed` and `each`."""

    modifiers: tuple[str, ...]
    head: CpdHead | CliqueHead
    kind: Literal["p", "psi", "energy"]
    value: Expression


class AssertStatement(Statement):
    """`assert left _||_ right | given`, or `assert not ...`."""

    is_negated: bool
    left: Expressions
    right: Expressions
    given: Expressions = ()


class QueryStatement(Statement):
    """`query targets | given`"""

    targets: Expressions
    given: Expressions = ()


class Block(Node):
    """Statements in braces."""

    statements: tuple[Statement, ...]


class ForStatement(Statement):
    """`for clauses { body }`. The last clause may be a condition."""

    clauses: Clauses
    body: Block


class IfStatement(Statement):
    """`if condition { body } else ...`"""

    condition: Expression
    body: Block
    otherwise: Block | IfStatement | None = None


class SyntaxTree(Node):
    """A whole spec, valid or not. `diagnostics` are its syntax errors."""

    statements: tuple[Statement, ...]
    source: Source = field(compare=False)
    diagnostics: tuple[Diagnostic, ...] = field(compare=False)

    @cached_property
    def tokens(self) -> tuple[Token, ...]:
        """Every token, including comments and whitespace. Their texts concatenate to the source.

        No token crosses the boundary of a node, which is what separates the `<` and `-` of `a<-1`.
        """
        text, normalized = self.source.text, normalize_fullwidth(self.source.text)
        pattern = re.compile("|".join(f"(?P<{kind.name}>{kind.value})" for kind in TokenKind))
        offsets = sorted({i for node in self.walk_nodes() for i in (node.start, node.end)})
        return tuple(
            Token(TokenKind[str(match.lastgroup)], text[slice(*match.span())], *match.span())
            for start, end in pairwise(offsets)
            for match in pattern.finditer(normalized, start, end)
        )


def get_identifier(node: Node | None) -> str | None:
    """Return the identifier of a `Name`, and None for any other node."""
    return node.identifier if isinstance(node, Name) else None


def is_name(node: Node, identifier: str) -> bool:
    return isinstance(node, Name) and node.identifier == identifier


def match_call(node: Node, name: str) -> Expressions | None:
    """Return the arguments if `node` is a call of the function `name`, and otherwise None."""
    return node.arguments if isinstance(node, Call) and is_name(node.function, name) else None


def split_subscript(node: Expression) -> tuple[Expression, Expressions]:
    """Return the base and the indices of `base[indices]`; any other node has no indices."""
    return (node.base, node.indices) if isinstance(node, Subscript) else (node, ())
