"""The seam between a pooler and what computes its inputs."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from lookup.pooling.inputs import Input


class Job:
    """A request's inputs, and their pooled vectors as they come in. It ends once, and any thread may use it."""

    def __init__(
        self, inputs: list[Input], salt: str, on_end: Callable[[list[np.ndarray] | Exception], object]
    ) -> None:
        self.inputs = inputs
        self.salt = salt
        self.ended = False
        self._on_end = on_end
        self._vectors: dict[int, np.ndarray] = {}
        self._lock = threading.Lock()

    @property
    def waiting(self) -> int:
        return len(self.inputs) - len(self._vectors)

    def deliver(self, index: int, vector: np.ndarray) -> None:
        self._vectors[index] = vector
        if not self.waiting and self.end():
            self._on_end([self._vectors[each] for each in range(len(self.inputs))])

    def fail(self, error: Exception) -> None:
        if self.end():
            self._on_end(error)

    def end(self) -> bool:
        """Whether this call is the one that ended it."""
        with self._lock:
            was_running = not self.ended
            self.ended = True
        return was_running


class Backend(ABC):
    """A model that gives a pooled vector for each input, or a cross-encoder's logits."""

    device: str
    runner: str
    dtype: str
    width: int  # of a vector
    vocab_size: int
    max_tokens: int | None  # None: the model states no limit.

    @abstractmethod
    def start(self, job: Job) -> None: ...

    @abstractmethod
    def drop(self, job: Job) -> None:
        """Stop working on a job that has ended early."""

    @property
    @abstractmethod
    def alive(self) -> bool: ...

    @abstractmethod
    def memory_used(self) -> int: ...

    @abstractmethod
    def close(self) -> None: ...
