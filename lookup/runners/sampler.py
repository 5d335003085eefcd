"""The reference sampler, in torch. The transformers runner uses it, and the native kernels are tested against it.

It samples by the Gumbel-max trick: the token is the argmax of the logits plus Gumbel noise. The noise is a hash of the
row's key and the token. So a sample depends on nothing else in the batch, and rounding in the logits can change it only
at a near-tie.
"""

import functools

import numpy as np
import torch

from lookup.runners.sampling import (
    GREEDY_BELOW,
    IS_STOP,
    LAST_RESORT,
    NO_ROW,
    NOT_A_NUMBER,
    ONCE_IN_ANSWER,
    SamplingMetadata,
    StepOutput,
)

MIXERS = 0x2C1B3C6D, 0x297A2D39, 0x5BD1E995  # of the noise's hash
_SHORTLIST = 256
_BLOCK = 128


class TokenCounts:
    """The sequences' token counts for penalties, on the runner's device.

    `table` is int32 [counts row, 2, vocabulary]. It is reallocated only when a row beyond its end is opened.
    """

    def __init__(self, vocab_size: int, device: torch.device, count: int = 0) -> None:
        self.table = torch.zeros(count, 2, vocab_size, dtype=torch.int32, device=device)

    def open(self, initial_counts: dict[int, np.ndarray]) -> None:
        for number, counts_row in initial_counts.items():
            if number >= len(self.table):
                self.table = torch.cat([self.table, self.table.new_zeros(number + 1, *counts_row.shape)])
            self.table[number].copy_(torch.from_numpy(counts_row))

    def update(self, sampling: SamplingMetadata) -> None:
        self.open(sampling.initial_counts)
        if len(sampling.count_updates):
            removed = sampling.count_updates < 0
            cells = np.where(removed, ~sampling.count_updates, sampling.count_updates)
            amounts = np.where(removed, -ONCE_IN_ANSWER, ONCE_IN_ANSWER).astype(np.int32)
            self.table.view(-1).index_add_(0, _upload(cells, self.table), _upload(amounts, self.table))


def sample(logits: torch.Tensor, sampling: SamplingMetadata, token_counts: TokenCounts | None = None) -> StepOutput:
    """Sample a token from each row. `logits` is overwritten."""
    logits = logits.float()
    row_params = sampling.row_params
    non_finite = ~logits.amax(-1).isfinite()
    logprobs = logits.log_softmax(-1) if sampling.top or sampling.wants_logprobs else None
    if token_counts:
        token_counts.update(sampling)
        _apply_penalties(logits, row_params, token_counts.table)
    if sampling.masks is not None:
        _apply_masks(logits, row_params["mask"], sampling.masks)
    if len(random := np.flatnonzero(row_params["temperature"] >= GREEDY_BELOW)):
        rows = _upload(random, logits)
        logits[rows] = _filter_and_add_noise(logits[rows], row_params[random])
    tokens = _argmax(logits).masked_fill(non_finite, NOT_A_NUMBER).int().cpu().numpy()
    return StepOutput(tokens) if logprobs is None else with_logprobs(tokens, logprobs, sampling)


def with_logprobs(tokens: np.ndarray, logprobs: torch.Tensor, sampling: SamplingMetadata) -> StepOutput:
    chosen = top_tokens = top_logprobs = None
    if sampling.wants_logprobs:
        scored = np.where(sampling.row_params["scored"] < 0, tokens.clip(0), sampling.row_params["scored"])
        chosen = logprobs.gather(1, _upload(scored[:, None], logprobs).long())[:, 0].cpu().numpy()
    if sampling.top:
        values, places = _top(logprobs, sampling.top)
        top_tokens = places.int().cpu().numpy()
        top_logprobs = values.cpu().numpy()
    return StepOutput(tokens, logprobs=chosen, top_tokens=top_tokens, top_logprobs=top_logprobs)


def _upload(array: np.ndarray, beside: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(array.copy()).to(beside.device, non_blocking=True)


def _columns(row_params: np.ndarray, beside: torch.Tensor, *names: str) -> list[torch.Tensor]:
    return [_upload(row_params[name], beside)[:, None] for name in names]


def _argmax(scores: torch.Tensor) -> torch.Tensor:
    if scores.device.type == "cpu":  # torch's is not vectorised there
        return torch.from_numpy(scores.numpy().argmax(-1))
    return scores.argmax(-1)


def _top(scores: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """`topk`. On a CPU it is several times faster to look only in the blocks with the highest maxima."""
    rows, size = scores.shape
    if scores.device.type != "cpu" or size % _BLOCK or size < 4 * count * _BLOCK:
        return scores.topk(min(count, size))
    blocks = scores.view(rows, size // _BLOCK, _BLOCK)
    best = blocks.amax(-1).topk(count).indices
    values, places = blocks[torch.arange(rows)[:, None], best].flatten(1).topk(count)
    return values, best.gather(1, places // _BLOCK) * _BLOCK + places % _BLOCK


def _apply_masks(logits: torch.Tensor, numbers: np.ndarray, masks: np.ndarray) -> None:
    """`numbers` has each row's mask. Many rows may share one."""
    masked = np.flatnonzero(numbers != NO_ROW)
    rows = _upload(masked, logits)
    shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
    bits = (_upload(masks, logits)[:, :, None] >> shifts & 1).flatten(1)
    barred = bits[:, : logits.shape[1]] == 0  # [mask, token]
    logits[rows] = logits[rows].masked_fill_(barred[_upload(numbers[masked], logits)], -torch.inf)


def _apply_penalties(logits: torch.Tensor, row_params: np.ndarray, table: torch.Tensor) -> None:
    """Penalties, biases and `min_tokens`, for each draft node as if its path had been generated."""
    if not len(adjusted := np.flatnonzero(row_params["counts_row"] != NO_ROW)):
        return
    params = row_params[adjusted]
    rows = _upload(adjusted, logits)
    marks, biases = table[_upload(params["counts_row"], logits)].unbind(1)
    # Walk from each draft node up to its root, and count the tokens on the way. `marks` is a copy.
    places = np.arange(len(params))
    nodes = adjusted
    while (drafted := row_params["parent"][nodes] != NO_ROW).any():
        places = places[drafted]
        nodes = nodes[drafted]
        marks[_upload(places, logits), _upload(row_params["token"][nodes], logits)] += ONCE_IN_ANSWER
        if (full := row_params["leaves_window"][nodes] >= 0).any():
            marks[_upload(places[full], logits), _upload(row_params["leaves_window"][nodes[full]], logits)] -= (
                ONCE_IN_ANSWER
            )
        nodes = row_params["parent"][nodes]

    repetition, frequency, presence, too_early = _columns(
        params, logits, "repetition", "frequency", "presence", "too_early"
    )
    x = logits[rows]
    counts = marks // ONCE_IN_ANSWER
    x = torch.where(marks & ~IS_STOP == 0, x, torch.where(x > 0, x / repetition, x * repetition))
    bias = biases.view(torch.float32) - (frequency * counts + presence * (counts > 0))
    logits[rows] = x + bias.masked_fill((marks & IS_STOP) * too_early != 0, LAST_RESORT)


def _filter_and_add_noise(logits: torch.Tensor, row_params: np.ndarray) -> torch.Tensor:
    """Scores whose argmax is a sample from the filtered distribution."""
    temperature, top_k, top_p, min_p = _columns(row_params, logits, "temperature", "top_k", "top_p", "min_p")
    scores = (logits - logits.amax(-1, keepdim=True)) / temperature
    if largest := min(int(row_params["top_k"].max()), scores.shape[1]):
        floor = scores.topk(largest).values.gather(1, top_k.clamp(1, largest).long() - 1)
        scores.masked_fill_((scores < floor) & (top_k > 0), -torch.inf)
    if len(cut := np.flatnonzero(row_params["top_p"] < 1)):
        where = _upload(cut, scores)
        scores[where] = _keep_nucleus(scores[where], top_p[where])
    if row_params["min_p"].any():
        scores.masked_fill_(scores < min_p.log(), -torch.inf)
    low, high = _columns(row_params, logits, "key_low", "key_high")
    return scores.add_(_gumbel(low, high, scores.shape[1]))


def _keep_nucleus(scores: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    """A token stays if the likelier ones together have less than `top_p`."""
    probabilities = scores.softmax(-1)
    ranked = probabilities.topk(min(_SHORTLIST, scores.shape[1])).values  # The nucleus is nearly always short.
    if (ranked.cumsum(-1)[:, -1:] < top_p).any():
        ranked = probabilities.sort(descending=True).values
    last = (ranked.cumsum(-1) < top_p).sum(-1, keepdim=True).clamp_(max=ranked.shape[1] - 1)
    return scores.masked_fill_(probabilities < ranked.gather(1, last), -torch.inf)


@functools.cache
def token_salts(vocab_size: int, device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(2**31), 2**31, (vocab_size,), dtype=torch.int32, generator=generator).to(device)


def _gumbel(key_low: torch.Tensor, key_high: torch.Tensor, vocab_size: int) -> torch.Tensor:
    # Two keyed rounds of multiply and fold. int32 wraps around, and is several times faster than int64.
    bits = (token_salts(vocab_size, key_low.device) ^ key_low).mul_(MIXERS[0])
    bits = bits.bitwise_xor_(bits >> 15).add_(key_high).mul_(MIXERS[1])
    bits = bits.bitwise_xor_(bits >> 14).mul_(MIXERS[2]).bitwise_and_(2**31 - 1)
    # A rare token wins only with `uniform` near 0, which is where floats are finest.
    uniform = bits.float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()
