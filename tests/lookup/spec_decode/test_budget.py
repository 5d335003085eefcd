import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lookup.runners import standalone
from lookup.spec_decode import profile_run
from lookup.spec_decode.budget import CROWD_DISCOUNT, Budget, chain_length
from lookup.spec_decode.costs import StepCosts
from tests.support.ledger import LedgerRunner

NODES = np.arange(100)


def fixed(curve, **terms):
    return StepCosts(np.asarray(curve, float), learns=False, **terms)


def counts(costs, *probabilities, context=0, room=64):
    sequences = len(probabilities)
    budget = Budget(costs, sequences, context * sequences, context * sequences, room)
    padded = np.array([[*each, *[0.0] * (64 - len(each))] for each in probabilities])
    return budget.divide(
        padded, np.array([len(each) for each in probabilities]), np.full(sequences, context)
    ).counts.tolist()


@given(
    st.lists(st.floats(0, 0.5), min_size=20, max_size=20),
    st.lists(st.lists(st.floats(0.003, 1), max_size=4).map(lambda c: sorted(c, reverse=True)), min_size=1, max_size=3),
    st.integers(0, 12),
)
def test_the_budget_is_the_best_of_all_divisions_and_its_floor_loses_nothing(increments, probabilities, room):
    curve = 1 + np.cumsum(increments)
    sequences = len(probabilities)

    def rate(division):
        accepted = sum(sum(each[:count]) for each, count in zip(probabilities, division, strict=True))
        return (sequences + accepted * (1 - CROWD_DISCOUNT * (1 - 1 / sequences))) / curve[sequences + sum(division)]

    divisions = [each for each in itertools.product(*(range(len(c) + 1) for c in probabilities)) if sum(each) <= room]
    chosen = counts(fixed(curve), *probabilities, room=room)
    assert sum(chosen) <= room and rate(chosen) == pytest.approx(max(map(rate, divisions)))
    floor = Budget(fixed(curve), sequences, 0, 0, room).min_probability()
    assert not sum(chosen) or max(each[0] for each in probabilities if each) >= floor - 1e-9


def test_nothing_is_drafted_where_every_node_costs_a_step():
    assert counts(fixed(NODES), [0.99, 0.9]) == [0]


def test_load_and_long_contexts_shrink_the_drafts():
    costs = fixed(np.maximum(NODES / 6, 1), per_pair=1e-4)
    probabilities = 0.6 ** np.arange(1, 20)
    assert counts(costs, probabilities) == [5]
    assert counts(costs, *[probabilities] * 16) == [0] * 16
    assert counts(costs, probabilities, context=10_000)[0] < 3


@pytest.mark.parametrize("first", [1 + NODES / 100, 0.02 * (1 + NODES)], ids=["slow and flat", "steep"])
def test_a_wrong_first_curve_is_corrected_by_the_steps_that_it_chooses_despite_stalls(first):
    truth = 0.02 * np.maximum(NODES / 6, 1)
    rng = np.random.default_rng(0)
    probabilities = 0.8 ** np.arange(1, 60)
    costs = StepCosts(first)
    chosen = []
    assert counts(costs, probabilities) != [5]
    for _ in range(1500):
        chosen += counts(costs, probabilities)
        noise = 5 if rng.random() < 0.02 else rng.uniform(0.9, 1.1)
        costs.observe(1 + chosen[-1], 0, 0, truth[1 + chosen[-1]] * noise)
    assert np.median(chosen[-200:]) == 5


def measured(monkeypatch, seconds):
    """The first costs of a runner whose steps take `seconds(tokens, context)`, and the time spent on finding them."""
    runner = LedgerRunner(8192)
    clock = [0.0]

    def run(batch, sampling):
        clock[0] += seconds(batch.tokens, len(batch.segments[0].context))

    monkeypatch.setattr(runner, "run", run)
    monkeypatch.setattr(standalone, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    return profile_run.measure_costs(runner, 120, 8192, np.arange(100, 230)), clock[0]


def test_measuring_finds_the_curve_and_the_cost_of_context(monkeypatch):
    def seconds(tokens, context):
        return 0.03 * max(len(tokens) / 6, 1) + 4e-6 * context + 1e-6 * len(tokens) * context

    costs, _ = measured(monkeypatch, seconds)
    np.testing.assert_allclose(costs.curve[[6, 12, 120]] / costs.curve[1], [1, 2, 20])
    assert (costs.per_context, costs.per_pair) == pytest.approx((4e-6, 1e-6))


def with_experts(nodes):
    """Each node activates 8 of 32 experts."""
    return 0.01 + 0.12 * (1 - 0.75**nodes) + 0.004 * nodes


def test_the_curve_of_a_slow_model_with_experts_is_timed_on_text_and_up_to_where_it_flattens(monkeypatch):
    def seconds(tokens, context):
        assert tokens.min() >= 100
        return 1.5 * with_experts(len(tokens))

    costs, spent = measured(monkeypatch, seconds)
    np.testing.assert_allclose(costs.curve[1:65], 1.5 * with_experts(NODES[1:65]), rtol=0.15)
    assert spent < 3.5


def test_on_a_concave_curve_a_long_copy_is_drafted_whole_and_a_guess_is_not_drafted():
    costs = fixed(with_experts(NODES))
    assert counts(costs, 0.4 * 0.6 ** np.arange(30)) == [0]
    # The first node alone would not pay for the experts that it activates.
    assert counts(costs, [0.55]) == [0] and counts(costs, 0.55 * 0.98 ** np.arange(64))[0] > 25


def test_a_chain_must_also_pay_for_the_replay_that_its_rejection_causes():
    costs = fixed(1 + 0.3 * (np.arange(64) - 1))
    even_odds = np.array([0.5])
    assert Budget(costs, nodes=1, context=0, pairs=0, room=8).count(np.array([0.4])) == 1
    assert chain_length(costs, np.array([0.4]), replay=0, context=0) == 0  # 1.4 tokens in 1.3 + 0.6 * 0.3 seconds
    assert chain_length(costs, even_odds, replay=0, context=0) == 1  # 1.5 in 1.3 + 0.5 * 0.3
    assert chain_length(costs, even_odds, replay=1, context=0) == 0  # 1.5 in 1.3 + 0.5 * 0.6
    assert chain_length(costs, np.ones(8), replay=20, context=0) == 8
    assert chain_length(costs, np.ones(8), replay=60, context=0) == 2  # where the curve ends
    assert chain_length(costs, np.ones(0), replay=3, context=0) == 0
