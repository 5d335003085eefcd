"""Writes a batch into the static buffer that the graphs read."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch

from lookup.jit import entry_point_with_gil
from lookup.limits import MAX_DRAFT_NODES
from lookup.models.spec import Attention, Convolution, KeyValues, Model, Rope
from lookup.runners.base import NO_ADAPTER, NO_STATE, ForwardBatch, ImageNodes, PoolSize
from lookup.runners.cuda.adapters import TILE_NODES, AdapterTiles, max_tiles, write_tiles
from lookup.runners.cuda.buffers import Fields, StagingBuffer
from lookup.runners.cuda.recurrence import Recurrence
from lookup.runners.cuda.tables import SlotTables, cells_in_upload
from lookup.runners.cuda.tiling import AttentionShape, Limits, Tiling
from lookup.runners.sampling import MAX_COUNTED, ROW_PARAMS, SamplingMetadata

# The columns of `segments`, which the attention kernels read.
SEGMENT_COLUMNS = (
    "table",  # the first cell of its slot table
    "context",  # its context's length
    "start",  # its first node
    "size",  # its nodes
    "trunk",  # how many of them are not drafted
    "splits",  # into which split-KV cuts the keys of each of its tiles
    "partial",  # its first row in the splits' partial results
)
# The columns of `items`, which has a row for each split of each tile.
ITEM_SEGMENT, ITEM_FIRST_NODE, ITEM_SPLIT, ITEM_WIDTH = range(4)
# The columns of `spans`, in which the compiled functions below get the batch's segments.
_CONTEXT, _START, _SIZE, _TRUNK = range(4)


@dataclass(frozen=True)
class AttentionWork:
    """The attention metadata that the layers of one shape share."""

    index: int  # into the buffers' `segments` and `items`
    pool: int  # into the buffers' `tables`, `slots`, `cells` and `cell_slots`
    tilings: dict[int, Tiling]  # by bucket


class InputBuffers(StagingBuffer):
    """Padding is a node with the slot -1, and an item with the segment -1. Its other fields are left stale.

    Pool 0 holds the ordinary KV slots, and pool 1 the window slots, which the `windowed` layers use.
    """

    takes_masks = True  # of grammars

    def __init__(
        self, model: Model, windowed: Collection[KeyValues], limits: Limits, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.limits = limits
        self.image_levels = model.image_levels
        # [level, image node, hidden]. Few steps have any, so they take a copy of their own.
        self.features = torch.zeros(model.image_levels, limits.nodes, model.hidden, dtype=dtype, device=device)
        self._adapters = len(model.adapters)
        self._rope_axes = 3 if any(rope.axes for rope in model.find(Rope)) else 1
        self.tables = [SlotTables(limits, device)]
        if windowed:
            self.tables.append(SlotTables(limits, device, max(kv.window or 0 for kv in windowed)))
        pools = {AttentionShape.of(a): int(a.kv in windowed) for a in model.find(Attention)}
        self.attention = {
            shape: AttentionWork(index, pool, {bucket: Tiling.of(shape, limits, bucket) for bucket in limits.buckets})
            for index, (shape, pool) in enumerate(pools.items())
        }
        widths = [each.weight.shape[1] for each in model.find(Convolution)]
        self.recurrence = Recurrence(max(2, *widths), limits) if widths else None
        self._vocab_size = model.vocab_size
        masks = limits.nodes if self.takes_masks else 1
        self.masks = StagingBuffer({"words": (torch.int32, (masks, -(-model.vocab_size // 32)))}, device)
        super().__init__(self._fields() | (self.recurrence.fields() if self.recurrence else {}), device)
        self.adapter_tiles = None
        if model.adapters:
            self.adapter_tiles = AdapterTiles(self.device.tile_adapters, self.device.tile_nodes, len(model.adapters))

    def write_padding(self) -> None:
        """A step of padding alone, for profiling and capturing."""
        host = self.host
        host.slots[:] = -1
        host.owners[:] = -1
        host.items[:] = -1
        host.cells[:] = self.tables[0].sink
        host.sample_counts[:] = 0
        self._write_images(None, self.limits.nodes)
        if self._adapters:
            host.tile_adapters[:] = NO_ADAPTER
        if self.recurrence:
            self.recurrence.write_padding(host)

    def write_batch(self, batch: ForwardBatch) -> int:
        """Returns the batch's bucket."""
        host = self.host
        nodes = len(batch.tokens)
        limits = self.limits
        if nodes > limits.nodes or len(batch.segments) > limits.segments:
            raise ValueError(f"A step can hold {limits.nodes} tokens of {limits.segments} sequences")
        bucket = limits.bucket(nodes)
        host.tokens[:nodes] = batch.tokens
        host.positions[:nodes] = batch.positions
        self.write_rope_positions(batch.positions if batch.rope_positions is None else batch.rope_positions)
        host.slots[:, :nodes] = batch.slots
        if batch.window_slots is not None:
            host.slots[1:, :nodes] = batch.window_slots
        host.slots[:, nodes:bucket] = host.owners[nodes:bucket] = -1
        host.outputs[: len(batch.outputs)] = batch.outputs
        spans = np.array([(len(s.context), s.start, s.stop - s.start, s.trunk) for s in batch.segments], np.int64)
        if not _write_trees(spans, batch.parents.astype(np.int32), host.owners, host.ancestors):
            raise ValueError(f"A draft can hold {MAX_DRAFT_NODES} nodes")
        if self.recurrence:
            self.recurrence.write(host, batch, bucket)
        self._write_images(batch.images, bucket)
        if self._adapters:
            write_tiles(batch.segments, host.tile_adapters, host.tile_nodes)

        if not self.attention:  # Such a drafter's one segment may be longer than any context.
            return bucket
        table_starts = []  # for each pool, [segment]
        for pool, tables in enumerate(self.tables):
            update = tables.update(batch)
            table_starts.append(np.array(update.table_starts))
            _write_cells(
                spans,
                table_starts[pool],
                np.array(update.missing_counts),
                update.missing_slots,
                host.slots[pool],
                tables.sink,
                host.cells[pool, : cells_in_upload(limits, bucket)],
                host.cell_slots[pool],
            )
        for work in self.attention.values():
            tiling = work.tilings[bucket]
            splits = tiling.splits(spans[:, _CONTEXT], spans[:, _SIZE])
            items = host.items[work.index, : tiling.items]
            _write_items(spans, table_starts[work.pool], splits, tiling.nodes, host.segments[work.index], items)
        return bucket

    def write_rope_positions(self, positions: np.ndarray) -> None:
        """[node] goes to every axis. Of [3, node], a model with one axis takes the first."""
        by_node = positions[:, None] if positions.ndim == 1 else positions[: self._rope_axes].T
        self.host.rope_positions[: len(by_node)] = by_node

    def write_sampling(self, sampling: SamplingMetadata) -> None:
        """Everything but the token counts of new requests, which `TokenCounts` uploads."""
        host = self.host
        rows = len(sampling.row_params)
        count_updates = len(sampling.count_updates)
        # Copied as int32, because numpy copies records field by field.
        host.row_params[:rows].reshape(-1)[:] = sampling.row_params.view(np.int32)
        host.count_updates[:count_updates] = sampling.count_updates
        host.sample_counts[:] = rows, count_updates, min(sampling.top, self._vocab_size)
        if (masks := sampling.masks) is not None:
            staged = self.masks.host.words[: len(masks)]
            staged[:] = masks[:, : staged.shape[1]]
            self.masks.upload(staged.nbytes)

    def require_in_bounds(self, batch: ForwardBatch, size: PoolSize) -> None:
        """An illegal memory access would break the CUDA context for the rest of the process, so check first."""
        if not _all_below(batch.slots.astype(np.int64), size.slots):
            raise ValueError(f"The slot {batch.slots.max()} lies outside the KV pool")
        if size.kv_cache_spec.window_slot_bytes and (slot := batch.own_slots(True).max()) >= size.window_slots:
            raise ValueError(f"The window slot {slot} lies outside the KV pool")
        for segment in batch.segments if self.recurrence else ():
            for state in (segment.state.source, segment.state.target):
                if not NO_STATE <= state < size.states:
                    raise ValueError(f"The state {state} lies outside the pool")
        if not _all_below(batch.tokens.astype(np.int64), self._vocab_size):
            raise ValueError("A token lies outside the model's vocabulary")

    def require_known_inputs(self, batch: ForwardBatch) -> None:
        """As `require_in_bounds`, for what only a target's batch has."""
        if batch.pooled is not None and not _all_below(batch.pooled.astype(np.int64), len(batch.tokens)):
            raise ValueError("A pooled node lies outside the batch")
        for segment in batch.segments:
            if not NO_ADAPTER <= segment.adapter < self._adapters:
                raise ValueError(f"The model has no adapter number {segment.adapter}")
        if (images := batch.images) is None:
            return
        wanted = self.image_levels, len(images.nodes), self.features.shape[2]
        if images.features.shape != wanted:
            raise ValueError(f"The images' features have the shape {tuple(images.features.shape)}, and not {wanted}")

    def release(self, key: int) -> None:
        for tables in self.tables:
            tables.release(key)

    def _write_images(self, images: ImageNodes | None, bucket: int) -> None:
        if not self.image_levels:
            return
        host = self.host
        host.feature_rows[:bucket] = -1
        host.last_nodes[:bucket] = -1
        if images is not None:
            host.feature_rows[images.nodes] = np.arange(len(images.nodes))
            host.last_nodes[images.nodes] = images.last_nodes
            self.features[:, : len(images.nodes)].copy_(images.features)

    def _fields(self) -> Fields:
        limits = self.limits
        pools = len(self.tables)
        shapes = len(self.attention)
        items = max((each.items for work in self.attention.values() for each in work.tilings.values()), default=0)
        cells = cells_in_upload(limits, limits.nodes)
        by_node = torch.int32, (limits.nodes,)
        fields: Fields = {
            "tokens": by_node,
            "positions": by_node,
            "rope_positions": (torch.int32, (limits.nodes, self._rope_axes)),
            "slots": (torch.int32, (pools, limits.nodes)),
            "owners": by_node,  # the node's segment
            "outputs": by_node,
            "ancestors": (torch.int64, (limits.nodes,)),  # bit i: the node sees node i of its segment's draft
            "segments": (torch.int32, (shapes, limits.segments, len(SEGMENT_COLUMNS))),
            "items": (torch.int32, (shapes, items, ITEM_WIDTH)),
            # The slot tables' update: each of these cells gets the slot at the same place in `cell_slots`.
            "cells": (torch.int64, (pools, cells)),
            "cell_slots": (torch.int32, (pools, cells)),
            "row_params": (torch.int32, (limits.nodes, ROW_PARAMS.itemsize // 4)),
            "count_updates": (torch.int64, (limits.segments * MAX_COUNTED,)),
            "sample_counts": (torch.int32, (3,)),  # of rows, of `count_updates`, and of top logprobs to report
        }
        if self.image_levels:  # Both are -1 for a node of text.
            fields["feature_rows"] = by_node  # into `features`
            fields["last_nodes"] = by_node  # of the node's image
        if self._adapters:
            tiles = max_tiles(limits.nodes, self._adapters)
            fields["tile_adapters"] = torch.int32, (tiles,)
            fields["tile_nodes"] = torch.int32, (tiles * TILE_NODES,)
        return fields


@entry_point_with_gil
def _all_below(numbers: np.ndarray, limit: int) -> bool:
    inside = True
    for number in numbers:
        inside &= 0 <= number < limit
    return inside


@entry_point_with_gil
def _write_trees(spans: np.ndarray, parents: np.ndarray, owners: np.ndarray, ancestors: np.ndarray) -> bool:
    """Write each node's segment, and its row of the tree attention mask. False if a draft is too large."""
    for index in range(len(spans)):
        _, start, size, trunk = spans[index]
        if size - trunk > MAX_DRAFT_NODES:
            return False
        for node in range(start, start + size):
            drafted = node - start - trunk
            owners[node] = index
            ancestors[node] = ancestors[start + parents[node]] | 1 << drafted if drafted >= 0 else 0
    return True


@entry_point_with_gil
def _write_cells(
    spans: np.ndarray,
    tables: np.ndarray,
    missing: np.ndarray,
    past: np.ndarray,
    own: np.ndarray,
    sink: int,
    cells: np.ndarray,
    slots: np.ndarray,
) -> None:
    """List the cells to set: each segment's `missing` context slots, from `past`, and then its nodes' `own`."""
    filled = taken = 0
    for index in range(len(spans)):
        context, start, size, _ = spans[index]
        taken += missing[index]
        for offset in range(-missing[index], size):
            cells[filled] = tables[index] + context + offset
            slots[filled] = past[taken + offset] if offset < 0 else own[start + offset]
            filled = filled + 1
    for place in range(filled, len(cells)):
        cells[place] = sink


@entry_point_with_gil
def _write_items(
    spans: np.ndarray, tables: np.ndarray, splits: np.ndarray, tile: int, records: np.ndarray, items: np.ndarray
) -> None:
    """Write each segment's SEGMENT_COLUMNS to `records`, and an item for each split of each of its tiles."""
    filled = partial = 0
    for index in range(len(spans)):
        context, start, size, trunk = spans[index]
        for column, value in enumerate((tables[index], context, start, size, trunk, splits[index], partial)):
            records[index, column] = value
        partial += splits[index] * size if splits[index] > 1 else 0
        for first in range((size - 1) // tile * tile, -1, -tile):  # The last tiles take longest, so go first.
            for split in range(splits[index]):
                items[filled, ITEM_SEGMENT] = index
                items[filled, ITEM_FIRST_NODE] = first
                items[filled, ITEM_SPLIT] = split
                filled += 1
    for item in range(filled, len(items)):
        items[item, ITEM_SEGMENT] = -1
