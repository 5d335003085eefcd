"""Who waits for whom, counted in steps and tokens. The pools are small, and a step holds 120 tokens."""

import random
import threading
from collections import defaultdict

import pytest

from lookup import Failure
from lookup.engine.scheduler import Scheduler
from lookup.engine.worker import Worker
from tests.support.answers import Pending, params
from tests.support.ledger import LedgerRunner, expected_answer

SHORT = [1, 2, 3]


def text(length, seed=0):
    return random.Random(seed).choices(range(1, 13), k=length)


class Scenario:
    """Runs `script(scenario, step)` on the engine's thread after each step, so that every run is the same."""

    def __init__(self, start, mode, script, **options):
        self.mode = mode
        self.step = 0
        self.asked = {}
        self.first = {}
        self.last = {}
        self._prompts = {}
        self._tokens = defaultdict(list)
        self._open = 0
        self._done = threading.Event()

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
                self.last[name] = self.step
                self._open = self._open - 1
                if not self._open:
                    self._done.set()

        self._prompts[name] = prompt
        self.asked[name] = self.step
        self._open = self._open + n
        return self.engine.submit(prompt, params(self.mode, max_tokens=max_tokens, n=n), on_event, beside=beside)

    def waited(self, name):
        return self.first[name] - self.asked[name]


@pytest.fixture(params=["off", "auto", "auto, overlapped"])
def play(request, start_ledger, monkeypatch):
    monkeypatch.setattr(LedgerRunner, "overlaps", "overlapped" in request.param)
    return lambda script, **pool: Scenario(start_ledger, request.param.partition(",")[0], script, pool=pool)


def batch(scenario):
    first = scenario.ask("large", text(20), 100)
    for number in range(99):
        scenario.ask(f"large {number}", text(20, number), 100, beside=first)


LARGE = {
    "a long prompt": lambda scenario: scenario.ask("large", text(9000)),
    "128 choices": lambda scenario: scenario.ask("large", SHORT, 100, n=128),
    "a batch of prompts": batch,
    "a prompt that does not fit yet": lambda scenario: (
        scenario.ask("running", text(3000, 1), 300),
        scenario.ask("large", text(9000)),
    ),
}


@pytest.mark.parametrize("kind", LARGE)
def test_short_requests_get_their_first_token_within_3_steps_and_the_large_one_still_ends(play, kind):
    def script(scenario, step):
        if step == 1:
            LARGE[kind](scenario)
        elif 5 < step < 2000 and "large" not in scenario.last:
            scenario.ask(step, text(3, step), 3)

    scenario = play(script, slots=10_000)
    waits = [scenario.waited(name) for name in scenario.asked if isinstance(name, int)]
    assert len(waits) > 10 and max(waits) <= 3 and scenario.last["large"] < 1000


def test_a_prompt_that_needs_the_whole_pool_is_not_starved_by_those_that_overtake_it(play):
    def script(scenario, step):
        if step == 20:
            scenario.ask("large", text(980))
        if step < 500 and step % 3 == 1 and "large" not in scenario.last:
            scenario.ask(step, text(30, step), 30)

    assert play(script, slots=1000).waited("large") < 60


@pytest.mark.parametrize(("pool", "again"), [({}, 1), ({"states": 12}, 65), ({"window": 9, "window_slots": 900}, 1)])
def test_a_prompt_that_four_requests_bring_at_once_is_prefilled_once(play, pool, again):
    def script(scenario, step):
        for number in range(4 if step == 1 else 0):
            scenario.ask(number, text(3000))

    runner = play(script, slots=16_000, **pool).engine.runner
    assert 3000 < runner.trunk_tokens <= len(SHORT) + 1 + 3000 + 3 * again


@pytest.mark.parametrize("slots", [700, 9000])
@pytest.mark.parametrize("pool", [{}, {"states": 12}, {"window": 9, "window_slots": 600}])
def test_requests_admitted_while_the_device_runs_get_the_right_answers(start_ledger, monkeypatch, pool, slots):
    admit_early = Scheduler.admit_early
    admitted = []

    def with_a_new_request(scheduler, in_flight):
        """It takes in the script's requests however quick the step is."""
        while loops and loops[0].listen(0):
            pass
        sequences = admit_early(scheduler, in_flight)
        admitted.extend(sequences)
        return sequences

    def script(scenario, step):
        if step < 150 and step % 3 == 1:
            scenario.ask(step, text(150) + text(step % 40, step), 20, n=1 + step % 2)

    def remembering(worker, loop, *arguments):
        start_worker(worker, loop, *arguments)
        loops.append(loop)

    loops = []
    start_worker = Worker.__init__
    monkeypatch.setattr(Worker, "__init__", remembering)
    monkeypatch.setattr(LedgerRunner, "overlaps", True)
    monkeypatch.setattr(Scheduler, "admit_early", with_a_new_request)
    Scenario(start_ledger, "auto", script, pool={"slots": slots, **pool})
    assert admitted


@pytest.mark.parametrize("mode", ["off", "auto"])
def test_logits_that_are_not_numbers_fail_their_request_alone(start_ledger, monkeypatch, mode):
    engine = start_ledger({"slots": 1000})
    logits = LedgerRunner.logits

    def with_nan(runner, batch):
        result = logits(runner, batch)
        result[batch.positions[batch.outputs] >= 105, 7] = float("nan")
        return result

    monkeypatch.setattr(LedgerRunner, "logits", with_nan)
    bad = Pending(engine, text(100), params(mode))
    good = Pending(engine, SHORT, params(mode))
    assert "NaN" in bad.choices().message and good.choices()[0].ids == expected_answer(SHORT, 40)
