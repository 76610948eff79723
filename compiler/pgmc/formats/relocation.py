"""Minimal edits to a spec's text, so that it has the same meaning in another directory."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from pgmc.diagnostics import Source, Span, SpecError
from pgmc.ir import IR
from pgmc.ir.naming import quote_text
from pgmc.semantics import lower_source


def relocate_spec(ir: IR, directory: Path, notes: list[str]) -> tuple[str, dict[str, bytes]]:
    """Return the spec's text for `directory`, and the data files to create there, by name.

    Const overrides are written into the text. A data file gets a new name, with a note in `notes`,
    if its name belongs to a different file.
    """
    if ir.const:
        edits = [(ir.const_spans[name], _format_const(value)) for name, value in ir.const.items()]
        ir = _apply_edits(ir, edits, {}, "the overrides of its consts cannot be written as text")
    assert ir.source
    files: dict[str, bytes] = {}
    renames: dict[str, str] = {}
    for name, content in ir.source.files.items():
        new_name = next(n for n in _iter_names(name) if _is_usable(directory, n, content, files))
        files[new_name] = content
        if new_name != name:
            renames[name] = new_name
            notes.append(f"the spec now loads {new_name!r} instead of {name!r}")
    if renames:
        edits = [(span, quote_text(renames[n])) for n, span in ir.load_spans if n in renames]
        ir = _apply_edits(ir, edits, files, "its data files need new names, but it computes them")
    assert ir.source
    return ir.source.text, {n: data for n, data in files.items() if not (directory / n).exists()}


def _iter_names(name: str) -> Iterator[str]:
    path = PurePath(name)
    yield from (name, path.name)
    yield from (f"{path.stem}-{number}{path.suffix}" for number in count(2))


def _is_usable(directory: Path, name: str, content: bytes, planned: dict[str, bytes]) -> bool:
    """Return whether `name` is unused, or already has `content`."""
    for other, data in planned.items():
        if other.casefold() == name.casefold():  # the same file on a case-insensitive file system
            return other == name and data == content
    path = directory / name
    if not path.exists(follow_symlinks=False):
        return PurePath(name).name == name
    is_loadable = path.is_file() and path.resolve().is_relative_to(directory.resolve())
    return is_loadable and path.stat().st_size == len(content) and path.read_bytes() == content


def _format_const(value: object) -> str:
    if isinstance(value, str):
        return value if value.lstrip().startswith(("[", "{", "load(")) else quote_text(value)
    if isinstance(value, np.ndarray | np.generic):
        return _format_const(value.tolist())
    if isinstance(value, list | tuple | range):
        items = (quote_text(v) if isinstance(v, str) else _format_const(v) for v in value)
        return f"[{', '.join(items)}]"
    return repr(int(value) if isinstance(value, bool) else value)


def _apply_edits(
    ir: IR, edits: Iterable[tuple[Span, str]], files: dict[str, bytes], failure_reason: str
) -> IR:
    """Replace spans of the spec's text, and raise `SpecError` if that changes the model."""
    assert ir.source
    source, chunks, end = ir.source, [], 0
    for span, text in sorted(dict(edits).items(), key=lambda edit: edit[0].start):
        chunks += [source.text[end : span.start], text]
        end = span.end
    text = "".join(chunks) + source.text[end:]
    with suppress(SpecError):
        edited = lower_source(Source(source.name, text, None, files or source.files), {})
        if _is_equal(edited.definition, ir.definition):
            return edited
    raise SpecError.from_message(f"cannot write {source.name} there: {failure_reason}")


def _is_equal(left: Any, right: Any) -> bool:
    if isinstance(left, np.ndarray) or isinstance(right, np.ndarray):
        return np.array_equal(left, right)
    if isinstance(left, tuple) and isinstance(right, tuple):
        return len(left) == len(right) and all(map(_is_equal, left, right))
    return bool(left == right)
