"""The decode loop: schedule, draft, forward, verify, commit. One thread calls everything here.

A step on a CPU leaves the processor's caches cold, and each different numpy operation after it then takes about ten
microseconds. So the phases handle a step's few nodes as lists, or in compiled functions.
"""

import logging
from collections.abc import Callable

from lookup.engine.adjustments import constrain
from lookup.engine.batching import build_batch
from lookup.engine.commit import accepted_path, commit
from lookup.engine.events import Failure, Output, StepCounts, StepReport
from lookup.engine.probe import probe
from lookup.engine.request import SequenceState
from lookup.engine.scheduler import Scheduler, Work
from lookup.engine.speculation.drafting import BatchDrafter, step_size
from lookup.errors import first_line
from lookup.runners.base import Runner

logger = logging.getLogger(__name__)


class DecodeLoop:
    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        drafter: BatchDrafter,
        on_step: Callable[[StepReport], object] | None = None,
    ) -> None:
        self.scheduler, self.drafter = scheduler, drafter
        self._runner, self._on_step = runner, on_step
        self._live: dict[int, list[SequenceState]] = {}  # each request's unfinished choices

    @property
    def idle(self) -> bool:
        return not self._live

    def step(self) -> None:
        """Run one step. An error in it fails its requests, and is raised only if the runner no longer works."""
        counts = StepCounts()
        plan = self.scheduler.schedule(counts)
        counts.lap("schedule")
        try:
            outputs = self._advance(plan, counts)
        except Exception as error:
            logger.exception("A step failed")
            for work in plan:
                if work.sequence.state:
                    work.sequence.state.spoil()
            for work in plan:
                self.fail(work.sequence.request.id, f"The model failed on this request: {first_line(error)}")
            probe(self._runner, self.scheduler.pool)
            return
        for work, output in zip(plan, outputs, strict=True):
            if output and output.finish_reason:
                self._retire(work.sequence)
            elif output and work.sequence.decode_steps == 0:
                self.scheduler.remember(work.sequence)
        counts.lap("commit")
        # Figures go out before the events, so that they are complete by the time a caller has its answer.
        if self._on_step:
            self._on_step(counts.report())
        for work, output in zip(plan, outputs, strict=True):
            if output:
                work.sequence.request.on_event(output)
        for sequence in (work.sequence for work in plan):
            if sequence.matcher and not sequence.finish_reason and (problem := sequence.matcher.error()):
                self.fail(sequence.request.id, f"The grammar could not be followed: {problem}", "grammar")

    def _advance(self, plan: list[Work], counts: StepCounts) -> list[Output | None]:
        pool = self.scheduler.pool
        try:
            self.drafter.draft(plan, self.scheduler.draft_room(plan))
            for work in plan:
                constrain(work)
                if len(work.draft):
                    self.scheduler.reserve_draft(work)
            size = step_size(plan)
            counts.lap("draft")

            batch, sampling, rows = build_batch(plan)
            draws = self._runner.run(batch, sampling)
            counts.lap("forward")

            spans = list(zip(plan, rows, strict=True))
            paths = [accepted_path(work.draft, draws.tokens[span.root : span.stop]) for work, span in spans]
            counts.lap("verify")

            outputs = [commit(work, span, draws, path, counts) for (work, span), path in zip(spans, paths, strict=True)]
            if pool.attached:
                for work, segment, path in zip(plan, batch.segments, paths, strict=True):
                    self.scheduler.advance(work.sequence, segment, path)
            for (work, span), output in zip(spans, outputs, strict=True):
                self.drafter.learn(work, span, draws, len(output.tokens) if output else 0)
            if len(batch.outputs) == len(batch.tokens):  # A prompt's nodes need no logits, and so cost less.
                self.drafter.costs.observe(*size, counts.elapsed())
            return outputs
        finally:
            for work in reversed(plan):
                pool.give_back(work.draft_slots)

    def add(self, choices: list[SequenceState]) -> None:
        self._live[choices[0].request.id] = list(choices)
        self.scheduler.waiting.extend(choices)

    def cancel(self, request_id: int) -> None:
        for sequence in self._withdraw(request_id):
            aborted = Output(choice=sequence.choice, tokens=(), finish_reason="abort", summary=sequence.summary())
            sequence.request.on_event(aborted)

    def fail(self, request_id: int, message: str, param: str | None = None) -> None:
        if choices := self._withdraw(request_id):
            choices[0].request.on_event(Failure(message=message, param=param))

    def _withdraw(self, request_id: int) -> list[SequenceState]:
        choices = list(self._live.get(request_id, ()))
        for sequence in choices:
            self._retire(sequence)
        return choices

    def _retire(self, sequence: SequenceState) -> None:
        self.scheduler.remove(sequence)
        choices = self._live[sequence.request.id]
        choices.remove(sequence)
        if not choices:
            del self._live[sequence.request.id]
