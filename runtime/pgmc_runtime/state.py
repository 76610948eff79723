"""What a model and all of its cases share: nodes, params, limits, and the solver for them."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from pgmc_runtime.cache import LruCache
from pgmc_runtime.dispatcher import Dispatcher
from pgmc_runtime.encoding import EvidenceEncoder
from pgmc_runtime.engine_loader import import_engine
from pgmc_runtime.errors import BadEvidence, EngineUnavailable, Unfitted, format_list
from pgmc_runtime.evidence import Evidence, Sequences, make_empty_evidence
from pgmc_runtime.labels import convert_param
from pgmc_runtime.limits import check_result_size, make_limits
from pgmc_runtime.nodes import NodeIndex
from pgmc_runtime.program import FactorTables, ModuleCode
from pgmc_runtime.program_solver import ProgramSolver
from pgmc_runtime.sequence_encoding import extend_for_query
from pgmc_runtime.solver import NO_TARGETS, Query, QueryKind, Targets, resolve_targets


class ModelState:
    """Immutable but for its caches. `like` is a state that differs only in `params` or `limit`.

    Attributes:
        declared_params: Name -> `Param`.
        params: Name -> read-only array, for each param that is not open.
        shared: What the engine keeps for all the states that are alike.
    """

    def __init__(self, index: NodeIndex, params: Any, code: ModuleCode, limit: int, like: Any):
        self.variable_index, self.code, self.limits = index, code, make_limits(limit)
        self.encoder = like.encoder if like else EvidenceEncoder(index, code.target)
        self._targets: LruCache[Targets] = like._targets if like else LruCache(1024)
        self.fast_paths: LruCache[Any] = LruCache(256)  # names -> a function that the engine adds
        self.shared: dict[str, Any] = like.shared if like else {}
        self.declared_params, nodes = {param.name: param for param in params}, index.nodes.values()
        self.params = {param.name: param.value for param in params if param.value is not None}
        for value in self.params.values():
            value.flags.writeable = False
        self.numeric_nodes = [node for node in nodes if node.is_input or node.kind != "discrete"]
        self.node_names = tuple([node.name for node in nodes if not node.is_input])
        self.input_names = tuple([node.name for node in self.numeric_nodes if node.is_input])
        self.open_nodes = [n.name for n in nodes if n.domain and n.domain.states is None]
        self.open_tables = [name for name in code.open_tables if name not in self.params]
        self.open_tables += [f"the states of {name}" for name in self.open_nodes]

    def __reduce__(self) -> tuple[Any, ...]:
        code, index = self.code, NodeIndex([*self.variable_index.nodes.values()])
        with suppress(EngineUnavailable):
            code = import_engine("pickling").make_portable(code)
        return ModelState, (index, [*self.declared_params.values()], code, self.limits[0], None)

    def require_fitted(self) -> None:
        """Raise `Unfitted` if the model has open tables or domains."""
        if names := format_list(self.open_tables, 20):
            advice = "write them in the spec, fit it to data, or pass them to with_params"
            raise Unfitted(f"the model has no values yet for {names}; {advice}")

    @cached_property
    def ready_encoder(self) -> EvidenceEncoder:
        """The encoder, once every domain is known to be closed."""
        if self.open_nodes:
            self.require_fitted()
        return self.encoder

    @cached_property
    def solver(self) -> Dispatcher:
        self.require_fitted()
        context = self.variable_index.sizes, FactorTables(self.declared_params), self.limits
        solvers = [ProgramSolver(program, *context) for program in self.code.programs]
        return Dispatcher(solvers, lambda: import_engine("dispatch").make_solver(self))

    @cached_property
    def log_z(self) -> float:
        """ln Z of a static model without inputs."""
        evidence = self.prepare(query := Query("weight", NO_TARGETS), make_empty_evidence())[0]
        return float(self.solver.solve(query, evidence).log_weight[0])

    def make_query(self, kind: QueryKind, names: Any, *method: Any) -> Query:
        """Return a query about `names`; see `resolve_targets`. `method` is a name and options."""
        if not (targets := self._targets.get(names)):
            targets = self._targets.put(names, resolve_targets(self.encoder, names))
        for target in () if kind in ("marginals", "sample") else targets.continuous:
            if not (kind == "filtered" and target.node.is_temporal):
                raise BadEvidence(f"{kind} takes discrete nodes, and {target.name} is not one")
        return Query(kind, targets, *method)

    def prepare(self, query: Query, evidence: Any) -> tuple[Any, list[BadEvidence]]:
        """Return the evidence as solvers take it, and errors for the rows that they cannot take.

        Every numeric node gets values, and a sequence of open length reaches the named steps.
        """
        errors: list[BadEvidence] = []
        nodes, complete = self.numeric_nodes, self.encoder.complete
        if type(evidence) is not Evidence:
            evidence = extend_for_query(evidence, query, self.code.directed, self.limits, errors)
            if (len(evidence.steps.values) < len(nodes) or self.input_names) and evidence.row_count:
                steps, invalid = complete(evidence.steps, [n for n in nodes if n.is_temporal])
                static, more = complete(evidence.static, [n for n in nodes if not n.is_temporal])
                errors += *map(evidence.locate_error, invalid), *more
                evidence = Sequences(steps, static, *evidence[2:])
        elif len(evidence.values) < len(nodes) or self.input_names:
            evidence, errors = complete(evidence, nodes)
        if query.kind == "sample":  # each cell is drawn as an index, and then becomes a state
            rows = evidence.row_count, getattr(evidence, "steps", evidence).row_count
            drawn = (target.node for target in query.targets.by_name.values())
            cells = sum(n.element_count * (n.width or 1) * rows[n.is_temporal] for n in drawn)
            check_result_size(9 * query.size * cells, self.limits)
        return evidence, errors

    @np.errstate(all="ignore")
    def replace_params(self, changes: Mapping[str, Any]) -> ModelState:
        """Return a state with these params replaced. Raise `BadEvidence` if they are invalid."""
        changed = [convert_param(self.declared_params, *change) for change in changes.items()]
        params = [*(self.declared_params | {param.name: param for param in changed}).values()]
        # A declared query omits tables that had no zeros when it was built.
        code = self.code._replace(programs=[p for p in self.code.programs if p.targets is None])
        state = ModelState(self.variable_index, params, code, self.limits.memory_bytes, self)
        if (weights := {p.name for p in changed if p.role == "weight"}) and not code.programs:
            import_engine("model").check_formulas(state, weights)
        for stage in code.programs[0].stages if weights and code.programs else ():
            for function in filter(callable, {factor.table for factor in stage.factors}):
                with suppress(KeyError):  # it reads evidence or an open param, so it must wait
                    function(state.params, lambda name, *_: {}[name])
        return state
