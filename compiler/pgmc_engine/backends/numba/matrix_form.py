"""Matches a `Scan` body to the form that `scan_kernels` runs: a transition matrix and weights.

A dynamic input over outgoing variables alone is an emission: it only weights the message. The
rest of the body is run once for each incoming basis state, which gives the matrix.
"""

from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from pgmc_engine.backends.numba import row_kernels
from pgmc_engine.backends.numba.scan_kernels import BLOCK_WIDTH, MAX_REGISTER_STATES
from pgmc_engine.backends.numpy.printer import Run
from pgmc_engine.plan.ops import Axes
from pgmc_engine.temporal.inputs import StepValues
from pgmc_engine.temporal.messages import MessageOperator
from pgmc_engine.temporal.step import Signature, get_program
from pgmc_runtime.arrays import Floats, Ints, compute_offsets

_MAX_STATES, _MAX_SIZE = 2048, 1 << 22


def get_padded_width(size: int) -> int:
    return 2 if size <= 2 else 8 if 4 < size <= 8 else -(-size // 4) * 4


def make_read_only(table: Floats) -> Floats:
    """Return a contiguous read-only view: numba would compile again for a writable array."""
    view = np.ascontiguousarray(table, float).view()
    view.flags.writeable = False
    return view


def to_padded_rows(table: Floats, padding: float, log_scales: Floats | None = None) -> Floats:
    """Return `table` (states, rows) as (rows, width); a kernel's own result is not copied.

    With the output `log_scales`, shape (rows,), the rows are shifted and exponentiated.
    """
    shape, base = (table.shape[1], get_padded_width(len(table))), table.base
    is_padded = getattr(base, "shape", None) == shape and table.strides == (8, 8 * shape[1])
    if is_padded and log_scales is None:
        return base  # type: ignore[return-value]
    rows, log_scales = np.empty(shape), np.empty(0) if log_scales is None else log_scales
    if len(table) >= 4 and not table.flags.c_contiguous and table.flags.f_contiguous:
        row_kernels.pad_rows(make_read_only(table.T), padding, rows, log_scales)
    else:
        row_kernels.transpose_rows(make_read_only(table), padding, rows, log_scales)
    return rows


class Matrices:
    """Transition matrices, (matrix_count, incoming, outgoing), packed for each direction."""

    def __init__(self, dense: Floats, zero: float) -> None:
        self.dense, self.zero = dense, zero

    @cached_property
    def transposed(self) -> Floats:
        return np.ascontiguousarray(self.dense.mT)

    @cached_property
    def forward(self) -> tuple[Floats, Ints, Ints]:
        return self._pack_blocks(self.dense)

    @cached_property
    def backward(self) -> tuple[Floats, Ints, Ints]:
        return self._pack_blocks(self.transposed)

    def _pack_blocks(self, dense: Floats) -> tuple[Floats, Ints, Ints]:
        """Return (matrices, block_offsets, sources) of `Operands`, without all-zero block rows."""
        count, size, _ = dense.shape
        in_registers = size <= MAX_REGISTER_STATES
        width = get_padded_width(size) if in_registers else BLOCK_WIDTH
        shape = count, width if in_registers else size + 1, -(-size // width) * width
        padded = np.full(shape, self.zero)
        padded[:, :size, :size] = dense
        if in_registers:
            return padded, np.array([0, size]), np.arange(size)
        blocks = padded.reshape(count, size + 1, -1, width)
        is_used = (blocks != self.zero).any(axis=(0, 3)).T
        is_used[:, size] = is_used.sum(axis=1) % 2  # a row of zeros makes the count even
        block_indices, sources = np.nonzero(is_used)
        packed = np.ascontiguousarray(blocks[:, sources, block_indices])
        return packed, compute_offsets(is_used.sum(axis=1)), sources % size


class MixtureEmission(NamedTuple):
    """A part of the body that no incoming variable reaches, so that it only weights `scope`."""

    inputs: list[int]
    scope: Axes
    run: Run
    run_transition: Run  # the other constants, on a message and a weight for each outgoing state


def _match_mixture(values: StepValues, inputs: list[int]) -> MixtureEmission | None:
    """Match these dynamic inputs, with the constants that share their internal variables."""
    step, (scopes, dynamic_count, outgoing, maximized) = values.step, values.step.signature
    separators, constants = {*step.incoming, *outgoing}, scopes[dynamic_count:]
    dynamic = [scopes[i + 1] for i in inputs]
    reached, count = set[int]().union(*dynamic), -1
    while count < (count := len(reached)):
        included = [i for i, scope in enumerate(constants) if (reached - separators) & {*scope}]
        reached.update(*(constants[i] for i in included))
    kept = tuple(variable for variable in outgoing if variable in reached)
    if not kept or (reached & separators).difference(kept):
        return None

    def compile_part(dynamic: list[Axes], indices: list[int], outgoing: Axes) -> Run:
        scopes = (*dynamic, *(constants[i] for i in indices))
        chosen = maximized and maximized & set[int]().union(*scopes)
        signature = Signature(scopes, len(dynamic), outgoing, chosen)
        program = get_program(step.template, signature, values.program.limit)
        prepare = program.compile_body(program.forward.body, values.log_domain, False)
        return prepare(*(values.constants[i] for i in indices))

    others = [i for i in range(len(constants)) if i not in included]
    transition = compile_part([step.incoming, outgoing], others, outgoing)
    return MixtureEmission(inputs, kept, compile_part(dynamic, included, kept), transition)


class MatrixForm:
    """The split of a body's dynamic inputs into emissions and transitions.

    Attributes:
        is_square: Whether the kernels can run the body at all.
        matrices, weights: The tables that each row indexes, or None if they are computed by row.
    """

    def __init__(self, values: StepValues) -> None:
        step, program, (body, carry, _) = values.step, values.program, values.program.forward
        self.size = size = program.size_out
        self.zero, self.one = (-np.inf, 0.0) if values.log_domain else (0.0, 1.0)
        self.scopes = [value.axes for value in body.inputs if value.is_dynamic and value != carry]
        self.emissions = [i for i, axes in enumerate(self.scopes) if {*axes} <= {*step.outgoing}]
        others = [i for i in range(len(self.scopes)) if i not in self.emissions]
        self.mixture = _match_mixture(values, others)
        self.transitions = [] if self.mixture else others
        self.is_square = size == program.size_in and 1 < size <= _MAX_STATES
        self.matrices: Matrices | None = None
        self.weights: Floats | None = None
        max_size = min(_MAX_SIZE, program.limit // 32)
        tables: list[Any] = [values.get_input_table(step.dynamic[i]) for i in self.transitions]
        if self.is_square and len(tables) <= 1 and all(table is not None for table in tables):
            count = tables[0].shape[-1] if tables else 1
            if count * size * max(size, program.operations // 64) <= max_size:
                self.matrices = self.make_matrices(values, tables, count)
        if not (self.mixture or self.emissions):
            self.weights = to_padded_rows(np.full((size, 1), self.one), self.zero)
        elif not self.mixture and len(self.emissions) == 1:
            table = values.get_input_table(step.dynamic[self.emissions[0]])
            if table is not None and table.shape[-1] * size <= 4 * max(max_size, table.size):
                self.weights = self.make_weights(values, [table])

    def fill_inputs(self, values: StepValues, transitions: Sequence[Any], count: int) -> list[Any]:
        """Return all dynamic inputs for `count` rows, with ones for the emissions."""
        tables, sizes = dict(zip(self.transitions, transitions)), values.step.template.sizes
        shapes = ((*(sizes[variable] for variable in scope), count) for scope in self.scopes)
        return [tables[i] if i in tables else np.full(s, self.one) for i, s in enumerate(shapes)]

    def make_matrices(self, values: StepValues, transitions: Sequence[Any], count: int) -> Matrices:
        """Return a matrix for each of the `count` rows of the transition inputs."""
        program, size = values.program, self.size
        basis = np.where(np.eye(size, dtype=bool), self.one, self.zero)
        run_body = MessageOperator(values, program.forward, [], 0).run_body
        if self.mixture:
            ones = np.full((*program.shape_out, size), self.one)
            result = self.mixture.run_transition(basis.reshape(*program.shape_in, -1), ones)[1][0]
            return Matrices(result.reshape(size, -1).T[None], self.zero)
        if not transitions and size * program.row_size <= min(_MAX_SIZE, program.limit // 32):
            return Matrices(run_body(basis, self.fill_inputs(values, [], size)).T[None], self.zero)
        dense, inputs = np.empty((count, size, size)), self.fill_inputs(values, transitions, count)
        for state in range(size):
            dense[:, state] = run_body(basis[:, state, None].repeat(count, 1), inputs).T
        return Matrices(dense, self.zero)

    def make_weights(self, values: StepValues, emissions: Sequence[Floats]) -> Floats:
        """Return the product of the emissions (the mixture's last) as padded rows."""
        outgoing, shape, factors = values.step.outgoing, values.program.shape_out, []
        scopes = [self.scopes[i] for i in self.emissions]
        scopes += [self.mixture.scope] if self.mixture else []
        for scope, table in zip(scopes, emissions):
            order = [scope.index(variable) for variable in outgoing if variable in scope]
            absent = tuple(i for i, variable in enumerate(outgoing) if variable not in scope)
            factors.append(np.expand_dims(table.transpose(*order, -1), absent))
        product = reduce(np.add if values.log_domain else np.multiply, factors)
        if list(product.shape[:-1]) != shape:
            product = np.broadcast_to(product, (*shape, product.shape[-1]))
        return to_padded_rows(product.reshape(self.size, -1), self.zero)


def get_matrix_form(values: StepValues) -> MatrixForm:
    """Return the cached `MatrixForm`."""
    form: MatrixForm = values.matrix_form or MatrixForm(values)
    values.matrix_form = form
    return form
