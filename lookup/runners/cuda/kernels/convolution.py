"""The convolution over each row and those before it. `lookup.runners.cuda.recurrence` explains rows and taps."""

import torch
import triton
import triton.language as tl

from lookup.models.spec import Convolution
from lookup.runners.cuda.input_buffers import InputBuffers
from lookup.runners.cuda.kernels.rows import TILE


def convolve(c: Convolution, feed: InputBuffers, x: torch.Tensor, past: torch.Tensor, activated: bool) -> torch.Tensor:
    """[row, channel], through SiLU if `activated`. It then keeps in `past` the inputs that later steps need."""
    assert feed.recurrence
    (bucket, channels), inputs = x.shape, feed.device
    out, block = x.new_empty(feed.recurrence.rows(bucket), channels), min(triton.next_power_of_2(channels), 256)
    rows, blocks = 2 * TILE // block, triton.cdiv(channels, block)
    _convolve[(triton.cdiv(len(out), rows), blocks)](
        *(x, x.stride(0), past, c.weight, c.bias, inputs.taps, inputs.row_count, out),
        *(channels, c.weight.shape[1], feed.recurrence.width, activated, rows, block),
        num_warps=8,
    )
    _keep[(triton.cdiv(feed.recurrence.moves(bucket), rows), blocks)](
        x, x.stride(0), past, inputs.moves, inputs.move_count, channels, rows, block
    )
    return out


@triton.jit  # type: ignore[untyped-decorator]
def _convolve(
    x: tl.tensor,
    stride: tl.tensor,
    past: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    taps: tl.tensor,
    row_count: tl.tensor,
    out: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    ACTIVATED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first, count = tl.program_id(0) * ROWS, tl.load(row_count)
    if first >= count:
        return
    row, channel = first + tl.arange(0, ROWS)[:, None], tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside, total = (row < count) & (channel < CHANNELS), tl.full((ROWS, BLOCK), 0.0, tl.float32)
    for column in tl.static_range(WIDTH):
        tap = tl.load(taps + row * TAPS + (TAPS - WIDTH + column), row < count, -1)
        factor = tl.load(weight + channel * WIDTH + column, channel < CHANNELS, 0.0)
        total += factor * _tapped(x, stride, past, tap, channel, CHANNELS).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + channel, channel < CHANNELS, 0.0)
    if ACTIVATED:
        total = total / (1.0 + tl.exp(-total))
    tl.store(out + row * CHANNELS + channel, total.to(out.dtype.element_ty), inside)


@triton.jit  # type: ignore[untyped-decorator]
def _keep(
    x: tl.tensor,
    stride: tl.tensor,
    past: tl.tensor,
    moves: tl.tensor,
    move_count: tl.tensor,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first, count = tl.program_id(0) * ROWS, tl.load(move_count)
    if first >= count:
        return
    move, channel = first + tl.arange(0, ROWS)[:, None], tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    tap, row = tl.load(moves + 2 * move, move < count, -1), tl.load(moves + 2 * move + 1, move < count, 0)
    kept = _tapped(x, stride, past, tap, channel, CHANNELS)
    tl.store(past + row.to(tl.int64) * CHANNELS + channel, kept, (move < count) & (channel < CHANNELS))


@triton.jit  # type: ignore[untyped-decorator]
def _tapped(
    x: tl.tensor, stride: tl.tensor, past: tl.tensor, tap: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    new = tl.load(x + tap * stride + channel, (tap >= 0) & (channel < CHANNELS), 0.0)
    old = tl.load(past + (-2 - tap).to(tl.int64) * CHANNELS + channel, (tap < -1) & (channel < CHANNELS), 0.0)
    return tl.where(tap >= 0, new, old)
