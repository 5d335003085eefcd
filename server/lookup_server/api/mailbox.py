"""Carries a whole step's events to the event loop, with one wake-up."""

import asyncio
import contextlib
from collections.abc import Callable

from lookup import Failure, Output

Receiver = Callable[[Output | Failure], None]


class Mailbox:
    loop: asyncio.AbstractEventLoop  # set before the first request is submitted

    def __init__(self) -> None:
        self._pending: list[tuple[Receiver, Output | Failure]] = []

    def post(self, receiver: Receiver, event: Output | Failure) -> None:
        """This and `flush` are called on the one thread that gives the engine's events."""
        self._pending.append((receiver, event))

    def flush(self) -> None:
        events = self._pending
        self._pending = []
        if events:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self.loop.call_soon_threadsafe(_deliver, events)


def _deliver(events: list[tuple[Receiver, Output | Failure]]) -> None:
    for receiver, event in events:
        receiver(event)
