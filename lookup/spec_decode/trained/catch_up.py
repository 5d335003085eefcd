"""When a drafter that lags far behind a sequence computes what it has missed, such as the prompt or a long copy.

That can cost as much as many steps, and a copy or a short answer would never earn it back. So this is the ski-rental
problem: the drafter waits until the time that it could have saved is a good part of the cost. It also waits if the
rest of the answer looks too short.
"""

import time

from lookup.spec_decode.trained.passes import Passes
from lookup.spec_decode.trained.state import DrafterState

SMALL_LAG = 12  # tokens that simply join the next pass
_PATIENCE = 0.5  # the part of the cost
_MARGIN = 1.5  # by which the rest of the answer must be expected to repay the cost
_RATE_DECAY = 0.9  # a step
_LEAST_HORIZON = 64  # An answer is expected to go on for as many tokens again as it has, and at least this many.
_SMOOTHING = 0.2


class CatchUp:
    def __init__(self, passes: Passes, seconds_a_token: float, seconds_a_pair: float, learns: bool = True) -> None:
        self._passes = passes
        self._seconds_a_token = seconds_a_token
        self._seconds_a_pair = seconds_a_pair  # of a token and one before it
        self._slowdown = 1.0
        self._learns = learns

    def lag(self, state: DrafterState) -> int:
        return state.sequence.length - 1 - state.written() if self._passes.keeps_past else 0

    def seconds(self, first: int, stop: int) -> float:
        """To compute the tokens between these positions."""
        return self._slowdown * (stop - first) * (self._seconds_a_token + self._seconds_a_pair * (first + stop) / 2)

    def is_worth_it(self, state: DrafterState, saved_seconds: float) -> bool:
        """Had it caught up already, it would save that much in this step."""
        sequence = state.sequence
        state.forgone_seconds += saved_seconds
        state.forgone_rate *= _RATE_DECAY ** (sequence.decode_steps - state.rate_step)
        state.forgone_rate += (1 - _RATE_DECAY) * saved_seconds
        state.rate_step = sequence.decode_steps

        cost = self.seconds(state.written(), sequence.length - 1)
        generated = sequence.length - sequence.prompt_length
        tokens_left = min(sequence.max_length - sequence.length, max(generated, _LEAST_HORIZON))
        steps_left = tokens_left * (sequence.decode_steps + 1) / generated
        if state.forgone_seconds >= _PATIENCE * cost and state.forgone_rate * steps_left >= _MARGIN * cost:
            state.catching_up = True
        return state.catching_up

    def run(self, state: DrafterState, max_seconds: float) -> float:
        """Go on for about that long, and return the expected seconds."""
        root = state.sequence.length - 1
        first = state.written()
        share = min(max_seconds / max(self.seconds(first, root), 1e-9), 1)
        stop = min(root, first + max(int(share * (root - first)), 2 * SMALL_LAG))
        expected = self.seconds(first, stop)
        start_time = time.perf_counter()
        while (position := state.written()) < stop:  # Past a gap, the slots may still hold an earlier request's.
            self._passes.catch_up(state, min(position + self._passes.runner.max_nodes, stop))
        if self._learns and stop - first > SMALL_LAG and state.written() == stop:
            self._slowdown *= 1 + _SMOOTHING * (min((time.perf_counter() - start_time) / expected, 2) - 1)
        if root - stop <= SMALL_LAG:
            state.catching_up = False
            state.forgone_seconds = 0.0
        return expected
