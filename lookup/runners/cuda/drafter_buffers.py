"""A drafter's own input buffers. The target's would flip its recurrent records, and overwrite its slot tables."""

import numpy as np
import torch

from lookup.runners.base import ForwardBatch
from lookup.runners.cuda.buffers import Fields
from lookup.runners.cuda.input_buffers import InputBuffers
from lookup.runners.drafter import TOP
from lookup.runners.sampling import SamplingMetadata


class DrafterBuffers(InputBuffers):
    """Padding reads some valid hidden state, and writes none. Each `write_` method returns its bucket."""

    takes_masks = False

    def write_padding(self) -> None:
        self.write_sampling(SamplingMetadata.of(self.limits.nodes))  # Every row is greedy, and stays so.
        super().write_padding()
        self.host.hidden_slots[:] = 0
        self.host.ranked_slots[:] = 0
        self.host.feedback_slots[:] = -1

    def write_pass(self, batch: ForwardBatch) -> int:
        """For a draft model or an autoregressive head."""
        bucket = self.write_batch(batch)
        host = self.host
        host.feedback_slots[:bucket] = -1
        if batch.hidden_slots is not None:
            host.hidden_slots[: len(batch.tokens)] = batch.hidden_slots
        if batch.output_slots is not None:
            host.feedback_slots[batch.outputs] = batch.output_slots
        host.sample_counts[:] = len(batch.outputs), 0, TOP
        return bucket

    def write_context(self, slots: np.ndarray, positions: np.ndarray) -> int:
        host = self.host
        count = len(slots)
        bucket = self.limits.bucket(count)
        host.hidden_slots[:count] = slots
        host.slots[0, :count] = slots
        host.slots[0, count:bucket] = -1
        self.write_rope_positions(positions)
        return bucket

    def write_ranked(self, hidden_slots: np.ndarray, previous_tokens: np.ndarray | None) -> int:
        """The rows that a block drafter ranks."""
        count = len(hidden_slots)
        self.host.ranked_slots[:count] = hidden_slots
        if previous_tokens is not None:
            self.host.previous_tokens[:count] = previous_tokens
        self.host.sample_counts[:] = count, 0, TOP
        return self.limits.bucket(count)

    def _fields(self) -> Fields:
        by_node = torch.int32, (self.limits.nodes,)
        return super()._fields() | {
            "count_updates": (torch.int64, (0,)),  # It has no penalties.
            "hidden_slots": by_node,  # the hidden state that the node reads
            "feedback_slots": by_node,  # where it writes its own; -1 for nowhere
            "ranked_slots": by_node,  # by row, as is the next
            "previous_tokens": by_node,
        }
