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
from lookup.runners.cpu.simd import I8, I32, LANES, WORDS, Emitter, Value, floats, instruction, load, store

RUN = 512  # a piece of floats
RUN_STRIDE = RUN + 16  # The gap keeps a tile's rows out of each other's sets of the cache.

# `start` is where a matmul's integer sums begin: -zero times the sum of the codes, of the block or of each half.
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


@kernel
def quantize_row(op: QuantizeRow, row: int) -> None:
    rows, blocks, size = op.out.shape
    for block in range(blocks):
        _quantize_block(op.out, (block * rows + row) * size, op.x[row], block * BLOCK_COLUMNS, op.zero, op.halves)


@instruction(types.void)
def _quantize_block(e: Emitter, out: Value, place: Value, x: Value, first: Value, zero: Value, halves: Value) -> None:
    b = e.builder
    out = e.at(out, place)
    real = ir.FloatType()
    vectors = [e.load(e.at(e.at(x, first), i)) for i in range(0, BLOCK_COLUMNS, LANES)]
    # Without their signs, floats are in the order of their bits.
    sizes = [b.and_(b.bitcast(each, WORDS), WORDS([2**31 - 1] * LANES)) for each in vectors]
    largest = b.bitcast(floats(1e-20), WORDS)
    for each in sizes:
        largest = b.select(b.icmp_signed(">", each, largest), each, largest)
    peak = b.bitcast(e.call(f"llvm.vector.reduce.smax.v{LANES}i32", I32, largest), real)
    scale = b.fdiv(peak, real(127))
    inverse = e.splat(b.fdiv(real(127), peak))

    sums = [WORDS(None)] * 2
    for i, each in enumerate(vectors):
        # Adding 1.5 * 2**23 rounds to an integer, and leaves it in the low bits.
        rounder = floats(1.5 * 2**23)
        codes = b.sub(b.bitcast(b.fadd(b.fmul(each, inverse), rounder), WORDS), b.bitcast(rounder, WORDS))
        e.store(b.trunc(codes, ir.VectorType(I8, LANES)), e.at(out, i * LANES))
        sums[2 * i // len(vectors)] = b.add(sums[2 * i // len(vectors)], codes)
    low, high = (e.call(f"llvm.vector.reduce.add.v{LANES}i32", I32, each) for each in sums)
    total = b.add(low, high)
    minus_zero = b.neg(b.trunc(zero, I32))
    e.store(scale, e.at(out, SCALE))
    e.store(b.fmul(scale, b.sitofp(total, real)), e.at(out, SUM))
    e.store(b.mul(minus_zero, b.select(b.trunc(halves, ir.IntType(1)), low, total)), e.at(out, START))
    e.store(b.mul(minus_zero, high), e.at(out, START + 4))
