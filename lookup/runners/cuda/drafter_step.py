"""The work that a drafter's graphs capture. As the target's, it reads only static buffers and never waits."""

import dataclasses

import torch

from lookup.models.spec import KeyValues
from lookup.progress import Progress
from lookup.runners.cuda.decoder import Decoder
from lookup.runners.cuda.drafter_buffers import DrafterBuffers
from lookup.runners.cuda.hidden_states import FusionForward, MarkovForward
from lookup.runners.cuda.kernels.rows import store_rows
from lookup.runners.cuda.step import SAMPLE_ROWS, BaseStep, Step
from lookup.runners.cuda.tiling import DrafterLimits
from lookup.runners.drafter import MAX_REWRITTEN


class DrafterStep(BaseStep):
    """Its pools are the target's object. It ranks tokens with the sampler's kernels, as a greedy row's top logprobs."""

    input_buffers: DrafterBuffers

    def __init__(self, target: Step, progress: Progress) -> None:
        assert target.drafter
        self.drafter = drafter = target.drafter
        model = dataclasses.replace(drafter.model, image_levels=0, adapters=())  # Only the target applies those.
        loader = target.drafter_loader
        own = set(model.find(KeyValues))
        self.reads_target_kv = not own.isdisjoint(target.model.find(KeyValues))
        # Only a drafter that reads the target's keys and values is sharded. Any other runs on rank 0 alone.
        decoder = Decoder(model, loader, progress, target.decoder.ranks if self.reads_target_kv else None)
        self.fusion = FusionForward(drafter.fusion, model, loader) if drafter.fusion else None
        self.markov = MarkovForward(drafter.block.markov, loader) if drafter.block and drafter.block.markov else None
        self.target_vocab_size = target.model.vocab_size
        shared = target.input_buffers.limits
        limits = DrafterLimits(
            nodes=shared.nodes,
            segments=shared.segments,
            context=shared.context,
            programs=shared.programs,
            rewritten=MAX_REWRITTEN,
        )
        buffers = DrafterBuffers(model, own & target.windowed, limits, loader.device, loader.dtype)
        super().__init__(decoder, buffers, target.pools, target.token_counts)

    def forward(self, bucket: int) -> None:
        inputs = self.input_buffers.device
        store = self.pools.hidden_states
        self.write_tables(bucket)
        given = None
        if self.fusion:
            given = self.fusion.join(inputs.tokens[:bucket], store.index_select(0, inputs.hidden_slots[:bucket]))
        output = self.decoder.forward(self.input_buffers, self.pools, bucket, given)
        if self.drafter.block:
            store_rows(output.residual, self.model.norm, store, inputs.slots[0])
            return
        self.hidden[:bucket].copy_(output.hidden)
        if self.fusion:
            self.fusion.feed_back(output.residual, store, inputs.feedback_slots)

    def project_context(self, bucket: int) -> None:
        hidden = self.pools.hidden_states.index_select(0, self.input_buffers.device.hidden_slots[:bucket])
        self.decoder.write_keys(hidden, self.input_buffers, self.pools)

    def sample(self, rows: int) -> None:
        if self.drafter.block:
            self.hidden[:rows].copy_(
                self.pools.hidden_states.index_select(0, self.input_buffers.device.ranked_slots[:rows])
            )
        for first in range(0, rows, SAMPLE_ROWS):
            self._sample_from(self.ranked_logits(first, min(first + SAMPLE_ROWS, rows)), first)

    def logits(self, start: int, stop: int) -> torch.Tensor:
        """A block drafter's are those of the rows that `sample` last ranked."""
        if not self.drafter.block:
            return super().logits(start, stop)
        hidden = self.hidden[start:stop]
        scale = self.model.logit_scale
        logits = self.decoder.logits(hidden if scale == 1 else scale * hidden)
        if self.markov:
            logits += self.markov(hidden, self.input_buffers.device.previous_tokens[start:stop])
        return logits

    def ranked_logits(self, start: int, stop: int) -> torch.Tensor:
        """Without the rows by which a draft model's head is padded beyond the target's vocabulary."""
        logits = self.logits(start, stop)
        return logits[:, : self.target_vocab_size].contiguous() if self.drafter.token_ids is None else logits
