"""Appends a verified step's new tokens to their sequences.

An accepted draft node has already written its keys and values, so its sequence takes over its slot and nothing is
copied. The bonus token has no slot yet: the next step computes it.
"""

import numpy as np

from lookup.engine.scheduler_output import InputBatch, NewTokens, SchedulerOutput
from lookup.engine.sequence import SEQUENCE_RECORD
from lookup.jit import array_at, entry_point_with_gil
from lookup.spec_decode.draft import SOURCE, Source

_PREDICTION = Source.PREDICTION.value
_DRAFTER = Source.DRAFTER.value


def commit(scheduled: SchedulerOutput) -> np.ndarray:
    """Advance the sequences. Returns the slots of the rejected draft nodes, for the caller to free."""
    scheduled.packed_tokens = np.empty(len(scheduled.new.tokens), np.int32)
    rejected_slots = np.empty(len(scheduled.draft_slots), np.int32)
    num_rejected = _commit_batch(
        scheduled.inputs,
        scheduled.drafts,
        scheduled.draft_slots,
        scheduled.new,
        scheduled.packed_tokens,
        rejected_slots,
    )
    return rejected_slots[:num_rejected]


@entry_point_with_gil
def _commit_batch(
    inputs: InputBatch,
    drafts: np.ndarray,  # [sequence, field, draft node]
    draft_slots: np.ndarray,  # of all the drafts, end to end
    new: NewTokens,
    packed_tokens: np.ndarray,
    rejected_slots: np.ndarray,
) -> int:
    """Fill the last two arrays from the front. Returns the number of rejected slots."""
    num_packed = 0
    num_rejected = 0
    next_draft_slot = 0
    for i, address in enumerate(inputs.address):
        sequence = array_at(address, 1, SEQUENCE_RECORD)[0]
        tokens = array_at(sequence["tokens_at"], sequence["max_length"], np.int32)
        slots = array_at(sequence["slots_at"], sequence["max_length"], np.int32)
        draft_size = inputs.draft_size[i]
        first_entry = inputs.root_row[i]  # in `new`
        end_entry = first_entry + inputs.num_new[i]

        sequence["computed"] += inputs.trunk[i]
        scored_prompt_tokens = inputs.root_row[i] - inputs.first_row[i]
        sequence["first_unscored"] += scored_prompt_tokens
        if inputs.samples[i] and sequence["length"] > sequence["prompt_length"]:
            sequence["decode_steps"] += 1
        if draft_size:
            sequence["spec_steps"] += 1
            sequence["draft_tokens"] += draft_size

        for token in new.tokens[first_entry:end_entry]:
            tokens[sequence["length"]] = token
            sequence["length"] += 1
            packed_tokens[num_packed] = token
            num_packed += 1

        # Parents come before their children, so one pass over the draft meets the accepted nodes in order.
        entry = first_entry
        for node in range(draft_size):
            slot = draft_slots[next_draft_slot]
            next_draft_slot += 1
            from_predicted_output = drafts[i, SOURCE, node] == _PREDICTION
            sequence["predicted_tokens"] += from_predicted_output
            if entry < end_entry and new.nodes[entry] == node:
                entry += 1
                slots[sequence["allocated"]] = slot
                sequence["allocated"] += 1
                sequence["computed"] = sequence["allocated"]
                sequence["accepted_tokens"] += 1
                sequence["accepted_prediction_tokens"] += from_predicted_output
                sequence["accepted_drafter_tokens"] += drafts[i, SOURCE, node] == _DRAFTER
            else:
                rejected_slots[num_rejected] = slot
                num_rejected += 1
    return num_rejected
