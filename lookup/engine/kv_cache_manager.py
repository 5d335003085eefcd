"""The KV cache manager: matches prefixes, and allocates and frees what a running sequence needs.

That is slots, a row of token counts if it has penalties, and window slots and a recurrent state if the model has them.
"""

import heapq
import itertools
from collections import Counter
from typing import NamedTuple

import numpy as np

from lookup.engine.sequence import SequenceState
from lookup.kv_cache.allocator import NONE
from lookup.kv_cache.forks import SLACK, shared_length
from lookup.kv_cache.retention import Retention
from lookup.kv_cache.slots import SlotPool
from lookup.kv_cache.states import StateCacheManager, snapshot_positions
from lookup.kv_cache.windows import WindowCacheManager
from lookup.runners.base import Runner
from lookup.runners.sampling import NO_ROW


class PrefixHit(NamedTuple):
    """A computed prefix that a waiting sequence can start from. It may be empty."""

    slots: np.ndarray
    # Where its tokens diverge from those of every earlier sequence. This lies beyond `slots` if a window or a state
    # that it would need to resume there is gone.
    fork: int


class InFlightPrefix(NamedTuple):
    """A running sequence is prefilling a waiting one's tokens, up to a position. Waiting saves computing them twice."""

    leader: SequenceState
    position: int


class KVCacheManager:
    def __init__(self, pool: SlotPool, runner: Runner, max_running: int) -> None:
        self.pool = pool
        self.running: list[SequenceState] = []
        self.running_by_group: Counter[int] = Counter()
        self._max_running = max_running
        self._runner = runner
        self._retention = Retention()
        self._keys = itertools.count()
        self._free_counts_rows = list(range(max_running))  # a heap

    @property
    def full(self) -> bool:
        """Whether no more sequences can run, however many slots are free."""
        return len(self.running) >= self._max_running or bool(self.pool.states and not self.pool.states.available)

    def uses_prefix_cache(self, sequence: SequenceState) -> bool:
        """If not, the sequence shares slots only with its request's other choices."""
        return self.pool.has_prefix_cache and sequence.request.params.cache_prompt

    def match_prefix(self, sequence: SequenceState) -> PrefixHit | InFlightPrefix:
        """The longest prefix that a waiting sequence can reuse, either now or once another has computed it.

        It also puts the running prefills in the prefix cache, and may plan a snapshot in one of them.
        """
        pool = self.pool
        request = sequence.request

        # A request's choices share one prefill, with or without the prefix cache.
        sibling = next((other for other in self.running if other.request is request), None)
        if sibling and sibling.computed < sibling.prompt_length:
            return InFlightPrefix(leader=sibling, position=sibling.prompt_length)
        if not self.uses_prefix_cache(sequence):
            if sibling and self._runner.supports_rollback:
                return PrefixHit(slots=self._resumable(sequence, sibling.slots[: sequence.prompt_length - 1]), fork=0)
            return PrefixHit(slots=NONE, fork=0)

        # A token whose logits are needed can't come from the cache: the last one, and any for prompt logprobs.
        reusable = len(request.prompt_logprobs) if request.scoring_prompt else sequence.length - 1
        keys = sequence.cache_keys(0, reusable)
        namespace = request.namespace

        # Cache what the running prefills have computed so far, and note how many tokens each has in common with these.
        shared_lengths: dict[SequenceState, int] = {}
        for other in self.running:
            if not other.decoding and self.uses_prefix_cache(other) and other.request.namespace == namespace:
                self.insert_prefix(other)
                shared_lengths[other] = shared_length(keys, other.cache_keys(0, other.length))

        cached_slots = pool.match_prefix(namespace, keys)
        hit_slots = self._resumable(sequence, cached_slots)
        if in_flight := self._prefill_to_wait_for(shared_lengths, hit_length=len(hit_slots)):
            return in_flight
        return PrefixHit(slots=hit_slots, fork=max([len(cached_slots), *shared_lengths.values()]))

    def _resumable(self, sequence: SequenceState, slots: np.ndarray) -> np.ndarray:
        """A picture that is computed in one chunk can't be resumed in its middle."""
        slots = self.pool.resumable(slots)
        images = sequence.request.images
        while images and (start := images.whole_block_at(len(slots)).start) < len(slots):
            slots = self.pool.resumable(slots[:start])
        return slots

    @staticmethod
    def _prefill_to_wait_for(shared_lengths: dict[SequenceState, int], hit_length: int) -> InFlightPrefix | None:
        """Of the prefills that will soon give a longer hit, the one with the most tokens in common."""
        for leader in sorted(shared_lengths, key=lambda each: -shared_lengths[each]):
            position = shared_lengths[leader]
            min_gain = SLACK // 2  # A few tokens are quicker to compute again than to wait for.
            if leader.state:  # A recurrent model can resume only from a snapshot.
                leader.state.expect_fork(position)
                position = leader.state.last_planned_snapshot(after=hit_length, until=position)
                min_gain = 0
            if position > leader.computed and position - hit_length > min_gain:
                return InFlightPrefix(leader=leader, position=position)
        return None

    def missing_slots(self, sequence: SequenceState, hit_slots: np.ndarray) -> int:
        """How many more slots or window slots it would take to admit the sequence. Zero or less if it fits."""
        pool = self.pool
        uncached = sequence.length - len(hit_slots)
        # Each running sequence needs a slot for its next token. Without those, this one would be preempted at once.
        watermark = len(self.running)
        missing = uncached + pool.count_unreferenced(hit_slots) + watermark - pool.available
        if pool.windows and self.running:
            window_start = max(0, len(hit_slots) + 1 - pool.window)
            hit_window = pool.windows.of_slot[hit_slots[window_start:]]
            images = sequence.request.images
            at_once = pool.window + (images.longest_whole_block if images else 0)
            needed = pool.windows.count_unreferenced(hit_window) + min(uncached, at_once) + watermark
            missing = max(missing, needed - pool.windows.available)
        return missing

    def allocate(self, sequence: SequenceState, hit: PrefixHit) -> None:
        """Make the sequence run from `hit`, with slots for all its known tokens."""
        pool = self.pool
        computed = len(hit.slots)
        sequence.start_running()
        pool.share(hit.slots)  # first, so that no allocation below evicts them
        sequence.key = next(self._keys)
        sequence.computed = computed
        sequence.slots[:computed] = hit.slots

        # The positions from which a later request, or another choice of this one, is likely to resume.
        uses_prefix_cache = self.uses_prefix_cache(sequence)
        forks = [hit.fork, sequence.prompt_length, sequence.length] if uses_prefix_cache else []
        choices_fork = sequence.prompt_length - 1
        choices_forks = [choices_fork] if sequence.request.params.n > 1 and choices_fork > computed else []
        if pool.windows:
            sequence.window = WindowCacheManager(
                pool.windows, window=pool.window, slots=sequence.slots, computed=computed, forks=forks + choices_forks
            )
            sequence.window.reserve(1)  # A sequence that was preempted may decode in this very step.
        if pool.states:
            sequence.state = StateCacheManager(
                pool.states,
                slots=sequence.slots,
                computed=computed,
                planned=snapshot_positions(computed, forks) + choices_forks,
                takes_checkpoints=uses_prefix_cache,
            )

        if pool.excess_bytes(incoming=sequence.length - computed):
            self._trim(incoming=sequence.length - computed)
        sequence.slots[computed : sequence.length] = pool.allocate(sequence.length - computed)
        sequence.allocated = sequence.length
        if sequence.needs_token_counts:
            sequence.counts_row = heapq.heappop(self._free_counts_rows)
            sequence.counted_length = 0
        if sequence.request.images:
            sequence.request.images.encode_from(computed)
        self.running.append(sequence)
        self.running_by_group[sequence.request.group] += 1

    def free(self, sequence: SequenceState) -> None:
        """What the sequence computed stays in the prefix cache, if it uses that."""
        group = sequence.request.group
        self.running.remove(sequence)
        self.running_by_group[group] -= 1
        if not self.running_by_group[group]:
            del self.running_by_group[group]
        if sequence.window:
            sequence.window.release()
        if sequence.state:
            sequence.state.release()
        self.insert_prefix(sequence)
        if self.pool.limit_bytes is not None and self.uses_prefix_cache(sequence) and sequence.computed:
            keys = sequence.cache_keys(0, sequence.computed)
            self._retention.remember(sequence.request.namespace, keys, sequence.prompt_length)
        was_over_limit = self.pool.excess_bytes() > 0
        self.pool.release(sequence.slots[: sequence.allocated])
        if was_over_limit:
            self._trim()
        self._runner.release(sequence.key)
        if sequence.counts_row != NO_ROW:
            heapq.heappush(self._free_counts_rows, sequence.counts_row)
        sequence.stop_running()

    def insert_prefix(self, sequence: SequenceState) -> None:
        """Put a running sequence's computed tokens in the prefix cache."""
        computed = sequence.computed
        if not (computed and self.uses_prefix_cache(sequence)):
            return
        keys = sequence.cache_keys(0, computed)
        slots_changed = self.pool.insert_prefix(sequence.request.namespace, keys, sequence.slots[:computed])
        if slots_changed:  # The runner may keep a copy of the old ones under the old key.
            self._runner.release(sequence.key)
            sequence.key = next(self._keys)

    def _trim(self, incoming: int = 0) -> None:
        """Bring the prefix cache down to its limit, and give the memory that is free back to the system."""
        self.pool.trim(self._retention.spared(), incoming)
        self._runner.discard(self.pool.sort_free_lists())

    def audit(self) -> None:
        """Assert, between two steps, that nothing has leaked."""
        self.pool.audit([sequence.slots[: sequence.allocated] for sequence in self.running])
        if self.pool.windows:
            self.pool.windows.audit([sequence.window.referenced for sequence in self.running if sequence.window])
        if self.pool.states:
            self.pool.states.audit([sequence.state.referenced for sequence in self.running if sequence.state])
        counts_rows = [sequence.counts_row for sequence in self.running if sequence.counts_row != NO_ROW]
        assert sorted(counts_rows + self._free_counts_rows) == list(range(self._max_running))
