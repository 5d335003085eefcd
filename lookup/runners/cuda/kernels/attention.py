"""Paged attention over slot tables. One kernel serves prefill, decode and the verification of draft trees.

A segment's keys are numbered as its table is, and a node sees:

    | context | trunk                  | draft               |
      all       those up to itself       its `ancestors` bits

Without a causal mask, it sees all the nodes of its segment. In a layer that sees whole images, a placeholder sees the
trunk up to its image's last node.

Every length is read on the device, so one captured launch serves every batch of a bucket.

`_attend` uses FlashAttention's online softmax. A long context is shared among several programs (split-KV, as in
flash-decoding): each leaves a partial result and its log-sum-exp, and `_merge` combines them.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl

from lookup.models.spec import Attention
from lookup.runners.cuda.input_buffers import (
    ITEM_FIRST_NODE,
    ITEM_SEGMENT,
    ITEM_SPLIT,
    ITEM_WIDTH,
    SEGMENT_COLUMNS,
    InputBuffers,
)
from lookup.runners.cuda.kernels.kv_rows import load_kv
from lookup.runners.cuda.tiling import SMALLEST_TILE, AttentionShape

_MERGE_TILE = 8192
_FEW_ROWS = 2048  # to merge. Beyond those, most programs only find that they have nothing to do.
_NARROW = tl.constexpr(SMALLEST_TILE)
_LOG2_E = tl.constexpr(math.log2(math.e))
_NOTHING = tl.constexpr(-1e30)  # the best score before any key is seen; finite, so that subtracting it gives no NaN

# Columns of the input buffers. A kernel can only read globals that are constexpr.
_TABLE = tl.constexpr(SEGMENT_COLUMNS.index("table"))
_CONTEXT = tl.constexpr(SEGMENT_COLUMNS.index("context"))
_START = tl.constexpr(SEGMENT_COLUMNS.index("start"))
_SIZE = tl.constexpr(SEGMENT_COLUMNS.index("size"))
_TRUNK = tl.constexpr(SEGMENT_COLUMNS.index("trunk"))
_SPLITS = tl.constexpr(SEGMENT_COLUMNS.index("splits"))
_PARTIAL = tl.constexpr(SEGMENT_COLUMNS.index("partial"))
_SEGMENT_WIDTH = tl.constexpr(len(SEGMENT_COLUMNS))
_ITEM_SEGMENT = tl.constexpr(ITEM_SEGMENT)
_ITEM_FIRST_NODE = tl.constexpr(ITEM_FIRST_NODE)
_ITEM_SPLIT = tl.constexpr(ITEM_SPLIT)
_ITEM_WIDTH = tl.constexpr(ITEM_WIDTH)


def interpreted_range(start: Any, stop: Any, step: int) -> Iterator[Any]:
    while start < stop:
        yield start
        start = start + step


# The compiler overlaps loads with arithmetic only in a `for` loop, and the interpreter can't run `range` on a tensor.
key_range = interpreted_range if triton.knobs.runtime.interpret else tl.range


def attend(
    a: Attention, buffers: InputBuffers, queries: torch.Tensor, kv: torch.Tensor, window: int | None
) -> torch.Tensor:
    """`queries` and the result are [node, head * head_dim]. `kv` already holds the nodes' own keys and values."""
    inputs = buffers.device
    work = buffers.attention[AttentionShape.of(a)]
    dim = a.kv.head_dim
    tiling = work.tilings[len(queries)]
    out = torch.empty_like(queries)
    block = max(16, triton.next_power_of_2(dim))
    segments = inputs.segments[work.index]
    items = inputs.items[work.index]
    partials = queries.new_empty((tiling.partial_nodes, a.heads, dim), dtype=torch.float32)
    lse = partials.new_empty(partials.shape[:2])  # [partial row, head]: the log-sum-exp, in base 2
    _attend[(a.kv.heads, tiling.items)](
        queries=queries,
        keys=kv[0],
        values=kv[1],
        sinks=a.sinks,
        out=out,
        partials=partials,
        lse=lse,
        tables=buffers.tables[work.pool].cells,
        segments=segments,
        items=items,
        positions=inputs.positions,
        ancestors=inputs.ancestors,
        last_nodes=inputs.last_nodes if a.sees_whole_images and buffers.image_levels else None,
        window=window,
        scale=_LOG2_E.value * a.scale,
        HEADS=a.heads,
        KV_HEADS=a.kv.heads,
        DIM=dim,
        ROWS=tiling.rows,
        KEYS=tiling.keys,
        BLOCK=block,
        CAUSAL=a.causal,
        num_warps=8 if tiling.rows > 64 or block > 256 else 4,
        num_stages=5,  # Half of the pipeline's stages go to loading the keys' slots, before the keys themselves.
    )
    count = len(queries) * a.heads
    splits = 32 if count <= _FEW_ROWS else 4  # at a time
    rows = max(1, _MERGE_TILE // (splits * block))
    _merge[(triton.cdiv(count, rows),)](
        partials=partials,
        lse=lse,
        out=out,
        segments=segments,
        owners=inputs.owners,
        count=count,
        HEADS=a.heads,
        DIM=dim,
        SPLITS=splits,
        ROWS=rows,
        BLOCK=block,
    )
    return out


@triton.jit(do_not_specialize=["window"])  # type: ignore[untyped-decorator]
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    tables: tl.tensor,
    segments: tl.tensor,
    items: tl.tensor,
    positions: tl.tensor,
    ancestors: tl.tensor,
    last_nodes: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    item = items + _ITEM_WIDTH * tl.program_id(1)
    owner = tl.load(item + _ITEM_SEGMENT)
    first = tl.load(item + _ITEM_FIRST_NODE)
    split = tl.load(item + _ITEM_SPLIT)
    if owner < 0:
        return
    record = segments + _SEGMENT_WIDTH * owner
    pointers = queries, keys, values, out, partials, lse, tables, positions, ancestors
    # A decode in a large batch would fill only a few rows of the bucket's tile, so it takes a narrow one.
    if ROWS > _NARROW and (tl.load(record + _SIZE) - first) * (HEADS // KV_HEADS) <= _NARROW:
        _tile(
            pointers,
            sinks,
            last_nodes,
            record,
            first,
            split,
            window,
            scale,
            HEADS,
            KV_HEADS,
            DIM,
            _NARROW,
            KEYS,
            BLOCK,
            CAUSAL,
        )
    else:
        _tile(
            pointers,
            sinks,
            last_nodes,
            record,
            first,
            split,
            window,
            scale,
            HEADS,
            KV_HEADS,
            DIM,
            ROWS,
            KEYS,
            BLOCK,
            CAUSAL,
        )


@triton.jit  # type: ignore[untyped-decorator]
def _tile(
    pointers: tl.tuple,
    sinks: tl.tensor,
    last_nodes: tl.tensor,
    record: tl.tensor,
    first: tl.tensor,
    split: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    queries, keys, values, out, partials, lse, tables, positions, ancestors = pointers
    kv_head = tl.program_id(0)
    table = tables + tl.load(record + _TABLE)
    context = tl.load(record + _CONTEXT)
    start = tl.load(record + _START)
    size = tl.load(record + _SIZE)
    trunk = tl.load(record + _TRUNK)
    splits = tl.load(record + _SPLITS)
    partial = tl.load(record + _PARTIAL)

    row = tl.arange(0, ROWS)
    dim = tl.arange(0, BLOCK)[None, :]
    node = first + row // (HEADS // KV_HEADS)
    head = kv_head * (HEADS // KV_HEADS) + row % (HEADS // KV_HEADS)
    stop = tl.minimum(first + ROWS // (HEADS // KV_HEADS), size)
    real = node < stop
    at = ((start + node) * HEADS + head)[:, None] * DIM + dim
    inside = real[:, None] & (dim < DIM)
    query = tl.load(queries + at, inside, 0.0)
    position = tl.load(positions + start + node, real, 0)
    bits = tl.load(ancestors + start + node, real, 0)
    low_bits = bits.to(tl.int32)[:, None]
    high_bits = (bits >> 32).to(tl.int32)[:, None]

    # This item's keys are `begin` to `end`. Those before `shared` come before every node of the tile.
    earliest = context + tl.minimum(first, trunk)
    begin = 0 * context
    end = context + stop
    reach = node  # the last node of the trunk that it sees
    if last_nodes is not None:
        last = tl.minimum(tl.load(last_nodes + start + node, real, -1) - start, trunk - 1)
        reach = tl.maximum(node, last)
        end = tl.maximum(end, context + tl.max(last, 0) + 1)
    if not CAUSAL:
        earliest = context
        end = context + size
    if window is not None:
        begin = tl.maximum(earliest - window + 1, 0) // KEYS * KEYS
    share = ((end - begin + KEYS - 1) // KEYS + splits - 1) // splits * KEYS
    begin += split * share
    end = tl.minimum(begin + share, end)
    shared = tl.maximum(begin, tl.minimum(earliest // KEYS * KEYS, end))

    best = tl.full((ROWS,), _NOTHING, tl.float32)
    total = tl.full((ROWS,), 0.0, tl.float32)
    mixed = tl.full((ROWS, BLOCK), 0.0, tl.float32)
    if sinks is not None:  # The first split starts as if it had seen one key, with a value of zeros.
        best = tl.where(split == 0, tl.load(sinks + head) * _LOG2_E, best)
        total = tl.where(split == 0, 1.0, total)
    for block in key_range(begin, shared, KEYS):
        key = block + tl.arange(0, KEYS)
        slot = tl.load(table + key).to(tl.int64)[:, None]
        wanted = tl.full((KEYS, 1), True, tl.int1)
        if window is not None:  # A slot before the window may by now be another sequence's, and hold anything.
            wanted = (key > earliest - window)[:, None]
        block_keys = load_kv(keys, slot, kv_head, dim, wanted, KV_HEADS, DIM).to(query.dtype)
        scores = tl.dot(query, tl.trans(block_keys)) * scale
        if window is not None:
            scores = tl.where(key[None, :] > position[:, None] - window, scores, -float("inf"))
        block_values = load_kv(values, slot, kv_head, dim, wanted, KV_HEADS, DIM).to(query.dtype)
        best, total, mixed = _online_softmax(best, total, mixed, scores, block_values)

    for block in key_range(shared, end, KEYS):
        key = block + tl.arange(0, KEYS)
        present = key < end
        drafted = key - context - trunk
        if window is not None:
            present &= key > earliest - window
        slot = tl.load(table + key, present, 0).to(tl.int64)[:, None]
        block_keys = load_kv(keys, slot, kv_head, dim, present[:, None], KV_HEADS, DIM).to(query.dtype)
        scores = tl.dot(query, tl.trans(block_keys)) * scale
        bit = tl.where(drafted[None, :] < 32, low_bits, high_bits) >> (drafted & 31)[None, :] & 1
        seen = present[None, :] & tl.where(drafted[None, :] < 0, key[None, :] <= context + reach[:, None], bit != 0)
        if window is not None:
            place = tl.load(positions + start + key - context, present & (drafted >= 0), 0)
            seen &= tl.where(drafted < 0, key, place)[None, :] > position[:, None] - window
        if not CAUSAL:
            seen |= (present & (key >= context))[None, :]
        scores = tl.where(seen, scores, -float("inf"))
        block_values = load_kv(values, slot, kv_head, dim, present[:, None], KV_HEADS, DIM).to(query.dtype)
        best, total, mixed = _online_softmax(best, total, mixed, scores, block_values)

    total = tl.where(total > 0, total, 1.0)  # A split can hold no key that a node sees.
    mixed = mixed / total[:, None]
    if splits == 1:
        tl.store(out + at, mixed.to(out.dtype.element_ty), inside)
    else:
        index = (partial + split * size + node) * HEADS + head
        tl.store(partials + index[:, None] * DIM + dim, mixed, inside)
        tl.store(lse + index, best + tl.log2(total), real)


@triton.jit  # type: ignore[untyped-decorator]
def _online_softmax(
    best: tl.tensor, total: tl.tensor, mixed: tl.tensor, scores: tl.tensor, values: tl.tensor
) -> tl.tensor:
    """One block of keys of the online softmax, in base 2. Returns the new maximum, sum and weighted values."""
    new_best = tl.maximum(best, tl.max(scores, 1))
    decay = tl.exp2(best - new_best)
    shares = tl.exp2(scores - new_best[:, None])
    return new_best, total * decay + tl.sum(shares, 1), tl.dot(shares.to(values.dtype), values, mixed * decay[:, None])


@triton.jit(do_not_specialize=["count"])  # type: ignore[untyped-decorator]
def _merge(
    partials: tl.tensor,
    lse: tl.tensor,
    out: tl.tensor,
    segments: tl.tensor,
    owners: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    split = tl.arange(0, SPLITS)[None, :]
    dim = tl.arange(0, BLOCK)
    owner = tl.load(owners + row // HEADS, row < count, -1)
    record = segments + _SEGMENT_WIDTH * owner
    real = owner >= 0
    splits = tl.load(record + _SPLITS, real, 1)
    if tl.max(splits, 0) == 1:
        return
    start = tl.load(record + _START, real, 0)
    size = tl.load(record + _SIZE, real, 0)
    partial = tl.load(record + _PARTIAL, real, 0)
    best = tl.full((ROWS,), _NOTHING, tl.float32)
    total = tl.full((ROWS,), 0.0, tl.float32)
    merged = tl.full((ROWS, BLOCK), 0.0, tl.float32)
    done = 0 * count
    while done < tl.max(splits, 0):
        index = ((partial - start) * HEADS + row)[:, None] + (done + split) * size[:, None] * HEADS
        used = (splits[:, None] > 1) & (done + split < splits[:, None])
        split_lse = tl.load(lse + index, used, -float("inf"))
        parts = tl.load(partials + index[:, :, None] * DIM + dim[None, None, :], used[:, :, None] & (dim < DIM), 0.0)
        new_best = tl.maximum(best, tl.max(split_lse, 1))
        decay = tl.exp2(best - new_best)
        shares = tl.exp2(split_lse - new_best[:, None])
        merged = merged * decay[:, None] + tl.sum(parts * shares[:, :, None], 1)
        best = new_best
        total = total * decay + tl.sum(shares, 1)
        done = done + SPLITS
    merged /= total[:, None]
    inside = (splits[:, None] > 1) & (dim[None, :] < DIM)
    tl.store(out + row[:, None] * DIM + dim[None, :], merged.to(out.dtype.element_ty), inside)
