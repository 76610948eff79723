"""A model as immutable data: what the compiler produces and a generated module carries."""

from typing import Literal, NamedTuple

from pgmc_engine.factors.distributions import Distribution
from pgmc_engine.factors.formulas import Loop, Term
from pgmc_runtime.nodes import Node, Param


class Ref(NamedTuple):
    """The element of a node that each instance of a factor template reads."""

    node: str
    indices: tuple[Term, ...] = ()  # along the node's axes, from loop variables
    lag: int | None = None  # a temporal node is read at step t - lag ...
    step: int | None = None  # ... or always at this numbered step


class Steps(NamedTuple):
    """The steps t at which a template applies. Its latest temporal reference has lag 0."""

    first: int = 0
    last: int | None = None
    skip: tuple[int, ...] = ()  # steps at which a numbered `p` replaces this one


class Table(NamedTuple):
    """A param with an axis for each scope entry, after one for `instance` if that is set."""

    param: str
    instance: Term | None = None  # `each`: the index of the table that an instance uses


class Formula(NamedTuple):
    """A factor's entry (a probability, psi or energy) as a formula of its scope's states.

    If `is_log`, `value` gives the logarithm of a probability or psi, which keeps entries such as
    sigmoid(-750) from underflowing to zero.
    """

    value: Term
    is_log: bool = False


class Contribution(NamedTuple):
    """One independent cause in a `CausalIndependence` distribution."""

    parents: tuple[int, ...]  # indices into the template's scope; empty for a leak
    levels: tuple[float, ...]  # the values that it can contribute
    probability: Term  # P(level | parents), over the axes (*parents, level) of this cause alone
    is_log: bool = False  # whether `probability` gives logarithms


class CausalIndependence(NamedTuple):
    """A child determined by the max, min or sum of its causes: noisy_or, noisy_max, exactly."""

    op: Literal["max", "min", "sum"]
    causes: tuple[Contribution, ...]
    outcomes: tuple[tuple[float, int], ...]  # each reachable total, and the child's state index


type Body = Table | Formula | Distribution | CausalIndependence


class FactorTemplate(NamedTuple):
    """One table or formula, and the loops whose instances each make a factor of it."""

    name: str  # the statement's head without spaces
    kind: Literal["p", "psi", "energy"]
    scope: tuple[Ref, ...]  # of a `p`: the parents as written, then the child
    body: Body | None  # None if it cannot be stated yet: an open density, or an open domain in it
    loops: tuple[Loop, ...] = ()
    steps: Steps | None = None  # None for a static factor


class Definition(NamedTuple):
    """P(nodes | inputs) = 1/Z * the product of every instance of every template.

    No instance has a variable twice in its scope, no variable has two `p` factors, and the `p`
    factors form no cycle. Whatever the spec leaves without values is an open table here.
    """

    nodes: tuple[Node, ...]
    params: tuple[Param, ...]
    templates: tuple[FactorTemplate, ...]

    @property
    def is_temporal(self) -> bool:
        return any(node.is_temporal for node in self.nodes)

    @property
    def directed(self) -> bool:
        """Whether there are no potentials, so that Z is 1."""
        return all(template.kind == "p" for template in self.templates)
