"""Tokenizes a long text a window at a time, which bounds the memory that it takes, and lets it stop early.

Windows overlap, and are joined where both have the same tokens, far from either's edge:

    | kept            | seam |    |
                 |    | seam | next                |
"""

from typing import Any

import numpy as np

from lookup.text.pacing import pace

SECONDS_A_CHARACTER = 5e-7  # to tokenize
_ID, _START = range(2)


def encode_long(backend: Any, text: str, window: int, room: float) -> list[int] | None:
    """The tokens of the whole text, or None once there are certainly more than `room`."""

    def tokens_of(start: int, stop: int) -> np.ndarray:
        pace((min(stop, len(text)) - start) * SECONDS_A_CHARACTER)
        [encoding] = backend.encode_batch([text[start:stop]], add_special_tokens=False)  # This form frees the GIL.
        return np.array([encoding.ids, [start + begin for begin, _ in encoding.offsets]], np.int64).reshape(2, -1)

    def between(tokens: np.ndarray, low: int, high: int) -> np.ndarray:
        return tokens[:, (low <= tokens[_START]) & (tokens[_START] < high)]

    ids: list[int] = []
    start, done, stop, margin = 0, 0, window, window // 32
    tokens = tokens_of(start, stop)
    while stop < len(text):
        low, high = stop - 2 * margin, stop - margin
        kept = between(tokens, done, low)[_ID].tolist()
        if len(ids) + len(kept) > room:
            return None
        # The next window starts with a token, so that a run of equal characters is cut alike in both.
        later = int(between(tokens, done, low - margin)[_START].max(initial=done))
        following, seam = tokens_of(later, stop + window), between(tokens, low, high)
        if seam.size and np.array_equal(seam, between(following, low, high)):
            ids += kept
            start, done, stop, tokens = later, low, stop + window, following
        else:
            stop += stop - start
            tokens = tokens_of(start, stop)
    ids += between(tokens, done, len(text) + 1)[_ID].tolist()
    return ids
