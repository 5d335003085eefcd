"""Verifies a step's drafts against its draws, and gives each sequence its new tokens.

An answer takes the model's draws and nothing else, so it has the model's distribution exactly. A draft only decides how
many of them are at hand.
"""

import numpy as np

from lookup.engine.scheduler_output import BROKEN, ENDINGS, GOES_ON, LENGTH, STOP, InputBatch, SchedulerOutput
from lookup.engine.sequence import NUMBERS
from lookup.jit import array_at, entry_point_with_gil, kernel
from lookup.runners.sampling import NOT_A_NUMBER
from lookup.spec_decode.draft import PARENT, SOURCE, TOKEN, Source

_PREDICTION = Source.PREDICTION.value


def verify(scheduled: SchedulerOutput) -> None:
    """Find each sequence's new tokens. A stop inside an accepted draft ends the answer where it would without one."""
    scheduled.new = np.empty((4, len(scheduled.draws.tokens)), np.int32)
    _verify(scheduled.inputs, scheduled.drafts, scheduled.draws.tokens, scheduled.new)
    for index, sequence in enumerate(scheduled.sequences):
        if (
            sequence.detokenizes_in_step
            and scheduled.inputs.draws[index]
            and (ending := scheduled.inputs.ending[index]) != BROKEN
        ):
            scheduled.texts[index], reason = sequence.detokenize(
                scheduled.new_of(index)[0].tolist(), sequence.length, ENDINGS[ending]
            )
            scheduled.inputs.new[index], scheduled.inputs.ending[index] = (
                len(scheduled.texts[index]),
                ENDINGS.index(reason),
            )


def commit(scheduled: SchedulerOutput) -> np.ndarray:
    """Advance the sequences. Accepted nodes pass their slots to them, and the other nodes' slots are returned."""
    slots, scheduled.new_tokens = scheduled.draft_slots.copy(), np.empty(scheduled.new.shape[1], np.int32)
    return slots[: _commit(scheduled.inputs, scheduled.drafts, scheduled.new, slots, scheduled.new_tokens)]


@entry_point_with_gil
def _verify(inputs: InputBatch, drafts: np.ndarray, draws: np.ndarray, new: np.ndarray) -> None:
    for i, address in enumerate(inputs.address):
        record, root, draft = array_at(address, 1, NUMBERS)[0], inputs.root[i], drafts[i]
        ending_ids = array_at(record["ending_ids_at"], record["ending_count"], np.int32)
        room, count, node, ending = record["max_length"] - record["length"], 0, -1, GOES_ON
        if inputs.draws[i] and not room:
            ending = LENGTH
        if _holds(draws[inputs.row[i] : root], NOT_A_NUMBER):
            ending = BROKEN
        while inputs.draws[i] and ending == GOES_ON and (node >= 0 or not count):
            row = root + 1 + node
            token = draws[row]
            node = _child(draft, inputs.drafted[i], node, token)
            new[0, root + count], new[1, root + count], new[2, root + count] = token, row, node
            new[3, root + count] = draft[SOURCE, node] if node >= 0 else -1
            count += 1
            ending = STOP if _holds(ending_ids, token) else LENGTH if count == room else GOES_ON
            if token == NOT_A_NUMBER:
                count, ending = 0, BROKEN
        inputs.new[i], inputs.ending[i] = count, ending


@kernel
def _holds(tokens: np.ndarray, token: int) -> bool:
    found = False
    for other in tokens:
        found |= other == token
    return found


@kernel
def _child(draft: np.ndarray, size: int, parent: int, token: int) -> int:
    for node in range(parent + 1, size):
        if draft[PARENT, node] == parent and draft[TOKEN, node] == token:
            return node
    return -1


@entry_point_with_gil
def _commit(
    inputs: InputBatch, drafts: np.ndarray, new: np.ndarray, draft_slots: np.ndarray, packed: np.ndarray
) -> int:
    """Moves the rejected nodes' slots to the front, and returns their number. `packed` gets the new tokens."""
    first = rejected = gained = 0
    for i, address in enumerate(inputs.address):
        record, root, drafted = array_at(address, 1, NUMBERS)[0], inputs.root[i], inputs.drafted[i]
        tokens = array_at(record["tokens_at"], record["max_length"], np.int32)
        slots = array_at(record["slots_at"], record["max_length"], np.int32)
        record["computed"] += inputs.trunk[i]
        record["unscored"] += root - inputs.row[i]
        record["decode_steps"] += inputs.draws[i] and record["length"] > record["prompt_length"]
        for place in range(root, root + inputs.new[i]):
            tokens[record["length"]] = packed[gained] = new[0, place]
            record["length"], gained, node = record["length"] + 1, gained + 1, new[2, place]
            if node >= 0:
                slots[record["held"]], draft_slots[first + node] = draft_slots[first + node], -1
                record["computed"] = record["held"] = record["held"] + 1
                record["accepted_tokens"] += 1
                record["accepted_prediction_tokens"] += new[3, place] == _PREDICTION
        record["spec_steps"] += drafted > 0
        record["draft_tokens"] += drafted
        for node in range(drafted):
            record["predicted_tokens"] += drafts[i, SOURCE, node] == _PREDICTION
            if draft_slots[first + node] >= 0:
                draft_slots[rejected], rejected = draft_slots[first + node], rejected + 1
        first += drafted
    return rejected
