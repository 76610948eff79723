"""The results of `pgmc query`, as text and as JSON."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import islice, product
from math import isfinite
from typing import Any

import numpy as np

from pgmc_engine.display import TextTable
from pgmc_engine.inputs.labels import list_cell_names
from pgmc_engine.variables import VariableIndex
from pgmc_runtime import Assignment, Moments

MAX_TERMINAL_ROWS = 200  # for each table; a pipe or a file is not truncated
_BAR_WIDTH = 30
_EIGHTHS = " ▏▎▍▌▋▊▉█"


def format_json(query: str, result: Any, log_evidence: float | None) -> str:
    """Format the result of a query, such as "marginals" or "best", as strict JSON."""
    if query == "joint":
        result = {"nodes": result.names, "states": result.states, "probs": result.probs}
    key = "marginals" if query in ("filtered", "forecast") else query
    body = (
        {name: _posterior_to_dict(result[name]) for name in result}
        if key == "marginals"
        else result
    )
    document = {"log_evidence": log_evidence, key: body}
    if (info := getattr(result, "info", None)) is not None:
        document["approximate"] = asdict(info)
    return json.dumps(_convert_to_json(document), allow_nan=False)


def _posterior_to_dict(posterior: Any) -> dict[str, Any]:
    if isinstance(posterior, Moments):
        return {"mean": posterior.mean, "variance": posterior.variance}
    return dict(zip(map(str, posterior.states), np.moveaxis(posterior.probs, -1, 0)))


def _convert_to_json(value: Any) -> Any:
    """Convert to built-in types. NaN and infinity, which JSON lacks, become None."""
    if isinstance(value, Assignment):
        value = {name: getattr(value, name) for name in ("states", "log_weight", "log_joint")}
    if isinstance(value, np.ndarray | np.generic):
        is_finite = value.dtype.kind != "f" or np.isfinite(np.asarray(value)).all()
        return value.tolist() if is_finite else _convert_to_json(value.tolist())
    if isinstance(value, Mapping):
        return {key: _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_convert_to_json, value))
    return None if isinstance(value, float) and not isfinite(value) else value


def format_text(query: str, result: Any, log_evidence: float | None, index: VariableIndex) -> str:
    """Format the result of a query as text tables, with bars if standard output is a terminal."""
    if query == "joint":
        rows: Any = zip(product(*result.states), result.probs.flat)
        tables = [_format_bars([*result.names, "p"], rows, result.probs.size)]
    elif query == "information":
        rows, maximum = zip(zip(result), result.values()), max(result.values(), default=1)
        tables = [_format_bars(["node", "nats"], rows, len(result), maximum)]
    elif query in ("best", "top"):
        tables = [_format_assignments([result] if query == "best" else result, index)]
    else:
        tables = [
            _format_marginal(name, result[name], index, query == "forecast") for name in result
        ]
    if log_evidence is not None:
        tables.append(f"ln P(evidence) = {log_evidence:.6g}")
    return "\n\n".join(tables)


def _format_number(value: float) -> str:
    """Format with four decimals, but never round a probability to 0 or 1."""
    if 0 < abs(value) < 1e-4 or abs(value) >= 1e9:
        return f"{value:.1e}"
    return "0.9999" if 0.9999 < value < 1 - 1e-12 else f"{value:.4f}"


def _format_table(header: Sequence[object], rows: Iterable[Sequence[object]], count: int) -> str:
    limit = min(count, MAX_TERMINAL_ROWS) if sys.stdout.isatty() else count
    footer = f"... and {count - limit:,} more; a pipe, a file or --json gets them all"
    texts = (map(str, row) for row in (header, *islice(rows, limit)))
    # Escaping keeps line breaks and terminal control sequences in a state from taking effect.
    cells = [[text if text.isprintable() else repr(text) for text in row] for row in texts]
    return TextTable(cells, footer * (limit < count)).text()


def _draw_bar(fraction: float) -> str:
    if not sys.stdout.isatty():
        return ""
    if "utf" not in sys.stdout.encoding.lower():
        return "#" * round(fraction * _BAR_WIDTH)
    block_count, eighths = divmod(round(fraction * _BAR_WIDTH * 8), 8)
    return _EIGHTHS[-1] * block_count + _EIGHTHS[eighths]


def _format_bars(header: list[str], rows: Iterable[Any], count: int, maximum: float = 1) -> str:
    lines = ([*labels, _format_number(v), _draw_bar(v / (maximum or 1))] for labels, v in rows)
    return _format_table([*header, ""], lines, count)


def _iter_labels(
    name: str, index: VariableIndex, count: int, is_forecast: bool = False
) -> Iterator[str]:
    """Label the `count` scalars of the result for `name`. `is_forecast` numbers steps from +1."""
    node, element, step = index.parse_name(name)
    if not node.is_temporal or element != node.name:
        return iter(list_cell_names(node, name))
    suffixes = [cell.removeprefix(node.name) for cell in list_cell_names(node, node.name)]
    suffixes = [f",{suffix[1:]}" if node.axes else f"]{suffix}" for suffix in suffixes]
    steps = (f"+{t + 1}" if is_forecast else t + (step or 0) for t in range(count // len(suffixes)))
    return (f"{node.name}[{t}{suffix}" for t in steps for suffix in suffixes)


def _format_marginal(name: str, posterior: Any, index: VariableIndex, is_forecast: bool) -> str:
    if isinstance(posterior, Moments):
        header: Sequence[object] = ("mean", "variance")
        values = np.stack([np.ravel(posterior.mean), np.ravel(posterior.variance)], axis=1)
    elif posterior.probs.ndim == 1:
        states = zip(zip(posterior.states), posterior.probs.tolist())
        return _format_bars([name, "p"], states, len(posterior.states))
    else:
        header, values = posterior.states, posterior.probs.reshape(-1, len(posterior.states))
    labels = _iter_labels(name, index, len(values), is_forecast)
    rows = ([label, *map(_format_number, row.tolist())] for label, row in zip(labels, values))
    return _format_table([name, *header], rows, len(values))


def _format_assignments(assignments: Sequence[Assignment], index: VariableIndex) -> str:
    """Format a table with a row for each variable and a column for each assignment."""
    first, count = assignments[0], len(assignments)

    def iter_rows() -> Iterator[Sequence[object]]:
        for name, value in first.states.items():
            columns = (np.ravel(assignment.states[name]).tolist() for assignment in assignments)
            yield from zip(_iter_labels(name, index, np.size(value)), *columns)

    header = ["state"] if count == 1 else [f"#{rank + 1}" for rank in range(count)]
    table = _format_table(["node", *header], iter_rows(), sum(map(np.size, first.states.values())))
    has_joint = first.log_joint is not None
    scores = ", ".join(f"{a.log_joint if has_joint else a.log_weight:.6g}" for a in assignments)
    return f"{table}\n\n{'ln P(assignment, evidence)' if has_joint else 'ln weight'} = {scores}"
