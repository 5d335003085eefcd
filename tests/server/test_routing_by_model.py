"""Every route that generates or counts goes by `model`, which may name an adapter."""

import json

import pytest

from tests.support.adapters import save_tiny_adapter
from tests.support.asking import user
from tests.support.dialects import save_dialect
from tests.support.hosting import dictated_engine, hosting_all

BODY = {"messages": user("Hi"), "input": "Hi", "max_tokens": 8, "temperature": 0, "ignore_eos": True}
GENERATING = {
    "/v1/chat/completions": (BODY, lambda answer: answer["choices"][0]["message"]["content"]),
    "/v1/completions": ({**BODY, "prompt": "Hi"}, lambda answer: answer["choices"][0]["text"]),
    "/v1/responses": (BODY, lambda answer: answer["output"][0]["content"][0]["text"]),
    "/v1/messages": (BODY, lambda answer: answer["content"][0]["text"]),
}
COUNTING = ["/tokenize", "/v1/messages/count_tokens", "/detokenize"]


@pytest.fixture(scope="module")
def two(tiny, tmp_path_factory):
    adapter = save_tiny_adapter(tiny(), tmp_path_factory.mktemp("adapter"), seed=1)
    first = dictated_engine(save_dialect(tmp_path_factory.mktemp("first"), "mistral"))
    with hosting_all({"first": first, "base": dictated_engine(tiny(), lora_modules={"Tuned": adapter})}) as server:
        yield server


def post(server, path, body, **fields):
    status, answer = server.request("POST", path, {**body, **fields})
    return status, json.loads(answer)


@pytest.mark.parametrize("path", GENERATING)
def test_an_answer_is_that_of_its_model_and_has_its_name(two, path):
    body, text_of = GENERATING[path]
    answers = [post(two, path, body, model=name)[1] for name in (None, "BASE", "tuned")]
    assert [answer["model"] for answer in answers] == ["first", "base", "Tuned"]
    assert len(set(map(text_of, answers))) == 3
    assert '"model":"Tuned"' in two.request("POST", path, {**body, "model": "tuned", "stream": True})[1].replace(
        " ", ""
    )
    assert post(two, path, body, model="other")[0] == 404


@pytest.mark.parametrize("path", COUNTING)
def test_tokens_are_those_of_the_named_model(two, path):
    body = {"tokens": [two.service.tokenizer.size - 1]} if path == "/detokenize" else BODY
    first, base, tuned, other = (post(two, path, body, model=name) for name in (None, "base", "tuned", "other"))
    assert first[0] == 200 and first != base == tuned and other[0] == 404


def test_tokenizer_info_takes_the_model_from_its_query(two):
    first, base, other = (two.request("GET", f"/tokenizer_info{query}") for query in ("", "?model=base", "?model=x"))
    assert first[0] == base[0] == 200 and first != base and other[0] == 404
