"""A model as one directed acyclic graph, in which each potential is an observed child."""

from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np

from pgmc.analysis.names import NodeSet
from pgmc_engine.definition import Definition, FactorTemplate
from pgmc_engine.factors.formulas import expand_loops
from pgmc_engine.factors.tables import list_value_refs
from pgmc_engine.factors.unroll import unroll
from pgmc_engine.graph import find_reachable
from pgmc_engine.variables import VariableIndex
from pgmc_runtime import BadEvidence, TooLarge
from pgmc_runtime.arrays import Ints
from pgmc_runtime.errors import format_value
from pgmc_runtime.nodes import Node

MAX_VARIABLES = 20_000_000
MAX_LIST_VERTICES = 100_000  # a larger graph has compressed adjacency lists


class _CompressedAdjacency:
    """Adjacency lists in CSR form, without a Python object for each vertex."""

    def __init__(self, offsets: Ints, neighbors: Ints) -> None:
        self._offsets = array("q", offsets.astype(np.int64).tobytes())
        self._neighbors = array("q", neighbors.astype(np.int64).tobytes())

    def __getitem__(self, vertex: int) -> Sequence[int]:
        return self._neighbors[self._offsets[vertex] : self._offsets[vertex + 1]]


type Adjacency = list[list[int]] | _CompressedAdjacency


def _build_adjacency(sources: Ints, targets: Ints, vertex_count: int) -> Adjacency:
    offsets = np.concatenate([[0], np.cumsum(np.bincount(sources, minlength=vertex_count))])
    neighbors = targets[np.argsort(sources, kind="stable")]
    if vertex_count > MAX_LIST_VERTICES:
        return _CompressedAdjacency(offsets, neighbors)
    flat = neighbors.tolist()
    return [flat[start:end] for start, end in pairwise(offsets.tolist())]


def fill_reachable(
    mask: bytearray, starts: Iterable[int], edges: Adjacency, value: int
) -> bytearray:
    """Set `mask` to `value` at all that `starts` reach, stopping where it is set; return `mask`."""
    for vertex in find_reachable(starts, lambda v: () if mask[v] == value else edges[v]):
        mask[vertex] = value
    return mask


class ModelGraph:
    """The graph of a static model, or of a temporal model unrolled to `steps` steps.

    Inputs have no edges: they are roots that are always observed, so no trail passes them.

    Attributes:
        variable_count: Vertices below it are the variables of `index`; the rest are potentials.
        tails, heads: The parent and the child of each edge, shape (edge_count,).
        scopes: For each factor template, its variables without inputs, shape (instances, arity).
    """

    def __init__(
        self, definition: Definition, steps: int | None = None, extra_scope: Sequence[int] = ()
    ) -> None:
        """Build the graph, with one more potential on the variables in `extra_scope`.

        Raises:
            TooLarge: There are over `MAX_VARIABLES` variables.
        """
        self.temporal_names = [node.name for node in definition.nodes if node.is_temporal]
        self.steps, self._step_index = steps, VariableIndex(definition)
        self.definition = definition = unroll(definition, steps) if steps else definition
        self.index = index = VariableIndex(definition) if steps else self._step_index
        self.variable_count = self.vertex_count = count = index.count
        if count > MAX_VARIABLES:
            raise TooLarge(f"the graph would have {count:,} nodes; the limit is {MAX_VARIABLES:,}")
        self.scopes: list[Ints] = []
        tails, heads = [np.array(extra_scope, np.int64)], [np.full(len(extra_scope), count)]
        self.vertex_count += bool(extra_scope)
        for template in definition.templates:
            scopes = index.get_scopes(template)
            is_random = [not index.nodes[ref.node].is_input for ref in template.scope]
            self.scopes.append(scopes := scopes if all(is_random) else scopes[:, is_random])
            if template.kind == "p":
                parents, children = scopes[:, :-1], scopes[:, -1]
            else:
                parents, children = scopes, self.vertex_count + np.arange(len(scopes))
                self.vertex_count += len(scopes)
            tails.append(parents.ravel())
            heads.append(children.repeat(parents.shape[1]))
        self.tails, self.heads = np.concatenate(tails), np.concatenate(heads)

    @cached_property
    def parents(self) -> Adjacency:
        return _build_adjacency(self.heads, self.tails, self.vertex_count)

    @cached_property
    def children(self) -> Adjacency:
        return _build_adjacency(self.tails, self.heads, self.vertex_count)

    @cached_property
    def variables(self) -> Ints:
        """Every variable that is not an input."""
        nodes = self.definition.nodes
        is_random = np.repeat([not n.is_input for n in nodes], [n.element_count for n in nodes])
        return np.flatnonzero(is_random)

    def resolve_name(self, name: str) -> tuple[Node, range]:
        """Return the node and variables of `name`. `b[3]` is a whole temporal array at one step."""
        if self.steps:
            node, element, step = self._step_index.parse_name(name)
            if step is not None and element == node.name and step < self.steps:
                unrolled, variables = self.index.find_variables(element)
                return unrolled, variables[step * node.element_count :][: node.element_count]
        return self.index.find_variables(name)

    def find_variables(self, names: Iterable[str], skip_inputs: bool = False) -> list[int]:
        """Return the variables of `names`.

        Raises:
            BadEvidence: A name is unknown, or is an input and `skip_inputs` is false.
        """
        result: list[int] = []
        resolve = self.resolve_name if self.steps else self.index.find_variables
        for name in names:
            node, variables = resolve(name)
            if not node.is_input:
                result += variables
            elif not skip_inputs:
                raise BadEvidence(f"{format_value(name)} is an input, so it is always given")
        return result

    def get_names(self, variables: Iterable[int]) -> NodeSet:
        """Return the names of `variables`, in declaration order."""
        return NodeSet(map(self.index.get_name, sorted(variables)))

    def find_inputs(self, template: FactorTemplate) -> Ints:
        """Return the inputs that each instance of `template` reads, shape (instances, inputs)."""
        index, instances = self.index, expand_loops(template.loops)
        columns = [
            # An element that a formula reads in an untaken branch may lie outside its array.
            index.first_variable[ref.node]
            + index.get_element_indices(ref, instances).clip(0, node.element_count - 1)
            for ref in (*template.scope, *list_value_refs(template))
            if (node := index.nodes[ref.node]).is_input
        ]
        return np.array(columns, np.int64).reshape(len(columns), instances.instance_count).T

    def get_scope(self, vertex: int) -> Sequence[int]:
        """Return the scope of the vertex's factor: a variable's CPD, or a potential."""
        parents = self.parents[vertex]
        return [*parents, vertex] if vertex < self.variable_count else parents

    def find_blanket(self, variables: Sequence[int]) -> set[int]:
        """Return the Markov blanket: the other variables that share a factor with `variables`."""
        factors = {factor for v in variables for factor in (v, *self.children[v])}
        return {v for factor in factors for v in self.get_scope(factor)}.difference(variables)

    def find_ancestors(self, variables: Iterable[int]) -> bytearray:
        """Return a 1 for each of `variables`, each potential, and each of their ancestors."""
        return fill_reachable(bytearray(self._potential_ancestors), variables, self.parents, 1)

    @cached_property
    def _potential_ancestors(self) -> bytearray:
        # The first level is vectorised: in a Markov random field it is the whole graph.
        reached = np.arange(self.vertex_count) >= self.variable_count
        reached[self.tails[reached[self.heads]]] = True
        starts = self.tails[reached[self.heads] & ~reached[self.tails]].tolist()
        return fill_reachable(bytearray(reached.tobytes()), starts, self.parents, 1)
