"""Helpers that lower a spec, and compute the weight of every assignment of the result."""

import numpy as np
import pytest

from pgmc.diagnostics import Source, SpecError
from pgmc.semantics import lower_source
from pgmc_engine.factors.tables import compute_table, make_reader
from pgmc_engine.factors.unroll import unroll
from pgmc_engine.variables import VariableIndex


def lower_text(text, const=None, base=None, states=None):
    return lower_source(Source("m.pgm", text, base), const or {}, states or {})


def lower_params(text, **options):
    return {param.name: param for param in lower_text(text, **options).definition.params}


def assert_rejected(text, match, **options):
    with pytest.raises(SpecError, match=match):
        lower_text(text, **options)


def compute_weights(text, length=None, values=None, **options):
    """Return the product of all factors, with an axis for each variable in the order declared."""
    definition = lower_text(text, **options).definition
    definition = unroll(definition, length) if length else definition
    variable_index = VariableIndex(definition)
    numbers = {param.name: param.value for param in definition.params}
    grid = np.indices(variable_index.sizes, sparse=True)
    total = np.ones(variable_index.sizes)
    for template in definition.templates:
        scopes = variable_index.get_scopes(template)
        if not len(scopes):
            continue
        entries, is_log = compute_table(
            template, variable_index, numbers, make_reader(variable_index, values or {})
        )
        entries = np.exp(entries) if is_log else entries
        for instance, scope in enumerate(scopes):
            assert len(set(scope)) == len(scope)
            table = entries[..., instance if entries.shape[-2] > 1 else 0, 0]
            total = total * table[tuple(grid[variable] for variable in scope)]
    return total


def enumerate_weights(domains, weight):
    """Return the same array from a Python function of the variables' states."""
    total = np.empty([len(domain) for domain in domains])
    for index in np.ndindex(total.shape):
        total[index] = weight(*[domain[i] for domain, i in zip(domains, index)])
    return total


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-14)
