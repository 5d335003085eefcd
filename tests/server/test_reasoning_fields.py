"""Each API's way to ask for thinking, or for a short answer, works on the others."""

import pytest

from tests.support.asking import CHAT, create, user

BODIES = {
    CHAT: {"messages": user("Hi"), "max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
    "/v1/messages": {"messages": user("Hi"), "max_tokens": 1},
}
SWITCHES = [
    ({"enable_thinking": False}, {"enable_thinking": True}),
    ({"reasoning": {"effort": "none"}}, {"reasoning": {"effort": "Low"}}),
    ({"reasoning": {"enabled": False}}, {"reasoning": {"enabled": True}}),
    ({"reasoning_effort": "none"}, {"reasoning_effort": "low"}),
    ({"thinking": {"type": "disabled"}}, {"thinking": {"type": "enabled"}}),
    ({"enable_thinking": False, "reasoning_effort": "high"}, {"thinking": True}),
]


def prompt_of(server, path, fields):
    status, text = server.request("POST", path, {**BODIES[path], **fields})
    assert status == 200, text
    return server.prompt


@pytest.mark.parametrize("path", BODIES)
def test_every_switch_turns_thinking_off_and_on(dialect, path):
    server = dialect("qwen3_5_think")
    for off, on in SWITCHES:
        assert prompt_of(server, path, off).endswith("<think>\n\n</think>\n\n"), off
        assert prompt_of(server, path, on).endswith("assistant\n<think>\n"), on


@pytest.mark.parametrize("path", BODIES)
def test_an_effort_reaches_the_template_under_either_name(hosted, path):
    for fields in ({"reasoning": {"effort": "low"}}, {"reasoning_effort": "low"}):
        assert prompt_of(hosted, path, fields).endswith("assistantlow\n")


def test_only_the_current_turns_reasoning_is_kept_when_asked(hosted):
    call = {"id": "1", "function": {"name": "f"}}
    messages = [
        *user("Hi"),
        {"role": "assistant", "content": "Hello.", "reasoning_content": "Old"},
        *user("Go"),
        {"role": "assistant", "tool_calls": [call], "reasoning_content": "New"},
        {"role": "tool", "content": "Done", "tool_call_id": "1"},
    ]
    create(hosted, messages=messages, extra={"reasoning": {"context": "current_turn"}}, max_tokens=1)
    assert "New" in hosted.prompt and "Old" not in hosted.prompt


def test_verbosity_is_an_instruction(hosted):
    assert "system\nKeep your answers brief.<" in prompt_of(hosted, CHAT, {"verbosity": "low"})
    assert "system" not in prompt_of(hosted, CHAT, {"verbosity": "medium"})
    fields = {"instructions": "Be kind.", "text": {"verbosity": "high"}}
    assert "system\nBe kind.\nGive thorough" in prompt_of(hosted, "/v1/responses", fields)
