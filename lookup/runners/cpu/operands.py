"""Lays activations out for a matmul. Rows are cut into pieces, and the same piece of all rows lies together.

So a tile finds its rows at fixed distances, which saves it an addition for each. For integer weights a piece is a block
of 32, quantized to int8 with a scale of its own, so that no row depends on another.
"""

from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from lookup.jit import kernel
from lookup.models.quantized import BLOCK_COLUMNS
from lookup.runners.cpu.operations import Array
from lookup.runners.cpu.simd import I8, I32, LANES, WORDS, Emitter, Value, instruction, load, store

RUN = 512  # a piece of floats
RUN_STRIDE = RUN + 16  # The gap keeps a tile's rows out of each other's sets of the cache.

# `start` is where a matmul's integer sums begin: -zero times the sum of the codes, of the block or of each half.
# For sums of 16 bits it is two numbers, for the first and the second pair of every quad.
QUANTIZED = np.dtype(
    [("codes", np.int8, BLOCK_COLUMNS), ("scale", np.float32), ("sum", np.float32), ("start", "i4", 2)]
)
SCALE, SUM, START = (QUANTIZED.fields[name][1] for name in ("scale", "sum", "start"))  # type: ignore[index]


class Cut(NamedTuple):
    out: Array  # [row, run, RUN_STRIDE], but used as [run, row, RUN_STRIDE]
    x: Array
    depth: int


@kernel
def cut_row(op: Cut, row: int) -> None:
    rows, runs, _ = op.out.shape
    for run in range(runs):
        for i in range(0, min(RUN, op.depth - run * RUN), LANES):
            store(op.out, (run * rows + row) * RUN_STRIDE + i, load(op.x[row], run * RUN + i))


class QuantizeRow(NamedTuple):
    out: Array  # uint8 [row, block, bytes], but used as [block, row, bytes]
    x: Array
    zero: int  # the code of the weights that means 0
    halves: int  # whether the weights have a scale for each half of a block
    pairs: int  # whether `start` is for sums of 16 bits


@kernel
def quantize_row(op: QuantizeRow, row: int) -> None:
    rows, blocks, size = op.out.shape
    for block in range(blocks):
        place = (block * rows + row) * size
        _quantize_block(op.out, place, op.x[row], block * BLOCK_COLUMNS, op.zero, op.halves, op.pairs)


@instruction(types.void)
def _quantize_block(
    e: Emitter, out: Value, place: Value, x: Value, first: Value, zero: Value, halves: Value, pairs: Value
) -> None:
    b = e.builder
    out = e.at(out, place)
    real = ir.FloatType()
    vectors = [e.load(e.at(e.at(x, first), i)) for i in range(0, BLOCK_COLUMNS, LANES)]
    peak = e.peak(vectors)
    scale = b.fdiv(peak, real(127))
    inverse = e.splat(b.fdiv(real(127), peak))

    sums = [WORDS(None)] * 2
    for i, each in enumerate(vectors):
        codes = e.round(b.fmul(each, inverse))
        e.store(b.trunc(codes, ir.VectorType(I8, LANES)), e.at(out, i * LANES))
        sums[2 * i // len(vectors)] = b.add(sums[2 * i // len(vectors)], codes)
    # One reduction gives both pairs' sums, with the second pair's in the upper 16 bits.
    shifts = WORDS([0, 0, 16, 16] * (LANES // 4))
    low, high = (e.call(f"llvm.vector.reduce.add.v{LANES}i32", I32, b.shl(each, shifts)) for each in sums)
    whole = b.add(low, high)

    def split(both: Value) -> tuple[Value, Value]:
        first_pair = b.ashr(b.shl(both, I32(16)), I32(16))
        return first_pair, b.ashr(b.sub(both, first_pair), I32(16))

    def start(both: Value) -> Value:
        first_pair, second_pair = (b.mul(b.neg(b.trunc(zero, I32)), each) for each in split(both))
        packed = b.or_(b.and_(first_pair, I32(0xFFFF)), b.shl(second_pair, I32(16)))
        return b.select(b.trunc(pairs, ir.IntType(1)), packed, b.add(first_pair, second_pair))

    e.store(scale, e.at(out, SCALE))
    e.store(b.fmul(scale, b.sitofp(b.add(*split(whole)), real)), e.at(out, SUM))
    e.store(start(b.select(b.trunc(halves, ir.IntType(1)), low, whole)), e.at(out, START))
    e.store(start(high), e.at(out, START + 4))
