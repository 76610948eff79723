"""The AST is lossless, for valid and for invalid text."""

import random
from dataclasses import FrozenInstanceError
from itertools import pairwise

import pytest
from language.test_bad_input import INVALID_SPECS, SPECS, mutate_spec

from pgmc.diagnostics import Source
from pgmc.syntax import ast
from pgmc.syntax.parser import parse_source, parse_value
from pgmc.syntax.tokens import TokenKind, normalize_fullwidth

EDGE_CASES = [
    "",
    "\ufeffnode 天气：｛晴，“雨”｝；\r\n＃ 注\r\np（天气）＝［０．８，0.2］",
    "const a = ((1_0 + .5e0)) * -(2), b = (1,), c = a<-1, `d e` = 'x#' # end",
    "p(a) = { # first\n (x, -1): [1, 0], y,*:[0,1] ;else: (uniform) }",
    "for (u, v) in e if (u) not in {1, 2,} { each fixed clique u energy = 1;; } if 1 {} else {}",
    "node a } } p(a = ; for i in x { p( $; q",
    "; )" * 200,
    "const c = " + "[" * 5000 + "]" * 5000,
]
KEYWORDS = """node input domain const param time edge p clique psi energy fixed each assert query
    for if else in and or not""".split()  # noqa: SIM905


def parse_text(text):
    return parse_source(Source("m.pgm", text))


def rebuild_text(tree):
    """Return the source from the literal text in the nodes, and from keywords and punctuation.

    The test fails if a name or a literal is only in the tokens, or if spans overlap.
    """
    tokens = {token.start: token for token in tree.tokens}
    parts, stack = [], [tree]
    while stack:
        if isinstance(item := stack.pop(), str) or hasattr(item, "text"):
            parts.append(item if isinstance(item, str) else item.text)
            continue
        children, pieces = item.list_children(), []
        offsets = [item.start, *(i for c in children for i in (c.start, c.end)), item.end]
        assert all(start <= end for start, end in pairwise(offsets))
        keys = "".join(item.keys) if isinstance(item, ast.Row) else ""
        for offset, end, child in zip(offsets[::2], offsets[1::2], [*children, ""]):
            while offset < end:
                kind, text, _, offset = tokens[offset]
                text = normalize_fullwidth(text)
                is_literal = kind in (TokenKind.WORD, TokenKind.NUMBER, TokenKind.STRING)
                assert not is_literal or text in KEYWORDS or text in keys
                pieces.append(text)
            pieces.append(child)
        stack += reversed(pieces)
    return "".join(parts)


def assert_lossless(text):
    tree = parse_text(text)
    assert "".join(token.text for token in tree.tokens) == text
    assert rebuild_text(tree) == normalize_fullwidth(text)


@pytest.mark.parametrize("texts", [SPECS, INVALID_SPECS, EDGE_CASES], ids=["valid", "bad", "edge"])
def test_tree_reproduces_source(texts):
    for text in texts:
        assert_lossless(text)


def test_tree_reproduces_mutated_and_truncated_source():
    rng = random.Random(0)
    for _ in range(200):
        assert_lossless(mutate_spec(rng, SPECS + INVALID_SPECS))
        assert_lossless((text := rng.choice(SPECS))[: rng.randrange(len(text))])


def test_equality_ignores_layout_but_not_parentheses_or_literal_text():
    assert parse_text("node a;p(a)=1+2") == parse_text("node a; # note\n p( a ) = 1 + 2;")
    assert len({parse_value(text) for text in ["1.0", "1.00", "(1.0)", "((1.0))", " (1.0)"]}) == 4
    assert parse_value("a + b") != parse_value("a * b")


def test_nodes_are_immutable():
    with pytest.raises(FrozenInstanceError):
        parse_value("a").text = "b"


def test_comments_are_tokens_and_operators_follow_the_grammar():
    tokens = parse_text('edge a<-b; # one\nconst c = d<-1, e = "#"; # two').tokens
    assert [t.text for t in tokens if t.kind is TokenKind.COMMENT] == ["# one", "# two"]
    assert [t.text for t in tokens if "<" in t.text] == ["<-", "<"]


def test_invalid_statement_keeps_its_position_among_valid_ones():
    tree = parse_text("node a; if 1 { p(a = 1; query a; } edge a")
    assert [type(node) for node in tree.statements[1].body.statements] == [
        ast.InvalidStatement,
        ast.QueryStatement,
    ]
    assert tree.statements[2].text == "edge a"
    assert len(tree.diagnostics) == 2
