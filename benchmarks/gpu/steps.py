"""Single steps, run straight on the runner. They overwrite slots, so the engine must be idle and cache nothing."""

import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.gpu.plan import Plan
from benchmarks.suite import print_table
from lookup.draft.recycled import WIDTH
from lookup.engine.probe import run_chain
from lookup.runners.base import Batch
from lookup.runners.cuda.backend import Backend, open_backend
from lookup.runners.cuda.runner import CudaRunner
from lookup.runners.sampler import SamplerVariant, Sampling
from lookup.runners.trial import SegmentPlan, bushy_draft, make_batch

_CHAIN = 32


def report_steps(runner: CudaRunner, bandwidth: float, plan: Plan) -> None:
    weight_bytes = sum(product.matrix.nbytes for product in runner.step.decoder.products)
    rows = []
    for context in plan.contexts:
        prefill = _prefill(runner, context)
        plain, *drafted = (_step_seconds(runner, context, nodes, plan.repeats) for nodes in (0, *plan.drafts))
        limit = (weight_bytes + context * runner.slot_bytes) / bandwidth
        figures = (f"{context / prefill:.0f}", f"{plain * 1e3:.2f}", f"{limit * 1e3:.2f}", f"{limit / plain:.0%}")
        rows.append([str(context), *figures, *(f"{seconds / plain:.2f}x" for seconds in drafted)])
    print(f"One request's step. The limit is its weights and KV at the measured {bandwidth / 1e9:.0f} GB/s.\n")
    header = ["Context", "Prompt tokens/s", "Step, ms", "Limit, ms", "Limit / step"]
    print_table([*header, *(f"{nodes} draft nodes" for nodes in plan.drafts)], rows)


def report_ties(runner: CudaRunner, plan: Plan) -> None:
    """The same text, a token a step and as a run of accepted drafts."""
    tokens = np.random.default_rng(0).integers(runner.vocab_size, size=plan.positions, dtype=np.int32)

    def best_two(size: int) -> tuple[np.ndarray, np.ndarray]:
        chosen, gaps = [], []
        for start in range(0, len(tokens), size):
            chain = tokens[start : start + size]
            slots = np.arange(start + len(chain), dtype=np.int32)
            draws = run_chain(runner, chain, slots, Sampling.greedy(len(chain), 2))
            assert draws.top_logprobs is not None
            chosen.append(draws.tokens)
            gaps.append(draws.top_logprobs[:, 0] - draws.top_logprobs[:, 1])
        return np.concatenate(chosen), np.concatenate(gaps)

    (plain, gaps), (drafted, _) = best_two(1), best_two(_CHAIN)
    differing = gaps[plain != drafted]
    print(
        f"Speculation changed the greedy token at {len(differing)} of {len(tokens)} positions of a random text. There "
        f"the top two logits lay at most {differing.max(initial=0):.3f} apart; the median is {np.median(gaps):.3f}.\n",
        flush=True,
    )


def device_seconds(runner: CudaRunner, requests: int, context: int, repeats: int) -> float:
    """The device's own time for a plain step: its graphs replayed back to back, with no host in between."""
    slots = np.arange(requests * (context + 1)).reshape(requests, -1) % runner.capacity
    batch = make_batch([SegmentPlan(own[:-1], 1) for own in slots], slots[:, -1], runner.vocab_size)
    sampling, bucket = Sampling.greedy(requests), runner.step.feed.limits.bucket(requests)
    runner.run(batch, sampling)
    variant = SamplerVariant.of(sampling)
    assert variant is not None
    forward, draw = runner.graphs.forward[bucket], runner.graphs.draw[bucket, variant]
    with torch.inference_mode():
        seconds = _back_to_back(runner.backend, lambda: (forward(), draw()), repeats)
    _release(runner, batch)
    return seconds


def measure_bandwidth(plan: Plan) -> float:
    """Bytes a second: the better of reading a buffer, and of copying one, with both directions counted."""
    halves = torch.randn(2, plan.bandwidth_bytes // 8, device=plan.device)
    backend = open_backend(halves.device)
    ways = (halves.sum, lambda: halves[0].copy_(halves[1]))
    return halves.nbytes / min(_back_to_back(backend, way, plan.repeats) for way in ways for _ in range(2))


def _prefill(runner: CudaRunner, context: int) -> float:
    """Seconds to fill the first slots with a prompt's keys and values."""
    tokens = np.random.default_rng(0).integers(runner.vocab_size, size=context, dtype=np.int32)
    start = time.perf_counter()
    for first in range(0, context, runner.token_budget):
        chunk = tokens[first : first + runner.token_budget]
        run_chain(runner, chunk, np.arange(first + len(chunk), dtype=np.int32), Sampling.greedy(1))
    return time.perf_counter() - start


def _step_seconds(runner: CudaRunner, context: int, nodes: int, repeats: int) -> float:
    """From the batch to the draws. A drafted step also reports each node's likeliest tokens, as `auto` asks."""
    slots = np.arange(context + 1 + nodes)
    batch = make_batch([SegmentPlan(slots[:context], 1, bushy_draft(nodes))], slots[context:], runner.vocab_size)
    sampling, times = Sampling.greedy(1 + nodes, WIDTH if nodes else 0), []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        runner.run(batch, sampling)
        times.append(time.perf_counter() - start)
    _release(runner, batch)
    return statistics.median(times[1:])


def _back_to_back(backend: Backend, work: Callable[[], object], repeats: int) -> float:
    backend.wait()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    backend.wait()
    return (time.perf_counter() - start) / repeats


def _release(runner: CudaRunner, batch: Batch) -> None:
    for segment in batch.segments:
        runner.release(segment.key)
