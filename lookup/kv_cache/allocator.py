"""Counts who holds each numbered piece of the runner's memory."""

from abc import ABC, abstractmethod

import numpy as np

NONE = np.empty(0, np.int32)


class Allocator(ABC):
    """A number is held by any number of sequences, and may also be cached. With neither, it is free."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0  # numbers that a sequence holds
        self._ref_counts = np.zeros(capacity, np.int32)
        self._cached = np.zeros(capacity, bool)
        # A stack with the lowest numbers on top: memory that was never needed is never touched.
        self._free = np.arange(capacity, dtype=np.int32)[::-1].copy()
        self._free_count = capacity

    @property
    def available(self) -> int:
        """Numbers that are free, or would be after eviction."""
        return self.capacity - self.used

    @property
    def only_cached(self) -> int:
        return self.available - self._free_count

    def allocate(self, count: int) -> np.ndarray:
        numbers = self.spare(count)
        self._free_count -= count
        self._ref_counts[numbers] = 1
        self.used += count
        return numbers

    def take(self, count: int) -> list[int]:
        """`allocate`, for the few numbers of a decoding step."""
        self._make_free(count)
        self._free_count -= count
        self.used += count
        numbers: list[int] = self._free[self._free_count : self._free_count + count].tolist()[::-1]
        for number in numbers:
            self._ref_counts[number] = 1
        return numbers

    def give_back(self, numbers: list[int]) -> None:
        """`release`, for numbers that were just taken, and so are neither shared nor cached."""
        self.used -= len(numbers)
        for number in reversed(numbers):
            self._ref_counts[number], self._free[self._free_count] = 0, number
            self._free_count += 1

    def return_fresh(self, numbers: np.ndarray) -> None:
        """`give_back`, for a whole step's."""
        self.used -= len(numbers)
        self._ref_counts[numbers] = 0
        Allocator._push(self, numbers)

    def spare(self, count: int) -> np.ndarray:
        """Free numbers, left free: what is written to them lasts until the next allocation."""
        self._make_free(count)
        return self._free[self._free_count - count : self._free_count][::-1].copy()

    def unheld(self, numbers: np.ndarray) -> int:
        return int(np.count_nonzero(self._ref_counts[numbers] == 0))

    def held_once(self, numbers: np.ndarray) -> int:
        return int(np.count_nonzero(self._ref_counts[numbers] == 1))

    def share(self, numbers: np.ndarray) -> None:
        self.used += self.unheld(numbers)
        self._ref_counts[numbers] += 1

    def release(self, numbers: np.ndarray) -> None:
        self._ref_counts[numbers] -= 1
        unheld = numbers[self._ref_counts[numbers] == 0]
        self.used -= len(unheld)
        self._push(unheld[~self._cached[unheld]])

    def audit(self, held: list[np.ndarray]) -> None:
        """Assert that the books balance, given what every live sequence holds."""
        ref_counts = np.bincount(np.concatenate([NONE, *held]), minlength=self.capacity)
        assert np.array_equal(ref_counts, self._ref_counts) and self.used == np.count_nonzero(ref_counts)
        assert np.array_equal(np.sort(self._cache_contents()), np.flatnonzero(self._cached))
        assert np.array_equal(
            np.sort(self._free[: self._free_count]), np.flatnonzero((ref_counts == 0) & ~self._cached)
        )

    @abstractmethod
    def _evict(self, count: int) -> None:
        """Free about `count` numbers that only the cache holds, or come closer to that."""

    @abstractmethod
    def _cache_contents(self) -> np.ndarray: ...

    def _make_free(self, count: int) -> None:
        assert count <= self.available
        while self._free_count < count:
            self._evict(count - self._free_count)

    def _uncache(self, numbers: np.ndarray) -> None:
        self._cached[numbers] = False
        self._push(numbers[self._ref_counts[numbers] == 0])

    def _push(self, numbers: np.ndarray) -> None:
        self._free[self._free_count : self._free_count + len(numbers)] = numbers[::-1]
        self._free_count += len(numbers)
