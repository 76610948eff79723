"""Causal-independence factors that are too wide for a table, evaluated from their causes.

Each cause contributes a vector, and the sum of those determines the child's distribution. For a
sum, the vector is the cause's level. For a max or a min, it is the log CDF at each total but the
last. Where differences of that would lose a tiny probability, the logs of the differences follow.
"""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from pgmc_engine.approx.graph import FactorGroup, States
from pgmc_engine.definition import CausalIndependence
from pgmc_runtime.arrays import Floats, Ints, concatenate_ranges
from pgmc_runtime.errors import ModelError

_TINY_LOG = -20  # below this, 1 + exp(x) loses more than half the digits of exp(x)


class ImplicitFactors(NamedTuple):
    """Factors with the same operation and outcomes. The causes of each are consecutive."""

    totals: tuple[float, ...] | None  # of a sum: the reachable ones, ascending
    outcomes: tuple[int, ...]  # the child's state index for each total
    table: Floats  # (length of a contribution, entries)
    parents: Ints  # (maximum parent count of a cause, causes)
    strides: Ints  # the same shape: strides in `table`, 0 where a cause has fewer parents
    offsets: Ints  # (causes,): each one's first column in `table`
    counts: Ints  # (factors,): the number of causes
    children: Ints  # (factors,)

    def take(self, factors: Ints) -> ImplicitFactors:
        """Return the factors with these indices."""
        counts, children = self.counts[factors], self.children[factors]
        causes = concatenate_ranges((np.cumsum(self.counts) - self.counts)[factors], counts)
        arrays = self.parents[:, causes], self.strides[:, causes], self.offsets[causes]
        return ImplicitFactors(*self[:3], *arrays, counts, children)

    def index_entries(self, states: States) -> Ints:
        """Return the column of `table` that each cause contributes, with shape (chains, causes)."""
        return np.asarray((states.take(self.parents, axis=1) * self.strides).sum(1) + self.offsets)

    def compute_log_probs(self, entries: Ints, children: States) -> Floats:
        """Return ln P(child | parents), from `entries` (..., causes) and states (..., factors)."""
        starts, values = np.cumsum(self.counts) - self.counts, self.table.take(entries, axis=1)
        if self.totals is not None:
            reached = np.digitize(np.add.reduceat(values[0], starts, -1) - 1e-8, self.totals[:-1])
            return np.where(np.take(self.outcomes, reached) == children, 0.0, -np.inf)
        count = len(self.outcomes) - 1
        log_cdfs = [*np.add.reduceat(values[:count], starts, axis=-1), 0.0]
        result = np.where(children == self.outcomes[0], log_cdfs[0], -np.inf)
        for k, outcome in enumerate(self.outcomes[1:]):
            if len(values) > count:
                step = np.logaddexp.reduceat(values[count + k], starts, axis=-1)
                logs = np.where(step < 2 * _TINY_LOG, step, np.log(-np.expm1(-np.exp(step))))
            else:
                logs = np.log(-np.expm1(log_cdfs[k] - log_cdfs[k + 1]))
            logs = np.fmax(log_cdfs[k + 1] + logs, -np.inf)
            np.logaddexp(result, logs, out=result, where=children == outcome)
        return result

    def look_up(self, states: States) -> Floats:
        """Return each factor's log entry at `states`, with shape (chains, factors)."""
        return self.compute_log_probs(self.index_entries(states), states.take(self.children, 1))


def sort_outcomes(body: CausalIndependence) -> list[tuple[float, int]]:
    """Return each (total, child's state), first the total that all causes must contribute."""
    return sorted(body.outcomes, reverse=body.op == "min")


def compute_contributions(body: CausalIndependence, log_tables: Sequence[Floats]) -> list[Floats]:
    """Convert each cause's (*parents, levels, instances) to (length, *parents, instances)."""
    if body.op == "sum":
        if any((np.isfinite(logs).sum(axis=-2) > 1).any() for logs in log_tables):
            raise ModelError('a wide sum of uncertain causes needs method="bp"')
        return [(cause.levels @ np.exp(logs))[None] for cause, logs in zip(body.causes, log_tables)]
    sign, cdfs, odds = -1 if body.op == "min" else 1, [], []
    totals = [sign * total for total, _ in sort_outcomes(body)]
    for cause, logs in zip(body.causes, log_tables):
        masses = np.full((len(totals), *logs.shape[:-2], logs.shape[-1]), -np.inf)
        indices = np.searchsorted(totals[:-1], sign * np.array(cause.levels, float))
        np.logaddexp.at(masses, indices, np.moveaxis(logs, -2, 0))
        head, tail = np.logaddexp.accumulate(masses)[:-1], np.logaddexp.accumulate(masses[:0:-1])
        cdfs.append(np.where(head > tail[::-1], np.log1p(-np.exp(tail[::-1])), head))
        odds.append(np.fmax(masses[1:] - head, -np.inf))
    if not any(((x > -np.inf) & (x < _TINY_LOG)).any() for x in odds):
        return cdfs
    steps = [np.where(x < 2 * _TINY_LOG, x, np.log(np.logaddexp(0, x))) for x in odds]
    return [np.concatenate(pair) for pair in zip(cdfs, steps)]


def make_implicit_factors(
    body: CausalIndependence, children: Ints, causes: Sequence[FactorGroup]
) -> ImplicitFactors:
    """Return the factors of `children`, from causes whose tables are their contributions."""
    shape = max(len(cause.scopes) for cause in causes), len(children), len(causes)
    (parents, strides), offsets = np.zeros((2, *shape), np.intp), np.zeros(shape[1:], np.intp)
    tables, offset = [], 0
    for i, cause in enumerate(causes):
        sizes = cause.tables.shape[1:]
        for slot, variables in enumerate(cause.scopes):
            parents[slot, :, i], strides[slot, :, i] = variables, prod(sizes[slot + 1 :])
        offsets[:, i], offset = offset + np.arange(sizes[-1]), offset + prod(sizes)
        tables.append(cause.tables.reshape(-1, prod(sizes)))
    (totals, outcomes), counts = zip(*sort_outcomes(body)), np.full(len(children), len(causes))
    arrays = np.hstack(tables), parents.reshape(shape[0], -1), strides.reshape(shape[0], -1)
    sum_totals = totals if body.op == "sum" else None
    return ImplicitFactors(sum_totals, outcomes, *arrays, offsets.ravel(), counts, children)


def join_implicit_factors(groups: Iterable[ImplicitFactors]) -> list[ImplicitFactors]:
    """Return the same factors, with those that have the same outcomes and shapes concatenated."""
    joinable: dict[object, list[ImplicitFactors]] = {}
    for group in groups:
        joinable.setdefault((*group[:2], len(group.table), len(group.parents)), []).append(group)
    result = []
    for parts in joinable.values():
        offsets = np.cumsum([0, *(part.table.shape[1] for part in parts)])
        shifted = [part._replace(offsets=part.offsets + by)[2:] for part, by in zip(parts, offsets)]
        result.append(ImplicitFactors(*parts[0][:2], *map(np.hstack, zip(*shifted))))
    return result
