"""The ranks' processes: what reaches them, and how they start and end."""

import base64
import contextlib
import os
import queue
import subprocess
import sys
import tempfile

import numpy as np
import psutil
import pytest

from lookup import LLM, EngineError, EngineOptions, Failure, LoadError
from lookup.engine.engine import InternalEngine
from lookup.runners.parallel import devices
from lookup.runners.parallel.processes import Workers
from tests.support.adapters import save_tiny_adapter
from tests.support.answers import REPETITIVE, Pending, answer, params
from tests.support.drafters import save_tiny_pair
from tests.support.poolers import save_tiny_encoder
from tests.support.servers import wait_until
from tests.support.vision import picture_bytes, save_tiny_vision

TWO_RANKS = {"tensor_parallel_size": 2, "threads": 2}


def workers_of(pid=None):
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [child] if "rank=1" in child.cmdline() else []
    return found


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def start_two(start_engine):
    """An engine with two ranks, and its worker's process."""

    def start(*model, **options):
        others = workers_of()
        engine = start_engine(*model, **TWO_RANKS, **options)
        [worker] = [each for each in workers_of() if each not in others]
        return engine, worker

    return start


def test_what_cant_work_is_refused_before_a_process_starts(start_engine, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(Workers, "start", lambda *_: pytest.fail("A worker was started."))
    monkeypatch.setattr(devices, "usable_cores", lambda: 2)
    with pytest.raises(LoadError, match=r"size 3 can't divide .* 1, 2"):
        start_engine(tensor_parallel_size=3, threads=3)
    with pytest.raises(LoadError, match=r"needs 4 cores, and this process can use 2\. .*: 1, 2\."):
        start_engine(tensor_parallel_size=4, threads=2)
    with pytest.raises(LoadError, match="Leave out --runner transformers"):
        start_engine(runner="transformers", **TWO_RANKS)
    with pytest.raises(LoadError, match="needs the cpu or the cuda runner"):
        start_engine("gpt2", **TWO_RANKS)
    with pytest.raises(LoadError, match="--tensor-parallel-size is for the native runners"):
        LLM(save_tiny_encoder(tmp_path), device="cpu", **TWO_RANKS)


def test_an_assistant_and_an_adapter_run_on_every_rank_until_one_dies_while_busy(start_engine, start_two, tmp_path):
    pair = save_tiny_pair(tmp_path, "assistant")
    options = {"draft_model": pair.drafter, "lora_modules": {"a": save_tiny_adapter(pair.target, tmp_path / "a")}}
    one = start_engine(pair.target, **options)
    engine, worker = start_two(pair.target, **options)
    for adapter in (None, "a"):
        expected = answer(one, REPETITIVE, adapter=adapter, max_tokens=12, logprobs=0)
        plain, drafted = (
            answer(engine, REPETITIVE, mode, adapter=adapter, max_tokens=12, logprobs=0) for mode in ("off", "drafter")
        )
        assert plain.ids == drafted.ids == expected.ids
        logprobs = [[token.logprob for token in each.tokens] for each in (expected, plain, drafted)]
        assert logprobs[1] == logprobs[2] == pytest.approx(logprobs[0], abs=1e-3)
    assert engine.status().drafter_kind == "assistant"

    worker.suspend()  # so that the request can't end first
    pending = Pending(engine, REPETITIVE, params())
    wait_until(lambda: engine.status().running)
    worker.kill()
    failure = pending.choices()
    assert isinstance(failure, Failure) and "rank 1 was killed" in failure.message
    engine.wait()
    with pytest.raises(EngineError, match="rank 1 was killed"):
        answer(engine, REPETITIVE)


def test_pictures_and_idle_work_reach_every_rank_and_an_idle_death_is_noticed(start_engine, start_two, tmp_path):
    folder = save_tiny_vision(tmp_path, "qwen3.5")
    url = f"data:image/png;base64,{base64.b64encode(picture_bytes(0)).decode()}"
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    one = start_engine(folder)
    engine, worker = start_two(folder)
    expected = answer(one, one.render(messages), max_tokens=8).ids
    for mode in ("off", "auto"):
        assert answer(engine, engine.render(messages), mode, max_tokens=8, cache_salt=mode).ids == expected
    list(engine.bigram_table.fill())
    assert engine.status().base_table_filled == 1

    worker.kill()
    wait_until(lambda: not engine.status().alive, 10)
    with pytest.raises(EngineError, match="rank 1 was killed"):
        answer(engine, REPETITIVE)


def test_pooling_on_ranks_that_are_private_and_pinned_and_leave_nothing(tiny, tmp_path, monkeypatch):
    folder = tiny()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    ours = psutil.Process()
    cpus = os.sched_getaffinity(0)
    sockets = {each.laddr for each in ours.net_connections()}
    others = workers_of()

    def vector(engine):
        done = queue.SimpleQueue()
        engine.pool(REPETITIVE, "mean", "", lambda result: done.put((result, os.sched_getaffinity(0))))
        return done.get(timeout=60)

    with InternalEngine(folder, EngineOptions(device="cpu"), pools=True) as one:
        expected, _ = vector(one)
    with InternalEngine(folder, EngineOptions(device="cpu", **TWO_RANKS), pools=True) as engine:
        found, engine_cpus = vector(engine)
        np.testing.assert_allclose(found, expected, atol=1e-4)
        [worker] = [each for each in workers_of() if each not in others]
        opened = {each.laddr for each in [*worker.net_connections(), *ours.net_connections()]} - sockets
        assert {address.ip for address in opened} == {"127.0.0.1"}
        assert not list(tmp_path.glob("lookup-ranks-*"))
        assert os.sched_getaffinity(0) == cpus
        if len(cpus) > 1:
            first, second = devices.divide_cpus(cpus, 2)
            assert engine_cpus == first
            assert all(os.sched_getaffinity(each.id) == second for each in worker.threads())
    assert not worker.is_running()
    assert not opened & {each.laddr for each in ours.net_connections()}


def test_a_start_that_fails_leaves_no_process(start_engine):
    others = workers_of()
    with pytest.raises(LoadError, match="--kv-cache-gib"):
        start_engine(kv_cache_gib=2e-5, max_model_len=500, **TWO_RANKS)
    assert workers_of() == others


def test_a_workers_own_error_stops_the_start(start_engine, tiny, tmp_path, monkeypatch):
    adapter = save_tiny_adapter(tiny(), tmp_path / "a")
    connect = Workers.connect

    def damage_and_connect(workers, place):
        (adapter / "adapter_config.json").write_text("{")
        return connect(workers, place)

    monkeypatch.setattr(Workers, "connect", damage_and_connect)
    with pytest.raises(LoadError, match="Rank 1 has failed: The adapter a"):
        start_engine(lora_modules={"a": adapter}, **TWO_RANKS)


def test_a_rank_that_dies_while_it_starts_is_reported(tiny, monkeypatch):
    connect = Workers.connect
    others = workers_of()

    def kill_and_connect(workers, place):
        [worker] = wait_until(lambda: [each for each in workers_of() if each not in others])
        worker.kill()
        return connect(workers, place)

    monkeypatch.setattr(Workers, "connect", kill_and_connect)
    with pytest.raises(LoadError, match="rank 1 was killed"):
        LLM(tiny(), device="cpu", **TWO_RANKS)


_UNGUARDED_SCRIPT = """
import os, sys, torch, torch.distributed as dist
from lookup import LLM, SamplingParams

print("main", flush=True)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
llm = LLM(sys.argv[1], device="cpu", tensor_parallel_size=2, threads=2, bigram_table=False)
[result] = llm.generate([[1, 2, 3]], SamplingParams(max_tokens=3, ignore_eos=True), use_tqdm=False)
own = torch.ones(1)
dist.all_reduce(own)
print(len(result.outputs[0].token_ids), dist.get_world_size(), int(own), flush=True)
sys.stdin.read()
"""


def test_a_script_keeps_its_main_and_its_process_group_and_its_sigkill_leaves_nothing(tiny, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(_UNGUARDED_SCRIPT)
    environment = os.environ | {"TMPDIR": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script, tiny()], env=environment, text=True, **pipes) as parent:
        try:
            assert [parent.stdout.readline() for _ in range(2)] == ["main\n", "3 1 1\n"]
            [worker] = workers_of(parent.pid)
        finally:
            parent.kill()
    wait_until(lambda: has_ended(worker), 10)
    assert not list(tmp_path.glob("lookup-ranks-*"))


def test_too_many_ranks_are_refused_before_a_download(monkeypatch):
    monkeypatch.setattr("lookup.engine.builder.fetch", lambda *arguments, **options: pytest.fail("It downloads."))
    with pytest.raises(LoadError, match=r"needs 1000 cores, and this process can use \d+\.$"):
        InternalEngine("owner/large", EngineOptions(device="cpu", tensor_parallel_size=1000))
