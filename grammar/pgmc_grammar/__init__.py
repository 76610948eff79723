"""The grammar of the .pgm language, and a cached loader for lark grammars."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lark import Lark


def cached_parser(grammar: Path, **options: Any) -> Lark:
    """Return an LALR parser for the file `grammar` of an installed package; lark gets `options`."""
    # Parse tables take far longer to build than to load. They are cached beside the package's
    # bytecode, so that only someone who could change the package can change them.
    cache = grammar.parent / "__pycache__" / f"{grammar.name}.cache"
    with suppress(OSError):
        cache.parent.mkdir(exist_ok=True)
    return Lark(grammar.read_text(encoding="utf-8"), parser="lalr", cache=str(cache), **options)


def load_pgm_parser(builder: object = None) -> Lark:
    """Return a parser for `statements` or one `value`. Each rule calls a method of `builder`."""
    grammar = Path(__file__).with_name("pgm.lark")
    return cached_parser(grammar, start=["statements", "value"], transformer=builder)
