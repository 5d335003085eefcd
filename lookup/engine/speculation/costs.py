"""What a step costs on this device, corrected by every step that runs.

A Kalman filter holds the logarithms of the corrections to the first measurement: one for the machine's speed, which
drifts quickly, one for each of the two context terms, and one for the curve's rise between each pair of knots. The
curve in use is drawn from the filter's uncertainty, so a size that may be better than it looks gets tried.
"""

import math
from collections.abc import Callable

import numpy as np

_KNOTS = np.log([1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 13, 16, 20, 24, 32, 48, 64, 128, 256, 1024])
_SPEED, _PER_CONTEXT, _PER_PAIR, _RISES = 0, 1, 2, slice(3, None)
# Variances: at the start, and what each step adds.
_FIRST_VARIANCES = np.array([10, 0.2, 0.2, *(0.04 * np.diff(_KNOTS))])
_DRIFT = np.array([1e-3, 1e-4, 1e-4, *(1e-5 * np.diff(_KNOTS))])
_NOISE = 0.1**2
_STEPS_PER_DRAW = 8


class StepCosts:
    """A step's seconds: `curve[nodes] + per_context * tokens of context + per_pair * (node, context token) pairs`."""

    def __init__(self, curve: np.ndarray, per_context: float = 0.0, per_pair: float = 0.0, learns: bool = True) -> None:
        self.curve, self.per_context, self.per_pair = _rising(curve), per_context, per_pair
        self._first, self._learns, self._steps = (self.curve, per_context, per_pair), learns, 0
        sizes = np.log(np.maximum(np.arange(len(curve)), 1))
        self._climbed = np.clip((sizes[:, None] - _KNOTS[:-1]) / np.diff(_KNOTS), 0, 1)  # [nodes, rise]
        self._state, self._covariance = np.zeros(len(_FIRST_VARIANCES)), np.diag(_FIRST_VARIANCES)
        self._random = np.random.default_rng(0)

    @classmethod
    def from_formula(cls, seconds: Callable[[np.ndarray], np.ndarray], max_nodes: int) -> "StepCosts":
        return cls(seconds(np.arange(max_nodes + 1)), learns=False)

    def observe(self, nodes: int, context: int, pairs: int, seconds: float) -> None:
        if not self._learns:
            return
        state, (curve, per_context, per_pair) = self._state, self._first
        of_nodes = curve[nodes] * math.exp(self._climbed[nodes] @ state[_RISES])
        of_context = per_context * context * math.exp(state[_PER_CONTEXT])
        of_pairs = per_pair * pairs * math.exp(state[_PER_PAIR])
        expected = of_nodes + of_context + of_pairs
        slopes = np.concatenate(((expected, of_context, of_pairs), self._climbed[nodes] * of_nodes)) / expected

        spread = self._covariance @ slopes
        variance = slopes @ spread + _NOISE
        limit = 2 * math.sqrt(variance)  # A step can stall for any reason.
        state += spread * (min(max(math.log(seconds / expected) - state[_SPEED], -limit), limit) / variance)
        self._covariance -= spread[:, None] * (spread / variance)
        self._steps += 1
        if self._steps % _STEPS_PER_DRAW == 0:
            self._draw()

    def _draw(self) -> None:
        """The machine's speed is left out: it changes no choice."""
        variances = self._covariance.diagonal()
        self._covariance += np.diag(np.where(variances < _FIRST_VARIANCES, _STEPS_PER_DRAW * _DRIFT, 0))
        drawn = self._state + np.linalg.cholesky(self._covariance) @ self._random.standard_normal(len(variances))
        curve, per_context, per_pair = self._first
        self.curve = _rising(curve * np.exp(self._climbed @ drawn[_RISES]))
        self.per_context = per_context * math.exp(self._state[_PER_CONTEXT])
        self.per_pair = per_pair * math.exp(self._state[_PER_PAIR])


def _rising(curve: np.ndarray) -> np.ndarray:
    """More nodes never cost less, so a size that was timed badly takes the time of a larger one."""
    return np.minimum.accumulate(curve.astype(np.float64)[::-1])[::-1]
