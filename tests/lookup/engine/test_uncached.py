"""With `cache_prompt=False`, a request takes nothing from the prefix cache, and leaves nothing behind."""

import pytest

from lookup.spec_decode.proposers.lookup import LookupProposer
from tests.support.answers import MODES, Pending, answer, answers_together, params
from tests.support.batches import random_tokens
from tests.support.ledger import expected_answer

PROMPT = random_tokens(300)
POOLS = [{"slots": 4000}, {"slots": 4000, "window": 20, "window_slots": 2000, "states": 20}]


@pytest.mark.parametrize("pool", POOLS, ids=str)
@pytest.mark.parametrize("mode", ["off", "auto"])
def test_only_its_own_choices_share_its_prompt(start_ledger, pool, mode):
    steps = []
    engine = start_ledger(pool, on_step=steps.append)
    choices = Pending(engine, PROMPT, params(mode, n=3, max_tokens=150, cache_prompt=False)).choices()
    assert [each.summary.cached_tokens for each in choices] == [0, 299, 299]
    assert all(each.ids == expected_answer(PROMPT, 150) for each in choices)
    slots = engine.kv_manager.pool
    assert [each.only_cached for each in (slots, *slots.attached)] == [0] * (1 + len(slots.attached))
    assert not any(step.prefix_queries for step in steps)

    assert answer(engine, PROMPT, mode).summary.cached_tokens == 0
    assert answer(engine, PROMPT, mode, cache_prompt=False).summary.cached_tokens == 0
    assert answer(engine, PROMPT, mode).summary.cached_tokens > 200


@pytest.mark.parametrize("order", [(False, True), (True, False), (False, False)], ids=str)
def test_an_in_flight_prefix_is_not_shared(start_ledger, order):
    second = []

    def submit_after_the_first_chunk(step):
        if not second:
            second.append(Pending(engine, PROMPT, params(cache_prompt=order[1])))

    engine = start_ledger(POOLS[0], on_step=submit_after_the_first_chunk)
    assert answer(engine, PROMPT, cache_prompt=order[0]).summary.cached_tokens == 0
    assert second[0].choices()[0].summary.cached_tokens == 0


def test_it_survives_preemption_and_leaves_nothing_then(start_ledger):
    steps = []
    engine = start_ledger({"slots": 330, "window": 30, "window_slots": 120, "states": 9}, on_step=steps.append)
    prompts = [random_tokens(40, seed) for seed in range(6)]
    requests = [(p, params(MODES[i % 3], max_tokens=120, cache_prompt=False)) for i, p in enumerate(prompts)]
    assert [each.ids for each in answers_together(engine, requests)] == [expected_answer(p, 120) for p in prompts]
    assert sum(step.preemptions for step in steps) > 0
    assert engine.kv_manager.pool.only_cached == 0


@pytest.mark.parametrize("source", ["history", "recycled"])
def test_no_later_request_drafts_from_its_answer_or_its_logits(start_engine, source):
    engine = start_engine()
    if source == "recycled":
        engine.speculator.proposer(LookupProposer).history.add = lambda tenant, answer: None

    def sources(**fields):
        """No token repeats, so the answer can't be drafted from itself."""
        result = answer(engine, [20, 30, 40], "auto", max_tokens=12, repetition_penalty=100, **fields)
        return {token.source for token in result.tokens}

    assert sources(cache_prompt=False) == sources(cache_prompt=False) == sources() == {None}
    assert source in sources()
