"""The sequences that run, and the slots, windows, states and tallies that they hold."""

import heapq
import itertools
from collections import Counter
from typing import NamedTuple

import numpy as np

from lookup.engine.sequence import SequenceState
from lookup.kv_cache.allocator import NONE
from lookup.kv_cache.forks import SLACK, shared_length
from lookup.kv_cache.slots import SlotPool
from lookup.kv_cache.states import StateCacheManager, snapshot_positions
from lookup.kv_cache.windows import WindowCacheManager
from lookup.runners.base import Runner
from lookup.runners.sampling import NO_ROW


class PrefixHit(NamedTuple):
    """Where a waiting sequence could start."""

    prefix: np.ndarray  # slots that are computed already
    seen: int  # how far its tokens agree with those of any earlier sequence


class InFlightPrefix(NamedTuple):
    """Another sequence is computing a waiting one's tokens, up to a position."""

    leader: SequenceState
    position: int


class KVCacheManager:
    def __init__(self, pool: SlotPool, runner: Runner, count: int) -> None:
        self.pool, self.count, self._runner = pool, count, runner
        self.running: list[SequenceState] = []
        self.running_by_group: Counter[int] = Counter()
        self._keys, self._free_counts_rows = itertools.count(), list(range(count))

    @property
    def full(self) -> bool:
        return len(self.running) >= self.count or bool(self.pool.states and not self.pool.states.available)

    def caches(self, sequence: SequenceState) -> bool:
        """Whether it reads and fills the prefix cache. If not, it shares slots only with its request's choices."""
        return self.pool.caches and sequence.request.params.cache_prompt

    def match_prefix(self, sequence: SequenceState) -> PrefixHit | InFlightPrefix:
        pool, request, salt = self.pool, sequence.request, sequence.request.params.cache_salt
        sibling = next((other for other in self.running if other.request is request), None)
        if sibling and sibling.computed < sibling.prompt_length:
            return InFlightPrefix(sibling, sibling.prompt_length)
        # The last token is always computed, for its logits.
        tokens = sequence.known_tokens()[: len(request.prompt_logprobs) if request.scoring_prompt else -1]
        shared = {}  # with each prompt that is being computed
        caches = self.caches(sequence)
        for other in self.running if caches else ():
            if not other.decoding and self.caches(other) and other.request.params.cache_salt == salt:
                self.insert_prefix(other)
                shared[other] = shared_length(tokens, other.tokens[: other.length])
        cached = pool.match_prefix(salt, tokens) if caches else NONE
        prefix = pool.resumable(cached)
        if sibling and self._runner.supports_rollback and not caches:
            prefix = pool.resumable(sibling.slots[: sequence.prompt_length - 1])
        for other, fork in sorted(shared.items(), key=lambda each: -each[1]):
            if other.state:
                other.state.expect_fork(fork)
                fork = other.state.last_snapshot(len(prefix), fork)
            if fork > other.computed and fork - len(prefix) > (0 if other.state else SLACK // 2):
                return InFlightPrefix(other, fork)
        return PrefixHit(prefix, max([len(cached), *shared.values()]))

    def shortfall(self, sequence: SequenceState, prefix: np.ndarray) -> int:
        """Slots that it lacks. Each running sequence is left its next, or the newcomer would be preempted at once."""
        pool, new, margin = self.pool, sequence.length - len(prefix), len(self.running)
        lacking = new + pool.unheld(prefix) + margin - pool.available
        if pool.windows and self.running:
            seen = pool.windows.of_slot[prefix[max(0, len(prefix) + 1 - pool.window) :]]
            lacking = max(lacking, pool.windows.unheld(seen) + min(new, pool.window) + margin - pool.windows.available)
        return lacking

    def allocate(self, sequence: SequenceState, start: PrefixHit) -> None:
        pool, computed, prompt = self.pool, len(start.prefix), sequence.prompt_length
        sequence.start_running()
        pool.share(start.prefix)
        sequence.key, sequence.computed, sequence.slots[:computed] = next(self._keys), computed, start.prefix
        caches = self.caches(sequence)
        forks = [start.seen, prompt, sequence.length] if caches else []
        choices = [prompt - 1] if sequence.request.params.n > 1 and prompt - 1 > computed else []
        if pool.windows:
            sequence.window = WindowCacheManager(pool.windows, pool.window, sequence.slots, computed, forks + choices)
            sequence.window.reserve(1)  # One that was set aside may decode in this very step.
        if pool.states:
            stops = snapshot_positions(computed, forks) + choices
            sequence.state = StateCacheManager(pool.states, sequence.slots, computed, stops, keeps_checkpoints=caches)
        sequence.slots[computed : sequence.length] = pool.allocate(sequence.length - computed)
        sequence.held = sequence.length
        if sequence.adjusted:
            sequence.counts_row, sequence.counted_length = heapq.heappop(self._free_counts_rows), 0
        self.running.append(sequence)
        self.running_by_group[sequence.request.group] += 1

    def free(self, sequence: SequenceState) -> None:
        """What it computed stays in the prefix cache, if it uses that."""
        self.running.remove(sequence)
        self.running_by_group[group := sequence.request.group] -= 1
        if not self.running_by_group[group]:
            del self.running_by_group[group]
        for hold in (sequence.window, sequence.state):
            if hold:
                hold.release()
        self.insert_prefix(sequence)
        self.pool.release(sequence.slots[: sequence.held])
        self._runner.release(sequence.key)
        if sequence.counts_row != NO_ROW:
            heapq.heappush(self._free_counts_rows, sequence.counts_row)
        sequence.stop_running()

    def insert_prefix(self, sequence: SequenceState) -> None:
        if not self.caches(sequence):
            return
        computed, salt = sequence.computed, sequence.request.params.cache_salt
        if self.pool.insert_prefix(salt, sequence.tokens[:computed], sequence.slots[:computed]):
            self._runner.release(sequence.key)  # Its context has other slots now.
            sequence.key = next(self._keys)

    def audit(self) -> None:
        """Assert, between two steps, that nothing has leaked."""
        self.pool.audit([sequence.slots[: sequence.held] for sequence in self.running])
        if self.pool.windows:
            self.pool.windows.audit([sequence.window.held for sequence in self.running if sequence.window])
        if self.pool.states:
            self.pool.states.audit([sequence.state.held for sequence in self.running if sequence.state])
        token_counts = [sequence.counts_row for sequence in self.running if sequence.counts_row != NO_ROW]
        assert sorted(token_counts + self._free_counts_rows) == list(range(self.count))
