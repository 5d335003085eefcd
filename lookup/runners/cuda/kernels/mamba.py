"""Mamba-2's chunked scan (the state space dual), extended to draft trees, and its gated norm.

It goes through a walk as `delta.py` does: a short chain token by token, a long one in chunks, and a draft as one more
chunk, which leaves the state as it is. With that file's S, G and D, and each row's step size dt:

    results = exp(G) * (C @ S) + (D * (C @ B.T)) @ (dt * V) + skip * V
    S = exp(G[-1]) * S + B.T @ (exp(G[-1] - G) * dt * V)        only for a chain

An update doesn't depend on the state, so there is no system to solve, and one kernel does it all.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from lookup.models.spec import Mamba2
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


def step_sizes(m: Mamba2, buffers: InputBuffers, steps: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
    """fp32 [row, head]: dt. `kept` holds it by record, from one step to the next."""
    assert buffers.recurrence
    inputs = buffers.device
    block = triton.next_power_of_2(m.heads)
    out = kept.new_empty(buffers.recurrence.rows(len(steps)), m.heads)
    rows = max(1, TILE // 4 // block)
    _step_sizes[(triton.cdiv(len(out), rows),)](
        steps=steps,
        stride=steps.stride(0),
        bias=m.step_bias,
        kept=kept,
        out=out,
        taps=inputs.taps,
        records=inputs.records,
        row_count=inputs.row_count,
        LOWEST=float(m.step_limits[0]),
        HIGHEST=min(float(m.step_limits[1]), torch.finfo(torch.float32).max),
        TAPS=buffers.recurrence.width,
        HEADS=m.heads,
        ROWS=rows,
        BLOCK=block,
    )
    return out


def selective_scan(
    m: Mamba2, buffers: InputBuffers, bucket: int, mixed: torch.Tensor, steps: torch.Tensor, states: torch.Tensor
) -> torch.Tensor:
    """fp32 [node, channel]. `mixed` is v, b and c by row, and `states` is [state, head, state_dim, head_dim]."""
    inputs = buffers.device
    programs = buffers.limits.programs
    columns = state_columns(bucket * m.heads, m.head_dim, programs)
    out = states.new_empty(bucket, m.heads * m.head_dim)
    _selective_scan[(min(programs, bucket * m.heads * triton.cdiv(m.head_dim, columns)),)](
        mixed=mixed,
        steps=steps,
        decay_scale=m.decay_scale,
        skip=m.skip,
        states=states,
        out=out,
        walks=inputs.walks,
        walk_count=inputs.walk_count,
        ancestors=inputs.ancestors,
        GROUPS=m.groups,
        HEADS=m.heads,
        STATE_DIM=m.state_dim,
        HEAD_DIM=m.head_dim,
        BLOCK=max(16, triton.next_power_of_2(m.state_dim)),
        COLUMNS=columns,
    )
    return out


def gated_norm(
    m: Mamba2, x: torch.Tensor, gates: torch.Tensor, all_reduce: Callable[[torch.Tensor], None] | None
) -> torch.Tensor:
    """`norm(x * silu(gates))`, in the type of `gates`, which may be some columns of a wider tensor.

    If other ranks hold the rest of the norm's channels, `all_reduce` adds their sums of squares to this rank's.
    """
    nodes, channels = x.shape
    width = min(m.norm_width, channels)
    runs = channels // width
    block = triton.next_power_of_2(width)
    rows = max(1, TILE // block)

    def launch(squares: torch.Tensor | None, out: torch.Tensor | None) -> None:
        _gated_norm[(triton.cdiv(nodes * runs, rows),)](
            x=x,
            gates=gates,
            gate_stride=gates.stride(0),
            weight=m.norm.weight,
            epsilon=m.norm.epsilon,
            squares=squares,
            out=out,
            count=nodes * runs,
            RUNS=runs,
            WIDTH=width,
            NORM_WIDTH=m.norm_width,
            ROWS=rows,
            BLOCK=block,
            num_warps=8,
        )

    squares = None
    if width < m.norm_width:
        assert all_reduce
        squares = x.new_empty(nodes)
        launch(squares, None)
        all_reduce(squares)
    out = gates.new_empty(x.shape)
    launch(squares, out)
    return out


@triton.jit  # type: ignore[untyped-decorator]
def _step_sizes(
    steps: tl.tensor,
    stride: tl.tensor,
    bias: tl.tensor,
    kept: tl.tensor,
    out: tl.tensor,
    taps: tl.tensor,
    records: tl.tensor,
    row_count: tl.tensor,
    LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr,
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
    x = tl.load(steps + tap * stride + head, new, 0.0).to(tl.float32) + tl.load(bias + head, head < HEADS, 0.0)
    # Softplus. Adding 1 would round away most of a small step, so that takes the start of the logarithm's series.
    small = tl.exp(-tl.abs(x))
    size = tl.maximum(x, 0.0) + tl.where(small < 0.003, small - 0.5 * small * small, tl.log(1.0 + small))
    size = tl.minimum(tl.maximum(size, LOWEST), HIGHEST)
    size = tl.where(new, size, tl.load(kept + (-2 - tap) * HEADS + head, old, 0.0))
    tl.store(out + row * HEADS + head, size, real & (head < HEADS))
    tl.store(kept + record * HEADS + head, size, (record >= 0) & (head < HEADS))


@triton.jit  # type: ignore[untyped-decorator]
def _selective_scan(
    mixed: tl.tensor,
    steps: tl.tensor,
    decay_scale: tl.tensor,
    skip: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    walks: tl.tensor,
    walk_count: tl.tensor,
    ancestors: tl.tensor,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    STATE_DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = HEADS * HEAD_DIM + 2 * GROUPS * STATE_DIM
    NARROW: tl.constexpr = mixed.dtype.element_ty
    PARTS: tl.constexpr = (HEAD_DIM + COLUMNS - 1) // COLUMNS
    task = tl.program_id(0)
    tasks = tl.load(walk_count) * (HEADS * PARTS)
    place = tl.arange(0, CHUNK_ROWS)
    dim = tl.arange(0, BLOCK)
    i = place[:, None]
    j = place[None, :]
    while task < tasks:
        walk = walks + WALK_WIDTH * (task // (HEADS * PARTS))
        head = task // PARTS % HEADS
        column = task % PARTS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        wanted = column < HEAD_DIM
        v_at = mixed + head * HEAD_DIM + column
        b_at = mixed + HEADS * HEAD_DIM + head // (HEADS // GROUPS) * STATE_DIM
        c_at = b_at + GROUPS * STATE_DIM
        out_at = out + head * HEAD_DIM + column
        cells = states + (head * STATE_DIM + dim[:, None]) * HEAD_DIM + column
        inside = wanted & (dim[:, None] < STATE_DIM)
        scale = tl.load(decay_scale + head)
        bypass = tl.load(skip + head)
        source = tl.load(walk + SOURCE).to(tl.int64)
        target = tl.load(walk + TARGET).to(tl.int64)
        accepted = tl.load(walk + ACCEPTED)
        chain, end = walk_lengths(walk)
        state = tl.load(cells + source * (HEADS * STATE_DIM * HEAD_DIM), inside & (source >= 0), 0.0)
        first = 0
        while first < tl.where(chain <= SERIAL_ROWS, chain, 0):
            token = walk_rows(walk, first)
            dt = tl.load(steps + token * HEADS + head)
            v = tl.load(v_at + token * CHANNELS, wanted, 0.0).to(tl.float32)
            b = tl.load(b_at + token * CHANNELS + dim[:, None], dim[:, None] < STATE_DIM, 0.0).to(tl.float32)
            c = tl.load(c_at + token * CHANNELS + dim[:, None], dim[:, None] < STATE_DIM, 0.0).to(tl.float32)
            state = tl.exp(scale * dt) * state + b * (dt * v)
            result = tl.sum(c * state, 0)[None, :] + bypass * v
            tl.store(out_at + token * (HEADS * HEAD_DIM), result, wanted & (first >= accepted))
            first += 1

        while first < end:
            stop = tl.minimum(first + CHUNK_ROWS, tl.where(first < chain, chain, end))
            row = walk_rows(walk, first + place)
            real = first + place < stop
            bits = tl.load(ancestors + row, real & (first == chain), -1)
            on_path = real[:, None] & (j <= i) & (bits[:, None] >> j.to(tl.int64) & 1 != 0)
            dts = tl.load(steps + row * HEADS + head, real, 0.0)
            since = scale * tl.sum(tl.where(on_path, dts[None, :], 0.0), 1)
            fading = tl.exp(tl.where(on_path, since[:, None] - since[None, :], -float("inf")))
            at = row[:, None] * CHANNELS
            present = real[:, None] & (dim[None, :] < STATE_DIM)
            vs = tl.load(v_at + at, real[:, None] & wanted, 0.0)
            bs = tl.trans(tl.load(b_at + at + dim[None, :], present, 0.0))
            cs = tl.load(c_at + at + dim[None, :], present, 0.0)
            results = tl.dot((fading * dts[None, :] * tl.dot(cs, bs)).to(NARROW), vs)
            results += tl.exp(since)[:, None] * tl.dot(cs, state.to(NARROW)) + bypass * vs.to(tl.float32)
            is_new = real & (first + place >= accepted)
            tl.store(out_at + row[:, None] * (HEADS * HEAD_DIM), results, is_new[:, None] & wanted)
            if first < chain:
                last = tl.sum(tl.where(first + place == stop - 1, since, 0.0), 0)
                updates = (tl.exp(last - since) * dts)[:, None] * vs.to(tl.float32)
                state = tl.exp(last) * state + tl.dot(bs, updates.to(NARROW))
            first = stop
        tl.debug_barrier()  # Several threads may read a cell that one of them writes.
        tl.store(cells + target * (HEADS * STATE_DIM * HEAD_DIM), state, inside & (target >= 0))
        task += tl.num_programs(0)


@triton.jit(do_not_specialize=["count"])  # type: ignore[untyped-decorator]
def _gated_norm(
    x: tl.tensor,
    gates: tl.tensor,
    gate_stride: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    squares: tl.tensor,  # each row's sum of them: written if there is no `out`, and otherwise read
    out: tl.tensor,
    count: tl.tensor,
    RUNS: tl.constexpr,
    WIDTH: tl.constexpr,
    NORM_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # A row is one run of one node's channels.
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    channel = row % RUNS * WIDTH + column
    inside = (row < count) & (column < WIDTH)
    gate = tl.load(gates + row // RUNS * gate_stride + channel, inside, 0.0).to(tl.float32)
    gated = tl.load(x + row * WIDTH + column, inside, 0.0) * gate / (1.0 + tl.exp(-gate))
    total = tl.sum(gated * gated, 1)[:, None]
    if out is None:
        tl.store(squares + row, total, row < count)
    else:
        if squares is not None:
            total = tl.load(squares + row, row < count, 0.0)
        normed = gated * tl.rsqrt(total / NORM_WIDTH + epsilon) * tl.load(weight + channel, inside, 0.0)
        tl.store(out + row * WIDTH + column, normed.to(out.dtype.element_ty), inside)
