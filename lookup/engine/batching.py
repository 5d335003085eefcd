"""Lays a step's plan out flat, for the runner."""

from dataclasses import dataclass

import numpy as np

from lookup.engine.adjustments import adjustments, grammar_masks
from lookup.engine.scheduler import Work
from lookup.runners.base import STATELESS, Batch, Segment
from lookup.runners.sampler import Sampling


@dataclass(frozen=True, slots=True)
class Rows:
    """Where one Work's draws lie. From `start`: prompt tokens to score, then `root`, then one for each draft node.

    The root is the last known token. It and the draft are there only if the work draws.
    """

    start: int
    root: int
    stop: int


def build_batch(plan: list[Work]) -> tuple[Batch, Sampling, list[Rows]]:
    tokens, positions, slots, parents, outputs = [], [], [], [], []
    segments, rows, window_slots = [], [], []
    start = row = 0
    for work in plan:
        sequence, draft, count = work.sequence, work.draft, work.count
        first, last = sequence.computed, sequence.computed + count
        tokens += [sequence.tokens[first:last], draft.tokens]
        positions += [np.arange(first, last), last - 1 + draft.depths]
        slots += [sequence.slots[first:last], work.draft_slots]
        parents += [np.arange(-1, count - 1), count + draft.parents]
        stop = start + count + len(draft)
        window_context, move = None, sequence.state.move if sequence.state else STATELESS
        if window := sequence.window:
            window_context = window.numbers[:first]
            window_slots += [window.numbers[first:last], window.draft]
        segments.append(Segment(sequence.key, sequence.slots[:first], start, stop, count, window_context, move))

        drawn = 1 + len(draft) if work.draws else 0
        scored = len(_scored_tokens(work))
        outputs.append(np.arange(stop - drawn - scored, stop))
        rows.append(Rows(row, row + scored, row + scored + drawn))
        start, row = stop, row + scored + drawn

    nodes = _join(tokens), _join(positions), _join(slots), _join(parents)
    batch = Batch(*nodes, tuple(segments), _join(outputs), _join(window_slots) if window_slots else None)
    return batch, _sampling(plan, rows, batch.positions[batch.outputs]), rows


def _join(parts: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(parts, dtype=np.int32, casting="same_kind")


def _scored_tokens(work: Work) -> np.ndarray:
    """The prompt tokens whose logprobs this work yields."""
    sequence, request = work.sequence, work.sequence.request
    if not request.scoring_prompt:
        return request.prompt[:0]
    return request.prompt[len(request.prompt_logprobs) + 1 : sequence.computed + work.count + 1]


def _sampling(plan: list[Work], rows: list[Rows], positions: np.ndarray) -> Sampling:
    sizes = [span.stop - span.start for span in rows]
    requests = [work.sequence.request for work in plan]

    def each_row(values: list[float] | list[int], dtype: type) -> np.ndarray:
        return np.array(values, dtype).repeat(sizes)

    scored = None
    if any(request.params.logprobs is not None or request.scoring_prompt for request in requests):
        scored = np.full(len(positions), -1, np.int64)
        for work, span in zip(plan, rows, strict=True):
            scored[span.start : span.root] = _scored_tokens(work)
    drawing = [(work, span.root) for work, span in zip(plan, rows, strict=True) if work.draws]
    penalties, biases = adjustments(drawing)
    keys = np.zeros((len(positions), 2), np.int32)
    if any(request.rules.temperature for request in requests):
        keys = draw_keys(each_row([work.sequence.randomness for work in plan], np.uint64), positions)
    return Sampling(
        temperature=each_row([request.rules.temperature for request in requests], np.float32),
        top_p=each_row([request.rules.top_p for request in requests], np.float32),
        top_k=each_row([request.rules.top_k for request in requests], np.int64),
        min_p=each_row([request.rules.min_p for request in requests], np.float32),
        keys=keys,
        penalties=penalties,
        biases=biases,
        masks=grammar_masks(drawing),
        top=max(max(work.top, work.sequence.request.params.logprobs or 0) for work in plan),
        scored=scored,
    )


def draw_keys(randomness: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """SplitMix64's output number `position`. It depends on nothing else, so no draft can change a seeded answer."""
    bits = randomness + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    keys: np.ndarray = (bits ^ bits >> np.uint64(31)).view(np.int32).reshape(-1, 2)
    return keys
