"""Tokenizes a long text a window at a time, which bounds the memory that it takes, and lets it stop early.

Windows overlap, and are joined where both have the same tokens, far from either's edge:

    | kept            | seam |    |
                 |    | seam | next                |
"""

from typing import Any, NamedTuple

import numpy as np

from lookup.text.pacing import pace

SECONDS_PER_CHARACTER = 5e-7  # to tokenize


class _Tokens(NamedTuple):
    ids: np.ndarray  # [tokens]
    starts: np.ndarray  # [tokens], the first character of each in the whole text

    def between(self, low: int, high: int) -> "_Tokens":
        inside = (low <= self.starts) & (self.starts < high)
        return _Tokens(ids=self.ids[inside], starts=self.starts[inside])

    def same_as(self, other: "_Tokens") -> bool:
        return np.array_equal(self.ids, other.ids) and np.array_equal(self.starts, other.starts)


def encode_long(backend: Any, text: str, window: int, room: float) -> list[int] | None:
    """The tokens of the whole text, or None once there are certainly more than `room`."""

    def tokenize(start: int, stop: int) -> _Tokens:
        pace((min(stop, len(text)) - start) * SECONDS_PER_CHARACTER)
        [encoding] = backend.encode_batch([text[start:stop]], add_special_tokens=False)  # This form frees the GIL.
        starts = [start + begin for begin, _ in encoding.offsets]
        return _Tokens(ids=np.array(encoding.ids, np.int64), starts=np.array(starts, np.int64))

    ids: list[int] = []
    done = 0  # `ids` has the tokens that start before this character
    start = 0
    stop = window
    margin = window // 32
    tokens = tokenize(start, stop)
    while stop < len(text):
        seam_start = stop - 2 * margin
        seam_stop = stop - margin
        kept = tokens.between(done, seam_start).ids.tolist()
        if len(ids) + len(kept) > room:
            return None
        # The next window starts with a token, so that a run of equal characters is cut alike in both.
        next_start = int(tokens.between(done, seam_start - margin).starts.max(initial=done))
        next_tokens = tokenize(next_start, stop + window)
        seam = tokens.between(seam_start, seam_stop)
        if seam.ids.size and seam.same_as(next_tokens.between(seam_start, seam_stop)):
            ids += kept
            done = seam_start
            start = next_start
            stop += window
            tokens = next_tokens
        else:  # The windows disagree, so try again with this one twice as long.
            stop += stop - start
            tokens = tokenize(start, stop)
    ids += tokens.between(done, len(text) + 1).ids.tolist()
    return ids
