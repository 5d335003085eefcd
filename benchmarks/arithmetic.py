"""The arithmetic limits: the most multiply-adds that all threads together can do in a second, on registers alone."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
from numba.core import cgutils

from lookup.runners.cpu.dots import USABLE_DOTS
from lookup.runners.cpu.simd import FLOATS, LANES, WORDS, Emitter, Value, instruction

_CHAINS = 12  # independent sums, which hide an instruction's latency
_TURNS = 2_000_000


def _loop(e: Emitter, memory: Value, turns: Value, kind: Value, add: Callable[[Value, Value, Value], Value]) -> None:
    b = e.builder
    cells = [cgutils.alloca_once_value(b, e.load(e.at(memory, i * LANES), kind)) for i in range(_CHAINS)]
    factor = e.load(memory, kind)
    with cgutils.for_range(b, turns):
        for i, cell in enumerate(cells):  # A factor is another chain's sum, so that no product can leave the loop.
            b.store(add(b.load(cell), factor, b.load(cells[(i + 1) % _CHAINS])), cell)
    for i, cell in enumerate(cells):
        e.store(b.load(cell), e.at(memory, i * LANES))


@instruction(numba.void)
def _integer_loop(e: Emitter, memory: Value, turns: Value) -> None:
    _loop(e, memory, turns, WORDS, lambda sums, codes, quads: USABLE_DOTS[0].add(e, sums, codes, quads))


@instruction(numba.void)
def _float_loop(e: Emitter, memory: Value, turns: Value) -> None:
    _loop(e, memory, turns, FLOATS, lambda sums, left, right: e.multiply_add(left, right, sums))


@numba.njit(nogil=True)  # type: ignore[untyped-decorator]
def _run(memory: np.ndarray, integers: bool) -> None:
    if integers:
        _integer_loop(memory, _TURNS)
    else:
        _float_loop(memory, _TURNS)


def multiply_adds_per_second(threads: int, integers: bool) -> float:
    """Of bytes, or of fp32. The best of several tries."""
    memories = np.zeros((threads, _CHAINS * LANES), np.float32)
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(8):
            start = time.perf_counter()
            list(pool.map(lambda memory: _run(memory, integers), memories))
            seconds.append(time.perf_counter() - start)
    return threads * _TURNS * _CHAINS * LANES * (4 if integers else 1) / min(seconds)
