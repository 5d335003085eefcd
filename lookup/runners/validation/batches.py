"""Synthetic batches, and a measure of how far two results lie apart, for checking a runner."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from lookup.runners.base import STATELESS, ForwardBatch, Segment, StateMove
from lookup.runners.sampling import SamplingMetadata, new_token_counts


@dataclass(frozen=True)
class SegmentSpec:
    """A segment to build: `trunk` nodes in a chain, then a draft. `draft` holds its parents, with -1 for the root."""

    context: np.ndarray
    trunk: int
    draft: Sequence[int] = ()
    state: StateMove = STATELESS

    @property
    def parents(self) -> list[int]:
        return [*range(-1, self.trunk - 1), *(self.trunk + parent for parent in self.draft)]


def bushy_draft(nodes: int) -> list[int]:
    """The parents of a draft in which every node has two children."""
    return [node // 2 - 1 for node in range(nodes)]


def with_window_slots(batch: ForwardBatch, numbers: np.ndarray, window: int) -> ForwardBatch:
    """The batch with `numbers[slot]` as each slot's window slot. Context that no node sees gets a wrong one."""
    own = numbers[batch.slots].astype(np.int32)
    segments = []
    for segment in batch.segments:
        context = numbers[segment.context].astype(np.int32)
        context[: max(0, len(context) + 1 - window)] = own[segment.start]
        segments.append(segment._replace(window_context=context))
    return replace(batch, segments=tuple(segments), window_slots=own)


def make_batch(parts: Sequence[SegmentSpec], slots: np.ndarray, vocab_size: int, seed: int = 0) -> ForwardBatch:
    """Random tokens in the first of `slots`. Every node is an output, and a segment's key is its index."""
    positions: list[int] = []
    segments = []
    for key, part in enumerate(parts):
        start = len(positions)
        for parent in part.parents:
            positions.append(len(part.context) if parent < 0 else positions[start + parent] + 1)
        context = np.asarray(part.context, np.int32)
        segments.append(Segment(key, context, start, len(positions), part.trunk, state=part.state))
    nodes = len(positions)
    return ForwardBatch(
        tokens=np.random.default_rng(seed).integers(vocab_size, size=nodes, dtype=np.int32),
        positions=np.array(positions, np.int32),
        slots=np.asarray(slots[:nodes], np.int32),
        parents=np.array([parent for part in parts for parent in part.parents], np.int32),
        segments=tuple(segments),
        outputs=np.arange(nodes, dtype=np.int32),
    )


def varied_sampling(rows: int, vocab_size: int, seed: int = 0) -> SamplingMetadata:
    """Every sampling parameter, in many combinations. Rows 1 to 3 are a chain of draft nodes under row 0."""
    random = np.random.default_rng(seed)

    def cycle(*values: float) -> np.ndarray:
        return np.resize(values, rows)

    def tokens(count: int) -> np.ndarray:
        return random.integers(vocab_size, size=count)

    row = np.arange(rows)
    biases = random.normal(size=9)
    sampling = SamplingMetadata.of(rows, 3, temperature=cycle(1, 0, 0.7, 1.5, 0.3), top_k=cycle(0, 0, 5, 0, 40, 0, 150))
    row_params = {
        "top_p": cycle(0.9, 1, 0.4, 1),
        "min_p": cycle(0, 0, 0.05),
        "mask": cycle(-1, -1, -1, 0, -1, 1),
        "counts_row": cycle(1, 1, 1, 1, -1, 0, -1, -1),
        "too_early": cycle(0, 1),
        "scored": cycle(-1, -1, 2),
        "repetition": cycle(1.3),
        "frequency": cycle(0.4),
        "presence": cycle(0.2, -1.5),
        "token": tokens(rows),
        "parent": np.where(row < 4, row - 1, -1),
        "key_low": tokens(rows) * 7919,
        "key_high": -row,
    }
    for name, values in row_params.items():
        sampling.row_params[name] = values
    gained = 2 * vocab_size + tokens(4).repeat(2)
    sampling.wants_logprobs = True
    sampling.count_updates = np.append(gained, ~gained[:3])
    if rows > 3:
        sampling.row_params["leaves_window"][3] = sampling.row_params["token"][1]
    sampling.masks = random.integers(-(2**31), 2**31, (2, -(-vocab_size // 32)), np.int32)
    for counts_row in range(2):
        prompt, answer, stops = map(tokens, [vocab_size // 4] * 3)
        sampling.initial_counts[counts_row] = new_token_counts(vocab_size, prompt, answer, stops, tokens(9), biases)
    return sampling


def lineage(batch: ForwardBatch, segment: Segment, node: int) -> list[int]:
    """The nodes from the segment's first down to `node`, all counted from the start of the batch."""
    path = [node]
    while (parent := int(batch.parents[path[-1]])) >= 0:
        path.append(segment.start + parent)
    return path[::-1]


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The worst row's error as a share of its length. A NaN counts as infinite."""
    actual = actual.float().flatten(1)
    expected = expected.float().flatten(1)
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-12)
    return float(errors.nan_to_num(torch.inf, torch.inf).max())
