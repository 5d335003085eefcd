"""How many draft nodes a step should verify: as many as raise its expected tokens per second."""

import numpy as np

from lookup.jit import entry_point_with_gil
from lookup.spec_decode.costs import StepCosts

MIN_CHANCE = 0.002
# In a large batch, an accepted node is worth this much less than a token. It delays every other sequence, and when its
# own leaves early, the rest finish in emptier and less efficient steps.
CROWD_DISCOUNT = 0.25


class Budget:
    """One step's choice. Without drafts it has `nodes` nodes, each worth a token, and this `context` and `pairs`."""

    def __init__(self, costs: StepCosts, nodes: int, context: int, pairs: int, room: int) -> None:
        self._per_pair, self._fixed = costs.per_pair, costs.per_context * context + costs.per_pair * pairs
        self._tokens = nodes / (1 - CROWD_DISCOUNT * (1 - 1 / nodes))  # in accepted nodes
        self._curve = costs.curve[nodes : nodes + room + 1]  # by the number of draft nodes
        self.room = len(self._curve) - 1

    def floor(self) -> float:
        """A chance below which no node can pay, so that none is even grown."""
        if not self.room:
            return 1.0
        return max(_cheapest_node(self._curve) * self._tokens / (self._curve.item(0) + self._fixed), MIN_CHANCE)

    def count(self, chances: np.ndarray) -> int:
        """`divide`, for one sequence with no context."""
        sizes, contexts, counts = np.array([[len(chances)], [0], [0]], np.int64)
        self.divide(np.array([chances], np.float64), sizes, contexts, counts)
        return int(counts[0])

    def divide(self, chances: np.ndarray, sizes: np.ndarray, contexts: np.ndarray, counts: np.ndarray) -> None:
        """Add to `counts` how many nodes each sequence gets. Zero is a valid answer.

        A sequence's row of `chances` has `sizes` of them, in falling order.
        """
        scratch = np.zeros(len(sizes) + self.room, np.int64)
        _divide(chances, sizes, contexts, counts, scratch, self._curve, self._tokens, self._fixed, self._per_pair)


@entry_point_with_gil
def _cheapest_node(curve: np.ndarray) -> float:
    """The least that a draft of any size costs for each of its nodes."""
    cheapest = np.inf
    for size in range(1, len(curve)):
        cheapest = min(cheapest, (curve[size] - curve[0]) / size)
    return cheapest


@entry_point_with_gil
def _divide(
    chances: np.ndarray,
    sizes: np.ndarray,
    contexts: np.ndarray,
    counts: np.ndarray,
    scratch: np.ndarray,
    curve: np.ndarray,
    tokens: float,
    fixed: float,
    per_pair: float,
) -> None:
    """Every total is tried, because a curve has steps: a node that doesn't pay may open the way for several."""
    taken, owners = scratch[: len(sizes)], scratch[len(sizes) :]
    best, best_rate, accepted, pairs = 0, tokens / (curve[0] + fixed), 0.0, 0
    for node in range(len(owners)):
        owner, chance = -1, -1.0
        for other in range(len(sizes)):
            if taken[other] < sizes[other] and chances[other, taken[other]] > chance:
                owner, chance = other, chances[other, taken[other]]
        if owner < 0:
            break
        owners[node], accepted, pairs = owner, accepted + chance, pairs + contexts[owner]
        taken[owner] += 1
        rate = (tokens + accepted) / (curve[node + 1] + fixed + per_pair * pairs)
        if rate > best_rate:
            best, best_rate = node + 1, rate
    for owner in owners[:best]:
        counts[owner] += 1
