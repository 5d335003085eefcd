"""Prepares requests on threads, so that a quick one never waits for a slow one.

It is a multilevel feedback queue. A request starts in a lane for its size, which bounds the memory that preparing
takes. One that is not done within a quantum makes room in its lane, and from then on takes turns with the other slow
ones: the one that has had the least time goes first. All of that happens when the work calls `pace`.
"""

import asyncio
import contextlib
import heapq
import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from lookup.host import usable_cores
from lookup.text.pacing import PACER
from lookup_server.http.errors import ApiError

QUANTUM_SECONDS = 0.01
# The most time that preparing a request may take, apart from its waits.
BUDGET_SECONDS = 30.0
BUDGET_SECONDS_A_BYTE = 4e-6

# Bodies under so many bytes, and how many at once. Preparing one can take 20 times its size, or 100 for a short text.
_LANES = {2**17: 16, 2**20: 3, 2**22: 1, 2**62: 1}
_BYTES_OUTSIDE_LANES = 2**24  # of slow requests' bodies. While it waits, one holds up to 10 times its size.
_LONG_CALL_SECONDS = 0.2  # Longer calls take turns among themselves, since they can't be paused.
_POLL_SECONDS = 0.1

Result = TypeVar("Result")


class _Turns:
    """A semaphore that lets in the waiter with the lowest priority number."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._lock = threading.Lock()
        self._waiters: list[tuple[float, int, threading.Event]] = []
        self._order = itertools.count()

    def acquire(self, priority: float, check: Callable[[], None], held: bool) -> None:
        """A turn that is `held` is given up first. If `check` raises during the wait, none is held."""
        waiter = (priority, next(self._order), granted := threading.Event())
        with self._lock:
            heapq.heappush(self._waiters, waiter)
            self._free += held
            self._grant()
        try:
            while not granted.wait(_POLL_SECONDS):
                check()
        except Exception:
            with self._lock:
                if granted.is_set():
                    self._free += 1
                else:
                    self._waiters.remove(waiter)
                    heapq.heapify(self._waiters)
                self._grant()
            raise

    def release(self) -> None:
        with self._lock:
            self._free += 1
            self._grant()

    def _grant(self) -> None:
        while self._free and self._waiters:
            self._free -= 1
            heapq.heappop(self._waiters)[2].set()


class ThreadPools:
    def __init__(self) -> None:
        self._free = {limit: asyncio.Semaphore(count) for limit, count in _LANES.items()}
        self.turns = _Turns(max(usable_cores() // 4, 1))
        self.long_turns = _Turns(1)
        self._bytes_outside = 0
        self.busy = 0

    async def run(self, size: int, work: Callable[[], Result], check: Callable[[], None]) -> Result:
        """`check` raises once the result is not wanted. Until the work notices, it keeps its thread."""
        lane = next(free for limit, free in self._free.items() if size < limit)
        loop = asyncio.get_running_loop()
        outcome = Future[Result]()
        in_lane = True

        def on_loop(callback: Callable[[], None]) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(callback)

        def make_room() -> None:
            nonlocal in_lane
            if self._bytes_outside + size <= _BYTES_OUTSIDE_LANES:
                in_lane = False
                self._bytes_outside += size
                lane.release()

        def leave() -> None:
            self.busy -= 1
            if in_lane:
                lane.release()
            else:
                self._bytes_outside -= size

        def run(outcome: Future[Result]) -> None:
            pacer = _Pacer(self, BUDGET_SECONDS + size * BUDGET_SECONDS_A_BYTE, check, lambda: on_loop(make_room))
            PACER.set(pacer.pace)
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)
            del outcome  # The error's traceback has this frame, and the cycle would keep the body alive.
            pacer.end_turn()
            on_loop(leave)

        await lane.acquire()
        self.busy += 1
        outcome.set_running_or_notify_cancel()
        threading.Thread(target=run, args=(outcome,), name="lookup-prepare", daemon=True).start()
        try:
            return await asyncio.wrap_future(outcome)
        finally:
            del outcome


class _Pacer:
    """One request's account of time."""

    def __init__(
        self, thread_pools: ThreadPools, budget: float, check: Callable[[], None], on_slow: Callable[[], None]
    ) -> None:
        self._lanes = thread_pools
        self._budget = budget
        self._check = check
        self._on_slow = on_slow
        self._slow = False
        self._turn: _Turns | None = None
        self._spent = 0.0  # in the earlier quanta
        self._quantum_start = time.perf_counter()

    def pace(self, expected_seconds: float) -> None:
        self._check()
        elapsed = time.perf_counter() - self._quantum_start
        if elapsed + expected_seconds < QUANTUM_SECONDS:
            return
        self._spent += elapsed
        if self._spent > self._budget:
            message = (
                f"The request took more than {self._budget:.0f} seconds to prepare. "
                "Send fewer or simpler schemas, or a shorter conversation."
            )
            raise ApiError(400, message, code="request_too_complex")
        if not self._slow:
            self._slow = True
            self._on_slow()
        turns = self._lanes.long_turns if expected_seconds > _LONG_CALL_SECONDS else self._lanes.turns
        held = self._turn is turns
        if not held:
            self.end_turn()
        self._turn = None
        turns.acquire(self._spent + expected_seconds, self._check, held)
        self._turn = turns
        self._quantum_start = time.perf_counter()
        self._check()

    def end_turn(self) -> None:
        if self._turn:
            self._turn.release()
        self._turn = None
