"""The fields of vLLM and llama-server."""

import json
import re

import pytest

from tests.support.asking import CHAT, agreed, asked, create, in_every_mode, user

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
    bias = {"logit_bias": dict.fromkeys(hosted.engine.encode("abcdef"), 100)}
    plain, ours, theirs = (
        agreed(hosted, extra={name: 5}, **bias) for name in ("x", "repetition_penalty", "repeat_penalty")
    )
    assert plain != ours == theirs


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
        ({"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n", "no window"),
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
