"""Evaluates many scalar densities that have the same distribution and parents as one array."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from pgmc_engine.factors.distributions import MIN_LOG_DENSITY, Normal, compute_normal_terms
from pgmc_engine.factors.graph import Factor
from pgmc_engine.factors.tables import make_density, make_frame
from pgmc_engine.factors.values import FactorValues
from pgmc_runtime.arrays import Floats


class DensityStack:
    """The product of `factors`, whose templates are in `FactorGraph.stackable`."""

    def __init__(self, values: FactorValues, factors: Sequence[Factor]) -> None:
        index = values.graph.variable_index
        shape = [values.graph.sizes[variable] for variable in factors[0].scope]
        self._values, self._factors = values, factors
        starts, elements, parameters, count = dict[str, int](), list[int](), [], 0
        for template_index, group in groupby(factors, lambda factor: factor.template):
            children, instances = zip(*((factor.child, factor.instance) for factor in group))
            template = index.definition.templates[template_index or 0]
            density = make_density(template, make_frame(template, index, values.params))
            if (name := density.node_name) not in starts:
                starts[name], count = count, count + index.nodes[name].element_count
            elements += [starts[name] + v - index.first_variable[name] for v in children]
            arrays = (a.take(instances, -2, mode="clip") for a in (density.mean, density.scale))
            pair = [np.broadcast_to(a, (*density.sizes, len(instances), 1)) for a in arrays]
            parameters.append(np.reshape(pair, (2, *shape, -1, 1)))
        self._names, self._distribution = list(starts), density.distribution
        self._elements = None if elements == list(range(count)) else np.array(elements)
        self._mean, self._scale = np.concatenate(parameters, axis=-2)
        if isinstance(self._distribution, Normal):
            self._slope, self._peak = compute_normal_terms(self._scale)
            self._peak_total = self._peak.sum(axis=-2)

    def compute_logs(self, evidence_values: Mapping[str, Any]) -> Floats:
        """Return the log of the product, shape (*scope, rows). A missing value contributes 0.

        Raises:
            BadEvidence: A value is too far from every mean.
        """
        observed = np.concatenate([evidence_values[name] for name in self._names])
        if self._elements is not None:
            observed = observed.take(self._elements, axis=0)
        if is_normal := isinstance(self._distribution, Normal):
            squares: Floats = observed - self._mean
            squares *= self._slope
            logs: Floats = self._peak_total - np.add.reduce(np.square(squares, out=squares), -2)
            if np.minimum.reduce(logs, None) > MIN_LOG_DENSITY:  # which is false for NaN
                return logs
            logs = np.subtract(self._peak, squares, out=squares)
        else:
            logs = self._distribution.compute_log_density(observed, self._mean, self._scale)
        np.copyto(logs, 0, where=np.isnan(observed))
        if is_normal and logs.min() <= MIN_LOG_DENSITY:
            bound = self._values.bind(evidence_values)
            for factor in self._factors:
                bound.get_table(factor, True)  # raises the error, which names the node and the rows
        return np.asarray(logs.sum(axis=-2))
