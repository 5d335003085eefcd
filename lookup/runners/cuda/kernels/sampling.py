"""`sampler.sample` in two kernels, which read every rule on the device. They sort nothing.

`_survey` reads each row once, a block to a program. It applies penalties, biases and the mask, and leaves a few figures
for each block. `_draw` has a program for each row, and goes back only to the blocks that those figures point to:

    greedy, or a temperature alone    one block at most
    each token reported, or of top_k  one block
    top_k, min_p and top_p            for each, the blocks that reach the cut. top_p again for each draw that it rejects
    top_k above SHORTLIST             the blocks that reach the cut, 32 times more

The winner among all tokens is the nucleus's too, if it lies in the nucleus. If not, only the likelier ones draw again.
"""

from types import SimpleNamespace

import torch
import triton
import triton.language as tl

from lookup.limits import MAX_TOP
from lookup.runners import sampling
from lookup.runners.sampler import MIXERS

BLOCK = 1024
SHORTLIST = tl.constexpr(128)


# A rule's columns, and the constants of the rules, as a kernel can read them.
def _columns(names: str) -> list[tl.constexpr]:
    return [tl.constexpr((sampling.ROW_PARAMS.names or ()).index(name)) for name in names.split()]


_TEMPERATURE, _TOP_P, _MIN_P, _TOP_K, _KEY_LOW, _KEY_HIGH = _columns("temperature top_p min_p top_k key_low key_high")
_REPETITION, _FREQUENCY, _PRESENCE, _TOO_EARLY = _columns("repetition frequency presence too_early")
_COUNTS_ROW, _PARENT, _TOKEN, _LEAVING, _MASK, _SCORED = _columns("tally parent token leaving mask scored")
_WIDTH, _TOP = tl.constexpr(sampling.ROW_PARAMS.itemsize // 4), tl.constexpr(MAX_TOP)
_GREEDY_BELOW, _LAST_RESORT = tl.constexpr(sampling.GREEDY_BELOW), tl.constexpr(sampling.LAST_RESORT)
_IS_STOP, _ONCE = tl.constexpr(sampling.IS_STOP), tl.constexpr(sampling.ONCE_IN_ANSWER)
_NOT_A_NUMBER = tl.constexpr(sampling.NOT_A_NUMBER)
_MIX_1, _MIX_2, _MIX_3 = map(tl.constexpr, MIXERS)
# A block's figures. Its mass, and its best score with noise, are relative to its own peak.
_RAW_PEAK, _RAW_MASS, _PEAK, _MASS, _NOISY, _WINNER, _FIGURES = map(tl.constexpr, range(7))
_NONE = tl.constexpr(-float("inf"))


def count_tokens(token_counts: torch.Tensor, inputs: SimpleNamespace) -> None:
    _count[(triton.cdiv(len(inputs.counted), BLOCK),)](token_counts, inputs.counted, inputs.sample_counts, BLOCK)


def draw(
    logits: torch.Tensor,
    first: int,
    inputs: SimpleNamespace,
    token_counts: torch.Tensor,
    masks: torch.Tensor,
    salts: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """For the step's rows from `first`. A row of `out` gets a token, its logprob, the likeliest, and their logprobs."""
    rows, size = logits.shape
    blocks = triton.cdiv(size, BLOCK)
    scores, figures = torch.empty_like(logits), logits.new_empty(rows, _FIGURES.value, blocks)
    shared = logits, scores, figures, inputs.row_params, inputs.sample_counts, salts, first
    _survey[(blocks, rows)](*shared, token_counts, masks, size, BLOCK)
    _draw[(rows,)](*shared, out, size, BLOCK, triton.next_power_of_2(blocks), num_warps=8)


@triton.jit  # type: ignore[untyped-decorator]
def _count(token_counts: tl.tensor, cells: tl.tensor, counts: tl.tensor, BLOCK: tl.constexpr) -> None:
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = place < tl.load(counts + 1)
    entry = tl.load(cells + place, real, 0)
    left = entry < 0
    tl.atomic_add(token_counts + tl.where(left, -1 - entry, entry), (1 - 2 * left.to(tl.int32)) * _ONCE, real)


@triton.jit(do_not_specialize=["first"])  # type: ignore[untyped-decorator]
def _survey(
    logits: tl.tensor,
    scores: tl.tensor,
    figures: tl.tensor,
    row_params: tl.tensor,
    counts: tl.tensor,
    salts: tl.tensor,
    first: tl.tensor,
    token_counts: tl.tensor,
    masks: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    block, row, blocks = tl.program_id(0), tl.program_id(1), (SIZE + BLOCK - 1) // BLOCK
    if first + row >= tl.load(counts):
        return
    rule, own = row_params + (first + row) * _WIDTH, figures + row * _FIGURES * blocks + block
    token = block * BLOCK + tl.arange(0, BLOCK)
    real = token < SIZE
    x = tl.load(logits + row * SIZE + token, real, _NONE)
    raw_peak = tl.max(x, 0)
    tl.store(own + _RAW_PEAK * blocks, raw_peak)
    tl.store(own + _RAW_MASS * blocks, tl.sum(tl.exp(x - tl.maximum(raw_peak, _LAST_RESORT)), 0))  # NaN if any is

    if tl.load(rule + _COUNTS_ROW) >= 0:
        counts_row = token_counts + tl.load(rule + _COUNTS_ROW).to(tl.int64) * 2 * SIZE
        marks, node = tl.load(counts_row + token, real, 0), first + row
        while tl.load(row_params + node * _WIDTH + _PARENT) >= 0:
            marks += tl.where(token == tl.load(row_params + node * _WIDTH + _TOKEN), _ONCE, 0)
            marks -= tl.where(token == tl.load(row_params + node * _WIDTH + _LEAVING), _ONCE, 0)
            node = tl.load(row_params + node * _WIDTH + _PARENT)
        repetition, count = _real(rule + _REPETITION), (marks // _ONCE).to(tl.float32)
        x = tl.where((marks | _IS_STOP) == _IS_STOP, x, tl.where(x > 0, x / repetition, x * repetition))
        bias = tl.load(counts_row + SIZE + token, real, 0).to(tl.float32, bitcast=True)
        bias -= _real(rule + _FREQUENCY) * count + tl.where(count > 0, _real(rule + _PRESENCE), 0.0)
        x += tl.where((marks & _IS_STOP) * tl.load(rule + _TOO_EARLY) != 0, _LAST_RESORT, bias)
    if tl.load(rule + _MASK) >= 0:
        words = tl.load(masks + tl.load(rule + _MASK) * ((SIZE + 31) // 32) + token // 32, real, 0)
        x = tl.where((words >> (token & 31) & 1) != 0, x, _NONE)
    peak, winner = tl.max(x, 0), tl.argmax(x, 0)
    tl.store(own + _PEAK * blocks, peak)

    if _real(rule + _TEMPERATURE) >= _GREEDY_BELOW:
        tl.store(scores + row * SIZE + token, x, real)
        scaled = tl.where(x > _NONE, (x - peak) / _real(rule + _TEMPERATURE), _NONE)
        noisy = scaled + _gumbel(rule, tl.load(salts + token, real, 0))
        winner = tl.argmax(noisy, 0)
        tl.store(own + _MASS * blocks, tl.sum(tl.exp(scaled), 0))
        tl.store(own + _NOISY * blocks, tl.max(noisy, 0))
    tl.store(own + _WINNER * blocks, winner.to(tl.float32))


@triton.jit(do_not_specialize=["first"])  # type: ignore[untyped-decorator]
def _draw(
    logits: tl.tensor,
    scores: tl.tensor,
    figures: tl.tensor,
    row_params: tl.tensor,
    counts: tl.tensor,
    salts: tl.tensor,
    first: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    row, blocks, block = tl.program_id(0), (SIZE + BLOCK - 1) // BLOCK, tl.arange(0, BLOCKS)
    if first + row >= tl.load(counts):
        return
    rule, own, real = row_params + (first + row) * _WIDTH, figures + row * _FIGURES * blocks, block < blocks
    logits, scores, out = logits + row * SIZE, scores + row * SIZE, out + (first + row) * (2 + 2 * _TOP)
    raw_peaks = tl.load(own + _RAW_PEAK * blocks + block, real, _NONE)
    raw_peak = tl.max(raw_peaks, 0)
    raw_mass = tl.sum(tl.load(own + _RAW_MASS * blocks + block, real, 0.0) * tl.exp(raw_peaks - raw_peak), 0)
    if (raw_mass > 0).to(tl.int32) == 0:  # Infinity has become NaN too.
        tl.store(out, _NOT_A_NUMBER)
        return

    peaks, temperature = tl.load(own + _PEAK * blocks + block, real, _NONE), _real(rule + _TEMPERATURE)
    peak, best = tl.max(peaks, 0), tl.argmax(peaks, 0)
    token = best * BLOCK + tl.load(own + _WINNER * blocks + best).to(tl.int32)
    if (temperature >= _GREEDY_BELOW) & (peak > _NONE):
        offsets = (peaks - peak) / temperature
        best = tl.argmax(tl.load(own + _NOISY * blocks + block, real, _NONE) + offsets, 0)
        token = best * BLOCK + tl.load(own + _WINNER * blocks + best).to(tl.int32)
        total = tl.sum(tl.load(own + _MASS * blocks + block, real, 0.0) * tl.exp(offsets), 0)
        token = _filter(scores, salts, rule, peaks, token, total, SIZE, BLOCK, BLOCKS)

    scored, normalizer = tl.load(rule + _SCORED), raw_peak + tl.log(raw_mass)
    logprob = tl.load(logits + tl.where(scored < 0, token, scored)) - normalizer
    tl.store(out, token)
    tl.store(out + 1, logprob.to(tl.int32, bitcast=True))
    rank, value, place = 0 * row, raw_peak, 0 * row - 1
    while rank < tl.load(counts + 2):
        value, place, raw_peaks = _next_highest(logits, raw_peaks, value, place, SIZE, BLOCK, BLOCKS)
        tl.store(out + 2 + rank, place)
        tl.store(out + 2 + _TOP + rank, (value - normalizer).to(tl.int32, bitcast=True))
        rank += 1


@triton.jit  # type: ignore[untyped-decorator]
def _filter(
    scores: tl.tensor,
    salts: tl.tensor,
    rule: tl.tensor,
    peaks: tl.tensor,
    token: tl.tensor,
    total: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    """`token` has won among all tokens, whose mass is `total`. Returns the winner among those that the filters keep."""
    peak, top_k, top_p = tl.max(peaks, 0), tl.load(rule + _TOP_K), _real(rule + _TOP_P)
    if (top_k > 0) & (top_k < SIZE):
        cut, heads, rank, place = peak, peaks, 0 * top_k, 0 * top_k - 1
        if top_k <= SHORTLIST:
            while rank < top_k:
                cut, place, heads = _next_highest(scores, heads, cut, place, SIZE, BLOCK, BLOCKS)
                rank += 1
            key = _key(cut)
        else:  # Settle the cut's bits one by one, from the sign down.
            key = 0 * top_k - 0x7FFFFFFF - 1
            while rank < 32:
                trial = key ^ (1 << 31 - rank)
                _, count, _winner = _scan(scores, salts, rule, peaks, trial, SIZE, BLOCK, BLOCKS)
                key, rank = tl.where(count >= top_k, trial, key), rank + 1
        total, _number, token = _scan(scores, salts, rule, peaks, key, SIZE, BLOCK, BLOCKS)

    floor = peak + _real(rule + _TEMPERATURE) * tl.log(_real(rule + _MIN_P))
    if tl.load(scores + token) < floor:
        _mass, _number, token = _scan(scores, salts, rule, peaks, _key(floor), SIZE, BLOCK, BLOCKS)
    rejected = top_p < 1
    while rejected:
        above = _key(tl.load(scores + token)) + 1
        mass, likelier, winner = _scan(scores, salts, rule, peaks, above, SIZE, BLOCK, BLOCKS)
        rejected = (likelier > 0) & (mass >= top_p * total)
        token = tl.where(rejected, winner, token)
    return token


@triton.jit  # type: ignore[untyped-decorator]
def _scan(
    scores: tl.tensor,
    salts: tl.tensor,
    rule: tl.tensor,
    peaks: tl.tensor,
    key: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    """The mass, the number and the winner of the tokens whose score has at least this key."""
    peak, lane, temperature = tl.max(peaks, 0), tl.arange(0, BLOCK), _real(rule + _TEMPERATURE)
    waiting = tl.where((_key(peaks) >= key) & (peaks > _NONE), tl.arange(0, BLOCKS), BLOCKS)
    mass, best = tl.full((BLOCK,), 0.0, tl.float32), tl.full((BLOCK,), _NONE, tl.float32)
    count, winner, block = 0 * lane, 0 * lane, tl.min(waiting, 0)
    while block < BLOCKS:
        token = block * BLOCK + lane
        x = tl.load(scores + token, token < SIZE, _NONE)
        kept = (_key(x) >= key) & (x > _NONE)
        scaled = tl.where(kept, (x - peak) / temperature, _NONE)
        noisy = scaled + _gumbel(rule, tl.load(salts + token, token < SIZE, 0))
        mass, count = mass + tl.exp(scaled), count + kept.to(tl.int32)
        winner, best = tl.where(noisy > best, token, winner), tl.maximum(noisy, best)
        block = tl.min(tl.where(waiting > block, waiting, BLOCKS), 0)
    return tl.sum(mass, 0), tl.sum(count, 0), tl.sum(tl.where(lane == tl.argmax(best, 0), winner, 0), 0)


@triton.jit  # type: ignore[untyped-decorator]
def _next_highest(
    row: tl.tensor,
    heads: tl.tensor,
    value: tl.tensor,
    place: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    """The entry that ranks after `value` at `place`. `heads` has each block's highest that is not yet taken."""
    block, lane = tl.argmax(heads, 0), tl.arange(0, BLOCK)
    token = block * BLOCK + lane
    x = tl.load(row + token, token < SIZE, _NONE)
    x = tl.where((x < value) | ((x == value) & (token > place)), x, _NONE)
    taken = tl.argmax(x, 0)
    heads = tl.where(tl.arange(0, BLOCKS) == block, tl.max(tl.where(lane == taken, _NONE, x), 0), heads)
    return tl.max(x, 0), block * BLOCK + taken, heads


@triton.jit  # type: ignore[untyped-decorator]
def _key(x: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats."""
    bits = (x + 0.0).to(tl.int32, bitcast=True)  # The sum has no negative zero.
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit  # type: ignore[untyped-decorator]
def _real(cell: tl.tensor) -> tl.tensor:
    return tl.load(cell).to(tl.float32, bitcast=True)


@triton.jit  # type: ignore[untyped-decorator]
def _gumbel(rule: tl.tensor, salts: tl.tensor) -> tl.tensor:
    bits = (salts ^ tl.load(rule + _KEY_LOW)) * _MIX_1
    bits = ((bits ^ bits >> 15) + tl.load(rule + _KEY_HIGH)) * _MIX_2
    bits = (bits ^ bits >> 14) * _MIX_3 & 0x7FFFFFFF
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    return -tl.log(tl.where(u < 0.03, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(1 - u)))  # log1p, by hand
