"""Posteriors and expected counts of a time chunk, from its alpha and beta messages."""

from collections.abc import Collection, Iterator, Mapping
from math import prod
from typing import Any

import numpy as np

from pgmc_engine.definition import CausalIndependence, Table
from pgmc_engine.factors.causal_independence import decompose
from pgmc_engine.factors.counts import ExpectedCounts
from pgmc_engine.factors.distributions import Density
from pgmc_engine.factors.tables import Reader, make_reader
from pgmc_engine.plan.passes import OutputSpec
from pgmc_engine.queries.continuous import iterate_densities
from pgmc_engine.temporal.inputs import index_assignments
from pgmc_engine.temporal.numerics import add_logs, log_sum_exp, normalize, to_float
from pgmc_engine.temporal.scan import ForwardResult
from pgmc_engine.temporal.step import Step, Term
from pgmc_engine.temporal.template import SliceEvidence, SliceTemplate
from pgmc_runtime.arrays import Floats

type CountTables = dict[tuple[int, int | None], Floats]  # by (template index, link)


def compute_posteriors(
    result: ForwardResult, beta: Any, variables: Collection[int], outputs: Mapping[int, Floats]
) -> dict[int, Floats]:
    """Return each variable's probabilities (states, rows), or its moments (1 + k, k, rows).

    Args:
        beta: The backward messages, or None for filtering.
        outputs: Arrays with a row for each step of all sequences; a result may be a view of one.
    """
    values, chunk, evidence = result.values, result.chunk, result.chunk.evidence
    step, template, log_domain = values.step, values.step.template, values.log_domain
    continuous = [v for v in variables if template.model_index.get_node(v).kind != "discrete"]
    posteriors: dict[int, Any] = {}
    carried, internal, childless = list[int](), list[int](), continuous.copy()
    for variable in (v for v in variables if v not in continuous):
        if (size := template.sizes[variable]) == 1:
            posteriors[variable] = np.ones((1, evidence.row_count))
        elif variable in chunk.pattern.observed:
            posteriors[variable] = np.arange(size)[:, None] == evidence.state_indices[variable]
        elif variable in step.outgoing:
            carried.append(variable)
        else:
            (childless if variable in step.looked_up else internal).append(variable)
    if carried:
        joint = result.alpha
        if log_domain:
            joint = normalize(joint if beta is None else joint + beta)
        elif beta is not None:
            joint = chunk.layout.smooth(joint, beta, result.get_output_view(outputs))
        joint = joint.reshape(*values.program.shape_out, -1)
        for variable in carried:
            axes = tuple(i for i, other in enumerate(step.outgoing) if other != variable)
            posteriors[variable] = joint.sum(axis=axes) if axes else joint
    if beta is None:
        beta = np.broadcast_to(np.array(1 - log_domain, result.alpha.dtype), result.alpha.shape)
    if internal:
        marginals = result.run_reverse_pass(OutputSpec(marginals=tuple(internal)), beta)
        posteriors |= {v: normalize(weights, log_domain) for v, weights in zip(internal, marginals)}
    parents = _infer_parents(result, beta, set(childless)) if childless else {}
    for variable, density, instance, observed, _ in iterate_step_densities(result, continuous):
        weights = parents.pop(variable)[1].reshape(*density.sizes, -1)
        posteriors[variable] = density.compute_moments(instance, weights, observed)
    for variable, (term, weights) in parents.items():
        table = values.factors.get_table(term.factor, False)[0].reshape(
            -1, template.sizes[variable]
        )
        probs = weights.reshape(-1, evidence.row_count).T.dot(table)
        if (states := evidence.state_indices.get(variable)) is not None:
            rows = np.flatnonzero(states >= 0)
            probs[rows] = 0
            probs[rows, states[rows]] = 1
        posteriors[variable] = probs.T
    return posteriors


def iterate_step_densities(
    result: ForwardResult, variables: Collection[int]
) -> Iterator[tuple[int, Density, int, Floats, list[int]]]:
    """Yield (variable, density, instance, observed values, scope) for continuous `variables`."""
    step, values = result.values.step, result.chunk.evidence.values
    index, params = step.template.variable_index, result.values.factors.params
    for name in dict.fromkeys(index.get_node(variable).name for variable in variables):
        for density, scopes in iterate_densities(index, params, values, name, step.kind.templates):
            for instance, scope in enumerate(scopes.tolist()):
                if (variable := scope[-1]) in variables:
                    element = variable - index.first_variable[name]
                    observed = density.select_observed(values[name], element)
                    yield variable, density, instance, observed, scope


def _infer_parents(result: ForwardResult, beta: Floats, children: set[int]) -> dict[int, Any]:
    """Return each childless variable's term, and the joint posterior of its parents."""
    step, evidence, posteriors = result.values.step, result.chunk.evidence, {}
    terms = {child: term for term in step.terms if (child := term.factor.child) in children}
    input_indices = {term: i for i, group in enumerate(step.dynamic, 1) for term in group}
    requested = tuple(sorted({input_indices[term] for term in terms.values() if term.latent}))
    beliefs = dict(zip(requested, result.run_reverse_pass(OutputSpec(beliefs=requested), beta)))
    for child in children:
        belief = np.ones(evidence.row_count)
        if (term := terms[child]).latent:
            belief = normalize(beliefs[input_indices[term]], result.values.log_domain)
        factor = term.factor._replace(scope=tuple(v for v in term.factor.scope if v != child))
        belief = _expand_belief(step, term._replace(factor=factor), evidence, belief)
        posteriors[child] = term, belief
    return posteriors


def _to_scope_order(step: Step, term: Term, array: Floats) -> Floats:
    """Reshape (latent assignments, observed assignments, n) to (*scope sizes, n)."""
    shape = [step.template.sizes[term.factor.scope[axis]] for axis in term.axis_order]
    return array.reshape(*shape, -1).transpose(*np.argsort(term.axis_order).tolist(), -1)


def _expand_belief(step: Step, term: Term, evidence: SliceEvidence, belief: Floats) -> Floats:
    """Extend a belief over the term's latent variables to its whole scope."""
    count = step.get_size(v for v in term.factor.scope if v not in term.latent)
    belief = belief.reshape(-1, 1, evidence.row_count)
    if count > 1:
        belief = belief * (np.arange(count)[:, None] == index_assignments(step, term, evidence))
    return _to_scope_order(step, term, belief)


def _compute_beliefs(result: ForwardResult, beta: Floats, weights: Floats, inputs: Any) -> Any:
    """Return the beliefs of plan inputs. A row's sums to its weight; a constant's sums the rows."""
    step, layout, is_counted = result.values.step, result.chunk.layout, weights > 0
    if result.values.log_domain:
        totals = result.normalizers + log_sum_exp(result.alpha + beta)
        seed = add_logs(beta - np.where(is_counted, totals, 0), np.log(weights))
        logs = result.run_reverse_pass(OutputSpec(beliefs=tuple(inputs), totals=True), seed)
        return {i: np.exp(to_float(belief)) for i, belief in zip(inputs, logs)}
    # An input over exactly the outgoing variables has the belief alpha * beta.
    dynamic = [i for i in inputs if i <= len(step.dynamic)]
    carried = [i for i in dynamic if step.dynamic[i - 1][0].latent == step.outgoing]
    spec = OutputSpec(beliefs=tuple(i for i in inputs if i not in carried), totals=True)
    beliefs = carried == dynamic and layout.compute_beliefs(result, beta, weights, spec)
    if not beliefs:
        joint = result.alpha * beta
        joint *= (scale := np.where(is_counted, weights / np.ones(len(joint)).dot(joint), 0.0))
        scale = np.where(is_counted, scale / result.normalizers, 0.0)
        beliefs = joint, result.run_reverse_pass(spec, beta * scale) if spec.beliefs else []
    return dict.fromkeys(carried, beliefs[0]) | dict(zip(spec.beliefs, beliefs[1]))


class CountAccumulator:
    """Sums the expected counts of time chunks. Those of computed factors keep their row axis."""

    def __init__(self, template: SliceTemplate) -> None:
        self.template = template
        self._summed: CountTables = {}
        self._by_row: list[ExpectedCounts] = []

    def add_chunk(self, result: ForwardResult, beta: Floats, sample_weight: Floats) -> None:
        """Add a chunk's counts; `sample_weight` has an entry for each sequence of its group."""
        step, layout, evidence = result.values.step, result.chunk.layout, result.chunk.evidence
        weights = np.ones(layout.row_count)
        weights = weights if (sample_weight == 1).all() else sample_weight[layout.sequence_indices]
        groups = [step.scalars, *step.dynamic, *([term] for term in step.constants)]
        groups = [[term for term in terms if term.factor.template is not None] for terms in groups]
        inputs = [i for i in range(1, len(groups)) if groups[i]]
        beliefs = _compute_beliefs(result, beta, weights, inputs) if inputs else {}
        by_row: CountTables = {}
        for i, belief in (beliefs | {0: weights}).items():
            for term in groups[i]:
                if term.kind == "computed":
                    self._add_counts(by_row, term, _expand_belief(step, term, evidence, belief))
                else:
                    self._add_counts(self._summed, term, _sum_rows(result, term, belief))
        read = make_reader(self.template.variable_index, evidence.values)
        self._by_row += self._convert_tables(by_row, read)

    def _add_counts(self, tables: CountTables, term: Term, counts: Floats) -> None:
        assert (index := term.factor.template) is not None
        key, counts = (index, term.factor.link), counts.reshape(-1, 1, counts.shape[-1])
        body = self.template.templates[index].body
        is_shared = isinstance(body, Table) and body.instance is None
        instance_count = 1 if is_shared else self.template.factors[index][-1].instance + 1
        if key not in tables and instance_count == 1:
            tables[key] = counts
            return
        if key not in tables:
            tables[key] = np.zeros((len(counts), instance_count, counts.shape[-1]))
        tables[key][:, 0 if is_shared else term.factor.instance] += counts[:, 0]

    def _convert_tables(self, tables: CountTables, read: Reader | None) -> Iterator[ExpectedCounts]:
        for (index, link), counts in tables.items():
            template = self.template.templates[index]
            sizes = [self.template.model_index.nodes[ref.node].size for ref in template.scope]
            if link is not None:
                assert isinstance(template.body, CausalIndependence)
                part = decompose(template.body, sizes[-1])[link]
                sizes = [len(part.transitions), *(sizes[i] for i in part.parents), part.size]
            source, shape = self.template.source_indices[index], (*sizes, *counts.shape[1:])
            reader = read and self.template.adapt_reader(index, read)
            yield ExpectedCounts(source, counts.reshape(shape), reader, link)

    def list_counts(self) -> list[ExpectedCounts]:
        """Return the counts of all chunks so far."""
        return [*self._convert_tables(self._summed, None), *self._by_row]


def _sum_rows(result: ForwardResult, term: Term, belief: Floats) -> Floats:
    step, belief = result.values.step, belief.reshape(-1, belief.shape[-1])
    if term.kind == "constant":
        return _to_scope_order(step, term, belief.sum(axis=-1))
    observed = [v for v in term.factor.scope if v not in term.latent]
    sizes = [step.template.sizes[v] + (v in step.looked_up) for v in observed]
    indices = index_assignments(step, term, result.chunk.evidence)
    counts = result.chunk.layout.scatter_add(indices, belief, prod(sizes))
    if term.factor.child in step.looked_up:  # a missing value has the weight 1 under any params
        counts = counts.reshape(-1, sizes[-1])[:, 1:]
    return _to_scope_order(step, term, counts)
