"""The kernels between a layer's products that treat each row by itself: norms and gates."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from lookup.models.spec import Activation, Norm

TILE = 2048  # elements for one program, unless a row is longer
_NO_LIMIT = tl.constexpr(math.inf)


@dataclass(frozen=True)
class Change:
    """`residual = scale * (residual + multiplier * norm(values))`."""

    values: torch.Tensor
    norm: Norm | None = None
    multiplier: float = 1.0
    scale: float = 1.0


def unpack_norm(norm: Norm | None) -> tuple[torch.Tensor | None, float]:
    return (norm.weight, norm.epsilon) if norm else (None, 0.0)


def normalize(x: torch.Tensor, norm: Norm | None, dtype: torch.dtype, change: Change | None = None) -> torch.Tensor:
    """`norm(x)` as `dtype`. A `change` is first applied to `x` in place. All are contiguous, with rows of one width."""
    (count, width), out = x.shape, torch.empty_like(x, dtype=dtype)
    block = triton.next_power_of_2(width)
    rows = max(1, TILE // block)
    changes = (change.values, *unpack_norm(change.norm), change.multiplier, change.scale) if change else (None,) * 5
    _normalize[(triton.cdiv(count, rows),)](
        x, *unpack_norm(norm), *changes, out, count, width, rows, block, num_warps=8
    )
    return out


@triton.jit(do_not_specialize=["count"])  # type: ignore[untyped-decorator]
def _normalize(
    residual: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    change: tl.tensor,
    change_weight: tl.tensor,
    change_epsilon: tl.tensor,
    multiplier: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    at, inside = row * WIDTH + column, (row < count) & (column < WIDTH)
    x = tl.load(residual + at, inside, 0.0).to(tl.float32)
    if change is not None:
        added = tl.load(change + at, inside, 0.0).to(tl.float32)
        x = scale * (x + multiplier * _rms_norm(added, change_weight, change_epsilon, column, WIDTH))
        tl.store(residual + at, x, inside)
    tl.store(out + at, _rms_norm(x, weight, epsilon, column, WIDTH).to(out.dtype.element_ty), inside)


@triton.jit  # type: ignore[untyped-decorator]
def _rms_norm(x: tl.tensor, weight: tl.tensor, epsilon: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    if weight is not None:
        x = x * tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + epsilon) * tl.load(weight + column, column < WIDTH, 0.0)
    return x


def gate(gates: torch.Tensor, ups: torch.Tensor, activation: Activation | None) -> torch.Tensor:
    """`activation(gates, ups)`, or with none, `sigmoid(gates) * ups`. Either may be some columns of a wider tensor."""
    (count, width), out = ups.shape, ups.new_empty(ups.shape)
    block = min(triton.next_power_of_2(width), TILE // 2)
    rows = TILE // 2 // block
    _gate[(triton.cdiv(count, rows), triton.cdiv(width, block))](
        gates, gates.stride(0), ups, ups.stride(0), out, count, width, activation, rows, block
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
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < count) & (column < width)
    x = tl.load(gates + row * gate_stride + column, inside, 0.0).to(tl.float32)
    up = tl.load(ups + row * up_stride + column, inside, 0.0).to(tl.float32)
    if F is not None:
        if F.limit < _NO_LIMIT:
            x, up = tl.minimum(x, F.limit), tl.minimum(tl.maximum(up, -F.limit), F.limit)
        x, up = x * (F.slope + F.cubic * x * x), x * (up + F.shift)
    tl.store(out + row * width + column, (up / (1.0 + tl.exp(-x))).to(out.dtype.element_ty), inside)
