"""Panels of quantized weights, which stay packed and are multiplied in integers.

A panel is PANEL outputs, stored one stretch of columns after another. A stretch is a span, but at least a block:

    scales, offsets, scale steps, offset steps      [span or group, output], those that the format has
    codes                                           [block, vector of LANES outputs, plane, output, quad]

A block is 32 columns, so an output has eight quads in it. A plane has a byte for each column of a quad, and holds as
many quads as fit: two quads' low four bits, eight quads' fifth bits, or four quads' fifth and sixth.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from llvmlite import ir
from numba.core import cgutils

from lookup.models.matrix import Weights
from lookup.models.quantized import BLOCK_COLUMNS, Quantization, Quantized
from lookup.runners.cpu.dots import Dot, ShortSums, look_up
from lookup.runners.cpu.simd import FLOATS, I8, I64, LANES, WORDS, Emitter, Value, words
from lookup.runners.cpu.tiles import PANEL

QUADS = BLOCK_COLUMNS // 4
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
    def wraps(self) -> bool:
        """Whether a unit takes one pair of 16-bit sums, which may overflow on the way since their results fit."""
        if not (self.zero and isinstance(self.dot, ShortSums) and self.dot.digits(self.highest) == 1):
            return False
        return self.unit // 2 * 127 * max(self.zero, self.highest - self.zero) < 2**15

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
        quads = weights.codes.contiguous().view(torch.int32).unflatten(1, (-1, QUADS))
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

    def emit_codes(self, e: Emitter, stretch: Value, block: Value, vector: Value | int, quad: int) -> Value:
        """One quad of a vector of outputs, with a byte for each code."""
        b = e.builder
        planes = e.at(self.codes_at(e, stretch, block), vector, self.block_bytes // 2)
        codes = WORDS(None)
        low = 0
        for width in _FIELDS[self.format.bits]:
            plane, shift = divmod(quad * width, 8)
            field = e.load(e.at(planes, (low + plane) * 4 * LANES), WORDS)
            field = b.lshr(field, words(shift - low)) if shift >= low else b.shl(field, words(low - shift))
            codes = b.or_(codes, b.and_(field, words(0x01010101 * (2**width - 1 << low))))
            low += width
        table = self.format.table
        return look_up(e, [level + self._zero for level in table], codes) if table else codes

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
            for k in range(0, BLOCK_COLUMNS, 4):
                quads = self.emit_codes(e, stretch, block, vector, k // 4)
                codes = b.bitcast(b.extract_element(quads, lane), ir.VectorType(I8, 4))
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
