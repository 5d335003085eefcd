"""Requests for LoRA adapters: each reaches its own, and shares neither cache nor history with another's."""

import shutil

import pytest
import torch

from lookup import EngineOptions, LoadError, RequestError
from lookup.spec_decode.proposers.lookup import LookupProposer
from lookup.spec_decode.speculator import tenant_id
from tests.support.adapters import adapted_reference, save_tiny_adapter
from tests.support.answers import MODES, answer, answers_together, exact, params
from tests.support.batches import random_tokens

PROMPT = random_tokens(60)
NAMES = (None, "one", "two")


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    return {name: save_tiny_adapter(tiny(), tmp_path_factory.mktemp("adapters") / name) for name in NAMES[1:]}


def drafts_from_earlier_answers(engine, adapter):
    """No token repeats, so the answer can't be drafted from itself."""
    result = answer(engine, [20, 30, 40], "auto", max_tokens=12, repetition_penalty=100, adapter=adapter)
    return any(token.source for token in result.tokens)


def test_each_request_gets_its_own_adapter_and_cache_with_or_without_drafts(start_engine, tiny, adapters):
    engine = start_engine(lora_modules=adapters)
    assert engine.status().adapters == NAMES[1:]
    alone = [answer(engine, PROMPT, adapter=name, logprobs=2) for name in NAMES]
    assert [each.summary.cached_tokens for each in alone] == [0, 0, 0]
    assert len({tuple(each.ids) for each in alone}) == 3
    with torch.inference_mode():
        logits = adapted_reference(tiny(), adapters["two"])(torch.tensor([[*PROMPT, *alone[2].ids]])).logits
    assert logits[0, len(PROMPT) - 1 : -1].argmax(-1).tolist() == alone[2].ids

    together = answers_together(engine, [(PROMPT, params(m, adapter=n, logprobs=2)) for m in MODES for n in NAMES])
    assert [exact(each) for each in together] == [exact(each) for each in alone] * len(MODES)
    assert {each.summary.cached_tokens for each in together} == {len(PROMPT) - 1}
    with pytest.raises(RequestError, match=r"no adapter named 'three'\. The adapters are: one, two") as raised:
        answer(engine, PROMPT, adapter="three")
    assert raised.value.param == "adapter"


def test_a_history_file_knows_an_adapter_by_its_weights(start_engine, adapters, tmp_path):
    folder = tmp_path / "tuned"
    tenants = []
    for weights in ("one", "one", "two"):
        shutil.copytree(adapters[weights], folder, dirs_exist_ok=True)
        engine = start_engine(lora_modules={"tuned": folder}, history=tmp_path / "history")
        assert drafts_from_earlier_answers(engine, "tuned") == (len(tenants) == 1)
        tenants.append(set(engine.speculator.proposer(LookupProposer).history.owners.tolist()) - {0})
        engine.close()
    assert tenants[0] == tenants[1] < tenants[2] and tenant_id("") not in tenants[2]


def test_an_adapter_with_the_same_answers_still_has_its_own_history(start_engine, adapters):
    engine = start_engine(lora_modules={"one": adapters["one"], "twin": adapters["one"]})
    assert [drafts_from_earlier_answers(engine, name) for name in ("one", "twin", "one")] == [False, False, True]


@pytest.mark.parametrize(
    ("modules", "message"),
    [(["a=b"], "must map each adapter's name"), ({" ": "b"}, "needs a name"), ({"a": ""}, "adapter a needs a path")],
)
def test_bad_options_are_named(modules, message):
    with pytest.raises(LoadError, match=message):
        EngineOptions(lora_modules=modules)
