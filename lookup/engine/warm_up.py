"""Warm-up: calls every compiled function once, so that no request waits for one to compile or load."""

import functools

import numpy as np

from lookup.engine.batching import build_batch
from lookup.engine.commit import commit
from lookup.engine.defaults import ModelDefaults
from lookup.engine.events import StepStats
from lookup.engine.outputs import build_outputs
from lookup.engine.params import SamplingParams
from lookup.engine.request import Request
from lookup.engine.scheduler_output import SchedulerOutput
from lookup.engine.sequence import SequenceState
from lookup.engine.verify import verify
from lookup.kv_cache.slots import SlotPool
from lookup.runners.base import Runner
from lookup.runners.sampling import SamplingMetadata, StepOutput
from lookup.runners.standalone import run_chain
from lookup.spec_decode.budget import Budget
from lookup.spec_decode.costs import StepCosts
from lookup.spec_decode.draft import Draft, Source
from lookup.spec_decode.speculator import Speculator
from lookup.text.tokenizer import Tokenizer


def warm_up(
    runner: Runner, pool: SlotPool, speculator: Speculator, defaults: ModelDefaults, tokenizer: Tokenizer
) -> None:
    run_one_token(runner, pool)

    if speculator.proposers:
        speculator.warm_up()
        costs = StepCosts(np.ones(3))
        budget = Budget(costs, nodes=1, context=0, pairs=0, room=1)
        budget.count(np.array([budget.min_probability()]))
        costs.observe(nodes=1, context=0, pairs=0, seconds=1)

    # The loop's own phases, on a dummy step with one draft node and no forward pass.
    scheduled = SchedulerOutput([_dummy_sequence(defaults, tokenizer)], num_decodes=0, stats=StepStats())
    scheduled.set_draft(0, Draft.chain(np.ones(1, np.int32), Source.CONTEXT))
    scheduled.draft_slots = np.zeros(1, np.int32)
    build_batch(scheduled, vocab_size=1)
    scheduled.output = StepOutput(tokens=np.zeros(2, np.int32))
    verify(scheduled)
    commit(scheduled)
    build_outputs(scheduled, speculator.source_labels)


def run_one_token(runner: Runner, pool: SlotPool) -> None:
    """Run the model and the sampler. This raises if the runner is broken, so it is also the loop's health check."""
    if pool.nodes_available:
        sampling = SamplingMetadata.of(1, temperature=1)
        window_slots = pool.windows.spare(1) if pool.windows else None
        run_chain(runner, np.zeros(1, np.int32), pool.spare(1), sampling, window_slots)


def _dummy_sequence(defaults: ModelDefaults, tokenizer: Tokenizer) -> SequenceState:
    prompt = np.zeros(1, np.int32)
    params = SamplingParams(max_tokens=1)
    request = Request(
        id=0,
        group=0,
        prompt=prompt,
        params=params,
        resolved=defaults.resolve(params, len(prompt)),
        on_event=lambda event: None,
        new_text=functools.partial(tokenizer.stream, prompt, (), True),
    )
    sequence = SequenceState(request, choice=0)
    sequence.start_running()
    sequence.num_scheduled = 1
    sequence.needs_token_counts = False  # It has no row of counts, even if the model's defaults have penalties.
    return sequence
