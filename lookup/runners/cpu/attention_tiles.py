"""Attention's inner loops. As in `tiles.py`, every sum runs in one fixed order, whatever the tile's shape.

`keys` and `values` are addressed through a table of offsets. Meanwhile the loops prefetch the next task's keys, from
`next_keys` through `next_table`, and its values, which lie `values_offset` elements further on. With few queries, each
of the two loops prefetches half, because two evenly paced streams use the memory bandwidth best. With many queries, the
loop over the scores prefetches it all.
"""

import contextlib

from numba import types
from numba.core import cgutils

from lookup.jit import emit_prefetch
from lookup.runners.cpu.buffers import CACHE_LINE
from lookup.runners.cpu.pool import KvLayout
from lookup.runners.cpu.simd import I64, LANES, Emitter, Value, floats, instruction
from lookup.runners.cpu.tiles import PANEL, TILE_ROWS, Turns, accumulate, cases, zero_sums

FEW_QUERIES = 6
SCORE_ROWS = TILE_ROWS // 2  # The queries are padded to a multiple of this.
_FEW_ROWS = 3
_FEW_KEYS = 4


def _row(e: Emitter, rows: Value, table: Value, index: Value | int) -> Value:
    return e.at(rows, e.builder.load(e.at(table, index)))


def _fetch(e: Emitter, kv: KvLayout, start: Value, columns: int) -> None:
    for i in range(0, columns, CACHE_LINE // kv.dtype.itemsize):
        emit_prefetch(e.builder, e.at(start, i))


def _add_across(e: Emitter, vectors: list[Value]) -> Value:
    """Four vectors' sums, as one vector of four. Each is added up in the same order."""

    def add_neighbours(a: Value, b: Value) -> Value:
        evens = [four + lane for four in range(0, LANES, 4) for lane in (0, 2, LANES, LANES + 2)]
        return e.builder.fadd(e.pick(a, b, evens), e.pick(a, b, (lane + 1 for lane in evens)))

    sums = add_neighbours(add_neighbours(vectors[0], vectors[1]), add_neighbours(vectors[2], vectors[3]))
    while half := sums.type.count // 8 * 4:
        sums = e.builder.fadd(e.pick(sums, sums, range(half)), e.pick(sums, sums, range(half, 2 * half)))
    return sums


def _score_few(e: Emitter, kv: KvLayout, scores: Value, width: Value, queries: Value, keys: list[Value]) -> None:
    """A lane holds every LANES-th term of a score."""
    b = e.builder
    cells = [[cgutils.alloca_once_value(b, zero) for zero in row] for row in zero_sums(_FEW_ROWS, len(keys))]
    with cgutils.for_range_slice(b, I64(0), I64(kv.width), I64(LANES)) as (i, _):
        left = [e.load(e.at(e.at(queries, row * kv.width), i)) for row in range(_FEW_ROWS)]
        for column, key in enumerate(keys):
            right = e.load_as(e.at(key, i), kv.dtype)
            for query, row_cells in zip(left, cells, strict=True):
                b.store(e.multiply_add(query, right, b.load(row_cells[column])), row_cells[column])
    for row, row_cells in enumerate(cells):
        e.store(_add_across(e, [b.load(cell) for cell in row_cells]), e.at(scores, row, width))


def _transpose(e: Emitter, kv: KvLayout, out: Value, keys: list[Value]) -> None:
    """LANES keys as [dimension, key]."""
    half = LANES // 2
    zips = [[lane for i in range(start, start + half) for lane in (i, LANES + i)] for start in (0, half)]
    with cgutils.for_range_slice(e.builder, I64(0), I64(kv.width), I64(LANES)) as (first, _):
        square = [e.load_as(e.at(key, first), kv.dtype) for key in keys]
        for _ in range(half.bit_length()):
            square = [e.pick(square[i], square[half + i], lanes) for i in range(half) for lanes in zips]
        for i, vector in enumerate(square):
            e.store(vector, e.at(e.at(out, first, LANES), i * LANES))


def _score_many(e: Emitter, kv: KvLayout, scores: Value, width: Value, queries: Value, transposed: Value) -> None:
    """A lane holds a key, which needs no sums across lanes. The terms are added in the very order of `_score_few`."""
    b = e.builder

    def terms(first: int) -> list[Value]:
        cells = [cgutils.alloca_once_value(b, floats(0.0)) for _ in range(SCORE_ROWS)]
        with cgutils.for_range_slice(b, I64(first), I64(kv.width), I64(LANES)) as (i, _):
            keys = e.load(e.at(transposed, i, LANES))
            for row, cell in enumerate(cells):
                query = e.splat(b.load(e.at(e.at(queries, row * kv.width), i)))
                b.store(e.multiply_add(query, keys, b.load(cell)), cell)
        return [b.load(cell) for cell in cells]

    def total(lanes: list[int]) -> list[Value]:
        if len(lanes) == 1:
            return terms(lanes[0])
        if len(lanes) <= 4:
            sides = [lanes[: len(lanes) // 2], lanes[len(lanes) // 2 :]]
        else:
            sides = [[lane for i, lane in enumerate(lanes) if i // 4 % 2 == side] for side in range(2)]
        return [b.fadd(left, right) for left, right in zip(*map(total, sides), strict=True)]

    for row, vector in enumerate(total(list(range(LANES)))):
        e.store(vector, e.at(scores, row, width))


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
    next_keys: Value,
    next_table: Value,
    values_offset: Value,
    transposed: Value,
) -> None:
    """`scores[:count, :length] = queries[:count] @ keys[table[:length]].T`, rounded up to whole tiles."""
    b = e.builder
    for many in cases(e, b.zext(b.icmp_signed(">", count, I64(FEW_QUERIES)), I64), range(2)):
        height = SCORE_ROWS if many else _FEW_ROWS
        step = LANES if many else _FEW_KEYS
        fetched = LANES if many else _FEW_KEYS // 2
        with cgutils.for_range_slice(b, I64(0), length, I64(step)) as (key, turn):
            with cgutils.for_range(b, I64(fetched)) as each:
                start = _row(e, next_keys, e.at(next_table, turn, fetched), each.index)
                for part in (start, e.at(start, values_offset)):
                    _fetch(e, kv, part, kv.width)
            rows = [_row(e, keys, e.at(table, key), i) for i in range(step)]
            if many:
                _transpose(e, kv, transposed, rows)
            with cgutils.for_range_slice(b, I64(0), count, I64(height)) as (row, _):
                out = e.at(e.at(scores, key), row, width)
                left = e.at(queries, row, kv.width)
                if many:
                    _score_many(e, kv, out, width, left, transposed)
                else:
                    _score_few(e, kv, out, width, left, rows)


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
    next_keys: Value,
    next_table: Value,
    values_offset: Value,
) -> None:
    """`out[:count] += weights[:count, :depth] @ values[table[:depth]]`, for at most TILE_ROWS queries."""
    b = e.builder
    fetch_row, fetch_column = (cgutils.alloca_once_value(b, I64(0)) for _ in range(2))

    def fetch(k: Value, columns: int) -> None:
        """Prefetches alternate between keys and values, so each advances by half of what an iteration reads."""
        row = b.load(fetch_row)
        column = b.load(fetch_column)
        start = e.at(_row(e, next_keys, next_table, row), b.and_(k, I64(1)), values_offset)
        _fetch(e, kv, e.at(start, b.and_(column, I64(-columns))), columns)
        column = b.add(column, I64(columns // 2))
        done = b.icmp_signed("==", column, I64(kv.width))
        b.store(b.add(row, b.zext(done, I64)), fetch_row)
        b.store(b.select(done, I64(0), column), fetch_column)

    def emit(height: int, column: Value, columns: int) -> None:
        def place(row: int, part: int) -> Value:
            return e.at(e.at(out, column), row * kv.width + part * LANES)

        @contextlib.contextmanager
        def loop() -> Turns:
            with cgutils.for_range(b, depth) as turn:
                if height <= FEW_QUERIES:
                    fetch(turn.index, columns)
                value = _row(e, e.at(values, column), table, turn.index)
                vectors = [e.load_as(e.at(value, i), kv.dtype) for i in range(0, columns, LANES)]
                yield [e.at(e.at(weights, row, width), turn.index) for row in range(height)], vectors

        sums = [[e.load(place(row, part)) for part in range(columns // LANES)] for row in range(height)]
        accumulate(e, sums, loop(), place)

    for height in cases(e, count, range(1, TILE_ROWS + 1)):
        # Few queries take two panels at once, where the head's size allows.
        columns = 2 * PANEL if height <= TILE_ROWS // 2 and kv.width % (2 * PANEL) == 0 else PANEL
        with cgutils.for_range_slice(b, I64(0), I64(kv.width), I64(columns)) as (column, _):
            emit(height, column, columns)
