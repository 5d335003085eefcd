"""Row-wise kernels: RMSNorm with a fused residual add, and gated activations such as SwiGLU."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from lookup.models.spec import Activation, Norm

TILE = 2048  # elements for one program, unless a row is longer
_NO_LIMIT = tl.constexpr(math.inf)


@dataclass(frozen=True)
class ResidualUpdate:
    """`residual = scale * (residual + multiplier * norm(values))`."""

    values: torch.Tensor
    norm: Norm | None = None
    multiplier: float = 1.0
    scale: float = 1.0


def unpack_norm(norm: Norm | None) -> tuple[torch.Tensor | None, float]:
    return (norm.weight, norm.epsilon) if norm else (None, 0.0)


def normalize(
    x: torch.Tensor, norm: Norm | None, dtype: torch.dtype, update: ResidualUpdate | None = None
) -> torch.Tensor:
    """`norm(x)` as `dtype`. An `update` is first applied to `x` in place. All are contiguous, and of one width."""
    count, width = x.shape
    out = torch.empty_like(x, dtype=dtype)
    block = triton.next_power_of_2(width)
    rows = max(1, TILE // block)
    weight, epsilon = unpack_norm(norm)
    update_weight, update_epsilon = unpack_norm(update.norm) if update else (None, None)
    _normalize[(triton.cdiv(count, rows),)](
        residual=x,
        weight=weight,
        epsilon=epsilon,
        update=update.values if update else None,
        update_weight=update_weight,
        update_epsilon=update_epsilon,
        multiplier=update.multiplier if update else None,
        scale=update.scale if update else None,
        out=out,
        count=count,
        WIDTH=width,
        ROWS=rows,
        BLOCK=block,
        num_warps=8,
    )
    return out


@triton.jit(do_not_specialize=["count"])  # type: ignore[untyped-decorator]
def _normalize(
    residual: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    update: tl.tensor,
    update_weight: tl.tensor,
    update_epsilon: tl.tensor,
    multiplier: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    at = row * WIDTH + column
    inside = (row < count) & (column < WIDTH)
    x = tl.load(residual + at, inside, 0.0).to(tl.float32)
    if update is not None:
        added = tl.load(update + at, inside, 0.0).to(tl.float32)
        x = scale * (x + multiplier * _rms_norm(added, update_weight, update_epsilon, column, WIDTH))
        tl.store(residual + at, x, inside)
    tl.store(out + at, _rms_norm(x, weight, epsilon, column, WIDTH).to(out.dtype.element_ty), inside)


def store_rows(x: torch.Tensor, norm: Norm | None, store: torch.Tensor, slots: torch.Tensor) -> None:
    """`store[slots] = norm(x)`, where `x` is contiguous. A row with the slot -1 writes nothing."""
    count, width = x.shape
    block = triton.next_power_of_2(width)
    rows = max(1, TILE // block)
    weight, epsilon = unpack_norm(norm)
    _store_rows[(triton.cdiv(count, rows),)](
        x=x,
        weight=weight,
        epsilon=epsilon,
        store=store,
        slots=slots,
        count=count,
        WIDTH=width,
        ROWS=rows,
        BLOCK=block,
        num_warps=8,
    )


@triton.jit(do_not_specialize=["count"])  # type: ignore[untyped-decorator]
def _store_rows(
    x: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    store: tl.tensor,
    slots: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    slot = tl.load(slots + row, row < count, -1).to(tl.int64)
    inside = (slot >= 0) & (column < WIDTH)
    values = tl.load(x + row * WIDTH + column, inside, 0.0).to(tl.float32)
    values = _rms_norm(values, weight, epsilon, column, WIDTH)
    tl.store(store + slot * WIDTH + column, values.to(store.dtype.element_ty), inside)


@triton.jit  # type: ignore[untyped-decorator]
def _rms_norm(x: tl.tensor, weight: tl.tensor, epsilon: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    if weight is not None:
        x = x * tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + epsilon) * tl.load(weight + column, column < WIDTH, 0.0)
    return x


def gate(gates: torch.Tensor, ups: torch.Tensor, activation: Activation | None) -> torch.Tensor:
    """`activation(gates, ups)`, or with none, `sigmoid(gates) * ups`. Either may be some columns of a wider tensor.

    With fewer gates than ups, each gate serves a run of them, such as an attention head.
    """
    count, width = ups.shape
    out = ups.new_empty(ups.shape)
    block = min(triton.next_power_of_2(width), TILE // 2)
    rows = TILE // 2 // block
    _gate[(triton.cdiv(count, rows), triton.cdiv(width, block))](
        gates=gates,
        gate_stride=gates.stride(0),
        ups=ups,
        up_stride=ups.stride(0),
        out=out,
        count=count,
        width=width,
        F=activation,
        RUN=width // gates.shape[1],
        ROWS=rows,
        BLOCK=block,
    )
    return out


@triton.jit(do_not_specialize=["count"])  # type: ignore[untyped-decorator]
def _gate(
    gates: tl.tensor,
    gate_stride: tl.tensor,
    ups: tl.tensor,
    up_stride: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    F: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < count) & (column < width)
    x = tl.load(gates + row * gate_stride + column // RUN, inside, 0.0).to(tl.float32)
    up = tl.load(ups + row * up_stride + column, inside, 0.0).to(tl.float32)
    if F is not None:
        if F.limit < _NO_LIMIT:
            x = tl.minimum(x, F.limit)
            up = tl.minimum(tl.maximum(up, -F.limit), F.limit)
        up = x * (up + F.shift)
        x = x * (F.slope + F.cubic * x * x)
    tl.store(out + row * width + column, (up / (1.0 + tl.exp(-x))).to(out.dtype.element_ty), inside)


def squared_relu(x: torch.Tensor) -> torch.Tensor:
    """In place. `x` is contiguous."""
    _squared_relu[(triton.cdiv(x.numel(), TILE),)](x=x, count=x.numel(), BLOCK=TILE)
    return x


@triton.jit  # type: ignore[untyped-decorator]
def _squared_relu(x: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    positive = tl.maximum(tl.load(x + place, place < count, 0.0).to(tl.float32), 0.0)
    tl.store(x + place, (positive * positive).to(x.dtype.element_ty), place < count)
