"""A log-domain factor graph stored as a few large arrays, and its simplifications."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.errors import ImpossibleEvidence

type Mask = NDArray[np.bool_]
type States = NDArray[Any]  # (chains, variables): state indices, of any integer type

# Up to this total size, a shared table is copied for each factor so that its group can be joined
# with others. Fewer groups mean fewer numpy calls.
_MAX_COPY_SIZE = 2048
_MAX_MERGE_SIZE = 1 << 24


class FactorGroup(NamedTuple):
    """Factors of one table shape. A slot is an index into their scopes."""

    scopes: Ints  # (arity, factors)
    tables: Floats  # (*sizes, factors or 1): log entries

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tables.shape[:-1]

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(len(self.scopes)))

    @property
    def factor_count(self) -> int:
        return int(self.scopes.shape[1])

    @property
    def is_shared(self) -> bool:
        return bool(self.tables.shape[-1] == 1)

    def take(self, selection: Any) -> FactorGroup:
        """Return the factors at `selection`, a mask or an index array."""
        tables = self.tables if self.is_shared else self.tables[..., selection]
        return FactorGroup(self.scopes[:, selection], tables)

    def permute_slots(self, slots: Iterable[int]) -> FactorGroup:
        """Return the same factors with their scopes and table axes in the order `slots`."""
        order = list(slots)
        if order == sorted(order):
            return self
        return FactorGroup(self.scopes[order], self.tables.transpose(*order, -1))

    def broadcast_tables(self) -> Floats:
        """Return the tables with shape (*sizes, factors), also if they are shared."""
        return np.broadcast_to(self.tables, (*self.shape, self.factor_count))

    def look_up(self, states: States) -> Floats:
        """Return each factor's log entry at `states`, with shape (chains, factors)."""
        index = np.zeros((len(states), self.factor_count), np.intp)
        for size, variables in zip(self.shape, self.scopes):
            index *= size
            index += states.take(variables, axis=1)
        if not self.is_shared:
            index *= self.factor_count
            index += np.arange(self.factor_count)
        return self.tables.take(index)


@dataclass(frozen=True)
class Graph:
    """log weight(x) = constant + each variable's entry of `unary` + each factor's entry.

    An array that is "flat over states" has the states of variable 0, then of variable 1, and so on.
    """

    sizes: Ints
    unary: Floats  # flat over states; -inf where a state is excluded
    groups: tuple[FactorGroup, ...]
    constant: float = 0.0

    @cached_property
    def starts(self) -> Ints:
        """Each variable's offset in an array that is flat over states."""
        return np.cumsum(self.sizes) - self.sizes

    @cached_property
    def is_free(self) -> Mask:
        """Whether each variable has more than one allowed state."""
        return self.reduce_states(np.add, self.unary > -np.inf) > 1

    @cached_property
    def hard_groups(self) -> tuple[FactorGroup, ...]:
        """The factors that have zeros, which are hard constraints."""
        result = []
        for group in self.groups:
            has_zero = np.isneginf(group.tables).any(axis=group.axes)
            if has_zero.any():
                result.append(group if has_zero.all() else group.take(has_zero))
        return tuple(result)

    def compute_spans(self) -> Floats:
        """Return, for each variable, a bound on the log odds that its factors can give a state."""
        spans = np.zeros(len(self.sizes))
        for group in self.groups:
            entries = group.tables.reshape(-1, group.tables.shape[-1])
            lowest = entries.min(axis=0, where=entries > -np.inf, initial=np.inf)
            span = entries.max(axis=0) - lowest + np.log(len(entries))
            for variables in group.scopes:
                np.add.at(spans, variables, np.broadcast_to(span, group.factor_count))
        if self.hard_groups:  # a zero propagates unary terms without attenuation
            finite = np.where(self.unary > -np.inf, self.unary, np.inf)
            spans += self.compute_max_unary() - self.reduce_states(np.minimum, finite)
        return spans

    def index_states(self, variables: Ints, size: int) -> Ints:
        """Return the flat indices of the states of `variables`, with shape (size, variables)."""
        return self.starts[variables] + np.arange(size)[:, None]

    def get_slot_unary(self, group: FactorGroup, slot: int) -> Floats:
        """Return the `unary` of the variables in `slot`, broadcastable to the group's tables."""
        size, after = group.shape[slot], len(group.shape) - slot - 1
        states = self.index_states(group.scopes[slot], size)
        return self.unary[states].reshape(size, *[1] * after, -1)

    def reduce_states(self, ufunc: np.ufunc, flat: NDArray[Any]) -> NDArray[Any]:
        """Reduce an array that is flat over states to one value for each variable."""
        return ufunc.reduceat(flat, self.starts)

    def compute_max_unary(self) -> Floats:
        """Return each variable's largest entry of `unary`."""
        return self.reduce_states(np.maximum, self.unary)

    def argmax(self, flat: Floats) -> Ints:
        """Return each variable's first state with the highest score in `flat`."""
        maxima = np.flatnonzero(flat == np.repeat(self.reduce_states(np.maximum, flat), self.sizes))
        has_ties = len(maxima) > len(self.sizes)
        first: Ints = maxima[np.searchsorted(maxima, self.starts)] if has_ties else maxima
        return first - self.starts

    def sum_log_weights(self, states: States) -> Floats:
        """Return the log weight of each chain's assignment, with shape (chains,)."""
        total = sum(group.look_up(states).sum(axis=1) for group in self.groups)
        return np.asarray(self.constant + self.unary[self.starts + states].sum(axis=1) + total)

    def are_feasible(self, states: States) -> Mask:
        """Return whether each chain's assignment satisfies every hard constraint."""
        tests = [(group.look_up(states) > -np.inf).all(axis=1) for group in self.hard_groups]
        return np.asarray(np.all([np.ones(len(states), bool), *tests], axis=0))


def make_impossible_error() -> ImpossibleEvidence:
    return ImpossibleEvidence("the evidence is impossible: it has probability zero")


def normalize_graph(graph: Graph) -> Graph:
    """Return an equivalent graph whose scopes are distinct sets of two or more free variables.

    Raises:
        ImpossibleEvidence: A variable has no allowed state, or a constant factor is zero.
    """
    if not (graph.compute_max_unary() > -np.inf).all():
        raise make_impossible_error()
    states = np.full(len(graph.sizes), -1) if graph.is_free.all() else graph.argmax(graph.unary)
    states[graph.is_free] = -1
    unary, constant, groups = graph.unary.copy(), graph.constant, []
    for group in regroup_factors(part for g in graph.groups for part in slice_group(g, states)):
        if len(group.shape) > 1:
            groups.append(group)
        elif group.shape:
            states = graph.index_states(group.scopes[0], group.shape[0])
            np.add.at(unary, states.ravel(), group.broadcast_tables().ravel())
        else:
            constant += float(group.broadcast_tables().sum())
    if constant == -np.inf:
        raise make_impossible_error()
    result = Graph(graph.sizes, unary, tuple(groups), constant)
    is_final = np.array_equal(result.is_free, graph.is_free)
    return _merge_duplicate_factors(result) if is_final else normalize_graph(result)


def slice_group(group: FactorGroup, fixed_states: Ints) -> list[FactorGroup]:
    """Return the group's factors without the variables that have a `fixed_states` entry >= 0."""
    parts = [group]
    for slot in reversed(range(len(group.shape))):
        source, parts = parts, []
        for part in source:
            states = fixed_states[part.scopes[slot]]
            is_fixed = states >= 0
            if not is_fixed.any():
                parts.append(part)
                continue
            if not is_fixed.all():
                parts.append(part.take(~is_fixed))
                part, states = part.take(is_fixed), states[is_fixed]
            scopes, tables = np.delete(part.scopes, slot, 0), np.moveaxis(part.tables, slot, -2)
            values = np.flatnonzero(np.bincount(states))
            copies = len(states) * prod(tables.shape[:-2])
            if part.is_shared and len(scopes) > 1 and copies > 16 * _MAX_COPY_SIZE * len(values):
                parts += [FactorGroup(scopes[:, states == c], tables[..., c, :]) for c in values]
            else:
                instances = 0 if part.is_shared else np.arange(len(states))
                parts.append(FactorGroup(scopes, tables[..., states, instances]))
    return parts


def regroup_factors(groups: Iterable[FactorGroup]) -> tuple[FactorGroup, ...]:
    """Return the same factors in few groups, each with its table axes in ascending size."""
    joinable: dict[object, list[FactorGroup]] = {}
    for group in groups:
        if group.factor_count:
            group = group.permute_slots(np.argsort(group.shape, stable=True).tolist())
            joinable.setdefault(get_join_key(group), []).append(group)
    return tuple(join_groups(parts) for parts in joinable.values())


def get_join_key(group: FactorGroup) -> object:
    """Return a key that is equal for groups that may be joined."""
    is_large = group.factor_count > 1 and group.factor_count * group.tables.size > _MAX_COPY_SIZE
    return group.shape, group.tables.tobytes() if group.is_shared and is_large else None


def join_groups(parts: list[FactorGroup]) -> FactorGroup:
    """Concatenate groups of one shape. The table stays shared if all of them have the same one."""
    scopes = np.concatenate([part.scopes for part in parts], axis=1)
    first = parts[0].tables
    if len(parts) == 1 or all(p.is_shared and np.array_equal(p.tables, first) for p in parts):
        return FactorGroup(scopes, np.ascontiguousarray(first))
    return FactorGroup(scopes, np.concatenate([part.broadcast_tables() for part in parts], axis=-1))


def _merge_duplicate_factors(graph: Graph) -> Graph:
    """Multiply the factors that have the same scope, which would otherwise form a cycle."""
    if not graph.groups:
        return graph
    hashes = np.random.default_rng(0).integers(0, 1 << 56, len(graph.sizes))
    keys = [hashes[group.scopes].sum(axis=0) for group in graph.groups]
    ordered = np.sort(np.concatenate(keys))
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    if not len(repeated):
        return graph
    kept: list[FactorGroup] = []
    duplicates = defaultdict[tuple[int, ...], list[FactorGroup]](list)
    for group, key in zip(graph.groups, keys):
        is_duplicate = np.isin(key, repeated)
        if not is_duplicate.any() or is_duplicate.sum() * prod(group.shape) > _MAX_MERGE_SIZE:
            kept.append(group)
            continue
        kept.append(group.take(~is_duplicate))
        group = group.take(is_duplicate)
        slots = np.lexsort((group.scopes, graph.sizes[group.scopes]), axis=0)
        orders, instances = np.unique(slots, axis=1, return_inverse=True)
        parts = [group.take(instances.ravel() == i) for i in range(orders.shape[1])]
        duplicates[group.shape] += map(FactorGroup.permute_slots, parts, orders.T)
    for parts in duplicates.values():
        group = join_groups(parts)
        group = group.take(np.lexsort(group.scopes))
        first = np.flatnonzero(np.diff(group.scopes, axis=1, prepend=-1).any(axis=0))
        tables = np.add.reduceat(group.broadcast_tables(), first, axis=-1)
        is_same = (tables == tables[..., :1]).all()
        kept.append(FactorGroup(group.scopes[:, first], tables[..., :1] if is_same else tables))
    return Graph(graph.sizes, graph.unary, regroup_factors(kept), graph.constant)


def argsort_keys(keys: Ints) -> Ints:
    """Return a stable argsort of keys below 2**31, several times faster than numpy's."""
    packed = keys.astype(np.int64) << 32
    packed |= np.arange(len(keys))
    packed.sort()
    packed &= 0xFFFFFFFF
    return packed
