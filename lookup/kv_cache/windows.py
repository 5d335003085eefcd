"""A running sequence's window slots. It holds those that its next token can see, and leaves the rest to the cache."""

import numpy as np

from lookup.kv_cache.attached import AttachedPool
from lookup.kv_cache.forks import SLACK


class WindowCacheManager:
    """`numbers` goes by position, as the sequence's `slots` do.

    | let go           | held, computed | held, reserved |
    0            start ^       computed ^           stop ^
    """

    def __init__(self, pool: AttachedPool, window: int, slots: np.ndarray, computed: int, forks: list[int]) -> None:
        self._pool, self._window, self._slots = pool, window, slots
        self._start, self._computed, self._stop = max(0, computed + 1 - window), computed, computed
        self._reach = window + SLACK  # how far before a fork a later request may need window slots
        self._passing = np.arange(len(slots)) >= computed  # its own tokens that lie near no fork
        for fork in forks:
            self._passing[max(0, fork - self._reach) : fork] = False
        self.numbers, self.draft = np.zeros_like(slots), list[int]()
        self.numbers[self._start : computed] = pool.of_slot[slots[self._start : computed]]
        pool.share(self.held)
        self._prioritize(computed)

    @property
    def held(self) -> np.ndarray:
        return self.numbers[self._start : self._stop]

    def reserve(self, count: int) -> int:
        """Make room for up to `count` tokens after those computed, and return for how many there is room."""
        stop = min(self._computed + count, self._stop + self._pool.available)
        if stop > self._stop:
            self.numbers[self._stop : stop] = self._pool.take(stop - self._stop)
            self._stop = stop
        return stop - self._computed

    def reserve_draft(self, count: int) -> None:
        self.draft = self._pool.take(count)

    def advance(self, path: list[int]) -> None:
        """The reserved tokens have been computed, and then these nodes of the draft accepted."""
        computed = self._stop + len(path)
        for position, node in reversed(list(enumerate(path, self._stop))):
            self.numbers[position] = self.draft.pop(node)
        self._pool.give_back(self.draft)
        # Any token may turn out to be near the end, which is a fork too. So each is favoured until it is well behind.
        new = slice(self._computed, computed)
        behind = slice(max(0, new.start - self._reach), max(0, new.stop - self._reach))
        self._pool.attach(self._slots[new], self.numbers[new], high_priority=True)
        if behind.stop:
            self._pool.deprioritize(self._slots[behind][self._passing[behind]])
        start = max(0, computed + 1 - self._window)
        if start > self._start:
            self._pool.release(self.numbers[self._start : start])
        self._start, self._computed, self._stop, self.draft = start, computed, computed, []

    def release(self) -> None:
        self._prioritize(self._computed)
        self._pool.give_back(self.draft)
        self._pool.release(self.held)

    def _prioritize(self, fork: int) -> None:
        self._pool.prioritize(self._slots[max(0, fork - self._reach) : fork])
