"""Preprocesses requests on worker threads, so that a quick request never waits for a slow one.

The scheduling is a multilevel feedback queue:

1. A request gets a worker in the pool for its body's size. These pools bound the memory that preprocessing takes.
2. A worker that is not done within one quantum is demoted: it frees its place in that pool for the next request.
3. Demoted workers take turns in the slow pool, a quantum at a time. The one that has run the least goes first.

Scheduling is cooperative. A worker is paused, cancelled or stopped at its time budget only when its work calls `pace`.

A pool is a semaphore, and each worker is a daemon thread of its own. A ThreadPoolExecutor can't move running work to
another pool, and its threads would keep the process from exiting.
"""

import asyncio
import bisect
import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

from lookup import QueueFullError
from lookup.host import usable_cores
from lookup.text.pacing import PACER
from lookup_server.http.errors import ApiError

QUANTUM_SECONDS = 0.01
# The most time that preprocessing a request may take, apart from its waits.
BUDGET_SECONDS = 30.0
BUDGET_SECONDS_PER_BYTE = 4e-6

# The workers of each pool, by the size that its bodies stay under. Preprocessing can take 20 times a body's size in
# memory, or 100 times for a short text.
_WORKERS_BY_BODY_SIZE = {2**17: 16, 2**20: 3, 2**22: 1, 2**62: 1}
# Of all demoted workers' bodies. While it waits, a worker holds up to 10 times its body's size.
_MAX_DEMOTED_BYTES = 2**24
# A single call can't be paused, so longer ones run in a pool of their own, where they don't block the slow pool.
_LONG_CALL_SECONDS = 0.2
_CANCEL_POLL_SECONDS = 0.1

Result = TypeVar("Result")
CheckCancelled = Callable[[], None]  # raises once the result is no longer wanted

_WORKER: ContextVar["_Worker | None"] = ContextVar("worker", default=None)


def outside_pools() -> contextlib.AbstractContextManager[None]:
    """For a worker's wait on the network, during which other requests get its place and its turn."""
    worker = _WORKER.get()
    return worker.waiting() if worker else contextlib.nullcontext()


class ThreadPools:
    def __init__(self) -> None:
        self.size_pools = {limit: asyncio.Semaphore(workers) for limit, workers in _WORKERS_BY_BODY_SIZE.items()}
        self.slow_pool = _PrioritySemaphore(max(usable_cores() // 4, 1))
        self.long_call_pool = _PrioritySemaphore(1)
        # Only the event loop changes these two.
        self.demoted_bytes = 0
        self.num_workers = 0

    async def run(self, body_bytes: int, work: Callable[[], Result], check_cancelled: CheckCancelled) -> Result:
        """Run `work` on a worker. If this call is cancelled, the worker goes on until its next `pace`."""
        size_pool = next(pool for limit, pool in self.size_pools.items() if body_bytes < limit)
        await size_pool.acquire()
        worker = _Worker(self, size_pool, body_bytes, check_cancelled)
        outcome = Future[Result]()
        outcome.set_running_or_notify_cancel()
        try:
            threading.Thread(target=worker.run, args=(work, outcome), name="lookup-preprocess", daemon=True).start()
        except RuntimeError:  # The process has reached its limit of threads.
            size_pool.release()
            raise QueueFullError("The server can't start another thread now. Try again.") from None
        self.num_workers += 1
        try:
            return await asyncio.wrap_future(outcome)
        finally:
            del outcome  # An error's traceback has this frame, and the cycle would keep the body alive.


class _Worker:
    """The thread of one request: which pools it is in, and how long it has run."""

    def __init__(
        self, pools: ThreadPools, size_pool: asyncio.Semaphore, body_bytes: int, check_cancelled: CheckCancelled
    ) -> None:
        self._pools = pools
        self._body_bytes = body_bytes
        self._check_cancelled = check_cancelled
        self._loop = asyncio.get_running_loop()
        self._size_pool: asyncio.Semaphore | None = size_pool  # None once it has left. Only the event loop uses it.
        self._turn_pool: _PrioritySemaphore | None = None  # the pool in which it has a turn
        self._demoted = False
        self._budget_seconds = BUDGET_SECONDS + body_bytes * BUDGET_SECONDS_PER_BYTE
        self._spent_seconds = 0.0  # in the earlier quanta
        self._quantum_start = 0.0

    def run(self, work: Callable[[], Result], outcome: Future[Result]) -> None:
        self._quantum_start = time.perf_counter()
        PACER.set(self._pace)
        _WORKER.set(self)
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)
        del outcome  # An error's traceback has this frame, and the cycle would keep the body alive.
        self._end_turn()
        self._call_on_loop(self._finish)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        self._spent_seconds += time.perf_counter() - self._quantum_start
        self._demote()
        self._end_turn()
        yield
        self._wait_for_turn(0.0)
        self._quantum_start = time.perf_counter()

    def _pace(self, expected_seconds: float) -> None:
        self._check_cancelled()
        elapsed = time.perf_counter() - self._quantum_start
        if elapsed + expected_seconds < QUANTUM_SECONDS:
            return
        self._spent_seconds += elapsed
        if self._spent_seconds > self._budget_seconds:
            message = (
                f"The request took more than {self._budget_seconds:.0f} seconds to prepare. "
                "Send fewer or simpler schemas, or a shorter conversation."
            )
            raise ApiError(400, message, code="request_too_complex")
        self._demote()
        self._wait_for_turn(expected_seconds)
        self._quantum_start = time.perf_counter()
        self._check_cancelled()

    def _demote(self) -> None:
        if not self._demoted:
            self._demoted = True
            self._call_on_loop(self._leave_size_pool)

    def _wait_for_turn(self, expected_seconds: float) -> None:
        pool = self._pools.long_call_pool if expected_seconds > _LONG_CALL_SECONDS else self._pools.slow_pool
        same_pool = self._turn_pool is pool
        if not same_pool:
            self._end_turn()
        self._turn_pool = None  # If the wait is cancelled, there is no turn to end.
        pool.acquire(self._spent_seconds + expected_seconds, self._check_cancelled, release_first=same_pool)
        self._turn_pool = pool

    def _end_turn(self) -> None:
        if self._turn_pool:
            self._turn_pool.release()
        self._turn_pool = None

    def _leave_size_pool(self) -> None:
        """If too much is demoted already, the worker keeps its place, so that memory stays bounded."""
        if self._size_pool and self._pools.demoted_bytes + self._body_bytes <= _MAX_DEMOTED_BYTES:
            self._pools.demoted_bytes += self._body_bytes
            self._size_pool.release()
            self._size_pool = None

    def _finish(self) -> None:
        self._pools.num_workers -= 1
        if self._size_pool:
            self._size_pool.release()
        else:
            self._pools.demoted_bytes -= self._body_bytes

    def _call_on_loop(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback)


class _Waiter(NamedTuple):
    priority: float
    arrival: int  # breaks ties
    granted: threading.Event


class _PrioritySemaphore:
    """A semaphore that admits the waiter with the lowest `priority` first."""

    def __init__(self, permits: int) -> None:
        self._free = permits
        self._lock = threading.Lock()
        self._arrivals = itertools.count()
        self.waiters: list[_Waiter] = []  # sorted

    def acquire(self, priority: float, check_cancelled: CheckCancelled, release_first: bool) -> None:
        """With `release_first`, the caller gives up its permit as it joins the queue, and so may get it right back.

        If `check_cancelled` raises during the wait, the caller has no permit.
        """
        waiter = _Waiter(priority, next(self._arrivals), threading.Event())
        with self._lock:
            bisect.insort(self.waiters, waiter)
            if release_first:
                self._free += 1
            self._grant()
        try:
            while not waiter.granted.wait(_CANCEL_POLL_SECONDS):
                check_cancelled()
        except Exception:
            with self._lock:
                if waiter.granted.is_set():
                    self._free += 1
                else:
                    self.waiters.remove(waiter)
                self._grant()
            raise

    def release(self) -> None:
        with self._lock:
            self._free += 1
            self._grant()

    def _grant(self) -> None:
        while self._free and self.waiters:
            self._free -= 1
            self.waiters.pop(0).granted.set()
