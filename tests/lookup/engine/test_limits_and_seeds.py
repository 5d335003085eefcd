"""Where an answer's length and randomness come from."""

import pytest

from lookup import RequestError
from tests.support.answers import MODES, REPETITIVE, Pending, answer, params
from tests.support.batches import random_tokens


def sampled(engine, mode="off", **fields):
    return tuple(answer(engine, REPETITIVE, mode, temperature=1.5, max_tokens=16, **fields).ids)


@pytest.mark.parametrize("mode", ["off", "auto"])
@pytest.mark.parametrize("seed", [-1, 2**32 - 1])
def test_llama_servers_default_seed_is_random(engine, mode, seed):
    assert len({sampled(engine, mode, seed=seed) for _ in range(4)}) == 4


def test_a_default_seed_gives_way_to_the_requests(engine, start_engine):
    seeded = start_engine(sampling_defaults={"seed": 0})
    assert sampled(seeded) == sampled(seeded, "auto") == sampled(engine, seed=0)
    assert sampled(seeded, seed=4) == sampled(engine, seed=4)
    assert len({sampled(seeded), sampled(seeded, seed=-1), sampled(seeded, seed=-1)}) == 3


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("fields", [{}, {"n": 2, "stop": "a", "grammar": 'start: "b"', "presence_penalty": 1}], ids=len)
def test_no_tokens_at_all_warms_the_cache(engine, mode, fields):
    prompt = random_tokens(200)
    salt = f"warming {mode} {len(fields)}"
    for choice in Pending(engine, prompt, params(mode, max_tokens=0, cache_salt=salt, **fields)).choices():
        assert (choice.ids, choice.finish_reason, choice.summary.context_full) == ([], "length", False)
    assert answer(engine, [*prompt, 5], mode, cache_salt=salt).summary.cached_tokens == 200


@pytest.mark.parametrize("mode", ["off", "auto"])
@pytest.mark.parametrize(
    ("fields", "length", "full"),
    [
        ({"max_tokens": None}, 12, True),
        ({"max_tokens": 13, "min_tokens": 12}, 12, True),
        ({"max_tokens": 12}, 12, False),
        ({"max_tokens": 5}, 5, False),
        ({"max_tokens": 99, "logit_bias": {7: 100}, "stop_token_ids": [7]}, 1, False),
    ],
)
def test_the_summary_tells_whether_the_context_cut_the_answer(engine, mode, fields, length, full):
    summary = answer(engine, [5] * 500, mode, **fields).summary
    assert (summary.completion_tokens, summary.context_full) == (length, full)


def test_the_operators_limit_caps_every_request(start_engine):
    engine = start_engine(sampling_defaults={"max_new_tokens": 6})
    for max_tokens in (None, 9, 9999):
        summary = answer(engine, REPETITIVE, max_tokens=max_tokens).summary
        assert (summary.completion_tokens, summary.context_full) == (6, False)
    with pytest.raises(RequestError, match="min_tokens is 7, but the answer is limited to 6 tokens") as refusal:
        answer(engine, REPETITIVE, min_tokens=7)
    assert refusal.value.param == "min_tokens"
