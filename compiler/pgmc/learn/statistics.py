"""Turns expected counts into gradients and moments. Statistics of data shards add up."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from pgmc.learn.autodiff import GradientAccumulator
from pgmc.learn.distributions import DISTRIBUTION_RULES
from pgmc.learn.moments import Moments, impute_observations
from pgmc.learn.roles import ParamRoles
from pgmc_engine.definition import CausalIndependence, FactorTemplate, Formula, Table
from pgmc_engine.factors.causal_independence import Link, decompose
from pgmc_engine.factors.counts import ExpectedCounts
from pgmc_engine.factors.formulas import Frame, Term, evaluate_per_instance, expand_loops
from pgmc_engine.factors.tables import evaluate_table, make_density, make_frame
from pgmc_engine.factors.values import to_logs
from pgmc_engine.variables import VariableIndex
from pgmc_runtime.arrays import Features, Floats

_MAX_CHUNK_SIZE = 1 << 20  # of a temporary array of a continuous node's statistics


class Request(NamedTuple):
    """What to compute on the data, at `params`, for the params in `names`."""

    params: Mapping[str, Floats]
    kind: Literal["updates", "gradient", "curvature"]
    names: frozenset[str]
    is_pseudo: bool = False  # whether the objective is the pseudo-likelihood


class Statistics(NamedTuple):
    """The result of a `Request`.

    Attributes:
        log_likelihood: The total over the data.
        magnitude: The size of the terms that `log_likelihood` is the difference of.
        gradients: By param; with respect to the log entries of a psi table or a stochastic
            param. Where the partition function does not depend on such a table, its counts.
        moments: By template index, for a request of the kind "updates".
    """

    log_likelihood: float
    magnitude: float
    gradients: dict[str, Floats]
    moments: dict[int, Moments]

    def merge(self, other: Statistics) -> Statistics:
        """Return the statistics of both shards together."""
        gradients = _merge_into(dict(self.gradients), other.gradients, np.add)
        moments = _merge_into(dict(self.moments), other.moments, Moments.merge)
        return Statistics(self[0] + other[0], self[1] + other[1], gradients, moments)


class StatisticsCollector:
    """Accumulates the result of a request from expected counts.

    It differentiates the templates of `variable_index`, whose formulas are the log-domain ones
    that the engine evaluates, so an entry that underflows still has a gradient.
    """

    def __init__(self, roles: ParamRoles, variable_index: VariableIndex, request: Request) -> None:
        self.roles, self.variable_index, self.request = roles, variable_index, request
        self.templates = variable_index.definition.templates
        self.squared = request.kind == "curvature"
        self.gradient = GradientAccumulator(request.params, request.names, self.squared)
        self.moments: dict[int, Moments] = {}
        self._links: dict[int, list[Link]] = {}

    def add_counts(self, expected: ExpectedCounts, sign: int = 1) -> None:
        """Add the data's counts, or with `sign` -1 those of the partition function."""
        if self.roles.template_params[expected.template].isdisjoint(self.request.names):
            return
        template, counts = self.templates[expected.template], expected.counts
        is_log = isinstance(body := template.body, Formula) and body.is_log
        is_energy = template.kind == "energy" and not is_log
        sign = 1 if self.squared else -sign if is_energy else sign
        if isinstance(body, Table):
            self._add_table(template, body, sign * counts[..., 0])
            return
        frame = make_frame(template, self.variable_index, self.request.params, expected.read)
        if isinstance(body, Formula):
            entries = None if is_log or is_energy else evaluate_table(body.value, frame)
            self._add_formula(body.value, entries, frame, counts, sign)
        elif isinstance(body, CausalIndependence):
            self._add_causes(expected, body, frame, sign)
        else:
            assert frame.read is not None
            # Moments need a vector for each count; imputation and derivatives need a matrix.
            width = self.roles.nodes[(child := template.scope[-1]).node].width or 1
            if width > 1 and (self.request.kind != "updates" or np.isnan(frame.read(child)).any()):
                width *= width
            for part, weights in _split_rows(frame, counts, width):
                self._add_density(expected.template, part, weights)

    def _add_table(self, template: FactorTemplate, body: Table, counts: Floats) -> None:
        if body.instance is None:
            self.gradient.add_array(body.param, counts.sum(axis=-1))
            return
        count, loops = expand_loops(template.loops)
        tables = evaluate_per_instance(body.instance, loops, count).astype(np.intp)
        total = np.zeros(self.request.params[body.param].shape)
        np.add.at(total, tables, np.moveaxis(counts, -1, 0))
        self.gradient.add_array(body.param, total)

    def _add_formula(self, term: Term, entries: Any, frame: Frame, counts: Any, sign: int) -> None:
        """`counts` are derivatives by log entries. `entries` is None if `term` gives those logs."""
        if entries is not None:
            counts = np.where(counts == 0, 0.0, counts / (entries**2 if self.squared else entries))
        self.gradient.add_term(term, frame, counts, sign)

    def _add_density(self, index: int, frame: Frame, counts: Floats) -> None:
        assert frame.read is not None
        template = self.templates[index]
        observed, node = frame.read(template.scope[-1]), self.roles.nodes[template.scope[-1].node]
        observed = np.moveaxis(observed, 0, -1) if node.width else observed[..., None]
        data = impute_observations(observed, counts, lambda: make_density(template, frame))
        if self.request.kind == "updates":
            _merge_into(self.moments, {index: data.compute_moments()}, Moments.merge)
            return
        rules = DISTRIBUTION_RULES[type((density := make_density(template, frame)).distribution)]
        if self.squared:
            seeds = rules.compute_information(density.mean, density.scale)
        else:
            seeds = rules.compute_scores(data, density.mean, density.scale)
        terms: Any = template.body
        for term, seed in zip(terms, seeds):
            self.gradient.add_term(term, frame, np.where(data.weights == 0, 0, data.weights * seed))

    def _add_causes(self, expected: ExpectedCounts, body: Any, frame: Frame, sign: int) -> None:
        if expected.template not in self._links:
            self._links[expected.template] = decompose(body, frame.sizes[-1])
        links, causes = self._links[expected.template], {}
        for index in range(len(links)) if expected.link is None else [expected.link]:
            parents, levels, term, is_log = body.causes[index]
            cause = frame._replace(sizes=(*(frame.sizes[k] for k in parents), len(levels)))
            logs = to_logs(values := evaluate_table(term, cause), is_log).swapaxes(0, -3)
            cells: Any = np.arange(len(links[index].transitions))[:, None], links[index].transitions
            table = np.full((len(cells[0]), links[index].size, *logs.shape[1:]), -np.inf)
            np.logaddexp.at(table, cells, logs)
            # The levels that lead to the same total divide its count among them.
            shares = _exponentiate_ratio(logs, table[cells])
            causes[index] = table.swapaxes(1, -3), cells, shares, None if is_log else values, cause
        link_counts: Any = [(expected.link, expected.counts)]
        if expected.link is None:
            tables = [table for table, *_ in causes.values()]
            link_counts = _compute_link_counts(expected.counts, links, tables)
        for index, counts in link_counts:
            _, cells, shares, entries, cause = causes[index]
            by_level = (counts.swapaxes(1, -3)[cells] * shares).sum(axis=0).swapaxes(0, -3)
            self._add_formula(body.causes[index].probability, entries, cause, by_level, sign)

    def make_statistics(self, log_weight: float, log_z: float = 0.0) -> Statistics:
        """Return the accumulated statistics, with the log likelihood `log_weight - log_z`."""
        gradients = dict(self.gradient.compute_totals())
        for name in self.roles.stochastic_params & gradients.keys():
            if self.roles.params[name].role != "p":
                gradients[name] = gradients[name] * self.request.params[name] ** (1 + self.squared)
        return Statistics(log_weight - log_z, abs(log_weight) + abs(log_z), gradients, self.moments)


def _merge_into(totals: Any, added: Mapping[Any, Any], merge: Any) -> Any:
    totals |= {key: merge(totals[key], v) if key in totals else v for key, v in added.items()}
    return totals


def _split_rows(frame: Frame, counts: Floats, cell_size: int) -> Iterator[tuple[Frame, Floats]]:
    """Yield the frame and the counts in chunks of rows, if each count needs `cell_size` values."""
    read, row_count = frame.read, counts.shape[-1]
    step = max(_MAX_CHUNK_SIZE * row_count // (counts.size * cell_size), 1)

    def read_rows(ref: Any) -> Any:
        assert read is not None
        if isinstance(value := read(ref), Features):
            return value.take(rows)
        return value[..., rows] if value.shape[-1] > 1 else value

    for start in range(0, row_count, step):
        rows = slice(start, start + step)
        yield frame._replace(read=read_rows) if step < row_count else frame, counts[..., rows]


def _exponentiate_ratio(log_part: Floats, log_total: Floats) -> Floats:
    """Return part / total from their logarithms, with 0 for 0 / 0."""
    return np.exp(log_part - np.maximum(log_total, -np.finfo(float).max))


def _compute_link_counts(counts: Floats, links: list[Link], tables: list[Any]) -> Iterator[Any]:
    """Yield each link's index and counts, from the counts of the full causal-independence CPT."""
    parents, forward, posteriors = range(counts.ndim - 3), np.zeros(1), []
    for link, table in zip(links, tables):
        # Align it as (*every parent, instances, rows, previous total, total).
        absent = tuple(k for k in parents if k not in link.parents)
        order = [1 + link.parents.index(k) for k in parents if k in link.parents]
        table = np.expand_dims(table.transpose(*order, -2, -1, 0, -3), absent)
        forward = np.logaddexp.reduce(joint := forward[..., None] + table, axis=-2)
        posteriors.append(_exponentiate_ratio(joint, forward[..., None, :]))
    counts = np.moveaxis(counts, -3, -1)
    for index, link in reversed(list(enumerate(links))):
        joint = counts[..., None, :] * posteriors.pop()
        counts, axes = joint.sum(axis=-1), range(joint.ndim)
        yield index, np.einsum(joint, axes, [axes[-2], *link.parents, axes[-1], *axes[-4:-2]])
