"""The protocol between a `Case` and whatever answers its queries."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.encoding import EvidenceEncoder
from pgmc_runtime.errors import BadEvidence
from pgmc_runtime.nodes import Node
from pgmc_runtime.states import StateEncoder

type QueryKind = str  # weight, marginals, filtered, best, sample, joint, top or information


@dataclass(slots=True)
class Target:
    """A name in a query: a node, an element of an array, or one step of either."""

    name: str
    node: Node
    variables: range
    shape: tuple[int, ...]  # the node's, or () for an element
    step: int | None
    encoder: StateEncoder | None  # None for a continuous node
    variable_slice: slice  # within `Targets.variables`
    state_slice: slice  # within the concatenated states of those


@dataclass(slots=True, eq=False)
class Targets:
    """The resolved names of a query. It is hashed by identity, which makes it a cheap cache key."""

    names: tuple[str, ...]  # as the caller wrote them; none stand for every discrete node
    by_name: dict[str, Target]
    variables: tuple[int, ...]  # of the discrete targets, concatenated
    sizes: Ints  # their state counts
    offsets: Ints  # where the states of each begin
    continuous: tuple[Target, ...]
    min_length: int  # of a sequence that has every named step
    scalar_states: list[Any]  # each target's states if all are discrete scalars, or else empty


def resolve_targets(encoder: EvidenceEncoder, names: tuple[str, ...] | None) -> Targets:
    """Look up the names in a query. () stands for every discrete node, and None for none."""
    index, get_encoder = encoder.variable_index, encoder.get_state_encoder
    by_name, variables, end = {}, list[int](), 0
    if any(not isinstance(name, Hashable) for name in names or ()):
        raise BadEvidence("pass each node's name as an argument of its own")
    discrete = [n.name for n in index.nodes.values() if n.kind == "discrete" and not n.is_input]
    for name in dict.fromkeys(discrete if names == () else names or ()):
        node, element, step = index.parse_name(name)
        if node.is_input:
            raise BadEvidence(f"{name} is an input: it is supplied, and has no distribution")
        ids, states = index.find_variables(element)[1], node.domain and get_encoder(node)
        first, shape = len(variables), node.shape if element == node.name else ()
        variables += ids if states else ()
        spans = slice(first, len(variables)), slice(end, end := end + len(ids) * len(node.states))
        by_name[name] = Target(name, node, ids, shape, step, states, *spans)
    targets, sizes = by_name.values(), index.sizes[variables]
    continuous = tuple(target for target in targets if not target.encoder)
    length = max((target.step + 1 for target in targets if target.step is not None), default=0)
    scalars = [t.node.states for t in targets] * all(t.encoder and not t.shape for t in targets)
    offsets = np.cumsum(sizes) - sizes
    return Targets(names or (), by_name, (*variables,), sizes, offsets, continuous, length, scalars)


NO_TARGETS = Targets((), {}, (), np.zeros(0, int), np.zeros(0, int), (), 0, [])


@dataclass(slots=True)
class Query:
    """What to compute. Results are exact unless `method` is set."""

    kind: QueryKind
    targets: Targets
    method: str | None = None
    options: Any = None  # the method's keywords
    size: int = 1  # draws; the k of "top"; for "information", 1 to add every other variable
    rng: Any = None  # a numpy Generator; a dataclass would import numpy.random for that type
    is_seeded: bool = False  # whether the draws must be the same on every run
    is_hot: bool = False  # whether its pattern of evidence has recurred
    is_exact: bool = False  # whether `log_weight` must be in `ExactLogSemiring` integers


@dataclass(slots=True)
class QueryResult:
    """A solver's result. In an impossible row, the log weight is -inf and the rest is undefined.

    An array of a target has the shape (rows, *target.shape, ...), where ... is (states,) for a
    posterior, (1 + k, k) for a mean and a covariance, and nothing for a state index. Samples have
    the draw axis after the row axis.

    Attributes:
        log_weight: Shape (rows,). Only "weight", "best" and "top" need more than -inf or not.
        packed: The discrete targets of a static model in one array, (columns, rows).
        values: Name -> array, for the other targets.
        step_values: The same for targets that have a row for each step of every sequence.
        info: An object array of each row's diagnostics, from an approximate method.
        ranks: For "top", a result like that of "best" for each rank.
        labels: For "joint" and "information", the name of each axis or column of `packed`.
        has_normalizer: Whether an assignment's `log_joint` may wait for an exact ln Z.
        is_tied: For "best", whether another assignment may be as good.
        offsets: Those of the sequences, if there are `step_values`.
    """

    log_weight: Floats
    packed: Any = None
    values: Mapping[str, Any] = frozendict()
    step_values: Mapping[str, Any] = frozendict()
    info: Any = None
    ranks: Sequence[QueryResult] = ()
    labels: Sequence[str] = ()
    has_normalizer: bool = True
    is_tied: bool = False
    offsets: Any = None

    def fill_rows(self, solved: Ints, failed: Ints, evidence: Any) -> QueryResult:
        """Return all rows from the `solved` ones, with NaN, -1 or None in the `failed` ones."""

        def fill(array: Any, lengths: Any = 1) -> Any:
            rows = np.arange(evidence.row_count).repeat(lengths)
            whole = np.empty((len(rows), *array.shape[1:]), array.dtype)
            whole[np.isin(rows, solved)] = array
            whole[np.isin(rows, failed)] = {"f": np.nan, "O": None}.get(array.dtype.kind, -1)
            return whole

        result = replace(self, offsets=getattr(evidence, "offsets", None))
        result.log_weight = fill(self.log_weight)
        result.packed = None if self.packed is None else fill(self.packed.T).T
        result.values = {name: fill(array) for name, array in self.values.items()}
        result.step_values = {n: fill(a, evidence.lengths) for n, a in self.step_values.items()}
        result.info = None if self.info is None else fill(self.info)
        result.ranks = [r.fill_rows(solved, failed, evidence) for r in self.ranks]
        return result


class Solver(Protocol):
    """Exact or approximate inference under one set of params and limits."""

    def solve(self, query: Query, evidence: Any) -> QueryResult:
        """Answer `query` for each row of `Evidence`, or each sequence of `Sequences`.

        Raises:
            BadEvidence: Inputs make a factor invalid; `rows` has the rows or sequences.
            TooLarge: The result is beyond the limits.
        """


def gather_result(query: Query, log_weight: Floats, arrays: Any, offsets: Any) -> QueryResult:
    """Return a result from an array for each variable, with a row for each step if temporal."""
    values, step_values, axis = dict[str, Any](), dict[str, Any](), 1 + (query.kind == "sample")
    for name, target in query.targets.by_name.items():
        array = arrays[target.variables.start]
        if target.shape:
            array = np.stack([arrays[variable] for variable in target.variables], axis)
            array = array.reshape(*array.shape[:axis], *target.shape, *array.shape[axis + 1 :])
        if target.step is not None and offsets is not None:
            values[name] = array[offsets[:-1] + target.step]
        else:
            has_steps = target.node.is_temporal or query.kind == "filtered"
            (step_values if has_steps else values)[name] = array
    return QueryResult(log_weight, None, values, step_values, offsets=offsets)
