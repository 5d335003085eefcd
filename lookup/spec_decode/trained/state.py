"""A trained drafter's part of one sequence."""

import secrets

import numpy as np

from lookup.jit import entry_point_with_gil
from lookup.runners.drafter import Ranking
from lookup.spec_decode.ngram.index import mix
from lookup.spec_decode.proposer import ProposerState, SequenceInfo
from lookup.spec_decode.trained.guesses import GUESSES, NO_ENTRY, ROOT

_RARE_TOKENS = 128
_RARE_REACH = 4096  # tokens, in which those are looked for


class DrafterState(ProposerState):
    """The drafter's keys and values lie in the target's slots, so the prefix cache and preemption keep them too.

    It writes them only when it has to, and stamps each slot with a hash of the tokens up to there. So a sequence finds
    what is already written by the stamps, and nothing has to be told when a slot is freed.
    """

    def __init__(self, info: SequenceInfo, stamps: np.ndarray, salts: np.ndarray, by_depth: bool) -> None:
        assert info.running
        self.sequence = info.running
        self._stamps = stamps
        self._first_hash = secrets.randbits(63) if info.private else info.tenant
        self._hash = self._first_hash  # of the first `_written` tokens
        self._written = 0
        self._key = self.sequence.key
        self._rare_tokens: dict[int, None] = {}  # oldest first
        self._rare_until = 0

        # While it lags too far behind to run, and `CatchUp` waits until that is worth mending.
        self.forgone_seconds = 0.0
        self.forgone_rate = 0.0  # a moving average for each step
        self.rate_step = self.sequence.decode_steps
        self.catching_up = False

        # This step's guesses, by entry. The record has the same for compiled code, once they have run.
        self.parents: list[int] = []
        self.tokens: list[int] = []
        self.depths: list[int] = []
        self.slots: list[int] = []
        self.block_slots = range(0)
        self._records = np.zeros(1, GUESSES)
        self.record = self._records[0]
        self.record["by_depth"] = by_depth
        self.record["seed"] = self.sequence.seed
        self.record["temperature"] = self.sequence.temperature
        self.record["salts_at"] = salts.ctypes.data
        self.address = self._records.ctypes.data

    def written(self) -> int:
        """How many of the tokens before the root have the drafter's keys and values."""
        sequence = self.sequence
        root = sequence.length - 1
        if self._key != sequence.key:  # The prefix cache has swapped some of its slots for equal ones.
            self._key = sequence.key
            self._written = 0
            self._hash = self._first_hash
        if self._written < root:
            self._walk(root, writes=False)
        return min(self._written, root)

    def mark_written(self, stop: int) -> None:
        if self._written < stop:
            self._walk(stop, writes=True)

    def add_entry(self, parent: int, token: int, slot: int) -> int:
        self.parents.append(parent)
        self.tokens.append(token)
        self.depths.append(0 if parent == NO_ENTRY else self.depths[parent] + 1)
        self.slots.append(slot)
        return len(self.tokens) - 1

    def set_rankings(self, ranking: Ranking, rows: slice) -> None:
        """Those rows are for the next entries that have none."""
        record = self.record
        new = slice(record["count"], record["count"] + rows.stop - rows.start)
        record["parents"][ROOT : len(self.parents)] = self.parents
        record["tokens"][ROOT : len(self.tokens)] = self.tokens
        record["top_tokens"][new] = ranking.tokens[rows]
        record["top_logprobs"][new] = ranking.logprobs[rows]
        record["root_length"] = self.sequence.length
        record["count"] = new.stop

    def clear_guesses(self) -> None:
        self.record["count"] = 0
        self.parents = []
        self.tokens = []
        self.depths = []
        self.slots = []

    def rare_tokens(self, shortlist: np.ndarray) -> np.ndarray:
        """The latest distinct tokens of the sequence that the shortlist lacks."""
        length = self.sequence.length
        new = self.sequence.tokens[max(self._rare_until, length - _RARE_REACH) : length]
        self._rare_until = length
        for token in new[~shortlist[new]].tolist():
            self._rare_tokens.pop(token, None)
            self._rare_tokens[token] = None
            if len(self._rare_tokens) > _RARE_TOKENS:
                del self._rare_tokens[next(iter(self._rare_tokens))]
        return np.fromiter(self._rare_tokens, np.int32, len(self._rare_tokens))

    def _walk(self, stop: int, writes: bool) -> None:
        keys = self.sequence.cache_keys(self._written, stop).astype(np.int32, copy=False)
        slots = self.sequence.slots[self._written : stop]
        count, self._hash = _walk_stamps(self._stamps, keys, slots, self._hash, writes)
        self._written += count


@entry_point_with_gil
def _walk_stamps(
    stamps: np.ndarray, tokens: np.ndarray, slots: np.ndarray, prefix_hash: int, writes: bool
) -> tuple[int, int]:
    """Write each slot's stamp, or go on for as long as they are right. Returns how far, and the hash there."""
    for place in range(len(tokens)):
        stamp = mix(prefix_hash, tokens[place])
        if writes:
            stamps[slots[place]] = stamp
        elif stamps[slots[place]] != stamp:
            return place, prefix_hash
        prefix_hash = stamp
    return len(tokens), prefix_hash
