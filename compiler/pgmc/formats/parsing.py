"""Parsing of the formats that have a lark grammar, with syntax errors in the format's terms."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken

from pgmc.formats.reading import MAX_ITEMS, MAX_TOKEN_LENGTH, ModelFile
from pgmc_grammar import cached_parser
from pgmc_runtime.errors import format_value

_NUMBER_LIST_START = re.compile(r"\(|(?:table|default|data)\b", re.IGNORECASE)
_WORD = re.compile(r"\w+|\S")
_NETWORK_RULES = ("network", "net", "class")


@cache
def _load_parser(grammar: str) -> Lark:
    return cached_parser(Path(__file__).with_name(grammar))


def parse_blocks(file: ModelFile, text: str, grammar: str, forms: Mapping[str, str]) -> list[Any]:
    """Return the lark trees of a file's blocks, including those nested in its network block.

    Args:
        text: The file's text, with comments blanked.
        grammar: File name of the grammar, in this package.
        forms: How to describe each terminal in a syntax error.

    Raises:
        SpecError: There is a syntax error, or the file has several networks.
    """
    try:
        parser = _load_parser(grammar).parse_interactive(text)
        for index, token in enumerate(parser.iter_parse()):
            if index > MAX_ITEMS:
                file.abort(f"the file has more than {MAX_ITEMS:,} statements", get_offset(token))
            if len(token) > MAX_TOKEN_LENGTH and not _NUMBER_LIST_START.match(token):
                message = f"this statement exceeds the limit of {MAX_TOKEN_LENGTH:,} characters"
                file.abort(message, get_offset(token))
        tree: Any = parser.feed_eof()  # type: ignore[no-untyped-call]
    except (UnexpectedToken, UnexpectedCharacters) as error:
        at_end = isinstance(error, UnexpectedToken) and error.token.type == "$END"
        offset = len(text.rstrip()) if at_end else error.pos_in_stream or 0
        terminals = error.expected if isinstance(error, UnexpectedToken) else error.allowed
        allowed = [form for terminal, form in forms.items() if terminal in (terminals or ())]
        word = match[0] if (match := _WORD.match(text, offset)) else ""
        matching = [form for form in allowed if word and form.startswith(word.lower())]
        expected = " or ".join(f"`{form}`" for form in matching or allowed)
        actual = f"found {format_value(word)}" if word else "but the file ends"
        message = f"this must read {expected}" if matching else f"expected {expected}, {actual}"
        file.abort(message, offset, word)
    blocks, network_rules = [], set()
    for block in tree.children:
        if block.data in network_rules:
            message = f"the file has a second `{block.data}` block, and must have one network"
            file.abort(message, get_offset(block.children[0]), hint="save each in its own file")
        if block.data in _NETWORK_RULES:
            network_rules.add(block.data)
        blocks += [item for item in (block, *block.children) if isinstance(item, Tree)]
    return blocks


def blank_comments(text: str, pattern: re.Pattern[str]) -> str:
    """Replace each match of the first group of `pattern` with spaces, which preserves offsets."""
    return pattern.sub(lambda match: " " * len(match[1]) if match[1] else match[0], text)


def get_token_body(token: str, keyword: str = "") -> str:
    """Return a token's text without its leading keyword and its final `{` or `;`."""
    return token[len(keyword) :].rstrip()[:-1].strip()


def get_offset(token: Token) -> int:
    return token.start_pos or 0
