"""Lays a step's plan out flat, for the runner: its nodes, and the rules of each draw."""

import numpy as np

from lookup.engine.scheduler_output import InputBatch, SchedulerOutput
from lookup.engine.sequence import NUMBERS, SequenceState
from lookup.jit import array_at, entry_point_with_gil, kernel
from lookup.runners.base import STATELESS, ForwardBatch, Segment
from lookup.runners.sampling import MAX_COUNTED, NO_ROW, ROW_PARAMS, SamplingMetadata, new_token_counts
from lookup.spec_decode.draft import DEPTH, PARENT, TOKEN


def build_batch(scheduled: SchedulerOutput, vocab_size: int) -> tuple[ForwardBatch, SamplingMetadata]:
    inputs, size = scheduled.inputs, scheduled.trunk_nodes + len(scheduled.draft_slots)
    opened = {}
    for sequence in scheduled.sequences:
        if sequence.adjusted and not sequence.counted_length and sequence.count == sequence.pending:
            opened[sequence.counts_row], sequence.counted_length = (
                _initial_counts(sequence, vocab_size),
                sequence.length,
            )

    nodes, row_params = np.empty((5, size), np.int32), np.empty(size, ROW_PARAMS)
    counted = np.empty(len(scheduled.sequences) * MAX_COUNTED, np.int64)
    rows, cells, top = _lay_out(inputs, scheduled.drafts, scheduled.draft_slots, nodes, row_params, counted, vocab_size)

    segments, window_slots, stop = [], list[np.ndarray | list[int]](), 0
    for sequence, drafted in zip(scheduled.sequences, inputs.drafted.tolist(), strict=True):
        first, count, window, state = sequence.computed, sequence.count, sequence.window, sequence.state
        start, stop = stop, stop + count + drafted
        if window:
            window_slots += [window.numbers[first : first + count], window.draft]
        memory = window.numbers[:first] if window else None, state.move if state else STATELESS
        segments.append(Segment(sequence.key, sequence.slots[:first], start, stop, count, *memory))
    windowed = np.concatenate(window_slots).astype(np.int32) if window_slots else None
    batch = ForwardBatch(nodes[0], nodes[1], nodes[2], nodes[3], tuple(segments), nodes[4, :rows], windowed)
    masks = _masks(scheduled, row_params[:rows])
    return batch, SamplingMetadata(row_params[:rows], max(top, scheduled.top), top >= 0, masks, opened, counted[:cells])


def _masks(scheduled: SchedulerOutput, row_params: np.ndarray) -> np.ndarray | None:
    """What the grammars allow, without the model's suppressed tokens."""
    masks = scheduled.masks
    if len(row_params) and (suppression := scheduled.sequences[0].request.resolved.suppression):
        prompts = range(scheduled.decoding, len(scheduled.sequences))
        first_rows = [
            scheduled.inputs.root[i]
            for i in prompts
            if scheduled.inputs.draws[i] and not scheduled.sequences[i].generated
        ]
        masks = suppression.apply(row_params["mask"], masks, first_rows)
    return np.stack(masks) if masks else None


def _initial_counts(sequence: SequenceState, vocab_size: int) -> np.ndarray:
    request = sequence.request
    prompt = request.prompt
    answer = sequence.tokens[sequence.prompt_length : sequence.length]
    if sequence.penalty_window:
        prompt = prompt[:0]
        answer = sequence.tokens[: sequence.length][-sequence.penalty_window :]
    stops = np.fromiter(request.resolved.stop_ids, np.int32)
    return new_token_counts(vocab_size, prompt, answer, stops, request.resolved.bias_ids, request.resolved.bias_values)


@entry_point_with_gil
def _lay_out(
    inputs: InputBatch,
    drafts: np.ndarray,
    draft_slots: np.ndarray,
    nodes: np.ndarray,
    row_params: np.ndarray,
    counted: np.ndarray,
    vocab_size: int,
) -> tuple[int, int, int]:
    """Returns how much of `row_params` and `counted` is filled, and the largest `logprobs` asked for, or -1."""
    tokens, positions, slots, parents, outputs = nodes[0], nodes[1], nodes[2], nodes[3], nodes[4]
    node = row = cells = taken = 0
    top = -1
    for i, address in enumerate(inputs.address):
        record, first, count = array_at(address, 1, NUMBERS)[0], inputs.context[i], inputs.trunk[i]
        length = record["length"]
        known, held = (
            array_at(record["tokens_at"], length, np.int32),
            array_at(record["slots_at"], length, np.int32),
        )
        inputs.row[i] = row
        for position in range(first, first + count):
            tokens[node], positions[node], slots[node] = known[position], position, held[position]
            parents[node] = position - first - 1
            if record["unscored"] <= position + 1 < record["prompt_length"]:
                _set_row_params(row_params[row], record, position)
                row_params[row]["temperature"], row_params[row]["counts_row"], row_params[row]["scored"] = (
                    0,
                    NO_ROW,
                    known[position + 1],
                )
                outputs[row], row, top = node, row + 1, max(top, record["logprobs"], 0)
            node += 1
        inputs.root[i] = root = row
        if not inputs.draws[i]:
            continue

        top, draft = max(top, record["logprobs"]), drafts[i]
        window = record["penalty_window"]
        for guess in range(-1, inputs.drafted[i]):
            position = length - 1 + (draft[DEPTH, guess] if guess >= 0 else 0)
            _set_row_params(row_params[row], record, position)
            if inputs.mask[i]:
                row_params[row]["mask"] = inputs.mask[i] + guess
            if guess >= 0:
                tokens[node], positions[node], slots[node] = draft[TOKEN, guess], position, draft_slots[taken]
                parents[node] = count + draft[PARENT, guess]
                row_params[row]["parent"], row_params[row]["token"] = (
                    root + 1 + draft[PARENT, guess],
                    draft[TOKEN, guess],
                )
                if 0 < window <= position:
                    row_params[row]["leaving"] = _token_before(known, draft, guess, window)
                node, taken = node + 1, taken + 1
            outputs[row], row = node - 1, row + 1
        if record["counts_row"] != NO_ROW:
            first_cell = record["counts_row"] * 2 * vocab_size
            for position in range(record["counted_length"], length):
                counted[cells] = first_cell + known[position]
                cells += 1
                if 0 < window <= position:
                    counted[cells] = ~(first_cell + known[position - window])
                    cells += 1
            record["counted_length"] = length
    return row, cells, top


@kernel
def _token_before(known: np.ndarray, draft: np.ndarray, node: int, distance: int) -> int:
    """The token that lies `distance` positions before a draft node, on its own path."""
    depth = draft[DEPTH, node]
    if distance >= depth:
        return int(known[len(known) - 1 + depth - distance])
    for _ in range(distance):
        node = draft[PARENT, node]
    return int(draft[TOKEN, node])


@kernel
def _set_row_params(rule: np.void, record: np.void, position: int) -> None:
    """For the draw after the token at `position`."""
    rule["temperature"], rule["top_p"], rule["min_p"] = record["temperature"], record["top_p"], record["min_p"]
    rule["repetition"], rule["frequency"], rule["presence"] = (
        record["repetition"],
        record["frequency"],
        record["presence"],
    )
    rule["top_k"], rule["counts_row"], rule["too_early"] = (
        record["top_k"],
        record["counts_row"],
        position + 1 < record["min_length"],
    )
    rule["parent"], rule["token"], rule["mask"], rule["scored"] = NO_ROW, 0, NO_ROW, -1
    rule["leaving"] = -1
    # SplitMix64's output number `position`. It depends on nothing else, so no draft can change a seeded answer.
    bits = np.uint64(record["randomness"]) + np.uint64(position) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    rule["key_low"], rule["key_high"] = np.int32(bits), np.int32(bits >> np.uint64(32))
