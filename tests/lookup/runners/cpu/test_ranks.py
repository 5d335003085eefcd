"""The cpu runner under tensor parallelism, with a thread for each rank."""

import contextlib
import dataclasses
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lookup import EngineOptions
from lookup.engine.builder import open_model
from lookup.models.transforms.shard import shard
from lookup.progress import silent
from lookup.runners.cpu import streaming
from lookup.runners.cpu.program import Interpreter
from lookup.runners.cpu.runner import CpuRunner
from lookup.runners.parallel.group import RankGroup
from tests.lookup.runners.cpu.test_runner import CLOSE, check_a_tree_against_its_paths
from tests.support.batches import Driver, open_runner, random_tokens
from tests.support.operations import Bench


class Ranks:
    """Stands in for one runner."""

    def __init__(self, runners, pool):
        self.runners = runners
        self.pool_size = runners[0].pool_size
        self._pool = pool

    def logits(self, batch):
        first, *others = self._pool.map(lambda runner: runner.logits(batch), self.runners)
        assert all(torch.equal(first, each) for each in others)
        return first


@pytest.fixture
def open_ranks(tiny, tmp_path):
    def open_all(name, size):
        engine_options = EngineOptions(device="cpu", max_num_seqs=8, threads=2)
        checkpoint, options = open_model(str(tiny(name)), engine_options, silent)
        model = checkpoint.describe()

        def open_rank(rank):
            group = stack.enter_context(contextlib.closing(RankGroup(rank, size, tmp_path)))
            runner = CpuRunner(checkpoint, shard(model, rank, size), dataclasses.replace(options, ranks=group), silent)
            return stack.enter_context(contextlib.closing(runner))

        pool = stack.enter_context(ThreadPoolExecutor(size))
        return Ranks(list(pool.map(open_rank, range(size))), pool)

    with contextlib.ExitStack() as stack:
        yield open_all


@pytest.mark.parametrize(("name", "size"), [("llama3", 4), ("gemma4", 2), ("nemotron-h-moe", 2)])
def test_ranks_give_the_whole_logits_whatever_the_batch(tiny, open_ranks, name, size):
    ranks = open_ranks(name, size)
    tokens = random_tokens(20)
    logits, _ = Driver(ranks).feed(tokens, 20)
    torch.testing.assert_close(logits, Driver(open_runner(tiny(name), "cpu")).feed(tokens, 20)[0], **CLOSE)
    assert torch.equal(Driver(ranks).feed(tokens, 3)[0], logits)
    check_a_tree_against_its_paths(ranks, 9)


def test_a_block_has_one_all_reduce_and_a_chunk_without_outputs_reaches_them_all(open_ranks):
    ranks = open_ranks("glm4-moe", 2)
    forward = ranks.runners[1].forward
    program = forward.builder.program
    assert len(program.collectives) == sum(len(layer.blocks) for layer in forward.model.layers)
    assert program.persistent > max(program.collectives)
    driver = Driver(ranks)
    tokens = random_tokens(9)
    [(_, context)] = driver.step(([], tokens[:8]), outputs=False)
    assert torch.equal(driver.step((context, tokens[8:]))[0][0], driver.feed(tokens, 9)[0][8:])


def test_a_tied_head_is_held_once(open_ranks):
    forward = open_ranks("granite4", 2).runners[1].forward
    head = forward.builder.table(forward._sharded_head.matrix).panels
    embedding = forward.builder.table(forward.model.embedding).panels
    assert np.shares_memory(head, embedding) and head.size < embedding.size


def test_ranks_stay_in_step_though_they_time_different_runs(open_ranks, monkeypatch):
    runs = [1, 3]
    monkeypatch.setattr(streaming, "LEAST_BYTES", 0)
    monkeypatch.setattr(streaming, "tune", lambda way, run: [run() for _ in range(runs.pop())])
    ranks = open_ranks("llama3", 2)
    assert not runs
    check_a_tree_against_its_paths(ranks, 3)


def doubled_around(all_reduce):
    bench = Bench(5)
    bench.builder.ranks = SimpleNamespace(all_reduce=all_reduce)
    x = bench.given(torch.ones(5, 8))
    for _ in range(3):
        bench.builder.all_reduce(bench.builder.scale(x, 8, 2))
    return bench, bench.builder.scale(x, 8, 2)


def test_no_thread_passes_a_collective_before_it_has_ended():
    bench, x = doubled_around(lambda tensor: tensor.add_(1))
    assert (bench.result(x, 8) == 30).all()


def test_a_failed_collective_leaves_no_thread_waiting():
    def fail(tensor):
        raise ConnectionError

    bench, x = doubled_around(fail)
    interpreter = Interpreter(bench.builder.program, threads=3)
    with pytest.raises(ConnectionError):
        interpreter.run()
    interpreter.close()  # It joins them.
    assert (bench.space.read(x)[:, :8] == 2).all()
