"""Lays a step's plan out flat, for the runner: its nodes, and the rules of each draw."""

import numpy as np

from lookup.engine.scheduler_output import DEPTH_OF, PARENT, TOKEN, Columns, Plan
from lookup.engine.sequence import NUMBERS, SequenceState
from lookup.jit import array_at, brief, kernel
from lookup.runners.base import STATELESS, Batch, Segment
from lookup.runners.sampling import MAX_COUNTED, NO_ROW, RULE, Sampling, new_tally


def build_batch(plan: Plan, vocab_size: int) -> tuple[Batch, Sampling]:
    columns, size = plan.columns, plan.trunk_nodes + len(plan.draft_slots)
    opened = {}
    for sequence in plan.sequences:
        if sequence.adjusted and not sequence.tallied and sequence.count == sequence.pending:
            opened[sequence.tally], sequence.tallied = _tally(sequence, vocab_size), sequence.length

    nodes, rules = np.empty((5, size), np.int32), np.empty(size, RULE)
    counted = np.empty(len(plan.sequences) * MAX_COUNTED, np.int64)
    rows, cells, top = _lay_out(columns, plan.drafts, plan.draft_slots, nodes, rules, counted, vocab_size)

    segments, window_slots, stop = [], list[np.ndarray | list[int]](), 0
    for sequence, drafted in zip(plan.sequences, columns.drafted.tolist(), strict=True):
        first, count, window, state = sequence.computed, sequence.count, sequence.window, sequence.state
        start, stop = stop, stop + count + drafted
        if window:
            window_slots += [window.numbers[first : first + count], window.draft]
        memory = window.numbers[:first] if window else None, state.move if state else STATELESS
        segments.append(Segment(sequence.key, sequence.slots[:first], start, stop, count, *memory))
    windowed = np.concatenate(window_slots).astype(np.int32) if window_slots else None
    batch = Batch(nodes[0], nodes[1], nodes[2], nodes[3], tuple(segments), nodes[4, :rows], windowed)
    masks = _masks(plan, rules[:rows])
    return batch, Sampling(rules[:rows], max(top, plan.top), top >= 0, masks, opened, counted[:cells])


def _masks(plan: Plan, rules: np.ndarray) -> np.ndarray | None:
    """What the grammars allow, without the model's suppressed tokens."""
    masks = plan.masks
    if len(rules) and (suppression := plan.sequences[0].request.rules.suppression):
        prompts = range(plan.decoding, len(plan.sequences))
        first_rows = [
            plan.columns.root[i] for i in prompts if plan.columns.draws[i] and not plan.sequences[i].generated
        ]
        masks = suppression.apply(rules["mask"], masks, first_rows)
    return np.stack(masks) if masks else None


def _tally(sequence: SequenceState, vocab_size: int) -> np.ndarray:
    request = sequence.request
    prompt = request.prompt
    answer = sequence.tokens[sequence.prompt_length : sequence.length]
    if sequence.penalty_window:
        prompt = prompt[:0]
        answer = sequence.tokens[: sequence.length][-sequence.penalty_window :]
    stops = np.fromiter(request.rules.stop_ids, np.int32)
    return new_tally(vocab_size, prompt, answer, stops, request.rules.bias_ids, request.rules.bias_values)


@brief
def _lay_out(
    columns: Columns,
    drafts: np.ndarray,
    draft_slots: np.ndarray,
    nodes: np.ndarray,
    rules: np.ndarray,
    counted: np.ndarray,
    vocab_size: int,
) -> tuple[int, int, int]:
    """Returns how much of `rules` and `counted` is filled, and the most likeliest tokens that a client wants, or -1."""
    tokens, positions, slots, parents, outputs = nodes[0], nodes[1], nodes[2], nodes[3], nodes[4]
    node = row = cells = taken = 0
    top = -1
    for i, address in enumerate(columns.address):
        own, first, count = array_at(address, 1, NUMBERS)[0], columns.context[i], columns.trunk[i]
        length = own["length"]
        known, held = (
            array_at(own["tokens_at"], length, np.int32),
            array_at(own["slots_at"], length, np.int32),
        )
        columns.row[i] = row
        for position in range(first, first + count):
            tokens[node], positions[node], slots[node] = known[position], position, held[position]
            parents[node] = position - first - 1
            if own["unscored"] <= position + 1 < own["prompt_length"]:
                _set_rule(rules[row], own, position)
                rules[row]["temperature"], rules[row]["tally"], rules[row]["scored"] = 0, NO_ROW, known[position + 1]
                outputs[row], row, top = node, row + 1, max(top, own["logprobs"], 0)
            node += 1
        columns.root[i] = root = row
        if not columns.draws[i]:
            continue

        top, draft = max(top, own["logprobs"]), drafts[i]
        window = own["penalty_window"]
        for guess in range(-1, columns.drafted[i]):
            position = length - 1 + (draft[DEPTH_OF, guess] if guess >= 0 else 0)
            _set_rule(rules[row], own, position)
            if columns.mask[i]:
                rules[row]["mask"] = columns.mask[i] + guess
            if guess >= 0:
                tokens[node], positions[node], slots[node] = draft[TOKEN, guess], position, draft_slots[taken]
                parents[node] = count + draft[PARENT, guess]
                rules[row]["parent"], rules[row]["token"] = root + 1 + draft[PARENT, guess], draft[TOKEN, guess]
                if 0 < window <= position:
                    rules[row]["leaving"] = _token_before(known, draft, guess, window)
                node, taken = node + 1, taken + 1
            outputs[row], row = node - 1, row + 1
        if own["tally"] != NO_ROW:
            first_cell = own["tally"] * 2 * vocab_size
            for position in range(own["tallied"], length):
                counted[cells] = first_cell + known[position]
                cells += 1
                if 0 < window <= position:
                    counted[cells] = ~(first_cell + known[position - window])
                    cells += 1
            own["tallied"] = length
    return row, cells, top


@kernel
def _token_before(known: np.ndarray, draft: np.ndarray, node: int, distance: int) -> int:
    """The token that lies `distance` positions before a draft node, on its own path."""
    depth = draft[DEPTH_OF, node]
    if distance >= depth:
        return int(known[len(known) - 1 + depth - distance])
    for _ in range(distance):
        node = draft[PARENT, node]
    return int(draft[TOKEN, node])


@kernel
def _set_rule(rule: np.void, own: np.void, position: int) -> None:
    """For the draw after the token at `position`."""
    rule["temperature"], rule["top_p"], rule["min_p"] = own["temperature"], own["top_p"], own["min_p"]
    rule["repetition"], rule["frequency"], rule["presence"] = own["repetition"], own["frequency"], own["presence"]
    rule["top_k"], rule["tally"], rule["too_early"] = own["top_k"], own["tally"], position + 1 < own["min_length"]
    rule["parent"], rule["token"], rule["mask"], rule["scored"] = NO_ROW, 0, NO_ROW, -1
    rule["leaving"] = -1
    # SplitMix64's output number `position`. It depends on nothing else, so no draft can change a seeded answer.
    bits = np.uint64(own["randomness"]) + np.uint64(position) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    rule["key_low"], rule["key_high"] = np.int32(bits), np.int32(bits >> np.uint64(32))
