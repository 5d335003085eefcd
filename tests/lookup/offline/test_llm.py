import json
from typing import Literal

import numpy as np
import pytest
from pydantic import BaseModel

from lookup import LLM, LoadError, RequestError, SamplingParams, Speculation
from lookup.offline.llm_requests import Generation
from tests.support.dialects import save_dialect
from tests.support.servers import wait_until
from tests.support.vision import picture_bytes, reference_tokens, save_tiny_vision

OPTIONS = {"device": "cpu", "threads": 1, "bigram_table": False}
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
ROOMY = SamplingParams(temperature=0, max_tokens=200)
HELLO = [{"role": "user", "content": "Hello"}]


class Verdict(BaseModel):
    answer: Literal["yes", "no"]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with LLM(save_dialect(tmp_path_factory.mktemp("hermes"), "hermes"), max_num_seqs=2, **OPTIONS) as loaded:
        yield loaded


@pytest.fixture
def engine(llm):
    return llm._model


def alone(engine, prompt, params):
    return [token.id for output in engine.generate(prompt, params) for token in output.tokens]


@pytest.mark.parametrize("mode", ["auto", "off"])
def test_results_keep_the_order_of_the_inputs_and_each_has_its_params(llm, engine, mode):
    prompts = [f"{number} abc abc abc" for number in range(9)]
    speculation = Speculation(mode=mode)
    params = [SamplingParams(temperature=0, max_tokens=12 - number, speculation=speculation) for number in range(9)]
    results = llm.generate(prompts, params)
    assert [result.prompt for result in results] == prompts
    for result, each in zip(results, params, strict=True):
        assert result.outputs[0].token_ids == alone(engine, engine.encode(result.prompt), each)


def test_one_input_in_any_form_gives_a_list_of_one(llm, engine, capsys):
    ids = engine.encode("abc")
    forms = ["abc", ids, np.array(ids), {"prompt": "abc"}, {"prompt_token_ids": ids}]
    assert [[each.prompt_token_ids for each in llm.generate(form, GREEDY)] for form in forms] == [[ids]] * 5
    assert "1/1" in capsys.readouterr().err
    assert llm.generate([], use_tqdm=False) == llm.chat([], use_tqdm=False) == []
    assert capsys.readouterr().err == ""


def test_a_chat_goes_through_the_template_and_gives_every_choice(llm, engine):
    parts = [{"role": "User", "content": [{"type": "text", "text": "Hello"}]}]
    first, second = llm.chat([HELLO, parts], SamplingParams(n=3, seed=1, max_tokens=4, logprobs=0))
    assert first.prompt_token_ids == second.prompt_token_ids == engine.render(HELLO)
    assert [choice.index for choice in first.outputs] == [0, 1, 2]
    assert first.outputs[0].cumulative_logprob < 0


def test_a_schema_is_a_class_or_a_dict_and_a_cut_answer_costs_no_other(llm, engine):
    schemas = [Verdict, Verdict.model_json_schema() | {"additionalProperties": False}, None, Verdict]
    results = llm.generate(["abc"] * 4, [ROOMY, ROOMY, GREEDY, GREEDY], schema=schemas)
    by_class, by_dict, free, cut = (result.outputs[0] for result in results)
    assert by_class.parsed == Verdict(**by_dict.parsed)
    assert free.parsed is None
    with pytest.raises(ValueError, match="Raise max_tokens"):
        _ = cut.parsed
    no_thinking = SamplingParams(temperature=0, max_tokens=200, logit_bias={engine.encode("{")[-1]: 100})
    [answered] = llm.chat(HELLO, no_thinking, schema=Verdict)
    assert isinstance(answered.outputs[0].parsed, Verdict)


def test_a_tool_call_can_be_answered(llm, engine):
    tools = [{"type": "function", "function": {"name": "vote", "parameters": Verdict.model_json_schema()}}]
    choice = llm.chat(HELLO, ROOMY, tools=tools, tool_choice="vote")[0].outputs[0]
    [call] = choice.tool_calls
    assert (choice.finish_reason, choice.text, call["function"]["name"]) == ("tool_calls", "", "vote")
    arguments = Verdict.model_validate_json(call["function"]["arguments"]).model_dump()
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Counted"}
    [after] = llm.chat([*HELLO, choice.message, result], GREEDY, tools=tools)
    prompt = engine.decode(after.prompt_token_ids)
    assert json.dumps({"name": "vote", "arguments": arguments}) in prompt and "Counted" in prompt


def test_an_iterator_is_read_only_a_window_ahead(llm, monkeypatch):
    finished = []
    receive = Generation.receive

    def counting(self, event):
        finished.extend([1] if event.finish_reason else [])
        return receive(self, event)

    def prompts():
        for number in range(20):
            assert number - len(finished) < 4
            yield str(number)

    monkeypatch.setattr(Generation, "receive", counting)
    assert len(llm.generate(prompts(), GREEDY)) == 20


def test_an_interrupt_cancels_what_has_started(llm, engine, monkeypatch):
    cancelled = []
    cancel = engine.cancel
    monkeypatch.setattr(engine, "cancel", lambda request: (cancelled.append(request), cancel(request)))

    def prompts():
        yield from "abc"
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        llm.generate(prompts(), SamplingParams(ignore_eos=True))
    assert len(set(cancelled)) == 3
    wait_until(lambda: engine.status().running == engine.status().waiting == 0)
    assert len(llm.generate("abc", GREEDY)[0].outputs[0].token_ids) == 6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(["a"] * 9 + ["x" * 3000]), r"prompts\[9\]: This model's maximum context"),
        (lambda llm: llm.generate([None]), r"prompts\[0\]: Expected a string"),
        (lambda llm: llm.generate(["a", "b"], [GREEDY]), "sampling_params has 1 items for 2 inputs"),
        (lambda llm: llm.generate("a", {"temperature": 0}), "Expected SamplingParams"),
        (lambda llm: llm.generate("a", schema=int), "or a Pydantic class"),
        (lambda llm: llm.chat("Hello"), "A conversation is a list of messages"),
        (lambda llm: llm.chat([{"role": "bot", "content": "a"}]), "role of message 0"),
        (lambda llm: llm.chat(HELLO, tool_choice="required"), "tool_choice"),
        (lambda llm: llm.embed("a"), "can't embed. Use it with `chat` or `generate`"),
    ],
)
def test_bad_input_is_named_before_anything_runs(llm, engine, monkeypatch, call, message):
    monkeypatch.setattr(engine, "submit", lambda *_: pytest.fail("It ran."))
    with pytest.raises(RequestError, match=message):
        call(llm)


def test_an_unknown_option_is_named():
    with pytest.raises(LoadError, match=r"no option pipeline_parallel_size\. It has device"):
        LLM("any", pipeline_parallel_size=2)


def test_a_picture_gives_the_tokens_of_transformers(tmp_path):
    save_tiny_vision(tmp_path, "smolvlm")
    messages = [{"role": "user", "content": [{"type": "image", "image": picture_bytes(1, (64, 48))}]}]
    messages[0]["content"].append({"type": "text", "text": "What is it?"})
    with LLM(tmp_path, **OPTIONS) as llm:
        [result] = llm.chat(messages, GREEDY)
    assert (result.prompt_token_ids, result.outputs[0].token_ids) == reference_tokens(tmp_path, messages, 6)


def test_embeddings_match_sentence_transformers_in_order():
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["A long sentence about the harbour bridge and its new deck.", "Cats", "Tea is ready."]
    with LLM(name, **OPTIONS) as llm:
        found = [result.outputs.embedding for result in llm.embed(texts)]
        np.testing.assert_allclose(found, SentenceTransformer(name, device="cpu").encode(texts), atol=1e-4)
        with pytest.raises(RequestError, match=r"^prompts\[1\]: "):
            llm.embed(["a", "word " * 600])
        assert len(llm.embed("word " * 600, truncate_prompt_tokens=-1, dimensions=8)[0].outputs.embedding) == 8
        with pytest.raises(RequestError, match=r"can't generate\. Use it with `embed`"):
            llm.generate("a")


def test_a_reranker_scores_each_document():
    with LLM("cross-encoder/ms-marco-MiniLM-L6-v2", **OPTIONS) as llm:
        wrong, right = llm.score("What is the capital of Peru?", ["Tea is ready.", "Lima is the capital of Peru."])
    assert right.outputs.score > wrong.outputs.score
