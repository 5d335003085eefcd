"""Attention's two inner loops. As in `tiles.py`, every sum runs in one fixed order, whatever the tile's shape.

`keys` and `values` are addressed through a table of offsets. Meanwhile each loop prefetches for the next task: half as
many keys as it reads, from `later` through `later_table`, and their values, which lie `gap` elements on. An even pace
in two streams is what keeps the memory busy.
"""

import contextlib

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from lookup.jit import emit_prefetch
from lookup.runners.cpu.buffers import CACHE_LINE
from lookup.runners.cpu.simd import I64, LANES, Emitter, Value, instruction
from lookup.runners.cpu.tiles import PANEL, TILE_ROWS, Turns, accumulate, cases, zero_sums

SCORE_ROWS, SCORE_KEYS = 3, 4


def _row(e: Emitter, rows: Value, table: Value, index: Value | int) -> Value:
    return e.at(rows, e.builder.load(e.at(table, index)))


def _add_across(e: Emitter, vectors: list[Value]) -> Value:
    """Four vectors' sums, as one vector of four. Each is added up in the same order."""

    def add_neighbours(a: Value, b: Value) -> Value:
        evens = [four + lane for four in range(0, LANES, 4) for lane in (0, 2, LANES, LANES + 2)]
        return e.builder.fadd(e.pick(a, b, evens), e.pick(a, b, (lane + 1 for lane in evens)))

    sums = add_neighbours(add_neighbours(*vectors[:2]), add_neighbours(*vectors[2:]))
    while half := sums.type.count // 8 * 4:
        sums = e.builder.fadd(e.pick(sums, sums, range(half)), e.pick(sums, sums, range(half, 2 * half)))
    return sums


def _score_tile(e: Emitter, scores: Value, width: Value, queries: Value, keys: list[Value], size: Value) -> None:
    b = e.builder
    cells = [[cgutils.alloca_once_value(b, zero) for zero in row] for row in zero_sums(SCORE_ROWS, len(keys))]
    with cgutils.for_range_slice(b, I64(0), size, I64(LANES)) as (i, _):
        left = [e.load(e.at(e.at(queries, row, size), i)) for row in range(SCORE_ROWS)]
        for column, key in enumerate(keys):
            right = e.load(e.at(key, i))
            for query, row_cells in zip(left, cells, strict=True):
                b.store(e.multiply_add(query, right, b.load(row_cells[column])), row_cells[column])
    for row, row_cells in enumerate(cells):
        e.store(_add_across(e, [b.load(cell) for cell in row_cells]), e.at(scores, row, width))


@instruction(types.void)
def score_tiles(
    e: Emitter,
    dtype: torch.dtype,
    scores: Value,
    width: Value,
    count: Value,
    queries: Value,
    size: Value,
    keys: Value,
    table: Value,
    length: Value,
    later: Value,
    later_table: Value,
    gap: Value,
    widened: Value,
) -> None:
    """`scores[:count, :length] = queries[:count] @ keys[table[:length]].T`, rounded up to whole tiles."""
    b = e.builder
    # The usual head sizes get loops of their own, unrolled and with every offset a constant.
    usual = b.or_(b.icmp_signed("==", size, I64(64)), b.icmp_signed("==", size, I64(128)))
    for choice in cases(e, b.select(usual, size, I64(0)), (64, 128, 0)):
        depth = I64(choice) if choice else size
        with cgutils.for_range_slice(b, I64(0), length, I64(SCORE_KEYS)) as (key, turn):
            fetched = [_row(e, later, e.at(later_table, turn, SCORE_KEYS // 2), i) for i in range(SCORE_KEYS // 2)]
            with cgutils.for_range_slice(b, I64(0), depth, I64(CACHE_LINE // dtype.itemsize)) as (i, _):
                for start in fetched:
                    emit_prefetch(b, e.at(start, i))
                    emit_prefetch(b, e.at(e.at(start, gap), i))
            rows = [_row(e, keys, e.at(table, key), i) for i in range(SCORE_KEYS)]
            if dtype != torch.float32:
                stored, rows = rows, [e.at(widened, i, depth) for i in range(SCORE_KEYS)]
                with cgutils.for_range_slice(b, I64(0), depth, I64(LANES)) as (i, _):
                    for source, target in zip(stored, rows, strict=True):
                        e.store(e.load_as(e.at(source, i), dtype), e.at(target, i))
            with cgutils.for_range_slice(b, I64(0), count, I64(SCORE_ROWS)) as (row, _):
                _score_tile(e, e.at(e.at(scores, key), row, width), width, e.at(queries, row, depth), rows, depth)


@instruction(types.void)
def value_tiles(
    e: Emitter,
    dtype: torch.dtype,
    out: Value,
    size: Value,
    count: Value,
    shares: Value,
    width: Value,
    values: Value,
    table: Value,
    depth: Value,
    later: Value,
    later_table: Value,
    gap: Value,
) -> None:
    """`out[:count] += shares[:count, :depth] @ values[table[:depth]]`, for at most TILE_ROWS queries."""
    b = e.builder
    fetch_row, fetch_column = (cgutils.alloca_once_value(b, I64(0)) for _ in range(2))

    def fetch(k: Value, columns: int) -> None:
        """Keys and values take turns, so each moves on by half of what a turn reads."""
        row, column = b.load(fetch_row), b.load(fetch_column)
        start = e.at(_row(e, later, later_table, row), b.and_(k, I64(1)), gap)
        for i in range(0, columns, CACHE_LINE // dtype.itemsize):
            emit_prefetch(b, e.at(e.at(start, b.and_(column, I64(-columns))), i))
        column = b.add(column, I64(columns // 2))
        done = b.icmp_signed("==", column, size)
        b.store(b.add(row, b.zext(done, I64)), fetch_row)
        b.store(b.select(done, I64(0), column), fetch_column)

    def emit(height: int, column: Value, columns: int) -> None:
        def place(row: int, part: int) -> Value:
            return e.at(e.at(e.at(out, column), row, size), part * LANES)

        @contextlib.contextmanager
        def loop() -> Turns:
            with cgutils.for_range(b, depth) as turn:
                fetch(turn.index, columns)
                value = _row(e, e.at(values, column), table, turn.index)
                vectors = [e.load_as(e.at(value, i), dtype) for i in range(0, columns, LANES)]
                yield [e.at(e.at(shares, row, width), turn.index) for row in range(height)], vectors

        sums = [[e.load(place(row, part)) for part in range(columns // LANES)] for row in range(height)]
        accumulate(e, sums, loop(), place)

    # Few queries take two panels at once, where the head's size allows. A negative case stands for that.
    few = b.and_(
        b.icmp_signed("<=", count, I64(TILE_ROWS // 2)), b.not_(b.trunc(b.udiv(size, I64(PANEL)), ir.IntType(1)))
    )
    for case in cases(e, b.select(few, b.neg(count), count), [*range(-TILE_ROWS // 2, 0), *range(1, TILE_ROWS + 1)]):
        columns = 2 * PANEL if case < 0 else PANEL
        with cgutils.for_range_slice(b, I64(0), size, I64(columns)) as (column, _):
            emit(abs(case), column, columns)
