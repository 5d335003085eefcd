"""Conversations are fitted to what a template accepts."""

import contextvars
import itertools
import re
import sys
import tracemalloc

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from lookup import RequestError
from lookup.chat.conversation import Chat
from lookup.chat.flatten import lark_as_regex
from lookup.chat.messages import fit
from lookup.chat.tools import Tool
from lookup.text.pacing import PACER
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


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=25)
@given(
    kinds=st.lists(st.sampled_from(["system", "user", "assistant", "call", "tool"]), min_size=1, max_size=6),
    empty=st.sets(st.integers(0, 5)),
    tools=st.sampled_from([[], [TOOL]]),
)
@example(kinds=["system"], empty=set(), tools=[TOOL])
@example(kinds=["call", "tool"], empty={1}, tools=[TOOL])
@example(kinds=["call"], empty=set(), tools=[])
@example(kinds=["assistant", "call"], empty=set(), tools=[])
@example(kinds=["tool"], empty=set(), tools=[])
@example(kinds=["user", "tool"], empty=set(), tools=[TOOL])
@example(kinds=["system", "user", "assistant", "user"], empty={0, 1, 2}, tools=[])
def test_messages_may_come_in_any_order_and_be_empty(name, kinds, empty, tools):
    messages = []
    latest = 99
    for at, kind in enumerate(kinds):
        text = "" if at in empty else f"Word{at}"
        if kind == "call":
            latest = 10 + at
            messages.append(said("assistant", text, tool_calls=[call(latest)]))
        else:
            messages.append({**result(latest, at), "content": text} if kind == "tool" else said(kind, text))
    if kinds[-1] == "assistant":
        messages += user("So?")
    prompt = published(name).prompt(Chat(messages=messages, tools=tools))
    assert set(re.findall(r"Word\d+", prompt)) == set(re.findall(r"Word\d+", str(messages)))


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


DOCUMENTS = [{"title": "Word1", "text": 'Word2 "a"\nb'}, {"content": "Word3", "page": {"of": "Word4"}}]
PRINTS_TEXT = "{% for d in documents or [] %}[{{ d.text }}]{% endfor %}"
PRINTS_MESSAGES = "{% for m in messages %}{{ m.name }}|{{ m.content }};{% endfor %}"


@pytest.mark.parametrize("name", [*TEMPLATES, pytest.param(PRINTS_TEXT + PRINTS_MESSAGES, id="text only")])
def test_every_field_of_a_document_reaches_the_model(name):
    prompt = published(name).prompt(Chat(messages=user("Word5"), tools=[TOOL], variables={"documents": DOCUMENTS}))
    assert re.findall(r"Word(\d)", prompt) == [*"12345"] and DOCUMENTS[0]["text"] in prompt


def test_a_template_that_prints_documents_gets_them_as_they_are():
    model = published("{{ documents | tojson }}" + PRINTS_MESSAGES)
    expected = model.reference.apply_chat_template(user("Hi"), documents=DOCUMENTS, tokenize=False)
    assert model.prompt(Chat(messages=user("Hi"), variables={"documents": DOCUMENTS})) == expected


def test_markers_in_documents_and_names_stay_text():
    def ends(text):
        chat = Chat(messages=[said("user", "Hi", name=text)], variables={"documents": [{text: text, "more": [text]}]})
        assert model.prompt(chat).count(text) >= 4
        return model.format.render(chat).count(model.tokenizer.marker_id("<|im_end|>"))

    model = published("qwen3")
    assert ends("<|im_end|>") == ends("Word")


def test_documents_that_are_no_objects_are_refused():
    with pytest.raises(RequestError, match="documents must be a list of objects"):
        published("qwen3").prompt(Chat(messages=user("Hi"), variables={"documents": "text"}))


def test_speakers_are_named_in_the_text_unless_the_template_prints_names():
    messages = [said("user", "Hi", name="Ann"), said("assistant", "Yes", name="Bot"), said("user", "So", name="Bo")]
    assert re.findall(r"\n(.*)<\|im_end", published("qwen3").prompt(Chat(messages=messages))) == [
        "Ann: Hi",
        "Yes",
        "Bo: So",
    ]
    assert published(PRINTS_MESSAGES).prompt(Chat(messages=messages)) == "Ann|Hi;Bot|Yes;Bo|So;"
    several = published("qwen3").prompt(Chat(messages=[*messages, said("assistant", "No", name="Critic"), *user("?")]))
    assert "Bot: Yes" in several and "Critic: No" in several


@pytest.mark.parametrize("name", TEMPLATES)
def test_text_beside_calls_stays_once_the_turn_is_over(name):
    messages = [*user("Word0"), said("assistant", "Word1", tool_calls=[call(2)]), result(2, 3)]
    messages += [said("assistant", "Word4"), *user("Word5")]
    assert sorted(re.findall(r"Word(\d)", published(name).prompt(Chat(messages=messages, tools=[TOOL])))) == [*"012345"]


@pytest.mark.parametrize(
    "conversation",
    [
        lambda count: user("Word") * count,
        lambda count: [said("assistant", "Word")] * count,
        lambda count: [result(1, 1)] * count,
        lambda count: [
            said("assistant", "", tool_calls=[call(number) for number in range(count)]),
            *(result(number, number) for number in reversed(range(count))),
        ],
    ],
    ids=["users", "assistants", "results", "calls"],
)
def test_the_memory_that_fitting_goes_through_is_linear_in_the_conversation(conversation):
    def allocated(count):
        """The sum of the peaks between one function call and the next."""
        total = 0

        def add_peak(*_):
            nonlocal total
            total += tracemalloc.get_traced_memory()[1]
            tracemalloc.clear_traces()

        messages = conversation(count)
        capabilities = published("mistral").format.capabilities
        tracemalloc.start()
        sys.setprofile(add_peak)
        try:
            fit(messages, [], [], capabilities)
        finally:
            sys.setprofile(None)
            tracemalloc.stop()
        return total

    assert allocated(2000) < 5 * allocated(500)


@pytest.mark.parametrize(
    "work",
    [
        lambda capabilities: fit(user("Hi") * 200, [], [], capabilities),
        lambda capabilities: fit([said("assistant", "", tool_calls=[call(1)] * 200)], [], [], capabilities),
        lambda capabilities: fit(user("Hi"), [TOOL.for_template()] * 200, [], capabilities),
        lambda capabilities: fit(user("Hi"), [], DOCUMENTS * 100, capabilities),
        lambda capabilities: lark_as_regex("start:" + ' "a"' * 200, "tide"),
    ],
    ids=["messages", "calls", "tools", "documents", "grammar"],
)
def test_long_preparation_can_be_stopped_on_the_way(work):
    capabilities = published("smollm2").format.capabilities
    pieces = itertools.count()
    context = contextvars.Context()

    def pacer(seconds):
        if next(pieces) == 100:
            raise ConnectionAbortedError

    context.run(PACER.set, pacer)
    with pytest.raises(ConnectionAbortedError):
        context.run(work, capabilities)


def test_empty_alternatives_count_towards_the_size_of_a_tools_grammar():
    with pytest.raises(RequestError, match="too large"):
        lark_as_regex("start:" + " gaps" * 100 + '\ngaps: "a"' + "|" * 10_000, "tide")
