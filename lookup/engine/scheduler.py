"""Decides which tokens each step computes. There are no phases: a sequence just has tokens not yet computed."""

import itertools
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from lookup.draft.tree import NO_DRAFT, Draft
from lookup.engine.events import StepCounts
from lookup.engine.kv.slots import SlotPool
from lookup.engine.request import SequenceState

SCORED_CHUNK = 256  # a prompt whose logprobs are wanted needs a row of logits for every token


@dataclass(slots=True)
class Work:
    """A sequence's share of one step: its next `count` known tokens, and a draft after them."""

    sequence: SequenceState
    count: int
    draft: Draft = NO_DRAFT
    draft_slots: np.ndarray = field(default_factory=lambda: NO_DRAFT.tokens)
    top: int = 0  # how many of each node's likeliest tokens the drafter wants
    masks: list[np.ndarray] = field(default_factory=list)  # under a grammar: for the root, and each draft node

    @property
    def draws(self) -> bool:
        """Whether the step reaches the last known token, and so yields a new one."""
        return self.count == self.sequence.pending


class Scheduler:
    """First come, first served. `shares` is False for a runner whose state does not lie in slots."""

    def __init__(
        self, pool: SlotPool, token_budget: int, max_running: int, shares: bool, on_release: Callable[[int], None]
    ) -> None:
        self.pool, self.token_budget = pool, token_budget
        self.waiting: deque[SequenceState] = deque()
        self.running: list[SequenceState] = []
        self._max_running, self._shares, self._on_release = max_running, shares, on_release
        self._keys = itertools.count()

    def schedule(self, counts: StepCounts) -> list[Work]:
        """Every decoding sequence gets its token, and prompts take what is left of the budget."""
        self._reserve_next_slots(counts)
        plan = [Work(sequence, 1) for sequence in self.running if sequence.decoding]
        room = self.token_budget - len(plan)
        prompts = deque(sequence for sequence in self.running if not sequence.decoding)
        while room > 0 and (sequence := prompts.popleft() if prompts else self._admit(counts)):
            count = min(sequence.pending, room, SCORED_CHUNK if sequence.request.scoring_prompt else room)
            plan.append(Work(sequence, count))
            room -= count
        return plan

    def draft_room(self, plan: list[Work]) -> int:
        """Drafts get the budget that is left, and never cause a preemption."""
        return min(self.token_budget - sum(work.count for work in plan), self.pool.available)

    def remember(self, sequence: SequenceState) -> None:
        computed = sequence.computed
        self.pool.remember(sequence.request.params.cache_salt, sequence.tokens[:computed], sequence.slots[:computed])

    def remove(self, sequence: SequenceState) -> None:
        """Take a sequence out, running or waiting. What it computed stays in the prefix cache."""
        if sequence not in self.running:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self.remember(sequence)
        self.pool.release(sequence.slots[: sequence.held])
        self._on_release(sequence.key)
        sequence.computed = sequence.held = 0

    def _reserve_next_slots(self, counts: StepCounts) -> None:
        """Give each sequence a slot for its newest token. With the pool full, the latest arrival starts over."""
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if sequence.length - sequence.held > self.pool.available:
                self.waiting.appendleft(self.running[-1])
                self.remove(self.running[-1])
                counts.preemptions += 1
            else:
                self._reserve(sequence)
                index += 1

    def _admit(self, counts: StepCounts) -> SequenceState | None:
        if not self.waiting or len(self.running) >= self._max_running or counts.preemptions:
            return None
        sequence = self.waiting[0]
        if (prefix := self._computed_prefix(sequence)) is None:
            return None
        self.pool.share(prefix)
        # Leave each running sequence its next slot, or the newcomer would be preempted at once.
        if sequence.length - len(prefix) + len(self.running) > self.pool.available:
            self.pool.release(prefix)
            return None
        self.running.append(self.waiting.popleft())
        sequence.key = next(self._keys)
        sequence.slots[: len(prefix)] = prefix
        sequence.computed = sequence.held = len(prefix)
        self._reserve(sequence)
        if sequence.admitted_at is None:
            sequence.admitted_at, sequence.cached_tokens = time.perf_counter(), len(prefix)
            if self.pool.caches and sequence.choice == 0:
                counts.prefix_queries += sequence.length
                counts.prefix_hits += len(prefix)
        return sequence

    def _computed_prefix(self, sequence: SequenceState) -> np.ndarray | None:
        """Slots that the sequence can start from. None: wait, since another choice is computing the same prompt."""
        request = sequence.request
        reusable = sequence.length - 1  # The last token is always computed, for its logits.
        if request.scoring_prompt:
            reusable = len(request.prompt_logprobs)
        sibling = next((other for other in self.running if other.request is request), None)
        if sibling and sibling.computed < sibling.prompt_length:
            return None
        prefix = self.pool.recall(request.params.cache_salt, sequence.tokens[:reusable])
        if sibling and self._shares and len(prefix) < sequence.prompt_length - 1:
            return sibling.slots[: sequence.prompt_length - 1]
        return prefix

    def _reserve(self, sequence: SequenceState) -> None:
        sequence.slots[sequence.held : sequence.length] = self.pool.allocate(sequence.length - sequence.held)
        sequence.held = sequence.length
