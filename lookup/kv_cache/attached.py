"""Window slots and states, which are cached by being attached to the slot of their token."""

import numpy as np

from lookup.kv_cache.allocator import Allocator

_HIGH_PRIORITY = 2**62  # added to a timestamp
_EVICTION_SHARE = 64  # Finding the oldest reads every timestamp, so at least 1/64 of the pool is evicted at once.


class AttachedPool(Allocator):
    """An attachment is found through its slot, so it is kept apart by tenant as slots are, and is freed with it.

    It can also be evicted alone: least recently used first, and those with high priority after all the others.
    """

    def __init__(self, capacity: int, slots: int) -> None:
        super().__init__(capacity)
        self.of_slot = np.full(slots, -1, np.int32)  # each slot's attachment, or -1
        self._slot = np.zeros(capacity, np.int32)  # each attachment's slot
        self._stamps = np.zeros(capacity, np.int64)
        self._clock = 0

    def attach(self, slots: np.ndarray, ids: np.ndarray, high_priority: bool) -> None:
        """The slots must have no attachment, and the caller must reference both the slots and the ids."""
        self.of_slot[slots] = ids
        self._slot[ids] = slots
        self._cached[ids] = True
        self._stamp(ids, _HIGH_PRIORITY if high_priority else 0)

    def prioritize(self, slots: np.ndarray) -> None:
        """A later request is likely to start from these slots' attachments."""
        ids = self.of_slot[slots]
        self._stamp(ids[ids >= 0], _HIGH_PRIORITY)

    def deprioritize(self, slots: np.ndarray) -> None:
        ids = self.of_slot[slots]
        self._stamps[ids[ids >= 0]] %= _HIGH_PRIORITY

    def detach(self, slots: np.ndarray) -> None:
        ids = self.of_slot[slots]
        self.of_slot[slots] = -1
        self._uncache(ids[ids >= 0])

    def transfer(self, from_slots: np.ndarray, to_slots: np.ndarray) -> None:
        """Move attachments to other slots of the same tokens. Where one is there already, it gets the later stamp."""
        moving = self.of_slot[from_slots]
        existing = self.of_slot[to_slots]
        both = (moving >= 0) & (existing >= 0)
        self._stamps[existing[both]] = np.maximum(self._stamps[existing[both]], self._stamps[moving[both]])
        moved = (moving >= 0) & (existing < 0)
        self.of_slot[from_slots[moved]] = -1
        self.of_slot[to_slots[moved]] = moving[moved]
        self._slot[moving[moved]] = to_slots[moved]

    def _stamp(self, ids: np.ndarray, priority: int) -> None:
        self._stamps[ids] = np.arange(priority + self._clock, priority + self._clock + len(ids))
        self._clock += len(ids)

    def _evict(self, count: int) -> None:
        unreferenced = np.flatnonzero(self._cached & (self._ref_counts == 0))
        count = min(max(count, self.capacity // _EVICTION_SHARE), len(unreferenced))
        lowest = np.argpartition(self._ranks(unreferenced), count - 1)[:count]
        self.detach(self._slot[unreferenced[lowest]])

    def _ranks(self, ids: np.ndarray) -> np.ndarray:
        """The lowest is evicted first."""
        ranks: np.ndarray = self._stamps[ids]
        return ranks

    def _cache_contents(self) -> np.ndarray:
        slots = np.flatnonzero(self.of_slot >= 0)
        ids: np.ndarray = self.of_slot[slots]
        assert np.array_equal(self._slot[ids], slots)
        return ids


class StatePool(AttachedPool):
    """Evicts by age alone, or old high-priority snapshots would fill the pool. Low priority means a quota instead."""

    def trim_low_priority(self, keep: int) -> None:
        """Detach all low-priority snapshots but the `keep` newest."""
        ids = np.flatnonzero(self._cached & (self._stamps < _HIGH_PRIORITY))
        newest_first = ids[np.argsort(-self._stamps[ids])]
        self.detach(self._slot[newest_first[keep:]])

    def _ranks(self, ids: np.ndarray) -> np.ndarray:
        return np.asarray(super()._ranks(ids) % _HIGH_PRIORITY)
