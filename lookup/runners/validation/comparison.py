"""Compares any runner's logits with a reference: transformers' forward pass, without a cache."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lookup.errors import LoadError
from lookup.runners.base import NO_STATE, STATELESS, ForwardBatch, Runner, Segment, StateMove
from lookup.runners.transformers.model import without_cudnn_attention
from lookup.runners.validation.batches import (
    SegmentSpec,
    bushy_draft,
    lineage,
    make_batch,
    relative_error,
    with_window_slots,
)

SLOTS_NEEDED = 96
STATES_NEEDED = 3
_SEGMENTS = 3
_DRAFT_NODES = 12
_COMPARED = 64  # No sequence has more tokens after its lead-in.
# Rounding alone stays well below these. A wrong mask, position or slot is far above.
_TOLERANCES = {torch.float32: 0.002, torch.float16: 0.04, torch.bfloat16: 0.25}

Trace = dict[tuple[int, ...], torch.Tensor]  # a sequence of tokens, and the logits that follow it


@dataclass(frozen=True)
class Comparison:
    nodes: int
    same_choice: int  # nodes at which both have the same likeliest token
    error: float  # at the worst node, as a share of the spread of its logits
    tolerance: float
    spared: int = 0  # the very worst nodes, which `error` leaves out

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True)
class _Past:
    """A sequence so far."""

    tokens: tuple[int, ...]
    slots: np.ndarray
    state: int = NO_STATE
    accepted: tuple[int, ...] = ()


@dataclass(frozen=True)
class _ScriptedSegment:
    """A segment that continues after the node `after` of the last step's segment number `follows`.

    With `follows` -1, it starts a new sequence.
    """

    follows: int
    trunk: int
    target: int
    draft: Sequence[int] = ()
    after: int = -1


def _script(runner: Runner) -> list[list[_ScriptedSegment]]:
    """The segments of each step after the lead-in."""
    draft = (
        bushy_draft(_DRAFT_NODES)
        if runner.supports_trees
        else range(-1, _DRAFT_NODES - 1 if runner.supports_rollback else -1)
    )
    # Both have a draft: after a long lead-in, a node that sees too much differs too little to be noticed.
    steps = [
        [_ScriptedSegment(follows=0, trunk=37, target=0), _ScriptedSegment(follows=-1, trunk=19, target=1)],
        [
            _ScriptedSegment(follows=0, trunk=1, target=0, draft=draft),
            _ScriptedSegment(follows=1, trunk=7, target=1, draft=draft),
        ],
    ]
    if not runner.pool_size.states:
        return [
            *steps,
            [_ScriptedSegment(follows=0, trunk=1, target=0), _ScriptedSegment(follows=1, trunk=1, target=1)],
        ]
    # Two segments read one state and accept different paths. Then a state that was written elsewhere is read.
    fork = [
        _ScriptedSegment(follows=0, trunk=1, target=2, draft=draft[:3]),
        _ScriptedSegment(follows=1, trunk=1, target=1),
        _ScriptedSegment(follows=0, trunk=1, target=NO_STATE, after=4),
    ]
    return [
        *steps,
        fork,
        [_ScriptedSegment(follows=0, trunk=1, target=2), _ScriptedSegment(follows=1, trunk=1, target=1)],
    ]


@torch.inference_mode()
def trace(runner: Runner, lead_in: int = 0) -> Trace:
    """Run two sequences through a prefill, a draft and a decode step, in scattered slots. It overwrites the pool.

    The first starts with up to `lead_in` more tokens, so that attention has many blocks of keys to go through.
    """
    size = runner.pool_size
    room = min(size.slots, size.window_slots or size.slots)
    if room < SLOTS_NEEDED or 0 < size.states < STATES_NEEDED:
        states = f" and {STATES_NEEDED} states" if size.states else ""
        raise LoadError(
            f"The check needs a KV cache of {SLOTS_NEEDED} tokens{states}, and there is room for {room}"
            f"{f' and {size.states}' if states else ''}. Raise --kv-cache-gib."
        )
    random = np.random.default_rng(0)
    lead_in = min(lead_in, room - SLOTS_NEEDED)
    free = random.permutation(SLOTS_NEEDED + lead_in)
    window_slots = random.permutation(SLOTS_NEEDED + lead_in)
    chunks = [min(lead_in - start, runner.token_budget) for start in range(0, lead_in, runner.token_budget)]
    found: Trace = {}
    ends = [[_Past((), free[:0])]]  # [segment, node] of the last step
    for step, segments in enumerate(
        [*([_ScriptedSegment(follows=0, trunk=chunk, target=0)] for chunk in chunks), *_script(runner)]
    ):
        ends.append([_Past((), free[:0])])
        pasts = [ends[scripted.follows][scripted.after] for scripted in segments]
        parts = []
        for scripted, past in zip(segments, pasts, strict=True):
            state = StateMove(past.state, scripted.target, past.accepted) if size.states else STATELESS
            parts.append(SegmentSpec(past.slots, scripted.trunk, scripted.draft, state))
        batch = make_batch(parts, free, runner.vocab_size, seed=step)
        if size.window_slots:
            batch = with_window_slots(batch, window_slots, size.kv_cache_spec.window)
        logits = runner.logits(batch).float().cpu().clone()
        free = free[len(batch.tokens) :]
        ends = [_ends(batch, segment, past) for segment, past in zip(batch.segments, pasts, strict=True)]
        if step >= len(chunks):
            found |= {end.tokens: row for end, row in zip(itertools.chain(*ends), logits, strict=True)}
    for key in range(_SEGMENTS):
        runner.release(key)
    return found


def _ends(batch: ForwardBatch, segment: Segment, past: _Past) -> list[_Past]:
    """The sequence as it would be if it went on from each of the segment's nodes."""
    paths = [lineage(batch, segment, node) for node in range(segment.start, segment.stop)]
    return [
        _Past(
            (*past.tokens, *batch.tokens[path].tolist()),
            np.concatenate([past.slots, batch.slots[path]]),
            segment.state.target,
            tuple(path[segment.trunk :]),
        )
        for path in paths
    ]


@torch.inference_mode()
def compare(found: Trace, reference: Any, dtype: torch.dtype, spared: int = 0) -> Comparison:
    """`reference` is a transformers model, and `dtype` the narrowest type that either side computed in."""
    wanted: Trace = {}
    for tokens in sorted(found, key=len, reverse=True):
        if tokens not in wanted:
            with without_cudnn_attention():
                logits = reference(input_ids=torch.tensor([tokens], device=reference.device)).logits[0]
            last = logits[-_COMPARED:].float().cpu()
            wanted |= {tokens[:length]: row for length, row in enumerate(last, len(tokens) - len(last) + 1)}
    actual, expected = (torch.stack([side[tokens] for tokens in found]) for side in (found, wanted))
    ours, theirs = (side - side.mean(1, keepdim=True) for side in (actual, expected))
    errors = sorted(map(relative_error, ours[:, None], theirs[:, None]))
    return Comparison(
        nodes=len(found),
        same_choice=int((actual.argmax(1) == expected.argmax(1)).sum()),
        error=errors[-1 - spared if math.isfinite(errors[-1]) else -1],
        tolerance=_TOLERANCES[dtype],
        spared=spared,
    )
