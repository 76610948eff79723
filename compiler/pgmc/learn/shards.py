"""A shard of the data: encoded once, it computes statistics in the process that holds it."""

import gc
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from pgmc.data.rows import Chunk, Locator
from pgmc.learn.memory import check_counts_memory
from pgmc.learn.pseudo_likelihood import PseudoLikelihood
from pgmc.learn.roles import ParamRoles
from pgmc.learn.rows import Rows
from pgmc.learn.statistics import Request, Statistics, StatisticsCollector
from pgmc.learn.summary import DataSummary
from pgmc_engine.factors.counts import ExpectedCounts
from pgmc_engine.factors.log_domain import move_to_log_domain
from pgmc_engine.factors.values import compute_log_table
from pgmc_engine.model import CompiledModel
from pgmc_runtime.limits import make_limits
lazy from pgmc.learn.sequences import Sequences


class WorkerContext:
    """What the shards in one process share: the compiled model, its plans and a cache budget."""

    def __init__(self, roles: ParamRoles, target: str, limit: int) -> None:
        self.roles, self.target, self.limit = roles, target, limit
        self.model = CompiledModel(move_to_log_domain(roles.definition), limit, target)
        self.limits = make_limits(limit)
        self.free_cache_bytes = self.limits.preparation_bytes // 4
        self.check_exact_memory = cache(partial(check_counts_memory, roles, self.limits))
        self._latest: tuple[Any, CompiledModel] = None, self.model

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.roles, self.target, self.limit)

    @cached_property
    def pseudo_likelihood(self) -> PseudoLikelihood:
        return PseudoLikelihood(
            self.model.variable_index, self.roles.partition_templates, self.limit
        )

    def bind_params(self, params: Any) -> CompiledModel:
        """Return the model with these params. Consecutive calls with one mapping share it."""
        latest_params, model = self._latest
        if latest_params is not params:
            # A model makes its params read-only, so it gets views.
            views = {name: np.asarray(value).view() for name, value in params.items()}
            bound = tuple(p._replace(value=views.get(p.name)) for p in model.definition.params)
            definition = model.definition._replace(params=bound)
            model = CompiledModel(definition, self.limit, self.target, like=self.model)
            self._latest = params, model
            # A discarded model is a reference cycle that holds copies of its params.
            if 200 * sum(view.nbytes for view in views.values()) > self.limits.preparation_bytes:
                gc.collect()
        return model


class Shard:
    """The encoded rows of one chunk. `locator` adds their location to errors."""

    def __init__(self, context: WorkerContext, chunk: Chunk, locator: Locator) -> None:
        self.context, self.locator, model = context, locator, context.model
        with locator.locate_errors(chunk):
            is_temporal, rows = model.definition.is_temporal, chunk.rows
            self.data = Sequences(model, rows, chunk.by) if is_temporal else Rows(model, rows)
        self.chunk = Chunk({chunk.by: rows[chunk.by]} if chunk.by else {}, *chunk[1:3])
        self._cache: _CachedCounts | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cache": None}

    def get_summary(self) -> DataSummary:
        return self.data.summary

    def compute_statistics(self, request: Request) -> Statistics:
        """Evaluate `request` on this shard's rows."""
        with self.locator.locate_errors(self.chunk), np.errstate(all="ignore"):
            return self._compute_statistics(request)

    def _compute_statistics(self, request: Request) -> Statistics:
        context, data, is_gradient = self.context, self.data, request.kind == "gradient"
        model, partition = context.bind_params(request.params), context.roles.partition_templates
        collector = StatisticsCollector(context.roles, model.variable_index, request)
        if request.is_pseudo:
            assert isinstance(data, Rows)
            pseudo = context.pseudo_likelihood
            total = data.visit_pseudo_counts(model, collector.add_counts, pseudo, collector.squared)
            return collector.make_statistics(total)
        context.check_exact_memory()
        if is_gradient and data.summary.is_complete and self._cache is None:
            self._cache = _CachedCounts(self, model, request)
        if is_gradient and self._cache and self._cache.is_valid:
            total = self._cache.add_to(collector)
        else:
            total = data.visit_counts(model, collector.add_counts)

        def subtract_counts(counts: ExpectedCounts) -> None:
            if counts.template in partition:
                collector.add_counts(counts, -1)

        log_z = data.visit_partition_counts(model, subtract_counts) if partition else 0.0
        return collector.make_statistics(total, log_z)


class _CachedCounts:
    """The counts of complete data, which do not depend on the params.

    Of an energy that is affine in the params, only the gradient and the intercept are kept. The
    cache is invalid if it exceeds the context's budget; the counts are then recomputed each time.
    """

    def __init__(self, shard: Shard, model: CompiledModel, request: Request) -> None:
        context, self.intercept, self.counts = shard.context, 0.0, list[ExpectedCounts]()
        zeros = {name: np.zeros(request.params[name].shape) for name in request.names}
        at_zero = request._replace(params={**request.params, **zeros})
        affine = StatisticsCollector(context.roles, model.variable_index, at_zero)
        free_bytes = context.free_cache_bytes - sum(array.nbytes for array in zeros.values())

        def store_counts(expected: ExpectedCounts) -> None:
            nonlocal free_bytes
            if expected.template in context.roles.linear_templates:
                affine.add_counts(expected)
                self.intercept += _compute_log_weight(affine, expected)
                return
            # The running totals of a causal-independence chain are never observed.
            free_bytes = free_bytes - expected.counts.nbytes if expected.link is None else -1
            self.counts += [expected] * (free_bytes >= 0)

        if free_bytes >= 0:
            shard.data.visit_counts(model, store_counts)
        self.is_valid = free_bytes >= 0
        if self.is_valid:
            context.free_cache_bytes = free_bytes
            self.gradients = affine.make_statistics(0).gradients
        else:
            self.counts.clear()

    def add_to(self, collector: StatisticsCollector) -> float:
        """Add the counts to `collector`, and return the data's log weight at its params."""
        total = self.intercept + sum(map(partial(_compute_log_weight, collector), self.counts))
        for name, gradient in self.gradients.items():
            collector.gradient.add_array(name, gradient)
            total += float(np.vdot(gradient, collector.request.params[name]))
        for expected in self.counts:
            collector.add_counts(expected)
        return total


def _compute_log_weight(collector: StatisticsCollector, expected: ExpectedCounts) -> float:
    index, params = collector.variable_index, collector.request.params
    template = index.definition.templates[expected.template]
    logs = compute_log_table(template, index, params, expected.read)
    return float(np.where(expected.counts > 0, expected.counts * logs, 0).sum())
