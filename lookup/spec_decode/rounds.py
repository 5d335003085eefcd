"""Decides how many rounds a costly proposer runs in a step, none included, from their measured cost and gain.

A round pays if the tokens that it adds to the step are more than decoding would give in the round's time. Before it
runs, its gain is taken to be proportional to its exposure: how likely the nodes that it expands are to be reached, and
to have no right child yet. After it has run, the gain is known from the new tree, and corrects that proportion.
"""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lookup.spec_decode.budget import Budget, Division
from lookup.spec_decode.proposer import CostlyProposer, Price, ProposerState, Trees
from lookup.spec_decode.speculator import DraftState, Speculator
from lookup.spec_decode.tree import TreeLimits

logger = logging.getLogger(__name__)

_STAGES = 3  # A step's first round, its second and all later ones each have their own proportion.
# The estimates start optimistic, and return to that as their evidence fades. So an idle proposer is tried again.
_PRIOR_GAIN = 1.0
_PRIOR_EXPOSURE = 2.0
_FADING = 0.999  # a step
_MEMORY = 200.0  # the most exposure that an estimate rests on


class StepTrees(NamedTuple):
    """What `Speculator.build_trees` and `Budget.divide` need to know of a step."""

    states: np.ndarray  # [sequence]: addresses
    max_depths: np.ndarray
    contexts: np.ndarray
    limits: TreeLimits


class _Outcome(NamedTuple):
    exposure: float
    gain: float  # in tokens
    cost: float  # likewise


@dataclass
class _GainEstimate:
    gain: float = 0.0
    exposure: float = 0.0

    @property
    def ratio(self) -> float:
        return (self.gain + _PRIOR_GAIN * _PRIOR_EXPOSURE) / (self.exposure + _PRIOR_EXPOSURE)

    def fade(self) -> None:
        kept = _FADING * _MEMORY / max(self.exposure, _MEMORY)
        self.gain *= kept
        self.exposure *= kept


class Rounds:
    def __init__(self, speculator: Speculator, proposer: CostlyProposer) -> None:
        self._speculator = speculator
        self._proposer = proposer
        # A proposer adds more to a tree when it is the only one, so such steps have estimates of their own.
        self._estimates = {alone: [_GainEstimate() for _ in range(_STAGES)] for alone in (False, True)}
        self._alone = False
        self.failed = False
        # Of the last step.
        self.seconds = 0.0
        self.passes = 0

    def gain_per_exposure(self, stage: int) -> float:
        return self._estimates[self._alone][stage].ratio

    def improve(
        self, step: StepTrees, draft_states: Sequence[DraftState | None], budget: Budget
    ) -> tuple[Trees, Division]:
        """The step's trees after every round that pays, and the budget's choice among their nodes."""
        number = self._speculator.proposers.index(self._proposer)
        states = [state.proposer_states[number] if state else None for state in draft_states]
        self._alone = all(state.only_costly for state in draft_states if state)
        self._proposer.begin_step()
        trees, division = self._build(step, budget)
        start = time.perf_counter()
        outcomes: list[_Outcome] = []
        while not self.failed:
            price = Price(
                tokens_per_second=division.rate / budget.slowdown,
                min_probability=budget.cheapest_node() * division.rate,
                gain_per_exposure=self.gain_per_exposure(min(len(outcomes), _STAGES - 1)),
            )
            if not (done := self._run_round(states, step, trees, price)):
                break
            exposure, seconds = done
            before = division
            budget.spend(seconds)
            trees, division = self._build(step, budget)
            cost = seconds * price.tokens_per_second
            net_gain = division.tokens - before.rate * division.seconds
            outcomes.append(_Outcome(exposure, gain=net_gain + cost, cost=cost))
        self._learn(outcomes)
        self.passes = self._proposer.passes
        self.seconds = time.perf_counter() - start if self.passes else 0.0
        return trees, division

    def _build(self, step: StepTrees, budget: Budget) -> tuple[Trees, Division]:
        trees = self._speculator.build_trees(step.states, step.max_depths, step.limits)
        return trees, budget.divide(trees.probabilities, trees.sizes, step.contexts)

    def _run_round(
        self, states: Sequence[ProposerState | None], step: StepTrees, trees: Trees, price: Price
    ) -> tuple[float, float] | None:
        """Its exposure and its expected seconds, if one has run."""
        try:
            planned = self._proposer.plan_round(states, trees, step.max_depths, price)
            if not (planned and price.net_gain(planned.exposure, planned.seconds) > 0):
                return None
            planned.run()
        except Exception:  # No answer depends on it.
            logger.exception("The %s failed, and is not used again", self._proposer.source)
            self.failed = True
            return None
        return planned.exposure, planned.seconds

    def _learn(self, outcomes: list[_Outcome]) -> None:
        """A round is also credited with what the later ones, which it made possible, gained beyond their cost."""
        later = 0.0
        for number in reversed(range(len(outcomes))):
            outcome = outcomes[number]
            estimate = self._estimates[self._alone][min(number, _STAGES - 1)]
            estimate.gain += outcome.gain + later
            estimate.exposure += outcome.exposure
            later += outcome.gain - outcome.cost
        for estimate in self._estimates[self._alone]:
            estimate.fade()
