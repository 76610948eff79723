"""Evaluates formulas at build time, to report entries that no factor can have."""

from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from pgmc.ir import MAX_AXES
from pgmc.semantics.context import Context
from pgmc.semantics.domains import check_table_size, make_axes
from pgmc.semantics.errors import SemanticError
from pgmc.semantics.tables import ENTRY_NOUNS, IMPLICIT_TABLE_HINT
from pgmc.semantics.terms import evaluate_entries, list_free_variables, list_reads, reads_only
from pgmc_engine.definition import Body, FactorTemplate, Formula
from pgmc_engine.factors.distributions import Distribution
from pgmc_engine.factors.expressions import Expr, call
from pgmc_engine.factors.formulas import Frame, Term
from pgmc_engine.factors.log_domain import derive_log
from pgmc_engine.factors.tables import check_entries, evaluate_table, make_density
from pgmc_runtime.arrays import Floats
from pgmc_runtime.errors import InvalidFactor

_MAX_CHECKED_ENTRIES = 2**22  # a larger formula is checked when it is first used


def make_frame(context: Context, term: object, sizes: tuple[int, ...] = ()) -> Frame | None:
    """Return the arguments of `term`; None if they are not known at build time, or too many."""
    variables = list_free_variables(term)
    params: Any = {n: context.env.params[n].value for kind, n in variables if kind == "param"}
    loops = {name for kind, name in variables if kind == "loop"}
    sizes = sizes or tuple(node.size for _, node in context.scope)
    is_open = any(node.domain and node.domain.states is None for _, node in context.scope)
    has_input = any(kind == "input" for kind, _ in variables)
    if is_open or has_input or context.reads_open_domain or any(v is None for v in params.values()):
        return None
    if prod(sizes) * context.nest.count_assignments(loops) > _MAX_CHECKED_ENTRIES:
        return None
    return Frame(context.nest.expand_variables(loops).loops, params, sizes)


def check_body(context: Context, kind: Any, body: Body) -> None:
    """Raise `SemanticError` if a formula or a density is invalid with the params as written."""
    if not isinstance(body, Formula | Distribution):
        return
    check_scope_size(context, IMPLICIT_TABLE_HINT * (kind == "p"))
    if isinstance(body, Formula):
        check_formula(context, kind, body.value, [*range(len(context.scope))])
    elif (frame := make_frame(context, body)) is not None:
        try:
            make_density(FactorTemplate("", kind, (context.scope[-1].ref,), body), frame)
        except InvalidFactor as error:
            raise SemanticError(f"this gives {error.defect}") from None


def check_scope_size(context: Context, hint: str) -> None:
    """Raise `SemanticError` if a dense table over the scope is too large."""
    if len(context.scope) > MAX_AXES and any(n.is_input and not n.domain for _, n in context.scope):
        hint = "leave real inputs out of the head: a formula can read any input"
    check_table_size(make_axes([node.size for _, node in context.scope]), hint)


def check_formula(
    context: Context, kind: Any, term: Term, scope: list[int], levels: int = 0
) -> None:
    """Raise `SemanticError` if `term` has entries that are invalid, also in the log domain.

    `term` is over the elements at the indices `scope`, and then over the `levels` of a cause.
    """
    nodes, template = [context.scope[i].node for i in scope], FactorTemplate("", kind, (), None)
    sizes = (*(node.size for node in nodes), levels) if levels else ()
    if (frame := make_frame(context, term, sizes)) is None:
        return None
    with suppress(InvalidFactor):
        return check_entries(template, entries := evaluate_table(term, frame))
    is_valid = entries > -np.inf if kind == "energy" else (entries >= 0) & (entries < np.inf)
    if kind != "energy" and (log_term := derive_log(term)) is not None:
        with suppress(InvalidFactor):
            return check_entries(template, logs := evaluate_table(log_term, frame), is_log=True)
        is_valid = is_valid | (logs < np.inf)
    noun, errors = ENTRY_NOUNS[kind], ~is_valid
    if is_valid.all():
        entries, noun = entries.sum(axis=-3, keepdims=True), "a row with a sum"
        errors, nodes = np.abs(entries - 1), nodes[: len(frame.sizes) - 1]
    index = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    parts = [f"{node.name} = {node.states[i]}" for node, i in zip(nodes, index) if node.states]
    for name, values in frame.loops.items():
        if isinstance(context.bindings.get(name), Expr):
            parts.append(f"{name} = {values[index[-2]]}")
    suffix = " when " + ", ".join(parts) if parts else ""
    raise SemanticError(t"this gives {noun} of {entries[index]:.6g}{suffix}")


def compute_instance_tables(context: Context, term: Term) -> Floats | None:
    """Return the entries of `term`, with shape (instance_count, *scope sizes).

    Return None if `term` reads a param or an input, or has entries that float64 cannot hold.
    """
    if context.reads_open_domain or not reads_only(term, "loop", "state"):
        return None
    sizes, count = tuple(node.size for _, node in context.scope), context.nest.instance_count
    check_table_size(make_axes([count, *sizes]))
    context.errors.count_entries(count * prod(sizes))
    names = sorted(list_reads(term, "loop"))
    loops = dict(zip(names, context.nest.evaluate_terms([call("loop", name) for name in names])))
    if (entries := evaluate_entries(term, Frame(loops, {}, sizes))) is None:
        return None
    return np.moveaxis(np.broadcast_to(entries[..., 0], (*sizes, count)), -1, 0)
