"""Who waits for whom, counted in steps and tokens. The pools are small, and a step holds 120 tokens."""

import random
import threading
from collections import defaultdict

import numpy as np
import pytest

from lookup import Failure
from lookup.kv_cache.slots import SlotPool
from lookup.runners.base import KVCacheSpec, PoolSize
from tests.support.answers import Pending, params
from tests.support.ledger import LedgerRunner, expected_answer

SHORT = [1, 2, 3]


def text(length, seed=0):
    return random.Random(seed).choices(range(1, 13), k=length)


class Story:
    """Runs `script(story, step)` on the engine's thread after each step, so that a test goes the same way each time."""

    def __init__(self, start, mode, script, **options):
        self.mode, self.step, self.asked, self.first, self.last = mode, 0, {}, {}, {}
        self._prompts, self._tokens, self._open, self._done = {}, defaultdict(list), 0, threading.Event()

        def on_step(report):
            self.step += 1
            script(self, self.step)

        self.engine = start(on_step=on_step, **options)
        self.ask("opening", SHORT, 2)
        assert self._done.wait(120)
        for (name, _), tokens in self._tokens.items():
            assert tokens == expected_answer(self._prompts[name], len(tokens))
        assert self.last.keys() == self.asked.keys()

    def ask(self, name, prompt, max_tokens=1, n=1, beside=None):
        def on_event(event):
            assert not isinstance(event, Failure) or self._done.set()
            self.first.setdefault(name, self.step)
            self._tokens[name, event.choice] += [token.id for token in event.tokens]
            if event.finish_reason:
                self.last[name], self._open = self.step, self._open - 1
                if not self._open:
                    self._done.set()

        self._prompts[name], self.asked[name], self._open = prompt, self.step, self._open + n
        return self.engine.submit(prompt, params(self.mode, max_tokens=max_tokens, n=n), on_event, beside=beside)

    def waited(self, name):
        return self.first[name] - self.asked[name]


@pytest.fixture(params=["off", "auto", "auto, overlapped"])
def tell(request, start_ledger, monkeypatch):
    monkeypatch.setattr(LedgerRunner, "overlaps", "overlapped" in request.param)
    return lambda script, **pool: Story(start_ledger, request.param.partition(",")[0], script, pool=pool)


def batch(story):
    first = story.ask("large", text(20), 100)
    for number in range(99):
        story.ask(f"large {number}", text(20, number), 100, beside=first)


LARGE = {
    "a long prompt": lambda story: story.ask("large", text(9000)),
    "128 choices": lambda story: story.ask("large", SHORT, 100, n=128),
    "a batch of prompts": batch,
    "a prompt that does not fit yet": lambda story: (
        story.ask("holder", text(3000, 1), 300),
        story.ask("large", text(9000)),
    ),
}


@pytest.mark.parametrize("kind", LARGE)
def test_short_requests_get_their_first_token_within_3_steps_and_the_large_one_still_ends(tell, kind):
    def script(story, step):
        if step == 1:
            LARGE[kind](story)
        elif 5 < step < 2000 and "large" not in story.last:
            story.ask(step, text(3, step), 3)

    story = tell(script, slots=10_000)
    waits = [story.waited(name) for name in story.asked if isinstance(name, int)]
    assert len(waits) > 10 and max(waits) <= 3 and story.last["large"] < 1000


def test_a_prompt_that_needs_the_whole_pool_is_not_starved_by_those_that_pass_it(tell):
    def script(story, step):
        if step == 20:
            story.ask("large", text(980))
        if step < 500 and step % 3 == 1 and "large" not in story.last:
            story.ask(step, text(30, step), 30)

    assert tell(script, slots=1000).waited("large") < 60


@pytest.mark.parametrize(("pool", "again"), [({}, 1), ({"states": 12}, 65), ({"window": 9, "window_slots": 900}, 1)])
def test_a_prompt_that_four_requests_bring_at_once_is_computed_once(tell, pool, again):
    def script(story, step):
        for number in range(4 if step == 1 else 0):
            story.ask(number, text(3000))

    runner = tell(script, slots=16_000, **pool).engine._parts.runner
    assert 3000 < runner.trunk_tokens <= len(SHORT) + 1 + 3000 + 3 * again


def test_eviction_leaves_a_running_prefix_cached_and_looks_at_it_once(monkeypatch):
    pool, live, old = SlotPool(PoolSize(KVCacheSpec(1), 4000), True), np.array(text(3000)), np.array(text(1000, 1)) + 20
    pool.insert_prefix("", live, held := pool.allocate(3000))
    pool.insert_prefix("", old, slots := pool.allocate(1000))
    pool.release(slots)
    evict, freed = pool._cache.evict, []
    monkeypatch.setattr(pool._cache, "evict", lambda *both: freed.append(len(slots := evict(*both))) or slots)
    taken = [pool.allocate(1) for _ in range(500)]
    assert freed.count(0) == 1 and 500 <= sum(freed) <= 1000
    assert pool.match_prefix("", live).tolist() == held.tolist()
    pool.audit([held, *taken])


@pytest.mark.parametrize("mode", ["off", "auto"])
def test_logits_that_are_not_numbers_fail_their_request_alone(start_ledger, monkeypatch, mode):
    engine, logits = start_ledger({"slots": 1000}), LedgerRunner.logits

    def spoiled(runner, batch):
        result = logits(runner, batch)
        result[batch.positions[batch.outputs] >= 105, 7] = float("nan")
        return result

    monkeypatch.setattr(LedgerRunner, "logits", spoiled)
    bad, good = Pending(engine, text(100), params(mode)), Pending(engine, SHORT, params(mode))
    assert "NaN" in bad.choices().message and good.choices()[0].ids == expected_answer(SHORT, 40)
