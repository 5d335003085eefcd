"""A reference-counting allocator of ids: slots, window slots or states."""

from abc import ABC, abstractmethod

import numpy as np

NONE = np.empty(0, np.int32)


class Allocator(ABC):
    """An id may be referenced by sequences, and may be cached. With neither, it is free."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0  # ids that a sequence references
        self._ref_counts = np.zeros(capacity, np.int32)
        self._cached = np.zeros(capacity, bool)
        # A stack with the lowest ids on top: memory that was never needed is never touched.
        self._free = np.arange(capacity, dtype=np.int32)[::-1].copy()
        self._free_count = capacity

    @property
    def available(self) -> int:
        """Ids that are free, or would be after eviction."""
        return self.capacity - self.used

    @property
    def only_cached(self) -> int:
        return self.available - self._free_count

    @property
    def occupied(self) -> int:
        """Ids that are referenced or cached."""
        return self.capacity - self._free_count

    def sort_free(self) -> np.ndarray:
        """Put the lowest free ids on top again, so that those in use fill few pages. Returns a mask of the free."""
        free: np.ndarray = (self._ref_counts == 0) & ~self._cached
        self._free[: self._free_count] = np.flatnonzero(free)[::-1]
        return free

    def allocate(self, count: int) -> np.ndarray:
        ids = self.spare(count)
        self._free_count -= count
        self._ref_counts[ids] = 1
        self.used += count
        return ids

    def allocate_list(self, count: int) -> list[int]:
        """`allocate`, but quicker for the few ids of a decode step."""
        self._make_free(count)
        self._free_count -= count
        self.used += count
        ids: list[int] = self._free[self._free_count : self._free_count + count].tolist()[::-1]
        for id_ in ids:
            self._ref_counts[id_] = 1
        return ids

    def release_fresh_list(self, ids: list[int]) -> None:
        """`release_fresh`, but quicker for a few ids."""
        self.used -= len(ids)
        for id_ in reversed(ids):
            self._ref_counts[id_] = 0
            self._free[self._free_count] = id_
            self._free_count += 1

    def release_fresh(self, ids: np.ndarray) -> None:
        """`release`, for ids that were just allocated, and so are neither shared nor cached."""
        self.used -= len(ids)
        self._ref_counts[ids] = 0
        Allocator._push(self, ids)  # Nothing is attached to them, so skip the subclass's detaching.

    def spare(self, count: int) -> np.ndarray:
        """Free ids to use as scratch space. What is written to them lasts until the next allocation."""
        self._make_free(count)
        return self._free[self._free_count - count : self._free_count][::-1].copy()

    def count_unreferenced(self, ids: np.ndarray) -> int:
        return int(np.count_nonzero(self._ref_counts[ids] == 0))

    def count_unshared(self, ids: np.ndarray) -> int:
        return int(np.count_nonzero(self._ref_counts[ids] == 1))

    def share(self, ids: np.ndarray) -> None:
        self.used += self.count_unreferenced(ids)
        self._ref_counts[ids] += 1

    def release(self, ids: np.ndarray) -> None:
        self._ref_counts[ids] -= 1
        unreferenced = ids[self._ref_counts[ids] == 0]
        self.used -= len(unreferenced)
        self._push(unreferenced[~self._cached[unreferenced]])

    def audit(self, referenced: list[np.ndarray]) -> None:
        """Assert that the counts and the free list are right, given the ids of each running sequence."""
        ref_counts = np.bincount(np.concatenate([NONE, *referenced]), minlength=self.capacity)
        assert np.array_equal(ref_counts, self._ref_counts)
        assert self.used == np.count_nonzero(ref_counts)
        assert np.array_equal(np.sort(self._cache_contents()), np.flatnonzero(self._cached))
        assert np.array_equal(
            np.sort(self._free[: self._free_count]), np.flatnonzero((ref_counts == 0) & ~self._cached)
        )

    @abstractmethod
    def _evict(self, count: int) -> None:
        """Evict about `count` unreferenced ids from the cache. It is called until enough are free."""

    @abstractmethod
    def _cache_contents(self) -> np.ndarray: ...

    def _make_free(self, count: int) -> None:
        assert count <= self.available
        while self._free_count < count:
            self._evict(count - self._free_count)

    def _uncache(self, ids: np.ndarray) -> None:
        self._cached[ids] = False
        self._push(ids[self._ref_counts[ids] == 0])

    def _push(self, ids: np.ndarray) -> None:
        self._free[self._free_count : self._free_count + len(ids)] = ids[::-1]
        self._free_count += len(ids)
