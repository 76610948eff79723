"""One run from initial params: EM if every update has a closed form, and L-BFGS otherwise.

An outlier or a large energy can make the objective so large that its rounding error exceeds the
gains from all other data. Both methods then measure progress without subtracting objectives.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
lazy from scipy.optimize import minimize

from pgmc.learn.coordinates import Coordinates
from pgmc.learn.problem import FitProblem, Params, are_close
from pgmc.learn.statistics import Request, Statistics
from pgmc_runtime.arrays import Floats
from pgmc_runtime.errors import BadEvidence, InvalidFactor, Unfitted

type StopReason = Literal["converged", "max_iter", "stalled"]
type Compute = Callable[[Request], Statistics]
type Report = Callable[[int], None]

_ROUNDING = 1e-14  # relative error of the objective
_MAX_MAGNITUDE = 1e6  # per observed value, of an objective or a curvature without outliers
_STALL_COUNT = 3  # consecutive iterations with a small gain that end a search
_MAX_DENSE_SIZE = 1000  # more weights than this are assumed to be correlated, as features are
_ROW_SUM_DEFECT = "a row that does not sum to 1"


class Run(NamedTuple):
    params: Params
    objective: float
    history: list[float]
    stopped: StopReason
    statistics: Statistics  # of the closed-form params, at `params`


class Optimizer:
    """Runs once. `compute` evaluates a request on the data; `report` takes the iteration count."""

    def __init__(
        self, problem: FitProblem, compute: Compute, max_iter: int, tol: float, report: Report
    ) -> None:
        self.problem, self.compute, self.max_iter, self.report = problem, compute, max_iter, report
        self.min_gain = tol * problem.summary.value_count
        self.max_magnitude = _MAX_MAGNITUDE * problem.summary.value_count
        self.closed = frozenset(problem.roles.closed_form_params)
        self.history: list[float] = []

    @np.errstate(all="ignore")
    def run(self, params: Params) -> Run:
        """Maximize the objective from `params`.

        Raises:
            BadEvidence: The objective or its gradient is not finite at `params`.
            Unfitted: Every step makes a row of a CPD stop summing to 1.
        """
        return (self._run_lbfgs if self.problem.roles.gradient_params else self._run_em)(params)

    def _run_e_step(self, params: Params) -> Statistics:
        return self.compute(Request(params, "updates", self.closed))

    def _record_objective(self, objective: float) -> None:
        self.history.append(float(objective))
        self.report(len(self.history))

    def _compute_noise(self, objective: float) -> float:
        return _ROUNDING * min(abs(objective), self.max_magnitude)

    def _is_small(self, gain: float, objective: float) -> bool:
        return gain <= max(self.min_gain, self._compute_noise(objective))

    def _run_em(self, params: Params) -> Run:
        problem, statistics = self.problem, self._run_e_step(params)
        objective = statistics.log_likelihood + problem.compute_log_prior(params, self.closed)
        updated, gain = problem.run_m_step(params, statistics), np.inf
        while len(self.history) < self.max_iter:
            params, statistics, previous = updated, self._run_e_step(updated), objective
            objective = statistics.log_likelihood + problem.compute_log_prior(params, self.closed)
            self._record_objective(objective)
            updated = problem.run_m_step(params, statistics)
            previous_gain, gain = gain, objective - previous
            if statistics.magnitude > self.max_magnitude:
                gain = self._estimate_gain(params, updated)
            # Small gains that grow mean that EM is leaving a saddle point.
            is_decaying = gain <= max(previous_gain, self._compute_noise(objective))
            is_small = is_decaying and self._is_small(max(gain, previous_gain), objective)
            if is_small or are_close(params, updated):
                return Run(params, objective, self.history, "converged", statistics)
        return Run(params, objective, self.history, "max_iter", statistics)

    def _estimate_gain(self, params: Params, updated: Params) -> float:
        """Estimate an M step's gain: by chi-square for probabilities, else by relative change."""
        distance = 0.0
        for name in self.closed:
            scale = np.abs(params[name]) + np.abs(updated[name])
            scale **= 1 if name in self.problem.roles.stochastic_params else 2
            distance += np.nansum((updated[name] - params[name]) ** 2 / scale)
        return distance * self.problem.summary.value_count

    def _run_lbfgs(self, params: Params) -> Run:
        problem, has_m_step = self.problem, bool(self.closed and self.max_iter)
        # With complete data one M step is final, and the other params do not depend on it.
        counted = self.closed if problem.summary.is_complete else ()
        names = [name for name in problem.roles.free if name not in counted]
        if has_m_step:
            params = problem.run_m_step(params, self._run_e_step(params))
        objective = _Objective(self, params, names)
        stopped = self._maximize_objective(objective) if self.max_iter else "max_iter"
        params = objective.coordinates.to_params(objective.best.x)
        if has_m_step and not counted:  # exact, where L-BFGS only comes close
            params = problem.run_m_step(params, self._run_e_step(params))
            objective = _Objective(self, params, names)
            self.history[-1] = objective.best.value
        statistics = self._run_e_step(params) if self.closed else objective.best.statistics
        return Run(params, objective.best.value, self.history, stopped, statistics)

    def _maximize_objective(self, objective: _Objective) -> StopReason:
        """Repeat searches until one that starts with fresh scales gains nothing more."""
        floor, ceiling, stall_count = None, np.full(1, np.inf), 0

        def end_iteration(intermediate_result: object) -> None:  # with this name, scipy copies less
            nonlocal stall_count
            gain = objective.accept_latest()
            self._record_objective(max([objective.best.value, *self.history[-1:]]))
            stall_count = stall_count + 1 if self._is_small(gain, objective.best.value) else 0
            if stall_count == _STALL_COUNT:
                raise StopIteration

        stopped: StopReason = "max_iter"
        while remaining := self.max_iter - len(self.history):
            curvature = np.nan_to_num(objective.compute_curvature(), nan=0.0, posinf=1e300)
            floor = np.where(curvature > 0, 1e-4 * curvature, 1) if floor is None else floor
            curvature = np.minimum(np.maximum(curvature, floor), ceiling)
            predicted_gain, stall_count = objective.rescale_steps(curvature), 0
            if predicted_gain > 1e-6 * self._compute_noise(objective.best.value):
                options = {"maxiter": remaining, "maxfun": 100 * remaining, "maxls": 40}
                options |= {"maxcor": self.problem.history_size, "ftol": 0, "gtol": 0}
                search = {"method": "L-BFGS-B", "callback": end_iteration, "options": options}
                minimize(objective, np.zeros(len(curvature)), jac=True, **search)
            is_cut_short = len(self.history) == self.max_iter and stall_count < _STALL_COUNT
            gain, value = objective.best.gain, objective.best.value
            if is_cut_short or not self._is_small(gain / _STALL_COUNT, value):
                continue
            secant = objective.expand_steps(curvature, curvature > self.max_magnitude)
            if objective.best.gain > gain and len(self.history) < self.max_iter:
                self._record_objective(objective.best.value)
            if self._is_small((objective.best.gain - gain) / 1e2, value):
                max_gain = max(1e3 * self.min_gain, 1e5 * self._compute_noise(value))
                stopped = "converged" if predicted_gain <= max_gain else "stalled"
                break
            ceiling = np.minimum(ceiling, secant)
        if stopped == "stalled" and (error := objective.row_sum_error):
            raise Unfitted(
                f"fitting cannot move the params: other values give {error.factor} {error.defect}. "
                "Write a row so that it always does, as in [q, 1 - q], or make it one param"
            )
        if not self.history:
            self._record_objective(objective.best.value)
        return stopped


class _Point(NamedTuple):
    x: Floats
    value: float
    gradient: Floats
    statistics: Statistics  # without gradients
    gain: float = 0.0  # over the origin of the current search


class _Objective:
    """The function that scipy minimizes: the negated gain of a scaled step from an origin."""

    def __init__(self, optimizer: Optimizer, params: Params, names: list[str]) -> None:
        self.compute, self.names = optimizer.compute, frozenset(names)
        self.coordinates = Coordinates(optimizer.problem, params, names)
        self.constant = optimizer.problem.compute_log_prior(params, params.keys() - self.names)
        self.best = self._latest = self._evaluate_point(self.coordinates.initial)
        self.origin = self.scales = self.best.x
        self.row_sum_error: InvalidFactor | None = None

    def _evaluate_point(self, x: Floats) -> _Point:
        params = self.coordinates.to_params(x)
        statistics = self.compute(Request(params, "gradient", self.names))
        log_prior, gradient = self.coordinates.compute_gradient(x, params, statistics.gradients)
        value = statistics.log_likelihood + log_prior + self.constant
        if not np.isfinite(value + gradient.sum()):
            slices = self.coordinates.slices
            name = min(slices, key=lambda name: np.isfinite(gradient[slices[name]]).all())
            reason = f"the log likelihood or its gradient with respect to {name} is not finite"
            raise BadEvidence(f"{reason}; set a different initial value")
        return _Point(x, value, gradient, statistics._replace(gradients={}))

    def _try_point(self, x: Floats) -> _Point | None:
        """Return the point with its gain, or None if a formula is undefined there."""
        try:
            point, best = self._evaluate_point(x), self.best
        except (BadEvidence, np.linalg.LinAlgError) as error:
            if isinstance(error, InvalidFactor) and error.defect == _ROW_SUM_DEFECT:
                self.row_sum_error = error.with_traceback(None)
            return None
        if abs(gain := point.value - best.value) <= _ROUNDING * best.statistics.magnitude:
            gain = float((point.gradient + best.gradient) @ (x - best.x)) / 2  # trapezoidal rule
        return point._replace(gain=best.gain + gain)

    def compute_curvature(self) -> Floats:
        params = self.coordinates.to_params(self.best.x)
        squares = self.compute(Request(params, "curvature", self.names)).gradients
        return self.coordinates.compute_curvature(self.best.x, params, squares)

    def rescale_steps(self, curvature: Floats) -> float:
        """Start a search. Return the gain that `curvature` predicts for a step of length 1."""
        self.best = self._latest = self.best._replace(gain=0.0)
        squares = self.best.gradient**2
        predicted_gain = float(squares @ (1 / curvature)) / 2
        # The diagonal overstates the curvature along each of many correlated weights.
        diagonal = np.sqrt(curvature) if len(curvature) > _MAX_DENSE_SIZE else curvature
        length = 2 * predicted_gain / max(float(squares @ (1 / diagonal)) ** 0.5, 1e-300)
        self.origin, self.scales = self.best.x, -length / np.sqrt(diagonal)
        return predicted_gain

    def expand_steps(self, curvature: Floats, is_stiff: Any) -> Floats:
        """Take ever longer steps in the coordinates `is_stiff` while their gradients keep a sign.

        An outlying input inflates the curvature even after its own row is fitted, which shrinks
        the steps to nothing. Returns the curvature that the longest good step implies, or inf.
        """
        secant, step = np.full(len(curvature), np.inf), is_stiff * self.best.gradient / curvature
        while step.any() and (point := self._try_point(self.best.x + 10 * step)):
            is_uphill = point.gradient * step > 0
            if np.array_equal(is_uphill, step != 0):
                self.best, step = point, 10 * step
                secant[is_uphill] = (point.gradient / step)[is_uphill]
            step *= is_uphill
        return secant

    def accept_latest(self) -> float:
        """Make the latest point the best one if it is no worse, and return the gain."""
        previous, self.best = self.best, max(self._latest, self.best, key=lambda point: point.gain)
        return self.best.gain - previous.gain

    def __call__(self, step: Floats) -> tuple[float, Floats]:
        # The scales are negative, which negates the gradient without another pass over it.
        x, best = step * self.scales, self.best
        np.subtract(self.origin, x, out=x)
        point = best if best.x is self.origin and not step.any() else self._try_point(x)
        if point is None:  # a steep barrier makes the line search backtrack
            loss = abs(float(best.gradient @ (x - best.x))) + _ROUNDING * abs(best.gain)
            return loss - best.gain, -3 * best.gradient * self.scales
        self._latest = point
        return -point.gain, point.gradient * self.scales
