import torch
from hypothesis import given
from hypothesis import strategies as st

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
