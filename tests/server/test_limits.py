"""Past each stated limit, a 4xx names it."""

import json

import pytest

from lookup.text.matcher import LimitError
from tests.support.asking import CHAT, user
from tests.support.servers import wait_until

COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
GOOD = {"messages": user("Hi"), "prompt": "Hi", "max_tokens": 1}


def nested(depth, key):
    return {key: nested(depth - 1, key)} if depth else {}


def under(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def tools(count):
    return [{"type": "function", "function": {"name": f"f{number}"}} for number in range(count)]


def part(kind):
    return {"messages": user([{"type": kind}])}


REFUSED = {
    "depth": (CHAT, {"metadata": nested(128, "a")}, "metadata", "128 levels"),
    "objects": (CHAT, {"metadata": [[]] * 100_000}, "metadata", "100000 objects"),
    "values": (CHAT, {"metadata": [0] * 2**21}, None, "2097152 JSON values"),
    "schema depth": (CHAT, under(nested(64, "items")), "response_format", "64 levels"),
    "schema size": (CHAT, under({"enum": [0] * 10_000}), "response_format", "10000 JSON values"),
    "messages": (CHAT, {"messages": user("") * 10_001}, "messages", "10000"),
    "tools": (CHAT, {"tools": tools(513)}, "tools", "512"),
    "n": (CHAT, {"n": 129}, "n", "128"),
    "stops": (CHAT, {"stop": ["a"] * 65}, "stop", "64"),
    "stop length": (CHAT, {"stop": "a" * 1025}, "stop", "1024"),
    "stop ids": (CHAT, {"stop_token_ids": [1] * 1025}, "stop_token_ids", "1024"),
    "biases": (CHAT, {"logit_bias": dict.fromkeys(range(4097), 1)}, "logit_bias", "4096"),
    "bias id": (CHAT, {"logit_bias": {272: 1}}, "logit_bias", "0 to 271"),
    "bias key": (CHAT, {"logit_bias": {"the": 1}}, "logit_bias", "token ids"),
    "bias value": (CHAT, {"logit_bias": {1: 101}}, "logit_bias", "-100 to 100"),
    "top logprobs": (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs", "20"),
    "prediction": (CHAT, {"prediction": {"content": "a" * (2**18 + 1)}}, "prediction", "262144"),
    "salt": (CHAT, {"cache_salt": "a" * 1025}, "cache_salt", "1024"),
    "audio": (CHAT, part("input_audio"), "messages[0].content[0]", "input_audio"),
    "file": (CHAT, part("file"), "messages[0].content[0]", "file"),
    "custom tool": (CHAT, {"tools": [{"type": "custom"}]}, "tools[0]", "custom"),
    "same name": (CHAT, {"tools": tools(1) * 2}, "tools", "same name"),
    "unknown tool": (CHAT, {"tools": tools(1), "tool_choice": {"function": {"name": "g"}}}, "tool_choice", "'g'"),
    "no tool": (CHAT, {"tool_choice": "required"}, "tool_choice", "no tools"),
    "other template": (CHAT, {"chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs", "variable"),
    "rejected": (CHAT, {"chat_template_kwargs": {"refuse": True}}, "messages", "Not like this"),
    "prompt id": (COMPLETIONS, {"prompt": [1, -1]}, "prompt", "0 to 271"),
    "empty prompt": (COMPLETIONS, {"prompt": ""}, "prompt", "empty"),
    "batch": (COMPLETIONS, {"prompt": ["a"] * 65, "n": 2}, "prompt", "128"),
    "bad one in a batch": (COMPLETIONS, {"prompt": [[1], [272]], "max_tokens": 999}, "prompt", "0 to 271"),
    "echo": (COMPLETIONS, {"prompt": "a" * 2000, "n": 128, "echo": True, "logprobs": 20}, "logprobs", "256 MiB"),
    "long input": (RESPONSES, {"prompt": None, "input": "a" * 2048}, "input", "maximum context length is 2048"),
    "built-in tool": (RESPONSES, {"prompt": None, "input": "a", "tool_choice": {"type": "mcp"}}, "tool_choice", "mcp"),
    "token": ("/detokenize", {"tokens": [10**30]}, "tokens", "token ids"),
    "text and messages": ("/tokenize", {}, "prompt", "either"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_400_names_the_field_and_the_cause(dialect, case):
    server = dialect("mistral")
    (path, fields, param, cause) = REFUSED[case]
    status, text = server.request("POST", path, {**GOOD, **fields, "stream": True})
    error = json.loads(text)["error"]
    assert (status, error["param"]) == (400, param) and cause in error["message"], error
    server.wait_until_idle()


def test_the_limits_themselves_are_accepted(hosted):
    fields = {"n": 128, "stop": ["a" * 1024] * 64, "metadata": nested(126, "a"), **under(nested(63, "items"))}
    status, text = hosted.request("POST", CHAT, {**GOOD, **fields})
    assert status == 200 and len(json.loads(text)["choices"]) == 128


def test_too_large_a_body_is_refused_by_its_length_or_as_it_arrives(hosted):
    status, text = hosted.request("POST", CHAT, b"", {"Content-Length": 2**25 + 1})
    assert status == 413 and "32 MiB" in text
    with hosted.connect() as connection:
        connection.request("POST", CHAT, iter([b" " * 2**20] * 33))
        assert connection.getresponse().status == 413
    wait_until(lambda: hosted.models.in_flight.held == 0)


def test_too_large_an_answer_is_given_up(hosted, monkeypatch):
    monkeypatch.setattr("lookup_server.api.generation.MAX_WHOLE_BYTES", 2**12)
    status, text = hosted.request("POST", CHAT, {**GOOD, "max_tokens": 999, "ignore_eos": True})
    assert status == 400 and "Stream it" in text
    hosted.wait_until_idle()


def test_bodies_in_flight_are_bounded_together(hosted, monkeypatch):
    monkeypatch.setattr("lookup_server.http.in_flight.BUDGET_BYTES", 2**18 + 2**17 - 1)
    with hosted.connect() as connection:
        connection.request("POST", CHAT, b" " * 2**18, {"Content-Length": 2**19})
        wait_until(lambda: hosted.models.in_flight.held > 2**18 + 2**16 - 1)
        assert hosted.request("POST", CHAT, GOOD)[0] == 429
    wait_until(lambda: hosted.models.in_flight.held == 0)
    assert hosted.request("POST", CHAT, GOOD)[0] == 200


def test_a_body_that_never_arrives_times_out(hosted, monkeypatch):
    monkeypatch.setattr("lookup_server.api.preprocessing.BODY_SECONDS", 0.1)
    assert hosted.request("POST", CHAT, b"{", {"Content-Length": 9})[0] == 408


def test_a_schema_that_outgrows_the_parser_in_mid_answer_is_the_clients_mistake(dialect, monkeypatch):
    def at_a_limit(parser):
        raise LimitError("too many items")

    plain = dialect("plain")
    monkeypatch.setattr("lookup.text.matcher.compute_allowed", at_a_limit)
    status, text = plain.request("POST", CHAT, {**GOOD, "max_tokens": 9, **under({"type": "string"})})
    assert (status, json.loads(text)["error"]["param"]) == (400, "response_format") and "too many items" in text
