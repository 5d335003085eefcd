"""Gives the decoding sequences of a step their drafts, and feeds the outcome back to the drafter."""

import mmap

import numpy as np

from lookup.engine.scheduler_output import SchedulerOutput
from lookup.limits import MAX_DRAFT_NODES
from lookup.spec_decode.budget import Budget
from lookup.spec_decode.classic import PromptLookup
from lookup.spec_decode.costs import StepCosts
from lookup.spec_decode.draft import NO_DRAFT, Draft, Source
from lookup.spec_decode.ngram.index import index_of
from lookup.spec_decode.proposers.recycling import WIDTH, Reports, record
from lookup.spec_decode.speculator import Drafter, DraftTables
from lookup.spec_decode.tree import grow, learn

_RECYCLING_FLOOR = 0.5  # On a device so busy that only likelier nodes pay, recycled logits are not worth reporting.


class BatchDrafter:
    def __init__(self, tables: DraftTables, costs: StepCosts, branches: bool) -> None:
        self.tables, self.costs, self._branches = tables, costs, branches

    def warm_up(self) -> None:
        """Compile or load everything that a request will call, and touch the memory that it will write."""
        for table in (self.tables.recycled, self.tables.history.index, self.tables.history.owners):
            table.view(np.uint8)[:: mmap.PAGESIZE] += 0
        tokens = np.zeros(2, np.int32)
        drafter = Drafter(DraftTables(1, None), tokens, prediction=index_of(tokens))
        drafter.accept(tokens)
        costs = StepCosts(np.ones(3))
        budget = Budget(costs, 1, 0, 0, 1)
        budget.count(drafter.propose(1, 1, budget.floor()).chances)
        costs.observe(1, 0, 0, 1)
        drafter.recycle(tokens, NO_DRAFT, np.zeros((1, WIDTH)), np.zeros((1, WIDTH)))

    def draft(self, scheduled: SchedulerOutput, room: int) -> None:
        """Set each sequence's draft, with at most `room` nodes in all."""
        nodes, pairs, automatic = scheduled.trunk_nodes, scheduled.pairs, False
        for index, sequence in enumerate(scheduled.sequences[: scheduled.decoding]):
            if drafter := sequence.drafter:
                automatic = True
                if sequence.matcher:
                    drafter.force(sequence.matcher.forced(MAX_DRAFT_NODES))
            elif (wanted := sequence.request.resolved.speculation).mode == "classic":
                size = min(wanted.num_pred_tokens, sequence.remaining - 1, room)
                guess = PromptLookup(wanted.max_ngram_size, size, match=wanted.match)(
                    sequence.tokens[: sequence.length]
                )
                scheduled.set_draft(index, Draft.chain(guess, Source.CONTEXT))
                room, nodes, pairs = room - len(guess), nodes + len(guess), pairs + len(guess) * sequence.computed
        if not (automatic and room):
            return
        budget, inputs, tables = (
            Budget(self.costs, nodes, scheduled.context, pairs, room),
            scheduled.inputs,
            self.tables,
        )
        floor, chances, sizes = budget.floor(), np.empty(scheduled.drafts.shape[::2]), np.empty_like(inputs.drafted)
        limits = inputs.max_depth, min(budget.room, MAX_DRAFT_NODES), floor, self._branches
        grow(tables.shared, tables.workspace, inputs.drafter, *limits, scheduled.drafts, chances, sizes)
        budget.divide(chances, sizes, inputs.context, inputs.drafted)
        scheduled.top = WIDTH if floor < _RECYCLING_FLOOR else 0

    def prepare(self, scheduled: SchedulerOutput) -> None:
        """Index the text of each sequence that is about to draw for the first time since it was seated."""
        for index, sequence in enumerate(scheduled.sequences):
            if sequence.drafter or not (
                sequence.request.resolved.speculation.mode == "auto" and scheduled.inputs.draws[index]
            ):
                continue
            request = sequence.request
            sequence.drafter = drafter = Drafter(
                self.tables,
                sequence.tokens[: sequence.length],
                answer_start=sequence.prompt_length,
                salt=request.params.cache_salt,
                private=not request.params.cache_prompt,
                prediction=request.prediction,
                stop_ids=sorted(request.resolved.stop_ids)[:16],
                temperature=request.resolved.temperature,
            )
            scheduled.inputs.drafter[index] = sequence.drafter_at = drafter.address
            sequence.recycling_key = drafter.recycling_key

    def accept(self, scheduled: SchedulerOutput) -> None:
        """The plan has been committed. The next drafts need this."""
        inputs, tables, woken = scheduled.inputs, self.tables, np.empty_like(scheduled.inputs.new)
        if learn(tables.shared, tables.workspace, inputs.drafter, inputs.new, scheduled.new_tokens, woken):
            for sequence, bits in zip(scheduled.sequences, woken.tolist(), strict=True):
                if bits and sequence.drafter:
                    sequence.drafter.wake(bits)

    def learn(self, scheduled: SchedulerOutput) -> None:
        """What the next drafts can do without. The plan's sequences may have moved on."""
        inputs, draws = scheduled.inputs, scheduled.draws
        if scheduled.top and draws.top_tokens is not None and draws.top_logprobs is not None:
            rows = inputs.recycling_key, scheduled.known, inputs.root, inputs.drafted, scheduled.drafts
            record(self.tables.recycled, Reports(*rows, draws.top_tokens, draws.top_logprobs))
        for drafter in scheduled.finished:
            drafter.finish()
        if len(scheduled.batch.outputs) == len(
            scheduled.batch.tokens
        ):  # A prompt's nodes need no logits, and so cost less.
            pairs = scheduled.pairs + inputs.drafted @ inputs.context
            self.costs.observe(
                len(scheduled.batch.tokens), scheduled.context, pairs, sum(scheduled.counts.seconds.values())
            )
