"""The four views of a model, as DOT."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import batched, combinations, pairwise
from typing import Any

import numpy as np

from pgmc.draw.annotations import MAX_DRAWN_ELEMENTS, Annotations
from pgmc.draw.dot import Markup, escape_label, format_attributes
from pgmc_engine.definition import FactorTemplate
from pgmc_runtime import TooLarge
from pgmc_runtime.arrays import Ints
lazy from pgmc.analysis.junction import Triangulation

VIEWS = {
    "graph": "Graph",
    "moral": "Moral graph",
    "factor": "Factor graph",
    "junction": "Junction tree",
}
MAX_STATEMENTS = 200_000  # DOT statements: shapes and edges
MAX_DOT_STATEMENTS = 5000  # `dot` can take minutes on more, so `sfdp` lays those out
MAX_REFINED_STATEMENTS = 1000  # above it, a fast layout replaces a refined one
MIN_NEATO_STATEMENTS = 31  # below it, `dot` has fewer edge crossings than `neato`
MAX_SPLINE_STATEMENTS = 100  # `neato` is slow to bend more edges around the nodes
MAX_BARS = 8
MAX_CLIQUE_NAMES = 24
_BAR_WIDTH = 60
_FONT = "Helvetica,Arial,sans-serif"
_FOREGROUND, _MUTED, _OBSERVED, _SOFT = "#1f2933", "#7b8794", "#cbd2d9", "#f0f2f5"
_BAR, _TRACK = "#2f6fb7", "#dfe4ea"
_OPEN, _BLOCKED, _BLOCKER = "#d9480f", "#2f6fb7", "#c92a2a"
_UNDIRECTED = {"dir": "none"}
_FACTOR = {"shape": "square", "fixedsize": "true", "width": 0.22, "fillcolor": _FOREGROUND}
_SEPARATOR = {"shape": "box", "height": 0.25, "width": 0.3, "fontsize": 11}
_INVISIBLE: dict[str, Any] = {"style": "invis", "weight": 20}
_PLAIN_NAME = re.compile(r"[\w\[\],. -]{1,60}")


class Drawing:
    """One view as DOT statements. It raises `TooLarge` if there are over `max_statements`.

    A shape is a DOT node, identified by its variable; a plate has that of its first element.
    """

    def __init__(
        self, annotations: Annotations, view: str, max_statements: int = MAX_STATEMENTS
    ) -> None:
        self.graph = graph = annotations.graph
        self.annotations, self._max_statements = annotations, max_statements
        nodes = graph.definition.nodes
        self._plates = {node.name for node in nodes if node.element_count > MAX_DRAWN_ELEMENTS}
        self._shape_of = np.arange(graph.variable_count)
        for name in self._plates:
            _, elements = graph.index.find_variables(name)
            self._shape_of[elements.start : elements.stop] = elements.start
        self._trail_edges = {frozenset(self._get_shapes(edge)) for edge in annotations.trail_edges}
        self._endpoints = self._get_shapes(annotations.endpoints)
        self._blockers = self._get_shapes(annotations.blockers)
        self._statements: list[str] = []
        self._edges: set[tuple[int, int, bool]] = set()
        self._is_layered = bool(self._plates)  # only `dot` draws a plate's frame
        getattr(self, f"_draw_{view}")()
        self._is_layered |= len(self._statements) < MIN_NEATO_STATEMENTS and view != "factor"

    @property
    def dot(self) -> str:
        """The DOT source, with a layout engine that suits its size."""
        count, font = len(self._statements), {"fontname": _FONT, "fontcolor": _FOREGROUND}
        graph_style: dict[str, Any] = {**font, "fontsize": 12, "pad": 0.15}
        if count > (MAX_DOT_STATEMENTS if self._is_layered else MAX_REFINED_STATEMENTS):
            graph_style |= {"layout": "sfdp", "overlap": "scale", "outputorder": "edgesfirst"}
        elif not self._is_layered:
            graph_style |= {"layout": "neato", "overlap": "scale", "sep": "+8"}
            graph_style["splines"] = count <= MAX_SPLINE_STATEMENTS
        elif count > MAX_REFINED_STATEMENTS:
            graph_style |= {"nslimit": 1, "mclimit": 0.3}
        if self.annotations.captions:
            lines = (escape_label(line, 160) for line in self.annotations.captions)
            graph_style["label"] = Markup("<br/>" + "<br/>".join(lines))
        shapes = {**font, "fontsize": 13, "color": _FOREGROUND}
        shapes |= {"style": "filled", "fillcolor": "white", "width": 0.5, "margin": "0.06,0.04"}
        defaults = [
            "graph" + format_attributes(graph_style),
            "node" + format_attributes(shapes),
            "edge" + format_attributes({"color": _FOREGROUND, "arrowsize": 0.8}),
        ]
        body = "".join(f"  {statement};\n" for statement in defaults + self._statements)
        return f"digraph model {{\n{body}}}\n"

    def _draw_graph(self) -> None:
        self._add_variables(inputs=True)
        for template, scope, inputs in self._list_factors():
            if template.kind == "p":
                for parent in scope[:-1]:
                    self._add_edge(parent, scope[-1], directed=True)
            else:
                for u, v in combinations(scope, 2):
                    self._add_edge(u, v)
            for source in inputs:
                for target in scope[-1:] if template.kind == "p" else scope:
                    self._add_edge(source, target, directed=True, color=_MUTED)
        self._align_steps(inputs=True)

    def _draw_moral(self) -> None:
        self._add_variables(inputs=False)
        factors = [(template.kind == "p", scope) for template, scope, _ in self._list_factors()]
        for is_cpd, scope in factors:
            self._is_layered |= is_cpd and len(scope) > 1  # as in the graph view
            pairs = [(parent, scope[-1]) for parent in scope[:-1]]
            for u, v in pairs if is_cpd else combinations(scope, 2):
                self._add_edge(u, v)
        for is_cpd, scope in factors:
            for u, v in combinations(scope[:-1] * is_cpd, 2):
                self._add_edge(u, v, style="dashed", constraint="false")
        self._align_steps(inputs=False)

    def _draw_factor(self) -> None:
        self._add_variables(inputs=True)
        for factor_index, (template, scope, inputs) in enumerate(self._list_factors()):
            factor, is_cpd = f'"#factor{factor_index}"', template.kind == "p"
            text = {"label": "p" if is_cpd else "ψ", "fontcolor": "white", "fontsize": 10}
            self._add_statement(factor, _FACTOR | text)
            on_trail = [edge for edge in self._trail_edges if edge <= set(scope) and len(scope) > 1]
            # Two elements of one plate get an edge each, but a thousand do not.
            shapes = [*dict.fromkeys([*inputs, *scope[:-1]]), *scope[-1:]]
            for position, shape in enumerate(shapes, 1):
                line = self._get_trail_style() if any(shape in edge for edge in on_trail) else {}
                if is_cpd and position == len(shapes):
                    self._is_layered = True
                    self._add_statement(f"{factor} -> {self._get_id(shape)}", line)
                else:
                    self._add_statement(f"{self._get_id(shape)} -> {factor}", _UNDIRECTED | line)

    def _draw_junction(self) -> None:
        self._is_layered = True
        tree = Triangulation(self.graph)
        for i, clique in enumerate(tree.cliques):
            self._add_statement(f"clique{i}", self._get_set_style(clique) | {"shape": "ellipse"})
            if i:
                style = self._get_set_style(tree.get_separator(i)) | _SEPARATOR
                self._add_statement(f"separator{i}", style)
                path = f"clique{tree.parents[i]} -> separator{i} -> clique{i}"
                self._add_statement(path, _UNDIRECTED)

    def _get_set_style(self, variables: frozenset[int]) -> dict[str, Any]:
        """Underline the observed variables, and shade a set that is fully observed."""
        observed = {variable for variable in variables if self.annotations.observed[variable]}
        drawn = sorted(variables)[:MAX_CLIQUE_NAMES]
        labels = (escape_label(self.graph.index.get_name(variable)) for variable in drawn)
        names = [f"<u>{label}</u>" if v in observed else label for v, label in zip(drawn, labels)]
        names += [f"{len(variables) - len(names)} more"] * (len(variables) > len(names))
        rows = map(", ".join, batched(names, 3, strict=False))
        style: dict[str, Any] = {"label": Markup(",<br/>".join(rows) or "∅")}
        return style | {"fillcolor": _OBSERVED} if observed and observed == variables else style

    def _add_statement(self, head: str, style: Mapping[str, Any] = frozendict()) -> None:
        if len(self._statements) >= self._max_statements:
            raise TooLarge(f"the picture would have over {self._max_statements:,} shapes and edges")
        self._statements.append(head + format_attributes(style))

    def _get_shapes(self, variables: Iterable[int]) -> set[int]:
        return set(self._shape_of[list(variables)].tolist())

    def _get_id(self, shape: int) -> str:
        name = self._get_name(shape)
        return f'"{name}"' if _PLAIN_NAME.fullmatch(name) else f'"#{shape}"'

    def _get_name(self, shape: int) -> str:
        name = self.graph.index.get_node(shape).name
        return name if name in self._plates else self.graph.index.get_name(shape)

    def _list_factors(self) -> Iterator[tuple[FactorTemplate, list[int], list[int]]]:
        """Yield the shapes of each factor's scope and inputs, without duplicates within plates."""
        for template, scopes in zip(self.graph.definition.templates, self.graph.scopes):
            rows: Ints = self._shape_of[np.hstack([scopes, self.graph.find_inputs(template)])]
            if len(rows) > 1:
                rows = rows[:1] if (rows == rows[0]).all() else np.unique(rows, axis=0)
            for row in rows.tolist():
                yield template, row[: scopes.shape[1]], row[scopes.shape[1] :]

    def _get_trail_style(self) -> dict[str, Any]:
        return {"color": _OPEN if self.annotations.is_trail_open else _BLOCKED, "penwidth": 2.5}

    def _add_edge(self, u: int, v: int, directed: bool = False, **style: Any) -> None:
        key = (u, v, True) if directed else (min(u, v), max(u, v), False)
        if key in self._edges:
            return
        self._edges.add(key)
        self._is_layered |= directed
        if frozenset((u, v)) in self._trail_edges:
            style |= self._get_trail_style()
        style |= {} if directed else _UNDIRECTED
        self._add_statement(f"{self._get_id(u)} -> {self._get_id(v)}", style)

    def _align_steps(self, inputs: bool) -> None:
        """Give each sequence a row, and each step a column."""
        graph, steps = self.graph, self.graph.steps
        if not steps or self._plates:
            return
        self._is_layered = True
        rows = []
        for node, elements in map(graph.index.find_variables, graph.temporal_names):
            width = len(elements) // steps
            rows += [elements[i::width] for i in range(width) if inputs or not node.is_input]
        latest = [row[-1] for row in rows]

        def get_depth(row: range) -> int:
            """Inputs come first, and parents before their children of the same step."""
            ancestors = graph.find_ancestors([row[-1]])
            return 0 if graph.index.get_node(row[0]).is_input else sum(ancestors[v] for v in latest)

        rows.sort(key=get_depth)
        for row in rows:
            self._add_statement(f"{{rank=same; {'; '.join(map(self._get_id, row))}}}")
        for line in (*rows, *zip(*rows)):
            for u, v in pairwise(line):
                if (u, v, True) not in self._edges:
                    self._add_edge(u, v, **_INVISIBLE)

    def _add_variables(self, inputs: bool) -> None:
        for node in self.graph.definition.nodes:
            first = self.graph.index.first_variable[node.name]
            if node.is_input and not inputs:
                continue
            if node.name in self._plates:
                frame = format_attributes({"color": _MUTED, "style": "rounded", "label": ""})
                style = self._get_node_style(first, node.element_count)
                shape = self._get_id(first) + format_attributes(style)
                self._add_statement(f"subgraph cluster{first} {{graph{frame}; {shape}}}")
            else:
                for variable in range(first, first + node.element_count):
                    self._add_statement(self._get_id(variable), self._get_node_style(variable, 1))

    def _get_node_style(self, shape: int, count: int) -> dict[str, Any]:
        node, name = self.graph.index.get_node(shape), self._get_name(shape)
        annotations = self.annotations
        observed = int(annotations.observed[shape : shape + count].sum())
        style: dict[str, Any] = {"shape": "box", "height": 0.35} if node.is_input else {}
        if node.is_input or observed == count:
            style["fillcolor"] = _OBSERVED
        elif shape in annotations.soft:
            style["fillcolor"] = _SOFT
        if count > 1:
            notes = [" × ".join(f"{size:,}" for size in node.shape)]
            notes += [f"{observed:,} observed"] * (0 < observed < count)
            style["label"] = Markup("<br/>".join([escape_label(name), *map(_format_small, notes)]))
        elif shape in annotations.states:
            state = escape_label(annotations.states[shape])
            style["label"] = Markup(f"{escape_label(name)} = <b>{state}</b>")
        elif shape in annotations.posteriors:
            style |= {"shape": "box", "style": "rounded,filled", "label": self._format_bars(shape)}
        elif not _PLAIN_NAME.fullmatch(name):
            style["label"] = Markup(escape_label(name))
        if shape in self._blockers:
            style |= {"color": _BLOCKER, "penwidth": 2, "peripheries": 2}
        elif shape in self._endpoints:
            style |= self._get_trail_style()
        return style

    def _format_bars(self, shape: int) -> Markup:
        states, probs = self.graph.index.get_node(shape).states, self.annotations.posteriors[shape]
        top_indices = sorted(sorted(range(len(states)), key=lambda i: -probs[i])[:MAX_BARS])
        entries = [(escape_label(states[i], 24), probs[i]) for i in top_indices]
        if rest := len(states) - len(entries):
            entries.append((f"({rest:,} more)", max(0, 1 - sum(p for _, p in entries))))
        rows = "".join(
            f'<tr><td align="left">{_format_small(state)}</td><td>{_format_bar(probability)}</td>'
            f'<td align="right">{_format_small(_format_percent(probability))}</td></tr>'
            for state, probability in entries
        )
        title = f'<tr><td colspan="3"><b>{escape_label(self._get_name(shape))}</b></td></tr>'
        return Markup(f'<table border="0" cellspacing="0" cellpadding="2">{title}{rows}</table>')


def _format_small(text: str) -> str:
    return f'<font point-size="11">{text}</font>'


def _format_percent(probability: float) -> str:
    """Round to 0% or 100% only a probability of 0 or 1."""
    if 0 < probability < 0.0005:
        return "&lt;0.1%"
    return "&gt;99.9%" if 0.9995 <= probability < 1 - 1e-14 else f"{probability:.1%}"


def _format_bar(probability: float) -> str:
    filled = round(probability * _BAR_WIDTH)
    cells = "".join(
        f'<td width="{width}" height="9" fixedsize="true" bgcolor="{colour}"></td>'
        for width, colour in ((filled, _BAR), (_BAR_WIDTH - filled, _TRACK))
        if width
    )
    return f'<table border="0" cellspacing="0" cellpadding="0"><tr>{cells}</tr></table>'
