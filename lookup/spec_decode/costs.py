"""What a step costs on this device, corrected by every step that runs.

A Kalman filter holds the logarithms of the corrections to the first measurement: one for the machine's speed, which
drifts quickly, one for each of the two context terms, and one for the curve's rise between each pair of knots. The
curve in use is a sample from the filter's posterior (Thompson sampling), so a size that may be better than it looks
gets tried. A running average would never leave a wrong first curve: it learns only of the sizes that it prefers.
"""

import math
from collections.abc import Callable

import numpy as np

from lookup.jit import entry_point_with_gil

_KNOTS = np.log([1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 13, 16, 20, 24, 32, 48, 64, 128, 256, 1024])
_SPEED, _PER_CONTEXT, _PER_PAIR, _FIRST_RISE = range(4)
# Variances: at the start, and what each step adds.
_FIRST_VARIANCES = np.array([10, 0.2, 0.2, *(0.04 * np.diff(_KNOTS))])
_DRIFT = np.array([1e-3, 1e-4, 1e-4, *(1e-5 * np.diff(_KNOTS))])
_NOISE = 0.1**2
_STEPS_PER_SAMPLE = 8


class StepCosts:
    """A step's seconds: `curve[nodes] + per_context * tokens of context + per_pair * (node, context token) pairs`."""

    def __init__(self, curve: np.ndarray, per_context: float = 0.0, per_pair: float = 0.0, learns: bool = True) -> None:
        self.curve = self._first_curve = _rising(curve)
        self.per_context = self._first_per_context = float(per_context)
        self.per_pair = self._first_per_pair = float(per_pair)
        self._learns = learns
        self._steps = 0
        sizes = np.log(np.maximum(np.arange(len(curve)), 1))
        self._climbed = np.clip((sizes[:, None] - _KNOTS[:-1]) / np.diff(_KNOTS), 0, 1)  # [nodes, rise]
        self._state = np.zeros(len(_FIRST_VARIANCES))
        self._covariance = np.diag(_FIRST_VARIANCES)
        self._scratch = np.zeros((2, len(_FIRST_VARIANCES)))
        self._random = np.random.default_rng(0)

    @classmethod
    def from_formula(cls, seconds: Callable[[np.ndarray], np.ndarray], max_nodes: int) -> "StepCosts":
        return cls(seconds(np.arange(max_nodes + 1)), learns=False)

    @property
    def slowdown(self) -> float:
        """Real seconds for each of the curve's. It matters only where two things' costs are compared."""
        return math.exp(self._state.item(_SPEED))

    def seconds(self, nodes: int, context: int, pairs: int) -> float:
        return self.slowdown * float(self.curve.item(nodes) + self.per_context * context + self.per_pair * pairs)

    def observe(self, nodes: int, context: int, pairs: int, seconds: float) -> None:
        if not self._learns:
            return
        of_nodes = self._first_curve.item(nodes)
        of_context = self._first_per_context * int(context)
        of_pairs = self._first_per_pair * int(pairs)
        _kalman_update(
            self._state,
            self._covariance,
            self._scratch,
            self._climbed[nodes],
            of_nodes,
            of_context,
            of_pairs,
            float(seconds),
        )
        self._steps += 1
        if self._steps % _STEPS_PER_SAMPLE == 0:
            self._sample_curve()

    def _sample_curve(self) -> None:
        """The machine's speed is left out, and is in `slowdown`."""
        variances = self._covariance.diagonal()
        self._covariance += np.diag(np.where(variances < _FIRST_VARIANCES, _STEPS_PER_SAMPLE * _DRIFT, 0))
        sampled = self._state + np.linalg.cholesky(self._covariance) @ self._random.standard_normal(len(variances))
        self.curve = _rising(self._first_curve * np.exp(self._climbed @ sampled[_FIRST_RISE:]))
        self.per_context = self._first_per_context * math.exp(self._state[_PER_CONTEXT])
        self.per_pair = self._first_per_pair * math.exp(self._state[_PER_PAIR])


@entry_point_with_gil
def _kalman_update(
    state: np.ndarray,
    covariance: np.ndarray,
    scratch: np.ndarray,
    climbed: np.ndarray,
    of_nodes: float,
    of_context: float,
    of_pairs: float,
    seconds: float,
) -> None:
    """The filter's update for a step that took `seconds`, and whose three terms were first measured as given."""
    slopes = scratch[0]  # of the log of the expected time, by each entry of the state
    spread = scratch[1]  # covariance @ slopes
    size = len(state)
    rise = 0.0
    for knot in range(len(climbed)):
        rise += climbed[knot] * state[_FIRST_RISE + knot]
    of_nodes *= math.exp(rise)
    of_context *= math.exp(state[_PER_CONTEXT])
    of_pairs *= math.exp(state[_PER_PAIR])
    expected = of_nodes + of_context + of_pairs
    slopes[_SPEED] = 1
    slopes[_PER_CONTEXT] = of_context / expected
    slopes[_PER_PAIR] = of_pairs / expected
    for knot in range(len(climbed)):
        slopes[_FIRST_RISE + knot] = climbed[knot] * of_nodes / expected

    variance = _NOISE
    for i in range(size):
        spread[i] = 0
        for j in range(size):
            spread[i] += covariance[i, j] * slopes[j]
        variance += slopes[i] * spread[i]
    limit = 2 * math.sqrt(variance)  # A step can stall for any reason.
    surprise = min(max(math.log(seconds / expected) - state[_SPEED], -limit), limit)
    for i in range(size):
        state[i] += spread[i] * (surprise / variance)
        for j in range(size):
            covariance[i, j] -= spread[i] * (spread[j] / variance)


def _rising(curve: np.ndarray) -> np.ndarray:
    """More nodes never cost less, so a size that was timed badly takes the time of a larger one."""
    return np.minimum.accumulate(curve.astype(np.float64)[::-1])[::-1].copy()
