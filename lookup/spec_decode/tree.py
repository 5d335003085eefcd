"""The compiled hot path: poll the sources, grow a tree best first, and learn from the tokens that were drawn.

One call serves a whole batch, and knows each sequence's drafter by the address of its OWN.
"""

from typing import NamedTuple

import numpy as np

from lookup.jit import array_at, entry_point_with_gil, kernel
from lookup.limits import MAX_DRAFT_NODES
from lookup.spec_decode.calibration import CandidatePool, clear, correct, new_candidate_pool, score_candidates
from lookup.spec_decode.draft import Source
from lookup.spec_decode.ngram.index import CAPACITY, LENGTH, TOKENS, append
from lookup.spec_decode.ngram.matches import (
    NO_TOKEN,
    PLACE,
    TAIL,
    WHEN,
    favour_familiar,
    find,
    find_near,
    move_cursor,
    new_matches,
    offer,
    prefetch_heads,
)
from lookup.spec_decode.proposers.recycling import DEPTH, WIDTH, offer_successors, prefetch_successors

# A text's row of `Sources.traits` starts with its cursor. The rest is as in `texts/base.py`.
SOURCE, FOLLOWED, OWNED, ANSWER_START = range(2, 6)
_NOT_DRAWN: int = np.int64(-1)  # type: ignore[assignment]  # A literal would compile `_poll` a second time.


# What is one sequence's own. The first four are addresses.
OWN = np.dtype(
    [
        *((name, np.int64) for name in ("texts", "traits", "miss_bias", "stop_ids")),
        *((name, np.int64) for name in ("stops", "forced", "forced_count", "sampled", "tenant", "recycling_key")),
    ]
)
CRAMPED = 1 << 62  # beside the bits of woken texts: the context may not hold another step's tokens
_ANY_LENGTH = 2**40  # An index says itself how long it is.


class Shared(NamedTuple):
    """What all sequences draft from."""

    texts: int  # how many each has. The first is its context.
    wakes: np.ndarray  # for each token, a bit for each text that waits for it
    owners: np.ndarray  # the tenant of each position of the history
    base: np.ndarray
    recycled: np.ndarray
    weights: np.ndarray  # [whether sampled, feature]
    vocab_size: int


class Sources(NamedTuple):
    """Everything that one sequence drafts from."""

    context: np.ndarray  # an index
    texts: np.ndarray  # the addresses of indexes
    traits: np.ndarray  # [text, column]
    owners: np.ndarray
    base: np.ndarray
    recycled: np.ndarray
    weights: np.ndarray
    miss_bias: np.ndarray
    stop_ids: np.ndarray
    forced: np.ndarray  # tokens that are certain to come next
    tenant: int
    recycling_key: int
    vocab_size: int


@kernel
def _sources(shared: Shared, address: int) -> Sources:
    own = array_at(address, 1, OWN)[0]
    texts = array_at(own["texts"], shared.texts, np.int64)
    return Sources(
        array_at(texts[0], _ANY_LENGTH, np.int32),
        texts,
        array_at(own["traits"], (shared.texts, ANSWER_START + 1), np.int64),
        shared.owners,
        shared.base,
        shared.recycled,
        shared.weights[own["sampled"]],
        array_at(own["miss_bias"], 2, np.float32),
        array_at(own["stop_ids"], own["stops"], np.int32),
        array_at(own["forced"], own["forced_count"], np.int32),
        own["tenant"],
        own["recycling_key"],
        shared.vocab_size,
    )


class Workspace(NamedTuple):
    pool: CandidatePool
    matches: np.ndarray
    tails: np.ndarray  # [1 + node, TAIL]: the latest tokens at the root and at each node, newest first
    frontier: np.ndarray  # a heap of the nodes that could be added next


def new_workspace(texts: int) -> Workspace:
    pool = new_candidate_pool(texts * len(new_matches()) + (1 + DEPTH) * WIDTH)
    tails = np.zeros((1 + MAX_DRAFT_NODES, TAIL), np.int32)
    return Workspace(pool, new_matches(), tails, np.zeros(len(tails) * len(pool.candidates), np.int64))


@kernel
def _poll(sources: Sources, work: Workspace, tail: np.ndarray, depth: int, drawn: int) -> int:
    """Fill the pool for the token after `tail`, `depth` tokens past the context. With `drawn`, move the cursors."""
    pool, matches, length = work.pool, work.matches, sources.context[LENGTH]
    # The large sources are far from the cache. They are asked first, and answer while the near ones are searched.
    prefetch_successors(sources.base, sources.recycled, sources.recycling_key, tail)
    for text in range(len(sources.texts)):
        index = array_at(sources.texts[text], _ANY_LENGTH, np.int32)
        if not sources.traits[text, FOLLOWED] and index[LENGTH]:
            prefetch_heads(index, tail, sources.tenant * sources.traits[text, OWNED])
    clear(pool)
    for text in range(len(sources.texts)):
        index, traits, found = array_at(sources.texts[text], _ANY_LENGTH, np.int32), sources.traits[text], 0
        if not index[LENGTH]:
            continue
        if traits[FOLLOWED]:
            found = find_near(matches, index, tail, traits[PLACE], length + depth - traits[WHEN])
        owners = sources.owners[: len(sources.owners) * traits[OWNED]]
        found = find(matches, found, index, tail, owners, sources.tenant * traits[OWNED])
        offer(pool, matches, found, text, traits[SOURCE], traits[ANSWER_START], sources.vocab_size)
        if traits[FOLLOWED] and drawn >= 0:
            move_cursor(traits, matches, found, drawn, length)
    offer_successors(pool, sources.base, sources.recycled, sources.recycling_key, tail)
    favour_familiar(pool, sources.context)
    return score_candidates(pool, sources.weights, sources.miss_bias)


@entry_point_with_gil
def learn(
    shared: Shared, work: Workspace, drafters: np.ndarray, counts: np.ndarray, drawn: np.ndarray, woken: np.ndarray
) -> bool:
    """Each drafter has drawn the next `counts` of `drawn`. An address of 0 is none. Returns whether any is `woken`.

    Each token corrects the calibration, and joins the context.
    """
    stop, any_woken = 0, False
    for number, address in enumerate(drafters):
        start, stop, woken[number] = stop, stop + counts[number], 0
        if not address:
            continue
        sources = _sources(shared, address)
        for token in drawn[start:stop]:
            if token < len(shared.wakes):
                woken[number] |= shared.wakes[token]
            _read_tail(work.tails[0], sources.context)
            _poll(sources, work, work.tails[0], 0, np.int64(token))  # type: ignore[arg-type]
            correct(work.pool, sources.weights, sources.miss_bias, token)
            append(sources.context, token, 0)
        if sources.context[CAPACITY] - sources.context[LENGTH] <= MAX_DRAFT_NODES:
            woken[number] |= CRAMPED
        any_woken |= woken[number] != 0
    return any_woken


@entry_point_with_gil
def grow(
    shared: Shared,
    work: Workspace,
    drafters: np.ndarray,
    max_depths: np.ndarray,
    size: int,
    floor: float,
    branches: bool,
    nodes: np.ndarray,
    chances: np.ndarray,
    counts: np.ndarray,
) -> None:
    """For each drafter, at most `size` nodes with a chance of at least `floor`. The last three arrays are filled."""
    for number, address in enumerate(drafters):
        counts[number] = 0
        if address and max_depths[number]:
            sources, own = _sources(shared, address), chances[number][:size]
            counts[number] = _grow(sources, work, nodes[number], own, max_depths[number], floor, branches)


@kernel
def _grow(
    sources: Sources,
    work: Workspace,
    nodes: np.ndarray,
    chances: np.ndarray,
    max_depth: int,
    floor: float,
    branches: bool,
) -> int:
    """Fill `nodes` (tokens, parents, depths, sources) and `chances`, likeliest path first, and return how many.

    A node's chance is the product along its path, so any first few nodes form a tree, and the best of that size.
    """
    tails, frontier, candidates = work.tails, work.frontier, work.pool.candidates
    forced, stop_ids = sources.forced, sources.stop_ids
    _read_tail(tails[0], sources.context)
    size = waiting = depth = 0
    chance = 1.0
    while size < len(chances):
        # Expand the node added last, or at first the root.
        if depth < min(len(forced), max_depth):
            waiting = _push(frontier, waiting, _pack(chance, forced[depth], size, Source.GRAMMAR.value))
        elif depth < max_depth:
            best = 0
            for number in range(1, _poll(sources, work, tails[size], depth, _NOT_DRAWN)):
                candidate = candidates[number]
                # A stop token is not worth a node: nothing is drawn after it.
                if chance * candidate["score"] >= floor and not _holds(stop_ids, candidate["token"]):
                    entry = _pack(chance * candidate["score"], candidate["token"], size, candidate["source"])
                    best = max(best, entry)
                    if branches:
                        waiting = _push(frontier, waiting, entry)
            if best and not branches:
                waiting = _push(frontier, waiting, best)
        if not waiting:
            break

        waiting -= 1
        chance, token, above, source = _unpack(_pop(frontier, waiting))
        depth = nodes[2, above - 1] + 1 if above else 1
        nodes[0, size], nodes[1, size], nodes[2, size], nodes[3, size] = token, above - 1, depth, source
        chances[size] = chance
        size += 1
        tails[size, 0] = token
        for back in range(1, TAIL):
            tails[size, back] = tails[above, back - 1]
    return size


@kernel
def _read_tail(tail: np.ndarray, context: np.ndarray) -> None:
    for back in range(TAIL):
        tail[back] = context[TOKENS + context[LENGTH] - 1 - back] if back < context[LENGTH] else NO_TOKEN


@kernel
def _holds(tokens: np.ndarray, token: int) -> bool:
    for other in tokens:  # noqa: SIM110
        if other == token:
            return True
    return False


# An entry of the frontier is an integer that sorts by chance:
#   chance 28 bits | token 24 | row of its parent 7 | source 4


@kernel
def _pack(chance: float, token: int, above: int, source: int) -> int:
    return int(chance * 2**27) << 35 | token << 11 | above << 4 | source


@kernel
def _unpack(entry: int) -> tuple[float, int, int, int]:
    return (entry >> 35) / 2**27, entry >> 11 & 2**24 - 1, entry >> 4 & 127, entry & 15


@kernel
def _push(heap: np.ndarray, size: int, entry: int) -> int:
    place = size
    while place and heap[(place - 1) // 2] < entry:
        heap[place] = heap[(place - 1) // 2]
        place = (place - 1) // 2
    heap[place] = entry
    return size + 1


@kernel
def _pop(heap: np.ndarray, size: int) -> int:
    """Take the largest entry, leaving `size`."""
    top, last, place = heap[0], heap[size], 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        child += child + 1 < size and heap[child + 1] > heap[child]
        if heap[child] <= last:
            break
        heap[place] = heap[child]
        place = child
    heap[place] = last
    return int(top)
