"""The memory-bandwidth limit: the fastest that all threads together can read a buffer."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np

from lookup.jit import prefetch
from lookup.models.checkpoint import Checkpoint
from lookup.models.download import fetch
from lookup.progress import silent
from lookup.runners.cpu.buffers import zeros
from lookup.runners.cpu.simd import LANES, lane_sum, load, splat

# Processors differ in what suits them, so every way of reading is tried: (streams at once, floats prefetched ahead).
WAYS = [(streams, ahead) for streams in (1, 2, 4, 8) for ahead in (0, 256, 1024)]
STRIDE = 4 * LANES
_GGUF_SETTINGS_BYTES = 2**16  # A GGUF file starts with the model's settings, before the vocabulary.


def bytes_per_token(model: str) -> int | None:
    """The size of the weights, or None for a model with experts, which reads only some of them for a token."""
    if (path := Path(model).expanduser()).is_file():
        with path.open("rb") as file:
            return None if b".expert_count" in file.read(_GGUF_SETTINGS_BYTES) else path.stat().st_size
    checkpoint = Checkpoint(model, fetch(model, silent))
    if any(re.search(r"expert|moe\.", name) for name in checkpoint.tensors):
        return None
    return checkpoint.weight_bytes(checkpoint.dtype)


@numba.njit(nogil=True)  # type: ignore[untyped-decorator]
def _read(buffer: np.ndarray, streams: int, ahead: int) -> float:
    length = len(buffer) // streams // STRIDE * STRIDE
    a = b = c = d = splat(0.0)
    for offset in range(0, length, STRIDE):
        for stream in range(streams):
            at = stream * length + offset
            if ahead:
                for line in range(0, STRIDE, 16):
                    prefetch(buffer, at + ahead + line)
            a, b = a + load(buffer, at), b + load(buffer, at + LANES)
            c, d = c + load(buffer, at + 2 * LANES), d + load(buffer, at + 3 * LANES)
    return float(lane_sum(a + b + c + d))


class Bandwidth:
    def __init__(self, size: int, threads: int) -> None:
        buffer = zeros((threads, size // 4 // threads // STRIDE * STRIDE))
        buffer[:] = 1
        self._buffer, self._pool = buffer, ThreadPoolExecutor(threads)

    def best_seconds(self) -> float:
        """The quickest single read, over every way."""
        return min(self._time(*way) for way in WAYS for _ in range(2))

    def _time(self, streams: int, ahead: int) -> float:
        start = time.perf_counter()
        list(self._pool.map(lambda part: _read(part, streams, ahead), self._buffer))
        return time.perf_counter() - start
