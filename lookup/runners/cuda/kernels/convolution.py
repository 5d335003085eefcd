"""The causal 1D convolution of recurrent layers. `lookup.runners.cuda.recurrence` explains rows and taps."""

import torch
import triton
import triton.language as tl

from lookup.models.spec import Convolution
from lookup.runners.cuda.input_buffers import InputBuffers
from lookup.runners.cuda.kernels.rows import TILE
from lookup.runners.cuda.recurrence import Copy

_COPY_TAP = tl.constexpr(Copy._fields.index("tap"))
_COPY_POOL_ROW = tl.constexpr(Copy._fields.index("pool_row"))
_COPY_WIDTH = tl.constexpr(len(Copy._fields))


def convolve(
    c: Convolution, buffers: InputBuffers, x: torch.Tensor, past: torch.Tensor, activated: bool
) -> torch.Tensor:
    """[row, channel], through SiLU if `activated`. It then keeps in `past` the inputs that later steps need."""
    assert buffers.recurrence
    bucket, channels = x.shape
    inputs = buffers.device
    out = x.new_empty(buffers.recurrence.rows(bucket), channels)
    block = min(triton.next_power_of_2(channels), 256)
    rows = 2 * TILE // block
    blocks = triton.cdiv(channels, block)
    _convolve[(triton.cdiv(len(out), rows), blocks)](
        x=x,
        stride=x.stride(0),
        past=past,
        weight=c.weight,
        bias=c.bias,
        taps=inputs.taps,
        row_count=inputs.row_count,
        out=out,
        CHANNELS=channels,
        WIDTH=c.weight.shape[1],
        TAPS=buffers.recurrence.width,
        ACTIVATED=activated,
        ROWS=rows,
        BLOCK=block,
        num_warps=8,
    )
    _keep[(triton.cdiv(buffers.recurrence.max_copies(bucket), rows), blocks)](
        x=x,
        stride=x.stride(0),
        past=past,
        copies=inputs.copies,
        copy_count=inputs.copy_count,
        CHANNELS=channels,
        ROWS=rows,
        BLOCK=block,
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
    first = tl.program_id(0) * ROWS
    count = tl.load(row_count)
    if first >= count:
        return
    row = first + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < count) & (channel < CHANNELS)
    total = tl.full((ROWS, BLOCK), 0.0, tl.float32)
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
    copies: tl.tensor,
    copy_count: tl.tensor,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first = tl.program_id(0) * ROWS
    count = tl.load(copy_count)
    if first >= count:
        return
    copy = first + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    tap = tl.load(copies + _COPY_WIDTH * copy + _COPY_TAP, copy < count, -1)
    row = tl.load(copies + _COPY_WIDTH * copy + _COPY_POOL_ROW, copy < count, 0)
    kept = _tapped(x, stride, past, tap, channel, CHANNELS)
    tl.store(past + row.to(tl.int64) * CHANNELS + channel, kept, (copy < count) & (channel < CHANNELS))


@triton.jit  # type: ignore[untyped-decorator]
def _tapped(
    x: tl.tensor, stride: tl.tensor, past: tl.tensor, tap: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    """The inputs that these taps name: from `x`, from the pool, or zeros."""
    new = tl.load(x + tap * stride + channel, (tap >= 0) & (channel < CHANNELS), 0.0)
    old = tl.load(past + (-2 - tap).to(tl.int64) * CHANNELS + channel, (tap < -1) & (channel < CHANNELS), 0.0)
    return tl.where(tap >= 0, new, old)
