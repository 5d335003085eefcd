"""What the drafter's inner loops need that numba does not give: forced inlining, and two operations on vectors.

The vectors are LLVM's own, so they compile for any processor.
"""

import math
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from lookup.jit import Function, kernel

LANES = 8
SUFFIX = 32  # tokens that `common_suffix` compares
_MAX_EXPONENT = 40.0

_INT = ir.IntType(32)
_INTS = ir.VectorType(_INT, LANES)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)


def inlined(function: Function) -> Function:
    """A kernel that is always inlined. A call passes seven words for each array, which is more than a short body."""
    compiled = kernel(function)
    cast(Any, compiled).targetoptions["forceinline"] = True
    return compiled


def _vector_at(context: Any, builder: ir.IRBuilder, kind: Any, array: Any, start: Any, vector: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [start]), vector.as_pointer())


def _shuffle(builder: ir.IRBuilder, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INT, len(lanes)), lanes))


def _broadcast(builder: ir.IRBuilder, value: Any) -> Any:
    vector = ir.Constant(ir.VectorType(value.type, LANES), ir.Undefined)
    return _shuffle(builder, builder.insert_element(vector, value, _INT(0)), [0] * LANES)


def _common_suffix(typing_context: Any, text: Any, end: Any, tail: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        tokens = ir.VectorType(_INT, SUFFIX)
        start = builder.sub(args[1], args[1].type(SUFFIX))
        before = builder.load(_vector_at(context, builder, text, args[0], start, tokens), align=4)
        latest = builder.load(_vector_at(context, builder, tail, args[2], start.type(0), tokens), align=4)
        different = builder.icmp_signed("!=", before, _shuffle(builder, latest, list(reversed(range(SUFFIX)))))
        return builder.zext(builder.ctlz(builder.bitcast(different, _INT), cgutils.false_bit), start.type)

    return numba.int64(text, numba.int64, tail), lower


common_suffix: Callable[[np.ndarray, int, np.ndarray], int] = intrinsic(_common_suffix)
"""In a kernel: how many of the SUFFIX int32 tokens before `text[end]` match `tail`, which is newest first."""


def _exponentiate(typing_context: Any, scores: Any, start: Any, stop: Any, shift: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        def constant(value: float) -> Any:
            return _FLOATS([float(np.float32(value))] * LANES)

        place = _vector_at(context, builder, scores, args[0], args[1], _FLOATS)
        x = builder.fsub(builder.load(place, align=4), _broadcast(builder, args[3]))
        for comparison, bound in (("<", constant(_MAX_EXPONENT)), (">", constant(-_MAX_EXPONENT))):
            x = builder.select(builder.fcmp_ordered(comparison, x, bound), x, bound)

        # exp(x) = 2**n * exp(r), where n is whole and r is small enough for a short Taylor series.
        rounder = constant(1.5 * 2**23)  # Adding it leaves a rounded integer in the low bits.
        rounded = builder.fadd(builder.fmul(x, constant(1 / math.log(2))), rounder)
        r = builder.fsub(x, builder.fmul(builder.fsub(rounded, rounder), constant(math.log(2))))
        series = constant(1 / math.factorial(6))
        for power in reversed(range(6)):
            product = builder.fmul(series, r, flags=["contract"])
            series = builder.fadd(product, constant(1 / math.factorial(power)), flags=["contract"])
        exponent = builder.shl(builder.bitcast(rounded, _INTS), _INTS([23] * LANES))
        powers = builder.bitcast(builder.add(builder.bitcast(series, _INTS), exponent), _FLOATS)

        count = _broadcast(builder, builder.trunc(builder.sub(args[2], args[1]), _INT))
        powers = builder.select(builder.icmp_signed("<", _INTS(list(range(LANES))), count), powers, constant(0))
        builder.store(powers, place, align=4)
        for distance in (4, 2, 1):
            powers = builder.fadd(powers, _shuffle(builder, powers, [lane ^ distance for lane in range(LANES)]))
        return builder.extract_element(powers, _INT(0))

    return numba.float32(scores, numba.int64, numba.int64, numba.float32), lower


exponentiate: Callable[[np.ndarray, int, int, Any], np.float32] = intrinsic(_exponentiate)
"""In a kernel: replace the LANES float32 scores from `start` with exp(score - shift), and return their sum.

Exponents are clipped to 40 either way, and the scores from `stop` on become 0.
"""
