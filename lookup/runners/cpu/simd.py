"""A vector of fp32 for numba kernels, written as LLVM IR so that any processor gets its own instructions.

Memory is addressed as (array, flat index), with no bounds checks. Arithmetic is IEEE, lane by lane, so a lane's
result never depends on its neighbours.
"""

import math
import operator
import zlib
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable, typeof_impl

from lookup.runners.cpu import processor

_TRIPLE, _CPU, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
IS_X86 = _TRIPLE.startswith("x86_64")
FEATURES = processor.features(_TRIPLE, _CPU, _FEATURES)
HAS_AVX512 = "avx512f" in FEATURES
READS_FP16 = not IS_X86 or "f16c" in FEATURES
LANES = 16 if HAS_AVX512 else 8

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(I32, LANES)
SHORTS = ir.VectorType(I16, LANES)
HALVES = ir.VectorType(ir.HalfType(), LANES)
_LARGEST_HALF = 65504.0

Value = Any  # an llvmlite value


class Emitter:
    """llvmlite's builder, with the vector operations that the kernels are made of."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def call(self, name: str, result: ir.Type, *args: Value) -> Value:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), args)

    def at(self, pointer: Value, index: Value | int, stride: Value | int = 1) -> Value:
        """`pointer + index * stride`, in elements."""
        index, stride = (I64(n) if isinstance(n, int) else n for n in (index, stride))
        return self.builder.gep(pointer, [self.builder.mul(index, stride)])

    def load(self, pointer: Value, kind: ir.Type = FLOATS) -> Value:
        return self.builder.load(self.builder.bitcast(pointer, kind.as_pointer()), align=1)

    def store(self, vector: Value, pointer: Value) -> None:
        self.builder.store(vector, self.builder.bitcast(pointer, vector.type.as_pointer()), align=1)

    def splat(self, scalar: Value) -> Value:
        first = self.builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
        return self.builder.shuffle_vector(first, first, WORDS(None))

    def repeat(self, pointer: Value, count: int) -> Value:
        """`count` floats, over and over."""
        few = self.load(pointer, ir.VectorType(ir.FloatType(), count))
        return self.pick(few, few, [*range(count)] * (LANES // count))

    def least(self, number: Value, limit: int) -> Value:
        return self.builder.select(self.builder.icmp_signed("<", number, I64(limit)), number, I64(limit))

    def pick(self, a: Value, b: Value, lanes: Iterable[int]) -> Value:
        """These lanes of the two vectors side by side."""
        indices = list(lanes)
        return self.builder.shuffle_vector(a, b, ir.VectorType(I32, len(indices))(indices))

    def join(self, pieces: list[Value]) -> Value:
        """Vectors of one size, side by side. Their number is a power of two."""
        while len(pieces) > 1:
            lanes = range(2 * pieces[0].type.count)
            pieces = [self.pick(pieces[i], pieces[i + 1], lanes) for i in range(0, len(pieces), 2)]
        return pieces[0]

    def pin(self, vector: Value) -> Value:
        """The same vector, computed by here. LLVM would regroup a tile's additions, and then run out of registers.

        It is an empty piece of assembly, and needs AVX.
        """
        signature = ir.FunctionType(vector.type, [vector.type])
        return self.builder.asm(signature, "", "=v,0", [vector], side_effect=True)

    def opaque(self, number: int) -> Value:
        """A constant that LLVM can't see. It would unroll a loop of this length, and then run out of registers."""
        return self.builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [I64(number)], side_effect=False)

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return self.call(f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)

    def load_as(self, pointer: Value, dtype: torch.dtype) -> Value:
        """A vector that is stored in this floating-point type."""
        return self.load(pointer) if dtype == torch.float32 else self.upcast(self.load(pointer, SHORTS), dtype)

    def upcast(self, bits: Value, dtype: torch.dtype) -> Value:
        b = self.builder
        if dtype == torch.bfloat16:
            return b.bitcast(b.shl(b.zext(bits, WORDS), words(16)), FLOATS)
        if READS_FP16:
            return b.fpext(b.bitcast(bits, HALVES), FLOATS)
        moved = b.and_(b.shl(b.sext(bits, WORDS), words(13)), words(~(7 << 28)))  # an fp32 that is 2**112 too small
        return b.fmul(b.bitcast(moved, FLOATS), floats(2.0**112))

    def peak(self, vectors: list[Value]) -> Value:
        """The largest size of any lane, as a scalar. It is never zero, so it can be divided by."""
        b = self.builder
        largest = b.bitcast(floats(1e-20), WORDS)
        for vector in vectors:  # Without their signs, floats are in the order of their bits.
            size = b.and_(b.bitcast(vector, WORDS), words(2**31 - 1))
            largest = b.select(b.icmp_signed(">", size, largest), size, largest)
        return b.bitcast(self.call(f"llvm.vector.reduce.smax.v{LANES}i32", I32, largest), ir.FloatType())

    def round(self, vector: Value) -> Value:
        """Small floats as the nearest integers. Adding 1.5 * 2**23 leaves them in the low bits."""
        b = self.builder
        rounder = floats(1.5 * 2**23)
        return b.sub(b.bitcast(b.fadd(vector, rounder), WORDS), b.bitcast(rounder, WORDS))

    def store_as(self, vector: Value, pointer: Value, dtype: torch.dtype) -> None:
        """Rounds to the nearest, and never to infinity. float16 needs READS_FP16."""
        b = self.builder
        if dtype == torch.float16:
            for test, limit in (("<", floats(_LARGEST_HALF)), (">", floats(-_LARGEST_HALF))):
                vector = b.select(b.fcmp_ordered(test, vector, limit), vector, limit)
            vector = b.fptrunc(vector, HALVES)
        elif dtype == torch.bfloat16:
            bits = b.bitcast(vector, WORDS)
            odd = b.and_(b.lshr(bits, words(16)), words(1))
            vector = b.trunc(b.lshr(b.add(b.add(bits, words(0x7FFF)), odd), words(16)), SHORTS)
        self.store(vector, pointer)


def floats(value: float) -> Value:
    return FLOATS([value] * LANES)


def words(value: int) -> Value:
    return WORDS([value] * LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Vector")


VECTOR = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


@dataclass(frozen=True)
class Static:
    """A value that is known when a kernel is compiled. Kernels only pass it on, to instructions."""

    value: Hashable


class StaticType(types.Dummy):
    def __init__(self, value: Hashable) -> None:
        super().__init__(f"Static({value!r})")
        self.value = value

    @property
    def mangling_args(self) -> tuple[str, tuple[()]]:
        return f"Static{zlib.crc32(self.name.encode()):x}", ()


register_model(StaticType)(models.OpaqueModel)
typeof_impl.register(Static)(lambda static, context: StaticType(static.value))


def instruction(result: Any) -> Callable[[Callable[..., Value]], Callable[..., Any]]:
    """Make `emit(emitter, *values)` callable from kernels.

    An array arrives as a pointer to its data, an integer as 64 bits, a float as 32, and a `Static` as its value.
    """

    def decorate(emit: Callable[..., Value]) -> Callable[..., Any]:
        def lower(context: Any, builder: ir.IRBuilder, signature: Any, packed: Any) -> Value:
            def convert(kind: Any, value: Value) -> Value:
                if isinstance(kind, StaticType):
                    return kind.value
                if isinstance(kind, types.Array):
                    return context.make_array(kind)(context, builder, value).data
                if isinstance(kind, types.Integer):
                    return context.cast(builder, value, kind, types.int64)
                return context.cast(builder, value, kind, types.float32) if isinstance(kind, types.Float) else value

            values = map(convert, signature.args[0], cgutils.unpack_tuple(builder, packed[0]))
            returned = emit(Emitter(builder), *values)
            return context.get_dummy_value() if result is types.void else returned

        def resolve(typing_context: Any, *args: Any) -> Any:
            return result(types.StarArgTuple.from_types(args)), lower

        resolve.__name__ = emit.__name__
        made: Callable[..., Any] = intrinsic(resolve)
        return made

    return decorate


def _define_operator(function: Callable[..., Any], opcode: str) -> None:
    type_callable(function)(lambda context: lambda a, b: VECTOR if a == b == VECTOR else None)
    lower_builtin(function, VECTOR, VECTOR)(lambda context, builder, signature, args: getattr(builder, opcode)(*args))


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@instruction(VECTOR)
def load(e: Emitter, array: Value, index: Value) -> Value:
    return e.load(e.at(array, index))


@instruction(types.void)
def store(e: Emitter, array: Value, index: Value, vector: Value) -> None:
    e.store(vector, e.at(array, index))


@instruction(VECTOR)
def splat(e: Emitter, scalar: Value) -> Value:
    return e.splat(scalar)


@instruction(VECTOR)
def multiply_add(e: Emitter, a: Value, b: Value, c: Value) -> Value:
    return e.multiply_add(a, b, c)


@instruction(VECTOR)
def maximum(e: Emitter, a: Value, b: Value) -> Value:
    return e.builder.select(e.builder.fcmp_ordered(">", a, b), a, b)


@instruction(VECTOR)
def minimum(e: Emitter, a: Value, b: Value) -> Value:
    return e.builder.select(e.builder.fcmp_ordered("<", a, b), a, b)


@instruction(types.float32)
def lane_sum(e: Emitter, vector: Value) -> Value:
    total = e.builder.extract_element(vector, I32(0))
    for lane in range(1, LANES):
        total = e.builder.fadd(total, e.builder.extract_element(vector, I32(lane)))
    return total


@instruction(types.float32)
def lane_max(e: Emitter, vector: Value) -> Value:
    return e.call(f"llvm.vector.reduce.fmax.v{LANES}f32", ir.FloatType(), vector)


@instruction(VECTOR)
def exp(e: Emitter, x: Value) -> Value:
    """e**x to about one unit in the last place. Exactly 0 below -60, so no later product is a slow denormal."""
    b = e.builder
    vanishes = b.fcmp_ordered("<", x, floats(-60.0))
    x = b.select(b.fcmp_ordered(">", x, floats(88.0)), floats(88.0), x)
    # x = n ln 2 + r. Adding 1.5 * 2**23 rounds to the integer n, and leaves it in the low bits.
    rounder = floats(1.5 * 2**23)
    shifted = e.multiply_add(x, floats(1 / math.log(2)), rounder)
    n = b.fsub(shifted, rounder)
    coarse_ln2 = 355 / 512  # short enough that its product with n is exact
    r = e.multiply_add(n, floats(coarse_ln2 - math.log(2)), e.multiply_add(n, floats(-coarse_ln2), x))
    series = floats(1 / math.factorial(7))
    for power in range(6, -1, -1):
        series = e.multiply_add(series, r, floats(1 / math.factorial(power)))
    two_to_n = b.bitcast(b.shl(b.add(b.bitcast(shifted, WORDS), words(127)), words(23)), FLOATS)
    return b.select(vanishes, floats(0.0), b.fmul(series, two_to_n))


# 2**r for r within ±0.5, from its first power to its fifth: a minimax fit, with a relative error of 1e-7.
_EXP2_SERIES = (0.693146978, 0.240222421, 0.0555073374, 0.00967151266, 0.00132647269)


@instruction(VECTOR)
def exp2(e: Emitter, x: Value) -> Value:
    """2**x, for x of at most 0. It is quicker than `exp`, and vanishes as that does."""
    b = e.builder
    rounder = floats(1.5 * 2**23 + 127)  # Adding it leaves the exponent of 2**n in the low bits.
    shifted = b.fadd(x, rounder)
    r = b.fsub(x, b.fsub(shifted, rounder))
    series = floats(_EXP2_SERIES[-1])
    for coefficient in (*_EXP2_SERIES[-2::-1], 1.0):
        series = e.multiply_add(series, r, floats(coefficient))
    two_to_n = b.bitcast(b.shl(b.bitcast(shifted, WORDS), words(23)), FLOATS)
    return b.select(b.fcmp_ordered("<", x, floats(-86.0)), floats(0.0), b.fmul(series, two_to_n))
