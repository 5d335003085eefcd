"""The operations that read packed weights: matmuls, a block of outputs at a time, and embedding lookups."""

from typing import NamedTuple

import numpy as np
from numba import types

from lookup.jit import kernel
from lookup.runners.cpu.buffers import Scratch
from lookup.runners.cpu.float_panels import one_panel_tile, two_panel_tile
from lookup.runners.cpu.integer_tiles import SHORT_HEIGHT, TALL_HEIGHT, UNPACKED_WORDS, short_tile, tall_tile
from lookup.runners.cpu.operations import Array
from lookup.runners.cpu.packing import BLOCK, Layout, Packed
from lookup.runners.cpu.simd import LANES, Emitter, Value, instruction, load, splat, store
from lookup.runners.cpu.streaming import AHEAD, STREAMS
from lookup.runners.cpu.tiles import FEW_ROWS, PANEL, TILE_ROWS

PREFETCH_BYTES = 2048
INTEGER_ROWS = 128  # whose sums stay in the L1 cache
_STREAMED_ROWS = 2  # Up to here, an integer matmul waits for memory.

# The rows `first` to `last` are multiplied by matrix number `matrix`.
GROUP = np.dtype([(name, np.int64) for name in ("matrix", "first", "last")])


class Matmul(NamedTuple):
    """`out = x @ weights + bias`. It has a task for each block of each group."""

    out: Array
    x: Array  # as `operands.py` lays it out
    weights: Packed
    groups: Array
    adds: int  # whether what `out` holds is added
    streaming: np.ndarray  # see `streaming.py`
    tile: Array = Scratch((INTEGER_ROWS * PANEL,))
    unpacked: Array = Scratch((UNPACKED_WORDS,))


@kernel
def float_streams(rows: int) -> int:
    """With two streams, a task's panels are one from each half of the matrix. With one, they are neighbours."""
    return 2 if rows <= FEW_ROWS else 1


@kernel
def integer_streams(rows: int, streaming: np.ndarray) -> int:
    return int(streaming[STREAMS]) if rows <= _STREAMED_ROWS else 1


@kernel
def multiply_floats(op: Matmul, task: int) -> None:
    layout = op.weights.layout
    depth = op.weights.depth
    half = op.weights.panels.shape[1] // 2
    group = op.groups[task // half]
    block = task % half
    panels = op.weights.panels[group["matrix"]]
    start = group["first"]
    rows = group["last"] - group["first"]
    stride = len(op.x)
    size = panels.shape[1]
    pace = size // depth
    if float_streams(rows) == 2:
        # A panel from each half, so that a thread's run of blocks is two unbroken streams.
        x = op.x[0, start]
        two_panel_tile(layout, op.tile, x, stride, rows, panels[block], half * size, depth, op.streaming[AHEAD], pace)
        for side in range(2):
            _finish(op, group["matrix"], side * half + block, start, rows, side * PANEL, BLOCK)
        return
    passes = (rows + TILE_ROWS - 1) // TILE_ROWS
    for panel in range(2 * block, 2 * block + 2):
        for part in range(passes):
            first = start + rows * part // passes
            count = start + rows * (part + 1) // passes - first
            # With several passes over a panel, each fetches its share of the next, so memory is never idle.
            ahead = PREFETCH_BYTES if passes == 1 else size * (passes + part) // passes
            one_panel_tile(
                layout, op.tile, op.x[0, first], stride, count, panels[panel], 0, depth, ahead, -(-pace // passes)
            )
            _finish(op, group["matrix"], panel, first, count, 0, BLOCK)


@kernel
def multiply_integers(op: Matmul, task: int) -> None:
    layout = op.weights.layout
    depth = op.weights.depth
    half = op.weights.panels.shape[1] // 2
    group = op.groups[task // half]
    block = task % half
    panels = op.weights.panels[group["matrix"]]
    last = group["last"]
    stride = len(op.x)
    streamed = last - group["first"] <= _STREAMED_ROWS
    streams = integer_streams(last - group["first"], op.streaming)
    ahead = op.streaming[AHEAD] if streamed else 2 * PREFETCH_BYTES
    apart = half * panels.shape[1]
    for turn in range(2 // streams):
        panel = block if streams == 2 else 2 * block + turn
        for first in range(group["first"], last, INTEGER_ROWS):
            count = min(INTEGER_ROWS, last - first)
            for i in range(0, streams * count * PANEL, LANES):
                store(op.tile, i, splat(0.0))
            done = 0
            if count > 2 * SHORT_HEIGHT:
                done = count - count % TALL_HEIGHT
                tall_tile(layout, op.tile, op.x[0, first], stride, done, panels[panel], depth, ahead, op.unpacked)
            for passes in range((count - done + SHORT_HEIGHT - 1) // SHORT_HEIGHT, 0, -1):
                rows = (count - done + passes - 1) // passes
                out = op.tile[done * PANEL :]
                x = op.x[0, first + done]
                short_tile(layout, out, x, stride, rows, panels[panel], streams, apart, depth, ahead)
                done += rows
            for side in range(streams):
                _finish(op, group["matrix"], panel + side * half, first, count, side * count * PANEL, PANEL)


@kernel
def _finish(op: Matmul, matrix: int, panel: int, first: int, count: int, source: int, stride: int) -> None:
    """The epilogue: scale a tile, add the bias, and write it to `op.out`."""
    scales = op.weights.scales[matrix]
    bias = op.weights.bias[matrix]
    for row in range(count):
        out = op.out[first + row]
        for i in range(0, PANEL, LANES):
            column = panel * PANEL + i
            result = load(op.tile, source + row * stride + i) * load(scales, column) + load(bias, column)
            store(out, column, result + load(out, column) if op.adds else result)


class Embed(NamedTuple):
    out: Array
    tokens: Array
    table: Packed
    scale: float


@kernel
def embed(op: Embed, row: int) -> None:
    table = op.table
    token = op.tokens[row]
    out = op.out[row]
    _unpack_row(table.layout, out, table.panels[0, token // PANEL], token % PANEL, table.depth)
    for i in range(0, table.depth, LANES):
        store(out, i, load(out, i) * splat(table.scales[0, token]) * splat(op.scale))


@instruction(types.void)
def _unpack_row(e: Emitter, layout: Layout, out: Value, panel: Value, output: Value, depth: Value) -> None:
    layout.emit_row(e, out, panel, output, depth)
