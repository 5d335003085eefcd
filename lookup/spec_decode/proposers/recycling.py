"""Token recycling: proposes what the model itself found likely, earlier, after the same one, two or three tokens.

Every verified node reports its likeliest tokens, the rejected nodes too. They go into one hash table of a fixed size,
under keys that include the tenant. The bigram table has the same rows, one for each token, and holds no user's text.
"""

import mmap
import secrets

import numpy as np

from lookup.jit import array_at, kernel, prefetch
from lookup.spec_decode.calibration import REST, add_candidate, add_evidence
from lookup.spec_decode.draft import PARENT, TOKEN, Source
from lookup.spec_decode.ngram.index import mix
from lookup.spec_decode.proposer import RECENT, Proposer, ProposerState, Query, SequenceInfo, query_at, report_at
from lookup.spec_decode.simd import inlined

WIDTH = 8  # successors in a row
_ROWS = 2**18  # 20 MiB
_MEMORY = 6  # A row is the mean of about this many reports.
_NEGLIGIBLE = 0.004
_BUSY_PROBABILITY = 0.5  # On a device so busy that only likelier nodes pay, the reports are not worth their cost.

_ROW = np.dtype([("key", "<i8"), ("reports", "<i8"), ("tokens", "<i4", WIDTH), ("shares", "<f4", WIDTH)])
_STATE = np.dtype([("bigrams_at", "i8"), ("table_at", "i8"), ("key", "i8")])

_PROPOSED, _ROOT_SHARE, _SHARE, _REST_KNOWN, _REST_MASS = range(5)
_FEATURES = 5
# Rounded from what an engine learns on chat, RAG and code-edit traffic.
_PRIORS = (
    *(-0.6, 1.4, -0.3, 0.3, -0.7),  # the bigram table
    *(0.3, 1.3, -0.7, 1.1, -0.3),  # recycled after one token
    *(0.1, 0.8, -1.0, 0.3, -0.1),  # after two
    *(0.1, 0.6, -1.2, 0.2, 0.0),  # after three
)


class _RecyclingState(ProposerState):
    def __init__(self, proposer: "RecyclingProposer", key: int) -> None:
        self._record = np.array([(proposer.bigrams.ctypes.data, proposer.table.ctypes.data, key)], _STATE)
        self.address = self._record.ctypes.data


class RecyclingProposer(Proposer):
    """Unless it `shares_text` within a tenant, each request has rows of its own."""

    source = Source.RECYCLED.label
    priors = _PRIORS
    max_candidates = (1 + RECENT) * WIDTH

    def __init__(self, vocab_size: int, shares_text: bool) -> None:
        self.bigrams = np.zeros(vocab_size, _ROW)
        self.table = np.zeros(_ROWS, _ROW)
        self._shares_text = shares_text
        self._secret = secrets.randbits(63)  # so that no tenant can aim at another's rows

    @staticmethod
    def prefetch(state_address: int, query_address: int) -> None:
        state = array_at(state_address, 1, _STATE)[0]
        query = query_at(query_address)
        bigrams = array_at(state["bigrams_at"], query.vocab_size, _ROW)
        table = array_at(state["table_at"], _ROWS, _ROW)
        _prefetch_row(bigrams, query.tail[0])
        key = state["key"]
        for back in range(RECENT):
            key = mix(key, query.tail[back])
            _prefetch_row(table, _place(key))

    @staticmethod
    def propose(state_address: int, query_address: int) -> None:
        state = array_at(state_address, 1, _STATE)[0]
        query = query_at(query_address)
        bigrams = array_at(state["bigrams_at"], query.vocab_size, _ROW)
        table = array_at(state["table_at"], _ROWS, _ROW)
        if 0 <= query.tail[0] < len(bigrams):
            _add_row(query, bigrams[query.tail[0]], 0)
        key = state["key"]
        for back in range(RECENT):
            key = mix(key, query.tail[back])
            row = table[_place(key)]
            if row["key"] == key:
                _add_row(query, row, 1 + back)

    def open(self, sequence: SequenceInfo) -> ProposerState:
        shares = self._shares_text and not sequence.private
        key = sequence.tenant ^ self._secret if shares else secrets.randbits(63)
        return _RecyclingState(self, key or 1)

    def warm_up(self) -> None:
        self.table.view(np.uint8)[:: mmap.PAGESIZE] += 0

    def top_tokens_wanted(self, min_probability: float) -> int:
        return WIDTH if min_probability < _BUSY_PROBABILITY else 0

    @staticmethod
    def learn(state_address: int, report_address: int) -> None:
        state = array_at(state_address, 1, _STATE)[0]
        report = report_at(report_address)
        table = array_at(state["table_at"], _ROWS, _ROW)
        # The likeliest nodes come last, and the root after them, so that theirs are the newest reports.
        for row in range(len(report.top_tokens) - 1, -1, -1):
            key = state["key"]
            node = row - 1
            back = 0
            for _ in range(RECENT):  # up the node's path, and on into the known tokens
                if node >= 0:
                    key = mix(key, report.draft[TOKEN, node])
                    node = report.draft[PARENT, node]
                elif report.recent[back] >= 0:
                    key = mix(key, report.recent[back])
                    back += 1
                else:
                    break
                _blend(table[_place(key)], key, report.top_tokens[row], report.top_logprobs[row])


@kernel
def _place(key: int) -> int:
    return key >> 20 & _ROWS - 1


@inlined
def _prefetch_row(table: np.ndarray, place: int) -> None:
    """A row reaches into a second cache line, where the next row starts."""
    prefetch(table, place)
    prefetch(table, place + 1)


@inlined
def _add_row(query: Query, row: np.void, kind: int) -> None:
    """`kind` is 0 for the bigram table, and else the number of tokens in the row's key."""
    candidates = query.candidates
    first_feature = kind * _FEATURES
    mass = 0.0
    for rank in range(WIDTH):
        share = row["shares"][rank]
        if share < _NEGLIGIBLE:
            break
        mass += share
        candidate = add_candidate(candidates, row["tokens"][rank], query.source, np.float32(1 + kind) * share)
        add_evidence(candidates, candidate, first_feature + _PROPOSED, 1.0)
        add_evidence(candidates, candidate, first_feature + _ROOT_SHARE, np.float32(2) * np.sqrt(share))
        add_evidence(candidates, candidate, first_feature + _SHARE, share + share)
    if mass:
        add_evidence(candidates, REST, first_feature + _REST_KNOWN, 1.0)
        add_evidence(candidates, REST, first_feature + _REST_MASS, mass)


@kernel
def _blend(row: np.void, key: int, top_tokens: np.ndarray, top_logprobs: np.ndarray) -> None:
    """Average a report into a row, which keeps its largest shares in falling order."""
    row["reports"] = min(row["reports"] + 1, _MEMORY) if row["key"] == key else 1
    row["key"] = key
    tokens = row["tokens"]
    shares = row["shares"]
    weight = 1 / row["reports"]
    for rank in range(WIDTH):
        shares[rank] *= 1 - weight
    for reported in range(min(WIDTH, len(top_tokens))):
        token = top_tokens[reported]
        share = weight * np.exp(top_logprobs[reported])
        rank = 0
        while rank < WIDTH - 1 and tokens[rank] != token:
            rank += 1
        if tokens[rank] == token:
            share += shares[rank]
        if not share > shares[rank]:
            continue
        while rank and shares[rank - 1] < share:
            tokens[rank] = tokens[rank - 1]
            shares[rank] = shares[rank - 1]
            rank -= 1
        tokens[rank] = token
        shares[rank] = share
