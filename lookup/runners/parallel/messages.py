"""What rank 0 and a worker say to each other. It is pickled, on a socket pair that has no address to connect to.

To the worker: a `Job`, the folder in which the ranks meet, and then a `Call` for each pass.
From it: READY once it could meet the others, LOADED, and the text of an error if it fails.
"""

import dataclasses
import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from lookup.runners.base import ForwardBatch, Runner, RunnerOptions

READY = 0
LOADED = 1

Method = Literal["step", "logits", "draft", "discard"]


@dataclass(frozen=True)
class DrafterJob:
    name: str
    path: Path


@dataclass(frozen=True, kw_only=True)
class Job:
    """What a worker needs to describe the same model as rank 0, and to load its share."""

    rank: int
    size: int
    load: Callable[..., Runner]
    name: str
    path: Path
    quantization: str | None
    options: RunnerOptions
    adapters: dict[str, str | os.PathLike[str]]
    images: bool
    drafter: DrafterJob | None  # only one that runs on every rank


class Call(NamedTuple):
    method: Method
    batch: ForwardBatch | None  # as `ContextCodec.encode` gives it
    argument: Any
    released: list[int]  # the keys that were released since the last call
    threads: int


def send(connection: Connection, message: object) -> None:
    connection.send_bytes(pickle.dumps(message))  # `Connection.send` would put tensors in shared memory.


class ContextCodec:
    """Sends only the slots that a context has gained. Each end has one, which sees the same batches and releases."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, bool], bytes] = {}  # by key, and whether they are window slots

    def encode(self, batch: ForwardBatch) -> ForwardBatch:
        """In the result, each context is the number of bytes to keep of the last one, and the bytes that follow."""
        return self._convert(batch, self._encode)

    def decode(self, batch: ForwardBatch) -> ForwardBatch:
        return self._convert(batch, self._decode)

    def release(self, key: int) -> None:
        self._known.pop((key, False), None)
        self._known.pop((key, True), None)

    def _convert(self, batch: ForwardBatch, convert: Callable[[tuple[int, bool], Any], Any]) -> ForwardBatch:
        segments = []
        for segment in batch.segments:
            context = convert((segment.key, False), segment.context)
            window_context = segment.window_context
            if window_context is not None:
                window_context = convert((segment.key, True), window_context)
            segments.append(segment._replace(context=context, window_context=window_context))
        return dataclasses.replace(batch, segments=tuple(segments))

    def _encode(self, name: tuple[int, bool], slots: np.ndarray) -> tuple[int, bytes]:
        known = self._known.get(name, b"")
        data = slots.astype(np.int32, copy=False).tobytes()
        self._known[name] = data
        kept = len(known) if data.startswith(known) else 0
        return kept, data[kept:]

    def _decode(self, name: tuple[int, bool], change: tuple[int, bytes]) -> np.ndarray:
        kept, added = change
        data = self._known.get(name, b"")[:kept] + added
        self._known[name] = data
        return np.frombuffer(data, np.int32).copy()  # The kernels are compiled for writable arrays.
