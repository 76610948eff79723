"""The data source of a fit in one process. `cluster` has the distributed ones."""

from collections import Counter
from collections.abc import Callable, Collection
from functools import partial, reduce
from typing import Any

from pgmc.data.rows import Progress
from pgmc.data.sources import open_data
from pgmc.learn.shards import Shard, WorkerContext
from pgmc.learn.statistics import Request, Statistics
from pgmc.learn.summary import DataSummary
from pgmc_engine.definition import Definition


class LocalSource:
    """A file or a table whose shards are in this process. `options` are those of `open_data`."""

    def __init__(self, source: Any, definition: Definition, options: dict[str, Any]) -> None:
        self.data = open_data(source, definition, **options)
        self.shards: list[Any] = []

    def count_values(self, nodes: Collection[str]) -> dict[str, Counter[Any]]:
        """Return how often each state or feature of these nodes occurs."""
        return self.data.count_values(nodes)

    def load_shards(self, context: WorkerContext, progress: Progress) -> DataSummary:
        """Encode each chunk as a shard, and return the summary of all."""
        for chunk in self.data.iter_chunks(context.roles.definition, progress):
            self.shards.append(
                self._make_shard(context, chunk._replace(kept={}), self.data.locator)
            )
        return self._map_reduce(Shard.get_summary, DataSummary.merge)

    def compute_statistics(self, request: Request) -> Statistics:
        """Return the sum of the shards' statistics."""
        return self._map_reduce(
            partial(Shard.compute_statistics, request=request), Statistics.merge
        )

    def _make_shard(self, context: WorkerContext, *args: Any) -> Any:
        return Shard(context, *args)

    def _map_reduce[Result](
        self, job: Callable[[Shard], Result], merge: Callable[..., Result]
    ) -> Result:
        return reduce(merge, map(job, self.shards))
