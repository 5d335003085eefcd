"""A request's log line says why it failed, and holds none of the client's text."""

import logging

import pytest

from tests.support.asking import CHAT, user
from tests.support.dialects import save_dialect
from tests.support.hosting import fail_every_step, hosting
from tests.support.servers import wait_until

HI = {"messages": user("Hi"), "max_tokens": 4}


def logged(server, caplog, path, body, headers=None):
    """The status, and the line's fields."""
    caplog.set_level(logging.INFO, "lookup_server")
    status, _ = server.request("POST", path, body, {"X-Request-Id": "mine", **(headers or {})})
    [line] = wait_until(lambda: [line for line in caplog.messages if "id=mine" in line])
    assert "secret" not in line
    return status, dict(field.split("=") for field in line.partition("id=mine")[2].split())


@pytest.mark.parametrize(
    ("path", "body", "code", "param"),
    [
        (CHAT, b"secret", "invalid_json", None),
        (CHAT, {}, "missing_required_parameter", "messages"),
        (CHAT, {**HI, "temperature": 9}, "invalid_request_error", "temperature"),
        (CHAT, {**HI, "mirostat": 2}, "unsupported_parameter", "mirostat"),
        (CHAT, {**HI, "model": "secret"}, "model_not_found", "model"),
        (CHAT, {"messages": [{"role": "secret", "content": ""}]}, "invalid_value", "messages[0].role"),
        (CHAT, {**HI, "logit_bias": {"31337": "secret"}}, "invalid_value", "logit_bias.*"),
        (CHAT, {**HI, "my secret\nINFO": float("nan")}, "invalid_request_error", "*"),
        (CHAT, {**HI, "stop.secret": "\ud800"}, "invalid_request_error", "stop.*"),
        ("/v1/messages", {**HI, "messages": user("secret" * 500)}, "context_length_exceeded", "messages"),
    ],
)
def test_a_refusal_has_its_code_and_its_param_as_far_as_the_names_are_ours(hosted, caplog, path, body, code, param):
    status, fields = logged(hosted, caplog, path, body)
    assert status in (400, 404) and (fields["code"], fields.get("param")) == (code, param)


@pytest.mark.parametrize(("path", "body"), [(CHAT, HI), ("/v1/messages", HI), ("/v1/responses", {"input": "Hi"})])
def test_an_error_inside_a_stream_has_its_code(hosted, caplog, monkeypatch, path, body):
    fail_every_step(monkeypatch, hosted)
    status, fields = logged(hosted, caplog, path, {**body, "stream": True})
    assert (status, fields["ended"], fields["code"]) == (200, "error", "server_error")


def test_a_refusal_of_access_has_its_code_and_an_answer_has_none(tmp_path, caplog):
    with hosting(save_dialect(tmp_path, "plain"), keys=["right"]) as server:
        assert logged(server, caplog, CHAT, HI, {"x-api-key": "secret"}) == (401, {"code": "invalid_api_key"})
        caplog.clear()
        assert logged(server, caplog, CHAT, HI, {"Origin": "https://secret.example"}) == (403, {"code": "origin"})
        caplog.clear()
        assert "code" not in logged(server, caplog, CHAT, HI, {"x-api-key": "right"})[1]
