"""The operations on single rows, between the matmuls.

Those that take a `size` work in whole vectors, so they read and write a little past it.
"""

from typing import NamedTuple

import numpy as np

from lookup.jit import kernel
from lookup.runners.cpu.operations import Array
from lookup.runners.cpu.simd import LANES, Value, exp, lane_sum, load, maximum, minimum, splat, store


class Normalize(NamedTuple):
    """The RMS norm of each of a row's `parts`, which lie `apart` in x and side by side in `out`."""

    out: Array
    x: Array
    weight: np.ndarray
    epsilon: float
    parts: int
    apart: int


@kernel
def normalize(op: Normalize, row: int) -> None:
    size = len(op.weight)
    whole = size - size % LANES
    for part in range(op.parts):
        x = op.x[row][part * op.apart :]
        out = op.out[row][part * size :]
        scale = np.float32(1 / np.sqrt(dot(x, x, size) / size + op.epsilon))
        for i in range(0, whole, LANES):
            store(out, i, load(x, i) * splat(scale) * load(op.weight, i))
        for i in range(whole, size):
            out[i] = x[i] * scale * op.weight[i]


class Add(NamedTuple):
    out: Array
    a: Array
    a_scale: float
    b: Array
    b_scale: float
    size: int


@kernel
def add(op: Add, row: int) -> None:
    for i in range(0, op.size, LANES):
        store(op.out[row], i, load(op.a[row], i) * splat(op.a_scale) + load(op.b[row], i) * splat(op.b_scale))


class Pair(NamedTuple):
    out: Array
    a: Array
    b: Array
    size: int


@kernel
def multiply(op: Pair, row: int) -> None:
    for i in range(0, op.size, LANES):
        store(op.out[row], i, load(op.a[row], i) * load(op.b[row], i))


@kernel
def gate_each(op: Pair, row: int) -> None:
    """`a * sigmoid(b)`."""
    for i in range(0, op.size, LANES):
        store(op.out[row], i, times_sigmoid(load(op.a[row], i), load(op.b[row], i)))


@kernel
def gate_all(op: Pair, row: int) -> None:
    """`a * sigmoid(b[0])`."""
    for i in range(0, op.size, LANES):
        store(op.out[row], i, times_sigmoid(load(op.a[row], i), splat(op.b[row, 0])))


class GateHeads(NamedTuple):
    """Multiplies each head of x by the sigmoid of its own gate."""

    x: Array
    gates: Array
    heads: int
    head_dim: int


@kernel
def gate_heads(op: GateHeads, row: int) -> None:
    for head in range(op.heads):
        x = op.x[row][head * op.head_dim :]
        copy_scaled(x, x, op.head_dim, sigmoid(op.gates[row, head]))


class Single(NamedTuple):
    out: Array
    x: Array
    size: int


@kernel
def squared_relu(op: Single, row: int) -> None:
    for i in range(0, op.size, LANES):
        positive = maximum(splat(0.0), load(op.x[row], i))
        store(op.out[row], i, positive * positive)


class Activate(NamedTuple):
    """See `spec.Activation`."""

    out: Array
    gate: Array
    up: Array
    size: int
    slope: float
    cubic: float
    limit: float
    shift: float


@kernel
def activate(op: Activate, row: int) -> None:
    limit = splat(op.limit)
    for i in range(0, op.size, LANES):
        gate = minimum(limit, load(op.gate[row], i))
        up = maximum(splat(-op.limit), minimum(limit, load(op.up[row], i)))
        curve = gate * (splat(op.slope) + splat(op.cubic) * gate * gate)
        store(op.out[row], i, times_sigmoid(gate, curve) * (up + splat(op.shift)))


class Cap(NamedTuple):
    """`x = limit * tanh(x / limit)`."""

    x: Array
    limit: float
    size: int


@kernel
def cap(op: Cap, row: int) -> None:
    for i in range(0, op.size, LANES):
        doubled = load(op.x[row], i) * splat(2 / op.limit)
        store(op.x[row], i, times_sigmoid(splat(2 * op.limit), doubled) - splat(op.limit))


class Gather(NamedTuple):
    out: Array
    x: Array
    sources: Array
    size: int


@kernel
def gather_rows(op: Gather, row: int) -> None:
    copy(op.out[row], op.x[op.sources[row]], op.size)


class Reorder(NamedTuple):
    """Puts a row's columns in the order of the matrix that will multiply it."""

    out: Array
    x: Array
    orders: np.ndarray  # [matrix, column]
    groups: Array  # as in `products.Matmul`


@kernel
def gather_columns(op: Reorder, row: int) -> None:
    group = 0
    while op.groups[group]["last"] <= row:
        group += 1
    matrix = op.groups[group]["matrix"]
    for i in range(op.orders.shape[1]):
        op.out[row, i] = op.x[row, op.orders[matrix, i]]


@kernel
def sigmoid(x: np.float32) -> np.float32:
    return np.float32(1 / (1 + np.exp(-x)))


@kernel
def times_sigmoid(x: Value, of: Value) -> Value:
    return x / (splat(1.0) + exp(splat(0.0) - of))


@kernel
def dot(a: np.ndarray, b: np.ndarray, size: int) -> np.float32:
    whole = size - size % LANES
    sums = splat(0.0)
    for i in range(0, whole, LANES):
        sums = sums + load(a, i) * load(b, i)
    total: np.float32 = lane_sum(sums)
    for i in range(whole, size):
        total += a[i] * b[i]
    return total


@kernel
def copy(out: np.ndarray, x: np.ndarray, size: int) -> None:
    for i in range(0, size, LANES):
        store(out, i, load(x, i))


@kernel
def copy_scaled(out: np.ndarray, x: np.ndarray, size: int, scale: np.float32) -> None:
    """Exactly `size` of them."""
    whole = size - size % LANES
    for i in range(0, whole, LANES):
        store(out, i, load(x, i) * splat(scale))
    for i in range(whole, size):
        out[i] = x[i] * scale
