"""The allocator of the KV cache's slots, with the prefix cache behind it."""

from collections.abc import Hashable

import numpy as np

from lookup.kv_cache.allocator import NONE, Allocator
from lookup.kv_cache.attached import AttachedPool, StatePool
from lookup.kv_cache.prefix_cache import PrefixCache
from lookup.kv_cache.retention import Conversation
from lookup.runners.base import FreeMasks, PoolSize

_TRIM_STEP = 256  # slots evicted between two looks at the size, which attached states change by unknown amounts


class SlotPool(Allocator):
    """`windows` and `states` are None for a model that has none.

    `limit_bytes` is the size that `trim` evicts down to. With None, the prefix cache may fill the pool.
    """

    def __init__(self, size: PoolSize, prefix_cache: bool, limit_bytes: int | None = None) -> None:
        super().__init__(size.slots)
        self.limit_bytes = limit_bytes
        self._spec = size.kv_cache_spec
        self._token_bytes = self._spec.slot_bytes + self._spec.window_slot_bytes
        self.window = size.kv_cache_spec.window
        self.windows = AttachedPool(size.window_slots, size.slots) if size.window_slots else None
        self.states = StatePool(size.states, size.slots) if size.states else None
        self.attached = [pool for pool in (self.windows, self.states) if pool]
        self._cache = PrefixCache() if prefix_cache else None

    @property
    def has_prefix_cache(self) -> bool:
        return self._cache is not None

    @property
    def nodes_available(self) -> int:
        """How many more nodes have a place for their keys and values."""
        return min(self.available, self.windows.available) if self.windows else self.available

    def match_prefix(self, namespace: Hashable, tokens: np.ndarray) -> np.ndarray:
        """The slots of the longest cached prefix. `share` them before allocating, or they may be evicted."""
        return self._cache.match(namespace, tokens) if self._cache else NONE

    def resumable(self, slots: np.ndarray) -> np.ndarray:
        """Cut a cached prefix back to the longest that can be resumed, which needs its last window and its state."""
        if not self.attached:
            return slots
        can_resume = np.ones(len(slots) + 1, bool)  # by length
        if self.states:
            can_resume[1:] = self.states.of_slot[slots] >= 0
        if self.windows:
            missing = np.concatenate([[0], np.cumsum(self.windows.of_slot[slots] < 0)])  # before each position
            window_starts = np.maximum(np.arange(len(can_resume)) + 1 - self.window, 0)
            can_resume &= missing == missing[window_starts]
        return slots[: np.flatnonzero(can_resume)[-1]]

    def insert_prefix(self, namespace: Hashable, tokens: np.ndarray, slots: np.ndarray) -> bool:
        """Insert computed tokens, whose slots the caller references, into the prefix cache.

        Where the cache has them already, its slots replace the caller's in `slots`. Returns whether any did.
        """
        if not self._cache:
            return False
        cached_slots = self._cache.insert(namespace, tokens, slots)
        self._cached[slots[len(cached_slots) :]] = True
        duplicates = np.flatnonzero(cached_slots != slots[: len(cached_slots)])
        if not len(duplicates):
            return False
        for pool in self.attached:
            pool.transfer(slots[duplicates], cached_slots[duplicates])
        self.share(cached_slots[duplicates])
        self.release(slots[duplicates])
        slots[duplicates] = cached_slots[duplicates]
        return True

    def excess_bytes(self, incoming: int = 0) -> int:
        """How far the slots, window slots and states in use would be over the limit, with `incoming` more tokens."""
        if self.limit_bytes is None:
            return 0
        window_slots = self.windows.occupied if self.windows else 0
        states = self.states.occupied if self.states else 0
        size = PoolSize(self._spec, self.occupied, window_slots, states).bytes + incoming * self._token_bytes
        return max(size - self.limit_bytes, 0)

    def trim(self, spared: list[Conversation], incoming: int = 0) -> None:
        """Evict until `incoming` more tokens fit within the limit, or the cache alone holds only the spared."""
        assert self.limit_bytes is not None
        is_spared = np.zeros(self.capacity, bool)
        for conversation in spared:  # A match also makes them the most recently used, so eviction reaches them last.
            is_spared[self.match_prefix(conversation.namespace, conversation.tokens)] = True
        kept = self.count_unreferenced(np.flatnonzero(is_spared))
        while self.only_cached > kept and (excess := self.excess_bytes(incoming)):
            self._evict(min(self.only_cached - kept, -(-excess // max(self._token_bytes, 1)), _TRIM_STEP))
        if self.states and self.excess_bytes(incoming):
            self.states.trim_low_priority(keep=self.limit_bytes // self._spec.state_bytes)

    def sort_free_lists(self) -> FreeMasks:
        absent = np.zeros(0, bool)
        return FreeMasks(
            slots=self.sort_free(),
            window_slots=self.windows.sort_free() if self.windows else absent,
            states=self.states.sort_free() if self.states else absent,
        )

    def audit(self, referenced: list[np.ndarray]) -> None:
        super().audit(referenced)
        assert all((pool.of_slot[self._free[: self._free_count]] < 0).all() for pool in self.attached)

    def _evict(self, count: int) -> None:
        assert self._cache is not None
        self._uncache(self._cache.evict(count, self._ref_counts))

    def _cache_contents(self) -> np.ndarray:
        return self._cache.slots() if self._cache else NONE

    def _push(self, ids: np.ndarray) -> None:
        super()._push(ids)
        for pool in self.attached:
            pool.detach(ids)
