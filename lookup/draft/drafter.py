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
from lookup.draft.index import CAPACITY, LENGTH, index_of, new_index, tokens_of
from lookup.draft.matches import NO_CURSOR
from lookup.draft.tree import Draft

RECYCLED_ROWS = 2**18  # 20 MiB
NO_TOKENS = np.empty(0, np.int32)
_SPARE_TOKENS = 512
_LEAD_IN = 3  # prompt tokens that an answer keeps in the history: the end of the template's cue to answer


def tenant_id(salt: str) -> int:
    """History files store this, so it must never change."""
    digest = hashlib.blake2b(salt.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


class DraftTables:
    """What outlives a request. Its size is fixed, however many tenants there are. One thread uses it.

    Without a `history`, no request drafts from another's text, and so recycled logits stay with their request too.
    """

    def __init__(self, vocab_size: int, history: History | None, corpus: np.ndarray | None = None) -> None:
        self.vocab_size, self.shares_text = vocab_size, history is not None
        self.history = history or History(capacity=0)
        self.corpus = new_index(0) if corpus is None else corpus
        self.corpus.flags.writeable = False  # as a mapped file is, so that one compiled version serves both
        self.base = recycled.new_table(vocab_size)
        self.recycled = recycled.new_table(RECYCLED_ROWS)
        self.secret = secrets.randbits(63)  # so that no tenant can aim at another's rows
        # Sampling makes every guess less likely, so it has a calibration of its own. They hold no tokens.
        self.weights = {False: prior_weights(), True: prior_weights()}
        self.workspace = new_workspace()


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
        self._sources = Sources(
            context=index_of(prompt, _SPARE_TOKENS),
            prediction=new_index(0) if prediction is None else prediction,
            history=tables.history.index,
            corpus=tables.corpus,
            owners=tables.history.owners,
            base=tables.base,
            recycled=tables.recycled,
            weights=tables.weights[temperature > 0],
            miss_bias=new_miss_bias(temperature),
            cursors=np.array([[0, NO_CURSOR], [0, len(prompt)]], np.int64),
            tenant=tenant,
            recycling_key=tenant ^ tables.secret if tables.shares_text else secrets.randbits(63),
            answer_start=len(prompt),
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
            known = tokens_of(self._sources.context)
            context = index_of(known, len(known) + len(drawn))
            self._sources, self._room = self._sources._replace(context=context), context[CAPACITY] - context[LENGTH]
        self._room -= len(drawn)
        learn(self._sources, self._work, np.ascontiguousarray(drawn, np.int32))

    def recycle(self, known: np.ndarray, draft: Draft, top_tokens: np.ndarray, top_logprobs: np.ndarray) -> None:
        """Keep the likeliest tokens after `known`, and after each node of the draft under it.

        Call it after `accept`, or the calibration would learn from rows that already hold the answer.
        """
        table, key = self._sources.recycled, self._sources.recycling_key
        recycled.record(table, key, known, draft.tokens, draft.parents, top_tokens, top_logprobs)

    def finish(self) -> None:
        """Add the answer to the tenant's history."""
        sources = self._sources
        answer = tokens_of(sources.context)[max(sources.answer_start - _LEAD_IN, 0) :]
        self._tables.history.add(sources.tenant, answer)
