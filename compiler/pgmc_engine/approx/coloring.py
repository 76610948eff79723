"""Vectorized graph coloring: no factor has two variables of one color."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from pgmc_engine.approx.graph import argsort_keys
from pgmc_runtime.arrays import Ints, concatenate_ranges

type Striped = Literal["never", "forests", "always"]

_STRIPE_SIZE = 768  # variables of one color that amortize a numpy call


def color_graph(count: int, scopes: Sequence[Ints], striped: Striped) -> tuple[Ints, bool]:
    """Color `count` variables, given arrays of scopes with shape (arity, factors).

    Stripes are additional colors, by distance from a root. A sweep in the order of the colors then
    propagates information across all the stripes.

    Returns:
        Each variable's color, and whether the factor graph is acyclic.
    """
    first, second = list_edges(scopes)
    roots, depths = find_components(count, first, second)
    edge_count = sum((len(scope) - 1) * scope.shape[1] for scope in scopes)
    is_forest = bool(edge_count == count - np.count_nonzero(roots == np.arange(count)))
    use_stripes = striped == "always" or (striped == "forests" and is_forest)
    is_odd = (depths & 1).astype(bool)
    if (is_odd[first] != is_odd[second]).all():
        pairs = max(count // (_STRIPE_SIZE * (1 if is_forest else 4)), 8) if use_stripes else 1
        return depths % (2 * pairs), is_forest
    colors = _color_greedily(count, first, second)
    color_count = int(colors.max()) + 1
    stripes = max(count // (color_count * _STRIPE_SIZE), 24 * is_forest, 1) if use_stripes else 1
    return colors + color_count * (depths % stripes), is_forest


def list_edges(scopes: Sequence[Ints]) -> tuple[Ints, Ints]:
    """Return the two endpoints of every pair of variables that share a scope."""
    first, second = [np.zeros(0, np.int32)], [np.zeros(0, np.int32)]
    for scope in scopes:
        for ends, slots in zip((first, second), np.triu_indices(len(scope), 1)):
            ends.append(scope.astype(np.int32)[slots].ravel())
    return np.concatenate(first), np.concatenate(second)


def find_components(count: int, first: Ints, second: Ints) -> tuple[Ints, Ints]:
    """Return the lowest variable in each variable's component, and the length of a walk to it.

    Each round hooks every component onto its lowest neighbor, and then applies pointer jumping.
    """
    roots, depths = np.arange(count), np.zeros(count, np.int64)
    low, high = np.minimum(first, second), np.maximum(first, second)
    while len(first):
        no_edge = np.iinfo(np.int64).max
        choice = np.full(count, no_edge)
        np.minimum.at(choice, high, low.astype(np.int64) << 32 | np.arange(len(low)))
        hooked = np.flatnonzero(choice != no_edge)
        edge = choice[hooked] & 0xFFFFFFFF
        parents, steps = np.arange(count), np.zeros(count, np.int64)
        parents[hooked] = low[edge]
        steps[hooked] = depths[first[edge]] + depths[second[edge]] + 1
        while (further := steps[parents]).any():
            steps += further
            parents = parents[parents]
        depths += steps[roots]
        roots = parents[roots]
        is_crossing = roots[first] != roots[second]
        first, second = first[is_crossing], second[is_crossing]
        low, high = np.minimum(roots[first], roots[second]), np.maximum(roots[first], roots[second])
    return roots, depths


def _color_greedily(count: int, first: Ints, second: Ints) -> Ints:
    """Jones-Plassmann: each variable takes the lowest color that no predecessor has."""
    degrees = np.bincount(first, minlength=count) + np.bincount(second, minlength=count)
    rank = degrees * count + np.random.default_rng(0).permutation(count)
    is_first = rank[first] > rank[second]
    earlier, later = np.where(is_first, first, second), np.where(is_first, second, first)
    predecessors = Adjacency.from_pairs(later, earlier, count)
    successors = Adjacency.from_pairs(earlier, later, count)
    pending, colors, color_count = predecessors.lengths.copy(), np.zeros(count, np.int64), 0
    ready: Ints = np.flatnonzero(pending == 0)
    while len(ready):
        is_used = np.zeros((len(ready), color_count + 1), bool)
        rows = np.repeat(np.arange(len(ready)), predecessors.lengths[ready])
        is_used[rows, colors[predecessors.gather(ready)]] = True
        colors[ready] = is_used.argmin(axis=1)
        color_count = max(color_count, int(colors[ready].max()) + 1)
        released = successors.gather(ready)
        np.subtract.at(pending, released, 1)
        ready = sort_unique(released[pending[released] == 0])
    return colors


def sort_unique(values: Ints) -> Ints:
    """Return `np.unique(values)` for integers, without its overhead."""
    ordered = np.sort(values)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


class Adjacency(NamedTuple):
    """A list of values for each integer key, in CSR form."""

    values: Ints
    starts: Ints
    lengths: Ints

    @staticmethod
    def from_pairs(keys: Ints, values: Ints, count: int) -> Adjacency:
        lengths = np.bincount(keys, minlength=count)
        return Adjacency(values[argsort_keys(keys)], np.cumsum(lengths) - lengths, lengths)

    def gather(self, keys: Ints) -> Ints:
        """Return the concatenated lists of `keys`."""
        return self.values.take(concatenate_ranges(self.starts[keys], self.lengths[keys]))
