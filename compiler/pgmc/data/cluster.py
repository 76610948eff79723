"""Dask: the connection, a frame's partitions as data, and scoring on a cluster.

Importing this module does not import Dask.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from pgmc.data.rows import Chunk, Locator
from pgmc.data.scoring import Scorer, gather_scores
from pgmc.data.sources import open_data, to_list
from pgmc_engine.definition import Definition
from pgmc_runtime import BadEvidence
from pgmc_runtime.arrays import Ints, compute_offsets

_POSITION, _LABEL = (
    "<position>",
    "<label>",
)  # columns that keep a row's order and index in a shuffle
_PARTITION_SHIFT = 40  # a position has the partition in its high bits, and the row in its low bits


def is_dask(source: Any) -> bool:
    """Return whether `source` is a Dask collection."""
    return hasattr(source, "__dask_graph__")


@contextmanager
def open_client(scheduler: Any) -> Iterator[Any]:
    """Yield the client for an address or a client. None leaves Dask to its current scheduler.

    Raises:
        ImportError: Dask is not installed.
        ConnectionError: No scheduler answers at the address.
    """
    if scheduler is None:
        yield None
        return
    try:
        from distributed import Client
        from distributed.comm import get_address_host
    except ImportError as error:
        raise ImportError("a cluster needs Dask: pip install 'pgmc[dask]'") from error
    if isinstance(scheduler, Client):
        with scheduler.as_current():
            yield scheduler
        return
    try:
        get_address_host(scheduler)  # a client that fails on this would hang when it is collected
        client = Client(scheduler, timeout=10, set_as_default=False)
    except (ValueError, OSError) as error:
        raise ConnectionError(f"cannot reach a Dask scheduler at {scheduler}: {error}") from None
    with client, client.as_current():
        yield client


def _check_frame(frame: Any, definition: Definition, options: dict[str, Any]) -> None:
    """Report an invalid column at once, and not from the cluster."""
    if not hasattr(frame, "map_partitions") or not hasattr(frame, "columns"):
        raise BadEvidence("of Dask's collections, only a dataframe can be data")
    open_data(frame._meta, definition, **options)


def partition_by_sequence(frame: Any, definition: Definition, options: dict[str, Any]) -> Any:
    """Return `frame` with each row's position recorded, and each sequence in one partition."""
    _check_frame(frame, definition, options)
    frame = frame.map_partitions(_add_positions, meta=_add_positions(frame._meta))
    if not definition.is_temporal:
        return frame
    if (by := options.get("by")) is None:
        return frame.repartition(npartitions=1)
    return frame.shuffle(by if by in frame.columns else _LABEL, shuffle_method="tasks")


def _add_positions(part: Any, partition_info: Any = None) -> Any:
    first = partition_info["number"] << _PARTITION_SHIFT if partition_info else 0
    return part.assign(**{_POSITION: first + np.arange(len(part)), _LABEL: part.index.array})


class Partition:
    """One partition of a frame from `partition_by_sequence`, as `data` with its `locator`."""

    def __init__(self, part: Any, definition: Definition, options: dict[str, Any]) -> None:
        self.part = part.sort_values(_POSITION)
        self.data = open_data(self.part.drop(columns=[_POSITION, _LABEL]), definition, **options)
        self.locator = Locator(partial(_format_position, self.part[_POSITION].to_numpy()))


def _format_position(positions: Ints, row: int) -> str:
    return "partition {}, row {}".format(*divmod(int(positions[row]), 1 << _PARTITION_SHIFT))


def score_frame(scorer: Scorer, frame: Any, options: dict[str, Any]) -> Any:
    """Return a lazy frame of scores, with the partitions of `frame`."""
    from dask import delayed

    definition = scorer.model.definition
    _check_frame(frame, definition, options)
    first_row = next(filter(len, (part.head(1) for part in frame.partitions)), frame._meta)
    tolerant = copy(scorer)
    tolerant.on_error = "nan"
    offsets = None
    if open_data(first_row, definition, **options).has_sequence_rows:
        offsets = compute_offsets(np.array(frame.map_partitions(len).compute()))
        parts = frame.map_partitions(_add_positions, meta=_add_positions(frame._meta))
    else:
        parts = partition_by_sequence(frame, definition, options)
    score = partial(_score_partition, options=options, offsets=offsets)
    meta = score(_add_positions(first_row), tolerant).iloc[:0]
    scorer_task = delayed(scorer, traverse=False)
    scores = parts.map_partitions(
        partial(score, meta=meta),
        scorer_task,
        meta=meta,
        enforce_metadata=False,
        clear_divisions=offsets is not None,
    )
    if offsets is not None:
        return scores
    if definition.is_temporal:
        divisions = [number << _PARTITION_SHIFT for number in range(frame.npartitions + 1)]
        scores = scores.set_index(
            _POSITION, drop=False, divisions=divisions, shuffle_method="tasks"
        )
    restore = partial(_restore_index, name=frame.index.name)
    return scores.map_partitions(
        restore, meta=restore(meta), enforce_metadata=False, clear_divisions=True
    )


def _score_partition(
    part: Any, scorer: Scorer, options: dict[str, Any], offsets: Ints | None, meta: Any = None
) -> Any:
    """`offsets` has the first row of each partition, if each row is a whole sequence."""
    if meta is not None and not len(part):
        return meta
    partition = Partition(part, scorer.model.definition, options)
    (chunk,) = partition.data.iter_chunks(scorer.model.definition)
    if offsets is not None:
        first = offsets[part[_POSITION].iloc[0] >> _PARTITION_SHIFT]
        with partition.locator.locate_errors(chunk):
            return gather_scores(
                [scorer(chunk._replace(records=chunk.records + first))], part, True
            )
    with partition.locator.locate_errors(chunk):
        scores = gather_scores([scorer(chunk)], partition.part, False)
    return scores.assign(**{name: partition.part[name].array for name in (_POSITION, _LABEL)})


def _restore_index(scores: Any, name: Any) -> Any:
    return scores.set_index(_LABEL).drop(columns=_POSITION).rename_axis(name)


def iter_partitions(scores: Any, options: dict[str, Any], client: Any) -> Iterator[dict[str, Any]]:
    """Yield the columns of each partition of a frame from `score_frame`."""
    from dask import persist

    kept = {
        f"{name}{suffix}" for name in to_list(options.get("keep", ())) for suffix in ("", "_given")
    }
    # Persisting runs a shuffle once, rather than once for each partition.
    for part in persist(*scores.to_delayed(), scheduler=client):
        # NaN is a null in a series, but a failed row's score stays NaN, as from other sources.
        yield {
            name: series.to_numpy() if series.dtype == float and name not in kept else series
            for name, series in part.compute(scheduler=client).items()
        }


def map_ordered(
    client: Any, scorer: Scorer, chunks: Iterable[Chunk]
) -> Iterator[tuple[Chunk, Callable[[], Any]]]:
    """Yield each chunk with a function that returns its scores. A few are submitted ahead."""
    if client is None:
        yield from ((chunk, partial(scorer, chunk)) for chunk in chunks)
        return
    # A task can be run again when its worker is lost, which scattered data cannot.
    shared_scorer = client.submit(partial(copy, scorer), pure=False)
    queue: deque[tuple[Chunk, Callable[[], Any]]] = deque()
    max_pending = 2 * sum(client.nthreads().values()) + 1
    for chunk in chunks:
        future = client.submit(partial(Scorer.__call__, chunk=chunk), shared_scorer, pure=False)
        queue.append((chunk, future.result))
        if len(queue) > max_pending:
            yield queue.popleft()
    yield from queue
