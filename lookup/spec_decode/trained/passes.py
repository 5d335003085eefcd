"""Lays out and runs a pass of each kind of drafter. `runners/drafter.py` says what the runner does with it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lookup.models.spec import KeyValues
from lookup.runners.base import ForwardBatch, Segment
from lookup.runners.drafter import DrafterRunner, Ranking
from lookup.runners.standalone import KEY
from lookup.spec_decode.proposer import TAIL, RunningSequence
from lookup.spec_decode.trained.guesses import NO_ENTRY, ROOT
from lookup.spec_decode.trained.state import DrafterState


class Expansion(NamedTuple):
    """One sequence's part of a round: new entries, parents first. A parent may be one of them."""

    state: DrafterState
    parents: list[int]
    tokens: list[int]

    @property
    def starts_at_root(self) -> bool:
        return self.parents[0] == NO_ENTRY


class Passes(ABC):
    runs_chains = False  # whether a node can run in the same pass as its parent
    by_depth = False  # whether a guess depends only on its depth, and not on the guesses before it
    keeps_past = True  # whether it has keys and values of its own
    max_depth = TAIL  # of a guess
    max_width = TAIL  # new entries of one sequence in a pass

    def __init__(self, runner: DrafterRunner) -> None:
        self.runner = runner
        self.count = 0  # of the passes in this step
        self._next_slot = runner.scratch_slots.start
        self._last_token = runner.drafter.model.embedding.rows - 1  # The target's vocabulary may have more padding.

    @property
    def free_slots(self) -> int:
        return self.runner.scratch_slots.stop - self._next_slot

    def begin_step(self) -> None:
        self.count = 0
        self._next_slot = self.runner.scratch_slots.start

    @abstractmethod
    def size(self, expansion: Expansion) -> int:
        """The nodes that it adds to a pass, which is at least the scratch slots that it takes."""

    @abstractmethod
    def run(self, expansions: Sequence[Expansion]) -> None:
        """Add the entries to their states, with their rankings."""

    def catch_up(self, state: DrafterState, stop: int) -> None:
        """Write the keys and values of the known tokens up to there, which must fit in one pass."""
        raise NotImplementedError

    def _take_slots(self, count: int) -> range:
        self._next_slot += count
        return range(self._next_slot - count, self._next_slot)

    def _tokens(self, tokens: Sequence[int] | np.ndarray) -> np.ndarray:
        inside: np.ndarray = np.minimum(_ints(tokens), self._last_token)
        return inside

    def _rare_tokens(self, states: Sequence[DrafterState], counts: Sequence[int]) -> list[np.ndarray] | None:
        if (shortlist := self.runner.shortlist) is None:
            return None
        return [
            each for state, count in zip(states, counts, strict=True) for each in [state.rare_tokens(shortlist)] * count
        ]

    def _hand_out(self, ranking: Ranking, states: Sequence[DrafterState], counts: Sequence[int]) -> None:
        self.count += 1
        row = 0
        for state, count in zip(states, counts, strict=True):
            state.set_rankings(ranking, slice(row, row + count))
            row += count


class _Nodes:
    """A ForwardBatch, as it is put together."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.slots: list[int] = []
        self.parents: list[int] = []
        self.hidden_slots: list[int] = []
        self.outputs: list[int] = []
        self.segments: list[Segment] = []
        self._rope_spans: list[tuple[int, np.ndarray]] = []  # a first node, and the RoPE positions from there on

    def end_sequence(self, sequence: RunningSequence, start: int) -> None:
        """The nodes from `start` on are this sequence's, and get the RoPE positions that the target has there."""
        if (span := sequence.rope_positions(self.positions[start:])) is not None:
            self._rope_spans.append((start, span))

    def rope_positions(self) -> np.ndarray | None:
        if not self._rope_spans:
            return None
        positions = np.tile(_ints(self.positions), (3, 1))
        for start, span in self._rope_spans:
            positions[:, start : start + span.shape[1]] = span
        return positions


class AutoregressivePasses(Passes):
    """A draft model, MTP or EAGLE-3. A head reads a token with the hidden state before it, so it skips token 0."""

    def __init__(self, runner: DrafterRunner) -> None:
        super().__init__(runner)
        self._is_head = runner.drafter.fusion is not None
        self._skipped = int(self._is_head)
        self.runs_chains = not self._is_head  # A head needs the hidden state that the parent's pass leaves.

    def size(self, expansion: Expansion) -> int:
        state = expansion.state
        if expansion.starts_at_root:
            return state.sequence.length - 1 - max(state.written(), self._skipped) + len(expansion.tokens)
        return len(_subtree(state.parents + expansion.parents, len(state.parents)))

    def run(self, expansions: Sequence[Expansion]) -> None:
        nodes = _Nodes()
        for expansion in expansions:
            self._add_segment(nodes, expansion)
        states = [expansion.state for expansion in expansions]
        counts = [len(expansion.tokens) for expansion in expansions]
        self._hand_out(self.runner.run(self._batch(nodes), self._rare_tokens(states, counts)), states, counts)
        for state in states:
            state.mark_written(state.sequence.length)

    def catch_up(self, state: DrafterState, stop: int) -> None:
        nodes = _Nodes()
        first = max(state.written(), self._skipped)
        self._add_known(nodes, state, first, stop)
        context = state.sequence.slots[self._skipped : first]
        nodes.segments.append(Segment(state.sequence.key, context, start=0, stop=stop - first, trunk=stop - first))
        nodes.end_sequence(state.sequence, start=0)
        self.runner.run(self._batch(nodes))
        self.count += 1
        state.mark_written(stop)

    def _add_segment(self, nodes: _Nodes, expansion: Expansion) -> None:
        """Its trunk ends at the new entries' lowest common ancestor, and what lies above that is context."""
        state = expansion.state
        sequence = state.sequence
        root = sequence.length - 1
        first_new = len(state.tokens)
        for parent, token in zip(expansion.parents, expansion.tokens, strict=True):
            state.add_entry(parent, token, sequence.slots[root] if parent == NO_ENTRY else self._take_slots(1)[0])
        top, *below = _subtree(state.parents, first_new)

        start = len(nodes.tokens)
        if top == ROOT:
            first = max(state.written(), self._skipped)
            context = sequence.slots[self._skipped : first]
            self._add_known(nodes, state, first, root + 1)
        else:
            ancestors = [state.parents[top]]
            while ancestors[-1] != ROOT:
                ancestors.append(state.parents[ancestors[-1]])
            guessed = _ints([state.slots[entry] for entry in reversed(ancestors)])
            context = np.concatenate([sequence.slots[self._skipped : root], guessed])
            self._add_guess(nodes, state, top, parent_node=-1)
        trunk = len(nodes.tokens) - start

        node_of = {top: trunk - 1}  # counted from the segment's start
        for entry in below:
            node_of[entry] = len(nodes.tokens) - start
            self._add_guess(nodes, state, entry, parent_node=node_of[state.parents[entry]])
        nodes.outputs += [start + node for entry, node in node_of.items() if entry >= first_new]
        nodes.segments.append(Segment(sequence.key, context, start=start, stop=len(nodes.tokens), trunk=trunk))
        nodes.end_sequence(sequence, start)

    def _add_known(self, nodes: _Nodes, state: DrafterState, first: int, stop: int) -> None:
        sequence = state.sequence
        nodes.tokens += sequence.tokens[first:stop].tolist()
        nodes.positions += range(first - self._skipped, stop - self._skipped)
        nodes.slots += sequence.slots[first:stop].tolist()
        nodes.parents += range(-1, stop - first - 1)
        nodes.hidden_slots += sequence.slots[first - self._skipped : stop - self._skipped].tolist()

    def _add_guess(self, nodes: _Nodes, state: DrafterState, entry: int, parent_node: int) -> None:
        nodes.tokens.append(state.tokens[entry])
        nodes.positions.append(state.sequence.length - 1 - self._skipped + state.depths[entry])
        nodes.slots.append(state.slots[entry])
        nodes.parents.append(parent_node)
        nodes.hidden_slots.append(state.slots[state.parents[entry]])

    def _batch(self, nodes: _Nodes) -> ForwardBatch:
        slots = _ints(nodes.slots)
        outputs = _ints(nodes.outputs)
        return ForwardBatch(
            tokens=self._tokens(nodes.tokens),
            positions=_ints(nodes.positions),
            slots=slots,
            parents=_ints(nodes.parents),
            segments=tuple(nodes.segments),
            outputs=outputs,
            rope_positions=nodes.rope_positions(),
            hidden_slots=_ints(nodes.hidden_slots) if self._is_head else None,
            output_slots=slots[outputs] if self._is_head else None,
        )


class StatelessPasses(Passes):
    """A head with no attention. A node needs only its token and its parent's hidden state, so one segment has all."""

    keeps_past = False

    def size(self, expansion: Expansion) -> int:
        return len(expansion.tokens)

    def run(self, expansions: Sequence[Expansion]) -> None:
        first_slot = self._next_slot
        all_tokens = []
        hidden_slots = []
        for state, parents, tokens in expansions:
            sequence = state.sequence
            all_tokens += tokens
            for parent, token, slot in zip(parents, tokens, self._take_slots(len(tokens)), strict=True):
                state.add_entry(parent, token, slot)
                hidden_slots.append(sequence.slots[sequence.length - 2] if parent == NO_ENTRY else state.slots[parent])
        count = len(all_tokens)
        nodes = np.arange(count, dtype=np.int32)
        slots = nodes + first_slot
        batch = ForwardBatch(
            tokens=_ints(all_tokens),
            positions=nodes,
            slots=slots,
            parents=nodes - 1,
            segments=(Segment(KEY, slots[:0], start=0, stop=count, trunk=count),),
            outputs=nodes,
            hidden_slots=_ints(hidden_slots),
            output_slots=slots,
        )
        states = [expansion.state for expansion in expansions]
        counts = [len(expansion.tokens) for expansion in expansions]
        self._hand_out(self.runner.run(batch, self._rare_tokens(states, counts)), states, counts)


class AssistantPasses(Passes):
    """Gemma 4's assistant reads the target's keys and values, always from the root's position."""

    keeps_past = False
    max_width = 1

    def size(self, expansion: Expansion) -> int:
        return 1

    def run(self, expansions: Sequence[Expansion]) -> None:
        nodes = _Nodes()
        window_slots = []
        output_slots = self._take_slots(len(expansions))
        for node, (state, [parent], [token]) in enumerate(expansions):
            sequence = state.sequence
            last = sequence.length - 2  # the last token that the target has computed
            state.add_entry(parent, token, output_slots[node])
            nodes.tokens.append(token)
            nodes.positions.append(last)
            nodes.slots.append(sequence.slots[last])
            nodes.hidden_slots.append(sequence.slots[last] if parent == NO_ENTRY else state.slots[parent])
            window_context = None
            if sequence.window:
                window_slots.append(sequence.window.window_slots[last])
                window_context = sequence.window.window_slots[:last]
            context = sequence.slots[:last]
            nodes.segments.append(
                Segment(sequence.key, context, node, node + 1, trunk=1, window_context=window_context)
            )
        positions = _ints(nodes.positions)
        batch = ForwardBatch(
            tokens=self._tokens(nodes.tokens),
            positions=positions,
            slots=_ints(nodes.slots),
            parents=np.full_like(positions, -1),
            segments=tuple(nodes.segments),
            outputs=np.arange(len(positions), dtype=np.int32),
            window_slots=_ints(window_slots) if window_slots else None,
            rope_positions=positions + 1,
            hidden_slots=_ints(nodes.hidden_slots),
            output_slots=_ints(output_slots),
        )
        states = [expansion.state for expansion in expansions]
        counts = [1] * len(states)
        self._hand_out(self.runner.run(batch, self._rare_tokens(states, counts)), states, counts)


class BlockPasses(Passes):
    """DFlash guesses every depth in one pass. DSpark's guesses also depend on the token before, so it ranks again."""

    def __init__(self, runner: DrafterRunner) -> None:
        super().__init__(runner)
        assert runner.drafter.block
        self._block = block = runner.drafter.block
        self.by_depth = block.markov is None
        self.runs_chains = not self.by_depth
        self.max_depth = min(block.size - block.first_guess, TAIL)

    def size(self, expansion: Expansion) -> int:
        return max(self._block.size * expansion.starts_at_root, len(expansion.tokens))

    def run(self, expansions: Sequence[Expansion]) -> None:
        if fresh := [expansion.state for expansion in expansions if expansion.starts_at_root]:
            self._run_blocks(fresh)
        hidden_slots = []
        previous_tokens = []
        counts = []
        for state, parents, tokens in expansions:
            depths = [
                state.depths[state.add_entry(parent, token, 0)] for parent, token in zip(parents, tokens, strict=True)
            ]
            if self.by_depth:
                depths = list(range(self.max_depth))
            hidden_slots += [state.block_slots[self._block.first_guess + depth] for depth in depths]
            previous_tokens += tokens * len(depths) if self.by_depth else tokens
            counts.append(len(depths))
        states = [expansion.state for expansion in expansions]
        rare_tokens = self._rare_tokens(states, counts)
        ranking = self.runner.rank_block(_ints(hidden_slots), self._tokens(previous_tokens), rare_tokens)
        self._hand_out(ranking, states, counts)

    def catch_up(self, state: DrafterState, stop: int) -> None:
        self._project([(state, stop)])
        self.count += 1

    def _project(self, stops: Sequence[tuple[DrafterState, int]]) -> None:
        nodes = _Nodes()
        for state, stop in stops:
            first = state.written()
            start = len(nodes.slots)
            nodes.slots += state.sequence.slots[first:stop].tolist()
            nodes.positions += range(first, stop)
            nodes.end_sequence(state.sequence, start)
        slots = _ints(nodes.slots)
        rope_positions = nodes.rope_positions()
        positions = _ints(nodes.positions) if rope_positions is None else rope_positions
        for start in range(0, len(slots), self.runner.max_nodes):
            part = slice(start, start + self.runner.max_nodes)
            self.runner.project_context(slots[part], positions[..., part])
        for state, stop in stops:
            state.mark_written(stop)

    def _run_blocks(self, states: Sequence[DrafterState]) -> None:
        self._project([(state, state.sequence.length - 1) for state in states])
        size = self._block.size
        nodes = _Nodes()
        for state in states:
            sequence = state.sequence
            root = sequence.length - 1
            start = len(nodes.tokens)
            state.block_slots = self._take_slots(size)
            nodes.tokens += [sequence.tokens[root], *[self._block.mask_token] * (size - 1)]
            nodes.positions += range(root, root + size)
            nodes.slots += state.block_slots
            nodes.parents += range(-1, size - 1)
            nodes.segments.append(Segment(sequence.key, sequence.slots[:root], start, start + size, trunk=size))
            nodes.end_sequence(sequence, start)
        batch = ForwardBatch(
            tokens=self._tokens(nodes.tokens),
            positions=_ints(nodes.positions),
            slots=_ints(nodes.slots),
            parents=_ints(nodes.parents),
            segments=tuple(nodes.segments),
            outputs=_ints([]),
            rope_positions=nodes.rope_positions(),
        )
        self.runner.run_block(batch)


def passes_for(runner: DrafterRunner) -> Passes:
    if runner.drafter.block:
        return BlockPasses(runner)
    if not runner.drafter.model.find(KeyValues):
        return StatelessPasses(runner)
    return AssistantPasses(runner) if runner.drafter.kind == "assistant" else AutoregressivePasses(runner)


def _subtree(parents: list[int], first_new: int) -> list[int]:
    """The entries from `first_new` on, and those that join them to their lowest common ancestor, which comes first."""
    entries = set(range(first_new, len(parents)))
    tops = {entry for entry in entries if parents[entry] not in entries}
    while len(tops) > 1:
        latest = max(tops)
        tops.remove(latest)
        if parents[latest] not in entries:
            entries.add(parents[latest])
            tops.add(parents[latest])
    return sorted(entries)


def _ints(numbers: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.array(numbers, np.int32)
