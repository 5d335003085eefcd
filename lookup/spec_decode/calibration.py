"""Turns the sources' evidence about the next token into chances, and learns from what the model then draws.

It is a multinomial logistic regression. Each piece of evidence adds a weighted value to one candidate's score, and the
chances are the softmax of the scores. Candidate 0 stands for every token that no source offered.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lookup.jit import kernel

# The weights that a new engine starts from, rounded from what it learns on chat, RAG and code-edit traffic.
_TABLE_PRIORS = [  # a column for each feature in `recycled.py`
    [-0.6, 1.4, -0.3, 0.3, -0.7],  # the base table
    [0.3, 1.3, -0.7, 1.1, -0.3],  # recycled after one token
    [0.1, 0.8, -1.0, 0.3, -0.1],  # after two
    [0.1, 0.6, -1.2, 0.2, 0.0],  # after three
]
_REST_PRIOR, _FAMILIAR_PRIOR = 3.9, 1.4

# The weights are those of the tables, then these two, then each text's own.
TEXT_FEATURES, TABLE_FEATURES = 11, len(_TABLE_PRIORS[0])
REST_FEATURE = len(_TABLE_PRIORS) * TABLE_FEATURES
FAMILIAR_FEATURE = REST_FEATURE + 1
FIRST_TEXT_FEATURE = FAMILIAR_FEATURE + 1
REST = 0
LEARNING_RATE = 0.02
_FIRST_CERTAINTY, _FORGETTING, _FADING = 3.0, 0.98, 0.995

_CANDIDATE = np.dtype(
    [
        ("token", "i4"),
        ("cell", "i4"),  # in `CandidatePool.cells`
        ("source", "i4"),  # the one with the strongest claim to it
        ("claim", "f4"),
        ("score", "f4"),  # and after `score_candidates`, its chance
    ],
    align=True,
)
_EVIDENCE = np.dtype([("candidate", "i4"), ("feature", "i4"), ("value", "f4")], align=True)
_CANDIDATES, _PIECES = 0, 1


def prior_weights(text_priors: Sequence[Sequence[float]]) -> np.ndarray:
    texts = np.reshape(text_priors, len(text_priors) * TEXT_FEATURES)  # This refuses a row of another length.
    return np.array([*np.ravel(_TABLE_PRIORS), _REST_PRIOR, _FAMILIAR_PRIOR, *texts], np.float32)


def new_miss_bias(temperature: float) -> np.ndarray:
    """What one sequence adds to the score of candidate 0, and the certainty of that. It learns within an answer.

    Above a temperature of 1, the vocabulary's long tail soon takes most draws.
    """
    return np.array([3 * max(temperature - 1, 0), _FIRST_CERTAINTY], np.float32)


class CandidatePool(NamedTuple):
    """The candidates for one token."""

    candidates: np.ndarray
    evidence: np.ndarray
    cells: np.ndarray  # a hash table from a token to its candidate
    counts: np.ndarray


def new_candidate_pool(offers: int) -> CandidatePool:
    """For sources that nominate at most this often, in all."""
    size = 1 << offers.bit_length()
    candidates, evidence = np.zeros(size, _CANDIDATE), np.zeros(size * (1 + TEXT_FEATURES), _EVIDENCE)
    return CandidatePool(candidates, evidence, np.zeros(2 * size, np.int32), np.zeros(2, np.int32))


@kernel
def clear(pool: CandidatePool) -> None:
    for candidate in range(1, pool.counts[_CANDIDATES]):
        pool.cells[pool.candidates[candidate]["cell"]] = 0
    pool.counts[_CANDIDATES], pool.counts[_PIECES] = 1, 0
    pool.candidates[REST]["score"] = 0
    support(pool, REST, REST_FEATURE, 1.0)


@kernel
def nominate(pool: CandidatePool, token: int, source: int, claim: float) -> int:
    """The token's candidate. The source with the highest `claim` is credited with it."""
    cell = token & len(pool.cells) - 1
    while pool.cells[cell] and pool.candidates[pool.cells[cell]]["token"] != token:
        cell = cell + 1 & len(pool.cells) - 1
    number = pool.cells[cell]
    if not number:
        number = pool.cells[cell] = pool.counts[_CANDIDATES]
        pool.counts[_CANDIDATES] += 1
        fresh = pool.candidates[number]
        fresh["token"], fresh["cell"], fresh["claim"], fresh["score"] = token, cell, -1, 0
    candidate = pool.candidates[number]
    if claim > candidate["claim"]:
        candidate["source"], candidate["claim"] = source, claim
    return int(number)


@kernel
def support(pool: CandidatePool, candidate: int, feature: int, value: float) -> None:
    piece = pool.evidence[pool.counts[_PIECES]]
    piece["candidate"], piece["feature"], piece["value"] = candidate, feature, value
    pool.counts[_PIECES] += 1


@kernel
def candidate_count(pool: CandidatePool) -> int:
    return int(pool.counts[_CANDIDATES])


@kernel
def score_candidates(pool: CandidatePool, weights: np.ndarray, miss_bias: np.ndarray) -> int:
    """Turn the scores into chances, and return the number of candidates."""
    candidates, count = pool.candidates, pool.counts[_CANDIDATES]
    for index in range(pool.counts[_PIECES]):
        piece = pool.evidence[index]
        candidates[piece["candidate"]]["score"] += weights[piece["feature"]] * piece["value"]
    candidates[REST]["score"] += miss_bias[0]
    rest, total = candidates[REST]["score"], np.float32(0)
    for number in range(count):
        odds = np.exp(min(candidates[number]["score"] - rest, np.float32(40)))
        candidates[number]["score"] = odds
        total += odds
    for number in range(count):
        candidates[number]["score"] /= total
    return int(count)


@kernel
def correct(pool: CandidatePool, weights: np.ndarray, miss_bias: np.ndarray, drawn: int) -> None:
    """One step of gradient descent, on scored candidates. Every candidate teaches, drafted or not."""
    winner = REST
    for number in range(1, pool.counts[_CANDIDATES]):
        if pool.candidates[number]["token"] == drawn:
            winner = number
    rest = pool.candidates[REST]["score"]
    miss_bias[1] = max(miss_bias[1] * _FORGETTING, _FIRST_CERTAINTY) + rest * (1 - rest)
    miss_bias[0] = miss_bias[0] * _FADING + ((winner == REST) - rest) / miss_bias[1]  # Newton's step
    for index in range(pool.counts[_PIECES]):
        piece = pool.evidence[index]
        error = (piece["candidate"] == winner) - pool.candidates[piece["candidate"]]["score"]
        weights[piece["feature"]] += LEARNING_RATE * error * piece["value"]
