"""A model: its nodes and params, and the queries that it answers without evidence."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Self

from pgmc_runtime.arrays import Floats
from pgmc_runtime.case import Case
from pgmc_runtime.engine_loader import import_engine
from pgmc_runtime.errors import format_list
from pgmc_runtime.evidence import make_empty_evidence, make_empty_sequence
from pgmc_runtime.limits import DEFAULT_LIMIT
from pgmc_runtime.nodes import Node, NodeIndex, Param, State
from pgmc_runtime.program import ModuleCode
from pgmc_runtime.state import ModelState


class Model(Case[float]):
    """An immutable model. It answers the same calls as a case that has no evidence."""

    def __init__(self, nodes: Sequence[Node], params: Sequence[Param], code: ModuleCode) -> None:
        if code.target == "numba":
            import_engine("backends.numba.jit")  # it says what to install
        state = ModelState(index := NodeIndex(nodes), params, code, DEFAULT_LIMIT, None)
        empty = make_empty_sequence() if index.is_temporal else make_empty_evidence()
        super().__init__(state, empty)

    @property
    def definition(self) -> Any:
        """The engine's description of the nodes, params and factors."""
        return import_engine("model").get_compiled_model(self._state).definition

    @property
    def nodes(self) -> dict[str, tuple[State, ...]]:
        """Name -> states. A real or count node has none."""
        nodes = self._state.variable_index.nodes
        return {name: tuple(nodes[name].states) for name in self._state.node_names}

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the inputs."""
        return self._state.input_names

    @property
    def params(self) -> dict[str, Floats]:
        """Name -> read-only array, for each param and table that is not open."""
        return dict(self._state.params)

    def with_params(self, params: Mapping[str, Any] | None = None, /, **named: Any) -> Self:
        """Return a model with these params or tables replaced.

        A value is an array of the param's shape. A mapping or a pandas object is aligned by label.

        Raises:
            BadEvidence: A name or a label is unknown, or a value is invalid.
        """
        return self._replace(self._state.replace_params({**(params or {}), **named}))

    def with_limit(self, limit: float) -> Self:
        """Return a model whose exact inference may use `limit` bytes."""
        if not (isinstance(limit, Real) and 0 < limit < float("inf")):
            raise ValueError(f"a limit is a positive number of bytes, not {limit!r}")
        old, params = self._state, [*self._state.declared_params.values()]
        return self._replace(ModelState(old.variable_index, params, old.code, int(limit), old))

    def __repr__(self) -> str:
        return f"<Model of {format_list(self.nodes)}>"
