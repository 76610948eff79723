"""The generated inference code that a module carries, with what the runtime needs to call it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pgmc_runtime.nodes import Param


class Factor(NamedTuple):
    """One argument of a generated elimination function.

    Attributes:
        table: A param's name; or a function of (params, read) that returns a log table, or a list
            of those, or a density and its node's values; or the size of a table of ones.
        axes: The names of its variables that have several states.
        instance: Its index along the table's instance axis, if there is one.
        link: Its index in a list of tables.
        child: The continuous variable whose density it is.
        delay: Steps from the one at which it applies to the one that eliminates it.
    """

    table: Any
    axes: tuple[str, ...]
    instance: int | None = None
    link: int | None = None
    child: int | None = None
    delay: int = 0


class Stage(NamedTuple):
    """The elimination of a static model, or of one time step."""

    eliminate: Callable[..., Any]  # (contract, message after step 0, *factors) -> the next message
    factors: Sequence[Factor]
    carry: Mapping[str, str] = {}  # an outgoing variable's name -> its name in the next step


class MarginalsPlan(NamedTuple):
    """Straight-line numpy code for the marginals of one case that has only hard evidence.

    `prepare(*tables)` returns a function that returns totals, and a posterior for each of
    `variables`, unnormalized. It takes a state index for each of `Program.given` or, in the
    program for any evidence, an indicator vector for each of `variables`.
    """

    prepare: Callable[..., Any]
    variables: Sequence[int]
    min_total: float  # a smaller total may have lost mass to underflow
    time_ns: int  # an estimate for one run
    size_bytes: int
    potentials: Sequence[int] = ()  # indices of the tables that must be scaled to at most 1


class Program(NamedTuple):
    """Generated code for any evidence or, if `targets` is set, for a declared query."""

    stages: Sequence[Stage]  # one for each of the first steps; the last one repeats
    operations: int  # multiply-adds for one row or step
    static: Mapping[str, int] = {}  # name -> variable
    temporal: Mapping[str, tuple[int, int, int | None]] = {}  # name -> variable, lag, or step
    marginals: MarginalsPlan | None = None
    can_maximize: bool = True  # False if auxiliary variables would have to be summed first
    targets: Sequence[int] | None = None
    given: Sequence[int] = ()  # the discrete variables that a declared query observes
    measured: Sequence[str] = ()  # its continuous nodes and inputs, sorted


class ModuleCode(NamedTuple):
    """Everything that a module supplies besides its nodes and params."""

    # Returns the factor templates, from which the engine makes plans; None in a minimal build.
    describe_templates: Callable[[], Any] | None
    directed: bool  # whether there are no potentials, so that Z is 1
    target: str = "numpy"
    programs: Sequence[Program] = ()  # declared queries first
    order: Sequence[int] = ()  # a good elimination order for plans that are made on demand
    open_tables: Sequence[str] = ()  # params and factors that have no values in the spec


class FactorTables:
    """Evaluates factors under one set of params. Tables that read no evidence are kept."""

    def __init__(self, params: dict[str, Param]) -> None:
        self._params, self._constants = params, dict[Any, Any]()
        self._values: dict[str, Any] = {name: param.value for name, param in params.items()}

    def compute_logs(self, factor: Factor, read: Any, computed: dict[Any, Any]) -> tuple[Any, Any]:
        """Return the log table (*factor.axes, rows or 1), and any density with its node's values.

        `read(delay, name, lag, step)` returns a node's values; `computed` keeps tables that do.
        """
        source, key, reads = factor.table, (factor.table, factor.delay), dict[Any, Any]()
        if (entry := self._constants.get(key) or computed.get(key)) is None:
            if callable(source):
                table = source(self._values, lambda *ref: reads.setdefault(ref, read(key[1], *ref)))
            else:
                value = np.ones(source) if isinstance(source, int) else self._values[source]
                is_energy = source in self._params and self._params[source].role == "energy"
                table = (-value if is_energy else np.log(value))[..., None, None]
                table = table if factor.instance is None else np.moveaxis(table[..., 0], 0, -2)
            is_density = isinstance(table, tuple)
            entry = (table[0].compute_logs(table[1]), table) if is_density else (table, None)
            (computed if reads else self._constants)[key] = entry
        logs = entry[0] if factor.link is None else entry[0][factor.link]
        logs = logs[..., (factor.instance or 0) * (logs.shape[-2] > 1), :]
        return logs.reshape(*[n for n in logs.shape[:-1] if n > 1], logs.shape[-1]), entry[1]
