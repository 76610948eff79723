"""A model in time as the static model of one length."""

from collections.abc import Callable
from typing import Any

from pgmc_engine.definition import Definition, FactorTemplate, Ref
from pgmc_engine.factors.expressions import call
from pgmc_engine.factors.formulas import Expression, Loop, Range, Where
from pgmc_runtime.nodes import Domain

_STEP = "<t>"  # no spec can name a loop variable this


def unroll(definition: Definition, length: int) -> Definition:
    """Each node in time becomes an array whose first axis is the step."""
    steps = Domain(range(length))
    nodes = tuple(
        node._replace(axes=(steps, *node.axes), is_temporal=False) if node.is_temporal else node
        for node in definition.nodes
    )
    templates = tuple(_over_steps(template, length) for template in definition.templates)
    return Definition(nodes, definition.params, templates)


def _over_steps(template: FactorTemplate, length: int) -> FactorTemplate:
    if template.steps is None:
        return template
    first, last, skip = template.steps
    last = length - 1 if last is None else min(last, length - 1)
    if any(ref.step is not None and ref.step >= length for ref in template.scope):
        last = -1
    loops: list[Loop] = [*template.loops, Range(_STEP, first, last)]
    loops += [Where(call("!=", call("loop", _STEP), step)) for step in skip]
    return map_refs(template, _indexed)._replace(loops=tuple(loops), steps=None)


def _indexed(ref: Ref) -> Ref:
    """`ref`, with its step turned into a first index."""
    if ref.lag is not None:
        return Ref(ref.node, (call("-", call("loop", _STEP), ref.lag), *ref.indices))
    return ref if ref.step is None else Ref(ref.node, (ref.step, *ref.indices))


def rewrite(part: Any, change: Callable[[Any], Any]) -> Any:
    """`part` with each operation or reference in it for which `change` gives something."""
    if not isinstance(part, tuple):
        return part
    if isinstance(part, Expression | Ref) and (changed := change(part)) is not None:
        return changed
    items = [rewrite(item, change) for item in part]
    return type(part)(*items) if hasattr(part, "_fields") else tuple(items)


def map_refs(template: FactorTemplate, change: Callable[[Ref], Ref]) -> FactorTemplate:
    changed: FactorTemplate = rewrite(
        template, lambda part: change(part) if isinstance(part, Ref) else None
    )
    return changed
