"""The server's side: an object that stands in for the engine."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from lookup import EngineError, Failure, Output, SamplingParams, Status, StepReport
from lookup.progress import Progress
from lookup.sharing import Share
from lookup.text.grammar import pace_compiling
from lookup_server.process.child import EngineChild
from lookup_server.process.handle import STATUS_SECONDS, ModelProcess
from lookup_server.process.wire import restore

if TYPE_CHECKING:
    from lookup.engine.engine import InternalEngine


@dataclasses.dataclass(slots=True)
class _Listener:
    on_event: Callable[[Output | Failure], object]
    unfinished: int


class EngineProcess(ModelProcess[_Listener]):
    """Raises LoadError."""

    def __init__(self, load: Callable[..., "InternalEngine"], progress: Progress, share: Share | None = None) -> None:
        self._on_step: Callable[[StepReport], object] = lambda report: None
        self._after_events: Callable[[], object] = lambda: None
        super().__init__(EngineChild, load, progress, share)
        with self._loading():
            from lookup.text.tokenizer import Tokenizer  # This slow import overlaps with the model's loading.

            self._status: Status
            self._status, tokenizer_arguments = self._loaded.result()
            self.tokenizer = Tokenizer(**tokenizer_arguments)
        self._name = self._status.model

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
        _, reply = self._call("submit", _Listener(on_event, params.n), prompt, params, beside)
        return int(reply.result())

    def cancel(self, request_id: int) -> None:
        self._wire.send("cancel", None, request_id)

    def status(self) -> Status:
        """The last one known, if the engine does not answer."""
        with contextlib.suppress(EngineError, TimeoutError):
            _, reply = self._call("status", None)
            self._status = reply.result(STATUS_SECONDS)
        if self.alive:
            return self._status
        return dataclasses.replace(
            self._status, alive=False, running=0, waiting=0, kv_slots_used=0, device_memory_bytes=0
        )

    def _receive(self, *message: Any) -> None:
        _, reports, events = message
        for report in reports:
            self._on_step(report)
        for number, flat in events:
            listener = self._listeners[number]
            event = restore(flat)
            listener.unfinished -= listener.unfinished if isinstance(event, Failure) else bool(event.finish_reason)
            if not listener.unfinished:
                self._remove_listener(number)
            listener.on_event(event)
        self._after_events()

    def _fail_requests(self, reason: str) -> None:
        self._receive("step", [], [(number, Failure(message=reason)) for number in self._listeners])
