"""The fields of vLLM and llama-server."""

import json
import re

import pytest

from tests.support.asking import CHAT, agreed, asked, create, in_every_mode, user
from tests.support.dialects import save_dialect
from tests.support.hosting import hosting

SEVEN = {"const": {"n": 7}}
CONSTRAINTS = [
    ({"guided_choice": ["yes", "no"]}, "yes|no"),
    ({"guided_regex": r"\d{3}/[a-c]"}, "[0-9]{3}/[a-c]"),
    ({"guided_json": json.dumps(SEVEN)}, '{"n": 7}'),
    ({"guided_grammar": 'start: "a" B~2\nB: /[bc]/'}, "a[bc]{2}"),
    ({"structured_outputs": {"choice": ['"é"\n']}}, '"é"\n'),
    ({"structured_outputs": {"json": SEVEN}}, '{"n": 7}'),
    ({"structured_outputs": {"regex": "x[yz]"}}, "x[yz]"),
    ({"grammar": '# GBNF\r\nroot ::= "(" digit ")"\r\ndigit ::= [0-9]'}, r"\([0-9]\)"),
    ({"json_schema": SEVEN, "response_format": {"type": "json_object"}}, '{"n": 7}'),
    ({"response_format": {"type": "json_object", "schema": SEVEN}}, '{"n": 7}'),
]


@pytest.mark.parametrize(("extra", "pattern"), CONSTRAINTS, ids=str)
def test_a_constraint_is_honoured_in_chat_and_completions(dialect, extra, pattern):
    server = dialect("plain")

    def ask(mode):
        completion = server.client.completions.create(**asked(server, mode, extra, prompt="Hi"))
        return create(server, "Hi", mode, extra).choices[0].message.content, completion.choices[0].text

    assert all(re.fullmatch(pattern, text) for text in in_every_mode(ask))


def test_llama_servers_names_for_our_settings(hosted):
    assert create(hosted, extra={"n_predict": 3, "ignore_eos": True}).usage.completion_tokens == 3
    assert create(hosted, extra={"num_predict": 4, "ignore_eos": True}).usage.completion_tokens == 4


def test_repeat_penalty_looks_at_the_last_64_tokens_and_repetition_penalty_at_all(hosted):
    a, b = hosted.engine.encode("ab")

    def choice(gap, biases, mode="off", extra=None):
        fields = {"prompt": "a" + "x" * gap, "logit_bias": biases, "max_tokens": 1, "logprobs": 0}
        return hosted.client.completions.create(**asked(hosted, mode, extra, **fields)).choices[0]

    def penalized(gap, **extra):
        """Whether `a`, which the prompt has `gap` tokens before its end, loses a narrow lead over `b`."""
        of_a, of_b = (choice(gap, {token: 100}).logprobs.token_logprobs[0] for token in (a, b))
        biases = {a: 50 - of_a + 0.001, b: 50 - of_b}
        return in_every_mode(lambda mode: choice(gap, biases, mode, extra).text) == "b"

    assert penalized(63, repeat_penalty=5) and not penalized(64, repeat_penalty=5)
    assert penalized(64, repetition_penalty=5)
    assert penalized(64, repeat_penalty=5, repeat_last_n=65) and penalized(64, repeat_penalty=5, repeat_last_n=-1)
    assert not penalized(9, repetition_penalty=5, repeat_last_n=9)
    assert not penalized(0, repeat_penalty=5, repeat_last_n=0)


def test_a_prompt_that_is_not_to_be_cached_leaves_nothing_behind(hosted):
    def cached(**extra):
        usage = create(hosted, "A secret. " * 5, extra={"cache_salt": "uncached", **extra}, max_tokens=2).usage
        return usage.prompt_tokens_details.cached_tokens

    assert cached(cache_prompt=False) == cached() == 0 < cached()


def test_a_seed_of_minus_one_is_random(hosted):
    def text(seed):
        return create(hosted, "Hi", extra={"ignore_eos": True}, temperature=1.5, seed=seed).choices[0].message.content

    assert text(-1) != text(-1) and text(-2) == text(-2)


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty"])
def test_a_penalty_that_is_not_sent_is_the_servers(tmp_path, name):
    with hosting(save_dialect(tmp_path, "plain"), sampling_defaults={name: 2}) as server:
        bias = {"logit_bias": dict.fromkeys(server.engine.encode("abcdef"), 100), "max_tokens": 12}
        assert agreed(server, **bias) == agreed(server, **bias, **{name: 2}) != agreed(server, **bias, **{name: 0})


@pytest.mark.parametrize(("side", "kept"), [("right", "abc"), ("LEFT", "efg"), (None, "efg")])
def test_truncation_keeps_the_side_that_is_asked_for(hosted, side, kept):
    body = {"prompt": "abcdefg", "truncate_prompt_tokens": 3, "truncation_side": side, "max_tokens": 1}
    assert hosted.request("POST", "/v1/completions", body)[0] == 200 and hosted.prompt == kept
    assert json.loads(hosted.request("POST", "/tokenize", body)[1])["tokens"] == hosted.engine.last_prompt
    create(hosted, "Hi", extra={"truncate_prompt_tokens": 3, "truncation_side": side}, max_tokens=1)
    assert hosted.prompt == ("<|im_start|>us" if side == "right" else "nt\n")


def test_logprobs_name_their_tokens_by_id_when_asked(hosted):
    extra = {"return_tokens_as_token_ids": True, "return_token_ids": True, "ignore_eos": True}
    [chat] = create(hosted, extra=extra, logprobs=True, top_logprobs=1, max_tokens=3).choices
    names = [f"token_id:{token}" for token in chat.token_ids]
    assert [(each.token, each.top_logprobs[0].token) for each in chat.logprobs.content] == list(
        zip(names, names, strict=True)
    )
    [text] = hosted.client.completions.create(
        **asked(hosted, extra=extra, prompt="a", logprobs=1, max_tokens=3)
    ).choices
    names = [f"token_id:{token}" for token in text.token_ids]
    assert text.logprobs.tokens == names == [name for top in text.logprobs.top_logprobs for name in top]
    with hosted.saying("a"):
        fields = asked(hosted, extra={"return_tokens_as_token_ids": True}, input="Hi", top_logprobs=1)
        [entry] = hosted.client.responses.create(**fields).output[0].content[0].logprobs
    assert entry.token == f"token_id:{hosted.engine.encode('a')[0]}"


@pytest.mark.parametrize("extra", [{"max_tokens": -1}, {"n_predict": -1}, {"max_completion_tokens": -1}], ids=str)
def test_minus_one_is_no_limit(hosted, extra):
    assert create(hosted, "x" * 1980, extra={"ignore_eos": True, **extra}, max_tokens=1).usage.total_tokens == 2048


def test_vllms_fields_for_the_text_and_the_prompt(hosted):
    with hosted.saying("a<|im_start|>b.c"):
        [choice] = agreed(hosted, stop=".", extra={"include_stop_str_in_output": True, "skip_special_tokens": False})
    assert choice["content"] == "a<|im_start|>b."
    create(hosted, "Hello", extra={"truncate_prompt_tokens": 5, "add_generation_prompt": False}, max_tokens=1)
    assert hosted.prompt == "llo<|im_end|>\n"


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"mirostat": 2}, "mirostat", "not supported"),
        ({"bad_words": ["a"]}, "bad_words", "not supported"),
        ({"repeat_penalty": 1.1, "repeat_last_n": -2}, "repeat_last_n", "at least -1"),
        ({"reasoning_effort": "low", "reasoning": {"effort": "high"}}, "reasoning.effort", "differ"),
        ({"min_tokens": 2048}, "min_tokens", "room"),
        ({"max_tokens": 0}, "max_tokens", "at least 1"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repeat_penalty", "differ"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs", "structural_tag"),
        ({"guided_choice": []}, "guided_choice", "at least one"),
        ({"guided_choice": ["a"], "guided_regex": "a"}, "guided_regex", "both"),
        ({"guided_regex": "(?!a)b"}, "guided_regex", "look-around"),
        ({"guided_json": "{oops"}, "guided_json", "JSON schema"),
        ({"grammar": "root ::= missing"}, "grammar", "missing"),
        ({"grammar": "start: missing"}, "grammar", "missing"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(hosted, fields, param, cause):
    status, text = hosted.request("POST", CHAT, {"messages": user("Hi"), **fields})
    error = json.loads(text)["error"]
    assert (status, error["param"]) == (400, param) and cause in error["message"] and " | " not in error["message"]


def test_values_that_ask_for_nothing_are_accepted(hosted):
    neutral = {
        "mirostat": 0,
        "typical_p": 1.0,
        "repeat_last_n": 64,
        "grammar": "",
        "use_beam_search": False,
        "lora": [],
    }
    assert agreed(hosted, extra=neutral) == agreed(hosted)
