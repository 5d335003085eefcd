"""A trained drafter on a CPU. It has a program of its own, and shares the target's threads, embedding and head."""

from collections.abc import Sequence

import numpy as np
import torch

from lookup.models.drafters.spec import Drafter, Fusion, MarkovBias, MaskedBlock
from lookup.models.spec import Attention, Model
from lookup.progress import Progress
from lookup.runners.base import ForwardBatch, FreeMasks, KVCacheSpec, PoolSize, RunnerOptions
from lookup.runners.cpu import rows
from lookup.runners.cpu.buffers import Buffer
from lookup.runners.cpu.builder import Builder
from lookup.runners.cpu.drafter_output import DrafterOutput
from lookup.runners.cpu.forward import Forward
from lookup.runners.cpu.hidden_states import HiddenStates, add_concatenation
from lookup.runners.cpu.layers import Layers
from lookup.runners.cpu.program import Interpreter
from lookup.runners.drafter import DrafterRunner, Ranking

_LEAST_SCRATCH_SLOTS = 512
_SCRATCH_SLOTS_PER_SEQUENCE = 16


def scratch_slot_count(options: RunnerOptions) -> int:
    return max(_LEAST_SCRATCH_SLOTS, _SCRATCH_SLOTS_PER_SEQUENCE * options.max_num_seqs)


class CpuDrafter(DrafterRunner):
    """A block drafter's program has three sections, for `project_context`, `run_block` and `rank_block`."""

    def __init__(
        self,
        drafter: Drafter,
        target: Forward,
        capacity: int,
        options: RunnerOptions,
        kv_dtype: torch.dtype,
        progress: Progress,
    ) -> None:
        self.drafter = drafter
        self.scratch_slots = range(capacity, capacity + scratch_slot_count(options))
        self.max_nodes = len(self.scratch_slots)
        self.max_segments = self.max_nodes
        builder = self._builder = Builder(options.dtype, beside=target.builder, ranks=options.ranks)
        space = builder.space
        size = PoolSize(KVCacheSpec(slot_bytes=0), slots=self.scratch_slots.stop)
        self._layers = Layers(builder, drafter.model, size, options, kv_dtype, target.layers)
        self._node_slots = space.buffer(self._layers.nodes, dtype=np.int32)  # of hidden states, as the next one is
        self._output_slots = space.buffer(space.count(), dtype=np.int32)
        self._outputs = space.buffer(self._output_slots.rows, dtype=np.int32)
        self._previous_tokens = space.buffer(self._output_slots.rows, dtype=np.int32)
        if drafter.block:
            assert target.hidden_states
            self._output = self._add_block_pass(drafter.block, target.hidden_states, target.model, progress)
        else:
            self._output = self._add_pass(target.hidden_states, target.model, progress)
        self.shortlist = self._output.shortlist
        self._interpreter = Interpreter(builder.program, options.threads, beside=target.interpreter)

    def run(self, batch: ForwardBatch, rare_tokens: Sequence[np.ndarray] | None = None) -> Ranking:
        space = self._builder.space
        outputs = len(batch.outputs)
        self._layers.set_inputs(batch)
        self._output.set_inputs(outputs, rare_tokens)
        space.fill(self._outputs, batch.outputs)
        if self.drafter.fusion:
            assert batch.hidden_slots is not None
            space.fill(self._node_slots, batch.hidden_slots)
            if outputs:
                assert batch.output_slots is not None
                space.fill(self._output_slots, batch.output_slots)
        self._interpreter.run(stop=None if outputs else self._builder.program.persistent)
        return self._output.ranking()

    def project_context(self, slots: np.ndarray, positions: np.ndarray) -> None:
        self._builder.set_rows(self._layers.nodes, len(slots))
        self._builder.space.fill(self._node_slots, slots)
        self._layers.attention.set_projection_inputs(slots, positions)
        self._interpreter.run(stop=self._block_start)

    def run_block(self, batch: ForwardBatch) -> None:
        self._layers.set_inputs(batch)
        self._builder.space.fill(self._node_slots, batch.slots)
        self._interpreter.run(self._block_start, self._ranking_start)

    def rank_block(
        self, hidden_slots: np.ndarray, previous_tokens: np.ndarray, rare_tokens: Sequence[np.ndarray] | None = None
    ) -> Ranking:
        space = self._builder.space
        self._output.set_inputs(len(hidden_slots), rare_tokens)
        space.fill(self._output_slots, hidden_slots)
        if self.drafter.block and (markov := self.drafter.block.markov):
            space.fill(self._previous_tokens, np.minimum(previous_tokens, markov.embedding.rows - 1))
        self._interpreter.run(self._ranking_start)
        return self._output.ranking()

    def discard(self, free: FreeMasks) -> None:
        self._layers.discard(free)

    def last_logits(self) -> torch.Tensor:
        return self._output.logits()

    def _add_pass(self, states: HiddenStates | None, target: Model, progress: Progress) -> DrafterOutput:
        """Of a draft model or an autoregressive head."""
        builder = self._builder
        model = self.drafter.model
        fusion = self.drafter.fusion
        residual = self._layers.embed()
        first_input = None
        if fusion and states:
            residual, first_input = self._add_fusion(fusion, residual, states)
        self._add_layers(residual, first_input, progress)
        last = builder.gather(residual, self._outputs, model.hidden)
        normed = builder.norm("normed", last, model.norm)
        if fusion and states:
            state = normed if fusion.norms_feedback else last
            state = builder.linear("feedback", state, fusion.feedback) if fusion.feedback else state
            states.add_write(builder, state, self._output_slots)
        return DrafterOutput(builder, self.drafter, target, normed)

    def _add_fusion(self, fusion: Fusion, embedded: Buffer, states: HiddenStates) -> tuple[Buffer, Buffer | None]:
        """The residual, and what the first block reads in its place."""
        builder = self._builder
        hidden = states.add_read(builder, self._node_slots)
        normed_hidden = builder.norm("normed hidden state", hidden, fusion.hidden_norm)
        embedded = builder.norm("normed embedding", embedded, fusion.embedding_norm)
        embedding_size = self.drafter.model.embedding.columns
        x = add_concatenation(builder, "fused", embedded, embedding_size, normed_hidden, states.width)
        if fusion.projection:
            return builder.linear("residual", x, fusion.projection), None
        return normed_hidden if fusion.norms_residual else hidden, x

    def _add_block_pass(
        self, block: MaskedBlock, states: HiddenStates, target: Model, progress: Progress
    ) -> DrafterOutput:
        builder = self._builder
        model = self.drafter.model
        context = states.add_read(builder, self._node_slots)
        for attention in model.find(Attention):
            self._layers.attention.add_projection(attention, context)

        self._block_start = builder.program.end_section()
        residual = self._layers.embed()
        self._add_layers(residual, None, progress)
        states.add_write(builder, builder.norm("normed", residual, model.norm), self._node_slots)

        self._ranking_start = builder.program.end_section()
        hidden = states.add_read(builder, self._output_slots)
        markov_input = self._add_markov_input(block.markov, hidden) if block.markov else None
        return DrafterOutput(builder, self.drafter, target, hidden, markov_input)

    def _add_markov_input(self, markov: MarkovBias, hidden: Buffer) -> Buffer:
        builder = self._builder
        size = markov.embedding.columns
        embedded = builder.embed("previous token", self._previous_tokens, markov.embedding, scale=1)
        if markov.gate is None:
            return embedded
        x = add_concatenation(builder, "gate input", hidden, self.drafter.model.hidden, embedded, size)
        gate = rows.gate_all if markov.gate.matrix.rows == 1 else rows.gate_each
        return builder.pair("gated", gate, embedded, builder.linear("gates", x, markov.gate), size)

    def _add_layers(self, residual: Buffer, first_input: Buffer | None, progress: Progress) -> None:
        for done in self._layers.add(residual, first_input):
            progress("Loading the drafter", done, len(self.drafter.model.layers))
