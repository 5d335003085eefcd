"""How several models divide the cores and the memory."""

import dataclasses

import pytest

from lookup import EngineOptions, LoadError, sharing
from lookup.engine.builder import open_model
from lookup.models.checkpoint import Checkpoint
from lookup.progress import silent
from lookup.runners.base import KVCacheSpec, RunnerOptions
from lookup.runners.cpu import program
from lookup.runners.memory import GIB, size_pool
from lookup.sharing import Share
from lookup_server import placement
from lookup_server.config import ModelConfig
from lookup_server.placement import loading_order, place
from tests.support.answers import answer


@pytest.fixture
def configs(tiny, monkeypatch):
    """Two generators with an embedder between them."""

    def make(**options):
        tasks = iter(["generate", "embed", "generate"])
        monkeypatch.setattr(placement, "task_of", lambda name, path: next(tasks))
        monkeypatch.setattr("torch.accelerator.device_count", lambda: 1)
        return [ModelConfig(model=str(tiny()), options=EngineOptions(**options))] * 3

    return make


@pytest.mark.parametrize(
    ("cores", "busy", "threads"),
    [
        (2, [1, 0], [2, 1]),
        (2, [1, 1], [1, 1]),
        (8, [1, 1, 1], [3, 3, 2]),
        (8, [0, 1, 0], [4, 8, 4]),
        (1, [1, 1], [1, 1]),
    ],
)
def test_busy_models_divide_the_cores(cores, busy, threads):
    assert [Share(cores=cores, busy=busy, place=place).threads() for place in range(len(busy))] == threads


def test_a_step_takes_only_its_part_of_the_cores_and_gives_the_same_answer(start_engine, monkeypatch):
    engine = start_engine(threads=2)
    busy = [1, 0]
    used = set()
    new_counters = program.new_counters

    def noting(phases, threads):
        used.add(threads)
        return new_counters(phases, threads)

    monkeypatch.setattr(program, "new_counters", noting)
    monkeypatch.setattr(sharing, "_share", Share(cores=2, busy=busy, place=0))
    alone = answer(engine, engine.encode("abc"), max_tokens=8).text
    assert used == {2}
    used.clear()
    busy[1] = 1
    assert answer(engine, engine.encode("abc"), max_tokens=8).text == alone
    assert used == {1}


def test_a_pooler_loads_first_and_keeps_its_own_context(configs):
    placements = place(configs(device="cpu", max_model_len=100, threads=1), silent)
    assert loading_order(placements) == [1, 0, 2]
    assert [each.options.max_model_len for each in placements] == [100, None, 100]
    assert [each.options.threads for each in placements] == [1, 1, 1]
    assert [each.share.background for each in placements] == [False, True, False]
    assert not any(each.options.bigram_table for each in placements)


def test_on_a_gpu_the_first_generator_leaves_the_second_its_weights_and_an_equal_cache(configs, tiny, monkeypatch):
    monkeypatch.setattr(Checkpoint, "weight_bytes", lambda *_: 19 * GIB)
    first, _, second = place(configs(device="cuda"), silent)
    options = RunnerOptions(
        device=first.device,
        dtype=None,
        threads=1,
        max_model_len=2**17,
        max_num_seqs=64,
        kv_cache_bytes=None,
    )

    def cache_bytes(share, free):
        monkeypatch.setattr(sharing, "_share", share)
        monkeypatch.setattr("lookup.runners.memory.free_memory", lambda device: free)
        return size_pool(KVCacheSpec(slot_bytes=2**17), options, reserve=0).bytes

    taken = cache_bytes(first.share, 60 * GIB)
    assert taken == 19 * GIB
    assert cache_bytes(second.share, 41 * GIB - taken) == pytest.approx(20 * GIB, rel=0.01)


def test_a_share_of_the_gpu_is_the_whole_servers(configs):
    placements = place(configs(device="cuda", gpu_memory_utilization=0.8), silent)
    assert [each.options.gpu_memory_utilization for each in placements] == [0.4, None, 0.4]


def test_a_model_on_two_gpus_leaves_room_for_one_on_the_second(tiny, monkeypatch):
    monkeypatch.setattr("torch.accelerator.device_count", lambda: 3)
    choices = [{"device": "cuda", "tensor_parallel_size": 2}, {"device": "cuda:1"}, {"device": "cuda:2"}]
    placements = place([ModelConfig(model=str(tiny()), options=EngineOptions(**each)) for each in choices], silent)
    assert [each.share.caches for each in placements] == [2, 1, 1]


def test_ranks_divide_their_models_part_of_the_cores(configs, monkeypatch):
    monkeypatch.setattr(placement, "usable_cores", lambda: 8)
    first, embedder, second = place(configs(device="cpu", tensor_parallel_size=2), silent)
    assert embedder.options.tensor_parallel_size == 1
    monkeypatch.setattr(sharing, "_share", first.share)
    assert sharing.threads_now(4) == 4
    second.share.set_busy(True)
    assert sharing.threads_now(4) == 2


def test_a_lone_model_keeps_its_options_and_the_whole_machine(configs, tiny):
    [config, *_] = configs(device="cpu")
    [lone] = place([config], silent)
    assert lone.options == dataclasses.replace(config.options, local_path=tiny()) and lone.share is None


def test_a_model_that_was_fetched_for_its_task_is_not_fetched_again(tiny, monkeypatch):
    monkeypatch.delattr("lookup.engine.builder.fetch")
    checkpoint, _ = open_model("a/b", EngineOptions(device="cpu", local_path=tiny()), silent)
    assert (checkpoint.name, checkpoint.path) == ("a/b", tiny())


def test_a_chat_model_is_refused_as_an_embedder(tiny):
    with pytest.raises(LoadError, match="can generate text, but it can't embed"):
        place([ModelConfig(model=str(tiny()), options=EngineOptions(), task="embed")], silent)


@pytest.mark.parametrize("name", ["draft_model", "corpus", "history", "mmproj"])
def test_a_generators_file_that_went_to_a_pooler_is_refused(configs, name):
    with pytest.raises(LoadError, match=f"--{name.replace('_', '-')} goes to .* doesn't generate text"):
        place(configs(device="cpu", **{name: "file"}), silent)
