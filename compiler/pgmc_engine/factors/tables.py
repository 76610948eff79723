"""Evaluates a factor template's table for all of its instances and rows at once."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pgmc_engine.definition import CausalIndependence, FactorTemplate, Formula, Ref, Table
from pgmc_engine.factors.causal_independence import decompose, expand_links, multiply_links
from pgmc_engine.factors.distributions import Density, Distribution, bind_density
from pgmc_engine.factors.formulas import (
    Frame,
    Instances,
    Term,
    evaluate,
    evaluate_per_instance,
    expand_loops,
    walk_operations,
)
from pgmc_engine.factors.kernels import FactorCheck, broadcast_with
from pgmc_engine.variables import VariableIndex
from pgmc_runtime.arrays import Features, Floats

type Reader = Callable[[Ref, Instances], Any]
type Params = Mapping[str, Floats]
type Entries = tuple[Floats, bool]  # values, and whether they are logarithms


def make_reader(variable_index: VariableIndex, values: Mapping[str, Any]) -> Reader:
    """Return a function that reads inputs and continuous nodes from `Evidence.values`."""

    def read_value(ref: Ref, instances: Instances) -> Any:
        value = values[ref.node]
        if not ref.indices:
            return value
        if isinstance(value, Features):  # those of an unrolled sequence, with a row for each step
            return value.select_steps(variable_index.get_element_indices(ref, instances))  # type: ignore[attr-defined]
        if type(index := ref.indices[0]) is int and len(ref.indices) == instances[0] == 1:
            return value[..., index : index + 1, :]
        last = variable_index.nodes[ref.node].element_count - 1
        return value[..., variable_index.get_element_indices(ref, instances).clip(0, last), :]

    return read_value


def list_param_names(template: FactorTemplate) -> list[str]:
    """Return the params that the template reads."""
    if isinstance(template.body, Table):
        return [template.body.param]
    return [e.args[0] for e in walk_operations(template.body) if e.op in ("param", "features")]


def list_input_refs(template: FactorTemplate) -> list[Ref]:
    """Return the inputs that the template's formula reads."""
    operations = () if isinstance(template.body, Table) else walk_operations(template.body)
    return [e.args[e.op == "features"] for e in operations if e.op in ("input", "features")]


def list_value_refs(template: FactorTemplate) -> list[Ref]:
    """Return the inputs and the continuous node whose values the template's table depends on."""
    return list_input_refs(template) + [template.scope[-1]] * isinstance(
        template.body, Distribution
    )


def make_frame(
    template: FactorTemplate, index: VariableIndex, params: Params, read: Reader | None = None
) -> Frame:
    """Return the arguments of the template's formulas."""
    instances = expand_loops(template.loops)
    sizes = tuple(index.nodes[ref.node].size for ref in template.scope)
    if not read or not list_value_refs(template):
        return Frame(instances.loops, params, sizes)
    # A formula need not be defined for the states that an input does not have in a row.
    scope = () if isinstance(template.body, CausalIndependence) else template.scope
    supplied = {k: ref for k, ref in enumerate(scope) if index.nodes[ref.node].is_input}
    return Frame(instances.loops, params, sizes, lambda ref: read(ref, instances), supplied)


@np.errstate(all="ignore")
def evaluate_table(term: Term, frame: Frame) -> Floats:
    """Return the value of `term`, with shape (*sizes, instances or 1, rows or 1)."""
    return broadcast_with(np.asarray(evaluate(term, frame), np.float64), (*frame.sizes, 1, 1))


def compute_table(
    template: FactorTemplate, index: VariableIndex, params: Params, read: Reader | None = None
) -> Entries:
    """Return the factors' entries, with shape (*scope sizes, instances or 1, rows or 1).

    Energies and densities stay in the log domain. The density of a missing value counts as 1.

    Raises:
        BadEvidence: The params or the inputs make an entry invalid.
    """
    body, is_energy = template.body, template.kind == "energy"
    if isinstance(body, Table):
        values = params[body.param][..., None, None]
        if body.instance is not None:
            count, loops = expand_loops(template.loops)
            selected = params[body.param][evaluate_per_instance(body.instance, loops, count)]
            values = np.moveaxis(selected, 0, -1)[..., None]
        return -values if is_energy else values, is_energy
    frame = make_frame(template, index, params, read)
    if isinstance(body, Formula):
        check_entries(template, values := evaluate_table(body.value, frame), body.is_log)
        return -values if is_energy and not body.is_log else values, is_energy or body.is_log
    if isinstance(body, CausalIndependence):
        return multiply_links(
            decompose(body, frame.sizes[-1]), compute_link_tables(template, frame), frame.sizes
        )
    assert frame.read is not None
    return make_density(template, frame).compute_logs(frame.read(template.scope[-1])), True


def compute_contribution_tables(template: FactorTemplate, frame: Frame) -> list[Entries]:
    """Return each cause's table, with shape (*parents, levels, instances or 1, rows or 1)."""
    assert isinstance(template.body, CausalIndependence)
    tables, check = [], _make_check(template)
    for parents, levels, term, is_log in template.body.causes:
        sizes = (*(frame.sizes[parent] for parent in parents), len(levels))
        tables.append((evaluate_table(term, frame._replace(sizes=sizes)), is_log))
        check.check_entries(template.kind, *tables[-1])
    return tables


def compute_link_tables(template: FactorTemplate, frame: Frame) -> list[Entries]:
    """Return each link's table: (previous total, *parents, total, instances or 1, rows or 1)."""
    assert isinstance(template.body, CausalIndependence)
    return expand_links(
        decompose(template.body, frame.sizes[-1]), compute_contribution_tables(template, frame)
    )


def _make_check(template: FactorTemplate) -> FactorCheck:
    return FactorCheck(template.name, bool(list_input_refs(template)))


def check_entries(template: FactorTemplate, values: Floats, is_log: bool = False) -> None:
    """Raise `InvalidFactor` for computed entries that no factor of this kind can have."""
    _make_check(template).check_entries(template.kind, values, is_log)


@np.errstate(all="ignore")
def make_density(template: FactorTemplate, frame: Frame) -> Density:
    """Evaluate and check the parameters of a continuous node's distribution."""
    assert isinstance(body := template.body, Distribution)
    evaluated = type(body)(*(evaluate(term, frame) for term in body))
    return bind_density(_make_check(template), template.scope[-1].node, frame.sizes, evaluated)


def check_template(template: FactorTemplate, index: VariableIndex, params: Params) -> None:
    """Raise `InvalidFactor` if `params` make an entry invalid. The template must read no input."""
    if isinstance(template.body, Distribution):
        make_density(template, make_frame(template, index, params))
    elif isinstance(template.body, CausalIndependence):
        compute_contribution_tables(template, make_frame(template, index, params))
    elif isinstance(template.body, Formula):
        compute_table(template, index, params)
