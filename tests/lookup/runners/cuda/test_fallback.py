"""A runner that fails its self-check never serves."""

import gc
import sys
import weakref

import pytest
import torch
import triton
import triton.language as tl

from lookup import Engine, EngineOptions, LoadError
from lookup.runners import select
from lookup.runners.cuda import parts
from lookup.runners.cuda import runner as cuda_runner
from lookup.runners.cuda import step as step_module
from lookup.runners.cuda.kernels import rows
from lookup.runners.cuda.pools import Pools
from lookup.runners.validation import cuda_self_check
from tests.support.answers import answer
from tests.support.batches import open_runner


@triton.jit
def gate_without_silu(
    gates,
    gate_stride,
    ups,
    up_stride,
    out,
    count,
    width,
    F: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (row < count) & (column < width)
    x = tl.load(gates + row * gate_stride + column, inside)
    up = tl.load(ups + row * up_stride + column, inside)
    tl.store(out + row * width + column, x * up, inside)


@pytest.fixture
def preferred(monkeypatch):
    """`auto` tries the cuda runner first, on the CPU too."""
    monkeypatch.setitem(select.NATIVE, "cpu", select.NATIVE["cuda"])


@pytest.fixture
def wrong_kernel(monkeypatch):
    monkeypatch.setattr(rows, "_gate", gate_without_silu)


@pytest.fixture
def refusal(tiny, settings):
    def message(**more):
        with pytest.raises(LoadError) as caught:
            open_runner(tiny(), "cuda", **{**settings, **more})
        return str(caught.value)

    return message


@pytest.fixture
def graphs_only(monkeypatch):
    """The self-check skips to the graphs, and tries them on its smallest batch."""
    batches = cuda_self_check._batches
    monkeypatch.setattr(cuda_self_check, "check_kernels", lambda step: None)
    monkeypatch.setattr(cuda_self_check, "_batches", lambda step, in_place: list(batches(step, in_place))[1:2])


def test_a_wrong_kernel_is_logged_and_transformers_serves(tiny, engine, settings, preferred, wrong_kernel, caplog):
    with Engine(tiny(), EngineOptions(**settings)) as served:
        assert served.status().runner == "transformers" and served.status().device == settings["device"]
        assert answer(served, [5, 6, 7], max_tokens=3).ids == answer(engine, [5, 6, 7], max_tokens=3).ids
    assert "The activation kernel differs from the torch reference" in caplog.text


def test_a_wrong_kernel_stops_a_runner_that_was_asked_for_by_name(refusal, wrong_kernel):
    assert "failed its self-check" in (message := refusal()) and "--runner transformers" in message


def test_the_rejected_runner_is_freed_before_transformers_loads(tiny, settings, preferred, wrong_kernel, monkeypatch):
    alive = weakref.WeakSet()
    allocate = Pools.allocate
    monkeypatch.setattr(Pools, "allocate", lambda pools, *sizes: alive.add(pools) or allocate(pools, *sizes))
    monkeypatch.setattr("lookup.runners.transformers.load.load_transformers_runner", lambda *arguments: len(alive))
    gc.disable()
    try:
        assert open_runner(tiny(), "auto", **settings) == 0
    finally:
        gc.enable()


def test_a_host_sync_in_a_capture_falls_back(tiny, settings, preferred, graphs_only, monkeypatch, caplog):
    monkeypatch.setattr(parts, "gate", lambda x, *rest: (x.sum().item(), rows.gate(x, *rest))[1])
    assert open_runner(tiny(), "auto", **settings).name == "transformers"
    assert "captur" in caplog.text


def test_a_graph_that_froze_a_value_of_the_host_is_caught(refusal, graphs_only, monkeypatch):
    calls = iter(range(10**6))
    monkeypatch.setattr(parts, "gate", lambda *inputs: rows.gate(*inputs) * (1 + next(calls) % 7))
    assert "differs from the eager step" in refusal()


def test_a_wrong_sampler_is_caught(refusal, graphs_only, monkeypatch):
    sample_tokens = step_module.sample_tokens
    monkeypatch.setattr(step_module, "sample_tokens", lambda logits, *rest: sample_tokens(logits.roll(1, 1), *rest))
    assert "The sampler's graph" in refusal()


def test_a_kernel_that_goes_wrong_only_in_the_pools_last_slots_is_caught(refusal, graphs_only, monkeypatch):
    place = parts.place_heads
    monkeypatch.setattr(parts, "place_heads", lambda *inputs: place(*inputs[:4], inputs[4].clamp(max=999), inputs[5]))
    assert "differs from the eager step" in refusal()


def test_no_graph_can_be_dropped_alone(runner):
    with pytest.raises(TypeError):
        del runner.graphs.forward[1]


def test_without_triton_transformers_serves(tiny, settings, preferred, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "lookup.runners.cuda.runner", None)
    assert open_runner(tiny(), "auto", **settings).name == "transformers"
    assert "ModuleNotFoundError" in caplog.text


def test_a_type_that_the_kernels_lack_is_left_to_transformers(tiny, settings, preferred, caplog):
    dtype = {"cpu": "bfloat16", "cuda": "float32"}[settings["device"]]
    assert open_runner(tiny(), "auto", **{**settings, "dtype": dtype}).name == "transformers"
    assert f"do not implement {dtype}" in caplog.text


def test_a_fault_that_outlasts_the_runner_says_how_to_start(tiny, settings, preferred, monkeypatch):
    def fault(*arguments, **named):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(cuda_self_check, "check_kernels", fault)
    monkeypatch.setattr("lookup.runners.transformers.load.require_room", fault)
    with pytest.raises(LoadError, match=r"illegal memory access.*--runner transformers"):
        open_runner(tiny(), "auto", **settings)


def test_running_out_of_memory_at_load_says_what_to_lower(refusal, unchecked, monkeypatch):
    def exhausted(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    assert "Lower --kv-cache-gib" in refusal(kv_cache_gib=10**6)
    monkeypatch.setattr(cuda_runner, "capture_graphs", exhausted)
    assert "lower --kv-cache-gib, --max-model-len or --max-num-seqs" in refusal()


def test_the_pool_takes_what_the_largest_step_leaves(tiny, settings, unchecked, monkeypatch):
    monkeypatch.setattr("lookup.runners.memory.free_memory", lambda device: 2**30 + 2**20)
    for backend in ("Backend", "Gpu"):
        monkeypatch.setattr(f"lookup.runners.cuda.backend.{backend}.working_memory", lambda self, work: 2**28)
    runner = open_runner(tiny(), "cuda", **{**settings, "kv_cache_gib": None, "max_num_seqs": 64})
    assert 2**18 < runner.capacity * runner.slot_bytes < 2**20
