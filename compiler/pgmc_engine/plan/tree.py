"""The contraction tree of an elimination order: steps of one or two operands, with their cost."""

from collections.abc import Collection, Iterable, Sequence
from heapq import heapify, heappop, heappush
from itertools import combinations, groupby
from math import prod
from typing import NamedTuple

from pgmc_engine.plan.ops import Axes, Sizes
from pgmc_engine.plan.ordering import Scopes

_MAX_PAIRED_TENSORS = 6  # in a clique of at most this many tensors, every pair is considered


class Step(NamedTuple):
    """Multiplies its one or two operands, and sums or maximizes over `summed`."""

    operands: tuple[int, ...]
    summed: Axes  # every operand has all of these
    maximize: bool = False


class Plan(NamedTuple):
    """A contraction tree. Its tensors are the inputs, then each step's result; each is used once.

    Attributes:
        scopes: The axes of every tensor.
        roots: The unused tensors. They are scalars, except that the last has the kept variables.
    """

    scopes: list[Axes]
    steps: list[Step]
    roots: list[int]
    sizes: Sizes

    @property
    def input_count(self) -> int:
        """The number of inputs."""
        return len(self.scopes) - len(self.steps)

    def get_size(self, axes: Iterable[int]) -> int:
        """Return the element count of a tensor with these axes."""
        return prod(map(self.sizes.__getitem__, axes))

    def enumerate_steps(self) -> Iterable[tuple[int, Step]]:
        """Return each step with the index of its result."""
        return enumerate(self.steps, self.input_count)

    @property
    def operations(self) -> int:
        """The multiply-adds of one forward pass."""
        return sum(
            self.get_size(self.scopes[t] + step.summed) for t, step in self.enumerate_steps()
        )

    @property
    def max_size(self) -> int:
        """The element count of the largest tensor."""
        return max(map(self.get_size, self.scopes), default=1)


def make_plan(
    scopes: Scopes,
    sizes: Sizes,
    order: Sequence[int],
    *,
    maximized: Collection[int] = (),
    dynamic: Collection[int] = (),
) -> Plan:
    """Return the tree that contracts inputs with these `scopes`, keeping variables not in `order`.

    Args:
        maximised: Unless these variables come last in `order`, the result is an upper bound.
        dynamic: The dynamic inputs. Where there is a choice, the others are multiplied together
            first, because their product is computed only once.
    """
    builder = _Builder(scopes, sizes, dynamic)
    for maximize, phase in groupby(order, maximized.__contains__):
        builder.eliminate(list(phase), maximize)
    kept = [tensor for tensor in builder.unused if builder.scopes[tensor]]
    roots = [tensor for tensor in builder.unused if not builder.scopes[tensor]]
    roots += [builder.multiply(kept)] if kept else []
    return Plan(builder.scopes, builder.steps, roots, sizes)


class _Builder:
    def __init__(self, scopes: Scopes, sizes: Sizes, dynamic: Collection[int]) -> None:
        self.scopes, self.steps = [tuple(scope) for scope in scopes], list[Step]()
        self.sizes, self.dynamic = sizes, set(dynamic)
        self.unused = dict.fromkeys(range(len(scopes)))
        self.eliminated, self.maximize = set[int](), False
        self.tensors: dict[int, set[int]] = {}  # variable -> the unused tensors that have it
        for tensor, scope in enumerate(scopes):
            for variable in scope:
                self.tensors.setdefault(variable, set()).add(tensor)

    def eliminate(self, variables: list[int], maximize: bool) -> None:
        self.eliminated, self.maximize = set(variables), maximize
        reducible = {t for v in variables if len(self.tensors[v]) == 1 for t in self.tensors[v]}
        for tensor in sorted(reducible):
            self.add_step(tensor)
        for variable in variables:
            if self.tensors[variable]:
                self.multiply(sorted(self.tensors[variable]))

    def split_axes(self, operands: tuple[int, ...]) -> tuple[list[int], list[int]]:
        """Return the variables that a step on `operands` keeps, and those that it sums out."""
        first, last = self.scopes[operands[0]], self.scopes[operands[-1]]
        kept: list[int] = []
        summed: list[int] = []
        for v in first:
            is_summed = v in last and v in self.eliminated and len(self.tensors[v]) == len(operands)
            (summed if is_summed else kept).append(v)
        return kept + [v for v in last if v not in first], summed

    def add_step(self, *operands: int) -> int:
        (kept, summed), result = self.split_axes(operands), len(self.scopes)
        for operand in operands:
            del self.unused[operand]
            for variable in self.scopes[operand]:
                self.tensors[variable].remove(operand)
        for variable in kept:
            self.tensors[variable].add(result)
        if not self.dynamic.isdisjoint(operands):
            self.dynamic.add(result)
        self.scopes.append(tuple(kept))
        self.steps.append(Step(operands, tuple(summed), self.maximize))
        self.unused[result] = None
        return result

    def estimate_cost(self, pair: tuple[int, int]) -> float:
        size = prod(map(self.sizes.__getitem__, self.split_axes(pair)[0]))
        return size / 4 if self.dynamic.isdisjoint(pair) else size

    def multiply(self, tensors: list[int]) -> int:
        if len(tensors) > _MAX_PAIRED_TENSORS:
            heapify(heap := list(map(self.make_heap_entry, tensors)))
            while len(heap) > _MAX_PAIRED_TENSORS:
                result = self.add_step(heappop(heap)[-1], heappop(heap)[-1])
                heappush(heap, self.make_heap_entry(result))
            tensors = sorted(entry[-1] for entry in heap)
        while len(tensors) > 2:
            pair = min(combinations(tensors, 2), key=self.estimate_cost)
            tensors = [tensor for tensor in tensors if tensor not in pair] + [self.add_step(*pair)]
        return self.add_step(*tensors) if len(tensors) == 2 else tensors[0]

    def make_heap_entry(self, tensor: int) -> tuple[int, list[int], bool, int]:
        """Order small tensors first, and equal scopes next to each other."""
        scope = self.scopes[tensor]
        size = prod(map(self.sizes.__getitem__, scope))
        return size, sorted(scope), tensor in self.dynamic, tensor
