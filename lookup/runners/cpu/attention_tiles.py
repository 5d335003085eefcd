"""Attention's inner loops. As in `tiles.py`, every sum runs in one fixed order, whatever the tile's shape.

`keys` and `values` are addressed through a table of offsets. Meanwhile the loops prefetch the next task's keys and
values, spread evenly over this task's arithmetic, since a burst of prefetches stalls the core.
"""

import functools
import itertools
from collections.abc import Callable

import numpy as np
import torch
from numba import types
from numba.core import cgutils
from numba.extending import register_jitable

from lookup.jit import emit_prefetch, kernel
from lookup.runners.cpu.buffers import CACHE_LINE
from lookup.runners.cpu.pool import KvLayout
from lookup.runners.cpu.simd import I8, I64, LANES, Emitter, Value, instruction
from lookup.runners.cpu.tiles import PANEL, TILE_ROWS, cases, zero_sums

# A score is the total of eight sums, each over every eighth dimension. A vector holds them for one key or for two. So
# eight vectors hold LANES keys, and they are computed as two tiles.
_SUMS = 8
_TILE_VECTORS = 4
_SCORE_ROWS = TILE_ROWS // 2
_FEW_QUERIES = TILE_ROWS  # For more, keys that take several instructions to load are converted to fp32 only once.
_TICK_KEYS = 8  # of a tile of values, between two ticks of the prefetcher

# The prefetcher's state. Every tick adds _RATE to _CREDIT, and each _ROW_CREDIT of that fetches two rows
# that lie _HALF apart in the table. With their values that makes four streams, which are read faster than two.
_NEXT_KEYS, _NEXT_VALUES, _NEXT_TABLE, _HALF, _CREDIT, _RATE, PREFETCHER_WORDS = range(7)
_ROW_CREDIT = 2**16

_Cells = list[list[Value]]  # a tile's sums, by row and vector


@kernel
def start_prefetcher(
    state: np.ndarray, keys: np.ndarray, values: np.ndarray, table: np.ndarray, rows: int, ticks: int
) -> None:
    """Fetch the first `rows` of the table, in the course of so many `ticks`."""
    state[_NEXT_KEYS] = keys.ctypes.data
    state[_NEXT_VALUES] = values.ctypes.data
    state[_NEXT_TABLE] = table.ctypes.data
    state[_CREDIT] = 0
    state[_HALF] = (rows + 1) // 2
    state[_RATE] = state[_HALF] * _ROW_CREDIT // max(ticks, 1)


@register_jitable  # type: ignore[untyped-decorator]
def _value_columns(queries: int, width: int) -> int:
    """The width of a tile of values. Few queries take two panels at once, where the head's size allows."""
    return 2 * PANEL if queries <= TILE_ROWS // 2 and width % (2 * PANEL) == 0 else PANEL


@kernel
def count_ticks(queries: int, keys: int, width: int) -> int:
    """How often the two loops tick in a task, or a little more."""
    of_scores = -(-keys // LANES) * -(-queries // _SCORE_ROWS) * 2
    columns: int = _value_columns(queries, width)
    return of_scores + -(-keys // _TICK_KEYS) * -(-queries // TILE_ROWS) * (width // columns)


def _tick(e: Emitter, kv: KvLayout, state: Value) -> None:
    b = e.builder
    credit = e.at(state, _CREDIT)
    cursor = e.at(state, _NEXT_TABLE)
    b.store(b.add(b.load(credit), b.load(e.at(state, _RATE))), credit)
    test, fetch, done = (b.append_basic_block() for _ in range(3))
    b.branch(test)
    b.position_at_end(test)
    b.cbranch(b.icmp_signed(">=", b.load(credit), I64(_ROW_CREDIT)), fetch, done)
    b.position_at_end(fetch)
    table = b.inttoptr(b.load(cursor), I64.as_pointer())
    for index in (I64(0), b.load(e.at(state, _HALF))):
        for part in (_NEXT_KEYS, _NEXT_VALUES):
            rows = b.inttoptr(b.load(e.at(state, part)), I8.as_pointer())
            row = e.at(rows, b.load(e.at(table, index)), kv.dtype.itemsize)
            for i in range(0, kv.row_bytes, CACHE_LINE):
                emit_prefetch(b, e.at(row, i))
    b.store(b.add(b.load(cursor), I64(8)), cursor)
    b.store(b.sub(b.load(credit), I64(_ROW_CREDIT)), credit)
    b.branch(test)
    b.position_at_end(done)


def _row(e: Emitter, rows: Value, table: Value, index: Value | int) -> Value:
    return e.at(rows, e.builder.load(e.at(table, index)))


def _add_halves(e: Emitter, a: Value, b: Value) -> Value:
    """Two vectors with eight lanes for each key as one with four."""
    keys = range(0, 2 * LANES, _SUMS)
    return e.builder.fadd(*(e.pick(a, b, (key + half + lane for key in keys for lane in range(4))) for half in (0, 4)))


def _add_fours(e: Emitter, vectors: list[Value]) -> Value:
    """Four vectors with four lanes for each key as one with a lane for each. Vector i has the keys i, i + 4, ..."""

    def add_picks(a: Value, b: Value, first: tuple[int, ...], second: tuple[int, ...]) -> Value:
        sides = ([key + lane for key in range(0, LANES, 4) for lane in lanes] for lanes in (first, second))
        return e.builder.fadd(*(e.pick(a, b, side) for side in sides))

    # Neighbouring lanes are never added, since LLVM would use x86's slow horizontal addition for that.
    a, b = (
        add_picks(vectors[i], vectors[i + 1], (0, LANES, 1, LANES + 1), (2, LANES + 2, 3, LANES + 3)) for i in (0, 2)
    )
    return add_picks(a, b, (0, 1, LANES, LANES + 1), (2, 3, LANES + 2, LANES + 3))


def _add_products(e: Emitter, cells: _Cells, left: Callable[..., Value], right: Callable[..., Value]) -> None:
    """`cells[row][vector] += left(row) * right(vector)`. Only the shorter side is held in registers throughout."""
    b = e.builder
    pairs = list(itertools.product(range(len(cells)), range(len(cells[0]))))
    if len(cells) < len(cells[0]):
        pairs.sort(key=lambda pair: pair[1])
    left = functools.cache(left)
    right = functools.cache(right)
    for row, vector in pairs:
        b.store(e.multiply_add(left(row), right(vector), b.load(cells[row][vector])), cells[row][vector])


def _score_rows(
    e: Emitter, kv: KvLayout, height: int, queries: Value, keys: Callable[[Value, int], Value], prefetcher: Value
) -> list[Value]:
    """For each of `height` queries, its scores for LANES keys. `keys(dimension, number)` gives their eight vectors."""
    b = e.builder

    def query(dimension: Value, row: int) -> Value:
        return e.repeat(e.at(e.at(queries, dimension), row * kv.width), _SUMS)

    def key(first_vector: int, dimension: Value, vector: int) -> Value:
        return keys(dimension, first_vector + vector)

    fours: list[list[Value]] = [[] for _ in range(height)]
    for first_vector in range(0, _SUMS, _TILE_VECTORS):
        _tick(e, kv, prefetcher)
        cells = [[cgutils.alloca_once_value(b, zero) for zero in row] for row in zero_sums(height, _TILE_VECTORS)]
        with cgutils.for_range_slice(b, I64(0), e.opaque(kv.width), I64(2 * _SUMS)) as (first, _):
            for dimension in (first, b.add(first, I64(_SUMS))):
                _add_products(
                    e, cells, functools.partial(query, dimension), functools.partial(key, first_vector, dimension)
                )
        for row, sums in zip(fours, cells, strict=True):
            row += [_add_halves(e, b.load(sums[i]), b.load(sums[i + 1])) for i in range(0, _TILE_VECTORS, 2)]
    return [_add_fours(e, row) for row in fours]


@instruction(types.void)
def score_tiles(
    e: Emitter,
    kv: KvLayout,
    scores: Value,
    width: Value,
    count: Value,
    queries: Value,
    keys: Value,
    table: Value,
    length: Value,
    prefetcher: Value,
    converted: Value,
) -> None:
    """`scores[:count, :length] = queries[:count] @ keys[table[:length]].T`, with `length` rounded up to LANES."""
    b = e.builder
    each = LANES // _SUMS

    def score(key: Value, vectors: Callable[[Value, int], Value]) -> None:
        with cgutils.for_range_slice(b, I64(0), count, I64(_SCORE_ROWS)) as (first, _):
            out = e.at(e.at(scores, key), first, width)
            for height in cases(e, e.least(b.sub(count, first), _SCORE_ROWS), range(1, _SCORE_ROWS + 1)):
                results = _score_rows(e, kv, height, e.at(queries, first, kv.width), vectors, prefetcher)
                for row, result in enumerate(results):
                    e.store(result, e.at(out, row, width))

    def from_pool(rows: list[Value], dimension: Value, vector: int) -> Value:
        return kv.emit_load(e, rows[vector * each : (vector + 1) * each], dimension)

    def place(dimension: Value, vector: int) -> Value:
        return e.at(e.at(converted, dimension, LANES), vector * LANES)

    with cgutils.for_range_slice(b, I64(0), length, I64(LANES)) as (key, _):
        rows = [_row(e, keys, e.at(table, key), i) for first in range(4) for i in range(first, LANES, 4)]
        loads_at_once = each == 1 and kv.dtype in (torch.float16, torch.float32)
        is_few = cgutils.true_bit if loads_at_once else b.icmp_signed("<=", count, I64(_FEW_QUERIES))
        with b.if_else(is_few) as (few, many):
            with few:
                score(key, functools.partial(from_pool, rows))
            with many:
                with cgutils.for_range_slice(b, I64(0), e.opaque(kv.width), I64(_SUMS)) as (dimension, _):
                    for vector in range(_SUMS):
                        e.store(from_pool(rows, dimension, vector), place(dimension, vector))
                score(key, lambda dimension, vector: e.load(place(dimension, vector)))


@instruction(types.void)
def value_tiles(
    e: Emitter,
    kv: KvLayout,
    out: Value,
    count: Value,
    weights: Value,
    width: Value,
    values: Value,
    table: Value,
    depth: Value,
    prefetcher: Value,
) -> None:
    """`out[:count] += weights[:count, :depth] @ values[table[:depth]]`, for at most TILE_ROWS queries."""
    b = e.builder

    def emit(height: int, column: Value, columns: int) -> None:
        places = [
            [e.at(e.at(out, column), row * kv.width + i) for i in range(0, columns, LANES)] for row in range(height)
        ]
        cells = [[cgutils.alloca_once_value(b, e.load(place)) for place in row] for row in places]

        def weight(key: Value, row: int) -> Value:
            return e.splat(b.load(e.at(e.at(weights, row, width), key)))

        def value(key_row: Value, vector: int) -> Value:
            return kv.emit_load(e, [key_row], b.add(column, I64(vector * LANES)))

        with cgutils.for_range_slice(b, I64(0), depth, I64(_TICK_KEYS)) as (first, _):
            _tick(e, kv, prefetcher)
            last = b.add(first, e.least(b.sub(depth, first), _TICK_KEYS))
            with cgutils.for_range_slice(b, first, last, I64(1)) as (key, _):
                key_row = _row(e, values, table, key)
                _add_products(e, cells, functools.partial(weight, key), functools.partial(value, key_row))
        for place, cell in zip(itertools.chain(*places), itertools.chain(*cells), strict=True):
            e.store(b.load(cell), place)

    for height in cases(e, count, range(1, TILE_ROWS + 1)):
        columns = _value_columns(height, kv.width)
        with cgutils.for_range_slice(b, I64(0), I64(kv.width), I64(columns)) as (column, _):
            emit(height, column, columns)
