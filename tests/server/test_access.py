"""Keys, origins, request ids and the log, and what one client can learn of another's text."""

import json
import logging

import openai
import pytest

from tests.support.asking import CHAT, chat_arguments, user
from tests.support.hosting import hosting

ORIGIN = "https://app.example"
BODY = {"messages": user("A private matter"), "max_tokens": 2}
KEY = {"Authorization": "Bearer first"}


@pytest.fixture(scope="module")
def guarded(tiny):
    """Requests ask for `auto` themselves, so that no base table is computed, and adds drafts, between two of them."""
    with hosting(tiny(), keys=["first", "second"], origins=[ORIGIN], speculation="off") as hosted:
        yield hosted


def exchange(server, method, path, body, headers):
    with server.connect() as connection:
        connection.request(method, path, json.dumps(body), headers)
        response = connection.getresponse()
        response.read()
        return response


def test_each_key_opens_the_api_and_health_and_metrics_need_none(guarded):
    for key in ("first", "second"):
        assert guarded.client.with_options(api_key=key).models.list().data
    with pytest.raises(openai.AuthenticationError):
        guarded.client.with_options(api_key="firs").models.list()
    for path in (CHAT, "/v1/completions", "/v1/responses", "/tokenize", "/detokenize"):
        assert guarded.request("POST", path, BODY)[0] == 401
    assert [guarded.request("GET", path)[0] for path in ("/health", "/metrics")] == [200, 200]


def test_only_the_allowed_origin_gets_in(guarded):
    preflight = {"Origin": ORIGIN, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "a"}
    for method, headers in (("OPTIONS", preflight), ("POST", {"Origin": ORIGIN, **KEY})):
        response = exchange(guarded, method, CHAT, BODY, headers)
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, ORIGIN)
    assert guarded.request("POST", CHAT, BODY, {"Origin": "https://other.example", **KEY})[0] == 403


def test_a_request_has_an_id_and_one_log_line_with_no_text_or_key(guarded, caplog):
    caplog.set_level(logging.INFO, "lookup_server")
    assert exchange(guarded, "POST", CHAT, BODY, {**KEY, "X-Request-Id": "mine-1"}).headers["X-Request-Id"] == "mine-1"
    made = exchange(guarded, "POST", CHAT, BODY, {"X-Request-Id": "two words"}).headers["X-Request-Id"]
    guarded.wait_until_idle()
    answered, refused = [line for line in caplog.messages if CHAT in line]
    assert " 200 " in answered and "id=mine-1" in answered and "completion_tokens=2" in answered
    assert " 401 " in refused and made.startswith("req_") and made in refused
    assert "private" not in caplog.text and "first" not in caplog.text


def test_caches_and_drafts_never_cross_a_key_or_a_salt(guarded):
    def traces(key, salt):
        """Whether the prompt was cached, the history drafted from, and a third of the tokens drafted at all."""
        extra = {"cache_salt": salt, "return_token_sources": True, "ignore_eos": True}
        arguments = chat_arguments(guarded, "A secret", extra=extra, max_tokens=60)
        completion = guarded.client.with_options(api_key=key).chat.completions.create(**arguments)
        sources = [token["source"] for token in completion.choices[0].token_sources]
        return completion.usage.prompt_tokens_details.cached_tokens > 0, "history" in sources, sources.count(None) < 40

    assert traces("first", "a") == (False, False, False)
    assert traces("first", "a") == (True, True, True)
    for key, salt in (("second", "a"), ("first", "b"), ("second", "b"), ("second", "")):
        assert traces(key, salt) == (False, False, False)
