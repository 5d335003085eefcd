"""Panels of quantized weights, which stay packed and are multiplied in integers.

A panel is PANEL outputs, stored one stretch of columns after another. A stretch is a span, but at least a block:

    scales, offsets, scale steps, offset steps      [span or group, output], those that the format has
    codes                                           [block, vector of LANES outputs, plane, output, quad]

A block is 32 columns, so an output has eight quads in it. A plane has a byte for each column of a quad, and holds as
many quads as fit: two quads' low four bits, eight quads' fifth bits, or four quads' fifth and sixth.

A matmul unpacks a block into registers once, and passes every row of activations over it. A row's integer sums are
exact, and its scaled sums are added in the order of the blocks, so its result never depends on the other rows.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from lookup.jit import emit_prefetch
from lookup.models.matrix import Weights
from lookup.models.quantized import BLOCK_COLUMNS, Quantization, Quantized
from lookup.runners.cpu.buffers import CACHE_LINE
from lookup.runners.cpu.dots import Dot, look_up
from lookup.runners.cpu.operands import QUANTIZED, SCALE, START, SUM
from lookup.runners.cpu.simd import FLOATS, HAS_AVX512, I8, I32, I64, LANES, WORDS, Emitter, Value, instruction, words
from lookup.runners.cpu.tiles import PANEL

_QUADS = BLOCK_COLUMNS // 4
_FIELDS = {4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}  # the bits of a code, from the lowest


@dataclass(frozen=True)
class IntegerLayout:
    format: Quantization
    dot: Dot

    @property
    def unit(self) -> int:
        """The columns of a block that share a scale."""
        return min(BLOCK_COLUMNS, self.format.group or self.format.span)

    @property
    def zero(self) -> int:
        """The code that means 0, as the dot sees codes."""
        return self._zero - self.dot.shift(self.highest)

    @property
    def highest(self) -> int:
        return max(self.format.table) + self._zero if self.format.table else int(2**self.format.bits) - 1

    @property
    def _zero(self) -> int:
        return -min(self.format.table) if self.format.table else self.format.zero

    @property
    def stretch(self) -> int:
        return max(self.format.span, BLOCK_COLUMNS)

    @property
    def block_bytes(self) -> int:
        return PANEL * BLOCK_COLUMNS * self.format.bits // 8

    @property
    def places(self) -> dict[str, int]:
        """Where each part of a stretch starts, by its name in `Quantized`."""
        f = self.format
        places = {}
        place = 0
        factors = self.stretch // f.span * f.scale_dtype.itemsize
        steps = self.stretch // f.group if f.group else 0
        sizes = {"scales": factors, "offsets": factors * f.offsets, "scale_steps": steps}
        for name, size in (sizes | {"offset_steps": steps * f.offsets, "codes": 1}).items():
            if size:
                places[name] = place
                place = place + PANEL * size
        return places

    def panel_bytes(self, depth: int) -> int:
        return depth // self.stretch * self.places["codes"] + depth // BLOCK_COLUMNS * self.block_bytes

    def pack(self, weights: Weights) -> torch.Tensor:
        """Whole panels of rows, as [panel, byte]."""
        assert isinstance(weights, Quantized)
        panels = weights.shape[0] // PANEL
        stretches = weights.shape[1] // self.stretch
        parts = [getattr(weights, name).reshape(panels, PANEL, -1).transpose(1, 2) for name in list(self.places)[:-1]]
        quads = weights.codes.contiguous().view(torch.int32).unflatten(1, (-1, _QUADS))
        planes = []
        low = 0
        for width in _FIELDS[self.format.bits]:
            field = quads >> low & 0x01010101 * (2**width - 1) if width < 8 else quads
            plane = field[..., :: 8 // width]
            for i in range(1, 8 // width):
                plane = plane | field[..., i :: 8 // width] << i * width
            planes.append(plane)
            low += width
        parts.append(torch.cat(planes, dim=2).unflatten(0, (panels, 2, LANES)).permute(0, 3, 1, 4, 2))
        as_bytes = [part.reshape(-1).view(torch.uint8).view(panels, stretches, -1) for part in parts]
        return torch.cat(as_bytes, dim=2).flatten(1)

    @contextlib.contextmanager
    def blocks(self, e: Emitter, depth: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Loop over a panel's blocks: a block's number, its stretch's offset, and its number in the stretch."""
        b = e.builder
        each = I64(self.stretch // BLOCK_COLUMNS)
        with cgutils.for_range(b, b.udiv(depth, I64(BLOCK_COLUMNS))) as loop:
            offset = b.mul(b.udiv(loop.index, each), I64(self.panel_bytes(self.stretch)))
            yield loop.index, offset, b.urem(loop.index, each)

    def codes_at(self, e: Emitter, stretch: Value, block: Value) -> Value:
        return e.at(e.at(stretch, self.places["codes"]), block, self.block_bytes)

    def emit_codes(self, e: Emitter, stretch: Value, block: Value, vector: Value | int) -> list[Value]:
        """A vector for each quad, with a byte for each code."""
        b = e.builder
        planes = e.at(self.codes_at(e, stretch, block), vector, self.block_bytes // 2)
        quads = [WORDS(None)] * _QUADS
        low = 0
        for width in _FIELDS[self.format.bits]:
            for quad in range(_QUADS):
                plane, shift = divmod(quad * width, 8)
                field = e.load(e.at(planes, (low + plane) * 4 * LANES), WORDS)
                field = b.lshr(field, words(shift - low)) if shift >= low else b.shl(field, words(low - shift))
                quads[quad] = b.or_(quads[quad], b.and_(field, words(0x01010101 * (2**width - 1 << low))))
            low += width
        if table := self.format.table:
            return [look_up(e, [level + self._zero for level in table], quad) for quad in quads]
        return quads

    def emit_factor(self, e: Emitter, name: str, stretch: Value, block: Value, vector: Value | int, k: int) -> Value:
        """The "scale" or the "offset" of the block's column k, times its step."""
        b = e.builder
        f = self.format

        def address(part: str, columns: int, size: int) -> Value:
            number = b.udiv(b.add(b.mul(block, I64(BLOCK_COLUMNS)), I64(k)), I64(columns))
            return e.at(e.at(e.at(stretch, self.places[part]), number, PANEL * size), vector, LANES * size)

        factor = e.load_as(address(f"{name}s", f.span, f.scale_dtype.itemsize), f.scale_dtype)
        if not f.group:
            return factor
        return b.fmul(factor, b.sitofp(e.load(address(f"{name}_steps", f.group, 1), ir.VectorType(I8, LANES)), FLOATS))

    def emit_row(self, e: Emitter, out: Value, panel: Value, output: Value, depth: Value) -> None:
        """Dequantize the weights of one of a panel's outputs."""
        b = e.builder
        vector = b.udiv(output, I64(LANES))
        lane = b.urem(output, I64(LANES))
        with self.blocks(e, depth) as (number, offset, block):
            stretch = e.at(panel, offset)
            quads = self.emit_codes(e, stretch, block, vector)
            for k in range(0, BLOCK_COLUMNS, 4):
                codes = b.bitcast(b.extract_element(quads[k // 4], lane), ir.VectorType(I8, 4))
                levels = b.sitofp(
                    b.sub(b.zext(e.pick(codes, codes, [0, 1, 2, 3] * (LANES // 4)), WORDS), words(self._zero)), FLOATS
                )
                weights = b.fmul(
                    levels, e.splat(b.extract_element(self.emit_factor(e, "scale", stretch, block, vector, k), lane))
                )
                if self.format.offsets:
                    weights = b.fadd(
                        weights,
                        e.splat(b.extract_element(self.emit_factor(e, "offset", stretch, block, vector, k), lane)),
                    )
                e.store(e.pick(weights, weights, range(4)), e.at(e.at(out, number, BLOCK_COLUMNS), k))


def emit_tile(
    e: Emitter,
    layout: IntegerLayout,
    out: Value,
    x: Value,
    stride: Value,
    count: Value,
    weights: Value,
    panels: Value,
    apart: Value,
    depth: Value,
    ahead: Value,
) -> None:
    """`out[panel, row] += x[:, row] @ weights`, for `count` rows and `panels` panels that lie `apart`.

    x is quantized, with `stride` rows to a block. Meanwhile it prefetches, `ahead` bytes past what it reads.
    """
    b = e.builder
    # Both vectors' codes at once, where the registers hold them.
    together = HAS_AVX512 and len(layout.dot.prepare(e, [WORDS(None)], layout.highest)) == 1
    with layout.blocks(e, depth) as (number, offset, block), cgutils.for_range(b, panels) as panel:
        stretch = e.at(e.at(weights, panel.index, apart), offset)
        quantized_x = e.at(x, b.mul(number, stride), QUANTIZED.itemsize)
        pace = -(-layout.panel_bytes(layout.stretch) * BLOCK_COLUMNS // layout.stretch)
        for i in range(0, pace, CACHE_LINE):
            emit_prefetch(b, e.at(e.at(e.at(stretch, ahead), block, pace), i))
        sums = e.at(out, b.mul(panel.index, count), PANEL)
        for vectors in [[0, 1]] if together else [[0], [1]]:
            _multiply_block(e, layout, sums, quantized_x, count, stretch, block, vectors)


integer_tile = instruction(types.void)(emit_tile)


def _multiply_block(
    e: Emitter,
    layout: IntegerLayout,
    out: Value,
    x: Value,
    count: Value,
    stretch: Value,
    block: Value,
    vectors: list[int],
) -> None:
    b = e.builder
    dot = layout.dot
    units = range(0, BLOCK_COLUMNS, layout.unit)
    codes = {}
    scales = {}
    offsets = {}
    for vector in vectors:
        quads = layout.emit_codes(e, stretch, block, vector)
        for k in units:
            codes[vector, k] = dot.prepare(e, quads[k // 4 : (k + layout.unit) // 4], layout.highest)
            scales[vector, k] = layout.emit_factor(e, "scale", stretch, block, vector, k)
        if layout.format.offsets:
            offsets[vector] = layout.emit_factor(e, "offset", stretch, block, vector, 0)

    with cgutils.for_range(b, count) as row:
        record = e.at(x, row.index, QUANTIZED.itemsize)
        quads = [e.splat(e.load(e.at(record, k), I32)) for k in range(0, BLOCK_COLUMNS, 4)]
        scale, total = (e.splat(e.load(e.at(record, field), ir.FloatType())) for field in (SCALE, SUM))
        for vector in vectors:
            cell = e.at(e.at(out, row.index, PANEL), vector * LANES)
            result = e.load(cell)
            for half, k in enumerate(units):
                start = e.splat(e.load(e.at(record, START + 4 * half), I32)) if layout.zero else WORDS(None)
                exact = dot.add(e, start, codes[vector, k], quads[k // 4 : (k + layout.unit) // 4], layout.highest)
                result = e.multiply_add(b.sitofp(exact, FLOATS), b.fmul(scales[vector, k], scale), result)
            e.store(e.multiply_add(offsets[vector], total, result) if offsets else result, cell)
