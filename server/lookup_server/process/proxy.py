"""The server's side: an object that stands in for the engine."""

import contextlib
import dataclasses
import itertools
import logging
import multiprocessing
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from lookup import EngineError, Failure, LoadError, Output, SamplingParams, Status, StepReport
from lookup.progress import Progress
from lookup.text.grammar import pace_compiling
from lookup_server.process import child
from lookup_server.process.wire import LOADED, Wire, restore

if TYPE_CHECKING:
    from lookup.engine.engine import InternalEngine

logger = logging.getLogger(__name__)

_STATUS_SECONDS = 1.0


@dataclasses.dataclass(slots=True)
class _Listener:
    on_event: Callable[[Output | Failure], object]
    unfinished: int


class EngineProcess:
    """`load` is pickled, and called in the new process with `progress`. Raises LoadError."""

    def __init__(self, load: Callable[..., "InternalEngine"], progress: Progress) -> None:
        self._progress = progress
        self._numbers = itertools.count(LOADED + 1)
        self._lock = threading.Lock()
        loaded = Future[Any]()
        self._calls: dict[int, Future[Any]] = {LOADED: loaded}
        self._listeners: dict[int, _Listener] = {}
        self._stopped: str | None = None
        self._on_step: Callable[[StepReport], object] = lambda report: None
        self._after_events: Callable[[], object] = lambda: None

        context = multiprocessing.get_context("spawn")
        level = logging.getLogger("lookup").getEffectiveLevel()
        ours, theirs = context.Pipe()
        self._wire = Wire(ours)
        self._process = context.Process(target=child.run, args=(theirs, load, level))
        with theirs:
            self._process.start()
        self._reader = threading.Thread(target=self._read, name="lookup-events", daemon=True)
        self._reader.start()
        try:
            from lookup.text.tokenizer import Tokenizer  # This slow import overlaps with the model's loading.

            self._status: Status
            self._status, tokenizer_arguments = loaded.result()
            self.tokenizer = Tokenizer(**tokenizer_arguments)
        except BaseException as error:
            self._process.kill()
            if isinstance(error, EngineError):
                raise LoadError(f"{error} If it was killed, the machine may be out of memory.") from None
            raise

    @property
    def alive(self) -> bool:
        return self._stopped is None

    def start_serving(self, on_step: Callable[[StepReport], object], after_events: Callable[[], object]) -> None:
        self._on_step = on_step
        self._after_events = after_events

    def submit(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        on_event: Callable[[Output | Failure], object],
        *,
        beside: int | None = None,
    ) -> int:
        pace_compiling(params.grammar or "")  # The other process compiles it, in this request's turn.
        return int(self._call("submit", _Listener(on_event, params.n), prompt, params, beside).result())

    def cancel(self, request_id: int) -> None:
        self._wire.send("cancel", None, request_id)

    def status(self) -> Status:
        """The last one known, if the engine does not answer."""
        with contextlib.suppress(EngineError, TimeoutError):
            self._status = self._call("status", None).result(_STATUS_SECONDS)
        return self._status if self.alive else dataclasses.replace(self._status, alive=False)

    def close(self) -> None:
        self._wire.send("close", None)
        self._reader.join()

    def _call(self, method: str, listener: _Listener | None, *arguments: object) -> Future[Any]:
        number = next(self._numbers)
        reply = Future[Any]()
        with self._lock:
            if self._stopped:
                raise EngineError(self._stopped)
            self._calls[number] = reply
            if listener:
                self._listeners[number] = listener
        self._wire.send(method, number, *arguments)
        return reply

    def _read(self) -> None:
        for message in self._wire.messages():
            match message:
                case ("step", reports, events):
                    self._deliver(reports, events)
                case ("progress", stage, done, total):
                    self._progress(stage, done, total)
                case ("reply", number, Exception() as error):
                    self._listeners.pop(number, None)
                    self._calls.pop(number).set_exception(error)
                case ("reply", number, result):
                    self._calls.pop(number).set_result(result)
        self._process.join()
        with self._lock:
            status = self._process.exitcode
            self._stopped = f"The engine's process ended with status {status}." if status else "The engine is closed."
        if status and hasattr(self, "tokenizer"):
            logger.error("%s", self._stopped)
        for number, reply in self._calls.items():
            self._listeners.pop(number, None)
            reply.set_exception(EngineError(self._stopped))
        self._deliver([], [(number, Failure(message=self._stopped)) for number in self._listeners])

    def _deliver(self, reports: list[StepReport], events: list[tuple[int, Any]]) -> None:
        for report in reports:
            self._on_step(report)
        for number, flat in events:
            listener = self._listeners[number]
            event = restore(flat)
            listener.unfinished -= listener.unfinished if isinstance(event, Failure) else bool(event.finish_reason)
            if not listener.unfinished:
                del self._listeners[number]
            listener.on_event(event)
        self._after_events()
