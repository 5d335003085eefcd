"""Images and adapters through the engine, against transformers and PEFT."""

import pytest
import torch

from lookup import EngineOptions
from lookup.engine.engine import InternalEngine
from tests.support.adapters import adapted_reference, save_tiny_adapter
from tests.support.answers import answers_together, params
from tests.support.models import reference_logits, reference_model
from tests.support.vision import (
    VISION_FAMILIES,
    picture_bytes,
    reference_inputs,
    reference_tokens,
    reference_vision_model,
    save_tiny_vision,
)

NEAR = {"cpu": 1e-3, "cuda": 0.1}  # in a logit: fp32 under the interpreter, and fp16 on a GPU


@pytest.fixture
def serve(start, settings, monkeypatch):
    """As `start`, for a folder. Its steps are short, so that a short prompt takes several."""
    monkeypatch.setattr("lookup.runners.cuda.backend.Backend.token_budget", 80)

    def engine(folder, **more):
        return InternalEngine(folder, EngineOptions(runner="cuda", speculation="off", **settings, **more))

    return engine


def logprobs(reply):
    return [token.logprob for token in reply.tokens]


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_two_pictures_and_text_give_transformers_tokens_with_and_without_drafts(tmp_path, serve, device, family):
    folder = save_tiny_vision(tmp_path, family)
    content = [
        {"type": "image", "image": picture_bytes(0)},
        {"type": "text", "text": "and the one that follows it"},
        {"type": "image", "image": picture_bytes(1, (24, 36))},
        {"type": "text", "text": "Is it aaaaaa?"},
    ]
    messages = [{"role": "user", "content": content}]
    ids, greedy = reference_tokens(folder, messages, 4)
    with torch.inference_mode():
        first = reference_vision_model(str(folder))(**reference_inputs(folder, messages)).logits[0, -1].log_softmax(0)
    with serve(folder) as engine:
        prompt = engine.render(messages)
        assert prompt == ids and (len(ids) > engine.runner.token_budget or device == "cuda")
        forced = {"max_tokens": 4, "logprobs": 0, "logit_bias": {engine.encode("a")[-1]: 100}}
        requests = [params(max_tokens=4, logprobs=0), params("off", **forced), params("classic", **forced)]
        free, plain, drafted = answers_together(engine, [(prompt, each) for each in requests])
    assert free.ids == greedy or device == "cuda"  # fp16 may break a near-tie the other way
    assert free.tokens[0].logprob == pytest.approx(first[free.ids[0]].item(), abs=NEAR[device])
    assert drafted.summary.accepted_tokens > 0
    assert logprobs(drafted) == pytest.approx(logprobs(plain), abs=NEAR[device])


def test_two_adapters_and_the_base_give_pefts_logprobs_with_and_without_drafts(tiny, tmp_path, serve, device):
    base = tiny()
    adapters = {
        "small": save_tiny_adapter(base, tmp_path / "small", target_modules=["q_proj", "v_proj"]),
        "large": save_tiny_adapter(base, tmp_path / "large", r=20, use_rslora=True, rank_pattern={"k_proj": 2}),
    }
    references = {None: reference_model(base)} | {name: adapted_reference(base, adapters[name]) for name in adapters}
    prompt = [10] * 5 + [11, 12, 10]
    fields = {"max_tokens": 4, "logit_bias": {10: 100}, "logprobs": 0}
    requests = [params("classic", adapter=name, **fields) for name in references] + [params(adapter="large", **fields)]
    with serve(base, lora_modules=adapters) as engine:
        replies = answers_together(engine, [(prompt, each) for each in requests])
    for request, reply in zip(requests, replies, strict=True):
        expected = reference_logits(references[request.adapter], prompt + [10] * 3)[-4:].log_softmax(1)[:, 10]
        assert logprobs(reply) == pytest.approx(expected.tolist(), abs=NEAR[device])
        assert (reply.summary.accepted_tokens > 0) == (request.speculation.mode == "classic")
