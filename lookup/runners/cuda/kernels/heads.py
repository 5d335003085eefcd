"""One fused kernel for QK norm, RoPE and the write to the KV cache."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from lookup.models.spec import Attention
from lookup.runners.cuda.kernels.kv_rows import store_kv
from lookup.runners.cuda.kernels.rows import TILE, unpack_norm


def place_heads(
    a: Attention,
    projected: Sequence[torch.Tensor],
    rotations: torch.Tensor | None,
    positions: torch.Tensor,
    slots: torch.Tensor,
    kv: torch.Tensor,
) -> torch.Tensor:
    """Returns the queries. `projected` holds the query, and the key and value if the layer has its own.

    `rotations` is [node, 2, frequency], and `kv` is the layer's pool. A node with the slot -1 writes nothing.
    """
    nodes = len(projected[0])
    block = triton.next_power_of_2(a.kv.head_dim)
    out = projected[0].new_empty(projected[0].shape)
    rows = max(1, TILE // 2 // block)
    query = projected[0], projected[0].stride(0), *unpack_norm(a.query_norm)
    key = value = None
    if a.key:
        key = projected[1], projected[1].stride(0), *unpack_norm(a.key_norm)
        value = projected[-1], projected[-1].stride(0), *unpack_norm(a.value_norm)
    programs = triton.cdiv(nodes * a.heads, rows) + (triton.cdiv(nodes * a.kv.heads, rows) if a.key else 0)
    _place_heads[(programs,)](
        query=query,
        key=key,
        value=value,
        rotations=rotations,
        positions=positions,
        slots=slots,
        out=out,
        keys=kv[0],
        values=kv[1],
        nodes=nodes,
        GROWTH=a.growth,
        HEADS=a.heads,
        KV_HEADS=a.kv.heads,
        DIM=a.kv.head_dim,
        HALF=len(a.rope.frequencies) if a.rope else 0,
        ROWS=rows,
        BLOCK=block,
    )
    return out


def place_keys(
    a: Attention,
    projected: Sequence[torch.Tensor],
    rotations: torch.Tensor | None,
    slots: torch.Tensor,
    kv: torch.Tensor,
) -> None:
    """As `place_heads`, for tokens that have no queries. `projected` holds the key, and any value."""
    nodes = len(projected[0])
    block = triton.next_power_of_2(a.kv.head_dim)
    rows = max(1, TILE // 2 // block)
    _place_keys[(triton.cdiv(nodes * a.kv.heads, rows),)](
        key=(projected[0], projected[0].stride(0), *unpack_norm(a.key_norm)),
        value=(projected[-1], projected[-1].stride(0), *unpack_norm(a.value_norm)),
        rotations=rotations,
        slots=slots,
        keys=kv[0],
        values=kv[1],
        nodes=nodes,
        KV_HEADS=a.kv.heads,
        DIM=a.kv.head_dim,
        HALF=len(a.rope.frequencies) if a.rope else 0,
        ROWS=rows,
        BLOCK=block,
    )


@triton.jit(do_not_specialize=["nodes"])  # type: ignore[untyped-decorator]
def _place_heads(
    query: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    rotations: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    nodes: tl.tensor,
    GROWTH: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # A row is one head of one node. The first programs take the queries, and the others the keys and values.
    first = tl.program_id(0) * ROWS
    query_rows = (nodes * HEADS + ROWS - 1) // ROWS * ROWS
    row = first + tl.arange(0, ROWS)[:, None]
    dim = tl.arange(0, BLOCK)[None, :]
    if first < query_rows:
        node = row // HEADS
        inside = (node < nodes) & (dim < DIM)
        x = _head(query, rotations, node, row % HEADS, dim, inside, DIM, HALF)
        if GROWTH is not None:
            periods = tl.load(positions + node, node < nodes, 0) // GROWTH.period
            x *= 1.0 + GROWTH.rate * tl.log(1.0 + periods.to(tl.float32))
        tl.store(out + row * DIM + dim, x.to(out.dtype.element_ty), inside)
    elif key is not None:
        _write_kv(key, value, rotations, slots, keys, values, nodes, row - query_rows, dim, KV_HEADS, DIM, HALF)


@triton.jit(do_not_specialize=["nodes"])  # type: ignore[untyped-decorator]
def _place_keys(
    key: tl.tuple,
    value: tl.tuple,
    rotations: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    nodes: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    dim = tl.arange(0, BLOCK)[None, :]
    _write_kv(key, value, rotations, slots, keys, values, nodes, row, dim, KV_HEADS, DIM, HALF)


@triton.jit  # type: ignore[untyped-decorator]
def _write_kv(
    key: tl.tuple,
    value: tl.tuple,
    rotations: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    nodes: tl.tensor,
    row: tl.tensor,
    dim: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    node = row // KV_HEADS
    head = row % KV_HEADS
    slot = tl.load(slots + node, node < nodes, -1).to(tl.int64)
    inside = (slot >= 0) & (dim < DIM)
    x = _head(key, rotations, node, head, dim, inside, DIM, HALF)
    store_kv(keys, slot, head, dim, x, KV_HEADS, DIM)
    x = _head(value, None, node, head, dim, inside, DIM, HALF)
    store_kv(values, slot, head, dim, x, KV_HEADS, DIM)


@triton.jit  # type: ignore[untyped-decorator]
def _head(
    source: tl.tuple,
    rotations: tl.tensor,
    node: tl.tensor,
    head: tl.tensor,
    dim: tl.tensor,
    inside: tl.tensor,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    projected, stride, weight, epsilon = source
    start = projected + node * stride + head * DIM
    x = tl.load(start + dim, inside, 0.0).to(tl.float32)
    if weight is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1)[:, None] / DIM + epsilon)
        x = x * factor * tl.load(weight + dim, dim < DIM, 0.0)
    if rotations is not None:
        turned = inside & (dim < 2 * HALF)
        low = dim < HALF
        other = tl.where(low, dim + HALF, dim - HALF)
        partner = tl.load(start + other, turned, 0.0).to(tl.float32)
        if weight is not None:
            partner = partner * factor * tl.load(weight + other, dim < 2 * HALF, 0.0)
        angle = rotations + node * (2 * HALF) + dim % HALF
        x = x * tl.load(angle, turned, 1.0) + tl.where(low, -partner, partner) * tl.load(angle + HALF, turned, 0.0)
    return x
