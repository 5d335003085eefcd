"""Panels of weights that are multiplied in fp32. Each weight keeps its published bits.

A panel is PANEL outputs, stored k by k, so a matmul reads it front to back. One k is:

    bf16          LANES words. Word j holds output j in its low half, and output LANES + j in its high half
    fp16, fp32    the outputs in order
    FP8           the same, a byte each. The panel starts with the fp32 scales of all its spans
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from lookup.jit import emit_prefetch
from lookup.models.matrix import Weights
from lookup.models.quantized import Quantized
from lookup.runners.cpu.operands import RUN, RUN_STRIDE
from lookup.runners.cpu.simd import FLOATS, I8, I64, LANES, SHORTS, WORDS, Emitter, Value, instruction, words
from lookup.runners.cpu.tiles import FEW_ROWS, PANEL, TILE_ROWS, Turns, accumulate, cases, zero_sums

_FP8_AS_HALF = 256  # An e4m3 float's bits, moved into an fp16, mean a number that is this many times too small.


@dataclass(frozen=True)
class FloatLayout:
    dtype: torch.dtype
    span: int = 0  # of FP8's scales

    def panel_bytes(self, depth: int) -> int:
        return PANEL * (depth * self.dtype.itemsize + (4 * depth // self.span if self.span else 0))

    def pack(self, weights: Weights) -> torch.Tensor:
        """Whole panels of rows, as [panel, byte]."""
        if isinstance(weights, Quantized):
            return torch.cat([_by_panel(weights.scales.float() * _FP8_AS_HALF), _by_panel(weights.codes)], dim=1)
        values = weights.to(self.dtype)
        if self.dtype == torch.bfloat16:
            values = values.unflatten(0, (-1, 2, LANES)).transpose(1, 2).flatten(0, 2)
        return _by_panel(values)

    def emit_vectors(self, e: Emitter, panel: Value, k: Value, depth: Value) -> list[Value]:
        """One k of a panel, as two vectors."""
        b = e.builder
        size = self.dtype.itemsize
        start = e.at(panel, k, PANEL * size)
        if self.dtype == torch.bfloat16:
            pairs = e.load(start, WORDS)
            return [b.bitcast(b.shl(pairs, words(16)), FLOATS), b.bitcast(b.and_(pairs, words(-1 << 16)), FLOATS)]
        if not self.span:
            return [e.load_as(e.at(start, half * LANES * size), self.dtype) for half in range(2)]
        scales = e.at(panel, b.udiv(k, I64(self.span)), 4 * PANEL)
        start = e.at(start, b.udiv(depth, I64(self.span)), 4 * PANEL)
        vectors = []
        for half in range(2):
            codes = b.sext(e.load(e.at(start, half * LANES), ir.VectorType(I8, LANES)), SHORTS)
            bits = b.and_(b.shl(codes, SHORTS([7] * LANES)), SHORTS([~(1 << 14)] * LANES))
            vectors.append(b.fmul(e.upcast(bits, torch.float16), e.load(e.at(scales, 4 * half * LANES))))
        return vectors

    def emit_row(self, e: Emitter, out: Value, panel: Value, output: Value, depth: Value) -> None:
        """Unpack the weights of one of a panel's outputs."""
        with cgutils.for_range(e.builder, depth) as loop:
            low, high = self.emit_vectors(e, panel, loop.index, depth)
            both = e.pick(low, high, range(PANEL))
            e.builder.store(e.builder.extract_element(both, output), e.at(out, loop.index))


def _by_panel(values: torch.Tensor) -> torch.Tensor:
    """[output, n] as the bytes of [panel, n, output in the panel]."""
    return values.reshape(-1, PANEL, values.shape[1]).transpose(1, 2).contiguous().flatten(1).view(torch.uint8)


def _tile(rows: range, panels: int) -> Callable[..., None]:
    """`out[row] = x[row] @ weights`, for `count` rows and `panels` panels that lie `apart`.

    x has `stride` rows to a run. Meanwhile it prefetches, starting `ahead` bytes past each panel and moving `pace`
    bytes for every k.
    """

    @instruction(types.void)
    def float_tile(
        e: Emitter,
        layout: FloatLayout,
        out: Value,
        x: Value,
        stride: Value,
        count: Value,
        weights: Value,
        apart: Value,
        depth: Value,
        ahead: Value,
        pace: Value,
    ) -> None:
        b = e.builder
        starts = [e.at(weights, apart, panel) for panel in range(panels)]

        @contextlib.contextmanager
        def loop(height: int) -> Turns:
            with cgutils.for_range_slice(b, I64(0), depth, I64(RUN)) as (first, run):
                left = e.at(x, b.mul(run, stride), RUN_STRIDE)
                with cgutils.for_range(b, e.least(b.sub(depth, first), RUN)) as turn:
                    k = b.add(first, turn.index)
                    for start in starts:
                        emit_prefetch(b, e.at(e.at(start, ahead), k, pace))
                    vectors = [vector for start in starts for vector in layout.emit_vectors(e, start, k, depth)]
                    yield [e.at(e.at(left, turn.index), row * RUN_STRIDE) for row in range(height)], vectors

        for height in cases(e, count, rows):
            sums = zero_sums(height, 2 * panels)
            accumulate(e, sums, loop(height), lambda row, column: e.at(out, row * 2 * PANEL + column * LANES))

    return float_tile


two_panel_tile = _tile(range(1, FEW_ROWS + 1), panels=2)
one_panel_tile = _tile(range(1, TILE_ROWS + 1), panels=1)
