"""A model's factorisation, as plain text and as LaTeX."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import networkx as nx

from pgmc.analysis.graph import ModelGraph
from pgmc.analysis.names import escape_controls, format_element
from pgmc_engine.definition import Definition, FactorTemplate, Ref
from pgmc_engine.factors.expressions import Expr
from pgmc_engine.factors.formulas import Term, walk_operations
from pgmc_engine.factors.tables import list_value_refs

_LATEX_ESCAPES = str.maketrans(
    {char: "\\" + char for char in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
)
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "//": 2, "%": 2}


class _Element(NamedTuple):
    node: str
    subscript: str  # the text between its brackets


class _Factor(NamedTuple):
    is_cpd: bool
    scope: tuple[_Element, ...]  # of a `p`: the parents, then the child
    inputs: tuple[_Element, ...]
    loop_names: tuple[str, ...] | None = None  # the indices of the product; None for one factor


class _Notation(NamedTuple):
    format_element: Callable[[_Element], str]
    psi: str
    bar: str
    comma: str
    product: Callable[[Sequence[str]], str]
    normaliser: str
    ellipsis: str
    separator: str


def _format_plain(element: _Element) -> str:
    name, index = element
    return format_element(name) + (f"[{escape_controls(index)}]" if index else "")


def _format_latex(element: _Element) -> str:
    name, index = element
    if not index and (numbered := re.fullmatch(r"([A-Za-z])_?([0-9]+)", name)):
        name, index = numbered.groups()
    if not re.fullmatch("[A-Za-z]", name):
        name = _escape_latex(name)
    if not re.fullmatch(r"[A-Za-z0-9,+*/().-]*", index):
        index = _escape_latex(index)
    return f"{name}_{{{index}}}" if index else name


def _escape_latex(text: str) -> str:
    font = "mathrm" if text.isascii() and text.isidentifier() else "text"
    return rf"\{font}{{{escape_controls(text).translate(_LATEX_ESCAPES)}}}"


def _format_plain_prod(loop_names: Sequence[str]) -> str:
    return f"prod[{','.join(loop_names)}] " if loop_names else "prod "


def _format_latex_prod(loop_names: Sequence[str]) -> str:
    return rf"\prod_{{{','.join(_format_latex(_Element(name, '')) for name in loop_names)}}} "


_PLAIN = _Notation(_format_plain, "psi", "|", ",", _format_plain_prod, "1/Z", "...", " ")
_LATEX = _Notation(
    _format_latex, r"\psi", r" \mid ", ", ", _format_latex_prod, r"\frac{1}{Z}", r"\cdots", r" \, "
)


class Factorisation(NamedTuple):
    """`is_complete` is false if dots replace some factors or nodes."""

    text: str
    latex: str
    is_complete: bool


def format_factorisation(
    definition: Definition, graph: ModelGraph, max_count: int
) -> Factorisation:
    """Return every factor if there are at most `max_count`, else a product for each template."""
    if not definition.is_temporal and sum(map(len, graph.scopes)) <= max_count:
        factors = list(_list_instances(graph))
    else:
        factors = list(islice(_deduplicate(_list_templates(definition)), max_count + 1))
    directed = definition.directed
    text, latex = (_format_product(factors, n, directed, max_count) for n in (_PLAIN, _LATEX))
    scope_size = max((max(len(f.scope), len(f.inputs)) for f in factors), default=0)
    return Factorisation(text, latex, len(factors) <= max_count and scope_size <= max_count + 1)


def _format_product(
    factors: list[_Factor], notation: _Notation, directed: bool, max_count: int
) -> str:
    def format_scope(scope: Sequence[_Element]) -> str:
        names = list(map(notation.format_element, scope[: max_count + 1]))
        return notation.comma.join(names + [notation.ellipsis] * (len(scope) > len(names)))

    parts = [] if directed else [notation.normaliser]
    for is_cpd, scope, inputs, loop_names in factors[:max_count]:
        input_text = format_scope(inputs)
        if is_cpd:
            given = notation.comma.join(filter(None, [format_scope(scope[:-1]), input_text]))
            part = f"p({notation.format_element(scope[-1])}{notation.bar * bool(given)}{given})"
        else:
            part = f"{notation.psi}({format_scope(scope)}{';' * bool(inputs)}{input_text})"
        parts.append(part if loop_names is None else notation.product(loop_names) + part)
    return notation.separator.join(parts + [notation.ellipsis] * (len(factors) > max_count)) or "1"


def _deduplicate(factors: Iterable[_Factor]) -> Iterator[_Factor]:
    """Yield one product for a statement that was lowered to several templates."""
    seen = set()
    for factor in factors:
        if factor.loop_names is None or factor not in seen:
            seen.add(factor)
            yield factor


def _list_instances(graph: ModelGraph) -> Iterator[_Factor]:
    def to_element(variable: int) -> _Element:
        node = graph.index.get_node(variable).name
        return _Element(node, graph.index.get_name(variable)[len(node) + 1 : -1])

    rows = [
        (template.kind == "p", scope, inputs)
        for template, scopes in zip(graph.definition.templates, graph.scopes)
        for scope, inputs in zip(scopes.tolist(), graph.find_inputs(template).tolist())
    ]
    # Parents come before their children, and otherwise the order is that of declaration.
    arrows = nx.DiGraph((v, scope[-1]) for is_p, scope, _ in rows if is_p for v in scope[:-1])
    arrows.add_nodes_from(scope[-1] for is_p, scope, _ in rows if is_p)
    rank = {variable: i for i, variable in enumerate(nx.lexicographical_topological_sort(arrows))}
    rows.sort(key=lambda row: rank[row[1][-1]] if row[0] else graph.variable_count)
    for is_cpd, *groups in rows:
        scope, inputs = (tuple(map(to_element, dict.fromkeys(group))) for group in groups)
        yield _Factor(is_cpd, scope, inputs)


def _list_templates(definition: Definition) -> Iterator[_Factor]:
    nodes = {node.name: node for node in definition.nodes}
    rank = {name: i for i, name in enumerate(nodes)}

    def to_element(ref: Ref, only_step: int | None) -> _Element:
        index = [
            str((axis.states or ())[term]) if isinstance(term, int) else _format_index(term)
            for axis, term in zip(nodes[ref.node].axes, ref.indices)
        ]
        if ref.step is not None:
            index.insert(0, str(ref.step))
        elif ref.lag is not None and only_step is not None:
            index.insert(0, str(only_step - ref.lag))
        elif ref.lag is not None:
            index.insert(0, f"t{-ref.lag:+}" if ref.lag else "t")
        return _Element(ref.node, ",".join(index))

    def get_sort_key(template: FactorTemplate) -> tuple[int, int]:
        if template.kind != "p":
            return len(rank), 0
        return rank[template.scope[-1].node], template.steps.first if template.steps else 0

    for template in sorted(definition.templates, key=get_sort_key):
        steps = template.steps
        only_step = steps.first if steps and steps.first == steps.last else None
        refs = (*template.scope, *list_value_refs(template))
        loop_names = ["t"] * (steps is not None and only_step is None)
        terms = (term for ref in refs for term in walk_operations(ref.indices))
        loop_names += [_format_index(term) for term in terms if term.op == "loop"]
        loop_names = [name for name in dict.fromkeys(loop_names) if name.isidentifier()]
        scope = (to_element(r, only_step) for r in template.scope if not nodes[r.node].is_input)
        inputs = dict.fromkeys(to_element(r, only_step) for r in refs if nodes[r.node].is_input)
        indices = tuple(loop_names) if loop_names or template.loops else None
        yield _Factor(template.kind == "p", tuple(scope), tuple(inputs), indices)


def _format_index(term: Term, outer_precedence: int = 0) -> str:
    """Return an index as arithmetic on loop variables, with a dot for any other operation."""
    if not isinstance(term, Expr):
        return str(term)
    if term.op == "loop" and term.args[0].isidentifier():
        return str(term.args[0])
    if term.op not in _PRECEDENCE:
        return "."
    precedence = _PRECEDENCE[term.op]
    text = term.op.join(_format_index(arg, precedence + (i > 0)) for i, arg in enumerate(term.args))
    return f"({text})" if precedence < outer_precedence else text
