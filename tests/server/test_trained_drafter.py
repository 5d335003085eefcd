"""What a server shows of its trained drafter."""

import json
import sys

import pytest

from lookup.spec_decode.costs import StepCosts
from lookup.spec_decode.proposers.trained import TrainedProposer
from lookup.spec_decode.trained.profile import DrafterCosts
from lookup_server.launch import load_engine
from lookup_server.metrics import DrafterTime
from tests.conftest import with_cheap_nodes
from tests.support.asking import CHAT, user
from tests.support.hosting import hosting
from tests.support.servers import serving

ROUTES = {
    CHAT: {"messages": user("Hi")},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": user("Hi")},
}


# `lookup`, with an engine whose costs are fixed.
_PROGRAM = """
import functools
from lookup_server import launch
from lookup_server.cli.main import main
from tests.server.test_trained_drafter import load_with_fixed_costs
launch.launch = functools.partial(launch.launch, load=load_with_fixed_costs)
main()
"""


def with_cheap_passes(engine):
    """So that the drafter runs however busy the machine is."""
    costs = StepCosts.from_formula(lambda nodes: 0.02 + nodes / 10_000, engine.runner.drafter.max_nodes)
    engine.speculator.proposer(TrainedProposer).set_costs(DrafterCosts(costs, costs, 0.0), learns=False)
    return engine


def load_with_fixed_costs(model, options, progress):
    return with_cheap_passes(with_cheap_nodes(load_engine(model, options, progress)))


@pytest.fixture(scope="module")
def drafting(tiny):
    """The model is its own draft model, so the guesses are right."""
    with hosting(tiny(), draft_model=tiny()) as running:
        with_cheap_passes(running.engine)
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


def test_an_engine_in_its_own_process_names_and_counts_its_drafter(tiny, monkeypatch):
    monkeypatch.setattr("tests.support.servers.LOOKUP", [sys.executable, "-c", _PROGRAM])
    with serving(tiny(), "--draft-model", tiny(), "--engine-process", "on", "--device=cpu", "--threads=1") as server:
        assert f"drafter      {tiny()} (draft model)\n" in server.log
        assert server.client.models.list().data[0].drafter == {"name": str(tiny()), "kind": "draft model"}
        assert server.metric("info", drafter=tiny().name, drafter_kind="draft model") == 1
        assert ask(server, "drafter")["choices"] == ask(server, "off")["choices"]
        assert server.metric("spec_decode_drafter_passes_total") > 0
        assert 0 < server.metric("spec_decode_drafter_seconds_total") < server.metric("step_time_seconds_sum")
