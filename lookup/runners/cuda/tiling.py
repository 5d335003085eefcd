"""The sizes that a graph is captured for, and how a step's attention is cut into programs.

A tile is some neighbouring nodes of one segment, times the query heads that share a KV head. A step with few tiles
would leave most of the GPU idle, so each tile's keys are split further. An item is one split of one tile.
"""

import bisect
from dataclasses import dataclass
from functools import cached_property

from lookup.models.spec import Attention
from lookup.runners.base import Segment

MAX_SPLITS = 32
DRAFT_BITS = 64
_SPLIT_UP_TO = 512  # nodes; a larger step has tiles enough
_SMALLEST_TILE = 16  # rows that a tensor core takes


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
    split_items: int  # shared among the tiles that are split; 0 if none is
    items: int
    window: int | None

    @classmethod
    def of(cls, a: AttentionShape, limits: Limits, bucket: int) -> "Tiling":
        group, splits, wide_heads = a.heads // a.kv_heads, bucket <= _SPLIT_UP_TO, a.head_dim > 128
        rows = _SMALLEST_TILE if bucket * group <= _SMALLEST_TILE else 64 if splits or wide_heads else 128
        rows, keys = (min(rows, 32), 16) if a.head_dim > 256 else (rows, 32 if wide_heads else 64)  # to fit 99 KiB
        rows = max(rows, 1 << (group - 1).bit_length())
        nodes, split_items = rows // group, limits.programs // a.kv_heads if splits else 0
        tiles = min(bucket, limits.segments + bucket // nodes)
        return cls(rows, nodes, keys, split_items, tiles + split_items, a.window)

    def splits(self, segments: tuple[Segment, ...]) -> list[int]:
        """For each segment, the splits of each of its tiles. Longer ones get more, so that items take equally long."""
        seen = (min(len(segment.context), self.window or len(segment.context)) + segment.size for segment in segments)
        blocks = [-(-keys // self.keys) for keys in seen]
        total = sum(count * -(-segment.size // self.nodes) for count, segment in zip(blocks, segments, strict=True))
        return [max(1, min(count * self.split_items // total, count, MAX_SPLITS)) for count in blocks]
