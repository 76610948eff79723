"""The loops around a statement, and checks over all of their instances at once."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pgmc.semantics.errors import SemanticError
from pgmc.semantics.limits import MAX_INSTANCES
from pgmc.semantics.terms import MAX_EXACT_INTEGER, list_reads, narrow_number
from pgmc_engine.factors import formulas
from pgmc_engine.factors.expressions import Expr, call
from pgmc_engine.factors.formulas import InstanceCounter, Instances, Loop, Range, Rows, Term, Where


class Witness(NamedTuple):
    """An instance at which a condition holds: its loop variables, and the requested terms."""

    loops: dict[str, int | float]
    values: list[int | float]


class LoopNest:
    """Nested loops, stored as a product of groups that do not depend on each other.

    A check on some of the variables costs only the instances of their groups: one row or one
    column of a grid.
    """

    def __init__(self) -> None:
        self.loops: tuple[Loop, ...] = ()
        self.names: tuple[str, ...] = ()
        # Never modified in place, so `copy.copy` gives an independent nest.
        self._groups: list[Instances] = []
        self._unfiltered: list[Instances] = []  # before any condition: finer, and a superset

    @property
    def instance_count(self) -> int:
        return _count_instances(self._groups)

    def make_unique_name(self, name: str) -> str:
        """Return a name for a new loop variable."""
        while name in self.names:
            name += "'"
        return name

    def add_loop(self, loop: Loop) -> None:
        """Nest `loop` inside the others; raise `SemanticError` if that exceeds `MAX_INSTANCES`."""
        is_counter = isinstance(loop, InstanceCounter)
        reads = set() if isinstance(loop, Rows) else list_reads(loop, "loop")
        reads = set(self.names) if is_counter else reads
        others = [group for group in self._groups if reads.isdisjoint(group.loops)]
        outer = formulas.expand_loops(self.loops) if is_counter else self.expand_variables(reads)
        _check_size(loop, outer, _count_instances(others))
        self._groups, self.loops = [*others, outer.nest(loop)], (*self.loops, loop)
        if not isinstance(loop, Where):
            self.names += loop.names if isinstance(loop, Rows) else (loop.name,)
            self._unfiltered = self._groups if reads else [*self._unfiltered, self._groups[-1]]

    def add_counter(self) -> Expr:
        """Return a variable that numbers the instances from 0."""
        if not (self.loops and isinstance(self.loops[-1], InstanceCounter)):
            self.add_loop(InstanceCounter(self.make_unique_name("#")))
        return call("loop", self.names[-1])

    def evaluate_terms(self, terms: Sequence[Term]) -> list[NDArray[Any]]:
        """Return each term's value at every instance, in loop order."""
        count, loops = formulas.expand_loops(self.loops)
        return [formulas.evaluate_per_instance(term, loops, count) for term in terms]

    def expand_variables(self, names: set[str]) -> Instances:
        """Return every assignment of the variables `names` that some instance has."""
        return _multiply_groups(_select_groups(self._groups, names))

    def count_assignments(self, names: set[str]) -> int:
        """Return the number of instances that `expand_variables(names)` would give."""
        return _count_instances(_select_groups(self._groups, names))

    def are_independent(self, terms: Sequence[Term]) -> bool:
        """Return whether no two of `terms` read the same group."""
        reads = [list_reads(term, "loop") for term in terms]
        return all(sum(not r.isdisjoint(group.loops) for r in reads) < 2 for group in self._groups)

    def find_witness(self, condition: Term, sizes: list[int], terms: list[Term]) -> Witness | None:
        """Return an instance where `condition` holds for some states of a scope of `sizes`."""
        if not self.may_hold(condition, sizes):
            return None
        instances = self.expand_variables(list_reads((condition, *terms), "loop"))
        if not np.any(mask := _evaluate_term(condition, instances, sizes)):
            return None
        values = [_evaluate_term(term, instances, sizes) for term in terms]
        mask, *arrays, _ = np.broadcast_arrays(mask, *values, np.empty((instances[0], 1)))
        index = np.unravel_index(np.argmax(mask != 0), mask.shape)
        loops = {k: narrow_number(v[index[-2]].item()) for k, v in instances.loops.items()}
        return Witness(loops, [narrow_number(array[index].item()) for array in arrays])

    def may_hold(self, condition: Term, sizes: Sequence[int] = ()) -> bool:
        """Return False only if `condition` never holds, evaluating as few instances as possible."""
        if not isinstance(condition, Expr):
            return bool(condition)
        names = list_reads(condition, "loop")
        options = (_select_groups(groups, names) for groups in (self._groups, self._unfiltered))
        instances = _multiply_groups(min(options, key=_count_instances))
        return bool(np.any(_evaluate_term(condition, instances, sizes)))


def _select_groups(groups: Sequence[Instances], names: set[str]) -> list[Instances]:
    return [group for group in groups if not names.isdisjoint(group.loops)]


def _count_instances(groups: Sequence[Instances]) -> int:
    return prod(group.instance_count for group in groups)


@np.errstate(all="ignore")
def _evaluate_term(term: Term, instances: Instances, sizes: Sequence[int]) -> Any:
    states = list_reads(term, "state")
    if instances.instance_count * prod(sizes[k] for k in states) > 2 * MAX_INSTANCES:
        raise SemanticError("this index has too many cases to check")
    return formulas.evaluate(term, formulas.Frame(instances.loops, {}, (*sizes,) if states else ()))


def _multiply_groups(groups: Sequence[Instances]) -> Instances:
    if len(groups) == 1:
        return groups[0]
    loops: dict[str, NDArray[Any]] = {}
    outer, total = 1, _count_instances(groups)
    for count, columns in groups:
        inner = total // max(outer * count, 1)
        loops |= {name: np.tile(np.repeat(v, inner), outer) for name, v in columns.items()}
        outer *= count
    return Instances(total, loops)


def _check_size(loop: Loop, outer: Instances, multiplier: int) -> None:
    count, loops = outer
    if isinstance(loop, Range):
        ends = np.array([formulas.evaluate_per_instance(t, loops, count) for t in loop[1:]], float)
        if not np.all((np.abs(ends) < MAX_EXACT_INTEGER) & (ends == np.floor(ends))):
            raise SemanticError("a range needs integers at both ends")
        count = int(np.maximum(ends[1] - ends[0] + 1, 0).sum())
    count *= multiplier * (len(loop.values) if isinstance(loop, Rows) else 1)
    if count > MAX_INSTANCES:
        raise SemanticError(f"these loops have {count:,} instances; the limit is {MAX_INSTANCES:,}")
