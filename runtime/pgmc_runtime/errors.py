"""The errors that a model raises, and the text helpers that their messages use."""

from collections.abc import Iterable
from typing import Self
lazy from difflib import get_close_matches

# Advice that a command-line front end replaces with its own flags.
RAISE_LIMIT = "raise the limit with with_limit(bytes)"
USE_APPROXIMATION = 'use method="bp" or "gibbs" for marginals, or method="approx" for best'


class ModelError(Exception):
    """A query that the model cannot answer."""


class EvidenceError(ModelError, ValueError):
    """An error that can be attributed to rows of a batch, or to a step of a sequence.

    Attributes:
        reason: The message without its location.
        rows: Indices of the affected rows (sequences, in a temporal batch), ascending.
        step: Time step of the first error in a sequence, or None.
        location: Text that precedes the reason, such as "row 3" or "data.csv:5".
        suffix: Text that follows the reason, such as the other affected rows.
    """

    location = suffix = ""

    def __init__(self, reason: str, rows: Iterable[int] = (), step: int | None = None) -> None:
        super().__init__(reason)
        self.reason, self.rows, self.step = reason, [int(row) for row in rows], step

    def locate(self, location: str, suffix: str = "") -> Self:
        """Set the text around the reason, and return this error."""
        self.location, self.suffix = location, suffix
        return self

    def __str__(self) -> str:
        return f"{self.location}{': ' * bool(self.location)}{self.reason}{self.suffix}"


class BadEvidence(EvidenceError):
    """An unknown name or an invalid value."""


class InvalidFactor(BadEvidence):
    """Params or inputs for which the formula of `factor` gives `defect`, such as "a NaN entry"."""

    factor = defect = ""


class ImpossibleEvidence(EvidenceError):
    """The evidence has probability zero."""


class TooLarge(ModelError):
    """An exact result would exceed a limit. It is raised before the allocation.

    Attributes:
        reason: The cost and the limit.
        advice: Alternative remedies, each a lower-case imperative phrase.
    """

    def __init__(self, reason: str, *advice: str) -> None:
        super().__init__(reason, *advice)
        self.reason, self.advice = reason, advice

    def __str__(self) -> str:
        advice = ", or ".join(filter(None, [", ".join(self.advice[:-1]), *self.advice[-1:]]))
        return f"{self.reason}. {advice[:1].upper()}{advice[1:]}" if advice else self.reason


class Unfitted(ModelError):
    """The model has open tables, so it has no probabilities yet."""


class EngineUnavailable(ModelError):
    """The call needs `pgmc_engine`, which is neither installed nor embedded in the module."""

    def __str__(self) -> str:
        return "this call needs the engine; use a --standalone build, or a default one with pgmc"


def truncate(text: str, max_length: int = 80) -> str:
    """Return `text`, with its middle replaced by "..." if it is longer than `max_length`."""
    return text if len(text) <= max_length else f"{text[: max_length - 13]}...{text[-10:]}"


def format_value(value: object) -> str:
    """Return the truncated `repr` of a value; a numpy scalar prints as its Python equivalent."""
    return truncate(repr(value.item() if getattr(value, "shape", None) == () else value))  # type: ignore[attr-defined]


def find_nearest_name(name: object, candidates: Iterable[object]) -> str | None:
    """Return the candidate that `name` most likely misspells, or None if none is close."""
    folded = {str(option).casefold(): str(option) for option in candidates}
    close = get_close_matches(str(name)[:1000].strip().casefold(), folded, n=1, cutoff=0.5)
    return folded[close[0]] if close else None


def pluralize(count: int, noun: str, plural: str = "") -> str:
    """Return `count` followed by the matching form of `noun`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_list(items: Iterable[object], max_count: int = 8) -> str:
    """Join the first `max_count` items with commas, and count the rest."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - max_count:,} more" if len(words) > max_count else ""
    return ", ".join(map(truncate, words[:max_count])) + rest


def format_suggestion(name: object, candidates: Iterable[object]) -> str:
    """Return the end of a message about an unknown name: its nearest match, or the choices."""
    close = find_nearest_name(name, options := list(candidates))
    return f"did you mean {truncate(close)!r}?" if close else f"choose from: {format_list(options)}"
