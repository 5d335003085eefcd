"""The KV cache: [page, layer, 2 * KV head, slot in the page, head_dim], as one array of rows.

Slots are handed out lowest first, so the memory in use is the start of the array. That lets it lie in huge pages,
which spare attention most of its TLB misses. Layers of another shape have a pool of their own.
"""

from dataclasses import dataclass

import numpy as np
import torch

from lookup.models.spec import KeyValues
from lookup.runners.cpu.buffers import padded, zeros
from lookup.runners.cpu.simd import Static
from lookup.runners.cpu.tiles import PANEL

PAGE = 128  # slots


@dataclass(frozen=True)
class KvLayout:
    dtype: torch.dtype
    width: int  # of a row: the head's size, padded with zeros


def slot_bytes(kv: KeyValues, dtype: torch.dtype) -> int:
    return 2 * kv.heads * padded(kv.head_dim, PANEL) * dtype.itemsize


class KVPool:
    def __init__(self, capacity: int, layers: list[KeyValues], dtype: torch.dtype) -> None:
        layer_rows = 2 * layers[0].heads * PAGE
        width = padded(layers[0].head_dim, PANEL)
        page_rows = len(layers) * layer_rows
        slots = np.arange(capacity)
        rows = zeros((-(-capacity // PAGE) * page_rows, width), np.float32 if dtype == torch.float32 else np.uint16)
        self.layout = Static(KvLayout(dtype, width))
        self.width = width
        self.rows_of = {kv: rows[layer * layer_rows :] for layer, kv in enumerate(layers)}
        self.row_of_slot = slots // PAGE * page_rows + slots % PAGE  # for the first head of the first layer
        self.offset_of_slot = self.row_of_slot * width
