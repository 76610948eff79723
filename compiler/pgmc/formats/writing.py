"""What the writers share: number formatting, and renaming to the names that a format allows."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import count

from pgmc_runtime.arrays import Floats
from pgmc_runtime.errors import format_list
from pgmc_runtime.nodes import State

type Sanitizer = Callable[[str], str]

_ZERO_FRACTION = re.compile(r"\.0\b")


def format_rows(rows: Floats, separator: str = " ") -> list[str]:
    """Format each row of a matrix with the shortest digits that round-trip."""
    lines = "\n".join([separator.join(map(repr, row)) for row in (rows + 0.0).tolist()])
    return _ZERO_FRACTION.sub("", lines).split("\n") if lines else []


def make_unique_names(texts: Sequence[str], sanitize: Sanitizer) -> list[str]:
    """Sanitize each text, and add a numeric suffix where two results would be equal."""
    sanitized = [sanitize(text) for text in texts]
    if sanitized == texts and len(set(sanitized)) == len(sanitized):
        return sanitized
    used = {text for text, base in zip(texts, sanitized) if text == base}
    reserved = set(used)  # an unchanged text has priority for its own spelling
    counters: dict[str, count[int]] = {}
    names = []
    for text, base in zip(texts, sanitized):
        name = base
        if text in reserved:
            reserved.remove(text)
        else:
            while name in used:
                name = f"{base}_{next(counters.setdefault(base, count(2)))}"
        used.add(name)
        names.append(name)
    return names


def rename_variables(
    variables: Sequence[tuple[str, Sequence[State]]],
    sanitize_name: Sanitizer,
    sanitize_state: Sanitizer,
    notes: list[str],
) -> tuple[list[str], list[list[str]]]:
    """Return the names and the states to write for `variables`, and add each change to `notes`."""
    names = make_unique_names([name for name, _ in variables], sanitize_name)
    states = [make_unique_names(list(map(str, old)), sanitize_state) for _, old in variables]
    notes += list_renames(variables, zip(names, states))
    return names, states


def list_renames(
    old: Iterable[tuple[str, Iterable[State]]], new: Iterable[tuple[str, Iterable[State]]]
) -> Iterable[str]:
    """Describe the differences between two lists of (name, states)."""
    for (old_name, old_states), (name, states) in zip(old, new):
        if name != old_name:
            yield f"renamed the node {old_name!r} to {name!r}"
        if pairs := [f"{a!r} to {b!r}" for a, b in zip(old_states, states) if str(a) != str(b)]:
            yield f"renamed states of {old_name!r}: {', '.join(pairs)}"


def report_pyagrum_limits(
    variables: Iterable[tuple[str, Sequence[State]]],
    name_pattern: str,
    state_pattern: str,
    notes: list[str],
) -> None:
    """Add a note about the names and states that do not match what pyAgrum's parser accepts."""
    match_name, match_state = (
        re.compile(name_pattern).fullmatch,
        re.compile(state_pattern).fullmatch,
    )
    texts = [
        repr(text)
        for name, states in variables
        for text, match in [(name, match_name), *[(str(state), match_state) for state in states]]
        if not match(text)
    ]
    if texts:
        listed = format_list(dict.fromkeys(texts))
        notes.append(f"pyAgrum cannot load the names {listed} from this format; use .bifxml for it")


def replace_unencodable(text: str) -> str:
    """Replace NUL and lone surrogates with underscores."""
    return re.sub("[\0\ud800-\udfff]", "_", text)


def make_identifier(text: str, flags: int = 0) -> str:
    """Convert `text` to a letter followed by letters, digits and underscores."""
    word = re.sub(r"\W", "_", text, flags=flags)
    return word if word[:1].isalpha() else "x" + word
