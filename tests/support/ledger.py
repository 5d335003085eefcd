"""A runner with no model, whose logits are a hash of everything that a real one would read."""

import numpy as np
import torch

from lookup.runners.base import NO_STATE, KVCacheSpec, PoolSize, Runner
from tests.support.models import VOCAB_SIZE


def extend(history, token):
    """Of numbers, or of arrays."""
    return (history * history + 48271 * token + 12345) % (2**31 - 1)


def history_of(tokens):
    history = 0
    for token in tokens:
        history = extend(history, int(token))
    return history


def successor(history, token):
    """Mostly the next of twelve tokens in a ring, so that drafts are often right, and often wrong."""
    if history % 59 == 0:
        return 13  # a token to stop at
    return 1 + (history // 7 % 12 if history % 5 == 0 else token % 12)


def expected_answer(prompt, count):
    tokens, history = list(prompt), history_of(prompt)
    for _ in range(count):
        tokens.append(successor(history, tokens[-1]))
        history = extend(history, int(tokens[-1]))
    return tokens[len(prompt) :]


class LedgerRunner(Runner):
    """A slot, a window slot and a state each hold the hash of the tokens up to theirs. A wrong one is an error.

    Segments with a negative key belong to no sequence, and may read anything that exists.
    """

    name, device, dtype, vocab_size = "ledger", torch.device("cpu"), torch.float32, VOCAB_SIZE

    def __init__(self, slots, window_slots=0, window=0, states=0, size=None):
        kv_cache_spec = KVCacheSpec(8, 8 * bool(window), window, 8 * bool(states))
        self.pool_size = size = size or PoolSize(kv_cache_spec, slots, window_slots, states)
        self._slots, self._window_slots = np.full(size.slots, -1), np.full(size.window_slots, -1)
        self._tokens, self._states, self._drafts = np.zeros(size.slots, int), np.full(size.states, -1), {}
        self.trunk_tokens, self.violations = 0, []

    def logits(self, batch):
        try:
            return self._logits(batch)
        except Exception as error:  # The engine would only log it, and fail the request.
            self.violations.append(error)
            raise

    def _logits(self, batch):
        self._check_writes(batch)
        histories, drafts, states = np.zeros(len(batch.tokens), np.int64), {}, {}
        for segment in batch.segments:
            start, before = segment.start, self._read(segment)
            for node in range(start, segment.stop):
                parent = batch.parents[node]
                assert batch.positions[node] == (
                    batch.positions[start + parent] + 1 if node > start else len(segment.context)
                )
                parent_history = before if parent < 0 else int(histories[start + parent])
                histories[node] = extend(parent_history, int(batch.tokens[node]))
                if node >= start + segment.trunk:
                    drafts[node] = parent_history, histories[node]
            if segment.state.target != NO_STATE:
                states[segment.state.target] = histories[start + segment.trunk - 1]
            self.trunk_tokens += segment.trunk * (segment.key >= 0)
        assert len(drafts) <= self.draft_budget
        self._slots[batch.slots], self._tokens[batch.slots], self._drafts = histories, batch.tokens, drafts
        self._states[list(states)] = list(states.values())
        if len(self._window_slots):
            self._window_slots[batch.slots if batch.window_slots is None else batch.window_slots] = histories
        logits = torch.zeros(len(batch.outputs), self.vocab_size)
        for row, node in enumerate(batch.outputs):
            logits[row, successor(int(histories[node]), int(batch.tokens[node]))] = 30
        return logits

    def _check_writes(self, batch):
        read = np.concatenate([segment.context for segment in batch.segments])
        assert len(set(batch.slots)) == len(batch.slots) and batch.slots.min() >= 0
        assert not np.isin(batch.slots, read).any()
        assert batch.window_slots is None or len(set(batch.window_slots)) == len(batch.slots)
        moves = [segment.state for segment in batch.segments]
        for move in (move for move in moves if move.target != NO_STATE):
            assert not any(move.target in (other.source, other.target) for other in moves if other is not move)

    def _read(self, segment):
        """The hash of the segment's context, once all its kinds of memory agree on it."""
        context, move = self._slots[segment.context], segment.state
        before = int(context[-1]) if len(context) else 0
        windowed = segment.context if segment.window_context is None else segment.window_context
        windowed = self._window_slots[windowed] if len(self._window_slots) else None
        state = 0 if move.source == NO_STATE else self._states[move.source]
        if segment.key < 0:
            return before
        assert np.array_equal(context, extend(np.append(0, context)[:-1], self._tokens[segment.context]))
        if windowed is not None:
            seen = max(0, len(context) + 1 - self.pool_size.kv_cache_spec.window)
            assert np.array_equal(windowed[seen:], context[seen:]) and (segment.window_context >= 0).all()
        if len(self._states):
            for node in move.accepted:
                assert self._drafts[node][0] == state
                state = self._drafts[node][1]
            assert state == before
        return before
