"""Turns the sources' evidence about the next token into chances, and learns from what the model then draws.

It is a multinomial logistic regression. Each piece of evidence adds a weighted value to one candidate's score, and the
chances are the softmax of the scores. Candidate 0 stands for every token that no source offered.
"""

from typing import NamedTuple

import numpy as np

from lookup.jit import kernel

# The weights that a new engine starts from, rounded from what it learns on chat, RAG and code-edit traffic. Long
# matches in the history and the corpus are rare there, so their weights are set nearer to the context's.
_TEXT_PRIORS = [  # a column for each feature in `matches.py`
    [0.7, 1.6, 0.9, 0.4, 0.9, 0.7, -1.4, 0.7, 0.1, 0.7, -0.4],  # context
    [1.0, 1.4, 0.5, 0.4, 0.3, 0.5, 0.0, 2.5, 1.0, 1.0, -0.4],  # prediction
    [-0.9, 2.0, 1.5, 0.4, 0.6, 0.1, 0.0, 0.0, 0.0, 0.0, 0.0],  # history
    [-0.6, 1.4, 1.5, 0.3, 0.6, 0.5, 0.0, 0.0, 0.0, 0.0, 0.0],  # corpus
]
_TABLE_PRIORS = [  # a column for each feature in `recycled.py`
    [-0.6, 1.4, -0.3, 0.3, -0.7],  # the base table
    [0.3, 1.3, -0.7, 1.1, -0.3],  # recycled after one token
    [0.1, 0.8, -1.0, 0.3, -0.1],  # after two
    [0.1, 0.6, -1.2, 0.2, 0.0],  # after three
]
_REST_PRIOR, _FAMILIAR_PRIOR = 3.9, 1.4

TEXT_FEATURES, TABLE_FEATURES = len(_TEXT_PRIORS[0]), len(_TABLE_PRIORS[0])
FIRST_TABLE_FEATURE = len(_TEXT_PRIORS) * TEXT_FEATURES
REST_FEATURE = FIRST_TABLE_FEATURE + len(_TABLE_PRIORS) * TABLE_FEATURES
FAMILIAR_FEATURE = REST_FEATURE + 1
REST = 0
LEARNING_RATE = 0.02
_FIRST_CERTAINTY, _FORGETTING, _FADING = 3.0, 0.98, 0.995

_MAX_CANDIDATES, _MAX_EVIDENCE = 256, 2048  # above what the sources can offer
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


def prior_weights() -> np.ndarray:
    return np.array([*np.ravel(_TEXT_PRIORS), *np.ravel(_TABLE_PRIORS), _REST_PRIOR, _FAMILIAR_PRIOR], np.float32)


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


def new_candidate_pool() -> CandidatePool:
    candidates, evidence = np.zeros(_MAX_CANDIDATES, _CANDIDATE), np.zeros(_MAX_EVIDENCE, _EVIDENCE)
    return CandidatePool(candidates, evidence, np.zeros(2 * _MAX_CANDIDATES, np.int32), np.zeros(2, np.int32))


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
    cell = token & 2 * _MAX_CANDIDATES - 1
    while pool.cells[cell] and pool.candidates[pool.cells[cell]]["token"] != token:
        cell = cell + 1 & 2 * _MAX_CANDIDATES - 1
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
