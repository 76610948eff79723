"""Edits a spec's text, keeping its layout."""

import re
from collections.abc import Iterable, Sequence

from pgmc.syntax.tokens import COMMENT, QUOTED

type Edit = tuple[int, int, str]  # a start offset, an end offset and the replacement

_LINE_BREAK = r"\r?\n[ \t]*"  # with its indent


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    """Return the edited text. New lines get the indent of the edit's line, and the line ending."""
    parts, offset, ending = [], 0, _get_line_ending(text)
    for start, end, new in sorted(edits):
        before = text[offset:start]
        if "\n" in new and re.findall(_LINE_BREAK, text[start:end]) != re.findall(_LINE_BREAK, new):
            line = text[text.rfind("\n", 0, start) + 1 : start]
            new = re.sub(r"\r?\n", ending + line[: len(line) - len(line.lstrip(" \t"))], new)
            before = before.rstrip(" ") if new[0] in "\r\n" else before
        parts += [before, new]
        offset = end
    return "".join(parts) + text[offset:]


def append_statements(text: str, statements: Sequence[str]) -> str:
    """Return `text` followed by `statements`. Its last statement gets a `;` if it has none."""
    if not statements:
        return text
    code = re.sub(f"({QUOTED})|{COMMENT}", lambda m: m[1] or " " * len(m[0]), text).rstrip()
    if not code.endswith((";", "；")):
        text = f"{text[: len(code)]};{text[len(code) :]}"
    suffix = "\n\n" + "\n".join(statements).replace("= \n", "=\n") + "\n"
    return text.rstrip() + suffix.replace("\n", _get_line_ending(text))


def _get_line_ending(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\n"
