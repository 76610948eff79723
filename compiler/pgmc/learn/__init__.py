"""Parameter learning: fits a spec's open domains and params to data, for every kind of model."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any

from pgmc.data.cluster import is_dask, open_client
from pgmc.ir import IR
from pgmc.learn.initialization import generate_initial_params
from pgmc.learn.memory import blame_domain_sizes, check_fit_memory
from pgmc.learn.optimizer import Optimizer, Run
from pgmc.learn.problem import FitProblem
from pgmc.learn.result import Fit, summarize_run
from pgmc.learn.roles import ParamRoles
from pgmc.learn.shards import WorkerContext
from pgmc.learn.sources import LocalSource
from pgmc.learn.states import infer_domains, list_open_nodes, list_state_notes
from pgmc.learn.statistics import Request
from pgmc.learn.writing import write_fitted_values
from pgmc_runtime import BadEvidence, TooLarge
from pgmc_runtime.errors import RAISE_LIMIT, USE_APPROXIMATION, format_list, format_value
from pgmc_runtime.limits import DEFAULT_LIMIT, make_limits
from pgmc_runtime.nodes import Domain
lazy from pgmc.learn.densities import add_default_densities
lazy from pgmc.semantics import lower_source

__all__ = ["Fit", "Options", "fit"]

_MIN_REALS = {"prior": 0, "l2": 0, "tol": 0, "limit": 1}
_MIN_INTEGERS = {"min_count": 0, "restarts": 1, "max_iter": 0, "seed": 0}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `Spec.fit`."""

    prior: float = 0  # Dirichlet pseudo-count for each cell of a CPT
    l2: float = 0  # times the sum of squared weights, added to the negative log likelihood
    min_count: int = 1
    restarts: int = 1
    max_iter: int = 200
    tol: float = 1e-6  # convergence threshold on the objective's gain per observed value
    seed: int = 0
    method: str = "likelihood"  # or "pseudo"
    by: str | None = None
    ignore: Collection[str] = ()
    missing: Collection[Any] = ()
    columns: Sequence[str] | None = None
    decimal: str | None = None
    encoding: str | None = None
    target: str = "numpy"
    limit: float = DEFAULT_LIMIT  # bytes
    scheduler: Any = None  # the address of a Dask scheduler, or a client
    name: str | None = None  # the stem of the files that hold large tables
    progress: Callable[[int, int, str], None] | None = None  # (done, total, description)

    def __post_init__(self) -> None:
        for name, minimum in (_MIN_REALS | _MIN_INTEGERS).items():
            value, kind = getattr(self, name), Real if name in _MIN_REALS else Integral
            if not isinstance(value, kind) or not minimum <= float(value) < float("inf"):
                expected = f"{'a number' if kind is Real else 'an integer'} >= {minimum}"
                raise ValueError(f"{name} must be {expected}, not {format_value(value)}")
        for name, valid in (("method", ("likelihood", "pseudo")), ("target", ("numpy", "numba"))):
            if (value := getattr(self, name)) not in valid:
                raise ValueError(f"{name} must be {' or '.join(valid)}, not {format_value(value)}")

    def report_progress(self, done: int, total: int, description: str) -> None:
        if self.progress:
            self.progress(done, total, description)


def fit(ir: IR, data: Any, options: Options, make_spec: Callable[[IR], Any]) -> Fit:
    """Fit a model to data.

    Args:
        ir: The model. Its written values are the initial values.
        data: A file path, a data frame, or anything that `given_rows` accepts.
        options: The keywords of `Spec.fit`.
        make_spec: Wraps the fitted IR as `Fit.spec`.

    Raises:
        BadEvidence: The data is invalid, empty, or has probability zero under the model.
        TooLarge: The params or exact inference would exceed `options.limit`.
        Unfitted: A param has no value and cannot be learned.
    """
    paths = ir.data_paths + ((Path(data).resolve(),) if isinstance(data, str | PathLike) else ())
    with ExitStack() as stack:
        source = _open_source(ir, data, options, stack)
        ir, domains = _close_domains(ir, source, options.min_count)
        roles = ParamRoles(ir.definition)
        stack.enter_context(_advise_on_limit(roles, options.method))
        history_size = check_fit_memory(roles, make_limits(int(options.limit)))
        context = WorkerContext(roles, options.target, int(options.limit))
        summary = source.load_shards(
            context, partial(options.report_progress, description="reading")
        )
        if not summary.value_count:
            raise BadEvidence("the data has no observed value of any node")
        problem = FitProblem(roles, summary, options.prior, options.l2, history_size)
        is_pseudo = options.method == "pseudo" and bool(roles.partition_templates)
        if is_pseudo and ir.definition.is_temporal:
            raise BadEvidence('method="pseudo" needs a static model; fit a temporal one without it')
        if is_pseudo and summary.incomplete_nodes:
            names = format_list(sorted(summary.incomplete_nodes))
            raise BadEvidence(f"pseudo-likelihood needs every value, but {names} has missing ones")
        run = _run_restarts(problem, source, is_pseudo, options)
        exact = None if is_pseudo else run.statistics
        with suppress(TooLarge):
            exact = exact or source.compute_statistics(Request(run.params, "updates", frozenset()))
    values = {name: run.params[name] for name in roles.free}
    spec = make_spec(
        replace(write_fitted_values(ir, values, domains, options.name or ir.name), data_paths=paths)
    )
    result = summarize_run(spec, problem, run, exact, is_pseudo)
    result.notes[:0] = list_state_notes(domains, ir.definition)
    return result


def _open_source(ir: IR, data: Any, options: Options, stack: ExitStack) -> LocalSource:
    names = ("by", "ignore", "missing", "columns", "decimal", "encoding")
    read_options = {name: getattr(options, name) for name in names}
    if options.scheduler is None and not is_dask(data):
        return LocalSource(data, ir.definition, read_options)
    client = stack.enter_context(open_client(options.scheduler))  # reports a missing Dask
    from pgmc.learn.cluster import DaskFrameSource, DistributedSource

    source_type = DaskFrameSource if is_dask(data) else DistributedSource
    return source_type(data, ir.definition, read_options, client)


def _close_domains(ir: IR, source: LocalSource, min_count: int) -> tuple[IR, dict[str, Domain]]:
    """Return the model with states from the data and a body for every factor; and the domains."""
    if ir.source is None:
        return ir, {}
    nodes, domains = list_open_nodes(ir.definition), {}
    if nodes:
        counts = source.count_values([node.name for node in nodes])
        domains = infer_domains(nodes, counts, min_count)
    states = {name: domain.states or () for name, domain in domains.items()}
    with blame_domain_sizes(ir.definition, domains):
        ir = lower_source(ir.source, ir.const, states) if states else ir
        if any(template.body is None for template in ir.definition.templates):
            ir = lower_source(add_default_densities(ir), ir.const, states)
    return ir, domains


@contextmanager
def _advise_on_limit(roles: ParamRoles, method: str) -> Iterator[None]:
    """Replace the advice of `TooLarge` that applies to queries with that for `fit`."""
    try:
        yield
    except TooLarge as error:
        advice = [item for item in error.advice if item not in (RAISE_LIMIT, USE_APPROXIMATION)]
        if roles.partition_templates and method != "pseudo" and not roles.definition.is_temporal:
            advice.append('use method="pseudo" (--method pseudo) if no value is missing')
        raise TooLarge(error.reason, *advice, "raise the limit with limit= (--limit)") from None


def _run_restarts(
    problem: FitProblem, source: LocalSource, is_pseudo: bool, options: Options
) -> Run:
    """Return the run with the highest objective."""
    # Counting gives the same result from every start.
    is_counting = problem.summary.is_complete and not problem.roles.gradient_params
    restart_count, runs = 1 if is_counting else options.restarts, list[Run]()

    def compute(request: Request) -> Any:
        return source.compute_statistics(request._replace(is_pseudo=is_pseudo))

    def report_iteration(iteration: int) -> None:
        description = f"start {restart + 1}, " * (restart_count > 1) + f"iteration {iteration}"
        done = restart * options.max_iter + iteration
        options.report_progress(done, restart_count * options.max_iter, description)

    for restart in range(restart_count):
        first_error = None
        for params in generate_initial_params(problem, options.seed, restart):
            optimizer = Optimizer(problem, compute, options.max_iter, options.tol, report_iteration)
            try:
                runs = [*runs, optimizer.run(params)]
            except BadEvidence as error:
                first_error = first_error or error
            else:
                runs = [max(runs, key=lambda run: run.objective)]
                break
        if first_error and not runs:
            raise first_error
    return runs[0]
