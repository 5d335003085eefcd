"""Steps that belong to no request: the health probe, and the measuring of step costs."""

import dataclasses
import time

import numpy as np

from lookup.draft.recycled import WIDTH
from lookup.draft.tree import MAX_DRAFT_NODES
from lookup.engine.kv.slots import SlotPool
from lookup.engine.speculation.costs import StepCosts
from lookup.runners.base import Batch, Runner, Segment
from lookup.runners.sampler import Draws, Sampling

KEY = -1  # of a segment that belongs to no sequence
_SIZES = (1, 2, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256, 512, 1024, 2048)
_MEASURING_SECONDS = 1.0  # a round; sizes beyond what that allows are extrapolated
_LONG_CONTEXT = 1024


def probe(runner: Runner, pool: SlotPool) -> None:
    """Run one token through the model and the sampler. It warms a new runner, and raises if the runner is broken."""
    if pool.available:
        sampling = dataclasses.replace(Sampling.greedy(1), temperature=np.ones(1, np.float32))
        run_chain(runner, np.zeros(1, np.int32), pool.spare(1), sampling)


def time_step(runner: Runner, nodes: int, context: int = 0, top: int = 0) -> float:
    """Seconds to draw from a chain of `nodes` after `context` tokens. It overwrites slots: use it before serving."""
    slots, sampling = np.arange(context + nodes, dtype=np.int32), Sampling.greedy(nodes, top)
    start = time.perf_counter()
    run_chain(runner, slots[:nodes] % runner.vocab_size, slots, sampling)
    return time.perf_counter() - start


def measure_costs(runner: Runner, max_nodes: int, max_model_len: int) -> StepCosts:
    """A first cost curve, in a few seconds at most. Serving corrects it."""
    sizes: list[int] = []
    seconds: list[float] = []
    for size in (size for size in _SIZES if size <= min(max_nodes, max_model_len)):
        if len(sizes) > 2 and sum(seconds) + 2 * seconds[-1] > _MEASURING_SECONDS:
            break
        sizes.append(size)
        seconds.append(time_step(runner, size, top=WIDTH))
    seconds = [min(first, time_step(runner, size, top=WIDTH)) for size, first in zip(sizes, seconds, strict=True)]

    nodes, middle = np.arange(max_nodes + 1), max(len(sizes) - 3, 0)
    slope = max((seconds[-1] - seconds[middle]) / (sizes[-1] - sizes[middle]), seconds[-1] / sizes[-1] / 10)
    curve = np.interp(nodes, sizes, seconds) + slope * np.maximum(nodes - sizes[-1], 0)

    several = sizes[min(len(sizes) - 1, 4)]
    context = min(_LONG_CONTEXT, max_model_len - several)
    if not context:
        return StepCosts(curve)
    one, many = (min(time_step(runner, n, context, WIDTH) for _ in range(2)) - curve[n] for n in (1, several))
    # These are small differences of noisy times. They start above zero, so that corrections can scale them.
    least = curve[1] * 1e-6
    per_pair = max((many - one) / (several - 1) / context, least)
    return StepCosts(curve, max(one / context - per_pair, least), per_pair)


def run_chain(runner: Runner, tokens: np.ndarray, slots: np.ndarray, sampling: Sampling) -> Draws:
    """Compute `tokens` into the last of `slots`, after the context in the others. `sampling` is for the last few."""
    nodes = len(tokens)
    context, order = len(slots) - nodes, np.arange(nodes, dtype=np.int32)
    segment = Segment(KEY, slots[:context], 0, nodes, trunk=max(1, nodes - MAX_DRAFT_NODES))
    batch = Batch(tokens, context + order, slots[context:], order - 1, (segment,), order[nodes - len(sampling.keys) :])
    try:
        return runner.run(batch, sampling)
    finally:
        runner.release(KEY)
