"""What a server shows of its trained drafter."""

import json

import pytest

from lookup_server.metrics import DrafterTime
from tests.support.asking import CHAT, user
from tests.support.hosting import hosting
from tests.support.servers import run_lookup, serving

ROUTES = {
    CHAT: {"messages": user("Hi")},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": user("Hi")},
}


@pytest.fixture(scope="module")
def drafting(tiny):
    """The model is its own draft model, so the guesses are right."""
    with hosting(tiny(), draft_model=tiny()) as running:
        yield running


def ask(server, mode, route=CHAT, **fields):
    settings = {"max_tokens": 60, "temperature": 0, "ignore_eos": True, "speculation": {"mode": mode}}
    status, text = server.request("POST", route, {**ROUTES[route], **settings, **fields})
    assert status == 200, text
    return json.loads(text)


@pytest.mark.parametrize("route", ROUTES)
def test_every_api_reports_the_drafters_tokens_and_time(drafting, route):
    figures = ask(drafting, "drafter", route)["metrics"]["speculative_decoding"]
    assert figures["num_accepted_drafter_tokens"] == figures["num_accepted_draft_tokens"] > 0
    assert figures["drafter_seconds_per_step"] > 0


@pytest.mark.parametrize(("mode", "drafts"), [("drafter", True), ("lookup", False), ("off", False)])
def test_the_sources_and_the_counters_agree_with_the_usage(drafting, mode, drafts):
    def counters():
        drafting.wait_until_idle()
        return (
            drafting.metric("spec_decode_num_accepted_tokens_total", source="drafter"),
            drafting.metric("spec_decode_drafter_passes_total"),
        )

    accepted_before, passes_before = counters()
    answer = ask(drafting, mode, return_token_sources=True)
    accepted, passes = counters()
    credited = [each["source"] for each in answer["choices"][0]["token_sources"]].count("drafter")
    assert answer["metrics"]["speculative_decoding"]["num_accepted_drafter_tokens"] == credited
    assert accepted - accepted_before == credited
    assert (credited > 0, passes > passes_before) == (drafts, drafts)


def test_the_time_per_step_counts_only_what_came_after_the_request():
    assert DrafterTime(seconds=5, steps=14).per_step_since(DrafterTime(seconds=3, steps=10)) == 0.5
    assert DrafterTime(seconds=3, steps=10).per_step_since(DrafterTime(seconds=3, steps=10)) == 0


def test_a_server_without_one_says_so(hosted):
    assert hosted.client.models.list().data[0].drafter is None
    assert hosted.metric("info", drafter="", drafter_kind="") == 1
    status, text = hosted.request("POST", CHAT, {"messages": user("Hi"), "speculation": {"mode": "drafter"}})
    assert status == 400 and "drafter" in json.loads(text)["error"]["message"]


def test_an_engine_in_its_own_process_names_and_counts_its_drafter(tiny):
    with serving(tiny(), "-md", tiny(), "--engine-process", "on", "--device", "cpu", "--threads", 1) as server:
        assert f"drafter      {tiny()} (draft model)\n" in server.log
        assert server.client.models.list().data[0].drafter == {"name": str(tiny()), "kind": "draft model"}
        assert server.metric("info", drafter=tiny().name, drafter_kind="draft model") == 1
        assert ask(server, "drafter")["choices"] == ask(server, "off")["choices"]
        assert server.metric("spec_decode_drafter_passes_total") > 0
        assert 0 < server.metric("spec_decode_drafter_seconds_total") < server.metric("step_time_seconds_sum")


def test_a_drafter_that_is_not_there_stops_the_start(tiny, tmp_path):
    result = run_lookup("serve", tiny(), "--port", 0, "--device", "cpu", "-md", tmp_path / "missing.gguf")
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "missing.gguf" in result.stderr.splitlines()[-1]
