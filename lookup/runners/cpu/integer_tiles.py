"""The inner loops of an integer matmul. A tile of a few rows by one panel keeps a block's integer sums in registers.

A row's integer sums are exact, and its scaled sums are added in the order of the blocks, so its result never depends on
the tile's shape or on the other rows. Both loops compute `out[row] += x[:, row] @ weights`, where x is quantized and
has `stride` rows to a block. Meanwhile they prefetch, `ahead` bytes past what they read.
"""

from collections.abc import Iterator

from llvmlite import ir
from numba import types
from numba.core import cgutils

from lookup.jit import emit_prefetch
from lookup.models.quantized import BLOCK_COLUMNS
from lookup.runners.cpu.buffers import CACHE_LINE
from lookup.runners.cpu.dots import ShortSums
from lookup.runners.cpu.integer_panels import QUADS, IntegerLayout
from lookup.runners.cpu.operands import QUANTIZED, SCALE, START, SUM
from lookup.runners.cpu.simd import FLOATS, I32, I64, LANES, WORDS, Emitter, Value, instruction
from lookup.runners.cpu.tiles import PANEL, cases

SHORT_HEIGHT = 6  # the most rows of a tile that unpacks its own codes: 16 registers hold no more
TALL_HEIGHT = 4  # the rows of a tile that reads unpacked codes. More are no faster.
UNPACKED_WORDS = PANEL * (2 * QUADS + 3)  # two digits of each quad, two scales and an offset
_VECTORS = range(PANEL // LANES)


class _Block:
    """A block of a panel. Each of its vectors is unpacked where it is used."""

    def __init__(self, e: Emitter, layout: IntegerLayout, stretch: Value, number: Value) -> None:
        self.layout = layout
        self._e = e
        self._stretch = stretch
        self._number = number

    def codes(self, vector: int, quad: int, digit: int) -> Value:
        codes = self.layout.emit_codes(self._e, self._stretch, self._number, vector, quad)
        return self.layout.dot.digit(self._e, codes, self.layout.highest, digit)

    def factor(self, name: str, vector: int, k: int) -> Value:
        return self.layout.emit_factor(self._e, name, self._stretch, self._number, vector, k)

    def prefetch(self, ahead: Value) -> None:
        e = self._e
        pace = -(-self.layout.panel_bytes(self.layout.stretch) * BLOCK_COLUMNS // self.layout.stretch)
        start = e.at(e.at(self._stretch, ahead), self._number, pace)
        for i in range(0, pace, CACHE_LINE):
            emit_prefetch(e.builder, e.at(start, i))


class _Unpacked:
    """A block that is unpacked once, into UNPACKED_WORDS of scratch memory, for many tiles to read."""

    def __init__(self, e: Emitter, block: _Block, scratch: Value) -> None:
        layout = self.layout = block.layout
        self._e = e
        self._scratch = scratch
        self._cells: dict[tuple[object, ...], Value] = {}
        for vector in _VECTORS:
            for quad in range(QUADS):
                for digit in range(layout.dot.digits(layout.highest)):
                    self._keep((vector, quad, digit), block.codes(vector, quad, digit))
            for k in range(0, BLOCK_COLUMNS, layout.unit):
                self._keep(("scale", vector, k), block.factor("scale", vector, k))
            if layout.format.offsets:
                self._keep(("offset", vector, 0), block.factor("offset", vector, 0))

    def codes(self, vector: int, quad: int, digit: int) -> Value:
        return self._e.load(self._cells[vector, quad, digit], WORDS)

    def factor(self, name: str, vector: int, k: int) -> Value:
        return self._e.load(self._cells[name, vector, k])

    def _keep(self, key: tuple[object, ...], vector: Value) -> None:
        self._cells[key] = self._e.at(self._scratch, len(self._cells) * LANES)
        self._e.store(vector, self._cells[key])


def emit_short_tile(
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
    """For up to SHORT_HEIGHT rows, and `panels` panels that lie `apart`. `out` is [panel, row, output]."""
    b = e.builder
    for height in cases(e, count, range(1, SHORT_HEIGHT + 1)):
        with layout.blocks(e, depth) as (number, offset, in_stretch), cgutils.for_range(b, panels) as panel:
            block = _Block(e, layout, e.at(e.at(weights, panel.index, apart), offset), in_stretch)
            block.prefetch(ahead)
            rows = e.at(x, b.mul(number, stride), QUANTIZED.itemsize)
            _multiply_block(e, block, e.at(out, panel.index, height * PANEL), rows, height)


def emit_tall_tile(
    e: Emitter,
    layout: IntegerLayout,
    out: Value,
    x: Value,
    stride: Value,
    count: Value,
    weights: Value,
    depth: Value,
    ahead: Value,
    scratch: Value,
) -> None:
    """For a multiple of TALL_HEIGHT rows, and one panel."""
    b = e.builder
    with layout.blocks(e, depth) as (number, offset, in_stretch):
        block = _Block(e, layout, e.at(weights, offset), in_stretch)
        block.prefetch(ahead)
        unpacked = _Unpacked(e, block, scratch)
        with cgutils.for_range_slice(b, I64(0), count, I64(TALL_HEIGHT)) as (row, _):
            rows = e.at(x, b.add(b.mul(number, stride), row), QUANTIZED.itemsize)
            _multiply_block(e, unpacked, e.at(out, row, PANEL), rows, TALL_HEIGHT)


short_tile = instruction(types.void)(emit_short_tile)
tall_tile = instruction(types.void)(emit_tall_tile)


def _multiply_block(e: Emitter, block: _Block | _Unpacked, out: Value, x: Value, height: int) -> None:
    b = e.builder
    layout = block.layout
    records = [e.at(x, row * QUANTIZED.itemsize) for row in range(height)]
    for k in range(0, BLOCK_COLUMNS, layout.unit):
        exact = _integer_sums(e, block, records, k)
        scales = [block.factor("scale", vector, k) for vector in _VECTORS]
        offsets = [block.factor("offset", vector, 0) for vector in _VECTORS if layout.format.offsets]
        for row, record in enumerate(records):
            scale, total = (e.splat(e.load(e.at(record, field), ir.FloatType())) for field in (SCALE, SUM))
            for vector in _VECTORS:
                cell = e.at(out, row * PANEL + vector * LANES)
                term = b.sitofp(exact[row, vector], FLOATS)
                result = e.multiply_add(term, b.fmul(scales[vector], scale), e.load(cell))
                e.store(e.multiply_add(offsets[vector], total, result) if offsets else result, cell)


def _integer_sums(e: Emitter, block: _Block | _Unpacked, records: list[Value], k: int) -> dict[tuple[int, int], Value]:
    """By row and vector: the dots of the levels with the activations, in the unit that starts at column k."""
    layout = block.layout
    dot = layout.dot
    cells = [(row, vector) for row in range(len(records)) for vector in _VECTORS]

    def word(row: int, place: int) -> Value:
        return e.splat(e.load(e.at(records[row], place), I32))

    def start(row: int) -> Value:
        return word(row, START + 4 * (k // layout.unit)) if layout.zero else WORDS(None)

    starts_in_sums = layout.wraps or not isinstance(dot, ShortSums)  # These take a single run.
    exact = dict.fromkeys(cells, WORDS(None))
    for digit, quads in _runs(layout, k):
        sums = {}
        for quad in quads:
            codes = [block.codes(vector, quad, digit) for vector in _VECTORS]
            for row in range(len(records)):
                activations = word(row, 4 * quad)
                for vector in _VECTORS:
                    if quad == quads.start:
                        sums[row, vector] = start(row) if starts_in_sums else WORDS(None)
                    sums[row, vector] = dot.add(e, sums[row, vector], codes[vector], activations)
        exact = {cell: e.builder.add(exact[cell], dot.total(e, sums[cell], digit)) for cell in cells}
    if starts_in_sums:
        return exact
    return {(row, vector): e.builder.add(exact[row, vector], start(row)) for row, vector in cells}


def _runs(layout: IntegerLayout, k: int) -> Iterator[tuple[int, range]]:
    """Each digit and range of quads that is added up in one sum, for the unit that starts at column k."""
    quads = range(k // 4, (k + layout.unit) // 4)
    length = QUADS if layout.wraps else layout.dot.run(layout.highest)
    for digit in range(layout.dot.digits(layout.highest)):
        for first in range(0, len(quads), length):
            yield digit, quads[first : first + length]
