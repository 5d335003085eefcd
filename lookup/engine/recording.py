"""Records the hidden states of every token that the engine computes, for training a drafter. No server does this."""

import dataclasses
from typing import NamedTuple

import numpy as np
import torch

from lookup.engine.sequence import SequenceState
from lookup.runners.base import ForwardBatch
from lookup.runners.sampling import StepOutput

# That the KV cache keeps, beyond its usual limit on a CPU. Each has its states in the host's memory. With fewer, a
# question would no longer be cached when its answer is asked for.
CACHED_TOKENS = 20_000


class Transcript(NamedTuple):
    """A prompt and its answer, up to the last token that was computed."""

    tokens: np.ndarray  # int32
    prompt_length: int
    states: torch.Tensor  # bfloat16 [token, width of `StepOutput.hidden`]


class Recorder:
    """The states go by their tokens' slots, as keys and values do. So a prefix that was cached has them too."""

    def __init__(self) -> None:
        self.transcripts: dict[int, Transcript] = {}  # by request, until the caller takes them
        self._states: dict[int, torch.Tensor] = {}

    def with_every_node_pooled(self, batch: ForwardBatch) -> ForwardBatch:
        return dataclasses.replace(batch, pooled=np.arange(len(batch.tokens), dtype=np.int32))

    def keep(self, batch: ForwardBatch, output: StepOutput) -> None:
        rows = torch.from_numpy(output.hidden)
        for slot, row in zip(batch.slots.tolist(), rows, strict=True):
            self._states[slot] = row.bfloat16()

    def finish(self, sequence: SequenceState) -> None:
        length = sequence.computed
        if sequence.key < 0 or not length:  # It was cancelled while it waited.
            return
        states = torch.stack([self._states[slot] for slot in sequence.slots[:length].tolist()])
        self.transcripts[sequence.request.id] = Transcript(
            sequence.tokens[:length].copy(), sequence.prompt_length, states
        )
