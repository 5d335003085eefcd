"""The decode loop: schedule, draft, forward, verify, commit. One thread calls everything here.

Between two forward passes, the host does only what the next one needs. The rest overlaps the device:

    host     | schedule draft launch | retire publish admit |      | verify commit | schedule draft launch | ...
    device                           | forward                     |                                       | ...

It retires and publishes what the last step finished, and admits requests for the next.

The per-token loops are compiled, each for the whole batch. Python schedules, and handles grammars and the like.
"""

import logging
import time
from collections.abc import Callable

import numpy as np

from lookup.engine.batching import build_batch, prepare_counts
from lookup.engine.commit import commit
from lookup.engine.constraining import GrammarMasks, constrain, must_step
from lookup.engine.drafting import Drafting
from lookup.engine.events import Event, Failure, Output, StepReport, StepStats
from lookup.engine.image_encoder import ImageEncoder
from lookup.engine.outputs import build_outputs, record_prompt_logprobs
from lookup.engine.pooling import pool
from lookup.engine.recording import Recorder
from lookup.engine.request import Request
from lookup.engine.request_images import RequestImages
from lookup.engine.scheduler import Scheduler
from lookup.engine.scheduler_output import FINISH_REASONS, NAN_LOGITS, SchedulerOutput
from lookup.engine.sequence import SequenceState
from lookup.engine.verify import verify
from lookup.engine.warm_up import run_one_token
from lookup.errors import first_line
from lookup.runners.base import Runner

logger = logging.getLogger(__name__)

_LISTENING_SHARE = 0.75  # of the device's quickest step, so that waiting for requests never leaves it idle
_ENCODER_WAIT_SECONDS = 0.1  # A finished picture or a request ends the wait sooner.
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
        encoder: ImageEncoder | None = None,
        recorder: Recorder | None = None,
    ) -> None:
        self.encoder = encoder
        self.recorder = recorder
        self.scheduler = scheduler
        self.drafting = drafting
        self.on_step = on_step
        self.after_events: Callable[[], object] = lambda: None  # once for all the events of a step
        # Waits at most so many seconds for a new request. It may `add` one, and returns whether anything came.
        self.listen: Callable[[float], bool] = lambda seconds: False
        self._runner = runner
        self._quickest_step = 0.0  # on the device, in seconds, once it has run one
        self._stats = StepStats()
        self._live: dict[int, list[SequenceState]] = {}  # each request's unfinished choices
        self._images: dict[int, RequestImages] = {}  # of those requests that have any
        self._masks = GrammarMasks()
        self._unpublished: SchedulerOutput | None = None
        self._early_endings: list[tuple[Request, Event | SequenceState]] = []  # failures, and aborted sequences

    @property
    def idle(self) -> bool:
        return not self._live

    def step(self) -> None:
        """Run one step. An error in it fails its requests, and is raised only if the runner no longer works."""
        stats = self._stats
        if self._masks.sequences:
            self._update_masks()
        if self._images:
            self._collect_images()
        scheduled = self.scheduler.schedule(stats)
        stats.lap("schedule")
        if self.encoder:
            self.encoder.engine_is_busy = bool(scheduled.sequences)
        if not scheduled.sequences:
            self.publish()
            self._wait()
            stats.seconds.clear()
            stats.mark = time.perf_counter()
            return
        if not self._attempt(self._launch, scheduled):
            return
        launched = time.perf_counter()
        self.publish()
        if not self._attempt(self.drafting.open_states, scheduled):
            return
        if self._runner.overlaps:
            self._admit_until(launched + _LISTENING_SHARE * self._quickest_step, scheduled)
        if not self._attempt(self._collect, scheduled):
            return
        rejected_slots = commit(scheduled)
        self.scheduler.advance(scheduled, rejected_slots)
        self.drafting.observe(scheduled)
        self._postprocess(scheduled)
        if self.encoder:
            stats.image_seconds = self.encoder.take_seconds()
        stats.lap("commit")

        self._unpublished = scheduled
        self._stats = StepStats(mark=stats.mark)
        self._publish_unless_overlapped()
        self._stats.lap("commit")

    def _wait(self) -> None:
        """Nothing can run until a picture or a grammar mask is ready."""
        running = self.scheduler.kv_manager.running
        if running and all(sequence.awaits_image for sequence in running):
            self.listen(_ENCODER_WAIT_SECONDS)
        else:
            self._masks.wait()

    def _launch(self, scheduled: SchedulerOutput) -> None:
        self.drafting.draft(scheduled, self.scheduler.draft_room(scheduled))
        constrain(scheduled)
        self.scheduler.allocate_draft_slots(scheduled)
        scheduled.stats.lap("draft")
        scheduled.batch, sampling = build_batch(scheduled, self._runner.vocab_size)
        if self.recorder:
            scheduled.batch = self.recorder.with_every_node_pooled(scheduled.batch)
        self._runner.launch(scheduled.batch, sampling)

    def _admit_until(self, deadline: float, in_flight: SchedulerOutput) -> None:
        """Requests that come later are admitted between this step and the next."""
        while True:
            for sequence in self.scheduler.admit_early(in_flight):
                prepare_counts(sequence, self._runner.vocab_size)
            seconds = deadline - time.perf_counter()
            if seconds <= 0 or not self.listen(seconds):
                return

    def _collect(self, scheduled: SchedulerOutput) -> None:
        scheduled.output = self._runner.collect()
        scheduled.stats.device_seconds = self._runner.busy_seconds
        self._quickest_step = min(self._quickest_step or self._runner.busy_seconds, self._runner.busy_seconds)
        scheduled.stats.lap("forward")
        verify(scheduled)
        pool(scheduled)
        if self.recorder:
            self.recorder.keep(scheduled.batch, scheduled.output)
        scheduled.stats.lap("verify")

    def publish(self) -> None:
        """Learn from the last step, and tell the callers of it and of whatever has ended since."""
        self.scheduler.retire()  # first, so that the caller's next request finds the answer in the prefix cache
        scheduled = self._unpublished
        self._unpublished = None
        events: list[tuple[Request, Event | SequenceState]] = []
        if scheduled:
            events += build_outputs(scheduled, self.drafting.speculator.source_labels)
            self.drafting.learn(scheduled)
            if self.on_step:  # Stats go out first, so that they are complete by the time a caller has its answer.
                self.on_step(scheduled.stats.report())
        events += self._early_endings
        self._early_endings = []
        for request, event in events:
            if isinstance(event, SequenceState):
                event = Output(choice=event.choice, tokens=(), finish_reason="abort", summary=event.summary())
            request.on_event(event)
        if scheduled or events:
            self.after_events()

    def add(self, choices: list[SequenceState]) -> None:
        if self.idle:
            self._stats = StepStats()
        request = choices[0].request
        self._live[request.id] = choices
        if request.images:
            self._images[request.id] = request.images
        self.scheduler.add(choices)
        self._masks.add(choices)

    def cancel(self, request_id: int) -> None:
        if self.recorder:
            for sequence in self._live.get(request_id, ()):
                self.recorder.finish(sequence)
        self._early_endings += [(sequence.request, sequence) for sequence in self._remove_request(request_id)]
        self._publish_unless_overlapped()

    def close(self) -> None:
        self.publish()
        self._masks.close()

    def _postprocess(self, scheduled: SchedulerOutput) -> None:
        """Insert completed prefills into the prefix cache, and remove the sequences that have finished."""
        inputs = scheduled.inputs
        sequences = scheduled.sequences
        record_prompt_logprobs(scheduled)
        for index in range(scheduled.num_decodes, len(sequences)):
            if inputs.samples[index]:
                sequence = sequences[index]
                sequence.first_token_at = sequence.first_token_at or time.perf_counter()
                self.scheduler.kv_manager.insert_prefix(sequence)
        failed_requests = []
        for index in np.flatnonzero(inputs.finish).tolist():
            sequence = sequences[index]
            finish = inputs.finish[index]
            if finish == NAN_LOGITS:
                failed_requests.append(sequence.request.id)
                continue
            sequence.finish_reason = FINISH_REASONS[finish]
            if sequence.draft_state and inputs.num_new[index]:
                scheduled.finished_draft_states.append(sequence.draft_state)
            if self.recorder:
                self.recorder.finish(sequence)
            self.scheduler.finish(sequence)
            self._forget(sequence)
        for request_id in failed_requests:
            self._fail(request_id, _NOT_A_NUMBER)

    def _update_masks(self) -> None:
        for sequence in self._masks.update():
            assert sequence.matcher
            if error := sequence.matcher.error:
                self._fail(sequence.request.id, f"The grammar could not be followed: {error}", "grammar")
            elif must_step(sequence):  # It is preempted, and resumes from its last snapshot.
                self.scheduler.remove(sequence)
                self.scheduler.add([sequence])
                self._stats.preemptions += 1

    def _collect_images(self) -> None:
        assert self.encoder
        self.encoder.collect()
        for request_id, images in list(self._images.items()):
            if failure := images.failure():
                self._fail(request_id, failure.message, failure.param)

    def _publish_unless_overlapped(self) -> None:
        """Publish now, unless that can overlap the next forward pass."""
        if self.idle or not self._runner.overlaps:
            self.publish()

    def _attempt(self, phases: Callable[[SchedulerOutput], None], scheduled: SchedulerOutput) -> bool:
        """If `phases` raises, fail the step's requests and return False."""
        try:
            phases(scheduled)
            return True
        except Exception as error:
            logger.exception("A step failed")
            self.scheduler.abandon(scheduled)
            for sequence in scheduled.sequences:
                self._fail(sequence.request.id, f"The model failed on this request: {first_line(error)}")
        self.publish()
        self._stats = StepStats()
        run_one_token(self._runner, self.scheduler.pool)  # If this raises too, the engine dies.
        return False

    def _fail(self, request_id: int, message: str, param: str | None = None) -> None:
        if choices := self._remove_request(request_id):
            self._early_endings.append((choices[0].request, Failure(message=message, param=param)))

    def _remove_request(self, request_id: int) -> list[SequenceState]:
        choices = list(self._live.get(request_id, ()))
        for sequence in choices:
            self.scheduler.remove(sequence)
            self._forget(sequence)
        return choices

    def _forget(self, sequence: SequenceState) -> None:
        self._masks.remove(sequence)
        choices = self._live[sequence.request.id]
        choices.remove(sequence)
        if not choices:
            del self._live[sequence.request.id]
            if images := self._images.pop(sequence.request.id, None):
                images.release()
