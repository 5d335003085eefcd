"""Against stand-ins for other people's servers."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import httpx2
import pytest

from lookup import LoadError
from lookup_server.bench.client import Endpoint
from lookup_server.bench.entrant import Entrant, probe_entrant
from lookup_server.bench.race import Race, task_rounds
from lookup_server.bench.record import new_results
from lookup_server.bench.tasks import Task, user
from tests.support.peers import OPENAI_FIELDS
from tests.support.servers import LOOKUP, run_lookup, wait_until

ONE_TURN = ("--bucket", "edit-heavy")


@pytest.fixture
def prompts(tmp_path):
    (file := tmp_path / "prompts.jsonl").write_text("".join(f'{{"prompt": "prompt {n}"}}\n' for n in range(4)))
    return "--prompts", file, "--per-bucket", 4


@pytest.fixture
def seconds_per_letter(monkeypatch):
    """Gives the client a clock that moves only when text arrives, by the seconds that a test sets for each letter."""
    seconds = {}
    clock = SimpleNamespace(now=0.0)
    read_events = httpx2.EventSource

    def timed_events(response):
        for event in read_events(response):
            for text in re.findall(r'"content": "(\w+)"', event.data):
                clock.now += sum(seconds[letter] for letter in text)
            yield event

    monkeypatch.setattr(httpx2, "EventSource", timed_events)
    monkeypatch.setattr("lookup_server.bench.client.time", SimpleNamespace(perf_counter=lambda: clock.now))
    return seconds


def test_each_prompt_goes_to_each_server_in_turn_with_its_own_fields_and_key(bench, peer, prompts):
    order = []
    one = peer(key="k=1", on_request=lambda _: order.append("a"), fields=OPENAI_FIELDS | {"top_k"})
    two = peer(letter="b", on_request=lambda _: order.append("b"), models=("x", "y"))
    urls = ("--url", f"one={one.url}", "--url", f"two={two.url.removeprefix('http://')}/v1/")
    result = bench(*urls, *prompts, "--body", '{"top_k": 1}', "--body", 'TWO={"model": "y"}', "--api-key", "one=k=1")
    assert result.exit_code == 0 and "".join(order[2:]) == "abbaabba" and one.prompts == two.prompts
    assert {(body["model"], body["top_k"]) for body in one.requests + two.requests} == {("theirs", 1), ("y", 1)}
    assert set(two.authorizations) == {None} and "k=1" not in json.dumps(result.saved)
    assert "The answers of two and one DIFFERED in 4 of 4." in result.stdout


@pytest.mark.parametrize(
    ("behaviour", "tokenizer", "counted_by", "tokens"),
    [
        ({}, False, "usage", 24),
        ({"usage_in_stream": False}, False, "second request", 24),
        ({"usage_in_stream": False, "fields": OPENAI_FIELDS - {"stream_options"}}, False, "second request", 24),
        ({"usage_at_all": False}, True, "tokenizer", 24),
        ({"usage_at_all": False, "tokens": 18}, True, "tokenizer", 19),  # with its end token
    ],
)
def test_tokens_are_counted_and_not_chunks(bench, peer, tiny, behaviour, tokenizer, counted_by, tokens):
    server = peer(per_chunk=6, **behaviour)
    result = bench("--url", server.url, "--max-tokens", 24, *(("--tokenizer", tiny()) if tokenizer else ()))
    found = {(each["counted_by"], each["tokens"], each["decode_tokens"]) for each in result.saved["samples"]}
    assert found == {(counted_by, tokens, tokens - 6)}


def test_a_server_whose_tokens_cannot_be_counted_is_refused_at_once(bench, peer):
    with pytest.raises(LoadError, match="--tokenizer"):
        bench("--url", peer(usage_at_all=False).url)


def test_an_early_role_chunk_is_no_first_token_and_a_single_chunk_gives_no_decode_speed(
    bench, peer, seconds_per_letter
):
    seconds_per_letter["a"] = 0.01
    result = bench("--url", peer(tokens=20, per_chunk=99).url, *ONE_TURN)
    for row in result.saved["figures"]:
        assert row["first_token_seconds"] == pytest.approx(0.2) and row["decode_tokens_per_second"] is None


def test_the_slower_server_is_found_to_be_slower(bench, peer, prompts, seconds_per_letter):
    seconds_per_letter.update(q=0.002, s=0.04)
    quick = peer(tokens=8, letter="q")
    slow = peer(tokens=8, letter="s")
    result = bench("--url", f"quick={quick.url}", "--url", f"slow={slow.url}", *prompts)
    assert "slow against quick:\n  all: slower" in result.stdout


def test_no_cold_prompt_starts_like_one_that_a_peer_has_seen(bench, peer):
    server = peer(tokens=2)
    urls = ("--url", f"a={server.url}", "--url", f"b={server.url}")
    for _ in range(2):
        bench(*urls, "--bucket", "reasoning-heavy", "--repeats", 2, "--concurrency", "1,2", "--context", "60,90")
    cold = [body["messages"][0]["content"] for body in server.requests if body["stream"] and len(body["messages"]) == 1]
    cold = [text for text in cold if "Count from one" not in text]
    warm_repeats = 2 * 2 * 2 * 2  # runs, names, repeats and context lengths
    assert len(cold) > 60 and len({text[:9] for text in cold}) == len(cold) - warm_repeats


def test_a_fresh_server_gets_a_prompt_unchanged_only_once(peer):
    entrant = probe_entrant(Entrant("fresh", Endpoint.parse((server := peer()).url)), None)
    race = Race([entrant], new_results([entrant]), fresh_servers=True)
    for each in task_rounds([Task("id", "bucket", [user("Hello")])], repeats=3, warm=False):
        race.run(each)
    assert server.prompts[0] == "Hello" and len({text[:8] for text in server.prompts}) == 3


def test_a_cache_hit_on_a_cold_prompt_and_unequal_lengths_are_pointed_out(bench, peer):
    result = bench("--url", peer(cached_tokens=5000, tokens=3).url, "--concurrency", 2)
    assert "most of a cold prompt in its cache" in result.stdout and "lengths were not equal" in result.stdout


def test_a_later_turn_follows_the_answer_and_is_reported_apart(bench, peer):
    server = peer(tokens=3)
    result = bench("--url", server.url, *ONE_TURN)
    _, first, later = (body["messages"] for body in server.requests)
    assert later[:2] == [*first, {"role": "assistant", "content": "aaa"}] and later[2]["role"] == "user"
    assert [row["part"] for row in result.saved["figures"]] == ["first_turns", "later_turns"]


def test_concurrent_requests_overlap_and_each_level_answers_the_same_prompts(bench, peer, prompts):
    together = threading.Barrier(3, timeout=30)

    def meet_the_others(_):
        if len(server.requests) > 4:  # after the warm-up and three single requests
            together.wait()

    server = peer(on_request=meet_the_others)
    result = bench("--url", server.url, *prompts, "--per-bucket", 0, "--concurrency", "1,3", "--max-tokens", 5)
    assert [(row["group"], row["prompts"]) for row in result.saved["figures"]] == [("1", 3), ("3", 3)]
    assert sorted(text[-1] for text in server.prompts) == list("001122") and result.exit_code == 0


def test_context_prompts_have_about_the_length_asked_for(bench, peer):
    result = bench("--url", peer().url, "--per-bucket", 0, "--context", "400,30000")
    lengths = [row["prompt_tokens"] for row in result.saved["figures"] if row["part"] == "context"]
    assert lengths == pytest.approx([400, 30000], rel=0.05)


@pytest.mark.parametrize(
    ("trouble", "cause", "answered"),
    [(400, "too long", 3), ("error event", "out of memory", 3), ("hang up", "reach", 1)],
)
def test_a_failure_is_reported_and_the_rest_is_measured(bench, peer, prompts, trouble, cause, answered):
    weak = peer(on_request=lambda body: body["messages"][0]["content"].endswith("prompt 1") and trouble)
    result = bench("--url", peer().url, "--url", f"weak={weak.url}", *prompts)
    assert result.exit_code == 1 and [row["prompts"] for row in result.saved["figures"]] == [4, answered]
    [failure] = [line for line in result.stdout.splitlines() if line.startswith("Failed: weak, prompts.jsonl:2: ")]
    assert cause in failure


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_keeps_what_it_measured(peer, prompts, tmp_path, how):
    release = threading.Event()
    server = peer(on_request=lambda body: "prompt 2" in str(body) and release.wait(60) and None)
    command = [*LOOKUP, "bench", "--url", server.url, *map(str, prompts), "--context=none", f"--output={tmp_path}/cut"]
    heed_ctrl_c = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c) as process:
        wait_until(lambda: "prompt 2" in str(server.requests))
        os.kill(process.pid, how)
        shown = process.communicate(timeout=60)[0]
    release.set()
    saved = json.loads((tmp_path / "cut.json").read_text())
    assert saved["version"] == 1 and not saved["complete"] and saved["samples"] and (tmp_path / "cut.svg").exists()
    if how != signal.SIGKILL:
        assert process.returncode == 130 and len(saved["samples"]) == 2 and "was interrupted" in shown


def test_an_unreachable_server_is_one_sentence(tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        result = run_lookup("bench", "--url", url, "--output", tmp_path)
    assert result.stderr == f"lookup: Can't reach {url}/v1 (Connection refused): check the URL, and that it runs.\n"
    assert result.returncode == 1 and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--body", "{top_k: 1}"], "--body takes a JSON object"),
        (["--body", "other={}"], "one of it="),
        (["--body", '{"stream": false}'], "can't set stream"),
        (["--url", "IT=127.0.0.1:1"], "Two servers are named"),
        (["--url", "b=127.0.0.1:1", "--api-key", "secret"], "NAME=KEY"),
        (["--concurrency", "1,0"], "--concurrency takes numbers"),
        (["--context", "2k"], "--context takes numbers"),
        (["--speculation", "on"], "--speculation takes"),
        (["--threads", "2"], "only to a server that this command starts"),
        (["--per-bucket", "0"], "nothing to measure"),
    ],
)
def test_bad_flags_are_refused_before_any_request(bench, peer, arguments, cause):
    server = peer()
    with pytest.raises(LoadError, match=cause):
        bench("--url", f"it={server.url}", *arguments)
    assert not server.authorizations


def test_a_missing_key_a_wrong_path_and_a_choice_of_models_are_explained(bench, peer):
    for url, cause in (
        (peer(key="k").url, "--api-key"),
        (f"{peer().url}/x", "404"),
        (peer(models="ab").url, "2 models"),
    ):
        with pytest.raises(LoadError, match=cause):
            bench("--url", url)


@pytest.mark.parametrize("text", ["", "ftp://127.0.0.1", "127.0.0.1:port", "http://[", "http://me:secret@127.0.0.1"])
def test_what_is_no_servers_url_is_refused(text):
    with pytest.raises(LoadError, match="URL") as raised:
        Endpoint.parse(text)
    assert "secret" not in str(raised.value)


def test_without_matplotlib_the_results_are_saved_and_one_line_says_how_to_get_the_chart(
    bench, peer, tmp_path, monkeypatch
):
    arguments = ("--url", peer().url, *ONE_TURN)
    assert "matplotlib" not in bench(*arguments).stdout.replace(str(tmp_path), "")
    assert (tmp_path / "result.svg").exists()

    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = bench(*arguments)
    assert result.exit_code == 0 and result.saved["figures"]
    assert result.stdout.count("pip install matplotlib") == 1
    assert not (tmp_path / "result.svg").exists()  # The earlier run's chart would not match the new figures.


def test_a_file_that_is_not_a_result_is_never_overwritten(bench, peer, tmp_path):
    (mine := tmp_path / "mine.svg").write_text("<svg/>")
    for output, cause in ((tmp_path / "mine.json", "left as it is"), (mine / "result.json", "Can't write")):
        with pytest.raises(LoadError, match=cause):
            bench("--url", peer().url, "--output", output)
    assert mine.read_text() == "<svg/>"
