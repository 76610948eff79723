"""Prints an op list as Python source, and compiles that source.

Linear-domain code reads no global but `np`. Log-domain code may also call `log_dot` and `max_dot`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from types import CodeType
from typing import Any, NamedTuple

from pgmc_engine.backends.numpy import kernels
from pgmc_engine.backends.numpy.lowering import CALL_NS, ROW, Array, Layout, Lowering, split_axes
from pgmc_engine.plan.liveness import find_last_uses, hoist_constants
from pgmc_engine.plan.ops import Contract, OpList, Output

type Run = Callable[..., tuple[list[Any], list[Any]]]  # dynamic inputs -> (roots, outputs)
type Prepare = Callable[..., Run]  # of the constant inputs

_MIN_FREED_SIZE = 4096  # a smaller array is not deleted after its last use
_MAX_BLOCK_LINES = 4000


class Names(NamedTuple):
    """Identifiers for the plan's inputs, and a label for each variable in comments."""

    inputs: Sequence[str]
    variable: Callable[[int], str]


class Code(NamedTuple):
    """The statements `prepare` run once on `constants`, and `run` on each call's `inputs`."""

    constants: list[str]
    inputs: list[str]
    prepare: list[str]
    run: list[str]
    roots: list[str]  # expressions, as are `outputs`
    outputs: list[str]
    time_ns: float  # estimated time of one run
    retained_bytes: int  # bytes retained between runs
    peak_bytes: int  # further bytes during a run


def print_ops(
    ops: OpList, rows: int | None = None, log_domain: bool = False, names: Names | None = None
) -> Code:
    """Return numpy source for `ops`.

    Args:
        rows: The row count to tune for; None or 0 for one case without a row axis. With rows,
            each dynamic input and each output ends in a row axis. An output's axis has length 1
            where the output is constant along it.
        names: If given, the code uses them and has comments.
    """
    return _Printer(ops, rows, log_domain, names).print_code()


def load_code(code: Code) -> Prepare:
    """Return `prepare`, where `prepare(*constants)(*inputs)` returns (roots, outputs)."""
    # Constants are globals here: Python takes quadratic time to compile a closure over them.
    setup, body, constant_names, input_names = code.prepare, [], code.constants, code.inputs
    if len(code.run) + len(code.outputs) <= _MAX_BLOCK_LINES:
        results = f"return [{', '.join(code.roots)}], [{', '.join(code.outputs)}]"
        setup = [*setup, "\n ".join([f"def run({', '.join(code.inputs)}):", *code.run, results])]
    else:
        results = "results += {},"
        body = _compile_blocks([*code.run, *map(results.format, code.roots + code.outputs)])
    blocks, root_count = _compile_blocks(setup), len(code.roots)

    def run_blocks(namespace: dict[str, Any], *inputs: Any) -> tuple[list[Any], list[Any]]:
        variables: dict[str, Any] = dict(zip(input_names, inputs), results=[])
        for block in body:
            exec(block, namespace, variables)
        return variables["results"][:root_count], variables["results"][root_count:]

    def prepare(*constants: Any) -> Run:
        namespace = vars(kernels) | dict(zip(constant_names, constants))
        for block in blocks:
            exec(block, namespace)
        # `pop` breaks the reference cycle, which would keep the constants until a collection.
        return partial(run_blocks, namespace) if body else namespace.pop("run")

    return prepare


def _compile_blocks(lines: list[str]) -> list[CodeType]:
    """Compile in blocks, because Python's compiler takes several kilobytes for each line."""
    blocks = batched(lines, _MAX_BLOCK_LINES, strict=False)
    return [compile("\n".join(block), "<pgmc plan>", "exec") for block in blocks]


def compile_ops(ops: OpList, rows: int | None = None, log_domain: bool = False) -> Prepare:
    """Return `load_code` of `print_ops`."""
    return load_code(print_ops(ops, rows, log_domain))


@dataclass(slots=True)
class _Block:
    lines: list[str] = field(default_factory=list)
    live: dict[str, int] = field(default_factory=dict)  # name -> size
    live_size: int = 0
    peak_size: int = 0
    time_ns: float = 0
    comment: str = ""

    def free(self, names: list[str]) -> None:
        if names := [name for name in names if self.live.get(name, 0) >= _MIN_FREED_SIZE]:
            self.lines.append(f"del {', '.join(names)}")
            self.live_size -= sum(map(self.live.pop, names))


class _Printer:
    def __init__(self, ops: OpList, rows: int | None, log_domain: bool, names: Names | None):
        sizes = {v: ops.sizes[v] for value in ops.inputs for v in value.axes} | {ROW: rows or 1}
        self.ops, self.names, self.lowering = ops, names, Lowering(sizes, log_domain)
        self.row, self.ones = (ROW,) if rows else (), "np.zeros" if log_domain else "np.ones"
        self.prepare, self.run = _Block(), _Block()
        self.arrays: dict[int, Array] = {}
        self.retained: set[str] = set()  # names that a run reads
        self.prefix, self.comment, self.count = "m", "", 0
        labels = [*names.inputs, "seed"] if names else [f"t{i}" for i in range(len(ops.inputs))]
        for name, value in zip(labels, ops.inputs):
            axes = value.axes + self.row * value.is_dynamic
            self.arrays[value.id] = Array(name, split_axes(axes), axes, value.is_dynamic)

    def print_code(self) -> Code:
        ops, prepare, run, inputs = self.ops, self.prepare, self.run, list(self.arrays.values())
        last_uses = find_last_uses(ops)
        for block, contractions in zip((prepare, run), hoist_constants(ops)):
            for op in contractions:
                self.print_contraction(op)
                dead = [v.id for v in op.operands if last_uses.get(v.id) == op.result.id]
                block.free([self.arrays[value_id].name for value_id in dead])
        roots = list(map(self.print_output, ops.roots))
        outputs = list(map(self.print_output, ops.outputs))
        prepare.free([name for name in prepare.live if name not in self.retained])
        input_size = sum(self.lowering.get_size(x.axes) for x in inputs if x.is_dynamic)
        peak_size = max(run.peak_size + input_size, prepare.peak_size - prepare.live_size)
        constant, dynamic = ([x.name for x in inputs if x.is_dynamic == d] for d in (False, True))
        costs = run.time_ns, 8 * prepare.live_size, 8 * peak_size
        return Code(constant, dynamic, prepare.lines, run.lines, roots, outputs, *costs)

    def assign(self, code: str, layout: Layout, is_dynamic: bool, copy_size: int = 0) -> Array:
        """Append a statement, which makes temporary copies of `copy_size` elements."""
        array = Array(f"{self.prefix}{self.count}", layout, sum(layout, ()), is_dynamic)
        block, size = self.run if is_dynamic else self.prepare, self.lowering.get_size(array.axes)
        if block.comment != self.comment:
            block.comment = self.comment
            block.lines.append(f"# {self.comment}")
        block.lines.append(f"{array.name} = {code}")
        block.live[array.name], block.live_size = size, block.live_size + size
        temporary_size = copy_size + 3 * size * self.lowering.log_domain
        block.peak_size = max(block.peak_size, block.live_size + temporary_size)
        self.count += 1
        return array

    def print_operand(self, array: Array, layout: Layout, in_run: bool) -> tuple[str, int]:
        """Return an expression and the size of the copy that it may make."""
        code, is_transposed = self.lowering.print_view(array, layout)
        if not array.is_dynamic:
            if code != array.name:  # a constant is arranged once
                copy = f"np.ascontiguousarray({code})" if layout else code
                code, is_transposed = self.assign(copy, layout, False).name, False
            if in_run:
                self.retained.add(code)
        return code, self.lowering.get_size(array.axes) if is_transposed else 0

    def print_contraction(self, op: Contract) -> None:
        self.prefix, is_dynamic = "m" if op.role == "forward" else "r", op.result.is_dynamic
        if self.names:
            self.comment = _describe(op, self.names.variable)
        a, b = self.arrays[op.operands[0].id], self.arrays[op.operands[-1].id]
        if len(op.operands) == 1:
            # A product with a vector of ones runs in BLAS, and is faster than numpy's own sum.
            summed = tuple([v for v in a.axes if v in op.summed])
            b = self.assign(f"{self.ones}({self.lowering.get_size(summed)})", (summed,), False)
        call = self.lowering.lower(a, b, op.summed + (ROW,) * op.sums_rows, op.semiring == "max")
        left, left_copy = self.print_operand(*call.operands[0], is_dynamic)
        right, right_copy = self.print_operand(*call.operands[1], is_dynamic)
        code = call.template.format(left, right)
        result = self.assign(code, call.layout, is_dynamic, left_copy + right_copy)
        self.arrays[op.result.id] = result
        if is_dynamic:
            self.run.time_ns += CALL_NS + call.time_ns
        else:
            self.prepare.free([name for name in (left, right) if name not in (a.name, b.name)])

    def print_output(self, output: Output) -> str:
        axes = output.axes + self.row
        if output.value is None:
            return f"{self.ones}({(1,) * len(axes)})"
        array = self.arrays[output.value.id]
        layout = tuple([(v,) if v in array.axes else () for v in axes])
        return self.print_operand(array, layout, True)[0]


def _describe(op: Contract, get_label: Callable[[int], str]) -> str:
    groups = op.result.axes, op.summed, op.result.axes + op.summed
    kept, summed, clique = (", ".join(map(get_label, sorted(axes))) for axes in groups)
    if op.role != "forward":
        return f"adjoint of {{{kept}}}" if op.role == "adjoint" else f"posterior of {kept}"
    verb = "maximize over" if op.semiring == "max" else "sum out"
    return f"clique {{{clique}}}" + f": {verb} {summed}" * bool(summed)
