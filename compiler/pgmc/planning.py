"""Elimination orders and costs at compile time, from the engine's planner."""

from contextlib import suppress
from typing import NamedTuple

from pgmc.ir import Query
from pgmc_engine.definition import CausalIndependence
from pgmc_engine.model import CompiledModel
from pgmc_engine.plan.ordering import Order, find_order
from pgmc_engine.plan.probe import has_few_factors
from pgmc_engine.plan.programs import (
    MAX_SEARCH_COST,
    check_operations,
    find_pattern_order,
    plan_pattern,
)
from pgmc_engine.plan.selection import (
    QueryPattern,
    Selection,
    make_indicator_pattern,
    select_factors,
)
from pgmc_runtime import TooLarge
lazy from pgmc_engine.temporal.conditioning import list_assignments
lazy from pgmc_engine.temporal.engine import get_template
lazy from pgmc_engine.temporal.step import StepQuery, get_program, get_step
lazy from pgmc_engine.temporal.template import EvidencePattern

_GENERAL_RUNS, _QUERY_RUNS = 4, 100  # the budget of an order search, in runs of its plan
_MAX_VARIABLES, _MAX_MEMBERS = 3000, 100_000
_CHEAP_CLIQUE = 400  # entries on average; below this, a search stops at its first order
_BYTES_PER_ENTRY = 16  # a table of floats on the way forward, and another on the way back


class Cost(NamedTuple):
    """The estimated cost of a query."""

    operations: int  # multiply-adds in the forward pass
    largest_table: int  # entries
    memory: int  # bytes, roughly


def _make_pattern(model: CompiledModel, query: Query | None) -> QueryPattern:
    """Return the pattern of a declared query or, for None, of all marginals under any evidence."""
    if query is None:
        return make_indicator_pattern(model.structure.graph)
    index = model.variable_index
    given = sorted({*index.find_variables(name)[1] for name in (*query.given, *model.input_names)})
    observed = tuple(v for v in given if index.get_node(v).states)
    measured = tuple(
        v for v in given if not (index.get_node(v).states or index.get_node(v).is_input)
    )
    targets = dict.fromkeys(model.make_query("marginals", query.targets).targets.variables)
    return QueryPattern("marginals", tuple(targets), observed, (), measured, False)


def _select_and_order(
    model: CompiledModel, query: Query | None, order: Order | None = None
) -> tuple[QueryPattern, Selection, list[int]]:
    structure, pattern = model.structure, _make_pattern(model, query)
    is_known = query and not model.open_tables
    selection = select_factors(
        structure.graph, pattern, model.engine.values.may_be_zero if is_known else lambda _: True
    )
    planned = {variable for leaf in selection.inputs for variable in leaf.scope}
    if not (
        order and order.cost < _CHEAP_CLIQUE * len(planned) and planned == set(order.variables)
    ):
        order = find_pattern_order(
            structure.graph, pattern, selection, _QUERY_RUNS if query else _GENERAL_RUNS, ()
        )
    check_operations(order.cost, model.limits)
    return pattern, selection, order.variables


def find_elimination_order(
    model: CompiledModel, query: Query | None
) -> tuple[QueryPattern, list[int], list[int]]:
    """Return the pattern, the factors and the elimination order of a declared query, or of any.

    It needs states but no param values. It raises `TooLarge` if the cost exceeds the limits.
    """
    pattern, selection, order = _select_and_order(model, query)
    return pattern, sorted(selection.factors), order


def has_general_plan(model: CompiledModel) -> bool:
    """Return whether the model's size and treewidth allow one plan for any evidence."""
    with suppress(TooLarge):
        if model.variable_index.count <= _MAX_VARIABLES and has_few_factors(
            model.variable_index, _MAX_MEMBERS
        ):
            graph, max_cost = model.structure.graph, 30 * model.limits.operations
            scopes = [factor.scope for factor in graph.factors]
            return find_order(scopes, graph.sizes, budget=0, max_cost=max_cost).cost <= max_cost
    return False


def estimate_cost(model: CompiledModel, query: Query | None, order: Order | None = None) -> Cost:
    """Return the cost of one case or time step. Raise `TooLarge` if it exceeds the limits."""
    if model.definition.is_temporal:
        return _estimate_step_cost(model, query)
    # A plan beats the graph's own order by far only where it splits a factor into a chain.
    has_causal_chain = any(
        isinstance(template.body, CausalIndependence) for template in model.definition.templates
    )
    if order and order.cost > MAX_SEARCH_COST and not has_causal_chain:
        check_operations(order.cost, model.limits)
    plan = plan_pattern(model.structure.graph, *_select_and_order(model, query, order))[0]
    entries = sum(map(plan.get_size, plan.scopes))
    return Cost(plan.operations, plan.max_size, _BYTES_PER_ENTRY * entries)


def _estimate_step_cost(model: CompiledModel, query: Query | None) -> Cost:
    """Return the cost of a late step, for all assignments of the global latents.

    Inputs are always observed. Without a query, so are the childless and the continuous nodes.
    """
    template, index = get_template(model), model.variable_index
    inputs = template.list_variables(node for node in index.nodes.values() if node.is_input)
    observed = {*template.list_copies(inputs), *template.list_numbered_latents()}
    observed |= {variable for variable, step in template.global_latents if step is None}
    names, targets = (query.given, query.targets) if query else ((), ())
    partial, continuous = set[int](), {node.name for node in template.continuous_nodes}
    for _, element, step in (given := [*map(index.parse_name, names)]):
        if step is None:
            observed.update(template.list_copies(index.find_variables(element)[1]))
        else:
            partial.update(index.find_variables(element)[1])
    observed |= set() if query else template.childless
    continuous &= {name[0].name for name in given} if query else continuous
    variables = [*index.find_variables(index.parse_name(name)[1])[1] for name in targets]
    parts = map(frozenset, (observed, partial - observed, (), continuous))
    step_query, pattern = StepQuery(frozenset(variables)), EvidencePattern._make(parts)
    signature = get_step(template, template.kinds[-1], pattern, step_query).signature
    program = get_program(template, signature, model.limit)
    latents = [v for v, _ in template.global_latents if index.get_node(v).name not in names]
    count, plan = list_assignments(template, latents).shape[1], program.plan
    size = sum(map(plan.get_size, plan.scopes)) + (count - 1) * program.row_size
    return Cost(count * program.operations, plan.max_size, _BYTES_PER_ENTRY * size)
