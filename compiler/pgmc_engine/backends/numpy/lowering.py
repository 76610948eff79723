"""Chooses the numpy calls and the memory layout of one `Contract`."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from math import prod
from string import ascii_letters
from typing import NamedTuple

from pgmc_engine.plan.ops import Axes

ROW = -1  # the axis of a batch's rows, handled as one more variable
CALL_NS = 1500.0
_SMALL_SIZE = 256  # below this, a call costs more than its arithmetic

# The variables merged into each axis of an array. An empty group is an axis of length 1.
type Layout = tuple[Axes, ...]


class Array(NamedTuple):
    """A named array in the printed code."""

    name: str
    layout: Layout
    axes: Axes  # `layout`, flattened
    is_dynamic: bool


class Call(NamedTuple):
    """A format string, the operands and their layouts to fill it with, and the result's layout."""

    template: str
    operands: tuple[tuple[Array, Layout], ...]
    layout: Layout
    time_ns: float


class _Classes(NamedTuple):
    batch: Axes
    summed: Axes
    lhs_free: Axes
    rhs_free: Axes


class Lowering:
    """Lowers contractions in the linear or the log domain. `sizes` includes `ROW`."""

    def __init__(self, sizes: Mapping[int, int], log_domain: bool) -> None:
        self.sizes, self.log_domain = sizes, log_domain

    def get_size(self, axes: Iterable[int]) -> int:
        return prod(map(self.sizes.__getitem__, axes))

    def print_view(self, array: Array, layout: Layout) -> tuple[str, bool]:
        """Return an expression for `array` in `layout`, and whether it transposes the array."""
        code, current = array.name, array.layout
        if current == layout:
            return code, False
        if (axes := sum(layout, ())) == array.axes:
            return code + self._print_reshape(layout), False
        runs = _split_runs(axes, array.axes, layout)
        if set(runs) != set(current):
            current = tuple(sorted(runs, key=lambda run: array.axes.index(run[0])))
            code += self._print_reshape(current)
        order = ", ".join([str(current.index(run)) for run in runs])
        code += ".T" if len(runs) == 2 else f".transpose({order})"
        return code if runs == layout else code + self._print_reshape(layout), True

    def _print_reshape(self, layout: Layout) -> str:
        shape = ["-1" if ROW in group else str(self.get_size(group)) for group in layout]
        return f".reshape({', '.join(shape) or '()'})"

    def _estimate_copy_ns(self, array: Array, layout: Layout) -> float:
        runs = _split_runs(sum(layout, ()), array.axes, layout)
        if not array.is_dynamic or len(runs) == sum(map(bool, layout)):
            return 0
        return self.get_size(array.axes) * (1 + 10 / self.get_size(runs[-1]))

    def lower(self, a: Array, b: Array, summed: Axes, maximize: bool) -> Call:
        """Return the call that multiplies `a` by `b`, and reduces their common `summed` axes."""
        # `a` is the operand whose layout matters: the other is small, or is arranged only once.
        if (b.is_dynamic, self.get_size(b.axes)) > (a.is_dynamic, self.get_size(a.axes)):
            a, b = b, a
        axes = _Classes(
            tuple([v for v in a.axes if v in b.axes and v not in summed]),
            tuple([v for v in a.axes if v in b.axes and v in summed]),
            tuple([v for v in a.axes if v not in b.axes]),
            tuple([v for v in b.axes if v not in a.axes]),
        )
        work = self.get_size(a.axes) * self.get_size(axes.rhs_free)
        if not axes.summed:
            call = self._lower_product(a, b, axes, work)
        elif self.log_domain:
            call = self._lower_log_sum(a, b, axes, work, maximize)
        else:
            call = self._lower_sum(a, b, axes, work)
        if call.time_ns <= _SMALL_SIZE:
            return call
        return call._replace(time_ns=self._add_copy_ns(call))

    def _add_copy_ns(self, call: Call) -> float:
        return call.time_ns + sum(self._estimate_copy_ns(*operand) for operand in call.operands)

    def _rank_as_inner_axis(self, group: Axes) -> tuple[bool, int]:
        return ROW in group, self.get_size(group)

    def _choose_broadcast_layout(self, axes: _Classes) -> Layout:
        """Put the longest group innermost, because numpy's inner loop runs along it."""
        groups = _drop_empty(axes.rhs_free, axes.batch, axes.lhs_free)
        return tuple(sorted(groups, key=self._rank_as_inner_axis))

    def _lower_product(self, a: Array, b: Array, axes: _Classes, work: int) -> Call:
        runs = tuple(tuple(run) for _, run in groupby(a.axes, b.axes.__contains__))
        out = (axes.rhs_free, *runs) if axes.rhs_free else runs
        if work > _SMALL_SIZE and ((runs and self.get_size(runs[-1]) < 12) or ROW in axes.rhs_free):
            out = self._choose_broadcast_layout(axes)
        operands = (a, _trim_leading(_align(out, a))), (b, _trim_leading(_align(out, b)))
        return Call("{} + {}" if self.log_domain else "{} * {}", operands, out, 1.5 * work)

    def _lower_log_sum(self, a: Array, b: Array, axes: _Classes, work: int, maximize: bool) -> Call:
        out = self._choose_broadcast_layout(axes)
        if maximize:
            form = "np.maximum.reduce({} + {})" if work <= 16 * _SMALL_SIZE else "max_dot({}, {})"
        else:
            form = "np.logaddexp.reduce({} + {})" if work <= 4 * _SMALL_SIZE else "log_dot({}, {})"
        operands = (a, (axes.summed, *_align(out, a))), (b, (axes.summed, *_align(out, b)))
        return Call(form, operands, out, work * (2 if maximize else 14))

    def _lower_sum(self, a: Array, b: Array, axes: _Classes, work: int) -> Call:
        batch, summed, lhs_free, rhs_free = axes
        (p, rows), (q, columns) = (b, rhs_free), (a, lhs_free)
        if self._rank_as_inner_axis(rows) > self._rank_as_inner_axis(columns):
            p, rows, q, columns = q, columns, p, rows
        traffic = self.get_size(a.axes) + self.get_size(b.axes) + work / self.get_size(summed)
        time_ns = 0.6 * traffic + 0.1 * work
        if not batch:
            operands = (p, _drop_empty(rows, summed)), (q, _drop_empty(summed, columns))
            return Call("{}.dot({})", operands, _drop_empty(rows, columns), time_ns)
        operands = (p, (batch, rows, summed)), (q, (batch, summed, columns))
        blas = Call("{} @ {}", operands, (batch, rows, columns), work)
        if not columns:
            operands = (p, (batch, summed)), (q, (batch, summed))
            blas = Call("np.vecdot({}, {})", operands, (batch,), work)
        if work <= _SMALL_SIZE:
            return blas
        # BLAS is called once for each index of `batch`; einsum instead loops along it.
        time_ns += self.get_size(batch) * (150 if rows else 60 if columns else 15)
        strided = [x for x in (a, b) if x.is_dynamic and x.axes[-1] in batch]
        blas = blas._replace(time_ns=time_ns + sum(2 * self.get_size(x.axes) for x in strided))
        inner, out = batch, _drop_empty(rhs_free, lhs_free, batch)
        of_a, of_b = _drop_empty(lhs_free, summed, batch), _drop_empty(rhs_free, summed, batch)
        if a.axes[-1] == b.axes[-1] and a.axes[-1] in batch:
            tail = tuple(v for v in _split_runs(a.axes, b.axes, ())[-1] if v in batch)
            if tail[-1] == ROW or self.get_size(tail) >= 32:
                inner, of_a, of_b = tail, split_axes(a.axes), split_axes(b.axes)
                out = split_axes(rhs_free + tuple(v for v in a.axes if v not in summed))
        letters = dict(zip(dict.fromkeys(of_a + of_b), ascii_letters))
        labels = ["".join(map(letters.__getitem__, layout)) for layout in (of_a, of_b, out)]
        form = f'np.einsum("{labels[0]},{labels[1]}->{labels[2]}", {{}}, {{}})'
        time_ns = work * (0.6 + 15 / self.get_size(inner)) + 0.3 * traffic + CALL_NS
        return min(Call(form, ((a, of_a), (b, of_b)), out, time_ns), blas, key=self._add_copy_ns)


def split_axes(axes: Axes) -> Layout:
    """Return the layout that merges no axes."""
    return tuple([(variable,) for variable in axes])


def _drop_empty(*groups: Axes) -> Layout:
    return tuple(filter(None, groups))


def _align(layout: Layout, array: Array) -> Layout:
    return tuple([group if group[0] in array.axes else () for group in layout])


def _trim_leading(layout: Layout) -> Layout:
    """Drop the leading axes of length 1, which broadcasting supplies."""
    while layout and not layout[0]:
        layout = layout[1:]
    return layout


def _split_runs(axes: Sequence[int], current: Sequence[int], layout: Layout) -> Layout:
    """Split `axes` wherever it leaves the order of `current` or starts a group of `layout`."""
    successors = dict(zip(current, current[1:]))
    starts = {group[0] for group in layout if group}
    runs: list[Axes] = []
    for variable in axes:
        if runs and variable not in starts and successors.get(runs[-1][-1]) == variable:
            runs[-1] += (variable,)
        else:
            runs.append((variable,))
    return tuple(runs)
