"""How keys and values lie in a layer's pool, for the kernels and for torch. A row is one token's in one head.

A pool of floats is [2, slot, KV head, head_dim]. A pool of int8 is [2, slot, byte], and a slot holds:

    | each head's levels | padding to a multiple of 16 bytes | each head's fp32 scale |

A row's scale is its largest magnitude over 127, so a row depends on no other. The scales lie apart from the levels
to keep those aligned for 16-byte loads.
"""

import torch
import triton
import triton.language as tl

from lookup.models.spec import KeyValues

_ALIGNMENT = tl.constexpr(16)
_SCALE_BYTES = tl.constexpr(4)
MAX_LEVEL = tl.constexpr(127)
# The sum of this float and a small number has that number, rounded, in its low bits. That is faster than a conversion.
_ROUNDER = tl.constexpr(1.5 * 2**23)
_ROUNDER_BITS = tl.constexpr(0x4B400000)


def slot_shape(kv: KeyValues, dtype: torch.dtype) -> tuple[int, ...]:
    """Of one slot's keys, or of its values."""
    if dtype != torch.int8:
        return kv.heads, kv.head_dim
    used = kv.heads * (kv.head_dim + _SCALE_BYTES.value)
    return (-(-used // _ALIGNMENT.value) * _ALIGNMENT.value,)


def as_floats(kv: KeyValues, slots: torch.Tensor) -> torch.Tensor:
    """[2, slot, KV head, head_dim], from some slots of a pool."""
    if slots.dtype != torch.int8:
        return slots
    levels, scales = _levels_and_scales(kv, slots)
    return levels * scales


def fill_with_noise(kv: KeyValues, slots: torch.Tensor, std: float, generator: torch.Generator) -> None:
    if slots.dtype != torch.int8:
        slots.normal_(std=std, generator=generator)
        return
    levels, scales = _levels_and_scales(kv, slots)
    levels.random_(-MAX_LEVEL.value, MAX_LEVEL.value + 1, generator=generator)
    scales.uniform_(std / MAX_LEVEL.value, 2.5 * std / MAX_LEVEL.value, generator=generator)


def _levels_and_scales(kv: KeyValues, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    levels = slots[..., : kv.heads * kv.head_dim].view(*slots.shape[:-1], kv.heads, kv.head_dim)
    return levels, slots.view(torch.float32)[..., -kv.heads :, None]


@triton.jit  # type: ignore[untyped-decorator]
def load_kv(
    pool: tl.tensor,
    slot: tl.tensor,
    head: tl.tensor,
    dim: tl.tensor,
    present: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """[row, dim] as floats, with zeros where a row is not `present`. That and the int64 `slot` are [row, 1]."""
    if pool.dtype.element_ty == tl.int8:
        levels, scale = _int8_row(pool, slot, head, HEADS, DIM)
        bits = tl.load(levels + dim, present & (dim < DIM), 0).to(tl.int32) + _ROUNDER_BITS
        rows = (bits.to(tl.float32, bitcast=True) - _ROUNDER) * tl.load(scale, present, 0.0)
    else:
        rows = tl.load(pool + (slot * HEADS + head) * DIM + dim, present & (dim < DIM), 0.0)
    return rows


@triton.jit  # type: ignore[untyped-decorator]
def store_kv(
    pool: tl.tensor,
    slot: tl.tensor,
    head: tl.tensor,
    dim: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """`rows` is fp32, with zeros past `DIM`. A row with the slot -1 is left out."""
    inside = (slot >= 0) & (dim < DIM)
    if pool.dtype.element_ty == tl.int8:
        levels, scale = _int8_row(pool, slot, head, HEADS, DIM)
        step = tl.max(tl.abs(rows), 1)[:, None] / MAX_LEVEL
        rounded = rows / tl.where(step > 0, step, 1.0) + _ROUNDER
        tl.store(levels + dim, rounded.to(tl.int32, bitcast=True).to(tl.int8), inside)
        tl.store(scale, step, slot >= 0)
    else:
        tl.store(pool + (slot * HEADS + head) * DIM + dim, rows.to(pool.dtype.element_ty), inside)


@triton.jit  # type: ignore[untyped-decorator]
def _int8_row(pool: tl.tensor, slot: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    """Pointers to the row's first level and to its scale."""
    BYTES: tl.constexpr = (HEADS * (DIM + _SCALE_BYTES) + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
    scales = pool.to(tl.pointer_type(tl.float32)) + (slot + 1) * (BYTES // _SCALE_BYTES) - HEADS
    return pool + slot * BYTES + head * DIM, scales + head
