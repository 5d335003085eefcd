"""Writes a batch into the static buffer that the graphs read."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch

from lookup.models.spec import Attention, Convolution, KeyValues, Model
from lookup.runners.base import Batch
from lookup.runners.cuda.buffers import Fields, StagingBuffer
from lookup.runners.cuda.recurrence import Recurrence
from lookup.runners.cuda.tables import CATCH_UP, SlotTables
from lookup.runners.cuda.tiling import DRAFT_BITS, AttentionShape, Limits, Tiling
from lookup.runners.sampler import Sampling

DRAW_ROWS = 256  # rows of logits that exist at once


@dataclass(frozen=True)
class AttentionWork:
    """What the layers of one shape share."""

    index: int  # in the feed's `segments` and `items`
    pool: int  # in the feed's `tables`, `slots`, `cells` and `cell_slots`
    tilings: dict[int, Tiling]  # by bucket


class Feed(StagingBuffer):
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
        super().__init__(self._fields() | (self.recurrence.fields() if self.recurrence else {}), device)

    def write_nothing(self) -> None:
        """A step of padding alone, for profiling and capturing."""
        host = self.host
        host.slots[:], host.owners[:], host.items[:], host.cells[:] = -1, -1, -1, self.tables[0].sink
        if self.recurrence:
            self.recurrence.write_nothing(host)

    def write_batch(self, batch: Batch) -> int:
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
        for index, segment in enumerate(batch.segments):
            host.owners[segment.start : segment.stop] = index
        self._write_ancestors(batch)
        if self.recurrence:
            self.recurrence.write(host, batch, bucket)

        firsts = [self._write_cells(batch, pool, bucket) for pool in range(len(self.tables))]
        for work in self.attention.values():
            self._write_items(batch, work.index, firsts[work.pool], work.tilings[bucket])
        return bucket

    def write_sampling(self, sampling: Sampling) -> None:
        host, rows = self.host, len(sampling.temperature)
        host.temperature[:rows, 0], host.top_k[:rows, 0] = sampling.temperature, sampling.top_k
        host.top_p[:rows, 0], host.min_p[:rows, 0] = sampling.top_p, sampling.min_p
        host.keys[:rows], host.scored[:rows] = sampling.keys, -1 if sampling.scored is None else sampling.scored

    def release(self, key: int) -> None:
        for tables in self.tables:
            tables.release(key)

    def _fields(self) -> Fields:
        limits, pools, shapes = self.limits, len(self.tables), len(self.attention)
        items = max((each.items for work in self.attention.values() for each in work.tilings.values()), default=0)
        by_node, by_row = (torch.int32, (limits.nodes,)), (torch.float32, (DRAW_ROWS, 1))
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
            "temperature": by_row,
            "top_p": by_row,
            "min_p": by_row,
            "top_k": (torch.int64, (DRAW_ROWS, 1)),
            "keys": (torch.int32, (DRAW_ROWS, 2)),
            "scored": (torch.int64, (DRAW_ROWS,)),
        }

    def _write_ancestors(self, batch: Batch) -> None:
        ancestors = self.host.ancestors.view(np.uint64)
        ancestors[: len(batch.tokens)] = 0
        for segment in batch.segments:
            if (first := segment.start + segment.trunk) < segment.stop:
                if segment.stop - first > DRAFT_BITS:
                    raise ValueError(f"A draft can hold {DRAFT_BITS} nodes")
                masks = [0]  # the root's, then each draft node's
                for node, parent in enumerate(batch.parents[first : segment.stop].tolist()):
                    masks.append(masks[parent - segment.trunk + 1] | 1 << node)
                ancestors[first : segment.stop] = np.array(masks[1:], np.uint64)

    def _write_cells(self, batch: Batch, pool: int, bucket: int) -> list[int]:
        """Returns the first cell of each segment's table."""
        host, (firsts, cells, slots) = self.host, self.tables[pool].update(batch)
        host.cells[pool, : len(cells)], host.cell_slots[pool, : len(cells)] = cells, slots
        host.cells[pool, len(cells) : bucket + CATCH_UP] = self.tables[pool].sink
        return firsts

    def _write_items(self, batch: Batch, shape: int, tables: list[int], tiling: Tiling) -> None:
        host, records, partial = self.host, [], 0
        items: list[int] = []
        for index, (segment, splits) in enumerate(zip(batch.segments, tiling.splits(batch.segments), strict=True)):
            size = segment.size
            records.append((tables[index], len(segment.context), segment.start, size, segment.trunk, splits, partial))
            partial += splits * size if splits > 1 else 0
            for first in reversed(range(0, size, tiling.nodes)):  # A prompt's last tiles take longest.
                for split in range(splits):
                    items += (index, first, split)
        host.segments[shape, : len(records)] = records
        host.items[shape].reshape(-1)[: len(items)] = items
        host.items[shape, len(items) // 3 : tiling.items] = -1
