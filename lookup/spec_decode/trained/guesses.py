"""What a trained drafter has guessed for one sequence in this step: a trie of nodes, each with its likeliest tokens."""

import numpy as np

from lookup.jit import array_at, entry_point_with_gil, kernel
from lookup.limits import MAX_DRAFT_NODES
from lookup.runners.drafter import TOP
from lookup.spec_decode.draft import DEPTH, PARENT, TOKEN
from lookup.spec_decode.proposer import TAIL, Trees

ROOT = 0  # the entry of the last known token
MAX_ENTRIES = MAX_DRAFT_NODES
NO_ENTRY = -1

GUESSES = np.dtype(
    [
        ("count", "i8"),
        ("root_length", "i8"),  # the sequence's length when the root was its last token
        ("by_depth", "i8"),  # whether entry d stands for every node at depth d, whatever its path
        ("seed", "i8"),
        ("temperature", "f8"),
        ("salts_at", "i8"),  # the sampler's int32 for each token
        ("parents", "i4", MAX_ENTRIES),
        ("tokens", "i4", MAX_ENTRIES),
        ("top_tokens", "i4", (MAX_ENTRIES, TOP)),
        ("top_logprobs", "f4", (MAX_ENTRIES, TOP)),
    ]
)


@kernel
def find_entry(guesses: np.void, tail: np.ndarray, depth: int) -> int:
    """The entry of the node that lies `depth` below the root, and whose path ends in `tail`."""
    if not guesses["count"] or depth >= TAIL:
        return NO_ENTRY
    if guesses["by_depth"]:
        return depth if depth < guesses["count"] else NO_ENTRY
    entry = ROOT
    for back in range(depth - 1, -1, -1):
        entry = _child(guesses, entry, tail[back])
    return entry


@kernel
def _child(guesses: np.void, parent: int, token: int) -> int:
    if parent != NO_ENTRY:
        for entry in range(parent + 1, guesses["count"]):
            if guesses["parents"][entry] == parent and guesses["tokens"][entry] == token:
                return entry
    return NO_ENTRY


@entry_point_with_gil
def choose_nodes(
    addresses: np.ndarray,  # [sequence]: of its GUESSES, or 0
    trees: Trees,
    max_depths: np.ndarray,  # [sequence]: a node must lie above this to get children
    min_probability: float,
    min_exposure: float,  # for each node that the choice adds to a pass
    runs_chains: bool,  # whether a node can run in the same pass as its parent
    entries: np.ndarray,  # out [sequence, row]. Row 0 is the root, and row 1 + n the tree's node n.
    chosen: np.ndarray,  # out [sequence, row]
    exposures: np.ndarray,  # out [sequence], of the chosen rows together
) -> None:
    """Choose the nodes of each tree that the drafter has not yet seen, and that are worth a place in its next pass."""
    for sequence, address in enumerate(addresses):
        exposures[sequence] = 0
        if not address:
            continue
        guesses = array_at(address, 1, GUESSES)[0]
        if guesses["count"] and guesses["by_depth"]:
            continue
        nodes = trees.nodes[sequence]
        probabilities = trees.probabilities[sequence]
        size = trees.sizes[sequence]
        for row in range(1 + size):
            parent_row = 1 + nodes[PARENT, row - 1] if row else -1
            chosen[sequence, row] = False
            if row:
                entries[sequence, row] = _child(guesses, entries[sequence, parent_row], nodes[TOKEN, row - 1])
            else:
                entries[sequence, row] = ROOT if guesses["count"] else NO_ENTRY
            depth = nodes[DEPTH, row - 1] if row else 0
            if entries[sequence, row] != NO_ENTRY or depth >= max_depths[sequence]:
                continue

            unseen = 0  # this node, and its ancestors that would have to run with it
            above = row
            while above >= 0 and entries[sequence, above] == NO_ENTRY and not chosen[sequence, above]:
                unseen += 1
                above = 1 + nodes[PARENT, above - 1] if above else -1
            if not runs_chains and row and entries[sequence, parent_row] == NO_ENTRY:
                continue
            exposure = _exposure(nodes, probabilities[:size], row, min_probability)
            if exposure > min_exposure * unseen:
                exposures[sequence] += exposure
                above = row
                for _ in range(unseen):
                    chosen[sequence, above] = True
                    above = 1 + nodes[PARENT, above - 1] if above else -1


@kernel
def _exposure(nodes: np.ndarray, probabilities: np.ndarray, row: int, min_probability: float) -> float:
    """How likely the node is, beyond what any child of it must cost, times the chance that its best child is wrong."""
    probability = probabilities[row - 1] if row else 1.0
    if probability <= min_probability:
        return 0.0
    best_child = 0.0
    for node in range(row, len(probabilities)):  # The likeliest comes first.
        if nodes[PARENT, node] == row - 1:
            best_child = probabilities[node]
            break
    return float((probability - min_probability) * (1 - best_child / probability))
