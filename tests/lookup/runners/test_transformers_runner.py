import pytest
import torch

from tests.support.answers import MODES, REPETITIVE, answer, answers_together, params
from tests.support.batches import Driver, open_runner, random_tokens
from tests.support.models import reference_logits, reference_model

CLOSE = {"atol": 2e-4, "rtol": 1e-4}
POOLED = ["gpt2", "gemma2", "bloom", "mistral"]


def greedy_reference(folder, prompt, count):
    reference = reference_model(folder)
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(reference_logits(reference, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize("name", POOLED)
def test_a_ragged_batch_with_rollback_and_a_shared_prefix_matches_reference_forward_passes(tiny, name):
    driver = Driver(open_runner(tiny(name), "transformers"))
    reference = reference_model(tiny(name))
    long = random_tokens(40)
    short = random_tokens(5, seed=1)
    fresh = random_tokens(20, seed=2)
    _, long_slots = driver.feed(long, 16)
    _, short_slots = driver.feed(short, 16)
    [(_, draft_slots)] = driver.step((long_slots, [50, 51, 52, 53]))
    cases = [
        ([*long, 50, 51], long_slots + draft_slots[:2], [60, 61, 62]),  # after rolling back two nodes
        ([], [], fresh),
        (short, short_slots, [70]),
        (long[:25], long_slots[:25], [80, 81]),  # sharing a prefix with the first
    ]
    results = driver.step(*((slots, new) for _, slots, new in cases))
    for (context, _, new), (logits, _) in zip(cases, results, strict=True):
        torch.testing.assert_close(logits, reference_logits(reference, context + new)[-len(new) :], **CLOSE)


def test_decoding_requests_share_one_forward_pass(tiny):
    runner = open_runner(tiny("gpt2"), "transformers")
    driver = Driver(runner)
    passes = []
    contexts = [driver.feed(random_tokens(length), 16)[1] for length in (3, 9, 30)]
    runner._model.module.register_forward_hook(lambda *_: passes.append(1))
    driver.step(*zip(contexts, ([5], [6, 7, 8], [9]), strict=True))
    assert len(passes) == 1


@pytest.mark.parametrize("mode", MODES)
def test_gpt2_generates_as_transformers_does_in_a_batch_and_from_the_prefix_cache(start_engine, tiny, mode):
    engine = start_engine("gpt2")
    prompts = [REPETITIVE, random_tokens(150), [7]]
    assert engine.status().runner == "transformers"
    expected = [greedy_reference(tiny("gpt2"), prompt, 40) for prompt in prompts]
    answers = answers_together(engine, [(prompt, params(mode)) for prompt in prompts])
    assert [each.ids for each in answers] == expected
    if mode == "classic":
        summaries = [each.summary for each in answers]
        assert 0 < sum(s.accepted_tokens for s in summaries) < sum(s.draft_tokens for s in summaries)
    again = answer(engine, prompts[1], mode)
    assert again.ids == expected[1] and again.summary.cached_tokens == 149
