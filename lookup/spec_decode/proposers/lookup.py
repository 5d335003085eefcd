"""Prompt lookup: where the latest tokens occur in a text, what follows them there is a candidate.

The texts are the context, the prediction, the outline, the history and the corpus. `ngram/texts` lists them.
"""

import mmap

import numpy as np

from lookup.jit import array_at
from lookup.spec_decode.draft import Source
from lookup.spec_decode.ngram.history import History
from lookup.spec_decode.ngram.index import LENGTH, tokens_of
from lookup.spec_decode.ngram.matches import (
    MATCH,
    MAX_MATCHES,
    NO_CURSOR,
    NO_ORIGINAL,
    SCRATCH,
    TEXT,
    TEXT_FEATURES,
    add_matches,
    choose_spelling,
    find,
    find_near,
    keep_answer_matches,
    move_cursor,
    prefetch_heads,
)
from lookup.spec_decode.ngram.texts import TEXTS
from lookup.spec_decode.ngram.texts.base import NO_TEXT, Codec, TextSources
from lookup.spec_decode.ngram.texts.plain import Context
from lookup.spec_decode.proposer import ANY_LENGTH, Proposer, ProposerState, SequenceInfo, query_at, request_refresh

_LEAD_IN = 3  # prompt tokens that an answer keeps in the history: the end of the template's cue to answer
_NO_ANSWER = 2**31  # as the `answer_start` of a text that holds none of the answer

_STATE = np.dtype(
    [
        ("texts_at", "i8"),  # a TEXT for each of TEXTS
        ("text_count", "i8"),
        ("matches_at", "i8"),
        ("scratch_at", "i8"),
        ("owners_at", "i8"),  # int64: the tenant of each position of the history
        ("triggers_at", "i8"),  # int32: for each token, a bit for each text that it triggers
        ("triggered", "i8"),  # those bits, of the tokens since the last refresh
        ("tenant", "i8"),
    ]
)


class LookupProposer(Proposer):
    """Without a `history`, no request drafts from another's text."""

    source = Source.CONTEXT.label  # Each text credits its own.
    max_candidates = len(TEXTS) * MAX_MATCHES

    def __init__(
        self, vocab_size: int, history: History | None, corpus: np.ndarray | None = None, codec: Codec | None = None
    ) -> None:
        assert all(len(text.priors) == TEXT_FEATURES for text in TEXTS)
        self.priors = [prior for text in TEXTS for prior in text.priors]
        self.history = history or History(capacity=0)
        self.corpus = NO_TEXT if corpus is None else corpus
        self.codec = codec
        self.matches = np.zeros(MAX_MATCHES, MATCH)
        self.scratch = np.zeros(1, SCRATCH)
        self.triggers = np.zeros(vocab_size, np.int32)
        for number, text in enumerate(TEXTS):
            tokens = codec.tokens_with(text.trigger) if codec and text.trigger else []
            self.triggers[[token for token in tokens if token < vocab_size]] |= 1 << number

    @staticmethod
    def prefetch(state_address: int, query_address: int) -> None:
        """Only the history and the corpus are large enough to miss the processor's cache."""
        state = array_at(state_address, 1, _STATE)[0]
        for text in array_at(state["texts_at"], state["text_count"], TEXT):
            index = array_at(text["index_at"], ANY_LENGTH, np.int32)
            if not text["followed"] and index[LENGTH]:
                prefetch_heads(index, query_at(query_address).tail, state["tenant"] * text["owned"])

    @staticmethod
    def propose(state_address: int, query_address: int) -> None:
        state = array_at(state_address, 1, _STATE)[0]
        query = query_at(query_address)
        matches = array_at(state["matches_at"], MAX_MATCHES, MATCH)
        scratch = array_at(state["scratch_at"], 1, SCRATCH)[0]
        length = query.context[LENGTH]
        texts = array_at(state["texts_at"], state["text_count"], TEXT)
        for number, text in enumerate(texts):
            index = array_at(text["index_at"], ANY_LENGTH, np.int32)
            if not index[LENGTH]:
                continue
            found = 0
            if text["followed"]:
                gap = length + query.depth - text["cursor_time"]
                found = find_near(matches, scratch, index, query.tail, text["cursor"], gap)
            owners = array_at(state["owners_at"], ANY_LENGTH * text["owned"], np.int64)
            found = find(matches, found, scratch, index, query.tail, owners, state["tenant"] * text["owned"])
            if text["followed"] and query.sampled >= 0:
                move_cursor(text, matches[:found], query.sampled, length)
                if text["original"] != NO_ORIGINAL:
                    choose_spelling(text, texts[text["original"]], length)
            if text["muted"]:
                found = keep_answer_matches(matches, found, text)
            if found:
                add_matches(query.candidates, matches[:found], scratch, text, number * TEXT_FEATURES, query.vocab_size)
        triggers = array_at(state["triggers_at"], query.vocab_size, np.int32)
        if 0 <= query.sampled < len(triggers) and triggers[query.sampled]:
            state["triggered"] |= triggers[query.sampled]
            request_refresh(query_address)

    def open(self, sequence: SequenceInfo) -> ProposerState:
        return _LookupState(self, sequence)

    def warm_up(self) -> None:
        for table in (self.history.index, self.history.owners):
            table.view(np.uint8)[:: mmap.PAGESIZE] += 0


class _LookupState(ProposerState):
    def __init__(self, proposer: LookupProposer, sequence: SequenceInfo) -> None:
        self._sequence = sequence
        self._history = proposer.history
        self._sources = TextSources(
            context=sequence.context,
            prediction=NO_TEXT if sequence.prediction is None else sequence.prediction,
            outline=NO_TEXT if sequence.outline is None else sequence.outline,
            history=proposer.history.index,
            corpus=proposer.corpus,
            codec=proposer.codec,
        )
        self._texts = [text() for text in TEXTS]
        self._table = np.zeros(len(TEXTS), TEXT)
        for row, text in zip(self._table, TEXTS, strict=True):
            row["cursor_time"] = sequence.prompt_length if text.from_start else NO_CURSOR
            row["source"] = text.source
            row["followed"] = text.followed
            row["owned"] = text.owned
            row["answer_start"] = sequence.prompt_length if text is Context else _NO_ANSWER
            row["original"] = TEXTS.index(text.original) if text.original else NO_ORIGINAL

        self._record = np.zeros(1, _STATE)
        self._record["texts_at"] = self._table.ctypes.data
        self._record["text_count"] = len(TEXTS)
        self._record["matches_at"] = proposer.matches.ctypes.data
        self._record["scratch_at"] = proposer.scratch.ctypes.data
        self._record["owners_at"] = proposer.history.owners.ctypes.data
        self._record["triggers_at"] = proposer.triggers.ctypes.data
        self._record["tenant"] = sequence.tenant
        self.address = self._record.ctypes.data
        self.refresh()

    def refresh(self) -> None:
        triggered = int(self._record["triggered"][0])
        self._record["triggered"] = 0
        self._sources.context = self._sequence.context
        self._indexes = [
            text.index(self._sources, triggered=bool(triggered >> number & 1))
            for number, text in enumerate(self._texts)
        ]
        self._table["index_at"] = [index.ctypes.data for index in self._indexes]
        for number, text in enumerate(self._texts):
            if (cursor := text.take_cursor()) is not None:
                self._hand_over(self._table[number], cursor)

    def _hand_over(self, row: np.void, cursor: int) -> None:
        """The answer goes on in this text."""
        row["cursor"] = cursor
        row["cursor_time"] = self._sequence.context[LENGTH]
        row["muted"] = False
        if row["original"] != NO_ORIGINAL:
            self._table["muted"][row["original"]] = True

    def finish(self) -> None:
        """Add the answer to the tenant's history."""
        sequence = self._sequence
        if not sequence.private:
            start = max(sequence.prompt_length - _LEAD_IN, 0)
            self._history.add(sequence.tenant, tokens_of(sequence.context)[start:])
