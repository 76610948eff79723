"""A model as scalar variables and dense tables: the input of every writer."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Literal, NamedTuple

import numpy as np

from pgmc.diagnostics import SpecError
from pgmc.ir import IR, MAX_AXES, MAX_TABLE_SIZE
from pgmc_engine.definition import CausalIndependence, FactorTemplate
from pgmc_engine.factors import tables as factors
from pgmc_engine.variables import VariableIndex
from pgmc_runtime import ModelError
from pgmc_runtime.arrays import Floats
from pgmc_runtime.errors import format_list, truncate
from pgmc_runtime.nodes import State


class Variable(NamedTuple):
    """A scalar node, or an element of a node array."""

    name: str
    states: Sequence[State]


class NoisyMax(NamedTuple):
    """Each parent, and the leak, produces a state of the child; the child takes the strongest."""

    causes: tuple[Floats, ...]  # P(produced state | parent's state) for each parent
    leak: Floats
    order: tuple[int, ...]  # the child's state indices, strongest first


class Factor(NamedTuple):
    """One instance of a factor template. A dense `values` has an axis for each of `scope`."""

    kind: Literal["p", "psi", "energy"]
    scope: tuple[int, ...]
    values: Floats | NoisyMax


class UnrolledModel:
    """A static, discrete model with its arrays and loops unrolled.

    Raises:
        SpecError: The model has features that the format named `format_name` cannot represent.
    """

    def __init__(self, ir: IR, format_name: str, allow_potentials: bool = False) -> None:
        nodes, params, templates = (
            ir.definition.nodes,
            ir.definition.params,
            ir.definition.templates,
        )
        unsupported = {
            "temporal nodes": [node.name for node in nodes if node.is_temporal],
            "inputs": [node.name for node in nodes if node.is_input],
            "real or count nodes": [node.name for node in nodes if node.kind != "discrete"],
            "open domains": [node.name for node in nodes if not node.states],
            "open tables": [param.name for param in params if param.value is None]
            or [template.name for template in templates if template.body is None],
            "potentials": [t.name for t in templates if t.kind != "p" and not allow_potentials],
        }
        for feature, names in unsupported.items():
            if names:
                hint = "write a .pgm file" + " or a .uai file" * (feature == "potentials")
                message = f"{format_name} cannot represent {feature}: {format_list(names)}"
                raise SpecError.from_message(message, hint + ", or fit first" * ("open" in feature))
        self._format_name, self._templates, self._entry_count = format_name, templates, 0
        self._index = index = VariableIndex(ir.definition)
        self._params = {param.name: param.value for param in params if param.value is not None}
        self.variables = [
            Variable(index.get_name(v), index.get_node(v).states) for v in range(index.count)
        ]
        if not self.variables:
            raise SpecError.from_message(f"{format_name} cannot represent a model without nodes")

    def iter_factors(self, accept: Callable[[NoisyMax], bool] | None = None) -> Iterator[Factor]:
        """Yield every factor: as a `NoisyMax` if it is one that `accept` allows, else dense."""
        for template in self._templates:
            if not (scopes := self._index.get_scopes(template).tolist()):
                continue
            try:
                cpds = self._compute_noisy_max(template, len(scopes)) if accept else []
                is_accepted = accept and cpds and all(map(accept, cpds))
                values = cpds if is_accepted else self._compute_tables(template, len(scopes))
            except ModelError as error:
                raise SpecError.from_message(str(error)) from None
            yield from (Factor(template.kind, tuple(s), values[k]) for k, s in enumerate(scopes))

    def iter_cpts(self) -> Iterator[tuple[tuple[int, ...], Floats]]:
        """Yield each CPT's scope and its matrix of rows. The last parent varies fastest."""
        for _, scope, values in self.iter_factors():
            assert not isinstance(values, NoisyMax)
            yield scope, values.reshape(-1, values.shape[-1])

    def _compute_tables(self, template: FactorTemplate, instance_count: int) -> list[Floats]:
        shape = [self._index.nodes[ref.node].size for ref in template.scope]
        self._entry_count += instance_count * prod(shape)
        if self._entry_count > MAX_TABLE_SIZE or len(shape) > MAX_AXES:
            raise SpecError.from_message(
                f"{self._format_name} needs the full table of {truncate(template.name)}, which"
                f" exceeds the limit of {MAX_TABLE_SIZE:,} entries in total or {MAX_AXES} nodes",
                "a .pgm file keeps its structure, and so does .xdsl for noisy_or and noisy_max",
            )
        values, is_negated = factors.compute_table(template, self._index, self._params)
        return _split_instances(-values if is_negated else values, instance_count)

    def _compute_noisy_max(self, template: FactorTemplate, count: int) -> list[NoisyMax]:
        """Return a `NoisyMax` for each of `count` instances, or [] if the body is not one."""
        body = template.body
        if not isinstance(body, CausalIndependence) or body.op == "sum":
            return []
        frame = factors.make_frame(template, self._index, self._params)
        *sizes, size = frame.sizes
        state_at = dict(body.outcomes)
        order = [state_at[total] for total in sorted(state_at, reverse=body.op == "max")]
        if (
            len(set(order)) < len(order)
            or len({cause.parents for cause in body.causes}) < len(body.causes)
            or any(len(c.parents) > 1 or not state_at.keys() >= set(c.levels) for c in body.causes)
        ):
            return []
        order = [state for state in range(size) if state not in order] + order
        no_effect = np.eye(size)[order[-1]]
        tables: dict[tuple[int, ...], list[Floats]] = {(): [no_effect] * count}
        tables |= {(k,): [np.tile(no_effect, (n, 1))] * count for k, n in enumerate(sizes)}
        for cause in body.causes:
            shape = (*[sizes[k] for k in cause.parents], len(cause.levels))
            one_hot = np.eye(size)[[state_at[level] for level in cause.levels]]
            probs = factors.evaluate_table(cause.probability, frame._replace(sizes=shape))
            probs = np.exp(probs) if cause.is_log else probs
            factors.check_entries(template, probs)
            tables[cause.parents] = [table @ one_hot for table in _split_instances(probs, count)]
        return [NoisyMax(tuple(rest), leak, tuple(order)) for leak, *rest in zip(*tables.values())]


def _split_instances(values: Floats, count: int) -> list[Floats]:
    """Split an array of shape (*scope, 1 or count, 1) into `count` tables."""
    is_shared = values.shape[-2] == 1
    return [values[..., 0, 0]] * count if is_shared else list(np.moveaxis(values[..., 0], -1, 0))
