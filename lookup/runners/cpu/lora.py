"""LoRA's two small matmuls, known as shrink and expand. Rows are grouped by adapter, in tiles of a few.

`shrink` is a phase before the base's matmul. `expand` runs in that matmul's own tasks, on the outputs that a task has
just written. A row without an adapter is in no tile, and each sum has one fixed order, so no row depends on another.

As in `float_panels.py`, two vectors of bf16 weights share a vector of words: the first in their low halves.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from lookup.jit import emit_prefetch, kernel, prefetch
from lookup.runners.cpu.buffers import CACHE_LINE
from lookup.runners.cpu.operations import Array
from lookup.runners.cpu.products import float_streams, integer_streams
from lookup.runners.cpu.simd import FLOATS, I32, I64, LANES, WORDS, Emitter, Value, floats, instruction, words
from lookup.runners.cpu.tiles import FEW_ROWS, PANEL, cases

STRIP = 4  # the ranks of one task of `shrink`
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_PREFETCH_BYTES = 2048
_PREFETCH_PIECES = 8

# Up to FEW_ROWS rows that have the same adapter.
TILE = np.dtype([("adapter", np.int64), ("count", np.int64), ("rows", np.int64, FEW_ROWS)])
# Some weights of one adapter: their first byte, their place in DTYPES, and their ranks. No ranks means no weights.
PIECE = np.dtype([(name, np.int32) for name in ("start", "dtype", "first_rank", "ranks")])


class Shrink(NamedTuple):
    """`out[row] = down @ x[row]`. It has a task for each strip of each tile."""

    out: Array
    x: Array
    depth: int
    tiles: Array
    pieces: np.ndarray  # [adapter, strip]
    weights: np.ndarray  # uint8. A piece is [vector of columns, STRIP, LANES].


@kernel
def shrink(op: Shrink, task: int) -> None:
    number, strip = divmod(task, op.pieces.shape[1])
    tile = op.tiles[number]
    piece = op.pieces[tile["adapter"], strip]
    if piece["ranks"]:
        weights = op.weights[piece["start"] :]
        out = op.out[0][piece["first_rank"] :]
        _shrink_tile(
            piece["dtype"], tile["count"], tile["rows"], out, op.out.shape[1], op.x, op.x.shape[1], weights, op.depth
        )


class Expand(NamedTuple):
    """`out[row] += up @ x[row]`, in the two panels that the same task of the base's matmul has written."""

    out: Array
    x: Array  # from `shrink`
    tiles: Array
    pieces: np.ndarray  # [adapter, panel]
    weights: np.ndarray  # uint8. A piece is [rank, PANEL].
    after_integers: int  # whether the base's matmul is `multiply_integers`
    streaming: np.ndarray


@kernel
def expand(op: Expand, task: int) -> None:
    rows = len(op.out)
    streams = integer_streams(rows, op.streaming) if op.after_integers else float_streams(rows)
    panels = op.pieces.shape[1]
    for number in range(len(op.tiles)):
        tile = op.tiles[number]
        for side in range(2):
            panel = task + side * (panels // 2) if streams == 2 else 2 * task + side
            piece = op.pieces[tile["adapter"], panel]
            prefetch(op.pieces, tile["adapter"] * panels + panel + _PREFETCH_PIECES)
            if piece["ranks"]:
                _expand_tile(
                    piece["dtype"],
                    tile["count"],
                    tile["rows"],
                    op.out[0][panel * PANEL :],
                    op.out.shape[1],
                    op.x[0][piece["first_rank"] :],
                    op.x.shape[1],
                    op.weights[piece["start"] :],
                    piece["ranks"],
                )


def _tile(emit: Callable[..., None]) -> Callable[..., None]:
    """An instruction with a copy of `emit` for each type of weights and each number of rows."""

    @instruction(types.void)
    def tile(
        e: Emitter,
        dtype: Value,
        count: Value,
        rows: Value,
        out: Value,
        out_stride: Value,
        x: Value,
        x_stride: Value,
        weights: Value,
        depth: Value,
    ) -> None:
        for kind in cases(e, dtype, range(len(DTYPES))):
            for height in cases(e, count, range(1, FEW_ROWS + 1)):
                numbers = [e.builder.load(e.at(rows, i)) for i in range(height)]
                outs = [e.at(out, number, out_stride) for number in numbers]
                inputs = [e.at(x, number, x_stride) for number in numbers]
                emit(e, DTYPES[kind], outs, inputs, weights, depth)

    return tile


@_tile
def _shrink_tile(
    e: Emitter, dtype: torch.dtype, outs: list[Value], inputs: list[Value], weights: Value, depth: Value
) -> None:
    b = e.builder
    sums = _zero_cells(e, len(inputs), STRIP)
    whole = b.udiv(depth, I64(LANES))
    rest = b.urem(depth, I64(LANES))
    with cgutils.for_range(b, whole) as turn:
        vectors = _load_weights(e, dtype, weights, turn.index, STRIP)
        for cells, x in zip(sums, inputs, strict=True):
            _add_products(e, cells, e.load(e.at(x, turn.index, LANES)), vectors)
    with b.if_then(b.icmp_signed(">", rest, I64(0))):
        vectors = _load_weights(e, dtype, weights, whole, STRIP)
        # What lies past a row's end may be a NaN, which a weight of zero would not hide.
        inside = b.icmp_signed("<", WORDS(list(range(LANES))), e.splat(b.trunc(rest, I32)))
        for cells, x in zip(sums, inputs, strict=True):
            _add_products(e, cells, b.select(inside, e.load(e.at(x, whole, LANES)), floats(0.0)), vectors)
    for cells, out in zip(sums, outs, strict=True):
        e.store(_lane_sums(e, [b.load(cell) for cell in cells]), out)


@_tile
def _expand_tile(
    e: Emitter, dtype: torch.dtype, outs: list[Value], inputs: list[Value], weights: Value, ranks: Value
) -> None:
    b = e.builder
    sums = _zero_cells(e, len(inputs), PANEL // LANES)
    with cgutils.for_range(b, ranks) as rank:
        vectors = _load_weights(e, dtype, weights, rank.index, PANEL // LANES)
        for cells, x in zip(sums, inputs, strict=True):
            _add_products(e, cells, e.splat(b.load(e.at(x, rank.index))), vectors)
    for cells, out in zip(sums, outs, strict=True):
        for number, cell in enumerate(cells):
            place = e.at(out, number * LANES)
            e.store(b.fadd(e.load(place), b.load(cell)), place)


def _zero_cells(e: Emitter, rows: int, columns: int) -> list[list[Value]]:
    return [[cgutils.alloca_once_value(e.builder, floats(0.0)) for _ in range(columns)] for _ in range(rows)]


def _load_weights(e: Emitter, dtype: torch.dtype, weights: Value, turn: Value, count: int) -> list[Value]:
    """The `count` vectors of a loop's turn."""
    size = LANES * dtype.itemsize
    start = e.at(weights, turn, count * size)
    for line in range(0, count * size, CACHE_LINE):
        emit_prefetch(e.builder, e.at(start, _PREFETCH_BYTES + line))
    if dtype != torch.bfloat16:
        return [e.load_as(e.at(start, number * size), dtype) for number in range(count)]
    b = e.builder
    pairs = [e.load(e.at(start, number * size), WORDS) for number in range(0, count, 2)]
    halves = [half for pair in pairs for half in (b.shl(pair, words(16)), b.and_(pair, words(-1 << 16)))]
    return [b.bitcast(half, FLOATS) for half in halves]


def _add_products(e: Emitter, cells: list[Value], left: Value, vectors: list[Value]) -> None:
    for cell, vector in zip(cells, vectors, strict=True):
        e.builder.store(e.multiply_add(left, vector, e.builder.load(cell)), cell)


def _lane_sums(e: Emitter, vectors: list[Value]) -> ir.Value:
    """A short vector with each one's sum. Neighbouring lanes are added until one is left of each."""
    joined = e.join(vectors)
    while (size := joined.type.count) > len(vectors):
        joined = e.builder.fadd(e.pick(joined, joined, range(0, size, 2)), e.pick(joined, joined, range(1, size, 2)))
    return joined
