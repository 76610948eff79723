"""The op IR: what a plan computes, as immutable SSA values over named axes.

An axis is named by its variable's index. Ops have no row axis and no memory layout: a back end
adds both, so one op list has a scalar and a batched lowering, in the linear or the log domain.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Literal, NamedTuple

type Axes = tuple[int, ...]
type Sizes = Mapping[int, int] | Sequence[int]


class Value(NamedTuple):
    """A tensor, constant along the axes that it lacks. Only an input's axes are ordered."""

    id: int
    axes: Axes
    is_dynamic: bool  # whether it depends on the evidence


class Contract(NamedTuple):
    """The product of one or two operands, reduced over `summed`, which every operand has.

    Attributes:
        semiring: "sum" for sum-product; "max" for max-product, which needs the log domain.
        role: The pass that created the op.
        sums_rows: Whether a batched lowering may also sum the result over the rows.
    """

    result: Value
    operands: tuple[Value, ...]
    summed: Axes
    semiring: Literal["sum", "max"] = "sum"
    role: Literal["forward", "adjoint", "posterior"] = "forward"
    sums_rows: bool = False


class Output(NamedTuple):
    """A returned value with its axes in this order. A `value` of None is all ones."""

    value: Value | None
    axes: Axes


class Backtrack(NamedTuple):
    """Chooses the states of `variables`, given the states that earlier `Backtrack` ops chose.

    Attributes:
        shape: The sizes of `variables`.
        operands: For each factor of the choice's weights, its index among the outputs and the
            axes that follow `variables` in that output.
    """

    variables: Axes
    shape: tuple[int, ...]
    operands: tuple[tuple[int, Axes], ...]


class OpList(NamedTuple):
    """A static program.

    Attributes:
        inputs: The plan's inputs, then the seed of the reverse pass if there is one.
        contractions: In execution order.
        roots: Scalars whose product, times the sum of any kept output, is the total weight.
        outputs: Unnormalized results, in the order of the fields of `OutputSpec`.
        backtracks: Read `outputs`, in execution order.
    """

    sizes: Sizes
    inputs: tuple[Value, ...]
    contractions: tuple[Contract, ...]
    roots: tuple[Output, ...]
    outputs: tuple[Output, ...] = ()
    backtracks: tuple[Backtrack, ...] = ()

    def get_size(self, axes: Iterable[int]) -> int:
        """Return the element count of a tensor with these axes."""
        return prod(map(self.sizes.__getitem__, axes))

    def list_clique_sizes(self) -> list[int]:
        """Return the multiply-adds of each contraction."""
        return [self.get_size(op.result.axes + op.summed) for op in self.contractions]

    @property
    def total_size(self) -> int:
        """The element count of all values together."""
        values = *self.inputs, *(op.result for op in self.contractions)
        return sum(self.get_size(value.axes) for value in values)


class Scan(NamedTuple):
    """Runs `body` once for each time step, last step first if `reverse`.

    Attributes:
        carry: The input of `body` that receives the previous iteration's first output.
    """

    body: OpList
    carry: Value
    reverse: bool = False
