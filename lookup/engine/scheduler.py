"""Continuous batching with chunked prefill: decides which tokens each step computes.

Prefill and decode share a batch, and are the same operation: a sequence has known tokens that are not yet computed.
"""

import sys

import numpy as np

from lookup.engine.admission import Admission
from lookup.engine.events import StepStats
from lookup.engine.kv_cache_manager import KVCacheManager
from lookup.engine.scheduler_output import UNFINISHED, SchedulerOutput
from lookup.engine.sequence import SequenceState
from lookup.kv_cache.slots import SlotPool
from lookup.runners.base import Runner

SCORED_CHUNK = 256  # the largest prefill chunk with prompt logprobs, which need a row of logits for every token


class Scheduler:
    def __init__(self, pool: SlotPool, runner: Runner, token_budget: int, max_running: int) -> None:
        self.pool = pool
        self.token_budget = token_budget
        # What a picture may stretch a step to. The cuda runner's buffers have a fixed size.
        self.max_step_nodes = token_budget if runner.name == "cuda" else sys.maxsize
        self.kv_manager = KVCacheManager(pool, runner, max_running)
        self.admission = Admission(self.kv_manager, token_budget)
        self._runner = runner
        self._finished: list[SequenceState] = []  # They still count as running, and hold their slots.
        self._draft_budget = runner.draft_budget if runner.supports_drafts else 0

    def add(self, choices: list[SequenceState]) -> None:
        for sequence in choices:
            self.admission.add(sequence)

    def remove(self, sequence: SequenceState) -> None:
        """Take a sequence out, running or waiting."""
        if sequence.key >= 0:
            self.kv_manager.free(sequence)
        else:
            self.admission.remove(sequence)
        self.admission.may_admit = True

    def finish(self, sequence: SequenceState) -> None:
        """Leave freeing a sequence that has its `finish_reason` to `retire`, unless the next step needs its room."""
        self._finished.append(sequence)

    def retire(self) -> None:
        while self._finished:
            self.remove(self._finished.pop(0))

    def admit_early(self, in_flight: SchedulerOutput) -> list[SequenceState]:
        """While the device runs a step, admit the sequences that can start without disturbing it, and return them."""
        # A prefix match may plan a snapshot inside a prefill's chunk, or move its windows to other slots.
        prefills = in_flight.num_decodes < len(in_flight.sequences)
        if not (self.admission.may_admit and self.admission.waiting) or (prefills and self.pool.attached):
            return []
        running = self.kv_manager.running
        already_running = len(running)
        self.admission.admit_without_preempting(in_flight.stats)
        return running[already_running:]

    def schedule(self, stats: StepStats) -> SchedulerOutput:
        """Every decode gets its one token, and the prefills share what is left of the token budget."""
        if self.admission.waiting:
            self.retire()
        self._allocate_next_slots(stats)
        just_preempted = stats.preemptions and self.kv_manager.running
        if self.admission.may_admit and self.admission.waiting and not just_preempted:
            self.admission.admit(stats)
        decodes: list[SequenceState] = []
        prefills: list[SequenceState] = []
        for sequence in self.kv_manager.running:
            sequence.num_scheduled = 1
            if not (sequence.awaits_mask or sequence.finish_reason):
                (decodes if sequence.decoding else prefills).append(sequence)
        if prefills:
            self.admission.may_admit = True  # A waiting sequence may depend on their progress.
            prefills = self._chunk_prefills(prefills, self.token_budget - len(decodes))
        return SchedulerOutput(decodes + prefills, num_decodes=len(decodes), stats=stats)

    def draft_room(self, scheduled: SchedulerOutput) -> int:
        """Drafts get the budget that is left, and never cause a preemption."""
        left = max(self.token_budget - scheduled.trunk_nodes, 0)  # A picture may have taken more than all of it.
        return min(left, self._draft_budget, self.pool.nodes_available)

    def allocate_draft_slots(self, scheduled: SchedulerOutput) -> None:
        sizes = scheduled.inputs.draft_size.tolist()
        if total := sum(sizes):
            scheduled.draft_slots = self.pool.allocate(total)
        if self.pool.windows:
            for sequence, size in zip(scheduled.sequences, sizes, strict=True):
                assert sequence.window
                sequence.window.reserve_draft(size)

    def advance(self, scheduled: SchedulerOutput, rejected_slots: np.ndarray) -> None:
        """After the commit: free the rejected draft nodes' slots, and bring windows and states up to date."""
        if len(rejected_slots):
            self.pool.release_fresh(rejected_slots)
        if not self.pool.attached:
            return
        for index, sequence in enumerate(scheduled.sequences):
            accepted_path = [node for node in scheduled.new.nodes[scheduled.new_range(index)].tolist() if node >= 0]
            if sequence.window:
                sequence.window.advance(accepted_path)
            if sequence.state:
                segment = scheduled.batch.segments[index]
                draft_start = segment.start + segment.trunk
                sequence.state.advance(
                    position=len(segment.context) + segment.trunk,
                    accepted=tuple(draft_start + node for node in accepted_path),
                    finished=scheduled.inputs.finish[index] != UNFINISHED,
                )

    def abandon(self, scheduled: SchedulerOutput) -> None:
        """Clean up after a failed step, which may have written only a part of its states."""
        self.pool.release_fresh(scheduled.draft_slots)
        for sequence in scheduled.sequences:
            if sequence.state:
                sequence.state.invalidate()

    def _allocate_next_slots(self, stats: StepStats) -> None:
        """Give each running sequence a slot for its next token. While the pool has too few, preempt."""
        pool = self.pool
        while True:
            running = [sequence for sequence in self.kv_manager.running if not sequence.finish_reason]
            need_slot = [sequence for sequence in running if sequence.allocated < sequence.length]
            windows_fit = not pool.windows or all(_window_fits(each) for each in running)
            if windows_fit and len(need_slot) <= pool.available:
                break
            if self._finished:
                self.retire()
            else:
                self.admission.preempt(stats)
        for sequence, slot in zip(need_slot, pool.allocate_list(len(need_slot)), strict=True):
            sequence.slots[sequence.allocated] = slot
            sequence.allocated += 1

    def _chunk_prefills(self, prefills: list[SequenceState], budget: int) -> list[SequenceState]:
        """Divide `budget` tokens into chunks, and return the sequences that got one.

        The oldest is sure of half, so that it can't starve. The rest goes by shortest remaining work: to the end of
        the prompt, or to the position that a waiting sequence needs. If the oldest has reached a picture that can't be
        cut, it gets the whole of that, even beyond the budget.
        """
        prefills = [sequence for sequence in prefills if not sequence.awaits_image]
        if not prefills:
            return []
        awaited = self.admission.awaited_prefills()
        oldest = min(prefills, key=lambda sequence: sequence.request.id)
        max_chunks = {sequence: self._max_chunk(sequence) for sequence in prefills}
        chunks = dict.fromkeys(prefills, 0)
        half = _cut_before_picture(oldest, min(max_chunks[oldest], (budget + 1) // 2))
        max_nodes = self.max_step_nodes - (self.token_budget - budget)
        chunks[oldest] = max(half, _min_chunk(oldest)) if _min_chunk(oldest) <= max_nodes else 0
        budget = max(budget - chunks[oldest], 0)
        for sequence in sorted(prefills, key=lambda each: awaited.get(each, each.length) - each.computed):
            chunk = _cut_before_picture(sequence, min(max_chunks[sequence], chunks[sequence] + budget))
            budget -= chunk - chunks[sequence]
            chunks[sequence] = chunk
        for sequence, chunk in chunks.items():
            sequence.num_scheduled = chunk
            if sequence.window and chunk:
                sequence.num_scheduled = _cut_before_picture(sequence, min(chunk, sequence.window.room))
                sequence.window.reserve(sequence.num_scheduled)
        return [sequence for sequence in prefills if sequence.num_scheduled]

    def _max_chunk(self, sequence: SequenceState) -> int:
        chunk = min(sequence.pending, self._runner.prompt_budget(sequence.computed))
        if sequence.request.scoring_prompt:
            chunk = min(chunk, SCORED_CHUNK)
        if sequence.state:
            chunk = sequence.state.limit_chunk(chunk)
        images = sequence.request.images
        if images and (unready := images.first_unready(sequence.computed)) is not None:
            chunk = min(chunk, unready - sequence.computed)
        return max(chunk, _min_chunk(sequence))


def _min_chunk(sequence: SequenceState) -> int:
    images = sequence.request.images
    return len(images.whole_block_at(sequence.computed)) if images else 1


def _cut_before_picture(sequence: SequenceState, chunk: int) -> int:
    """Shorten a chunk that would end inside a picture that can't be cut."""
    images = sequence.request.images
    return images.whole_block_at(sequence.computed + chunk).start - sequence.computed if images else chunk


def _window_fits(sequence: SequenceState) -> bool:
    """Reserve a window slot for its next token, and see that there are enough for any picture that this begins."""
    window = sequence.window
    assert window
    return bool(window.reserve(1)) and (sequence.request.images is None or window.room >= _min_chunk(sequence))
