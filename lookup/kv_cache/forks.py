"""A fork is a position where a later request is likely to diverge from a sequence's tokens.

The window slots and states that such a request needs to resume are kept near forks.
"""

import numpy as np

SLACK = 64  # tokens before a fork that the later request may have to compute again


def shared_length(one: np.ndarray, other: np.ndarray) -> int:
    size = min(len(one), len(other))
    differences = np.flatnonzero(one[:size] != other[:size])
    return int(differences[0]) if len(differences) else size
