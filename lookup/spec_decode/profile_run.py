"""The profile run, which gives the first cost curve."""

import bisect
import itertools

import numpy as np

from lookup.limits import MAX_DRAFT_NODES
from lookup.runners.base import Runner
from lookup.runners.standalone import time_step
from lookup.spec_decode.costs import StepCosts
from lookup.spec_decode.proposers.recycling import WIDTH

# In a mixture of experts, a step's cost depends on how many experts its tokens activate. So steps are timed on the
# kind of text that gets drafted.
SAMPLE_TEXT = (
    "The library opens at nine, but on Sundays only the reading room is heated. When a book comes back late, we write "
    "to its borrower once and then wait for a week. This function finds the loans that are overdue:\n\n"
    "def overdue(loans, today):\n    return [loan for loan in loans if loan.due < today and not loan.returned]\n\n"
    "Last year 214 of 9,350 loans were late, mostly in August, when many families travel. Fines did not change that, "
    "so the council has agreed to drop them and to spend the time saved on longer opening hours."
)
# The most telling first, for a model that leaves time for only a few. A large one comes early: where nodes share
# experts the curve flattens, and going on from the small sizes would make long drafts look too dear ever to try.
_SIZES = (1, 2, 4, 8, 32, 3, 6, 16, 5, 12, 64, 24, 128, 256, 512, 1024, 2048)
_LEAST_SIZES, _SEVERAL = 3, 8
_MEASURING_SECONDS = 1.25  # a round; sizes that don't fit in it are interpolated or extrapolated
_REPEATING_SECONDS = 0.5
_MOST_REPEATS = 4
_STRIDE = 37
_LONG_CONTEXT = 1024


def measure_costs(runner: Runner, max_nodes: int, max_model_len: int, text: np.ndarray) -> StepCosts:
    """A first cost curve, in a few seconds at most. Serving corrects it. `text` is the tokens of SAMPLE_TEXT."""
    most = min(max_nodes, max_model_len, runner.pool_size.window_slots or max_nodes)
    least_context = 0
    if runner.replays:  # Without context, or with a longer trunk, it would take the model's path for prompts.
        most = min(most, 1 + MAX_DRAFT_NODES)
        least_context = 1
    passages = (np.roll(text, -_STRIDE * turn) for turn in itertools.count())
    timed: dict[int, list[float]] = {}

    def seconds(nodes: int, context: int = least_context) -> float:
        return time_step(runner, nodes, context, WIDTH, next(passages))

    for size in (size for size in _SIZES if size <= most):
        spent = sum(times[0] for times in timed.values())
        if len(timed) < _LEAST_SIZES or spent + _curve(timed, size)[size] <= _MEASURING_SECONDS:
            timed[size] = [seconds(size)]
    for size, times in timed.items():
        times.append(seconds(size))
    # On prose the budget decides among the small sizes, by differences that are no larger than one timing's noise.
    small = [size for size in timed if size <= _SEVERAL]
    for _ in range(min(int(_REPEATING_SECONDS / sum(min(timed[size]) for size in small)), _MOST_REPEATS)):
        for size in small:
            timed[size].append(seconds(size))
    curve = _curve(timed, max_nodes)

    several = max(small)
    context = min(_LONG_CONTEXT, max_model_len - several)
    if not context or several == 1:
        return StepCosts(curve)
    one, many = (min(seconds(nodes, context) for _ in range(2)) - curve[nodes] for nodes in (1, several))
    # These are small differences of noisy times. They start above zero, so that corrections can scale them.
    least = curve[1] * 1e-6
    per_pair = max((many - one) / (several - 1) / context, least)
    return StepCosts(curve, max(one / context - per_pair, least), per_pair)


def _curve(timed: dict[int, list[float]], max_nodes: int) -> np.ndarray:
    """Straight lines through the best times. The last goes on with the slope of the upper half of the sizes."""
    sizes = sorted(timed)
    nodes = np.arange(max_nodes + 1)
    seconds = [min(timed[size]) for size in sizes]
    middle = max(bisect.bisect(sizes, sizes[-1] / 2) - 1, 0)
    slope = (seconds[-1] - seconds[middle]) / max(sizes[-1] - sizes[middle], 1)
    beyond = max(slope, seconds[-1] / sizes[-1] / 10) * np.maximum(nodes - sizes[-1], 0)
    curve: np.ndarray = np.interp(nodes, sizes, seconds) + beyond
    return curve
