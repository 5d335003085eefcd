"""The source that is the model itself: its likeliest successors of a token, and of the last two and three tokens.

Every verified node reports its likeliest tokens, the rejected nodes too. They go into one hash table of a fixed size,
under keys that include the tenant. The base table has the same rows, one for each token, and holds no user's text.
"""

from typing import NamedTuple

import numpy as np

from lookup.jit import entry_point_with_gil, kernel, prefetch
from lookup.spec_decode.calibration import REST, TABLE_FEATURES, CandidatePool, nominate, support
from lookup.spec_decode.draft import Source
from lookup.spec_decode.ngram.index import mix

WIDTH = 8  # successors in a row
DEPTH = 3  # the most tokens in a key
MEMORY = 6  # a row is the mean of about this many reports
_NEGLIGIBLE = 0.004

ROW = np.dtype([("key", "<i8"), ("reports", "<i8"), ("tokens", "<i4", WIDTH), ("shares", "<f4", WIDTH)])
OFFERED, ROOT_SHARE, SHARE, REST_KNOWN, REST_MASS = range(5)


def new_table(rows: int) -> np.ndarray:
    return np.zeros(rows, ROW)


@kernel
def prefetch_successors(base: np.ndarray, table: np.ndarray, tenant: int, tail: np.ndarray) -> None:
    """A row reaches into a second cache line, where the next row starts."""
    key = tenant
    for line in range(2):
        prefetch(base, tail[0] + line)
    for depth in range(DEPTH):
        key = mix(key, tail[depth])
        for line in range(2):
            prefetch(table, _place(table, key) + line)


@kernel
def offer_successors(pool: CandidatePool, base: np.ndarray, table: np.ndarray, tenant: int, tail: np.ndarray) -> None:
    if tail[0] < len(base):
        _offer_row(pool, base[tail[0]], 0)
    key = tenant
    for depth in range(DEPTH):
        key = mix(key, tail[depth])
        row = table[_place(table, key)]
        if row["key"] == key:
            _offer_row(pool, row, 1 + depth)


@kernel
def _offer_row(pool: CandidatePool, row: np.void, depth: int) -> None:
    features, mass = depth * TABLE_FEATURES, 0.0
    for rank in range(WIDTH):
        share = row["shares"][rank]
        if share < _NEGLIGIBLE:
            break
        mass += share
        candidate = nominate(pool, row["tokens"][rank], Source.RECYCLED.value, (1 + depth) * share)
        support(pool, candidate, features + OFFERED, 1.0)
        support(pool, candidate, features + ROOT_SHARE, 2 * np.sqrt(share))
        support(pool, candidate, features + SHARE, 2 * share)
    if mass:
        support(pool, REST, features + REST_KNOWN, 1.0)
        support(pool, REST, features + REST_MASS, mass)


class Reports(NamedTuple):
    """A step's likeliest tokens: for each sequence, a row for its root and then one for each node of its draft."""

    keys: np.ndarray  # [sequence]: its tenant's, or 0 if it has nothing to record
    known: np.ndarray  # [sequence, DEPTH]: the root's token and those before it, newest first, and then -1
    roots: np.ndarray  # [sequence]: a row
    sizes: np.ndarray  # [sequence]
    nodes: np.ndarray  # [sequence, (tokens, parents, ...), node]
    top_tokens: np.ndarray  # [row, rank]
    top_logprobs: np.ndarray


@entry_point_with_gil
def record(table: np.ndarray, reports: Reports) -> None:
    for sequence, tenant in enumerate(reports.keys):
        tokens, parents, known = reports.nodes[sequence, 0], reports.nodes[sequence, 1], reports.known[sequence]
        for report in range(reports.sizes[sequence] if tenant else -1, -1, -1):
            key, node, back, row = tenant, report - 1, 0, reports.roots[sequence] + report
            for _ in range(DEPTH):
                if node >= 0:
                    key, node = mix(key, tokens[node]), parents[node]
                elif known[back] >= 0:
                    key, back = mix(key, known[back]), back + 1
                else:
                    break
                _blend(table[_place(table, key)], key, reports.top_tokens[row], reports.top_logprobs[row])


@kernel
def _place(table: np.ndarray, key: int) -> int:
    return key >> 20 & len(table) - 1


@kernel
def _blend(row: np.void, key: int, top_tokens: np.ndarray, top_logprobs: np.ndarray) -> None:
    """Average a report into a row, which keeps its largest shares in falling order."""
    row["reports"] = min(row["reports"] + 1, MEMORY) if row["key"] == key else 1
    row["key"] = key
    tokens, shares, weight = row["tokens"], row["shares"], 1 / row["reports"]
    for rank in range(WIDTH):
        shares[rank] *= 1 - weight
    for reported in range(min(WIDTH, len(top_tokens))):
        token, share = top_tokens[reported], weight * np.exp(top_logprobs[reported])
        rank = 0
        while rank < WIDTH - 1 and tokens[rank] != token:
            rank += 1
        if tokens[rank] == token:
            share += shares[rank]
        if not share > shares[rank]:
            continue
        while rank and shares[rank - 1] < share:
            tokens[rank], shares[rank] = tokens[rank - 1], shares[rank - 1]
            rank -= 1
        tokens[rank], shares[rank] = token, share
