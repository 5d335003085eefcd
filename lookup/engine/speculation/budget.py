"""How many draft nodes a step should verify: as many as raise its expected tokens per second."""

from collections.abc import Sequence

import numpy as np

from lookup.engine.speculation.costs import StepCosts
from lookup.jit import entry_point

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

    def divide(self, chances: Sequence[np.ndarray], contexts: Sequence[int]) -> list[int]:
        """How many nodes each sequence gets, given their chances in falling order. Zero is a valid answer."""
        if len(chances) == 1:
            best = chances[0][: self.room]
            return [self._count(best, np.array([contexts[0]] * len(best), np.int64))]
        merged, owners = np.concatenate(chances), np.arange(len(chances)).repeat([len(each) for each in chances])
        order = np.argsort(-merged, kind="stable")[: self.room]
        count = self._count(merged[order], np.array(contexts, np.int64)[owners[order]])
        counts: list[int] = np.bincount(owners[order[:count]], minlength=len(chances)).tolist()
        return counts

    def _count(self, chances: np.ndarray, contexts: np.ndarray) -> int:
        return _best_count(chances, contexts, self._curve, self._tokens, self._fixed, self._per_pair)


@entry_point
def _cheapest_node(curve: np.ndarray) -> float:
    """The least that a draft of any size costs for each of its nodes."""
    cheapest = np.inf
    for size in range(1, len(curve)):
        cheapest = min(cheapest, (curve[size] - curve[0]) / size)
    return cheapest


@entry_point
def _best_count(
    chances: np.ndarray, contexts: np.ndarray, curve: np.ndarray, tokens: float, fixed: float, per_pair: float
) -> int:
    """Every count is tried, because a curve has steps: a node that doesn't pay may open the way for several."""
    best, best_rate, accepted, pairs = 0, tokens / (curve[0] + fixed), 0.0, 0
    for node in range(len(chances)):
        accepted += chances[node]
        pairs += contexts[node]
        rate = (tokens + accepted) / (curve[node + 1] + fixed + per_pair * pairs)
        if rate > best_rate:
            best, best_rate = node + 1, rate
    return best
