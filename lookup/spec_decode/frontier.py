"""The priority queue of a best-first search: a falling list of integers, which sort by probability.

Each step of the search takes the first entry, so the list keeps only as many as there are steps left. Once it is full,
most candidates are turned away by one comparison with the last.

An entry's bits, from the top:  probability 28 | token 24 | its parent's row 7 | source 4
"""

import numpy as np

from lookup.spec_decode.simd import inlined

MAX_SOURCES = 16
EMPTY = -1  # after the last entry


@inlined
def pack(probability: float, token: int, parent_row: int, source: int) -> int:
    return int(probability * 2**27) << 35 | token << 11 | parent_row << 4 | source


@inlined
def unpack(entry: int) -> tuple[float, int, int, int]:
    return (entry >> 35) / 2**27, entry >> 11 & 2**24 - 1, entry >> 4 & 127, entry & 15


@inlined
def least_probability(queue: np.ndarray) -> float:
    """No entry that is less likely can get in."""
    return unpack(queue[-1])[0]


@inlined
def push(queue: np.ndarray, entry: int) -> None:
    """The last entry drops out. There is no branch on the entries, since none could be predicted."""
    for place in range(len(queue)):
        old = queue[place]
        queue[place] = max(old, entry)
        entry = min(old, entry)
