"""Window slots and states, which are cached by being attached to the slot of their token."""

import numpy as np

from lookup.kv_cache.allocator import Allocator

_HIGH_PRIORITY = 2**62  # added to an age stamp
_EVICTION_SHARE = 64  # Finding the oldest means reading every stamp, so one part in this many goes at once.


class AttachedPool(Allocator):
    """An attachment is found through its slot, so it is kept apart by tenant as slots are, and is freed with it.

    It can also be evicted alone: the oldest first, and the favoured only after all the others.
    """

    def __init__(self, capacity: int, slots: int) -> None:
        super().__init__(capacity)
        self.of_slot = np.full(slots, -1, np.int32)
        self._slot = np.zeros(capacity, np.int32)
        self._stamps, self._clock = np.zeros(capacity, np.int64), 0

    def attach(self, slots: np.ndarray, numbers: np.ndarray, high_priority: bool) -> None:
        """The slots must have no attachment, and the caller must hold both."""
        self.of_slot[slots], self._slot[numbers], self._cached[numbers] = numbers, slots, True
        self._stamp(numbers, _HIGH_PRIORITY if high_priority else 0)

    def prioritize(self, slots: np.ndarray) -> None:
        """A later request is likely to start from these slots' attachments."""
        numbers = self.of_slot[slots]
        self._stamp(numbers[numbers >= 0], _HIGH_PRIORITY)

    def deprioritize(self, slots: np.ndarray) -> None:
        numbers = self.of_slot[slots]
        self._stamps[numbers[numbers >= 0]] %= _HIGH_PRIORITY

    def detach(self, slots: np.ndarray) -> None:
        numbers = self.of_slot[slots]
        self.of_slot[slots] = -1
        self._uncache(numbers[numbers >= 0])

    def hand_over(self, slots: np.ndarray, twins: np.ndarray) -> None:
        """`twins` are other slots for the same tokens. Each gets its slot's attachment, or at least its stamp."""
        ours, theirs = self.of_slot[slots], self.of_slot[twins]
        both, moved = (ours >= 0) & (theirs >= 0), (ours >= 0) & (theirs < 0)
        self._stamps[theirs[both]] = np.maximum(self._stamps[theirs[both]], self._stamps[ours[both]])
        self.of_slot[slots[moved]] = -1
        self.of_slot[twins[moved]], self._slot[ours[moved]] = ours[moved], twins[moved]

    def _stamp(self, numbers: np.ndarray, rank: int) -> None:
        self._stamps[numbers] = np.arange(rank + self._clock, rank + self._clock + len(numbers))
        self._clock += len(numbers)

    def _evict(self, count: int) -> None:
        unheld = np.flatnonzero(self._cached & (self._ref_counts == 0))
        count = min(max(count, self.capacity // _EVICTION_SHARE), len(unheld))
        self.detach(self._slot[unheld[np.argpartition(self._ranks(unheld), count - 1)[:count]]])

    def _ranks(self, numbers: np.ndarray) -> np.ndarray:
        """The lowest is evicted first."""
        ranks: np.ndarray = self._stamps[numbers]
        return ranks

    def _cache_contents(self) -> np.ndarray:
        slots = np.flatnonzero(self.of_slot >= 0)
        numbers: np.ndarray = self.of_slot[slots]
        assert np.array_equal(self._slot[numbers], slots)
        return numbers


class StatePool(AttachedPool):
    """Snapshots are evicted by age alone, or old favoured ones would fill the pool. The others have a quota instead."""

    def trim_low_priority(self, most: int) -> None:
        """Detach all but the `most` newest."""
        numbers = np.flatnonzero(self._cached & (self._stamps < _HIGH_PRIORITY))
        self.detach(self._slot[numbers[np.argsort(-self._stamps[numbers])[most:]]])

    def _ranks(self, numbers: np.ndarray) -> np.ndarray:
        return np.asarray(super()._ranks(numbers) % _HIGH_PRIORITY)
