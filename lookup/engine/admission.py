"""Admission and preemption: which waiting sequence starts to run, and which running one is preempted.

The request group with the fewest running sequences goes first, and among equals the oldest. A group that can't start is
skipped. To make room, a group may preempt the extra choices of a larger group. The oldest group with nothing running
may also preempt any later arrival. So the oldest request always advances, and nothing starves.
"""

import bisect
import heapq
from dataclasses import dataclass, field

from lookup.engine.events import StepStats
from lookup.engine.kv_cache_manager import InFlightPrefix, KVCacheManager
from lookup.engine.sequence import SequenceState


def _arrival(sequence: SequenceState) -> tuple[int, int]:
    return sequence.request.id, sequence.choice


@dataclass(slots=True)
class _RequestGroup:
    """A group's waiting sequences, in order of arrival."""

    waiting: list[SequenceState] = field(default_factory=list)
    # The result of the first one's last prefix match. With it, a long queue needs no new matches in most steps.
    in_flight: InFlightPrefix | None = None
    uncached_tokens: int = 0

    def forget_match(self) -> None:
        self.in_flight = None
        self.uncached_tokens = 0


class Admission:
    def __init__(self, kv_manager: KVCacheManager, token_budget: int) -> None:
        self._kv_manager = kv_manager
        self._token_budget = token_budget
        self._groups: dict[int, _RequestGroup] = {}
        self.waiting = 0  # sequences
        self.may_admit = False  # whether anything has changed that could let one in

    def add(self, sequence: SequenceState) -> None:
        group = self._groups.setdefault(sequence.request.group, _RequestGroup())
        bisect.insort(group.waiting, sequence, key=_arrival)
        group.forget_match()
        self.waiting += 1
        self.may_admit = True

    def remove(self, sequence: SequenceState) -> None:
        group = self._groups[sequence.request.group]
        group.waiting.remove(sequence)
        group.forget_match()
        self.waiting -= 1
        if not group.waiting:
            del self._groups[sequence.request.group]

    def awaited_prefills(self) -> dict[SequenceState, int]:
        """The sequences whose prefill others wait for, each with the first position that would let one start."""
        prefixes = [group.in_flight for group in self._groups.values() if group.in_flight]
        prefixes.sort(key=lambda prefix: -prefix.position)  # In the dict, a leader's lowest position then wins.
        return {leader: position for leader, position in prefixes if leader.computed < position}

    def preempt(self, stats: StepStats) -> None:
        """Preempt the newest sequence of the group with the most running sequences, because the pool is full."""
        running_by_group = self._kv_manager.running_by_group
        victim = max(self._kv_manager.running, key=lambda each: (running_by_group[each.request.group], _arrival(each)))
        self._preempt_sequence(victim)
        stats.preemptions += 1

    def admit(self, stats: StepStats) -> None:
        """Start as many waiting sequences as can run."""
        kv_manager = self._kv_manager
        running_by_group = kv_manager.running_by_group
        self.may_admit = False
        is_oldest = True  # until a group has been skipped for lack of room
        queue = [
            (running_by_group[group_id], _arrival(group.waiting[0]), group_id)
            for group_id, group in self._groups.items()
        ]
        heapq.heapify(queue)
        while queue:
            num_running, _, group_id = heapq.heappop(queue)
            if kv_manager.full and max(running_by_group.values(), default=0) <= num_running + 1:
                return  # No group has an extra choice to give up.
            group = self._groups[group_id]
            if self._try_admit(group, may_preempt_later=is_oldest and not num_running, stats=stats):
                if group.waiting:
                    heapq.heappush(queue, (running_by_group[group_id], _arrival(group.waiting[0]), group_id))
            elif group.in_flight is None:
                is_oldest = False

    def admit_without_preempting(self, stats: StepStats) -> None:
        """Start sequences in the order of `admit`, and leave the first that can't start, and the rest, to that."""
        running_by_group = self._kv_manager.running_by_group

        def turn(group: _RequestGroup) -> tuple[int, tuple[int, int]]:
            first = group.waiting[0]
            return running_by_group[first.request.group], _arrival(first)

        while self._groups and not self._kv_manager.full:
            group = min(self._groups.values(), key=turn)
            if not self._try_admit(group, may_preempt_later=False, stats=stats, may_preempt=False):
                return

    def _try_admit(
        self, group: _RequestGroup, may_preempt_later: bool, stats: StepStats, may_preempt: bool = True
    ) -> bool:
        """Start the group's first waiting sequence, if possible."""
        kv_manager = self._kv_manager
        sequence = group.waiting[0]

        # The last match may show that nothing has changed.
        in_flight = group.in_flight
        if in_flight and in_flight.leader.key >= 0 and in_flight.leader.computed < in_flight.position:
            return False
        if not may_preempt_later and (
            self._no_token_budget(sequence, group.uncached_tokens) or self._cannot_fit(group.uncached_tokens)
        ):
            return False

        match = kv_manager.match_prefix(sequence)
        group.forget_match()
        if isinstance(match, InFlightPrefix):
            group.in_flight = match
            return False
        group.uncached_tokens = sequence.length - len(match.slots)
        if self._no_token_budget(sequence, group.uncached_tokens):
            return False

        missing_slots = kv_manager.missing_slots(sequence, match.slots)
        if missing_slots > 0 or kv_manager.full:
            if not (may_preempt and self._preempt_for(sequence, missing_slots, may_preempt_later, stats)):
                return False
            group.forget_match()  # Preemption has changed the prefix cache.
            return self._try_admit(group, may_preempt_later, stats)

        if sequence.admitted_at is None:
            sequence.cached_tokens = len(match.slots)
            if kv_manager.uses_prefix_cache(sequence) and sequence.choice == 0:
                stats.prefix_queries += sequence.length
                stats.prefix_hits += len(match.slots)
        self.remove(sequence)
        kv_manager.allocate(sequence, match)
        return True

    def _no_token_budget(self, sequence: SequenceState, uncached_tokens: int) -> bool:
        """Whether other prefills would take the whole step. The sequence would then only tie up slots."""
        prefills = [other for other in self._kv_manager.running if not (other.decoding or other.awaits_image)]
        shorter = sum(other.pending for other in prefills if other.pending <= uncached_tokens)
        return shorter >= self._token_budget and any(_arrival(other) < _arrival(sequence) for other in prefills)

    def _cannot_fit(self, uncached_tokens: int) -> bool:
        """Whether slots are missing, and no group has an extra choice to preempt."""
        kv_manager = self._kv_manager
        if uncached_tokens <= kv_manager.pool.available:
            return False
        return len(kv_manager.running_by_group) == len(kv_manager.running)

    def _preempt_for(
        self, sequence: SequenceState, missing_slots: int, may_preempt_later: bool, stats: StepStats
    ) -> bool:
        """Preempt at least one sequence, and enough to free the missing slots. If that is impossible, preempt none."""
        kv_manager = self._kv_manager
        needs_slots = missing_slots > 0
        running_by_group = kv_manager.running_by_group.copy()
        num_running = running_by_group[sequence.request.group]
        candidates = [other for other in kv_manager.running if other.request.group != sequence.request.group]
        victims: list[SequenceState] = []
        while missing_slots > 0 or not victims:
            eligible = [other for other in candidates if running_by_group[other.request.group] > num_running + 1]
            if not eligible and may_preempt_later and needs_slots:
                eligible = [other for other in candidates if _arrival(other) > _arrival(sequence)]
            if not eligible:
                return False
            victim = max(eligible, key=lambda each: (running_by_group[each.request.group], _arrival(each)))
            victims.append(victim)
            candidates.remove(victim)
            running_by_group[victim.request.group] -= 1
            # It frees the slots that it shares with nobody, and needs none for its next token.
            missing_slots -= kv_manager.pool.count_unshared(victim.slots[: victim.allocated]) + 1
        for victim in victims:
            self._preempt_sequence(victim)
        if needs_slots:  # The metric counts only preemptions for lack of memory.
            stats.preemptions += len(victims)
        return True

    def _preempt_sequence(self, sequence: SequenceState) -> None:
        self._kv_manager.free(sequence)
        self.add(sequence)
