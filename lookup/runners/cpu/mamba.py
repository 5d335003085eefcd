"""Mamba-2's selective scan over a trunk and a draft tree, and its gated norm. See `spec.Mamba2` for what they compute.

As in `recurrent.py`, every token goes through one recurrence, so prefill, decode and drafts give the same bits.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils

from lookup.jit import emit_prefetch, kernel
from lookup.runners.base import NO_STATE
from lookup.runners.cpu.buffers import CACHE_LINE
from lookup.runners.cpu.operations import Array
from lookup.runners.cpu.recurrent import Moves, decay_of, plan_copies, read_state, softplus
from lookup.runners.cpu.rows import dot, times_sigmoid
from lookup.runners.cpu.simd import I64, LANES, Emitter, Value, floats, instruction, load, splat, store
from lookup.runners.cpu.tiles import PANEL

FACTORS = 3  # of each head
_DECAY = 0
_STEP = 1
_DIRECT = 2  # the weight of a token's v in its own result: step * (c · b) + skip

_COLUMNS = range(0, PANEL, LANES)
_INTERLEAVED = 4  # rows of a state that go to separate sums, which hides the latency of an addition


class Heads(NamedTuple):
    """A node's row is every head's v, every group's b, every group's c, and then each head's FACTORS."""

    heads: int
    head_dim: int
    groups: int
    state_dim: int


class Discretize(NamedTuple):
    """Completes the row that the convolution began."""

    x: Array
    heads: Heads
    steps: Array
    step_bias: np.ndarray
    least_step: float
    largest_step: float
    decay_scale: np.ndarray
    skip: np.ndarray


@kernel
def discretize(op: Discretize, row: int) -> None:
    heads, head_dim, groups, size = op.heads
    b = op.x[row][heads * head_dim :]
    c = b[groups * size :]
    factors = c[groups * size :]
    per_group = heads // groups
    for group in range(groups):
        overlap = dot(c[group * size :], b[group * size :], size)
        for head in range(group * per_group, (group + 1) * per_group):
            step = min(max(softplus(op.steps[row, head] + op.step_bias[head]), op.least_step), op.largest_step)
            factors[FACTORS * head + _DECAY] = decay_of(op.decay_scale[head] * step)
            factors[FACTORS * head + _STEP] = step
            factors[FACTORS * head + _DIRECT] = step * overlap + op.skip[head]


class Scan(NamedTuple):
    """A task is PANEL columns of one head of a segment. That slice of a state is fetched once, and stays in L1."""

    out: Array  # each head is padded to whole slices
    x: Array
    kept: Array
    moves: Moves
    states: np.ndarray  # [state, float]. Each is [head, slice, state_dim, PANEL]
    heads: Heads
    copies: Array  # scratch [MAX_DRAFT_NODES + 1, state_dim * PANEL]
    tree: Array  # scratch [2, MAX_DRAFT_NODES + 1]


class _Places(NamedTuple):
    """Where a task's inputs start in a node's row."""

    v: int
    b: int
    c: int
    factors: int
    state_dim: int


@kernel
def scan(op: Scan, task: int) -> None:
    heads, head_dim, groups, state_dim = op.heads
    slices = -(-head_dim // PANEL)
    size = state_dim * PANEL
    number, part = divmod(task, heads * slices)
    move = op.moves.segments[number]
    head = part // slices
    first_b = heads * head_dim + head // (heads // groups) * state_dim
    at = _Places(
        v=head * head_dim + part % slices * PANEL,
        b=first_b,
        c=first_b + groups * state_dim,
        factors=heads * head_dim + 2 * groups * state_dim + FACTORS * head,
        state_dim=state_dim,
    )
    state = op.copies[0] if move["target"] == NO_STATE else op.states[move["target"]][part * size :]
    if move["source"] != move["target"] or move["source"] == NO_STATE:
        read_state(state, op.states, move["source"], part * size, size)
    # The next task's slice follows this one. Each pass fetches a share of it, so memory is never idle.
    passes = move["last"] - move["first"] + move["stop"] - move["start"]
    pace = -(-PANEL // passes)
    upcoming = state[size : 2 * size]
    for i in range(move["first"], move["last"]):
        _fold(at, op.kept[op.moves.accepted[i], 1 - op.moves.turn[0]], state, state, state, upcoming, pace)
        upcoming = upcoming[pace * state_dim :]
    root = move["start"] + move["trunk"] - 1
    for node in range(move["start"], root + 1):
        _advance(at, op.x[node], state, state, op.out[node][part * PANEL :], upcoming, pace)
        upcoming = upcoming[pace * state_dim :]

    last_child, copy_of = plan_copies(op.moves, number, op.tree)
    for node in range(1, move["stop"] - root):
        parent = op.moves.parents[root + node] - move["trunk"] + 1
        before = op.copies[copy_of[parent]] if parent else state
        out = op.out[root + node][part * PANEL :]
        if last_child[node]:
            _advance(at, op.x[root + node], before, op.copies[copy_of[node]], out, upcoming, pace)
        else:
            _read(at, op.x[root + node], before, before, out, upcoming, pace)
        upcoming = upcoming[pace * state_dim :]


def _token(reads: bool, writes: bool) -> Callable[..., None]:
    """One token's pass over a slice S, which it finds in `before`.

    If it `reads`, `out = decay * (c @ S) + direct * v`. That needs no new state, so a leaf of a draft writes none.
    If it `writes`, `after = decay * S + outer(b, step * v)`.
    Meanwhile it prefetches from `upcoming`, `pace` floats for each row of S.
    """

    @instruction(types.void)
    def token(
        e: Emitter, places: Value, row: Value, before: Value, after: Value, out: Value, upcoming: Value, pace: Value
    ) -> None:
        builder = e.builder
        at = _Places(*cgutils.unpack_tuple(builder, places))
        decay, step, direct = (e.splat(builder.load(e.at(e.at(row, at.factors), i))) for i in (_DECAY, _STEP, _DIRECT))
        values = [e.load(e.at(e.at(row, at.v), column)) for column in _COLUMNS]
        inputs = [builder.fmul(step, value) for value in values]
        sums = [[cgutils.alloca_once_value(builder, floats(0.0)) for _ in _COLUMNS] for _ in range(_INTERLEAVED)]

        def emit_row(i: Value, cells: list[Value]) -> None:
            b = e.splat(builder.load(e.at(e.at(row, at.b), i)))
            c = e.splat(builder.load(e.at(e.at(row, at.c), i)))
            for column, cell, scaled in zip(_COLUMNS, cells, inputs, strict=True):
                if 4 * column % CACHE_LINE == 0:
                    emit_prefetch(builder, e.at(e.at(upcoming, i, pace), column))
                old = e.load(e.at(e.at(before, i, PANEL), column))
                if reads:
                    builder.store(e.multiply_add(c, old, builder.load(cell)), cell)
                if writes:
                    e.store(e.multiply_add(b, scaled, builder.fmul(decay, old)), e.at(e.at(after, i, PANEL), column))

        whole = builder.and_(at.state_dim, I64(-_INTERLEAVED))
        with cgutils.for_range_slice(builder, I64(0), whole, I64(_INTERLEAVED)) as (first, _):
            for offset, cells in enumerate(sums):
                emit_row(builder.add(first, I64(offset)), cells)
        with cgutils.for_range(builder, at.state_dim, start=whole) as rest:
            emit_row(rest.index, sums[0])
        if reads:
            for column, value, *cells in zip(_COLUMNS, values, *sums, strict=True):
                total = functools.reduce(builder.fadd, map(builder.load, cells))
                e.store(e.multiply_add(direct, value, builder.fmul(decay, total)), e.at(out, column))

    return token


_fold = _token(reads=False, writes=True)
_advance = _token(reads=True, writes=True)
_read = _token(reads=True, writes=False)


class Gate(NamedTuple):
    """`out = x * silu(gate)`, and the sum of the squares of each run of `size` channels."""

    out: Array  # with a vector to spare
    squares: Array  # [row, run]
    x: Array  # as `Scan.out`
    gate: Array
    heads: Heads
    size: int


@kernel
def gate(op: Gate, row: int) -> None:
    out = op.out[row]
    head_dim = op.heads.head_dim
    apart = -(-head_dim // PANEL) * PANEL
    for head in range(op.heads.heads):
        for i in range(0, head_dim, LANES):
            z = load(op.gate[row], head * head_dim + i)
            store(out, head * head_dim + i, load(op.x[row], head * apart + i) * times_sigmoid(z, z))
    for run in range(op.squares.shape[1]):
        op.squares[row, run] = dot(out[run * op.size :], out[run * op.size :], op.size)


class Normalize(NamedTuple):
    """Ends the RMS norm that `Gate` began. Each of `squares` is over `norm_width` channels, on however many ranks."""

    out: Array
    x: Array
    squares: Array
    weight: np.ndarray  # [run, channel]
    epsilon: float
    norm_width: int


@kernel
def normalize(op: Normalize, row: int) -> None:
    runs, size = op.weight.shape
    whole = size - size % LANES
    for run in range(runs):
        x = op.x[row][run * size :]
        out = op.out[row][run * size :]
        weight = op.weight[run]
        scale = np.float32(1 / np.sqrt(op.squares[row, run] / op.norm_width + op.epsilon))
        for i in range(0, whole, LANES):
            store(out, i, load(x, i) * splat(scale) * load(weight, i))
        for i in range(whole, size):
            out[i] = x[i] * scale * weight[i]
