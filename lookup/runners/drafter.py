"""The interface between the engine and a trained drafter, which runs beside its target on the same device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from lookup.limits import MAX_DRAFT_NODES
from lookup.models.drafters.spec import Drafter
from lookup.runners.base import ForwardBatch

TOP = 8  # how many of its likeliest tokens a drafter reports for a node
# Only so many entries at the end of a segment's context may change from one pass to the next under the same key.
MAX_REWRITTEN = MAX_DRAFT_NODES


class Ranking(NamedTuple):
    """Likeliest first. Logits that hold NaN may give any values."""

    tokens: np.ndarray  # int32 [output, TOP], as ids of the target's vocabulary
    logprobs: np.ndarray  # float32 [output, TOP]


class DrafterRunner(ABC):
    """It may be called only while the target has no step in flight, and never disturbs the target's own state.

    Its keys and values, and the hidden states, go by the numbers of the target's slots, and are counted in the
    target's `KVCacheSpec.slot_bytes`. Its own layers use no window slots. Guessed tokens go into `scratch_slots`.
    """

    drafter: Drafter
    scratch_slots: range  # at least `max_nodes`, after the target's pool
    max_nodes: int  # in one pass
    max_segments: int
    # bool [the target's vocabulary]: the tokens that it always ranks, if it saves time by leaving rare ones out.
    shortlist: np.ndarray | None = None

    @abstractmethod
    def run(self, batch: ForwardBatch, rare_tokens: Sequence[np.ndarray] | None = None) -> Ranking:
        """One pass of a draft model or an autoregressive head. With no outputs, it need only write keys and values.

        A head reads each node's hidden state from `batch.hidden_slots`, and writes those of `batch.outputs` to
        `batch.output_slots`. `rare_tokens` has, for each output, distinct tokens to rank beside the shortlist.

        An assistant's node is a segment of its own, laid out as the last token that the target has computed. So it
        reads that token's keys and values, and writes none. Its true position is in `batch.rope_positions`.
        """

    @abstractmethod
    def project_context(self, slots: np.ndarray, positions: np.ndarray) -> None:
        """For a block drafter: write these tokens' keys and values, from their hidden states."""

    @abstractmethod
    def run_block(self, batch: ForwardBatch) -> None:
        """Write the hidden states of a block drafter's nodes to their slots. Each segment is one block, all trunk."""

    @abstractmethod
    def rank_block(
        self, hidden_slots: np.ndarray, previous_tokens: np.ndarray, rare_tokens: Sequence[np.ndarray] | None = None
    ) -> Ranking:
        """A block drafter's guesses from those hidden states. Only a Markov bias reads `previous_tokens`."""

    @abstractmethod
    def last_logits(self) -> torch.Tensor:
        """For checks: [output, the head's rows or the shortlist's] of the last `run` or `rank_block`."""

    def release(self, key: int) -> None:  # noqa: B027
        """No later segment will have this key."""
