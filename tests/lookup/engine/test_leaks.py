"""Random submits, cancellations and preemptions leak nothing from the KV cache."""

import itertools
import random
import threading
from functools import partial

import pytest

from lookup import Failure
from lookup.runners import memory
from lookup.runners.base import PoolSize
from tests.support.answers import MODES, params
from tests.support.ledger import expected_answer
from tests.support.servers import wait_until

NARROW = {10: 9, 11: 9, 12: 9, 13: 5}


def churn(start, seed, /, longest=40, **fields):
    """Submits and cancels at random, with an audit after every step. Returns each choice's prompt and tokens."""
    rng = random.Random(seed)
    done = threading.Event()
    unfinished = {}
    endings = []
    preemptions = []
    quota = iter(range(150))
    answers = []

    def submit():
        prompt = [rng.choice([10, 11, 12]) for _ in range(rng.randint(1, longest))]
        if answers and rng.random() < 0.5:  # another turn of an earlier conversation, or a branch of it
            earlier = list(itertools.chain(*rng.choice(answers[-8:])))
            prompt = [*earlier[: rng.choice([len(earlier), rng.randint(0, len(earlier))])], *prompt[:5]][:longest]
        settings = {
            "max_tokens": rng.randint(1, longest + 10),
            "n": rng.choice([1, 1, 3]),
            "cache_salt": rng.choice("ab"),
            "cache_prompt": rng.random() < 0.8,
        }
        sampling = params(rng.choice(MODES), stop_token_ids=[13], seed=rng.randrange(99), **settings, **fields)
        choices = [(prompt, []) for _ in range(sampling.n)]
        answers.extend(choices)

        def on_event(event):
            if not isinstance(event, Failure):
                choices[event.choice][1].extend(token.id for token in event.tokens)
            if isinstance(event, Failure) or event.finish_reason:
                endings.append(getattr(event, "finish_reason", event))
                unfinished[request] -= 1
                if isinstance(event, Failure) or not any(unfinished.values()):
                    done.set() if next(quota, None) is None or isinstance(event, Failure) else submit()

        request = engine.submit(prompt, sampling, on_event)
        unfinished[request] = sampling.n

    # Everything happens on the engine's thread, between steps, so that a seed always gives the same run.
    def on_step(step):
        engine.kv_manager.audit()
        preemptions.append(step.preemptions)
        if unfinished and rng.random() < 0.15:
            engine.cancel(rng.choice(list(unfinished)[-12:]))
        if (not unfinished or rng.random() < 0.2) and next(quota, None) is not None:
            submit()

    engine = start(on_step=on_step, max_num_seqs=6, prefix_cache=seed % 3 > 0)
    engine.submit([5], params(max_tokens=1), lambda event: None)
    wait_until(lambda: done.is_set() or not engine.status().alive)
    assert done.is_set() and set(endings) == {"stop", "length", "abort"} and sum(preemptions) > 0
    status = engine.status()
    assert status.kv_slots_used == status.window_slots_used == status.states_used == 0
    engine.kv_manager.audit()
    return answers


@pytest.mark.parametrize("seed", range(6))
def test_no_slot_leaks_through_submit_cancel_preempt_and_finish(start_engine, seed):
    churn(partial(start_engine, kv_cache_gib=2**-14), seed, temperature=1, logit_bias=NARROW)


@pytest.mark.parametrize("seed", range(2))
def test_no_slot_or_state_leaks_on_a_hybrid(start_engine, monkeypatch, seed):
    monkeypatch.setattr(memory, "divide_pool", lambda kv_cache_spec, *_: PoolSize(kv_cache_spec, 130, 0, 5))
    churn(partial(start_engine, "qwen3.5", runner="cpu"), seed, temperature=1, logit_bias=NARROW)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "pool",
    [
        {"slots": 300, "states": 3},
        {"slots": 330, "states": 12},
        {"slots": 900, "window": 20, "window_slots": 70},
        {"slots": 330, "window": 9, "window_slots": 300},
        {"slots": 330, "window": 30, "window_slots": 120, "states": 9},
    ],
    ids=str,
)
def test_every_step_reads_the_right_window_and_state_and_none_leaks(start_ledger, pool, seed):
    for prompt, tokens in churn(partial(start_ledger, pool), seed, longest=140):
        assert tokens == expected_answer(prompt, len(tokens))
