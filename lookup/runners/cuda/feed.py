"""Writes a batch into the static buffer that the graphs read."""

import numpy as np
import torch

from lookup.runners.base import Batch
from lookup.runners.cuda.buffers import StagingBuffer
from lookup.runners.cuda.tables import CATCH_UP, SlotTables
from lookup.runners.cuda.tiling import Limits, Tiling
from lookup.runners.families import Architecture
from lookup.runners.sampler import Sampling

DRAW_ROWS = 256  # rows of logits that exist at once
_DRAFT_BITS = 64


class Feed(StagingBuffer):
    """Padding is a node with the slot -1, and an item with the segment -1. Anything else in it is left stale."""

    def __init__(self, architecture: Architecture, limits: Limits, device: torch.device) -> None:
        self.limits, self.tables = limits, SlotTables(limits, device)
        self.tilings = {bucket: Tiling.of(architecture, limits, bucket) for bucket in limits.buckets}
        by_node, by_row = (torch.int32, (limits.nodes,)), (torch.float32, (DRAW_ROWS, 1))
        fields = {
            "tokens": by_node,
            "positions": by_node,
            "slots": by_node,
            "owners": by_node,  # the node's segment
            "outputs": by_node,
            "ancestors": (torch.int64, (limits.nodes,)),  # bit i: the node sees node i of its segment's draft
            "segments": (torch.int32, (limits.segments, 7)),  # table, context, start, size, trunk, splits, partial
            "items": (torch.int32, (max(t.items for t in self.tilings.values()), 3)),  # segment, first node, split
            "cells": (torch.int64, (limits.nodes + CATCH_UP,)),
            "cell_slots": (torch.int32, (limits.nodes + CATCH_UP,)),
            "temperature": by_row,
            "top_p": by_row,
            "min_p": by_row,
            "top_k": (torch.int64, (DRAW_ROWS, 1)),
            "keys": (torch.int32, (DRAW_ROWS, 2)),
            "scored": (torch.int64, (DRAW_ROWS,)),
        }
        super().__init__(fields, device)

    def write_nothing(self) -> None:
        """A step of padding alone, for profiling and capturing."""
        host = self.host
        host.slots[:], host.owners[:], host.items[:], host.cells[:] = -1, -1, -1, self.tables.sink

    def write_batch(self, batch: Batch) -> int:
        """Returns the batch's bucket."""
        host, nodes, limits = self.host, len(batch.tokens), self.limits
        if nodes > limits.nodes or len(batch.segments) > limits.segments:
            raise ValueError(f"A step can hold {limits.nodes} tokens of {limits.segments} sequences")
        bucket = limits.bucket(nodes)
        host.tokens[:nodes], host.positions[:nodes], host.slots[:nodes] = batch.tokens, batch.positions, batch.slots
        host.slots[nodes:bucket] = host.owners[nodes:bucket] = -1
        host.outputs[: len(batch.outputs)] = batch.outputs
        self._write_ancestors(batch)

        tables, cells, slots = self.tables.update(batch)
        host.cells[: len(cells)], host.cell_slots[: len(cells)] = cells, slots
        host.cells[len(cells) : bucket + CATCH_UP] = self.tables.sink
        self._write_items(batch, tables, self.tilings[bucket])
        return bucket

    def write_sampling(self, sampling: Sampling) -> None:
        host, rows = self.host, len(sampling.temperature)
        host.temperature[:rows, 0], host.top_k[:rows, 0] = sampling.temperature, sampling.top_k
        host.top_p[:rows, 0], host.min_p[:rows, 0] = sampling.top_p, sampling.min_p
        host.keys[:rows], host.scored[:rows] = sampling.keys, -1 if sampling.scored is None else sampling.scored

    def _write_ancestors(self, batch: Batch) -> None:
        ancestors = self.host.ancestors.view(np.uint64)
        ancestors[: len(batch.tokens)] = 0
        for segment in batch.segments:
            if (first := segment.start + segment.trunk) < segment.stop:
                if segment.stop - first > _DRAFT_BITS:
                    raise ValueError(f"A draft can hold {_DRAFT_BITS} nodes")
                masks = [0]  # the root's, then each draft node's
                for node, parent in enumerate(batch.parents[first : segment.stop].tolist()):
                    masks.append(masks[parent - segment.trunk + 1] | 1 << node)
                ancestors[first : segment.stop] = np.array(masks[1:], np.uint64)

    def _write_items(self, batch: Batch, tables: list[int], tiling: Tiling) -> None:
        host, records, partial = self.host, [], 0
        items: list[int] = []
        for index, (segment, splits) in enumerate(zip(batch.segments, tiling.splits(batch.segments), strict=True)):
            size = segment.size
            records.append((tables[index], len(segment.context), segment.start, size, segment.trunk, splits, partial))
            partial += splits * size if splits > 1 else 0
            host.owners[segment.start : segment.stop] = index
            for first in reversed(range(0, size, tiling.nodes)):  # A prompt's last tiles take longest.
                for split in range(splits):
                    items += (index, first, split)
        host.segments[: len(records)] = records
        host.items.reshape(-1)[: len(items)] = items
        host.items[len(items) // 3 : tiling.items] = -1
