"""Builds a plan's op list, by passes over ops: differentiation, folding, dead-code elimination."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from math import inf
from typing import Literal, NamedTuple

from pgmc_engine.plan.ops import Axes, Backtrack, Contract, OpList, Output, Value
from pgmc_engine.plan.tree import Plan

_CALL_OPERATIONS = 1000  # the overhead of one contraction, in multiply-adds


class OutputSpec(NamedTuple):
    """What a program returns besides its scalar roots, in this order. Nothing is normalized.

    Attributes:
        kept: The last root, with its axes in this order.
        marginals: The marginal of each of these variables.
        beliefs: The joint over the scope of each of these inputs.
        adjoints: For each of these inputs, the product of all the others.
        traceback: The operands that the `Backtrack` ops of this semiring's contractions read.
        seed: Axes of an extra, last input: the adjoint of the last root.
        totals: Whether the belief of a constant input may be summed over the rows.
        kept_total: Whether the sum of `kept` is one more root.
    """

    kept: Axes = ()
    marginals: Axes = ()
    beliefs: tuple[int, ...] = ()
    adjoints: tuple[int, ...] = ()
    traceback: Literal["max", "sum"] | None = None
    seed: Axes = ()
    totals: bool = False
    kept_total: bool = False


def build_ops(
    plan: Plan,
    spec: OutputSpec,
    dynamic: Collection[int],
    conditional: Mapping[int, int] = {},
    rows: int | None = None,
) -> OpList:
    """Return the ops that compute `spec` from the plan's inputs.

    Args:
        dynamic: Indices of the inputs that depend on the evidence.
        conditional: Input index -> the variable over which that input sums to 1.
        rows: The row count to tune for.
    """
    ops = differentiate(make_forward_ops(plan, dynamic), spec, rows or 1)
    ops = add_backtracks(ops, spec.traceback) if spec.traceback else ops
    ops = fold_ones(ops, {} if spec.traceback else conditional)
    return eliminate_dead_code(ops)


def make_forward_ops(plan: Plan, dynamic: Collection[int]) -> OpList:
    """Return one `Contract` for each step. Each value's id is its tensor's index in `plan`."""
    dynamic, contractions = set(dynamic), []
    values = [
        Value(i, scope, i in dynamic) for i, scope in enumerate(plan.scopes[: plan.input_count])
    ]
    for tensor, (indices, summed, maximize) in plan.enumerate_steps():
        operands = tuple([values[i] for i in indices])
        values.append(_make_result(tensor, plan.scopes[tensor], operands))
        contractions.append(Contract(values[-1], operands, summed, "max" if maximize else "sum"))
    roots = tuple(Output(values[root], plan.scopes[root]) for root in plan.roots)
    return OpList(plan.sizes, tuple(values[: plan.input_count]), tuple(contractions), roots)


def _make_result(value_id: int, axes: Axes, operands: Sequence[Value]) -> Value:
    is_dynamic = bool(operands) and (operands[0].is_dynamic or operands[-1].is_dynamic)
    return Value(value_id, axes, is_dynamic)


def differentiate(ops: OpList, spec: OutputSpec, rows: int) -> OpList:
    """Append the reverse pass, and the outputs that `spec` lists, to a tree of forward ops."""
    values = [*ops.inputs, *(op.result for op in ops.contractions)]
    consumers = {operand.id: op for op in ops.contractions for operand in op.operands}
    sources = _choose_marginal_sources(ops, values, consumers, spec.marginals, rows)
    inputs, contractions = ops.inputs, list(ops.contractions)
    # A root's adjoint is the empty product.
    adjoints: dict[int, tuple[Value, ...]] = {v.id: () for v in values if v.id not in consumers}
    if spec.seed:
        assert (last := ops.roots[-1].value)
        values.append(Value(len(values), spec.seed, True))
        inputs, adjoints[last.id] = (*inputs, values[-1]), (values[-1],)

    def append(operands: tuple[Value, ...], axes: Axes, is_adjoint: bool, total: bool) -> Value:
        values.append(_make_result(len(values), axes, operands))
        role: Literal["adjoint", "posterior"] = "adjoint" if is_adjoint else "posterior"
        # `fold_ones` derives `summed` from the axes that the operands really have.
        contractions.append(Contract(values[-1], operands, (), "sum", role, total))
        return values[-1]

    def get_adjoint(value: Value) -> tuple[Value, ...]:
        path = [value]
        while path[-1].id not in adjoints:
            path.append(consumers[path[-1].id].result)
        for child in path[-2::-1]:
            op = consumers[child.id]
            operands = (*adjoints[op.result.id], *[v for v in op.operands if v is not child])
            total = spec.totals and not child.is_dynamic
            adjoints[child.id] = (append(operands, child.axes, True, total),)
        return adjoints[value.id]

    def make_posterior(value: Value, axes: Axes) -> Output:
        return Output(append((value, *get_adjoint(value)), axes, False, False), axes)

    # Descending the tree, rather than following the requested order, frees each adjoint early.
    descending = sorted(sources, key=lambda variable: -sources[variable].id)
    marginals = {v: make_posterior(sources[v], (v,)) for v in descending}
    outputs = [Output(ops.roots[-1].value, spec.kept)] if spec.kept else []
    outputs += [marginals[variable] for variable in spec.marginals]
    outputs += [make_posterior(inputs[i], inputs[i].axes) for i in spec.beliefs]
    outputs += [Output((*get_adjoint(inputs[i]), None)[0], inputs[i].axes) for i in spec.adjoints]
    roots = tuple(root for root in ops.roots if not root.axes)
    if spec.kept_total and spec.kept:
        assert (kept := outputs[0].value)
        roots += (Output(append((kept,), (), False, False), ()),)
    return OpList(ops.sizes, inputs, tuple(contractions), roots, tuple(outputs))


def _choose_marginal_sources(
    ops: OpList, values: list[Value], consumers: Mapping[int, Contract], targets: Axes, rows: int
) -> dict[int, Value]:
    """Return, for each target, the value from which its marginal is cheapest to compute."""
    if not targets:
        return {}
    candidates: dict[int, list[Value]] = {variable: [] for variable in targets}
    for value in values:
        for variable in value.axes:
            if variable in candidates:
                candidates[variable].append(value)
    has_adjoint = {value.id for value in values if value.id not in consumers}
    for op in ops.contractions:
        if not candidates.keys().isdisjoint(op.summed):
            value = op.result
            while value.id not in has_adjoint:
                has_adjoint.add(value.id)
                value = consumers[value.id].result

    def estimate_cost(value: Value) -> float:
        if value.id in has_adjoint:
            return 3 * ops.get_size(value.axes)
        if (op := consumers[value.id]).result.id not in has_adjoint:
            return inf
        adjoint_cost = _CALL_OPERATIONS / rows + ops.get_size(op.result.axes + op.summed)
        return 3 * ops.get_size(value.axes) + adjoint_cost

    sources = {}
    for variable in targets:
        sources[variable] = min(candidates[variable], key=estimate_cost)
        has_adjoint.add(sources[variable].id)
    return sources


def add_backtracks(ops: OpList, semiring: str) -> OpList:
    """Add a `Backtrack` for each forward reduction in `semiring`, and output its operands."""
    outputs, backtracks = list(ops.outputs), []
    for op in ops.contractions:
        if op.summed and op.semiring == semiring:
            rests = [tuple([v for v in value.axes if v not in op.summed]) for value in op.operands]
            shape = tuple([ops.sizes[variable] for variable in op.summed])
            backtracks.append(Backtrack(op.summed, shape, tuple(enumerate(rests, len(outputs)))))
            outputs += [Output(value, op.summed + rest) for value, rest in zip(op.operands, rests)]
    return ops._replace(outputs=tuple(outputs), backtracks=tuple(backtracks[::-1]))


def fold_ones(ops: OpList, conditional: Mapping[int, int]) -> OpList:
    """Remove values that are all ones, and reduce each operand's private axes before a product.

    A product of conditional tables is all ones once it is summed over all of their children.
    """
    folded: dict[int, Value | None] = {value.id: value for value in ops.inputs}
    children = {index: {child} for index, child in conditional.items()}
    contractions: list[Contract] = []
    first_id = 1 + max(folded, default=0)

    def append(op: Contract, operands: tuple[Value, ...], axes: Axes, summed: Axes) -> Value:
        result = _make_result(first_id + len(contractions), axes, operands)
        contractions.append(Contract(result, operands, summed, *op[3:]))
        return result

    def reduce(op: Contract, value: Value, kept: Axes) -> Value:
        if not (summed := tuple([v for v in value.axes if v not in kept])):
            return value
        return append(op, (value,), tuple([v for v in value.axes if v in kept]), summed)

    for op in ops.contractions:
        result, kept = op.result.id, op.result.axes
        if op.role == "forward" and all(value.id in children for value in op.operands):
            unsummed = children[op.operands[0].id] | children[op.operands[-1].id]
            if unsummed.issuperset(op.summed):
                children[result] = unsummed.difference(op.summed)
        operands = [new for value in op.operands if (new := folded[value.id])]
        if not operands or not children.get(result, True):
            folded[result] = None
        elif len(operands) == 1:
            folded[result] = reduce(op, operands[0], kept)
        else:
            a = reduce(op, operands[0], kept + operands[1].axes)
            b = reduce(op, operands[1], kept + a.axes)
            axes = tuple([v for v in kept if v in a.axes or v in b.axes])
            folded[result] = append(op, (a, b), axes, tuple([v for v in a.axes if v not in kept]))

    def rewrite(outputs: Iterable[Output]) -> tuple[Output, ...]:
        return tuple([Output(value and folded[value.id], axes) for value, axes in outputs])

    roots, outputs = rewrite(ops.roots), rewrite(ops.outputs)
    return ops._replace(contractions=tuple(contractions), roots=roots, outputs=outputs)


def eliminate_dead_code(ops: OpList) -> OpList:
    """Remove the contractions that no root or output depends on."""
    live, contractions = {value.id for value, _ in ops.roots + ops.outputs if value}, []
    for op in reversed(ops.contractions):
        if op.result.id in live:
            contractions.append(op)
            live.update((op.operands[0].id, op.operands[-1].id))
    return ops._replace(contractions=tuple(contractions[::-1]))
