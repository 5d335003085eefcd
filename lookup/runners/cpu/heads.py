"""What happens to a node's queries, keys and values before attention."""

from typing import NamedTuple

import numpy as np
from numba import types

from lookup.jit import kernel
from lookup.runners.cpu.operations import Array
from lookup.runners.cpu.pool import PAGE, KvLayout
from lookup.runners.cpu.rows import copy_scaled
from lookup.runners.cpu.simd import LANES, Emitter, Static, Value, instruction, load, store


class Rotate(NamedTuple):
    x: Array
    rotations: Array  # [node, 2, frequency]: cosines and sines
    heads: int
    head_dim: int


@kernel
def rotate(op: Rotate, row: int) -> None:
    cos = op.rotations[row, 0]
    sin = op.rotations[row, 1]
    half = op.rotations.shape[2]
    whole = half - half % LANES
    for head in range(op.heads):
        x = op.x[row][head * op.head_dim :]
        for i in range(0, whole, LANES):
            low = load(x, i)
            high = load(x, half + i)
            store(x, i, low * load(cos, i) - high * load(sin, i))
            store(x, half + i, high * load(cos, i) + low * load(sin, i))
        for i in range(whole, half):
            x[i], x[half + i] = x[i] * cos[i] - x[half + i] * sin[i], x[half + i] * cos[i] + x[i] * sin[i]


class ScaleQueries(NamedTuple):
    """See `spec.QueryGrowth`."""

    queries: Array
    positions: Array
    size: int
    rate: float
    period: int


@kernel
def scale_queries(op: ScaleQueries, row: int) -> None:
    factor = 1 + op.rate * np.log1p(op.positions[row] // op.period)
    copy_scaled(op.queries[row], op.queries[row], op.size, np.float32(factor))


class StoreKV(NamedTuple):
    """Writes a node's keys and values to its slot."""

    layout: Static
    kv: np.ndarray  # the pool's rows, from the layer's first
    slots: Array  # as rows of the pool
    keys: Array
    values: Array
    heads: int
    head_dim: int
    head: Array  # scratch, as wide as a row of the pool


@kernel
def store_kv(op: StoreKV, row: int) -> None:
    for head in range(2 * op.heads):
        source = op.keys[row] if head < op.heads else op.values[row]
        copy_padded(op.head, source[head % op.heads * op.head_dim :], op.head_dim, np.float32(1))
        _store(op.layout, op.kv[head * PAGE + op.slots[row]], op.head)


@instruction(types.void)
def _store(e: Emitter, kv: KvLayout, row: Value, head: Value) -> None:
    kv.emit_store(e, row, head)


@kernel
def copy_padded(out: np.ndarray, x: np.ndarray, size: int, scale: np.float32) -> None:
    copy_scaled(out, x, size, scale)
    for i in range(size, len(out)):
        out[i] = 0
