"""The priority queue of a best-first search: a binary max-heap of integers, which sort by probability.

An entry's bits, from the top:  probability 28 | token 24 | its parent's row 7 | source 4
"""

import numpy as np

from lookup.jit import kernel

MAX_SOURCES = 16


@kernel
def pack(probability: float, token: int, parent_row: int, source: int) -> int:
    return int(probability * 2**27) << 35 | token << 11 | parent_row << 4 | source


@kernel
def unpack(entry: int) -> tuple[float, int, int, int]:
    return (entry >> 35) / 2**27, entry >> 11 & 2**24 - 1, entry >> 4 & 127, entry & 15


@kernel
def push(heap: np.ndarray, size: int, entry: int) -> int:
    """Returns the new size."""
    place = size
    while place and heap[(place - 1) // 2] < entry:
        heap[place] = heap[(place - 1) // 2]
        place = (place - 1) // 2
    heap[place] = entry
    return size + 1


@kernel
def pop(heap: np.ndarray, size: int) -> int:
    """Take the largest entry, leaving `size`."""
    top = heap[0]
    last = heap[size]
    place = 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        child += child + 1 < size and heap[child + 1] > heap[child]
        if heap[child] <= last:
            break
        heap[place] = heap[child]
        place = child
    heap[place] = last
    return int(top)
