"""The tokenizer and its template, against the model that they are served with."""

import json
import shutil

import pytest

from lookup import LoadError, RequestError
from lookup.errors import ContextError
from lookup.text.tokenizer import Tokenizer
from tests.support.asking import user
from tests.support.models import TEMPLATE, VOCAB_SIZE, byte_tokenizer, save_tiny_model
from tests.support.published import FOLDER


@pytest.fixture
def model_with(tiny, tmp_path):
    def save(template=TEMPLATE, added=()):
        tokenizer = byte_tokenizer(template)
        tokenizer.add_tokens(list(added))
        tokenizer.save_pretrained(folder := shutil.copytree(tiny(), tmp_path / "model"))
        return folder

    return save


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (TEMPLATE[:60], "is not valid Jinja, at line 2"),
        ({"default": TEMPLATE, "tool_use": TEMPLATE[:60]}, "is not valid Jinja"),
        ("{% macro turn(m) %}{{ m.content }}{% endmacro %}", "leaves the user's message out"),
        ("{{ turn(messages[0]) }}", "fails on a single question: 'turn' is undefined"),
        (TEMPLATE + "{{ 1 + '' }}", "fails on a single question"),
    ],
    ids=["cut", "cut for tools", "cut between blocks", "no such macro", "wrong types"],
)
def test_a_broken_template_of_the_models_own_stops_the_start(start_engine, model_with, template, message):
    with pytest.raises(LoadError, match=f"The chat template of .*model {message}.*--chat-template"):
        start_engine(model_with(template))


@pytest.mark.parametrize(
    "template", [TEMPLATE, "{{ raise_exception('Name a language') }}", "{{ language.code }}" + TEMPLATE]
)
def test_a_given_template_replaces_a_broken_one_and_may_ask_more_of_a_request(model_with, template):
    tokenizer = Tokenizer("tiny", model_with(TEMPLATE[:60]), 100, template)
    tokenizer.fit_model(VOCAB_SIZE, 100)
    assert tokenizer.info()["chat_template"] == template


def test_no_published_template_is_taken_for_a_broken_one():
    from lookup.text.template_check import sample_prompt

    tokenizer = byte_tokenizer()
    tokenizer.bos_token = "<|endoftext|>"
    files = [file for file in FOLDER.glob("*.jinja") if "training" not in file.stem]
    assert len(files) > 10
    for file in files:
        tokenizer.chat_template = file.read_text()
        assert "Question1" in sample_prompt(tokenizer, file.stem)


def test_a_tokenizer_larger_than_its_model_is_refused(start_engine, tmp_path):
    save_tiny_model(tmp_path, "llama", settings={"vocab_size": 200})
    with pytest.raises(LoadError, match="has 259 tokens, and its model has only 200"):
        start_engine(tmp_path)


def test_a_template_that_writes_a_token_which_the_model_lacks_is_refused(start_engine, model_with):
    with pytest.raises(LoadError, match="it lacks '<turn>'"):
        start_engine(model_with("<turn>" + TEMPLATE, ["<turn>"]))


def test_an_added_token_that_the_model_lacks_is_text_in_a_chat_and_is_named_in_a_prompt(model_with):
    fitted = Tokenizer("tiny", model_with(added=["<image_soft_token>"]), 100)
    fitted.fit_model(VOCAB_SIZE, 100)
    for tokenizer in (fitted, Tokenizer(**fitted.constructor_arguments)):
        ids = tokenizer.render(user("a <image_soft_token>"), {})
        assert max(ids) < VOCAB_SIZE and "a <image_soft_token>" in tokenizer.decode(ids)
        with pytest.raises(RequestError, match="holds <image_soft_token>, a token that the tokenizer has"):
            tokenizer.encode("a <image_soft_token>")


def test_once_the_context_has_shrunk_every_error_names_the_true_maximum(start_engine):
    engine = start_engine(kv_cache_gib=2**-14)
    context = engine.status().max_model_len
    fitted = engine.tokenizer
    assert context < 512
    for tokenizer in (fitted, Tokenizer(**fitted.constructor_arguments)):
        for length in (context, 600, 10**5):
            with pytest.raises(RequestError, match=f"maximum context length is {context} tokens"):
                tokenizer.encode("a" * length, must_fit=True)
        with pytest.raises(RequestError, match=f"maximum context length is {context} tokens"):
            tokenizer.render(user("<|im_end|>" * 600), {})


@pytest.mark.parametrize(
    ("context", "repeats", "exact"),
    [(100, 1500, True), (20_000, 4000, True), (20_000, 15_000, False), (100, 15_000, False)],
)
def test_a_prompt_that_is_too_long_is_counted_or_well_estimated(tiny, context, repeats, exact):
    tokenizer = Tokenizer("tiny", tiny(), context)
    tokenizer._window = 2**14
    text = "plain " * repeats + "日本" * repeats
    tokens = len(text.encode())
    with pytest.raises(ContextError) as raised:
        tokenizer.encode(text, must_fit=True)
    assert ("about" not in str(raised.value)) == exact
    assert raised.value.tokens == (tokens if exact else pytest.approx(tokens, rel=0.03))
    if not exact:
        with pytest.raises(ContextError) as raised:
            tokenizer.encode_marked(text, tokenizer.escaper(), must_fit=True)
        assert raised.value.tokens == pytest.approx(tokens, rel=0.03)


def test_info_has_what_a_remote_tokenizer_reads_and_no_local_path(tiny):
    info = Tokenizer(str(tiny()), tiny(), 512).info()
    assert (info["eos_token"], info["bos_token"], info["chat_template"]) == ("<|im_end|>", None, TEMPLATE)
    assert (info["model_max_length"], info["added_tokens_decoder"]["2"]["content"]) == (512, "<|im_end|>")
    assert info["tokenizer_class"] and tiny().name not in json.dumps(info)
