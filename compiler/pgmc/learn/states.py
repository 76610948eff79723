"""Takes the states of open domains, and the vocabularies of features, from the data."""

from collections import Counter
from collections.abc import Iterator, Mapping
from decimal import Decimal
from functools import reduce
from math import isfinite
from typing import Any
from unicodedata import is_normalized

import numpy as np

from pgmc.data.counting import CategoryCounts, merge_counts
from pgmc.tabular.cells import fold_name, is_null_marker, resembles_missing
from pgmc_engine.definition import Definition
from pgmc_runtime import BadEvidence
from pgmc_runtime.errors import format_list, format_value
from pgmc_runtime.nodes import Domain, Node, State
from pgmc_runtime.states import list_spellings

_MAX_LABEL_COUNT = 100  # a larger domain is free text, in which similar spellings are normal


def list_open_nodes(definition: Definition) -> list[Node]:
    """Return the nodes with open states, and the features over which some weights are fitted."""
    fitted_axes = [param.axes[0] for param in definition.params if param.axes and not param.fixed]
    return [
        node
        for node in definition.nodes
        if node.domain
        and (node.domain.states is None or (node.kind == "features" and node.domain in fitted_axes))
    ]


def infer_domains(
    nodes: list[Node], counts: Mapping[str, Counter[Any]], min_count: int
) -> dict[str, Domain]:
    """Return the domains of `nodes` by name, from the `counts` of each node's values.

    A feature with fewer than `min_count` occurrences is dropped, as is such a state of a domain
    that has an `else` state. States are sorted, unless a categorical column orders them.

    Raises:
        BadEvidence: A node has no value, or a feature is not text.
    """
    nodes_by_domain: dict[str, list[Node]] = {}
    for node in nodes:
        assert node.domain and node.domain.name
        nodes_by_domain.setdefault(node.domain.name, []).append(node)
    domains = {}
    for name, group in nodes_by_domain.items():
        total = reduce(merge_counts, [counts[node.name] for node in group])
        assert group[0].domain
        fallback = group[0].domain.fallback
        if group[0].kind == "features":
            if invalid := [key for key in total if not isinstance(key, str)]:
                raise BadEvidence(
                    f"the features of {name} must be names, not {format_value(invalid[0])}"
                )
            states: list[Any] = sorted(key for key, count in total.items() if count >= min_count)
            # While fitting, the weights of common features then share the processor's cache.
            states.sort(key=total.__getitem__, reverse=True)
        elif not total:
            raise BadEvidence(
                f"the states of {group[0].name} are to come from the data, which has no value "
                "for it; if it is latent, write its states in the spec"
            )
        else:
            state_counts = _convert_to_states(total)
            states = (
                list(state_counts) if isinstance(total, CategoryCounts) else sorted(state_counts)
            )
            if fallback is not None:
                states = [
                    s
                    for s in states
                    if state_counts[s] >= min_count and s != fallback and str(s) != str(fallback)
                ]
                states = [*(str(s) if type(s) is bool else s for s in states), fallback]
            elif all(type(state) is bool for state in states):
                states = [False, True]
        domains[name] = Domain(tuple(states), name, fallback)
    return domains


def _convert_to_states(counts: Counter[Any]) -> Counter[State]:
    """Return counts by state: all booleans, all numbers, or else all text."""
    if all(type(value) is str and is_normalized("NFC", value) for value in counts):
        return counts
    states = {value: _convert_to_state(value) for value in counts}
    types = set(map(type, states.values()))
    merged: Counter[State] = Counter()
    for value, state in states.items():
        state = list_spellings(state)[0] if str in types else state
        merged[int(state) if type(state) is bool and len(types) > 1 else state] += counts[value]
    return merged


def _convert_to_state(value: Any) -> State:
    if isinstance(value, np.floating | Decimal):
        value = int(value) if isinstance(value, Decimal) and value % 1 == 0 else float(str(value))
    elif isinstance(value, np.generic) and value.dtype.kind in "biu":
        value = value.item()
    if not isinstance(value, int | float) or not isfinite(value):
        return list_spellings(value)[0]
    return int(value) if type(value) is float and value % 1 == 0 and abs(value) < 2**53 else value


def list_state_notes(domains: Mapping[str, Domain], definition: Definition) -> Iterator[str]:
    """Yield notes on states that may be misspellings or markers of missing values."""
    features, markers = {node.name for node in definition.nodes if node.kind == "features"}, []
    for name, domain in domains.items():
        texts = [s for s in domain.states or () if isinstance(s, str) and name not in features]
        is_free_text = domain.fallback is not None or domain.size > _MAX_LABEL_COUNT
        is_marker = is_null_marker if domain.fallback is not None else resembles_missing
        markers += [(text, name) for text in texts if is_marker(text)]
        spellings: dict[str, list[str]] = {}
        for text in () if is_free_text else texts:
            spellings.setdefault(fold_name(text).removesuffix("."), []).append(text)
        if similar := [" and ".join(map(repr, group)) for group in spellings.values() if group[1:]]:
            yield f"{name} has separate states with similar spellings: {format_list(similar, 3)}"
    for marker in dict.fromkeys(text for text, _ in markers[:10]):
        names = format_list((name for text, name in markers if text == marker), 3)
        yield f"{marker!r} is a state of {names}; if it marks a missing value, pass it to --missing"
