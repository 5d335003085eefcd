import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lookup.engine import probe
from lookup.engine.speculation.budget import CROWD_DISCOUNT, Budget
from lookup.engine.speculation.costs import StepCosts

NODES = np.arange(100)


def fixed(curve, **terms):
    return StepCosts(np.asarray(curve, float), learns=False, **terms)


def counts(costs, *chances, context=0, room=64):
    sequences = len(chances)
    budget = Budget(costs, sequences, context * sequences, context * sequences, room)
    return budget.divide([np.array(each, float) for each in chances], [context] * sequences)


@given(
    st.lists(st.floats(0, 0.5), min_size=20, max_size=20),
    st.lists(st.lists(st.floats(0.003, 1), max_size=4).map(lambda c: sorted(c, reverse=True)), min_size=1, max_size=3),
    st.integers(0, 12),
)
def test_the_budget_is_the_best_of_all_divisions_and_its_floor_loses_nothing(increments, chances, room):
    curve, sequences = 1 + np.cumsum(increments), len(chances)

    def rate(division):
        accepted = sum(sum(each[:count]) for each, count in zip(chances, division, strict=True))
        return (sequences + accepted * (1 - CROWD_DISCOUNT * (1 - 1 / sequences))) / curve[sequences + sum(division)]

    divisions = [each for each in itertools.product(*(range(len(c) + 1) for c in chances)) if sum(each) <= room]
    chosen = counts(fixed(curve), *chances, room=room)
    assert sum(chosen) <= room and rate(chosen) == pytest.approx(max(map(rate, divisions)))
    floor = Budget(fixed(curve), sequences, 0, 0, room).floor()
    assert not sum(chosen) or max(each[0] for each in chances if each) >= floor - 1e-9


def test_nothing_is_drafted_where_every_node_costs_a_step():
    assert counts(fixed(NODES), [0.99, 0.9]) == [0]


def test_load_and_long_contexts_shrink_the_drafts():
    costs, chances = fixed(np.maximum(NODES / 6, 1), per_pair=1e-4), 0.6 ** np.arange(1, 20)
    assert counts(costs, chances) == [5]
    assert counts(costs, *[chances] * 16) == [0] * 16
    assert counts(costs, chances, context=10_000)[0] < 3


@pytest.mark.parametrize("first", [1 + NODES / 100, 0.02 * (1 + NODES)], ids=["slow and flat", "steep"])
def test_a_wrong_first_curve_is_corrected_by_the_steps_that_it_chooses_despite_stalls(first):
    truth, rng, chances = 0.02 * np.maximum(NODES / 6, 1), np.random.default_rng(0), 0.8 ** np.arange(1, 60)
    costs, chosen = StepCosts(first), []
    assert counts(costs, chances) != [5]
    for _ in range(1500):
        chosen += counts(costs, chances)
        noise = 5 if rng.random() < 0.02 else rng.uniform(0.9, 1.1)
        costs.observe(1 + chosen[-1], 0, 0, truth[1 + chosen[-1]] * noise)
    assert np.median(chosen[-200:]) == 5


def test_measuring_finds_the_curve_and_the_cost_of_context(monkeypatch):
    def time_step(runner, nodes, context=0, top=0):
        return 0.03 * max(nodes / 6, 1) + 4e-6 * context + 1e-6 * nodes * context

    monkeypatch.setattr(probe, "time_step", time_step)
    costs = probe.measure_costs(None, 120, 8192)
    np.testing.assert_allclose(costs.curve[[6, 12, 120]] / costs.curve[1], [1, 2, 20])
    assert (costs.per_context, costs.per_pair) == pytest.approx((4e-6, 1e-6))
