"""Encodes pictures on a thread of its own, and caches their features.

The engine's thread owns the cache. The encoder's thread only takes jobs from one queue and puts results in another.
"""

import itertools
import logging
import queue
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch

from lookup.errors import RequestError
from lookup.multimodal.prompt import Picture

if TYPE_CHECKING:
    from lookup.multimodal.tower import Tower

logger = logging.getLogger(__name__)

CACHE_BYTES = 2**28  # of the features that no request is using


@dataclass(eq=False, slots=True)
class Encoding:
    """A picture's features, which all the requests of a tenant that have this picture share."""

    key: Hashable
    name: str  # of the picture in the request that asked first, which an error may mention
    private: bool  # whether it is dropped once its request has ended
    users: int = 0
    features: torch.Tensor | None = None  # [level, placeholder, hidden], in the host's memory
    error: Exception | None = None


@dataclass(order=True, frozen=True)
class _Job:
    turn: int
    number: int
    encoding: Encoding = field(compare=False)
    picture: Picture = field(compare=False)


class _Result(NamedTuple):
    encoding: Encoding
    outcome: torch.Tensor | Exception
    seconds: float


class ImageEncoder:
    """Its thread starts, and loads the tower, when the first picture is needed."""

    def __init__(self, load_tower: "Callable[[], Tower]", threads: int) -> None:
        self.on_result: Callable[[], object] = lambda: None  # called on the encoder's thread
        self.engine_is_busy = False  # While it is, a tower on the CPU takes turns with it.
        self._load_tower = load_tower
        self._tower: Tower | None = None
        self._threads = threads
        self._encodings: OrderedDict[Hashable, Encoding] = OrderedDict()  # least recently used first
        self._jobs: queue.PriorityQueue[_Job] = queue.PriorityQueue()
        self._numbers = itertools.count()
        self._turn = 0  # of the job that started last
        self._results: deque[_Result] = deque()
        self._seconds: list[float] = []
        self._thread: threading.Thread | None = None
        self._has_jobs = threading.Semaphore(0)
        self._closed = False

    @property
    def cached_bytes(self) -> int:
        unused = [each.features for each in self._encodings.values() if not each.users]
        return sum(features.nbytes for features in unused if features is not None)

    def acquire(self, tenant: Hashable, picture: Picture, private: bool, place: int) -> Encoding:
        """Find a picture's encoding, or start it. `place` counts the pictures that its request has just asked for.

        Requests take turns (start-time fair queueing), so one with many pictures doesn't hold up the others.
        """
        key = (tenant, picture.digest)
        encoding = self._encodings.get(key)
        if encoding is None:
            encoding = Encoding(key, picture.name, private)
            self._encodings[key] = encoding
            encoding.users = 1
            self._start(_Job(self._turn + 1 + place, next(self._numbers), encoding, picture))
        else:
            encoding.users += 1
        return encoding

    def release(self, encoding: Encoding) -> None:
        """If it is unfinished and has no other user, its job stops."""
        encoding.users -= 1
        if encoding.users or self._encodings.get(encoding.key) is not encoding:
            return
        if encoding.private or encoding.features is None:
            del self._encodings[encoding.key]
            return
        self._encodings.move_to_end(encoding.key)
        excess = self.cached_bytes - CACHE_BYTES
        for oldest in list(self._encodings.values()):
            if excess > 0 and not oldest.users and oldest.features is not None:
                excess -= oldest.features.nbytes
                del self._encodings[oldest.key]

    def collect(self) -> None:
        """Give the finished jobs' features and errors to their encodings. An error is not cached."""
        while self._results:
            encoding, outcome, seconds = self._results.popleft()
            if not isinstance(outcome, Exception):
                encoding.features = outcome
                self._seconds.append(seconds)
            elif encoding.users:
                encoding.error = outcome
                del self._encodings[encoding.key]

    def take_seconds(self) -> tuple[float, ...]:
        """How long each picture took that was collected since the last call."""
        seconds = tuple(self._seconds)
        self._seconds.clear()
        return seconds

    def close(self) -> None:
        self._closed = True
        self._has_jobs.release()
        if self._thread:
            self._thread.join()
        self._tower = None
        self._encodings.clear()

    def _start(self, job: _Job) -> None:
        if not self._thread:
            thread = threading.Thread(target=self._work, name="lookup-images", daemon=True)
            try:
                thread.start()
            except RuntimeError as error:  # The process has reached its limit of threads or memory.
                self._results.append(_Result(job.encoding, error, seconds=0.0))
                return
            self._thread = thread
        self._jobs.put(job)
        self._has_jobs.release()

    def _work(self) -> None:
        # The count is this thread's own. It is fixed, since another count could round the features differently.
        torch.set_num_threads(self._threads)
        while self._has_jobs.acquire() and not self._closed:
            self._run(self._jobs.get())

    def _run(self, job: _Job) -> None:
        def cancelled() -> bool:
            return self._closed or not job.encoding.users

        self._turn = job.turn
        if cancelled():
            return
        try:
            self._tower = self._tower or self._load_tower()
            start = time.perf_counter()
            features = self._tower.encode(job.picture, cancelled, lambda: self.engine_is_busy).cpu()
            self._results.append(_Result(job.encoding, features, time.perf_counter() - start))
        except Exception as error:
            if cancelled():
                return
            if not isinstance(error, RequestError):
                logger.exception("A picture could not be encoded")
            self._results.append(_Result(job.encoding, error, seconds=0.0))
        self.on_result()
