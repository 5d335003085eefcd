import dataclasses
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lookup.errors import LoadError
from lookup.models.checkpoint import Checkpoint
from lookup.runners import memory
from lookup.runners.base import KVCacheSpec, RunnerOptions
from lookup.runners.memory import GIB, divide_pool, size_pool


def options(context, sequences=64, fixed=False):
    return RunnerOptions(torch.device("cpu"), None, 1, context, sequences, None, context_is_fixed=fixed)


@given(
    slot=st.integers(0, 500),
    window=st.tuples(st.integers(1, 2000), st.integers(1, 99)) | st.just((0, 0)),
    state=st.integers(0, 10**6) | st.just(0),
    context=st.integers(100, 5000),
    sequences=st.integers(1, 64),
    spare=st.integers(0, 10**8) | st.integers(0, 1000),
    fixed=st.booleans(),
)
def test_a_pool_stays_within_its_bytes_and_serves_a_fixed_context_that_can_fit(
    slot, window, state, context, sequences, spare, fixed
):
    window_slot_bytes, window_length = window
    kv_cache_spec = KVCacheSpec(slot, window_slot_bytes, window_length, state)
    size = context * slot + window_slot_bytes * window_length + state + spare
    pool = divide_pool(kv_cache_spec, size, options(context, sequences, fixed))
    assert pool.bytes <= size and pool.window_slots <= pool.slots
    assert (pool.states > 0, pool.window_slots > 0) == (state > 0, window_length > 0)
    assert pool.context >= (context if fixed else 2)


def test_the_default_pool_of_a_long_context_model_holds_one_context_and_several_sequences(monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 64 * GIB)
    hybrid = size_pool(KVCacheSpec(24 * 2**10, state_bytes=20 * 2**20), options(2**18))
    assert hybrid.context >= 2**18 and hybrid.states > 2 * 64
    sliding = size_pool(KVCacheSpec(40 * 2**10, 232 * 2**10, 1024), options(2**17))
    assert sliding.context >= 2**17 and sliding.window_slots > 8 * 1024 and sliding.bytes < 8 * GIB


def test_ranks_agree_on_the_least_of_each_count_though_their_slots_differ_in_size():
    specs = [KVCacheSpec(100, 50, 16, state_bytes=9000), KVCacheSpec(200, 100, 16, state_bytes=3000)]
    alone = dataclasses.replace(options(1000), kv_cache_bytes=10**6)
    first, second = (size_pool(spec, alone) for spec in specs)
    others = iter([second.slots, second.window_slots, second.states])
    ranks = SimpleNamespace(rank=0, size=2, minimum=lambda count: min(count, next(others)))
    pool = size_pool(specs[0], dataclasses.replace(alone, ranks=ranks))
    assert second.slots < first.slots and first.states < second.states
    assert (pool.slots, pool.window_slots, pool.states) == (second.slots, second.window_slots, first.states)


def test_ranks_on_cpus_divide_the_free_memory(monkeypatch, tiny):
    monkeypatch.setattr(memory, "available_memory", lambda: 4 * GIB)
    ranks = SimpleNamespace(rank=1, size=2, minimum=int)
    checkpoint = Checkpoint("tiny", tiny())
    cpu = torch.device("cpu")
    memory.require_room(checkpoint, torch.bfloat16, cpu, weight_bytes=2 * GIB, ranks=ranks)
    with pytest.raises(LoadError, match=r"rank 1 of 2 need 3\.0 GiB, and cpu has 2\.0 GiB free for it"):
        memory.require_room(checkpoint, torch.bfloat16, cpu, weight_bytes=3 * GIB, ranks=ranks)
    assert size_pool(KVCacheSpec(2**16), dataclasses.replace(options(4096), ranks=ranks), reserve=GIB).bytes == GIB // 2
