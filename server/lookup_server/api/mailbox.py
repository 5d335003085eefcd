"""Carries a whole step's events to the event loop, with one wake-up."""

import asyncio
import contextlib
from collections.abc import Callable

from lookup import Failure, Output

Receiver = Callable[[Output | Failure], None]


class Mailbox:
    loop: asyncio.AbstractEventLoop  # set before the first request is submitted

    def __init__(self) -> None:
        self._letters: list[tuple[Receiver, Output | Failure]] = []

    def post(self, receiver: Receiver, event: Output | Failure) -> None:
        """This and `flush` are called on the one thread that gives the engine's events."""
        self._letters.append((receiver, event))

    def flush(self) -> None:
        letters, self._letters = self._letters, []
        if letters:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self.loop.call_soon_threadsafe(_deliver, letters)


def _deliver(letters: list[tuple[Receiver, Output | Failure]]) -> None:
    for receiver, event in letters:
        receiver(event)
