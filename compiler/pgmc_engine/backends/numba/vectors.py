"""SIMD vectors of floats for kernels, so that one source runs a single case or several at once.

numba vectorises loops but not straight-line code, so these emit LLVM's vector operations. `lanes`
is any tuple: its length, which is known when a kernel is compiled, is the vector's.
"""

from collections.abc import Callable
from importlib import import_module
from math import factorial, log
from typing import Any

type Lanes = tuple[int, ...]
SINGLE, WIDE = (0,), (0,) * 8
_READ_DATA = 0, 3, 1  # the flags of llvm.prefetch: read, highest locality, data cache
_LN2_HIGH, _LN2_LOW = 0.6931471806019545, -4.2009150726810846e-11  # the first has 32 bits

ir = import_module("llvmlite.ir")
types, extending, cgutils = (
    import_module(f"numba.{name}") for name in ("core.types", "extending", "core.cgutils")
)
_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic


class _Vector(types.Type):  # type: ignore[name-defined,misc]
    def __init__(self, lanes: int) -> None:
        super().__init__(f"{__name__}.Vector{lanes}")
        self.llvm = ir.VectorType(ir.DoubleType(), lanes)


extending.register_model(_Vector)(
    lambda manager, vector: extending.models.PrimitiveModel(manager, vector, vector.llvm)
)


def _get_address(context: Any, builder: Any, signature: Any, args: Any, vector: _Vector) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    index = context.cast(builder, args[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(data, [index]), vector.llvm.as_pointer())


@_intrinsic
def load(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Load the floats of a contiguous array from this flat index on."""
    vector = _Vector(len(lanes))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_get_address(context, builder, signature, args, vector), align=8)

    return vector(array, index, lanes), emit


@_intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _get_address(context, builder, signature, args, vector), align=8)

    return types.void(array, index, vector), emit


@_intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Prefetch the cache line at this flat index, which may be out of bounds."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, number = ir.IntType(8).as_pointer(), ir.IntType(32)
        address = _get_address(context, builder, signature, args, _Vector(2))
        kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(function, [builder.bitcast(address, pointer), *map(number, _READ_DATA)])

    return types.void(array, index), emit


@_intrinsic
def splat(_: Any, number: Any, lanes: Any) -> Any:
    vector = _Vector(len(lanes))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = vector.llvm(None)
        for extract_lane in range(len(lanes)):
            result = builder.insert_element(result, args[0], ir.IntType(32)(extract_lane))
        return result

    return vector(types.float64, lanes), emit


def _emit_max(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _make_binary(operation: Callable[[Any, Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def typed(_: Any, a: Any, b: Any) -> Any:
        return a(a, a), lambda context, builder, signature, args: operation(builder, *args)

    return _intrinsic(typed)


add = _make_binary(lambda builder, a, b: builder.fadd(a, b))
multiply = _make_binary(lambda builder, a, b: builder.fmul(a, b))
divide = _make_binary(lambda builder, a, b: builder.fdiv(a, b))
simd_max = _make_binary(_emit_max)


@_intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, in one instruction where the processor has one."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind, name = ir.FunctionType(a.llvm, [a.llvm] * 3), f"llvm.fmuladd.v{a.llvm.count}f64"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)

    return a(a, a, a), emit


simd_min = _make_binary(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))


@_intrinsic
def select_greater(_: Any, a: Any, b: Any, yes: Any, no: Any) -> Any:
    """Each float of `yes` where `a > b`, and of `no` elsewhere."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *args[:2]), *args[2:])

    return a(a, a, a, a), emit


@_intrinsic
def extract_lane(_: Any, vector: Any, index: Any) -> Any:
    """One float of a vector. It stays in a register if the index is known when compiling."""
    return types.float64(vector, index), lambda _, builder, __, args: builder.extract_element(*args)


def _make_reduction(operation: Callable[[Any, Any, Any], Any]) -> Callable[[Any], Any]:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (vector,) = args
        while (half := vector.type.count // 2) >= 1:
            orders = (ir.VectorType(ir.IntType(32), half)([*range(i, i + half)]) for i in (0, half))
            halves = (builder.shuffle_vector(vector, vector, order) for order in orders)
            vector = operation(builder, *halves)
        return builder.extract_element(vector, ir.IntType(32)(0))

    return _intrinsic(lambda _, vector: (types.float64(vector), emit))


reduce_sum = _make_reduction(lambda builder, a, b: builder.fadd(a, b))
reduce_max = _make_reduction(_emit_max)


@_intrinsic
def simd_exp(_: Any, vector: Any) -> Any:
    """Return exp of values that are at most 0, to within 2 ulp; 0 below -708."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floats, count = vector.llvm, vector.llvm.count
        integers = ir.VectorType(ir.IntType(64), count)
        kind, name = ir.FunctionType(floats, [floats] * 3), f"llvm.fmuladd.v{count}f64"
        fused = cgutils.get_or_insert_function(builder.module, kind, name)

        def emit_fma(*operands: Any) -> Any:
            vectors = [floats([o] * count) if isinstance(o, float) else o for o in operands]
            return builder.call(fused, vectors)

        # x = n ln 2 + rest. Adding `shift` rounds n, and puts its biased exponent in the low bits.
        shift = 1.5 * 2**52 + 1023
        shifted = emit_fma(args[0], 1 / log(2), shift)
        n = builder.fsub(shifted, floats([shift] * count))
        rest = emit_fma(n, -_LN2_LOW, emit_fma(n, -_LN2_HIGH, args[0]))
        series: Any = 1 / factorial(12)
        for power in reversed(range(12)):
            series = emit_fma(series, rest, 1 / factorial(power))
        scale = builder.shl(builder.bitcast(shifted, integers), integers([52] * count))
        value = builder.fmul(series, builder.bitcast(scale, floats))
        normal = builder.fcmp_ordered(">", args[0], floats([-708.0] * count))
        return builder.select(normal, value, floats([0.0] * count))

    return vector(vector), emit
