"""Moments and draws of continuous nodes, which follow from the results for their parents."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from math import prod
from typing import Any

import numpy as np

from pgmc_engine.factors.distributions import Density, Distribution
from pgmc_engine.factors.tables import Params, make_density, make_frame, make_reader
from pgmc_engine.variables import VariableIndex
from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.evidence import Evidence
from pgmc_runtime.limits import check_result_size
from pgmc_runtime.nodes import Node
from pgmc_runtime.solver import Target


def iterate_densities(
    index: VariableIndex,
    params: Params,
    values: Mapping[str, Any],
    name: str,
    among: Iterable[int] | None = None,
) -> Iterator[tuple[Density, Ints]]:
    """Yield the density and the scopes of each template of the node `name`, of those `among`."""
    templates = index.definition.templates
    for template in templates if among is None else map(templates.__getitem__, among):
        if isinstance(template.body, Distribution) and template.scope[-1].node == name:
            frame = make_frame(template, index, params, make_reader(index, values))
            yield make_density(template, frame), index.get_scopes(template)


@np.errstate(all="ignore")
def compute_moments(
    compiled: Any,
    target: Target,
    evidence: Evidence,
    compute_joints: Callable[[Ints], list[Floats]],
) -> Floats:
    """Return the target's mean and covariance, with shape (rows, *target.shape, 1 + k, k).

    `compute_joints` returns the joint posterior of each row of an array of parent variables.
    """
    index, node, variables = compiled.variable_index, target.node, target.variables
    shape = evidence.row_count, len(variables), 1 + (node.width or 1), node.width or 1
    check_result_size(8 * prod(shape), compiled.limits)
    moments, values = np.zeros(shape), evidence.values[node.name]
    for density, scopes in iterate_densities(index, compiled.params, evidence.values, node.name):
        children = scopes[:, -1]
        instances = np.flatnonzero((children >= variables.start) & (children < variables.stop))
        joints = (
            compute_joints(scopes[instances][:, np.array(density.sizes) > 1])
            if len(instances)
            else []
        )
        for instance, child, joint in zip(instances.tolist(), children[instances].tolist(), joints):
            observed = density.select_observed(values, child - index.first_variable[node.name])
            weights = joint.reshape(*density.sizes, evidence.row_count)
            element = density.compute_moments(instance, weights, observed)
            moments[:, child - variables.start] = np.moveaxis(element, -1, 0)
    return moments.reshape(shape[0], *target.shape, *shape[2:])


def sample_continuous(
    compiled: Any, node: Node, evidence: Evidence, states: Ints, rng: Any
) -> Floats:
    """Return draws (rows, draws, *node.shape), then k, given `states` (variables, draws, rows)."""
    index, (_, draw_count, row_count) = compiled.variable_index, states.shape
    vector_axis = (node.width,) if node.width else ()
    draws = np.empty((node.element_count, draw_count, row_count, *vector_axis))
    for density, scopes in iterate_densities(index, compiled.params, evidence.values, node.name):
        cells = [states[variables] for variables in scopes.T]
        cells += [np.arange(len(scopes))[:, None, None], np.arange(row_count)]
        elements = scopes[:, -1] - index.first_variable[node.name]
        observed = density.select_observed(evidence.values[node.name], elements)[:, None]
        observed = np.broadcast_to(observed, (len(scopes), *draws.shape[1:]))
        draws[elements] = density.sample(cells, observed, rng)
    return draws.swapaxes(0, 2).reshape(row_count, draw_count, *node.shape, *vector_axis)
