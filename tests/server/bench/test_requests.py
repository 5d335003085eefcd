"""What a line of a prompts file makes a server receive."""

import json

import pytest

from lookup import LoadError
from lookup_server.bench.client import Stream
from lookup_server.bench.tasks import load_tasks, user

FUNCTION = {"name": "tide", "parameters": {"type": "object"}, "strict": True}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Brest"}'}}


def task_of(tmp_path, **line):
    (file := tmp_path / "prompts.jsonl").write_text(json.dumps(line))
    [task] = load_tasks(file)
    return task


def test_a_lines_request_fields_are_sent_and_its_other_columns_are_not(bench, peer, tmp_path):
    messages = [user("When?"), {"role": "assistant", "content": "", "tool_calls": [CALL]}]
    messages += [{"role": "tool", "content": "Noon", "name": "tide", "tool_call_id": "1"}]
    settings = {"tools": TOOLS, "tool_choice": "required", "temperature": 0.5, "stop": ["."], "top_k": 3}
    settings |= {"chat_template_kwargs": {"enable_thinking": False}, "repeat_penalty": 1.1, "mirostat": 2}
    others = {"model": "recorded", "stream": False, "source": "log", "reasoning": "Tides turn.", "seed": 1}
    task_of(tmp_path, messages=messages, **settings, **others)
    server = peer()
    bench("--url", server.url, "--prompts", tmp_path / "prompts.jsonl", "--body", '{"seed": 2}')
    body = server.requests[-1]
    assert body.pop("messages")[1:] == messages[1:]
    own = {"model": "theirs", "stream": True, "stream_options": {"include_usage": True}, "max_tokens": 128}
    assert body == {**settings, **own, "seed": 2}


@pytest.mark.parametrize(
    "tools", [json.dumps(TOOLS), [FUNCTION], [{"type": "function", **FUNCTION}], [{**TOOLS[0], "type": "FUNCTION"}]]
)
def test_a_data_sets_tools_are_sent_in_openais_form(tmp_path, tools):
    assert task_of(tmp_path, prompt="When?", tools=tools).fields == {"tools": TOOLS}


def test_a_system_column_and_an_answer_to_continue_stay_in_the_prompt(tmp_path):
    task = task_of(tmp_path, system="Be brief.", turns=["One", "Two"])
    assert (task.messages, task.later_turns) == ([{"role": "system", "content": "Be brief."}, user("One")], ["Two"])
    messages = [user("When?"), {"role": "assistant", "content": "At"}]
    assert task_of(tmp_path, messages=messages, continue_final_message=True).messages == messages


def test_a_streamed_call_is_timed_and_compared_as_text_is():
    stream = Stream(0.0)
    for now, function in enumerate([{"name": "tide", "arguments": ""}, {"arguments": "{}"}], 1):
        stream.add({"choices": [{"delta": {"tool_calls": [{"index": 0, "function": function}]}}]}, now)
    assert stream.pieces == [(1, "tide"), (2, "{}")]


def test_prompts_in_another_encoding_need_its_name(bench, peer, tmp_path):
    (file := tmp_path / "prompts.jsonl").write_bytes('{"prompt": "café"}'.encode("cp1252"))
    server = peer()
    with pytest.raises(LoadError, match=r"prompts.jsonl, line 1: the byte 0xE9 at offset 15"):
        bench("--url", server.url, "--prompts", file)
    bench("--url", server.url, "--prompts", file, "--encoding", "Windows-1252")
    assert server.prompts[-1].endswith("café")
