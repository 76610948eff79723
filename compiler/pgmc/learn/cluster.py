"""Data sources whose shards live on a Dask cluster. Dask recomputes the shard of a lost worker."""

from collections import Counter
from collections.abc import Callable, Collection
from functools import partial, reduce
from operator import call
from typing import Any

from dask import delayed, persist

from pgmc.data.cluster import Partition, partition_by_sequence
from pgmc.data.counting import merge_counts
from pgmc.data.rows import Progress
from pgmc.learn.shards import Shard, WorkerContext
from pgmc.learn.sources import LocalSource
from pgmc.learn.summary import DataSummary
from pgmc_engine.definition import Definition
from pgmc_runtime import BadEvidence

_FAN_IN = 8


class _OpaqueValue:
    """Stops Dask from traversing a value, or copying it into every task that needs it."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __call__(self, *arguments: Any) -> Any:
        return None if any(item is None for item in arguments) else self.value(*arguments)

    def make_task(self) -> Any:
        return delayed(self._get_self)()

    def _get_self(self) -> _OpaqueValue:
        return self


class DistributedSource(LocalSource):
    """A file or a table that is read in this process and sent to the cluster in chunks."""

    def __init__(
        self, source: Any, definition: Definition, options: dict[str, Any], client: Any
    ) -> None:
        super().__init__(source, definition, options)
        self.client = client

    def _make_shard(self, context: WorkerContext, *args: Any) -> Any:
        return self._persist_tasks([delayed(_OpaqueValue(partial(Shard, context, *args)))()])[0]

    def _persist_tasks(self, tasks: list[Any]) -> list[Any]:
        return list(persist(*tasks, scheduler=self.client))

    def _map_reduce[Result](
        self, job: Callable[[Shard], Result], merge: Callable[..., Result]
    ) -> Result:
        return self._reduce_tasks(job, self.shards, merge)  # type: ignore[no-any-return]

    def _reduce_tasks(self, job: Callable[[Any], Any], parts: list[Any], merge: Any) -> Any:
        """Map `job` over `parts` and merge in a fixed tree, so that the sums are reproducible."""
        job_task, fold = _OpaqueValue(job).make_task(), delayed(partial(_merge_results, merge))
        results = [delayed(call)(job_task, part) for part in parts]
        while results[1:]:
            results = [fold(*results[i : i + _FAN_IN]) for i in range(0, len(results), _FAN_IN)]
        merged = results[0].compute(scheduler=self.client)
        if merged is None:
            raise BadEvidence("the data has no rows")
        return merged


class DaskFrameSource(DistributedSource):
    """A Dask frame, whose rows never pass through this process."""

    def __init__(
        self, source: Any, definition: Definition, options: dict[str, Any], client: Any
    ) -> None:
        self.client, self.shards = client, []
        parts = partition_by_sequence(source, definition, options).to_delayed()
        open_task = _OpaqueValue(partial(_open_partition, definition, options)).make_task()
        self.parts = [delayed(call)(open_task, part) for part in parts]

    def count_values(self, nodes: Collection[str]) -> dict[str, Counter[Any]]:
        self.parts = self._persist_tasks(self.parts)
        return self._reduce_tasks(partial(_count_values, nodes), self.parts, _add_counts)  # type: ignore[no-any-return]

    def load_shards(self, context: WorkerContext, progress: Progress) -> DataSummary:
        encode_task = _OpaqueValue(partial(_encode_partition, context)).make_task()
        self.shards = self._persist_tasks([delayed(call)(encode_task, part) for part in self.parts])
        self.parts = []
        return self._map_reduce(Shard.get_summary, DataSummary.merge)


def _open_partition(definition: Definition, options: dict[str, Any], part: Any) -> Partition | None:
    return Partition(part, definition, options) if len(part) else None


def _count_values(nodes: Collection[str], partition: Partition) -> dict[str, Counter[Any]]:
    return partition.data.count_values(nodes)


def _add_counts(first: dict[str, Counter[Any]], second: dict[str, Counter[Any]]) -> Any:
    return {name: merge_counts(counts, second[name]) for name, counts in first.items()}


def _encode_partition(context: WorkerContext, partition: Partition) -> Shard:
    (chunk,) = partition.data.iter_chunks(context.roles.definition)
    return Shard(context, chunk, partition.locator)


def _merge_results(merge: Callable[[Any, Any], Any], *results: Any) -> Any:
    merged = [result for result in results if result is not None]
    return reduce(merge, merged) if merged else None
