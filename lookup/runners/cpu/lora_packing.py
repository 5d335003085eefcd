"""Lays out LoRA adapters' weights, and a batch's rows, for the kernels in `lora.py`."""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from lookup.models.spec import Linear, LowRank
from lookup.runners.base import NO_ADAPTER, ForwardBatch
from lookup.runners.cpu.buffers import padded, zeros
from lookup.runners.cpu.lora import DTYPES, PIECE, STRIP, TILE
from lookup.runners.cpu.packing import BLOCK
from lookup.runners.cpu.simd import LANES
from lookup.runners.cpu.tiles import FEW_ROWS, PANEL


class PackedLowRanks(NamedTuple):
    """Every adapter's terms for one fused linear. An adapter's ranks for the several linears follow one another."""

    downs: np.ndarray  # of PIECE: [adapter, strip]
    ups: np.ndarray  # of PIECE: [adapter, panel]
    weights: np.ndarray  # uint8


def plan_tiles(batch: ForwardBatch) -> np.ndarray:
    nodes: dict[int, list[int]] = collections.defaultdict(list)
    for segment in batch.segments:
        if segment.adapter != NO_ADAPTER:
            nodes[segment.adapter] += range(segment.start, segment.stop)
    tiles = [
        (adapter, len(rows), rows + [0] * (FEW_ROWS - len(rows)))
        for adapter, its_nodes in nodes.items()
        for rows in (its_nodes[first : first + FEW_ROWS] for first in range(0, len(its_nodes), FEW_ROWS))
    ]
    return np.array(tiles, TILE)


def pack_low_ranks(linears: Sequence[Linear], adapters: int, dtype: torch.dtype | None) -> PackedLowRanks:
    """`dtype` is what the user asked unquantized weights to be. It only ever narrows an adapter."""
    first_rows = list(itertools.accumulate((linear.matrix.rows for linear in linears), initial=0))
    terms: list[list[tuple[int, LowRank]]] = [[] for _ in range(adapters)]
    for first_row, linear in zip(first_rows, linears, strict=False):
        for term in linear.low_ranks:
            terms[term.adapter].append((first_row, term))

    store = _Store(dtype)
    ups = np.zeros((adapters, padded(first_rows[-1], BLOCK) // PANEL), PIECE)
    strips = {}
    for adapter, its_terms in enumerate(terms):
        if its_terms:
            down, up, used = _stack(its_terms, rows=ups.shape[1] * PANEL)
            strips[adapter] = store.add_down(down)
            ups[adapter] = store.add_up(up, used)
    downs = np.zeros((adapters, max(map(len, strips.values()))), PIECE)
    for adapter, pieces in strips.items():
        downs[adapter, : len(pieces)] = pieces
    return PackedLowRanks(downs, ups, store.joined())


def _stack(terms: list[tuple[int, LowRank]], rows: int) -> tuple[torch.Tensor, torch.Tensor, np.ndarray]:
    """One adapter's terms as one: its down, its block-diagonal up, and bool [panel, rank] of where the blocks are."""
    downs = list(dict.fromkeys(term.down for _, term in terms))
    first_ranks = dict(zip(downs, itertools.accumulate(map(len, downs), initial=0), strict=False))
    down = torch.cat(downs)
    types = {term.up.dtype for _, term in terms}
    up = torch.zeros((rows, len(down)), dtype=types.pop() if len(types) == 1 else torch.float32)
    used = np.zeros((rows // PANEL, len(down)), bool)
    for first_row, term in terms:
        last_row = first_row + len(term.up)
        ranks = slice(first_ranks[term.down], first_ranks[term.down] + len(term.down))
        up[first_row:last_row, ranks] = term.up
        used[first_row // PANEL : padded(last_row, PANEL) // PANEL, ranks] = True
    return down, up, used


class _Store:
    """Collects weights in one array. Each method returns the pieces that it added."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        self._dtype = dtype
        self._parts: list[np.ndarray] = []

    def add_down(self, down: torch.Tensor) -> np.ndarray:
        down = functional.pad(down, (0, -down.shape[1] % LANES, 0, -len(down) % STRIP))
        strips = down.reshape(len(down) // STRIP, STRIP, -1, LANES).transpose(1, 2)
        pieces = self._add(strips, sizes=np.full(len(strips), STRIP * down.shape[1]))
        pieces["first_rank"] = STRIP * np.arange(len(strips))
        pieces["ranks"] = STRIP
        return pieces

    def add_up(self, up: torch.Tensor, used: np.ndarray) -> np.ndarray:
        """A panel keeps only the ranks from the first to the last that it uses."""
        kept = np.logical_or.accumulate(used, axis=1) & np.logical_or.accumulate(used[:, ::-1], axis=1)[:, ::-1]
        by_rank = up.view(len(used), PANEL, -1).transpose(1, 2)
        pieces = self._add(by_rank[torch.from_numpy(kept)], sizes=PANEL * kept.sum(axis=1))
        pieces["first_rank"] = kept.argmax(axis=1)
        pieces["ranks"] = kept.sum(axis=1)
        return pieces

    def joined(self) -> np.ndarray:
        weights = zeros((sum(map(len, self._parts)),), np.uint8)
        return np.concatenate(self._parts, out=weights)

    def _add(self, values: torch.Tensor, sizes: np.ndarray) -> np.ndarray:
        if self._dtype and values.dtype == torch.float32:
            values = values.to(self._dtype)
        if values.dtype == torch.bfloat16:
            values = values.reshape(-1, 2, LANES).transpose(1, 2)
        pieces = np.zeros(len(sizes), PIECE)
        pieces["start"] = sum(map(len, self._parts)) + (np.cumsum(sizes) - sizes) * values.dtype.itemsize
        pieces["dtype"] = DTYPES.index(values.dtype)
        self._parts.append(values.contiguous().flatten().view(torch.uint8).numpy())
        return pieces
