"""The inner loop of a floating-point matmul. It holds a tile of sums in registers:

    for k in range(depth):
        sums[row][vector] += scalar(row, k) * vectors(k)[vector]

Every sum runs over k in order, in a lane of its own. So the tile's shape changes the speed and never a bit of
the result, which is what makes the runner's output batch-invariant.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager

from numba.core import cgutils

from lookup.runners.cpu.simd import HAS_AVX512, I64, LANES, Emitter, Value, floats

Turns = Iterator[tuple[list[Value], list[Value]]]

PANEL = 2 * LANES  # a tile's width
TILE_ROWS = 12 if HAS_AVX512 else 6  # as many as the registers hold
FEW_ROWS = 4 if HAS_AVX512 else 2  # up to here, one panel has too few sums to hide the latency of an addition


def accumulate(
    e: Emitter,
    sums: list[list[Value]],
    loop: AbstractContextManager[tuple[list[Value], list[Value]]],
    place: Callable[[int, int], Value],
) -> None:
    """`loop` emits the loop, and yields the addresses of its scalars, and its vectors. `place` addresses a sum."""
    b = e.builder
    cells = [[cgutils.alloca_once_value(b, start) for start in row] for row in sums]
    with loop as (scalars, vectors):
        for scalar, row_cells in zip(scalars, cells, strict=True):
            left = e.splat(b.load(scalar))
            for cell, vector in zip(row_cells, vectors, strict=True):
                b.store(e.multiply_add(left, vector, b.load(cell)), cell)
    for row, row_cells in enumerate(cells):
        for column, cell in enumerate(row_cells):
            e.store(b.load(cell), place(row, column))


def cases(e: Emitter, value: Value, choices: Iterable[int]) -> Iterator[int]:
    """Emit the caller's loop body once for each choice, and jump to the one that `value` names."""
    done = e.builder.append_basic_block()
    switch = e.builder.switch(value, done)
    for choice in choices:
        block = e.builder.append_basic_block()
        switch.add_case(I64(choice), block)
        e.builder.position_at_end(block)
        yield choice
        e.builder.branch(done)
    e.builder.position_at_end(done)


def zero_sums(rows: int, columns: int) -> list[list[Value]]:
    return [[floats(0.0)] * columns] * rows
