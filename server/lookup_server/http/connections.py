"""A deadline for a request's headers, and a cap on connections that drops idle ones first.

uvicorn has neither: its own limit answers 503 to everyone, /health included, and keeps the idle sockets.
"""

import asyncio
import resource
import time
from typing import ClassVar

from uvicorn.protocols.http.h11_impl import H11Protocol

HEADER_SECONDS = 10
LEAST_CONNECTIONS = 1024
ACCEPTED_AT_ONCE = 16
_SPARE_DESCRIPTORS = 192  # for files, and for connections that are accepted and not yet counted


def connection_cap(wanted: int) -> int:
    """As many of them as the process may open, once its limit is raised."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = wanted + _SPARE_DESCRIPTORS
    if soft != resource.RLIM_INFINITY and soft < needed:
        needed = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
    return max(needed - _SPARE_DESCRIPTORS, 2 * ACCEPTED_AT_ONCE)


class Connection(H11Protocol):
    cap: ClassVar[int]

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.since = time.monotonic()
        if len(self.connections) > self.cap:
            idle = (each for each in self.connections if isinstance(each, Connection) and each.idle)
            min(idle, key=lambda each: each.since).drop()

    def on_response_complete(self) -> None:
        self.since = time.monotonic()
        super().on_response_complete()

    @property
    def idle(self) -> bool:
        """Whether it has neither a request under way nor an answer left to send."""
        return (self.cycle is None or self.cycle.response_complete) and not self.transport.get_write_buffer_size()

    def drop(self) -> None:
        self.connections.discard(self)
        self.transport.close()

    def drop_if_late(self) -> None:
        if time.monotonic() - self.since > HEADER_SECONDS and self.idle:
            self.drop()
