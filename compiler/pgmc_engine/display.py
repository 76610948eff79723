"""Results as tables of text or HTML."""

import unicodedata
from collections.abc import Sequence
from html import escape
from itertools import islice, product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pgmc_engine.joint import Joint
from pgmc_runtime.results import Assignment, Marginal, Marginals, Moments

_MAX_ROWS, _MAX_COLUMNS, _MAX_TABLES = 40, 12, 50


def get_display_width(text: str) -> int:
    """The columns that `text` takes in a terminal, where a Chinese character takes two."""
    if text.isascii():
        return len(text)
    widths = (1 + (unicodedata.east_asian_width(char) in "WF") for char in text)
    return sum(width for width, char in zip(widths, text) if not unicodedata.combining(char))


def _pad_text(text: str, width: int) -> str:
    return text + " " * (width - get_display_width(text))


class TextTable(NamedTuple):
    rows: Sequence[Sequence[str]]  # the first is the header
    note: str = ""

    def text(self) -> str:
        widths = [max(map(get_display_width, column)) for column in zip(*self.rows)]
        lines = ["  ".join(map(_pad_text, row, widths)).rstrip() for row in self.rows]
        return "\n".join([*lines, self.note] if self.note else lines)

    def html(self) -> str:
        lines = [
            "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
            for row, tag in zip(self.rows, ["th"] + ["td"] * len(self.rows))
        ]
        return f"<table>{''.join(lines)}</table>" + (
            f"<p>{escape(self.note)}</p>" * bool(self.note)
        )


def format_text(result: Any) -> str:
    """Return a result's tables as text."""
    return "\n\n".join(table.text() for table in tabulate(result))


def format_html(result: Any) -> str:
    """Return a result's tables as HTML."""
    return "".join(table.html() for table in tabulate(result))


def tabulate(result: Any) -> list[TextTable]:
    if isinstance(result, Marginals):
        tables = [_tabulate_result(result[name]) for name in islice(result, _MAX_TABLES)]
        tables += [TextTable([], f"... and {len(result) - _MAX_TABLES:,} more")] * (
            len(tables) < len(result)
        )
    else:
        tables = [_tabulate_result(result)]
    info = getattr(result, "info", None)
    if isinstance(info, list):
        info = "approximate; .info has the diagnostics of each row"
    return tables + [TextTable([], str(info))] * (info is not None)


def _make_table(header: Sequence[str], rows: Any, count: int) -> TextTable:
    more = f"... and {count - _MAX_ROWS:,} more" if count > _MAX_ROWS else ""
    return TextTable([header, *islice(rows, _MAX_ROWS)], more)


def _format_probability(value: float) -> str:
    return f"{value:.4f}" if value == 0 or not abs(value) < 1e-4 else f"{value:.1e}"


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return f"{len(value):,} sequences"
    if isinstance(value, np.ndarray):
        return " ".join(np.array2string(value, threshold=12, precision=4).split())
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _tabulate_result(result: Marginal | Moments | Joint | Assignment) -> TextTable:
    if isinstance(result, Moments):
        rows = [["mean", _format_value(result.mean)], ["variance", _format_value(result.variance)]]
        return TextTable([[result.name, ""], *rows])
    if isinstance(result, Assignment):
        states = ([name, _format_value(state)] for name, state in result.states.items())
        table = _make_table(["node", "state"], states, len(result.states))
        score = "log_weight" if result.log_joint is None else "log_joint"
        return table._replace(
            note=f"{table.note}\n{score} {_format_value(getattr(result, score))}".strip()
        )
    if isinstance(result, Joint):
        batched = result.probs.ndim > len(result.names)
        labels = [range(len(result.probs))] * batched + list(result.states)
        cells = zip(product(*labels), result.probs.flat)
        header = ["row"] * batched + [*result.names, "p"]
        return _make_table(
            header,
            ([*map(str, key), _format_probability(p)] for key, p in cells),
            result.probs.size,
        )
    return _tabulate_marginal(result)


def _format_index(marginal: Marginal, index: tuple[int, ...]) -> str:
    """Return row and step numbers, followed by the labels of an array's element."""
    split = len(index) - len(marginal.axes)
    labels = ((axis.states or ())[i] for axis, i in zip(marginal.axes, index[split:]))
    return ",".join(map(str, (*index[:split], *labels)))


def _tabulate_marginal(marginal: Marginal) -> TextTable:
    probs, states = marginal.probs, marginal.states
    if isinstance(probs, list):
        return TextTable(
            [[marginal.name]], f"{len(probs):,} sequences; .probs has an array for each"
        )
    if probs.ndim == 1:
        rows = ([str(state), _format_probability(p)] for state, p in zip(states, probs))
        return _make_table([marginal.name, "p"], rows, len(states))
    ellipsis = ["..."] * (len(states) > _MAX_COLUMNS)
    rows = (
        [
            _format_index(marginal, index),
            *map(_format_probability, probs[index][:_MAX_COLUMNS]),
            *ellipsis,
        ]
        for index in np.ndindex(probs.shape[:-1])
    )
    header = [marginal.name, *map(str, states[:_MAX_COLUMNS]), *ellipsis]
    return _make_table(header, rows, prod(probs.shape[:-1]))
