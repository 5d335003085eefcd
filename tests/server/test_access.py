"""Keys, origins, request ids and the log, and what one client can learn of another's text."""

import json
import logging
import re
import socket
import uuid

import openai
import pytest

from lookup_server.config import ServerConfig
from lookup_server.launch import _host_names
from lookup_server.metrics import Metrics, model_label, render
from tests.support.asking import CHAT, chat_arguments, user
from tests.support.hosting import hosting
from tests.support.servers import serving

ORIGIN = "https://app.example"
BODY = {"messages": user("A private matter"), "max_tokens": 2}
KEY = {"Authorization": "Bearer first"}


@pytest.fixture(scope="module")
def guarded(tiny):
    """Requests ask for `auto` themselves, so that no bigram table is computed between two of them to add drafts."""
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


@pytest.fixture(scope="module")
def keyless(tiny):
    with hosting(tiny(), origins=[ORIGIN]) as hosted:
        yield hosted


@pytest.mark.parametrize("mode", ["off", "auto"])
def test_keys_part_tenants_even_when_none_is_checked(keyless, mode):
    body = {**BODY, "messages": user(uuid.uuid4().hex), "speculation": {"mode": mode}}

    def is_cached(headers):
        usage = json.loads(keyless.request("POST", CHAT, body, headers)[1])["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 30

    tenants = [
        {},
        {"Authorization": "Bearer a"},
        {"Authorization": "Bearer b"},
        {"x-api-key": "c"},
        {"Authorization": "Bearer a", "x-api-key": "d"},
        {"Authorization": "Bearer e", "x-api-key": "c"},
        {"Authorization": "Basic YTpi"},
    ]
    assert [is_cached(headers) for headers in tenants * 2] == [False] * len(tenants) + [True] * len(tenants)
    assert is_cached({"x-api-key": "a"}) and is_cached({"Authorization": "bearer c", "x-api-key": "c"})


def test_the_salts_that_saved_histories_hold_stay_the_same(guarded, keyless, monkeypatch):
    salts = []
    for server, headers in ((guarded, KEY), (keyless, KEY), (keyless, {})):

        def submit(prompt, params, *others, submit=server.engine.submit, **named):
            salts.append(params.cache_salt)
            return submit(prompt, params, *others, **named)

        with monkeypatch.context() as patch:
            patch.setattr(server.engine, "submit", submit)
            server.request("POST", CHAT, {**BODY, "cache_salt": "s"}, headers)
    digest = "a7937b64b8caa58f03721bb6bacf5c78cb235febe0e70b1b84cd99541461a08e"
    assert salts == [f"{digest}:s", f"{digest}:s", ":s"]


def status_under_name(server, method, host, scheme=None, **headers):
    """A request to the test's own server, with the headers that it would have under another name."""
    host = host.replace("PORT", str(server.port))
    headers = {"Host": host, **({"Origin": f"{scheme}://{host}"} if scheme else {}), **headers}
    path, body = (CHAT, BODY) if method == "POST" else ("/v1/models", None)
    return server.request(method, path, body, headers)[0]


@pytest.mark.parametrize(
    ("method", "host", "scheme", "headers"),
    [
        ("POST", "site.example:PORT", "http", {}),
        ("POST", "site.example:8000", "http", {}),  # a forwarded port
        ("POST", "site.example", "http", {}),
        ("POST", "site.example:8000", "http", {"X-Forwarded-For": "127.0.0.1"}),
        ("POST", "LOCALHOST.site.example.:PORT", "http", {}),
        ("POST", "127.0.0.1.site.example:PORT", "http", {}),
        ("GET", "site.example:PORT", None, {}),
    ],
)
def test_a_page_whose_name_leads_to_loopback_is_refused(keyless, method, host, scheme, headers):
    assert status_under_name(keyless, method, host, scheme, **headers) == 403


@pytest.mark.parametrize(
    ("method", "host", "scheme", "headers"),
    [
        ("POST", "localhost:PORT", "http", {}),
        ("POST", "[::1]:PORT", "http", {}),
        ("POST", "192.0.2.1:PORT", "http", {}),
        ("POST", f"{socket.gethostname()}:PORT", "http", {}),
        ("POST", "app.example:PORT", "http", {}),  # an allowed origin's
        ("GET", "lookup:PORT", None, {}),  # Prometheus and the router
        ("GET", "host.docker.internal:PORT", None, {}),
        ("POST", "llm.example:PORT", None, {}),  # no browser
        ("GET", "llm.example", None, {}),  # The rest are through a proxy.
        ("POST", "llm.example:8443", "https", {}),
        ("POST", "llm.example", "http", {"X-Forwarded-For": "192.0.2.1"}),
    ],
)
def test_local_names_programs_and_proxies_get_in(keyless, method, host, scheme, headers):
    assert status_under_name(keyless, method, host, scheme, **headers) == 200


def test_beyond_loopback_names_are_checked_only_if_some_are_given():
    assert _host_names(ServerConfig(host="mine.example", port=0), "127.0.0.1") == ["mine.example"]
    assert _host_names(ServerConfig(host="::", port=0), "::") is None
    assert _host_names(ServerConfig(host="::", port=0, allowed_hosts=["a.example"]), "::") == ["::", "a.example"]


def test_with_a_key_any_name_will_do(guarded):
    assert status_under_name(guarded, "POST", "site.example:PORT", "http", **KEY) == 200


def test_a_server_that_has_just_moved_needs_its_key_and_shows_no_path_without_it(tiny):
    with serving(tiny(), "--threads", 1, "--no-webui", env={"VLLM_API_KEY": "first"}) as server:
        for path in ("/v1/models", "/version", "/openapi.json"):
            assert [server.request("GET", path, None, headers)[0] for headers in ({}, KEY)] == [401, 200]
        for path in ("/", "/health", "/metrics", "/v1/models/other"):
            assert str(tiny().parent) not in server.request("GET", path)[1]
        assert server.metric("info", model_name=tiny().name) == 1
        assert server.request("GET", "/")[0] == 404


def test_the_version_and_the_schemas_need_the_key(guarded):
    assert [guarded.request("GET", path)[0] for path in ("/version", "/openapi.json")] == [401, 401]


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("/home/ann/model/", "model"),
        ("ann/model", "model"),
        ("./ann/model:Q4_K_M", "model:Q4_K_M"),
        ("~/ann/m.gguf", "m.gguf"),
        ("owner/repo:Q4_K_M", "owner/repo:Q4_K_M"),
    ],
)
def test_metrics_name_a_local_model_without_its_folders(keyless, monkeypatch, tmp_path, name, label):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ann" / "model").mkdir(parents=True)
    text = render([Metrics(model_label(name, ()), keyless.engine.status)]).decode()
    assert set(re.findall(r'model_name="(.*?)"', text)) == {label}
