"""The result of `analyse`, and its text, HTML and JSON forms."""

from dataclasses import dataclass, field, fields, is_dataclass
from html import escape
from textwrap import TextWrapper
from typing import Any, NamedTuple

from pgmc.analysis.costs import Cost
from pgmc.analysis.junction import JunctionTree
from pgmc.analysis.names import (
    NodeSet,
    escape_controls,
    format_element,
    format_names,
    format_set,
    format_statement,
)
from pgmc_runtime.errors import pluralize

_WRAPPER = TextWrapper(100, "  ", " " * 6, break_long_words=False, break_on_hyphens=False)
_KINDS = {  # static, then temporal
    "directed": ("a directed model (Bayesian network)", "a dynamic Bayesian network"),
    "undirected": ("an undirected model (Markov random field)", "a temporal Markov random field"),
    "mixed": ("a mixed model (arrows and potentials)", "a temporal model of arrows and potentials"),
}
_LOCAL_MARKOV = {
    "parents": "a node and its non-descendants, given its parents",
    "blankets": "a node and all others, given its blanket",
}
_PAIRWISE_MARKOV = {
    "parents": "a node and one non-descendant, given its other non-descendants",
    "blankets": "two nodes that share no factor, given all others",
}
_GLOBAL_MARKOV = "the two sides of each separator of the junction tree"


@dataclass(frozen=True)
class Statement:
    """A conditional independence. `omitted` counts the names truncated from each of its sets."""

    left: tuple[str, ...]
    right: tuple[str, ...]
    given: tuple[str, ...]
    omitted: tuple[int, ...]

    def __str__(self) -> str:
        sets = self.left, self.right, self.given
        return format_statement(*map(format_names, sets, self.omitted))


@dataclass(frozen=True)
class EliminationStep:
    """One node of an elimination order, and the remaining neighbours that it connects."""

    node: str
    neighbours: NodeSet

    def __str__(self) -> str:
        return f"{format_element(self.node)}: {format_set(self.neighbours)}"


class _Section(NamedTuple):
    title: str
    subtitle: str
    lines: list[str]
    omission: str | None


@dataclass(repr=False)
class Analysis:
    """A model's structure. `left_out` maps the name of each truncated field to what it omits."""

    name: str
    kind: str  # "directed", "undirected" or "mixed"
    nodes: int
    inputs: int
    factors: int
    steps: int | None  # the length to which a temporal model was unrolled
    factorisation: str
    latex: str
    markov_of: str  # "parents" or "blankets": the form of the local and pairwise statements
    cliques: list[NodeSet] = field(default_factory=list)  # of two or more nodes
    maximal_cliques: list[NodeSet] = field(default_factory=list)
    local_markov: list[Statement] = field(default_factory=list)
    pairwise_markov: list[Statement] = field(default_factory=list)
    global_markov: list[Statement] = field(default_factory=list)
    junction_tree: JunctionTree | None = None
    elimination: list[EliminationStep] = field(default_factory=list)
    treewidth_bound: int | None = None
    costs: list[Cost] = field(default_factory=list)  # the general plan, then each declared query
    left_out: dict[str, str] = field(default_factory=dict)

    @property
    def headline(self) -> str:
        """The kind and size of the model."""
        inputs = f", {pluralize(self.inputs, 'input')}" * bool(self.inputs)
        size = f"{pluralize(self.nodes, 'node')}{inputs} and {pluralize(self.factors, 'factor')}"
        length = f" in {pluralize(self.steps, 'step')}" if self.steps else ""
        return f"{_KINDS[self.kind][bool(self.steps)]} with {size}{length}"

    def to_dict(self) -> dict[str, Any]:
        """Return what `pgmc analyse --json` prints."""
        return dict(_to_json(self))

    def format_html(self) -> str:
        """Return the sections as HTML, without the headline."""
        parts = []
        for title, subtitle, lines, omission in self._list_sections():
            parts += ["<section>", f"<h3>{title}</h3>"]
            parts += [f'<p class="note">{subtitle}</p>'] * bool(subtitle)
            parts += ["<ul>", *(f"<li><code>{escape(line)}</code></li>" for line in lines), "</ul>"]
            if omission:
                parts.append(f'<p class="note"><em>Left out: {escape(omission)}.</em></p>')
            parts.append("</section>")
        return "\n".join(parts)

    def __repr__(self) -> str:
        parts = [f"{escape_controls(self.name)}: {self.headline}"]
        for title, subtitle, lines, omission in self._list_sections():
            parts += ["", f"{title} ({subtitle})" if subtitle else title]
            parts += map(_WRAPPER.fill, lines + [f"left out: {omission}"] * bool(omission))
        return "\n".join(parts)

    def _repr_html_(self) -> str:
        return f"<p><b>{escape(self.name)}</b>: {self.headline}</p>\n{self.format_html()}"

    def _list_sections(self) -> list[_Section]:
        def make_section(key: str, title: str, subtitle: str, items: Any = None) -> _Section:
            lines = list(map(str, getattr(self, key) if items is None else items))
            omission = self.left_out.get(key)
            return _Section(title, subtitle, lines or ["none"] * (not omission), omission)

        moral = "" if self.kind == "undirected" else "in the moral graph"
        formulas = [self.factorisation, f"LaTeX: {self.latex}"]
        cliques, maximal = map(format_set, self.cliques), map(format_set, self.maximal_cliques)
        tree = str(self.junction_tree or "").splitlines()
        order = [f"{number}. {step}" for number, step in enumerate(self.elimination, 1)]
        unrolled = f", when unrolled to {pluralize(self.steps, 'step')}" if self.steps else ""
        costs = [f"treewidth: at most {self.treewidth_bound}{unrolled}", *self.costs]
        per_step = "for each step of a sequence" * bool(self.steps)
        sections = [
            ("factorisation", "Factorisation", "", formulas),
            ("cliques", "Cliques", f"of two or more nodes {moral}".strip(), cliques),
            ("maximal_cliques", "Maximal cliques", moral, maximal),
            ("local_markov", "Local Markov property", _LOCAL_MARKOV[self.markov_of], None),
            ("pairwise_markov", "Pairwise Markov property", _PAIRWISE_MARKOV[self.markov_of], None),
            ("global_markov", "Global Markov property", _GLOBAL_MARKOV, None),
            ("junction_tree", "Junction tree", "clique -- separator -- clique", tree),
            ("elimination", "Elimination order", "each node and the neighbours it joins", order),
            ("costs", "Cost of exact inference", per_step, costs[self.treewidth_bound is None :]),
        ]
        return [make_section(*section) for section in sections]


def _to_json(value: Any) -> Any:
    if is_dataclass(value):
        return {part.name: _to_json(getattr(value, part.name)) for part in fields(value)}
    return list(map(_to_json, value)) if isinstance(value, list | tuple | NodeSet) else value
