"""Lowers the right side of a `p` that names a distribution, or whose head names a state."""

from typing import Any

import numpy as np

from pgmc.semantics import causal_independence, domains, terms
from pgmc.semantics.const_eval import check_scope_size, make_frame
from pgmc.semantics.context import Context
from pgmc.semantics.errors import SemanticError
from pgmc.semantics.expressions import get_arguments
from pgmc.semantics.tables import TABLE_LITERALS
from pgmc.semantics.values import StateValue, Value, describe_value, get_axes, get_term
from pgmc.syntax import ast
from pgmc_engine.definition import Body, Formula
from pgmc_engine.factors.distributions import MultivariateNormal, Normal, Poisson
from pgmc_engine.factors.expressions import call
from pgmc_engine.factors.formulas import Term
from pgmc_engine.factors.tables import evaluate_table
from pgmc_runtime.nodes import Domain

_ONE_AGGREGATE_HINT = (
    "exactly needs no table if the parents reach it through one any, all, max, min or sum;\n"
    "where there are several, give each a node of its own"
)


def lower_distribution(context: Context, head: ast.CpdHead, node: ast.Expression) -> Body | None:
    """Return the body of `head = node`; None if `node` is a table, or a formula for its entries."""
    child, name = context.scope[-1].node, isinstance(node, ast.Call) and node.function.identifier
    kind = "real" if name == "normal" else "count" if name == "poisson" else "discrete"
    if child.kind != kind:
        form = {"real": "normal(mean, sd)", "count": "poisson(rate)"}.get(child.kind)
        hint = f"write {form}" if form else f"declare it with `: {kind}`"
        if form and isinstance(node, ast.KeyedTable | ast.Conditional):
            hint += " once; its arguments can read the parents, as in mu[a]"
        message = t"{child.name!r} is a {child.kind} node, but this value needs a {kind} node"
        raise SemanticError(message, node, hint)
    if head.state and name in ("normal", "poisson", "noisy_max", "noisy_min"):
        raise SemanticError(f"{name} gives every state, so none is named here", head.state)
    match node, name:
        case ast.Call() as node, "normal":
            return _lower_normal(context, node)
        case ast.Call() as node, "poisson":
            (rate,) = get_arguments(node, 1, "write poisson(rate)")
            return Poisson(get_term(context.lower(rate, context.to_number)))
        case ast.Call() as node, "noisy_or":
            return causal_independence.lower_noisy_or(context, node, _find_on_index(context, head))
        case ast.Call() as node, "noisy_max" | "noisy_min":
            return causal_independence.lower_noisy_extremum(context, node)
        case ast.Call() as node, "exactly":
            return _lower_exactly(context, head, get_arguments(node)[0])
        case ast.Call() as node, "bernoulli":
            return _lower_bernoulli(context, head, get_arguments(node)[0])
    return _lower_bernoulli(context, head, node) if head.state else None


def _find_on_index(context: Context, head: ast.CpdHead) -> int:
    """Return the index of the child's state whose probability the right side gives."""
    name, domain = (child := context.scope[-1].node).name, child.domain
    if domain is None or domain.states is None:
        context.reads_open_domain = True
        return 1
    if domain.size != 2:
        message = t"this needs a node with two states, but {name!r} has {domain.size:,}"
        raise SemanticError(message, head.child, "noisy_max and tables take any number")
    if head.state is None and not domains.is_binary(domain):
        hint = t"name it: p({name} == {domains.format_literal(domain.states[0])} | ...)"
        message = t"which state of {name!r} is meant, of {domains.format_domain(domain)}?"
        raise SemanticError(message, head.child, hint)
    state = domains.parse_state(head.state.text, head.state) if head.state else 1
    if (index := context.matcher.find_index(state, domain)) < 0:
        suggestion = domains.suggest_state(state, domain)
        raise SemanticError(t"{state!r} is not a state of {name}", head.state, suggestion)
    return index


def _lower_bernoulli(context: Context, head: ast.CpdHead, node: ast.Expression) -> Formula:
    is_on = call("==", context.child_state, _find_on_index(context, head))
    if isinstance(node, TABLE_LITERALS):
        hint = t"a table has a row over all states: p({context.scope[-1].node.name} | ...) = ..."
        raise SemanticError("this must be one probability", node, hint)
    on = context.lower(node, lambda value: context.require_parent_term(context.to_number(value)))
    return Formula(call("if", is_on, terms.to_entry(on), terms.to_entry(terms.fold_complement(on))))


def _lower_normal(context: Context, node: ast.Call) -> Normal | MultivariateNormal:
    def lower_parameter(argument: ast.Expression, name: str, shape: tuple[int, ...]) -> Term:
        actual = domains.get_shape(get_axes(value := context.lower(argument, context.to_numeric)))
        if actual != shape and (actual or name != "mean") and not context.reads_open_domain:
            expected = f"have the shape {list(shape)}" if shape else "be one number"
            message = f"the {name} must {expected}, but it is {describe_value(value)}"
            raise SemanticError(message, argument)
        return get_term(value)

    hint = "write normal(mean, sd), or for real[k], normal(mean, covariance)"
    (mean, scale), width = get_arguments(node, 2, hint), context.scope[-1].node.width
    mean_term = lower_parameter(mean, "mean", (width,) if width else ())
    if width:
        return MultivariateNormal(mean_term, lower_parameter(scale, "covariance", (width, width)))
    return Normal(mean_term, lower_parameter(scale, "standard deviation", ()))


def _lower_exactly(context: Context, head: ast.CpdHead, node: ast.Expression) -> Body:
    domain = (child := context.scope[-1].node).domain or Domain(None)
    value: Value = context.lower(node, context.to_boolean if head.state else context.read_element)
    if head.state:
        on = _find_on_index(context, head)
        value = StateValue(terms.fold_operation("if", context.to_number(value), on, 1 - on), domain)
    elif isinstance(value, str):
        value = StateValue(0, Domain((value,)))
    term = value[0] if isinstance(value, StateValue) else context.lower(node, context.to_number)
    context.require_parent_term(term)
    context.reads_open_domain |= domain.states is None
    if context.reads_open_domain:
        return Formula(0)

    def find_outcome(number: float, is_required: bool) -> int:
        """Return the child's state index for a value of `term`, or -1 unless `is_required`."""
        state: Any = terms.narrow_number(number)
        state = domains.get_state(value.domain, number) if isinstance(value, StateValue) else state
        if (index := context.matcher.find_index(state, domain)) < 0 and is_required:
            message = t"this can be {state!r}, which is not a state of {child.name}"
            raise SemanticError(message, node, domains.suggest_state(state, domain))
        return index

    if body := causal_independence.decompose_aggregate(context, term, find_outcome):
        return body
    check_scope_size(context, _ONE_AGGREGATE_HINT)
    if (frame := make_frame(context, term)) is not None:
        for number in np.unique(evaluate_table(term, frame)).tolist():
            find_outcome(number, True)
    child_value = StateValue(context.child_state, domain)
    return Formula(context.to_number(context.compare_equal(value, child_value)))
