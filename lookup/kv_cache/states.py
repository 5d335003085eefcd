"""A running sequence's recurrent state, and the snapshots of it that later requests can resume from.

No state is ever copied. To take a snapshot, a sequence stops writing to its state: its next step reads that one, and
writes a newly allocated one.

There are two kinds. Planned snapshots lie near the forks of a prompt, and prefill chunks are cut to end at them.
Checkpoints are taken during decode, wherever a step happens to end.
"""

from collections import deque

import numpy as np

from lookup.kv_cache.attached import StatePool
from lookup.kv_cache.forks import SLACK
from lookup.limits import MAX_DRAFT_NODES
from lookup.runners.base import NO_STATE, StateMove

INTERVAL = 2048  # the most tokens between two high-priority snapshots
# An answer may come back changed anywhere: trimmed, tokenized anew, or with a tool call written another way. So answers
# get a low-priority checkpoint every SLACK tokens. The pool keeps this many of the newest, or two for each sequence if
# that is more, but gives them at most a quarter of its states.
_RECENT_CHECKPOINTS = INTERVAL // SLACK
# A loose upper bound on the tokens from one checkpoint to the next: the slack, and a step that accepts a whole draft.
_MAX_CHECKPOINT_GAP = SLACK + MAX_DRAFT_NODES + 1


def snapshot_positions(computed: int, forks: list[int]) -> list[int]:
    """Where to plan snapshots between `computed` and the last fork.

    A fork is known only roughly: a template rewrites the end of the prompt, and a third prompt may diverge earlier
    than the first two did. So a fork's snapshot is half the slack before it.
    """
    positions = [computed]
    for fork in sorted(forks):
        if fork - positions[-1] > SLACK:
            near_fork = fork - SLACK // 2
            positions += range(positions[-1] + INTERVAL, near_fork, INTERVAL)
            positions.append(near_fork)
    return positions[1:]


class StateCacheManager:
    """Each step reads the source state and writes the target.

    Usually they are the same state. Right after a snapshot or a prefix hit, the source is the snapshot, which the
    sequence references for that one step.
    """

    def __init__(
        self, pool: StatePool, slots: np.ndarray, computed: int, planned: list[int], takes_checkpoints: bool
    ) -> None:
        """The pool must have one state available, which may be the snapshot that the sequence starts from."""
        self._pool = pool
        self._slots = slots  # the sequence's own array, by position
        self._planned = deque(sorted(set(planned)))  # the positions of the snapshots still to take
        self._takes_checkpoints = takes_checkpoints
        self._position = computed  # how many tokens the source has seen
        self._accepted: tuple[int, ...] = ()  # draft nodes after those, for the next step to fold in
        self._last_snapshot_at = computed
        self._last_high_priority_at = computed
        self._source = NO_STATE
        if computed:
            self._source = int(pool.of_slot[slots[computed - 1]])
            pool.share(_array(self._source))
            pool.prioritize(self._slot_before(computed))
        if pool.available:
            self._target = int(pool.allocate(1)[0])
        else:  # The snapshot was the last available state, so take it out of the cache and overwrite it.
            pool.detach(self._slot_before(computed))
            self._target = self._source

    @property
    def referenced(self) -> np.ndarray:
        return _array(*{self._source, self._target} - {NO_STATE})

    @property
    def move(self) -> StateMove:
        return StateMove(self._source, self._target, self._accepted)

    def last_planned_snapshot(self, after: int, until: int) -> int:
        """The latest position in this range at which a snapshot is planned, or 0."""
        return max((position for position in self._planned if after < position <= until), default=0)

    def expect_fork(self, fork: int) -> None:
        """Another sequence diverges from this one at `fork`. Plan a snapshot near it, unless there is one."""
        if not self.last_planned_snapshot(after=fork - SLACK - 1, until=fork):
            near_fork = snapshot_positions(self._position, [fork])[-1:]
            self._planned = deque(sorted({*self._planned, *near_fork}))

    def limit_chunk(self, chunk: int) -> int:
        """Cut a prefill chunk at the next planned snapshot, since a step writes the state only at its trunk's end."""
        return min(chunk, self._planned[0] - self._position) if self._planned else chunk

    def advance(self, position: int, accepted: tuple[int, ...], finished: bool) -> None:
        """A step has brought the target to `position`, and has accepted these nodes of its batch after that."""
        if self._source not in (self._target, NO_STATE):  # It was a snapshot, and now belongs to the cache alone.
            self._pool.release(_array(self._source))
        self._source = self._target
        self._position = position
        self._accepted = accepted

        if self._planned:
            if position >= self._planned[0]:  # A picture that can't be cut may have carried the chunk past it.
                self._planned = deque(planned for planned in self._planned if planned > position)
                self._snapshot(high_priority=True)
        elif self._takes_checkpoints and not finished:
            # Checkpoint now if the next step would end more than SLACK tokens past the last snapshot.
            next_position = position + len(accepted)
            if next_position - self._last_snapshot_at >= SLACK:
                self._checkpoint()

    def invalidate(self) -> None:
        """A failed step may have half written the target, so `release` must not cache it."""
        self._position = 0

    def release(self) -> None:
        """The state that the sequence has reached stays cached as a snapshot, for as long as its slot does."""
        last_slot = self._slot_before(self._position)
        if self._position and self._source == self._target and self._pool.of_slot[last_slot] < 0:
            self._pool.attach(last_slot, _array(self._target), high_priority=True)
        self._pool.release(self.referenced)

    def _checkpoint(self) -> None:
        """One in every INTERVAL tokens gets high priority. The others replace the oldest beyond their quota."""
        if self._position + _MAX_CHECKPOINT_GAP - self._last_high_priority_at > INTERVAL:
            self._snapshot(high_priority=True)
            return
        quota = min(max(_RECENT_CHECKPOINTS, 2 * self._pool.used), self._pool.capacity // 4)
        if quota:
            self._pool.trim_low_priority(keep=quota - 1)
            self._snapshot(high_priority=False)

    def _snapshot(self, high_priority: bool) -> None:
        """Leave the source in the cache, and allocate a new target. With no state available, skip the snapshot.

        High priority only exempts it from the quota of checkpoints. States are evicted by age alone.
        """
        if not self._pool.available:
            return
        self._pool.attach(self._slot_before(self._position), _array(self._source), high_priority)
        self._target = int(self._pool.allocate(1)[0])
        self._last_snapshot_at = self._position
        if high_priority:
            self._last_high_priority_at = self._position

    def _slot_before(self, position: int) -> np.ndarray:
        """A snapshot is attached to the slot of the last token that it has seen."""
        return self._slots[position - 1 : position]


def _array(*states: int) -> np.ndarray:
    return np.array(states, np.int32)
