"""Diagnostics for specs and model files: source locations, the error type, and rendering."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pgmc_engine.display import get_display_width

MAX_ERRORS = 100  # reading stops after this many
MAX_SHOWN = 20
_EXCERPT_WIDTH = 100


@dataclass(frozen=True)
class Source:
    """The text of a file.

    Attributes:
        base: The directory that `load` may read from, or None if it may read nothing.
        files: Content of each loaded file, by the name in the spec. It has priority over `base`.
        encoding: Encoding of the text files under `base`; None means UTF-8.
    """

    name: str
    text: str = field(repr=False)
    base: Path | None = None
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False, compare=False)
    encoding: str | None = None


@dataclass(frozen=True)
class Span:
    """The characters `start` to `end` (exclusive) of a source."""

    source: Source
    start: int
    end: int

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]


@dataclass(frozen=True)
class Diagnostic:
    """One error. It prints with its location, a source excerpt and the hint."""

    message: str
    span: Span | None = None
    hint: str | None = None

    def __str__(self) -> str:
        lines = [f"error: {self.message}"]
        if self.span:
            lines[0] = f"{self.span.source.name}:{self.span.line}:{self.span.column}: {lines[0]}"
            lines += _format_excerpt(self.span)
        if self.hint:
            lines.append("  hint: " + self.hint.replace("\n", "\n        "))
        return "\n".join(lines)


class SpecError(ValueError):
    """An invalid spec or model file. `diagnostics` has every error found, in file order."""

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        unique = dict.fromkeys(diagnostics)
        self.diagnostics = tuple(sorted(unique, key=lambda d: d.span.start if d.span else -1))
        super().__init__(self.diagnostics)

    @classmethod
    def from_message(cls, message: str, hint: str | None = None, span: Span | None = None) -> Self:
        """Create an error with one diagnostic."""
        return cls([Diagnostic(message, span, hint)])

    def __str__(self) -> str:
        blocks = [str(diagnostic) for diagnostic in self.diagnostics[:MAX_SHOWN]]
        if len(self.diagnostics) > MAX_SHOWN:
            blocks.append(f"... and {len(self.diagnostics) - MAX_SHOWN:,} more errors")
        return "\n\n".join(blocks)


def format_os_error(error: OSError) -> str:
    """Format an error as "path: reason", without the errno."""
    return f"{error.filename}: " * bool(error.filename) + str(error.strerror or error)


def _format_excerpt(span: Span) -> list[str]:
    text, radius = span.source.text, _EXCERPT_WIDTH // 2
    line_start = span.start - span.column + 1
    line_end = text.find("\n", span.start)
    line_end = len(text) if line_end < 0 else line_end
    left, right = line_start, line_end
    if line_end - line_start > _EXCERPT_WIDTH:
        left, right = max(line_start, span.start - radius), min(line_end, span.start + radius)
    before = "..." * (left > line_start) + _blank_unprintable(text[left : span.start])
    marked = _blank_unprintable(text[span.start : min(span.end, right)])
    line = before + _blank_unprintable(text[span.start : right]) + "..." * (right < line_end)
    margin = f"  {span.line} | "
    carets = " " * get_display_width(before) + "^" * max(1, get_display_width(marked.rstrip()))
    return [(margin + line).rstrip(), "| ".rjust(len(margin)) + carets]


def _blank_unprintable(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text)
