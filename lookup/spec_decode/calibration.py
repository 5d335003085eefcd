"""Turns the proposers' evidence about the next token into acceptance probabilities, and learns from each sample.

It is a multinomial logistic regression, trained online. Each piece of evidence adds a weighted value to one candidate's
score, and the probabilities are the softmax of the scores. Candidate 0 stands for every token that nobody proposed.
"""

from typing import NamedTuple

import numpy as np

from lookup.jit import array_at, kernel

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
        ("cell", "i4"),  # in `Candidates.cells`
        ("source", "i4"),  # the one with the strongest claim to it
        ("claim", "f4"),
        ("score", "f4"),  # and after `score_candidates`, its probability
    ],
    align=True,
)
_EVIDENCE = np.dtype([("candidate", "i4"), ("feature", "i4"), ("value", "f4")], align=True)
_HEADER = np.dtype(
    [
        ("capacity", "i8"),
        ("count", "i8"),
        ("evidence_count", "i8"),
        ("first_feature", "i8"),  # of the proposer that is being asked
        ("certain_token", "i8"),  # or NO_TOKEN
        ("certain_source", "i8"),
    ]
)
_BYTES_A_CANDIDATE = _CANDIDATE.itemsize + _MAX_EVIDENCE * _EVIDENCE.itemsize + 2 * 4


class Candidates(NamedTuple):
    """The candidates for one token. The four arrays lie one after the other in one block of memory."""

    header: np.ndarray  # of one element
    entries: np.ndarray
    evidence: np.ndarray
    cells: np.ndarray  # a hash table from a token to its entry


def candidate_memory(most: int) -> np.ndarray:
    """For proposers that call `add_candidate` at most so often for one token."""
    capacity = 1 << most.bit_length()
    memory = np.zeros(_HEADER.itemsize + capacity * _BYTES_A_CANDIDATE, np.uint8)
    memory[: _HEADER.itemsize].view(_HEADER)["capacity"] = capacity
    return memory


def new_rest_bias(temperature: float) -> np.ndarray:
    """Above a temperature of 1, the vocabulary's long tail soon takes most samples."""
    return np.array([3 * max(temperature - 1, 0), _FIRST_PRECISION], np.float32)


@kernel
def candidates_at(address: int) -> Candidates:
    header = array_at(address, 1, _HEADER)
    capacity = header[0]["capacity"]
    entries = array_at(address + header.nbytes, capacity, _CANDIDATE)
    evidence = array_at(address + header.nbytes + entries.nbytes, capacity * _MAX_EVIDENCE, _EVIDENCE)
    cells = array_at(address + header.nbytes + entries.nbytes + evidence.nbytes, 2 * capacity, np.int32)
    return Candidates(header, entries, evidence, cells)


@kernel
def clear(candidates: Candidates) -> None:
    header = candidates.header[0]
    for number in range(1, header["count"]):
        candidates.cells[candidates.entries[number]["cell"]] = 0
    header["count"] = 1
    header["evidence_count"] = 0
    header["first_feature"] = 0
    header["certain_token"] = NO_TOKEN
    add_evidence(candidates, REST, _REST_FEATURE, 1.0)


@kernel
def add_candidate(candidates: Candidates, token: int, source: int, claim: float) -> int:
    """Returns the token's number among the candidates. The source with the highest `claim` is credited with it."""
    cells = candidates.cells
    cell = token & len(cells) - 1
    while cells[cell] and candidates.entries[cells[cell]]["token"] != token:
        cell = cell + 1 & len(cells) - 1
    if not cells[cell]:
        cells[cell] = candidates.header[0]["count"]
        candidates.header[0]["count"] += 1
        new = candidates.entries[cells[cell]]
        new["token"] = token
        new["cell"] = cell
        new["claim"] = -1
    entry = candidates.entries[cells[cell]]
    if claim > entry["claim"]:
        entry["source"] = source
        entry["claim"] = claim
    return int(cells[cell])


@kernel
def add_evidence(candidates: Candidates, candidate: int, feature: int, value: float) -> None:
    """`feature` is a position in the calling proposer's `priors`."""
    header = candidates.header[0]
    piece = candidates.evidence[header["evidence_count"]]
    piece["candidate"] = candidate
    piece["feature"] = header["first_feature"] + feature
    piece["value"] = value
    header["evidence_count"] += 1


@kernel
def set_certain(candidates: Candidates, token: int, source: int) -> None:
    """No other token can come next, so the tree asks no further proposer."""
    candidates.header[0]["certain_token"] = token
    candidates.header[0]["certain_source"] = source


@kernel
def score_candidates(candidates: Candidates, weights: np.ndarray, rest_bias: np.ndarray) -> None:
    """Leave each candidate's probability in its `score`."""
    entries = candidates.entries[: candidates.header[0]["count"]]
    for entry in entries:
        entry["score"] = 0
    for piece in candidates.evidence[: candidates.header[0]["evidence_count"]]:
        entries[piece["candidate"]]["score"] += weights[piece["feature"]] * piece["value"]
    entries[REST]["score"] += rest_bias[_BIAS]
    rest = entries[REST]["score"]
    total = np.float32(0)
    for entry in entries:
        entry["score"] = np.exp(min(entry["score"] - rest, np.float32(40)))
        total += entry["score"]
    for entry in entries:
        entry["score"] /= total


@kernel
def update_weights(candidates: Candidates, weights: np.ndarray, rest_bias: np.ndarray, sampled: int) -> None:
    """One step of gradient descent, on scored candidates. Every candidate teaches, whether it was drafted or not."""
    entries = candidates.entries
    winner = REST
    for number in range(1, candidates.header[0]["count"]):
        if entries[number]["token"] == sampled:
            winner = number
    # The bias must settle within one answer, so it takes a step of Newton's method.
    rest = entries[REST]["score"]
    rest_bias[_PRECISION] = max(rest_bias[_PRECISION] * _PRECISION_DECAY, _FIRST_PRECISION) + rest * (1 - rest)
    rest_bias[_BIAS] = rest_bias[_BIAS] * _BIAS_DECAY + ((winner == REST) - rest) / rest_bias[_PRECISION]
    for piece in candidates.evidence[: candidates.header[0]["evidence_count"]]:
        error = (piece["candidate"] == winner) - entries[piece["candidate"]]["score"]
        weights[piece["feature"]] += LEARNING_RATE * error * piece["value"]
