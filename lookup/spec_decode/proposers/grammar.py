"""Proposes the tokens that a request's grammar forces, such as the keys of a JSON object."""

from collections.abc import Callable

import numpy as np

from lookup.jit import array_at
from lookup.limits import MAX_DRAFT_NODES
from lookup.spec_decode.calibration import set_certain
from lookup.spec_decode.draft import Source
from lookup.spec_decode.ngram.index import LENGTH
from lookup.spec_decode.proposer import Proposer, ProposerState, SequenceInfo, query_at

_FORCED = np.dtype([("start", np.int32), ("count", np.int32), ("tokens", np.int32, MAX_DRAFT_NODES)])


class _ForcedRun(ProposerState):
    changes_every_step = True

    def __init__(self, sequence: SequenceInfo, forced_tokens: Callable[[int], list[int]]) -> None:
        self._sequence = sequence
        self._forced_tokens = forced_tokens
        self._record = np.zeros(1, _FORCED)
        self.address = self._record.ctypes.data

    def refresh(self) -> None:
        tokens = self._forced_tokens(MAX_DRAFT_NODES)
        self._record["start"] = self._sequence.context[LENGTH]
        self._record["count"] = len(tokens)
        self._record["tokens"][0, : len(tokens)] = tokens


class GrammarProposer(Proposer):
    source = Source.GRAMMAR.label
    priors = ()
    max_candidates = 0

    @staticmethod
    def propose(state_address: int, query_address: int) -> None:
        forced = array_at(state_address, 1, _FORCED)[0]
        query = query_at(query_address)
        place = query.context[LENGTH] + query.depth - forced["start"]
        if place < forced["count"]:
            set_certain(query.candidates, forced["tokens"][place], query.source)

    def open(self, sequence: SequenceInfo) -> ProposerState | None:
        return _ForcedRun(sequence, sequence.forced_tokens) if sequence.forced_tokens else None
