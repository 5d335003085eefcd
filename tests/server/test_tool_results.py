"""Results reach the model as their own calls', and damaged calls reach the client whole, on every API."""

import pytest

from tests.support.asking import agreed, user

CITIES = {"a": "Oslo", "b": "Cairo"}
RESULTS = {"b": "Sunny", "a": "Sleet"}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}


def chat():
    calls = [{"id": key, "function": {"name": "weather", "arguments": {"city": city}}} for key, city in CITIES.items()]
    results = [{"role": "tool", "tool_call_id": key, "content": text} for key, text in RESULTS.items()]
    messages = [*user("Hi"), {"role": "assistant", "tool_calls": calls}, *results]
    return "/v1/chat/completions", {"messages": messages, "max_tokens": 1}


def responses():
    calls = [
        {"type": "function_call", "call_id": key, "name": "weather", "arguments": f'{{"city": "{city}"}}'}
        for key, city in CITIES.items()
    ]
    results = [{"type": "function_call_output", "call_id": key, "output": text} for key, text in RESULTS.items()]
    return "/v1/responses", {"input": [*user("Hi"), *calls, *results], "max_output_tokens": 1}


def messages():
    calls = [
        {"type": "tool_use", "id": key, "name": "weather", "input": {"city": city}} for key, city in CITIES.items()
    ]
    results = [{"type": "tool_result", "tool_use_id": key, "content": text} for key, text in RESULTS.items()]
    turns = [*user("Hi"), {"role": "assistant", "content": calls}, {"role": "user", "content": results}]
    return "/v1/messages", {"messages": turns, "max_tokens": 1}


@pytest.mark.parametrize("api", [chat, responses, messages])
def test_results_come_in_the_order_of_the_calls(hosted, api):
    path, body = api()
    hosted.client.post(path.removeprefix("/v1"), body={"model": "tiny", **body}, cast_to=object)
    assert sorted(["Sunny", "Sleet", "Cairo", "Oslo"], key=hosted.prompt.index) == ["Oslo", "Cairo", "Sleet", "Sunny"]


def test_documents_reach_the_model(hosted):
    body = {"model": "tiny", "messages": user("Hi"), "documents": [{"text": "Sleet"}], "max_tokens": 1}
    hosted.client.post("/chat/completions", body=body, cast_to=object)
    assert "Sleet" in hosted.prompt


def test_a_call_without_a_closing_tag_ends_with_tool_calls(dialect):
    server = dialect("qwen3_5_think")
    with server.saying("</think><tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</function>\n</tool_call>"):
        [choice] = agreed(server, tools=[WEATHER], max_tokens=200)
    assert (choice["calls"], choice["finish_reason"]) == ([("weather", '{"city": "Oslo"}')], "tool_calls")


def test_a_value_that_a_stop_string_cuts_is_not_taken_for_a_whole_one(dialect):
    server = dialect("qwen3_5_think")
    value = "Oslo\n</function>\n</tool_call>\nSTOP and Cairo"
    with server.saying(f"</think><tool_call>\n<function=weather>\n<parameter=city>\n{value}\n</parameter>"):
        [choice] = agreed(server, tools=[WEATHER], max_tokens=200, stop="STOP")
    assert choice["finish_reason"] == "length"
