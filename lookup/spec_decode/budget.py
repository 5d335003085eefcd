"""How many draft nodes a step should verify: as many as raise its expected tokens per second."""

from typing import NamedTuple

import numpy as np

from lookup.jit import entry_point_with_gil, kernel
from lookup.spec_decode.costs import StepCosts

MIN_PROBABILITY = 0.002
# In a large batch, an accepted node is worth this much less than a token. It delays every other sequence, and when its
# own leaves early, the rest finish in emptier and less efficient steps.
CROWD_DISCOUNT = 0.25


class Terms(NamedTuple):
    """A step with n draft nodes takes `curve[n] + fixed_seconds + pair_seconds * their context` seconds."""

    curve: np.ndarray
    fixed_seconds: float
    pair_seconds: float
    nodes: int  # that the step has with no draft


class Division(NamedTuple):
    counts: np.ndarray  # [sequence]: draft nodes
    tokens: float  # that the step is then expected to be worth
    seconds: float

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


class Budget:
    """One step's choice. Without drafts it has `nodes` nodes, each worth a token, and this `context` and `pairs`."""

    def __init__(self, costs: StepCosts, nodes: int, context: int, pairs: int, room: int) -> None:
        self._terms = Terms(
            curve=costs.curve[nodes : nodes + room + 1],
            fixed_seconds=float(costs.per_context * context + costs.per_pair * pairs),
            pair_seconds=costs.per_pair,
            nodes=nodes,
        )
        self.room = len(self._terms.curve) - 1
        self._costs = costs

    @property
    def slowdown(self) -> float:
        """Real seconds for each of those that it reckons in."""
        return self._costs.slowdown

    def spend(self, real_seconds: float) -> None:
        """The step has taken this much longer, whatever it now verifies."""
        self._terms = self._terms._replace(fixed_seconds=self._terms.fixed_seconds + real_seconds / self.slowdown)

    def cheapest_node(self) -> float:
        return _thresholds(self._terms)[0]

    def min_probability(self) -> float:
        """No node that is less likely can pay, so the tree need not build it."""
        return _thresholds(self._terms)[1]

    def count(self, probabilities: np.ndarray) -> int:
        """`divide`, for one sequence with no context."""
        sizes = np.array([len(probabilities)], np.int64)
        return int(self.divide(np.array([probabilities], np.float64), sizes, contexts=np.zeros(1, np.int64)).counts[0])

    def divide(self, probabilities: np.ndarray, sizes: np.ndarray, contexts: np.ndarray) -> Division:
        """How many nodes each sequence gets. Zero is a valid answer.

        A sequence's row of `probabilities` has `sizes` of them, in falling order.
        """
        counts = np.zeros(len(sizes), np.int64)
        tokens, seconds = _divide(self._terms, probabilities, sizes, contexts, counts, np.empty(self.room, np.int64))
        return Division(counts, tokens, seconds)


def chain_length(costs: StepCosts, probabilities: np.ndarray, replay: int, context: int) -> int:
    """How much of a chain to verify in a pass of its own, which first computes `replay` tokens again.

    After a rejection, the next pass replays all of this one but the rejected nodes. A draft is charged for that now,
    and not for the replay that an earlier one was charged for. So a pass with no draft counts as a plain step, and a
    draft must beat that with everything that it causes.
    """
    known = replay + 1
    seconds = costs.curve + costs.per_context * context + costs.per_pair * context * np.arange(len(costs.curve))
    passes = seconds[known : known + len(probabilities) + 1]  # by the draft's length
    reached = np.append(1.0, probabilities)[: len(passes)]  # by depth: the probability that a node is accepted
    first_rejected = -np.diff(reached)
    # If the node at depth d is the first to be rejected, the next pass is as wide as this one with a draft of d.
    replay_seconds = np.append(0.0, np.cumsum(first_rejected * (passes[1:] - seconds[1])))
    return int(np.argmax(np.cumsum(reached) / (seconds[1] + passes - passes[0] + replay_seconds)))


@entry_point_with_gil
def _thresholds(terms: Terms) -> tuple[float, float]:
    return _cheapest_node(terms.curve), min_probability(terms)


@entry_point_with_gil
def _divide(
    terms: Terms,
    probabilities: np.ndarray,
    sizes: np.ndarray,
    contexts: np.ndarray,
    counts: np.ndarray,
    owners: np.ndarray,
) -> tuple[float, float]:
    return divide(terms, probabilities, sizes, contexts, counts, owners)


@kernel
def min_probability(terms: Terms) -> float:
    if len(terms.curve) == 1:
        return 1.0
    tokens_per_second = _worth(terms.nodes) / (terms.curve[0] + terms.fixed_seconds)
    return float(max(_cheapest_node(terms.curve) * tokens_per_second, MIN_PROBABILITY))


@kernel
def _worth(nodes: int) -> float:
    """Of a step with no draft, in accepted nodes."""
    return nodes / (1 - CROWD_DISCOUNT * (1 - 1 / nodes))


@kernel
def _cheapest_node(curve: np.ndarray) -> float:
    """The least that a draft of any size costs for each of its nodes."""
    cheapest = np.inf
    for size in range(1, len(curve)):
        cheapest = min(cheapest, (curve[size] - curve[0]) / size)
    return cheapest


@kernel
def divide(
    terms: Terms,
    probabilities: np.ndarray,
    sizes: np.ndarray,
    contexts: np.ndarray,
    counts: np.ndarray,
    owners: np.ndarray,
) -> tuple[float, float]:
    """Add nodes greedily, likeliest first, and then go back to the total with the best rate.

    Every total is tried, because the curve has steps: a node that doesn't pay may open the way for several that do.
    `counts` must start at 0. `owners` is scratch space, for the sequence of each node that is added.
    """
    best_total = 0
    best_tokens = _worth(terms.nodes)
    best_seconds = terms.curve[0] + terms.fixed_seconds
    total = 0
    tokens = best_tokens
    pairs = 0
    while total < len(owners):
        owner = -1
        probability = -1.0
        for sequence, count in enumerate(counts):
            if count < sizes[sequence] and probabilities[sequence, count] > probability:
                owner = sequence
                probability = probabilities[sequence, count]
        if owner < 0:
            break
        owners[total] = owner
        counts[owner] += 1
        total += 1
        tokens += probability
        pairs += contexts[owner]
        seconds = terms.curve[total] + terms.fixed_seconds + terms.pair_seconds * pairs
        if tokens / seconds > best_tokens / best_seconds:
            best_total = total
            best_tokens = tokens
            best_seconds = seconds
    for owner in owners[best_total:total]:
        counts[owner] -= 1
    return best_tokens, best_seconds
