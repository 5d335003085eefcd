"""The sizes that a graph is captured for, and how a step's attention is cut into programs.

A tile is some neighbouring nodes of one segment, times the query heads that share a KV head. A long tile would
leave most of the GPU waiting for it, so its keys are split further. An item is one split of one tile.
"""

import bisect
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lookup.jit import entry_point_with_gil
from lookup.models.spec import Attention

MAX_SPLITS = 128
SMALLEST_TILE = 16  # rows that a tensor core takes
PROGRAM_BYTES = 99 * 2**10  # of shared memory: what the smaller chips give one program
_LEAST_BLOCKS = 4  # of a split, below which a program would only fill its pipeline
_LARGE_STEP = 512  # nodes
_WAVES = 2  # of programs, so that the last, which is partly empty, costs little


def programs_at_once(processors: int, shared_bytes: int) -> int:
    return processors * max(1, shared_bytes // PROGRAM_BYTES)


@dataclass(frozen=True)
class Limits:
    """The largest step, which sizes every static buffer."""

    nodes: int
    segments: int
    context: int
    programs: int  # as many as the device runs at once

    @cached_property
    def buckets(self) -> tuple[int, ...]:
        """Steps are padded to these sizes, which lie closest where drafts do."""
        sizes, size = [], 1
        while size < self.nodes:
            sizes.append(size)
            size += size if size < 8 else 8 if size < 80 else 1 << size.bit_length() - 3
        return (*sizes, self.nodes)

    def bucket(self, nodes: int) -> int:
        return self.buckets[bisect.bisect_left(self.buckets, nodes)]


@dataclass(frozen=True)
class AttentionShape:
    """Layers of one shape share their items."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None

    @staticmethod
    def of(a: Attention) -> "AttentionShape":
        return AttentionShape(a.heads, a.kv.heads, a.kv.head_dim, a.kv.window)


@dataclass(frozen=True)
class Tiling:
    """Attention's launch for one bucket. It has room for any batch of that many nodes."""

    rows: int  # of a tile
    nodes: int  # of a tile
    keys: int  # read at a time
    split_items: int  # that the tiles' keys are shared among
    items: int
    window: int | None

    @classmethod
    def of(cls, a: AttentionShape, limits: Limits, bucket: int) -> "Tiling":
        group, wide_heads = a.heads // a.kv_heads, a.head_dim > 128
        rows = SMALLEST_TILE if bucket * group <= SMALLEST_TILE else 64 if bucket <= _LARGE_STEP or wide_heads else 128
        if a.head_dim > 256:  # Wider heads take smaller tiles, to fit 99 KiB.
            rows, keys = min(rows, 32), 16
        elif wide_heads:
            keys = 32 if rows == SMALLEST_TILE else 16
        else:
            keys = 64
        rows = max(rows, 1 << (group - 1).bit_length())
        nodes, split_items = rows // group, -(-_WAVES * limits.programs // a.kv_heads)
        tiles = min(bucket, limits.segments + bucket // nodes)
        return cls(rows, nodes, keys, split_items, tiles + split_items, a.window)

    @property
    def partial_nodes(self) -> int:
        """Rounding the splits up at most doubles them."""
        return 2 * self.split_items * self.nodes

    def splits(self, contexts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """For each segment, the splits of each of its tiles. Longer ones get more, so that items take equally long."""
        splits = np.empty(len(sizes), np.int64)
        _split(np.array([contexts, sizes], np.int64), self.nodes, self.keys, self.window or 0, self.split_items, splits)
        return splits


@entry_point_with_gil
def _split(spans: np.ndarray, nodes: int, keys: int, window: int, items: int, splits: np.ndarray) -> None:
    total = 0
    for index in range(len(splits)):
        context, size = spans[0, index], spans[1, index]
        splits[index] = blocks = -(-(size + (min(context, window) if window else context)) // keys)
        total += blocks * -(-size // nodes)
    share = max(_LEAST_BLOCKS, -(-total // items))
    for index in range(len(splits)):
        splits[index] = min(-(-splits[index] // share), MAX_SPLITS)
