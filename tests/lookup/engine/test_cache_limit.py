"""On a CPU the prefix cache stays within a limit, spares the conversations that go on, and gives memory back."""

import mmap

import numpy as np
import pytest

from lookup.engine import builder
from lookup.kv_cache.retention import REMEMBERED_REQUESTS
from lookup.runners.base import KVCacheSpec
from lookup.runners.cpu import buffers
from lookup.runners.pages import discard_rows, mapped_rows
from tests.support.answers import NARROW, answer, answers_together, exact, params
from tests.support.batches import random_tokens
from tests.support.ledger import expected_answer

LIMIT = 500  # tokens
SPECS = [KVCacheSpec(8), KVCacheSpec(4, window_slot_bytes=4, window=32), KVCacheSpec(8, state_bytes=64)]


@pytest.fixture
def start(start_ledger, monkeypatch):
    monkeypatch.setattr(builder, "CPU_LIMIT_BYTES", 8 * LIMIT)
    return lambda spec=SPECS[0], **options: start_ledger(kv_cache_spec=spec, max_num_seqs=4, **options)


def ask(engine, prompt):
    """The next turn's prompt, and how much of this one was cached."""
    result = answer(engine, prompt, max_tokens=4)
    assert result.ids == expected_answer(prompt, 4)
    engine.kv_manager.audit()
    return prompt + result.ids + random_tokens(50, len(prompt)), result.summary.cached_tokens


@pytest.mark.parametrize("spec", SPECS)
def test_one_off_prompts_stay_within_the_limit_and_the_latest_is_spared(start, spec):
    engine = start(spec)
    pool = engine.kv_manager.pool
    for seed in range(8):
        ask(engine, random_tokens(200, seed))
        assert not pool.excess_bytes()
    assert pool.only_cached > 203
    next_turn, _ = ask(engine, random_tokens(900, 20))
    assert pool.only_cached == 903
    assert ask(engine, next_turn)[1] == 903


def test_with_a_size_of_its_own_the_cache_may_fill_the_pool(start):
    engine = start(kv_cache_gib=0.001)
    for seed in range(8):
        ask(engine, random_tokens(200, seed))
    assert engine.kv_manager.pool.only_cached > 3 * LIMIT


@pytest.mark.parametrize("spec", SPECS)
def test_conversations_that_take_turns_hit_from_their_third_turn(start, spec):
    engine = start(spec)
    prompts = [random_tokens(600, seed) for seed in range(3)]
    for turn in range(4):
        for number, prompt in enumerate(prompts):
            prompts[number], cached = ask(engine, prompt)
            assert turn < 2 or cached == len(prompt) - 51
        ask(engine, random_tokens(300, 10 + turn))


def test_a_long_first_turn_outlives_a_side_request(start):
    engine = start()
    next_turn, _ = ask(engine, random_tokens(2100))
    ask(engine, random_tokens(100, 1))
    assert ask(engine, next_turn)[1] == 2103


def test_an_abandoned_conversation_is_evicted_in_the_end(start):
    engine = start()
    ask(engine, ask(engine, random_tokens(900))[0])
    for seed in range(1, REMEMBERED_REQUESTS + 1):
        assert engine.kv_manager.pool.only_cached > 900
        ask(engine, random_tokens(10, seed))
    assert engine.kv_manager.pool.only_cached <= LIMIT


def test_only_pages_without_a_used_row_are_discarded():
    rows = mapped_rows(16, mmap.PAGESIZE // 2)
    rows[:] = 1
    discard_rows(rows[1:], np.array([0, 1, 1, 1, 0, 1, 1, 1, 1], bool))
    assert np.flatnonzero(~rows.all(axis=1)).tolist() == [2, 3, 6, 7, 8, 9]


@pytest.mark.parametrize(
    ("model", "runner", "drafts"), [("llama", "cpu", True), ("qwen3.5", "cpu", False), ("llama", "transformers", False)]
)
def test_giving_pages_back_changes_no_answer(start_engine, tiny, monkeypatch, model, runner, drafts):
    monkeypatch.setattr(buffers, "_HUGE_PAGE", mmap.PAGESIZE)
    monkeypatch.setattr(builder, "CPU_LIMIT_BYTES", 1)
    options = {"runner": runner, "threads": 1, "dtype": "float32", "draft_model": tiny() if drafts else None}
    limited = start_engine(model, **options)
    roomy = start_engine(model, kv_cache_gib=0.01, **options)
    requests = [
        (random_tokens(300, seed), params("auto", logit_bias=NARROW, logprobs=2, max_tokens=4 + 5 * seed))
        for seed in range(4)
    ]
    view = exact if runner == "cpu" else lambda result: result.ids
    expected = [view(each) for each in answers_together(roomy, requests)]
    for _ in range(2):
        assert [view(each) for each in answers_together(limited, requests)] == expected

    def written_bytes(engine):
        if runner == "cpu":
            arrays = [pool.pages[:16] for pool in engine.runner.forward.layers.attention.pools]
        else:
            arrays = [rows[:2048] for rows in engine.runner._host_rows]
        return sum(np.count_nonzero(array) for array in arrays)

    assert 0 < written_bytes(limited) < 0.75 * written_bytes(roomy)
