"""One step's sequences, with a column for each thing that its phases find out about them."""

from typing import NamedTuple

import numpy as np

from lookup.engine.events import FinishReason, StepCounts
from lookup.engine.sequence import NUMBERS, SequenceState
from lookup.jit import array_at, entry_point_with_gil
from lookup.kv_cache.allocator import NONE
from lookup.limits import MAX_DRAFT_NODES
from lookup.runners.base import ForwardBatch
from lookup.runners.sampling import StepOutput
from lookup.spec_decode.draft import NODE_FIELDS, Draft
from lookup.spec_decode.proposer import RECENT
from lookup.spec_decode.speculator import DraftState

ENDINGS: tuple[FinishReason | None, ...] = (None, "stop", "length")
GOES_ON, STOP, LENGTH, BROKEN = range(4)


class InputBatch(NamedTuple):
    """int64, with an entry for each sequence."""

    address: np.ndarray  # of its NUMBERS
    context: np.ndarray  # tokens that are computed already
    trunk: np.ndarray  # known tokens to compute
    draws: np.ndarray  # whether those reach its last known token, and so yield a new one
    draft_state: np.ndarray  # an address, or 0
    max_depth: np.ndarray  # of a draft
    drafted: np.ndarray  # nodes
    mask: np.ndarray  # 1 + the number of its root's grammar mask, or 0
    # Its rows of the draws, from `row`: prompt tokens to score, then `root`, then one for each draft node.
    row: np.ndarray
    root: np.ndarray
    new: np.ndarray  # tokens that it gains
    ending: np.ndarray


class SchedulerOutput:
    def __init__(self, sequences: list[SequenceState], decoding: int, counts: StepCounts) -> None:
        """The first `decoding` sequences compute one token each, and the others a part of their prompt."""
        self.sequences, self.decoding, self.counts = sequences, decoding, counts
        self.inputs = inputs = InputBatch(*np.zeros((len(InputBatch._fields), len(sequences)), np.int64))
        inputs.address[:] = [sequence.address for sequence in sequences]
        self.known = np.empty((len(sequences), RECENT), np.int32)  # each one's last tokens, newest first
        self.trunk_nodes, self.context, self.pairs = _begin(inputs, self.known)
        self.drafts = np.empty((len(sequences), NODE_FIELDS, MAX_DRAFT_NODES), np.int32)
        self.draft_slots = NONE
        self.top = 0  # how many of each node's likeliest tokens the drafter wants
        self.masks: list[np.ndarray] = []
        self.texts: dict[int, list[str]] = {}  # of the new tokens, for the sequences that spell at once
        self.draft_states: list[DraftState | None] = []  # They outlive a sequence that ends in this step.
        self.finished: list[DraftState] = []

    # From the forward pass on.
    batch: ForwardBatch
    draws: StepOutput
    # From verifying on. A sequence's new tokens start at its `root`. The four rows hold each token, the row that drew
    # it, the draft node that guessed it, and that node's source. The last two are -1 if none did.
    new: np.ndarray
    new_tokens: np.ndarray  # from the commit on: all sequences' new tokens, with no gaps

    def new_of(self, index: int) -> np.ndarray:
        root = self.inputs.root[index]
        return self.new[:, root : root + self.inputs.new[index]]

    def draft(self, index: int) -> Draft:
        return Draft.from_fields(self.drafts[index, :, : self.inputs.drafted[index]])

    def set_draft(self, index: int, draft: Draft) -> None:
        self.inputs.drafted[index] = len(draft)
        self.drafts[index, :, : len(draft)] = draft.tokens, draft.parents, draft.depths, draft.sources


@entry_point_with_gil
def _begin(inputs: InputBatch, known: np.ndarray) -> tuple[int, int, int]:
    """Returns what a step's cost depends on: its nodes, its tokens of context, and the pairs of the two."""
    nodes = context = pairs = 0
    for i, address in enumerate(inputs.address):
        record = array_at(address, 1, NUMBERS)[0]
        length, computed, count = record["length"], record["computed"], record["count"]
        inputs.context[i], inputs.trunk[i], inputs.draws[i] = computed, count, computed + count == length
        inputs.draft_state[i] = record["draft_state_at"]
        if computed + 1 == length > record["prompt_length"]:
            inputs.max_depth[i] = record["max_length"] - length - 1
        tokens = array_at(record["tokens_at"], length, np.int32)
        for back in range(RECENT):
            known[i, back] = tokens[length - 1 - back] if back < length else -1
        nodes, context, pairs = nodes + count, context + computed, pairs + count * computed
    return nodes, context, pairs
