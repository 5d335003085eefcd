"""Finds where the latest tokens occur in an indexed text, and turns those matches into candidates with evidence.

As in `calibration.py`, indexes are unsigned, and few branches depend on the tokens.
"""

import numpy as np

from lookup.jit import kernel, prefetch
from lookup.spec_decode.calibration import REST, Candidates, add_candidate, add_evidence
from lookup.spec_decode.draft import Source
from lookup.spec_decode.ngram.index import LENGTH, ORDERS, TOKENS, head_at, link_at, mix
from lookup.spec_decode.proposer import TAIL
from lookup.spec_decode.simd import common_suffix, inlined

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
_HALF_LOG = np.log2(np.maximum(np.arange(256), 1)).astype(np.float32) / 2
_FLAG = np.array([0, 1], np.float32)

# The fields of a group: the matches that one token follows. _RELATIONS has a bit for each of theirs, and IN_ANSWER.
_TOKEN, _LENGTH, _COUNT, _RELATIONS = range(4)
_CELLS = 512
SCRATCH = np.dtype(
    [
        ("chains", "u4", (ORDERS, _CHAIN_LINKS)),  # positions, and then 0
        (
            "groups",
            "i4",
            (_CELLS, 4),
        ),  # a hash table by token, which is empty between calls. A free row has no relations.
        ("group_cells", "u2", 1 + MAX_MATCHES),  # its rows that are in use
        ("match_by_position", "u1", _CELLS),  # by its low bits. It is never cleared, so a cell may be stale.
    ],
    align=True,
)


@inlined
def find_near(matches: np.ndarray, scratch: np.void, index: np.ndarray, tail: np.ndarray, cursor: int, gap: int) -> int:
    """Matches around a cursor, `gap` tokens after the answer left it. This is how a copy goes on after an edit."""
    if gap > _MAX_GAP:
        return 0
    length = index[LENGTH]
    found = 0
    if cursor + gap < length:  # as many tokens were replaced as written
        found = _add_match(matches, found, scratch, index, tail, cursor + gap, ALIGNED, 0)
    if gap:
        for position in range(cursor, min(cursor + 2, length)):  # tokens were inserted, or stood in for one
            found = _add_match(matches, found, scratch, index, tail, position, RESUMED, 0)
        last = tail[0]
        for position in range(cursor + 2, min(cursor + _NEARBY, length)):
            if index[np.uint64(TOKENS + position - 1)] == last:
                found = _add_match(matches, found, scratch, index, tail, position, NEAR, 1)
    return found


@inlined
def find(
    matches: np.ndarray,
    found: int,
    scratch: np.void,
    index: np.ndarray,
    tail: np.ndarray,
    owners: np.ndarray,
    tenant: int,
) -> int:
    """Add the latest matches of each order, longest first. With `owners`, only the tenant's own positions count."""
    chains = scratch["chains"]
    _follow_chains(chains, index, tail, owners, tenant)
    for order in range(ORDERS - 1, -1, -1):
        for link in range(_CHAIN_LINKS):
            position = int(np.int64(chains[order, link]))
            if not position:
                break
            if not len(owners) or owners[position] == tenant:
                found = _add_match(matches, found, scratch, index, tail, position, FAR, 1 << order)
        if found >= _ENOUGH_MATCHES:
            break
    return found


@inlined
def _follow_chains(chains: np.ndarray, index: np.ndarray, tail: np.ndarray, owners: np.ndarray, tenant: int) -> None:
    """All orders take each link together, so that their waits for memory overlap."""
    hashes = _hashes(tail, tenant)
    length = np.uint32(index[LENGTH])
    links = index[link_at(index, 0, 0) :]
    heads = (
        head_at(index, 0, hashes[0]),
        head_at(index, 1, hashes[1]),
        head_at(index, 2, hashes[2]),
        head_at(index, 3, hashes[3]),
    )
    for link in range(_CHAIN_LINKS):
        for order in range(ORDERS):
            if link:
                position = np.uint32(links[np.int64(chains[order, link - 1]) * ORDERS + order])
            else:
                position = np.uint32(index[np.uint64(heads[order])])
            position = position if position < length else np.uint32(0)  # A damaged file must not lead outside.
            chains[order, link] = position
            prefetch(index, TOKENS + int(np.int64(position)))
            if len(owners):
                prefetch(owners, int(np.int64(position)))


@inlined
def prefetch_heads(index: np.ndarray, tail: np.ndarray, tenant: int) -> None:
    hashes = _hashes(tail, tenant)
    for order in range(ORDERS):
        prefetch(index, head_at(index, order, hashes[order]))


@inlined
def _hashes(tail: np.ndarray, seed: int) -> tuple[int, int, int, int]:
    """Of the last 1, 2, 4 and 8 tokens."""
    one = mix(seed, tail[0])
    two = mix(one, tail[1])
    four = mix(mix(two, tail[2]), tail[3])
    return one, two, four, mix(mix(mix(mix(four, tail[4]), tail[5]), tail[6]), tail[7])


@inlined
def _add_match(
    matches: np.ndarray,
    found: int,
    scratch: np.void,
    index: np.ndarray,
    tail: np.ndarray,
    position: int,
    relation: int,
    shortest: int,
) -> int:
    """Add the match that ends before `position`, if it is new and has `shortest` tokens. Returns the new count."""
    cell = position & _CELLS - 1
    other = np.int64(scratch["match_by_position"][cell])
    difference = matches[other]["position"] ^ position | (other >= found)
    if difference & _CELLS - 1:  # No match has these low bits.
        scratch["match_by_position"][cell] = found
    elif not difference or _has_position(matches, found, position):
        return found

    if position >= TAIL:
        length = common_suffix(index, TOKENS + position, tail)
    else:
        length = 0
        while length < position and index[TOKENS + position - 1 - length] == tail[length]:
            length += 1
    match = matches[np.uint64(found)]
    match["position"] = position
    match["length"] = length
    match["relation"] = relation
    match["token"] = index[np.uint64(TOKENS + position)]
    return found + (length >= shortest)  # A shorter one is another n-gram with the same hash.


@kernel
def _has_position(matches: np.ndarray, found: int, position: int) -> bool:
    for other in range(found):  # noqa: SIM110
        if matches[other]["position"] == position:
            return True
    return False


@inlined
def add_matches(
    candidates: Candidates, matches: np.ndarray, scratch: np.void, text: np.void, first_feature: int, vocab_size: int
) -> None:
    """Add each token that follows a match as a candidate, with the evidence of all its matches."""
    group_count, longest = _group_by_token(matches, scratch, text["answer_start"])
    add_evidence(candidates, REST, first_feature + REST_LOG_LENGTH, _HALF_LOG[np.uint8(longest)])
    source = text["source"]
    followed = text["followed"]
    share = np.float32(1 / len(matches))
    for number in range(group_count):
        group = scratch["groups"][scratch["group_cells"][number]]
        token = group[_TOKEN]
        length = group[_LENGTH]
        count = group[_COUNT]
        relations = group[_RELATIONS]
        group[_LENGTH] = 0
        group[_COUNT] = 0
        group[_RELATIONS] = 0
        if not 0 <= token < vocab_size:
            continue
        # On equal lengths, a text followed by its cursor is credited; then the prediction, which the client counts.
        claim = length + (relations >> ALIGNED & 1) + 0.5 * (source == Source.PREDICTION.value)
        candidate = add_candidate(candidates, token, source, claim)
        add_evidence(candidates, candidate, first_feature + PROPOSED, _flag(count > 0))
        add_evidence(candidates, candidate, first_feature + SHARE, np.float32(count) * share)
        add_evidence(candidates, candidate, first_feature + LOG_LENGTH, _HALF_LOG[np.uint8(length)])
        add_evidence(candidates, candidate, first_feature + LONG, _flag(length == TAIL))
        add_evidence(candidates, candidate, first_feature + LONGEST, _flag(length == max(longest, 1)))
        add_evidence(candidates, candidate, first_feature + LOG_COUNT, _HALF_LOG[np.uint8(count)])
        if followed:  # No other text has these features.
            for feature in range(IN_ANSWER, NEAR + 1):
                add_evidence(candidates, candidate, first_feature + feature, _flag(relations >> feature & 1 != 0))


@inlined
def _flag(condition: bool) -> float:
    return _FLAG[np.uint8(condition)]  # type: ignore[no-any-return]


@inlined
def _group_by_token(matches: np.ndarray, scratch: np.void, answer_start: int) -> tuple[int, int]:
    """Returns the number of groups, and the longest match's length."""
    groups = scratch["groups"]
    count = 0
    longest = 0
    for place in range(len(matches)):
        match = matches[place]
        token = match["token"]
        length = match["length"]
        cell = token & _CELLS - 1
        while groups[cell, _RELATIONS] * np.int64(groups[cell, _TOKEN] ^ token):  # It holds another token.
            cell = cell + 1 & _CELLS - 1
        group = groups[cell]
        scratch["group_cells"][np.uint64(count)] = cell
        count += group[_RELATIONS] == 0
        group[_TOKEN] = token
        group[_LENGTH] = max(group[_LENGTH], length)
        group[_COUNT] += length > 0
        group[_RELATIONS] |= 1 << match["relation"] | (match["position"] >= answer_start) << IN_ANSWER
        longest = max(longest, length)
    return count, longest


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
