"""Data for a model from files and frames, and `predict`.

Every source is converted to the runtime's columns, whose values the model's encoder matches with
states. `opening` picks a file's reader, `decoding` gives types to text, `rows` and `reading`
match tables and files with a model, and `chunking` keeps sequences whole.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from pgmc.files import require_distinct
lazy from pgmc.data.cluster import is_dask, iter_partitions, map_ordered, open_client, score_frame
lazy from pgmc.data.scoring import Scorer, gather_scores, iter_scores
lazy from pgmc.data.sources import open_data, to_list
lazy from pgmc.data.writing import open_table_writer
lazy from pgmc.formats import list_input_paths
lazy from pgmc_engine.model import make_model

__all__ = ["open_data", "predict"]


def predict(
    model: Any,
    source: Any,
    nodes: str | Sequence[str],
    output: str | PathLike[str] | None = None,
    *,
    best: bool = False,
    filtered: bool = False,
    on_error: str = "raise",
    escape: bool = True,
    target: str = "numpy",
    progress: Any = None,
    scheduler: Any = None,
    **options: Any,
) -> Any:
    """Compute the posteriors of `nodes` for each row of `source`, in columns `node=state`.

    Args:
        model: A spec or a compiled model.
        source: A path ("-" is standard input), a Dask frame, or what `given_rows` takes.
        nodes: The nodes to predict. Their columns are never evidence.
        output: A file to stream the rows to; "-" is standard output.
        best: Give the nodes' MAP assignment instead, in a column for each node.
        filtered: In a temporal model, condition each step only on the steps up to it.
        on_error: "nan" gives an invalid or impossible row no result, instead of raising.
        escape: In CSV and TSV output, prefix text that a spreadsheet would evaluate with "'".
        target: The back end for which a spec is compiled.
        progress: Called with (done, total) while a file is read.
        scheduler: A Dask client, or the address of a cluster, on which to score.
        **options: The fields of `pgmc.data.rows.DataOptions`.

    Returns:
        None with an `output`. Otherwise a frame for a pandas or polars frame, or a mapping of numpy
        arrays. A temporal model gives a row for each step. A Dask frame gives a lazy Dask frame,
        or a pandas frame if `scheduler` is an address.

    Raises:
        BadEvidence: The data is malformed or does not fit the model.
        FileExistsError: `output` is the data, the spec, or a file that the spec loads.
    """
    path = None if output is None or str(output) == "-" else Path(output)
    if output is not None:
        inputs: list[Any] = list_input_paths(model.ir) if hasattr(model, "ir") else []
        require_distinct(path, inputs + [source] * isinstance(source, str | PathLike))
    if hasattr(model, "compile"):  # planning one query is faster than generating a module
        model.check()
        model = make_model(model.ir.definition, target)
    names = [name for item in to_list(nodes) for name in to_list(item)]
    scorer = Scorer(model, list(map(str, names)), best, filtered, on_error)
    options["hidden"] = list(scorer.targets)
    parts: list[Any] = []
    writer = nullcontext(parts.append) if output is None else open_table_writer(path, escape)
    with open_client(scheduler) as client:
        if is_dask(source):
            frame = score_frame(scorer, source, options)
            if output is None:
                return frame.compute(scheduler=client) if isinstance(scheduler, str) else frame
            scores: Any = iter_partitions(frame, options, client)
        else:
            data = open_data(source, model.definition, **options)
            scores = iter_scores(scorer, data, partial(map_ordered, client), progress)
        with writer as write:
            for columns in scores:
                write(columns)
    return gather_scores(parts, source, data.has_sequence_rows) if output is None else None
