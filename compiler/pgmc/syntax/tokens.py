"""The lexical level: tokens, quoted text, number literals and full-width characters."""

import re
import unicodedata
from contextlib import suppress
from enum import Enum
from typing import NamedTuple

QUOTED = r""""(?>[^"\\\r\n]|\\.)*+"|'(?>[^'\\\r\n]|\\.)*+'|`(?>[^`\\\r\n]|\\.)*+`"""
COMMENT = r"#[^\r\n]*+"
QUOTES = "\"'`"
# The grammar's NAME, without backticks. The resolver reports non-ASCII characters that are invalid.
WORD = r"(?![0-9])(?>[A-Za-z0-9]++|_(?!\|\|_)|(?!⊥)[^\0-~\s])++"

_ESCAPE = r"\\(?:N\{[ -z]*\}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[0-3]?[0-7]{1,2}|.)"
_MAX_INTEGER_LENGTH = 300
# A full-width digit that follows a letter is part of a name, which must match the data exactly.
_FULLWIDTH = r"[！％（-／：-＞［］｛-｝【】《》、]|(?<!\w)[０-９]+|＃[^\r\n]*"
_FULLWIDTH_QUOTED = r"""[“＂][^”＂"\r\n]*[”＂]|‘[^’'\r\n]*’"""
_TO_ASCII = str.maketrans("【】《》、“＂‘", '[]<>,""\'')


class TokenKind(Enum):
    """A token's class. Its value is its pattern, and earlier patterns take precedence."""

    WHITESPACE = r"[\s\ufeff]+"
    COMMENT = COMMENT
    WORD = f"{WORD}|(?=`)(?:{QUOTED})"  # a name, a state or a keyword: keywords are contextual
    STRING = QUOTED
    NUMBER = r"(?:[0-9][0-9_]*(?:\.(?!\.)[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
    PUNCTUATION = r"\.{2,3}|->|<-|--|_\|\|_|[=!<>]=|\*\*|//|."


class Token(NamedTuple):
    """The characters `start` to `end` (exclusive) of a spec, exactly as they are written."""

    kind: TokenKind
    text: str
    start: int
    end: int


def normalize_fullwidth(text: str) -> str:
    """Replace full-width punctuation and digits, and curly quotes, by ASCII; keep all offsets."""

    def replace_match(match: re.Match[str]) -> str:
        fullwidth, quoted = match.groups()
        if quoted:
            quote = quoted[0].translate(_TO_ASCII)
            return quote + quoted[1:-1] + quote
        if not fullwidth:
            return match[0]
        if fullwidth[0] == "＃":
            return "#" + fullwidth[1:]
        return unicodedata.normalize("NFKC", fullwidth).translate(_TO_ASCII)

    if text.isascii():
        return text
    return re.sub(f"{QUOTED}|{COMMENT}|({_FULLWIDTH})|({_FULLWIDTH_QUOTED})", replace_match, text)


def unquote_text(text: str) -> str:
    """Return a name unchanged, or the unescaped text between quotes or backticks."""
    if text[0] not in QUOTES:
        return text
    return re.sub(_ESCAPE, _decode_escape, text[1:-1]) if "\\" in text else text[1:-1]


def _decode_escape(match: re.Match[str]) -> str:
    escape = match[0]
    if escape[1] in QUOTES:
        return escape[1]
    if escape[1] in "NxuU01234567\\abfnrtv":
        with suppress(UnicodeError):  # a malformed escape or a lone surrogate is kept verbatim
            return escape.encode().decode("unicode_escape").encode().decode()
    return escape


def parse_number(text: str) -> int | float:
    """Return the value of a number literal, which may have a sign."""
    is_integer = len(text) <= _MAX_INTEGER_LENGTH and text.lstrip("+-").replace("_", "").isdecimal()
    return int(text) if is_integer else float(text)


def format_character(char: str) -> str:
    """Quote a character for a message, with its Unicode name unless it is printable ASCII."""
    name = unicodedata.name(char, f"U+{ord(char):04X}")
    return repr(char) if " " < char <= "~" else f"{char!r} ({name})"


def strip_trivia(text: str) -> str:
    """Return source text without its whitespace and comments."""
    return "".join(re.findall(rf"{COMMENT}|({QUOTED}|[^\s#{QUOTES}]+)", normalize_fullwidth(text)))
