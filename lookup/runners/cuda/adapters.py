"""LoRA adapters on the device: their weights, and a step's nodes grouped by adapter."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from lookup.models.spec import Linear
from lookup.runners.base import NO_ADAPTER, Segment
from lookup.runners.cuda.tiling import SMALLEST_TILE

TILE_NODES = SMALLEST_TILE
RANK_BLOCK = SMALLEST_TILE


@dataclass(frozen=True)
class LowRanks:
    """Every adapter's terms for some fused linears. An adapter's largest rank there is padded to whole blocks."""

    linears: Sequence[Linear]
    down: torch.Tensor  # [block, linear, RANK_BLOCK, column]
    up: torch.Tensor  # [block, row, RANK_BLOCK], with the rows of one linear after another's
    first_blocks: torch.Tensor  # int32 [adapter + 1]: an adapter's blocks end where the next one's begin
    first_rows: torch.Tensor  # int32 [linear + 1], in the same way
    max_blocks: int  # of one adapter

    @staticmethod
    def load(linears: Sequence[Linear], adapters: int, dtype: torch.dtype, device: torch.device) -> "LowRanks":
        blocks = [0] * adapters
        for linear in linears:
            for term in linear.low_ranks:
                blocks[term.adapter] = max(blocks[term.adapter], -(-len(term.down) // RANK_BLOCK))
        first_blocks = [0, *itertools.accumulate(blocks)]
        first_rows = [0, *itertools.accumulate(linear.matrix.rows for linear in linears)]
        ranks = first_blocks[-1] * RANK_BLOCK
        down = torch.zeros(len(linears), ranks, linears[0].matrix.columns, dtype=dtype)
        up = torch.zeros(first_rows[-1], ranks, dtype=dtype)
        for index, linear in enumerate(linears):
            for term in linear.low_ranks:
                first = first_blocks[term.adapter] * RANK_BLOCK
                own = slice(first, first + len(term.down))
                down[index, own] = term.down
                up[first_rows[index] : first_rows[index + 1], own] = term.up

        def by_block(weights: torch.Tensor) -> torch.Tensor:
            return torch.unflatten(weights, 1, (-1, RANK_BLOCK)).transpose(0, 1).contiguous().to(device)

        return LowRanks(
            linears=linears,
            down=by_block(down),
            up=by_block(up),
            first_blocks=torch.tensor(first_blocks, dtype=torch.int32).to(device),
            first_rows=torch.tensor(first_rows, dtype=torch.int32).to(device),
            max_blocks=max(blocks),
        )


@dataclass(frozen=True)
class AdapterTiles:
    """The input buffers' fields on the device. A tile is up to TILE_NODES nodes of one adapter, from any segments."""

    adapters: torch.Tensor  # [tile]. NO_ADAPTER: the tile is not used.
    nodes: torch.Tensor  # [tile * TILE_NODES], padded with -1
    adapter_count: int  # of the model

    def count(self, bucket: int) -> int:
        return max_tiles(bucket, self.adapter_count)


def max_tiles(nodes: int, adapters: int) -> int:
    """Only an adapter's last tile can have room left."""
    return min(nodes, nodes // TILE_NODES + adapters)


def write_tiles(segments: Sequence[Segment], tile_adapters: np.ndarray, tile_nodes: np.ndarray) -> None:
    """Fill in the host's side of `AdapterTiles`. The base's nodes are in no tile."""
    members: dict[int, list[int]] = {}
    for segment in segments:
        if segment.adapter != NO_ADAPTER:
            members.setdefault(segment.adapter, []).extend(range(segment.start, segment.stop))
    tile_adapters[:] = NO_ADAPTER
    tile_nodes[:] = -1
    first = 0
    for adapter, nodes in members.items():
        tiles = -(-len(nodes) // TILE_NODES)
        tile_adapters[first : first + tiles] = adapter
        tile_nodes[first * TILE_NODES :][: len(nodes)] = nodes
        first += tiles
