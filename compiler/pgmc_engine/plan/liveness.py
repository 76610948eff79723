"""Passes that schedule an op list: constant hoisting, and the last use of each value."""

from pgmc_engine.plan.ops import Contract, OpList


def hoist_constants(ops: OpList) -> tuple[list[Contract], list[Contract]]:
    """Return the contractions that run once for a set of params, and those that run each call."""
    constant = [op for op in ops.contractions if not op.result.is_dynamic]
    return constant, [op for op in ops.contractions if op.result.is_dynamic]


def find_last_uses(ops: OpList) -> dict[int, int]:
    """Map the id of each temporary value to the id of the result after which it can be freed.

    Inputs, outputs, and constants that a dynamic op reads are not temporary.
    """
    last_uses, retained = {}, {value.id for value in ops.inputs}
    retained.update(value.id for value, _ in ops.roots + ops.outputs if value)
    for op in ops.contractions:
        for value in op.operands:
            last_uses[value.id] = op.result.id
            if op.result.is_dynamic and not value.is_dynamic:
                retained.add(value.id)
    return {value_id: user for value_id, user in last_uses.items() if value_id not in retained}
