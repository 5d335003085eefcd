"""The KV cache: [page, layer, 2 * KV head, slot in the page, head_dim], as one array of rows.

Slots are handed out lowest first, so the memory in use is the start of the array. That lets it lie in huge pages,
which spare attention most of its TLB misses. Layers of another shape have a pool of their own.
"""

from dataclasses import dataclass

import numpy as np
import torch
from llvmlite import ir

from lookup.models.spec import KeyValues
from lookup.runners.cpu.buffers import discard, padded, zeros
from lookup.runners.cpu.simd import FLOATS, I8, LANES, Emitter, Static, Value
from lookup.runners.cpu.tiles import PANEL

PAGE = 128  # slots
_STORED_AS = {1: np.uint8, 2: np.uint16, 4: np.float32}


@dataclass(frozen=True)
class KvLayout:
    """A row is one token's key or value in one head. In int8 its fp32 scale follows it, so it depends on no other."""

    dtype: torch.dtype
    width: int  # of a row: the head's size, padded with zeros

    @classmethod
    def of(cls, kv: KeyValues, dtype: torch.dtype) -> "KvLayout":
        return cls(dtype, padded(kv.head_dim, PANEL))

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize + (4 if self.dtype == torch.int8 else 0)

    def emit_load(self, e: Emitter, rows: list[Value], column: Value) -> Value:
        """A vector in fp32, with as many elements of each row, from the column on."""
        b = e.builder
        each = LANES // len(rows)
        stored = ir.VectorType(ir.IntType(8 * self.dtype.itemsize), each)
        bits = e.join([e.load(e.at(row, column), stored) for row in rows])
        if self.dtype != torch.int8:
            return b.bitcast(bits, FLOATS) if self.dtype == torch.float32 else e.upcast(bits, self.dtype)
        scales = [e.splat(e.load(e.at(row, self.width), ir.FloatType())) for row in rows]
        return b.fmul(b.sitofp(bits, FLOATS), e.join([e.pick(scale, scale, range(each)) for scale in scales]))

    def emit_store(self, e: Emitter, row: Value, head: Value) -> None:
        """Write a whole row, from fp32."""
        b = e.builder
        vectors = {i: e.load(e.at(head, i)) for i in range(0, self.width, LANES)}
        if self.dtype != torch.int8:
            for i, vector in vectors.items():
                e.store_as(vector, e.at(row, i), self.dtype)
            return
        scale = b.fdiv(e.peak(list(vectors.values())), ir.FloatType()(127))
        for i, vector in vectors.items():
            e.store(b.trunc(e.round(b.fdiv(vector, e.splat(scale))), ir.VectorType(I8, LANES)), e.at(row, i))
        e.store(scale, e.at(row, self.width))


def slot_bytes(kv: KeyValues, dtype: torch.dtype) -> int:
    return 2 * kv.heads * KvLayout.of(kv, dtype).row_bytes


class KVPool:
    def __init__(self, capacity: int, layers: list[KeyValues], dtype: torch.dtype) -> None:
        layer_rows = 2 * layers[0].heads * PAGE
        layout = KvLayout.of(layers[0], dtype)
        stride = layout.row_bytes // dtype.itemsize
        page_rows = len(layers) * layer_rows
        slots = np.arange(capacity)
        rows = zeros((-(-capacity // PAGE) * page_rows, stride), _STORED_AS[dtype.itemsize])
        self.pages = rows.reshape(-1, page_rows * stride)
        self.layout = Static(layout)
        self.width = layout.width
        self.rows_of = {kv: rows[layer * layer_rows :] for layer, kv in enumerate(layers)}
        self.row_of_slot = slots // PAGE * page_rows + slots % PAGE  # for the first head of the first layer
        self.offset_of_slot = self.row_of_slot * stride

    def discard(self, free: np.ndarray) -> None:
        """`free` is a mask of the first slots. A page goes back to the system only if all its slots are free."""
        discard(self.pages, np.asarray(free[: len(free) // PAGE * PAGE].reshape(-1, PAGE).all(axis=1)))
