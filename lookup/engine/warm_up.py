"""Passes a made-up step through the loop's compiled phases, so that no request waits for them to compile."""

import functools

import numpy as np

from lookup.engine.batching import build_batch
from lookup.engine.commit import commit, verify
from lookup.engine.defaults import ModelDefaults
from lookup.engine.events import StepCounts
from lookup.engine.outputs import outputs_of
from lookup.engine.params import SamplingParams
from lookup.engine.request import Request
from lookup.engine.scheduler_output import SchedulerOutput
from lookup.engine.sequence import SequenceState
from lookup.kv_cache.slots import SlotPool
from lookup.runners.base import Runner
from lookup.runners.sampling import SamplingMetadata, StepOutput
from lookup.runners.standalone import run_chain
from lookup.spec_decode.draft import Draft, Source
from lookup.text.tokenizer import Tokenizer


def probe(runner: Runner, pool: SlotPool) -> None:
    """Run one token through the model and the sampler. It warms a new runner, and raises if the runner is broken."""
    if pool.nodes_available:
        sampling = SamplingMetadata.of(1, temperature=1)
        window_slots = pool.windows.spare(1) if pool.windows else None
        run_chain(runner, np.zeros(1, np.int32), pool.spare(1), sampling, window_slots)


def warm_up_loop(defaults: ModelDefaults, tokenizer: Tokenizer) -> None:
    token, params = np.zeros(1, np.int32), SamplingParams(max_tokens=1)
    new_text = functools.partial(tokenizer.stream, token, (), True)
    sequence = SequenceState(Request(0, 0, token, params, defaults.resolve(params, 1), id, new_text), 0)
    sequence.start_running()
    sequence.count = 1
    sequence.adjusted = False  # Whatever the defaults are, it has no tally.
    scheduled = SchedulerOutput([sequence], 0, StepCounts())
    scheduled.set_draft(0, Draft.chain(token + 1, Source.CONTEXT))
    scheduled.draft_slots, scheduled.draws = token, StepOutput(token.repeat(2))
    build_batch(scheduled, 1)
    verify(scheduled)
    commit(scheduled)
    outputs_of(scheduled, [source.label for source in Source])
