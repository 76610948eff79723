"""The numba back end's `RowLayout`: it runs a matched `Scan` body in compiled kernels."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from pgmc_engine.backends.numba import matrix_form, row_kernels, scan_kernels
from pgmc_engine.backends.numba.jit import parallel_for
from pgmc_engine.backends.numba.matrix_form import get_matrix_form, get_padded_width, to_padded_rows
from pgmc_engine.factors.distributions import MIN_LOG_DENSITY
from pgmc_engine.temporal.inputs import DynamicInput, StepValues
from pgmc_engine.temporal.paths import BacktrackOperator
from pgmc_engine.temporal.segments import RowLayout
from pgmc_runtime.arrays import Floats, Ints, compute_offsets
from pgmc_runtime.semirings import MAX_LOG_MAGNITUDE

_NO_INDICES, _EMPTY = np.zeros(0, np.int64), np.zeros((0, 0))
_MIN_BLAS_STATES = 192  # from which numpy's segments multiply a dense matrix faster
_MAX_SHORT_ROWS = 2048
_OUTLIER_DISTANCE, _MAX_DISTANCE = MAX_LOG_MAGNITUDE**0.5 / 2, (-MIN_LOG_DENSITY) ** 0.5 / 2


def is_numba_faster(values: StepValues, row_count: int) -> bool:
    """Return whether the kernels beat the segmented numpy scan on `row_count` steps."""
    form, operations = get_matrix_form(values), values.program.operations
    if form.matrices is None:  # a matrix for each row takes one run of the body for each state
        max_states = 3 if row_count > _MAX_SHORT_ROWS else min(row_count // 4, 24)
        return form.is_square and form.size <= max_states
    work = int(form.matrices.forward[0][0].size)
    if form.size <= 32 or row_count <= _MAX_SHORT_ROWS:
        return work < 200_000 + 4 * operations
    if values.log_domain:
        return work < 6 * operations + 100 * form.size
    work = max(work, int(form.matrices.backward[0][0].size))
    return bool(work < min(operations, _MIN_BLAS_STATES**2) + 100 * form.size)


class NumbaLayout(RowLayout):
    """Sequences concatenated, each scanned serially. Messages are transposed padded rows."""

    def __init__(self, lengths: Ints) -> None:
        super().__init__(lengths)
        self._offsets = compute_offsets(lengths)
        self._cached: tuple[Any, ...] = (None,)  # the inputs, and what `_get_tables` made of them

    def shift_forward(self, outgoing: Any, initial: Any) -> Any:
        rows = np.moveaxis(outgoing, -1, 0)
        incoming = np.moveaxis(np.concatenate([rows[:1], rows[:-1]]), 0, -1)
        incoming[..., self.first_rows] = initial
        return incoming

    def exponentiate(self, logs: Floats) -> tuple[Floats, Floats]:
        table, log_scales = logs.reshape(-1, self.row_count), np.empty(self.row_count)
        rows = to_padded_rows(table, 0.0, log_scales)
        return rows.T[: len(table)].reshape(logs.shape), log_scales

    def scatter_add(self, indices: Ints, values: Floats, count: int) -> Floats:
        sums = np.zeros((count, get_padded_width(len(values))))
        row_kernels.scatter_add_rows(indices, to_padded_rows(values, 0.0), sums)
        return sums.T[: len(values)]

    def smooth(self, alpha: Floats, beta: Floats, out: Floats | None) -> Floats:
        out = np.empty(alpha.shape[::-1]) if out is None else out
        row_kernels.smooth_rows(to_padded_rows(alpha, 0.0), to_padded_rows(beta, 0.0), out)
        return out.T

    def compute_density(self, values: StepValues, term: Any, evidence: Any) -> Any:
        if term.kind != "computed" or not (normal := values.get_normal(term)):
            return None
        size, slope = normal.coefficients.shape[1], normal.coefficients[1].max()
        coefficients = np.array([[0], [0], [-np.inf]]).repeat(get_padded_width(size), 1)
        coefficients[:, :size], max_mean = normal.coefficients, np.abs(normal.coefficients[0]).max()
        rows = np.empty((self.row_count, coefficients.shape[1]))
        log_scales = np.empty(0 if values.log_domain else self.row_count)
        data = matrix_form.make_read_only(evidence.values[normal.node_name][normal.element])
        max_value = row_kernels.compute_normal_rows(data, coefficients, size, rows, log_scales)
        # The general code rejects a value that is too far, and shifts an outlier's logs.
        is_outlier = values.log_domain and (max_value - max_mean) * slope > _OUTLIER_DISTANCE
        if is_outlier or (max_value + max_mean) * slope > _MAX_DISTANCE:
            return None
        shape = [values.step.template.sizes[variable] for variable in term.latent]
        return rows.T[:size].reshape(*shape, -1), log_scales

    def compute_beliefs(self, result: Any, beta: Floats, weights: Floats, spec: Any) -> Any:
        """Where all rows share a matrix, the reverse pass runs once, on its summed adjoint."""
        values, form, program = result.values, get_matrix_form(result.values), result.values.program
        if form.transitions or form.mixture:
            return None
        alpha, beta, size = to_padded_rows(result.alpha, 0.0), to_padded_rows(beta, 0.0), form.size
        beliefs, adjoints = out = np.empty((2, *alpha.shape))
        operands = self._make_operands(values, result.inputs, reverse=False)
        row_kernels.compute_adjoints(operands, alpha, beta, result.normalizers, weights, out)
        adjoint = result.initial @ adjoints[self.first_rows, :size]
        adjoints[self.first_rows] = 0
        adjoint += (alpha[:-1].T @ adjoints[1:])[:size, :size]
        run = values.bind(program.get_ops(spec._replace(seed=values.step.outgoing)))
        basis, seed = (x.reshape(*program.shape_out, size) for x in (np.eye(size), adjoint.T))
        return beliefs.T[:size], run(basis, *form.fill_inputs(values, [], size), seed)[1]

    def _get_tables(self, values: StepValues, inputs: Sequence[DynamicInput]) -> tuple[Any, ...]:
        """Return (matrices, matrix indices, weights, weight indices)."""
        if self._cached[0] is not inputs:
            matrices, weights = (form := get_matrix_form(values)).matrices, form.weights
            parts = form.transitions, form.emissions
            indices = [inputs[part[0]].indices if part else None for part in parts]
            if matrices is None:
                tables, indices[0] = [inputs[i].take() for i in form.transitions], None
                matrices = form.make_matrices(values, tables, self.row_count if tables else 1)
            if weights is None:
                tables, indices[1] = [inputs[i].take() for i in form.emissions], None
                if form.mixture:
                    tables += form.mixture.run(*(inputs[i].take() for i in form.mixture.inputs))[1]
                weights = form.make_weights(values, tables)
            matrix_indices, weight_indices = (_NO_INDICES if i is None else i for i in indices)
            self._cached = inputs, matrices, matrix_indices, weights, weight_indices
        return self._cached[1:]

    def _make_operands(self, values: StepValues, inputs: Any, reverse: bool) -> Any:
        matrices, indices, *weights = self._get_tables(values, inputs)
        packed, *blocks = matrices.backward if reverse else matrices.forward
        fields = packed, indices, *blocks, *weights, self._offsets, values.program.size_out
        return scan_kernels.Operands._make(fields)

    def scan(self, operator: Any, initial: Any) -> tuple[Any, Any]:
        if isinstance(operator, BacktrackOperator):
            return self._backtrack(operator, initial)
        operands = self._make_operands(operator.values, operator.inputs, operator.reverse)
        size, count, width = operator.state_count, len(self.lengths), operands.weights.shape[1]
        carries = np.full((count, width), -np.inf if operator.log_domain else 0.0)
        carries[:, :size], stored, minima = initial.T, np.empty((self.row_count, width)), []
        options = operator.maximize, operator.reverse, operator.epsilon
        state = scan_kernels.ScanState(*options, carries, stored, operator.normalizers)
        is_log_sum = operator.log_domain and not operator.maximize
        run = scan_kernels.run_log_scan if is_log_sum else scan_kernels.run_scan
        time_ns = self.row_count / count * (4 + 0.08 * operands.matrices[0].size)
        parallel_for(lambda *span: minima.append(run(operands, state, *span)), count, time_ns)
        operator.min_entry = min(minima)
        if operator.maximize and not operator.values.step.internal:  # backtracking needs no weights
            self._cached = *self._cached[:3], None, None
            for i in get_matrix_form(operator.values).emissions:
                operator.inputs[i] = DynamicInput(_EMPTY)
        return stored.T[:size], carries.T[:size]

    def _backtrack(self, operator: BacktrackOperator, initial: Ints) -> tuple[Ints, Ints]:
        shape, count, size = operator.program.shape_out, len(self.lengths), operator.state_count
        matrices, indices, *_ = self._get_tables(operator.result.values, operator.result.inputs)
        carries = np.ravel_multi_index(tuple(initial), shape)
        paths = np.empty(operator.shape, np.int64) if operator.out is None else operator.out
        alpha_in = to_padded_rows(operator.alpha_in, matrices.zero)
        state = row_kernels.BacktrackState(indices, alpha_in, self._offsets, carries, paths)
        if operator.rng or size > scan_kernels.MAX_REGISTER_STATES:
            uniforms = operator.rng.random(paths.shape) if operator.rng else _EMPTY
            run = partial(row_kernels.backtrack, matrices.transposed, operator.log_domain, uniforms)
        else:
            lanes = (0,) * alpha_in.shape[1]
            run = partial(row_kernels.backtrack_registers, lanes, matrices.forward[0])
        parallel_for(partial(run, state), count, paths.size / count * (3 + size))
        outgoing, final = (
            flat[None] if len(shape) == 1 else np.array(np.unravel_index(flat, shape))
            for flat in (paths, carries)
        )
        if operator.internal:  # with both separators known, all rows are independent
            is_chosen = np.arange(size)[:, None] == self.shift_forward(paths, carries)[0]
            operator.alpha_in = np.where(is_chosen, float(not operator.log_domain), matrices.zero)
            operator.apply(outgoing, slice(0, self.row_count))
        return outgoing, final
