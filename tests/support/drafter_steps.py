"""Drives any runner and its drafter through several steps, with passes laid out as the engine lays them out.

Two sequences lie in scattered slots. Their drafts are trees, some nodes are rejected, and the drafter falls behind.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from lookup import EngineOptions
from lookup.engine.builder import open_model
from lookup.models.drafters.discovery import find_drafter
from lookup.progress import silent
from lookup.runners.base import ForwardBatch, Segment
from lookup.runners.drafter import TOP
from lookup.runners.select import load_runner
from lookup.runners.validation.batches import with_window_slots
from tests.support.batches import Driver, random_tokens
from tests.support.drafter_reference import reference_logits

PROMPTS = (21, 6)  # The first is longer than the tiny models' window.
TREE = [-1, 0, 0, 2]  # what the target verifies: the root, two children, and a child of the second
# For each step: the sequences that the drafter guesses for, and then each sequence's accepted nodes of TREE.
STEPS = [((0, 1), ([2, 3], [])), ((1,), ([1], [2])), ((0, 1), None)]
_CHUNK = 12  # A longer catch-up starts with a pass that has no outputs.


class Guess(NamedTuple):
    """What the drafter said of the token after `known + path`."""

    known: list
    path: list
    logits: torch.Tensor
    tokens: np.ndarray
    logprobs: np.ndarray


class Trace(NamedTuple):
    guesses: list
    target_logits: torch.Tensor


def open_pair(pair, runner, **options):
    """A runner for `save_tiny_pair`'s target, with its drafter."""
    target, named = pair
    options = EngineOptions(**{"runner": runner, "device": "cpu", "max_num_seqs": 8, **options})
    checkpoint, runner_options = open_model(str(target), options, silent)
    return load_runner(
        runner, checkpoint, runner_options, silent, find_drafter(checkpoint, named and str(named), silent)
    )


def drive(runner, rare_tokens=None):
    """The tokens are the same for every runner, with or without a drafter. Every output gets the same `rare_tokens`."""
    with torch.inference_mode():
        return _Steps(runner, rare_tokens).run()


def check_against_reference(runner, pair, atol=2e-4, rtol=1e-4):
    """Compare every guess's logits with the reference's, and its ranking with its logits. Returns the `Trace`."""
    trace = drive(runner)
    assert trace.guesses
    token_ids = runner.drafter.drafter.token_ids
    size = min(len(trace.guesses[0].logits), runner.vocab_size)
    tokens = torch.arange(size) if token_ids is None else torch.tensor(token_ids).long()
    for guess in trace.guesses:
        expected = reference_logits(pair, guess.known, guess.path)
        assert expected.isfinite().sum() == size
        where = f"After {len(guess.known)} known tokens and {len(guess.path)} guessed"
        torch.testing.assert_close(
            guess.logits[:size],
            expected[tokens],
            atol=atol,
            rtol=rtol,
            msg=lambda text, where=where: f"{where}: {text}",
        )
        check_ranking(guess, runner)
    return trace


def check_ranking(guess, runner):
    """For a drafter with no shortlist."""
    token_ids = runner.drafter.drafter.token_ids
    logits = guess.logits[: runner.vocab_size] if token_ids is None else guess.logits
    logprobs = logits.log_softmax(-1)
    rows = guess.tokens.tolist() if token_ids is None else [token_ids.tolist().index(each) for each in guess.tokens]
    assert len(set(rows)) == TOP
    torch.testing.assert_close(logprobs[rows], logprobs.topk(TOP).values, atol=1e-4, rtol=0)
    torch.testing.assert_close(torch.tensor(guess.logprobs), logprobs[rows], atol=1e-3, rtol=0)


@dataclass
class _Sequence:
    key: int
    tokens: list  # the known ones. The target has computed all but the last, which is the root.
    slots: list
    drafted: int = 0  # how many of them the drafter has keys and values for
    scratch: dict = field(default_factory=dict)  # this step's guessed nodes' slots, by path


class _Node(NamedTuple):
    token: int
    position: int
    slot: int
    parent: int
    hidden_slot: int = 0


class _Part(NamedTuple):
    key: int
    context: list
    nodes: list
    trunk: int


def _ints(values):
    return np.array(values, np.int32)


def _batch(parts, outputs=(), **more):
    segments = []
    nodes = []
    for part in parts:
        segments.append(Segment(part.key, _ints(part.context), len(nodes), len(nodes) + len(part.nodes), part.trunk))
        nodes += part.nodes
    tokens, positions, slots, parents, hidden_slots = map(_ints, zip(*nodes, strict=True))
    return ForwardBatch(
        tokens, positions, slots, parents, tuple(segments), _ints(outputs), hidden_slots=hidden_slots, **more
    )


def _last_nodes(parts, count):
    stops = np.cumsum([len(part.nodes) for part in parts])
    return [node for stop in stops for node in range(stop - count, stop)]


class _Steps(Driver):
    def __init__(self, runner, rare_tokens):
        super().__init__(runner)
        self._drafter = runner.drafter
        self._rare_tokens = rare_tokens
        self._guesses = []

    def run(self):
        sequences = [
            _Sequence(1000 * (number + 1), random_tokens(size, seed=number), self._new_slots(size))
            for number, size in enumerate(PROMPTS)
        ]
        for chunk in (slice(0, 4), slice(4, -1)):
            parts = [(each.slots[: chunk.start], each.tokens[chunk]) for each in sequences]
            self._target_step(parts, [each.slots[chunk] for each in sequences], outputs=False)
        target_logits = []
        for number, (guessing, accepted) in enumerate(STEPS):
            if self._drafter:
                self._guess([sequences[each] for each in guessing], random_tokens(3, seed=10 + number))
            if accepted:
                target_logits += self._verify(sequences, accepted, seed=20 + number)
        return Trace(self._guesses, torch.cat(target_logits))

    def _new_slots(self, count):
        return [next(self._free) for _ in range(count)]

    def _target_step(self, parts, slots, outputs=True):
        free = self._free
        self._free = (slot for each in slots for slot in each)
        results = self.step(*parts, in_place=True, outputs=outputs)
        self._free = free
        return [logits for logits, _ in results]

    def _verify(self, sequences, accepted, seed):
        *draft, bonus = random_tokens(len(TREE), seed)
        slots = [[each.slots[-1], *self._new_slots(len(draft))] for each in sequences]
        logits = self._target_step([(each.slots[:-1], [each.tokens[-1], *draft], TREE) for each in sequences], slots)
        for sequence, nodes, tree_slots in zip(sequences, accepted, slots, strict=True):
            sequence.tokens = [*sequence.tokens, *(draft[node - 1] for node in nodes), bonus]
            sequence.slots = [*sequence.slots, *(tree_slots[node] for node in nodes), *self._new_slots(1)]
        return logits

    def _guess(self, sequences, tokens):
        self._scratch = iter(np.random.default_rng(tokens[0]).permutation(self._drafter.scratch_slots).tolist())
        drafter = self._drafter.drafter
        if drafter.block:
            self._guess_block(sequences, tokens, drafter.block)
            return
        first, second, third = tokens
        levels = [[()], [(first,), (second,)], [(second, third)]]
        for sequence in sequences:
            sequence.scratch = {path: next(self._scratch) for level in levels for path in level}
        lay_out = self._assistant_batch if drafter.kind == "assistant" else self._autoregressive_batch
        for paths in levels:
            batch = lay_out(sequences, paths)
            ranking = self._drafter.run(batch, self._rare(len(batch.outputs)))
            self._record(sequences, paths, ranking)

    def _autoregressive_batch(self, sequences, paths):
        shift = int(self._drafter.drafter.fusion is not None)  # A head leaves the first token out.

        def known(sequence, start, stop):
            nodes = [
                _Node(sequence.tokens[i], i - shift, sequence.slots[i], i - start - 1, sequence.slots[i - 1])
                for i in range(start, stop)
            ]
            return _Part(sequence.key, sequence.slots[shift:start], nodes, len(nodes))

        parts = []
        for sequence in sequences:
            size = len(sequence.tokens)
            if paths == [()]:
                start = max(sequence.drafted, shift)
                if size - start > _CHUNK:
                    assert not len(self._drafter.run(_batch([known(sequence, start, start + _CHUNK)])).tokens)
                    start += _CHUNK
                sequence.drafted = size
                sequence.scratch[()] = sequence.slots[-1]
                parts.append(known(sequence, start, size))
                continue
            parent = paths[0][:-1]
            position = size + len(parent) - shift
            # Siblings need their parent as a trunk, so the root is run again. An only child is a trunk itself.
            above = -1 if parent else 0
            nodes = [
                _Node(path[-1], position, sequence.scratch[path], above, sequence.scratch[parent]) for path in paths
            ]
            if parent:
                parts.append(_Part(sequence.key, [*sequence.slots[shift:], sequence.scratch[parent]], nodes, trunk=1))
            else:
                root = known(sequence, size - 1, size)
                parts.append(root._replace(nodes=root.nodes + nodes))
        output_slots = [sequence.scratch[path] for sequence in sequences for path in paths]
        return _batch(parts, _last_nodes(parts, len(paths)), output_slots=_ints(output_slots))

    def _assistant_batch(self, sequences, paths):
        parts = []
        for sequence in sequences:
            last = len(sequence.tokens) - 2
            for number, path in enumerate(paths):
                hidden_slot = sequence.scratch[path[:-1]] if path else sequence.slots[last]
                node = _Node([*sequence.tokens, *path][-1], last, sequence.slots[last], -1, hidden_slot)
                parts.append(_Part(sequence.key + number, sequence.slots[:last], [node], trunk=1))
        batch = _batch(
            parts,
            outputs=range(len(parts)),
            output_slots=_ints([sequence.scratch[path] for sequence in sequences for path in paths]),
            rope_positions=_ints([part.nodes[0].position + 1 for part in parts]),
        )
        if not self.runner.pool_size.window_slots:
            return batch
        return with_window_slots(batch, self._window_slot_of, self.runner.pool_size.kv_cache_spec.window - 1)

    def _guess_block(self, sequences, tokens, block):
        behind = [(each.slots[i], i) for each in sequences for i in range(each.drafted, len(each.tokens) - 1)]
        self._drafter.project_context(*map(_ints, zip(*behind, strict=True)))
        parts = []
        for sequence in sequences:
            root = sequence.drafted = len(sequence.tokens) - 1
            inputs = [sequence.tokens[-1], *[block.mask_token] * (block.size - 1)]
            nodes = [_Node(token, root + i, next(self._scratch), i - 1) for i, token in enumerate(inputs)]
            parts.append(_Part(sequence.key, sequence.slots[:-1], nodes, block.size))
        self._drafter.run_block(_batch(parts))
        depths = range(min(len(tokens) + 1, block.size - block.first_guess))
        for paths in ([()], [tuple(tokens[:depth]) for depth in depths[1:]]):
            slots = [part.nodes[block.first_guess + len(path)].slot for part in parts for path in paths]
            previous = [[*sequence.tokens, *path][-1] for sequence in sequences for path in paths]
            ranking = self._drafter.rank_block(_ints(slots), _ints(previous), self._rare(len(slots)))
            self._record(sequences, paths, ranking)

    def _rare(self, outputs):
        return None if self._rare_tokens is None else [_ints(self._rare_tokens)] * outputs

    def _record(self, sequences, paths, ranking):
        logits = self._drafter.last_logits().float().cpu().clone()
        places = [(sequence.tokens, list(path)) for sequence in sequences for path in paths]
        for place, *results in zip(places, logits, ranking.tokens.copy(), ranking.logprobs.copy(), strict=True):
            self._guesses.append(Guess(*place, *results))
