"""A model's whole forward pass, as a program."""

import numpy as np
import torch

from lookup.models import spec
from lookup.progress import Progress
from lookup.runners.base import ForwardBatch, PoolSize, RunnerOptions
from lookup.runners.cpu.builder import Builder
from lookup.runners.cpu.hidden_states import HiddenStates
from lookup.runners.cpu.layers import Layers
from lookup.runners.cpu.program import Interpreter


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
        builder = self.builder = Builder(options.dtype)
        self.model = model
        self.hidden_states = hidden_states
        self.layers = Layers(builder, model, size, options, kv_dtype)
        self._slots = builder.space.buffer(self.layers.nodes, dtype=np.int32)
        self._outputs = builder.space.buffer(builder.space.count(), dtype=np.int32)

        residual = self.layers.embed()
        for done in self.layers.add(residual):
            if hidden_states:
                hidden_states.add_taps(builder, residual, done, self._slots)
            if done:
                progress("Loading weights", done, len(model.layers))
        last = builder.norm("normed", builder.gather(residual, self._outputs, model.hidden), model.norm)
        self._logits = builder.logits(last, model, model.head)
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
        # A prefill chunk with no outputs can stop after the last write of keys, values or a state.
        self.interpreter.run(stop=None if len(batch.outputs) else builder.program.persistent)
        return space.read(self._logits)

    def close(self) -> None:
        self.interpreter.close()
