"""How a matmul of one or two rows reads its weights. Memory is its limit, and what is fastest differs by processor.

So the ways are timed at start-up, on the model's own weights. None of them changes a bit of the result.
"""

import time
from collections.abc import Callable

import numpy as np

STREAMS, AHEAD = range(2)  # how many panels a thread reads at once, and how many bytes ahead it prefetches each
# The first is kept unless another is clearly faster. An AHEAD of 0 leaves the work to the hardware's prefetcher.
WAYS = ((2, 1024), (2, 2048), (2, 256), (2, 0), (1, 4096), (1, 1024), (1, 0))
TIMED_BYTES = 2**29  # of a large model's weights: more than the caches hold
LEAST_BYTES = 2**26  # A smaller model is not worth timing.
_ROUNDS = 3
_CLEARLY_FASTER = 0.97


def new_streaming() -> np.ndarray:
    return np.array(WAYS[0], np.int64)


def tune(streaming: np.ndarray, run: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> None:
    """Leave `streaming` at the way in which `run` is fastest."""
    seconds = np.full(len(WAYS), np.inf)
    for _ in range(_ROUNDS):
        for number, way in enumerate(WAYS):
            streaming[:] = way
            start = clock()
            run()
            seconds[number] = min(seconds[number], clock() - start)
    seconds[0] *= _CLEARLY_FASTER
    streaming[:] = WAYS[seconds.argmin()]
