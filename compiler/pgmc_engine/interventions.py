"""`do`: a model in which some variables have a fixed state instead of their CPTs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pgmc_engine.definition import Definition, FactorTemplate, Formula, Ref, Steps
from pgmc_engine.factors.expressions import call
from pgmc_engine.factors.formulas import Rows, Where
from pgmc_engine.inputs.sequences import has_step_axis
from pgmc_engine.model import CompiledModel, get_compiled_model
from pgmc_runtime.arrays import Ints
from pgmc_runtime.cache import LruCache
from pgmc_runtime.errors import BadEvidence
from pgmc_runtime.evidence import Evidence, make_empty_evidence, make_empty_sequence
from pgmc_runtime.nodes import Node
from pgmc_runtime.sequence_encoding import encode_sequence
from pgmc_runtime.state import ModelState

_MAX_CACHED_MODELS = 8


def intervene(
    state: ModelState, settings: Mapping[str, Any], named: Mapping[str, Any]
) -> tuple[CompiledModel, Any]:
    """Return the model under the intervention, and empty evidence of the length that it implies.

    Raises:
        BadEvidence: The model has potentials, or a value is not one state of a discrete node.
    """
    if not state.code.directed:
        raise BadEvidence("do needs a directed model: a potential does not say what causes what")
    settings, encoder = {**settings, **named}, state.ready_encoder
    compiled, index = get_compiled_model(state), state.variable_index
    parts: list[tuple[Evidence, list[Steps | None]]]
    if index.is_temporal:
        names = {name: index.parse_name(name) for name in settings}
        always = {
            n: v
            for n, v in settings.items()
            if names[n].spans_steps and not has_step_axis(names[n], v)
        }
        others = {name: value for name, value in settings.items() if name not in always}
        sequence, errors = encode_sequence(encoder, others, state.limits)
        if errors:
            raise BadEvidence(errors[0].reason)
        length = sequence.steps.row_count
        parts = [(sequence.static, [None]), (_encode_settings(state, always), [Steps()])]
        parts.append((sequence.steps, [Steps(step, step) for step in range(length)]))
        empty: Any = make_empty_sequence(length, sequence.has_fixed_length[0])
    else:
        parts, empty = [(_encode_settings(state, settings), [None])], make_empty_evidence()
    if any(evidence.soft or evidence.values for evidence, _ in parts):
        raise BadEvidence("do sets discrete nodes, each to one state; inputs are passed to given")
    key = tuple((e.variables.tobytes(), e.state_indices.astype(int).tobytes()) for e, _ in parts)
    models: LruCache[CompiledModel] = vars(compiled).setdefault(
        "intervened", LruCache(_MAX_CACHED_MODELS)
    )
    if (model := models.get(key)) is None:
        definition = compiled.definition
        for evidence, steps in parts:
            for name in dict.fromkeys(index.get_node(v).name for v in evidence.variables.tolist()):
                node, elements = index.nodes[name], evidence.variables - index.first_variable[name]
                is_set = (evidence.state_indices >= 0) & (
                    (elements >= 0) & (elements < node.element_count)
                )[:, None]
                for row in np.flatnonzero(is_set.any(axis=0)).tolist():
                    fixed = elements[is_set[:, row]], evidence.state_indices[is_set[:, row], row]
                    definition = _fix_at_steps(definition, node, *fixed, steps[row])
        model = models.put(
            key, CompiledModel(definition, compiled.limit, compiled.target, compiled.code.order)
        )
    return model, empty


def _encode_settings(state: ModelState, settings: Mapping[str, Any]) -> Evidence:
    """Unlike `encode_case`, this keeps a set of all states, so that it can be rejected."""
    evidence, errors = state.encoder.encode_columns(settings, None, state.limits)
    if errors:
        raise BadEvidence(errors[0].reason)
    return evidence


def _fix_at_steps(
    definition: Definition, node: Node, elements: Ints, states: Ints, steps: Steps | None
) -> Definition:
    """Return `definition` with these elements of `node` fixed at `steps`, or statically."""
    kept, replaced = list[FactorTemplate](), list[FactorTemplate]()
    for template in definition.templates:
        applied = template.steps
        if template.scope[-1].node != node.name:
            kept.append(template)
        elif steps is None or applied is None or steps.last is None:
            replaced.append(template)
        elif steps.first < applied.first or steps.first in applied.skip:
            kept.append(template)
        elif applied.last is None:
            kept.append(
                template._replace(steps=applied._replace(skip=(*applied.skip, steps.first)))
            )
            replaced.append(template._replace(steps=steps))
        else:
            (replaced if applied.last == steps.first else kept).append(template)
    is_free = np.ones(node.element_count, np.int8)
    is_free[elements] = 0
    for template in replaced if is_free.any() else ():  # it still applies to the other elements
        condition = call("index", is_free.reshape(node.shape), *template.scope[-1].indices)
        kept.append(template._replace(loops=(*template.loops, Where(condition))))
    axes = [f"i{axis}" for axis in range(len(node.axes))]
    indices = np.unravel_index(elements, node.shape) if axes else ()
    child = Ref(node.name, tuple(call("loop", axis) for axis in axes), None if steps is None else 0)
    body = Formula(call("==", call("state", 0), call("loop", "state")))
    loop = Rows((*axes, "state"), np.column_stack([*indices, states]))
    kept.append(FactorTemplate(f"do({node.name})", "p", (child,), body, (loop,), steps))
    return definition._replace(templates=tuple(kept))
