"""Each row's top k tokens, which token recycling needs for every node. torch takes several times as long."""

import numpy as np

from lookup.jit import entry_point, kernel
from lookup.runners.cpu.simd import LANES, exp, lane_max, lane_sum, load, maximum, splat

_RUN = 8 * LANES  # Few runs hold a candidate, so most are passed over whole.


@entry_point
def rank(logits: np.ndarray, tokens: np.ndarray, logprobs: np.ndarray) -> None:
    """Fill `tokens` and `logprobs`, likeliest first."""
    for row in range(len(logits)):
        values = logprobs[row]
        top_k(logits[row], tokens[row], values)
        log_total = values[0] + np.log(exp_sum(logits[row], values[0]))
        for place in range(len(values)):
            values[place] -= log_total


@kernel
def top_k(scores: np.ndarray, best: np.ndarray, values: np.ndarray) -> None:
    """Fill `best` with the places of the highest scores, and `values` with those scores. NaN is never among them."""
    size = len(scores)
    last = len(best) - 1
    whole = size - size % _RUN
    for place in range(last + 1):
        best[place] = 0
        values[place] = -np.inf
    for start in range(0, size, _RUN):
        if start < whole:
            peaks = load(scores, start)
            for i in range(LANES, _RUN, LANES):
                peaks = maximum(peaks, load(scores, start + i))
            if not lane_max(peaks) > values[last]:
                continue
        for token in range(start, min(start + _RUN, size)):
            if scores[token] > values[last]:
                place = last
                while place and values[place - 1] < scores[token]:
                    best[place] = best[place - 1]
                    values[place] = values[place - 1]
                    place -= 1
                best[place] = token
                values[place] = scores[token]


@kernel
def exp_sum(scores: np.ndarray, peak: np.float32) -> np.float32:
    """The sum of `exp(score - peak)`."""
    whole = len(scores) - len(scores) % _RUN
    totals = splat(0.0)
    for i in range(0, whole, LANES):
        totals = totals + exp(load(scores, i) - splat(peak))
    total: np.float32 = lane_sum(totals)
    for i in range(whole, len(scores)):
        total += np.exp(scores[i] - peak)
    return total
