"""Single steps, run straight on the runner. They overwrite slots, so the engine must be idle and cache nothing."""

import dataclasses
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.gpu.workload import Workload
from benchmarks.suite import print_table
from lookup.models.spec import MoE
from lookup.runners.base import NO_STATE, STATELESS, ForwardBatch, StateMove
from lookup.runners.cuda.backend import Backend, open_backend
from lookup.runners.cuda.runner import CudaRunner
from lookup.runners.sampling import SamplingMetadata
from lookup.runners.standalone import run_chain
from lookup.runners.validation.batches import SegmentSpec, bushy_draft, lineage, make_batch, with_window_slots
from lookup.spec_decode.proposers.recycling import WIDTH

_CHAIN = 32


def report_steps(runner: CudaRunner, bandwidth: float, kv_dtype: str, workload: Workload) -> None:
    rows = []
    for context in workload.contexts:
        prefill = prefill_seconds(runner, context)
        decode, *drafted = (step_seconds(runner, context, nodes, workload.repeats) for nodes in (0, *workload.drafts))
        limit = step_bytes(runner, context) / bandwidth
        figures = (f"{context / prefill:.0f}", f"{decode * 1e3:.2f}", f"{limit * 1e3:.2f}", f"{limit / decode:.0%}")
        rows.append([str(context), *figures, *(f"{seconds / decode:.2f}x" for seconds in drafted)])
    print(
        f"One request's step, with a KV cache in {kv_dtype}. The limit is the bytes that it must move, "
        f"at the measured {bandwidth / 1e9:.0f} GB/s.\n"
    )
    header = ["Context", "Prompt tokens/s", "Step, ms", "Limit, ms", "Limit / step"]
    print_table([*header, *(f"{nodes} draft nodes" for nodes in workload.drafts)], rows)


def step_bytes(runner: CudaRunner, context: int) -> int:
    """What a one-token step must move: the active weights, the KV that it sees, and its state in and out."""
    tops = {e.count: e.top for e in runner.step.model.find(MoE)}
    cache = runner.pool_size.kv_cache_spec
    weights = sum(p.matrix.nbytes * tops.get(p.experts, 1) // p.experts for p in runner.step.decoder.products)
    kv = context * cache.slot_bytes + min(context, cache.window) * cache.window_slot_bytes
    return weights + kv + 2 * cache.state_bytes


def report_ties(runner: CudaRunner, workload: Workload) -> None:
    """How often the greedy token differs between decoding a text token by token and verifying it as drafts."""
    tokens = np.random.default_rng(0).integers(runner.vocab_size, size=workload.positions, dtype=np.int32)

    def best_two(size: int) -> tuple[np.ndarray, np.ndarray]:
        chosen = []
        gaps = []
        for start in range(0, len(tokens), size):
            chain = tokens[start : start + size]
            slots = np.arange(start + len(chain), dtype=np.int32)
            state = _move(runner, 0, tuple(range(1, size))) if start else _move(runner, NO_STATE)
            output = run_chain(runner, chain, slots, SamplingMetadata.of(len(chain), 2), state=state)
            assert output.top_logprobs is not None
            chosen.append(output.tokens)
            gaps.append(output.top_logprobs[:, 0] - output.top_logprobs[:, 1])
        return np.concatenate(chosen), np.concatenate(gaps)

    decode, gaps = best_two(1)
    drafted, _ = best_two(_CHAIN)
    differing = gaps[decode != drafted]
    print(
        f"Speculation changed the greedy token at {len(differing)} of {len(tokens)} positions of a random text. There "
        f"the top two logits lay at most {differing.max(initial=0):.3f} apart; the median is {np.median(gaps):.3f}.\n",
        flush=True,
    )


def measure_bandwidth(workload: Workload) -> float:
    """Bytes a second: the better of reading a buffer, and of copying one, with both directions counted."""
    halves = torch.randn(2, workload.bandwidth_bytes // 8, device=workload.device)
    backend = open_backend(halves.device)
    ways = (halves.sum, lambda: halves[0].copy_(halves[1]))
    return halves.nbytes / min(_back_to_back(backend, way, workload.repeats) for way in ways for _ in range(2))


def prefill_seconds(runner: CudaRunner, context: int) -> float:
    """Seconds to fill the first slots with a prompt's keys and values."""
    tokens = np.random.default_rng(0).integers(runner.vocab_size, size=context, dtype=np.int32)
    start = time.perf_counter()
    for first in range(0, context, runner.token_budget):
        chunk = tokens[first : first + runner.token_budget]
        slots = np.arange(first + len(chunk), dtype=np.int32)
        state = _move(runner, 0 if first else NO_STATE)
        run_chain(runner, chunk, slots, SamplingMetadata.of(1), state=state)
    return time.perf_counter() - start


def step_seconds(runner: CudaRunner, context: int, nodes: int, repeats: int) -> float:
    """From the batch to the sampled tokens. A drafted step also reports each node's likeliest tokens, as `auto` asks.

    With a recurrent state, it also folds in the longest path of the draft before it.
    """
    slots = np.arange(context + 1 + nodes)
    part = SegmentSpec(slots[:context], 1, bushy_draft(nodes), _move(runner, 0))
    batch = batch_for(runner, [part], slots[context:])
    sampling = SamplingMetadata.of(1 + nodes, WIDTH if nodes else 0)
    times = []
    runner.run(batch, sampling)
    path = tuple(lineage(batch, batch.segments[0], nodes)[1:])
    batch = batch_for(runner, [dataclasses.replace(part, state=_move(runner, 0, path))], slots[context:])
    for _ in range(repeats):
        start = time.perf_counter()
        runner.run(batch, sampling)
        times.append(time.perf_counter() - start)
    _release(runner, batch)
    return statistics.median(times)


def _move(runner: CudaRunner, state: int, accepted: tuple[int, ...] = ()) -> StateMove:
    """Advances a state in place, or starts state 0, if the model has states."""
    return StateMove(state, max(state, 0), accepted) if runner.pool_size.states else STATELESS


def batch_for(runner: CudaRunner, parts: list[SegmentSpec], slots: np.ndarray) -> ForwardBatch:
    batch = make_batch(parts, slots, runner.vocab_size)
    size = runner.pool_size
    if not size.window_slots:
        return batch
    return with_window_slots(
        batch, np.arange(max(size.slots, slots.max() + 1)) % size.window_slots, size.kv_cache_spec.window
    )


def _back_to_back(backend: Backend, work: Callable[[], object], repeats: int) -> float:
    backend.wait()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    backend.wait()
    return (time.perf_counter() - start) / repeats


def _release(runner: CudaRunner, batch: ForwardBatch) -> None:
    for segment in batch.segments:
        runner.release(segment.key)
