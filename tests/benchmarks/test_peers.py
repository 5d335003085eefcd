"""The race against llama-server, with a stand-in for that program."""

import itertools
import json
import re
import shutil
import sys
from pathlib import Path

import psutil
import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import peers, speculation
from benchmarks.agent import agent_rounds, conversation_tokens
from benchmarks.bandwidth import bytes_per_token
from benchmarks.peer_race import PeerRace
from benchmarks.peer_ratios import AUTO, DRAFTER_ALONE, LOOKUP_ALONE, OFF, main_ratios, ratios
from benchmarks.peer_servers import GgufSetup, Servers, llama_peers
from lookup import LoadError, SamplingParams, Speculation
from lookup_server.bench.client import Endpoint
from lookup_server.bench.entrant import Entrant
from lookup_server.bench.own_server import start_server
from lookup_server.bench.race import Round
from lookup_server.bench.results import Part, Results, Sample
from lookup_server.bench.tasks import Task, user


@pytest.fixture
def program(tmp_path):
    imports = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r})"
    start = f"from tests.support.llama_server import main; main({str(tmp_path)!r})"
    (file := tmp_path / "llama-server").write_text(f"#!{sys.executable}\n{imports}\n{start}\n")
    file.chmod(0o755)
    return str(file)


@pytest.fixture
def gguf(tmp_path):
    (file := tmp_path / "model.gguf").write_bytes(b"GGUF" + bytes(996))
    return str(file)


def race(*arguments):
    return peers.run(peers.parse_arguments(list(map(str, arguments))))


def test_every_setting_races_on_the_same_file(program, gguf, tiny, tmp_path, monkeypatch, capsys):
    def serve_tiny(flags):
        assert flags[-1] == gguf
        return start_server([*flags[:-1], str(tiny())])

    monkeypatch.setattr(peers, "start_server", serve_tiny)
    texts = ("one", "circles", "two", "never asked")
    (prompts := tmp_path / "prompts.json").write_text("\n".join(json.dumps({"prompt": each}) for each in texts))
    sizes = ("--per-bucket=2", "--max-tokens=8", "--concurrency-tokens=3", "--prompt-tokens=200", "--at-once=2")
    files = ("--llama-server", program, "--model", gguf, "--prompts", prompts, "--output", tmp_path / "race.json")
    before = psutil.Process().children()
    assert race(*files, *sizes, "--threads=1", "--parts", "decode", "first-token", "concurrency") == 0
    assert psutil.Process().children() == before

    saved, shown = json.loads((tmp_path / "race.json").read_text()), capsys.readouterr().out
    assert {(each["what"], each["against"]) for each in saved["ratios"]} >= {
        ("all: decode, off", "llama-server plain"),
        ("all: decode, auto", OFF),
        ("first token of 200, against the fastest peer", "llama-server plain"),
        ("2 at once, auto", "llama-server batching"),
    }
    assert {row["prompts"] for row in saved["figures"] if row["part"] == "first_turns"} == {2}
    assert "Left out as loops: 1 of 3 prompts" in shown and "bigram table was full" in shown
    resident = saved["settings"]["resident_bytes"]
    assert len(resident) == 6 and resident[AUTO]["most"] > resident["llama-server mod"]["most"] > 0

    logs = [[json.loads(line) for line in file.read_text().splitlines()] for file in tmp_path.glob("*.jsonl")]
    assert len(logs) == 5 and {(log[0]["flags"]["host"], log[0]["flags"]["m"]) for log in logs} == {("127.0.0.1", gguf)}
    [mod] = [[each["messages"][0]["content"] for each in log[1:]] for log in logs if log[0]["flags"]["spec_default"]]
    assert mod == ["one", "two"]  # each once, and not the prompt on which another had looped
    assert sum(each["cache_prompt"] for log in logs for each in log) == 2  # the long prompts' second times

    assert race("--report", tmp_path / "race.json") == 0
    assert capsys.readouterr().out.strip() == shown.partition("\nWrote ")[0].strip()


def test_with_a_draft_model_our_four_modes_race_both_programs(program, gguf, tiny, tmp_path, monkeypatch):
    def serve_tiny(flags):
        assert flags[-2:] == [f"--draft-model={gguf}", gguf]
        return start_server([*flags[:-2], f"--draft-model={tiny()}", str(tiny())])

    monkeypatch.setattr(peers, "start_server", serve_tiny)
    (prompts := tmp_path / "prompts.json").write_text(json.dumps({"prompt": "one"}))
    files = ("--llama-server", program, "--ik-server", program, "--model", gguf, "--draft-model", gguf)
    sizes = ("--max-tokens=8", "--prompt-tokens=200", "--threads=1", "--no-wait", "--parts", "decode", "first-token")
    assert race(*files, *sizes, "--temperature=0.7", "--prompts", prompts, "--output", tmp_path / "race.json") == 0

    saved = json.loads((tmp_path / "race.json").read_text())
    ours = [each for each in saved["entrants"] if each["is_lookup"]]
    assert [each["body"]["speculation"]["mode"] for each in ours] == ["off", "lookup", "drafter", "auto"]
    assert {each["body"]["temperature"] for each in saved["entrants"]} == {0.7}
    answers = [each for each in saved["samples"] if each["part"] == "first_turns" and each["decode_steps"]]
    assert len(answers) == 4 and len({(*each["texts"], each["cached_tokens"]) for each in answers}) == 1
    commands = saved["settings"]["commands"]
    drafting = {f"{name} {setting}" for name in ("llama-server", "ik_llama.cpp") for setting in ("model", "both")}
    assert {name for name, command in commands.items() if "-md" in command} == drafting
    found = {(each["what"], each["against"].split()[0]) for each in saved["ratios"]}
    best = "all: decode, auto, against the best peer"
    assert found >= {(best, "llama-server"), (best, "ik_llama.cpp"), ("first token of 200, auto", "lookup")}


def test_the_best_setting_is_chosen_for_each_bucket_and_each_measure():
    def sample(bucket, name, first, seconds):
        times = (first, first + seconds, 100, seconds)
        return Sample(Part.FIRST_TURNS, bucket, "p", name, "", [""], 101, "usage", True, *times, *[None] * 5)

    names = (OFF, AUTO, "llama-server plain", "llama-server short", LOOKUP_ALONE, DRAFTER_ALONE)
    times = {
        "edit": [(1, 8), (1, 2), (3, 10), (4, 5), (1, 3), (1, 6)],
        "open": [(0.5, 8), (1, 4), (3, 12), (2, 16), (1, 8), (1, 5)],
    }
    samples = [sample(b, name, *each) for b, row in times.items() for name, each in zip(names, row, strict=True)]
    found = {r.what: (r.against, r.ratio) for r in ratios(Results([{"name": name} for name in names], samples=samples))}
    assert found["edit: decode, auto, against the best peer"] == ("llama-server short", 2.5)
    assert found["open: decode, auto, against the best peer"] == ("llama-server plain", pytest.approx(3))
    assert found["edit: first token, against the fastest peer"] == ("llama-server plain", 3)
    assert found["open: first token, against the fastest peer"] == ("llama-server short", 2)
    assert found["edit: decode, auto, against the better source alone"] == (LOOKUP_ALONE, 1.5)
    assert found["open: decode, auto, against the better source alone"] == (DRAFTER_ALONE, 1.25)
    assert found["open: first token, auto"] == (OFF, 0.5)
    assert (found["edit: decode, off"], found["edit: decode, auto"]) == (("llama-server plain", 1.25), (OFF, 4))


def test_a_short_race_shares_prefills_outlives_a_peer_and_runs_the_agent(
    program, gguf, tiny, tmp_path, monkeypatch, capsys
):
    model = shutil.copytree(tiny(), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2048}))
    monkeypatch.setattr(peers, "start_server", lambda flags: start_server([*flags[:-1], str(model)]))
    texts = ("one thing", "fatal thing", "third thing", "fourth thing")
    (prompts := tmp_path / "prompts.json").write_text("\n".join(json.dumps({"prompt": each}) for each in texts))
    files = ("--llama-server", program, "--ik-server", program, "--model", gguf, "--tokenizer", model)
    agent = ("--parts", "decode", "agent", "--agent-tokens=1500", "--agent-turns=3", "--agent-answer-tokens=6")
    who = ("--peers", "llama", "llama-short", "ik", "--entrants", "all=off,auto,llama,llama-short:2,ik")
    options = ("--share-prefill", "--max-tokens=8", "--threads=1", "--no-wait", "--prompts", prompts)
    assert race(*files, *agent, *who, "agent=auto,llama-short", *options, "--output", tmp_path / "race.json") == 1

    saved = json.loads((tmp_path / "race.json").read_text())
    [failure] = saved["failures"]
    assert saved["complete"] and re.search(r"ik_llama.cpp plain.*status 7(.|\n)*an assertion failed", failure)

    def column(part, name, key):
        return [each[key] for each in saved["samples"] if (each["part"], each["entrant"]) == (part, name)]

    reused = {name: column("first_turns", name, "reused_prefill") for name in (OFF, AUTO, "llama-server short")}
    assert reused == {
        OFF: [False, True, True, False],
        AUTO: [True, False, False, True],
        "llama-server short": [True, False],
    }
    for name, expected in reused.items():
        assert [cached > 0 for cached in column("first_turns", name, "cached_tokens")] == expected
    assert column("first_turns", OFF, "texts") == column("first_turns", AUTO, "texts")

    assert column("agent", AUTO, "digest") == column("agent", "llama-server short", "digest")
    for name in (AUTO, "llama-server short"):
        assert column("agent", name, "tokens") == [6, 6, 6]
        turns = zip(column("agent", name, "prompt_tokens"), column("agent", name, "cached_tokens")[1:], strict=False)
        assert all(cached >= earlier - 10 for earlier, cached in turns)
    contexts = {name: command[command.index("-c") + 1] for name, command in saved["settings"]["commands"].items()}
    assert set(contexts.values()) == {"1792"}
    assert {(each["what"], each["against"]) for each in saved["main_ratios"]} >= {
        ("all: off over the best plain peer", "llama-server plain"),
        ("all: auto over off", OFF),
        ("agent's workload of 1500", "llama-server short"),
        ("peak memory, where less is better", "llama-server plain"),
    }
    shown = capsys.readouterr().out
    assert "ik_llama.cpp plain died" in shown and "most of a cold prompt" not in shown

    assert race("--report", tmp_path / "race.json", "--chart", tmp_path / "best.svg") == 1
    assert capsys.readouterr().out.partition("\nWrote ")[0] == shown.partition("\nWrote ")[0]
    drawing = (tmp_path / "best.svg").read_text()
    assert drawing.count(">llama-server ") == drawing.count(">ik_llama.cpp ") == 1 and "on 1 of them" in drawing
    with pytest.raises(LoadError, match="left as it is"):
        race("--report", tmp_path / "race.json", "--chart", prompts)


def test_auto_drafts_nothing_from_an_answer_of_off_with_the_same_salt(start_engine):
    def sources(salt, mode):
        params = SamplingParams(
            max_tokens=40, temperature=0, ignore_eos=True, cache_salt=salt, speculation=Speculation(mode=mode)
        )
        return {token.source for output in engine.generate([5, 6, 7, 8], params) for token in output.tokens}

    engine = start_engine()
    assert sources("shared", "off") == {None}
    assert "history" not in sources("shared", "auto")
    assert "history" in sources("shared", "auto")


def test_the_agents_conversation_grows_evenly_to_its_length():
    def count(text):
        return len(text) // 4

    prompts = [each.tasks[0].messages for each in agent_rounds(8000, 10, 128, count)]
    assert all(later[: len(earlier)] == earlier for earlier, later in itertools.pairwise(prompts))
    sizes = [conversation_tokens(each, count) + 128 for each in prompts]
    assert all(800 * turn - 60 < size <= 800 * turn for turn, size in enumerate(sizes, 1)) and len(sizes) == 10
    for request, answer in zip(prompts[-1][1::2], prompts[-1][2::2], strict=False):
        function = answer["content"].removeprefix("```python\n").removesuffix("```")
        assert "_v2(" in function and function.replace("_v2(", "(") in request["content"] and count(function) >= 128
    with pytest.raises(LoadError, match="Raise --agent-tokens"):
        agent_rounds(500, 10, 128, count)


def decoded(name, prompt, seconds, part=Part.FIRST_TURNS):
    return Sample(
        part, "edit", str(prompt), name, "", [""], 101, "usage", True, 1, 1 + seconds, 100, seconds, *[None] * 5
    )


def test_a_clearly_slower_peer_leaves_a_bucket_but_the_best_plain_one_stays():
    seconds = {
        OFF: 9,
        "llama-server plain": 8,
        "ik_llama.cpp plain": 6,
        "ik_llama.cpp short": 2,
        "ik_llama.cpp suffix": 2.1,
    }

    class Scripted(PeerRace):
        def turn(self, entrant, round_):
            yield decoded(entrant.name, round_.tasks[0].id, seconds[entrant.name])

    entrants = [Entrant(name, Endpoint(name), is_lookup=name == OFF, remembers=False) for name in seconds]
    results = Results([{"name": name} for name in seconds])
    contest = Scripted(entrants, results, drop_after=2)
    for prompt in "abcd":
        contest.run(Round(Part.FIRST_TURNS, "edit", [Task(prompt, "edit", [user(prompt)])], only=list(seconds)))
    assert [sum(each.entrant == name for each in results.samples) for name in seconds] == [4, 2, 4, 4, 4]


def test_the_best_peer_is_chosen_on_shared_prompts_and_must_finish_the_agents_turns():
    seconds = {AUTO: [4, 1], "llama-server short": [5], "ik_llama.cpp short": [4.5, 5.5], "ik_llama.cpp suffix": [6, 6]}
    samples = [decoded(name, prompt, each) for name, row in seconds.items() for prompt, each in enumerate(row)]
    seconds["llama-server short"] = [0.1]
    samples += [decoded(name, turn, each, Part.AGENT) for name, row in seconds.items() for turn, each in enumerate(row)]
    results = Results([{"name": name} for name in (OFF, *seconds)], {"agent_turns": 2}, samples)
    assert [(each.against, each.ratio, each.prompts) for each in main_ratios(results)] == [
        ("ik_llama.cpp short", 2, 2),
        ("ik_llama.cpp short", pytest.approx(12 / 7), 2),
    ]


def test_a_model_with_experts_has_no_bandwidth_limit(gguf, tiny, tmp_path):
    assert bytes_per_token(gguf) == 1000 and bytes_per_token(str(tiny())) > 0
    Path(gguf).write_bytes(b"GGUF granitemoe.expert_count")
    assert bytes_per_token(gguf) is None
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 8}
    for kind in ("granitemoe", "mixtral"):
        config = AutoConfig.for_model(kind, vocab_size=32, **shape)
        AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / kind)
        assert bytes_per_token(str(tmp_path / kind)) is None


def test_what_cannot_race_is_refused_before_a_model_is_loaded(program, gguf, tmp_path):
    for arguments, cause in (
        (("--llama-server", program, "--model", tmp_path), "needs a GGUF file"),
        (("--llama-server", tmp_path / "missing", "--model", gguf), "Can't run --llama-server"),
        (("--peers", "transformers", "--model", gguf), "Leave it out of --peers"),
        (("--peers", "ik", "--model", gguf), "needs --ik-server"),
        (("--peers", "llama-model", "--model", gguf), "GGUF file in --draft-model"),
        (("--peers", "transformers", "--temperature", 1), "only at --temperature 0"),
        (("--temperature", -1), "from 0 to 2"),
        (("--peers", "--entrants", "nowhere=auto"), "The places are: decode"),
        (("--peers", "--entrants", "decode=ik"), "not in this race"),
        (("--peers", "--entrants", "decode=auto:0"), "must be above 0"),
        (("--llama-server", program, "--model", gguf, "--entrants", "decode=llama-batching"), "can't race in decode"),
    ):
        with pytest.raises(LoadError, match=cause):
            race(*arguments, "--output", tmp_path)


def test_a_peer_that_does_not_start_shows_its_log(program):
    with Servers(1) as servers:
        peer = llama_peers(program, GgufSetup(program, context={"decode": 256}))["llama"]
        assert servers.start([peer], "model", {}) == []
    [failure] = servers.failures
    assert re.search(r"plain did not start(.|\n)*failed to load model", failure)


def test_the_engines_own_benchmarks_leave_out_a_loop(engine, capsys):
    def variants(task):
        forced = {"grammar": f"start: {json.dumps(task.id)}"}
        return {name: speculation.params(task, name, "salt", **forced) for name in ("off", "auto")}

    tasks = [Task(answer, "open", [user("Go on.")], max_tokens=200) for answer in ("and so on, " * 10, "That is all.")]
    runs = speculation.race(engine, tasks, variants)["open"]
    assert [engine.decode(each.tokens[:-1]) for name in ("off", "auto") for each in runs[name]] == ["That is all."] * 2
    assert "Left out because its answer loops: and so on" in capsys.readouterr().out
