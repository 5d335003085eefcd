"""Tensor parallelism. Under the interpreter the collectives are gloo's, and on two GPUs they are NCCL's."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from triton.runtime.jit import JITFunction

from benchmarks.gpu.drafter_shapes import random_drafter
from lookup import Engine, EngineOptions, LoadError
from lookup.engine.builder import open_model
from lookup.models.transforms.shard import shard, shard_drafter
from lookup.progress import silent
from lookup.runners import select
from lookup.runners.cuda import runner as cuda_runner
from lookup.runners.cuda.backend import Backend
from lookup.runners.parallel.group import RankGroup
from lookup.runners.validation import cuda_drafter_checks, cuda_self_check
from lookup.runners.validation.batches import SegmentSpec, bushy_draft, make_batch
from lookup.runners.validation.comparison import compare, trace
from lookup.runners.validation.cuda_kernel_checks import SelfCheckError
from tests.support.answers import answers_together, params
from tests.support.interpreter import load_with_short_self_check, shorten_self_check
from tests.support.models import RECENT, VOCAB_SIZE, reference_logits, reference_model, save_tiny_model

OPTIONS = {"runner": "cuda", "max_num_seqs": 2, "kv_cache_gib": 0.002}


@pytest.fixture
def on_ranks(tiny, interpreted, monkeypatch, tmp_path):
    """Loads a shard on each of some threads. Returns what `work` gives for each runner, or what that rank raised."""
    lock, run = threading.Lock(), JITFunction.run

    def launch(*arguments, **options):
        with lock:  # The interpreter's state is global.
            run(*arguments, **options)

    monkeypatch.setattr(JITFunction, "run", launch)
    monkeypatch.setattr(Backend, "capture", lambda backend, work: work)
    monkeypatch.setattr(Backend, "programs", 1)

    def start(name, work=lambda runner: None, size=2, drafter=None):
        checkpoint, options = open_model(
            str(tiny(name)), EngineOptions(device="cpu", dtype="float32", **OPTIONS), silent
        )
        model = checkpoint.describe()
        whole = drafter and random_drafter(drafter, model, depth=1)

        def on_rank(rank):
            ranks = RankGroup(rank, size, tmp_path)
            try:
                own = dataclasses.replace(options, ranks=ranks)
                share = shard(model, rank, size)
                own_drafter = whole and shard_drafter(whole, model, share, rank, size)
                return work(cuda_runner.CudaRunner(checkpoint, share, own, silent, own_drafter))
            except Exception as error:
                return error.with_traceback(None)
            finally:
                ranks.close()

        with ThreadPoolExecutor(size) as threads:
            return list(threads.map(on_rank, range(size)))

    return start


@pytest.mark.triton
@pytest.mark.parametrize(("name", "size"), [("nemotron-h-moe", 2), ("muse-glimmer", 2), ("granite4", 4)])
def test_every_rank_has_transformers_logits(tiny, on_ranks, unchecked, name, size):
    batch = make_batch([SegmentSpec([], 3, bushy_draft(1))], np.arange(4), VOCAB_SIZE)
    first, *others = on_ranks(name, lambda runner: runner.logits(batch), size)
    expected = reference_logits(reference_model(tiny(name)), batch.tokens.tolist())
    torch.testing.assert_close(first, expected, atol=1e-3, rtol=0)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.triton
def test_a_tied_head_lies_within_the_embedding(on_ranks, unchecked):
    def storages(runner):
        decoder = runner.step.decoder
        matrices = decoder.products[0].matrix, decoder.tables[0]
        return {matrix.planes.codes.untyped_storage().data_ptr() for matrix in matrices}

    assert [len(found) for found in on_ranks("granite4", storages)] == [1, 1]


@pytest.mark.triton
def test_unlike_devices_agree_on_how_to_split_their_work(on_ranks, unchecked, monkeypatch):
    programs = iter([24, 8])
    monkeypatch.setattr(Backend, "__init__", lambda backend: setattr(backend, "programs", next(programs)))
    assert on_ranks("llama", lambda runner: runner.step.input_buffers.limits.programs) == [8, 8]


@pytest.mark.triton
@pytest.mark.parametrize(
    ("raised", "heard"), [(SelfCheckError, SelfCheckError), (LoadError, LoadError), (OSError, SelfCheckError)]
)
def test_a_failure_of_one_rank_is_raised_on_all(on_ranks, monkeypatch, raised, heard):
    def check_kernels(step):
        if step.decoder.ranks.rank == 1:
            raise raised("It went wrong.")

    monkeypatch.setattr(cuda_self_check, "check_kernels", check_kernels)
    first, second = on_ranks("llama")
    assert isinstance(first, heard) and "It went wrong. (on rank 1)" in str(first)
    assert isinstance(second, raised)


@pytest.mark.triton
@pytest.mark.parametrize(("collective", "blamed"), [("all_reduce", "all-reduce"), ("all_gather", "all-gather")])
def test_a_collective_that_is_wrong_on_one_rank_fails_all(on_ranks, unchecked, monkeypatch, collective, blamed):
    right = getattr(RankGroup, collective)

    def wrong(ranks, tensor):
        result = right(ranks, tensor)
        if ranks.rank == 1 and tensor.is_floating_point():
            return tensor.mul_(2) if result is None else result.flip(0)
        return result

    monkeypatch.setattr(RankGroup, collective, wrong)
    for error in on_ranks("llama"):
        assert isinstance(error, SelfCheckError) and f"The {blamed} differs" in str(error)


@pytest.mark.triton
def test_a_graph_that_is_wrong_on_one_rank_fails_all(on_ranks, monkeypatch):
    def capture(backend, work):
        step = work.func.__self__
        return lambda: (work(), step.hidden.mul_(1 + step.decoder.ranks.rank))

    shorten_self_check(monkeypatch)
    monkeypatch.setattr(Backend, "capture", capture)
    for error in on_ranks("llama"):
        assert isinstance(error, SelfCheckError) and "differs from the eager step" in str(error)


@pytest.mark.triton
@pytest.mark.parametrize(("kind", "drafting"), [("assistant", [True, True]), ("MTP", [True, False])])
def test_a_drafters_graphs_pass_on_the_ranks_that_run_it(on_ranks, monkeypatch, kind, drafting):
    shorten_self_check(monkeypatch)
    monkeypatch.setattr(cuda_drafter_checks, "check_kernels", lambda step: None)
    monkeypatch.setattr(Backend, "graphs_checked", 1)
    assert on_ranks("llama", lambda runner: runner.drafter is not None, drafter=kind) == drafting


@pytest.fixture
def two_devices(device, monkeypatch):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    if device == "cpu":
        shorten_self_check(monkeypatch)
        monkeypatch.setitem(select.NATIVE, "cuda", load_with_short_self_check)


def test_an_engine_on_two_ranks_passes_the_self_check_and_verifies_drafts(tmp_path, settings, two_devices, device):
    save_tiny_model(tmp_path, "granite4", settings={"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]})
    prompt = [10] * 5 + [11, 12, 10]
    fields = {"max_tokens": 6, "logit_bias": {10: 100}, "logprobs": 0}
    options = EngineOptions(runner="cuda", speculation="off", tensor_parallel_size=2, threads=2, **settings)
    with Engine(tmp_path, options) as engine:
        assert engine.status().runner == "cuda"
        replies = answers_together(engine, [(prompt, params(mode, **fields)) for mode in ("classic", "off")])
    assert 0 < replies[0].summary.accepted_tokens < replies[0].summary.draft_tokens
    expected = reference_logits(reference_model(tmp_path), prompt + [10] * 5)[-6:].log_softmax(1)[:, 10]
    for reply in replies:
        logprobs = [token.logprob for token in reply.tokens]
        assert logprobs == pytest.approx(expected.tolist(), abs={"cpu": 1e-3, "cuda": 0.1}[device])


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["llama", "gemma4-moe", "qwen3.5-moe", *RECENT])
def test_graphs_with_nccl_inside_match_transformers(tiny, settings, two_devices, name, dtype):
    options = EngineOptions(runner="cuda", **{**settings, "dtype": dtype})
    runner = select.load_runner("cuda", *open_model(str(tiny(name)), options, silent), silent, tensor_parallel_size=2)
    try:
        assert compare(trace(runner), reference_model(tiny(name)), runner.dtype).passed
    finally:
        runner.close()
