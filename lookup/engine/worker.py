"""The thread that owns the model. Other threads reach it only through messages."""

import contextlib
import enum
import logging
import queue
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch

from lookup.engine.events import Event, Failure
from lookup.engine.loop import DecodeLoop
from lookup.engine.neighbours import Neighbours
from lookup.engine.sequence import SequenceState
from lookup.errors import EngineError, QueueFullError, first_line
from lookup.runners.base import Runner
from lookup.spec_decode.proposers.bigram_table import BigramTable
from lookup.text.stack import start_deep_thread

logger = logging.getLogger(__name__)

QUIET_SECONDS = 2.0  # without a message, before idle work starts
REST_SECONDS = 1.0  # between two steps of idle work, while other programs need the cores


class _Signal(enum.Enum):
    STOP = enum.auto()
    WAKE = enum.auto()  # A picture has been encoded.


# A new request's choices, a request to cancel, a signal, or the runner's failure.
Command = list[SequenceState] | int | _Signal | EngineError


@dataclass(slots=True)
class _Listener:
    on_event: Callable[[Event], object] | None
    unfinished: int


class Worker:
    """Runs the loop while there is work. Every request that it takes gets a last event, whatever happens."""

    def __init__(
        self, loop: DecodeLoop, runner: Runner, bigram_table: BigramTable | None, max_requests: int | None
    ) -> None:
        self._bigram_table = bigram_table
        self._loop = loop
        self._runner = runner
        self._max_requests = max_requests
        self._inbox: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._deferred: deque[Command] = deque()  # commands that came during a step, and can't be obeyed in one
        loop.listen = self._listen
        runner.watch(self._inbox.put)
        if loop.encoder:
            loop.encoder.on_result = lambda: self._inbox.put(_Signal.WAKE)
        self._lock = threading.Lock()
        self._listeners: dict[int, _Listener] = {}
        self._stopped: str | None = None  # why it takes no more requests
        self._thread = start_deep_thread(self._run, "lookup-engine")  # Grammars need a deep stack.

    @property
    def alive(self) -> bool:
        return self._stopped is None

    @property
    def bigram_table_filled(self) -> float:
        table = self._bigram_table
        return table.filled if table else 1.0

    def submit(self, choices: list[SequenceState], on_event: Callable[[Event], object]) -> None:
        request = choices[0].request
        limited = not request.pooled or request.group == request.id  # The inputs to pool are refused together.
        with self._lock:
            if self._stopped:
                raise EngineError(self._stopped)
            if limited and self._max_requests is not None and len(self._listeners) >= self._max_requests:
                raise QueueFullError(f"The queue is full: {len(self._listeners)} requests are running or waiting.")
            self._listeners[request.id] = _Listener(on_event, len(choices))
            self._inbox.put(choices)

    def cancel(self, request_id: int) -> None:
        self._inbox.put(request_id)

    def stop(self) -> None:
        self._inbox.put(_Signal.STOP)

    def join(self) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def deliver(self, request_id: int, event: Event) -> None:
        listener = self._listeners[request_id]
        if isinstance(event, Failure):
            listener.unfinished = 0
        elif event.finish_reason is not None:
            listener.unfinished -= 1
        if not listener.unfinished:
            with self._lock:
                del self._listeners[request_id]
        try:
            if listener.on_event:
                listener.on_event(event)
        except Exception:
            logger.exception("Cancelling a request whose on_event raised")
            listener.on_event = None
            self.cancel(request_id)

    def _run(self) -> None:
        reason = "The engine is closed."
        try:
            self._runner.bind_thread()
            # At its first use of torch, a thread takes the count that was set last, which may be the image encoder's.
            torch.get_num_threads()
            while self._read_inbox():
                if not self._loop.idle:
                    self._loop.step()
            self._loop.close()
        except BaseException as error:
            logger.exception("The engine has died")
            reason = f"The engine has died: {first_line(error)}"
        with self._lock:
            self._stopped = reason
        for request_id in list(self._listeners):
            self.deliver(request_id, Failure(message=reason))
        self._loop.after_events()
        if self._loop.encoder:
            self._loop.encoder.close()
        self._runner.close()
        if self._bigram_table:
            self._bigram_table.save()

    def _read_inbox(self) -> bool:
        """Act on every message, waiting for one if there is nothing else to do. False means stop."""
        while self._deferred or self._loop.idle or not self._inbox.empty():
            message = self._deferred.popleft() if self._deferred else self._next_command()
            if message is _Signal.STOP:
                return False
            if isinstance(message, EngineError):
                raise message
            if isinstance(message, list):
                self._loop.add(message)
            elif isinstance(message, int):
                self._loop.cancel(message)
        return True

    def _listen(self, seconds: float) -> bool:
        """Take one message while the device runs a step, or the encoder a picture. False if none came in time."""
        try:
            message = self._inbox.get(timeout=seconds)
        except queue.Empty:
            return False
        if isinstance(message, list):
            self._loop.add(message)
        else:
            self._deferred.append(message)
        return True

    def _next_command(self) -> Command:
        """Wait for a message, and use any long wait to fill the bigram table."""
        if self._bigram_table and self._bigram_table.has_work:
            with contextlib.suppress(queue.Empty):
                return self._inbox.get(timeout=QUIET_SECONDS)
            try:
                neighbours = Neighbours()
                for _ in self._bigram_table.fill():
                    if neighbours.need_the_cores():
                        with contextlib.suppress(queue.Empty):
                            return self._inbox.get(timeout=REST_SECONDS)
                    if not self._inbox.empty():
                        break
            except Exception:  # Serving goes on without it.
                logger.exception("The bigram table could not be computed")
                self._bigram_table = None
        return self._inbox.get()
