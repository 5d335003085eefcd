"""Drafting for a runner that `replays`. Each sequence has its own forward pass there, and so its own budget."""

import numpy as np

from lookup.engine.drafting import Drafting, classic_draft
from lookup.engine.scheduler_output import SchedulerOutput
from lookup.limits import MAX_DRAFT_NODES
from lookup.runners.base import Runner
from lookup.spec_decode.budget import Budget, chain_length
from lookup.spec_decode.costs import StepCosts
from lookup.spec_decode.speculator import Speculator
from lookup.spec_decode.tree import TreeLimits

# Every rejection in a row makes the replay longer. Beyond this a sequence takes a step with no draft, which ends it.
MAX_REPLAY = 32


class ReplayDrafting(Drafting):
    def __init__(self, speculator: Speculator, costs: StepCosts, runner: Runner) -> None:
        super().__init__(speculator, costs, supports_trees=False)
        self._runner = runner

    def draft(self, scheduled: SchedulerOutput, room: int) -> None:
        """Replayed tokens take their part of `room` first."""
        decodes = scheduled.sequences[: scheduled.num_decodes]
        scheduled.replays = [self._runner.replay_length(sequence.key, sequence.computed) for sequence in decodes]
        room = max(room - sum(scheduled.replays), 0)
        automatic = []
        for index, sequence in enumerate(decodes):
            may_draft = scheduled.replays[index] <= MAX_REPLAY
            if sequence.draft_state:
                for state in sequence.draft_state.refreshed_every_step:
                    state.refresh()
                if may_draft:
                    automatic.append(index)
            elif may_draft and sequence.request.resolved.speculation.mode == "classic":
                draft = classic_draft(sequence, room)
                scheduled.set_draft(index, draft)
                room -= len(draft)
        if automatic and room:
            self._draft_chains(scheduled, automatic, room)

    def _draft_chains(self, scheduled: SchedulerOutput, indexes: list[int], room: int) -> None:
        inputs = scheduled.inputs
        min_probability = Budget(self.costs, nodes=1, context=0, pairs=0, room=room).min_probability()
        limits = TreeLimits(max_nodes=min(room, MAX_DRAFT_NODES), min_probability=min_probability, branches=False)
        chains = self.speculator.build_trees(inputs.draft_state, inputs.max_depth, limits)
        # The shortest chains go first, so that the others can share the room that they leave.
        for served, index in enumerate(sorted(indexes, key=lambda each: chains.sizes[each])):
            share = room // (len(indexes) - served)
            probabilities = chains.probabilities[index, : min(chains.sizes[index], share)]
            size = chain_length(self.costs, probabilities, scheduled.replays[index], int(inputs.context[index]))
            scheduled.drafts[index, :, :size] = chains.nodes[index, :, :size]
            inputs.draft_size[index] = size
            room -= size
        scheduled.top_tokens_wanted = self.speculator.top_tokens_wanted(min_probability)

    def _observe_costs(self, scheduled: SchedulerOutput, seconds: float) -> None:
        """The costs are those of one pass. The widest is observed, with its expected share of the step's time."""
        if scheduled.num_decodes < len(scheduled.sequences):
            return
        contexts = scheduled.inputs.context
        widths = np.array(scheduled.replays) + 1 + scheduled.inputs.draft_size
        passes = list(zip(widths.tolist(), contexts.tolist(), (widths * contexts).tolist(), strict=True))
        share = self.costs.seconds(*max(passes)) / sum(self.costs.seconds(*each) for each in passes)
        self.costs.observe(*max(passes), seconds=share * seconds)
