"""A model's whole forward pass, as a program."""

import numpy as np
import torch

from lookup.models import spec
from lookup.progress import Progress
from lookup.runners.base import ForwardBatch, PoolSize, RunnerOptions
from lookup.runners.cpu import rows
from lookup.runners.cpu.buffers import Buffer
from lookup.runners.cpu.builder import Builder
from lookup.runners.cpu.hidden_states import HiddenStates
from lookup.runners.cpu.images import ImageFeatures
from lookup.runners.cpu.layers import Layers
from lookup.runners.cpu.lora_packing import plan_tiles
from lookup.runners.cpu.program import Interpreter
from lookup.runners.cpu.sharded_head import ShardedHead

_NO_NODES = np.empty(0, np.int32)


class Forward:
    """If there are `hidden_states`, it writes each node's to that node's slot."""

    def __init__(
        self,
        model: spec.Model,
        size: PoolSize,
        options: RunnerOptions,
        kv_dtype: torch.dtype,
        progress: Progress,
        hidden_states: HiddenStates | None = None,
    ) -> None:
        builder = self.builder = Builder(options.dtype, adapters=len(model.adapters), ranks=options.ranks)
        self.model = model
        self.hidden_states = hidden_states
        self.layers = Layers(builder, model, size, options, kv_dtype)
        self._slots = builder.space.buffer(self.layers.nodes, dtype=np.int32)
        self._outputs = builder.space.buffer(builder.space.count(), dtype=np.int32)
        pools = options.pools or options.pooled_layers
        self._pooled = builder.space.buffer(builder.space.count(), dtype=np.int32) if pools else None
        self._images = ImageFeatures(builder, model) if model.image_levels else None
        self._pooled_states: list[Buffer] = []

        residual = self.layers.embed()
        if self._images:
            self._images.add_level(residual, 0)
        for done in self.layers.add(residual):
            if self._images and done:
                self._images.add_level(residual, done)
            if hidden_states:
                hidden_states.add_taps(builder, residual, done, self._slots)
            if done in options.pooled_layers:
                self._pooled_states.append(self._copy_pooled(residual, done))
            if done:
                progress("Loading weights", done, len(model.layers))
        if self._pooled and not options.pooled_layers:
            pooled = builder.gather(residual, self._pooled, model.hidden)
            self._pooled_states.append(builder.norm("pooled", pooled, model.norm))
        last = builder.norm("normed", builder.gather(residual, self._outputs, model.hidden), model.norm)
        self._sharded_head = ShardedHead(builder, model, options.ranks) if options.ranks else None
        self._logits = builder.logits(last, model, self._sharded_head.matrix if self._sharded_head else model.head)
        self.interpreter = Interpreter(builder.program, options.threads)

    def run(self, batch: ForwardBatch) -> np.ndarray:
        """The logits, with some padding after each row."""
        builder = self.builder
        space = builder.space
        self.layers.set_inputs(batch)
        builder.set_rows(self._outputs.rows, len(batch.outputs))
        space.fill(self._outputs, batch.outputs)
        if self.hidden_states:
            space.fill(self._slots, batch.slots)
        if self.model.adapters:
            space.fill(builder.adapter_tiles, plan_tiles(batch))
        if self._images:
            self._images.set_inputs(batch.images)
        pooled = _NO_NODES if batch.pooled is None else batch.pooled
        if self._pooled:
            space.fill(self._pooled, pooled)
        # A prefill chunk with no results can stop after the last write of keys, values or a state.
        self.interpreter.run(stop=None if len(batch.outputs) or len(pooled) else builder.program.persistent)
        logits = space.read(self._logits)
        return self._sharded_head.gather(logits) if self._sharded_head else logits

    def _copy_pooled(self, residual: Buffer, layers: int) -> Buffer:
        """Into a buffer of its own, which no later operation reuses."""
        assert self._pooled
        hidden = self.model.hidden
        out = self.builder.buffer(("pooled", layers), self._pooled.rows, hidden)
        return self.builder.by_row(rows.gather_rows, rows.Gather(out, residual, self._pooled, hidden))

    def pooled_states(self) -> np.ndarray:
        """Of the last run's pooled nodes."""
        return np.hstack([self.builder.space.read(each)[:, : self.model.hidden] for each in self._pooled_states])

    def close(self) -> None:
        self.interpreter.close()
