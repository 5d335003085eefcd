"""Joins the proposers, the calibration and the tree. `Speculator` outlives requests, and `DraftState` is one's part."""

import functools
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numba
import numpy as np

from lookup.jit import callback
from lookup.limits import MAX_DRAFT_NODES
from lookup.spec_decode.calibration import SHARED_PRIORS, candidate_memory, new_rest_bias
from lookup.spec_decode.costs import StepCosts
from lookup.spec_decode.draft import NODE_FIELDS, Draft, Source
from lookup.spec_decode.frontier import MAX_SOURCES
from lookup.spec_decode.ngram.index import CAPACITY, LENGTH, index_of, with_room
from lookup.spec_decode.proposer import (
    QUERY,
    RECENT,
    REPORT,
    CostlyProposer,
    Hook,
    Proposer,
    RunningSequence,
    SequenceInfo,
    Trees,
)
from lookup.spec_decode.tree import (
    DRAFT_STATE,
    PROPOSER,
    SCRATCH_WORDS,
    TREE_BUILDER,
    TreeLimits,
    build_trees,
    draft_step,
    observe_tokens,
    report_step,
)

_SPARE_TOKENS = 512  # that a context's index has room for
_MAX_STOP_IDS = 16  # that the tree leaves out. Any others only waste a node.
# The rows of the calibration's weights. Each has another after it for sampled answers, whose guesses are less likely.
_WITHOUT_COSTLY = 0
_WITH_COSTLY = 2
_ONLY_COSTLY = 4
_CALIBRATIONS = 6
_BESIDE_COSTLY = 0.5  # what the other evidence is first taken to be worth there

Kind = TypeVar("Kind", bound=Proposer)


def tenant_id(salt: str, adapter_digest: bytes = b"") -> int:
    """History files store this, so it must never change. An adapter keys the hash, so no salt can stand in for one."""
    digest = hashlib.blake2b(salt.encode(errors="surrogatepass"), digest_size=8, key=adapter_digest).digest()
    return int.from_bytes(digest, "little", signed=True)


@functools.cache
def _compiled(hook: Hook) -> Any:
    return callback(hook, numba.void(numba.int64, numba.int64))


class Speculator:
    """Its memory is fixed, however many tenants there are, and the calibration holds no tokens. One thread uses it."""

    def __init__(self, vocab_size: int, proposers: Iterable[Proposer]) -> None:
        self.vocab_size = vocab_size
        self.set_proposers(proposers)
        self._reserve(1)

    def set_proposers(self, proposers: Iterable[Proposer]) -> None:
        """They are asked in this order. No sequence may be open, and the calibration starts again."""
        self.proposers = list(proposers)
        labels = [source.label for source in Source] + [proposer.source for proposer in self.proposers]
        self.source_labels = list(dict.fromkeys(labels))  # by a source's number
        assert len(self.source_labels) <= MAX_SOURCES

        priors = list(SHARED_PRIORS)
        discounts = [_BESIDE_COSTLY] * len(priors)
        table = np.zeros(len(self.proposers), PROPOSER)
        for row, proposer in zip(table, self.proposers, strict=True):
            row["propose_at"] = _compiled(proposer.propose).address
            row["prefetch_at"] = _compiled(proposer.prefetch).address if proposer.prefetch else 0
            row["learn_at"] = _compiled(proposer.learn).address if proposer.learn else 0
            row["first_feature"] = len(priors)
            row["source"] = self.source_labels.index(proposer.source)
            row["costly"] = costly = isinstance(proposer, CostlyProposer)
            priors += proposer.priors
            discounts += [1.0 if costly else _BESIDE_COSTLY] * len(proposer.priors)

        max_candidates = 1 + sum(proposer.max_candidates for proposer in self.proposers)
        self._candidates = candidate_memory(max_candidates)
        query = np.zeros(1, QUERY)
        query["candidates_at"] = self._candidates.ctypes.data
        query["vocab_size"] = self.vocab_size
        self.weights = np.array([priors] * _CALIBRATIONS, np.float32)
        self.weights[_WITH_COSTLY:] *= discounts
        self._learners = [proposer for proposer in self.proposers if proposer.learn]

        report = np.zeros(1, REPORT)
        builder = np.zeros(1, TREE_BUILDER)
        builder["proposers_at"] = table.ctypes.data
        builder["proposer_count"] = len(table)
        builder["weights_at"] = self.weights.ctypes.data
        builder["feature_count"] = len(priors)
        builder["query_at"] = query.ctypes.data
        builder["report_at"] = report.ctypes.data
        self._builder_at: int = builder.ctypes.data
        self._kept_alive = (builder, table, query, report)

    def _reserve(self, sequences: int) -> None:
        self._max_sequences = sequences
        self._scratch = np.empty(sequences * SCRATCH_WORDS, np.int64)
        self._scratch_at: int = self._scratch.ctypes.data

    def proposer(self, kind: type[Kind]) -> Kind:
        return next(proposer for proposer in self.proposers if isinstance(proposer, kind))

    def warm_up(self) -> None:
        """Compile or load everything that a request will call."""
        for proposer in self.proposers:
            proposer.warm_up()
        no_sequences = np.zeros(0, np.int64)
        self.build_trees(no_sequences, no_sequences, TreeLimits(max_nodes=1, min_probability=1.0, branches=True))
        self.observe(no_sequences, no_sequences, np.zeros(0, np.int32))
        no_drafts = np.zeros((0, NODE_FIELDS, MAX_DRAFT_NODES), np.int32)
        costs = StepCosts(np.ones(2), learns=False)
        self.draft(costs, 1, 0, 0, 0, True, no_sequences, no_sequences, no_sequences, no_drafts, no_sequences)
        no_rows = np.zeros((0, RECENT), np.int32)
        self.learn(no_sequences, no_rows, no_sequences, no_sequences, no_drafts, no_rows, no_rows.astype(np.float32))
        index_of(np.zeros(1, np.int32))

    def draft(
        self,
        costs: StepCosts,
        nodes: int,
        context: int,
        pairs: int,
        room: int,
        branches: bool,
        states: np.ndarray,
        max_depths: np.ndarray,
        contexts: np.ndarray,
        drafts: np.ndarray,
        draft_sizes: np.ndarray,
    ) -> float:
        """Fill `drafts` and `draft_sizes` as `build_trees` and a `Budget` would. Returns its `min_probability`."""
        if len(states) > self._max_sequences:
            self._reserve(len(states))
        return draft_step(
            self._builder_at,
            self._scratch_at,
            costs.curve,
            costs.per_context * context + costs.per_pair * pairs,
            costs.per_pair,
            nodes,
            room,
            branches,
            states,
            max_depths,
            contexts,
            drafts,
            draft_sizes,
        )

    def build_trees(self, states: np.ndarray, max_depths: np.ndarray, limits: TreeLimits) -> Trees:
        """`states` has each sequence's `DraftState.address`, or 0."""
        trees = Trees(
            nodes=np.empty((len(states), NODE_FIELDS, MAX_DRAFT_NODES), np.int32),
            probabilities=np.empty((len(states), MAX_DRAFT_NODES)),
            sizes=np.empty(len(states), np.int64),
        )
        build_trees(self._builder_at, states, max_depths, limits, trees)
        return trees

    def observe(self, states: np.ndarray, counts: np.ndarray, tokens: np.ndarray) -> list[int]:
        """Each sequence has sampled the next `counts` of `tokens`. Returns the indexes of those to `refresh`."""
        if len(states) > self._max_sequences:
            self._reserve(len(states))
        count = observe_tokens(self._builder_at, states, counts, tokens, self._scratch_at)
        return list(self._scratch[:count].tolist()) if count else []

    def top_tokens_wanted(self, min_probability: float) -> int:
        wanted = 0
        for proposer in self._learners:
            wanted = max(wanted, proposer.top_tokens_wanted(min_probability))
        return wanted

    def learn(
        self,
        states: np.ndarray,
        recent: np.ndarray,
        root_rows: np.ndarray,
        draft_sizes: np.ndarray,
        drafts: np.ndarray,
        top_tokens: np.ndarray,
        top_logprobs: np.ndarray,
    ) -> None:
        """Pass on a `Report` for each sequence. Its rows of the last two arrays start at its entry of `root_rows`.

        Call it after `observe`, or the calibration would learn from proposers that already know the answer.
        """
        report_step(self._builder_at, states, recent, root_rows, draft_sizes, drafts, top_tokens, top_logprobs)


@dataclass(frozen=True, slots=True)
class Proposal:
    """One sequence's tree, with its likeliest node first."""

    nodes: np.ndarray  # [field, node]
    probabilities: np.ndarray

    def first(self, count: int) -> Draft:
        return Draft.from_fields(self.nodes[:, :count])


class DraftState:
    """What the speculator keeps of one sequence while it runs. `tokens` are its prompt and its answer so far.

    `costly` limits it to the costly proposer, or to the others. Neither stop tokens nor placeholders are drafted.

    The engine passes a whole batch's addresses to the speculator. The last three methods do that for one.
    """

    def __init__(
        self,
        speculator: Speculator,
        tokens: np.ndarray,
        *,
        prompt_length: int | None = None,
        salt: str = "",
        adapter_digest: bytes = b"",
        private: bool = False,
        prediction: np.ndarray | None = None,
        outline: np.ndarray | None = None,
        forced_tokens: Callable[[int], list[int]] | None = None,
        stop_ids: Iterable[int] = (),
        placeholder_ids: Iterable[int] = (),
        temperature: float = 0.0,
        running: RunningSequence | None = None,
        costly: bool | None = None,
    ) -> None:
        self._speculator = speculator
        self.only_costly = costly is True
        self._sequence = SequenceInfo(
            context=index_of(tokens, _SPARE_TOKENS),
            prompt_length=len(tokens) if prompt_length is None else prompt_length,
            tenant=tenant_id(salt, adapter_digest),
            private=private,
            prediction=prediction,
            outline=outline,
            forced_tokens=forced_tokens,
            running=running,
        )
        self.proposer_states = [
            proposer.open(self._sequence) if costly in (None, isinstance(proposer, CostlyProposer)) else None
            for proposer in speculator.proposers
        ]
        self._open_states = [state for state in self.proposer_states if state]
        self.refreshed_every_step = [state for state in self._open_states if state.changes_every_step]

        # Compiled code reads these arrays through the record, so they must live as long as it does.
        self._state_addresses = np.array([state.address if state else 0 for state in self.proposer_states], np.int64)
        self._rest_biases = np.stack([new_rest_bias(temperature)] * 2)
        self._stop_ids = np.array([*placeholder_ids, *sorted(stop_ids)[:_MAX_STOP_IDS]], np.int32)
        self._record = np.zeros(1, DRAFT_STATE)
        self._record["context_at"] = self._sequence.context.ctypes.data
        self._record["proposer_states_at"] = self._state_addresses.ctypes.data
        self._record["rest_biases_at"] = self._rest_biases.ctypes.data
        self._record["stop_ids_at"] = self._stop_ids.ctypes.data
        self._record["stop_count"] = len(self._stop_ids)
        sampled = 1 if temperature > 0 else 0
        self._record["calibrations"] = _WITHOUT_COSTLY + sampled, (_ONLY_COSTLY if costly else _WITH_COSTLY) + sampled
        self.address: int = self._record.ctypes.data
        self._as_batch = _one(self.address)

    def refresh(self) -> None:
        """The context's index is nearly full, or a proposer has asked for this."""
        context = self._sequence.context
        if context[CAPACITY] - context[LENGTH] <= MAX_DRAFT_NODES:
            self._sequence.context = with_room(context, _SPARE_TOKENS)
            self._record["context_at"] = self._sequence.context.ctypes.data
        for state in self._open_states:
            if not state.changes_every_step:
                state.refresh()

    def finish(self) -> None:
        for state in self._open_states:
            state.finish()

    def propose(self, max_nodes: int, max_depth: int, min_probability: float, branches: bool = True) -> Proposal:
        for state in self.refreshed_every_step:
            state.refresh()
        limits = TreeLimits(max_nodes=max_nodes, min_probability=float(min_probability), branches=branches)
        trees = self._speculator.build_trees(self._as_batch, _one(max_depth), limits)
        size = trees.sizes[0]
        return Proposal(trees.nodes[0, :, :size], trees.probabilities[0, :size])

    def accept(self, tokens: np.ndarray) -> None:
        """The answer goes on with these tokens."""
        most = 1 + MAX_DRAFT_NODES  # that a step can add, and so that the context has room for
        for start in range(0, len(tokens), most):
            part = np.array(tokens[start : start + most], np.int32)
            if self._speculator.observe(self._as_batch, _one(len(part)), part):
                self.refresh()

    def report(self, known: np.ndarray, draft: Draft, top_tokens: np.ndarray, top_logprobs: np.ndarray) -> None:
        """Pass on the model's likeliest tokens after `known`, and after each node of the draft under it."""
        recent = np.full((1, RECENT), -1, np.int32)
        recent[0, : len(known)] = known[::-1][:RECENT]
        self._speculator.learn(
            states=self._as_batch,
            recent=recent,
            root_rows=_one(0),
            draft_sizes=_one(len(draft)),
            drafts=np.array([[draft.tokens, draft.parents, draft.depths, draft.sources]], np.int32),
            top_tokens=np.array(top_tokens, np.int32, order="C"),
            top_logprobs=np.array(top_logprobs, np.float32, order="C"),
        )


def _one(number: int) -> np.ndarray:
    return np.array([number], np.int64)
