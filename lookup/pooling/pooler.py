"""The pooler: it checks and tokenizes a request, hands it to a backend, and finishes the vectors that come back."""

import atexit
import functools
import itertools
import threading
from collections.abc import Callable

import numpy as np
import torch

from lookup.errors import EngineError, RequestError
from lookup.pooling.backend import Backend, Job
from lookup.pooling.base import Pooler, PoolerStatus, PoolingRequest, PoolingResult, Task
from lookup.pooling.head import Head
from lookup.pooling.inputs import InputBuilder

OnDone = Callable[[PoolingResult | Exception], object]


class LocalPooler(Pooler):
    def __init__(self, name: str, task: Task, inputs: InputBuilder, backend: Backend, head: Head) -> None:
        self.backend = backend
        self._name = name
        self._task = task
        self._inputs = inputs
        self._head = head
        self._ids = itertools.count()
        self._jobs: dict[int, Job] = {}
        self._closed = False
        self._lock = threading.Lock()
        atexit.register(self.close)  # An interpreter that exits in the middle of a batch can crash.

    def submit(self, request: PoolingRequest, on_done: OnDone) -> int:
        self._check(request)
        inputs = self._inputs.build(request)
        request_id = next(self._ids)
        tokens = sum(len(each.tokens) for each in inputs)
        on_end = functools.partial(self._finish, request_id, request.dimensions, tokens, on_done)
        job = Job(inputs, request.cache_salt, on_end)
        with self._lock:
            if self._closed or not self.backend.alive:
                raise EngineError(f"{self._name} has stopped.")
            self._jobs[request_id] = job
        try:
            self.backend.start(job)
        except BaseException:
            self.cancel(request_id)
            raise
        return request_id

    def cancel(self, request_id: int) -> None:
        if (job := self._forget(request_id)) and job.end():
            self.backend.drop(job)

    def status(self) -> PoolerStatus:
        with self._lock:
            waiting = sum(job.waiting for job in self._jobs.values())
        return PoolerStatus(
            model=self._name,
            task=self._task,
            device=self.backend.device,
            runner=self.backend.runner,
            dtype=self.backend.dtype,
            max_model_len=self._inputs.max_tokens,
            dimensions=self._head.dimensions if self._task == "embed" else None,
            alive=self.backend.alive and not self._closed,
            waiting=waiting,
            device_memory_bytes=self.backend.memory_used(),
        )

    def close(self) -> None:
        atexit.unregister(self.close)
        with self._lock:
            self._closed = True
            jobs = list(self._jobs.values())
        for job in jobs:
            job.fail(EngineError(f"{self._name} has stopped."))
        self.backend.close()

    def _check(self, request: PoolingRequest) -> None:
        if not len(request.inputs):
            raise RequestError(f"{request.field} must not be empty.", request.field)
        if self._task == "rerank" and request.query is None:
            raise RequestError(f"{self._name} is a reranker, and needs a query.", "query")
        if self._task == "embed" and request.query is not None:
            raise RequestError(f"{self._name} is an embedder, and takes no query.", "query")
        if request.dimensions is not None and not 1 <= request.dimensions <= self._head.dimensions:
            raise RequestError(f"dimensions must be from 1 to {self._head.dimensions}.", "dimensions")
        for index, given in enumerate(request.inputs):
            _require_unicode(given, f"{request.field}[{index}]", request.field)
        _require_unicode(request.query, "query", "query")

    def _forget(self, request_id: int) -> Job | None:
        with self._lock:
            return self._jobs.pop(request_id, None)

    def _finish(
        self,
        request_id: int,
        dimensions: int | None,
        tokens: int,
        on_done: OnDone,
        outcome: list[np.ndarray] | Exception,
    ) -> None:
        if (job := self._forget(request_id)) is None:
            return
        if isinstance(outcome, Exception):
            self.backend.drop(job)
            on_done(outcome)
            return
        values = self._head(torch.from_numpy(np.stack(outcome)), dimensions).numpy()
        if np.isfinite(values).all():
            on_done(PoolingResult(values=values if self._task == "embed" else values[:, 0], tokens=tokens))
        else:
            on_done(EngineError(f"{self._name} gave numbers that are not finite. Try --dtype float32."))


def _require_unicode(given: object, place: str, field: str) -> None:
    """The tokenizer would raise a TypeError that names no input."""
    try:
        if isinstance(given, str) and not given.isascii():
            given.encode()
    except UnicodeError:
        raise RequestError(f"{place} holds a lone surrogate, which is not valid Unicode.", field) from None
