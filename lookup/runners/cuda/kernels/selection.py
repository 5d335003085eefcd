"""The k-th highest of a row's keys, for any k in the same time.

Each block of the row is sorted by its own program. One program then searches all the sorted blocks at once.
"""

import triton
import triton.language as tl

_RUN = tl.constexpr(32)  # neighbours in a sorted block that are read together


@triton.jit  # type: ignore[untyped-decorator]
def sort_descending(keys: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """A bitonic sort of 2**BITS keys. `tl.sort` is one too, but takes Triton's interpreter seconds."""
    for merged in tl.static_range(1, BITS + 1):
        for done in tl.static_range(merged):
            keys = _compare_and_swap(keys, keys.shape[0], 1 << merged, 1 << (merged - 1 - done))
    return keys


@triton.jit  # type: ignore[untyped-decorator]
def _compare_and_swap(keys: tl.tensor, SIZE: tl.constexpr, MERGED: tl.constexpr, APART: tl.constexpr) -> tl.tensor:
    """Order each pair of keys that lie `APART`. Runs of `MERGED` keys descend and ascend in turn."""
    pairs = tl.reshape(keys, (SIZE // (2 * APART), 2, APART))
    descends = (tl.arange(0, SIZE // (2 * APART))[:, None, None] * (2 * APART) & MERGED) == 0
    comes_first = tl.arange(0, 2)[None, :, None] == 0
    pairs = tl.where(comes_first == descends, tl.max(pairs, 1)[:, None, :], tl.min(pairs, 1)[:, None, :])
    return tl.reshape(pairs, (SIZE,))


@triton.jit  # type: ignore[untyped-decorator]
def kth_highest(
    ranked: tl.tensor, k: tl.tensor, blocks: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr
) -> tl.tensor:
    """`ranked` is int32 [block, BLOCK], sorted within each block. `BLOCKS` is a power of two, at least `blocks`.

    A binary search settles the key's bits from the sign down. The last key of each run stays in registers, so counting
    the keys that reach a candidate takes one load: in each block, of the run in which they end.
    """
    block = tl.arange(0, BLOCKS)[:, None]
    real = block < blocks
    starts = ranked + block * BLOCK
    lasts = tl.load(starts + tl.arange(0, BLOCK // _RUN)[None, :] * _RUN + _RUN - 1, real, 0)
    key = 0 * k - 0x7FFFFFFF - 1
    settled = 0 * k
    while settled < 32:
        candidate = key ^ (1 << 31 - settled)
        whole = _RUN * tl.sum((real & (lasts >= candidate)).to(tl.int32), 1)
        unfinished = real & (whole[:, None] < BLOCK)
        run = tl.load(starts + whole[:, None] + tl.arange(0, _RUN)[None, :], unfinished, 0)
        count = tl.sum(whole + tl.sum((unfinished & (run >= candidate)).to(tl.int32), 1), 0)
        key = tl.where(count >= k, candidate, key)
        settled = settled + 1
    return key
