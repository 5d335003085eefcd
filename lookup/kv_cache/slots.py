"""Who holds each slot of the KV pool."""

import numpy as np

from lookup.kv_cache.allocator import NONE, Allocator
from lookup.kv_cache.attached import AttachedPool, StatePool
from lookup.kv_cache.prefix_cache import PrefixCache
from lookup.runners.base import PoolSize


class SlotPool(Allocator):
    """Its cache is the prefix cache. `windows` and `states` are None for a model that has none."""

    def __init__(self, size: PoolSize, prefix_cache: bool) -> None:
        super().__init__(size.slots)
        self.window = size.kv_cache_spec.window
        self.windows = AttachedPool(size.window_slots, size.slots) if size.window_slots else None
        self.states = StatePool(size.states, size.slots) if size.states else None
        self.attached = [pool for pool in (self.windows, self.states) if pool]
        self._cache = PrefixCache() if prefix_cache else None

    @property
    def caches(self) -> bool:
        return self._cache is not None

    @property
    def nodes_available(self) -> int:
        """How many more nodes have a place for their keys and values."""
        return min(self.available, self.windows.available) if self.windows else self.available

    def match_prefix(self, salt: str, tokens: np.ndarray) -> np.ndarray:
        """The slots of the longest cached prefix. `share` them before allocating, or they may be evicted."""
        return self._cache.match(salt, tokens) if self._cache else NONE

    def resumable(self, slots: np.ndarray) -> np.ndarray:
        """The longest start of a computed prefix that has its last window and its state, and so can be continued."""
        if not self.attached:
            return slots
        whole = np.ones(len(slots) + 1, bool)  # by length
        if self.states:
            whole[1:] = self.states.of_slot[slots] >= 0
        if self.windows:
            missing = np.concatenate([[0], np.cumsum(self.windows.of_slot[slots] < 0)])
            whole &= missing == missing[np.maximum(np.arange(len(whole)) + 1 - self.window, 0)]
        return slots[: np.flatnonzero(whole)[-1]]

    def insert_prefix(self, salt: str, tokens: np.ndarray, slots: np.ndarray) -> bool:
        """Offer computed tokens, whose slots the caller holds, to the prefix cache.

        Where the cache has computed them too, the caller gets its slots instead, in `slots`. Returns whether any did.
        """
        if not self._cache:
            return False
        known = self._cache.insert(salt, tokens, slots)
        self._cached[slots[len(known) :]] = True
        if not len(again := np.flatnonzero(known != slots[: len(known)])):
            return False
        for pool in self.attached:
            pool.hand_over(slots[again], known[again])
        self.share(known[again])
        self.release(slots[again])
        slots[again] = known[again]
        return True

    def audit(self, held: list[np.ndarray]) -> None:
        super().audit(held)
        assert all((pool.of_slot[self._free[: self._free_count]] < 0).all() for pool in self.attached)

    def _evict(self, count: int) -> None:
        assert self._cache is not None
        self._uncache(self._cache.evict(count, self._ref_counts))

    def _cache_contents(self) -> np.ndarray:
        return self._cache.slots() if self._cache else NONE

    def _push(self, numbers: np.ndarray) -> None:
        super()._push(numbers)
        for pool in self.attached:
            pool.detach(numbers)
