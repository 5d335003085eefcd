"""Builds best-first draft trees from the proposers' candidates, and shows the proposers each sampled token.

One compiled call serves a whole batch. It knows each sequence by the address of a DRAFT_STATE record.
"""

from typing import NamedTuple

import numpy as np

from lookup.jit import array_at, call_at, entry_point_with_gil, kernel
from lookup.limits import MAX_DRAFT_NODES
from lookup.spec_decode.calibration import (
    IN_CONTEXT_FEATURE,
    NO_TOKEN,
    Candidates,
    add_evidence,
    candidates_at,
    clear,
    score_candidates,
    update_weights,
)
from lookup.spec_decode.draft import DEPTH, PARENT, SOURCE, TOKEN
from lookup.spec_decode.frontier import pack, pop, push, unpack
from lookup.spec_decode.ngram.index import CAPACITY, LENGTH, TOKENS, append, has_token
from lookup.spec_decode.proposer import ANY_LENGTH, TAIL, Trees

PROPOSER = np.dtype(
    [("propose_at", "i8"), ("prefetch_at", "i8"), ("first_feature", "i8"), ("source", "i8"), ("costly", "i8")]
)
DRAFT_STATE = np.dtype(
    [
        ("context_at", "i8"),  # an n-gram index
        ("proposer_states_at", "i8"),  # int64 [proposer]: each one's `ProposerState.address`, or 0
        ("rest_biases_at", "i8"),  # float32 [2, 2]: for each of the two calibrations
        ("stop_ids_at", "i8"),
        ("stop_count", "i8"),
        # Its rows of `TreeBuilder.weights`: for the nodes where no costly proposer has spoken, and for the others.
        ("calibrations", "i8", 2),
    ]
)
_NOT_SAMPLED: int = np.int64(-1)  # type: ignore[assignment]  # A literal would compile its callee a second time.


class TreeBuilder(NamedTuple):
    """What the compiled code needs of the speculator."""

    proposers: np.ndarray  # of PROPOSER
    weights: np.ndarray  # [calibration, feature]
    query: np.ndarray  # one QUERY
    tails: np.ndarray  # [1 + node, TAIL]: the latest tokens at the root and at each node
    frontier: np.ndarray  # a max-heap of the nodes that could be added next


class TreeLimits(NamedTuple):
    max_nodes: int
    min_probability: float
    branches: bool  # Otherwise each draft is a chain.


@entry_point_with_gil
def build_trees(
    builder: TreeBuilder, states: np.ndarray, max_depths: np.ndarray, limits: TreeLimits, trees: Trees
) -> None:
    """Fill `trees`. `states` has an address for each sequence, or 0 for one that gets no tree."""
    for sequence, address in enumerate(states):
        trees.sizes[sequence] = 0
        if address and max_depths[sequence]:
            state = array_at(address, 1, DRAFT_STATE)[0]
            nodes = trees.nodes[sequence]
            probabilities = trees.probabilities[sequence]
            trees.sizes[sequence] = _build_tree(builder, state, max_depths[sequence], limits, nodes, probabilities)


@kernel
def _build_tree(
    builder: TreeBuilder,
    state: np.void,
    max_depth: int,
    limits: TreeLimits,
    nodes: np.ndarray,
    probabilities: np.ndarray,
) -> int:
    """Best-first search. No node is likelier than its parent, so the first n nodes are the best tree of that size."""
    tails = builder.tails
    _read_tail(tails[0], array_at(state["context_at"], ANY_LENGTH, np.int32))
    size = 0
    waiting = 0  # entries in the frontier
    # Of the node that was added last, or at first of the root. Its row of `tails` is `size`.
    depth = 0
    probability = 1.0
    while size < limits.max_nodes:
        if depth < max_depth:
            candidates = _gather_candidates(builder, state, tails[size], depth, _NOT_SAMPLED)
            waiting = _push_children(builder.frontier, waiting, candidates, state, size, probability, limits)
        if not waiting:
            break

        waiting -= 1
        probability, token, parent_row, source = unpack(pop(builder.frontier, waiting))
        depth = nodes[DEPTH, parent_row - 1] + 1 if parent_row else 1
        nodes[TOKEN, size] = token
        nodes[PARENT, size] = parent_row - 1
        nodes[DEPTH, size] = depth
        nodes[SOURCE, size] = source
        probabilities[size] = probability
        size += 1
        tails[size, 0] = token
        for back in range(1, TAIL):
            tails[size, back] = tails[parent_row, back - 1]
    return size


@kernel
def _push_children(
    frontier: np.ndarray,
    waiting: int,
    candidates: Candidates,
    state: np.void,
    parent_row: int,
    parent_probability: float,
    limits: TreeLimits,
) -> int:
    """Returns the frontier's new size."""
    header = candidates.header[0]
    if header["certain_token"] != NO_TOKEN:
        child = pack(parent_probability, header["certain_token"], parent_row, header["certain_source"])
        return push(frontier, waiting, child)
    best = 0
    for entry in candidates.entries[1 : header["count"]]:
        probability = parent_probability * entry["score"]
        if probability >= limits.min_probability and not _is_stop(state, entry["token"]):
            child = pack(probability, entry["token"], parent_row, entry["source"])
            best = max(best, child)
            if limits.branches:
                waiting = push(frontier, waiting, child)
    if best and not limits.branches:
        waiting = push(frontier, waiting, best)
    return waiting


@entry_point_with_gil
def observe_tokens(
    builder: TreeBuilder, states: np.ndarray, counts: np.ndarray, tokens: np.ndarray, needs_refresh: np.ndarray
) -> bool:
    """Each sequence has sampled the next `counts` of `tokens`. Fills `needs_refresh`, and returns whether any does.

    Each token is shown to the proposers, trains the calibration, and joins its context.
    """
    query = builder.query[0]
    tail = builder.tails[0]
    stop = 0
    any_needs_refresh = False
    for sequence, address in enumerate(states):
        start = stop
        stop += counts[sequence]
        needs_refresh[sequence] = False
        if not address:
            continue
        state = array_at(address, 1, DRAFT_STATE)[0]
        context = array_at(state["context_at"], ANY_LENGTH, np.int32)
        query["needs_refresh"] = 0
        for token in tokens[start:stop]:
            _read_tail(tail, context)
            _gather_candidates(builder, state, tail, 0, np.int64(token))  # type: ignore[arg-type]
            append(context, token, 0)
        if query["needs_refresh"] or context[CAPACITY] - context[LENGTH] <= MAX_DRAFT_NODES:
            needs_refresh[sequence] = True
            any_needs_refresh = True
    return any_needs_refresh


@kernel
def _gather_candidates(builder: TreeBuilder, state: np.void, tail: np.ndarray, depth: int, sampled: int) -> Candidates:
    """Ask each proposer what comes after `tail`, and score what they add. With a `sampled` token, learn from it."""
    query = builder.query[0]
    query_address = np.int64(builder.query.ctypes.data)
    query["tail_at"] = tail.ctypes.data
    query["context_at"] = state["context_at"]
    query["depth"] = depth
    query["sampled"] = sampled
    proposer_states = array_at(state["proposer_states_at"], len(builder.proposers), np.int64)
    for number, proposer in enumerate(builder.proposers):
        if proposer_states[number] and proposer["prefetch_at"]:
            call_at(proposer["prefetch_at"], proposer_states[number], query_address)

    candidates = candidates_at(query["candidates_at"])
    header = candidates.header[0]
    context = array_at(state["context_at"], ANY_LENGTH, np.int32)
    rest_biases = array_at(state["rest_biases_at"], (2, 2), np.float32)
    clear(candidates)
    # First without the costly proposer, and then with it. Both calibrations learn, since the first decides if it runs.
    for costly in range(2):
        old_count = header["count"]
        old_evidence = header["evidence_count"]
        for number, proposer in enumerate(builder.proposers):
            if proposer_states[number] and proposer["costly"] == costly:
                header["first_feature"] = proposer["first_feature"]
                query["source"] = proposer["source"]
                call_at(proposer["propose_at"], proposer_states[number], query_address)
                if header["certain_token"] != NO_TOKEN and sampled < 0:
                    return candidates
        if costly and header["evidence_count"] == old_evidence:
            break

        # Whoever proposed it, a token that is already in the context is likelier to come.
        header["first_feature"] = 0
        for number in range(old_count, header["count"]):
            if has_token(context, candidates.entries[number]["token"]):
                add_evidence(candidates, number, IN_CONTEXT_FEATURE, 1.0)
        weights = builder.weights[state["calibrations"][costly]]
        score_candidates(candidates, weights, rest_biases[costly])
        if sampled >= 0 and header["certain_token"] != sampled:  # A forced token says nothing about guessing.
            update_weights(candidates, weights, rest_biases[costly], sampled)
    return candidates


@kernel
def _read_tail(tail: np.ndarray, context: np.ndarray) -> None:
    for back in range(TAIL):
        tail[back] = context[TOKENS + context[LENGTH] - 1 - back] if back < context[LENGTH] else NO_TOKEN


@kernel
def _is_stop(state: np.void, token: int) -> bool:
    """Such a token is not worth a node, since nothing is sampled after it."""
    for stop in array_at(state["stop_ids_at"], state["stop_count"], np.int32):  # noqa: SIM110
        if stop == token:
            return True
    return False
