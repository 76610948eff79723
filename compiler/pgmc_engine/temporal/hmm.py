"""A lowering for one short sequence whose step is an HMM: a transition matrix and emissions.

The general scan spends hundreds of microseconds on scheduling. Here all that depends only on the
evidence pattern is prepared once, and a query is one loop in numpy or one numba kernel. The passes
are not rescaled: a result that fails the checks of `pgmc_runtime.semirings` is discarded, and the
caller runs the general scan.
"""

from math import hypot, log
from typing import Any

import numpy as np

from pgmc_engine.temporal.inputs import StepValues
from pgmc_engine.temporal.numerics import ROUNDING_OFFSET, round_logs
from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.errors import BadEvidence
from pgmc_runtime.evidence import Evidence
from pgmc_runtime.semirings import LOG_UNDERFLOW_FLOOR, MAX_LOG_MAGNITUDE, MIN_LOG_SCALE

MAX_STEPS, MAX_STATES, _MAX_TABLE_SIZE = 256, 128, 1 << 22
_TILED_STEPS, _MAX_VALUE, _MAX_COEFFICIENT = 32, 1e100, 1e25
_EMPTY, _OFFSET = np.zeros((0, 0)), np.array(ROUNDING_OFFSET)


class NumpyHmm:
    """The recursions of an HMM with K states, on a sequence of T steps.

    The methods take the state indices (variable_count, T), the normals' values (normal_count, T),
    and other log emission weights, which are (T, K) or empty.

    Args:
        transitions: Shape (K + 1, K); the last row is the initial distribution. Logs for Viterbi,
            and otherwise weights whose rows sum to at most 1.
        log_tables: Each observed variable's log emission weights, shape (1 + its states, K). The
            first row is for a missing value.
        normals: `NormalEmission.coefficients`, shape (normal_count, 3, K).
    """

    def __init__(self, transitions: Floats, log_tables: list[Floats], normals: Floats) -> None:
        self.size = size = transitions.shape[1]
        self.forward, self.initial = transitions[:-1], transitions[-1]
        self.backward, zeros = self.forward.T.ravel(), np.zeros((size, size))
        self.both = np.block([[self.forward, zeros], [zeros, self.forward.T]])
        self.both_initial, self.ones = np.append(self.initial, np.ones(size)), np.ones(size)
        self.log_tables = [np.roll(table, -1, axis=0).copy() for table in log_tables]
        # Operands of the sequence's own shape are several times faster than broadcast ones.
        tiled = (normals + [[0], [0], [ROUNDING_OFFSET]])[:, :, None].repeat(_TILED_STEPS, 2)
        self.normals = [[tuple(x[:, :n]) for n in range(_TILED_STEPS + 1)] for x in tiled]
        self.row_offsets = np.arange(size) * size

    def _compute_log_emissions(self, indices: Ints, values: Floats, other: Floats) -> Any:
        terms = [table.take(indices[i], 0) for i, table in enumerate(self.log_tables)]
        for i, by_count in enumerate(self.normals):
            row, count = values[i], values.shape[1]
            mean, slope, peak = by_count[count if count <= _TILED_STEPS else 1]
            if not (is_plain := hypot(*row.tolist()) < _MAX_VALUE):
                row = row.clip(-_MAX_VALUE, _MAX_VALUE)  # so that its square cannot overflow
            terms.append(term := row.repeat(self.size).reshape(count, -1))
            np.multiply(np.subtract(term, mean, term), slope, term)
            np.subtract(np.subtract(peak, np.multiply(term, term, term), term), _OFFSET, term)
            if not is_plain:
                term[np.isnan(row)] = 0.0
        terms += [other] * bool(len(other))
        return sum(terms[1:], terms[0])

    @np.errstate(all="ignore")
    def run_forward(self, indices: Ints, values: Floats, other: Floats, smooth: bool) -> Any:
        """Return (total weight, log of the emissions' scale, posteriors of shape (T, K))."""
        emissions, size = self._compute_log_emissions(indices, values, other), self.size
        log_scales = np.maximum.reduce(emissions, 1, keepdims=True, initial=MIN_LOG_SCALE)
        emissions = np.exp(emissions - log_scales)
        matrix, message, weights = self.forward, self.initial, emissions
        if smooth:  # one block-diagonal product advances alpha and beta together
            matrix, message = self.both, self.both_initial
            weights = np.concatenate([emissions, emissions[::-1]], 1)
        messages = np.empty(weights.shape)
        messages[0] = message
        for weight, out in zip(weights, messages[1:]):
            message = (message * weight).dot(matrix, out)
        emissions *= messages[:, :size]
        if smooth:
            emissions *= messages[::-1, size:]
        totals = emissions.dot(self.ones)
        emissions /= totals[:, None]
        return totals.item(-1), np.add.reduce(log_scales, None).item(), emissions

    def run_viterbi(self, indices: Ints, values: Floats, other: Floats) -> tuple[float, Ints]:
        """Return the best path's log weight, and its states with shape (T,)."""
        emissions, size = self._compute_log_emissions(indices, values, other), self.size
        flat, message, add = np.empty(size * size), self.initial + emissions[0], np.add
        scores, transitions, offsets = flat.reshape(size, size), self.backward, self.row_offsets
        pointers, argmax = np.empty((len(emissions) - 1, size), np.intp), scores.argmax
        for emission, best in zip(emissions[1:], pointers):
            scores[...] = message
            add(flat, transitions, flat)
            message = add(flat[add(argmax(1, best), offsets, best)], emission, emission)
        path, get_pointer = [state := int(message.argmax())], pointers.item
        path += [state := get_pointer(t, state) % size for t in range(len(pointers) - 1, -1, -1)]
        return message.item(path[0]), np.array(path[::-1])


class Hmm:
    """A matched step under one set of params, for one evidence pattern and one query.

    Args:
        first, later: The log-domain values of step 0 and of all later steps.
        variables: The discrete variables that have evidence, ascending.
        target: "numpy" or "numba".
    """

    def __init__(
        self, first: StepValues, later: StepValues, variables: list[int], target: str
    ) -> None:
        step, size, self.factors = later.step, later.program.size_out, later.factors
        (self.state,), transitions = step.outgoing, np.zeros((size + 1, size))
        for values, rows in ((later, transitions[:-1]), (first, transitions[-1:])):
            for term, table in zip(values.step.constants, values.constants):
                rows += table.T if self.state in term.latent else table[:, None]  # noqa: PLW2901
            rows += sum(values.log_scales)  # noqa: PLW2901
        log_tables = {self.state: np.log(np.vstack([np.ones(size), np.eye(size)]))}
        self.normals, self.other_factors = [], []
        for term in step.terms:
            if term.kind == "lookup":
                log_tables[term.factor.scope[-1]] = later.get_lookup(term, True)[0].T
            elif term.kind == "computed" and (normal := later.get_normal(term)):
                self.normals.append(normal)
            elif term.kind == "computed":
                self.other_factors.append(term.factor)
        tables = [log_tables[variable] for variable in variables]
        self.is_bounded = max(table.max() for table in (transitions, *tables)) < MAX_LOG_MAGNITUDE
        # Each childless target, with its row of the evidence and its CPT (for Viterbi, the argmax).
        self.children = [
            (v, row, table[1:].argmax(0) if step.query.maximize else np.exp(table[1:].T))
            for row, (v, table) in enumerate(zip(variables, tables))
            if v != self.state and v in step.query.targets
        ]
        sums = np.maximum(np.logaddexp.reduce(transitions, axis=1), MIN_LOG_SCALE)
        sums[:-1] = sums[:-1].max()
        self.step_scale, self.initial_scale = sums[-2:].tolist()
        transitions = transitions if step.query.maximize else np.exp(transitions - sums[:, None])
        normals = np.reshape([normal.coefficients for normal in self.normals], (-1, 3, size))
        self.is_bounded &= np.abs(normals).max(initial=0) < _MAX_COEFFICIENT
        backend: Any = NumpyHmm
        if target == "numba":
            from pgmc_engine.backends.numba.hmm import NumbaHmm

            backend = NumbaHmm
        self.backend = backend(transitions, tables, normals)

    def _read_evidence(self, steps: Evidence) -> tuple[Ints, Floats, Floats] | None:
        values = other = _EMPTY
        if self.normals:
            values = np.array([steps.values[name][element] for name, element, _ in self.normals])
        if self.other_factors:
            computed = self.factors.bind(steps.values)
            other = np.zeros((steps.row_count, self.backend.size))
            try:
                for factor in self.other_factors:
                    other += round_logs(logs := computed.get_table(factor, True)[0]).T
                    if logs.max() > MAX_LOG_MAGNITUDE:
                        return None
            except BadEvidence:
                return None
        return steps.state_indices.astype(np.int64, order="C"), values, other

    def compute_posteriors(self, steps: Evidence, smooth: bool) -> tuple[Floats, Any] | None:
        """Return the log weight (1,) and each target's posteriors (T, states), or None."""
        if (evidence := self._read_evidence(steps)) is None:
            return None
        total, log_scale, probs = self.backend.run_forward(*evidence, smooth)
        log_scale += self.initial_scale + (len(probs) - 1) * self.step_scale
        if not (total > 0 and log(total) > LOG_UNDERFLOW_FLOOR and log_scale > -MAX_LOG_MAGNITUDE):
            return None
        posteriors = {self.state: probs}
        for variable, row, table in self.children:
            indices = steps.state_indices[row, :, None]
            one_hot = indices == np.arange(table.shape[1])
            posteriors[variable] = np.where(indices < 0, probs.dot(table), one_hot)
        return np.array([log(total) + log_scale]), posteriors

    def find_best_path(self, steps: Evidence) -> tuple[Floats, Any] | None:
        """Return the log weight (1,) and each target's states (T,), or None."""
        if (evidence := self._read_evidence(steps)) is None:
            return None
        log_weight, path = self.backend.run_viterbi(*evidence)
        states = {self.state: path}
        for variable, row, best_states in self.children:
            states[variable] = indices = evidence[0][row]
            if indices.item(indices.argmin()) < 0:
                np.putmask(indices, indices < 0, best_states[path])
        # Beyond this magnitude the sums are inexact, and ties could differ from the general scan's.
        return (np.array([log_weight]), states) if abs(log_weight) < ROUNDING_OFFSET else None


def match_hmm(
    first: StepValues, later: StepValues, variables: list[int], target: str
) -> Hmm | None:
    """Return the lowering, if each term is a transition or an emission of the carried state."""
    step, sizes, state = later.step, later.step.template.sizes, later.step.outgoing
    emissions = [term for term in step.terms if term.kind != "constant"]
    is_hmm = (
        emissions
        and emissions == [term for term in first.step.terms if term.kind != "constant"]
        and all(term.latent == state for term in (*emissions, *first.step.constants))
        and all(len(term.factor.scope) == 1 + (term.kind == "lookup") for term in emissions)
        and all({*term.latent} <= {*step.incoming, *state} for term in step.constants)
        and sorted(t.factor.scope[-1] for t in emissions if t.kind != "computed") == variables
        and {*state[: step.query.maximize]} <= step.query.targets <= {*state, *variables}
        and sum(sizes[variable] for variable in variables) * sizes[state[0]] <= _MAX_TABLE_SIZE
    )
    hmm = Hmm(first, later, variables, target) if is_hmm else None
    return hmm if hmm and hmm.is_bounded else None
