"""Gives the decoding sequences of a step their drafts, and feeds the outcome back to the drafter."""

import mmap

import numpy as np

from lookup.draft.classic import PromptLookup
from lookup.draft.drafter import NO_TOKENS, Drafter, DraftTables
from lookup.draft.index import index_of
from lookup.draft.recycled import WIDTH
from lookup.draft.tree import MAX_DRAFT_NODES, NO_DRAFT, Draft, Source
from lookup.engine.batching import Rows
from lookup.engine.request import SequenceState
from lookup.engine.scheduler import Work
from lookup.engine.speculation.budget import Budget
from lookup.engine.speculation.costs import StepCosts
from lookup.runners.sampler import Draws

_RECYCLING_FLOOR = 0.5  # On a device so busy that only likelier nodes pay, recycled logits are not worth reporting.


def step_size(plan: list[Work]) -> tuple[int, int, int]:
    """What a step's cost depends on: its nodes, its tokens of context, and the pairs of the two."""
    nodes = context = pairs = 0
    for work in plan:
        size, computed = work.count + len(work.draft), work.sequence.computed
        nodes, context, pairs = nodes + size, context + computed, pairs + size * computed
    return nodes, context, pairs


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
        budget.divide([drafter.propose(1, 1, budget.floor()).chances], [0])
        costs.observe(1, 0, 0, 1)
        drafter.recycle(tokens, NO_DRAFT, np.zeros((1, WIDTH), np.int64), np.zeros((1, WIDTH), np.float32))

    def draft(self, plan: list[Work], room: int) -> None:
        """Set each work's draft, with at most `room` nodes in all."""
        automatic = []
        for work in plan:
            sequence, wanted = work.sequence, work.sequence.request.rules.speculation
            if not (sequence.decoding and sequence.remaining > 1 and room):
                continue
            if wanted.mode == "classic":
                size = min(wanted.num_pred_tokens, sequence.remaining - 1, room)
                guess = PromptLookup(wanted.max_ngram_size, size, match=wanted.match)
                work.draft = Draft.chain(guess(sequence.tokens[: sequence.length]), Source.CONTEXT)
                room -= len(work.draft)
            elif sequence.drafter:
                automatic.append(work)
        if automatic:
            self._draft_within(Budget(self.costs, *step_size(plan), room), automatic)

    def _draft_within(self, budget: Budget, works: list[Work]) -> None:
        floor, size, proposals = budget.floor(), min(budget.room, MAX_DRAFT_NODES), []
        for sequence in (work.sequence for work in works):
            assert sequence.drafter
            forced = np.array(sequence.matcher.forced(), np.int32) if sequence.matcher else NO_TOKENS
            proposals.append(sequence.drafter.propose(size, sequence.remaining - 1, floor, self._branches, forced))
        counts = budget.divide([each.chances for each in proposals], [work.sequence.computed for work in works])
        for work, proposal, count in zip(works, proposals, counts, strict=True):
            work.draft = proposal.first(count)
            work.top = WIDTH if floor < _RECYCLING_FLOOR else 0

    def learn(self, work: Work, rows: Rows, draws: Draws, drawn: int) -> None:
        """The work has been committed, and gave its sequence `drawn` tokens."""
        sequence = work.sequence
        if sequence.request.rules.speculation.mode != "auto" or not drawn:
            return
        drafter = sequence.drafter = sequence.drafter or self._new_drafter(sequence)
        before = sequence.length - drawn
        drafter.accept(sequence.tokens[before : sequence.length])
        if work.top and draws.top_tokens is not None and draws.top_logprobs is not None:
            span = slice(rows.root, rows.stop)
            top_tokens = np.ascontiguousarray(draws.top_tokens[span], np.int64)
            top_logprobs = np.ascontiguousarray(draws.top_logprobs[span], np.float32)
            drafter.recycle(sequence.tokens[:before], work.draft, top_tokens, top_logprobs)
        if sequence.finish_reason:
            drafter.finish()
            sequence.drafter = None

    def _new_drafter(self, sequence: SequenceState) -> Drafter:
        request = sequence.request
        return Drafter(
            self.tables,
            request.prompt,
            salt=request.params.cache_salt,
            prediction=request.prediction,
            stop_ids=sorted(request.rules.stop_ids)[:16],
            temperature=request.rules.temperature,
        )
