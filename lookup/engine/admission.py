"""Who gets a seat, and who gives one up.

The party with the fewest seats goes first, and among equals the oldest. One that can't start is passed. Two kinds of
sequence make way for it: the extra choices of a party with more seats, and, for the oldest party that has none,
whatever arrived later. So the oldest request always advances, and nothing starves.
"""

import bisect
import heapq
from dataclasses import dataclass, field

from lookup.engine.events import StepCounts
from lookup.engine.kv_cache_manager import InFlightPrefix, KVCacheManager
from lookup.engine.sequence import SequenceState


def _age(sequence: SequenceState) -> tuple[int, int]:
    return sequence.request.id, sequence.choice


@dataclass(slots=True)
class _RequestGroup:
    """Its waiting sequences, and what the last try found out about the first, so that a long queue costs little."""

    waiting: list[SequenceState] = field(default_factory=list)
    in_flight: InFlightPrefix | None = None
    new_tokens: int = 0


class Admission:
    def __init__(self, kv_manager: KVCacheManager, token_budget: int) -> None:
        self._kv_manager, self._token_budget = kv_manager, token_budget
        self._groups: dict[int, _RequestGroup] = {}
        self.waiting = 0  # sequences
        self.may_admit = False  # whether anything has changed that could let one in

    def add(self, sequence: SequenceState) -> None:
        group = self._groups.setdefault(sequence.request.group, _RequestGroup())
        bisect.insort(group.waiting, sequence, key=_age)
        group.in_flight, group.new_tokens, self.waiting, self.may_admit = None, 0, self.waiting + 1, True

    def remove(self, sequence: SequenceState) -> None:
        group = self._groups[sequence.request.group]
        group.waiting.remove(sequence)
        group.in_flight, group.new_tokens, self.waiting = None, 0, self.waiting - 1
        if not group.waiting:
            del self._groups[sequence.request.group]

    def awaited(self) -> dict[SequenceState, int]:
        """The running prompts that others wait for, each with the first position that would let one start."""
        awaited_prefixes = sorted(
            (group.in_flight for group in self._groups.values() if group.in_flight),
            key=lambda in_flight: -in_flight.position,
        )
        return {leader: position for leader, position in awaited_prefixes if leader.computed < position}

    def preempt(self, counts: StepCounts) -> None:
        """The pool is full. The party with the most seats gives one up, and among equals the latest."""
        running_by_group = self._kv_manager.running_by_group
        self._preempt_sequence(
            max(self._kv_manager.running, key=lambda each: (running_by_group[each.request.group], _age(each)))
        )
        counts.preemptions += 1

    def admit(self, counts: StepCounts) -> None:
        kv_manager, self.may_admit, oldest = self._kv_manager, False, True
        turns = [
            (kv_manager.running_by_group[name], _age(group.waiting[0]), name) for name, group in self._groups.items()
        ]
        heapq.heapify(turns)
        while turns:
            held, _, name = heapq.heappop(turns)
            if kv_manager.full and max(kv_manager.running_by_group.values(), default=0) <= held + 1:
                return
            group = self._groups[name]
            if not self._try(group, oldest and not held, counts):
                oldest &= group.in_flight is not None
            elif group.waiting:
                heapq.heappush(turns, (kv_manager.running_by_group[name], _age(group.waiting[0]), name))

    def _try(self, group: _RequestGroup, oldest: bool, counts: StepCounts) -> bool:
        kv_manager, sequence = self._kv_manager, group.waiting[0]
        if (
            group.in_flight
            and group.in_flight.leader.key >= 0
            and group.in_flight.leader.computed < group.in_flight.position
        ):
            return False
        if not oldest and (self._crowded_out(sequence, group.new_tokens) or self._hopeless(group.new_tokens)):
            return False
        start = group.in_flight = kv_manager.match_prefix(sequence)  # type: ignore[assignment]
        if isinstance(start, InFlightPrefix):
            group.new_tokens = 0
            return False
        group.in_flight, group.new_tokens = None, sequence.length - len(start.prefix)
        if self._crowded_out(sequence, group.new_tokens):
            return False
        if (lacking := kv_manager.shortfall(sequence, start.prefix)) > 0 or kv_manager.full:
            if not self._make_way(sequence, lacking, oldest, counts):
                return False
            group.new_tokens = 0
            return self._try(group, oldest, counts)

        if sequence.admitted_at is None:
            sequence.cached_tokens = len(start.prefix)
            if kv_manager.caches(sequence) and sequence.choice == 0:
                counts.prefix_queries += sequence.length
                counts.prefix_hits += len(start.prefix)
        self.remove(sequence)
        kv_manager.allocate(sequence, start)
        return True

    def _crowded_out(self, sequence: SequenceState, new_tokens: int) -> bool:
        """Whether the step would have nothing for it. It would then only hold slots that others could use."""
        prompts = [other for other in self._kv_manager.running if not other.decoding]
        shorter = sum(other.pending for other in prompts if other.pending <= new_tokens)
        return shorter >= self._token_budget and any(_age(other) < _age(sequence) for other in prompts)

    def _hopeless(self, new_tokens: int) -> bool:
        return new_tokens > self._kv_manager.pool.available and len(self._kv_manager.running_by_group) == len(
            self._kv_manager.running
        )

    def _make_way(self, sequence: SequenceState, lacking: int, oldest: bool, counts: StepCounts) -> bool:
        """Set others aside, if that frees a seat and the slots that are lacking."""
        kv_manager, chosen, needs_slots = self._kv_manager, list[SequenceState](), lacking > 0
        running_by_group, held = kv_manager.running_by_group.copy(), kv_manager.running_by_group[sequence.request.group]
        candidates = [other for other in kv_manager.running if other.request.group != sequence.request.group]
        while lacking > 0 or not chosen:
            extra = [other for other in candidates if running_by_group[other.request.group] > held + 1]
            later = [other for other in candidates if oldest and needs_slots and _age(other) > _age(sequence)]
            if not (extra or later):
                return False
            chosen.append(max(extra or later, key=lambda each: (running_by_group[each.request.group], _age(each))))
            candidates.remove(chosen[-1])
            running_by_group[chosen[-1].request.group] -= 1
            lacking -= 1 + kv_manager.pool.held_once(chosen[-1].slots[: chosen[-1].held])
        for other in chosen:
            self._preempt_sequence(other)
        counts.preemptions += len(chosen) * needs_slots
        return True

    def _preempt_sequence(self, sequence: SequenceState) -> None:
        self._kv_manager.free(sequence)
        self.add(sequence)
