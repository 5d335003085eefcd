"""Each family that sees, on the cpu runner, against transformers."""

import functools
import re

import pytest
import torch

from tests.support.answers import MODES, NARROW, answer, answers_together, exact, params
from tests.support.folders import change_tensors
from tests.support.vision import VISION_FAMILIES, picture_bytes, reference_tokens, save_tiny_vision

COUNT = 12


def conversation(*parts):
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part} for part in parts
    ]
    return [{"role": "user", "content": content}]


ONE = conversation(picture_bytes(1), "What is this?")
OTHER = conversation(picture_bytes(2), "What is this?")
TWO = conversation("Compare", picture_bytes(1), "with", picture_bytes(3, (24, 44)), "and say how they differ.")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda family: save_tiny_vision(tmp_path_factory.mktemp("vision"), family))


def preempt_at(engine, monkeypatch, *positions):
    """Preempt the running sequence once it has computed each of these many tokens. Returns those still to come."""
    schedule, left = engine.scheduler.schedule, list(positions)

    def preempting(stats):
        running = engine.kv_manager.running
        if left and running and running[0].computed >= left[0]:
            left.pop(0)
            engine.scheduler.admission.preempt(stats)
        return schedule(stats)

    monkeypatch.setattr(engine.scheduler, "schedule", preempting)
    return left


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_transformers_greedy_tokens_and_the_same_bits_however_they_are_computed(
    start_engine, folder, monkeypatch, family
):
    steps = []
    engine = start_engine(folder(family), on_step=steps.append, runner="cpu")
    ask = functools.partial(answer, engine, max_tokens=COUNT, logprobs=2)
    prompts = [engine.render(messages) for messages in (ONE, OTHER, TWO)]
    plain = [ask(prompt) for prompt in prompts]
    for messages, prompt, result in zip((ONE, OTHER, TWO), prompts, plain, strict=True):
        assert (prompt, result.ids) == reference_tokens(folder(family), messages, COUNT)
    assert prompts[0] == prompts[1] and exact(plain[0]) != exact(plain[1])
    assert plain[1].summary.cached_tokens <= prompts[1].images[0].places[0]

    follow_up = [*ONE, {"role": "assistant", "content": "A picture."}, {"role": "user", "content": "Of what?"}]
    assert ask(engine.render(follow_up)).ids == reference_tokens(folder(family), follow_up, COUNT)[1]

    # From the cache, in one batch, and with drafts: first with what the context gives, and then with the history.
    requests = [(prompt, params(mode, max_tokens=COUNT, logprobs=2)) for mode in MODES for prompt in prompts]
    together = answers_together(engine, requests)
    assert [exact(each) for each in together] == [exact(each) for each in plain] * len(MODES)
    drafted = ask(prompts[2], "auto")
    assert exact(drafted) == exact(plain[2]) and drafted.summary.accepted_tokens and drafted.summary.cached_tokens
    assert sum(len(step.image_seconds) for step in steps) == 3

    # With no cache, in chunks that are smaller than a picture, and preempted after a picture and in the answer.
    engine.scheduler.token_budget = 7
    left = preempt_at(engine, monkeypatch, prompts[2].images[0].places[-1], len(prompts[2]) + 3)
    assert exact(ask(prompts[2], "auto", cache_prompt=False)) == exact(plain[2]) and not left


def with_mtp_head(tensors):
    """A copy of the layer with full attention."""
    layers = [found[1] for name in tensors if (found := re.fullmatch(r"(.*\.layers\.\d+\.)self_attn\.q_norm.*", name))]
    head = {
        name.replace(layers[0], "mtp.layers.0."): each.clone()
        for name, each in tensors.items()
        if name.startswith(layers[0])
    }
    hidden = len(head["mtp.layers.0.input_layernorm.weight"])
    head |= {f"mtp.{n}.weight": torch.zeros(hidden) for n in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    return tensors | head | {"mtp.fc.weight": torch.eye(hidden).repeat(1, 2)}


def test_a_trained_drafter_runs_after_pictures_and_changes_no_bit(start_engine, tmp_path, monkeypatch):
    change_tensors(save_tiny_vision(tmp_path, "qwen3.5", settings={"mtp_num_hidden_layers": 1}), with_mtp_head)
    steps = []
    engine = start_engine(tmp_path, on_step=steps.append)
    monkeypatch.setattr(engine.drafting.rounds, "gain_per_exposure", lambda stage: 50.0)
    for messages in (ONE, OTHER, TWO):
        ask = functools.partial(answer, engine, engine.render(messages), logprobs=1, logit_bias=NARROW)
        assert exact(ask("drafter")) == exact(ask("off"))
    assert any(step.drafter_passes for step in steps) and not engine.drafting.rounds.failed


def test_language_model_only_serves_text_alone(start_engine, folder):
    engine = start_engine(folder("smolvlm"), language_model_only=True)
    assert not engine.status().sees_images and engine.runner.image_levels == 0
