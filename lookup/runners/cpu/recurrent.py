"""The short convolution and the gated delta rule, over a trunk and a draft tree. See `StateMove` for what they do.

Prefill, decode, drafts and the folding in of accepted nodes all go through one recurrence, a token at a time, so they
give the same bits. To fold a node in, a layer needs only its own input for that node, which `keep` saves.
"""

from typing import NamedTuple

import numpy as np

from lookup.jit import kernel
from lookup.runners.base import NO_STATE, ForwardBatch
from lookup.runners.cpu.operations import Array
from lookup.runners.cpu.rows import copy, copy_scaled, dot, times_sigmoid
from lookup.runners.cpu.simd import LANES, load, multiply_add, splat, store
from lookup.runners.cpu.tiles import PANEL

CHANNELS = 256  # of a convolution's task

_DECAY = 0  # where a value head's three factors lie; see `Heads`
_RATE = 1
_QUERY_KEY = 2


class SegmentMove(NamedTuple):
    """A `Segment` and its `StateMove`. Kernels read it as a record of MOVE."""

    start: int
    stop: int
    trunk: int
    source: int
    target: int
    first: int  # `first` to `last` is its run of `Moves.accepted`.
    last: int


MOVE = np.dtype([(name, np.int64) for name in SegmentMove._fields])


class Moves(NamedTuple):
    segments: Array  # of MOVE
    parents: Array
    accepted: Array  # nodes of the previous step, by their numbers among its draft nodes
    turn: Array  # alternates between 0 and 1: the half of the double buffer `Keep.kept` that this step writes


def plan_moves(batch: ForwardBatch, earlier_drafts: list[int]) -> tuple[list[SegmentMove], list[int], list[int]]:
    """`Moves.segments`, `Moves.accepted`, and the draft nodes, which are the next step's `earlier_drafts`."""
    segments: list[SegmentMove] = []
    accepted: list[int] = []
    drafts: list[int] = []
    for each in batch.segments:
        first = len(accepted)
        move = each.state
        accepted += map(earlier_drafts.index, move.accepted)
        drafts += range(each.start + each.trunk, each.stop)
        segments.append(
            SegmentMove(
                start=each.start,
                stop=each.stop,
                trunk=each.trunk,
                source=move.source,
                target=move.target,
                first=first,
                last=len(accepted),
            )
        )
    return segments, accepted, drafts


class Keep(NamedTuple):
    kept: Array  # [draft node, turn, size]
    x: Array
    drafts: Array
    turn: Array


@kernel
def keep(op: Keep, draft: int) -> None:
    copy(op.kept[draft, op.turn[0]], op.x[op.drafts[draft]], op.kept.shape[2])


class Convolve(NamedTuple):
    """A task is some channels of a segment. A state is the inputs of the last tokens, the latest first."""

    out: Array
    x: Array
    kept: Array
    moves: Moves
    states: np.ndarray  # [state, float]
    weight: np.ndarray  # [tokens back, channel], padded to whole vectors
    bias: np.ndarray
    applies_silu: int
    history: Array  # scratch [width - 1, CHANNELS]


@kernel
def convolve(op: Convolve, task: int) -> None:
    width, channels = op.weight.shape
    history = op.history
    number, part = divmod(task, -(-channels // CHANNELS))
    move = op.moves.segments[number]
    low = part * CHANNELS
    size = min(CHANNELS, channels - low)
    for back in range(width - 1):
        read_state(history[back], op.states, move["source"], back * channels + low, size)
    for i in range(move["first"], move["last"]):
        for back in range(width - 2, 0, -1):
            copy(history[back], history[back - 1], size)
        copy(history[0], op.kept[op.moves.accepted[i], 1 - op.moves.turn[0]][low:], size)

    x = op.x[move["start"] :]
    parents = op.moves.parents[move["start"] :]
    for node in range(move["stop"] - move["start"]):
        out = op.out[move["start"] + node][low:]
        ancestor = node
        copy(out, op.bias[low:], size)
        for back in range(width):
            inputs = x[ancestor][low:] if ancestor >= 0 else history[-1 - ancestor]
            weight = op.weight[back][low:]
            for i in range(0, size, LANES):
                store(out, i, multiply_add(load(weight, i), load(inputs, i), load(out, i)))
            if node == move["trunk"] - 1 and move["target"] != NO_STATE and back < width - 1:
                copy(op.states[move["target"]][back * channels + low :], inputs, size)
            ancestor = parents[ancestor] if ancestor >= 0 else ancestor - 1
        for i in range(0, size * op.applies_silu, LANES):
            store(out, i, times_sigmoid(load(out, i), load(out, i)))


class Heads(NamedTuple):
    """A node's row is its queries, keys and values, and then each value head's decay, rate and query · key."""

    keys: int
    values: int
    key_dim: int
    value_dim: int


class Prepare(NamedTuple):
    """Completes the row that the convolution began."""

    x: Array
    heads: Heads
    rates: Array
    decays: Array
    decay_scale: np.ndarray
    decay_bias: np.ndarray


@kernel
def prepare(op: Prepare, row: int) -> None:
    x = op.x[row]
    keys, values, size, value_dim = op.heads
    for head in range(2 * keys):
        y = x[head * size :]
        copy_scaled(y, y, size, np.float32(1 / np.sqrt((dot(y, y, size) + 1e-6) * (size if head < keys else 1))))
    for head in range(values):
        factors = x[2 * keys * size + values * value_dim + 3 * head :]
        key_head = head // (values // keys)
        factors[_DECAY] = decay_of(op.decay_scale[head] * softplus(op.decays[row, head] + op.decay_bias[head]))
        factors[_RATE] = 1 / (1 + np.exp(-np.float64(op.rates[row, head])))
        factors[_QUERY_KEY] = dot(x[key_head * size :], x[(keys + key_head) * size :], size)


@kernel
def softplus(x: np.float32) -> float:
    wide = np.float64(x)
    return float(max(wide, 0) + np.log1p(np.exp(-abs(wide))))


@kernel
def decay_of(exponent: float) -> float:
    return float(np.exp(exponent)) if exponent > -40 else 0.0  # no slow denormals


class Delta(NamedTuple):
    """A task is PANEL value columns of one head of a segment. That slice of a state stays in the cache throughout."""

    out: Array  # each head is padded to whole slices
    x: Array
    kept: Array
    moves: Moves
    states: np.ndarray  # [state, float]. Each is [head, slice, key_dim, PANEL]
    heads: Heads
    copies: Array  # scratch [MAX_DRAFT_NODES + 1, key_dim * PANEL]
    tree: Array  # scratch [2, MAX_DRAFT_NODES + 1]


@kernel
def delta(op: Delta, task: int) -> None:
    slices = -(-op.heads.value_dim // PANEL)
    size = op.copies.shape[1]
    number, part = divmod(task, op.heads.values * slices)
    move = op.moves.segments[number]
    head = part // slices
    column = part % slices * PANEL
    state = op.copies[0] if move["target"] == NO_STATE else op.states[move["target"]][part * size :]
    if move["source"] != move["target"] or move["source"] == NO_STATE:
        read_state(state, op.states, move["source"], part * size, size)
    for i in range(move["first"], move["last"]):
        row = op.kept[op.moves.accepted[i], 1 - op.moves.turn[0]]
        _advance(op.heads, head, column, row, state, state, True, op.copies[1])
    root = move["start"] + move["trunk"] - 1
    for node in range(move["start"], root + 1):
        _advance(op.heads, head, column, op.x[node], state, state, True, op.out[node][part * PANEL :])

    last_child, copy_of = plan_copies(op.moves, number, op.tree)
    for node in range(1, move["stop"] - root):
        parent = op.moves.parents[root + node] - move["trunk"] + 1
        before = op.copies[copy_of[parent]] if parent else state
        out = op.out[root + node][part * PANEL :]
        _advance(op.heads, head, column, op.x[root + node], before, op.copies[copy_of[node]], last_child[node] > 0, out)


@kernel
def plan_copies(moves: Moves, segment: int, tree: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each node of a draft, counted from its root: its last child or 0, and the scratch copy that holds its state.

    A leaf needs no state, and a node's last child reuses its copy.
    """
    move = moves.segments[segment]
    root = move["start"] + move["trunk"] - 1
    count = move["stop"] - root
    last_child = tree[0]
    copy_of = tree[1]
    used = 0
    for node in range(count):
        last_child[node] = 0
        if node:
            last_child[moves.parents[root + node] - move["trunk"] + 1] = node
    for node in range(1, count):
        parent = moves.parents[root + node] - move["trunk"] + 1
        if parent and last_child[parent] == node:
            copy_of[node] = copy_of[parent]
        else:
            used += last_child[node] > 0
            copy_of[node] = used
    return last_child, copy_of


@kernel
def _advance(
    heads: Heads,
    head: int,
    column: int,
    row: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
    writes: bool,
    out: np.ndarray,
) -> None:
    """One token. With u = rate * (v - decay * k @ S), the new state is decay * S + outer(k, u)."""
    keys, values, size, value_dim = heads
    key_head = head // (values // keys)
    rest = row[2 * keys * size :]
    query = row[key_head * size :]
    key = row[(keys + key_head) * size :]
    factors = rest[values * value_dim + 3 * head :]
    # `seen` is k @ S and `read` is q @ S, each as two vectors of this slice's columns.
    seen_low = seen_high = read_low = read_high = splat(0.0)
    for i in range(size):
        low = load(before, i * PANEL)
        high = load(before, i * PANEL + LANES)
        k = splat(key[i])
        q = splat(query[i])
        seen_low = multiply_add(k, low, seen_low)
        seen_high = multiply_add(k, high, seen_high)
        read_low = multiply_add(q, low, read_low)
        read_high = multiply_add(q, high, read_high)
    decay = splat(factors[_DECAY])
    rate = splat(factors[_RATE])
    value = head * value_dim + column
    low = rate * (load(rest, value) - decay * seen_low)
    high = rate * (load(rest, value + LANES) - decay * seen_high)
    store(out, 0, multiply_add(splat(factors[_QUERY_KEY]), low, decay * read_low))
    store(out, LANES, multiply_add(splat(factors[_QUERY_KEY]), high, decay * read_high))
    for i in range(size * writes):
        store(after, i * PANEL, multiply_add(splat(key[i]), low, decay * load(before, i * PANEL)))
        store(after, i * PANEL + LANES, multiply_add(splat(key[i]), high, decay * load(before, i * PANEL + LANES)))


@kernel
def read_state(out: np.ndarray, states: np.ndarray, state: int, start: int, size: int) -> None:
    for i in range(0, size, LANES):
        store(out, i, splat(0.0) if state == NO_STATE else load(states[state], start + i))
