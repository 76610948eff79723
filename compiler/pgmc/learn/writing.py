"""Writes a fitted spec: the user's own text, with the states and values filled in."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from math import prod
from typing import Any

import numpy as np

from pgmc.diagnostics import Span
from pgmc.formats.literals import format_array, format_domain, format_state, format_table
from pgmc.ir import IR
from pgmc.ir.naming import quote_text
from pgmc.learn.text_edits import Edit, append_statements, apply_edits
from pgmc.semantics import lower_source
from pgmc.semantics.domains import parse_state
from pgmc.semantics.implied import format_statement
from pgmc.syntax import ast
from pgmc.syntax.parser import parse_value
from pgmc.syntax.tokens import COMMENT, QUOTED
from pgmc_engine.definition import Table
from pgmc_runtime.arrays import Floats
from pgmc_runtime.nodes import Domain, Param

_MAX_ENTRIES, _MAX_STATES = 2000, 200  # larger values go into a file beside the spec


def write_fitted_values(
    ir: IR, values: Mapping[str, Floats], domains: Mapping[str, Domain], stem: str
) -> IR:
    """Return `ir` with fitted values, and with its source rewritten to give them.

    Args:
        ir: The model, whose open domains are already closed with `domains`.
        values: The new value of each fitted param.
        domains: The states of each open domain, by name.
        stem: Prefix of the names of the files that hold large values.
    """
    definition = ir.definition
    if ir.source is None:
        params = [p._replace(value=values.get(p.name, p.value)) for p in definition.params]
        return replace(ir, definition=definition._replace(params=tuple(params)))
    writer = _ValueWriter(ir, stem)
    edits = [
        (span.start, span.end, " : " * (not span.text) + writer.format_domain(domains[name]))
        for name, span in ir.domain_spans.items()
        if name in domains
    ]
    written: dict[Span, list[Param]] = {}
    implied = []
    templates = {t.body.param: t for t in definition.templates[::-1] if isinstance(t.body, Table)}
    for param in definition.params:
        if param.name in values:
            param = param._replace(value=values[param.name])
            if param.name in ir.value_spans:
                written.setdefault(ir.value_spans[param.name], []).append(param)
            else:
                text = writer.format_value(param)
                implied.append(format_statement(definition, templates[param.name], text))
    for span, group in written.items():
        texts = [writer.format_value(param, "..." if group[1:] else span.text) for param in group]
        text = _keep_comments(span.text, f"tables({', '.join(texts)})") if group[1:] else texts[0]
        edits.append((span.start, span.end, text))
    text = append_statements(apply_edits(ir.source.text, edits), implied)
    return lower_source(replace(ir.source, text=text, files=writer.files), ir.const)


class _ValueWriter:
    def __init__(self, ir: IR, stem: str) -> None:
        assert ir.source
        self.stem, self.files = stem, dict(ir.source.files)
        self.may_declare_bool = "bool" in ir.source.text
        nodes, templates = ir.definition.nodes, ir.definition.templates
        self.vocabularies = {node.domain for node in nodes if node.kind == "features"}
        tables = (template.body for template in templates if isinstance(template.body, Table))
        self.per_instance = {body.param for body in tables if body.instance is not None}

    def _add_file(self, title: str, suffix: str, content: bytes) -> str:
        """Add a file under an unused name, and return that name in quotes."""
        base = self.stem + "." + (re.sub(r"\W+", "_", title).strip("_")[:40] or "table")
        existing = {name.casefold(): data for name, data in self.files.items()}
        names = (f"{base}{f'-{n}' * (n > 1)}{suffix}" for n in count(1))
        name = next(name for name in names if existing.get(name.casefold(), content) == content)
        self.files[name] = content
        return quote_text(name)

    def _add_csv_file(self, title: str, cells: Sequence[Any]) -> str:
        text = io.StringIO()
        csv.writer(text, quoting=csv.QUOTE_ALL).writerows([cell] for cell in (title, *cells))
        return self._add_file(title, ".csv", text.getvalue().encode())

    def format_domain(self, domain: Domain) -> str:
        states = list(domain.states or ())
        if domain.fallback is not None and states[1:]:
            states.pop()
        if len(states) > _MAX_STATES and all(map(_is_plain_text, states)):
            text = f"load({self._add_csv_file(domain.name or 'states', states)}, text)"
        elif (text := format_domain(states)) == "bool" and self.may_declare_bool:
            text = "[False, True]"
        return text if domain.fallback is None else f"{text} else {format_state(domain.fallback)}"

    def format_value(self, param: Param, old: str = "...") -> str:
        values, axes = param.value, [axis.states or () for axis in param.axes]
        assert values is not None
        has_features = bool(axes) and param.axes[0] in self.vocabularies
        if has_features:
            order = sorted(range(len(values)), key=axes[0].__getitem__)
            values, axes[0] = values[order], [axes[0][index] for index in order]
        if values.size > _MAX_ENTRIES and (not has_features or all(map(_is_plain_text, axes[0]))):
            content = io.BytesIO()
            np.save(content, np.ascontiguousarray(values), allow_pickle=False)
            files = [self._add_file(param.name, ".npy", content.getvalue())]
            if has_features:
                files.append(self._add_csv_file(param.axes[0].name or "features", axes[0]))
            return _keep_comments(old, f"load({', '.join(files)})")
        if (node := parse_value(old)) and (edits := _list_edits(node, old, values, axes)):
            return apply_edits(old, edits)
        if has_features:
            rows = [
                f"  {quote_text(str(k))}: {format_array(v)};\n" for k, v in zip(axes[0], values)
            ]
            return _keep_comments(old, "{\n" + "".join(rows) + "}")
        if param.name in self.per_instance or values.ndim < 2:
            return _keep_comments(old, format_array(values))
        return _keep_comments(old, format_table(values, axes, param.role in ("p", "weight")))


def _is_plain_text(value: object) -> bool:
    return isinstance(value, str) and "\0" not in value and len(value) < 10_000


def _list_edits(node: ast.Expression, text: str, values: Any, axes: Sequence[Any]) -> list[Edit]:
    """Return edits that change only the numbers; none unless `node` writes every entry."""
    if not values.ndim or (isinstance(node, ast.NumberList) and values.ndim == 1):
        old = text[node.start : node.end]
        return [(node.start, node.end, _keep_comments(old, format_array(values)))]
    parts: list[tuple[ast.Expression, tuple[int, ...]]] = []
    if isinstance(node, ast.Collection) and ast.Generator not in map(type, node.items):
        parts = [(item, (index,)) for index, item in enumerate(node.items)]
    elif isinstance(node, ast.KeyedTable) and not any({"*", "else"} & {*r.keys} for r in node.rows):
        offsets = [{str(state): index for index, state in enumerate(axis)} for axis in axes]
        for row in node.rows:
            states = (str(parse_state(key, row)) for key in row.keys)
            parts.append((row.value, tuple(o.get(state, -1) for state, o in zip(states, offsets))))
    if not parts or any(-1 in i or len(parts) != prod(values.shape[: len(i)]) for _, i in parts):
        return []
    groups = [_list_edits(part, text, values[index], axes[len(index) :]) for part, index in parts]
    return [*group for group in groups] if all(groups) else []


def _keep_comments(old: str, new: str) -> str:
    """Return `new`, with the comments of the text `old` that it replaces."""
    matches = re.findall(f"{QUOTED}|{COMMENT}", old) if "#" in old else []
    comments = "".join(f"\n  {match}" for match in matches if match[0] == "#")
    if not comments:
        return new
    return "{" + comments + new[1:] if new[0] == "{" else f"{comments}\n  {new.lstrip()}"
