"""On the cpu runner, nothing about how a request is computed changes a bit of its answer."""

import functools

import numpy as np
import pytest
import torch

from lookup import Speculation
from lookup.engine.drafting import Drafting
from lookup.spec_decode.draft import Draft
from tests.support.answers import MODES, NARROW, REPETITIVE, Pending, answer, answers_together, exact, params
from tests.support.batches import random_tokens
from tests.support.models import VOCAB_SIZE

PROMPT = random_tokens(170) + REPETITIVE
SETTINGS = [
    {"logit_bias": NARROW},
    {"logit_bias": NARROW, "temperature": 0.8, "seed": 7},
    {"logit_bias": NARROW, "temperature": 1.2, "top_p": 0.8, "top_k": 20, "min_p": 0.02, "seed": -2},
    {"logit_bias": NARROW, "repetition_penalty": 1.3, "frequency_penalty": 0.1, "presence_penalty": 0.5},
    {"logit_bias": NARROW, "stop_token_ids": [11, 12], "min_tokens": 25, "temperature": 0.5, "seed": 1},
    {"logit_bias": NARROW, "repetition_penalty": 1.5, "frequency_penalty": 0.8, "repeat_last_n": 3},
    {"logit_bias": NARROW, "frequency_penalty": 0.4, "repeat_last_n": 24, "temperature": 0.5, "seed": 3},
]


def slots_gib(count):
    return count * 2 * 2 * 2 * 32 * 4 / 2**30  # at least `count` slots of the tiny model


def record_logits(engine, seen):
    """From now on, every row of logits that this engine computes goes into `seen`, under the tokens that lead to it."""
    runner = engine.runner
    token_in = {}
    compute = runner.logits

    def recording(batch):
        logits = compute(batch)
        paths = []
        token_in.update(zip(batch.slots.tolist(), batch.tokens.tolist(), strict=True))
        for segment in batch.segments:
            context = tuple(token_in[slot] for slot in segment.context.tolist())
            for node in range(segment.start, segment.stop):
                above = context if batch.parents[node] < 0 else paths[segment.start + batch.parents[node]]
                paths.append((*above, int(batch.tokens[node])))
        for node, row in zip(batch.outputs, logits, strict=True):
            seen.setdefault(paths[node], []).append(row.clone())
        return logits

    runner.logits = recording
    return engine


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
def test_logits_are_bit_identical_with_drafts_in_a_batch_chunked_and_cached(start_engine, kv_cache_dtype):
    start_engine = functools.partial(start_engine, kv_cache_dtype=kv_cache_dtype)
    seen = {}
    whole = record_logits(start_engine(max_num_seqs=512), seen)  # Its budget takes the whole prompt.
    engine, shared = (record_logits(start_engine(), seen) for _ in range(2))
    ids = answer(whole, PROMPT, logit_bias=NARROW).ids
    request = (PROMPT, params("classic", logit_bias=NARROW))
    assert answer(engine, PROMPT, "classic", logit_bias=NARROW).summary.accepted_tokens > 0
    assert answer(engine, PROMPT, "auto", logit_bias=NARROW).summary.cached_tokens == len(PROMPT) - 1
    answers_together(shared, [(REPETITIVE, params("classic")), request, (random_tokens(300, 5), params())])

    for length in range(len(ids)):
        first, *others = seen[(*PROMPT, *ids[:length])]
        assert len(others) >= 3 and all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("settings", SETTINGS)
def test_every_speculation_mode_gives_the_same_tokens_and_logprobs(engine, settings):
    plain = answer(engine, PROMPT, logprobs=3, **settings)
    assert plain.summary.draft_tokens == 0
    for prediction in (None, plain.text):
        automatic = answer(engine, PROMPT, "auto", logprobs=3, prediction=prediction, **settings)
        assert exact(automatic) == exact(plain) and automatic.summary.accepted_tokens > 0
    accepted = 0
    for tuning in ({}, {"match": "latest", "max_ngram_size": 1, "num_pred_tokens": 3}, {"num_pred_tokens": 64}):
        drafted = answer(engine, PROMPT, speculation=Speculation(mode="classic", **tuning), logprobs=3, **settings)
        assert exact(drafted) == exact(plain)
        accepted += drafted.summary.accepted_tokens
    assert accepted > 0


@pytest.mark.parametrize("settings", SETTINGS)
def test_a_branching_draft_gives_the_same_answer(start_engine, monkeypatch, settings):
    engine = start_engine()
    plain = answer(engine, PROMPT, logprobs=3, **settings)

    def decoys_then_truth(drafting, scheduled, room):
        for index, sequence in enumerate(scheduled.sequences):
            if sequence.decoding and (truth := plain.ids[sequence.generated : -1][:4]):
                tokens = [token for right in truth for token in ((right + 1) % VOCAB_SIZE, right)]
                depths = np.arange(len(tokens), dtype=np.int32) // 2 + 1
                draft = Draft(np.array(tokens), parents=2 * depths - 3, depths=depths, sources=np.zeros_like(depths))
                scheduled.set_draft(index, draft)

    monkeypatch.setattr(Drafting, "draft", decoys_then_truth)
    drafted = answer(engine, PROMPT, "classic", logprobs=3, **settings)
    assert exact(drafted) == exact(plain)
    assert drafted.summary.accepted_tokens * 2 == drafted.summary.draft_tokens > 0


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("prefix_cache", [True, False])
def test_preempted_requests_give_the_answers_that_they_give_alone(engine, start_engine, mode, prefix_cache):
    steps = []
    small = start_engine(on_step=steps.append, kv_cache_gib=slots_gib(130), prefix_cache=prefix_cache)
    endless = [settings for settings in SETTINGS if "stop_token_ids" not in settings]
    cases = [(random_tokens(20, seed), {"max_tokens": 90, **endless[seed % len(endless)]}) for seed in range(8)]
    together = answers_together(small, [(prompt, params(mode, **settings)) for prompt, settings in cases])
    assert sum(step.preemptions for step in steps) > 0
    assert [exact(each) for each in together] == [exact(answer(engine, p, **settings)) for p, settings in cases]
    assert small.status().kv_slots_used == 0


@pytest.mark.parametrize("mode", MODES)
def test_choices_differ_repeat_with_the_seed_and_share_one_prefill(engine, start_engine, mode):
    def choices(engine, mode):
        return Pending(engine, PROMPT, params(mode, n=3, temperature=1, seed=5)).choices()

    results = choices(start_engine(prefix_cache=False), mode)
    assert [each.ids for each in results] == [each.ids for each in choices(engine, "off")]
    assert len({tuple(each.ids) for each in results}) == 3
    assert [each.summary.cached_tokens for each in results] == [0, len(PROMPT) - 1, len(PROMPT) - 1]
