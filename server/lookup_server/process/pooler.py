"""The server's side: an object that stands in for an embedder or a reranker."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from lookup import EngineError
from lookup.pooling.base import Pooler, PoolerStatus, PoolingRequest, PoolingResult
from lookup.progress import Progress
from lookup.sharing import Share
from lookup_server.process.child import PoolerChild
from lookup_server.process.handle import STATUS_SECONDS, ModelProcess


@dataclasses.dataclass(slots=True)
class _Listener:
    on_done: Callable[[PoolingResult | Exception], object]
    request_id: int | None = None  # in the other process


class PoolerProcess(ModelProcess[_Listener], Pooler):
    """Raises LoadError."""

    def __init__(self, load: Callable[..., Pooler], progress: Progress, share: Share | None = None) -> None:
        super().__init__(PoolerChild, load, progress, share)
        with self._loading():
            self._status: PoolerStatus = self._loaded.result()
        self._name = self._status.model

    def submit(self, request: PoolingRequest, on_done: Callable[[PoolingResult | Exception], object]) -> int:
        listener = _Listener(on_done)
        number, reply = self._call("submit", listener, request)
        listener.request_id = reply.result()
        return number

    def cancel(self, request_id: int) -> None:
        if listener := self._remove_listener(request_id):
            self._wire.send("cancel", None, listener.request_id)

    def status(self) -> PoolerStatus:
        """The last one known, if the pooler does not answer."""
        with contextlib.suppress(EngineError, TimeoutError):
            _, reply = self._call("status", None)
            self._status = reply.result(STATUS_SECONDS)
        if self.alive:
            return self._status
        return dataclasses.replace(self._status, alive=False, waiting=0, device_memory_bytes=0)

    def _receive(self, *message: Any) -> None:
        _, number, outcome = message
        if listener := self._remove_listener(number):
            listener.on_done(outcome)

    def _fail_requests(self, reason: str) -> None:
        for number in list(self._listeners):
            self._receive("done", number, EngineError(reason))
