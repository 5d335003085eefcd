"""Times a drafter's passes on made-up sequences. It overwrites the pool, so it is for use before serving."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from lookup.runners.base import Runner
from lookup.runners.standalone import KEY
from lookup.spec_decode.costs import StepCosts
from lookup.spec_decode.proposer import SequenceInfo
from lookup.spec_decode.trained.guesses import NO_ENTRY, ROOT
from lookup.spec_decode.trained.passes import Expansion, Passes, passes_for
from lookup.spec_decode.trained.state import DrafterState

_SHORT = 2  # tokens of context
_LONG = 1024
_SEVERAL = 4  # sequences
_CATCH_UP = 32  # tokens
_REPEATS = 3


class DrafterCosts(NamedTuple):
    first_round: StepCosts  # of a step, by `Passes.size`
    later_round: StepCosts
    catch_up_seconds: float  # for each token


@dataclass
class _MadeUpSequence:
    tokens: np.ndarray
    slots: np.ndarray
    window: Any
    key: int
    length: int
    prompt_length: int = 1
    max_length: int = 2**31
    decode_steps: int = 0
    seed: int = 0
    temperature: float = 0.0

    def cache_keys(self, start: int, stop: int) -> np.ndarray:
        return self.tokens[start:stop]

    def rope_positions(self, positions: list[int]) -> None:
        return None


class _Timer:
    def __init__(self, runner: Runner, passes: Passes) -> None:
        self._runner = runner
        self._passes = passes

    def round(self, sequences: int, length: int, later: bool) -> tuple[int, float]:
        """The size and the best time of a round with one new entry for each sequence."""
        size = 0
        seconds = []
        for _ in range(_REPEATS):
            self._passes.begin_step()
            states = [self._state(number, length) for number in range(sequences)]
            for state in states:
                state.mark_written(length - 1)
            expansions = [Expansion(state, parents=[NO_ENTRY], tokens=[1]) for state in states]
            if later:
                self._passes.run(expansions)
                expansions = [Expansion(state, parents=[ROOT], tokens=[1]) for state in states]
            size = sum(map(self._passes.size, expansions))
            seconds.append(_timed(self._passes.run, expansions))
        return size, min(seconds)

    def catch_up(self, first: int, stop: int) -> float:
        """The best time for each token."""
        seconds = []
        for _ in range(_REPEATS):
            state = self._state(0, stop + 1)
            state.mark_written(first)
            seconds.append(_timed(self._passes.catch_up, state, stop))
        return min(seconds) / (stop - first)

    def _state(self, number: int, length: int) -> DrafterState:
        runner = self._runner
        self._passes.runner.release(KEY - number)
        slots = np.arange(length, dtype=np.int32)
        window_slots = runner.pool_size.window_slots
        sequence = _MadeUpSequence(
            tokens=(slots + 37 * number) % runner.vocab_size,
            slots=slots,
            window=SimpleNamespace(window_slots=slots % window_slots) if window_slots else None,
            key=KEY - number,
            length=length,
        )
        info = SequenceInfo(context=sequence.tokens, prompt_length=1, tenant=0, private=True, running=sequence)
        return DrafterState(info, np.zeros(length, np.int64), np.zeros(1, np.int32), self._passes.by_depth)


def measure_drafter(runner: Runner, passes: Passes, max_model_len: int) -> DrafterCosts:
    """Serving corrects these."""
    timer = _Timer(runner, passes)
    drafter = passes.runner
    longest = min(_LONG, max_model_len)

    tokens = min(_CATCH_UP, longest - 1, drafter.max_nodes)
    per_token = 0.0
    per_pair = 0.0
    if passes.keeps_past and tokens > 1:
        per_token = timer.catch_up(0, tokens)
        per_pair = (timer.catch_up(longest - 1 - tokens, longest - 1) - per_token) / longest

    def costs(later: bool) -> StepCosts:
        size, seconds = timer.round(1, _SHORT, later)
        block = drafter.drafter.block
        several = min(_SEVERAL, drafter.max_nodes // (2 * block.size if block else 1))
        more_size, more_seconds = timer.round(max(several, 1), _SHORT, later)
        # These are small differences of noisy times. They start above zero, so that corrections can scale them.
        per_node = max((more_seconds - seconds) / max(more_size - size, 1), seconds / size / 100)
        per_context = max((timer.round(1, longest, later)[1] - seconds) / longest - per_pair, seconds * 1e-6)
        curve = seconds + per_node * np.maximum(np.arange(drafter.max_nodes + 1) - size, 0)
        return StepCosts(curve, per_context=per_context, per_pair=max(per_pair, per_context / 100))

    first_round = costs(later=False)
    # A later round may do the same work, but it finds the weights in the cache. So it learns costs of its own.
    later_round = first_round if passes.by_depth else costs(later=True)
    return DrafterCosts(first_round, later_round, per_token)


def time_pass(runner: Runner) -> float:
    """The seconds of the drafter's first round for one sequence."""
    assert runner.drafter
    return _Timer(runner, passes_for(runner.drafter)).round(1, _SHORT, later=False)[1]


def _timed(function: Callable[..., None], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start
