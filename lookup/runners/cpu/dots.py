"""int8 dot products, with the best instructions that a processor has. All are exact, so all give the same bits.

A quad is four bytes in a 32-bit lane. A dot adds to each lane the products of its quad of codes, which have no sign,
with a quad of activations, which lie within ±127.
"""

import sys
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
    """`highest` is always the largest code that can occur."""

    lanes: int  # of one instruction

    def shift(self, highest: int) -> int:
        """What it subtracts from every code."""
        return 0

    def digits(self, highest: int) -> int:
        """In how many parts it multiplies a code."""
        return 1

    def digit(self, e: Emitter, codes: Value, highest: int, place: int) -> Value:
        """One of those parts, as `add` takes it."""
        return codes

    def run(self, highest: int) -> int:
        """How many quads' products are sure to fit in one sum."""
        return sys.maxsize

    @abstractmethod
    def add(self, e: Emitter, sums: Value, codes: Value, quads: Value) -> Value:
        """`sums`, and the dots of a vector of codes with a vector of activations."""

    def total(self, e: Emitter, sums: Value, place: int) -> Value:
        """What the sums of a digit are worth, as 32-bit integers."""
        return sums


def _intrinsic(e: Emitter, name: str, lanes: int, result: ir.IntType, *args: tuple[Value, ir.IntType]) -> Value:
    """Apply an instruction of so many `lanes` to vectors of words, which it reads as these types of element."""

    def vector_of(element: ir.IntType) -> ir.VectorType:
        return ir.VectorType(element, 32 * lanes // element.width)

    b = e.builder
    pieces = []
    for i in range(0, LANES, lanes):
        cut = [b.bitcast(e.pick(each, each, range(i, i + lanes)), vector_of(element)) for each, element in args]
        pieces.append(b.bitcast(e.call(name, vector_of(result), *cut), vector_of(I32)))
    return e.join(pieces)


class Vnni(Dot):
    def add(self, e: Emitter, sums: Value, codes: Value, quads: Value) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
        return _intrinsic(e, name, self.lanes, I32, (sums, I32), (codes, I32), (quads, I32))


class ArmDot(Dot):
    """It reads the codes with a sign."""

    def shift(self, highest: int) -> int:
        return 128 if highest > 127 else 0

    def digit(self, e: Emitter, codes: Value, highest: int, place: int) -> Value:
        return e.builder.xor(codes, words(0x01010101 * self.shift(highest)))

    def add(self, e: Emitter, sums: Value, codes: Value, quads: Value) -> Value:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return _intrinsic(e, name, self.lanes, I32, (sums, I32), (codes, I8), (quads, I8))


class ShortSums(Dot):
    """A lane is two 16-bit sums, one for each pair of bytes in a quad. Large codes go four bits at a time."""

    def digits(self, highest: int) -> int:
        return 1 if highest <= 127 else 2

    def digit(self, e: Emitter, codes: Value, highest: int, place: int) -> Value:
        if self.digits(highest) == 1:
            return codes
        return e.builder.and_(e.builder.lshr(codes, words(4 * place)), words(0x0F0F0F0F))

    def run(self, highest: int) -> int:
        return (2**15 - 1) // (2 * 127 * (highest if self.digits(highest) == 1 else 15))

    def add(self, e: Emitter, sums: Value, codes: Value, quads: Value) -> Value:
        b = e.builder
        return b.bitcast(b.add(b.bitcast(sums, _PAIRS), b.bitcast(self._pairs(e, codes, quads), _PAIRS)), WORDS)

    def total(self, e: Emitter, sums: Value, place: int) -> Value:
        b = e.builder
        return b.mul(b.add(b.ashr(b.shl(sums, words(16)), words(16)), b.ashr(sums, words(16))), words(16**place))

    def _pairs(self, e: Emitter, codes: Value, quads: Value) -> Value:
        b = e.builder
        eight = _PAIRS([8] * 2 * LANES)
        codes = b.bitcast(codes, _PAIRS)
        quads = b.bitcast(quads, _PAIRS)
        even = b.mul(b.and_(codes, _PAIRS([255] * 2 * LANES)), b.ashr(b.shl(quads, eight), eight))
        return b.bitcast(b.add(even, b.mul(b.lshr(codes, eight), b.ashr(quads, eight))), WORDS)


class Avx(ShortSums):
    """AVX2 and AVX-512 have an instruction for the pairs, and one for the total."""

    def add(self, e: Emitter, sums: Value, codes: Value, quads: Value) -> Value:
        return e.pin(super().add(e, sums, codes, quads))

    def total(self, e: Emitter, sums: Value, place: int) -> Value:
        name = "llvm.x86.avx512.pmaddw.d.512" if self.lanes == 16 else "llvm.x86.avx2.pmadd.wd"
        return _intrinsic(e, name, self.lanes, I32, (sums, I16), (words(0x10001 * 16**place), I16))

    def _pairs(self, e: Emitter, codes: Value, quads: Value) -> Value:
        name = "llvm.x86.avx512.pmaddubs.w.512" if self.lanes == 16 else "llvm.x86.avx2.pmadd.ub.sw"
        return _intrinsic(e, name, self.lanes, I16, (codes, I8), (quads, I8))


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
