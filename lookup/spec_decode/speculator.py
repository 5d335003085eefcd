"""The self-tuning drafter: what all sequences share, and each one's own part."""

import hashlib
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from lookup.limits import MAX_DRAFT_NODES
from lookup.spec_decode.calibration import new_miss_bias, prior_weights
from lookup.spec_decode.draft import Draft
from lookup.spec_decode.ngram.history import History
from lookup.spec_decode.ngram.index import index_of, tokens_of, with_room
from lookup.spec_decode.ngram.matches import NO_CURSOR
from lookup.spec_decode.ngram.texts import TEXTS
from lookup.spec_decode.ngram.texts.base import NO_TEXT, Codec, Material, Text
from lookup.spec_decode.ngram.texts.plain import Context
from lookup.spec_decode.proposers import recycling
from lookup.spec_decode.tree import CRAMPED, OWN, Shared, grow, learn, new_workspace

RECYCLED_ROWS = 2**18  # 20 MiB
_SPARE_TOKENS = 512
_NEVER = 2**31
_LEAD_IN = 3  # prompt tokens that an answer keeps in the history: the end of the template's cue to answer


def tenant_id(salt: str) -> int:
    """History files store this, so it must never change."""
    digest = hashlib.blake2b(salt.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


class DraftTables:
    """What outlives a request. Its size is fixed, however many tenants there are. One thread uses it.

    Without a `history`, no request drafts from another's text, and so recycled logits stay with their request too.
    """

    def __init__(
        self, vocab_size: int, history: History | None, corpus: np.ndarray | None = None, codec: Codec | None = None
    ) -> None:
        self.vocab_size, self.shares_text = vocab_size, history is not None
        self.history = history or History(capacity=0)
        self.corpus, self.codec = NO_TEXT if corpus is None else corpus, codec
        self.wakes = np.zeros(vocab_size, np.min_scalar_type(1 << len(TEXTS)))
        for number, text in enumerate(TEXTS):
            tokens = codec.tokens_with(text.wakes_on) if codec and text.wakes_on else []
            self.wakes[[token for token in tokens if token < vocab_size]] |= 1 << number
        self.base = recycling.new_table(vocab_size)
        self.recycled = recycling.new_table(RECYCLED_ROWS)
        self.secret = secrets.randbits(63)  # so that no tenant can aim at another's rows
        # Sampling makes every guess less likely, so it has a calibration of its own. They hold no tokens.
        self.weights = np.stack([prior_weights([text.priors for text in TEXTS])] * 2)
        self.workspace = new_workspace(len(TEXTS))

    @property
    def shared(self) -> Shared:
        tables = self.wakes, self.history.owners, self.base, self.recycled, self.weights
        return Shared(len(TEXTS), *tables, self.vocab_size)


@dataclass(slots=True)
class Proposal:
    """Draft nodes, likeliest first."""

    nodes: np.ndarray
    chances: np.ndarray

    def first(self, count: int) -> Draft:
        nodes = self.nodes
        return Draft(nodes[0, :count], nodes[1, :count], nodes[2, :count], nodes[3, :count])


class Drafter:
    """Drafts for one sequence, whose answer starts at `answer_start` in its `tokens`. `prediction` is an index.

    A `private` one leaves nothing that a later one could draft from.

    The engine passes many drafters' `address` to `grow` and `learn`. The last three methods do that for one.
    """

    def __init__(
        self,
        tables: DraftTables,
        tokens: np.ndarray,
        *,
        answer_start: int | None = None,
        salt: str = "",
        private: bool = False,
        prediction: np.ndarray | None = None,
        stop_ids: Iterable[int] = (),
        temperature: float = 0.0,
    ) -> None:
        self._tables, self._tenant = tables, tenant_id(salt)
        self._answer_start = len(tokens) if answer_start is None else answer_start
        self._shares_text = tables.shares_text and not private
        self.recycling_key = (self._tenant ^ tables.secret if self._shares_text else secrets.randbits(63)) or 1
        self._material = Material(
            context=index_of(tokens, _SPARE_TOKENS),
            prediction=NO_TEXT if prediction is None else prediction,
            history=tables.history.index,
            corpus=tables.corpus,
            codec=tables.codec,
        )
        self._texts, self._addresses = [text() for text in TEXTS], np.zeros(len(TEXTS), np.int64)
        self._forced, stops = np.zeros(MAX_DRAFT_NODES, np.int32), np.fromiter(stop_ids, np.int32)
        traits = np.array([_traits(text, self._answer_start) for text in TEXTS], np.int64)
        self._arrays = self._addresses, traits, new_miss_bias(temperature), stops
        others = len(stops), self._forced.ctypes.data, 0, temperature > 0, self._tenant, self.recycling_key
        self._own = np.array([(*(array.ctypes.data for array in self._arrays), *others)], OWN)
        self.address: int = self._own.ctypes.data
        self.wake(0)

    def wake(self, woken: int) -> None:
        """Act on what `learn` has found."""
        if woken & CRAMPED:
            self._material.context = with_room(self._material.context, _SPARE_TOKENS)
        self._indexes = [text.index(self._material, bool(woken >> n & 1)) for n, text in enumerate(self._texts)]
        self._addresses[:] = [index.ctypes.data for index in self._indexes]

    def force(self, tokens: Sequence[int]) -> None:
        """These are certain to come next."""
        count = self._own["forced_count"] = min(len(tokens), MAX_DRAFT_NODES)
        self._forced[:count] = tokens[:count]

    def finish(self) -> None:
        """Add the answer to the tenant's history."""
        if not self._shares_text:
            return
        answer = tokens_of(self._material.context)[max(self._answer_start - _LEAD_IN, 0) :]
        self._tables.history.add(self._tenant, answer)

    def propose(
        self, size: int, max_depth: int, floor: float, branches: bool = True, forced: Sequence[int] = ()
    ) -> Proposal:
        """At most `size` nodes, each with a chance of at least `floor`."""
        self.force(forced)
        nodes, chances, count, tables = np.empty((1, 4, size), np.int32), np.empty((1, size)), _one(0), self._tables
        limits = _one(max_depth), size, float(floor), branches
        grow(tables.shared, tables.workspace, _one(self.address), *limits, nodes, chances, count)
        return Proposal(nodes[0], chances[0, : count[0]])

    def accept(self, drawn: np.ndarray) -> None:
        """The answer goes on with these tokens."""
        tables, woken = self._tables, _one(0)
        for start in range(0, len(drawn), 1 + MAX_DRAFT_NODES):
            part = np.array(drawn[start : start + 1 + MAX_DRAFT_NODES], np.int32)
            if learn(tables.shared, tables.workspace, _one(self.address), _one(len(part)), part, woken):
                self.wake(int(woken[0]))

    def recycle(self, known: np.ndarray, draft: Draft, top_tokens: np.ndarray, top_logprobs: np.ndarray) -> None:
        """Keep the likeliest tokens after `known`, and after each node of the draft under it.

        Call it after `accept`, or the calibration would learn from rows that already hold the answer.
        """
        last = np.array([[*known[::-1][: recycling.DEPTH], *[-1] * recycling.DEPTH][: recycling.DEPTH]], np.int32)
        nodes, tops = np.array([[draft.tokens, draft.parents]], np.int32), np.array(top_tokens, np.int32)
        rows = _one(self.recycling_key), last, _one(0), _one(len(draft)), nodes
        recycling.record(self._tables.recycled, recycling.Reports(*rows, tops, np.array(top_logprobs, np.float32)))


def _one(number: int) -> np.ndarray:
    return np.array([number], np.int64)


def _traits(text: type[Text], prompt_length: int) -> tuple[int, ...]:
    """Its row of `Sources.traits`."""
    cursor = 0, prompt_length if text.from_start else NO_CURSOR
    return *cursor, text.source, text.followed, text.owned, prompt_length if text is Context else _NEVER
