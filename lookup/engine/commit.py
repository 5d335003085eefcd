"""Verifies a step's drafts against its draws, and gives each sequence its new tokens.

An answer takes the model's draws and nothing else, so it has the model's distribution exactly. A draft only decides how
many of them are at hand.
"""

import numpy as np

from lookup.engine.scheduler_output import BROKEN, ENDINGS, GOES_ON, LENGTH, PARENT, SOURCE, STOP, TOKEN, Columns, Plan
from lookup.engine.sequence import NUMBERS
from lookup.jit import array_at, brief, kernel
from lookup.runners.sampling import NOT_A_NUMBER
from lookup.spec_decode.draft import Source

_PREDICTION = Source.PREDICTION.value


def verify(plan: Plan) -> None:
    """Find each sequence's new tokens. A stop inside an accepted draft ends the answer where it would without one."""
    plan.new = np.empty((4, len(plan.draws.tokens)), np.int32)
    _verify(plan.columns, plan.drafts, plan.draws.tokens, plan.new)
    for index, sequence in enumerate(plan.sequences):
        if sequence.spells_at_once and plan.columns.draws[index] and (ending := plan.columns.ending[index]) != BROKEN:
            plan.texts[index], reason = sequence.spell(plan.new_of(index)[0].tolist(), sequence.length, ENDINGS[ending])
            plan.columns.new[index], plan.columns.ending[index] = len(plan.texts[index]), ENDINGS.index(reason)


def commit(plan: Plan) -> np.ndarray:
    """Advance the sequences. Accepted nodes pass their slots to them, and the other nodes' slots are returned."""
    slots, plan.new_tokens = plan.draft_slots.copy(), np.empty(plan.new.shape[1], np.int32)
    return slots[: _commit(plan.columns, plan.drafts, plan.new, slots, plan.new_tokens)]


@brief
def _verify(columns: Columns, drafts: np.ndarray, draws: np.ndarray, new: np.ndarray) -> None:
    for i, address in enumerate(columns.address):
        own, root, draft = array_at(address, 1, NUMBERS)[0], columns.root[i], drafts[i]
        ending_ids = array_at(own["ending_ids_at"], own["ending_count"], np.int32)
        room, count, node, ending = own["max_length"] - own["length"], 0, -1, GOES_ON
        if columns.draws[i] and not room:
            ending = LENGTH
        if _holds(draws[columns.row[i] : root], NOT_A_NUMBER):
            ending = BROKEN
        while columns.draws[i] and ending == GOES_ON and (node >= 0 or not count):
            row = root + 1 + node
            token = draws[row]
            node = _child(draft, columns.drafted[i], node, token)
            new[0, root + count], new[1, root + count], new[2, root + count] = token, row, node
            new[3, root + count] = draft[SOURCE, node] if node >= 0 else -1
            count += 1
            ending = STOP if _holds(ending_ids, token) else LENGTH if count == room else GOES_ON
            if token == NOT_A_NUMBER:
                count, ending = 0, BROKEN
        columns.new[i], columns.ending[i] = count, ending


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


@brief
def _commit(columns: Columns, drafts: np.ndarray, new: np.ndarray, draft_slots: np.ndarray, packed: np.ndarray) -> int:
    """Moves the rejected nodes' slots to the front, and returns their number. `packed` gets the new tokens."""
    first = rejected = gained = 0
    for i, address in enumerate(columns.address):
        own, root, drafted = array_at(address, 1, NUMBERS)[0], columns.root[i], columns.drafted[i]
        tokens = array_at(own["tokens_at"], own["max_length"], np.int32)
        slots = array_at(own["slots_at"], own["max_length"], np.int32)
        own["computed"] += columns.trunk[i]
        own["unscored"] += root - columns.row[i]
        own["decode_steps"] += columns.draws[i] and own["length"] > own["prompt_length"]
        for place in range(root, root + columns.new[i]):
            tokens[own["length"]] = packed[gained] = new[0, place]
            own["length"], gained, node = own["length"] + 1, gained + 1, new[2, place]
            if node >= 0:
                slots[own["held"]], draft_slots[first + node] = draft_slots[first + node], -1
                own["computed"] = own["held"] = own["held"] + 1
                own["accepted_tokens"] += 1
                own["accepted_prediction_tokens"] += new[3, place] == _PREDICTION
        own["spec_steps"] += drafted > 0
        own["draft_tokens"] += drafted
        for node in range(drafted):
            own["predicted_tokens"] += drafts[i, SOURCE, node] == _PREDICTION
            if draft_slots[first + node] >= 0:
                draft_slots[rejected], rejected = draft_slots[first + node], rejected + 1
        first += drafted
    return rejected
