"""The slice template: everything that one step of a temporal model can read, as a static model.

The template has a copy of every node at each time offset: the current step, each lag, and each
numbered step that later steps read. Offset 0 also has the static nodes. The copy of variable v at
offset i has the index `v + i * variable_count`.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pgmc_engine.definition import Definition, FactorTemplate, Ref, Steps
from pgmc_engine.factors.formulas import Instances
from pgmc_engine.factors.graph import Factor, FactorGraph
from pgmc_engine.factors.tables import Reader, list_value_refs
from pgmc_engine.factors.unroll import map_refs
from pgmc_engine.variables import VariableIndex
from pgmc_runtime.arrays import Features, Floats, Ints
from pgmc_runtime.cache import LruCache
from pgmc_runtime.errors import TooLarge
from pgmc_runtime.evidence import Evidence
from pgmc_runtime.nodes import Node

MAX_LAG, MAX_LOOKAHEAD = 2000, 64

type Rows = slice | Ints
# A time offset's index, its evidence, and a function that returns the rows to read from that.
type EvidenceSource = tuple[int, Evidence, Callable[[], Rows]]


class TimeOffset(NamedTuple):
    """A lag behind the current step or, if `lag` is None, a numbered step."""

    lag: int | None = 0
    step: int | None = None


class SliceKind(NamedTuple):
    """The factor templates that apply at a step. Static ones apply at the initial step."""

    is_initial: bool
    templates: tuple[int, ...]


class EvidencePattern(NamedTuple):
    """Which of the slice template's variables have evidence, without its values."""

    observed: frozenset[int]  # in every row
    partial: frozenset[int] = frozenset()  # in some rows
    soft: frozenset[int] = frozenset()
    continuous: frozenset[str] = frozenset()  # real and count nodes that have values


class SliceEvidence(NamedTuple):
    """The fields of `Evidence` by variable of the slice template, with a row for each slice."""

    row_count: int
    state_indices: dict[int, Ints]
    soft: dict[int, Floats]
    values: dict[str, Any]


class SliceTemplate:
    """The structure of a temporal model, which is independent of its params.

    Attributes:
        model_index, variable_index: The variables of the model, and of all its copies.
        templates: The factor templates, rewritten so that none reads a later step.
        source_indices: For each of `templates`, its index in the model's definition.
        lags: Discrete variable -> the maximum lag at which a factor reads it.
        global_latents: The (variable, numbered step or None) pairs that every later step can read.
        childless: Discrete variables that only their own CPT reads, so that a missing value can be
            looked up like a state.
        read_variables: For each time offset, the variables that a factor reads there.
        empty_in, empty_out: One-state variables that stand for an empty separator.
    """

    def __init__(self, index: VariableIndex) -> None:
        self.model_index, self.variable_count, nodes = index, index.count, index.definition.nodes
        pairs = list(_remove_lookahead(index.definition.templates))
        self.source_indices = [source for source, _ in pairs]
        self.templates = templates = [template for _, template in pairs]
        refs = [ref for template in templates for ref in _list_refs(template)]
        self.max_lag = max((ref.lag or 0 for ref in refs), default=0)
        if self.max_lag > MAX_LAG:
            raise TooLarge(f"a factor has a lag of {self.max_lag:,}; the maximum is {MAX_LAG:,}")
        numbered = sorted({TimeOffset(None, ref.step) for ref in refs if ref.step is not None})
        self.offsets = [*map(TimeOffset, range(self.max_lag + 1)), *numbered]
        self._offset_indices = {offset: i for i, offset in enumerate(self.offsets)}
        copies = tuple(
            node._replace(name=_name_copy(node.name, i), is_temporal=False)
            for i in range(len(self.offsets))
            for node in nodes
        )
        static = tuple(map_refs(t, self._rename_ref)._replace(steps=None) for t in templates)
        self.variable_index = VariableIndex(Definition(copies, (), static))
        self.graph = FactorGraph(self.variable_index)
        self.sizes = self.graph.sizes
        self.empty_in, self.empty_out = len(self.sizes), len(self.sizes) + 1
        self.sizes += [1, 1]
        self.factors: list[list[Factor]] = [[] for _ in templates]
        for factor in self.graph.factors:
            if factor.template is not None:
                self.factors[factor.template].append(factor)
        self.temporal = frozenset(self.list_variables(n for n in nodes if n.is_temporal))
        self.discrete = self.list_variables(n for n in nodes if n.size > 1 and not n.is_input)
        self.continuous_nodes = [n for n in nodes if n.kind != "discrete" and not n.is_input]
        refs = [ref for t in templates if list_value_refs(t) for ref in _list_refs(t)]
        self._read_nodes = {self._rename_ref(ref).node for ref in refs}
        self._classify_variables()
        self._find_slice_kinds()
        self.steps: LruCache[Any] = LruCache(512)
        self.programs: LruCache[Any] = LruCache(256)

    def list_variables(self, nodes: Iterable[Node]) -> list[int]:
        """Return the variables of these nodes at offset 0."""
        return [v for node in nodes for v in self.model_index.find_variables(node.name)[1]]

    def list_copies(self, variables: Iterable[int]) -> list[int]:
        """Return these variables at every time offset."""
        stop, count = self.variable_index.count, self.variable_count
        return [copy for variable in variables for copy in range(variable, stop, count)]

    def _rename_ref(self, ref: Ref) -> Ref:
        offset = TimeOffset(ref.lag or 0) if ref.step is None else TimeOffset(None, ref.step)
        return Ref(_name_copy(ref.node, self._offset_indices[offset]), ref.indices)

    def adapt_reader(self, template: int, read: Reader) -> Reader:
        """Return a reader of slice values that takes the model's own references of a template."""
        source = self.model_index.definition.templates[self.source_indices[template]]
        pairs = list(zip(_list_refs(source), _list_refs(self.templates[template])))

        def read_source(ref: Ref, instances: Instances) -> Any:
            rewritten = next(b for a, b in pairs if (a.node, *a[2:]) == (ref.node, *ref[2:]))
            return read(self._rename_ref(rewritten._replace(indices=ref.indices)), instances)

        return read_source

    def _classify_variables(self) -> None:
        discrete, children, parents = set(self.discrete), set[int](), set[int]()
        latents: set[tuple[int, int | None]] = set()
        self.lags: dict[int, int] = {}
        self.read_variables: list[set[int]] = [set() for _ in self.offsets]
        for index, (template, factors) in enumerate(zip(self.templates, self.factors)):
            is_later = template.steps is not None and template.steps.last != 0
            for factor in factors:
                is_table = factor.link is None and index not in self.graph.computed
                for copy in (v for v in factor.scope if v < self.variable_index.count):
                    offset, variable = divmod(copy, self.variable_count)
                    self.read_variables[offset].add(variable)
                    (children if is_table and copy == factor.child else parents).add(variable)
                    lag, step = self.offsets[offset]
                    is_global = step is not None or (is_later and variable not in self.temporal)
                    if variable in discrete and lag:
                        self.lags[variable] = max(self.lags.get(variable, 0), lag)
                    elif variable in discrete and is_global:
                        latents.add((variable, step))
        self.childless = discrete & children - parents - {variable for variable, _ in latents}
        self.global_latents = sorted(latents, key=lambda latent: (latent[1] or 0, latent[0]))

    def _find_slice_kinds(self) -> None:
        """Split the time axis wherever the set of applicable templates can change."""
        steps = {0, 1}
        for first, last, skip in filter(None, (template.steps for template in self.templates)):
            steps |= {first, *skip, *(step + 1 for step in skip), 0 if last is None else last + 1}
        self._starts = starts = sorted(steps)
        applicable: list[list[int]] = [[] for _ in starts]
        for index, template in enumerate(self.templates):
            first, last, skip = template.steps or Steps(0, 0)
            stop, skipped = len(starts) if last is None else bisect_right(starts, last), set(skip)
            for i in range(bisect_right(starts, first) - 1, stop):
                applicable[i] += [index] * (starts[i] not in skipped)
        self.kinds = [SliceKind(i == 0, tuple(indices)) for i, indices in enumerate(applicable)]

    def get_kind(self, step: int) -> tuple[SliceKind, float]:
        """Return the slice kind of `step`, and the first step of the next kind (or infinity)."""
        i = bisect_right(self._starts, step)
        return self.kinds[i - 1], self._starts[i] if i < len(self._starts) else np.inf

    def get_separators(self, observed: frozenset[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the axes of a step's incoming message and of its outgoing message."""
        count, lags = self.variable_count, sorted(self.lags.items())
        copies = [variable + lag * count for variable, max_lag in lags for lag in range(max_lag)]
        incoming = tuple(v + count for v in copies if v + count not in observed)
        outgoing = tuple(v for v in copies if v not in observed)
        return incoming or (self.empty_in,), outgoing or (self.empty_out,)

    def find_pattern(self, steps: Evidence, static: Evidence) -> EvidencePattern:
        """Return the pattern of all steps of sequences whose global latents have been assigned."""
        observed, partial = self.list_numbered_latents(), []
        for evidence in (steps, static):
            has_missing = evidence.state_indices.min(axis=1, initial=0) < 0
            partial += evidence.variables[has_missing].tolist()
            complete = evidence.variables[~has_missing].tolist()
            observed += self.list_copies(complete) if evidence is steps else complete
        return self.make_pattern(observed, partial, steps, static)

    def list_numbered_latents(self) -> list[int]:
        """Return the copies of the global latents that are numbered steps."""
        offsets, count = self._offset_indices, self.variable_count
        latents = self.global_latents
        return [v + count * offsets[TimeOffset(None, t)] for v, t in latents if t is not None]

    def make_pattern(self, observed: Any, partial: Any, *parts: Evidence) -> EvidencePattern:
        """Return a pattern with the soft evidence and the values of `parts`."""
        names = {node.name for node in self.continuous_nodes} & {*p.values for p in parts}
        soft = frozenset([*part.soft for part in parts])
        return EvidencePattern(frozenset(observed), frozenset(partial), soft, frozenset(names))

    def gather_evidence(self, row_count: int, sources: Iterable[EvidenceSource]) -> SliceEvidence:
        """Return what the factors read from `sources`. A continuous node without values has NaN."""
        result = SliceEvidence(row_count, {}, {}, {})
        for offset, evidence, get_rows in sources:
            variables = enumerate(evidence.variables.tolist())
            read = [(i, v) for i, v in variables if not offset or v in self.read_variables[offset]]
            names = [n for n in evidence.values if _name_copy(n, offset) in self._read_nodes]
            soft = {} if offset else evidence.soft
            rows = get_rows() if read or names or soft else slice(0)
            for i, variable in read:
                copy = variable + offset * self.variable_count
                result.state_indices[copy] = _take_rows(evidence.state_indices[i], rows)
            result.soft.update({v: _take_rows(weights, rows) for v, weights in soft.items()})
            for name in names:
                result.values[_name_copy(name, offset)] = _take_rows(evidence.values[name], rows)
        for node in self.continuous_nodes:
            if node.name not in result.values:
                shape = (node.width, node.element_count) if node.width else (node.element_count,)
                result.values[node.name] = np.broadcast_to(np.nan, (*shape, row_count))
        return result


def _take_rows(value: Any, rows: Rows) -> Any:
    if isinstance(value, Features):
        return value.take(rows)
    return value[..., rows] if isinstance(rows, slice) else value.take(rows, axis=-1)


def _name_copy(name: str, offset: int) -> str:
    return f"{name}\0{offset}" if offset else name


def _list_refs(template: FactorTemplate) -> list[Ref]:
    return [*template.scope, *list_value_refs(template)]


def _remove_lookahead(templates: Iterable[FactorTemplate]) -> Iterator[tuple[int, FactorTemplate]]:
    """Yield (index, template) pairs, rewritten so that no template reads a later step.

    A template for one step reads by step number whatever the separator does not already carry.
    """
    lags: dict[str, int] = {}
    for template in templates:
        for ref in template.scope if template.steps and template.steps.last is None else ():
            lags[ref.node] = max(lags.get(ref.node, 0), ref.lag or 0)

    def delay_instance(template: FactorTemplate, step: int, new_step: int) -> FactorTemplate:
        def move_ref(ref: Ref) -> Ref:
            if ref.lag is None and ref.step is None:
                return ref
            read_step = step - (ref.lag or 0) if ref.step is None else ref.step
            if new_step - read_step <= lags.get(ref.node, 0):
                return ref._replace(lag=new_step - read_step, step=None)
            return ref._replace(lag=None, step=read_step)

        return map_refs(template, move_ref)._replace(steps=Steps(new_step, new_step))

    for index, template in enumerate(templates):
        if template.steps is None:
            yield index, template
            continue
        first, last, skip = template.steps
        latest = max((ref.step or 0 for ref in _list_refs(template)), default=0)
        if latest - first > MAX_LOOKAHEAD:
            raise TooLarge(f"{template.name} reads a step that is more than {MAX_LOOKAHEAD} ahead")
        for step in range(first, latest if last is None else last + 1):
            if step not in skip:
                yield index, delay_instance(template, step, max(step, latest))
        if last is None:
            yield index, template._replace(steps=Steps(max(first, latest), None, skip))
