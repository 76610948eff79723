"""Gives each real or count node with an open `p` a normal or a Poisson per parent assignment."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from unicodedata import normalize

from pgmc.diagnostics import Diagnostic, Source, Span, SpecError
from pgmc.ir import IR
from pgmc.ir.naming import format_name
from pgmc.learn.text_edits import Edit, append_statements, apply_edits
from pgmc.semantics.errors import DiagnosticCollector
from pgmc.semantics.implied import format_statement
from pgmc.semantics.resolver import resolve_names
from pgmc.syntax import ast
from pgmc.syntax.parser import parse_source
from pgmc.syntax.tokens import strip_trivia

_EXAMPLES = {"real": "normal(a + b*u, sd)", "count": "poisson(exp(a + b*u))"}


def add_default_densities(ir: IR) -> Source:
    """Return the source, with a distribution and open params for every template without a body.

    Raises:
        SpecError: Such a template has a real parent, or otherwise cannot be fitted as a table.
    """
    source = ir.source
    assert source
    templates = {t.name: t for t in ir.definition.templates if t.body is None}
    written = _DensityWriter(ir, source).open_factors
    implied = [template for name, template in templates.items() if name not in written]
    statements = [format_statement(ir.definition, template, "...") for template in implied]
    text = append_statements(source.text, statements)
    writer = _DensityWriter(ir, replace(source, text=text))
    for name, template in templates.items():
        for factor in writer.open_factors[name]:
            writer.add_density(factor, template, "each" in factor.modifiers or name not in written)
    return replace(source, text=append_statements(apply_edits(text, writer.edits), writer.params))


class _DensityWriter:
    """Collects the `edits` and the declarations of `params` that replace open factors."""

    def __init__(self, ir: IR, source: Source) -> None:
        self.source, self.nodes = source, {node.name: node for node in ir.definition.nodes}
        self.symbols = resolve_names(tree := parse_source(source), DiagnosticCollector(source))
        self.used_names = {symbol.name.spelling for symbol in self.symbols.declared}
        self.open_factors: dict[str, list[ast.FactorStatement]] = {}
        for node in tree.walk_nodes():
            if isinstance(node, ast.FactorStatement) and isinstance(node.value, ast.Open):
                head = strip_trivia(*self._list_texts([node.head]))
                self.open_factors.setdefault(head, []).append(node)
        self.edits: list[Edit] = []
        self.params: list[str] = []

    def _list_texts(self, nodes: Sequence[ast.Node]) -> list[str]:
        return [self.source.text[node.start : node.end] for node in nodes]

    def add_density(self, factor: ast.FactorStatement, template: Any, each: bool) -> None:
        (*parents, child), head = [self.nodes[ref.node] for ref in template.scope], factor.head
        scope = [*head.parents, head.child] if isinstance(head, ast.CpdHead) else []
        names = [ast.get_identifier(ast.split_subscript(node)[0]) for node in scope]
        is_direct = names == [normalize("NFC", ref.node) for ref in template.scope]
        if "fixed" in factor.modifiers or not is_direct or not all(node.states for node in parents):
            example = _EXAMPLES.get(child.kind, "bernoulli(sigmoid(a + b*u))") if scope else "-w*u"
            span = Span(self.source, factor.value.start, factor.value.end)
            message = f"{template.name} cannot be fitted as a table"
            raise SpecError([Diagnostic(message, span, f"use params, as in {example}")])
        axes, indices = [format_name(node.name) for node in parents], self._list_texts(scope[:-1])
        if each:
            symbol = self.symbols.values[str(names[-1])]
            axes[:0] = self._list_texts(symbol.axes[child.is_temporal :])
            indices[:0] = self._list_texts(ast.split_subscript(scope[-1])[1][child.is_temporal :])
        if modifier := re.compile(r"each\s*").match(self.source.text, factor.start):
            self.edits.append((*modifier.span(), ""))
        width, arguments = [str(child.width)], []
        parameters = {"mean": width, "cov": width * 2} if child.width else {"mean": [], "sd": []}
        for suffix, own_axes in ({"rate": []} if child.kind == "count" else parameters).items():
            name = f"{child.name}_{suffix}"
            while name in self.used_names:
                name += "_"
            self.used_names.add(name)
            arguments.append(_format_subscript(name, indices))
            self.params.append(f"param {_format_subscript(name, axes + own_axes)} = ...;")
        text = f"{'poisson' if child.kind == 'count' else 'normal'}({', '.join(arguments)})"
        self.edits.append((factor.value.start, factor.value.end, text))


def _format_subscript(name: str, indices: list[str]) -> str:
    return format_name(name) + (f"[{', '.join(indices)}]" if indices else "")
