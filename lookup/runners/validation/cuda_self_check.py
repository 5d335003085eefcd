"""Checks at start-up, on the real device and in the model's shapes, that the runner computes what it should."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from lookup.limits import MAX_DRAFT_NODES
from lookup.models.spec import KeyValues, Model, Rope
from lookup.runners.base import NO_ADAPTER, NO_STATE, ForwardBatch, ImageNodes, StateMove
from lookup.runners.cuda.backend import Backend
from lookup.runners.cuda.graphs import Graphs
from lookup.runners.cuda.kernels.kv_rows import fill_with_noise
from lookup.runners.cuda.step import SAMPLE_ROWS, BaseStep, Step
from lookup.runners.cuda.tiling import Limits
from lookup.runners.sampler import TokenCounts, sample
from lookup.runners.validation.batches import SegmentSpec, bushy_draft, make_batch, varied_sampling, with_window_slots
from lookup.runners.validation.cuda_kernel_checks import (
    TOLERANCES,
    KernelChecks,
    SelfCheckError,
    require_close,
    where_finite,
)
from lookup.runners.validation.cuda_rank_checks import together

# What the checks need room for.
CONTEXT = 200
SLOTS = 800
STATES = 3
WHOLE_MODEL = 5  # times the tolerance of one kernel
WINDOW = 37
_LONG_CONTEXT = 8192  # of repeated slots, so that each program goes through many blocks
_ROWS = 12


def check_kernels(step: BaseStep, checks: KernelChecks | None = None) -> None:
    """Each kernel against its torch reference, in each form that the model and the buckets will launch."""
    check_batches(step, _batches(step), checks)


def check_batches(step: BaseStep, batches: Iterable[ForwardBatch], checks: KernelChecks | None = None) -> None:
    checks = checks or KernelChecks(step, WINDOW)
    for batch in batches:
        with uploaded(step, batch) as bucket:
            checks.check(batch, bucket)


def slots_for_graphs(limits: Limits) -> int:
    return max(SLOTS, CONTEXT + limits.nodes)


def check_graphs(step: Step, graphs: Graphs, backend: Backend) -> None:
    """Compare each graph's replay with an eager step, on a batch that the capture didn't see.

    The replay uses the pool's last slots and the eager step its first, which exposes offsets that overflow.
    With several ranks, the graphs hold collectives, so all run the same batches and agree on each verdict.
    """
    ranks = step.decoder.ranks
    limits = step.input_buffers.limits
    size = step.pools.size
    tolerance = WHOLE_MODEL * TOLERANCES[step.hidden.dtype]
    room = slots_for_graphs(limits)
    generator = torch.Generator(step.hidden.device).manual_seed(0)
    shifts = {count: count - room if count >= 2 * room else 0 for count in (size.slots, size.window_slots)}
    pools = {kv: step.pools.kv[kv] for kv in step.model.find(KeyValues)}
    ends = {kv: (pool[:, :room], pool[:, shifts[pool.shape[1]] :][:, :room]) for kv, pool in pools.items()}
    store = step.pools.hidden_states
    for kv, (low, high) in ends.items():
        fill_with_noise(kv, low, 1 / 8, generator)
        high.copy_(low)
    misses = 0
    for batch in [
        *_batches(step, in_place=False),
        *(prompts(step, n) for n in limits.buckets[: backend.graphs_checked]),
    ]:
        nodes = len(batch.tokens)
        with uploaded(step, _shifted(batch, shifts[size.slots], shifts[size.window_slots]), backend) as bucket:
            step.hidden.zero_()
            store.zero_()
            graphs.forward[bucket]()
            replayed = step.hidden[:nodes].clone()
            stored = store[batch.slots + shifts[size.slots]] if store.numel() else None
        if step.input_buffers.recurrence:
            step.input_buffers.recurrence.rewind()
        with uploaded(step, batch, backend) as bucket:
            step.forward(bucket)
        first_ranks = ranks.all_gather(replayed)[0] if ranks else None
        with together(ranks):
            require_close(f"The graph for {bucket} tokens", "the eager step", replayed, step.hidden[:nodes], tolerance)
            if first_ranks is not None:
                require_close(f"The graph for {bucket} tokens", "rank 0's", replayed, first_ranks, tolerance)
            if stored is not None:  # A drafter whose weights hold NaN may serve, since it changes no answer.
                what = f"A hidden state from the graph for {bucket} tokens"
                require_close(what, "the eager step's", *where_finite(stored, store[batch.slots]), tolerance)
        misses += _wrong_samples(step, graphs, backend, nodes)
        with together(ranks):
            if misses > 1:  # One can be a near-tie.
                raise SelfCheckError(f"The sampler's graph for {bucket} rows differs from the torch reference.")
    for low, high in ends.values():
        low.zero_()
        high.zero_()
    store.zero_()


def _wrong_samples(step: Step, graphs: Graphs, backend: Backend, rows: int) -> int:
    """How many of the last batch's first and last outputs the sampler's graph gets wrong."""
    sampling = varied_sampling(rows, step.model.vocab_size)
    bucket = step.input_buffers.limits.bucket(rows)
    step.token_counts.open(sampling.initial_counts)
    step.input_buffers.write_sampling(sampling)
    step.input_buffers.upload()
    graphs.sample[bucket]()
    step.fetch_samples(rows)
    backend.wait()
    actual = step.read_samples(sampling)
    picked = np.unique(np.r_[:_ROWS, rows - _ROWS : rows].clip(0, rows - 1))
    parts = ((first, picked[picked // SAMPLE_ROWS == first // SAMPLE_ROWS]) for first in range(0, bucket, SAMPLE_ROWS))
    logits = [step.logits(first, min(first + SAMPLE_ROWS, bucket))[own - first] for first, own in parts if len(own)]
    sampling = dataclasses.replace(sampling, row_params=sampling.row_params[picked])
    expected = sample(torch.cat(logits), sampling, TokenCounts(step.model.vocab_size, step.hidden.device))
    assert actual.top_logprobs is not None and expected.top_logprobs is not None
    close = np.isclose(actual.top_logprobs[picked], expected.top_logprobs, atol=1e-3).all(1)
    return int((~close | (actual.tokens[picked] != expected.tokens)).sum())


def prompts(step: BaseStep, nodes: int) -> ForwardBatch:
    slots = np.arange(slots_for_graphs(step.input_buffers.limits))
    length = max(CONTEXT, nodes // step.input_buffers.limits.segments + 1)
    parts = [SegmentSpec(slots[:CONTEXT], min(length, nodes - start)) for start in range(0, nodes, length)]
    return with_optional_inputs(make_batch(parts, slots[CONTEXT:], step.model.vocab_size, nodes), step.model, nodes)


def with_optional_inputs(batch: ForwardBatch, model: Model, seed: int = 0) -> ForwardBatch:
    """Adds whichever the model takes: adapters and the base in turn, RoPE positions that differ by axis, and images."""
    choices = [*range(len(model.adapters)), NO_ADAPTER]
    segments = tuple(each._replace(adapter=choices[(seed + each.key) % len(choices)]) for each in batch.segments)
    batch = dataclasses.replace(batch, segments=segments)
    random = np.random.default_rng(seed)
    if any(rope.axes for rope in model.find(Rope)):
        rope_positions = random.integers(batch.positions + 1, size=(3, len(batch.tokens)), dtype=np.int32)
        batch = dataclasses.replace(batch, rope_positions=rope_positions)
    # Two images in each trunk that has room, with text before and after them.
    inner = [np.arange(each.start + 1, each.start + each.trunk - 1, dtype=np.int32) for each in segments]
    images = [image for nodes in inner if len(nodes) > 1 for image in np.array_split(nodes, 2)]
    if not model.image_levels or not images:
        return batch
    nodes = np.concatenate(images)
    features = random.standard_normal((model.image_levels, len(nodes), model.hidden), np.float32)
    last_nodes = np.concatenate([np.full_like(image, image[-1]) for image in images])
    return dataclasses.replace(batch, images=ImageNodes(nodes, torch.from_numpy(features), last_nodes))


def _shifted(batch: ForwardBatch, shift: int, window_shift: int) -> ForwardBatch:
    segments = tuple(
        each._replace(context=each.context + shift, window_context=each.context_slots(True) + window_shift)
        for each in batch.segments
    )
    window_slots = batch.own_slots(True) + window_shift
    return dataclasses.replace(batch, slots=batch.slots + shift, segments=segments, window_slots=window_slots)


def _batches(step: BaseStep, in_place: bool = True) -> Iterator[ForwardBatch]:
    """One for each size of tile: ragged drafts, a step that accepts a path of one, a long prompt and context."""
    slots, window_slots = (np.random.default_rng(seed).permutation(SLOTS) for seed in range(2))
    context = slots[:CONTEXT]
    free = slots[CONTEXT:]
    path = (2, 6, 13, 28, 58)
    drafts = [
        SegmentSpec(context[: CONTEXT - 2 - len(path)], 1, bushy_draft(MAX_DRAFT_NODES), StateMove(NO_STATE, 0)),
        SegmentSpec(context[:0], 10, bushy_draft(3), StateMove(NO_STATE, 1)),
        SegmentSpec(context[:3], 1),
    ]
    decode_step = SegmentSpec(context[:-1], 1, state=StateMove(0, 0 if in_place else 2, path))
    beside_a_prompt = [
        SegmentSpec(context, 1, bushy_draft(MAX_DRAFT_NODES), StateMove(decode_step.state.target, NO_STATE)),
        SegmentSpec(context[:10], 450, state=StateMove(1, 1 if in_place else 0)),
    ]
    long = np.resize(context, min(_LONG_CONTEXT, step.input_buffers.limits.context))
    long_context = [SegmentSpec(long, 1, bushy_draft(20)), SegmentSpec(long[1:], 1)]
    for seed, parts in enumerate([drafts, [decode_step], beside_a_prompt, long_context]):
        batch = with_optional_inputs(make_batch(parts, free, step.model.vocab_size, seed), step.model, seed)
        window = step.pools.kv_cache_spec.window
        if len(batch.tokens) <= step.input_buffers.limits.nodes:
            yield with_window_slots(batch, window_slots, window) if window else batch


@contextlib.contextmanager
def uploaded(step: BaseStep, batch: ForwardBatch, backend: Backend | None = None) -> Iterator[int]:
    if backend:
        backend.wait()  # for the last upload
    bucket = step.input_buffers.write_batch(batch)
    step.input_buffers.upload()
    yield bucket
    for segment in batch.segments:
        step.input_buffers.release(segment.key)
