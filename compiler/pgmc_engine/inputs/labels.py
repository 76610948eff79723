"""The names of a node's cells, and the alignment of pandas objects with labelled axes."""

import re
from itertools import product
from typing import Any

import numpy as np

from pgmc_runtime.errors import BadEvidence, format_list, format_value
from pgmc_runtime.labels import Axes
from pgmc_runtime.nodes import Domain, Node
from pgmc_runtime.states import StateEncoder


def list_cell_names(node: Node, name: str | None = None) -> list[str]:
    """Return a column name for each scalar of the node, or of its element `name`: `v[3][0]`."""
    elements = [name or node.name]
    if node.axes and elements == [node.name]:
        labels = product(*(map(str, axis.states or ()) for axis in node.axes))
        elements = [f"{node.name}[{','.join(index)}]" for index in labels]
    return [
        f"{e}[{component}]" for e in elements for component in range(node.width or 0)
    ] or elements


def align_pandas(value: Any, axes: Axes, name: str) -> Any:
    """Return a series or a frame as an array along `axes`, with None where it lacks a label.

    Each level of its index, and then of its columns, is one axis. Levels that are named after the
    nodes of a table, as those of a crosstab are, may come in any order. A default index has no
    labels.

    Raises:
        BadEvidence: A label is unknown or repeated, or an axis without labels has another length.
    """
    indexes, cells = value.axes, value.to_numpy(object)
    levels = [
        (axis, index.get_level_values(level))
        for axis, index in enumerate(indexes)
        for level in range(index.nlevels)
    ]
    if len(levels) > len(axes):
        raise BadEvidence(f"{name} has {len(axes)} axes, but the labels have {len(levels)} levels")
    axis_names = _list_axis_names(name)[-len(axes) :]  # a nested value has only the last axes
    level_names = [str(labels.name) for _, labels in levels]
    if sorted(level_names) == sorted(axis_names) and len(set(axis_names)) == len(levels):
        levels = [levels[level_names.index(axis_name)] for axis_name in axis_names]
    elif any(n in axis_names and axis_names[i] != n for i, n in enumerate(level_names)):
        order = f"the axes of {name} are {format_list(axis_names)}"
        raise BadEvidence(f"{order}, but the levels are named {format_list(level_names)}")
    shape = [axis.size if isinstance(axis, Domain) else axis for axis in axes[: len(levels)]]
    coordinates = [
        np.expand_dims(_find_indices(labels, axis, size, name), tuple({*range(cells.ndim)} - {own}))
        for (own, labels), axis, size in zip(levels, axes, shape)
    ]
    flat = np.ravel_multi_index(np.broadcast_arrays(*coordinates), shape).ravel()
    if len(np.unique(flat)) < len(flat):
        raise BadEvidence(f"the labels of {name} repeat")
    aligned = np.full(shape, None)
    aligned.flat[flat] = cells.ravel()
    return aligned


def _list_axis_names(name: str) -> list[str]:
    """Return the nodes in a table's name, in the order of its axes; none for any other name."""
    if head := re.fullmatch(r"p\((.*?)(?:\|(.*))?\)(?:#\d+)?|clique<(.*)>(?:#\d+)?", name):
        entries = ",".join(filter(None, head.group(2, 1, 3)))
        return [entry.strip("`") for entry in re.findall(r"(?:`[^`]*`|\[[^\]]*\]|[^,])+", entries)]
    return []


def _find_indices(labels: Any, axis: Domain | int, size: int, name: str) -> Any:
    is_default = type(labels).__name__ == "RangeIndex" and (labels.start, labels.step) == (0, 1)
    if isinstance(axis, Domain) and not is_default:
        encoder = StateEncoder(axis._replace(fallback=None))
        for label in labels[np.flatnonzero((indices := encoder.encode_column(list(labels))) < 0)]:
            choices = f"choose from: {format_list(encoder.states)}, or pass an array"
            raise BadEvidence(
                f"{name} has no label {format_value(label)} along that axis; {choices}"
            )
        return indices
    if len(labels) != size:
        raise BadEvidence(f"{name} needs {size} values along an axis, not {len(labels)}")
    return np.arange(size)
