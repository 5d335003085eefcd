"""The outputs that a request has not read yet, and when it is woken to read them.

A chunk costs the server much more than a token in it does. So a stream that has fallen behind sends what has piled up
as one chunk, and when the engine is very fast the streams are made to fall a few milliseconds behind.
"""

import asyncio
from collections.abc import Callable

from lookup import Output

CHUNKS_PER_SECOND = 4000  # of all streams together, above which steps share chunks
MAX_DELAY_SECONDS = 0.02
_OUTPUTS_AT_ONCE = 64  # so that reading a long backlog doesn't hold up the event loop


class Pacer:
    """Wakes all the readers that have news together. The more it has woken, the longer it waits to do so again."""

    def __init__(self) -> None:
        self._due: list[Callable[[], None]] = []
        self._next_turn = 0.0

    def add(self, wake: Callable[[], None]) -> None:
        if not self._due:
            asyncio.get_running_loop().call_at(self._next_turn, self._wake_all)
        self._due.append(wake)

    def _wake_all(self) -> None:
        due = self._due
        self._due = []
        self._next_turn = asyncio.get_running_loop().time() + min(len(due) / CHUNKS_PER_SECOND, MAX_DELAY_SECONDS)
        for wake in due:
            wake()


class Backlog:
    """It has one reader, and is used only on the event loop. A choice's first and last outputs are never delayed."""

    def __init__(self, pacer: Pacer) -> None:
        self._pacer = pacer
        self._loop = asyncio.get_running_loop()
        self._outputs: dict[int, list[Output]] = {}  # by choice, in the order of their turns
        self._started: set[int] = set()
        self._read: set[int] = set()
        self._waiter: asyncio.Future[None] | None = None
        self._paced = False  # whether the pacer will wake the reader
        self._alarm: asyncio.TimerHandle | None = None

    def put(self, choice: int, output: Output) -> None:
        self._outputs.setdefault(choice, []).append(output)
        if output.finish_reason or choice not in self._started:
            self._started.add(choice)
            self._wake()
        elif self._waiter and not self._paced:
            self._paced = True
            self._pacer.add(self._on_turn)

    def take(self) -> tuple[int, list[Output]] | None:
        """The choice that has waited longest, and its oldest outputs.

        Its first output comes alone, because clients time decoding from the first chunk on.
        """
        if not self._outputs:
            return None
        choice = next(iter(self._outputs))
        outputs = self._outputs.pop(choice)
        most = _OUTPUTS_AT_ONCE if choice in self._read else 1
        self._read.add(choice)
        if len(outputs) > most:
            self._outputs[choice] = outputs[most:]
        return choice, outputs[:most]

    def wait(self, deadline: float | None = None) -> asyncio.Future[None]:
        """It is done by the deadline, and may be done earlier with nothing to take. Deadlines must not go back."""
        # A timer for each wait would cost as much as the chunk, so an earlier deadline's timer is left to run.
        if deadline is not None and not self._alarm:
            self._alarm = self._loop.call_at(deadline, self._on_alarm)
        self._waiter = self._loop.create_future()
        return self._waiter

    def close(self) -> None:
        """Drop what is unread, and wake the reader."""
        self._outputs.clear()
        if self._alarm:
            self._alarm.cancel()
        self._wake()

    def _on_turn(self) -> None:
        self._paced = False
        self._wake()

    def _on_alarm(self) -> None:
        self._alarm = None
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
        self._waiter = None
