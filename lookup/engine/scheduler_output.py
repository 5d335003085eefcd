"""One step's sequences, and what each phase of the step finds out about them."""

from typing import NamedTuple

import numpy as np

from lookup.engine.events import FinishReason, StepStats
from lookup.engine.sequence import SEQUENCE_RECORD, SequenceState
from lookup.jit import array_at, entry_point_with_gil
from lookup.kv_cache.allocator import NONE
from lookup.limits import MAX_DRAFT_NODES
from lookup.runners.base import ForwardBatch
from lookup.runners.sampling import NO_ROW, StepOutput
from lookup.spec_decode.draft import NODE_FIELDS, Draft
from lookup.spec_decode.proposer import RECENT
from lookup.spec_decode.speculator import DraftState

# The finish codes, and the reason that the API gives for each of the first three.
UNFINISHED, STOP, LENGTH, NAN_LOGITS = range(4)
FINISH_REASONS: tuple[FinishReason | None, ...] = (None, "stop", "length")


class InputBatch(NamedTuple):
    """int64 [sequence]. Grouped by the phase that sets them."""

    # Scheduling
    address: np.ndarray  # of its SEQUENCE_RECORD
    context: np.ndarray  # tokens that are computed already
    trunk: np.ndarray  # known tokens to compute: a prefill chunk, or 1 for a decode
    samples: np.ndarray  # whether it samples a token, which it does if the trunk reaches its last known one
    draft_state: np.ndarray  # an address, or 0
    max_depth: np.ndarray  # of a draft
    # Drafting
    draft_size: np.ndarray  # in nodes
    root_mask: np.ndarray  # the index of its root's grammar mask, or NO_ROW. Its draft nodes' masks follow that one.
    # Batching. Its rows of the step output are those of the prompt tokens to score, the root, and the draft nodes.
    first_row: np.ndarray
    root_row: np.ndarray
    # Verification
    num_new: np.ndarray  # tokens that it gains
    finish: np.ndarray  # a finish code


class NewTokens(NamedTuple):
    """int32. A sequence's `num_new` entries start at its `root_row`, since it has at least as many rows from there."""

    tokens: np.ndarray
    rows: np.ndarray  # the row of the step output that sampled the token
    nodes: np.ndarray  # the draft node that proposed it, or -1 for a bonus token
    sources: np.ndarray  # that node's source, or -1


class SchedulerOutput:
    # Later phases set these.
    batch: ForwardBatch
    replays: list[int]  # if the runner `replays`: the tokens that each decode computes again
    output: StepOutput
    new: NewTokens
    packed_tokens: np.ndarray  # `new.tokens` without the gaps between sequences

    def __init__(self, sequences: list[SequenceState], num_decodes: int, stats: StepStats) -> None:
        """The first `num_decodes` sequences decode, and each of the others computes a prefill chunk."""
        self.sequences = sequences
        self.num_decodes = num_decodes
        self.stats = stats
        self.inputs = InputBatch._make(np.zeros((len(InputBatch._fields), len(sequences)), np.int64))
        self.inputs.address[:] = [sequence.address for sequence in sequences]
        self.recent_tokens = np.empty((len(sequences), RECENT), np.int32)  # each one's last tokens, newest first
        self.trunk_nodes, self.context, self.pairs = _fill_inputs(self.inputs, self.recent_tokens)
        self.pooling = [index for index in range(num_decodes, len(sequences)) if sequences[index].request.pooled]
        for index in self.pooling:
            self.inputs.samples[index] = False
        self.drafts = np.empty((len(sequences), NODE_FIELDS, MAX_DRAFT_NODES), np.int32)
        self.draft_slots = NONE  # of all the drafts, end to end
        self.top_tokens_wanted = 0  # how many of each node's likeliest tokens the proposers want
        self.masks: list[np.ndarray] = []
        self.texts: dict[int, list[str]] = {}  # of the new tokens, for the sequences that detokenize in the step
        self.draft_states: list[DraftState | None] = []  # They outlive a sequence that ends in this step.
        self.finished_draft_states: list[DraftState] = []

    def new_range(self, index: int) -> slice:
        """A sequence's entries in the arrays of `new`."""
        start = self.inputs.root_row[index]
        return slice(start, start + self.inputs.num_new[index])

    def draft(self, index: int) -> Draft:
        return Draft.from_fields(self.drafts[index, :, : self.inputs.draft_size[index]])

    def set_draft(self, index: int, draft: Draft) -> None:
        self.inputs.draft_size[index] = len(draft)
        self.drafts[index, :, : len(draft)] = draft.tokens, draft.parents, draft.depths, draft.sources


@entry_point_with_gil
def _fill_inputs(inputs: InputBatch, recent_tokens: np.ndarray) -> tuple[int, int, int]:
    """Returns what a step's cost depends on: its nodes, its tokens of context, and the pairs of the two."""
    nodes = 0
    context = 0
    pairs = 0
    for i, address in enumerate(inputs.address):
        sequence = array_at(address, 1, SEQUENCE_RECORD)[0]
        length = sequence["length"]
        computed = sequence["computed"]
        trunk = sequence["num_scheduled"]
        inputs.context[i] = computed
        inputs.trunk[i] = trunk
        inputs.samples[i] = computed + trunk == length
        inputs.draft_state[i] = sequence["draft_state_at"]
        inputs.root_mask[i] = NO_ROW
        if computed + 1 == length > sequence["prompt_length"]:  # a decode
            inputs.max_depth[i] = sequence["max_length"] - length - 1  # The bonus token needs room too.
        tokens = array_at(sequence["tokens_at"], length, np.int32)
        for back in range(RECENT):
            recent_tokens[i, back] = tokens[length - 1 - back] if back < length else -1
        nodes += trunk
        context += computed
        pairs += trunk * computed
    return nodes, context, pairs
