"""Draft verification: walks each draft tree along the tokens that the model sampled.

A draft node is accepted if its token is the one that was sampled at its parent. The first sampled token that matches no
child is the bonus token. So an answer consists only of the model's own samples, and has exactly the model's
distribution with no rejection sampling. A draft only decides how many samples one step yields.
"""

import numpy as np

from lookup.engine.scheduler_output import (
    FINISH_REASONS,
    LENGTH,
    NAN_LOGITS,
    STOP,
    UNFINISHED,
    InputBatch,
    NewTokens,
    SchedulerOutput,
)
from lookup.engine.sequence import SEQUENCE_RECORD
from lookup.jit import array_at, entry_point_with_gil, kernel
from lookup.runners.sampling import NOT_A_NUMBER
from lookup.spec_decode.draft import PARENT, SOURCE, TOKEN

_ROOT = -1  # as a draft node's parent


def verify(scheduled: SchedulerOutput) -> None:
    """Find each sequence's new tokens. A stop inside an accepted draft ends the answer where it would without one."""
    inputs = scheduled.inputs
    sampled = scheduled.output.tokens  # [row]
    scheduled.new = NewTokens._make(np.empty((len(NewTokens._fields), len(sampled)), np.int32))
    _verify_batch(inputs, scheduled.drafts, sampled, scheduled.new)

    # A stop string can end the answer before the last of those tokens, and a grammar must advance over them.
    for index, sequence in enumerate(scheduled.sequences):
        if sequence.detokenizes_in_step and inputs.samples[index] and (finish := inputs.finish[index]) != NAN_LOGITS:
            tokens = scheduled.new.tokens[scheduled.new_range(index)].tolist()
            texts, finish_reason = sequence.detokenize(tokens, sequence.length, FINISH_REASONS[finish])
            scheduled.texts[index] = texts
            inputs.num_new[index] = len(texts)
            inputs.finish[index] = FINISH_REASONS.index(finish_reason)


@entry_point_with_gil
def _verify_batch(inputs: InputBatch, drafts: np.ndarray, sampled: np.ndarray, new: NewTokens) -> None:
    """Fill `new`, and each sequence's `num_new` and `finish`."""
    for i, address in enumerate(inputs.address):
        sequence = array_at(address, 1, SEQUENCE_RECORD)[0]
        root_row = inputs.root_row[i]
        num_new = 0
        if _contains(sampled[inputs.first_row[i] : root_row], NOT_A_NUMBER):  # the scored prompt tokens
            finish = NAN_LOGITS
        elif not inputs.samples[i]:  # a prefill chunk before the last
            finish = UNFINISHED
        elif sequence["length"] == sequence["max_length"]:  # `max_tokens` is 0
            finish = LENGTH
        else:
            num_new, finish = _walk_draft(sequence, drafts[i], inputs.draft_size[i], sampled, root_row, new)
        inputs.num_new[i] = num_new
        inputs.finish[i] = finish


@kernel
def _walk_draft(
    sequence: np.void, draft: np.ndarray, draft_size: int, sampled: np.ndarray, root_row: int, new: NewTokens
) -> tuple[int, int]:
    """Write one sequence's accepted tokens and its bonus token to `new`. Returns their number, and the finish code."""
    stop_ids = array_at(sequence["stop_ids_at"], sequence["num_stop_ids"], np.int32)
    remaining = sequence["max_length"] - sequence["length"]
    node = _ROOT
    num_new = 0
    while True:
        row = root_row + 1 + node
        token = sampled[row]
        if token == NOT_A_NUMBER:
            return 0, NAN_LOGITS
        node = _find_child(draft, draft_size, node, token)
        entry = root_row + num_new
        new.tokens[entry] = token
        new.rows[entry] = row
        new.nodes[entry] = node
        new.sources[entry] = draft[SOURCE, node] if node >= 0 else -1
        num_new += 1
        if _contains(stop_ids, token):
            return num_new, STOP
        if num_new == remaining:
            return num_new, LENGTH
        if node < 0:  # That was the bonus token.
            return num_new, UNFINISHED


@kernel
def _find_child(draft: np.ndarray, draft_size: int, parent: int, token: int) -> int:
    """The child of `parent` that has this token, or -1."""
    for node in range(parent + 1, draft_size):
        if draft[PARENT, node] == parent and draft[TOKEN, node] == token:
            return node
    return -1


@kernel
def _contains(tokens: np.ndarray, token: int) -> bool:
    found = False
    for other in tokens:
        found |= other == token
    return found
