"""The model gets each result as its own call's."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lookup.chat.conversation import Chat
from lookup.chat.tools import Tool
from tests.support.asking import user
from tests.support.published import published

TOOLS = [Tool(name, "A tool.", {"type": "object", "properties": {"key": {"type": "string"}}}) for name in ("f", "g")]
WITH_IDS = (
    "{% for m in messages %}{{ m.role }} {{ m.tool_call_id }} {{ m.content }}{% for c in m.tool_calls or [] %}"
    "{{ c.id }}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}\n{% endfor %}{{ tools }}"
)
TEMPLATES = [
    *("qwen3", "qwen3_5_think", "gemma", "gemma4", "gptoss", "glm4moe", "glm5_3", "lfm2", "llama3_1"),
    *("mistral", "mistral_medium_3_5", "deepseekv3_v5", "deepseekv4_1_flash", "smollm2", "inkling"),
]


def calling(*calls):
    """Each call is its id, a number, and perhaps its tool's name."""

    def call(call_id, number, name="f"):
        return {"id": call_id, "type": "function", "function": {"name": name, "arguments": {"key": f"Call{number}"}}}

    return {"role": "assistant", "content": "", "tool_calls": [call(*each) for each in calls]}


def result(call_id, number, **fields):
    ids = {} if call_id is None else {"tool_call_id": call_id}
    return {"role": "tool", "content": f"Result{number}", **ids, **fields}


def said(role, number):
    return {"role": role, "content": f"Text{number}"}


def prompt(name, messages):
    return published(name).prompt(Chat(messages=[*user("Hi"), *messages], tools=TOOLS))


def outline(text):
    """C is a call, R a result, T other text, - a missing result and ? the note before one that has no call."""
    found = re.findall(r"([CRT])(?:all|esult|ext)(\d+)|(No result was)|(none of the calls)", text)
    return " ".join(kind + number or ("-" if missing else "?") for kind, number, missing, _ in found)


TWO = calling(("a", 1), ("b", 2, "g"))
CASES = {
    "reversed": ([TWO, result("b", 2), result("a", 1)], "C1 C2 R1 R2"),
    "first missing": ([TWO, result("b", 2)], "C1 C2 - R2"),
    "last missing": ([TWO, result("a", 1)], "C1 C2 R1 -"),
    "all missing": ([TWO, said("user", 3)], "C1 C2 T3"),
    "unknown id": ([TWO, result("z", 9), result("a", 1)], "C1 C2 R1 - ? R9"),
    "a client's own ids": ([TWO, result("y", 1), result("z", 2)], "C1 C2 R1 R2"),
    "no ids": ([TWO, result(None, 1), result("", 2)], "C1 C2 R1 R2"),
    "one id": ([TWO, result(None, 2), result("a", 1)], "C1 C2 R1 R2"),
    "names": ([TWO, result(None, 2, name="g"), result(None, 1)], "C1 C2 R1 R2"),
    "another name": ([calling(("a", 1)), result(None, 9, name="h")], "C1 - ? R9"),
    "namespace": ([calling(("a", 1), ("b", 2, "n.g")), result(None, 2, name="g")], "C1 C2 - R2"),
    "one too many": ([calling(("a", 1)), result("a", 1), result(None, 9)], "C1 R1 ? R9"),
    "equal ids": ([calling(("a", 1), ("a", 2, "g")), result("a", 2, name="g"), result("a", 1)], "C1 C2 R1 R2"),
    "between": ([TWO, result("b", 2), said("user", 3), said("system", 4), result("a", 1)], "C1 C2 R1 R2 T3 T4"),
    "reused ids": (
        [TWO, result("a", 1), calling(("b", 3), ("a", 4)), result("a", 4), result("b", 3)],
        "C1 C2 R1 - C3 C4 R3 R4",
    ),
    "late": ([TWO, result("b", 2), calling(("c", 3)), result("a", 1), result("c", 3)], "C1 C2 R1 R2 C3 R3"),
    "split answer": ([calling(("a", 1)), calling(("b", 2)), result("b", 2), result("a", 1)], "C1 C2 R1 R2"),
    "retried": ([calling(("a", 1)), calling(("a", 2)), result("a", 2)], "C1 - C2 R2"),
    "text after the call": ([calling(("a", 1)), said("assistant", 2), result("a", 1)], "T2 C1 R1"),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ["qwen3", "smollm2"])
def test_results_stand_in_the_order_of_their_calls(name, case):
    messages, expected = CASES[case]
    assert outline(prompt(name, messages)) == expected


def test_two_results_of_one_call_are_one_result():
    text = prompt("qwen3", [TWO, result("a", 1), result("b", 2), result("a", 3)])
    assert re.findall(r"<tool_response>\n(R[^<]*)\n<", text) == ["Result1\n\nResult3", "Result2"]


@pytest.mark.parametrize("call_id", ["", "same"])
def test_a_template_that_looks_calls_up_by_id_finds_the_right_one(call_id):
    messages = [calling((call_id, 1), (call_id, 2, "g")), result(call_id, 1), result(call_id, 2)]
    assert re.findall(r"response:(\w)\W+value\W+Result(\d)", prompt("gemma4", messages)) == [("f", "1"), ("g", "2")]
    text = prompt(WITH_IDS, messages * 2)
    ids = re.findall(r"(\w+)<tool_call>", text)
    assert len(set(ids)) == 4 and re.findall(r"tool (\w+) Result", text) == ids


def test_a_result_without_any_call_keeps_its_name():
    assert "clock: Result1" in prompt("qwen3", [result(None, 1, name="clock")])


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=12)
@given(data=st.data(), sizes=st.lists(st.integers(1, 3), min_size=1, max_size=3))
def test_under_every_template_the_nth_result_is_the_nth_calls(name, data, sizes):
    messages = []
    expected = []
    for turn, size in enumerate(sizes):
        calls = [(f"id{at}", 10 * turn + at) for at in range(size)]
        answered = data.draw(st.lists(st.sampled_from(calls), min_size=1, unique=True))
        others = data.draw(st.lists(st.sampled_from([said("user", 0), said("system", 0)]), max_size=1))
        messages += [calling(*calls), *data.draw(st.permutations([*(result(*call) for call in answered), *others]))]
        expected += [f"R{call[1]}" if call in answered else "-" for call in calls]
    parts = outline(prompt(name, messages)).split()
    assert [part for part in parts if part[0] in "R-"] == expected
