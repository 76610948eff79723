"""Indexes nodes, arrays and lists, and checks every index at build time."""

from collections.abc import Sequence
from math import prod

import numpy as np

from pgmc.semantics import values
from pgmc.semantics.context import Context
from pgmc.semantics.domains import format_domain, get_state, have_same_states, suggest_state
from pgmc.semantics.errors import SemanticError
from pgmc.semantics.limits import MAX_STATES
from pgmc.semantics.terms import fold_lookup, fold_operation, list_reads, make_key, reads_only
from pgmc.semantics.values import ArrayValue, CsvTable, Element, StateValue, TimeStep, Value
from pgmc_engine.definition import Ref
from pgmc_engine.factors.expressions import Expr, call
from pgmc_engine.factors.formulas import Term
from pgmc_runtime.errors import pluralize
from pgmc_runtime.nodes import Domain, Node


def apply_indices(context: Context, value: Value, indices: Sequence[Value], name: str) -> Value:
    """Return `value[indices]`. `name` stands for `value` in messages."""
    if isinstance(value, Node):
        return _index_node(context, value, indices)
    for index in indices:
        value = _apply_index(context, value, index, name)
    return value


def _find_offset(context: Context, index: Value, axis: Domain, name: str) -> Term:
    """Return the offset of `index` along an axis of the array `name`."""
    node = index.node if isinstance(index, Element) and index.node.kind == "discrete" else None
    if node and node.domain and not have_same_states(node.domain, axis):
        own, other = format_domain(node.domain), format_domain(axis)
        message = t"{node.name!r} has the states {own}, but this axis of {name} is over {other}"
        hint = t"declare the axis over the node's states, as in `{name}[{node.name}]`"
        raise SemanticError(message, hint=hint)
    index = context.read_element(index)
    if isinstance(index, StateValue) and have_same_states(index.domain, axis):
        return index.state_index
    if axis.states is None or (isinstance(index, StateValue) and index.domain.states is None):
        context.reads_open_domain = True
        return 0
    offset: Term
    if isinstance(index, str | int | float):
        if (offset := context.matcher.find_index(index, axis)) < 0:
            raise SemanticError(t"{name} has no index {index!r}", hint=suggest_state(index, axis))
        return offset

    term = index.state_index if isinstance(index, StateValue) else context.to_number(index)
    if not reads_only(term, "loop", "state"):
        raise SemanticError("an index cannot be computed from a param or an input")
    if isinstance(index, StateValue):
        offset = fold_lookup(context.matcher.map_indices(index.domain, axis), term)
        is_invalid = fold_operation("<", offset, 0)
    elif isinstance(axis.states, range) and axis.states.step == 1:
        offset = fold_operation("-", term, axis.states.start) if axis.states.start else term
        clipped = call("min", call("max", call("//", offset, 1), 0), axis.size - 1)
        is_invalid = call("!=", offset, clipped)
    else:
        offset = _look_up_number(context, term, axis, name)
        is_invalid = fold_operation("<", offset, 0)
    if witness := context.find_witness(is_invalid, term):
        (number,), suffix = witness.values, context.format_witness(witness)
        state = get_state(index.domain, number) if isinstance(index, StateValue) else number
        message = t"{name} has no index {state!r}, which this can be{suffix}"
        raise SemanticError(message, hint=suggest_state(state, axis))
    return offset


def _look_up_number(context: Context, term: Term, axis: Domain, name: str) -> Term:
    """Return the offset of a computed number among states that are not a range."""
    if list_reads(term, "state"):
        states = format_domain(axis)
        raise SemanticError(t"an index of {name}, over {states}, cannot be computed from a node")
    if (key := (make_key(term), id(axis.states))) not in context.lookup_cache:
        numbers, inverse = np.unique(context.nest.evaluate_terms([term])[0], return_inverse=True)
        domain = Domain([int(n) if n % 1 == 0 else n for n in numbers.tolist()])
        offsets = context.matcher.map_indices(domain, axis)[inverse]
        context.lookup_cache[key] = fold_lookup(offsets, context.nest.add_counter())
    return context.lookup_cache[key]


def _apply_index(context: Context, value: Value, index: Value, name: str) -> Value:
    if isinstance(value, list):
        offset = _find_offset(context, index, Domain(range(len(value))), name)
        return value[offset] if isinstance(offset, int) else _select_item(context, value, offset)
    if isinstance(value, Element) and value.node.width is None:
        raise SemanticError(t"{name} is a single node, so it takes no index")
    value = (context.to_numeric if isinstance(value, CsvTable) else context.read_element)(value)
    if not isinstance(value, ArrayValue):
        raise SemanticError(t"too many indices: {name} is {values.describe_value(value)} here")
    if not isinstance(index, Element) or index.node.kind != "features":
        return select_entry(context, value, _find_offset(context, index, value.axes[0], name))
    if value.term.op != "param" or value.term.args[1:] or value.axes[0] != index.node.domain:
        message = t"{index.node.name!r} can only be the first index of a param over it"
        hint = t"declare it as `param {name}[{index.node.name}]`, with any other axes after that"
        raise SemanticError(message, hint=hint)
    context.input_refs.append(index.ref)
    term = call("features", value.term.args[0], index.ref)
    return ArrayValue(term, value.axes[1:]) if value.axes[1:] else term


def _select_item(context: Context, items: list[Value], offset: Term) -> Value:
    is_compound = any(isinstance(item, Element | list | ArrayValue) for item in items)
    if is_compound and not list_reads(offset, "state"):
        return items[int(context.require_constant(offset, "this index"))]
    if any(map(values.is_text, items := [*map(context.read_element, items)])):
        indices, domain = context.unify_domains(items)
        index = context.to_number(_select_item(context, [*indices], offset))
        return StateValue(index, domain, is_declared=False)
    array = context.to_numeric(items)
    assert isinstance(array, ArrayValue)
    return select_entry(context, array, offset)


def select_entry(context: Context, array: ArrayValue, offset: Term) -> Term | ArrayValue:
    """Return the subarray or the number at `offset` along the first axis of `array`."""
    (op, args), (origin, operands), axes = array.term, array.origin or ("", []), array.axes[1:]
    entry: Term | ArrayValue
    if origin == "stack" and isinstance(offset, int):
        entry = operands[offset]
    elif origin == "stack" and op == "index":  # a constant with `Saturated` entries
        entry = context.apply_operation("choose", offset, *operands)
    elif origin not in ("", "stack"):  # computes only the selected entries
        has_axis = [len(values.get_axes(operand)) == len(array.axes) for operand in operands]
        parts = (select_entry(context, x, offset) if a else x for x, a in zip(operands, has_axis))
        entry = context.apply_operation(origin, *parts)
    elif op == "index" and not context.reads_open_domain:
        entry = fold_lookup(*args, offset)
    elif op in ("index", "param", "features"):
        entry = call(op, *args, offset)
    else:
        entry = call("choose", offset, *args) if origin else call("component", array.term, offset)
    if isinstance(entry, ArrayValue):
        return entry._replace(axes=axes) if op == "index" else entry
    return ArrayValue(entry, axes, array.is_rounded) if axes and isinstance(entry, Expr) else entry


def _index_node(context: Context, node: Node, indices: Sequence[Value]) -> Value:
    ref, rank = Ref(node.name), len(node.axes) + node.is_temporal
    if len(indices) > rank + (node.width is not None):
        raise SemanticError(t"{node.name!r} takes {pluralize(rank, 'index', 'indices')}")
    if node.is_temporal:
        time, *indices = indices
        if isinstance(time, TimeStep):
            ref = ref._replace(lag=-time.offset)
        elif 0 <= (step := context.to_integer(time, "a step")) < MAX_STATES:
            ref = ref._replace(step=step)
        else:
            raise SemanticError(t"there is no step {step}", hint="steps are numbered from 0")
    elif any(isinstance(index, TimeStep) for index in indices):
        hint = "declare it with the time variable as its first index"
        raise SemanticError(t"{node.name!r} is not temporal", hint=hint)
    offsets = tuple(_find_offset(context, *pair, node.name) for pair in zip(indices, node.axes))
    if any(isinstance(offset, Expr) for offset in offsets) and not reads_only(offsets, "loop"):
        raise SemanticError(t"an element of {node.name!r} cannot be chosen by a node or an input")
    element = select_elements(context, node, ref._replace(indices=offsets))
    return apply_indices(context, element, indices[len(node.axes) :], node.name)


def select_elements(context: Context, node: Node, ref: Ref) -> Element | list[Element]:
    """Return the element that `ref` names; if it lacks indices, a flat list of the candidates."""
    if not (shape := node.shape[len(ref.indices) :]):
        return Element(ref, node)
    context.errors.count_steps(prod(shape))
    return [Element(ref._replace(indices=ref.indices + index), node) for index in np.ndindex(shape)]
