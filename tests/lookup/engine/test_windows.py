"""Sliding-window layers keep their window, and the rest only as cache."""

import pytest

from lookup import LoadError
from lookup.runners.base import KVCacheSpec
from tests.support.answers import MODES, Pending, answer, exact, params
from tests.support.batches import random_tokens
from tests.support.ledger import expected_answer
from tests.support.models import save_tiny_model

WINDOW = 128
FIVE_TO_ONE = KVCacheSpec(slot_bytes=2**10, window_slot_bytes=5 * 2**10, window=WINDOW)
CONTEXT = 16 * WINDOW
FULL_GIB = CONTEXT * 6 * 2**10 / 2**30


def cached(engine, prompt, mode="off", **fields):
    result = answer(engine, prompt, mode, **fields)
    assert result.ids == expected_answer(prompt, len(result.ids))
    return result.summary.cached_tokens


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("max_model_len", [None, CONTEXT])
def test_three_tenths_of_the_bytes_serve_sixteen_windows(start_ledger, mode, max_model_len):
    engine = start_ledger(kv_cache_spec=FIVE_TO_ONE, kv_cache_gib=0.3 * FULL_GIB, max_model_len=max_model_len)
    prompt = random_tokens(CONTEXT - 200)
    assert answer(engine, prompt, mode, max_tokens=200).ids == expected_answer(prompt, 200)
    assert engine.status().kv_bytes <= 0.3 * FULL_GIB * 2**30
    assert cached(engine, prompt + expected_answer(prompt, 190), mode) == CONTEXT - 11


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("share", [0.5, 1])
def test_a_turn_that_diverges_two_windows_back_computes_nothing_again(start_ledger, mode, share):
    engine = start_ledger(kv_cache_spec=FIVE_TO_ONE, kv_cache_gib=share * FULL_GIB, max_model_len=CONTEXT)
    prompt = random_tokens(CONTEXT - 40)
    fork = CONTEXT - 2 * WINDOW
    cached(engine, prompt, mode)
    assert cached(engine, [*prompt[:fork], 1, 1], mode) == fork


def test_the_middle_of_a_long_prompt_is_evicted_before_the_ends_of_other_conversations(start_ledger):
    engine = start_ledger({"slots": 9000, "window": WINDOW, "window_slots": 6 * WINDOW})
    turn = random_tokens(700)
    cached(engine, turn)
    cached(engine, random_tokens(5000, seed=1))
    assert cached(engine, [*turn[:-10], 1, 1]) == 690


def test_a_prefix_whose_window_is_gone_is_computed_again_once(start_ledger):
    engine = start_ledger({"slots": 9000, "window": WINDOW, "window_slots": 8 * WINDOW})
    system = random_tokens(500)
    assert [cached(engine, [*system, n, *random_tokens(1500, n)]) for n in (1, 2, 3)] == [0, 0, 500]
    assert cached(engine, [*system, 4], cache_salt="other") == 0


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_choices_share_a_prompt_that_is_longer_than_the_window(start_ledger, prefix_cache):
    engine = start_ledger({"slots": 2000, "window": WINDOW, "window_slots": 4 * WINDOW}, prefix_cache=prefix_cache)
    choices = Pending(engine, random_tokens(900), params("auto", n=3)).choices()
    assert [each.summary.cached_tokens for each in choices] == [0, 899, 899]


def test_a_pool_of_exactly_one_window_serves_any_length(start_ledger):
    engine = start_ledger({"slots": 500, "window": 16, "window_slots": 16})
    prompt = random_tokens(100)
    assert answer(engine, prompt, "auto").ids == expected_answer(prompt, 40)


def test_the_refusal_of_a_context_names_a_size_that_serves_it(start_ledger):
    with pytest.raises(LoadError, match=r"--max-model-len 16000. Lower that, or raise --kv-cache-gib to 0.02\."):
        start_ledger(kv_cache_spec=FIVE_TO_ONE, kv_cache_gib=0.01, max_model_len=16000)
    assert (
        start_ledger(kv_cache_spec=FIVE_TO_ONE, kv_cache_gib=0.02, max_model_len=16000).status().max_model_len == 16000
    )


def test_a_gemma_of_five_sliding_layers_to_one_gives_the_same_answers_in_three_tenths(start_engine, tmp_path):
    window = 32
    layers = ["sliding_attention"] * 5 + ["full_attention"]
    settings = {"num_hidden_layers": 6, "layer_types": layers, "sliding_window": window}
    model = save_tiny_model(tmp_path, "gemma3-text", settings=settings)
    prompt = random_tokens(16 * window - 40)
    roomy = start_engine(model, max_model_len=16 * window)
    full_gib = 16 * window * roomy.runner.slot_bytes / 2**30
    tight = start_engine(model, max_model_len=16 * window, kv_cache_gib=0.3 * full_gib)
    assert exact(answer(tight, prompt, "auto", logprobs=1)) == exact(answer(roomy, prompt, logprobs=1))

    turn = [*prompt[: -2 * window], 1, 1]
    resumed = answer(roomy, turn, "auto", logprobs=1)
    assert resumed.summary.cached_tokens == len(turn) - 2 and exact(resumed) == exact(answer(tight, turn, logprobs=1))
