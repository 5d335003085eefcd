"""Decides which tokens each step computes. There are no phases: a sequence just has tokens not yet computed."""

import itertools
import time
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from lookup.draft.tree import NO_DRAFT, Draft
from lookup.engine.events import StepCounts
from lookup.engine.kv.forks import shared_length
from lookup.engine.kv.slots import SlotPool
from lookup.engine.kv.states import StateHold, snapshot_positions
from lookup.engine.kv.windows import WindowHold
from lookup.engine.request import SequenceState
from lookup.runners.base import Runner, Segment

SCORED_CHUNK = 256  # a prompt whose logprobs are wanted needs a row of logits for every token


@dataclass(slots=True)
class Work:
    """A sequence's share of one step: its next `count` known tokens, and a draft after them."""

    sequence: SequenceState
    count: int
    draft: Draft = NO_DRAFT
    draft_slots: list[int] = field(default_factory=list)
    top: int = 0  # how many of each node's likeliest tokens the drafter wants
    masks: list[np.ndarray] = field(default_factory=list)  # under a grammar: for the root, and each draft node

    @property
    def draws(self) -> bool:
        """Whether the step reaches the last known token, and so yields a new one."""
        return self.count == self.sequence.pending


class Scheduler:
    """First come, first served."""

    def __init__(self, pool: SlotPool, runner: Runner, token_budget: int, max_running: int) -> None:
        self.pool, self.token_budget = pool, token_budget
        self.waiting: deque[SequenceState] = deque()
        self.running: list[SequenceState] = []
        self._runner, self._max_running = runner, max_running
        self._draft_budget = runner.draft_budget if runner.rewinds else 0
        self._keys = itertools.count()

    def schedule(self, counts: StepCounts) -> list[Work]:
        """Every decoding sequence gets its token, and prompts take what is left of the budget."""
        self._reserve_next_slots(counts)
        plan = [Work(sequence, 1) for sequence in self.running if sequence.decoding]
        room = self.token_budget - len(plan)
        prompts = deque(sequence for sequence in self.running if not sequence.decoding)
        while room > 0 and (sequence := prompts.popleft() if prompts else self._admit(counts)):
            count = min(sequence.pending, room, SCORED_CHUNK if sequence.request.scoring_prompt else room)
            if sequence.state:
                count = sequence.state.limit(count)
            if sequence.window:
                count = sequence.window.reserve(count)
            plan.append(Work(sequence, count))
            room -= count
        return plan

    def draft_room(self, plan: list[Work]) -> int:
        """Drafts get the budget that is left, and never cause a preemption."""
        return min(self.token_budget - sum(work.count for work in plan), self._draft_budget, self.pool.nodes_available)

    def reserve_draft(self, work: Work) -> None:
        work.draft_slots = self.pool.take(len(work.draft))
        if window := work.sequence.window:
            window.reserve_draft(len(work.draft))

    def advance(self, sequence: SequenceState, segment: Segment, path: list[int]) -> None:
        """Bring a committed sequence's window and state up to date. It may have ended before the end of `path`."""
        position = len(segment.context) + segment.trunk
        path = path[: sequence.computed - position]
        if sequence.window:
            sequence.window.advance(path)
        if sequence.state:
            accepted = tuple(segment.start + segment.trunk + node for node in path)
            sequence.state.advance(position, accepted, goes_on=not sequence.finish_reason)

    def remember(self, sequence: SequenceState) -> None:
        computed = sequence.computed
        self.pool.remember(sequence.request.params.cache_salt, sequence.tokens[:computed], sequence.slots[:computed])

    def remove(self, sequence: SequenceState) -> None:
        """Take a sequence out, running or waiting. What it computed stays in the prefix cache."""
        if sequence not in self.running:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        for hold in (sequence.window, sequence.state):
            if hold:
                hold.release()
        self.remember(sequence)
        self.pool.release(sequence.slots[: sequence.held])
        self._runner.release(sequence.key)
        sequence.computed = sequence.held = 0
        sequence.window = sequence.state = None

    def audit(self) -> None:
        """Assert, between two steps, that nothing has leaked."""
        self.pool.audit([sequence.slots[: sequence.held] for sequence in self.running])
        if self.pool.windows:
            self.pool.windows.audit([sequence.window.held for sequence in self.running if sequence.window])
        if self.pool.states:
            self.pool.states.audit([sequence.state.held for sequence in self.running if sequence.state])

    def _reserve_next_slots(self, counts: StepCounts) -> None:
        """Give each sequence room for its next token. With the pool full, the latest arrival starts over."""
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            fits = sequence.length - sequence.held <= self.pool.available
            if fits and (not sequence.window or sequence.window.reserve(1)):
                self._reserve(sequence)
                index += 1
            else:
                self.waiting.appendleft(self.running[-1])
                self.remove(self.running[-1])
                counts.preemptions += 1

    def _admit(self, counts: StepCounts) -> SequenceState | None:
        if not self.waiting or len(self.running) >= self._max_running or counts.preemptions:
            return None
        sequence, pool = self.waiting[0], self.pool
        sibling = next((other for other in self.running if other.request is sequence.request), None)
        if sibling and sibling.computed < sibling.prompt_length:  # It is computing the prompt for both.
            return None
        if pool.states and not pool.states.available:
            return None
        if (found := self._computed_prefix(sequence, sibling)) is None:
            return None
        prefix, seen = found
        pool.share(prefix)
        if not self._has_room(sequence, prefix):
            pool.release(prefix)
            return None
        sequence.key = next(self._keys)
        sequence.slots[: len(prefix)] = prefix
        sequence.computed = sequence.held = len(prefix)
        if pool.attached:
            self._hold_attachments(sequence, seen)
        self.running.append(self.waiting.popleft())
        self._reserve(sequence)
        if sequence.admitted_at is None:
            sequence.admitted_at, sequence.cached_tokens = time.perf_counter(), len(prefix)
            if pool.caches and sequence.choice == 0:
                counts.prefix_queries += sequence.length
                counts.prefix_hits += len(prefix)
        return sequence

    def _computed_prefix(self, sequence: SequenceState, sibling: SequenceState | None) -> tuple[np.ndarray, int] | None:
        """Slots that the sequence can start from, and how far its tokens agree with those of any earlier one.

        None: wait, since another prompt is about to leave a later snapshot.
        """
        pool, request, salt = self.pool, sequence.request, sequence.request.params.cache_salt
        # The last token is always computed, for its logits.
        tokens = sequence.tokens[: len(request.prompt_logprobs) if request.scoring_prompt else sequence.length - 1]
        shared = {}  # with each prompt that is being computed
        for other in self.running if pool.caches else ():
            if not other.generated and other.request.params.cache_salt == salt:
                self.remember(other)
                shared[other] = shared_length(tokens, other.request.prompt)
        cached = pool.recall(salt, tokens)
        prefix = pool.resumable(cached)
        if sibling and self._runner.rewinds:
            prefix = max(prefix, pool.resumable(sibling.slots[: sequence.prompt_length - 1]), key=len)
        if any(other.state and other.state.will_snapshot(len(prefix), until) for other, until in shared.items()):
            return None
        return prefix, max([len(cached), *shared.values()])

    def _has_room(self, sequence: SequenceState, prefix: np.ndarray) -> bool:
        """Leave each running sequence its next slot, or the newcomer would be preempted at once."""
        pool, new = self.pool, sequence.length - len(prefix)
        if pool.windows and self.running:
            seen = pool.windows.of_slot[prefix[max(0, len(prefix) + 1 - pool.window) :]]
            if pool.windows.unheld(seen) + min(new, pool.window) + len(self.running) > pool.windows.available:
                return False
        return new + len(self.running) <= pool.available

    def _hold_attachments(self, sequence: SequenceState, seen: int) -> None:
        pool, computed, prompt = self.pool, sequence.computed, sequence.prompt_length
        forks = [seen, prompt, sequence.length] if pool.caches else []
        choices = [prompt - 1] if sequence.request.params.n > 1 and prompt - 1 > computed else []
        if pool.windows:
            sequence.window = WindowHold(pool.windows, pool.window, sequence.slots, computed, forks + choices)
        if pool.states:
            stops = snapshot_positions(computed, forks) + choices
            sequence.state = StateHold(pool.states, sequence.slots, computed, stops, trails=pool.caches)

    def _reserve(self, sequence: SequenceState) -> None:
        if (count := sequence.length - sequence.held) == 1:
            sequence.slots[sequence.held] = self.pool.take(1)[0]
        elif count:
            sequence.slots[sequence.held : sequence.length] = self.pool.allocate(count)
        sequence.held = sequence.length
