"""Batches the inputs of concurrent requests for an encoder.

On a CPU each core computes a small batch of its own. Its activations stay in that core's cache, and no core waits for
another between layers.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from lookup.errors import EngineError, first_line
from lookup.pooling.backend import Job
from lookup.pooling.inputs import Input
from lookup.sharing import threads_now

logger = logging.getLogger(__name__)


class Entry(NamedTuple):
    job: Job
    place: int  # among the job's inputs

    @property
    def input(self) -> Input:
        return self.job.inputs[self.place]


@dataclass(frozen=True, kw_only=True)
class BatchLimits:
    tokens: int  # of a batch, with its padding. A longer input is a batch by itself.
    padded: bool
    workers: int
    wide_tokens: int  # A batch that is all the work there is gets every core if it has at least so many.


class JobQueue:
    """Jobs take turns to start a batch, so a small one waits for one batch of a bulk job, and not for all of it."""

    def __init__(self, limits: BatchLimits) -> None:
        self._limits = limits
        self._turns: deque[deque[Entry]] = deque()

    def __bool__(self) -> bool:
        return bool(self._turns)

    def add(self, job: Job) -> None:
        """The longest inputs go first. Neighbours then need little padding, and all cores end at about one time."""
        entries = (Entry(job, place) for place in range(len(job.inputs)))
        self._turns.append(deque(sorted(entries, key=lambda entry: -len(entry.input.tokens))))

    def remove(self, job: Job) -> None:
        self._turns = deque(entries for entries in self._turns if entries[0].job is not job)

    def take(self) -> list[Entry]:
        batch: list[Entry] = []
        total = 0
        longest = 0
        for _ in range(len(self._turns)):
            entries = self._turns[0]
            before = len(batch)
            while entries:
                length = len(entries[0].input.tokens)
                cost = max(longest, length) * (len(batch) + 1) if self._limits.padded else total + length
                if batch and cost > self._limits.tokens:
                    break
                batch.append(entries.popleft())
                total += length
                longest = max(longest, length)
            if len(batch) == before:
                break  # It starts the next batch.
            self._turns.popleft()
            if entries:
                self._turns.append(entries)
        return batch


class Batcher:
    def __init__(self, compute: Callable[[list[Input]], np.ndarray], limits: BatchLimits) -> None:
        self._compute = compute
        self._limits = limits
        self._queue = JobQueue(limits)
        self._changed = threading.Condition()
        self._running = 0  # batches
        self._closed = False
        self._workers = ThreadPoolExecutor(limits.workers, "lookup-encoder", _use_threads, (1,))
        self._dispatcher = threading.Thread(target=self._dispatch, name="lookup-batcher", daemon=True)
        self._dispatcher.start()

    @property
    def alive(self) -> bool:
        return self._dispatcher.is_alive()

    def start(self, job: Job) -> None:
        with self._changed:
            self._queue.add(job)
            self._changed.notify()

    def drop(self, job: Job) -> None:
        with self._changed:
            self._queue.remove(job)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._dispatcher.join()
        self._workers.shutdown()

    def _dispatch(self) -> None:
        """A batch is formed only when a worker is free, so that it can take in the latest requests."""
        workers = self._limits.workers
        _use_threads(workers)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._can_start())
                if self._closed:
                    return
                batch = self._queue.take()
                is_alone = not self._queue and not self._running and threads_now(workers) == workers
                self._running += 1
            if is_alone and sum(len(entry.input.tokens) for entry in batch) >= self._limits.wide_tokens:
                self._run(batch)
                continue
            try:
                self._workers.submit(self._run, batch)
            except RuntimeError:  # The interpreter is exiting, or can't start another thread.
                self._fail(batch, EngineError("The encoder can't start a thread."))
                return

    def _can_start(self) -> bool:
        return bool(self._queue) and self._running < threads_now(self._limits.workers)

    def _run(self, batch: list[Entry]) -> None:
        try:
            vectors = self._compute([entry.input for entry in batch])
            for entry, vector in zip(batch, vectors, strict=True):
                entry.job.deliver(entry.place, vector)
        except Exception as error:  # It fails the requests in this batch, and no others.
            logger.exception("A batch failed.")
            self._fail(batch, EngineError(f"The model failed: {first_line(error)}"))
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify()

    def _fail(self, batch: list[Entry], error: Exception) -> None:
        for entry in batch:
            entry.job.fail(error)


def _use_threads(count: int) -> None:
    """For the calling thread's own operations."""
    torch.get_num_threads()  # A thread's first call into torch sets its count to the process's latest.
    torch.set_num_threads(count)
