"""`sampler.sample` in two kernels, which read each row's sampling parameters on the device and never sort a row.

A token is sampled with the Gumbel-max trick: add Gumbel noise to the scaled logits, and take the argmax, the *winner*.

`_reduce_blocks` reads each row once, with a program for each block of the vocabulary. It applies penalties, biases and
the grammar's mask, and leaves a few statistics for each block. `_sample` has a program for each row, and reads again
only the blocks that those statistics point to:

    greedy, or a temperature alone    one block at most
    each token reported, or of top_k  one block
    top_k, min_p and top_p            for each, the blocks that reach the cut. top_p again for each rejected winner
    top_k above SHORTLIST             a search of all blocks at once, which `_reduce_blocks` has sorted

top_p is rejection sampling. If the winner among all tokens lies in the nucleus, it is the nucleus's winner too. If not,
the winner among the tokens that are likelier than it is tried next.
"""

from types import SimpleNamespace

import torch
import triton
import triton.language as tl

from lookup.limits import MAX_TOP
from lookup.runners import sampling
from lookup.runners.cuda.kernels.selection import kth_highest, sort_descending
from lookup.runners.sampler import MIXERS

_BLOCK_BITS = tl.constexpr(10)
BLOCK = 2**_BLOCK_BITS.value
SHORTLIST = tl.constexpr(128)  # the largest top_k whose cut is found by taking the highest scores one by one

# The columns of a row of the output, which is int32. Logprobs are stored as the bits of their float32.
OUT_TOKEN = 0
OUT_LOGPROB = 1
OUT_TOP_TOKENS = 2
OUT_TOP_LOGPROBS = OUT_TOP_TOKENS + MAX_TOP
OUT_WIDTH = OUT_TOP_LOGPROBS + MAX_TOP


def _column(name: str) -> tl.constexpr:
    return tl.constexpr((sampling.ROW_PARAMS.names or ()).index(name))


# A kernel can only read globals that are constexpr.
_OUT_TOKEN = tl.constexpr(OUT_TOKEN)
_OUT_LOGPROB = tl.constexpr(OUT_LOGPROB)
_OUT_TOP_TOKENS = tl.constexpr(OUT_TOP_TOKENS)
_OUT_TOP_LOGPROBS = tl.constexpr(OUT_TOP_LOGPROBS)
_OUT_WIDTH = tl.constexpr(OUT_WIDTH)
_TEMPERATURE = _column("temperature")
_TOP_P = _column("top_p")
_MIN_P = _column("min_p")
_TOP_K = _column("top_k")
_KEY_LOW = _column("key_low")
_KEY_HIGH = _column("key_high")
_REPETITION = _column("repetition")
_FREQUENCY = _column("frequency")
_PRESENCE = _column("presence")
_TOO_EARLY = _column("too_early")
_COUNTS_ROW = _column("counts_row")
_PARENT = _column("parent")
_TOKEN = _column("token")
_LEAVING = _column("leaves_window")
_MASK = _column("mask")
_SCORED = _column("scored")
_WIDTH = tl.constexpr(sampling.ROW_PARAMS.itemsize // 4)
_GREEDY_BELOW = tl.constexpr(sampling.GREEDY_BELOW)
_LAST_RESORT = tl.constexpr(sampling.LAST_RESORT)
_IS_STOP = tl.constexpr(sampling.IS_STOP)
_ONCE = tl.constexpr(sampling.ONCE_IN_ANSWER)
_NOT_A_NUMBER = tl.constexpr(sampling.NOT_A_NUMBER)
_MIX_1, _MIX_2, _MIX_3 = map(tl.constexpr, MIXERS)
_NUM_ROWS, _NUM_COUNTED, _NUM_TOP = map(tl.constexpr, range(3))  # the entries of `sample_counts`
# A block's statistics. Its mass, and its best score with noise, are relative to its own peak.
_RAW_PEAK, _RAW_MASS, _PEAK, _MASS, _NOISY, _WINNER, _NUM_STATS = map(tl.constexpr, range(7))
_NONE = tl.constexpr(-float("inf"))


def count_tokens(token_counts: torch.Tensor, inputs: SimpleNamespace) -> None:
    _count[(triton.cdiv(len(inputs.count_updates), BLOCK),)](
        token_counts=token_counts,
        cells=inputs.count_updates,
        sample_counts=inputs.sample_counts,
        BLOCK=BLOCK,
    )


def sample_tokens(
    logits: torch.Tensor,
    first: int,
    inputs: SimpleNamespace,
    token_counts: torch.Tensor,
    masks: torch.Tensor,
    salts: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """`logits` is [row, vocabulary], for the step's rows from `first` on. `out` is [the step's rows, OUT_WIDTH]."""
    rows, size = logits.shape
    blocks = triton.cdiv(size, BLOCK)
    scores = torch.empty_like(logits)
    ranked = logits.new_empty((rows, blocks, BLOCK), dtype=torch.int32)  # sorted keys, only for a large top_k
    stats = logits.new_empty(rows, _NUM_STATS.value, blocks)
    _reduce_blocks[(blocks, rows)](
        logits=logits,
        scores=scores,
        ranked=ranked,
        stats=stats,
        row_params=inputs.row_params,
        sample_counts=inputs.sample_counts,
        salts=salts,
        first=first,
        token_counts=token_counts,
        masks=masks,
        SIZE=size,
        BLOCK=BLOCK,
    )
    _sample[(rows,)](
        logits=logits,
        scores=scores,
        ranked=ranked,
        stats=stats,
        row_params=inputs.row_params,
        sample_counts=inputs.sample_counts,
        salts=salts,
        first=first,
        out=out,
        SIZE=size,
        BLOCK=BLOCK,
        BLOCKS=triton.next_power_of_2(blocks),
        num_warps=8,
    )


@triton.jit  # type: ignore[untyped-decorator]
def _count(token_counts: tl.tensor, cells: tl.tensor, sample_counts: tl.tensor, BLOCK: tl.constexpr) -> None:
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = place < tl.load(sample_counts + _NUM_COUNTED)
    entry = tl.load(cells + place, real, 0)
    left = entry < 0
    tl.atomic_add(token_counts + tl.where(left, -1 - entry, entry), (1 - 2 * left.to(tl.int32)) * _ONCE, real)


@triton.jit(do_not_specialize=["first"])  # type: ignore[untyped-decorator]
def _reduce_blocks(
    logits: tl.tensor,
    scores: tl.tensor,
    ranked: tl.tensor,
    stats: tl.tensor,
    row_params: tl.tensor,
    sample_counts: tl.tensor,
    salts: tl.tensor,
    first: tl.tensor,
    token_counts: tl.tensor,
    masks: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    row = tl.program_id(1)
    blocks = (SIZE + BLOCK - 1) // BLOCK
    if first + row >= tl.load(sample_counts + _NUM_ROWS):
        return
    params = row_params + (first + row) * _WIDTH
    own = stats + row * _NUM_STATS * blocks + block
    token = block * BLOCK + tl.arange(0, BLOCK)
    real = token < SIZE
    x = tl.load(logits + row * SIZE + token, real, _NONE)
    raw_peak = tl.max(x, 0)
    tl.store(own + _RAW_PEAK * blocks, raw_peak)
    tl.store(own + _RAW_MASS * blocks, tl.sum(tl.exp(x - tl.maximum(raw_peak, _LAST_RESORT)), 0))  # NaN if any is

    if tl.load(params + _COUNTS_ROW) >= 0:
        counts_row = token_counts + tl.load(params + _COUNTS_ROW).to(tl.int64) * 2 * SIZE
        marks = tl.load(counts_row + token, real, 0)
        node = first + row
        while tl.load(row_params + node * _WIDTH + _PARENT) >= 0:
            marks += tl.where(token == tl.load(row_params + node * _WIDTH + _TOKEN), _ONCE, 0)
            marks -= tl.where(token == tl.load(row_params + node * _WIDTH + _LEAVING), _ONCE, 0)
            node = tl.load(row_params + node * _WIDTH + _PARENT)
        repetition = _load_float(params + _REPETITION)
        count = (marks // _ONCE).to(tl.float32)
        x = tl.where((marks | _IS_STOP) == _IS_STOP, x, tl.where(x > 0, x / repetition, x * repetition))
        bias = tl.load(counts_row + SIZE + token, real, 0).to(tl.float32, bitcast=True)
        bias -= _load_float(params + _FREQUENCY) * count + tl.where(count > 0, _load_float(params + _PRESENCE), 0.0)
        x += tl.where((marks & _IS_STOP) * tl.load(params + _TOO_EARLY) != 0, _LAST_RESORT, bias)
    if tl.load(params + _MASK) >= 0:
        words = tl.load(masks + tl.load(params + _MASK) * ((SIZE + 31) // 32) + token // 32, real, 0)
        x = tl.where((words >> (token & 31) & 1) != 0, x, _NONE)
    peak = tl.max(x, 0)
    winner = tl.argmax(x, 0)
    tl.store(own + _PEAK * blocks, peak)

    if _load_float(params + _TEMPERATURE) >= _GREEDY_BELOW:
        tl.store(scores + row * SIZE + token, x, real)
        scaled = tl.where(x > _NONE, (x - peak) / _load_float(params + _TEMPERATURE), _NONE)
        noisy = scaled + _gumbel(params, tl.load(salts + token, real, 0))
        winner = tl.argmax(noisy, 0)
        tl.store(own + _MASS * blocks, tl.sum(tl.exp(scaled), 0))
        tl.store(own + _NOISY * blocks, tl.max(noisy, 0))
        top_k = tl.load(params + _TOP_K)
        if (top_k > SHORTLIST) & (top_k < SIZE):
            tl.store(ranked + row * blocks * BLOCK + token, sort_descending(_key(x), _BLOCK_BITS))
    tl.store(own + _WINNER * blocks, winner.to(tl.float32))


@triton.jit(do_not_specialize=["first"])  # type: ignore[untyped-decorator]
def _sample(
    logits: tl.tensor,
    scores: tl.tensor,
    ranked: tl.tensor,
    stats: tl.tensor,
    row_params: tl.tensor,
    sample_counts: tl.tensor,
    salts: tl.tensor,
    first: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    blocks = (SIZE + BLOCK - 1) // BLOCK
    block = tl.arange(0, BLOCKS)
    if first + row >= tl.load(sample_counts + _NUM_ROWS):
        return
    params = row_params + (first + row) * _WIDTH
    own = stats + row * _NUM_STATS * blocks
    real = block < blocks
    logits = logits + row * SIZE
    scores = scores + row * SIZE
    out = out + (first + row) * _OUT_WIDTH
    raw_peaks = tl.load(own + _RAW_PEAK * blocks + block, real, _NONE)
    raw_peak = tl.max(raw_peaks, 0)
    raw_mass = tl.sum(tl.load(own + _RAW_MASS * blocks + block, real, 0.0) * tl.exp(raw_peaks - raw_peak), 0)
    if (raw_mass > 0).to(tl.int32) == 0:  # Infinity has become NaN too.
        tl.store(out + _OUT_TOKEN, _NOT_A_NUMBER)
        return

    peaks = tl.load(own + _PEAK * blocks + block, real, _NONE)
    temperature = _load_float(params + _TEMPERATURE)
    peak = tl.max(peaks, 0)
    best = tl.argmax(peaks, 0)
    token = best * BLOCK + tl.load(own + _WINNER * blocks + best).to(tl.int32)
    if (temperature >= _GREEDY_BELOW) & (peak > _NONE):
        offsets = (peaks - peak) / temperature
        best = tl.argmax(tl.load(own + _NOISY * blocks + block, real, _NONE) + offsets, 0)
        token = best * BLOCK + tl.load(own + _WINNER * blocks + best).to(tl.int32)
        total = tl.sum(tl.load(own + _MASS * blocks + block, real, 0.0) * tl.exp(offsets), 0)
        token = _filter(scores, ranked + row * blocks * BLOCK, salts, params, peaks, token, total, SIZE, BLOCK, BLOCKS)

    scored = tl.load(params + _SCORED)
    normalizer = raw_peak + tl.log(raw_mass)
    logprob = tl.load(logits + tl.where(scored < 0, token, scored)) - normalizer
    tl.store(out + _OUT_TOKEN, token)
    tl.store(out + _OUT_LOGPROB, logprob.to(tl.int32, bitcast=True))
    rank = 0 * row
    value = raw_peak
    place = 0 * row - 1
    while rank < tl.load(sample_counts + _NUM_TOP):
        value, place, raw_peaks = _next_highest(logits, raw_peaks, value, place, SIZE, BLOCK, BLOCKS)
        tl.store(out + _OUT_TOP_TOKENS + rank, place)
        tl.store(out + _OUT_TOP_LOGPROBS + rank, (value - normalizer).to(tl.int32, bitcast=True))
        rank += 1


@triton.jit  # type: ignore[untyped-decorator]
def _filter(
    scores: tl.tensor,
    ranked: tl.tensor,
    salts: tl.tensor,
    params: tl.tensor,
    peaks: tl.tensor,
    token: tl.tensor,
    total: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    """`token` has won among all tokens, whose mass is `total`. Returns the winner among those that the filters keep."""
    peak = tl.max(peaks, 0)
    top_k = tl.load(params + _TOP_K)
    top_p = _load_float(params + _TOP_P)
    if (top_k > 0) & (top_k < SIZE):
        if top_k <= SHORTLIST:
            cut = peak
            heads = peaks
            rank = 0 * top_k
            place = 0 * top_k - 1
            while rank < top_k:
                cut, place, heads = _next_highest(scores, heads, cut, place, SIZE, BLOCK, BLOCKS)
                rank += 1
            key = _key(cut)
        else:
            key = kth_highest(ranked, top_k, (SIZE + BLOCK - 1) // BLOCK, BLOCK, BLOCKS)
        total, _number, token = _scan(scores, salts, params, peaks, key, SIZE, BLOCK, BLOCKS)

    floor = peak + _load_float(params + _TEMPERATURE) * tl.log(_load_float(params + _MIN_P))
    if tl.load(scores + token) < floor:
        _mass, _number, token = _scan(scores, salts, params, peaks, _key(floor), SIZE, BLOCK, BLOCKS)
    rejected = top_p < 1
    while rejected:
        above = _key(tl.load(scores + token)) + 1
        mass, likelier, winner = _scan(scores, salts, params, peaks, above, SIZE, BLOCK, BLOCKS)
        rejected = (likelier > 0) & (mass >= top_p * total)
        token = tl.where(rejected, winner, token)
    return token


@triton.jit  # type: ignore[untyped-decorator]
def _scan(
    scores: tl.tensor,
    salts: tl.tensor,
    params: tl.tensor,
    peaks: tl.tensor,
    key: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    """The mass, the number and the winner of the tokens whose score has at least this key."""
    peak = tl.max(peaks, 0)
    lane = tl.arange(0, BLOCK)
    temperature = _load_float(params + _TEMPERATURE)
    waiting = tl.where((_key(peaks) >= key) & (peaks > _NONE), tl.arange(0, BLOCKS), BLOCKS)
    mass = tl.full((BLOCK,), 0.0, tl.float32)
    best = tl.full((BLOCK,), _NONE, tl.float32)
    count = 0 * lane
    winner = 0 * lane
    block = tl.min(waiting, 0)
    while block < BLOCKS:
        token = block * BLOCK + lane
        x = tl.load(scores + token, token < SIZE, _NONE)
        kept = (_key(x) >= key) & (x > _NONE)
        scaled = tl.where(kept, (x - peak) / temperature, _NONE)
        noisy = scaled + _gumbel(params, tl.load(salts + token, token < SIZE, 0))
        mass = mass + tl.exp(scaled)
        count = count + kept.to(tl.int32)
        winner = tl.where(noisy > best, token, winner)
        best = tl.maximum(noisy, best)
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
    block = tl.argmax(heads, 0)
    lane = tl.arange(0, BLOCK)
    token = block * BLOCK + lane
    x = tl.load(row + token, token < SIZE, _NONE)
    x = tl.where((x < value) | ((x == value) & (token > place)), x, _NONE)
    taken = tl.argmax(x, 0)
    heads = tl.where(tl.arange(0, BLOCKS) == block, tl.max(tl.where(lane == taken, _NONE, x), 0), heads)
    return tl.max(x, 0), block * BLOCK + taken, heads


@triton.jit  # type: ignore[untyped-decorator]
def _key(x: tl.tensor) -> tl.tensor:
    """An int32 that sorts as the float does."""
    bits = (x + 0.0).to(tl.int32, bitcast=True)  # The sum has no negative zero.
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit  # type: ignore[untyped-decorator]
def _load_float(cell: tl.tensor) -> tl.tensor:
    return tl.load(cell).to(tl.float32, bitcast=True)


@triton.jit  # type: ignore[untyped-decorator]
def _gumbel(params: tl.tensor, salts: tl.tensor) -> tl.tensor:
    """Gumbel noise for each token, from a hash of its salt and the row's random key."""
    bits = (salts ^ tl.load(params + _KEY_LOW)) * _MIX_1
    bits = ((bits ^ bits >> 15) + tl.load(params + _KEY_HIGH)) * _MIX_2
    bits = (bits ^ bits >> 14) * _MIX_3 & 0x7FFFFFFF
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    return -tl.log(tl.where(u < 0.03, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(1 - u)))  # log1p, by hand
