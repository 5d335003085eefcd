"""Prompts that tell the simulated device what to answer.

    | length of the padding | padding | recording | shift | the recording's prompt | its answer, which the device gives

The padding is a shared prefix. Each request adds its own shift to the recording's tokens, so no two have the same text,
and the history is of as little use as between strangers.
"""

from collections.abc import Callable

import numpy as np

from benchmarks.gpu.answers import read_recordings

# The range of tokens that is used, which has no special ones.
_FIRST = 100
_WORDS = 49000


class Scripts:
    def __init__(self) -> None:
        self._recordings = read_recordings()
        self._texts = [np.array(each.prompt + each.answer) for each in self._recordings]

    def request(self, number: int, padding: int) -> tuple[list[int], int]:
        """A prompt, and the length of its answer."""
        which = number % len(self._recordings)
        shift = number * 97 % _WORDS
        recording = self._recordings[which]
        filler = np.random.default_rng(0).integers(_WORDS, size=padding) + _FIRST
        shifted = (np.array(recording.prompt) + shift) % _WORDS + _FIRST
        return [padding, *filler.tolist(), which, shift, *shifted.tolist()], len(recording.answer)

    def next_tokens(self, token_at: Callable[[int], int], positions: np.ndarray) -> np.ndarray:
        """What follows these positions of a sequence. A node off the recorded path is never reached."""
        head = token_at(0) + 1
        text = self._texts[token_at(head)]
        shift = token_at(head + 1)
        tokens: np.ndarray = (text.take(positions - head - 1, mode="clip") + shift) % _WORDS + _FIRST
        return tokens
