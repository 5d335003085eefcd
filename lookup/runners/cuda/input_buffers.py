"""Writes a batch into the static buffer that the graphs read."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch

from lookup.jit import entry_point_with_gil
from lookup.limits import MAX_DRAFT_NODES
from lookup.models.spec import Attention, Convolution, KeyValues, Model
from lookup.runners.base import NO_STATE, ForwardBatch, PoolSize
from lookup.runners.cuda.buffers import Fields, StagingBuffer
from lookup.runners.cuda.recurrence import Recurrence
from lookup.runners.cuda.tables import CATCH_UP, SlotTables
from lookup.runners.cuda.tiling import AttentionShape, Limits, Tiling
from lookup.runners.sampling import MAX_COUNTED, ROW_PARAMS, SamplingMetadata


@dataclass(frozen=True)
class AttentionWork:
    """What the layers of one shape share."""

    index: int  # in the feed's `segments` and `items`
    pool: int  # in the feed's `tables`, `slots`, `cells` and `cell_slots`
    tilings: dict[int, Tiling]  # by bucket


class InputBuffers(StagingBuffer):
    """Padding is a node with the slot -1, and an item with the segment -1. Anything else in it is left stale.

    Pool 0 is that of the slots, and pool 1 that of the window slots, which the `windowed` layers use.
    """

    def __init__(self, model: Model, windowed: Collection[KeyValues], limits: Limits, device: torch.device) -> None:
        self.limits, self.tables = limits, [SlotTables(limits, device)]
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
        self.masks = StagingBuffer({"words": (torch.int32, (limits.nodes, -(-model.vocab_size // 32)))}, device)
        super().__init__(self._fields() | (self.recurrence.fields() if self.recurrence else {}), device)

    def write_nothing(self) -> None:
        """A step of padding alone, for profiling and capturing."""
        host = self.host
        host.slots[:], host.owners[:], host.items[:], host.cells[:] = -1, -1, -1, self.tables[0].sink
        host.sample_counts[:] = 0
        if self.recurrence:
            self.recurrence.write_nothing(host)

    def write_batch(self, batch: ForwardBatch) -> int:
        """Returns the batch's bucket."""
        host, nodes, limits = self.host, len(batch.tokens), self.limits
        if nodes > limits.nodes or len(batch.segments) > limits.segments:
            raise ValueError(f"A step can hold {limits.nodes} tokens of {limits.segments} sequences")
        bucket = limits.bucket(nodes)
        host.tokens[:nodes], host.positions[:nodes], host.slots[:, :nodes] = batch.tokens, batch.positions, batch.slots
        if batch.window_slots is not None:
            host.slots[1:, :nodes] = batch.window_slots
        host.slots[:, nodes:bucket] = host.owners[nodes:bucket] = -1
        host.outputs[: len(batch.outputs)] = batch.outputs
        spans = np.array([(len(s.context), s.start, s.stop - s.start, s.trunk) for s in batch.segments], np.int64)
        if not _write_trees(spans, batch.parents.astype(np.int32), host.owners, host.ancestors):
            raise ValueError(f"A draft can hold {MAX_DRAFT_NODES} nodes")
        if self.recurrence:
            self.recurrence.write(host, batch, bucket)

        firsts = []
        for pool, tables in enumerate(self.tables):
            starts, counts, past = tables.update(batch)
            firsts.append(np.array(starts))
            cells = host.cells[pool, : bucket + CATCH_UP], host.cell_slots[pool]
            _write_cells(spans, firsts[-1], np.array(counts), past, host.slots[pool], tables.sink, *cells)
        for work in self.attention.values():
            tiling, records = work.tilings[bucket], host.segments[work.index]
            splits, items = tiling.splits(spans[:, 0], spans[:, 2]), host.items[work.index, : tiling.items]
            _write_items(spans, firsts[work.pool], splits, tiling.nodes, records, items)
        return bucket

    def write_sampling(self, sampling: SamplingMetadata) -> None:
        """All but the tallies that it opens."""
        host, rows, counted = self.host, len(sampling.row_params), len(sampling.counted)
        # As words, because numpy copies records field by field.
        host.row_params[:rows].reshape(-1)[:], host.counted[:counted] = (
            sampling.row_params.view(np.int32),
            sampling.counted,
        )
        host.sample_counts[:] = rows, counted, min(sampling.top, self._vocab_size)
        if (masks := sampling.masks) is not None:
            staged = self.masks.host.words[: len(masks)]
            staged[:] = masks[:, : staged.shape[1]]
            self.masks.upload(staged.nbytes)

    def require_in_bounds(self, batch: ForwardBatch, size: PoolSize) -> None:
        """A stray read or write would end the process's use of the GPU."""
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

    def release(self, key: int) -> None:
        for tables in self.tables:
            tables.release(key)

    def _fields(self) -> Fields:
        limits, pools, shapes = self.limits, len(self.tables), len(self.attention)
        items = max((each.items for work in self.attention.values() for each in work.tilings.values()), default=0)
        by_node = torch.int32, (limits.nodes,)
        return {
            "tokens": by_node,
            "positions": by_node,
            "slots": (torch.int32, (pools, limits.nodes)),
            "owners": by_node,  # the node's segment
            "outputs": by_node,
            "ancestors": (torch.int64, (limits.nodes,)),  # bit i: the node sees node i of its segment's draft
            # table, context, start, size, trunk, splits, partial
            "segments": (torch.int32, (shapes, limits.segments, 7)),
            "items": (torch.int32, (shapes, items, 3)),  # segment, first node, split
            "cells": (torch.int64, (pools, limits.nodes + CATCH_UP)),
            "cell_slots": (torch.int32, (pools, limits.nodes + CATCH_UP)),
            "row_params": (torch.int32, (limits.nodes, ROW_PARAMS.itemsize // 4)),
            "counted": (torch.int64, (limits.segments * MAX_COUNTED,)),
            "sample_counts": (torch.int32, (3,)),  # of the rules, of `counted`, and of the likeliest tokens to report
        }


@entry_point_with_gil
def _all_below(numbers: np.ndarray, limit: int) -> bool:
    inside = True
    for number in numbers:
        inside &= 0 <= number < limit
    return inside


# A segment's span is its context's length, its first node, its size and its trunk.


@entry_point_with_gil
def _write_trees(spans: np.ndarray, parents: np.ndarray, owners: np.ndarray, ancestors: np.ndarray) -> bool:
    for index in range(len(spans)):
        _, start, size, trunk = spans[index]
        if size - trunk > MAX_DRAFT_NODES:
            return False
        for node in range(start, start + size):
            drafted = node - start - trunk
            owners[node], ancestors[node] = (
                index,
                ancestors[start + parents[node]] | 1 << drafted if drafted >= 0 else 0,
            )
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
    filled = taken = 0
    for index in range(len(spans)):
        context, start, size, _ = spans[index]
        taken += missing[index]
        for offset in range(-missing[index], size):
            cells[filled] = tables[index] + context + offset
            slots[filled], filled = past[taken + offset] if offset < 0 else own[start + offset], filled + 1
    for place in range(filled, len(cells)):
        cells[place] = sink


@entry_point_with_gil
def _write_items(
    spans: np.ndarray, tables: np.ndarray, splits: np.ndarray, tile: int, records: np.ndarray, items: np.ndarray
) -> None:
    filled = partial = 0
    for index in range(len(spans)):
        context, start, size, trunk = spans[index]
        for column, value in enumerate((tables[index], context, start, size, trunk, splits[index], partial)):
            records[index, column] = value
        partial += splits[index] * size if splits[index] > 1 else 0
        for first in range((size - 1) // tile * tile, -1, -tile):  # A prompt's last tiles take longest.
            for split in range(splits[index]):
                items[filled, 0], items[filled, 1], items[filled, 2] = index, first, split
                filled += 1
    for item in range(filled, len(items)):
        items[item, 0] = -1
