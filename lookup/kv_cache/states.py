"""A running sequence's recurrent state, and the snapshots that it leaves behind.

Nothing is ever copied. To take a snapshot, a sequence gives up writing to its state: its next step reads that one, and
writes another.
"""

from collections import deque

import numpy as np

from lookup.kv_cache.attached import StatePool
from lookup.kv_cache.forks import SLACK
from lookup.limits import MAX_DRAFT_NODES
from lookup.runners.base import NO_STATE, StateMove

INTERVAL = 2048  # the most tokens between two snapshots
# An answer may come back changed anywhere: trimmed, tokenized anew, or with a tool call written another way. So answers
# leave a trail of snapshots, SLACK apart. Together, all trails keep this many or two for each sequence, and at most a
# quarter of the pool.
_RECENT_CHECKPOINTS = INTERVAL // SLACK


def snapshot_positions(computed: int, forks: list[int]) -> list[int]:
    """Where to stop between `computed` and the last fork.

    A fork is known only roughly: a template rewrites the end of the prompt, and a third prompt may leave the first two
    before they part. So its snapshot is in the middle of the slack.
    """
    positions = [computed]
    for fork in sorted(forks):
        if fork - positions[-1] > SLACK:
            positions += [*range(positions[-1] + INTERVAL, fork - SLACK // 2, INTERVAL), fork - SLACK // 2]
    return positions[1:]


class StateCacheManager:
    """The sequence writes only its `target`. Its `source` is that too, or a snapshot that it holds for one step."""

    def __init__(
        self, pool: StatePool, slots: np.ndarray, computed: int, stops: list[int], keeps_checkpoints: bool
    ) -> None:
        """It needs one available state, which may be the snapshot that it starts from."""
        self._pool, self._slots, self._stops, self._keeps_checkpoints = (
            pool,
            slots,
            deque(sorted(set(stops))),
            keeps_checkpoints,
        )
        self._position = self._latest = self._latest_high_priority = computed  # of the source, and of snapshots
        self._source, self._accepted = NO_STATE, tuple[int, ...]()
        if computed:
            self._source = int(pool.of_slot[slots[computed - 1]])
            pool.share(_array(self._source))
            pool.prioritize(self._slot_before(computed))
        if pool.available:
            self._target = int(pool.allocate(1)[0])
        else:
            pool.detach(self._slot_before(computed))
            self._target = self._source

    @property
    def held(self) -> np.ndarray:
        return _array(*{self._source, self._target} - {NO_STATE})

    @property
    def move(self) -> StateMove:
        return StateMove(self._source, self._target, self._accepted)

    def last_snapshot(self, after: int, until: int) -> int:
        """The latest position in this range at which it will leave a snapshot, or 0."""
        return max((stop for stop in self._stops if after < stop <= until), default=0)

    def expect_fork(self, fork: int) -> None:
        """Another sequence leaves this one's tokens there."""
        if not self.last_snapshot(fork - SLACK - 1, fork):
            self._stops = deque(sorted({*self._stops, *snapshot_positions(self._position, [fork])[-1:]}))

    def limit(self, count: int) -> int:
        """How many of the next `count` tokens one step may compute: a state exists only at the end of a trunk."""
        return min(count, self._stops[0] - self._position) if self._stops else count

    def advance(self, position: int, accepted: tuple[int, ...], goes_on: bool) -> None:
        """A step has brought the target to `position`, and after that `accepted` nodes of its batch were kept."""
        if self._source not in (self._target, NO_STATE):
            self._pool.release(_array(self._source))
        self._source, self._position, self._accepted = self._target, position, accepted
        if self._stops:
            if position == self._stops[0]:
                self._stops.popleft()
                self._snapshot(high_priority=True)
        elif (
            self._keeps_checkpoints and goes_on and position + len(accepted) - self._latest >= SLACK
        ):  # or the next is too late
            if position - self._latest_high_priority > INTERVAL - SLACK - MAX_DRAFT_NODES - 1:
                self._snapshot(high_priority=True)
            elif quota := min(max(_RECENT_CHECKPOINTS, 2 * self._pool.used), self._pool.capacity // 4):
                self._pool.trim_low_priority(quota - 1)
                self._snapshot(high_priority=False)

    def invalidate(self) -> None:
        """A step that wrote the target has failed, perhaps halfway."""
        self._position = 0

    def release(self) -> None:
        """What the sequence has reached stays as a snapshot, for as long as its slot does."""
        last = self._slot_before(self._position)
        if self._position and self._source == self._target and self._pool.of_slot[last] < 0:
            self._pool.attach(last, _array(self._target), high_priority=True)
        self._pool.release(self.held)

    def _snapshot(self, high_priority: bool) -> None:
        if not self._pool.available:
            return
        self._pool.attach(self._slot_before(self._position), _array(self._source), high_priority)
        self._target, self._latest = int(self._pool.allocate(1)[0]), self._position
        if high_priority:
            self._latest_high_priority = self._position

    def _slot_before(self, position: int) -> np.ndarray:
        return self._slots[position - 1 : position]


def _array(*numbers: int) -> np.ndarray:
    return np.array(numbers, np.int32)
