"""The sizes that a graph is captured for, and how a step's attention is cut into programs.

A tile is some neighbouring nodes of one segment, times the query heads that share a KV head. A tile with a long
context would leave most of the GPU idle, so its keys are split among several programs: split-KV, as in flash-decoding.
An item is one split of one tile.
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
_LEAST_BLOCKS = 4  # of keys in a split. With fewer, a program would spend its time filling its pipeline.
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
    rewritten: int = 0  # entries at the end of a segment's context that may change from one step to the next

    @cached_property
    def buckets(self) -> tuple[int, ...]:
        """The sizes that graphs are captured for and steps are padded to. They lie closest at the sizes of drafts."""
        sizes = []
        size = 1
        while size < self.nodes:
            sizes.append(size)
            if size < 8:
                size *= 2
            elif size < 80:
                size += 8
            else:
                size += 1 << (size.bit_length() - 3)  # four sizes for each doubling
        return (*sizes, self.nodes)

    def bucket(self, nodes: int) -> int:
        return self.buckets[bisect.bisect_left(self.buckets, nodes)]


class DrafterLimits(Limits):
    @cached_property
    def buckets(self) -> tuple[int, ...]:
        """Few, since a small pass is bound by reading its weights, and each graph takes time to capture."""
        sizes = []
        size = 1
        while size < self.nodes:
            sizes.append(size)
            size *= 4 if size < 64 else 2
        return (*sizes, self.nodes)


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
    split_items: int  # how many items split-KV aims for, over all tiles
    items: int  # the most that a batch can need
    window: int | None

    @classmethod
    def of(cls, a: AttentionShape, limits: Limits, bucket: int) -> "Tiling":
        group = a.heads // a.kv_heads
        wide_heads = a.head_dim > 128
        rows = SMALLEST_TILE if bucket * group <= SMALLEST_TILE else 64 if bucket <= _LARGE_STEP or wide_heads else 128
        if a.head_dim > 256:  # Wider heads take smaller tiles, to fit 99 KiB.
            rows = min(rows, 32)
            keys = 16
        elif wide_heads:
            keys = 32 if rows == SMALLEST_TILE else 16
        else:
            keys = 64
        rows = max(rows, 1 << (group - 1).bit_length())
        nodes = rows // group
        split_items = -(-_WAVES * limits.programs // a.kv_heads)
        tiles = min(bucket, limits.segments + bucket // nodes)
        return cls(
            rows=rows, nodes=nodes, keys=keys, split_items=split_items, items=tiles + split_items, window=a.window
        )

    @property
    def partial_nodes(self) -> int:
        """The rows of partial results to allocate. Rounding each tile's splits up at most doubles their number."""
        return 2 * self.split_items * self.nodes

    def splits(self, contexts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """For each segment, the splits of each of its tiles. Longer ones get more, so that items take equally long."""
        splits = np.empty(len(sizes), np.int64)
        _split(np.array([contexts, sizes], np.int64), self.nodes, self.keys, self.window or 0, self.split_items, splits)
        return splits


@entry_point_with_gil
def _split(spans: np.ndarray, nodes: int, keys: int, window: int, items: int, splits: np.ndarray) -> None:
    contexts = spans[0]
    sizes = spans[1]
    total = 0
    for index in range(len(splits)):
        context = contexts[index]
        size = sizes[index]
        splits[index] = blocks = -(-(size + (min(context, window) if window else context)) // keys)
        total += blocks * -(-size // nodes)
    share = max(_LEAST_BLOCKS, -(-total // items))
    for index in range(len(splits)):
        splits[index] = min(-(-splits[index] // share), MAX_SPLITS)
