"""The decode loop: schedule, draft, forward, verify, commit. One thread calls everything here.

Only what the next step needs stands between two steps. The rest is done while the device runs:

    host     | schedule draft launch | publish the last step |      | verify commit | schedule draft launch | ...
    device                           | forward                      |                                       | ...

Each phase is one compiled call for the whole batch, with Python only around what is rare, such as a grammar.
"""

import logging
import time
from collections.abc import Callable

import numpy as np

from lookup.engine.batching import build_batch
from lookup.engine.commit import commit, verify
from lookup.engine.constraining import GrammarMasks, constrain, must_step
from lookup.engine.drafting import Drafting
from lookup.engine.events import Event, Failure, Output, StepCounts, StepReport
from lookup.engine.outputs import outputs_of, score_prompts
from lookup.engine.request import Request
from lookup.engine.scheduler import Scheduler
from lookup.engine.scheduler_output import BROKEN, ENDINGS, SchedulerOutput
from lookup.engine.sequence import SequenceState
from lookup.engine.warm_up import probe
from lookup.errors import first_line
from lookup.runners.base import Runner

logger = logging.getLogger(__name__)

_NOT_A_NUMBER = (
    "The model's logits hold NaN or infinity. Its weights may be damaged, or it overflows in this type: "
    "try --dtype bfloat16 or float32."
)


class DecodeLoop:
    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        drafting: Drafting,
        on_step: Callable[[StepReport], object] | None = None,
    ) -> None:
        self.scheduler, self.drafting, self.on_step = scheduler, drafting, on_step
        self.after_events: Callable[[], object] = lambda: None  # once for all the events of a step
        self._runner, self._counts = runner, StepCounts()
        self._live: dict[int, list[SequenceState]] = {}  # each request's unfinished choices
        self._masks = GrammarMasks()
        self._unpublished: SchedulerOutput | None = None
        self._endings: list[tuple[Request, Event | SequenceState]] = []  # failures, and aborted sequences

    @property
    def idle(self) -> bool:
        return not self._live

    def step(self) -> None:
        """Run one step. An error in it fails its requests, and is raised only if the runner no longer works."""
        counts = self._counts
        if self._masks.sequences:
            self._update_masks()
        scheduled = self.scheduler.schedule(counts)
        counts.lap("schedule")
        if not scheduled.sequences:
            self.publish()
            self._masks.wait()
            counts.seconds.clear()
            counts.mark = time.perf_counter()
            return
        if not self._attempt(self._launch, scheduled):
            return
        self.publish()
        if not self._attempt(self._collect, scheduled):
            return
        self.scheduler.advance(scheduled, commit(scheduled))
        self.drafting.observe(scheduled)
        self._settle(scheduled)
        counts.lap("commit")

        self._unpublished, self._counts = scheduled, StepCounts(mark=counts.mark)
        self._publish_unless_hidden()
        self._counts.lap("commit")

    def _launch(self, scheduled: SchedulerOutput) -> None:
        self.drafting.draft(scheduled, self.scheduler.draft_room(scheduled))
        constrain(scheduled)
        self.scheduler.reserve_drafts(scheduled)
        scheduled.counts.lap("draft")
        scheduled.batch, sampling = build_batch(scheduled, self._runner.vocab_size)
        self._runner.launch(scheduled.batch, sampling)

    def _collect(self, scheduled: SchedulerOutput) -> None:
        self.drafting.open_states(scheduled)
        scheduled.draws, scheduled.counts.device_seconds = self._runner.collect(), self._runner.busy_seconds
        scheduled.counts.lap("forward")
        verify(scheduled)
        scheduled.counts.lap("verify")

    def publish(self) -> None:
        """Learn from the last step, and tell the callers of it and of whatever has ended since."""
        scheduled, self._unpublished = self._unpublished, None
        events: list[tuple[Request, Event | SequenceState]] = []
        if scheduled:
            events += outputs_of(scheduled, self.drafting.speculator.source_labels)
            self.drafting.learn(scheduled)
            if self.on_step:  # Figures go out first, so that they are complete by the time a caller has its answer.
                self.on_step(scheduled.counts.report())
        events, self._endings = events + self._endings, []
        for request, event in events:
            if isinstance(event, SequenceState):
                event = Output(choice=event.choice, tokens=(), finish_reason="abort", summary=event.summary())
            request.on_event(event)
        if scheduled or events:
            self.after_events()

    def add(self, choices: list[SequenceState]) -> None:
        if self.idle:
            self._counts = StepCounts()
        self._live[choices[0].request.id] = choices
        self.scheduler.add(choices)
        self._masks.add(choices)

    def cancel(self, request_id: int) -> None:
        self._endings += [(sequence.request, sequence) for sequence in self._withdraw(request_id)]
        self._publish_unless_hidden()

    def close(self) -> None:
        self.publish()
        self._masks.close()

    def _settle(self, scheduled: SchedulerOutput) -> None:
        """Retire what has ended, and offer the prompts that are now whole to the prefix cache."""
        inputs, sequences = scheduled.inputs, scheduled.sequences
        score_prompts(scheduled)
        for index in range(scheduled.decoding, len(sequences)):
            if inputs.draws[index]:
                sequences[index].first_token_at = sequences[index].first_token_at or time.perf_counter()
                self.scheduler.insert_prefix(sequences[index])
        broken = []
        for index in np.flatnonzero(inputs.ending).tolist():
            if (ending := inputs.ending[index]) == BROKEN:
                broken.append(sequences[index].request.id)
                continue
            sequences[index].finish_reason = ENDINGS[ending]
            scheduled.finished += filter(None, [sequences[index].draft_state if inputs.new[index] else None])
            self._retire(sequences[index])
        for request_id in broken:
            self._fail(request_id, _NOT_A_NUMBER)

    def _update_masks(self) -> None:
        for sequence in self._masks.update():
            assert sequence.matcher
            if error := sequence.matcher.error:
                self._fail(sequence.request.id, f"The grammar could not be followed: {error}", "grammar")
            elif must_step(sequence):  # It is preempted, and resumes from its last snapshot.
                self.scheduler.remove(sequence)
                self.scheduler.add([sequence])

    def _publish_unless_hidden(self) -> None:
        if self.idle or not self._runner.overlaps:
            self.publish()

    def _attempt(self, phases: Callable[[SchedulerOutput], None], scheduled: SchedulerOutput) -> bool:
        try:
            phases(scheduled)
            return True
        except Exception as error:
            logger.exception("A step failed")
            self.scheduler.abandon(scheduled)
            for sequence in scheduled.sequences:
                self._fail(sequence.request.id, f"The model failed on this request: {first_line(error)}")
        self.publish()
        self._counts = StepCounts()
        probe(self._runner, self.scheduler.pool)
        return False

    def _fail(self, request_id: int, message: str, param: str | None = None) -> None:
        if choices := self._withdraw(request_id):
            self._endings.append((choices[0].request, Failure(message=message, param=param)))

    def _withdraw(self, request_id: int) -> list[SequenceState]:
        choices = list(self._live.get(request_id, ()))
        for sequence in choices:
            self._retire(sequence)
        return choices

    def _retire(self, sequence: SequenceState) -> None:
        self.scheduler.remove(sequence)
        self._masks.remove(sequence)
        choices = self._live[sequence.request.id]
        choices.remove(sequence)
        if not choices:
            del self._live[sequence.request.id]
