"""LoRA for a batch whose nodes have different adapters: a grouped product, with the nodes grouped by adapter.

`_shrink` multiplies each tile of nodes by its adapter's `down`, and `_expand` adds the product of that with `up` to the
base's result. A rank is cut into blocks, so an adapter costs time and memory by its own rank, not by the largest.
"""

import torch
import triton
import triton.language as tl

from lookup.runners.cuda.adapters import RANK_BLOCK, TILE_NODES, AdapterTiles, LowRanks

_DEPTH = 128  # columns at a time
_OUTPUTS = 128  # for one program
_FEW_NODES = 64  # These have too few tiles to fill the GPU, so their columns are split among programs (split-K).
_MAX_SPLITS = 8


def add_low_ranks(y: torch.Tensor, x: torch.Tensor, weights: LowRanks, tiles: AdapterTiles) -> None:
    """`y += up @ (down @ x)`, with each node's own adapter. Both are contiguous."""
    count = tiles.count(len(x))
    columns = x.shape[1]
    linears = len(weights.linears)
    steps = triton.cdiv(columns, _DEPTH)
    share = triton.cdiv(steps, _MAX_SPLITS if len(x) <= _FEW_NODES else 1)
    splits = triton.cdiv(steps, share)
    inner = x.new_empty((count, weights.max_blocks, linears, splits, TILE_NODES, RANK_BLOCK), dtype=torch.float32)
    shared = {
        "inner": inner,
        "tile_adapters": tiles.adapters,
        "tile_nodes": tiles.nodes,
        "first_blocks": weights.first_blocks,
        "max_blocks": weights.max_blocks,
        "LINEARS": linears,
        "SPLITS": splits,
        "NODES": TILE_NODES,
        "RANK": RANK_BLOCK,
    }
    _shrink[count, weights.max_blocks * linears, splits](
        x=x, down=weights.down, COLUMNS=columns, DEPTH=_DEPTH, SHARE=share * _DEPTH, **shared
    )
    widest = max(linear.matrix.rows for linear in weights.linears)
    _expand[count, triton.cdiv(widest, _OUTPUTS), linears](
        y=y, up=weights.up, first_rows=weights.first_rows, width=y.shape[1], OUTPUTS=_OUTPUTS, **shared
    )


@triton.jit(do_not_specialize=["max_blocks"])  # type: ignore[untyped-decorator]
def _shrink(
    x: tl.tensor,
    down: tl.tensor,
    inner: tl.tensor,
    tile_adapters: tl.tensor,
    tile_nodes: tl.tensor,
    first_blocks: tl.tensor,
    max_blocks: tl.tensor,
    COLUMNS: tl.constexpr,
    LINEARS: tl.constexpr,
    SPLITS: tl.constexpr,
    NODES: tl.constexpr,
    RANK: tl.constexpr,
    DEPTH: tl.constexpr,
    SHARE: tl.constexpr,  # the columns of a split
) -> None:
    tile = tl.program_id(0)
    split = tl.program_id(2)
    adapter = tl.load(tile_adapters + tile)
    if adapter < 0:
        return
    part = tl.load(first_blocks + adapter) * LINEARS + tl.program_id(1)  # one block of one linear
    if part >= tl.load(first_blocks + adapter + 1) * LINEARS:
        return
    row = tl.arange(0, NODES)[:, None]
    rank = tl.arange(0, RANK)
    node = tl.load(tile_nodes + tile * NODES + row)
    total = tl.full((NODES, RANK), 0.0, tl.float32)
    for done in range(0, SHARE, DEPTH):
        column = split * SHARE + done + tl.arange(0, DEPTH)[None, :]
        factors = tl.load(x + node * COLUMNS + column, (node >= 0) & (column < COLUMNS), 0.0)
        weights = tl.load(down + (part * RANK + rank[:, None]).to(tl.int64) * COLUMNS + column, column < COLUMNS, 0.0)
        total = tl.dot(factors, tl.trans(weights), total)
    place = (tile * max_blocks * LINEARS + tl.program_id(1)) * SPLITS + split
    tl.store(inner + (place * NODES + row) * RANK + rank[None, :], total)


@triton.jit(do_not_specialize=["max_blocks"])  # type: ignore[untyped-decorator]
def _expand(
    y: tl.tensor,
    up: tl.tensor,
    inner: tl.tensor,
    tile_adapters: tl.tensor,
    tile_nodes: tl.tensor,
    first_blocks: tl.tensor,
    first_rows: tl.tensor,
    max_blocks: tl.tensor,
    width: tl.tensor,
    LINEARS: tl.constexpr,
    SPLITS: tl.constexpr,
    NODES: tl.constexpr,
    RANK: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    linear = tl.program_id(2)
    adapter = tl.load(tile_adapters + tile)
    if adapter < 0:
        return
    first_block = tl.load(first_blocks + adapter)
    blocks = tl.load(first_blocks + adapter + 1) - first_block
    first = tl.load(first_rows + linear) + tl.program_id(1) * OUTPUTS
    stop = tl.load(first_rows + linear + 1)
    if (blocks == 0) | (first >= stop):
        return
    row = tl.arange(0, NODES)[:, None]
    rank = tl.arange(0, RANK)[None, :]
    output = first + tl.arange(0, OUTPUTS)
    node = tl.load(tile_nodes + tile * NODES + row)
    at = y + node * width + output[None, :]
    inside = (node >= 0) & (output < stop)[None, :]
    total = tl.load(at, inside, 0.0).to(tl.float32)
    block = 0 * blocks
    while block < blocks:
        place = ((tile * max_blocks + block) * LINEARS + linear) * SPLITS
        factors = tl.full((NODES, RANK), 0.0, tl.float32)
        for split in tl.static_range(SPLITS):
            factors += tl.load(inner + ((place + split) * NODES + row) * RANK + rank)
        up_row = ((first_block + block) * width + output[:, None]).to(tl.int64)
        weights = tl.load(up + up_row * RANK + rank, (output < stop)[:, None], 0.0)
        total = tl.dot(factors.to(weights.dtype), tl.trans(weights), total)
        block += 1
    tl.store(at, total.to(y.dtype.element_ty), inside)
