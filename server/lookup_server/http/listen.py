"""The listening socket, and the server's life on it."""

import asyncio
import contextlib
import errno
import logging
import socket
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, cast

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from lookup import LoadError
from lookup_server import playground
from lookup_server.http.connections import ACCEPTED_AT_ONCE, LEAST_CONNECTIONS, Connection, connection_cap
from lookup_server.http.errors import ApiError, draining

if TYPE_CHECKING:
    from lookup_server.api.service import Models

logger = logging.getLogger(__name__)

DRAIN_SECONDS = 25
STALL_SECONDS = 60  # A client that takes no data for this long is dropped, with what is buffered for it.
_LAST_READ_SECONDS = 1  # at shutdown, for clients to take what has been sent to them
_BACKLOG = 2048


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise LoadError(f"Port {port} is in use on {host}. Stop what uses it, or pass another --port.") from error
        raise LoadError(f"Can't listen on {host} port {port}: {error}. Check --host and --port.") from error
    # Connections inherit these.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALL_SECONDS * 1000)
    return listener


@contextlib.contextmanager
def starting(listener: socket.socket, with_playground: bool = True) -> Iterator[None]:
    """Answers every request with a 503 meanwhile. At / it comes with the playground, which waits for the model."""

    async def not_yet(scope: Scope, receive: Receive, send: Send) -> None:
        error = ApiError(503, "The model is still loading.", code="loading")
        response = playground.page(503) if with_playground and scope["path"] == "/" else error.response(scope["path"])
        response.headers.update({"Retry-After": "1", "Connection": "close"})
        await response(scope, receive, send)

    server = _Server(not_yet, connection_cap(LEAST_CONNECTIONS))
    thread = threading.Thread(target=server.run, args=([listener.dup()],), name="lookup-starting", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


class _Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, max_connections: int) -> None:
        protocol = type("CappedConnection", (Connection,), {"cap": max_connections})
        quiet: dict[str, Any] = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
        config = uvicorn.Config(app, http=protocol, backlog=ACCEPTED_AT_ONCE, timeout_graceful_shutdown=3, **quiet)
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_BACKLOG)  # asyncio uses one number as both the backlog and the accept batch.

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """A request whose client never reads ends as a hang-up. uvicorn would cancel it, and log a traceback."""
        asyncio.get_running_loop().call_later(_LAST_READ_SECONDS, self._abort_connections)
        await super().shutdown(sockets)

    def _abort_connections(self) -> None:
        for connection in list(self.server_state.connections):
            cast(Connection, connection).transport.abort()

    async def on_tick(self, counter: int) -> bool:
        for connection in list(self.server_state.connections) if counter % 10 == 0 else ():
            cast(Connection, connection).drop_if_late()
        return await super().on_tick(counter)


class HttpServer(_Server):
    """Runs until a signal has drained it or every model has died, and then closes the models.

    uvicorn's own way would stop listening at once, leaving /health unanswered, and end by raising the signal again.
    """

    def __init__(self, app: ASGIApp, models: "Models", greeting: str, linger_seconds: float = 0.0) -> None:
        """It goes on answering for `linger_seconds` after the last model has died."""
        super().__init__(app, models.frontend.max_connections)
        self._models = models
        self._frontend = models.frontend
        self._greeting = greeting
        self._deadline = 0.0
        self._linger_seconds = linger_seconds
        self._alive_at = time.monotonic()
        self.engine_died = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._models.bind_loop()
        await super().startup(sockets)
        print(self._greeting, flush=True)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal ends the wait."""
        self._deadline = time.monotonic() + (0 if self._frontend.draining else DRAIN_SECONDS)
        self._frontend.draining = True

    async def main_loop(self) -> None:
        await super().main_loop()
        if self._frontend.draining and (requests := self.server_state.tasks):
            logger.info("Finishing %d requests, for up to %d s. Ctrl-C stops now.", len(requests), DRAIN_SECONDS)
            while requests and time.monotonic() < self._deadline:
                await asyncio.sleep(0.05)
        self.engine_died = not self._models.any_alive
        if not self.engine_died:
            self._frontend.in_flight.end_all(draining())  # What is unfinished gets an error, not a cut connection.
        await asyncio.to_thread(self._models.close)

    async def on_tick(self, counter: int) -> bool:
        if is_alive := self._models.any_alive:
            self._alive_at = time.monotonic()
        is_over = not is_alive and time.monotonic() - self._alive_at >= self._linger_seconds
        return await super().on_tick(counter) or is_over or self._frontend.draining
