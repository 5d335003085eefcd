"""Turns the proposers' evidence about the next token into acceptance probabilities, and learns from each sample.

It is a multinomial logistic regression, trained online. Each piece of evidence adds a weighted value to one candidate's
score, and the probabilities are the softmax of the scores. Candidate 0 stands for every token that nobody proposed.

This runs at every node of a draft. So indexes are unsigned, which spares numba's test for negative ones, and a choice
that depends on the tokens is made with arithmetic, since a branch on it would often be mispredicted.
"""

from typing import NamedTuple

import numpy as np

from lookup.jit import array_at, kernel
from lookup.spec_decode.simd import LANES, exponentiate, inlined

REST = 0  # the candidate for all other tokens
NO_TOKEN = -2  # It matches no token, and no separator in an index.

# These two features belong to no proposer. The proposers' own come after them.
_REST_FEATURE = 0
IN_CONTEXT_FEATURE = 1
SHARED_PRIORS = (3.9, 1.4)

LEARNING_RATE = 0.02
_MAX_EVIDENCE = 12  # pieces for each `add_candidate`

# Some answers are harder to guess than others, so each sequence adds a bias of its own to the score of REST.
_BIAS = 0
_PRECISION = 1  # of that bias
_FIRST_PRECISION = 3.0
_PRECISION_DECAY = 0.98
_BIAS_DECAY = 0.995

_CANDIDATE = np.dtype(
    [
        ("token", "i4"),
        ("cell", "u4"),  # in `Candidates.cells`
        ("source", "i4"),  # the one with the strongest claim to it
        ("claim", "f4"),
    ],
    align=True,
)
_EVIDENCE = np.dtype([("candidate", "u4"), ("feature", "u4"), ("value", "f4")], align=True)
_HEADER = np.dtype(
    [
        ("capacity", "i8"),
        ("count", "i8"),
        ("evidence_count", "i8"),
        ("keeps_evidence", "i8"),
        ("weights_at", "i8"),
        ("first_feature", "i8"),  # of the proposer that is being asked
        ("certain_token", "i8"),  # or NO_TOKEN
        ("certain_source", "i8"),
    ],
    align=True,
)
_HEADER_BYTES = _HEADER.itemsize
_CANDIDATE_BYTES = _CANDIDATE.itemsize
_CELLS_A_CANDIDATE = 4
_BYTES_A_CANDIDATE = _CANDIDATE_BYTES + 4 + _CELLS_A_CANDIDATE * 2 + _MAX_EVIDENCE * _EVIDENCE.itemsize


class Candidates(NamedTuple):
    """The candidates for one token. The first five arrays lie one after the other in one block of memory."""

    header: np.ndarray  # of one element
    entries: np.ndarray
    scores: np.ndarray  # and after `to_odds`, each one's odds against REST
    cells: np.ndarray  # a hash table from a token to its entry
    evidence: np.ndarray
    weights: np.ndarray  # from `first_feature` on
    first_feature: int
    keeps_evidence: bool  # Only learning and a second calibration need more than its sum.


def candidate_memory(most: int) -> np.ndarray:
    """For proposers that call `add_candidate` at most so often for one token."""
    capacity = max(1 << most.bit_length(), LANES)
    memory = np.zeros(_HEADER.itemsize + capacity * _BYTES_A_CANDIDATE, np.uint8)
    header = memory[: _HEADER.itemsize].view(_HEADER)
    header["capacity"] = capacity
    header["count"] = capacity  # so that the first `clear` sets every entry
    return memory


def new_rest_bias(temperature: float) -> np.ndarray:
    """Above a temperature of 1, the vocabulary's long tail soon takes most samples."""
    return np.array([3 * max(temperature - 1, 0), _FIRST_PRECISION], np.float32)


@inlined
def candidates_at(address: int) -> Candidates:
    """As the proposer whose `first_feature` is in the header sees them."""
    header = array_at(address, 1, _HEADER)
    capacity = header[0]["capacity"]
    first_feature = header[0]["first_feature"]
    entries_at = address + _HEADER_BYTES
    scores_at = entries_at + capacity * _CANDIDATE_BYTES
    cells_at = scores_at + capacity * 4
    evidence_at = cells_at + capacity * _CELLS_A_CANDIDATE * 2
    return Candidates(
        header=header,
        entries=array_at(entries_at, capacity, _CANDIDATE),
        scores=array_at(scores_at, capacity, np.float32),
        cells=array_at(cells_at, capacity * _CELLS_A_CANDIDATE, np.uint16),
        evidence=array_at(evidence_at, capacity * _MAX_EVIDENCE, _EVIDENCE),
        weights=array_at(header[0]["weights_at"] + 4 * first_feature, 0, np.float32),
        first_feature=first_feature,
        keeps_evidence=header[0]["keeps_evidence"] != 0,
    )


@inlined
def clear(address: int, weights: np.ndarray, keeps_evidence: bool) -> Candidates:
    """Start on another token, whose evidence is scored with `weights`. The result takes the shared features."""
    header = array_at(address, 1, _HEADER)[0]
    header["weights_at"] = weights.ctypes.data
    header["first_feature"] = 0
    header["keeps_evidence"] = keeps_evidence
    candidates = candidates_at(address)
    for number in range(header["count"]):
        entry = candidates.entries[number]
        candidates.cells[entry["cell"]] = 0
        entry["claim"] = -1
        candidates.scores[number] = 0
    header["count"] = 1
    header["evidence_count"] = 0
    header["certain_token"] = NO_TOKEN
    add_evidence(candidates, REST, _REST_FEATURE, 1.0)
    return candidates


@inlined
def add_candidate(candidates: Candidates, token: int, source: int, claim: float) -> int:
    """Returns the token's number among the candidates. The source with the highest `claim` is credited with it."""
    header = candidates.header[0]
    cells = candidates.cells
    cell = np.uint32(token & len(cells) - 1)
    while cells[cell] * np.int64(candidates.entries[cells[cell]]["token"] ^ token):  # It holds another token.
        cell = np.uint32(cell + 1 & len(cells) - 1)
    is_new = cells[cell] == 0
    number = np.uint16(cells[cell] + is_new * header["count"])
    header["count"] += is_new
    cells[cell] = number
    entry = candidates.entries[number]
    entry["token"] = token
    entry["cell"] = cell
    old_claim = entry["claim"]
    entry["source"] += (np.float32(claim) > old_claim) * (source - entry["source"])
    entry["claim"] = max(old_claim, np.float32(claim))
    return int(number)


@inlined
def add_evidence(candidates: Candidates, candidate: int, feature: int, value: float | np.float32) -> None:
    """`feature` is a position in the calling proposer's `priors`."""
    candidates.scores[np.uint64(candidate)] += candidates.weights[np.uint64(feature)] * np.float32(value)
    if candidates.keeps_evidence:
        header = candidates.header[0]
        piece = candidates.evidence[np.uint64(header["evidence_count"])]
        piece["candidate"] = candidate
        piece["feature"] = candidates.first_feature + feature
        piece["value"] = value
        header["evidence_count"] += 1


@kernel
def set_certain(candidates: Candidates, token: int, source: int) -> None:
    """No other token can come next, so the tree asks no further proposer."""
    candidates.header[0]["certain_token"] = token
    candidates.header[0]["certain_source"] = source


@kernel
def score_again(candidates: Candidates, weights: np.ndarray) -> None:
    """Sum the kept evidence with other weights."""
    for number in range(candidates.header[0]["count"]):
        candidates.scores[number] = 0
    for piece in candidates.evidence[: candidates.header[0]["evidence_count"]]:
        candidates.scores[piece["candidate"]] += weights[piece["feature"]] * piece["value"]


@inlined
def to_odds(candidates: Candidates, rest_bias: np.ndarray) -> float:
    """Replace the scores with odds, and return their total. A candidate's probability is its share of that."""
    count = candidates.header[0]["count"]
    candidates.scores[REST] += rest_bias[_BIAS]
    rest = candidates.scores[REST]
    total = 0.0
    for start in range(0, count, LANES):
        total += float(exponentiate(candidates.scores, start, count, rest))
    return total


@inlined
def update_weights(
    candidates: Candidates, total_odds: float, weights: np.ndarray, rest_bias: np.ndarray, sampled: int
) -> None:
    """One step of gradient descent, after `to_odds`. Every candidate teaches, whether it was drafted or not."""
    entries = candidates.entries
    winner = REST
    for number in range(1, candidates.header[0]["count"]):
        if entries[number]["token"] == sampled:
            winner = number
    # The bias must settle within one answer, so it takes a step of Newton's method.
    scale = 1 / total_odds
    rest = candidates.scores[REST] * scale
    rest_bias[_PRECISION] = max(rest_bias[_PRECISION] * _PRECISION_DECAY, _FIRST_PRECISION) + rest * (1 - rest)
    rest_bias[_BIAS] = rest_bias[_BIAS] * _BIAS_DECAY + ((winner == REST) - rest) / rest_bias[_PRECISION]
    for piece in candidates.evidence[: candidates.header[0]["evidence_count"]]:
        error = (piece["candidate"] == winner) - candidates.scores[piece["candidate"]] * scale
        weights[piece["feature"]] += LEARNING_RATE * error * piece["value"]
