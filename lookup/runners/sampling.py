"""Sampling metadata and a step's output. `sampler.py` is the reference for what they mean."""

from dataclasses import dataclass, field

import numpy as np

from lookup.limits import MAX_DRAFT_NODES

GREEDY_BELOW = 1e-5
LAST_RESORT = -1e30  # finite, so that a grammar that allows nothing else can still end the answer
NOT_A_NUMBER = -1  # the token of a row whose logits hold NaN or infinity
NO_ROW = -1
MAX_COUNTED = 2 * (1 + MAX_DRAFT_NODES)  # for a sequence in a step: its new tokens, and those that they push out

# A sequence with penalties, biases or `min_tokens` has token counts: int32 [2, vocabulary]. The first half holds the
# marks below, where a token's count is in units of ONCE_IN_ANSWER. The second half holds the float32 logit biases.
# If the penalties have a window, exactly the tokens in that window count as the answer's.
IN_PROMPT = 1
IS_STOP = 2
ONCE_IN_ANSWER = 4

ROW_PARAMS = np.dtype(
    [
        *((name, np.float32) for name in ("temperature", "top_p", "min_p", "repetition", "frequency", "presence")),
        ("top_k", np.int32),  # 0 keeps every token
        ("key_low", np.int32),  # These two seed the row's Gumbel noise.
        ("key_high", np.int32),
        ("counts_row", np.int32),  # its sequence's row of `TokenCounts.table`, or NO_ROW
        ("too_early", np.int32),  # whether `min_tokens` is still unmet, so that stop tokens are a last resort
        ("parent", np.int32),  # for a draft node, its parent's row. The tokens on its path count as the answer's.
        ("token", np.int32),  # a draft node's own
        ("leaves_window", np.int32),  # the token that a draft node pushes out of the penalties' window, or -1
        ("mask", np.int32),  # its row of `SamplingMetadata.masks`, or NO_ROW
        ("scored", np.int32),  # the token whose logprob to report; -1 for the sampled token
    ]
)
_GREEDY = np.zeros(1, ROW_PARAMS)
_GREEDY["top_p"] = 1
_GREEDY["repetition"] = 1
_GREEDY["counts_row"] = NO_ROW
_GREEDY["parent"] = NO_ROW
_GREEDY["mask"] = NO_ROW
_GREEDY["scored"] = -1
_GREEDY["leaves_window"] = -1


@dataclass(slots=True)
class SamplingMetadata:
    """How to sample each row of logits. The runner keeps the token counts, and first applies the last two fields."""

    row_params: np.ndarray  # [row] of ROW_PARAMS
    top: int = 0  # how many of each row's likeliest tokens to report
    wants_logprobs: bool = False  # whether to report a logprob for each row
    masks: np.ndarray | None = None  # int32 [mask, word]. Token t is allowed if bit t % 32 of word t // 32 is set.
    initial_counts: dict[int, np.ndarray] = field(default_factory=dict)  # token counts to upload whole, by counts row
    # int64: for each token that an answer has gained, counts row * 2 * vocabulary + token. For one that has left the
    # penalties' window, the bitwise complement of that.
    count_updates: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    @classmethod
    def of(cls, rows: int, top: int = 0, **row_params: object) -> "SamplingMetadata":
        """Greedy sampling, except for the given fields of ROW_PARAMS."""
        sampling = cls(_GREEDY.repeat(rows), top)
        for name, value in row_params.items():
            sampling.row_params[name] = value
        return sampling


@dataclass(frozen=True, slots=True)
class StepOutput:
    """Logprobs are the model's own, before penalties, masks and temperature. Arrays are int32 and float32."""

    tokens: np.ndarray  # [row]
    logprobs: np.ndarray | None = None  # [row], if `SamplingMetadata.wants_logprobs`
    top_tokens: np.ndarray | None = None  # [row, top], likeliest first, if `SamplingMetadata.top`
    top_logprobs: np.ndarray | None = None
    hidden: np.ndarray | None = None  # [pooled node, value]: after the last norm, or the `pooled_layers` side by side


def new_token_counts(
    vocab_size: int, prompt: np.ndarray, answer: np.ndarray, stops: np.ndarray, biased: np.ndarray, biases: np.ndarray
) -> np.ndarray:
    counts_row = np.zeros((2, vocab_size), np.int32)
    marks = counts_row[0]
    marks[prompt] = IN_PROMPT
    marks[stops] |= IS_STOP
    np.add.at(marks, answer, ONCE_IN_ANSWER)
    logit_biases = counts_row[1].view(np.float32)
    logit_biases[biased] = biases
    return counts_row
