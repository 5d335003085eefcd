"""Lays a step's plan out flat, for the runner."""

import functools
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
    nodes: list[list[int]] = [[], [], [], [], []]
    tokens, positions, slots, parents, window_slots = nodes
    outputs: list[int] = []
    segments, rows = [], []
    for work in plan:
        sequence, draft, count = work.sequence, work.draft, work.count
        start, first, last = len(tokens), sequence.computed, sequence.computed + count
        tokens += sequence.tokens[first:last].tolist()
        positions += range(first, last)
        slots += sequence.slots[first:last].tolist() + work.draft_slots
        parents += range(-1, count - 1)
        if work.draft_slots:
            tokens += draft.tokens.tolist()
            positions += [last - 1 + depth for depth in draft.depths.tolist()]
            parents += [count + parent for parent in draft.parents.tolist()]
        stop, window_context, move = len(tokens), None, sequence.state.move if sequence.state else STATELESS
        if window := sequence.window:
            window_context = window.numbers[:first]
            window_slots += window.numbers[first:last].tolist() + window.draft
        segments.append(Segment(sequence.key, sequence.slots[:first], start, stop, count, window_context, move))

        row, drawn = len(outputs), 1 + len(draft) if work.draws else 0
        scored = len(_scored_tokens(work)) if sequence.request.scoring_prompt else 0
        outputs += range(stop - drawn - scored, stop)
        rows.append(Rows(row, row + scored, len(outputs)))

    windowed = _array(window_slots) if window_slots else None
    batch = Batch(
        _array(tokens), _array(positions), _array(slots), _array(parents), tuple(segments), _array(outputs), windowed
    )
    return batch, _sampling(plan, rows, batch), rows


def _array(numbers: list[int]) -> np.ndarray:
    return np.array(numbers, np.int32)


def _scored_tokens(work: Work) -> np.ndarray:
    """The prompt tokens whose logprobs this work yields."""
    sequence, request = work.sequence, work.sequence.request
    if not request.scoring_prompt:
        return request.prompt[:0]
    return request.prompt[len(request.prompt_logprobs) + 1 : sequence.computed + work.count + 1]


def _sampling(plan: list[Work], rows: list[Rows], batch: Batch) -> Sampling:
    sizes, filters, drawing = [], [], []
    top, scores, random = 0, False, False
    for work, span in zip(plan, rows, strict=True):
        request, rules = work.sequence.request, work.sequence.request.rules
        sizes.append(span.stop - span.start)
        filters.append((rules.temperature, rules.top_p, rules.top_k, rules.min_p))
        top = max(top, work.top, request.params.logprobs or 0)
        scores |= request.params.logprobs is not None or request.scoring_prompt
        random |= rules.temperature != 0
        if work.draws:
            drawing.append((work, span.root))

    temperature, top_p, top_k, min_p, keys = _by_row(tuple(filters), tuple(sizes))
    if random:
        randomness = np.array([work.sequence.randomness for work in plan], np.uint64).repeat(sizes)
        keys = draw_keys(randomness, batch.positions[batch.outputs])
    scored = None
    if scores:
        scored = np.full(len(batch.outputs), -1, np.int64)
        for work, span in zip(plan, rows, strict=True):
            scored[span.start : span.root] = _scored_tokens(work)
    penalties, biases = adjustments(drawing)
    return Sampling(temperature, top_p, top_k, min_p, keys, penalties, biases, grammar_masks(drawing), top, scored)


@functools.lru_cache(maxsize=128)
def _by_row(filters: tuple[tuple[float, float, int, float], ...], sizes: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """The first fields of a `Sampling`, with keys of zero. Steps are much alike, so they share these arrays."""
    columns = zip(zip(*filters, strict=True), (np.float32, np.float32, np.int64, np.float32), strict=True)
    return *(np.array(values, dtype).repeat(sizes) for values, dtype in columns), np.zeros((sum(sizes), 2), np.int32)


def draw_keys(randomness: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """SplitMix64's output number `position`. It depends on nothing else, so no draft can change a seeded answer."""
    bits = randomness + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    keys: np.ndarray = (bits ^ bits >> np.uint64(31)).view(np.int32).reshape(-1, 2)
    return keys
