"""The memory that operations work on. Its sizes change from step to step, so operations name it indirectly."""

import contextlib
import dataclasses
import math
import mmap
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from lookup.runners.pages import discard_rows

CACHE_LINE = 64
_MARGIN = 1024  # bytes after an array, which whole vectors may read
_HUGE_PAGE = 2**21


def padded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def zeros(shape: tuple[int, ...], dtype: npt.DTypeLike = np.float32) -> np.ndarray:
    """Aligned to a cache line. A large array takes memory only where it is written, in huge pages if it can."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _HUGE_PAGE:
        raw = np.zeros(size + CACHE_LINE + _MARGIN, np.uint8)
    else:
        memory = mmap.mmap(-1, size + _MARGIN, flags=mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):  # a kernel built without huge pages
                memory.madvise(mmap.MADV_HUGEPAGE)
        raw = np.frombuffer(memory, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def discard(array: np.ndarray, unused: np.ndarray) -> None:
    """Give back the memory of the unused rows of an array from `zeros`, where they fill whole huge pages."""
    discard_rows(array, unused, _HUGE_PAGE)


@dataclass(frozen=True)
class Count:
    """A number that each step sets anew, such as its nodes. A kernel sees an array of one integer, and may set it."""

    index: int


@dataclass(frozen=True)
class Buffer:
    """An array of `rows`, each of this `shape`. A kernel sees it from its element `start` on."""

    index: int
    rows: Count
    shape: tuple[int, ...]
    dtype: np.dtype
    start: int = 0
    persistent: bool = False  # whether a later step reads it

    def from_column(self, column: int) -> "Buffer":
        """Its rows lie as far apart as before, so a kernel must be told how wide they are."""
        return dataclasses.replace(self, start=self.start + column)


@dataclass(frozen=True)
class Scratch:
    """An array that each thread has for itself, for the length of a task. It starts with any contents."""

    shape: tuple[int, ...]
    dtype: npt.DTypeLike = np.float32


class BufferSpace:
    """Owns the buffers, and grows them when a step needs more rows."""

    def __init__(self) -> None:
        self.counts = np.zeros(0, np.int64)
        self.addresses = np.zeros(0, np.int64)
        self._capacity: list[int] = []  # by count
        self._buffers: list[Buffer] = []
        self._arrays: list[np.ndarray] = []

    def count(self, value: int = 0) -> Count:
        self.counts = np.append(self.counts, value)
        self._capacity.append(max(value, 1))
        return Count(len(self._capacity) - 1)

    def buffer(self, rows: Count, *shape: int, dtype: npt.DTypeLike = np.float32, persistent: bool = False) -> Buffer:
        self._buffers.append(Buffer(len(self._buffers), rows, shape, np.dtype(dtype), persistent=persistent))
        self._arrays.append(zeros((self._capacity[rows.index], *shape), dtype))
        self.addresses = np.append(self.addresses, self._arrays[-1].ctypes.data)
        return self._buffers[-1]

    def set(self, count: Count, value: int) -> None:
        if value > self._capacity[count.index]:
            capacity = value + value // 4
            for buffer in self._buffers:
                if buffer.rows == count:
                    old = self._arrays[buffer.index]
                    new = zeros((capacity, *buffer.shape), buffer.dtype)
                    if buffer.persistent:
                        new[: len(old)] = old
                    self._arrays[buffer.index] = new
                    self.addresses[buffer.index] = new.ctypes.data
            self._capacity[count.index] = capacity
        self.counts[count.index] = value

    def fill(self, buffer: Buffer, rows: np.ndarray | list) -> None:  # type: ignore[type-arg]
        """Copy `rows` in, and set the buffer's count to their number."""
        self.set(buffer.rows, len(rows))
        self._arrays[buffer.index][: len(rows)] = rows

    def shrink(self) -> None:
        """Between two steps: give back the memory of the rows that an earlier step needed, and the last one didn't."""
        for buffer, array in zip(self._buffers, self._arrays, strict=True):
            if array.nbytes >= _HUGE_PAGE and not buffer.persistent:
                discard(array, np.arange(len(array)) >= self.counts[buffer.rows.index])

    def read(self, buffer: Buffer) -> np.ndarray:
        return self._arrays[buffer.index][: self.counts[buffer.rows.index]]
