"""The sources that are texts: where the latest tokens occur in one, what follows there is a candidate."""

import numpy as np

from lookup.jit import kernel, prefetch
from lookup.spec_decode.calibration import (
    FAMILIAR_FEATURE,
    FIRST_TEXT_FEATURE,
    REST,
    TEXT_FEATURES,
    CandidatePool,
    candidate_count,
    nominate,
    support,
)
from lookup.spec_decode.draft import Source
from lookup.spec_decode.ngram.index import LENGTH, ORDERS, TOKENS, head_at, link_at, mix

TAIL = 32  # how many of the latest tokens are compared, newest first; a longer match counts as this long
NO_TOKEN = -2  # pads a short tail, and matches nothing
CHAIN_LINKS = 6
ENOUGH_MATCHES = 8  # after this many, shorter n-grams add little
NEARBY = 24  # how far past its cursor a text is scanned
MAX_GAP = 32  # how long a cursor is kept without a match

# A cursor is the place in a text up to which the answer last copied from it, and the context's length at that time.
PLACE, WHEN = 0, 1
NO_CURSOR = -(2**30)

# How a match relates to the cursor. They double as features, after those for every match.
OFFERED, LOG_LENGTH, LONG, LONGEST, LOG_COUNT, SHARE, IN_ANSWER, ALIGNED, RESUMED, NEAR, REST_LOG_LENGTH = range(11)
FAR = 0

_MATCH = np.dtype([("position", "i4"), ("length", "i4"), ("token", "i4"), ("relation", "i4")], align=True)
_LOG = np.log2(np.maximum(np.arange(256), 1)).astype(np.float32)


def new_matches() -> np.ndarray:
    return np.zeros(ORDERS * CHAIN_LINKS + NEARBY + 4, _MATCH)


@kernel
def find_near(matches: np.ndarray, index: np.ndarray, tail: np.ndarray, place: int, gap: int) -> int:
    """Matches around a cursor, `gap` tokens after the answer left it. This is how a copy goes on after an edit."""
    if gap > MAX_GAP:
        return 0
    found = _note(matches, 0, index, tail, place + gap, ALIGNED, 0)  # as many tokens were replaced as written
    if gap:
        found = _note(matches, found, index, tail, place, RESUMED, 0)  # tokens were inserted
        found = _note(matches, found, index, tail, place + 1, RESUMED, 0)  # or stood in for one
        for position in range(place + 2, min(place + NEARBY, index[LENGTH])):
            if index[TOKENS + position - 1] == tail[0]:
                found = _note(matches, found, index, tail, position, NEAR, 1)
    return found


@kernel
def find(matches: np.ndarray, found: int, index: np.ndarray, tail: np.ndarray, owners: np.ndarray, tenant: int) -> int:
    """Add the latest matches of each order, longest first. With `owners`, only the tenant's own positions count."""
    states = _hashes(tail, tenant)
    for order in range(ORDERS - 1, -1, -1):
        position = index[head_at(index, order, states[order])]
        for _ in range(CHAIN_LINKS):
            if not 0 < position < index[LENGTH]:  # A damaged file must not lead outside the array.
                break
            earlier = index[link_at(index, order, position)]  # now, so that its wait overlaps the comparison's
            if not len(owners) or owners[position] == tenant:
                found = _note(matches, found, index, tail, position, FAR, 1 << order)
            position = earlier
        if found >= ENOUGH_MATCHES:
            break
    return found


@kernel
def prefetch_heads(index: np.ndarray, tail: np.ndarray, tenant: int) -> None:
    states = _hashes(tail, tenant)
    for order in range(ORDERS):
        prefetch(index, head_at(index, order, states[order]))


@kernel
def _hashes(tail: np.ndarray, seed: int) -> tuple[int, int, int, int]:
    one = mix(seed, tail[0])
    two = mix(one, tail[1])
    four = mix(mix(two, tail[2]), tail[3])
    return one, two, four, mix(mix(mix(mix(four, tail[4]), tail[5]), tail[6]), tail[7])


@kernel
def _note(
    matches: np.ndarray, found: int, index: np.ndarray, tail: np.ndarray, position: int, relation: int, shortest: int
) -> int:
    if position >= index[LENGTH] or (index[TOKENS + position - 1] != tail[0] and shortest):
        return found
    for other in range(found):
        if matches[other]["position"] == position:
            return found
    length, limit = 0, min(TAIL, position)
    while length < limit and index[TOKENS + position - 1 - length] == tail[length]:
        length += 1
    if length < shortest:  # another n-gram with the same hash
        return found
    match = matches[found]
    match["position"], match["length"], match["relation"] = position, length, relation
    match["token"] = index[TOKENS + position]
    return found + 1


@kernel
def offer(
    pool: CandidatePool, matches: np.ndarray, found: int, text: int, source: int, answer_start: int, vocab_size: int
) -> None:
    """Nominate each token that follows a match, with the evidence for it. `text` is the text's number."""
    base, longest = FIRST_TEXT_FEATURE + text * TEXT_FEATURES, 0
    for number in range(found):
        longest = max(longest, matches[number]["length"])
    if longest > 1:
        support(pool, REST, base + REST_LOG_LENGTH, _LOG[longest] / 2)
    seen = 0  # a bit for each match whose token is done
    for first in range(found):
        token = matches[first]["token"]
        if seen >> first & 1 or not 0 <= token < vocab_size:
            continue
        length = count = relations = 0
        for number in range(first, found):
            match = matches[number]
            if match["token"] == token:
                seen |= 1 << number
                length, count = max(length, match["length"]), count + (match["length"] > 0)
                relations |= 1 << match["relation"] | (match["position"] >= answer_start) << IN_ANSWER
        # On equal lengths, a text followed by its cursor is credited; then the prediction, which the client counts.
        claim = length + (relations >> ALIGNED & 1) + 0.5 * (source == Source.PREDICTION.value)
        candidate = nominate(pool, token, source, claim)
        if count:
            support(pool, candidate, base + OFFERED, 1.0)
            support(pool, candidate, base + SHARE, count / found)
        if length > 1:
            support(pool, candidate, base + LOG_LENGTH, _LOG[length] / 2)
        if length == TAIL:
            support(pool, candidate, base + LONG, 1.0)
        if length == longest > 0:
            support(pool, candidate, base + LONGEST, 1.0)
        if count > 1:
            support(pool, candidate, base + LOG_COUNT, _LOG[count] / 2)
        for feature in range(IN_ANSWER, NEAR + 1):
            if relations >> feature & 1:
                support(pool, candidate, base + feature, 1.0)


@kernel
def favour_familiar(pool: CandidatePool, context: np.ndarray) -> None:
    """Whichever source offered it, a token that is already in the context is likelier to come."""
    for number in range(1, candidate_count(pool)):
        token = pool.candidates[number]["token"]
        position = context[head_at(context, 0, mix(0, token))]
        if position and context[TOKENS + position - 1] == token:
            support(pool, number, FAMILIAR_FEATURE, 1.0)


@kernel
def move_cursor(cursor: np.ndarray, matches: np.ndarray, found: int, drawn: int, context_length: int) -> None:
    """Follow the best match that foresaw `drawn`, if it is convincing. One near the cursor needs less to be."""
    best = 3
    for number in range(found):
        match = matches[number]
        if match["token"] == drawn:
            on_track = match["relation"] == ALIGNED and cursor[WHEN] == context_length
            merit = match["length"] + (4 if on_track else 0 if match["relation"] == FAR else 3)
            if merit > best:
                best, place = merit, match["position"] + 1
    if best > 3:
        cursor[PLACE], cursor[WHEN] = place, context_length + 1
