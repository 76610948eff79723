"""A picture of a model, and the files that it can be saved to."""

from collections.abc import Mapping, Set, Sized
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from pgmc.analysis import MAX_LISTED
from pgmc.analysis.names import Names, to_tuple
from pgmc.analysis.queries import GraphQueries
from pgmc.draw.annotations import SHADE_ONLY, Annotations
from pgmc.draw.dot import run_graphviz
from pgmc.draw.pages import format_report, format_view
from pgmc.draw.views import VIEWS, Drawing
from pgmc.files import replace_atomically, require_distinct
from pgmc.ir import IR
from pgmc_runtime.columns import Codes
from pgmc_runtime.errors import format_value, pluralize
lazy from pgmc.analysis.summary import analyse_model
lazy from pgmc.formats import list_input_paths

SUFFIXES = (".svg", ".png", ".pdf", ".dot", ".gv", ".html")


class Picture:
    """One view of a model, with the options of `Spec.draw`. It displays itself in Jupyter."""

    def __init__(
        self,
        ir: IR,
        queries: GraphQueries,
        view: str,
        given: Names | Mapping[str, Any] | None,
        trail: tuple[Names, Names] | None,
        steps: int | None,
    ) -> None:
        if view not in VIEWS:
            choices = ", ".join(VIEWS)
            raise ValueError(f"there is no view {format_value(view)}; choose from: {choices}")
        self._ir, self._queries, self.view = ir, queries, view
        values = given if isinstance(given, Mapping) else dict.fromkeys(to_tuple(given), SHADE_ONLY)
        left, right = map(to_tuple, trail or ((), ()))
        steps = _infer_steps(values, queries.temporal_names) if steps is None else steps
        graph = queries.get_graph(steps, [*values, *left, *right])
        annotations, self._result = Annotations(graph, values), None
        if trail:
            result = queries.test_separation((left, right, annotations.list_observed()), steps)
            if not result and (result.steps or 0) > (graph.steps or 0):  # the trail opens later
                graph, annotations = result.graph, Annotations(result.graph, values)
            self._result = queries.test_separation(result.sets, graph.steps)
            annotations.add_trails(self._result)
            annotations.captions.append(self._result.headline)
        if isinstance(given, Mapping):
            annotations.add_posteriors(ir)
        if annotations.posterior_error:
            annotations.captions.append(f"No posteriors: {annotations.posterior_error}.")
        if graph.steps:
            annotations.captions.append(f"Unrolled to {pluralize(graph.steps, 'step')}.")
        self.annotations = annotations

    @cached_property
    def dot(self) -> str:
        """The picture in the DOT language, which needs no Graphviz installation."""
        return Drawing(self.annotations, self.view).dot

    def save(self, path: str | PathLike[str]) -> None:
        """Write .svg, .png, .pdf, .dot or .gv, or for .html a report with every view.

        Raises:
            ValueError: `path` has another suffix.
            FileExistsError: `path` is the model's file or a file that it loads.
            GraphvizError: The format needs Graphviz, which is missing or failed.
            TooLarge: The picture exceeds the size limit, or Graphviz timed out.
        """
        path = Path(path)
        if (suffix := path.suffix.lower()) not in SUFFIXES:
            choices = ", ".join(SUFFIXES)
            raise ValueError(f"cannot draw to {format_value(path.name)}; end it in: {choices}")
        require_distinct(path, list_input_paths(self._ir))
        if suffix == ".html":
            analysis = analyse_model(
                self._ir, self._queries, MAX_LISTED, self.annotations.graph.steps
            )
            content = format_report(self.annotations, self.view, analysis, self._result).encode()
        elif suffix in (".dot", ".gv"):
            content = self.dot.encode()
        else:
            content = run_graphviz(self.dot, suffix[1:])
        with replace_atomically(path) as temp_path:
            temp_path.write_bytes(content)

    def __repr__(self) -> str:
        return f"<the {self.view} view of {self._ir.name}>"

    def _repr_html_(self) -> str:
        return format_view(self.annotations, self.view)


def _infer_steps(evidence: Mapping[str, Any], temporal_names: set[str]) -> int | None:
    """Return the length of the longest sequence in `evidence`, if it has any."""
    values = [value for name, value in evidence.items() if name in temporal_names]
    sequences = [value.state_indices if isinstance(value, Codes) else value for value in values]
    sized = (s for s in sequences if isinstance(s, Sized) and not isinstance(s, str | Set))
    return max(map(len, sized), default=None)
