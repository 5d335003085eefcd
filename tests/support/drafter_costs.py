"""Makes a drafter run, however busy the machine is."""

from lookup.spec_decode.costs import StepCosts
from lookup.spec_decode.proposers.trained import TrainedProposer
from lookup.spec_decode.trained.profile import DrafterCosts


def set_costs(engine, a_pass, a_missed_token=0.0):
    """As shares of a step."""
    costs = StepCosts.from_formula(lambda nodes: a_pass * (1 + nodes / 250), engine.runner.drafter.max_nodes)
    engine.speculator.proposer(TrainedProposer).set_costs(DrafterCosts(costs, costs, a_missed_token), learns=False)


def always_runs(engine, monkeypatch):
    """A drafter with random weights would soon be left idle."""
    monkeypatch.setattr(engine.drafting.rounds, "gain_per_exposure", lambda stage: 5.0)
