"""A model's state together with its factor templates, as the engine's solvers need it."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from pgmc_engine.definition import Definition
from pgmc_engine.factors.log_domain import move_to_log_domain
from pgmc_engine.factors.tables import check_template, list_input_refs, list_param_names
from pgmc_engine.queries.engine import Engine
from pgmc_engine.queries.structure import Structure
from pgmc_engine.variables import VariableIndex
from pgmc_runtime.limits import DEFAULT_LIMIT
from pgmc_runtime.model import Model
from pgmc_runtime.program import ModuleCode
from pgmc_runtime.state import ModelState

TARGETS = ("numpy", "numba")


def require_target(target: str) -> None:
    """Raise `ValueError` unless `target` names a back end."""
    if target not in TARGETS:
        raise ValueError(f"the target is {' or '.join(TARGETS)}, not {target!r}")


def list_open_tables(definition: Definition) -> list[str]:
    """Return the factors without a body, and the params without values that a factor reads."""
    filled = {param.name for param in definition.params if param.value is not None}
    names = [*(list_param_names(t) if t.body else [t.name]) for t in definition.templates]
    return [name for name in dict.fromkeys(names) if name not in filled]


def make_code(definition: Definition, target: str, order: Sequence[int] = ()) -> ModuleCode:
    """Return module code that has no generated program, so that the engine answers every query."""
    describe = definition.templates.__iter__
    return ModuleCode(
        describe, definition.directed, target, (), order, list_open_tables(definition)
    )


def make_model(definition: Definition, target: str = "numpy") -> Model:
    """Return a model of `definition` without generating a module."""
    require_target(target)
    return Model(
        definition.nodes, definition.params, make_code(move_to_log_domain(definition), target)
    )


class CompiledModel(ModelState):
    """A `ModelState` with its definition. `like` is one that differs only in params or limit."""

    variable_index: VariableIndex

    def __init__(
        self,
        definition: Definition,
        limit: int = DEFAULT_LIMIT,
        target: str = "numpy",
        order: Sequence[int] = (),
        like: CompiledModel | None = None,
    ) -> None:
        index = like.variable_index if like else VariableIndex(definition)
        code = like.code if like else make_code(definition, target, order)
        super().__init__(index, definition.params, code, limit, like)
        self.definition, self.limit, self.target = definition, limit, target
        self.structure: Structure = like.structure if like else Structure(index, order)
        self.shared.setdefault("compiled", self)

    def __reduce__(self) -> tuple[Any, ...]:
        return get_compiled_model, (_Reduced(super().__reduce__()),)

    @cached_property
    def engine(self) -> Engine:
        """Exact inference, if the model is static."""
        self.require_fitted()
        return Engine(self.structure, self.params, self.limits, self.target)


class _Reduced:
    """Unpickles as the object that the `__reduce__` result `value` describes."""

    def __init__(self, value: tuple[Any, ...]) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return self._value


def get_compiled_model(state: ModelState) -> CompiledModel:
    """Return `state` with its definition. Plans are shared with states that are like it."""
    if isinstance(state, CompiledModel):
        return state
    if "compiled" not in vars(state):
        like, code = state.shared.get("compiled"), state.code
        assert code.describe_templates is not None
        templates = like.definition.templates if like else tuple(code.describe_templates())
        nodes, params = state.variable_index.nodes.values(), state.declared_params.values()
        definition = Definition(tuple(nodes), tuple(params), templates)
        compiled = CompiledModel(
            definition, state.limits.memory_bytes, code.target, code.order, like
        )
        vars(state)["compiled"] = compiled
        state.shared.setdefault("compiled", compiled)
    result: CompiledModel = vars(state)["compiled"]
    return result


def check_formulas(state: ModelState, changed: Collection[str]) -> None:
    """Raise `InvalidFactor` if the `changed` params make a formula that reads no input invalid."""
    compiled = get_compiled_model(state)
    for template in compiled.definition.templates:
        names = set(list_param_names(template))
        if (
            names & set(changed)
            and names <= compiled.params.keys()
            and not list_input_refs(template)
        ):
            check_template(template, compiled.variable_index, compiled.params)
