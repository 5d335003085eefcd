"""The in-flight requests, the memory that they hold together, and what ends them early."""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from lookup import QueueFullError
from lookup_server.http.errors import ApiError

BUDGET_BYTES = 768 * 2**20
SMALL_BYTES = 2**20  # The last eighth of the budget is for requests that hold less than this.
_BASE_BYTES = 64 * 2**10

Result = TypeVar("Result")


class InFlightRequests:
    def __init__(self, max_requests: int) -> None:
        self.max_requests = max_requests
        self.held = 0  # bytes
        self.open: set[InFlightRequest] = set()
        self.lock = threading.Lock()

    def begin(self, request: Request) -> "InFlightRequest":
        """The `Observe` middleware closes it once the response has been sent."""
        if len(self.open) >= self.max_requests:
            raise QueueFullError(f"The server has {self.max_requests} requests in flight.")
        request_state = InFlightRequest(self, request)
        request.state.request_state = request_state
        self.open.add(request_state)
        request_state.hold(_BASE_BYTES)
        return request_state

    def end_all(self, error: Exception) -> None:
        for request_state in self.open:
            request_state.end(error)


class InFlightRequest:
    def __init__(self, in_flight: InFlightRequests, request: Request) -> None:
        self._in_flight = in_flight
        self._request = request
        self.held = 0
        self.ended: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()  # with the reason
        self._watcher: asyncio.Task[None] | None = None

    def hold(self, size: int) -> None:
        """Take bytes from the budget, or give some back. Any thread may call it."""
        in_flight = self._in_flight
        with in_flight.lock:
            self.check()
            budget = BUDGET_BYTES if self.held + size < SMALL_BYTES else BUDGET_BYTES * 7 // 8
            if self.held + size > budget:
                message = (
                    f"The request would take {(self.held + size) // 2**20} MiB of memory, and one may take "
                    f"{budget // 2**20}. Send fewer prompts, or ask for fewer choices or logprobs."
                )
                raise ApiError(413, message, code="request_too_large")
            if size > 0 and in_flight.held + size > budget:
                raise QueueFullError("The requests in flight take all the memory that is reserved for them.")
            self.held += size
            in_flight.held += size

    def check(self) -> None:
        if self.ended.done():
            raise self.ended.result()

    def end(self, error: Exception) -> None:
        if not self.ended.done():
            self.ended.set_result(error)

    def watch_client(self) -> None:
        """End the request when its client disconnects. Call it once the body has been read."""

        async def watch() -> None:
            while (await self._request.receive())["type"] != "http.disconnect":
                pass
            self.end(ClientDisconnect())

        self._watcher = asyncio.create_task(watch())

    async def unless_ended(self, work: Coroutine[Any, Any, Result]) -> Result:
        task = asyncio.create_task(work)
        try:
            either: list[asyncio.Future[Any]] = [task, self.ended]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                self.check()
            return task.result()
        finally:
            task.cancel()
            del task  # Its error's traceback has this frame, and the cycle would keep the body alive.

    def close(self) -> None:
        with self._in_flight.lock:
            self.end(ClientDisconnect())
            self._in_flight.held -= self.held
        self._in_flight.open.remove(self)
        if self._watcher:
            self._watcher.cancel()
