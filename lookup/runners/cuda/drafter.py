"""A trained drafter beside the `cuda` runner: it writes each pass to its input buffers, and replays its graphs."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

from lookup.models.drafters.spec import Drafter
from lookup.runners.base import ForwardBatch
from lookup.runners.cuda.backend import Backend
from lookup.runners.cuda.drafter_step import DrafterStep
from lookup.runners.cuda.graphs import Graphs
from lookup.runners.drafter import TOP, DrafterRunner, Ranking


class CudaDrafter(DrafterRunner):
    """Every call waits for the device, so that the next may write the buffers, and the engine can time it.

    It ranks its whole vocabulary, and so has no use for `rare_tokens`.
    """

    def __init__(
        self, drafter: Drafter, step: DrafterStep, graphs: Graphs, backend: Backend, first_scratch: int
    ) -> None:
        limits = step.input_buffers.limits
        self.drafter = drafter
        self.step = step
        self.graphs = graphs
        self.max_nodes = limits.nodes
        self.max_segments = limits.segments
        self.scratch_slots = range(first_scratch, first_scratch + limits.nodes)
        self._backend = backend
        self._rows = 0  # that were last ranked

    @torch.inference_mode()
    def run(self, batch: ForwardBatch, rare_tokens: Sequence[np.ndarray] | None = None) -> Ranking:
        buffers = self.step.input_buffers
        self._require_kind(block=False)
        if self.drafter.fusion:
            if batch.hidden_slots is None:
                raise ValueError("A head's pass needs the slots of its nodes' hidden states")
            self._require_slots(batch.hidden_slots)
            if batch.output_slots is not None:
                self._require_slots(batch.output_slots)
        bucket = buffers.write_pass(self._checked(batch))
        buffers.upload()
        self.graphs.forward[bucket]()
        return self._rank(len(batch.outputs))

    @torch.inference_mode()
    def project_context(self, slots: np.ndarray, positions: np.ndarray) -> None:
        buffers = self.step.input_buffers
        self._require_kind(block=True)
        self._require_slots(slots)
        for first in range(0, len(slots), self.max_nodes):
            chunk = slice(first, first + self.max_nodes)
            bucket = buffers.write_context(slots[chunk], positions[..., chunk])
            buffers.upload()
            self.graphs.project_context[bucket]()
            self._backend.wait()

    @torch.inference_mode()
    def run_block(self, batch: ForwardBatch) -> None:
        buffers = self.step.input_buffers
        self._require_kind(block=True)
        bucket = buffers.write_batch(self._checked(batch))
        buffers.upload()
        self.graphs.forward[bucket]()
        self._backend.wait()

    @torch.inference_mode()
    def rank_block(
        self, hidden_slots: np.ndarray, previous_tokens: np.ndarray, rare_tokens: Sequence[np.ndarray] | None = None
    ) -> Ranking:
        buffers = self.step.input_buffers
        markov = self.step.markov
        self._require_kind(block=True)
        self._require_slots(hidden_slots)
        if len(hidden_slots) > self.max_nodes:
            raise ValueError(f"A drafter can rank {self.max_nodes} rows at once")
        buffers.write_ranked(
            hidden_slots, self._embeddable(previous_tokens, markov.table.source.rows) if markov else None
        )
        buffers.upload()
        return self._rank(len(hidden_slots))

    @torch.inference_mode()
    def last_logits(self) -> torch.Tensor:
        return self.step.logits(0, self._rows)

    def release(self, key: int) -> None:
        self.step.input_buffers.release(key)

    def close(self) -> None:
        """Give the device its memory back, even while something still refers to the drafter."""
        vars(self).pop("graphs", None)
        vars(self).pop("step", None)

    def _rank(self, rows: int) -> Ranking:
        step = self.step
        self._rows = rows
        if rows:
            self.graphs.sample[step.input_buffers.limits.bucket(rows)]()
            step.fetch_samples(rows)
        self._backend.wait()
        tokens, logprobs = step.read_top(rows, TOP)
        # Logits that aren't finite can leave any number there.
        if (token_ids := self.drafter.token_ids) is not None:
            return Ranking(token_ids.take(tokens, mode="clip"), logprobs)
        return Ranking(tokens.clip(0, step.target_vocab_size - 1), logprobs)

    def _checked(self, batch: ForwardBatch) -> ForwardBatch:
        """An illegal memory access would break the CUDA context for the rest of the process, so check first."""
        step = self.step
        batch = dataclasses.replace(batch, tokens=self._embeddable(batch.tokens, step.model.vocab_size))
        if step.reads_target_kv:  # which has no scratch slots
            step.input_buffers.require_in_bounds(batch, step.pools.size)
        else:
            self._require_slots(batch.slots)
        return batch

    def _embeddable(self, tokens: np.ndarray, rows: int) -> np.ndarray:
        """The target's vocabulary may be padded further than the drafter's. Such a token takes the last row."""
        if len(tokens) and not 0 <= tokens.min() <= tokens.max() < max(rows, self.step.target_vocab_size):
            raise ValueError("A token lies outside the model's vocabulary")
        return np.asarray(np.minimum(tokens, rows - 1), np.int32)

    def _require_slots(self, slots: np.ndarray) -> None:
        if len(slots) and not 0 <= slots.min() <= slots.max() < self.scratch_slots.stop:
            raise ValueError(f"The slots {slots.min()} to {slots.max()} reach outside the drafter's pool")

    def _require_kind(self, block: bool) -> None:
        if block != (self.drafter.block is not None):
            raise ValueError(f"A drafter of the kind {self.drafter.kind} has no such pass")
