"""HTML output: the self-contained report, and the fragments that Jupyter displays."""

import re
from functools import cache
from typing import Any, NamedTuple

lazy from jinja2 import Environment, PackageLoader, StrictUndefined

from pgmc.analysis import MAX_LISTED
from pgmc.analysis.graph import ModelGraph
from pgmc.analysis.independence import DSeparationResult
from pgmc.draw.annotations import SHADE_ONLY, Annotations
from pgmc.draw.dot import GraphvizError, run_graphviz
from pgmc.draw.views import MAX_STATEMENTS, VIEWS, Drawing
from pgmc.ir import IR
from pgmc_runtime import TooLarge
lazy from pgmc.analysis.factorisation import format_factorisation
lazy from pgmc.analysis.report import Analysis

MAX_PREVIEW_STATEMENTS = 1000  # in a view that the caller did not request
PAGE_WIDTH_POINTS = 840


class _Figure(NamedTuple):
    title: str
    svg: str | None
    error: str | None = None

    @property
    def is_wider_than_page(self) -> bool:
        width = re.match(r'<svg width="(\d+)', self.svg or "")
        return bool(width and int(width[1]) > PAGE_WIDTH_POINTS)


@cache
def _load_macros() -> Any:
    options: dict[str, Any] = {"autoescape": True, "trim_blocks": True, "lstrip_blocks": True}
    loader = PackageLoader("pgmc.draw", "")
    environment = Environment(loader=loader, undefined=StrictUndefined, **options)
    return environment.get_template("pages.html.jinja").module


def _render_figure(
    annotations: Annotations, view: str, is_requested: bool, require_graphviz: bool = False
) -> _Figure:
    try:
        max_statements = MAX_STATEMENTS if is_requested else MAX_PREVIEW_STATEMENTS
        svg = run_graphviz(Drawing(annotations, view, max_statements).dot, "svg").decode()
    except (TooLarge, GraphvizError) as error:
        if require_graphviz and isinstance(error, GraphvizError):
            raise
        return _Figure(VIEWS[view], None, str(error))
    # Graphviz numbers its elements from 1 in each picture, and a page's ids must be unique.
    return _Figure(VIEWS[view], re.sub(r'<g id="\w+"', "<g", svg[svg.index("<svg") :]))


def format_report(
    annotations: Annotations, view: str, analysis: Analysis, result: DSeparationResult | None
) -> str:
    """Return a page with every view, `view` first. It raises `GraphvizError` without Graphviz."""
    views = sorted(VIEWS, key=lambda other: other != view)
    figures = [_render_figure(annotations, v, v == view, require_graphviz=True) for v in views]
    return str(_load_macros().page(analysis, figures, result))


def format_view(annotations: Annotations, view: str, is_requested: bool = True) -> str:
    """Return one view, or a note of why it cannot be drawn."""
    return str(_load_macros().picture(_render_figure(annotations, view, is_requested)))


def format_model(ir: IR, graph: ModelGraph) -> str:
    """Return a model's graph and its factorisation."""
    formula = format_factorisation(ir.definition, graph, MAX_LISTED).text
    return str(_load_macros().model(_render_figure(Annotations(graph), "graph", False), formula))


def format_trails(result: DSeparationResult) -> str:
    """Return the graph with the trails of `result` highlighted."""
    annotations = Annotations(result.graph, dict.fromkeys(result.sets[2], SHADE_ONLY))
    annotations.add_trails(result)
    return format_view(annotations, "graph", is_requested=False)
