"""Builds a step's forward batch and sampling metadata from the scheduler's output.

A sequence's segment has its trunk of known tokens, then its draft. Some of those nodes need a row of logits:

    nodes   | trunk                         | draft         |
    rows    | prompt tokens to score | root | one for each  |

The root is the sequence's last known token. Only the last chunk of a prefill has one.
"""

from typing import NamedTuple

import numpy as np

from lookup.engine.image_batching import with_images
from lookup.engine.pooling import with_pooled_nodes
from lookup.engine.scheduler_output import InputBatch, SchedulerOutput
from lookup.engine.sequence import SEQUENCE_RECORD, SequenceState
from lookup.jit import array_at, entry_point_with_gil, kernel
from lookup.runners.base import STATELESS, ForwardBatch, Segment
from lookup.runners.noise import position_key
from lookup.runners.sampling import MAX_COUNTED, NO_ROW, ROW_PARAMS, SamplingMetadata, new_token_counts
from lookup.spec_decode.draft import DEPTH, PARENT, TOKEN


class _Nodes(NamedTuple):
    """The arrays of `ForwardBatch` with the same names: int32 [node]."""

    tokens: np.ndarray
    positions: np.ndarray
    slots: np.ndarray
    parents: np.ndarray
    outputs: np.ndarray  # [row], at the front


def build_batch(scheduled: SchedulerOutput, vocab_size: int) -> tuple[ForwardBatch, SamplingMetadata]:
    # Token counts are uploaded whole before a sequence's first sample. From then on, only the changes are sent.
    initial_counts = {}
    for sequence in scheduled.sequences:
        if sequence.needs_token_counts and not sequence.counted_length and sequence.num_scheduled == sequence.pending:
            prepare_counts(sequence, vocab_size)
            assert sequence.initial_counts is not None
            initial_counts[sequence.counts_row] = sequence.initial_counts
            sequence.initial_counts = None
            sequence.counted_length = sequence.length

    num_nodes = scheduled.trunk_nodes + len(scheduled.draft_slots)
    nodes = _Nodes._make(np.empty((len(_Nodes._fields), num_nodes), np.int32))
    row_params = np.empty(num_nodes, ROW_PARAMS)
    count_updates = np.empty(len(scheduled.sequences) * MAX_COUNTED, np.int64)
    num_rows, num_updates, max_logprobs = _fill_batch(
        scheduled.inputs, scheduled.drafts, scheduled.draft_slots, nodes, row_params, count_updates, vocab_size
    )
    row_params = row_params[:num_rows]

    segments, window_slots = _segments(scheduled)
    batch = ForwardBatch(
        tokens=nodes.tokens,
        positions=nodes.positions,
        slots=nodes.slots,
        parents=nodes.parents,
        segments=segments,
        outputs=nodes.outputs[:num_rows],
        window_slots=window_slots,
    )
    batch = with_images(batch, scheduled.sequences)
    batch = with_pooled_nodes(batch, scheduled)
    sampling = SamplingMetadata(
        row_params=row_params,
        top=max(max_logprobs, scheduled.top_tokens_wanted),
        wants_logprobs=max_logprobs >= 0,
        masks=_masks(scheduled, row_params),
        initial_counts=initial_counts,
        count_updates=count_updates[:num_updates],
    )
    return batch, sampling


def prepare_counts(sequence: SequenceState, vocab_size: int) -> None:
    """Count the tokens of a sequence that has not sampled since it was admitted, if it needs counts."""
    if sequence.needs_token_counts and sequence.initial_counts is None:
        sequence.initial_counts = _initial_counts(sequence, vocab_size)


def _segments(scheduled: SchedulerOutput) -> tuple[tuple[Segment, ...], np.ndarray | None]:
    """Each sequence's segment, and the nodes' window slots if the model has sliding windows."""
    segments = []
    window_slots: list[np.ndarray | list[int]] = []
    stop = 0
    for sequence, draft_size in zip(scheduled.sequences, scheduled.inputs.draft_size.tolist(), strict=True):
        computed = sequence.computed
        trunk = sequence.num_scheduled
        start = stop
        stop = start + trunk + draft_size
        context = sequence.slots[:computed]
        window_context = None
        if window := sequence.window:
            window_context = window.window_slots[:computed]
            window_slots += [window.window_slots[computed : computed + trunk], window.draft_slots]
        state = sequence.state.move if sequence.state else STATELESS
        adapter = sequence.request.adapter.number
        segments.append(Segment(sequence.key, context, start, stop, trunk, window_context, state, adapter))
    return tuple(segments), np.concatenate(window_slots).astype(np.int32) if window_slots else None


def _masks(scheduled: SchedulerOutput, row_params: np.ndarray) -> np.ndarray | None:
    """What the grammars allow, without the model's suppressed tokens."""
    masks = scheduled.masks
    if len(row_params) and (suppression := scheduled.sequences[0].request.resolved.suppression):
        inputs = scheduled.inputs
        prefills = range(scheduled.num_decodes, len(scheduled.sequences))
        first_token_rows = [
            inputs.root_row[i] for i in prefills if inputs.samples[i] and not scheduled.sequences[i].generated
        ]
        masks = suppression.apply(row_params["mask"], masks, first_token_rows)
    return np.stack(masks) if masks else None


def _initial_counts(sequence: SequenceState, vocab_size: int) -> np.ndarray:
    resolved = sequence.request.resolved
    prompt = sequence.request.prompt
    answer = sequence.tokens[sequence.prompt_length : sequence.length]
    if sequence.penalty_window:  # Exactly the tokens in the window count, all as the answer's.
        prompt = prompt[:0]
        answer = sequence.tokens[: sequence.length][-sequence.penalty_window :]
    stops = np.fromiter(resolved.stop_ids, np.int32)
    return new_token_counts(vocab_size, prompt, answer, stops, resolved.bias_ids, resolved.bias_values)


@entry_point_with_gil
def _fill_batch(
    inputs: InputBatch,
    drafts: np.ndarray,  # [sequence, field, draft node]
    draft_slots: np.ndarray,  # of all the drafts, end to end
    nodes: _Nodes,
    row_params: np.ndarray,
    count_updates: np.ndarray,
    vocab_size: int,
) -> tuple[int, int, int]:
    """Fill the last three arrays, and each sequence's `first_row` and `root_row`.

    Returns the number of rows, the number of count updates, and the largest `logprobs` asked for, or -1.
    """
    node = 0
    row = 0
    next_draft_slot = 0
    num_updates = 0
    max_logprobs = -1
    for i, address in enumerate(inputs.address):
        sequence = array_at(address, 1, SEQUENCE_RECORD)[0]
        tokens = array_at(sequence["tokens_at"], sequence["length"], np.int32)
        slots = array_at(sequence["slots_at"], sequence["length"], np.int32)
        trunk = inputs.trunk[i]

        # The trunk is a chain. A node has a row only if the next prompt token's logprob is wanted.
        inputs.first_row[i] = row
        for offset in range(trunk):
            position = inputs.context[i] + offset
            nodes.tokens[node] = tokens[position]
            nodes.positions[node] = position
            nodes.slots[node] = slots[position]
            nodes.parents[node] = offset - 1
            if sequence["first_unscored"] <= position + 1 < sequence["prompt_length"]:
                params = row_params[row]
                _set_row_params(params, sequence, position)
                params["temperature"] = 0
                params["counts_row"] = NO_ROW
                params["scored"] = tokens[position + 1]
                nodes.outputs[row] = node
                max_logprobs = max(max_logprobs, sequence["logprobs"], 0)
                row += 1
            node += 1
        root_row = row
        inputs.root_row[i] = root_row
        if not inputs.samples[i]:
            continue

        # The root is the trunk's last node.
        root_position = sequence["length"] - 1
        root_mask = inputs.root_mask[i]
        _set_row_params(row_params[row], sequence, root_position)
        row_params[row]["mask"] = root_mask
        nodes.outputs[row] = node - 1
        max_logprobs = max(max_logprobs, sequence["logprobs"])
        row += 1

        # Each draft node has a row. The root counts as draft node -1.
        draft = drafts[i]
        penalty_window = sequence["penalty_window"]
        for draft_node in range(inputs.draft_size[i]):
            token = draft[TOKEN, draft_node]
            parent = draft[PARENT, draft_node]
            position = root_position + draft[DEPTH, draft_node]
            nodes.tokens[node] = token
            nodes.positions[node] = position
            nodes.slots[node] = draft_slots[next_draft_slot]
            nodes.parents[node] = trunk + parent
            params = row_params[row]
            _set_row_params(params, sequence, position)
            params["token"] = token
            params["parent"] = root_row + 1 + parent
            if root_mask != NO_ROW:
                params["mask"] = root_mask + 1 + draft_node
            if 0 < penalty_window <= position:
                params["leaves_window"] = _token_before(tokens, draft, draft_node, penalty_window)
            nodes.outputs[row] = node
            next_draft_slot += 1
            node += 1
            row += 1

        if sequence["counts_row"] != NO_ROW:
            num_updates += _write_count_updates(count_updates[num_updates:], sequence, tokens, vocab_size)
    return row, num_updates, max_logprobs


@kernel
def _write_count_updates(updates: np.ndarray, sequence: np.void, tokens: np.ndarray, vocab_size: int) -> int:
    """Write `SamplingMetadata.count_updates` for the tokens that are not yet counted. Returns the number of entries."""
    row_start = sequence["counts_row"] * 2 * vocab_size
    penalty_window = sequence["penalty_window"]
    written = 0
    for position in range(sequence["counted_length"], len(tokens)):
        updates[written] = row_start + tokens[position]
        written += 1
        if 0 < penalty_window <= position:
            updates[written] = ~(row_start + tokens[position - penalty_window])
            written += 1
    sequence["counted_length"] = len(tokens)
    return written


@kernel
def _token_before(tokens: np.ndarray, draft: np.ndarray, node: int, distance: int) -> int:
    """The token that lies `distance` positions before a draft node, on its own path."""
    depth = draft[DEPTH, node]
    if distance >= depth:
        return int(tokens[len(tokens) - 1 + depth - distance])
    for _ in range(distance):
        node = draft[PARENT, node]
    return int(draft[TOKEN, node])


@kernel
def _set_row_params(params: np.void, sequence: np.void, position: int) -> None:
    """Set up a row to sample the token that follows `position`."""
    params["temperature"] = sequence["temperature"]
    params["top_p"] = sequence["top_p"]
    params["top_k"] = sequence["top_k"]
    params["min_p"] = sequence["min_p"]
    params["repetition"] = sequence["repetition"]
    params["frequency"] = sequence["frequency"]
    params["presence"] = sequence["presence"]
    params["counts_row"] = sequence["counts_row"]
    params["too_early"] = position + 1 < sequence["min_length"]
    params["parent"] = NO_ROW
    params["token"] = 0
    params["mask"] = NO_ROW
    params["scored"] = -1
    params["leaves_window"] = -1
    params["key_low"], params["key_high"] = position_key(sequence["seed"], position)
