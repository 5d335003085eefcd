"""/v1/completions, /tokenize and /detokenize."""

import json

import openai
import pytest

from tests.support.asking import agreed, asked, create, in_every_mode, user
from tests.support.dialects import sentencepiece_tokenizer
from tests.support.hosting import hosting
from tests.support.models import reference_logits, reference_model, save_tiny_model


def complete(server, prompt, **fields):
    def ask(mode):
        completion = server.client.completions.create(**asked(server, mode, prompt=prompt, **fields))
        return completion.choices, completion.usage.total_tokens

    return in_every_mode(ask)[0]


def post(server, path, **body):
    status, text = server.request("POST", path, body)
    assert status == 200, text
    return json.loads(text)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("base"), "llama", template=None)
    with hosting(folder) as hosted:
        hosted.folder = folder
        yield hosted


def test_a_model_without_a_chat_template_completes_text_and_refuses_chat(base):
    assert complete(base, "ab ab ab", extra={"ignore_eos": True})[0].finish_reason == "length"
    with pytest.raises(openai.BadRequestError, match="no chat template"):
        create(base, "Hi")


def test_a_batch_of_texts_or_token_arrays_gives_each_prompts_own_choices(base):
    prompts = ["one one one", "two two"]
    fields = {"n": 2, "temperature": 1, "seed": 3}
    arrays = [post(base, "/tokenize", prompt=prompt)["tokens"] for prompt in prompts]
    batch = complete(base, prompts, **fields)
    assert batch == complete(base, arrays, **fields) and [choice.index for choice in batch] == [0, 1, 2, 3]
    assert [choice.text for choice in batch] == [one.text for ids in arrays for one in complete(base, ids, **fields)]


@pytest.mark.parametrize("max_tokens", [0, 5])
def test_echoed_logprobs_are_transformers_own(base, max_tokens):
    prompt = "To be, or not to be, or"
    [choice] = complete(base, prompt, echo=True, logprobs=2, max_tokens=max_tokens, extra={"return_token_ids": True})
    ids = choice.prompt_token_ids + choice.token_ids
    scores = choice.logprobs
    expected = reference_logits(reference_model(base.folder), ids).log_softmax(-1)[:-1]
    assert choice.text.startswith(prompt) and scores.text_offset[: len(prompt)] == list(range(len(prompt)))
    assert len(scores.tokens) == len(prompt) + max_tokens
    assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
    assert scores.token_logprobs[1:] == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-4)
    best = [max(top.values()) for top in scores.top_logprobs[1:]]
    assert best == pytest.approx(expected.max(-1).values.tolist(), abs=1e-4)


def test_a_stream_adds_up_to_the_whole_answer(base):
    fields = {"prompt": "你好 你好", "echo": True, "logprobs": 1, "max_tokens": 30}

    def ask(mode):
        parts = [
            chunk.choices[0] for chunk in base.client.completions.create(**asked(base, mode, stream=True, **fields))
        ]
        offsets = [offset for part in parts for offset in part.logprobs.text_offset]
        return "".join(part.text for part in parts), offsets, parts[-1].finish_reason

    [whole] = complete(base, **fields)
    assert in_every_mode(ask) == (whole.text, whole.logprobs.text_offset, whole.finish_reason)


def test_tokenize_gives_the_prompt_that_chat_uses_and_detokenize_reverses_it(hosted):
    counted = post(hosted, "/tokenize", messages=user("Hé 🦜"))
    assert counted["tokens"] == create(hosted, "Hé 🦜", extra={"return_token_ids": True}).prompt_token_ids
    assert (counted["count"], counted["max_model_len"]) == (len(counted["tokens"]), 2048)
    assert post(hosted, "/detokenize", tokens=counted["tokens"]) == {"prompt": hosted.prompt}
    assert "Hé 🦜" in hosted.prompt


def test_a_stream_sends_its_last_text_before_its_finish_reason(base):
    with base.saying("abc"):
        chunks = list(base.client.completions.create(**asked(base, prompt="a", max_tokens=3, stream=True)))
    *texts, last = [(chunk.choices[0].text, chunk.choices[0].finish_reason) for chunk in chunks]
    assert "".join(text for text, reason in texts if reason is None) == "abc" and last == ("", "length")


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    tokenizer = sentencepiece_tokenizer()
    folder = tmp_path_factory.mktemp("sentencepiece")
    tokenizer.add_tokens(["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<file_sep>"], special_tokens=True)
    save_tiny_model(folder, "llama", settings={"vocab_size": len(tokenizer)})
    tokenizer.save_pretrained(folder)
    with hosting(folder) as hosted:
        yield hosted


def test_sentencepieces_space_starts_a_completion_and_no_chat(sentencepiece):
    [word] = sentencepiece.service.tokenizer.encode_fragment("a")
    fields = {"logit_bias": {word: 100}, "max_tokens": 2}
    assert agreed(sentencepiece, **fields)[0]["content"] == sentencepiece.engine.decode([word, word]) == "a a"
    assert complete(sentencepiece, "Say 🦙 and", **fields)[0].text == " a a"


def test_a_suffix_asks_for_the_middle(sentencepiece, base):
    end = sentencepiece.service.tokenizer.marker_id("<file_sep>")
    [choice] = complete(sentencepiece, "x =", suffix="\n<fim_middle>", logit_bias={end: 100})
    assert (choice.text, choice.finish_reason) == ("", "stop")
    assert sentencepiece.prompt.endswith("<fim_prefix>x =<fim_suffix>\n<fim_middle><fim_middle>")
    assert sentencepiece.engine.last_prompt.count(sentencepiece.engine.last_prompt[-1]) == 1
    with pytest.raises(openai.BadRequestError, match="fill-in-the-middle tokens"):
        complete(base, "x =", suffix="\n")


@pytest.mark.parametrize("name", ["max_completion_tokens", "max_output_tokens", "num_predict"])
def test_another_name_for_the_limit_wins_over_the_default_of_16(base, name):
    assert post(base, "/v1/completions", prompt="a", ignore_eos=True, **{name: 20})["usage"]["completion_tokens"] == 20


def test_no_tokens_are_refused_unless_the_prompt_is_echoed(base):
    with pytest.raises(openai.BadRequestError, match="at least 1"):
        complete(base, "a", max_tokens=0)
    assert complete(base, "a", max_tokens=0, echo=True)[0].text == "a"


def test_the_token_routes_serve_lm_evals_remote_tokenizer(hosted):
    status, text = hosted.request("GET", "/tokenizer_info")
    info = json.loads(text)
    assert status == 200 and "<tool_call>" in info["chat_template"]
    tokens = post(hosted, "/tokenize", prompt=info["eos_token"], add_special_tokens=False)["tokens"]
    assert tokens == hosted.service.tokenizer.eos_ids
    assert post(hosted, "/detokenize", tokens=tokens) == {"prompt": info["eos_token"]}
    assert post(hosted, "/detokenize", tokens=tokens, skip_special_tokens=True) == {"prompt": ""}


@pytest.mark.parametrize(
    "body", [{"prompt": "a", "enable_thinking": True}, {"messages": user("a"), "add_special_tokens": True}], ids=str
)
def test_tokenize_refuses_a_field_of_its_other_form(hosted, body):
    status, text = hosted.request("POST", "/tokenize", body)
    assert (status, json.loads(text)["error"]["param"]) == (400, list(body)[-1])
