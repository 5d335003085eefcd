"""The self-tuning drafter: what all sequences share, and each one's own part."""

import hashlib
import secrets
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from lookup.draft import recycled
from lookup.draft.calibration import new_miss_bias, prior_weights
from lookup.draft.grow import Sources, grow, learn, new_workspace
from lookup.draft.history import History
from lookup.draft.index import CAPACITY, LENGTH, index_of, tokens_of, with_room
from lookup.draft.matches import NO_CURSOR
from lookup.draft.texts import TEXTS
from lookup.draft.texts.base import NO_TEXT, Codec, Material, Text
from lookup.draft.texts.plain import Context
from lookup.draft.tree import Draft

RECYCLED_ROWS = 2**18  # 20 MiB
NO_TOKENS = np.empty(0, np.int32)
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
        self.base = recycled.new_table(vocab_size)
        self.recycled = recycled.new_table(RECYCLED_ROWS)
        self.secret = secrets.randbits(63)  # so that no tenant can aim at another's rows
        # Sampling makes every guess less likely, so it has a calibration of its own. They hold no tokens.
        self.weights = {sampled: prior_weights([text.priors for text in TEXTS]) for sampled in (False, True)}
        self.workspace = new_workspace(len(TEXTS))


@dataclass(slots=True)
class Proposal:
    """Draft nodes, likeliest first."""

    nodes: np.ndarray
    chances: np.ndarray

    def first(self, count: int) -> Draft:
        nodes = self.nodes
        return Draft(nodes[0, :count], nodes[1, :count], nodes[2, :count], nodes[3, :count])


class Drafter:
    """Drafts for one sequence. `prediction` is an index."""

    def __init__(
        self,
        tables: DraftTables,
        prompt: np.ndarray,
        *,
        salt: str = "",
        prediction: np.ndarray | None = None,
        stop_ids: Iterable[int] = (),
        temperature: float = 0.0,
    ) -> None:
        self._tables, self._work, tenant = tables, tables.workspace, tenant_id(salt)
        self._stop_ids = np.fromiter(stop_ids, np.int32)
        self._material = Material(
            context=index_of(prompt, _SPARE_TOKENS),
            prediction=NO_TEXT if prediction is None else prediction,
            history=tables.history.index,
            corpus=tables.corpus,
            codec=tables.codec,
        )
        self._texts, self._answer_start = [text() for text in TEXTS], len(prompt)
        self._sources = Sources(
            context=self._material.context,
            texts=self._indexes(0),
            traits=np.array([_traits(text, len(prompt)) for text in TEXTS], np.int64),
            wakes=tables.wakes,
            owners=tables.history.owners,
            base=tables.base,
            recycled=tables.recycled,
            weights=tables.weights[temperature > 0],
            miss_bias=new_miss_bias(temperature),
            tenant=tenant,
            recycling_key=tenant ^ tables.secret if tables.shares_text else secrets.randbits(63),
            vocab_size=tables.vocab_size,
        )
        self._room = _SPARE_TOKENS

    def propose(
        self, size: int, max_depth: int, floor: float, branches: bool = True, forced: np.ndarray = NO_TOKENS
    ) -> Proposal:
        """At most `size` nodes, each with a chance of at least `floor`. `forced` tokens are certain to come next."""
        nodes, chances = np.empty((4, size), np.int32), np.empty(size)
        forced, floor = np.ascontiguousarray(forced, np.int32), float(floor)
        count = grow(self._sources, self._work, nodes, chances, forced, self._stop_ids, max_depth, floor, branches)
        return Proposal(nodes, chances[:count])

    def accept(self, drawn: np.ndarray) -> None:
        """The answer goes on with these tokens."""
        if len(drawn) > self._room:
            context = self._material.context = with_room(self._material.context, len(drawn))
            self._sources = self._sources._replace(context=context, texts=self._indexes(0))
            self._room = context[CAPACITY] - context[LENGTH]
        self._room -= len(drawn)
        if woken := learn(self._sources, self._work, np.ascontiguousarray(drawn, np.int32)):
            self._sources = self._sources._replace(texts=self._indexes(woken))

    def recycle(self, known: np.ndarray, draft: Draft, top_tokens: np.ndarray, top_logprobs: np.ndarray) -> None:
        """Keep the likeliest tokens after `known`, and after each node of the draft under it.

        Call it after `accept`, or the calibration would learn from rows that already hold the answer.
        """
        table, key = self._sources.recycled, self._sources.recycling_key
        recycled.record(table, key, known, draft.tokens, draft.parents, top_tokens, top_logprobs)

    def finish(self) -> None:
        """Add the answer to the tenant's history."""
        sources = self._sources
        answer = tokens_of(sources.context)[max(self._answer_start - _LEAD_IN, 0) :]
        self._tables.history.add(sources.tenant, answer)

    def _indexes(self, woken: int) -> tuple[np.ndarray, ...]:
        views = [text.index(self._material, bool(woken >> n & 1)).view() for n, text in enumerate(self._texts)]
        for view in views:
            view.flags.writeable = False  # as a mapped corpus is
        return tuple(views)


def _traits(text: type[Text], prompt_length: int) -> tuple[int, ...]:
    """Its row of `Sources.traits`."""
    cursor = 0, prompt_length if text.from_start else NO_CURSOR
    return *cursor, text.source, text.followed, text.owned, prompt_length if text is Context else _NEVER
