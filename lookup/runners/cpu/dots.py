"""int8 dot products, with the best instructions that a processor has. All are exact, so all give the same bits.

A quad is four bytes in a 32-bit lane. A dot adds to each lane the products of its quad of codes, which have no sign,
with a quad of activations, which lie within ±127.
"""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass

from llvmlite import ir

from lookup.runners.cpu.simd import FEATURES, I8, I16, I32, LANES, WORDS, Emitter, Value, words

_PAIRS = ir.VectorType(I16, 2 * LANES)
_SHUFFLES = {
    "avx512bw": ("llvm.x86.avx512.pshuf.b.512", 16),
    "avx2": ("llvm.x86.avx2.pshuf.b", 8),
    "neon": ("llvm.aarch64.neon.tbl1.v16i8", 4),
}


@dataclass(frozen=True)
class Dot(ABC):
    lanes: int  # of one instruction

    def shift(self, highest: int) -> int:
        """What it subtracts from every code, if none is above `highest`."""
        return 0

    def prepare(self, e: Emitter, codes: list[Value], highest: int) -> list[Value]:
        """The work that all rows of activations share."""
        return codes

    @abstractmethod
    def add(self, e: Emitter, total: Value, prepared: list[Value], quads: list[Value], highest: int) -> Value:
        """`total` and the dots of each vector of codes with its vector of activations."""


def _intrinsic(e: Emitter, name: str, lanes: int, result: ir.IntType, *args: tuple[Value, ir.IntType]) -> Value:
    """Apply an instruction of so many `lanes` to vectors of words, which it reads as these types of element."""

    def vector_of(element: ir.IntType) -> ir.VectorType:
        return ir.VectorType(element, 32 * lanes // element.width)

    b = e.builder
    pieces = []
    for i in range(0, LANES, lanes):
        cut = [b.bitcast(e.pick(each, each, range(i, i + lanes)), vector_of(element)) for each, element in args]
        pieces.append(b.bitcast(e.call(name, vector_of(result), *cut), vector_of(I32)))
    while len(pieces) > 1:
        pieces = [e.pick(pieces[i], pieces[i + 1], range(2 * pieces[0].type.count)) for i in range(0, len(pieces), 2)]
    return pieces[0]


class Vnni(Dot):
    def add(self, e: Emitter, total: Value, prepared: list[Value], quads: list[Value], highest: int) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
        for codes, quad in zip(prepared, quads, strict=True):
            total = _intrinsic(e, name, self.lanes, I32, (total, I32), (codes, I32), (quad, I32))
        return total


class ArmDot(Dot):
    """It reads the codes with a sign."""

    def shift(self, highest: int) -> int:
        return 128 if highest > 127 else 0

    def prepare(self, e: Emitter, codes: list[Value], highest: int) -> list[Value]:
        return [e.builder.xor(each, words(0x01010101 * self.shift(highest))) for each in codes]

    def add(self, e: Emitter, total: Value, prepared: list[Value], quads: list[Value], highest: int) -> Value:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        for codes, quad in zip(prepared, quads, strict=True):
            total = _intrinsic(e, name, self.lanes, I32, (total, I32), (codes, I8), (quad, I8))
        return total


class ShortSums(Dot):
    """Adds pairs of products in 16 bits, for as long as they are sure to fit. Large codes go a half at a time."""

    def prepare(self, e: Emitter, codes: list[Value], highest: int) -> list[Value]:
        if highest <= 127:
            return codes
        return [e.builder.and_(e.builder.lshr(each, words(by)), words(0x0F0F0F0F)) for by in (0, 4) for each in codes]

    def add(self, e: Emitter, total: Value, prepared: list[Value], quads: list[Value], highest: int) -> Value:
        b = e.builder
        count = len(quads)
        run = (2**15 - 1) // (2 * 127 * (highest if len(prepared) == count else 15))
        for half, start in enumerate(range(0, len(prepared), count)):
            products = [self._pairs(e, codes, quad) for codes, quad in zip(prepared[start:], quads, strict=False)]
            for first in range(0, count, run):
                sums = functools.reduce(b.add, (b.bitcast(each, _PAIRS) for each in products[first : first + run]))
                total = b.add(total, self._widen(e, b.bitcast(sums, WORDS), 16**half))
        return total

    def _pairs(self, e: Emitter, codes: Value, quad: Value) -> Value:
        b = e.builder
        eight = _PAIRS([8] * 2 * LANES)
        codes = b.bitcast(codes, _PAIRS)
        quad = b.bitcast(quad, _PAIRS)
        even = b.mul(b.and_(codes, _PAIRS([255] * 2 * LANES)), b.ashr(b.shl(quad, eight), eight))
        return b.bitcast(b.add(even, b.mul(b.lshr(codes, eight), b.ashr(quad, eight))), WORDS)

    def _widen(self, e: Emitter, sums: Value, factor: int) -> Value:
        b = e.builder
        return b.mul(b.add(b.ashr(b.shl(sums, words(16)), words(16)), b.ashr(sums, words(16))), words(factor))


class Avx(ShortSums):
    """AVX2 and AVX-512 have an instruction for each of the two steps."""

    def _pairs(self, e: Emitter, codes: Value, quad: Value) -> Value:
        name = "llvm.x86.avx512.pmaddubs.w.512" if self.lanes == 16 else "llvm.x86.avx2.pmadd.ub.sw"
        return _intrinsic(e, name, self.lanes, I16, (codes, I8), (quad, I8))

    def _widen(self, e: Emitter, sums: Value, factor: int) -> Value:
        name = "llvm.x86.avx512.pmaddw.d.512" if self.lanes == 16 else "llvm.x86.avx2.pmadd.wd"
        return _intrinsic(e, name, self.lanes, I32, (sums, I16), (words(0x10001 * factor), I16))


# By the processor's feature that each needs, the fastest first.
DOTS = {"avx512vnni": Vnni(16), "avxvnni": Vnni(8), "avx512bw": Avx(16), "avx2": Avx(8), "dotprod": ArmDot(4)}
USABLE_DOTS = [*(dot for feature, dot in DOTS.items() if feature in FEATURES), ShortSums(LANES)]


def look_up(e: Emitter, table: list[int], codes: Value) -> Value:
    """Replace each byte, which is below 16, by its entry."""
    b = e.builder
    kind = ir.VectorType(I8, 4 * LANES)
    for feature, (name, lanes) in _SHUFFLES.items():
        if feature in FEATURES:
            return _intrinsic(e, name, lanes, I8, (b.bitcast(kind(table * (LANES // 4)), WORDS), I8), (codes, I8))
    codes = b.bitcast(codes, kind)
    result = kind(None)
    for code, entry in enumerate(table):
        result = b.select(b.icmp_unsigned("==", codes, kind([code] * kind.count)), kind([entry] * kind.count), result)
    return b.bitcast(result, WORDS)
