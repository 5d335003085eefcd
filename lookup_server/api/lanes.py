"""Threads that prepare requests. Each size of body has its own, so that a small one never waits for a large one."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

# Bodies under so many bytes, and how many at once. Preparing one can take 20 times its size, or 100 for a short text.
_LANES = {2**17: 16, 2**20: 3, 2**62: 1}

Result = TypeVar("Result")


class Lanes:
    def __init__(self) -> None:
        self._free = {limit: asyncio.Semaphore(count) for limit, count in _LANES.items()}
        self.busy = 0

    async def run(self, size: int, work: Callable[[], Result]) -> Result:
        """If the caller is cancelled, the work keeps its thread until it ends. No exit waits for it."""
        lane = next(free for limit, free in self._free.items() if size < limit)
        loop, outcome = asyncio.get_running_loop(), Future[Result]()

        def leave() -> None:
            self.busy -= 1
            lane.release()

        def run(outcome: Future[Result]) -> None:
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)
            del outcome  # The error's traceback has this frame, and the cycle would keep the body alive.
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(leave)

        await lane.acquire()
        self.busy += 1
        outcome.set_running_or_notify_cancel()
        threading.Thread(target=run, args=(outcome,), name="lookup-prepare", daemon=True).start()
        try:
            return await asyncio.wrap_future(outcome)
        finally:
            del outcome
