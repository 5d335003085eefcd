"""Finds where the latest tokens occur in an indexed text, and turns those matches into candidates with evidence."""

import numpy as np

from lookup.jit import kernel, prefetch
from lookup.spec_decode.calibration import REST, Candidates, add_candidate, add_evidence
from lookup.spec_decode.draft import Source
from lookup.spec_decode.ngram.index import LENGTH, ORDERS, TOKENS, head_at, link_at, mix
from lookup.spec_decode.proposer import TAIL

_CHAIN_LINKS = 6
_ENOUGH_MATCHES = 8  # After this many, shorter n-grams add little.
_NEARBY = 24  # how far past its cursor a text is scanned
_MAX_GAP = 32  # how long a cursor is kept without a match
_CONVINCING = 4  # the least merit of a match that moves a cursor
MAX_MATCHES = ORDERS * _CHAIN_LINKS + _NEARBY + 4

# One sequence's view of a text. `texts/base.py` explains the fields that are not explained here.
TEXT = np.dtype(
    [
        ("index_at", "i8"),
        ("cursor", "i8"),  # the position up to which the answer last copied from it
        ("cursor_time", "i8"),  # the context's length when it did, or NO_CURSOR
        ("source", "i8"),
        ("followed", "i8"),
        ("owned", "i8"),
        ("answer_start", "i8"),  # the position from which it is the answer itself
        ("original", "i8"),  # that text's row, or NO_ORIGINAL
        ("muted", "i8"),  # whether the answer follows another spelling of it
    ]
)
NO_CURSOR = -(2**30)
NO_ORIGINAL = -1

# A text's features. ALIGNED, RESUMED and NEAR also say how a match lies to the cursor, and FAR that it is elsewhere.
PROPOSED, LOG_LENGTH, LONG, LONGEST, LOG_COUNT, SHARE, IN_ANSWER, ALIGNED, RESUMED, NEAR, REST_LOG_LENGTH = range(11)
TEXT_FEATURES = 11
FAR = 0

# `position` is that of the `token` after the match. A `length` is at most TAIL.
MATCH = np.dtype([("position", "i4"), ("length", "i4"), ("token", "i4"), ("relation", "i4")], align=True)
_LOG = np.log2(np.maximum(np.arange(256), 1)).astype(np.float32)


@kernel
def find_near(matches: np.ndarray, index: np.ndarray, tail: np.ndarray, cursor: int, gap: int) -> int:
    """Matches around a cursor, `gap` tokens after the answer left it. This is how a copy goes on after an edit."""
    if gap > _MAX_GAP:
        return 0
    found = _add_match(matches, 0, index, tail, cursor + gap, ALIGNED, 0)  # as many tokens were replaced as written
    if gap:
        found = _add_match(matches, found, index, tail, cursor, RESUMED, 0)  # tokens were inserted
        found = _add_match(matches, found, index, tail, cursor + 1, RESUMED, 0)  # or stood in for one
        for position in range(cursor + 2, min(cursor + _NEARBY, index[LENGTH])):
            if index[TOKENS + position - 1] == tail[0]:
                found = _add_match(matches, found, index, tail, position, NEAR, 1)
    return found


@kernel
def find(matches: np.ndarray, found: int, index: np.ndarray, tail: np.ndarray, owners: np.ndarray, tenant: int) -> int:
    """Add the latest matches of each order, longest first. With `owners`, only the tenant's own positions count."""
    hashes = _hashes(tail, tenant)
    for order in range(ORDERS - 1, -1, -1):
        position = index[head_at(index, order, hashes[order])]
        for _ in range(_CHAIN_LINKS):
            if not 0 < position < index[LENGTH]:  # A damaged file must not lead outside the array.
                break
            earlier = index[link_at(index, order, position)]  # now, so that its wait overlaps the comparison's
            if not len(owners) or owners[position] == tenant:
                found = _add_match(matches, found, index, tail, position, FAR, 1 << order)
            position = earlier
        if found >= _ENOUGH_MATCHES:
            break
    return found


@kernel
def prefetch_heads(index: np.ndarray, tail: np.ndarray, tenant: int) -> None:
    hashes = _hashes(tail, tenant)
    for order in range(ORDERS):
        prefetch(index, head_at(index, order, hashes[order]))


@kernel
def _hashes(tail: np.ndarray, seed: int) -> tuple[int, int, int, int]:
    """Of the last 1, 2, 4 and 8 tokens."""
    one = mix(seed, tail[0])
    two = mix(one, tail[1])
    four = mix(mix(two, tail[2]), tail[3])
    return one, two, four, mix(mix(mix(mix(four, tail[4]), tail[5]), tail[6]), tail[7])


@kernel
def _add_match(
    matches: np.ndarray, found: int, index: np.ndarray, tail: np.ndarray, position: int, relation: int, shortest: int
) -> int:
    """Add the match that ends before `position`, if it is new and has `shortest` tokens. Returns the new count."""
    if position >= index[LENGTH] or (index[TOKENS + position - 1] != tail[0] and shortest):
        return found
    for other in range(found):
        if matches[other]["position"] == position:
            return found
    length = 0
    limit = min(TAIL, position)
    while length < limit and index[TOKENS + position - 1 - length] == tail[length]:
        length += 1
    if length < shortest:  # another n-gram with the same hash
        return found
    match = matches[found]
    match["position"] = position
    match["length"] = length
    match["relation"] = relation
    match["token"] = index[TOKENS + position]
    return found + 1


@kernel
def add_matches(
    candidates: Candidates, matches: np.ndarray, text: np.void, first_feature: int, vocab_size: int
) -> None:
    """Add each token that follows a match as a candidate, with the evidence of all its matches."""
    longest = 0
    for match in matches:
        longest = max(longest, match["length"])
    if longest > 1:
        add_evidence(candidates, REST, first_feature + REST_LOG_LENGTH, _LOG[longest] / 2)
    done = 0  # a bit for each match whose token has been added
    for first in range(len(matches)):
        token = matches[first]["token"]
        if done >> first & 1 or not 0 <= token < vocab_size:
            continue
        length = 0
        count = 0
        relations = 0  # a bit for each feature from IN_ANSWER to NEAR
        for number in range(first, len(matches)):
            match = matches[number]
            if match["token"] == token:
                done |= 1 << number
                length = max(length, match["length"])
                count += match["length"] > 0
                relations |= 1 << match["relation"] | (match["position"] >= text["answer_start"]) << IN_ANSWER
        # On equal lengths, a text followed by its cursor is credited; then the prediction, which the client counts.
        claim = length + (relations >> ALIGNED & 1) + 0.5 * (text["source"] == Source.PREDICTION.value)
        candidate = add_candidate(candidates, token, text["source"], claim)
        if count:
            add_evidence(candidates, candidate, first_feature + PROPOSED, 1.0)
            add_evidence(candidates, candidate, first_feature + SHARE, count / len(matches))
        if length > 1:
            add_evidence(candidates, candidate, first_feature + LOG_LENGTH, _LOG[length] / 2)
        if length == TAIL:
            add_evidence(candidates, candidate, first_feature + LONG, 1.0)
        if length == longest > 0:
            add_evidence(candidates, candidate, first_feature + LONGEST, 1.0)
        if count > 1:
            add_evidence(candidates, candidate, first_feature + LOG_COUNT, _LOG[count] / 2)
        for feature in range(IN_ANSWER, NEAR + 1):
            if relations >> feature & 1:
                add_evidence(candidates, candidate, first_feature + feature, 1.0)


@kernel
def move_cursor(text: np.void, matches: np.ndarray, sampled: int, context_length: int) -> None:
    """Follow the best match that foresaw `sampled`, if it is convincing. One near the cursor may be shorter."""
    best_merit = 0
    best_position = 0
    for match in matches:
        if match["token"] == sampled:
            on_track = match["relation"] == ALIGNED and text["cursor_time"] == context_length
            merit = match["length"] + (4 if on_track else 0 if match["relation"] == FAR else 3)
            if merit > best_merit:
                best_merit = merit
                best_position = match["position"]
    if best_merit >= _CONVINCING:
        text["cursor"] = best_position + 1
        text["cursor_time"] = context_length + 1


@kernel
def keep_answer_matches(matches: np.ndarray, found: int, text: np.void) -> int:
    """For a muted text. Only the answer's own part of it is spelled as the answer is. Returns the new count."""
    kept = 0
    for number in range(found):
        if matches[number]["position"] >= text["answer_start"] and matches[number]["length"]:
            matches[kept] = matches[number]
            matches[kept]["relation"] = FAR
            kept += 1
    return kept


@kernel
def choose_spelling(text: np.void, original: np.void, context_length: int) -> None:
    """After the cursors have moved: a token that only one of two spellings foresaw shows which the answer follows."""
    text_moved = text["cursor_time"] > context_length
    original_moved = original["cursor_time"] > context_length and original["cursor"] <= original["answer_start"]
    if text_moved != original_moved:
        text["muted"] = original_moved
        original["muted"] = text_moved
    elif context_length - text["cursor_time"] > _MAX_GAP:
        original["muted"] = False
