import random
import threading

import numpy as np
import pytest

from lookup import Failure
from lookup.engine.kv.slots import SlotPool
from tests.support.answers import MODES, params


def ids(*tokens):
    return np.array(tokens, np.int32)


def cache(pool, tokens, salt=""):
    slots = pool.allocate(len(tokens))
    pool.remember(salt, tokens, slots)
    pool.release(slots)
    return slots.tolist()


def test_the_longest_cached_prefix_is_found_within_its_salt_only():
    pool = SlotPool(20, prefix_cache=True)
    first, second = cache(pool, ids(1, 2, 3, 4)), cache(pool, ids(1, 2, 9))
    assert pool.recall("", ids(1, 2, 3, 7)).tolist() == first[:3]
    assert pool.recall("", ids(1, 2, 9, 9)).tolist() == first[:2] + second[2:]
    assert pool.recall("other", ids(1, 2, 3)).tolist() == []
    pool.audit([])


def test_eviction_takes_the_end_of_the_least_recently_used_prefix():
    pool = SlotPool(8, prefix_cache=True)
    old, new = ids(1, 2, 3, 4), ids(5, 6, 7, 8)
    cache(pool, old), cache(pool, new)
    pool.recall("", old)
    held = pool.allocate(3)
    assert len(pool.recall("", old)) == 4 and len(pool.recall("", new)) == 1
    pool.audit([held])


def test_the_audit_notices_a_leak():
    pool = SlotPool(8, prefix_cache=True)
    pool.allocate(1)
    with pytest.raises(AssertionError):
        pool.audit([])


@pytest.mark.parametrize("seed", range(6))
def test_no_slot_leaks_through_submit_cancel_preempt_and_finish(start_engine, seed):
    rng, done = random.Random(seed), threading.Event()
    unfinished, endings, preemptions, quota = {}, [], [], iter(range(150))

    def submit():
        prompt = [rng.choice([10, 11, 12]) for _ in range(rng.randint(1, 40))]
        settings = {"max_tokens": rng.randint(1, 50), "n": rng.choice([1, 1, 3]), "cache_salt": rng.choice("ab")}
        sampling = params(rng.choice(MODES), stop_token_ids=[13], temperature=1, seed=seed, **settings, logit_bias=bias)

        def on_event(event):
            if isinstance(event, Failure) or event.finish_reason:
                endings.append(getattr(event, "finish_reason", event))
                unfinished[request] -= 1
                if isinstance(event, Failure) or not any(unfinished.values()):
                    done.set() if next(quota, None) is None or isinstance(event, Failure) else submit()

        request = engine.submit(prompt, sampling, on_event)
        unfinished[request] = sampling.n

    # Everything happens on the engine's thread, between steps, so that a seed always gives the same run.
    def on_step(step):
        scheduler = engine._parts.loop.scheduler
        scheduler.pool.audit([sequence.slots[: sequence.held] for sequence in scheduler.running])
        preemptions.append(step.preemptions)
        if unfinished and rng.random() < 0.15:
            engine.cancel(rng.choice(list(unfinished)[-12:]))
        if (not unfinished or rng.random() < 0.2) and next(quota, None) is not None:
            submit()

    bias = {10: 9, 11: 9, 12: 9, 13: 5}
    engine = start_engine(on_step=on_step, kv_cache_gib=2**-14, max_num_seqs=6, prefix_cache=seed % 3 > 0)
    engine.submit([5], params(max_tokens=1), lambda event: None)
    assert done.wait(120)
    assert set(endings) == {"stop", "length", "abort"} and sum(preemptions) > 0
    engine._parts.loop.scheduler.pool.audit([])
