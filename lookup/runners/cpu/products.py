"""The operations that read packed weights: matmuls, a block of outputs at a time, and embedding lookups."""

from typing import NamedTuple

import numpy as np
from numba import types

from lookup.jit import kernel
from lookup.runners.cpu.buffers import Scratch
from lookup.runners.cpu.float_panels import one_panel_tile, two_panel_tile
from lookup.runners.cpu.integer_panels import integer_tile
from lookup.runners.cpu.operations import Array
from lookup.runners.cpu.packing import BLOCK, Layout, Packed
from lookup.runners.cpu.simd import HAS_AVX512, IS_AMD, LANES, Emitter, Value, instruction, load, splat, store
from lookup.runners.cpu.tiles import FEW_ROWS, PANEL, TILE_ROWS

PREFETCH_BYTES = 2048
# For each of two streams of floats: the best found on Zen 4, on Zen 3 and on Skylake.
STREAM_PREFETCH_BYTES = (256 if HAS_AVX512 else 1024) if IS_AMD else 2048
INTEGER_ROWS = 128  # whose sums stay in the L1 cache
_INTEGER_FEW_ROWS = 4

# The rows `first` to `last` are multiplied by matrix number `matrix`.
GROUP = np.dtype([(name, np.int64) for name in ("matrix", "first", "last")])


class Matmul(NamedTuple):
    """`out = x @ weights + bias`. It has a task for each block of each group."""

    out: Array
    x: Array  # as `operands.py` lays it out
    weights: Packed
    groups: Array
    adds: int  # whether what `out` holds is added
    tile: Array = Scratch((INTEGER_ROWS * PANEL,))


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
    if rows <= FEW_ROWS:
        # A panel from each half, so that a thread's run of blocks is two unbroken streams.
        x = op.x[0, start]
        two_panel_tile(layout, op.tile, x, stride, rows, panels[block], half * size, depth, STREAM_PREFETCH_BYTES, pace)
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
    streams = 2 if last - group["first"] <= _INTEGER_FEW_ROWS else 1  # as for floats
    for turn in range(2 // streams):
        panel = block if streams == 2 else 2 * block + turn
        for first in range(group["first"], last, INTEGER_ROWS):
            count = min(INTEGER_ROWS, last - first)
            apart = half * panels.shape[1]
            for i in range(0, streams * count * PANEL, LANES):
                store(op.tile, i, splat(0.0))
            x = op.x[0, first]
            ahead = 2 * PREFETCH_BYTES // streams
            integer_tile(layout, op.tile, x, len(op.x), count, panels[panel], streams, apart, depth, ahead)
            for side in range(streams):
                _finish(op, group["matrix"], panel + side * half, first, count, side * count * PANEL, PANEL)


@kernel
def _finish(op: Matmul, matrix: int, panel: int, first: int, count: int, source: int, stride: int) -> None:
    """The epilogue: scale a tile, add the bias, and write it to `op.out`."""
    for i in range(0, PANEL, LANES):
        column = panel * PANEL + i
        scale = load(op.weights.scales[matrix], column)
        bias = load(op.weights.bias[matrix], column)
        for row in range(count):
            result = load(op.tile, source + row * stride + i) * scale + bias
            out = op.out[first + row]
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
