"""Applies grammars to a step, within a time budget, so that a costly one delays only its own request.

Masks are computed on the engine's thread while that is quick. The rest go to two background threads, one of them
for costly grammars, and their sequences are not scheduled until the mask is ready.
"""

import logging
import threading
import time
from collections.abc import Callable

from lookup.engine.scheduler_output import SchedulerOutput
from lookup.engine.sequence import SequenceState
from lookup.errors import first_line
from lookup.spec_decode.draft import NO_DRAFT
from lookup.text.matcher import Matcher
from lookup.text.stack import start_deep_thread

logger = logging.getLogger(__name__)

# Of the engine thread's processor time in a step: for the masks of the next tokens, and for those of draft nodes.
MASK_SECONDS = 0.03
DRAFT_MASK_SECONDS = 0.02
_WAIT_SECONDS = 0.005  # with nothing to run, before the engine looks for new requests


def constrain(scheduled: SchedulerOutput) -> None:
    """Prune what each sequence's grammar forbids from its draft, and set the masks for the nodes that are left."""
    deadline = 0.0
    for index, sequence in enumerate(scheduled.sequences):
        if (matcher := sequence.matcher) and scheduled.inputs.samples[index]:
            deadline = deadline or time.thread_time() + DRAFT_MASK_SECONDS
            draft = scheduled.draft(index)
            if sequence.state and not matcher.runs_inline:  # An accepted node would have it preempted. See `must_step`.
                draft = NO_DRAFT
            allowed = matcher.explore(draft.tokens.tolist(), draft.parents.tolist(), deadline)
            scheduled.set_draft(index, draft.keep(sorted(allowed)))
            scheduled.inputs.root_mask[index] = len(scheduled.masks)
            scheduled.masks += [matcher.mask(), *(allowed[node] for node in sorted(allowed))]


def must_step(sequence: SequenceState) -> bool:
    """Whether it can't skip a step: a runner folds accepted nodes into a recurrent state only in the next one."""
    return bool(sequence.state and sequence.state.move.accepted)


class GrammarMasks:
    """Computes the next token's mask for each sequence with a grammar."""

    def __init__(self) -> None:
        self.sequences: dict[SequenceState, None] = {}  # a set, in the order of arrival
        self._progress = threading.Event()
        lock = threading.Lock()  # Both threads count in a grammar's `queued`.
        self._quick = _MaskThread(_update_unless_costly, lock, self._progress)
        self._costly = _MaskThread(Matcher.update, lock, self._progress)

    def add(self, choices: list[SequenceState]) -> None:
        if choices[0].request.matcher:
            self.sequences |= dict.fromkeys(choices)

    def remove(self, sequence: SequenceState) -> None:
        if sequence.request.matcher:
            del self.sequences[sequence]
        if sequence.matcher:
            sequence.matcher.cancelled = True

    def update(self) -> list[SequenceState]:
        """Returns the sequences that have no mask for the coming step."""
        self._progress.clear()
        queued = self._quick.queued() | self._costly.queued()
        deadline = time.thread_time() + MASK_SECONDS
        for sequence in self.sequences:
            if not (matcher := sequence.matcher):
                continue
            if matcher in queued or matcher.error:
                sequence.awaits_mask = True
            elif matcher.ready:
                sequence.awaits_mask = False
            else:
                inline = matcher.runs_inline and (must_step(sequence) or time.thread_time() < deadline)
                sequence.awaits_mask = not (inline and matcher.try_update())
                if sequence.awaits_mask:
                    (self._costly if matcher.grammar.costly else self._quick).add(matcher)
        return [sequence for sequence in self.sequences if sequence.awaits_mask]

    def wait(self) -> None:
        """Wait briefly for another mask to be ready."""
        self._progress.wait(_WAIT_SECONDS)

    def close(self) -> None:
        for sequence in list(self.sequences):
            self.remove(sequence)
        self._quick.join()
        self._costly.join()


class _MaskThread:
    """A queue of matchers, and a thread that lives while it is not empty."""

    def __init__(self, update: Callable[[Matcher], None], lock: threading.Lock, progress: threading.Event) -> None:
        self._update = update
        self._progress = progress
        self._lock = lock
        self._queue: list[Matcher] = []  # with the one that is being updated
        self._thread: threading.Thread | None = None

    def queued(self) -> set[Matcher]:
        with self._lock:
            return set(self._queue)

    def add(self, matcher: Matcher) -> None:
        with self._lock:
            try:
                self._thread = self._thread or start_deep_thread(self._work, "lookup-masks")
            except RuntimeError as error:  # The process has reached its limit of threads or memory.
                matcher.error = first_line(error)
                return
            self._queue.append(matcher)
            matcher.grammar.queued += 1

    def join(self) -> None:
        if thread := self._thread:
            thread.join()

    def _work(self) -> None:
        """The request that has had the least of this thread's time goes first."""
        while True:
            with self._lock:
                if not self._queue:
                    self._thread = None
                    return
                matcher = min(self._queue, key=lambda each: each.grammar.background_seconds)
            start = time.perf_counter()
            try:
                if not matcher.cancelled:
                    self._update(matcher)
            except Exception as error:
                logger.exception("A grammar's mask could not be computed")
                matcher.error = first_line(error)
            with self._lock:
                self._queue.remove(matcher)
                matcher.grammar.queued -= 1
                matcher.grammar.background_seconds += time.perf_counter() - start
            self._progress.set()


def _update_unless_costly(matcher: Matcher) -> None:
    """Otherwise the next step hands it to the thread for costly grammars."""
    if not matcher.grammar.costly and not matcher.try_update():
        matcher.grammar.costly = True
