"""Compares any runner's logits with transformers' plain forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lookup.errors import LoadError
from lookup.runners.base import Runner
from lookup.runners.trial import SegmentPlan, bushy_draft, lineage, make_batch, relative_error

SLOTS_NEEDED = 96
_DRAFT_NODES = 12
# Rounding alone stays well below these. A wrong mask, position or slot is far above.
_TOLERANCES = {torch.float32: 0.002, torch.float16: 0.04, torch.bfloat16: 0.25}

Trace = dict[tuple[int, ...], torch.Tensor]  # a sequence of tokens, and the logits that follow it


@dataclass(frozen=True)
class Comparison:
    nodes: int
    same_choice: int  # nodes at which both have the same likeliest token
    error: float  # at the worst node, as a share of the spread of its logits
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


@torch.inference_mode()
def trace(runner: Runner) -> Trace:
    """Run two sequences through a prompt, a draft and a plain step, in scattered slots. It overwrites slots."""
    if runner.capacity < SLOTS_NEEDED:
        raise LoadError(
            f"The check needs a KV cache of {SLOTS_NEEDED} tokens, and there is room for {runner.capacity}."
        )
    draft = bushy_draft(_DRAFT_NODES) if runner.branches else range(-1, _DRAFT_NODES - 1 if runner.rewinds else -1)
    free = np.random.default_rng(0).permutation(SLOTS_NEEDED)
    known: list[tuple[int, ...]] = [(), ()]
    contexts = [free[:0], free[:0]]
    found: Trace = {}
    steps: list[list[tuple[int, Sequence[int]]]] = [[(41, ()), (19, ())], [(1, draft), (7, ())], [(1, ()), (1, ())]]
    for step, shapes in enumerate(steps):
        parts = [SegmentPlan(context, *shape) for context, shape in zip(contexts, shapes, strict=True)]
        batch = make_batch(parts, free, runner.vocab_size, seed=step)
        logits, free = runner.logits(batch).float().cpu().clone(), free[len(batch.tokens) :]
        for key, segment in enumerate(batch.segments):
            paths = {node: lineage(batch, segment, node) for node in range(segment.start, segment.stop)}
            texts = {node: (*known[key], *batch.tokens[path].tolist()) for node, path in paths.items()}
            found |= {text: logits[node] for node, text in texts.items()}
            last = segment.stop - 1  # as if the draft's last branch had been accepted
            known[key], contexts[key] = texts[last], np.concatenate([contexts[key], batch.slots[paths[last]]])
    for key in range(len(known)):
        runner.release(key)
    return found


@torch.inference_mode()
def compare(found: Trace, reference: Any, dtype: torch.dtype) -> Comparison:
    """`reference` is a transformers model, and `dtype` the narrowest type that either side computed in."""
    wanted: Trace = {}
    for tokens in sorted(found, key=len, reverse=True):
        if tokens not in wanted:
            logits = reference(input_ids=torch.tensor([tokens], device=reference.device)).logits[0].float().cpu()
            wanted |= {tokens[: position + 1]: row for position, row in enumerate(logits)}
    actual, expected = (torch.stack([side[tokens] for tokens in found]) for side in (found, wanted))
    return Comparison(
        nodes=len(found),
        same_choice=int((actual.argmax(1) == expected.argmax(1)).sum()),
        error=relative_error(actual - actual.mean(1, keepdim=True), expected - expected.mean(1, keepdim=True)),
        tolerance=_TOLERANCES[dtype],
    )
