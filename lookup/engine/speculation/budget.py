"""How many draft nodes a step should verify: as many as raise its expected tokens per second."""

from collections.abc import Sequence

import numpy as np

from lookup.engine.speculation.costs import StepCosts

MIN_CHANCE = 0.002
# In a large batch, an accepted node is worth this much less than a token. It delays every other sequence, and when its
# own leaves early, the rest finish in emptier and less efficient steps.
CROWD_DISCOUNT = 0.25


class Budget:
    """One step's choice. Without drafts it has `nodes` nodes, each worth a token, and this `context` and `pairs`."""

    def __init__(self, costs: StepCosts, nodes: int, context: int, pairs: int, room: int) -> None:
        self._per_pair = costs.per_pair
        self._tokens = nodes / (1 - CROWD_DISCOUNT * (1 - 1 / nodes))  # in accepted nodes
        self._seconds = costs.curve[nodes : nodes + room + 1] + (costs.per_context * context + costs.per_pair * pairs)
        self.room = len(self._seconds) - 1

    def floor(self) -> float:
        """A chance below which no node can pay, so that none is even grown."""
        if not self.room:
            return 1.0
        cheapest = ((self._seconds[1:] - self._seconds[0]) / np.arange(1, self.room + 1)).min()
        return max(float(cheapest * self._tokens / self._seconds[0]), MIN_CHANCE)

    def divide(self, chances: Sequence[np.ndarray], contexts: Sequence[int]) -> list[int]:
        """How many nodes each sequence gets, given their chances in falling order. Zero is a valid answer."""
        if len(chances) == 1:
            best = chances[0][: self.room]
            return [self._best_count(best, np.arange(1, len(best) + 1) * contexts[0])]
        merged, owners = np.concatenate(chances), np.arange(len(chances)).repeat([len(each) for each in chances])
        order = np.argsort(-merged, kind="stable")[: self.room]
        count = self._best_count(merged[order], np.cumsum(np.asarray(contexts)[owners[order]]))
        counts: list[int] = np.bincount(owners[order[:count]], minlength=len(chances)).tolist()
        return counts

    def _best_count(self, chances: np.ndarray, pairs: np.ndarray) -> int:
        """Every count is tried, because a curve has steps: a node that doesn't pay may open the way for several."""
        if not len(chances):
            return 0
        rates = (self._tokens + chances.cumsum()) / (self._seconds[1 : len(chances) + 1] + self._per_pair * pairs)
        best = int(rates.argmax())
        return best + 1 if rates[best] > self._tokens / self._seconds[0] else 0
