"""Chat and completion streams are not silent while a prompt is computed."""

import json

import pytest

from lookup_server.api import generation
from tests.support.asking import CHAT, create, streamed_text, user
from tests.support.hosting import Gate


@pytest.fixture
def impatient(hosted, monkeypatch):
    monkeypatch.setattr(generation, "PAUSE_SECONDS", 0.001)
    return hosted


@pytest.mark.parametrize(("path", "body"), [(CHAT, {"messages": user("Hi")}), ("/v1/completions", {"prompt": "Hi"})])
def test_comments_come_before_the_first_token(impatient, monkeypatch, path, body):
    gate = Gate(monkeypatch, impatient.engine.runner, "run")
    with impatient.saying("Hello"), impatient.connect() as connection:
        connection.request("POST", path, json.dumps({**body, "stream": True}))
        response = connection.getresponse()
        lines = [response.readline() for _ in range(4)]
        gate.opened.set()
        rest = response.read()
    assert lines == [b": keep-alive\n", b"\n"] * 2
    assert rest.endswith(b"data: [DONE]\n\n")


def test_the_sdk_takes_no_comment_for_a_chunk(impatient):
    with impatient.saying("Hello"):
        chunks = list(create(impatient, "k" * 1900, stream=True))
    assert streamed_text(chunks) == "Hello" and chunks[0].choices[0].delta.content
