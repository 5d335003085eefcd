"""Keeps a model's suppressed tokens from being sampled.

It uses the masks that grammars use. All rows without a grammar share one, so they need no token counts.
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
        self, row_masks: np.ndarray, grammar_masks: Sequence[np.ndarray], first_token_rows: list[int]
    ) -> list[np.ndarray]:
        """Returns the step's masks, and updates `row_masks`, which has each row's mask index or NO_ROW.

        `first_token_rows` sample an answer's first token. A grammar that allows only suppressed tokens wins.
        """
        first = np.zeros(len(row_masks), bool)
        first[first_token_rows] = True
        no_grammar = row_masks == NO_ROW
        masks = [mask[: len(self._later)] for mask in grammar_masks]
        for row in np.flatnonzero(~no_grammar):
            narrowed = masks[row_masks[row]] & (self._first if first[row] else self._later)
            if narrowed.any():
                masks[row_masks[row]] = narrowed
        for rows, mask in ((no_grammar & first, self._first), (no_grammar & ~first, self._later)):
            if rows.any():
                row_masks[rows] = len(masks)
                masks.append(mask)
        return masks


def _mask_without(tokens: Collection[int], vocab_size: int) -> np.ndarray:
    """A text-only copy of a model may still list tokens that lie beyond its vocabulary."""
    allowed = np.arange(-(-vocab_size // 32) * 32) < vocab_size
    allowed[[token for token in tokens if token < vocab_size]] = False
    return np.packbits(allowed, bitorder="little").view(np.int32)
