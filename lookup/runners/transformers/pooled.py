"""Runs an attention-only model over the slot pool, by handing it a cache that reads and writes slots.

Segments share a forward pass as rows. Contexts are padded on the left and new nodes on the right, so that the
distance between two columns is the distance between their positions, as sliding windows assume:

    . . . c c | n n n        c: context    n: node    .: padding
    c c c c c | n . .
"""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer

from lookup.runners.base import ForwardBatch, FreeMasks, KVCacheSpec, RunnerOptions, Segment
from lookup.runners.memory import size_pool
from lookup.runners.pages import discard_rows, mapped_rows
from lookup.runners.transformers.images import pass_images
from lookup.runners.transformers.model import CausalModel, TransformersRunner

_KV_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")
_SHARED_PASS_TOKENS = 8  # a longer prefill chunk runs alone, or every other row would be padded to its length

Storage = tuple[torch.Tensor, torch.Tensor]  # keys and values: [slot, head, size]


class _Rows(NamedTuple):
    nodes: np.ndarray
    values: torch.Tensor  # a row for each


def fits_a_pool(model: CausalModel, cache: Any) -> bool:
    """Whether a cache that the model has filled holds a key and a value for each token, and nothing else."""
    return (
        type(cache) is DynamicCache
        and not getattr(model.module, "_is_stateful", False)
        and all(type(layer).__name__ in _KV_LAYERS for layer in cache.layers)
        and all(layer.keys is None or layer.keys.ndim == 4 for layer in cache.layers)
        and any(layer.keys is not None for layer in cache.layers)
    )


class _SlotLayer(DynamicLayer):
    """One layer's view of the pool for one pass. `table` is [row, column] of slots, with the new nodes from `past`."""

    def __init__(self, storage: Storage | None, table: torch.Tensor, past: int) -> None:
        super().__init__()
        self._storage = storage
        self._table = table
        self._past = past
        self._length = past
        self.is_initialized = True

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Storage:
        assert self._storage is not None
        self._length = self._table.shape[1]
        keys, values = self._storage
        keys[self._table[:, self._past :]] = key_states.transpose(1, 2)
        values[self._table[:, self._past :]] = value_states.transpose(1, 2)
        return keys[self._table].transpose(1, 2), values[self._table].transpose(1, 2)

    def get_seq_length(self) -> int:
        return self._length


class PooledRunner(TransformersRunner):
    supports_trees = False

    def __init__(self, model: CausalModel, sample_cache: Any, options: RunnerOptions) -> None:
        self._model = model
        samples = [() if layer.keys is None else (layer.keys, layer.values) for layer in sample_cache.layers]
        slot_bytes = sum(part[0, :, 0].nbytes for pair in samples for part in pair)
        self.pool_size = size_pool(KVCacheSpec(slot_bytes), options)
        # Two extra slots serve the padding: one stays zero and is read, and the other takes what padded nodes write.
        self._blank = self.capacity
        self._sink = self.capacity + 1
        self._host_rows: list[np.ndarray] = []  # the storage's bytes, on a CPU
        self._storage = [(self._allocate(pair[0]), self._allocate(pair[1])) if pair else None for pair in samples]

    def _allocate(self, sample: torch.Tensor) -> torch.Tensor:
        row = sample[0, :, 0]
        shape = (self.capacity + 2, *row.shape)
        if sample.device.type == "cpu" and row.nbytes:
            self._host_rows.append(mapped_rows(shape[0], row.nbytes))
            return torch.from_numpy(self._host_rows[-1]).view(sample.dtype).view(shape)
        storage = torch.empty(shape, dtype=sample.dtype, device=sample.device)
        storage[self._blank] = 0
        return storage

    def discard(self, free: FreeMasks) -> None:
        for rows in self._host_rows:
            discard_rows(rows, free.slots)

    def _compute(self, batch: ForwardBatch) -> tuple[torch.Tensor, torch.Tensor | None]:
        passes: dict[object, list[Segment]] = defaultdict(list)
        for segment in batch.segments:
            if segment.trunk > _SHARED_PASS_TOKENS:
                passes["alone", segment.key].append(segment)
            else:
                passes[self._model.takes_padding or (len(segment.context), segment.size)].append(segment)
        results = [self._forward(batch, segments) for segments in passes.values()]
        hidden = [states for _, states in results if states]
        return self._in_order([logits for logits, _ in results]), self._in_order(hidden) if hidden else None

    def _in_order(self, passes: list[_Rows]) -> torch.Tensor:
        if len(passes) == 1:
            return passes[0].values
        order = np.argsort(np.concatenate([each.nodes for each in passes]))
        return torch.cat([each.values for each in passes])[self._upload(order)]

    def _forward(self, batch: ForwardBatch, segments: list[Segment]) -> tuple[_Rows, _Rows | None]:
        """The logits of the outputs among these segments' nodes, and the hidden states of the pooled ones."""
        past = max(len(segment.context) for segment in segments)
        width = max(segment.size for segment in segments)
        nodes = np.full((len(segments), width), -1)
        table = np.full((len(segments), past + width), self._blank)
        for row, segment in enumerate(segments):
            nodes[row, : segment.size] = np.arange(segment.start, segment.stop)
            table[row, past - len(segment.context) : past] = segment.context
        real = nodes >= 0
        table[:, past:] = np.where(real, batch.slots[nodes], self._sink)

        rows, columns = np.nonzero(np.isin(nodes, batch.outputs))
        keep = width - int(columns.min(initial=width))
        slots = self._upload(table)
        positions = batch.positions if batch.rope_positions is None else batch.rope_positions
        output = self._model(
            self._upload(batch.tokens[nodes] * real),
            Cache(layers=[_SlotLayer(storage, slots, past) for storage in self._storage]),
            keep,
            images=pass_images(batch.images, nodes),
            pools=batch.pooled is not None,
            attention_mask=self._upload(table < self.capacity),
            position_ids=self._upload(positions[..., nodes] * real),
        )
        logits = _Rows(nodes[rows, columns], output.logits[self._upload(rows), self._upload(columns - (width - keep))])
        if batch.pooled is None or output.hidden is None:
            return logits, None
        rows, columns = np.nonzero(np.isin(nodes, batch.pooled))
        return logits, _Rows(nodes[rows, columns], output.hidden[self._upload(rows), self._upload(columns)])

    def _upload(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array.astype(np.int64)).to(self._model.device)
