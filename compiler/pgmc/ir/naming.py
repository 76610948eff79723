"""Formats names in .pgm syntax, so that a table has the same name in every file format."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

RESERVED = frozenset({"for", "in", "if", "else", "and", "or", "not"})


def is_identifier(text: str) -> bool:
    """Return whether `text` needs no quotes and cannot be confused with another identifier."""
    is_plain = text.isascii() or (unicodedata.is_normalized("NFKC", text) and text.isprintable())
    return is_plain and text.isidentifier() and text not in RESERVED


def quote_text(text: str, quote: str = '"') -> str:
    """Return `text` between two `quote` characters, with Python's escapes."""
    escaped = "".join(
        char if char.isprintable() and char != "\\" else repr(char)[1:-1] for char in text
    )
    return quote + escaped.replace(quote, "\\" + quote) + quote


def format_name(name: str) -> str:
    """Return `name`, in backticks unless it is an identifier."""
    return name if is_identifier(name) else quote_text(name, "`")


def format_head(kind: str, scope: Sequence[str]) -> str:
    """Return a statement's head without spaces. The `scope` of a `p` ends with its child."""
    if kind != "p":
        return f"clique<{','.join(scope)}>"
    *parents, child = scope
    return f"p({child}|{','.join(parents)})" if parents else f"p({child})"


def make_unique_name(name: str, counts: Counter[str]) -> str:
    """Return `name`, with a suffix such as "#2" if `counts` has it already. Updates `counts`."""
    counts[name] += 1
    return name if counts[name] == 1 else make_unique_name(f"{name}#{counts[name]}", counts)
