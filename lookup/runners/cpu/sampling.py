"""The Gumbel-max sampling of `sampler.sample`, in one compiled call. It sorts nothing, and takes few logarithms.

Top-p is applied by rejection. If the Gumbel-max winner among all tokens lies in the nucleus, it is the nucleus's winner
too. If not, no token that is as unlikely lies in the nucleus either, and the argmax is repeated over the likelier ones.
"""

import numpy as np

from lookup.jit import entry_point, kernel, typed_once
from lookup.runners.cpu.simd import LANES, exp, lane_max, lane_sum, load, maximum, splat, store
from lookup.runners.noise import uniform_noise
from lookup.runners.sampling import GREEDY_BELOW, IS_STOP, LAST_RESORT, NO_ROW, NOT_A_NUMBER, ONCE_IN_ANSWER

_F = np.float32


def new_scratch(vocab_size: int) -> np.ndarray:
    return np.zeros((3, vocab_size + LANES), np.float32)


@typed_once
@entry_point
def sample_tokens(
    logits: np.ndarray,
    row_params: np.ndarray,
    token_counts: np.ndarray,
    count_updates: np.ndarray,
    masks: np.ndarray,
    salts: np.ndarray,
    scratch: np.ndarray,
    tokens: np.ndarray,
) -> None:
    """Fill `tokens`. `logits` is overwritten."""
    size = logits.shape[1]
    for entry in count_updates:
        cell = entry if entry >= 0 else ~entry
        token_counts[cell // (2 * size), 0, cell % (2 * size)] += ONCE_IN_ANSWER if entry >= 0 else -ONCE_IN_ANSWER
    for row in range(len(logits)):
        scores = logits[row]
        params = row_params[row]
        peak, finite = _peak(scores)
        if not finite:
            tokens[row] = NOT_A_NUMBER
            continue
        if params["counts_row"] != NO_ROW:
            counts_row = token_counts[params["counts_row"]]
            marks = counts_row[0]
            biases = counts_row[1].view(np.float32)
            _count_path(marks, row_params, row, ONCE_IN_ANSWER)
            _apply_penalties(scores, params, marks, biases)
            _count_path(marks, row_params, row, -ONCE_IN_ANSWER)
        if params["mask"] != NO_ROW:
            _apply_mask(scores, masks[params["mask"]])
        if params["counts_row"] != NO_ROW or params["mask"] != NO_ROW:
            peak, _ = _peak(scores)
        if params["temperature"] < GREEDY_BELOW or peak == -np.inf:
            tokens[row] = _place_of(scores, peak)
        else:
            weights = scratch[0]
            uniforms = scratch[1]
            heap = scratch[2]
            tokens[row] = _sample_row(scores, peak, params, salts, weights, uniforms, heap)


@kernel
def _peak(scores: np.ndarray) -> tuple[float, bool]:
    """The highest score, and whether all are finite."""
    whole = len(scores) // LANES * LANES
    peaks = splat(-np.inf)
    totals = splat(0.0)
    for i in range(0, whole, LANES):
        peaks = maximum(peaks, load(scores, i))
        totals = totals + load(scores, i)
    peak = lane_max(peaks)
    total = lane_sum(totals)
    for i in range(whole, len(scores)):
        peak = max(peak, scores[i])
        total = total + scores[i]
    return peak, np.isfinite(total)


@kernel
def _place_of(scores: np.ndarray, peak: float) -> int:
    place = 0
    while place + LANES < len(scores) and lane_max(load(scores, place)) < peak:
        place += LANES
    while place + 1 < len(scores) and scores[place] != peak:
        place += 1
    return place


@kernel
def _apply_mask(scores: np.ndarray, words: np.ndarray) -> None:
    """A mask of suppressed tokens bars few, so most of its words can be skipped."""
    for index in range((len(scores) + 31) // 32):
        word = words[index]
        if word != -1:
            part = scores[32 * index : 32 * index + 32]
            for bit in range(len(part)):
                part[bit] = part[bit] if word >> bit & 1 else -np.inf


@kernel
def _count_path(marks: np.ndarray, row_params: np.ndarray, row: int, amount: int) -> None:
    """Add `amount` to the count of each draft token on the path to this row."""
    while row_params[row]["parent"] != NO_ROW:
        marks[row_params[row]["token"]] += amount
        if row_params[row]["leaves_window"] >= 0:
            marks[row_params[row]["leaves_window"]] -= amount
        row = row_params[row]["parent"]


@kernel
def _apply_penalties(scores: np.ndarray, params: np.void, marks: np.ndarray, biases: np.ndarray) -> None:
    repetition = params["repetition"]
    frequency = params["frequency"]
    presence = params["presence"]
    barred = IS_STOP * params["too_early"]
    for token in range(len(scores)):
        x = scores[token]
        mark = marks[token]
        penalised = x / repetition if x > 0 else x * repetition
        count = _F(mark // ONCE_IN_ANSWER)
        bias = biases[token] - (frequency * count + (presence if count > 0 else _F(0)))
        scores[token] = (penalised if mark & ~IS_STOP else x) + (_F(LAST_RESORT) if mark & barred else bias)


@kernel
def _sample_row(
    scores: np.ndarray,
    peak: float,
    params: np.void,
    salts: np.ndarray,
    weights: np.ndarray,
    uniforms: np.ndarray,
    heap: np.ndarray,
) -> int:
    size = len(scores)
    temperature = params["temperature"]
    low = params["key_low"]
    high = params["key_high"]
    for token in range(size):
        scores[token] = (scores[token] - peak) / temperature

    # With top-k, only the tokens that pass it get a weight and noise. They move to the front, in order.
    floor = _F(-np.inf)
    kept = heap.view(np.int32)
    filtered = 0 < params["top_k"] < size
    if filtered:
        floor = _F(_kth_highest(scores, heap[: params["top_k"]]))
        size = _keep_at_least(scores, floor, kept)
        scores = scores[:size]
        for place in range(size):
            uniforms[place] = uniform_noise(salts[kept[place]], low, high)
    else:
        for token in range(size):
            uniforms[token] = uniform_noise(salts[token], low, high)
    for place in range(size):
        weights[place] = scores[place]
    for place in range(0, size, LANES):
        store(weights, place, exp(load(weights, place)))

    nucleus = params["top_p"] * _mass(scores, weights, floor) if params["top_p"] < 1 else 0.0
    floor = max(floor, np.log(params["min_p"]))
    while True:
        winner = _gumbel_argmax(scores, weights, uniforms, floor)
        floor = np.nextafter(scores[winner], _F(1))
        if params["top_p"] >= 1 or floor > 0 or _mass(scores, weights, floor) < nucleus:
            return int(kept[winner]) if filtered else winner


@kernel
def _keep_at_least(scores: np.ndarray, floor: np.float32, kept: np.ndarray) -> int:
    """Move the scores of at least `floor` to the front, and write their tokens to `kept`. Returns their number."""
    count = 0
    for start in range(0, len(scores), LANES):
        if start + LANES > len(scores) or lane_max(load(scores, start)) >= floor:
            for token in range(start, min(start + LANES, len(scores))):
                if scores[token] >= floor:
                    scores[count] = scores[token]
                    kept[count] = token
                    count += 1
    return count


@kernel
def _gumbel_argmax(scores: np.ndarray, weights: np.ndarray, uniforms: np.ndarray, floor: float | np.float32) -> int:
    """The argmax of score plus Gumbel noise, among the scores of at least `floor`.

    The noise is at most -log(uniform). That bound rules out most tokens with one multiplication and no logarithm.
    """
    winner = 0
    best = _F(-np.inf)
    threshold = _F(0)
    for token in range(len(scores)):
        if weights[token] > uniforms[token] * threshold and scores[token] >= floor:
            noisy = scores[token] - np.log(-np.log1p(-uniforms[token]))
            if noisy > best:
                winner = token
                best = noisy
                threshold = np.exp(noisy) * _F(0.999)
    return winner


@kernel
def _mass(scores: np.ndarray, weights: np.ndarray, floor: float | np.float32) -> float:
    total = 0.0
    for token in range(len(scores)):
        total += float(weights[token]) if scores[token] >= floor else 0.0
    return total


@kernel
def _kth_highest(scores: np.ndarray, heap: np.ndarray) -> float:
    """k is the length of `heap`, a min-heap of the highest scores so far."""
    for place in range(len(heap)):
        heap[place] = -np.inf
    for score in scores:
        if score > heap[0]:
            place = 0
            while 2 * place + 1 < len(heap):
                child = 2 * place + 1
                child += child + 1 < len(heap) and heap[child + 1] < heap[child]
                if heap[child] >= score:
                    break
                heap[place] = heap[child]
                place = child
            heap[place] = score
    return heap[0]  # type: ignore[no-any-return]
