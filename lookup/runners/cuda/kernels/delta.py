"""The chunked gated delta rule of Gated DeltaNet, extended to draft trees.

`lookup.runners.cuda.recurrence` explains rows, walks and records. A short chain goes token by token, in the recurrent
form. A long one goes in chunks, and a draft is one more chunk, which leaves the state as it is.

Let S be the state before a chunk, G each row's log decay since then, and D[i, j] = exp(G[i] - G[j]) where row j
is row i or comes before it on its path, and 0 elsewhere. Then, with the diagonal left out of A:

    A = rates * D * (K @ K.T)
    U = inverse(I + A) @ (rates * (V - exp(G) * (K @ S)))       each row's update
    results = exp(G) * (Q @ S) + (D * (Q @ K.T)) @ U
    S = exp(G[-1]) * S + K.T @ (exp(G[-1] - G) * U)             only for a chain

A tree differs from a chain only in the mask of D, so a draft needs no state for each node. `_solve` makes the two
square matrices, which don't depend on S, for all chunks at once. `_scan` then carries S through each walk, with a
task for every few value columns. The rates are the beta of the literature.

The number of tasks varies between replays, so one wave of programs shares them in a grid-stride loop.
"""

import torch
import triton
import triton.language as tl

from lookup.models.spec import GatedDeltaNet
from lookup.runners.cuda.input_buffers import InputBuffers
from lookup.runners.cuda.kernels.rows import TILE
from lookup.runners.cuda.kernels.walks import (
    ACCEPTED,
    CHUNK_ROWS,
    SERIAL_ROWS,
    SOURCE,
    TARGET,
    WALK_WIDTH,
    state_columns,
    walk_lengths,
    walk_rows,
)
from lookup.runners.cuda.recurrence import CHUNK, Chunk

# The fields of a Chunk. A kernel can only read globals that are constexpr.
_CHUNK_WALK = tl.constexpr(Chunk._fields.index("walk"))
_CHUNK_FIRST = tl.constexpr(Chunk._fields.index("first"))
_CHUNK_WIDTH = tl.constexpr(len(Chunk._fields))


def gates_of(
    d: GatedDeltaNet, buffers: InputBuffers, rates: torch.Tensor, decays: torch.Tensor, kept: torch.Tensor
) -> torch.Tensor:
    """fp32 [row, head, 2]: the rate and the log decay. `kept` holds them by record, from one step to the next."""
    assert buffers.recurrence
    inputs = buffers.device
    block = triton.next_power_of_2(d.value_heads)
    out = kept.new_empty(buffers.recurrence.rows(len(rates)), d.value_heads, 2)
    rows = max(1, TILE // 4 // block)
    _gates[(triton.cdiv(len(out), rows),)](
        rates=rates,
        rate_stride=rates.stride(0),
        decays=decays,
        decay_stride=decays.stride(0),
        decay_scale=d.decay_scale,
        decay_bias=d.decay_bias,
        kept=kept,
        out=out,
        taps=inputs.taps,
        records=inputs.records,
        row_count=inputs.row_count,
        TAPS=buffers.recurrence.width,
        HEADS=d.value_heads,
        ROWS=rows,
        BLOCK=block,
    )
    return out


def delta_rule(
    d: GatedDeltaNet, buffers: InputBuffers, bucket: int, mixed: torch.Tensor, gates: torch.Tensor, states: torch.Tensor
) -> torch.Tensor:
    """fp32 [node, head, value_dim]. `mixed` is q, k and v by row, and `states` is [state, head, key_dim, value_dim]."""
    inputs = buffers.device
    heads = d.value_heads
    programs = buffers.limits.programs
    columns = state_columns(bucket * heads, d.value_dim, programs)
    out = states.new_empty(bucket, heads, d.value_dim)
    log_decays = states.new_empty(len(mixed), heads)
    squares = mixed.new_empty(len(mixed), heads, 2, CHUNK)
    key_block = max(16, triton.next_power_of_2(d.key_dim))
    _solve[(min(programs, bucket * heads),)](
        mixed=mixed,
        gates=gates,
        squares=squares,
        log_decays=log_decays,
        walks=inputs.walks,
        chunks=inputs.chunks,
        chunk_count=inputs.chunk_count,
        ancestors=inputs.ancestors,
        KEY_HEADS=d.key_heads,
        HEADS=heads,
        KEY_DIM=d.key_dim,
        VALUE_DIM=d.value_dim,
        BLOCK=key_block,
    )
    _scan[(min(programs, bucket * heads * triton.cdiv(d.value_dim, columns)),)](
        mixed=mixed,
        gates=gates,
        squares=squares,
        log_decays=log_decays,
        states=states,
        out=out,
        walks=inputs.walks,
        walk_count=inputs.walk_count,
        KEY_HEADS=d.key_heads,
        HEADS=heads,
        KEY_DIM=d.key_dim,
        VALUE_DIM=d.value_dim,
        BLOCK=key_block,
        COLUMNS=columns,
    )
    return out


@triton.jit  # type: ignore[untyped-decorator]
def _gates(
    rates: tl.tensor,
    rate_stride: tl.tensor,
    decays: tl.tensor,
    decay_stride: tl.tensor,
    decay_scale: tl.tensor,
    decay_bias: tl.tensor,
    kept: tl.tensor,
    out: tl.tensor,
    taps: tl.tensor,
    records: tl.tensor,
    row_count: tl.tensor,
    TAPS: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    head = tl.arange(0, BLOCK)[None, :]
    real = row < tl.load(row_count)
    tap = tl.load(taps + row * TAPS + TAPS - 1, real, -1)
    record = tl.load(records + row, real, -1)
    new = (tap >= 0) & (head < HEADS)
    old = (tap < -1) & (head < HEADS)
    rate = 1.0 / (1.0 + tl.exp(-tl.load(rates + tap * rate_stride + head, new, 0.0).to(tl.float32)))
    x = tl.load(decays + tap * decay_stride + head, new, 0.0).to(tl.float32) + tl.load(decay_bias + head, head < HEADS)
    decay = tl.load(decay_scale + head, head < HEADS) * tl.where(x > 20.0, x, tl.log(1.0 + tl.exp(x)))
    for part in tl.static_range(2):
        value = tl.load(kept + 2 * ((-2 - tap) * HEADS + head) + part, old, 0.0)
        value = tl.where(new, decay if part else rate, value)
        tl.store(out + 2 * (row * HEADS + head) + part, value, real & (head < HEADS))
        tl.store(kept + 2 * (record * HEADS + head) + part, value, (record >= 0) & (head < HEADS))


@triton.jit  # type: ignore[untyped-decorator]
def _solve(
    mixed: tl.tensor,
    gates: tl.tensor,
    squares: tl.tensor,
    log_decays: tl.tensor,
    walks: tl.tensor,
    chunks: tl.tensor,
    chunk_count: tl.tensor,
    ancestors: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    FINE: tl.constexpr = tl.float32 if mixed.dtype.element_ty == tl.float32 else tl.float16
    task = tl.program_id(0)
    tasks = tl.load(chunk_count) * HEADS
    place = tl.arange(0, CHUNK_ROWS)
    dim = tl.arange(0, BLOCK)[None, :]
    i = place[:, None]
    j = place[None, :]
    while task < tasks:
        index = task // HEADS
        head = task % HEADS
        walk = walks + WALK_WIDTH * tl.load(chunks + _CHUNK_WIDTH * index + _CHUNK_WALK)
        first = tl.load(chunks + _CHUNK_WIDTH * index + _CHUNK_FIRST)
        chain, end = walk_lengths(walk)
        size = tl.minimum(CHUNK_ROWS, tl.where(first < chain, chain, end) - first)
        row = walk_rows(walk, first + place)
        real = place < size
        bits = tl.load(ancestors + row, real & (first == chain), -1)
        on_path = real[:, None] & (j <= i) & (bits[:, None] >> j.to(tl.int64) & 1 != 0)

        at = row * HEADS + head
        rate = tl.load(gates + 2 * at, real, 0.0)
        decay = tl.load(gates + 2 * at + 1, real, 0.0)
        since = tl.sum(tl.where(on_path, decay[None, :], 0.0), 1)
        fading = tl.exp(tl.where(on_path, since[:, None] - since[None, :], -float("inf")))
        query, key = _query_and_key(mixed, row[:, None], real[:, None], head, dim, KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM)
        query = query.to(mixed.dtype.element_ty)
        key = key.to(mixed.dtype.element_ty)
        square = squares + at[:, None] * (2 * CHUNK_ROWS) + j
        tl.store(log_decays + at, since, real)
        tl.store(square + CHUNK_ROWS, (fading * tl.dot(query, tl.trans(key))).to(key.dtype), real[:, None])

        # The inverse of ever larger blocks along the diagonal: [[P, 0], [C, Q]] has -Q' @ C @ P' below P' and Q'.
        # No entry of these exceeds 1, so fp16 holds them, more finely than bf16.
        lower = tl.where(j < i, rate[:, None] * fading * tl.dot(key, tl.trans(key)), 0.0)
        inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
        half = 2
        while half < size:
            corners = tl.where(((i ^ j) >= half) & ((i ^ j) < 2 * half), lower, 0.0).to(FINE)
            blocks = inverse.to(FINE)
            inverse -= tl.dot(tl.dot(blocks, corners).to(FINE), blocks)
            half *= 2
        tl.store(square, (inverse * rate[None, :]).to(key.dtype), real[:, None])
        task += tl.num_programs(0)


@triton.jit  # type: ignore[untyped-decorator]
def _scan(
    mixed: tl.tensor,
    gates: tl.tensor,
    squares: tl.tensor,
    log_decays: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    walks: tl.tensor,
    walk_count: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    NARROW: tl.constexpr = mixed.dtype.element_ty
    PARTS: tl.constexpr = (VALUE_DIM + COLUMNS - 1) // COLUMNS
    task = tl.program_id(0)
    tasks = tl.load(walk_count) * (HEADS * PARTS)
    place = tl.arange(0, CHUNK_ROWS)
    dim = tl.arange(0, BLOCK)
    while task < tasks:
        walk = walks + WALK_WIDTH * (task // (HEADS * PARTS))
        head = task // PARTS % HEADS
        column = task % PARTS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        values = mixed + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + column
        wanted = column < VALUE_DIM
        cells = states + (head * KEY_DIM + dim[:, None]) * VALUE_DIM + column
        inside = wanted & (dim[:, None] < KEY_DIM)
        source = tl.load(walk + SOURCE).to(tl.int64)
        target = tl.load(walk + TARGET).to(tl.int64)
        accepted = tl.load(walk + ACCEPTED)
        chain, end = walk_lengths(walk)
        state = tl.load(cells + source * (HEADS * KEY_DIM * VALUE_DIM), inside & (source >= 0), 0.0)
        first = 0
        while first < tl.where(chain <= SERIAL_ROWS, chain, 0):
            token = walk_rows(walk, first)
            q, k = _query_and_key(mixed, token, True, head, dim[None, :], KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM)
            q = tl.trans(q)
            k = tl.trans(k)
            entry = token * HEADS + head
            state *= tl.exp(tl.load(gates + 2 * entry + 1))
            miss = tl.load(values + token * CHANNELS, wanted, 0.0).to(tl.float32) - tl.sum(k * state, 0)[None, :]
            state += k * (tl.load(gates + 2 * entry) * miss)
            tl.store(out + entry * VALUE_DIM + column, tl.sum(q * state, 0)[None, :], wanted & (first >= accepted))
            first += 1

        while first < end:
            stop = tl.minimum(first + CHUNK_ROWS, tl.where(first < chain, chain, end))
            row = walk_rows(walk, first + place)[:, None]
            real = (first + place < stop)[:, None]
            query, key = _query_and_key(mixed, row, real, head, dim[None, :], KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM)
            query = query.to(NARROW)
            key = key.to(NARROW)
            before = state.to(NARROW)
            at = row * HEADS + head
            since = tl.load(log_decays + at, real, 0.0)
            square = squares + at * (2 * CHUNK_ROWS) + place[None, :]
            misses = tl.load(values + row * CHANNELS, real & wanted, 0.0) - tl.exp(since) * tl.dot(key, before)
            updates = tl.dot(tl.load(square, real, 0.0), misses.to(NARROW))
            results = tl.dot(tl.load(square + CHUNK_ROWS, real, 0.0), updates.to(NARROW))
            results += tl.exp(since) * tl.dot(query, before)
            tl.store(out + at * VALUE_DIM + column, results, real & wanted & (first + place >= accepted)[:, None])
            if first < chain:
                last = tl.load(log_decays + walk_rows(walk, stop - 1) * HEADS + head)
                state = tl.exp(last) * state + tl.dot(tl.trans(key), (tl.exp(last - since) * updates).to(NARROW))
            first = stop
        tl.debug_barrier()  # Several threads may read a cell that one of them writes.
        tl.store(cells + target * (HEADS * KEY_DIM * VALUE_DIM), state, inside & (target >= 0))
        task += tl.num_programs(0)


@triton.jit  # type: ignore[untyped-decorator]
def _query_and_key(
    mixed: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    head: tl.tensor,
    dim: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> tl.tensor:
    at = mixed + row * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM) + head // (HEADS // KEY_HEADS) * KEY_DIM + dim
    query = tl.load(at, (dim < KEY_DIM) & real, 0.0).to(tl.float32)
    key = tl.load(at + KEY_HEADS * KEY_DIM, (dim < KEY_DIM) & real, 0.0).to(tl.float32)
    query *= tl.rsqrt(tl.sum(query * query, 1)[:, None] + 1e-6) * KEY_DIM**-0.5
    return query, key * tl.rsqrt(tl.sum(key * key, 1)[:, None] + 1e-6)
