"""Published templates behind the chat route. tests/lookup/chat checks every format without a server."""

import json

import pytest

from tests.support.asking import agreed, create, user

PORT = {"type": "object", "properties": {"port": {"enum": ["Brest"]}, "days": {"enum": [2]}}, "required": ["port"]}
ASKING = {"tools": [{"type": "function", "function": {"name": "tide", "parameters": PORT}}], "max_tokens": 200}
CALLED = [("tide", '{"port": "Brest", "days": 2}')]
QWEN_CALL = (
    "<tool_call>\n<function=tide>\n<parameter=port>\nBrest\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
    "</function>\n</tool_call>"
)
# What stands before and after reasoning, before content, and for a call.
WRITTEN = {
    "qwen3_5_think": ("", "\n</think>\n\n", "", QWEN_CALL),
    "gptoss": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
        f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{CALLED[0][1]}<|call|>Past its end",
    ),
    "gemma4": (
        "<|channel>thought\n",
        "\n<channel|>",
        "",
        '<|tool_call>call:tide{port:<|"|>Brest<|"|>,days:2}<tool_call|><|tool_response>Past its end',
    ),
    "mistral_medium_3_5": ("[THINK]", "[/THINK]", "", f"[TOOL_CALLS]tide[ARGS]{CALLED[0][1]}"),
}


@pytest.mark.parametrize("name", WRITTEN)
def test_reasoning_and_content_are_apart_and_stop_strings_apply_to_the_answer(dialect, name):
    (opener, closer, lead, _) = WRITTEN[name]
    thought = "They wrote Q: two plus two."
    with dialect(name).saying(f"{opener}{thought}{closer}{lead}Hello.Q: More"):
        [choice] = agreed(dialect(name), stop=["Q:", "final"], max_tokens=200)
    assert (choice["reasoning"], choice["content"], choice["finish_reason"]) == (thought, "Hello.", "stop")


@pytest.mark.parametrize("name", WRITTEN)
def test_a_call_in_the_models_own_format_is_typed_and_ends_the_turn(dialect, name):
    opener, closer, _, call = WRITTEN[name]
    with dialect(name).saying(f"{opener}Hmm.{closer}{call}"):
        [choice] = agreed(dialect(name), **ASKING)
    assert (choice["reasoning"], choice["content"], choice["calls"]) == ("Hmm.", "", CALLED)
    assert choice["finish_reason"] == "tool_calls"


@pytest.mark.parametrize("name", WRITTEN)
def test_a_required_call_takes_the_models_own_format(dialect, name):
    server = dialect(name)
    closers = server.service.tokenizer.marker_ids(["</think>", "<|end|>", "<channel|>", "[/THINK]"])
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "logit_bias": dict.fromkeys(closers, 50)}
    [choice] = agreed(server, **fields, **ASKING)
    [(called, arguments)] = choice["calls"]
    assert called == "tide" and json.loads(arguments)["port"] == "Brest" and not choice["content"]
    [whole] = create(server, "Hi", extra={"return_token_ids": True}, **fields, **ASKING).choices
    assert '"name"' not in server.engine.decode(whole.token_ids)


def test_a_call_before_the_reasoning_closes_is_a_call(dialect):
    with dialect("qwen3_5_think").saying(f"Hmm.\n{QWEN_CALL}"):
        [choice] = agreed(dialect("qwen3_5_think"), **ASKING)
    assert (choice["reasoning"], choice["calls"], choice["finish_reason"]) == ("Hmm.", CALLED, "tool_calls")


def test_a_call_that_breaks_off_is_not_reported_as_one_to_run(dialect):
    with dialect("qwen3_5_think").saying("</think>" + QWEN_CALL.replace("</function>", "<oops>")):
        [choice] = agreed(dialect("qwen3_5_think"), **ASKING)
    assert choice["calls"] == [("tide", '{"port": "Brest", "days": ')] and choice["finish_reason"] == "length"
    assert choice["content"] == "2\n</parameter>\n<oops>\n</tool_call>"


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_reasoning_goes_back_with_its_call_and_an_effort_of_none_turns_it_off(dialect, field):
    server = dialect("qwen3_5_think")
    call = {"id": "1", "function": {"name": "tide", "arguments": CALLED[0][1]}}
    messages = [
        *user("Hi"),
        {"role": "assistant", field: "Hmm.", "tool_calls": [call]},
        {"role": "tool", "content": "9"},
    ]
    create(server, messages=messages, tools=ASKING["tools"], reasoning_effort="none", max_tokens=1)
    assert f"<think>\nHmm.\n</think>\n\n{QWEN_CALL}" in server.prompt and server.prompt.endswith("\n</think>\n\n")
