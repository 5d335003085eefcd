"""Builds best-first draft trees from the proposers' candidates, and shows the proposers each sampled token.

One compiled call serves a whole batch. It knows each sequence by the address of a DRAFT_STATE record. The
arguments are flat and few, because each array or tuple that crosses from Python costs time in every step.
"""

from typing import NamedTuple

import numpy as np

from lookup.jit import array_at, call_at, entry_point_with_gil, kernel
from lookup.limits import MAX_DRAFT_NODES
from lookup.spec_decode.budget import Terms, divide, min_probability
from lookup.spec_decode.calibration import (
    IN_CONTEXT_FEATURE,
    NO_TOKEN,
    Candidates,
    add_evidence,
    candidates_at,
    clear,
    score_again,
    to_odds,
    update_weights,
)
from lookup.spec_decode.draft import DEPTH, PARENT, SOURCE, TOKEN
from lookup.spec_decode.frontier import EMPTY, least_probability, pack, push, unpack
from lookup.spec_decode.ngram.index import CAPACITY, LENGTH, TOKENS, append, has_token
from lookup.spec_decode.proposer import ANY_LENGTH, QUERY, REPORT, TAIL, Trees
from lookup.spec_decode.simd import inlined

PROPOSER = np.dtype(
    [
        ("propose_at", "i8"),
        ("prefetch_at", "i8"),
        ("learn_at", "i8"),
        ("first_feature", "i8"),
        ("source", "i8"),
        ("costly", "i8"),
    ]
)
DRAFT_STATE = np.dtype(
    [
        ("context_at", "i8"),  # an n-gram index
        ("proposer_states_at", "i8"),  # int64 [proposer]: each one's `ProposerState.address`, or 0
        ("rest_biases_at", "i8"),  # float32 [2, 2]: for each of the two calibrations
        ("stop_ids_at", "i8"),
        ("stop_count", "i8"),
        # Its rows of the calibration's weights: for the nodes where no costly proposer has spoken, and for the others.
        ("calibrations", "i8", 2),
    ]
)
_NOT_SAMPLED: int = np.int64(-1)  # type: ignore[assignment]  # A literal would compile its callee a second time.

# What the compiled code needs of the speculator.
TREE_BUILDER = np.dtype(
    [
        ("proposers_at", "i8"),  # of PROPOSER
        ("proposer_count", "i8"),
        ("weights_at", "i8"),  # float32 [calibration, feature]
        ("feature_count", "i8"),
        ("query_at", "i8"),
        ("report_at", "i8"),
        ("tails", "i4", (1 + MAX_DRAFT_NODES, TAIL)),  # the latest tokens at the root and at each node
        ("frontier", "i8", MAX_DRAFT_NODES),  # the tree's nodes, and then those that could be added next
    ],
    align=True,
)
SCRATCH_WORDS = 1 + 2 * MAX_DRAFT_NODES  # that `draft_step` needs for each sequence


class TreeLimits(NamedTuple):
    max_nodes: int
    min_probability: float
    branches: bool  # Otherwise each draft is a chain.


@entry_point_with_gil
def draft_step(
    builder_at: int,
    scratch_at: int,
    curve: np.ndarray,
    fixed_seconds: float,
    pair_seconds: float,
    nodes: int,
    room: int,
    branches: bool,
    states: np.ndarray,
    max_depths: np.ndarray,
    contexts: np.ndarray,
    drafts: np.ndarray,
    draft_sizes: np.ndarray,
) -> float:
    """`Budget.min_probability`, `build_trees` and `Budget.divide` in one call. Returns the first."""
    terms = Terms(curve[nodes : nodes + room + 1], fixed_seconds, pair_seconds, nodes)
    room = len(terms.curve) - 1
    limits = TreeLimits(min(room, MAX_DRAFT_NODES), min_probability(terms), branches)
    count = len(states)
    sizes = array_at(scratch_at, count, np.int64)
    probabilities = array_at(scratch_at + sizes.nbytes, (count, MAX_DRAFT_NODES), np.float64)
    owners = array_at(scratch_at + sizes.nbytes + probabilities.nbytes, min(room, probabilities.size), np.int64)
    _build_trees(builder_at, states, max_depths, limits, Trees(drafts, probabilities, sizes))
    for sequence in range(count):
        draft_sizes[sequence] = 0
    divide(terms, probabilities, sizes, contexts, draft_sizes, owners)
    return limits.min_probability


@entry_point_with_gil
def build_trees(builder_at: int, states: np.ndarray, max_depths: np.ndarray, limits: TreeLimits, trees: Trees) -> None:
    """Fill `trees`. `states` has an address for each sequence, or 0 for one that gets no tree."""
    _build_trees(builder_at, states, max_depths, limits, trees)


@kernel
def _build_trees(builder_at: int, states: np.ndarray, max_depths: np.ndarray, limits: TreeLimits, trees: Trees) -> None:
    builder = array_at(builder_at, 1, TREE_BUILDER)[0]
    for sequence, address in enumerate(states):
        trees.sizes[sequence] = 0
        if address and max_depths[sequence]:
            state = array_at(address, 1, DRAFT_STATE)[0]
            nodes = trees.nodes[sequence]
            probabilities = trees.probabilities[sequence]
            trees.sizes[sequence] = _build_tree(builder, state, max_depths[sequence], limits, nodes, probabilities)


@kernel
def _build_tree(
    builder: np.void,
    state: np.void,
    max_depth: int,
    limits: TreeLimits,
    nodes: np.ndarray,
    probabilities: np.ndarray,
) -> int:
    """Best-first search. No node is likelier than its parent, so the first n nodes are the best tree of that size."""
    tails = builder["tails"]
    frontier = builder["frontier"][: limits.max_nodes]
    for place in range(len(frontier)):
        frontier[place] = EMPTY
    candidates = candidates_at(array_at(builder["query_at"], 1, QUERY)[0]["candidates_at"])
    _read_tail(tails[0], array_at(state["context_at"], ANY_LENGTH, np.int32))
    size = 0
    # Of the node that was added last, or at first of the root. Its row of `tails` is `size`.
    depth = 0
    probability = 1.0
    while size < len(frontier):
        if depth < max_depth:
            total_odds = _gather_candidates(builder, state, tails[size], depth, _NOT_SAMPLED)
            _push_children(frontier[size:], candidates, total_odds, state, size, probability, limits)
        if frontier[size] == EMPTY:
            break

        probability, token, parent_row, source = unpack(frontier[size])
        depth = nodes[DEPTH, parent_row - 1] + 1 if parent_row else 1
        nodes[TOKEN, size] = token
        nodes[PARENT, size] = parent_row - 1
        nodes[DEPTH, size] = depth
        nodes[SOURCE, size] = source
        probabilities[size] = probability
        size += 1
        tail = tails[size]
        parent_tail = tails[parent_row]
        tail[0] = token
        for back in range(1, TAIL):
            tail[back] = parent_tail[back - 1]
    return size


@inlined
def _push_children(
    frontier: np.ndarray,
    candidates: Candidates,
    total_odds: float,
    state: np.void,
    parent_row: int,
    parent_probability: float,
    limits: TreeLimits,
) -> None:
    header = candidates.header[0]
    if header["certain_token"] != NO_TOKEN:
        push(frontier, pack(parent_probability, header["certain_token"], parent_row, header["certain_source"]))
        return
    best = EMPTY
    scale = parent_probability / total_odds
    least = max(limits.min_probability, least_probability(frontier))
    for number in range(1, header["count"]):
        probability = scale * candidates.scores[number]
        entry = candidates.entries[number]
        if probability >= least and not _is_stop(state, entry["token"]):
            child = pack(probability, entry["token"], parent_row, entry["source"])
            best = max(best, child)
            if limits.branches:
                push(frontier, child)
                least = max(least, least_probability(frontier))
    if not limits.branches:
        push(frontier, best)


@entry_point_with_gil
def observe_tokens(builder_at: int, states: np.ndarray, counts: np.ndarray, tokens: np.ndarray, scratch_at: int) -> int:
    """Each sequence has sampled the next `counts` of `tokens`. Returns how many need a refresh.

    Each token is shown to the proposers, trains the calibration, and joins its context. The indexes of the sequences
    to refresh are left in the scratch space.
    """
    builder = array_at(builder_at, 1, TREE_BUILDER)[0]
    query = array_at(builder["query_at"], 1, QUERY)[0]
    tail = builder["tails"][0]
    stop = 0
    to_refresh = array_at(scratch_at, len(states), np.int64)
    refresh_count = 0
    for sequence, address in enumerate(states):
        start = stop
        stop += counts[sequence]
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
            to_refresh[refresh_count] = sequence
            refresh_count += 1
    return refresh_count


@entry_point_with_gil
def report_step(
    builder_at: int,
    states: np.ndarray,
    recent: np.ndarray,
    root_rows: np.ndarray,
    draft_sizes: np.ndarray,
    drafts: np.ndarray,
    top_tokens: np.ndarray,
    top_logprobs: np.ndarray,
) -> None:
    """Give each sequence's `Report` to the proposers that learn."""
    builder = array_at(builder_at, 1, TREE_BUILDER)[0]
    proposers = array_at(builder["proposers_at"], builder["proposer_count"], PROPOSER)
    report = array_at(builder["report_at"], 1, REPORT)[0]
    report["draft_width"] = drafts.shape[2]
    report["ranks"] = top_tokens.shape[1]
    for sequence, address in enumerate(states):
        if not address:
            continue
        report["recent_at"] = recent[sequence].ctypes.data
        report["draft_at"] = drafts[sequence].ctypes.data
        report["draft_size"] = draft_sizes[sequence]
        report["top_tokens_at"] = top_tokens[root_rows[sequence]].ctypes.data
        report["top_logprobs_at"] = top_logprobs[root_rows[sequence]].ctypes.data
        state = array_at(address, 1, DRAFT_STATE)[0]
        proposer_states = array_at(state["proposer_states_at"], len(proposers), np.int64)
        for number, proposer in enumerate(proposers):
            if proposer_states[number] and proposer["learn_at"]:
                call_at(proposer["learn_at"], proposer_states[number], builder["report_at"])


@kernel
def _gather_candidates(builder: np.void, state: np.void, tail: np.ndarray, depth: int, sampled: int) -> float:
    """Ask each proposer what comes after `tail`, and return the total odds. With a `sampled` token, learn from it."""
    query_address = builder["query_at"]
    query = array_at(query_address, 1, QUERY)[0]
    query["tail_at"] = tail.ctypes.data
    query["context_at"] = state["context_at"]
    query["depth"] = depth
    query["sampled"] = sampled
    proposers = array_at(builder["proposers_at"], builder["proposer_count"], PROPOSER)
    proposer_states = array_at(state["proposer_states_at"], len(proposers), np.int64)
    calibrations = 1
    for number, proposer in enumerate(proposers):
        if proposer_states[number]:
            calibrations = max(calibrations, 1 + proposer["costly"])
            if proposer["prefetch_at"]:
                call_at(proposer["prefetch_at"], proposer_states[number], query_address)

    context = array_at(state["context_at"], ANY_LENGTH, np.int32)
    rest_biases = array_at(state["rest_biases_at"], (2, 2), np.float32)
    all_weights = array_at(builder["weights_at"], (0, builder["feature_count"]), np.float32)
    keeps_evidence = sampled >= 0 or calibrations > 1
    candidates = clear(query["candidates_at"], all_weights[state["calibrations"][0]], keeps_evidence)
    header = candidates.header[0]
    total_odds = 1.0
    # First without the costly proposer, and then with it. Both calibrations learn, since the first decides if it runs.
    for costly in range(calibrations):
        old_count = header["count"]
        old_evidence = header["evidence_count"]
        for number, proposer in enumerate(proposers):
            if proposer_states[number] and proposer["costly"] == costly:
                header["first_feature"] = proposer["first_feature"]
                query["source"] = proposer["source"]
                call_at(proposer["propose_at"], proposer_states[number], query_address)
                if header["certain_token"] != NO_TOKEN and sampled < 0:
                    return total_odds
        if costly and header["evidence_count"] == old_evidence:
            break

        # Whoever proposed it, a token that is already in the context is likelier to come.
        for number in range(old_count, header["count"]):
            in_context = has_token(context, candidates.entries[np.uint64(number)]["token"])
            add_evidence(candidates, number, IN_CONTEXT_FEATURE, in_context)
        weights = all_weights[state["calibrations"][costly]]
        if costly:
            score_again(candidates, weights)
        total_odds = to_odds(candidates, rest_biases[costly])
        if sampled >= 0 and header["certain_token"] != sampled:  # A forced token says nothing about guessing.
            update_weights(candidates, total_odds, weights, rest_biases[costly], sampled)
    return total_odds


@kernel
def _read_tail(tail: np.ndarray, context: np.ndarray) -> None:
    for back in range(TAIL):
        tail[back] = context[TOKENS + context[LENGTH] - 1 - back] if back < context[LENGTH] else NO_TOKEN


@inlined
def _is_stop(state: np.void, token: int) -> bool:
    """Such a token is not worth a node, since nothing is sampled after it."""
    for stop in array_at(state["stop_ids_at"], state["stop_count"], np.int32):  # noqa: SIM110
        if stop == token:
            return True
    return False
