"""The one sampler, in torch, so that logits never leave the device.

A draw is the argmax of the logits plus Gumbel noise, and the noise is a hash of the row's key and the token. So a
draw depends on nothing else in the batch, and rounding in the logits can change it only at a near-tie.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

GREEDY_BELOW = 1e-5
VARIANT_TOP = 8  # the largest `Sampling.top` that a variant serves
_RECIPE_TOP_K = 128
_SHORTLIST = 256
_BLOCK = 128


@dataclass(frozen=True, slots=True)
class Cells:
    """A value for some (row, token) pairs of the logits. No pair appears twice."""

    rows: np.ndarray
    tokens: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, slots=True)
class Masks:
    """The tokens that some rows may draw: token t is bit t % 32 of the int32 word t // 32."""

    rows: np.ndarray
    words: np.ndarray


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to draw from each row of logits. Steps may share its arrays, so a runner must not write to them."""

    temperature: np.ndarray  # float32
    top_p: np.ndarray  # float32
    top_k: np.ndarray  # int64; 0 keeps every token
    min_p: np.ndarray  # float32
    keys: np.ndarray  # int32 [row, 2]: the row's randomness
    penalties: Cells | None = None  # divide a positive logit, and multiply a negative one
    biases: Cells | None = None  # added after the penalties
    masks: Masks | None = None
    top: int = 0  # how many of each row's likeliest tokens to report
    scored: np.ndarray | None = None  # int64: the token whose logprob to report for each row; -1 for its draw

    @classmethod
    def greedy(cls, rows: int, top: int = 0) -> "Sampling":
        zeros = np.zeros(rows, np.float32)
        return cls(zeros, zeros + 1, np.zeros(rows, np.int64), zeros, np.zeros((rows, 2), np.int32), top=top)

    @property
    def takes_the_maximum(self) -> bool:
        """Whether every draw is just its row's highest logit."""
        adjusted = self.penalties or self.biases or self.masks
        return not adjusted and max(self.temperature.tolist(), default=0) < GREEDY_BELOW

    def part(self, start: int, stop: int) -> "Sampling":
        """For these rows alone."""

        def within(rows: np.ndarray, *others: np.ndarray) -> list[np.ndarray]:
            kept = (start <= rows) & (rows < stop)
            return [rows[kept] - start, *(other[kept] for other in others)]

        temperature, top_p, top_k, min_p, keys = (
            rule[start:stop] for rule in (self.temperature, self.top_p, self.top_k, self.min_p, self.keys)
        )
        penalties, biases = (
            cells and Cells(*within(cells.rows, cells.tokens, cells.values)) for cells in (self.penalties, self.biases)
        )
        masks = self.masks and Masks(*within(self.masks.rows, self.masks.words))
        scored = None if self.scored is None else self.scored[start:stop]
        return Sampling(temperature, top_p, top_k, min_p, keys, penalties, biases, masks, self.top, scored)


class SamplerVariant(NamedTuple):
    """Which stages some row needs. A variant's operations don't depend on the data, so a graph can hold them."""

    random: bool
    top_k: bool
    top_p: bool
    reports: bool  # logprobs and the likeliest tokens

    @classmethod
    def of(cls, sampling: Sampling) -> "SamplerVariant | None":
        """None if the rows need `sample`."""
        if sampling.penalties or sampling.biases or sampling.masks or sampling.top > VARIANT_TOP:
            return None
        random, reports = sampling.temperature >= GREEDY_BELOW, sampling.top > 0 or sampling.scored is not None
        if not random.any():
            return cls(False, False, False, reports)
        if (top_k := int(sampling.top_k[random].max())) > _RECIPE_TOP_K:
            return None
        return cls(True, top_k > 0, bool(sampling.top_p[random].min() < 1), reports)


VARIANTS = tuple(  # the one that needs most memory first
    SamplerVariant(random, top_k, top_p, reports)
    for random, top_k, top_p, reports in itertools.product((True, False), repeat=4)
    if random or not (top_k or top_p)
)


@dataclass(frozen=True, slots=True)
class Draws:
    """Logprobs are the model's own, before penalties, masks and temperature."""

    tokens: np.ndarray  # [row]
    logprobs: np.ndarray | None = None  # [row], where `Sampling.scored` asks
    top_tokens: np.ndarray | None = None  # [row, top], likeliest first, where `Sampling.top` asks
    top_logprobs: np.ndarray | None = None


def sample(logits: torch.Tensor, sampling: Sampling) -> Draws:
    """Draw a token from each row. `logits` is overwritten."""
    logits = logits.float()
    logprobs = logits.log_softmax(-1) if sampling.top or sampling.scored is not None else None
    _adjust(logits, sampling)
    if len(random := np.flatnonzero(sampling.temperature >= GREEDY_BELOW)):
        rows = _upload(random, logits)
        logits[rows] = _perturb(logits[rows], sampling, random)
    tokens = _argmax(logits)

    chosen = top_tokens = top_logprobs = None
    if logprobs is not None and sampling.scored is not None:
        chosen = _score(logprobs, tokens, _upload(sampling.scored, logits)).cpu().numpy()
    if logprobs is not None and sampling.top:
        top_logprobs, top_tokens = (part.cpu().numpy() for part in _top(logprobs, sampling.top))
    return Draws(tokens.cpu().numpy(), chosen, top_tokens, top_logprobs)


def sample_in_parts(logits: Callable[[int, int], torch.Tensor], sampling: Sampling, most: int) -> Draws:
    """`sample`, with at most `most` rows in memory. `logits` computes the rows from a start to a stop."""
    rows = len(sampling.temperature)
    if rows <= most:
        return sample(logits(0, rows), sampling)
    spans = [(start, min(start + most, rows)) for start in range(0, rows, most)]
    parts = [sample(logits(*span), sampling.part(*span)) for span in spans]
    fields = {name: [getattr(part, name) for part in parts] for name in Draws.__slots__}
    return Draws(**{name: np.concatenate(arrays) for name, arrays in fields.items() if arrays[0] is not None})


def draw_by_variant(
    logits: torch.Tensor,
    variant: SamplerVariant,
    temperature: torch.Tensor,
    top_k: torch.Tensor,
    top_p: torch.Tensor,
    min_p: torch.Tensor,
    keys: torch.Tensor,
    scored: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    """The draws of `sample`, as the fields of `Draws`, without a word to the host. The four rules are [row, 1]."""
    logits = scores = logits.float()
    if variant.random:  # Every row takes every stage. Greedy rows then go back to their logits.
        scores = _cool(logits, temperature.clamp(min=GREEDY_BELOW))
        if variant.top_k:
            _keep_top_k(scores, top_k, _RECIPE_TOP_K)
        if variant.top_p:
            _keep_nucleus(scores, top_p.masked_fill(top_p >= 1, torch.inf), shortlist=False)
        _keep_min_p(scores, min_p)
        scores = torch.where(temperature >= GREEDY_BELOW, scores.add_(_gumbel(keys, logits.shape[1])), logits)
    tokens = scores.argmax(-1)
    if not variant.reports:
        return (tokens,)
    logprobs = logits.log_softmax(-1)
    top_logprobs, top_tokens = logprobs.topk(min(VARIANT_TOP, logits.shape[1]))
    return tokens, _score(logprobs, tokens, scored), top_tokens, top_logprobs


def _score(logprobs: torch.Tensor, tokens: torch.Tensor, scored: torch.Tensor) -> torch.Tensor:
    return logprobs.gather(1, torch.where(scored < 0, tokens, scored)[:, None])[:, 0]


def _upload(array: np.ndarray, beside: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(array).to(beside.device, non_blocking=True)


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


def _adjust(logits: torch.Tensor, sampling: Sampling) -> None:
    if cells := sampling.penalties:
        where, factors = (_upload(cells.rows, logits), _upload(cells.tokens, logits)), _upload(cells.values, logits)
        seen = logits[where]
        logits[where] = torch.where(seen > 0, seen / factors, seen * factors)
    if cells := sampling.biases:
        logits[_upload(cells.rows, logits), _upload(cells.tokens, logits)] += _upload(cells.values, logits)
    if masks := sampling.masks:
        rows, shifts = _upload(masks.rows, logits), torch.arange(32, dtype=torch.int32, device=logits.device)
        bits = (_upload(masks.words, logits)[:, :, None] >> shifts & 1).flatten(1)[:, : logits.shape[1]]
        logits[rows] = logits[rows].masked_fill(bits == 0, -torch.inf)


def _perturb(logits: torch.Tensor, sampling: Sampling, rows: np.ndarray) -> torch.Tensor:
    """Scores whose argmax is a draw from the filtered distribution."""
    logits = _cool(logits, _upload(sampling.temperature[rows, None], logits))
    top_k, top_p, min_p = sampling.top_k[rows], sampling.top_p[rows], sampling.min_p[rows]
    if top_k.any():
        _keep_top_k(logits, _upload(top_k[:, None], logits), int(top_k.max()))
    if len(cut := np.flatnonzero(top_p < 1)):
        where = _upload(cut, logits)
        logits[where] = _keep_nucleus(logits[where], _upload(top_p[cut, None], logits), logits.device.type == "cpu")
    if min_p.any():
        _keep_min_p(logits, _upload(min_p[:, None], logits))
    return logits.add_(_gumbel(_upload(sampling.keys[rows], logits), logits.shape[1]))


def _cool(logits: torch.Tensor, temperature: torch.Tensor) -> torch.Tensor:
    return (logits - logits.amax(-1, keepdim=True)) / temperature


def _keep_top_k(logits: torch.Tensor, top_k: torch.Tensor, largest: int) -> None:
    ranked = logits.topk(min(largest, logits.shape[1])).values
    floor = ranked.gather(1, top_k.clamp(1, ranked.shape[1]) - 1)
    logits.masked_fill_((logits < floor) & (top_k > 0), -torch.inf)


def _keep_min_p(logits: torch.Tensor, min_p: torch.Tensor) -> None:
    logits.masked_fill_(logits < min_p.log(), -torch.inf)


def _keep_nucleus(logits: torch.Tensor, top_p: torch.Tensor, shortlist: bool) -> torch.Tensor:
    probabilities = logits.softmax(-1)
    # Sorting a vocabulary takes a CPU milliseconds, and the nucleus is nearly always short.
    short = shortlist and logits.shape[1] > _SHORTLIST
    ranked = probabilities.topk(_SHORTLIST).values if short else None
    if ranked is None or (ranked.cumsum(-1)[:, -1:] < top_p).any():
        ranked = probabilities.sort(descending=True).values
    last = (ranked.cumsum(-1) < top_p).sum(-1, keepdim=True).clamp_(max=ranked.shape[1] - 1)
    return logits.masked_fill_(probabilities < ranked.gather(1, last), -torch.inf)


@functools.cache
def _token_salts(vocab_size: int, device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(2**31), 2**31, (vocab_size,), dtype=torch.int32, generator=generator).to(device)


def _gumbel(keys: torch.Tensor, vocab_size: int) -> torch.Tensor:
    # Two keyed rounds of multiply and fold. int32 wraps around, and is several times faster than int64.
    bits = (_token_salts(vocab_size, keys.device) ^ keys[:, :1]).mul_(0x2C1B3C6D)
    bits = bits.bitwise_xor_(bits >> 15).add_(keys[:, 1:]).mul_(0x297A2D39)
    bits = bits.bitwise_xor_(bits >> 14).mul_(0x5BD1E995).bitwise_and_(2**31 - 1)
    # A rare token wins only with `uniform` near 0, which is where floats are finest.
    uniform = bits.float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()
