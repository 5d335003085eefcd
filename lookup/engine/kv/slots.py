"""Who holds each slot of the KV pool."""

import numpy as np

from lookup.engine.kv.prefix_cache import PrefixCache


class SlotPool:
    """A slot is held by any number of sequences, and may also be in the prefix cache. With neither, it is free."""

    def __init__(self, capacity: int, prefix_cache: bool) -> None:
        self.capacity = capacity
        self.used = 0  # slots that a sequence holds
        self._cache = PrefixCache() if prefix_cache else None
        self._holders = np.zeros(capacity, np.int32)
        self._cached = np.zeros(capacity, bool)
        # A stack with the lowest slots on top: memory that was never needed is never touched.
        self._free = np.arange(capacity, dtype=np.int32)[::-1].copy()
        self._free_count = capacity

    @property
    def available(self) -> int:
        """Slots that are free, or would be after eviction."""
        return self.capacity - self.used

    @property
    def caches(self) -> bool:
        return self._cache is not None

    def allocate(self, count: int) -> np.ndarray:
        slots = self.spare(count)
        self._free_count -= count
        self._holders[slots] = 1
        self.used += count
        return slots

    def spare(self, count: int) -> np.ndarray:
        """Free slots, left free: what is written to them lasts until the next allocation."""
        assert count <= self.available
        while self._free_count < count:
            assert self._cache is not None
            evicted = self._cache.evict(count - self._free_count)
            self._cached[evicted] = False
            self._push(evicted[self._holders[evicted] == 0])
        return self._free[self._free_count - count : self._free_count][::-1].copy()

    def share(self, slots: np.ndarray) -> None:
        self.used += int(np.count_nonzero(self._holders[slots] == 0))
        self._holders[slots] += 1

    def release(self, slots: np.ndarray) -> None:
        self._holders[slots] -= 1
        unheld = slots[self._holders[slots] == 0]
        self.used -= len(unheld)
        self._push(unheld[~self._cached[unheld]])

    def recall(self, salt: str, tokens: np.ndarray) -> np.ndarray:
        """The slots of the longest cached prefix. `share` them before allocating, or they may be evicted."""
        return self._cache.match(salt, tokens) if self._cache else np.empty(0, np.int32)

    def remember(self, salt: str, tokens: np.ndarray, slots: np.ndarray) -> None:
        """Offer computed tokens, whose slots the caller holds, to the prefix cache."""
        if self._cache:
            self._cached[self._cache.insert(salt, tokens, slots)] = True

    def audit(self, held: list[np.ndarray]) -> None:
        """Assert that the books balance, given the slots of every live sequence."""
        holders = np.bincount(np.concatenate([np.empty(0, np.int32), *held]), minlength=self.capacity)
        cached = self._cache.slots() if self._cache else np.empty(0, np.int32)
        assert np.array_equal(holders, self._holders) and self.used == np.count_nonzero(holders)
        assert np.array_equal(np.sort(cached), np.flatnonzero(self._cached))
        assert np.array_equal(np.sort(self._free[: self._free_count]), np.flatnonzero((holders == 0) & ~self._cached))

    def _push(self, slots: np.ndarray) -> None:
        self._free[self._free_count : self._free_count + len(slots)] = slots[::-1]
        self._free_count += len(slots)
