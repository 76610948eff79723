"""A statement's scope: its elements, and the time steps at which it applies."""

from collections.abc import Sequence
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from pgmc.ir.naming import format_name
from pgmc.semantics.context import Context
from pgmc.semantics.errors import SemanticError
from pgmc.semantics.iteration import expand_generators, list_items
from pgmc.semantics.loop_nest import LoopNest
from pgmc.semantics.terms import fold_operation, list_reads, make_key
from pgmc.semantics.values import Element, Value, describe_value
from pgmc.syntax import ast
from pgmc_engine.definition import FactorTemplate, Ref, Steps
from pgmc_engine.factors.formulas import Term
from pgmc_engine.factors.unroll import rewrite
from pgmc_runtime.nodes import Node

type Factors = Sequence[LocatedFactor]

_MAX_PAIRWISE_REFS = 12  # more references to one node are compared by sorting


class LocatedFactor(NamedTuple):
    """A factor template, or an edge in the form of one, with its loops and its location."""

    template: FactorTemplate
    nest: LoopNest
    location: ast.Node


def lower_elements(context: Context, nodes: ast.Expressions) -> list[Element]:
    """Return the elements that `nodes` name. An array or a list stands for all of its items."""

    def flatten_value(value: Value) -> list[Element]:
        if isinstance(value, Element):
            return [value]
        if isinstance(value, Node) and value.is_temporal:
            hint = t"write {value.name}[{context.env.time_name}]"
            raise SemanticError(t"{value.name!r} is temporal, so it needs a time index", hint=hint)
        if isinstance(value, list | Node):
            return [*flatten_value(item) for item in list_items(context, value)]
        raise SemanticError(t"expected a node, found {describe_value(value)}")

    lower_item = partial(lower_reference, context, convert=flatten_value)
    return [*elements for elements, _ in expand_generators(context, nodes, lower_item)]


def lower_element(context: Context, node: ast.Expression) -> Element:
    if len(elements := lower_elements(context, [node])) != 1:
        hint = "index it; a `for` block can give each element the same statement"
        raise SemanticError(f"this must be one node, but it is {len(elements):,}", node, hint)
    return elements[0]


def lower_reference(context: Context, node: ast.Expression, convert: Any = None) -> Any:
    """Like `context.lower`, for a node's name: if it is undeclared, the hint says what to add."""
    if isinstance(name := ast.split_subscript(node)[0], ast.Name) and context.is_undeclared(name):
        hint = f"to add it, write `node {format_name(name.spelling[:80])};`"
        raise context.env.make_undeclared_error(name, context.bindings, hint=hint)
    return context.lower(node, convert)


def check_scope(context: Context, scope: Sequence[Element], has_child: bool) -> None:
    """Raise `SemanticError` if an element cannot have its role, or is in `scope` twice."""
    if not scope:
        raise SemanticError("this clique has no nodes")
    if has_child and (child := scope[-1].node).is_input:
        hint = "declare it with `node` to model it"
        raise SemanticError(t"{child.name!r} is an input, so it cannot be a child", hint=hint)
    groups: dict[tuple[Any, ...], list[Element]] = {}
    for index, (ref, node) in enumerate(scope):
        if node.kind != "discrete" and not node.is_input and index < len(scope) - has_child:
            message = t"{node.name!r} is a {node.kind} node, so it can only be a child"
            raise SemanticError(message, hint="if it is always observed, declare it with `input`")
        groups.setdefault((ref.node, ref.lag, ref.step), []).append(scope[index])
    for group in groups.values():
        if group[1:] and (suffix := _find_duplicate(context, group)) is not None:
            prefix, name = "an element of " * bool(group[0].node.axes), group[0].node.name
            raise SemanticError(t"{prefix}{name!r} is in the scope twice{suffix}")


def _find_duplicate(context: Context, elements: Sequence[Element]) -> str | None:
    """Return the end of a message if two `elements` of one node can coincide; otherwise None."""
    refs = [element.ref for element in elements]
    if len({*map(make_key, refs)}) < len(refs):
        return ""
    if not list_reads(tuple(refs), "loop"):
        return None
    if len(refs) <= _MAX_PAIRWISE_REFS:
        suffixes = (_find_overlap(context, *pair) for pair in combinations(refs, 2))
        return next((suffix for suffix in suffixes if suffix is not None), None)
    context.errors.count_steps(len(refs) * context.nest.instance_count // 100)
    flat = np.sort(context.nest.evaluate_terms([*map(_flatten_indices, elements)]), axis=0)
    return " in some instance of the loops" if (flat[1:] == flat[:-1]).any() else None


def _flatten_indices(element: Element) -> Term:
    flat: Term = 0
    for size, index in zip(element.node.shape, element.ref.indices):
        flat = fold_operation("+", fold_operation("*", flat, size), index)
    return flat


def _find_overlap(context: Context, left: Ref, right: Ref) -> str | None:
    """Return the end of a message if two references can have the same indices; otherwise None."""
    pairs = zip(left.indices, right.indices)
    tests = [fold_operation("==", a, b) for a, b in pairs if make_key(a) != make_key(b)]
    if not all(map(context.nest.may_hold, tests)):
        return None
    witness = context.find_witness(fold_operation("all", 1, *tests))
    return witness and context.format_witness(witness)


def locate_factor(context: Context, template: FactorTemplate, location: ast.Node) -> LocatedFactor:
    """Complete `template` with its loops and steps. Lags are counted from its latest element."""
    template = template._replace(loops=context.nest.loops)
    lags = [ref.lag for ref in (*template.scope, *context.input_refs) if ref.lag is not None]
    fixed = [ref.step for ref in (*template.scope, *context.input_refs) if ref.step is not None]
    if not lags and not fixed:
        return LocatedFactor(template, context.nest, location)
    last_step, min_lag = max(fixed, default=0), min(lags, default=0)

    def shift_ref(ref: Any) -> Ref | None:
        if not isinstance(ref, Ref):
            return None
        if ref.lag is not None:
            return ref._replace(lag=ref.lag - min_lag)
        return ref if lags or ref.step is None else Ref(*ref[:2], lag=last_step - ref.step)

    scope, body = rewrite(template.scope, shift_ref), rewrite(template.body, shift_ref)
    steps = Steps(last_step, last_step)
    if lags:
        first = max(max(lags) - min_lag, last_step if template.kind == "p" else 0)
        skipped = sorted(step for step in _find_collisions(context, scope) if step >= first)
        steps = Steps(first, None, tuple(skipped))
    if template.kind == "p":
        _check_child_time(context, scope[-1], steps)
    template = template._replace(scope=scope, body=body, steps=steps)
    return LocatedFactor(template, context.nest, location)


def _find_collisions(context: Context, scope: Sequence[Ref]) -> set[int]:
    """Return the steps t at which an element at a numbered step is also one at a lag."""
    steps = set()
    for fixed in (ref for ref in scope if ref.step is not None):
        for lagged in (ref for ref in scope if ref.node == fixed.node and ref.lag is not None):
            if make_key(fixed.indices) == make_key(lagged.indices):
                steps.add((fixed.step or 0) + (lagged.lag or 0))
            elif (suffix := _find_overlap(context, fixed, lagged)) is not None:
                message = t"an element of {fixed.node!r} is in the scope twice at some step{suffix}"
                raise SemanticError(message)
    return steps


def _check_child_time(context: Context, child: Ref, steps: Steps) -> None:
    if child.lag:
        message = t"{child.node!r} cannot depend on a later step"
    elif child.step is not None:
        message = t"a numbered step cannot depend on every step {context.env.time_name}"
    elif child.lag is None and steps.last != 0:
        message = t"{child.node!r} is static, so it can only depend on step 0"
    else:
        return
    raise SemanticError(message, hint="a clique can join them")
