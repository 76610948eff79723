"""What the readers share: the file with its diagnostics, and parsing of number lists."""

import re
from collections.abc import Sequence
from math import inf, prod
from typing import NoReturn

import numpy as np

from pgmc.diagnostics import MAX_ERRORS, Diagnostic, Source, Span, SpecError
from pgmc.ir import MAX_AXES, MAX_TABLE_SIZE
from pgmc_runtime.arrays import Floats
from pgmc_runtime.errors import format_value

MAX_ITEMS = 1_000_000  # statements, XML elements, UAI variables or UAI tables
MAX_TOKEN_LENGTH = 4_000_000  # characters in a statement other than a list of numbers
# Tools that compute a row's last entry as 1 - sum(others) in float32 leave a few times -6e-8.
MAX_ROUND_OFF = 1e-6

WORD = re.compile(r"[^\s,()]+")
_CHUNK = re.compile(r".{1,1000000}\S*", re.DOTALL)


class ModelFile:
    """The text of a model file, and the errors found in it.

    Attributes:
        utf8: If not None, the encoded text, and offsets count its bytes instead of characters.
    """

    def __init__(self, name: str, text: str) -> None:
        self.name, self.text = name, text
        self.utf8: bytes | None = None
        self.diagnostics: list[Diagnostic] = []
        self._entry_count = 0

    def add_error(self, message: str, offset: int, word: str = "", hint: str | None = None) -> None:
        """Record an error at the first occurrence of `word` after `offset`, or else at `offset`."""
        start = offset if self.utf8 is None else len(self.utf8[:offset].decode())
        if 0 < len(word) < 200:
            match = re.compile(rf"(?<!\w){re.escape(word)}(?!\w)").search(self.text, start)
            start, word = (match.start(), word) if match else (start, "")
        span = Span(Source(self.name, self.text), start, start + max(len(word), 1))
        self.diagnostics.append(Diagnostic(message, span, hint))
        if len(self.diagnostics) >= MAX_ERRORS:
            raise SpecError(self.diagnostics)

    def abort(self, message: str, offset: int, word: str = "", hint: str | None = None) -> NoReturn:
        """Record a fatal error, and raise `SpecError` with all errors so far."""
        self.add_error(message, offset, word, hint)
        raise SpecError(self.diagnostics) from None

    def raise_errors(self) -> None:
        """Raise `SpecError` if any error has been recorded."""
        if self.diagnostics:
            raise SpecError(self.diagnostics)

    def reserve_table(self, shape: Sequence[int], label: str, offset: int) -> None:
        """Count a table against the size limits before it is allocated."""
        if len(shape) > MAX_AXES:
            self.abort(f"{label} has {len(shape):,} nodes; the limit is {MAX_AXES}", offset)
        self._entry_count += prod(shape)
        if self._entry_count > MAX_TABLE_SIZE:
            self.abort(f"{label} exceeds the limit of {MAX_TABLE_SIZE:,} entries in total", offset)

    def read_numbers(self, text: str, label: str, offset: int, count: int = -1) -> Floats | None:
        """Parse weights separated by whitespace, commas or parentheses.

        Returns:
            A vector, or None after recording an error about `label` if a word is not a weight
            (see `parse_weights`), or if `count` is not negative and differs from the length.
        """
        values = parse_weights(text.replace(",", " ").replace("(", " ").replace(")", " "))
        if values is None:
            word = next(match[0] for match in WORD.finditer(text) if not _is_weight(match[0]))
            is_negative = word.startswith("-") and _is_weight(word[1:])
            defect = "is negative" if is_negative else "is not a finite number"
            self.add_error(f"{format_value(word)} in {label} {defect}", offset, word)
        elif count in (-1, len(values)):
            return values
        else:
            self.add_error(f"{label} needs {count:,} numbers and has {len(values):,}", offset)
        return None


def _is_weight(word: str) -> bool:
    try:
        return -MAX_ROUND_OFF <= float(word) < inf and "_" not in word
    except ValueError:
        return False


def parse_weights(words: str | list[str]) -> Floats | None:
    """Return the words as floats, or None unless all are finite and at least -MAX_ROUND_OFF."""
    if "_" in (words if isinstance(words, str) else "".join(words)):  # float() would skip it
        return None
    try:
        if isinstance(words, list) or len(words) < 1_000_000:
            values = np.array(words if isinstance(words, list) else words.split(), np.float64)
        else:  # a str takes far more memory than its float
            chunks = _CHUNK.finditer(words)
            values = np.concatenate([np.array(chunk[0].split(), np.float64) for chunk in chunks])
    except ValueError:
        return None
    # argmin and argmax also find a NaN, and on small arrays are much faster than min and max.
    is_valid = (
        not values.size
        or -MAX_ROUND_OFF <= values[values.argmin()] <= values[values.argmax()] < inf
    )
    return values if is_valid else None


def clip_round_off(rows: Floats) -> Floats:
    """Set to 0 the negative entries that are at most MAX_ROUND_OFF of their row's sum."""
    is_round_off = (rows < 0) & (rows >= -MAX_ROUND_OFF * np.einsum("ij->i", rows)[:, None])
    return np.where(is_round_off, 0.0, rows)


def is_stochastic(rows: Floats) -> bool:
    """Return whether each row of a matrix sums to 1, as far as rounding shows, or is all zeros."""
    sums = np.einsum("ij->i", rows)
    return not np.count_nonzero(np.abs(sums - np.sign(sums)) > 0.02)
