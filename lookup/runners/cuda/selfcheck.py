"""Checks at start-up, on the real device and in the model's shapes, that the runner computes what it should."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from lookup.runners.base import NO_STATE, Batch, StateMove
from lookup.runners.cuda.graphs import Graphs
from lookup.runners.cuda.kernel_checks import TOLERANCES, KernelChecks, SelfCheckError, require_close
from lookup.runners.cuda.step import Step
from lookup.runners.sampler import VARIANT_TOP, VARIANTS, SamplerVariant, Sampling, sample
from lookup.runners.trial import SegmentPlan, bushy_draft, make_batch, with_window_slots

CONTEXT, SLOTS, STATES = 200, 800, 3  # what the checks need room for
_WHOLE_MODEL = 5  # times the tolerance of one kernel
_WINDOW = 37
_ROWS = 8


def check_kernels(step: Step) -> None:
    """Each kernel against plain torch, in each form that the model and the buckets will launch."""
    check_batches(step, _batches(step))


def check_batches(step: Step, batches: Iterable[Batch]) -> None:
    checks = KernelChecks(step, _WINDOW)
    for batch in batches:
        with _fed(step, batch) as bucket:
            checks.check(batch, bucket)


def check_graphs(step: Step, graphs: Graphs) -> None:
    """Replays against the eager step, on batches that no graph has seen."""
    pools, tolerance = step.pools, _WHOLE_MODEL * TOLERANCES[step.hidden.dtype]
    used, generator = [kv[:, :SLOTS] for kv in pools.kv.values()], torch.Generator(step.hidden.device).manual_seed(0)
    for kv in used:
        kv.normal_(std=1 / 8, generator=generator)
    for batch in _batches(step, in_place=False):  # Each is run twice.
        nodes = len(batch.tokens)
        with _fed(step, batch) as bucket:
            step.hidden.zero_()
            graphs.forward[bucket]()
            replayed = step.hidden[:nodes].clone()
            step.forward(bucket)
            require_close(f"The graph for {bucket} tokens", "the eager step", replayed, step.hidden[:nodes], tolerance)
    for kv in used:
        kv.zero_()

    for variant in VARIANTS:  # on the last batch's outputs
        sampling = _sampling(variant)
        step.feed.write_sampling(sampling)
        step.feed.upload()
        graphs.draw[_ROWS, variant]()
        actual, expected = step.read_draws(sampling), sample(step.logits(0, _ROWS), sampling)
        figures = ((actual.logprobs, expected.logprobs), (actual.top_logprobs, expected.top_logprobs))
        close = all(ours is None or theirs is None or np.allclose(ours, theirs, atol=1e-3) for ours, theirs in figures)
        if not close or not np.array_equal(actual.tokens, expected.tokens):
            raise SelfCheckError(f"The sampler's graph for {variant} differs from the eager sampler.")


def _batches(step: Step, in_place: bool = True) -> Iterator[Batch]:
    """One for each size of tile: ragged drafts, a plain step that accepts a path of one, and a long prompt."""
    slots, window_slots = (np.random.default_rng(seed).permutation(SLOTS) for seed in range(2))
    context, free, path = slots[:CONTEXT], slots[CONTEXT:], (2, 6, 13, 28, 58)
    drafts = [
        SegmentPlan(context[: CONTEXT - 2 - len(path)], 1, bushy_draft(64), StateMove(NO_STATE, 0)),
        SegmentPlan(context[:0], 10, bushy_draft(3), StateMove(NO_STATE, 1)),
        SegmentPlan(context[:3], 1),
    ]
    plain_step = SegmentPlan(context[:-1], 1, state=StateMove(0, 0 if in_place else 2, path))
    beside_a_prompt = [
        SegmentPlan(context, 1, bushy_draft(64), StateMove(plain_step.state.target, NO_STATE)),
        SegmentPlan(context[:10], 450, state=StateMove(1, 1 if in_place else 0)),
    ]
    for seed, parts in enumerate([drafts, [plain_step], beside_a_prompt]):
        batch, window = make_batch(parts, free, step.model.vocab_size, seed), step.pools.footprint.window
        if len(batch.tokens) <= step.feed.limits.nodes:
            yield with_window_slots(batch, window_slots, window) if window else batch


@contextlib.contextmanager
def _fed(step: Step, batch: Batch) -> Iterator[int]:
    bucket = step.feed.write_batch(batch)
    step.feed.upload()
    yield bucket
    for segment in batch.segments:
        step.feed.release(segment.key)


def _sampling(variant: SamplerVariant) -> Sampling:
    """Every other row is greedy."""
    odd = np.arange(_ROWS) % 2
    return dataclasses.replace(
        Sampling.greedy(_ROWS, VARIANT_TOP * variant.reports),
        temperature=(1.5 * odd * variant.random).astype(np.float32),
        top_k=5 * odd * variant.top_k,
        top_p=(1 - 0.5 * odd * variant.top_p).astype(np.float32),
        keys=np.random.default_rng(0).integers(2**31, size=(_ROWS, 2), dtype=np.int32),
        scored=np.where(odd, -1, 0) if variant.reports else None,
    )
