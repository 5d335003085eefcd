"""While one thread runs Python between two passes, the others bring the next pass's first weights into the cache."""

import itertools
from collections.abc import Iterable

import numpy as np

from lookup.jit import array_at, kernel
from lookup.runners.cpu.buffers import CACHE_LINE
from lookup.runners.cpu.thread_pool import atomic_read

MAX_BYTES = 2**24  # about what one thread reads in that time, and what a shared cache holds
_PIECE_BYTES = 2**16  # A thread looks between two pieces whether the next pass has begun.


class NextWeights:
    """The start of some arrays, in the order in which a pass reads them."""

    def __init__(self, arrays: Iterable[np.ndarray] = ()) -> None:
        self.arrays = list(arrays)  # A thread may still be reading when their owner is gone.
        pieces = (
            (array.ctypes.data + start, min(_PIECE_BYTES, array.nbytes - start))
            for array in self.arrays
            for start in range(0, array.nbytes, _PIECE_BYTES)
        )
        first = list(itertools.islice(pieces, MAX_BYTES // _PIECE_BYTES))
        self.pieces = np.array(first, np.int64).reshape(-1, 2)  # an address and a size


NO_WEIGHTS = NextWeights()


@kernel
def read_ahead(pieces: np.ndarray, reader: int, readers: int, runs: np.ndarray, run: int) -> None:
    """Until `runs[0]` is no longer `run`. The loads are atomic only so that the compiler keeps them."""
    for piece in range(reader, len(pieces), readers):
        if atomic_read(runs) != run:
            return
        lines = array_at(pieces[piece, 0], (pieces[piece, 1] // CACHE_LINE, CACHE_LINE // 8), np.int64)
        for line in range(len(lines)):
            atomic_read(lines[line])
