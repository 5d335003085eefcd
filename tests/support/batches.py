"""Drives a runner directly, with slots scattered over its pool."""

import itertools

import numpy as np
import torch

from lookup import EngineOptions
from lookup.engine.builder import open_model
from lookup.progress import silent
from lookup.runners.base import NO_STATE, ForwardBatch, Segment, StateMove
from lookup.runners.select import load_runner
from lookup.runners.validation.batches import with_window_slots


def open_runner(folder, runner, **options):
    options = EngineOptions(**{"runner": runner, "device": "cpu", "max_num_seqs": 8, **options})
    return load_runner(runner, *open_model(str(folder), options, silent), silent)


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, 259, count).tolist()


def path_to(node, tokens, parents):
    """The tokens from a tree's root down to `node`."""
    return [] if node < 0 else [*path_to(parents[node], tokens, parents), tokens[node]]


class Driver:
    """A context is a list of slots that earlier steps returned. Window slots and recurrent states follow from it.

    A context that ends with a trunk reads that trunk's state. One that ends inside the last step's draft also names
    the path to there as accepted. Any other has no state, so its tokens are computed again from the nearest one.
    """

    def __init__(self, runner):
        self.runner, size = runner, runner.pool_size
        self._free = iter(np.random.default_rng(0).permutation(size.slots).tolist())
        self._window_slots = np.random.default_rng(1).permutation(size.window_slots)
        self._window_slot_of, self._token_in = np.zeros(size.slots, np.int32), {}  # by slot
        self._last_slot_of = dict.fromkeys(reversed(range(size.states)))  # by state, least recently used first
        self._drafted = {}  # the last step's draft nodes by slot: (state, path)
        self._keys = itertools.count()

    def step(self, *parts, in_place=False, outputs=True):
        """Each part is (context, tokens) for a chain, (context, tokens, parents) for a tree, or (context, tokens,
        parents, trunk) where the draft starts as a chain. Returns each part's logits and slots.

        Each segment writes a new state and leaves the one it read, unless `in_place`.
        """
        tokens, positions, slots, parents, segments, drafted = [], [], [], [], [], {}
        starts = [self._start(part[0]) for part in parts]
        for (context, new, *tree), (known, source, accepted) in zip(parts, starts, strict=True):
            links = tree[0] if tree else list(range(-1, len(new) - 1))
            again, start = [self._token_in[slot] for slot in context[known:]], len(tokens)
            trunk = len(again) + (tree[1] if len(tree) > 1 else _longest_trunk(links))
            new, links = [*again, *new], [*range(-1, len(again) - 1), *(parent + len(again) for parent in links)]
            tokens += new
            positions += [known + len(path_to(node, new, links)) - 1 for node in range(len(new))]
            slots += map(self._allocate, new)
            parents += links
            target = self._target(source if in_place else NO_STATE, slots[start + trunk - 1])
            numbers, move = range(start, len(tokens)), StateMove(source, target, accepted)
            for node in range(trunk, len(new)):
                drafted[slots[start + node]] = target, tuple(path_to(node, numbers, links)[trunk:])
            context = np.array(context[:known], np.int32)
            segments.append(Segment(next(self._keys), context, start, len(tokens), trunk, state=move))
        arrays = (np.array(values, np.int32) for values in (tokens, positions, slots, parents))
        batch = ForwardBatch(*arrays, tuple(segments), np.arange(len(tokens) * outputs, dtype=np.int32))
        if len(self._window_slots):
            batch = with_window_slots(batch, self._window_slot_of, self.runner.pool_size.kv_cache_spec.window)
        with torch.inference_mode():
            logits = self.runner.logits(batch)
        self._drafted = drafted
        spans = [slice(s.stop - len(part[1]), s.stop) for s, part in zip(segments, parts, strict=True)]
        return [(logits[span].float().cpu().clone(), slots[span]) for span in spans]

    def feed(self, tokens, chunk):
        """The logits and slots of a sequence that is computed `chunk` tokens at a time, in one state."""
        rows, context = [], []
        for start in range(0, len(tokens), chunk):
            [(logits, slots)] = self.step((context, tokens[start : start + chunk]), in_place=True)
            rows.append(logits)
            context = context + slots
        return torch.cat(rows), context

    def _allocate(self, token):
        slot = next(self._free)
        if len(self._window_slots):
            self._window_slot_of[slot] = self._window_slots[len(self._token_in) % len(self._window_slots)]
        self._token_in[slot] = token
        return slot

    def _start(self, context):
        """How much of the context a segment can follow, with which state and which accepted path."""
        if not self._last_slot_of:
            return len(context), NO_STATE, ()
        kept = {slot: (state, ()) for state, slot in self._last_slot_of.items()} | self._drafted
        for known in range(len(context), 0, -1):
            if context[known - 1] in kept:
                state, accepted = kept[context[known - 1]]
                self._last_slot_of[state] = self._last_slot_of.pop(state)
                return known, state, accepted
        return 0, NO_STATE, ()

    def _target(self, state, last_slot):
        if self._last_slot_of:
            state = next(iter(self._last_slot_of)) if state == NO_STATE else state
            del self._last_slot_of[state]
            self._last_slot_of[state] = last_slot
        return state


def _longest_trunk(parents):
    trunk = next((node for node, parent in enumerate(parents) if parent != node - 1), len(parents))
    return min([trunk, *(parent + 1 for parent in parents[trunk:])])
