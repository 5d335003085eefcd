"""The decode loop's side of speculation: it gives a step's sequences their drafts, and reports back what happened."""

import numpy as np

from lookup.engine.params import TREE_MODES
from lookup.engine.scheduler_output import SchedulerOutput
from lookup.engine.sequence import SequenceState
from lookup.limits import MAX_DRAFT_NODES
from lookup.spec_decode.budget import Budget
from lookup.spec_decode.classic import PromptLookup
from lookup.spec_decode.costs import StepCosts
from lookup.spec_decode.draft import Draft, Source
from lookup.spec_decode.proposer import CostlyProposer
from lookup.spec_decode.rounds import Rounds, StepTrees
from lookup.spec_decode.speculator import DraftState, Speculator
from lookup.spec_decode.tree import TreeLimits


class Drafting:
    """The loop calls `draft`, `open_states`, `observe` and `learn` in this order, once a step."""

    def __init__(self, speculator: Speculator, costs: StepCosts, supports_trees: bool) -> None:
        self.speculator = speculator
        self.costs = costs
        self._supports_trees = supports_trees
        costly = next((each for each in speculator.proposers if isinstance(each, CostlyProposer)), None)
        self.rounds = Rounds(speculator, costly) if costly else None

    def draft(self, scheduled: SchedulerOutput, room: int) -> None:
        """Set each decoding sequence's draft, with at most `room` nodes in all."""
        classic_drafts = {}
        automatic = False
        nodes = scheduled.trunk_nodes
        pairs = scheduled.pairs
        for index, sequence in enumerate(scheduled.sequences[: scheduled.num_decodes]):
            if sequence.draft_state:
                automatic = True
                for state in sequence.draft_state.refreshed_every_step:
                    state.refresh()
            elif sequence.request.resolved.speculation.mode == "classic":
                draft = classic_drafts[index] = classic_draft(sequence, room)
                room -= len(draft)
                nodes += len(draft)
                pairs += len(draft) * sequence.computed
        if automatic and room:
            self._draft_trees(scheduled, nodes, pairs, room)
        for index, draft in classic_drafts.items():
            scheduled.set_draft(index, draft)

    def open_states(self, scheduled: SchedulerOutput) -> None:
        """Index the text of each sequence that is about to sample its first token since it was admitted."""
        inputs = scheduled.inputs
        for index, sequence in enumerate(scheduled.sequences):
            request = sequence.request
            if sequence.draft_state or (mode := request.resolved.speculation.mode) not in TREE_MODES:
                continue
            if not inputs.samples[index]:
                continue
            sequence.draft_state = DraftState(
                self.speculator,
                sequence.tokens[: sequence.length],
                prompt_length=sequence.prompt_length,
                salt=request.params.cache_salt,
                adapter_digest=request.adapter.digest,
                private=not request.params.cache_prompt,
                prediction=request.prediction,
                outline=request.outline,
                forced_tokens=sequence.matcher.forced if sequence.matcher else None,
                stop_ids=request.resolved.stop_ids,
                placeholder_ids=request.images.placeholder_ids if request.images else (),
                temperature=request.resolved.temperature,
                running=sequence,
                costly=None if mode == "auto" else mode == "drafter",
            )
            sequence.draft_state_at = sequence.draft_state.address
            inputs.draft_state[index] = sequence.draft_state_at
        scheduled.draft_states = [sequence.draft_state for sequence in scheduled.sequences]

    def observe(self, scheduled: SchedulerOutput) -> None:
        """Show the speculator the step's new tokens. The next drafts need this."""
        if not any(scheduled.draft_states):
            return
        inputs = scheduled.inputs
        for index in self.speculator.observe(inputs.draft_state, inputs.num_new, scheduled.packed_tokens):
            state = scheduled.draft_states[index]
            assert state
            state.refresh()

    def learn(self, scheduled: SchedulerOutput) -> None:
        """Update the proposers and the step costs. This overlaps the next step, so the sequences may have moved on."""
        inputs = scheduled.inputs
        output = scheduled.output
        if scheduled.top_tokens_wanted and output.top_tokens is not None and output.top_logprobs is not None:
            self.speculator.learn(
                states=inputs.draft_state,
                recent=scheduled.recent_tokens,
                root_rows=inputs.root_row,
                draft_sizes=inputs.draft_size,
                drafts=scheduled.drafts,
                top_tokens=output.top_tokens,
                top_logprobs=output.top_logprobs,
            )
        for state in scheduled.finished_draft_states:
            state.finish()
        batch = scheduled.batch
        # Prefill needs no logits, and would make nodes look cheaper. A picture may take more nodes than the curve has.
        if len(batch.outputs) == len(batch.tokens) and batch.images is None:
            self._observe_costs(scheduled, sum(scheduled.stats.seconds.values()) - scheduled.stats.drafter_seconds)

    def _observe_costs(self, scheduled: SchedulerOutput, seconds: float) -> None:
        inputs = scheduled.inputs
        self.costs.observe(
            nodes=len(scheduled.batch.tokens),
            context=scheduled.context,
            pairs=scheduled.pairs + inputs.draft_size @ inputs.context,
            seconds=seconds,
        )

    def _draft_trees(self, scheduled: SchedulerOutput, nodes: int, pairs: int, room: int) -> None:
        inputs = scheduled.inputs
        if self.rounds:
            budget = Budget(self.costs, nodes, scheduled.context, pairs, room)
            min_probability = self._draft_in_rounds(scheduled, self.rounds, budget)
        else:
            min_probability = self.speculator.draft(
                costs=self.costs,
                nodes=nodes,
                context=scheduled.context,
                pairs=pairs,
                room=room,
                branches=self._supports_trees,
                states=inputs.draft_state,
                max_depths=inputs.max_depth,
                contexts=inputs.context,
                drafts=scheduled.drafts,
                draft_sizes=inputs.draft_size,
            )
        scheduled.top_tokens_wanted = self.speculator.top_tokens_wanted(min_probability)

    def _draft_in_rounds(self, scheduled: SchedulerOutput, rounds: Rounds, budget: Budget) -> float:
        """`Speculator.draft`, with a costly proposer."""
        inputs = scheduled.inputs
        limits = TreeLimits(
            max_nodes=min(budget.room, MAX_DRAFT_NODES),
            min_probability=budget.min_probability(),
            branches=self._supports_trees,
        )
        step = StepTrees(inputs.draft_state, max_depths=inputs.max_depth, contexts=inputs.context, limits=limits)
        states = [sequence.draft_state for sequence in scheduled.sequences]
        trees, division = rounds.improve(step, states, budget)
        scheduled.stats.drafter_seconds = rounds.seconds
        scheduled.stats.drafter_passes = rounds.passes
        scheduled.drafts = trees.nodes
        inputs.draft_size[:] = division.counts
        return limits.min_probability


def classic_draft(sequence: SequenceState, room: int) -> Draft:
    settings = sequence.request.resolved.speculation
    size = min(settings.num_pred_tokens, sequence.remaining - 1, room)
    lookup = PromptLookup(settings.max_ngram_size, size, match=settings.match)
    tokens = lookup(sequence.tokens[: sequence.length])
    if images := sequence.request.images:
        tokens = tokens[np.logical_and.accumulate(~np.isin(tokens, images.placeholder_ids))]
    return Draft.chain(tokens, Source.CONTEXT)
