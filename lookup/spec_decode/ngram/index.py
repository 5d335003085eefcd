"""A text, indexed by the n-grams before each token. Context, prediction, history and corpus are each one.

It is a single int32 array, which is also how a corpus lies in its file:

    length, capacity, buckets, 0 | tokens [capacity] | links [capacity, ORDERS] | heads [ORDERS, buckets]

Position p is filed under a hash of the 1, 2, 4 and 8 tokens before it. A head holds the last position filed in its
bucket, and that position's link holds the one before. 0 ends a chain. Appending costs the same at any length, and so
does a search, since it follows a chain for only a few links.
"""

import math

import numpy as np

from lookup.jit import entry_point, kernel
from lookup.spec_decode.simd import inlined

ORDERS = 4  # order i is the n-gram of 2**i tokens
LENGTH, CAPACITY, BUCKETS, TOKENS = 0, 1, 2, 4
SEPARATOR = -1  # between documents; no match crosses it


def index_size(capacity: int, buckets: int) -> int:
    return TOKENS + capacity * (1 + ORDERS) + ORDERS * buckets


def bucket_count(capacity: int) -> int:
    return 1 << (max(capacity // 2, 1) - 1).bit_length()


def new_index(capacity: int) -> np.ndarray:
    index = np.zeros(index_size(capacity, bucket_count(capacity)), np.int32)
    index[CAPACITY] = capacity
    index[BUCKETS] = bucket_count(capacity)
    return index


def index_of(tokens: np.ndarray, spare: int = 0) -> np.ndarray:
    """An index of `tokens`, with room for `spare` more."""
    index = new_index(len(tokens) + spare)
    extend(index, np.array(tokens, np.int32), 0)
    return index


def with_room(index: np.ndarray, count: int) -> np.ndarray:
    """The index, or a larger one of the same tokens, with room for `count` more."""
    length = int(index[LENGTH])
    return index if length + count <= index[CAPACITY] else index_of(tokens_of(index), length + count)


def tokens_of(index: np.ndarray) -> np.ndarray:
    return index[TOKENS : TOKENS + index[LENGTH]]


def file_all(index: np.ndarray) -> None:
    """File every token of a full index in a scattered order, so that a chain starts with a fair sample of the text."""
    length = int(index[LENGTH])
    stride = next(step for step in range(int(length * 0.618) | 1, 2 * length + 2) if math.gcd(step, length) == 1)
    _file_by_stride(index, stride)


@inlined
def mix(state: int, token: int) -> int:
    """Extend an n-gram's hash by the token before it. Signed 64-bit arithmetic wraps around."""
    state = (state + token + 1) * -7046029254386353131
    return state ^ (state >> 29 & 0x7FFFFFFFF)


@inlined
def head_at(index: np.ndarray, order: int, state: int) -> int:
    buckets = np.int64(index[BUCKETS])
    return int(TOKENS + np.int64(index[CAPACITY]) * (1 + ORDERS) + order * buckets + (state >> 20 & buckets - 1))


@inlined
def link_at(index: np.ndarray, order: int, position: int) -> int:
    return int(TOKENS + np.int64(index[CAPACITY]) + position * ORDERS + order)


@inlined
def has_token(index: np.ndarray, token: int) -> bool:
    """Whether a token occurs before the last. It misses one whose bucket a later token has taken."""
    position = np.uint32(index[np.uint64(head_at(index, 0, mix(0, token)))])
    return bool((position != 0) & (index[position + (TOKENS - 1)] == token))


@kernel
def append(index: np.ndarray, token: int, seed: int) -> None:
    """The caller makes sure that there is room."""
    position = index[LENGTH]
    index[TOKENS + position] = token
    index[LENGTH] = position + 1
    _file(index, position, seed)


@entry_point
def extend(index: np.ndarray, tokens: np.ndarray, seed: int) -> None:
    """Tokens filed under one `seed` lie in other chains than those under another."""
    for token in tokens:
        append(index, token, seed)


@entry_point
def _file_by_stride(index: np.ndarray, stride: int) -> None:
    position = 0
    for _ in range(index[LENGTH]):
        _file(index, position, 0)
        position = (position + stride) % index[LENGTH]


@kernel
def _file(index: np.ndarray, position: int, seed: int) -> None:
    if index[TOKENS + position] == SEPARATOR:
        return
    state = seed
    order = 0
    for back in range(1, min(position, 1 << ORDERS - 1) + 1):
        token = index[TOKENS + position - back]
        if token == SEPARATOR:
            return
        state = mix(state, token)
        if back == 1 << order:
            head = head_at(index, order, state)
            index[link_at(index, order, position)] = index[head]
            index[head] = position
            order += 1
