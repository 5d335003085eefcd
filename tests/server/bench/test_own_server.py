"""Against real lookup servers."""

import json
import subprocess
import sys

import psutil
import pytest

from lookup import LoadError
from lookup_server.bench import own_server
from lookup_server.bench.client import Endpoint
from lookup_server.bench.own_server import bigram_table_share
from tests.support.models import save_tiny_model
from tests.support.servers import serving


@pytest.fixture
def prompts(tmp_path):
    lines = [{"turns": [f"{word} " * 12, "Again."], "category": "short", "max_tokens": 40} for word in ("ab", "cd")]
    (file := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return "--prompts", file


def samples(result, part, entrant):
    return [each for each in result.saved["samples"] if (each["part"], each["entrant"]) == (part, entrant)]


def test_it_starts_a_server_measures_every_part_and_stops_it(bench, tiny, prompts, tmp_path, monkeypatch):
    monkeypatch.setenv("LOOKUP_API_KEY", "of another server")
    monkeypatch.setenv("VLLM_API_KEY", "of a peer")
    monkeypatch.setenv("LOOKUP_HISTORY", str(tmp_path / "history"))
    before = psutil.Process().children()
    sweeps = ("--concurrency", "1,2", "--context", 200, "--warm", "--repeats", 2)
    result = bench(tiny(), "--device", "cpu", "--threads", 1, *prompts, *sweeps, "--speculation", "Off, auto,classic")
    assert result.exit_code == 0, result.output
    assert psutil.Process().children() == before and not (tmp_path / "history").exists()

    figures = result.saved["figures"]
    parts = ["first_turns", "later_turns", "warm", "concurrency", "context", "context_warm"]
    assert list(dict.fromkeys(row["part"] for row in figures)) == parts
    assert all(row["identical"] == row["compared"] > 0 for row in figures if row["entrant"] != "off")
    assert {row["tokens_per_step"] for row in figures if row["entrant"] == "off"} == {1}
    assert all(each["tokens"] == 64 * int(each["group"]) for each in samples(result, "concurrency", "auto"))
    for heading in ("First turns, cold", "Later turns", "Warm", "Concurrency", "Context length", "were identical"):
        assert heading in result.stdout
    assert (tmp_path / "result.svg").exists() and "POST" not in result.output

    cold = [each for each in result.saved["samples"] if each["part"] in ("first_turns", "concurrency", "context")]
    assert {each["cached_tokens"] for each in cold} == {0}
    assert all(each["cached_tokens"] for part in ("warm", "later_turns") for each in samples(result, part, "off"))


def test_a_server_with_a_drafter_is_measured_with_each_source_alone_and_with_both(bench, tiny, prompts):
    result = bench(tiny(), "--device", "cpu", "--threads", 1, "--draft-model", tiny(), *prompts)
    assert result.exit_code == 0, result.output
    assert [each["name"] for each in result.saved["entrants"]] == ["off", "lookup", "drafter", "auto"]
    assert result.saved["entrants"][0]["drafter"]["kind"] == "draft model"
    assert result.stdout.count("were identical") == 3


def test_the_drafter_alone_is_refused_at_once_if_there_is_none(bench, hosted):
    with pytest.raises(LoadError, match=r"answered 400: .*drafter"):
        bench("--url", hosted.url, "--speculation", "off,drafter")
    with pytest.raises(LoadError, match="--no-drafter applies only to a server that this command starts"):
        bench("--url", hosted.url, "--no-drafter")


def test_a_repeat_gains_nothing_from_the_history_and_a_warm_pass_does(bench, server, tmp_path):
    (file := tmp_path / "prompt.txt").write_text("Write a short story about a lighthouse.")
    result = bench("--url", server.url, "--prompts", file, "--max-tokens", 24, "--repeats", 2, "--warm")
    cold, warm = ([each["decode_steps"] for each in samples(result, part, "auto")] for part in ("first_turns", "warm"))
    assert len(cold) == 2 and max(warm) < min(cold)


def test_a_race_waits_until_the_bigram_table_is_full(bench, peer, prompts, tmp_path):
    with serving(save_tiny_model(tmp_path / "new", "llama"), "--device", "cpu", "--threads", 1) as ours:
        shares = []
        other = peer(on_request=lambda _: shares.append(bigram_table_share(Endpoint.parse(ours.url))))
        result = bench("--url", f"other={other.url}", "--url", f"ours={ours.url}", *prompts)
    assert set(shares[1:]) == {1}  # The first request is a warm-up.
    assert [each["name"] for each in result.saved["entrants"]] == ["other", "ours off", "ours auto"]
    assert "cache_salt" not in str(other.requests)


def test_a_server_that_does_not_start_is_reported(bench, tmp_path):
    (file := tmp_path / "weights").touch()
    with pytest.raises(LoadError, match="weights is not a GGUF file"):
        bench(file)


def test_the_race_of_peers_runs_against_transformers(tiny, prompts, tmp_path):
    command = [sys.executable, "-m", "benchmarks.peers", "--model", tiny(), *prompts, "--output", tmp_path / "peers"]
    sizes = ["--max-tokens=8", "--concurrency-tokens=4", "--prompt-tokens=200", "--first-token-repeats=1"]
    sizes += ["--at-once", "1", "8"]
    peers = ["--peers", "transformers", "transformers-lookup", "--dtype=float32", "--threads=1"]
    done = subprocess.run([*command, *sizes, *peers], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    ratios = {(each["what"], each["against"]) for each in json.loads((tmp_path / "peers.json").read_text())["ratios"]}
    assert ratios >= {
        ("short: decode, off", "the bandwidth limit"),
        ("first token of 200, against the fastest peer", "transformers"),
        ("first token of 200, cached", "itself, cold"),
        ("8 at once, auto", "itself, one at a time"),
    }
    assert any("best peer" in what and against.startswith("transformers") for what, against in ratios)


def test_the_wait_for_a_bigram_table_ends_if_the_server_fills_none(monkeypatch):
    monkeypatch.setattr(own_server, "bigram_table_share", lambda endpoint: 0.25)
    monkeypatch.setattr(own_server, "_STALLED_SECONDS", 1)
    [note] = own_server.wait_for_bigram_table(None, True, lambda *stage: None)
    assert "25% full" in note
