"""Decides which tokens each step computes. There are no phases: a sequence just has tokens not yet computed."""

import numpy as np

from lookup.engine.admission import Admission
from lookup.engine.events import StepCounts
from lookup.engine.kv_cache_manager import KVCacheManager
from lookup.engine.scheduler_output import SchedulerOutput
from lookup.engine.sequence import SequenceState
from lookup.kv_cache.slots import SlotPool
from lookup.runners.base import Runner

SCORED_CHUNK = 256  # a prompt whose logprobs are wanted needs a row of logits for every token


class Scheduler:
    def __init__(self, pool: SlotPool, runner: Runner, token_budget: int, max_running: int) -> None:
        self.pool, self.token_budget, self._runner = pool, token_budget, runner
        self.kv_manager = KVCacheManager(pool, runner, max_running)
        self.admission = Admission(self.kv_manager, token_budget)
        self._draft_budget = runner.draft_budget if runner.supports_rollback else 0

    def add(self, choices: list[SequenceState]) -> None:
        for sequence in choices:
            self.admission.add(sequence)

    def remove(self, sequence: SequenceState) -> None:
        """Take a sequence out, running or waiting."""
        (self.kv_manager.free if sequence.key >= 0 else self.admission.remove)(sequence)
        self.admission.may_admit = True

    def insert_prefix(self, sequence: SequenceState) -> None:
        self.kv_manager.insert_prefix(sequence)

    def schedule(self, counts: StepCounts) -> SchedulerOutput:
        """Every decoding sequence gets its token, and prompts share what is left of the budget."""
        self._reserve_next_slots(counts)
        if self.admission.may_admit and self.admission.waiting and not counts.preemptions:
            self.admission.admit(counts)
        decoding, prompts = list[SequenceState](), list[SequenceState]()
        for sequence in self.kv_manager.running:
            sequence.count = 1
            if not sequence.awaits_mask:
                (decoding if sequence.decoding else prompts).append(sequence)
        if prompts:
            self.admission.may_admit = True
            prompts = self._share(prompts, self.token_budget - len(decoding))
        return SchedulerOutput(decoding + prompts, len(decoding), counts)

    def draft_room(self, scheduled: SchedulerOutput) -> int:
        """Drafts get the budget that is left, and never cause a preemption."""
        return min(self.token_budget - scheduled.trunk_nodes, self._draft_budget, self.pool.nodes_available)

    def reserve_drafts(self, scheduled: SchedulerOutput) -> None:
        sizes = scheduled.inputs.drafted.tolist()
        if total := sum(sizes):
            scheduled.draft_slots = self.pool.allocate(total)
        if self.pool.windows:
            for sequence, size in zip(scheduled.sequences, sizes, strict=True):
                assert sequence.window
                sequence.window.reserve_draft(size)

    def advance(self, scheduled: SchedulerOutput, rejected: np.ndarray) -> None:
        """Take back the slots of a committed plan's rejected nodes, and bring windows and states up to date."""
        if len(rejected):
            self.pool.return_fresh(rejected)
        for index, sequence in enumerate(scheduled.sequences if self.pool.attached else ()):
            segment, path = (
                scheduled.batch.segments[index],
                [node for node in scheduled.new_of(index)[2].tolist() if node >= 0],
            )
            if sequence.window:
                sequence.window.advance(path)
            if sequence.state:
                accepted = tuple(segment.start + segment.trunk + node for node in path)
                sequence.state.advance(
                    len(segment.context) + segment.trunk, accepted, not scheduled.inputs.ending[index]
                )

    def abandon(self, scheduled: SchedulerOutput) -> None:
        """The step has failed, perhaps halfway through writing its states."""
        self.pool.return_fresh(scheduled.draft_slots)
        for sequence in scheduled.sequences:
            if sequence.state:
                sequence.state.invalidate()

    def _reserve_next_slots(self, counts: StepCounts) -> None:
        """Give each sequence room for its next token. With the pool full, one is set aside."""
        pool, running = self.pool, self.kv_manager.running
        while True:
            lacking = [sequence for sequence in running if sequence.held < sequence.length]
            windows = not pool.windows or all(sequence.window and sequence.window.reserve(1) for sequence in running)
            if windows and len(lacking) <= pool.available:
                break
            self.admission.preempt(counts)
        for sequence, slot in zip(lacking, pool.take(len(lacking)), strict=True):
            sequence.slots[sequence.held] = slot
            sequence.held += 1

    def _share(self, prompts: list[SequenceState], room: int) -> list[SequenceState]:
        """The oldest is sure of half the room. The rest goes to those nearest to an end, or to being of use."""
        awaited, oldest = self.admission.awaited(), min(prompts, key=lambda sequence: sequence.request.id)
        wants = {sequence: self._wants(sequence) for sequence in prompts}
        counts = dict.fromkeys(prompts, 0)
        counts[oldest] = min(wants[oldest], (room + 1) // 2)
        room -= counts[oldest]
        for sequence in sorted(prompts, key=lambda each: awaited.get(each, each.length) - each.computed):
            more = min(wants[sequence] - counts[sequence], room)
            counts[sequence], room = counts[sequence] + more, room - more
        for sequence, count in counts.items():
            sequence.count = sequence.window.reserve(count) if sequence.window and count else count
        return [sequence for sequence in prompts if sequence.count]

    def _wants(self, sequence: SequenceState) -> int:
        count = min(sequence.pending, self._runner.prompt_budget(sequence.computed))
        count = min(count, SCORED_CHUNK) if sequence.request.scoring_prompt else count
        return sequence.state.limit(count) if sequence.state else count
