"""Classic prompt lookup: find the text's last few tokens earlier in the text, and guess what followed there."""

import operator
from typing import Any, Literal, SupportsIndex

import numpy as np
import numpy.typing as npt

Match = Literal["earliest", "latest"]


class PromptLookup:
    """A draft model: call it with token ids, and it returns its guess at the next ones.

    It takes the longest suffix of at most `max_ngram_size` tokens that also occurs earlier, and returns up to
    `num_pred_tokens` of the tokens after the earliest (or latest) such occurrence. It can be passed as `draft_model`
    to llama-cpp-python.
    """

    def __init__(
        self, max_ngram_size: SupportsIndex = 2, num_pred_tokens: SupportsIndex = 10, *, match: Match = "earliest"
    ) -> None:
        self.max_ngram_size, self.num_pred_tokens = operator.index(max_ngram_size), operator.index(num_pred_tokens)
        self.match = match
        if self.max_ngram_size < 0 or self.num_pred_tokens < 0:
            raise ValueError("max_ngram_size and num_pred_tokens must not be negative")
        if match not in ("earliest", "latest"):
            raise ValueError(f"match must be 'earliest' or 'latest', not {match!r}")

    def __call__(self, input_ids: npt.ArrayLike, /, **kwargs: Any) -> npt.NDArray[np.integer]:
        """A new array of the input's type, empty where nothing matches."""
        tokens = np.asarray(input_ids)
        if tokens.ndim != 1:
            raise ValueError(f"input_ids must have one dimension, not the shape {tokens.shape}")
        if tokens.dtype.kind not in "iu":
            if len(tokens):
                raise TypeError(f"input_ids must be integers, not {tokens.dtype}")
            return np.empty(0, np.intc)
        # The C library's byte search is as fast as a compiled loop, and needs no compiling for each integer type.
        text, width = tokens.tobytes(), tokens.itemsize
        for size in range(min(operator.index(self.max_ngram_size), len(tokens) - 1), 0, -1):
            found = _find_suffix(text, size * width, width, self.match)
            if found >= 0:
                start = found // width + size
                return tokens[start : start + operator.index(self.num_pred_tokens)].copy()
        return np.empty(0, tokens.dtype)


def _find_suffix(text: bytes, length: int, width: int, match: Match) -> int:
    """Where the last `length` bytes also occur, on a token boundary and before the last token; or -1."""
    suffix, start, stop = text[-length:], 0, len(text) - width
    while True:
        found = text.find(suffix, start, stop) if match == "earliest" else text.rfind(suffix, start, stop)
        if found < 0 or found % width == 0:
            return found
        if match == "earliest":
            start = found + 1
        else:
            stop = found + length - 1
