"""The values of a step's plan inputs: constant tables, and those that the evidence selects."""

from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from pgmc_engine.backends.numpy.interpreter import interpret
from pgmc_engine.backends.numpy.printer import Run
from pgmc_engine.factors.distributions import Normal, compute_normal_terms
from pgmc_engine.factors.tables import list_input_refs, make_density, make_frame
from pgmc_engine.factors.values import FactorValues
from pgmc_engine.plan.ops import OpList
from pgmc_engine.temporal.numerics import EXACT, Domain, find_large_terms, round_logs, to_exact
from pgmc_engine.temporal.segments import RowLayout
from pgmc_engine.temporal.step import Step, StepProgram, Term
from pgmc_engine.temporal.template import Rows, SliceEvidence
from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.semirings import MAX_LOG_MAGNITUDE


class DynamicInput(NamedTuple):
    """A table whose last axis is the row or, with `indices`, is indexed for each row."""

    table: Floats
    indices: Ints | None = None

    def take(self, rows: Rows = slice(None)) -> Floats:
        if self.indices is None:
            return self.table[..., rows]
        return self.table.take(self.indices[rows], axis=-1, mode="clip")


class NormalEmission(NamedTuple):
    """A scalar normal density whose parameters are the same in every row."""

    node_name: str
    element: int
    coefficients: Floats  # mean, slope and peak (see `compute_normal_terms`), shape (3, states)


class StepValues:
    """A step under one set of params, in one domain.

    Linear inputs have no entry above 1. Float logs have no large positive entry, and a factor with
    a large entry is shifted by its maximum over the states that the evidence allows. Exact logs
    are not shifted. The logs of all divisors are kept apart, as a list of "log scales".
    """

    def __init__(self, step: Step, program: StepProgram, factors: FactorValues, domain: Domain):
        self.step, self.program, self.factors, self.domain = step, program, factors, domain
        self.log_domain = domain != "linear"
        self._lookups: dict[tuple[Term, bool], tuple[Floats, Floats, bool]] = {}
        self._normals: dict[Term, NormalEmission | None] = {}
        self._runs: dict[tuple[int, bool], Run] = {}
        self.matrix_form: Any = None  # cached by the numba back end
        self.constants: list[Any] = []
        self.log_scales: list[Floats] = []
        for term in step.constants:
            table, log_scale = _compute_table(factors, term, self.log_domain)
            self.log_scales += [log_scale] * bool(log_scale.any())
            table = self._prepare_logs(table, self.log_scales) if self.log_domain else table
            self.constants.append(np.ascontiguousarray(table[..., 0]))

    def bind(self, ops: OpList, one_row: bool = False) -> Run:
        """Return `ops` as a function of the message, the other dynamic inputs and any seed."""
        if self.domain == "exact":
            count, constants = len(self.step.dynamic) + 1, [x[..., None] for x in self.constants]
            return lambda *args: interpret(ops, [*args[:count], *constants, *args[count:]], EXACT)
        if (key := (id(ops), one_row)) not in self._runs:
            prepare = self.program.compile_body(ops, self.log_domain, one_row)
            self._runs[key] = prepare(*self.constants)
        return self._runs[key]

    def get_lookup(self, term: Term, log_domain: bool) -> tuple[Floats, Floats, bool]:
        """Return (table, log scale or an empty array, whether the table is an input as it is).

        The table's shape is (*latent sizes, assignments); see `index_assignments`.
        """
        if (term, log_domain) not in self._lookups:
            table, log_scale = _compute_table(self.factors, term, log_domain)
            table, child, (targets, maximize) = table[..., 0], term.factor.child, self.step.query
            if child in self.step.looked_up:
                missing = table.max(axis=-1, keepdims=True)
                if not (maximize and child in targets):
                    missing[...] = 0.0 if log_domain else 1.0
                table = np.concatenate([missing, table], axis=-1)
            table = np.ascontiguousarray(table.reshape(*table.shape[: len(term.latent)], -1))
            is_input = self.domain != "exact" and not (log_domain and _has_large_terms(table))
            table = round_logs(table) if maximize and is_input else table
            self._lookups[term, log_domain] = table, log_scale[log_scale != 0], is_input
        return self._lookups[term, log_domain]

    def get_input_table(self, terms: list[Term]) -> Floats | None:
        """Return the table that a dynamic input indexes, or None if each row is computed."""
        if len(terms) > 1 or terms[0].kind != "lookup":
            return None
        table, _, is_input = self.get_lookup(terms[0], self.log_domain)
        return table if is_input else None

    def get_normal(self, term: Term) -> NormalEmission | None:
        """Return a computed term as a `NormalEmission`, if it is one."""
        scope, child, template_index, instance, _ = term.factor
        index = self.step.template.variable_index
        if term in self._normals or template_index is None or child is None:
            return self._normals.get(term)
        template, normal = index.definition.templates[template_index], None
        is_constant = not list_input_refs(template) and len(scope) == len(term.latent)
        if is_constant and isinstance(template.body, Normal):
            frame = make_frame(template, index, self.factors.params)
            mean, scale = make_density(template, frame)[3:]
            rows, shape = [], [self.step.template.sizes[variable] for variable in scope]
            for array in (mean, *compute_normal_terms(scale)):
                row = np.broadcast_to(
                    array[..., min(instance, array.shape[-2] - 1), 0], frame.sizes
                )
                rows.append(row.reshape(shape).transpose(term.axis_order).ravel())
            name = template.scope[-1].node
            normal = NormalEmission(name, child - index.first_variable[name], np.array(rows))
        return self._normals.setdefault(term, normal)

    def _compute_logs(self, term: Term, evidence: SliceEvidence, computed: FactorValues) -> Any:
        """Return the term's logs with shape (*latent sizes, rows)."""
        step, row_count = self.step, evidence.row_count
        if term.kind == "lookup":
            indices = index_assignments(step, term, evidence)
            return DynamicInput(self.get_lookup(term, True)[0], indices).take()
        if term.kind == "indicator":
            return np.where(self._find_allowed(term.latent[0], evidence), 0.0, -np.inf)
        if row_count == 1 and term.kind == "computed" and (normal := self.get_normal(term)):
            (mean, slope, peak), values = normal.coefficients, evidence.values[normal.node_name]
            logs = peak - np.square((values[normal.element] - mean) * slope)
            if logs.min() > -MAX_LOG_MAGNITUDE:  # neither missing nor an outlier
                return logs.reshape(*(step.template.sizes[v] for v in term.latent), 1)
        if term.kind == "soft":
            logs = evidence.soft[term.factor.instance]
        else:
            logs = _compute_table(computed, term, True)[0]
        if logs.shape[-1] != row_count:
            logs = np.broadcast_to(logs, (*logs.shape[:-1], row_count))
        logs = logs.reshape(*logs.shape[: len(term.latent)], -1, row_count)
        if len(term.latent) == len(term.factor.scope):
            return logs[..., 0, :]
        return logs[..., index_assignments(step, term, evidence), np.arange(row_count)]

    def _find_allowed(self, variable: int, evidence: SliceEvidence) -> Any:
        """Return the mask, (states, rows or 1), of the states that the evidence allows."""
        states = np.arange(self.step.template.sizes[variable])[:, None]
        indices, soft = evidence.state_indices.get(variable, -1), evidence.soft.get(variable)
        allowed = (states == indices) | (indices < 0)
        return allowed if soft is None else allowed & (soft > -np.inf)

    def _prepare_logs(self, logs: Floats, log_scales: list[Floats], *masks: Any) -> Any:
        """Convert a factor's logs, (*latent sizes, rows); `masks` has a function for each axis."""
        if self.domain == "exact":
            return to_exact(logs)
        if _has_large_terms(logs):
            axes = tuple(range(logs.ndim - 1))
            for axis, find_allowed in enumerate(masks):
                others = axes[:axis] + axes[axis + 1 :]
                logs = np.where(np.expand_dims(find_allowed(), others), logs, -np.inf)
            log_scales.append(np.nan_to_num(logs.max(axis=axes), neginf=0.0))
            logs = logs - log_scales[-1]
        return round_logs(logs) if self.step.query.maximize else logs

    def compute_inputs(
        self, evidence: SliceEvidence, layout: RowLayout
    ) -> tuple[list[DynamicInput], list[Floats]]:
        """Return the dynamic inputs after the message, and the log scales, (rows or 1,) each.

        Raises:
            BadEvidence: A value is invalid for its factor; `rows` are rows of `evidence`.
        """
        step, inputs, log_scales = self.step, [], self.log_scales.copy()
        computed = self.factors.bind(evidence.values)
        log_scales += [self._compute_logs(term, evidence, computed) for term in step.scalars]

        def compute_term(term: Term) -> Any:
            masks = [partial(self._find_allowed, variable, evidence) for variable in term.latent]
            logs = self._compute_logs(term, evidence, computed)
            return self._prepare_logs(logs, log_scales, *masks)

        for terms in step.dynamic:
            first, is_single, indices, log_scale = terms[0], len(terms) == 1, None, None
            if (table := self.get_input_table(terms)) is not None:
                log_scale = self.get_lookup(first, self.log_domain)[1]
                indices = index_assignments(step, first, evidence)
            elif is_single and first.kind == "indicator" and not self.log_domain:
                table = self._find_allowed(first.latent[0], evidence).astype(float)
            elif is_single and (density := layout.compute_density(self, first, evidence)):
                table, log_scale = density
            elif self.log_domain:
                table = reduce(np.add, map(compute_term, terms))
            else:
                table, log_scale = layout.exponentiate(reduce(np.add, map(compute_term, terms)))
                if not is_single:  # where large terms have met, an underflow forces the rerun
                    table[..., log_scale < -MAX_LOG_MAGNITUDE] = 0
            inputs.append(DynamicInput(table, indices))
            log_scales += [log_scale] if log_scale is not None and len(log_scale) else []
        return inputs, log_scales


def _has_large_terms(logs: Floats) -> bool:
    return find_large_terms(logs) is not None


def _compute_table(factors: FactorValues, term: Term, log_domain: bool) -> tuple[Floats, Floats]:
    """Return the table, (*latent sizes, *observed sizes, rows or 1), and its log scale."""
    table, log_scale = factors.get_table(term.factor, log_domain)
    return table.transpose(*term.axis_order, -1), log_scale


def index_assignments(step: Step, term: Term, evidence: SliceEvidence) -> Ints:
    """Return each row's flat index into the assignments of the term's observed variables.

    A variable in `step.looked_up` has an extra first state, which stands for a missing value.
    """
    result, count = None, evidence.row_count
    for variable in (v for v in term.factor.scope if v not in term.latent):
        has_missing, states = variable in step.looked_up, evidence.state_indices.get(variable)
        indices = np.zeros(count, np.intp) if states is None else states.astype(np.intp)
        if has_missing and states is not None:
            indices += 1
        if result is not None:
            indices += result * (step.template.sizes[variable] + has_missing)
        result = indices
    return np.zeros(count, np.intp) if result is None else result
