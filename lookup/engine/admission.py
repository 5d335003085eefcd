"""Who gets a seat, and who gives one up.

The party with the fewest seats goes first, and among equals the oldest. One that can't start is passed. Two kinds of
sequence make way for it: the extra choices of a party with more seats, and, for the oldest party that has none,
whatever arrived later. So the oldest request always advances, and nothing starves.
"""

import bisect
import heapq
from dataclasses import dataclass, field

from lookup.engine.events import StepCounts
from lookup.engine.kv_cache_manager import Seats, Soon
from lookup.engine.sequence import SequenceState


def _age(sequence: SequenceState) -> tuple[int, int]:
    return sequence.request.id, sequence.choice


@dataclass(slots=True)
class _Party:
    """Its waiting sequences, and what the last try found out about the first, so that a long queue costs little."""

    waiting: list[SequenceState] = field(default_factory=list)
    soon: Soon | None = None
    new_tokens: int = 0


class Admission:
    def __init__(self, seats: Seats, token_budget: int) -> None:
        self._seats, self._token_budget = seats, token_budget
        self._parties: dict[int, _Party] = {}
        self.waiting = 0  # sequences
        self.may_admit = False  # whether anything has changed that could let one in

    def add(self, sequence: SequenceState) -> None:
        party = self._parties.setdefault(sequence.request.party, _Party())
        bisect.insort(party.waiting, sequence, key=_age)
        party.soon, party.new_tokens, self.waiting, self.may_admit = None, 0, self.waiting + 1, True

    def remove(self, sequence: SequenceState) -> None:
        party = self._parties[sequence.request.party]
        party.waiting.remove(sequence)
        party.soon, party.new_tokens, self.waiting = None, 0, self.waiting - 1
        if not party.waiting:
            del self._parties[sequence.request.party]

    def awaited(self) -> dict[SequenceState, int]:
        """The running prompts that others wait for, each with the first position that would let one start."""
        soons = sorted((party.soon for party in self._parties.values() if party.soon), key=lambda soon: -soon.position)
        return {leader: position for leader, position in soons if leader.computed < position}

    def preempt(self, counts: StepCounts) -> None:
        """The pool is full. The party with the most seats gives one up, and among equals the latest."""
        of_party = self._seats.of_party
        self._set_aside(max(self._seats.running, key=lambda each: (of_party[each.request.party], _age(each))))
        counts.preemptions += 1

    def admit(self, counts: StepCounts) -> None:
        seats, self.may_admit, oldest = self._seats, False, True
        turns = [(seats.of_party[name], _age(party.waiting[0]), name) for name, party in self._parties.items()]
        heapq.heapify(turns)
        while turns:
            held, _, name = heapq.heappop(turns)
            if seats.full and max(seats.of_party.values(), default=0) <= held + 1:
                return
            party = self._parties[name]
            if not self._try(party, oldest and not held, counts):
                oldest &= party.soon is not None
            elif party.waiting:
                heapq.heappush(turns, (seats.of_party[name], _age(party.waiting[0]), name))

    def _try(self, party: _Party, oldest: bool, counts: StepCounts) -> bool:
        seats, sequence = self._seats, party.waiting[0]
        if party.soon and party.soon.leader.key >= 0 and party.soon.leader.computed < party.soon.position:
            return False
        if not oldest and (self._crowded_out(sequence, party.new_tokens) or self._hopeless(party.new_tokens)):
            return False
        start = party.soon = seats.find_start(sequence)  # type: ignore[assignment]
        if isinstance(start, Soon):
            party.new_tokens = 0
            return False
        party.soon, party.new_tokens = None, sequence.length - len(start.prefix)
        if self._crowded_out(sequence, party.new_tokens):
            return False
        if (lacking := seats.shortfall(sequence, start.prefix)) > 0 or seats.full:
            if not self._make_way(sequence, lacking, oldest, counts):
                return False
            party.new_tokens = 0
            return self._try(party, oldest, counts)

        if sequence.admitted_at is None:
            sequence.cached_tokens = len(start.prefix)
            if seats.caches(sequence) and sequence.choice == 0:
                counts.prefix_queries += sequence.length
                counts.prefix_hits += len(start.prefix)
        self.remove(sequence)
        seats.seat(sequence, start)
        return True

    def _crowded_out(self, sequence: SequenceState, new_tokens: int) -> bool:
        """Whether the step would have nothing for it. It would then only hold slots that others could use."""
        prompts = [other for other in self._seats.running if not other.decoding]
        shorter = sum(other.pending for other in prompts if other.pending <= new_tokens)
        return shorter >= self._token_budget and any(_age(other) < _age(sequence) for other in prompts)

    def _hopeless(self, new_tokens: int) -> bool:
        return new_tokens > self._seats.pool.available and len(self._seats.of_party) == len(self._seats.running)

    def _make_way(self, sequence: SequenceState, lacking: int, oldest: bool, counts: StepCounts) -> bool:
        """Set others aside, if that frees a seat and the slots that are lacking."""
        seats, chosen, needs_slots = self._seats, list[SequenceState](), lacking > 0
        of_party, held = seats.of_party.copy(), seats.of_party[sequence.request.party]
        candidates = [other for other in seats.running if other.request.party != sequence.request.party]
        while lacking > 0 or not chosen:
            extra = [other for other in candidates if of_party[other.request.party] > held + 1]
            later = [other for other in candidates if oldest and needs_slots and _age(other) > _age(sequence)]
            if not (extra or later):
                return False
            chosen.append(max(extra or later, key=lambda each: (of_party[each.request.party], _age(each))))
            candidates.remove(chosen[-1])
            of_party[chosen[-1].request.party] -= 1
            lacking -= 1 + seats.pool.held_once(chosen[-1].slots[: chosen[-1].held])
        for other in chosen:
            self._set_aside(other)
        counts.preemptions += len(chosen) * needs_slots
        return True

    def _set_aside(self, sequence: SequenceState) -> None:
        self._seats.unseat(sequence)
        self.add(sequence)
