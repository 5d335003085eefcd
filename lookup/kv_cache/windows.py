"""A running sequence's window slots. It references those that its next token can see, and the cache has the rest."""

import numpy as np

from lookup.kv_cache.attached import AttachedPool
from lookup.kv_cache.forks import SLACK


class WindowCacheManager:
    """`window_slots` is indexed by position, as the sequence's `slots` are.

    | released         | computed       | reserved       |
    0            start ^       computed ^           stop ^
    """

    def __init__(self, pool: AttachedPool, window: int, slots: np.ndarray, computed: int, forks: list[int]) -> None:
        self._pool = pool
        self._window = window
        self._slots = slots
        self._start = max(0, computed + 1 - window)
        self._computed = computed
        self._stop = computed
        self._reach = window + SLACK  # how far before a fork a later request may need window slots
        # By position: the tokens that this sequence computes, and that lie near no fork. They are evicted first.
        self._low_priority = np.arange(len(slots)) >= computed
        for fork in forks:
            self._low_priority[max(0, fork - self._reach) : fork] = False
        self.draft_slots: list[int] = []  # a window slot for each node of the current draft
        self.window_slots = np.zeros_like(slots)
        self.window_slots[self._start : computed] = pool.of_slot[slots[self._start : computed]]
        pool.share(self.referenced)
        self._prioritize(computed)

    @property
    def referenced(self) -> np.ndarray:
        return self.window_slots[self._start : self._stop]

    @property
    def room(self) -> int:
        """The most tokens that `reserve` could make room for."""
        return self._stop - self._computed + self._pool.available

    def reserve(self, count: int) -> int:
        """Make room for up to `count` tokens after those computed, and return for how many there is room."""
        stop = min(self._computed + count, self._stop + self._pool.available)
        if stop > self._stop:
            self.window_slots[self._stop : stop] = self._pool.allocate_list(stop - self._stop)
            self._stop = stop
        return stop - self._computed

    def reserve_draft(self, count: int) -> None:
        self.draft_slots = self._pool.allocate_list(count)

    def advance(self, accepted_path: list[int]) -> None:
        """A step has computed the reserved tokens, and has accepted these draft nodes after them."""
        computed = self._stop + len(accepted_path)
        # Deepest first, so that a pop moves no node that is still to come.
        for position, node in reversed(list(enumerate(accepted_path, self._stop))):
            self.window_slots[position] = self.draft_slots.pop(node)
        self._pool.release_fresh_list(self.draft_slots)
        self.draft_slots = []

        # The answer's end is a fork too, and any token may turn out to be near it. So each has high priority until it
        # is out of reach.
        new = slice(self._computed, computed)
        out_of_reach = slice(max(0, new.start - self._reach), max(0, new.stop - self._reach))
        self._pool.attach(self._slots[new], self.window_slots[new], high_priority=True)
        if out_of_reach.stop:
            self._pool.deprioritize(self._slots[out_of_reach][self._low_priority[out_of_reach]])

        start = max(0, computed + 1 - self._window)
        if start > self._start:
            self._pool.release(self.window_slots[self._start : start])
        self._start = start
        self._computed = computed
        self._stop = computed

    def release(self) -> None:
        self._prioritize(self._computed)
        self._pool.release_fresh_list(self.draft_slots)
        self._pool.release(self.referenced)

    def _prioritize(self, fork: int) -> None:
        self._pool.prioritize(self._slots[max(0, fork - self._reach) : fork])
