"""Keeps a model's suppressed tokens out of every draw.

It uses the masks that grammars use. One mask serves all of a step's other rows, so a greedy request needs no tally.
"""

from collections.abc import Collection, Sequence

import numpy as np

from lookup.runners.sampling import NO_ROW


class Suppression:
    def __init__(self, vocab_size: int, always: Collection[int], at_start: Collection[int]) -> None:
        self._later = _mask_without(always, vocab_size)
        self._first = _mask_without({*always, *at_start}, vocab_size)

    @property
    def leaves_a_token(self) -> bool:
        return bool(self._first.any())

    def apply(
        self, numbers: np.ndarray, grammar_masks: Sequence[np.ndarray], first_rows: list[int]
    ) -> list[np.ndarray]:
        """Returns the step's masks, and updates `numbers`, which has each row's mask or NO_ROW.

        `first_rows` draw an answer's first token. Where a grammar allows only suppressed tokens, the grammar wins.
        """
        first = np.zeros(len(numbers), bool)
        first[first_rows] = True
        free = numbers == NO_ROW
        masks = [mask[: len(self._later)] for mask in grammar_masks]
        for row in np.flatnonzero(~free):
            narrowed = masks[numbers[row]] & (self._first if first[row] else self._later)
            if narrowed.any():
                masks[numbers[row]] = narrowed
        for rows, mask in ((free & first, self._first), (free & ~first, self._later)):
            if rows.any():
                numbers[rows] = len(masks)
                masks.append(mask)
        return masks


def _mask_without(tokens: Collection[int], vocab_size: int) -> np.ndarray:
    """A text-only copy of a model may still list tokens that lie beyond its vocabulary."""
    allowed = np.arange(-(-vocab_size // 32) * 32) < vocab_size
    allowed[[token for token in tokens if token < vocab_size]] = False
    return np.packbits(allowed, bitorder="little").view(np.int32)
