"""A reference interpreter of op lists, for semirings that printed code cannot run."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pgmc_engine.plan.ops import Axes, OpList, Value
from pgmc_runtime.semirings import LogSemiring


def interpret(ops: OpList, inputs: Sequence[Any], semiring: LogSemiring) -> tuple[Any, Any]:
    """Return the roots and outputs, as batched log-domain code would.

    Each contraction's clique is materialized, and no value is freed.

    Args:
        inputs: Elements of `semiring` for each of `ops.inputs`, shape (*axes, rows or 1).
    """
    arrays = {value.id: array for value, array in zip(ops.inputs, inputs)}

    def align(value: Value | None, axes: Axes) -> Any:
        if value is None:
            return semiring.encode(np.zeros((1,) * (len(axes) + 1)))
        order = [value.axes.index(v) for v in axes if v in value.axes]
        array = arrays[value.id].transpose(*order, -1)
        return np.expand_dims(array, tuple(i for i, v in enumerate(axes) if v not in value.axes))

    for op in ops.contractions:
        total: Any = sum(align(value, op.summed + op.result.axes) for value in op.operands)
        if summed := tuple(range(len(op.summed))):
            total = total.max(summed) if op.semiring == "max" else semiring.sum(total, summed)
        arrays[op.result.id] = total
    return [align(*root) for root in ops.roots], [align(*output) for output in ops.outputs]
