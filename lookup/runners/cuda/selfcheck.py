"""Checks at start-up, on the real device and in the model's shapes, that the runner computes what it should."""

import contextlib
import dataclasses
from collections.abc import Iterator

import numpy as np
import torch

from lookup.runners.base import Batch
from lookup.runners.cuda import plain
from lookup.runners.cuda.attention import attend
from lookup.runners.cuda.graphs import Graphs
from lookup.runners.cuda.layers import add_norm, gate, place_heads
from lookup.runners.cuda.step import Step
from lookup.runners.sampler import VARIANT_TOP, VARIANTS, SamplerVariant, Sampling, sample
from lookup.runners.trial import SegmentPlan, bushy_draft, make_batch, relative_error

CONTEXT, SLOTS = 200, 800  # what the checks need room for
_TOLERANCES = {torch.bfloat16: 0.02, torch.float16: 0.004, torch.float32: 0.0002}  # several roundings
_WHOLE_MODEL = 5  # times the tolerance of one kernel
_WINDOW = 37
_ROWS = 8


class SelfCheckError(Exception):
    """The message says what came out wrong."""


def check_kernels(step: Step) -> None:
    """Each kernel against plain torch, in each form that the model and the buckets will launch."""
    for batch in _batches(step):
        check_batch(step, batch, _WINDOW)


def check_batch(step: Step, batch: Batch, window: int) -> None:
    """`window` stands in for the model's own, which is usually too long to matter in a short batch."""
    a, nodes, layer, kv = step.architecture, len(batch.tokens), step.model.layers[0], step.kv[0]
    generator, tolerance = torch.Generator().manual_seed(0), _TOLERANCES[kv.dtype]

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(kv)

    def expect(kernel: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
        _expect(f"The {kernel} kernel", "plain torch", actual[:nodes], expected[:nodes], tolerance)

    with _fed(step, batch) as bucket:
        residual, change = noise(bucket, a.hidden).float(), noise(bucket, a.hidden)
        total = residual + change
        normed = add_norm(residual, change, layer.norms[0], a.epsilon)
        expect("norm", normed, plain.rms_norm(total, layer.norms[0], a.epsilon))
        expect("norm", residual, total)

        gate_up = noise(bucket, 2 * a.intermediate)
        expect("activation", gate(gate_up), plain.gate(gate_up))

        kv.copy_(noise(*kv.shape))
        qkv, slots = noise(bucket, (a.heads + 2 * a.kv_heads) * a.head_dim), step.feed.device.slots[:bucket]
        for rotates in set(a.rotates):
            queries = place_heads(a, qkv, layer.qk_norms, step.rotations(bucket) if rotates else None, slots, kv)
            wanted = plain.heads(a, batch, qkv[:nodes], layer.qk_norms, rotates)
            for actual, expected in zip((queries, *kv[:, slots[:nodes].long()]), wanted, strict=True):
                expect("RoPE", actual, expected)

        step.write_tables(bucket)
        for seen in {window if own else None for own in a.windows}:
            expected = plain.attend(a, batch, queries.unflatten(1, (a.heads, -1)), kv, seen)
            expect("attention", attend(a, step.feed, queries, kv, seen), expected)


def check_graphs(step: Step, graphs: Graphs) -> None:
    """Replays against the eager step, on batches that no graph has seen."""
    tolerance = _WHOLE_MODEL * _TOLERANCES[step.kv.dtype]
    used = step.kv[:, :, :SLOTS]
    used.copy_(torch.randn(used.shape[1:], generator=torch.Generator().manual_seed(0)).to(used) / 8)
    for batch in _batches(step):
        nodes = len(batch.tokens)
        with _fed(step, batch) as bucket:
            step.hidden.zero_()
            graphs.forward[bucket]()
            replayed = step.hidden[:nodes].clone()
            step.forward(bucket)
            _expect(f"The graph for {bucket} tokens", "the eager step", replayed, step.hidden[:nodes], tolerance)
    used.zero_()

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


def _batches(step: Step) -> Iterator[Batch]:
    """One for each size of tile: a plain step, ragged drafts, and those beside a long prompt."""
    slots = np.random.default_rng(0).permutation(SLOTS)
    context, free = slots[:CONTEXT], slots[CONTEXT:]
    drafts = [
        SegmentPlan(context[:150], 1, bushy_draft(64)),
        SegmentPlan(context[:3], 2, bushy_draft(3)),
        SegmentPlan(context[:0], 4),
    ]
    for seed, parts in enumerate([[SegmentPlan(context, 1)], drafts, [*drafts, SegmentPlan(context[:70], 450)]]):
        batch = make_batch(parts, free, step.architecture.vocab_size, seed)
        if len(batch.tokens) <= step.feed.limits.nodes:
            yield batch


@contextlib.contextmanager
def _fed(step: Step, batch: Batch) -> Iterator[int]:
    bucket = step.feed.write_batch(batch)
    step.feed.upload()
    yield bucket
    for segment in batch.segments:
        step.feed.tables.release(segment.key)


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


def _expect(what: str, other: str, actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    if (error := relative_error(actual, expected)) > tolerance:
        raise SelfCheckError(f"{what} differs from {other} by {error:.2g}, where {tolerance:g} is allowed.")
