"""Recurrent states: their pool, and the snapshots that stand in for a prefix cache."""

from importlib.metadata import distribution

import pytest

from lookup import EngineError, LoadError
from lookup.engine import worker
from lookup.runners.base import KVCacheSpec
from lookup.spec_decode.proposers.bigram_table import LEAD_IN
from lookup.spec_decode.proposers.recycling import RecyclingProposer
from tests.support.answers import MODES, Pending, answer, answers_together, params
from tests.support.batches import random_tokens
from tests.support.ledger import expected_answer
from tests.support.servers import wait_until

ROOMY = {"slots": 16384, "states": 40}
MEBIBYTE_STATES = KVCacheSpec(slot_bytes=2**10, state_bytes=2**20)


def ask(engine, prompt, mode="off", **fields):
    result = answer(engine, prompt, mode, **fields)
    assert result.ids == expected_answer(prompt, len(result.ids))
    return result


def cached(engine, prompt, mode="off", **fields):
    return ask(engine, prompt, mode, **fields).summary.cached_tokens


def shared_length(one, other):
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


@pytest.fixture(params=["qwen3_5_think", "qwen3_5_nothink"])
def qwen(request, start_ledger):
    template = distribution("trl").locate_file(f"trl/chat_templates/{request.param}.jinja").read_text()
    return start_ledger(ROOMY, chat_template=template)


@pytest.mark.parametrize("mode", MODES)
def test_a_next_turn_computes_little_more_than_what_the_template_rewrote(qwen, mode):
    messages = [{"role": "system", "content": "Be brief. " * 30}]
    before = []
    for turn in range(4):
        messages.append({"role": "user", "content": f"Question {turn}? " * 9})
        prompt = qwen.render(messages)
        result = ask(qwen, prompt, mode, max_tokens=150)
        assert 0 <= shared_length(before, prompt) - result.summary.cached_tokens <= 64
        assert not turn or 300 < shared_length(before, prompt) < len(before) - 150
        messages.append({"role": "assistant", "reasoning_content": "Let me see.", "content": f"Answer {turn}."})
        before = prompt + result.ids


@pytest.mark.parametrize("together", [False, True])
def test_the_third_request_with_a_long_system_prompt_starts_near_its_end(qwen, together):
    system = {"role": "system", "content": "Be brief. " * 300}
    questions = ("What is a tree? ", "What is a graph? ", "Name a prime. ")
    prompts = [qwen.render([system, {"role": "user", "content": question * 20}]) for question in questions]
    if together:
        third = answers_together(qwen, [(prompt, params()) for prompt in prompts])[2]
    else:
        third = [ask(qwen, prompt) for prompt in prompts][2]
    assert 0 <= shared_length(prompts[0], prompts[2]) - third.summary.cached_tokens <= 64


@pytest.mark.parametrize("mode", ["off", "auto"])
def test_an_edit_in_a_prompt_or_an_answer_computes_at_most_2048_earlier_tokens(start_ledger, mode):
    engine = start_ledger(ROOMY)
    prompt = random_tokens(4500)
    whole = prompt + ask(engine, prompt, mode, max_tokens=2300).ids
    for edit in (6600, 6500, 4400, 4096, 4095, 2100):
        assert 0 <= edit - cached(engine, [*whole[:edit], 0, 0], max_tokens=1) <= 2048


@pytest.mark.parametrize("mode", MODES)
def test_a_turn_goes_on_from_the_end_of_the_answer_within_its_salt_and_is_counted(start_ledger, mode):
    steps = []
    prompt = random_tokens(100)
    engine = start_ledger(ROOMY, on_step=steps.append)
    turn = [*prompt, *ask(engine, prompt, mode, max_tokens=300).ids, 0, 0]
    assert cached(engine, turn, mode, cache_salt="other") == 0
    found = cached(engine, turn, mode)
    assert 400 - 64 <= found < 400 and sum(step.prefix_hits for step in steps) == found


@pytest.mark.parametrize("mode", MODES)
def test_an_answer_that_comes_back_changed_is_computed_again_only_from_near_the_change(start_ledger, mode):
    engine = start_ledger(ROOMY)
    prompt = random_tokens(100)
    for seed in range(12):  # The pool is full of older conversations.
        ask(engine, random_tokens(100, seed + 1), max_tokens=130)
    whole = prompt + ask(engine, prompt, mode, max_tokens=400).ids
    for change in range(499, 90, -17):
        assert 0 <= change - cached(engine, [*whole[:change], 0, 0], max_tokens=1) <= 64


def test_a_long_answer_leaves_a_bounded_number_of_checkpoints_and_keeps_other_conversations(start_ledger):
    engine = start_ledger({"slots": 4000, "states": 16})
    prompt = random_tokens(100)
    turn = [*prompt, *ask(engine, prompt).ids, 0]
    ask(engine, random_tokens(100, 1), "auto", max_tokens=1500)
    assert engine.status().state_snapshots == 2 + 2 + 16 // 4
    assert cached(engine, turn) == 139


@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_choices_fork_from_one_prefill(start_ledger, mode, prefix_cache):
    engine = start_ledger(ROOMY, prefix_cache=prefix_cache)
    prompt = random_tokens(300)
    choices = Pending(engine, prompt, params(mode, n=5)).choices()
    assert [each.summary.cached_tokens for each in choices] == [0, *[299] * 4]
    assert all(each.ids == expected_answer(prompt, 40) for each in choices)
    assert prefix_cache or engine.status().state_snapshots == 0


@pytest.mark.parametrize("mode", ["classic", "auto"])
def test_an_accepted_draft_is_never_computed_a_second_time(start_ledger, mode):
    engine = start_ledger(ROOMY)
    summary = ask(engine, random_tokens(200), mode, max_tokens=200).summary
    assert summary.accepted_tokens > 40 and engine.runner.trunk_tokens == 200 + summary.decode_steps


def test_one_state_serves_requests_in_turn_and_still_carries_a_conversation(start_ledger):
    engine = start_ledger({"slots": 2000, "states": 1})
    prompts = [random_tokens(150, seed) for seed in range(3)]
    results = answers_together(engine, [(prompt, params("auto")) for prompt in prompts])
    assert [each.ids for each in results] == [expected_answer(prompt, 40) for prompt in prompts]
    assert cached(engine, [*prompts[2], *results[2].ids, 0]) > 150


@pytest.mark.parametrize("mode", MODES)
def test_a_failed_step_leaves_no_half_advanced_state_and_keeps_the_snapshots(start_ledger, monkeypatch, mode):
    engine = start_ledger(ROOMY)
    prompt = random_tokens(200)
    runner = engine.runner
    compute = engine.runner.logits

    def fails_after_writing(batch):
        logits = compute(batch)
        if batch.positions[0] > 210:
            raise RuntimeError("out of memory")
        return logits

    with monkeypatch.context() as patch, pytest.raises(EngineError, match="out of memory"):
        patch.setattr(runner, "logits", fails_after_writing)
        ask(engine, prompt, mode)
    assert engine.status().states_used == 0
    assert cached(engine, prompt + expected_answer(prompt, 39), mode) == 200 - 32


@pytest.mark.parametrize("pool", [ROOMY, {"slots": 200, "states": 1, "window": 9, "window_slots": 40}])
def test_the_bigram_table_reads_each_token_after_the_lead_in_and_harms_no_snapshot(start_ledger, monkeypatch, pool):
    engine = start_ledger(pool)
    prompt = random_tokens(100)
    monkeypatch.setattr(worker, "QUIET_SECONDS", 0)
    turn = prompt + ask(engine, prompt).ids
    wait_until(lambda: engine.status().base_table_filled == 1)
    firsts = engine.speculator.proposer(RecyclingProposer).bigrams["tokens"][:, 0].tolist()
    assert firsts == [expected_answer([*engine.encode(LEAD_IN), token], 1)[0] for token in range(len(firsts))]
    assert cached(engine, turn) == (139 if pool is ROOMY else 0)


def test_the_default_context_shrinks_to_leave_room_for_states(start_ledger, caplog):
    status = start_ledger(kv_cache_spec=MEBIBYTE_STATES, kv_cache_gib=12 / 1024).status()
    assert (status.states, status.max_model_len, status.kv_bytes) == (4, 8192, 12 * 2**20)
    assert "raise --kv-cache-gib" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"kv_cache_gib": 2**-10},
            "no room for one recurrent state and 2 tokens. Raise --kv-cache-gib to at least 0.01",
        ),
        ({"kv_cache_gib": 0.01, "max_model_len": 16000}, "one recurrent state, fewer.*--kv-cache-gib to 0.02"),
    ],
)
def test_a_pool_without_room_for_a_state_and_the_context_is_refused(start_ledger, options, message):
    with pytest.raises(LoadError, match=message):
        start_ledger(kv_cache_spec=MEBIBYTE_STATES, **options)
