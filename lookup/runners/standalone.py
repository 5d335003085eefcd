"""Steps that belong to no request, for warming up and timing a runner."""

import time

import numpy as np

from lookup.limits import MAX_DRAFT_NODES
from lookup.runners.base import STATELESS, ForwardBatch, Runner, Segment, StateMove
from lookup.runners.sampling import SamplingMetadata, StepOutput

KEY = -1  # of a segment that belongs to no sequence
_STRIDE = 37


def time_step(runner: Runner, nodes: int, context: int = 0, top: int = 0, text: np.ndarray | None = None) -> float:
    """Seconds to run a chain of `nodes` after `context` tokens. It overwrites the pool: use it before serving.

    The nodes are the tokens of `text`, over and over, or else are spread over the vocabulary.
    """
    slots = np.arange(context + nodes, dtype=np.int32)
    sampling = SamplingMetadata.of(nodes, top)
    tokens = np.resize(np.arange(1, nodes + 1) * _STRIDE if text is None else text, nodes) % runner.vocab_size
    state = StateMove(0, 0) if runner.pool_size.states else STATELESS
    start = time.perf_counter()
    run_chain(runner, tokens.astype(np.int32), slots, sampling, state=state)
    return time.perf_counter() - start


def run_chain(
    runner: Runner,
    tokens: np.ndarray,
    slots: np.ndarray,
    sampling: SamplingMetadata,
    window_slots: np.ndarray | None = None,
    state: StateMove = STATELESS,
) -> StepOutput:
    """Compute `tokens` into the last of `slots`, after the context in the others. `sampling` is for the last few.

    The nodes after the first sampled one are run as a draft, up to the largest draft allowed. If the model needs window
    slots and the caller names none, they are reused in a ring.
    """
    nodes = len(tokens)
    sampled = len(sampling.row_params)
    context = len(slots) - nodes
    order = np.arange(nodes, dtype=np.int32)
    if window_slots is None and runner.pool_size.window_slots:
        window_slots = slots % runner.pool_size.window_slots
    trunk = nodes - min(max(sampled - 1, 0), MAX_DRAFT_NODES, runner.draft_budget)
    segment = Segment(
        key=KEY,
        context=slots[:context],
        start=0,
        stop=nodes,
        trunk=trunk,
        window_context=None if window_slots is None else window_slots[:context],
        state=state,
    )
    batch = ForwardBatch(
        tokens=tokens,
        positions=context + order,
        slots=slots[context:],
        parents=order - 1,
        segments=(segment,),
        outputs=order[nodes - sampled :],
        window_slots=None if window_slots is None else window_slots[context:],
    )
    try:
        return runner.run(batch, sampling)
    finally:
        runner.release(KEY)
