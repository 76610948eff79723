"""Describes syntax errors in the language's terms, and resumes parsing after them."""

import re
from copy import copy
from typing import Any

from lark import Token, UnexpectedInput, UnexpectedToken
from lark.parsers.lalr_interactive_parser import InteractiveParser

from pgmc.diagnostics import MAX_ERRORS, Diagnostic, Source, Span
from pgmc.syntax import ast
from pgmc.syntax.tokens import COMMENT, QUOTED, QUOTES, format_character
from pgmc_runtime.errors import find_nearest_name, format_value, truncate

GENERATOR_HINT = "in a generator, each name has its own `for`: for i in ... for j in ..."

_DECLARATION_WORDS = ["node", "input", "domain", "const", "param", "time"]
_SIMPLE_WORDS = [*_DECLARATION_WORDS, "edge", "p", "clique", "fixed", "each", "assert", "query"]
_STATEMENT_WORDS = [*_SIMPLE_WORDS, "for", "if"]
_LEXEME = rf"{QUOTED}|_\|\|_|[^\W\d]\w*|\d+(?:\.\d+)?\w*|\.+|[<>=!&|:-]{{2}}|\S"
_CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}
_PUNCTUATION = "COMMA VBAR COLON EQUAL LPAR LESSTHAN CLOSE RPAR RSQB LBRACE SEMICOLON RBRACE"

# In message order: a terminal, its description, and the terminals that the description covers.
_EXPECTED = [
    ("NODE", "a statement", "FOR IF SEMICOLON PARAM P CLIQUE EACH FIXED RBRACE"),
    ("NUMBER", "a value", "NAME LPAR LSQB LBRACE RPAR RSQB"),
    ("STATE", "a state", ""),
    ("NAME", "a name", "LPAR"),
    ("ARROW", "'->', '<-' or '--'", ""),
    ("INDEPENDENT", "'_||_'", ""),
    ("PSI", "'psi' or 'energy'", ""),
    ("PARAM", "'param'", ""),
    ("P", "'p' or 'clique'", ""),
    ("IN", "'in'", ""),
    *((name, repr(char), "") for name, char in zip(_PUNCTUATION.split(), ",|:=(<>)]{;}")),
    ("ELSE", "'else'", ""),
]
_HINTS = {
    "&&": "write `and`",
    "||": "write `or`; independence is `_||_`",
    "!": "write `not`",
    "^": "a power is `**`",
    "/": "a comment starts with '#'",
    "%": "a comment starts with '#'",
    "~": "a distribution is written `p(x | parents) = ...`",
    "=>": "an edge is '->', '<-' or '--'",
    "…": "type three dots",
    "elif": "write `else if`",
}


class ErrorRecovery:
    """Records the errors of one parse, and advances the parser past each invalid statement.

    Attributes:
        diagnostics: The errors so far.
        earlier_statements: Complete statements that were removed from the parser's stack.
    """

    def __init__(self, parser: InteractiveParser, text: str, source: Source) -> None:
        self._parser, self._text, self._source = parser, text, source
        self.diagnostics: list[Diagnostic] = []
        self.earlier_statements: list[ast.Statement] = []
        self._state: Any = parser.parser_state
        self._cursor: Any = parser.lexer_thread.state.line_ctr  # type: ignore[union-attr]

    def recover_from(self, error: UnexpectedInput) -> None:
        """Report `error`, and leave the parser at the start of the next statement."""
        text, state = self._text, self._state
        is_end = isinstance(error, UnexpectedToken) and error.token.type == "$END"
        offset = len(text) if is_end else error.pos_in_stream or 0
        word = "" if is_end else re.compile(_LEXEME).search(text, offset)[0]  # type: ignore[index]
        if self._accepts("NODE"):  # reduces a statement or a block that has just ended
            self._parser.feed_token(Token("SEMICOLON", ";", offset))
        is_last = is_end or len(self.diagnostics) + 1 >= MAX_ERRORS
        # Pop to the innermost statement list; at the last error, to the outermost.
        actions = [state.parse_conf.states[entry] for entry in state.state_stack]
        depth = min(2, len(actions)) if is_last else len(actions)
        while "statement" not in actions[depth - 1]:
            depth -= 1
        popped = state.value_stack[depth - 1 :]
        start = next((start for start in map(_find_start, popped) if start is not None), offset)
        previous = self._find_last_word(start, offset)

        if word in _STATEMENT_WORDS and previous and not is_last and self._lacks_semicolon(offset):
            self._add_error("this statement needs a ';' at its end", previous)
            self._parser.feed_token(Token("SEMICOLON", ";", offset))
            self._cursor.char_pos = offset
            return
        self._describe_error(word, offset, previous)
        if depth == 1 and popped and type(popped[0]) is list:  # ended by an unmatched '}'
            self.earlier_statements += popped[0]
        del state.state_stack[depth:], state.value_stack[depth - 1 :]
        end = self._cursor.char_pos = len(text) if is_last else self._skip_statement(start, offset)
        self._parser.feed_token(Token("INVALID", text[start:end], start, end_pos=end))

    def _add_error(self, message: str, span: tuple[int, int], hint: str | None = None) -> None:
        self.diagnostics.append(Diagnostic(message, Span(self._source, *span), hint))

    def _accepts(self, terminal: str) -> bool:
        return self._simulate_token(terminal) is not None

    def _simulate_token(self, terminal: str) -> Any:
        """Return the parser's state after `terminal`, or None if it cannot come next."""
        state = self._state.copy(deepcopy_values=False)
        state.parse_conf = copy(state.parse_conf)
        state.parse_conf.callbacks = {}
        try:
            state.feed_token(Token(terminal, ""))
        except UnexpectedInput:
            return None
        return state

    def _lacks_semicolon(self, offset: int) -> bool:
        state: Any = self._starts_line(offset) and self._simulate_token("SEMICOLON")
        return bool(state) and "NODE" in state.parse_conf.states[state.position]

    def _starts_line(self, offset: int) -> bool:
        return self._text[max(offset - 200, 0) : offset].rstrip(" \t").endswith(("\n", "\r"))

    def _find_last_word(self, start: int, end: int) -> tuple[int, int] | None:
        span = None
        for match in re.compile(f"{COMMENT}|({_LEXEME})").finditer(self._text, start, end):
            span = match.span() if match[1] else span
        return span

    def _describe_error(self, word: str, offset: int, previous: tuple[int, int] | None) -> None:
        span, hint = (offset, offset + len(word)), _HINTS.get(word)
        bracket = self._find_open_bracket()
        if len(word) == 1 and word in QUOTES:
            return self._add_error(f"this {word} is not closed on its line", span)
        if word == "}" and not bracket:
            return self._add_error("this '}' has no matching '{'", span)
        can_close = bracket and self._accepts("R" + bracket.type[1:])
        if can_close and (not word or (word == ";" and bracket != "{")):
            message = f"this '{bracket}' has no matching '{_CLOSING_BRACKETS[bracket]}'"
            return self._add_error(message, (bracket.start_pos, bracket.end_pos))
        expected = self._format_expected()
        if self._accepts("NODE") and not hint:
            hint = "a statement starts with one of: " + ", ".join(_STATEMENT_WORDS)
            if word.isidentifier() and (nearest := find_nearest_name(word, _STATEMENT_WORDS)):
                hint = f"did you mean {nearest!r}?"
        elif word == "in" and self._accepts("FOR"):
            hint = GENERATOR_HINT
        elif word == "," and self._accepts("PSI"):
            hint = "a clique's nodes go in angle brackets: clique <a, b>"
        elif word == "," and self._accepts("VBAR"):
            hint = "a `p` has one child; a `clique` can hold a joint table"
        elif self._text[offset - 1 : offset].isalnum() and re.match(r"[^\W_]|[-.]\Z", word):
            quote = "a state that is not an identifier goes in quotes, and a name in backticks"
            hint = "a product needs its `*`" if self._accepts("PLUS") else quote
        elif word.startswith(('"', "'")) and expected.startswith("a name"):
            hint = f"a name that is not an identifier goes in backticks: `{truncate(word[1:-1])}`"
        actual = format_character(word) if len(word) == 1 else format_value(word)
        if not word:
            span, actual = previous or span, "the end of the file"
        return self._add_error(f"expected {expected}, found {actual}", span, hint)

    def _find_open_bracket(self) -> Any:
        """Return the token of the innermost unclosed bracket, or None."""
        brackets = []
        for token in (value for value in self._state.value_stack if isinstance(value, Token)):
            if token.value in _CLOSING_BRACKETS:
                brackets.append(token)
            elif token.value in _CLOSING_BRACKETS.values():
                brackets.pop()
        return brackets[-1] if brackets else None

    def _format_expected(self) -> str:
        covered = {"IN", "LPAR"} if self._accepts("PLUS") or self._accepts("COMPARE") else set()
        phrases = []
        for terminal, phrase, others in _EXPECTED:
            if terminal not in covered and self._accepts(terminal):
                phrases.append(phrase)
                covered.update(others.split(), ["ELSE"])
        if len(phrases) < 2:
            return "".join(phrases) or "an operator"
        return ", ".join(phrases[:-1]) + " or " + phrases[-1]

    def _skip_statement(self, start: int, offset: int) -> int:
        """Return the end of the statement that begins at `start` and has an error at `offset`."""
        depth, first = 0, self._text[start : start + 4].split(None, 1)[:1]
        is_block = first in (["for"], ["if"], ["else"], ["elif"])
        for match in re.compile(f"{COMMENT}|({_LEXEME})").finditer(self._text, start):
            word, position = match[1], match.start()
            is_next = word in _SIMPLE_WORDS and not (is_block and depth) and self._is_keyword(match)
            if position > offset and (is_next or (word == "}" and not depth)):
                return position
            depth = max(depth + (word == "{") - (word == "}"), 0)
            is_terminator = word == ";" or (word == "}" and (is_block or start == offset))
            if position >= offset and not depth and is_terminator:
                return match.end()
        return len(self._text)

    def _is_keyword(self, word: re.Match[str]) -> bool:
        has_operand = re.compile(r"\s*[\w(<`]").match(self._text, word.end())
        return bool(has_operand) and self._starts_line(word.start())


def _find_start(value: Any) -> int | None:
    """Return the start of the unfinished statement whose first stack entry is `value`, if known."""
    first = value[0] if type(value) is tuple and value else value  # a tuple holds modifiers
    if isinstance(first, Token):
        return first.start_pos
    return first.start if isinstance(first, ast.Node) else None
