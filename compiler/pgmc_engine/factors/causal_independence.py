"""A `CausalIndependence` distribution as a chain of small conditional tables, one for each cause.

Link i is P(total | previous total, the parents of cause i). The running totals are auxiliary
variables, and the last link's total is the child itself.
"""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from pgmc_engine.definition import CausalIndependence
from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.errors import TooLarge

_AGGREGATES = {"max": np.maximum, "min": np.minimum, "sum": np.add}
_MAX_ENTRIES = 1 << 27


class Link(NamedTuple):
    """A table over (previous total, *parents, total). The first previous total has one state."""

    parents: tuple[int, ...]  # indices into the template's scope
    transitions: Ints  # (previous totals, levels): the state index of the total
    size: int  # the number of totals


def decompose(body: CausalIndependence, child_size: int) -> list[Link]:
    """Return the chain's structure, which needs no param values."""
    chain, size, totals = list[Link](), 0, np.zeros(0)
    for cause in body.causes:
        levels = np.array(cause.levels, float)
        reached = _AGGREGATES[body.op].outer(totals, levels) if chain else levels[None]
        totals, transitions = np.unique(reached.round(9), return_inverse=True)
        chain.append(Link(cause.parents, transitions, len(totals)))
        if (size := size + reached.size * len(totals)) > _MAX_ENTRIES:
            reason = f"the totals of {len(body.causes):,} causes need over {_MAX_ENTRIES:,} entries"
            raise TooLarge(reason, "sum the causes in groups, with a node for each")
    outcomes, states = map(np.array, zip(*sorted(body.outcomes)))
    child = states[np.searchsorted(outcomes, totals - 1e-8).clip(max=len(outcomes) - 1)]
    return [*chain[:-1], Link(chain[-1].parents, child[chain[-1].transitions], child_size)]


@np.errstate(invalid="ignore")
def expand_links(chain: list[Any], tables: list[Any]) -> list[Any]:
    """Return each link's (values, is_log) from those of its cause."""
    links = []
    for (values, is_log), (_, transitions, size) in zip(tables, chain):
        shape = len(transitions), *values.shape[:-3], size, *values.shape[-2:]
        table, add = np.full(shape, -np.inf if is_log else 0.0), np.logaddexp if is_log else np.add
        for level, totals in enumerate(transitions.T):
            index: Any = np.arange(len(totals)), ..., totals, slice(None), slice(None)
            table[index] = add(table[index], values[..., level, :, :])
        links.append((table, is_log))
    return links


@np.errstate(all="ignore")
def multiply_links(chain: list[Any], links: list[Any], sizes: Any) -> tuple[Floats, bool]:
    """Return the full conditional table, in the log domain if an entry could underflow."""
    if prod(sizes) > _MAX_ENTRIES:
        raise TooLarge(f"the full table of {len(links):,} causes has {prod(sizes):.3g} entries")
    least = (
        t.min(initial=0, where=t > -np.inf) if is_log else np.log(t.min(initial=1, where=t > 0))
        for t, is_log in links
    )
    use_logs, total = sum(least) < -600, None
    for (parents, _, _), (table, is_log) in zip(chain, links):
        table = table if is_log == use_logs else np.log(table) if use_logs else np.exp(table)
        # Align the parents with the scope: (previous total, *scope, total, instances, rows).
        shape = [n if k in parents else 1 for k, n in enumerate(sizes[:-1])]
        table = np.moveaxis(table, 1 + np.argsort(parents), range(1, table.ndim - 3))
        table = table.reshape(len(table), *shape, *table.shape[-3:])
        if total is None:
            total = table[0]
        else:
            previous = np.moveaxis(total, -3, 0)[..., None, :, :]
            total = np.logaddexp.reduce(previous + table) if use_logs else (previous * table).sum(0)
    assert total is not None
    return np.broadcast_to(total, (*sizes, *total.shape[-2:])), use_logs
