"""Conversations are fitted to what a template accepts."""

import re

import pytest
from transformers import AutoTokenizer

from lookup.chat.conversation import Chat
from lookup.chat.tools import Tool
from tests.support.asking import user
from tests.support.published import published

TOOL = Tool("tide", "A port's tides.", {"type": "object", "properties": {"port": {"type": "string"}}})


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(number, arguments=None):
    function = {"name": "tide", "arguments": arguments or {"port": f"Word{number}"}}
    return {"id": f"call_{number:024}", "type": "function", "function": function}


def result(number, word):
    return said("tool", f"Word{word}", tool_call_id=call(number)["id"])


AWKWARD = [
    said("system", "Word0"),
    said("system", "Word1"),
    said("assistant", "Word2"),
    result(99, 3),
    said("user", "Word4"),
    said("user", "Word5"),
    said("assistant", "Word6"),
    said("assistant", "Word7"),
    said("system", "Word8"),
    said("user", "Word9"),
    said("assistant", "Word10", reasoning_content="Hm.", tool_calls=[call(11), call(12, '{"port": "Word12')]),
    result(11, 13),
    said("system", "Word14"),
    result(12, 15),
    said("user", "Word16"),
]
TEMPLATES = [
    *("qwen3", "qwen3_5_think", "qwen3_coder", "gemma", "gemma4", "gptoss", "glm4moe", "lfm2", "lfm2_2_5_v4"),
    *("llama3_1", "mistral", "mistral_v2", "mistral_medium_3_5", "deepseek_r1_distill", "deepseekv3_v5"),
    *("phi3", "cohere2", "smollm2", "smolvlm", "inkling"),
]


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_message_is_dropped_or_refused(name):
    prompt = published(name).prompt(Chat(messages=AWKWARD, tools=[TOOL]))
    assert sorted(map(int, re.findall(r"Word(\d+)", prompt))) == list(range(17))
    assert "s tides." in prompt
    assert "Word0" in published(name).prompt(Chat(messages=AWKWARD[:1]))


@pytest.mark.parametrize("name", ["qwen3_5_think", "gptoss"])
def test_a_later_system_message_leaves_the_prompt_before_it_as_it_was(name):
    first = published(name).prompt(Chat(messages=[AWKWARD[0], *user("Hi")]))
    later = published(name).prompt(Chat(messages=[AWKWARD[0], *user("Hi"), AWKWARD[6], AWKWARD[8], *user("So?")]))
    assert later.startswith(first[: first.index("Hi") + 2]) and later.index("Word6") < later.index("Word8")


def test_turns_are_merged_for_templates_that_insist_on_taking_turns():
    assert "[INST] Word4\n\nWord5 [/INST]" in published("mistral").prompt(Chat(messages=AWKWARD[4:6]))
    assert "user\nWord0\n\nWord4<end" in published("gemma").prompt(Chat(messages=[AWKWARD[0], AWKWARD[4]]))


def test_each_result_follows_its_own_call_where_a_message_holds_one():
    messages = [*user("Hi"), said("assistant", "", tool_calls=[call(1), call(3)]), result(3, 4), result(1, 2)]
    assert re.findall(r"Word(\d)", published("gptoss").prompt(Chat(messages=messages, tools=[TOOL]))) == [*"1234"]


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("lfm2", "<|tool_call_start|>[tide(port='Word1')]<|tool_call_end|>"),
        ("smollm2", '<tool_call>\n{"name": "tide", "arguments": {"port": "Word1"}}\n</tool_call>'),
    ],
)
def test_calls_are_written_out_for_a_template_that_would_drop_them(name, written):
    messages = [*user("Hi"), said("assistant", "", tool_calls=[call(1)]), result(1, 2)]
    assert written in published(name).prompt(Chat(messages=messages, tools=[TOOL]))


def test_reasoning_goes_in_a_part_for_a_template_that_takes_it_only_so():
    template = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}"
        "{% endfor %}{% endif %}{% endfor %}"
    )
    messages = [*user("Hi"), said("assistant", "Yes.", reasoning_content="Hm."), *user("So?")]
    assert published(template).prompt(Chat(messages=messages)) == "Hi[THINK]Hm.[/THINK]Yes.So?"


def test_smollm3_gets_its_own_tool_section_and_every_system_message():
    model = published(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM3-3B").chat_template)
    options = {"tools": [TOOL.for_template()], "add_generation_prompt": True, "tokenize": False}
    expected = model.reference.apply_chat_template([said("system", "Word0\n\nWord1"), *user("Hi")], **options)
    prompt = model.format.render(Chat(messages=[*AWKWARD[:2], *user("Hi")], tools=[TOOL]))
    assert prompt == model.tokenizer.encode_fragment(expected) and model.tokenizer.marker_id("<tool_call>") in prompt


def test_the_reasoning_behind_a_call_is_written_out_with_it_for_smollm3():
    model = published(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM3-3B").chat_template)
    messages = [*user("Hi"), said("assistant", "", reasoning_content="Hm.", tool_calls=[call(1)]), result(1, 2)]
    assert "assistant\n<think>\nHm.\n</think>\n<tool_call>" in model.prompt(Chat(messages=messages, tools=[TOOL]))
