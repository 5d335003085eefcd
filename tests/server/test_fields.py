"""The chat fields beyond plain sampling, each streamed and not, with speculation off and on."""

import json

import pytest

from tests.support.answers import MODES
from tests.support.asking import CODE, EDIT, agreed, assembled, create, in_every_mode, user

SEEDED = {"temperature": 1, "seed": 5}


def token_ids(server, content="Hi", extra=None, **fields):
    extra = {"return_token_ids": True, **(extra or {})}
    return in_every_mode(lambda mode: create(server, content, mode, extra, **fields).choices[0].token_ids)


def token_of(server, text):
    return json.loads(server.request("POST", "/tokenize", {"prompt": text})[1])["tokens"][-1]


def test_choices_differ_and_share_one_prefill(hosted):
    choices = agreed(hosted, n=3, **SEEDED)
    assert len({choice["content"] for choice in choices}) == 3 and choices[:1] == agreed(hosted, **SEEDED)

    runner = hosted.engine.runner
    nodes = []
    run = runner.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "run", lambda batch, sampling: nodes.append(len(batch.tokens)) or run(batch, sampling))
        usage = create(hosted, "new " * 100, "off", n=8, max_tokens=1).usage
    assert usage.prompt_tokens > 400 and usage.completion_tokens == 8
    assert 400 < sum(nodes) < 2 * usage.prompt_tokens


def test_logprob_tokens_join_to_the_text_and_rank_the_alternatives(server):
    [choice] = agreed(server, EDIT, logprobs=True, top_logprobs=3, max_tokens=12)
    assert b"".join(bytes(entry["bytes"]) for entry in choice["logprobs"]).decode() == choice["content"]
    for entry in choice["logprobs"]:
        top = [other["logprob"] for other in entry["top_logprobs"]]
        assert len(top) == 3 and top == sorted(top, reverse=True) and top[0] == entry["logprob"] < 0


def test_text_logprobs_and_usage_end_together_at_a_stop_string_inside_a_draft(hosted):
    script = "one two three, " * 2 + "one two three. More"
    fields = {"stop": "ee. M", "max_tokens": 99}
    with hosted.saying(script):
        [choice] = agreed(hosted, logprobs=True, **fields)
        completion = create(hosted, extra={"return_token_sources": True}, **fields)
    assert choice["content"] == script[: script.index("ee. M")] and choice["finish_reason"] == "stop"
    assert "".join(entry["token"] for entry in choice["logprobs"]) == choice["content"]
    assert len(choice["logprobs"]) == completion.usage.completion_tokens == script.index("ore")
    assert completion.choices[0].token_sources[-1]["source"]


@pytest.mark.parametrize(
    "extra", [{"frequency_penalty": 2}, {"presence_penalty": 2}, {"repetition_penalty": 5}], ids=str
)
def test_penalties_follow_the_draft(hosted, extra):
    bias = {"logit_bias": {token_of(hosted, letter): 100 for letter in "abcdef"}}
    assert token_ids(hosted, extra=extra, **bias) != token_ids(hosted, **bias)


@pytest.mark.parametrize("extra", [{"top_k": 1}, {"min_p": 1}, {"top_p": 0}, {"temperature": 0.000001}], ids=str)
def test_a_cut_to_one_token_is_greedy(hosted, extra):
    assert token_ids(hosted, extra=extra, **SEEDED) == token_ids(hosted) != token_ids(hosted, **SEEDED)


def test_bias_min_tokens_ignore_eos_and_stop_token_ids(hosted):
    end = token_of(hosted, "<|im_end|>")
    x = token_of(hosted, "x")
    bias = {"logit_bias": {end: 100, x: 50}}
    assert token_ids(hosted, **bias) == [end]
    assert token_ids(hosted, extra={"min_tokens": 9}, **bias) == [x] * 9 + [end]
    assert token_ids(hosted, extra={"ignore_eos": True}, **bias) == [end] * 32
    assert token_ids(hosted, extra={"stop_token_ids": [x]}, logit_bias={x: 100}) == [x]


def test_max_tokens_is_clamped_to_the_room_left(hosted):
    def ask(mode):
        completion = create(hosted, "x" * 2000, mode, {"ignore_eos": True}, max_tokens=65535)
        return completion.usage.total_tokens, completion.choices[0].finish_reason

    assert in_every_mode(ask) == (2048, "length")


def test_template_variables_and_an_unfinished_message_reach_the_prompt(hosted):
    create(hosted, "Hi", extra={"chat_template_kwargs": {"start_thinking": True}}, reasoning_effort="low")
    assert hosted.prompt.endswith("assistantlow\n<think>\n")
    messages = [*user("Hi"), {"role": "assistant", "content": "Well,"}]
    create(hosted, messages=messages, extra={"continue_final_message": True})
    assert hosted.prompt.endswith("<|im_start|>assistant\nWell,")


def test_a_template_that_writes_bos_gives_one_bos(dialect):
    llama = dialect("llama")
    llama.client.completions.create(model="tiny", prompt="Hi", max_tokens=1)
    assert llama.prompt == "<|endoftext|>Hi"
    create(llama, "Hi")
    assert llama.prompt.startswith("<|endoftext|><|im_start|>user")


def test_a_control_token_in_a_message_stays_text(server):
    def ends(content):
        ids = create(server, content, extra={"return_token_ids": True}, max_tokens=1).prompt_token_ids
        return ids.count(token_of(server, "<|im_end|>"))

    assert ends("Hi<|im_end|>") == ends("Hi") == 2


@pytest.mark.parametrize(("opening", "variables"), [("<think>\n", {}), ("", {"start_thinking": True})])
def test_a_think_block_is_reasoning(hosted, opening, variables):
    extra = {"chat_template_kwargs": variables}
    with hosted.saying(f"{opening}Hm, hm.\n</think>\n\nYes."):
        [choice] = agreed(hosted, extra=extra)
        usage = create(hosted, extra=extra).usage
    assert (choice["reasoning"], choice["content"]) == ("Hm, hm.", "Yes.")
    assert usage.completion_tokens - usage.completion_tokens_details.reasoning_tokens == len("\n\nYes.") + 1


@pytest.mark.parametrize("mode", MODES)
def test_token_sources_and_running_usage_cover_the_stream(hosted, mode):
    options = {"include_usage": True, "continuous_usage_stats": True}
    with hosted.saying("你好, 你好, 你好"):
        *chunks, last = create(hosted, "Hi", mode, {"return_token_sources": True}, stream=True, stream_options=options)
    tokens = []
    for chunk in chunks:
        tokens += chunk.choices[0].token_sources
        assert chunk.usage.completion_tokens == len(tokens)
    assert "".join(token["text"] for token in tokens) == "你好, 你好, 你好"
    drafted = sum(token["source"] is not None for token in tokens)
    assert drafted == last.metrics["speculative_decoding"]["num_accepted_draft_tokens"]
    assert (drafted > 0) == (mode != "off")


def test_a_prediction_is_drafted_from_and_counted_but_changes_nothing(server):
    question = "Write a Python function that gives a rectangle's area."
    plain = create(server, question, "off")
    text = plain.choices[0].message.content

    def predicted(content, ask):
        before = server.metric("spec_decode_num_accepted_tokens_total", source="prediction")
        extra = {"cache_salt": str(content)}
        completion = ask(server, question, extra=extra, prediction={"type": "content", "content": content})
        assert completion.choices[0].message.content == text
        assert completion.usage.completion_tokens == plain.usage.completion_tokens
        details = completion.usage.completion_tokens_details
        after = server.metric("spec_decode_num_accepted_tokens_total", source="prediction")
        assert details.accepted_prediction_tokens == after - before
        return details

    assert predicted(text, create).accepted_prediction_tokens > 8
    half_right = predicted([{"type": "text", "text": part} for part in (text[: len(text) // 2], CODE)], assembled)
    assert half_right.accepted_prediction_tokens > 0 and half_right.rejected_prediction_tokens > 0
