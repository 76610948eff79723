"""Semantic errors, and the collector that turns them into diagnostics."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from string.templatelib import Interpolation, Template

from pgmc.diagnostics import MAX_ERRORS, Diagnostic, Source, Span
from pgmc.semantics.limits import MAX_TOTAL_ENTRIES, MAX_UNROLL_STEPS
from pgmc.syntax.ast import Node
from pgmc_runtime.errors import find_nearest_name, format_value, truncate

type Message = str | Template  # the interpolations of a template are truncated


class SemanticError(Exception):
    """Aborts one statement. Without a `location`, it takes that of the enclosing expression."""

    def __init__(self, message: Message, location: Node | None = None, hint: Message = "") -> None:
        self.message, self.location, self.hint = _render(message), location, _render(hint)


class AlreadyReported(Exception):
    """Aborts a statement whose error, or that of a declaration it uses, is already collected."""


class AbortCompilation(Exception):
    """Aborts the compilation: there are too many errors, or a limit on total work is exceeded."""


class DiagnosticCollector:
    """Collects the errors of one source, and counts the work that compiling it takes.

    Attributes:
        diagnostics: The errors so far, as an ordered set.
        is_complete: Whether no statement has been dropped because of an error.
    """

    def __init__(self, source: Source, diagnostics: Iterable[Diagnostic] = ()) -> None:
        self.source, self.diagnostics, self.is_complete = source, dict.fromkeys(diagnostics), True
        self._error_spans: set[tuple[int, int]] = set()
        self._step_count = self._entry_count = 0
        self._statement: Node | None = None

    def get_span(self, node: Node) -> Span:
        return Span(self.source, node.start, node.end)

    def has_error_at(self, node: Node) -> bool:
        return (node.start, node.end) in self._error_spans

    def add_error(self, message: Message, location: Node | None, hint: Message = "") -> None:
        """Record an error, unless `location` has one: the instances of a loop would repeat it."""
        if len(self.diagnostics) >= MAX_ERRORS:
            raise AbortCompilation
        if location:
            if self.has_error_at(location):
                return
            self._error_spans.add((location.start, location.end))
        span = self.get_span(location) if location else None
        self.diagnostics[Diagnostic(_render(message), span, _render(hint) or None)] = None

    @contextmanager
    def catch_errors(self, location: Node) -> Iterator[None]:
        """Record an error that the block raises, at `location` by default, and continue."""
        self._statement = location
        try:
            yield
        except SemanticError as error:
            self.is_complete = False
            self.add_error(error.message, error.location or location, error.hint)
        except RecursionError:
            self.is_complete = False
            self.add_error("this depends on too long a chain of later declarations", location)
        except AlreadyReported:
            self.is_complete = False

    def abort_compilation(self, message: Message, hint: Message = "") -> None:
        """Record an error at the current statement, and raise `AbortCompilation`."""
        self.add_error(message, self._statement, hint)
        raise AbortCompilation

    def count_entries(self, count: int) -> None:
        """Account for an array of `count` entries before it is allocated."""
        self._entry_count += count
        if self._entry_count > MAX_TOTAL_ENTRIES:
            self.abort_compilation(f"the tables and arrays exceed {MAX_TOTAL_ENTRIES:,} entries")

    def count_steps(self, count: int) -> None:
        """Account for `count` steps of work that is not vectorized."""
        self._step_count += count
        if self._step_count > MAX_UNROLL_STEPS:
            message = f"generators and computed scopes take more than {MAX_UNROLL_STEPS:,} steps"
            hint = "a `for` block over ranges or files, with fixed scopes, takes none"
            self.abort_compilation(message, hint)


def _render(message: Message) -> str:
    return message if isinstance(message, str) else "".join(map(_render_part, message))


def _render_part(part: str | Interpolation[object]) -> str:
    if isinstance(part, str):
        return part
    if part.conversion:
        return format_value(part.value)
    return truncate(format(part.value, part.format_spec), 200)


def suggest_name(name: object, candidates: Iterable[object]) -> str:
    """Return a hint with the candidate that `name` most likely misspells, or ""."""
    nearest = find_nearest_name(str(name)[:100], candidates)
    return "" if nearest is None else f"did you mean {format_value(nearest)}?"
