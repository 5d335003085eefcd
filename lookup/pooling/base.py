"""What the server and `LLM` need of an embedder or a reranker. It needs no torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

Task = Literal["generate", "embed", "rerank"]


@dataclass(frozen=True, kw_only=True)
class PoolingRequest:
    """It can be pickled. For a reranker, `inputs` are the documents."""

    inputs: Sequence[str | Sequence[int]]
    query: str | None = None  # for a reranker
    instruction: str | None = None  # for a reranker whose prompt has one
    dimensions: int | None = None  # An embedding is cut to so many, and normalized again.
    truncate: int | None = None  # the most tokens of an input; -1 is the model's limit. None refuses a longer one.
    max_document_tokens: int | None = None  # A reranker cuts each document to so many.
    prompt_name: str | None = None  # of one of the checkpoint's prompts, in place of its default one
    add_special_tokens: bool = True  # If not, an embedder takes texts and token ids exactly as they are.
    cache_salt: str = ""
    field: str = "input"  # the API's name for `inputs`, for errors


@dataclass(frozen=True, kw_only=True)
class PoolingResult:
    values: np.ndarray  # fp32, in the order of the inputs: [input, dimension], or [input] of scores
    tokens: int  # of all inputs


@dataclass(frozen=True, kw_only=True)
class PoolerStatus:
    model: str
    task: Task
    device: str
    runner: str
    dtype: str
    max_model_len: int
    dimensions: int | None  # of an embedder
    alive: bool
    waiting: int  # inputs that are not done
    device_memory_bytes: int


class Pooler(ABC):
    """A loaded embedder or reranker. Any thread may use it, and concurrent requests share batches."""

    @abstractmethod
    def submit(self, request: PoolingRequest, on_done: Callable[[PoolingResult | Exception], object]) -> int:
        """Tokenize the inputs, start them, and return the request's id. Raises RequestError or EngineError.

        `on_done` is called once, on another thread, unless the request is cancelled first.
        """

    @abstractmethod
    def cancel(self, request_id: int) -> None: ...

    @abstractmethod
    def status(self) -> PoolerStatus: ...

    @abstractmethod
    def close(self) -> None:
        """Fail the unfinished requests, and stop the threads."""
