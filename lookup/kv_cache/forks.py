"""Where a later request is likely to leave a sequence's tokens. Memory to resume from is kept near those points."""

import numpy as np

SLACK = 64  # tokens before such a point that the later request may have to compute again


def shared_length(one: np.ndarray, other: np.ndarray) -> int:
    size = min(len(one), len(other))
    differences = np.flatnonzero(one[:size] != other[:size])
    return int(differences[0]) if len(differences) else size
