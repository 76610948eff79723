"""The text of one cell: numbers in any locale, missing-value markers, and formula escapes."""

import re
from collections.abc import Iterable, Sequence
from unicodedata import normalize

PADDING = " \t\xa0"  # characters around a cell that are not part of it

# These two are also run by pyarrow, so they use only the syntax that RE2 shares with `re`.
FORMULA_PATTERN = r"(?s)^'*[=+\-@\t\r]."
NUMBER_PATTERN = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"

_FORMULA, _NUMBER = re.compile(FORMULA_PATTERN), re.compile(NUMBER_PATTERN)
_NUMBER_BY_MARK = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)([1-9]\d{{0,2}}([{other} '’]\d{{3}})+|\d*)"
        rf"([{mark}]\d*)?([eE][+-]?\d+)?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
_TO_LITERAL = {".": str.maketrans("", "", ", '’"), ",": str.maketrans(",", ".", ". '’")}
# Database nulls, and the error values of spreadsheets in any language: #N/A, #DIV/0!, #ЗНАЧ!
_NULL_MARKER = re.compile(r"NULL|\\N|<NA>|#(NV|YOK|SAKNAS|\w[/.]\w|[^\sa-z#]{2,12}[!?])")
_MISSING_WORDS = {"?", "na", "n/a", "n.a.", "nan", "null"}


def fold_name(text: str) -> str:
    """Return `text` without case, quotes, padding or differences in Unicode composition."""
    return normalize("NFKC", text).strip().strip('`"').casefold()


def index_by_folded(names: Iterable[str]) -> dict[str, str]:
    """Map each folded name to its original, unless two names have the same folded form."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(fold_name(name), []).append(name)
    return {key: group[0] for key, group in groups.items() if len(group) == 1}


def is_null_marker(text: str) -> bool:
    """Return whether `text` is what a database or a spreadsheet writes instead of a value."""
    return _NULL_MARKER.fullmatch(text) is not None


def resembles_missing(text: str) -> bool:
    """Return whether `text` is a null marker, or a common spelling of "no value"."""
    return is_null_marker(text) or fold_name(text).strip("'") in _MISSING_WORDS


def escape_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text`, or it looks escaped already."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unescape_formula(text: str) -> str:
    """Invert `escape_formula`."""
    return text[1:] if text[:1] == "'" and escape_formula(text[1:]) == text else text


class NumberFormat:
    """The decimal mark of one column: given, or else inferred from the cells seen so far.

    A cell such as 1,234 or 1.050 is a fraction under one mark and an integer under the other. It is
    read as a fraction only if other cells have that mark, or the delimiter implies it.
    """

    def __init__(self, decimal: str | None, delimiter: str) -> None:
        self._decimal, self._delimiter = decimal, delimiter
        self._observed_marks: set[str] = set()

    @property
    def mark(self) -> str | None:
        """The decimal mark, or None if it is not known yet."""
        marks = self._observed_marks or ({"."} if self._delimiter == "," else set())
        return self._decimal or (min(marks) if len(marks) == 1 else None)

    def to_literals(self, texts: Sequence[str]) -> list[str | None]:
        """Return numbers as Python spells them, None for an ambiguous one, other text unchanged."""
        readings = [{} if text.isdecimal() and text.isascii() else _read(text) for text in texts]
        self._observed_marks.update(*(options for options in readings if len(options) == 1))
        mark = self.mark
        if not mark and not self._observed_marks and self._delimiter != ";":
            # A format that writes 1.050 for a fraction would not write 950 without a point.
            padded = any(
                t.endswith("0") and len({*r.values()}) > 1 for t, r in zip(texts, readings)
            )
            mark = None if padded and any(map(str.isdecimal, texts)) else "."
        return [self._choose(text, options, mark) for text, options in zip(texts, readings)]

    def _choose(self, text: str, readings: dict[str, str], mark: str | None) -> str | None:
        if self._decimal and readings:
            return readings.get(self._decimal)
        if len(literals := set(readings.values())) < 2:
            return literals.pop() if literals else text
        return readings[mark] if mark and mark in text else None


def _read(text: str) -> dict[str, str]:
    """Return the literal for `text` under each decimal mark for which it is a number."""
    text = text if text.isascii() else normalize("NFKC", text).replace("\u2212", "-")
    marks = (mark for mark, pattern in _NUMBER_BY_MARK.items() if pattern.fullmatch(text))
    return {mark: text.translate(_TO_LITERAL[mark]) for mark in marks}


def parse_float(text: str | None) -> float | None:
    """Return the value of a decimal literal, or None. Unlike `float`, it rejects "nan"."""
    return float(text) if text and _NUMBER.fullmatch(text) else None
