"""The tables of a graph's factors under one set of params, as logarithms or scaled to at most 1."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pgmc_engine.backends.numpy.backtracking import compute_cdfs
from pgmc_engine.definition import FactorTemplate
from pgmc_engine.factors.distributions import Distribution
from pgmc_engine.factors.graph import Factor, FactorGraph
from pgmc_engine.factors.tables import Params, Reader, compute_table, make_frame, make_reader
from pgmc_engine.variables import VariableIndex
from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.limits import Limits, check_memory, make_limits
from pgmc_runtime.semirings import MAX_LOG_MAGNITUDE
lazy from pgmc_engine.factors.tables import compute_link_tables

type Scaled = tuple[Floats, Any]  # values, and the logarithm of what they were divided by

_MIN_LOG_SCALE = -np.finfo(float).max / 1e9  # a sum of very many of these is still finite
_DEFAULT_LIMITS = make_limits()


def exponentiate_shifted(log_values: Floats, axes: tuple[int, ...]) -> Scaled:
    """Return (exp(log_values - log_scale), log_scale), the maximum over the leading `axes`."""
    log_scale = np.maximum.reduce(log_values, axes, initial=_MIN_LOG_SCALE)
    shifted = np.asarray(log_values - log_scale)
    return np.exp(shifted, out=shifted), log_scale


def to_linear(values: Floats, is_log: bool) -> Floats:
    """Return `values`, exponentiated if they are logarithms."""
    return np.exp(values) if is_log else values


@np.errstate(divide="ignore")
def to_logs(values: Floats, is_log: bool) -> Floats:
    """Return the logarithms of `values`, unless they are logarithms already."""
    return values if is_log else np.log(values)


def compute_log_table(
    template: FactorTemplate, index: VariableIndex, params: Params, read: Reader | None = None
) -> Floats:
    """Return `compute_table` in the log domain."""
    return to_logs(*compute_table(template, index, params, read))


@np.errstate(all="ignore")  # entries may underflow, whatever the caller has set
def _convert_table(values: Floats, is_log: bool, log_domain: bool, is_cpt: bool) -> Scaled:
    """Return a table of shape (*sizes, instances, rows) as logarithms, or scaled to at most 1."""
    if log_domain or is_cpt:
        return (to_logs if log_domain else to_linear)(values, is_log), np.zeros((1, 1))
    axes = tuple(range(values.ndim - 2))
    if is_log:
        return exponentiate_shifted(values, axes)
    scale = values.max(axis=axes)
    scale = np.where(scale > 0, scale, 1.0)
    return values / scale, np.log(scale)


class FactorValues:
    """Computes each template's table when it is first needed.

    Attributes:
        has_large_entry: For each row of the evidence `values`, or for all, whether a table that
            has been computed has a log entry above `MAX_LOG_MAGNITUDE`.
    """

    def __init__(
        self,
        graph: FactorGraph,
        params: Params,
        values: Any = None,
        limits: Limits = _DEFAULT_LIMITS,
    ) -> None:
        self.graph, self.params, self.limits = graph, params, limits
        self.has_large_entry: Any = False
        self._read = None if values is None else make_reader(graph.variable_index, values)
        self._tables: dict[tuple[int, bool], list[Scaled]] = {}
        self._evaluated: dict[int, list[tuple[Floats, bool]]] = {}
        self._cdfs: dict[tuple[int | None, int | None, int], tuple[Floats, int]] = {}
        self._has_zeros = dict[int | None, bool].fromkeys(graph.computed, True) | {None: False}
        self._log_ranges: dict[int | None, tuple[float, float]] = {None: (0, 0)}

    def bind(self, values: Mapping[str, Any]) -> FactorValues:
        """Return the factors' values under these `Evidence.values`."""
        return FactorValues(self.graph, self.params, values, self.limits)

    def _get_tables(self, factor: Factor, log_domain: bool) -> list[Scaled]:
        assert factor.template is not None
        if (key := (factor.template, log_domain)) not in self._tables:
            template = self.graph.variable_index.definition.templates[factor.template]
            is_cpt = template.kind == "p" and not isinstance(template.body, Distribution)
            tables = self._evaluate(factor)
            self._tables[key] = [_convert_table(*table, log_domain, is_cpt) for table in tables]
        return self._tables[key]

    def _evaluate(self, factor: Factor) -> list[tuple[Floats, bool]]:
        """Return (values, is_log) of the template's table, or of each link of its chain."""
        assert factor.template is not None
        if factor.template in self._evaluated:
            return self._evaluated[factor.template]
        index = self.graph.variable_index
        template = index.definition.templates[factor.template]
        if factor.link is not None:
            frame = make_frame(template, index, self.params, self._read)
            tables = compute_link_tables(template, frame)
        else:
            size = 24 * self.graph.formula_sizes.get(factor.template, 0)  # with its temporaries
            subject, budget = f"the formula of {template.name}", self.limits.preparation_bytes
            check_memory(subject, size, budget, "split it into smaller factors")
            tables = [compute_table(template, index, self.params, self._read)]
        values, is_log = tables[0]
        if self._read and is_log and template.kind != "p" and values.max() > MAX_LOG_MAGNITUDE:
            maxima = values.max(axis=tuple(range(values.ndim - 1)))
            self.has_large_entry = self.has_large_entry | (maxima > MAX_LOG_MAGNITUDE)
        return self._evaluated.setdefault(factor.template, tables)

    def get_table(self, factor: Factor, log_domain: bool) -> Scaled:
        """Return the factor's table, shape (*scope, rows or 1), and its log scale, (rows or 1,)."""
        shape = [self.graph.sizes[variable] for variable in factor.scope]
        if factor.template is None:
            return np.full((*shape, 1), 0.0 if log_domain else 1.0), np.zeros(1)
        table, scale = self._get_tables(factor, log_domain)[factor.link or 0]
        table = table[..., factor.instance if table.shape[-2] > 1 else 0, :]
        return table.reshape(*shape, -1), scale[factor.instance if len(scale) > 1 else 0]

    def get_log_tables(self, factor: Factor, instances: Ints) -> Floats:
        """Return instances that share the factor's scope, shape (*scope, instances, rows or 1)."""
        shape = [self.graph.sizes[variable] for variable in factor.scope]
        if factor.template is None:
            return np.zeros((*shape, 1, 1))
        table, _ = self._get_tables(factor, True)[factor.link or 0]
        return table.take(instances, axis=-2, mode="clip").reshape(*shape, len(instances), -1)

    def get_cdfs(self, factor: Factor) -> tuple[Floats, int]:
        """Return a CPT's CDFs, flattened from (*parents, rows, child), and that row count."""
        tables, _ = self._get_tables(factor, False)[factor.link or 0]
        key = factor.template, factor.link, factor.instance if tables.shape[-2] > 1 else 0
        if key not in self._cdfs:
            table, _ = self.get_table(factor, False)
            self._cdfs[key] = compute_cdfs(table.swapaxes(-1, -2)), table.shape[-1]
        return self._cdfs[key]

    def may_be_zero(self, factor_index: int) -> bool:
        """Return whether the factor's template can make evidence impossible."""
        factor = self.graph.factors[factor_index]
        if factor.template not in self._has_zeros:
            tables = self._get_tables(factor, True)
            self._has_zeros[factor.template] = any(np.isneginf(t).any() for t, _ in tables)
        return self._has_zeros[factor.template]

    def get_log_range(self, factor: Factor) -> tuple[float, float]:
        """Return bounds on the finite log entries of the factor's template, which reads no values.

        A table that is not given as logarithms has no large terms, and gives (0, 0).
        """
        if factor.template not in self._log_ranges:
            low = high = 0.0
            for logs in (values for values, is_log in self._evaluate(factor) if is_log):
                low, high = logs.min(initial=low, where=logs > -np.inf), logs.max(initial=high)
            self._log_ranges[factor.template] = low, high
        return self._log_ranges[factor.template]
