"""Binds generated formula functions to states, params, inputs and loop variables."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pgmc_runtime.arrays import Floats, concatenate_ranges


class Frame(NamedTuple):
    """The values of a formula's arguments.

    Every value broadcasts to (*sizes, instances, rows). A vector or a matrix has its own axes in
    front of those.
    """

    loops: Mapping[str, NDArray[Any]]  # a value for each instance
    params: Mapping[str, Floats] = {}
    sizes: tuple[int, ...] = ()
    read: Callable[[Any], Any] | None = None  # a `Ref` to (instances, rows); k in front for real[k]
    supplied: Mapping[int, Any] = {}  # scope index -> `Ref`, for inputs: they have one state a row


class Expression(NamedTuple):
    """A generated function with its arguments, or one such argument.

    apply(function, *arguments)   the function's result
    state(k)                      the state index of scope entry k
    loop(name)                    a loop variable
    param(name)                   a param's array
    input(ref)                    an input's value; its state index, if it is discrete
    """

    op: str
    args: tuple[Any, ...]

    def evaluate(self, frame: Frame) -> Any:
        """Return the value. Call it under `np.errstate`: both branches of an `if` are computed."""
        op, key = self.op, self.args[0]
        if op == "apply":
            return key(*[evaluate(argument, frame) for argument in self.args[1:]])
        if op in ("param", "loop"):
            return frame.params[key] if op == "param" else frame.loops[key][:, None]
        if op == "state" and key not in frame.supplied:
            return np.arange(frame.sizes[key]).reshape(-1, *[1] * (len(frame.sizes) + 1 - key))
        assert frame.read is not None
        value = frame.read(frame.supplied[key] if op == "state" else key)
        is_dense = isinstance(value, np.ndarray)
        return value[..., *[None] * len(frame.sizes), :, :] if is_dense else value


type Term = Expression | int | float


def bind(function: Callable[..., Any], *arguments: Any) -> Expression:
    """Return `function` applied to `arguments`: constants, or pairs such as ("param", "w")."""
    terms = (Expression(a[0], a[1:]) if isinstance(a, tuple) else a for a in arguments)
    return Expression("apply", (function, *terms))


def evaluate(term: Term, frame: Frame) -> Any:
    """Return the value of an expression or a constant."""
    return term.evaluate(frame) if isinstance(term, Expression) else term


def walk_operations(part: Any) -> Iterator[Expression]:
    """Yield every expression that is nested in a factor's body or in a term."""
    if isinstance(part, Expression):
        yield part
    for item in part if isinstance(part, tuple) else ():
        yield from walk_operations(item)


def evaluate_per_instance(term: Term, loops: Mapping[str, Any], count: int) -> NDArray[Any]:
    """Return a term of loop variables alone for each of `count` instances."""
    with np.errstate(all="ignore"):
        return np.broadcast_to(evaluate(term, Frame(loops)), (count, 1))[:, 0]


class Range(NamedTuple):
    """A loop variable that runs from `first` to `last`, inclusive."""

    name: str
    first: Term
    last: Term


class Rows(NamedTuple):
    """Loop variables that take each row of `values`, whose shape is (rows, len(names))."""

    names: tuple[str, ...]
    values: NDArray[Any]


class Where(NamedTuple):
    """Keeps the instances for which `condition` holds."""

    condition: Term


class InstanceCounter(NamedTuple):
    """A loop variable that numbers the instances so far, from 0."""

    name: str


type Loop = Range | Rows | Where | InstanceCounter


class Instances(NamedTuple):
    """The instances of a factor template, in loop order."""

    instance_count: int
    loops: dict[str, NDArray[Any]]

    def nest(self, loop: Loop) -> Instances:
        """Return the instances with `loop` nested inside these."""
        count, loops = self
        if isinstance(loop, InstanceCounter):
            return Instances(count, {**loops, loop.name: np.arange(count)})
        if isinstance(loop, Range):
            first, last = (evaluate_per_instance(t, loops, count).astype(int) for t in loop[1:])
            counts = np.maximum(last - first + 1, 0)
            added = {loop.name: concatenate_ranges(first, counts)}
        elif isinstance(loop, Rows):
            counts = np.full(count, len(loop.values))
            added = {name: np.tile(col, count) for name, col in zip(loop.names, loop.values.T)}
        else:
            counts, added = 1 * (evaluate_per_instance(loop.condition, loops, count) != 0), {}
        outer = {name: np.repeat(values, counts) for name, values in loops.items()}
        return Instances(int(counts.sum()), outer | added)


def expand_loops(loops: Sequence[Loop]) -> Instances:
    """Return the instances of nested `loops`, the outermost first."""
    return expand_loops(loops[:-1]).nest(loops[-1]) if loops else Instances(1, {})
