import numpy as np
import pytest

from lookup.kv_cache.slots import SlotPool
from lookup.runners.base import KVCacheSpec, PoolSize


def ids(*tokens):
    return np.array(tokens, np.int32)


def pool_of(slots):
    return SlotPool(PoolSize(KVCacheSpec(1), slots), prefix_cache=True)


def cache(pool, tokens, salt=""):
    slots = pool.allocate(len(tokens))
    pool.insert_prefix(salt, tokens, slots)
    pool.release(slots)
    return slots.tolist()


def test_the_longest_cached_prefix_is_found_within_its_salt_only():
    pool = pool_of(20)
    first = cache(pool, ids(1, 2, 3, 4))
    second = cache(pool, ids(1, 2, 9))
    assert pool.match_prefix("", ids(1, 2, 3, 7)).tolist() == first[:3]
    assert pool.match_prefix("", ids(1, 2, 9, 9)).tolist() == first[:2] + second[2:]
    assert pool.match_prefix("other", ids(1, 2, 3)).tolist() == []
    pool.audit([])


def test_eviction_takes_the_end_of_the_least_recently_used_prefix():
    pool = pool_of(8)
    old = ids(1, 2, 3, 4)
    new = ids(5, 6, 7, 8)
    cache(pool, old), cache(pool, new)
    pool.match_prefix("", old)
    held = pool.allocate(3)
    assert len(pool.match_prefix("", old)) == 4 and len(pool.match_prefix("", new)) == 1
    pool.audit([held])


def test_the_audit_notices_a_leak():
    pool = pool_of(8)
    pool.allocate(1)
    with pytest.raises(AssertionError):
        pool.audit([])


def test_eviction_leaves_a_running_prefix_cached_and_looks_at_it_once(monkeypatch):
    pool = pool_of(4000)
    running_tokens = np.arange(3000)
    running_slots = pool.allocate(3000)
    pool.insert_prefix("", running_tokens, running_slots)
    cache(pool, np.arange(3000, 4000))
    evict = pool._cache.evict
    freed = []

    def counted(count, ref_counts):
        slots = evict(count, ref_counts)
        freed.append(len(slots))
        return slots

    monkeypatch.setattr(pool._cache, "evict", counted)
    allocated = [pool.allocate(1) for _ in range(500)]
    assert freed.count(0) == 1 and 500 <= sum(freed) <= 1000
    assert pool.match_prefix("", running_tokens).tolist() == running_slots.tolist()
    pool.audit([running_slots, *allocated])
