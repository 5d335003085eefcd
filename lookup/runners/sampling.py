"""The rules of a draw, as data. `sampler.py` says in torch what they mean, and the runners' kernels follow it."""

from dataclasses import dataclass, field

import numpy as np

from lookup.limits import MAX_DRAFT_NODES

GREEDY_BELOW = 1e-5
LAST_RESORT = -1e30  # finite, so that a grammar that allows nothing else can still end the answer
NOT_A_NUMBER = -1  # what a row draws if the model's logits there hold NaN or infinity
NO_ROW = -1
MAX_COUNTED = 2 * (1 + MAX_DRAFT_NODES)  # for a sequence in a step: its new tokens, and those that they push out

# A sequence with penalties, biases or `min_tokens` has a tally: int32 [2, vocabulary]. Its first row holds these marks,
# and its second the float32 biases. With a window for the penalties, exactly the tokens in it count as the answer's.
IN_PROMPT, IS_STOP, ONCE_IN_ANSWER = 1, 2, 4

ROW_PARAMS = np.dtype(
    [
        *((name, np.float32) for name in ("temperature", "top_p", "min_p", "repetition", "frequency", "presence")),
        ("top_k", np.int32),  # 0 keeps every token
        ("key_low", np.int32),  # these two are the row's randomness
        ("key_high", np.int32),
        ("counts_row", np.int32),  # or NO_ROW
        ("too_early", np.int32),  # whether stop tokens are a last resort
        ("parent", np.int32),  # for a draft node, its parent's row. The tokens on its path count as the answer's.
        ("token", np.int32),  # a draft node's own
        ("leaving", np.int32),  # the token that a draft node pushes out of the penalties' window, or -1
        ("mask", np.int32),  # its row of `SamplingMetadata.masks`, or NO_ROW
        ("scored", np.int32),  # the token whose logprob to report; -1 for the draw
    ]
)
_GREEDY = np.zeros(1, ROW_PARAMS)
_GREEDY[["top_p", "repetition", "counts_row", "parent", "mask", "scored"]] = 1, 1, NO_ROW, NO_ROW, NO_ROW, -1
_GREEDY["leaving"] = -1


@dataclass(slots=True)
class SamplingMetadata:
    """How to draw from each row of logits. The runner keeps the tallies, and first applies `opened` and `counted`."""

    row_params: np.ndarray  # a RULE for each row
    top: int = 0  # how many of each row's likeliest tokens to report
    scores: bool = False  # whether to report a logprob for each row
    masks: np.ndarray | None = None  # int32 [mask, word]. Token t may be drawn if bit t % 32 of word t // 32 is set.
    opened: dict[int, np.ndarray] = field(default_factory=dict)  # whole tallies, by number
    # int64: for each token that an answer has gained, tally * 2 * vocabulary + token. For one that has left the
    # penalties' window, the bitwise complement of that.
    counted: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    @classmethod
    def of(cls, rows: int, top: int = 0, **row_params: object) -> "SamplingMetadata":
        """Greedy, but for the given fields of the rules."""
        sampling = cls(_GREEDY.repeat(rows), top)
        for name, value in row_params.items():
            sampling.row_params[name] = value
        return sampling


@dataclass(frozen=True, slots=True)
class StepOutput:
    """Logprobs are the model's own, before penalties, masks and temperature. Arrays are int32 and float32."""

    tokens: np.ndarray  # [row]
    logprobs: np.ndarray | None = None  # [row], if `SamplingMetadata.scores`
    top_tokens: np.ndarray | None = None  # [row, top], likeliest first, if `SamplingMetadata.top`
    top_logprobs: np.ndarray | None = None


def new_token_counts(
    vocab_size: int, prompt: np.ndarray, answer: np.ndarray, stops: np.ndarray, biased: np.ndarray, biases: np.ndarray
) -> np.ndarray:
    counts_row = np.zeros((2, vocab_size), np.int32)
    counts_row[0, prompt] = IN_PROMPT
    counts_row[0, stops] |= IS_STOP
    np.add.at(counts_row[0], answer, ONCE_IN_ANSWER)
    counts_row[1].view(np.float32)[biased] = biases
    return counts_row
