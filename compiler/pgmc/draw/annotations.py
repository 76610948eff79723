"""What a picture shows besides the graph: observed nodes, posteriors and trails."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from pgmc.analysis.graph import ModelGraph
from pgmc.analysis.independence import DSeparationResult
from pgmc.analysis.names import format_element
from pgmc.ir import IR
from pgmc_runtime import BadEvidence, TooLarge, Unfitted, codes
from pgmc_runtime.columns import Codes, is_missing
from pgmc_runtime.encoding import EvidenceEncoder
from pgmc_runtime.errors import format_value
lazy from pgmc.emit import load, render

MAX_DRAWN_ELEMENTS = 100  # a larger array is drawn as one plate
SHADE_ONLY = ...  # evidence that marks a node as observed without giving its state


class Annotations:
    """Annotations by variable. `evidence` maps names to what `given` takes, or to `SHADE_ONLY`."""

    def __init__(self, graph: ModelGraph, evidence: Mapping[str, Any] | None = None) -> None:
        self.graph, self._evidence = graph, evidence or {}
        self.observed = np.zeros(graph.variable_count, np.bool_)
        self.soft: list[int] = []  # variables whose evidence is a likelihood or a set of states
        self.states: dict[int, object] = {}
        self.posteriors: dict[int, Sequence[float]] = {}
        self.posterior_error: str | None = None
        self.endpoints, self.blockers = set[int](), set[int]()
        self.trail_edges, self.is_trail_open = set[frozenset[int]](), False
        self.captions: list[str] = []
        self._add_evidence()

    def _add_evidence(self) -> None:
        index, values = self.graph.index, dict[str, Any]()
        for name, value in self._evidence.items():
            node, variables = self.graph.resolve_name(name)
            if is_missing(value) or node.is_input:
                continue
            if value is SHADE_ONLY or (node.kind == "discrete" and not node.states):
                self.observed[variables.start : variables.stop] = True
            elif name != node.name and len(variables) > 1:  # a temporal array at one step
                is_codes = isinstance(value, Codes)
                cells = np.asarray(value.state_indices if is_codes else value, object).ravel()
                if cells.size != len(variables):
                    raise BadEvidence(f"{name} needs {len(variables):,} values, not {cells.size:,}")
                names = map(index.get_name, variables)
                values.update(zip(names, map(codes, cells) if is_codes else cells))
            else:
                values[name] = value
        evidence = EvidenceEncoder(index, "numpy").encode_case(values).expand_soft()
        self.observed[evidence.variables] = True
        self.soft = [variable for variable in evidence.soft if not self.observed[variable]]
        for name in {index.find_variables(name)[0].name for name in values}:
            node, variables = index.find_variables(name)
            if name in evidence.values:
                rows = evidence.values[name].reshape(-1, node.element_count)
                self.observed[variables.start : variables.stop] |= ~np.isnan(rows).all(axis=0)
                if not node.width and node.element_count <= MAX_DRAWN_ELEMENTS:
                    pairs = zip(variables, rows[0].tolist())
                    self.states.update((v, f"{x:g}") for v, x in pairs if not is_missing(x))
            elif node.element_count <= MAX_DRAWN_ELEMENTS:
                start, stop = np.searchsorted(evidence.variables, [variables.start, variables.stop])
                states = (node.states[i] for i in evidence.state_indices[start:stop, 0].tolist())
                self.states.update(zip(evidence.variables[start:stop].tolist(), states))

    def list_observed(self) -> tuple[str, ...]:
        """Return the names that are observed. It raises `BadEvidence` for soft evidence."""
        get_name, names = self.graph.index.get_name, list[str]()
        if self.soft:
            name = format_value(get_name(self.soft[0]))
            raise BadEvidence(f"a trail needs hard evidence, and the evidence for {name} is soft")
        for name in self._evidence:
            _, variables = self.graph.resolve_name(name)
            offsets = np.flatnonzero(self.observed[variables.start : variables.stop])
            elements = (get_name(variables[offset]) for offset in offsets)
            names += [name] if len(offsets) == len(variables) else elements
        return tuple(names)

    def add_trails(self, result: DSeparationResult) -> None:
        """Highlight the open trail of `result`, or its blocked trails."""
        find_variables, self.is_trail_open = self.graph.find_variables, not result
        self.endpoints.update(find_variables(result.sets[0] + result.sets[1]))
        for trail in [result.trail] if result.trail else result.blocked:
            self.trail_edges.update(map(frozenset, pairwise(find_variables(trail))))
            self.blockers.update(find_variables(step.node for step in trail.steps if not step.open))

    def add_posteriors(self, ir: IR) -> None:
        """Compute exact posteriors, or record why they cannot be computed."""
        graph, nodes = self.graph, self.graph.definition.nodes
        evidence = {name: v for name, v in self._evidence.items() if v is not SHADE_ONLY}
        supplied = {graph.resolve_name(name)[0].name for name in evidence}
        missing = [name for name in self._evidence if name not in evidence]
        missing += [node.name for node in nodes if node.is_input and node.name not in supplied]
        if missing:
            self.posterior_error = f"{format_element(missing[0])} is given no value"
            return
        drawn = [n for n in nodes if n.states and n.element_count <= MAX_DRAWN_ELEMENTS]
        targets = [node for node in drawn if not node.is_input]
        try:
            model = load(render(replace(ir, queries=())), ir.name)
            case = (model.steps(graph.steps) if graph.steps else model).given(evidence)
            marginals = case.marginals(*(node.name for node in targets)) if targets else {}
        except Unfitted:
            self.posterior_error = "the model has open tables"
        except TooLarge:
            self.posterior_error = "the model is too large for exact inference"
        else:
            for node in targets:
                rows = np.reshape(marginals[node.name].probs, (-1, node.size)).tolist()
                self.posteriors.update(enumerate(rows, graph.index.first_variable[node.name]))
