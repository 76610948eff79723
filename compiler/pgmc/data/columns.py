"""Column titles: `a`, `s[3,4]` for an array element, `v[0]` for a component of a vector."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np

from pgmc.tabular.cells import fold_name, index_by_folded
from pgmc_engine.definition import Definition
from pgmc_engine.inputs.labels import list_cell_names
from pgmc_engine.variables import VariableIndex
from pgmc_runtime import BadEvidence
from pgmc_runtime.columns import encode_numbers, list_cells
from pgmc_runtime.errors import format_list, format_suggestion, format_value
from pgmc_runtime.nodes import Node

SEQUENCE = "sequence"  # the column that numbers sequences which have no name


class Column(NamedTuple):
    """What a column holds."""

    node: Node
    name: str  # as the model calls it: the node, or one element
    component: int | None = None  # its index in a vector
    step: int | None = None  # where rows are whole sequences, the one step that it gives


def split_array(titles: list[str], values: Any) -> Iterator[tuple[str, Any]]:
    """Pair each title with a column of `values`, whose first axis is the row."""
    return zip(titles, values.reshape(len(values), len(titles)).T)


def make_unique(name: str, taken: Collection[str]) -> str:
    """Append underscores to `name` until it is not in `taken`."""
    while name in taken:
        name += "_"
    return name


def split_at_commas(text: str) -> list[str]:
    """Split a list of names. Commas in brackets and in backticks belong to a name."""
    return [name.strip() for name in re.findall(r"(?:`[^`]*`|\[[^\]]*\]|[^,])+", text)]


class HeaderMatcher:
    """Matches column titles with a model's nodes. With `allows_steps`, y[3] may be one step."""

    def __init__(self, definition: Definition, allows_steps: bool = False) -> None:
        self.variable_index, self._allows_steps = VariableIndex(definition), allows_steps
        self._names_by_folded = index_by_folded(self.variable_index.nodes)

    def find_column(self, title: str) -> Column | None:
        """Return what `title` names. Padding does not count, nor does case if it is unambiguous."""
        base, bracket, rest = title.strip().partition("[")
        names = self._names_by_folded
        loose = names.get(fold_name(title)) or names.get(fold_name(base), base) + bracket + rest
        return (
            self._find_exact(title)
            or self._find_exact(loose)
            or self._find_exact(normalize("NFC", loose))
        )

    def _find_exact(self, name: str) -> Column | None:
        if name in self.variable_index.nodes:
            return Column(self.variable_index.nodes[name], name)
        if self._allows_steps:
            with suppress(BadEvidence):
                node, element, step = self.variable_index.parse_name(name)
                return Column(node, element, None, step)
        if vector := re.fullmatch(r"(.+)\[(\d{1,9})\]", name):
            whole, component = self._find_element(vector[1]), int(vector[2])
            is_single = whole and (whole.name != whole.node.name or not whole.node.axes)
            if whole and is_single and component < (whole.node.width or 0):
                return whole._replace(component=component)
        return self._find_element(name)

    def _find_element(self, name: str) -> Column | None:
        if name in self.variable_index.nodes or name.partition("[")[0] in self.variable_index.nodes:
            with suppress(BadEvidence):
                return Column(self.variable_index.find_variables(name)[0], name)
        return None

    def match_evidence(
        self, titles: Collection[str], optional: Collection[str], hidden: Collection[str]
    ) -> dict[str, Column]:
        """Return the columns that are evidence, by title.

        Args:
            titles: The titles that are not ignored.
            optional: Those that need not match a node.
            hidden: Nodes and elements whose columns are omitted.

        Raises:
            BadEvidence: A title is unknown or repeated, or a vector lacks a component.
        """
        columns, keys = {}, set()
        withheld = {v for name in hidden for v in self.variable_index.find_variables(name)[1]}
        for title in titles:
            column = self.find_column(title)
            if column is None and title not in optional:
                raise BadEvidence(self._format_unknown(title))
            if column is None or (title in optional and title != column.name in titles):
                continue  # in the second case, it only resembles the node's column
            variables = self.variable_index.find_variables(column.name)[1]
            if (key := (variables, column.component, column.step)) in keys:
                raise BadEvidence(f"two columns hold {column.name}")
            keys.add(key)
            if withheld.isdisjoint(variables):
                columns[title] = column
            elif not withheld.issuperset(variables):
                raise BadEvidence(
                    f"the column {title!r} holds what is to be predicted, and more; "
                    "ask for the whole array, or give each element a column"
                )
        present = {(column.name, column.component) for column in columns.values()}
        for node, name, component, _ in columns.values():
            absent = [f"{name}[{i}]" for i in range(node.width or 0) if (name, i) not in present]
            if absent and component is not None:
                raise BadEvidence(f"the vector {name} has no column {format_list(absent)}")
        return columns

    def _format_unknown(self, title: str) -> str:
        advice = format_suggestion(title, self.variable_index.nodes)
        if node := self.variable_index.nodes.get(title.partition("[")[0]):
            advice = (
                f"the columns of {node.name} are {format_list(list_cell_names(node, node.name), 4)}"
            )
        return (
            f"the column {format_value(title)} matches no node; {advice}\n  hint: name a column in "
            "--ignore to leave it out; a file without a header needs --columns"
        )


def assemble_evidence(columns: Mapping[str, Column], cells: Mapping[str, Any]) -> dict[str, Any]:
    """Return `cells` under the model's names, with the components of each vector stacked."""
    evidence: dict[str, Any] = {}
    vectors: dict[str, dict[int, Any]] = {}
    for title, (_, name, component, step) in columns.items():
        if component is None:
            evidence[name if step is None else title] = cells[title]
        else:
            vectors.setdefault(name, {})[component] = cells[title]
    for name, components in vectors.items():
        parts = [components[index] for index in sorted(components)]
        evidence[name] = np.stack(list(map(encode_numbers, parts)), axis=1)
        if np.isinf(evidence[name]).any():  # the error message then shows the invalid cell
            evidence[name] = [list(row) for row in zip(*map(list_cells, parts))]
    return evidence
