"""Whole requests on a tiny model of each family, through the cpu runner."""

import pytest
import torch

from lookup.runners import memory
from lookup.runners.base import PoolSize
from tests.support.answers import NARROW, Pending, answer, answers_together, exact, params
from tests.support.batches import random_tokens
from tests.support.models import HYBRID, MODERN, reference_logits, reference_model

SYSTEM = random_tokens(130)  # more than a step takes
SETTINGS = {"logit_bias": NARROW, "logprobs": 2, "max_tokens": 50, "temperature": 1.0, "seed": 2}


def cramped(kv_cache_spec, size, options):
    return PoolSize(kv_cache_spec, 280, 200 * bool(kv_cache_spec.window), 10 * bool(kv_cache_spec.state_bytes))


@pytest.mark.parametrize("name", ["mistral", "qwen3", *MODERN, *HYBRID, "granite4", "nemotron-h-moe", "lfm3"])
def test_drafts_batches_preemption_choices_and_the_cache_change_no_bit(tiny, start_engine, monkeypatch, name):
    monkeypatch.setattr(memory, "divide_pool", cramped)
    steps = []
    engine = start_engine(name, on_step=steps.append, runner="cpu", max_model_len=280)

    def alone(prompt):
        return answer(engine, prompt, cache_salt=str(len(steps)), **SETTINGS)

    prompts = [SYSTEM + random_tokens(10, seed) for seed in range(1, 7)]
    modes = "auto", "classic", "auto", "off", "off", "off"  # The slow three alone overfill the pool.
    together = answers_together(engine, [(p, params(m, **SETTINGS)) for p, m in zip(prompts, modes, strict=True)])
    assert sum(step.preemptions for step in steps) > 0 and together[-1].summary.cached_tokens >= len(SYSTEM) - 64
    assert all(0 < each.summary.accepted_tokens < each.summary.draft_tokens for each in together[:2])
    assert together[2].summary.accepted_tokens > 0

    turn = prompts[-1] + together[-1].ids + [7, 8]
    choices = Pending(engine, turn, params("auto", n=2, **SETTINGS)).choices()
    assert choices[0].summary.cached_tokens > len(prompts[-1]) and choices[1].summary.cached_tokens == len(turn) - 1
    assert [exact(each) for each in (*together, choices[0])] == [exact(alone(prompt)) for prompt in (*prompts, turn)]

    expected = reference_logits(reference_model(tiny(name)), turn + choices[1].ids)[len(turn) - 1 : -1].log_softmax(-1)
    found = torch.tensor([token.logprob for token in choices[1].tokens])
    torch.testing.assert_close(found, expected[range(len(found)), choices[1].ids], atol=2e-3, rtol=0)
    status = engine.status()
    assert status.kv_slots_used == status.window_slots_used == status.states_used == 0
