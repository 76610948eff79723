"""Computes a model's results for chunks of rows, as columns."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pgmc.data.columns import SEQUENCE, make_unique, split_array
from pgmc.data.rows import MAX_CHUNK_ROWS, Chunk, Data, Progress
from pgmc_engine.inputs.labels import list_cell_names
from pgmc_engine.variables import VariableIndex
from pgmc_runtime import BadEvidence, Moments
from pgmc_runtime.arrays import Ints
from pgmc_runtime.columns import list_cells, to_column
from pgmc_runtime.errors import pluralize
from pgmc_runtime.nodes import Node
lazy from pgmc.data.regrouping import restore_order

_CHUNK_CELL_COUNT = 1 << 22  # of output


class Scorer:
    """Maps a chunk to output columns, with a value for each row or step. It can be pickled.

    The arguments are those of `pgmc.data.predict`.
    """

    def __init__(
        self,
        model: Any,
        nodes: Sequence[str],
        best: bool = False,
        filtered: bool = False,
        on_error: str = "raise",
    ) -> None:
        if not nodes:
            raise ValueError("name at least one node to predict")
        if best and filtered:
            raise ValueError("best uses the whole sequence, so it cannot be filtered")
        if filtered and not model.definition.is_temporal:
            raise BadEvidence("only a temporal model can be filtered")
        variable_index = VariableIndex(model.definition)
        for name in set(nodes) - set(variable_index.nodes):
            node = variable_index.nodes.get(name.partition("[")[0])
            if node and node.is_temporal:
                raise BadEvidence(f"each row is a step, so ask for {node.name} and not for {name}")
        self.targets = {name: variable_index.find_variables(name)[0] for name in nodes}
        self.model, self.best, self.filtered, self.on_error = model, best, filtered, on_error

    def __call__(self, chunk: Chunk) -> dict[str, Any]:
        by = {"by": chunk.by} if chunk.by else {}
        batch = self.model.given_rows(chunk.rows, on_error=self.on_error, **by)
        sequences, kept = chunk.rows[chunk.by] if chunk.by else None, chunk.kept
        if self.model.definition.is_temporal and not chunk.by:  # each row is a whole sequence
            sequences = np.repeat(np.arange(len(chunk.records)), batch.lengths)
            kept = {name: _take_rows(column, sequences) for name, column in kept.items()}
            kept = {make_unique(SEQUENCE, [*kept, *self.targets]): chunk.records[sequences], **kept}
        if self.best:
            results = batch.best(*self.targets).states
        elif self.filtered:
            results = {name: batch.filtered(name) for name in self.targets}
        else:
            results = batch.marginals(*self.targets)
        scores: dict[str, Any] = {}
        for name, node in self.targets.items():
            for titles, values in self._list_arrays(
                results[name], node, list_cell_names(node, name)
            ):
                scores.update(
                    split_array(titles, _mask_failed(_order_by_step(values, sequences), node))
                )
        # A kept column may be the label that is predicted.
        return {
            make_unique(f"{k}_given", scores) if k in scores else k: v for k, v in kept.items()
        } | scores

    def _list_arrays(
        self, result: Any, node: Node, names: list[str]
    ) -> list[tuple[list[str], Any]]:
        if self.best:
            return [(names, result)]
        if isinstance(result, Moments):
            return [
                ([f"{name}.{m}" for name in names], getattr(result, m))
                for m in ("mean", "variance")
            ]
        return [([f"{name}={state}" for name in names for state in node.states], result.probs)]


def _mask_failed(values: Any, node: Node) -> Any:
    """Keep the type of numeric or boolean states where a row has no result."""
    if values.dtype != object or any(isinstance(state, str) for state in node.states):
        return values
    is_null = np.equal(values, np.array(None))
    return np.ma.masked_array(
        np.where(is_null, 0, values).astype(np.array(node.states).dtype), is_null
    )


def _take_rows(column: Any, rows: Ints) -> Any:
    if hasattr(column, "take") or hasattr(column, "gather"):
        return column.take(rows) if hasattr(column, "take") else column.gather(rows)
    return list(map(list_cells(column).__getitem__, rows.tolist()))


def _order_by_step(values: Any, sequences: Ints | None) -> Any:
    """Convert a result for each sequence to one for each step, given each step's sequence."""
    if sequences is None:
        return values
    if not isinstance(values, list):  # the node is static
        return values[sequences]
    steps = np.concatenate(values) if values else np.zeros(0)
    if (np.diff(sequences) >= 0).all():
        return steps
    rows = np.empty_like(steps)
    rows[np.argsort(sequences, kind="stable")] = steps
    return rows


def iter_scores(
    scorer: Scorer, data: Data, map_ordered: Callable[..., Any], progress: Progress
) -> Iterator[Mapping[str, Any]]:
    """Yield the output columns for all rows, in order. `map_ordered` runs `scorer` on chunks."""
    width = sum(
        len(list_cell_names(node, name)) * (node.size + 1) for name, node in scorer.targets.items()
    )
    max_rows = min(_CHUNK_CELL_COUNT // width + 1, MAX_CHUNK_ROWS)

    def iter_parts() -> Iterator[tuple[dict[str, Any], Ints]]:
        chunks, failed_count = data.iter_chunks(scorer.model.definition, progress, max_rows), 0
        for chunk, get_scores in map_ordered(scorer, chunks):
            with data.locator.locate_errors(chunk):
                scores = get_scores()
            failed_count += _count_failed(scores) if scorer.on_error == "nan" else 0
            yield scores, chunk.records
        if failed_count:
            rows = pluralize(failed_count, "row")
            warnings.warn(
                f"invalid or impossible evidence left {rows} without a result", stacklevel=1
            )

    if data.is_ordered(max_rows):
        return (scores for scores, _ in iter_parts())
    return restore_order(iter_parts(), max_rows)


def _count_failed(scores: dict[str, Any]) -> int:
    column = next(reversed(scores.values()))
    if column.dtype.kind == "f" and not hasattr(column, "mask"):
        return int(np.isnan(column).sum())
    return int(column.tolist().count(None))


def gather_scores(parts: list[dict[str, Any]], source: Any, has_sequence_rows: bool) -> Any:
    """Join output columns in a frame like `source`, or else in a mapping of numpy arrays."""
    if hasattr(type(source), "iloc"):  # pandas
        columns = {name: _to_pandas(column) for name, column in parts[0].items()}
        return type(source)(columns, index=None if has_sequence_rows else source.index)
    if hasattr(type(source), "to_series"):  # polars
        return type(source)({name: _to_polars(column) for name, column in parts[0].items()})
    return {name: _concatenate([part[name] for part in parts]) for name in parts[0]}


def _to_pandas(column: Any) -> Any:
    if not isinstance(column, np.ndarray):
        return column.array
    if not hasattr(column, "mask"):
        return column
    import pandas

    return pandas.array(column.tolist(), pandas.array(np.asarray(column)).dtype)


def _to_polars(column: Any) -> Any:
    is_plain = type(column) is np.ndarray and column.dtype != object
    if is_plain or not isinstance(column, np.ndarray):
        return column
    import polars

    dtype = polars.String if column.dtype == object else polars.Series(np.asarray(column)).dtype
    return polars.Series(column.tolist(), dtype=dtype, strict=False)


def _concatenate(parts: list[Any]) -> Any:
    """Return a numpy array. Text, and integers or booleans with nulls, are objects with None."""
    is_time = str(getattr(parts[0], "type", "")).startswith(("timestamp", "date", "duration"))
    parts = list(map(np.asarray if is_time else to_column, parts))
    if all(type(part) is np.ndarray and part.dtype.kind not in "UT" for part in parts):
        return np.concatenate(parts)
    cells = [*list_cells(part) for part in parts]
    types = set(map(type, cells))
    is_int64 = types == {int} and max(map(abs, cells)) < 2**63
    if is_int64 or types == {bool} or types - {type(None)} == {float}:
        return np.array(cells, float if float in types else None)
    return np.fromiter(cells, object, len(cells))
