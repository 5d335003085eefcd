"""Proposes a trained drafter's likeliest tokens, at the nodes that it has been run on. It serves every kind."""

import time
from collections.abc import Sequence

import numpy as np
import torch

from lookup.jit import array_at, kernel
from lookup.limits import MAX_DRAFT_NODES
from lookup.runners.base import Runner
from lookup.runners.drafter import TOP
from lookup.runners.noise import gumbel_noise, position_key
from lookup.runners.sampler import token_salts
from lookup.runners.sampling import GREEDY_BELOW
from lookup.spec_decode.calibration import REST, add_candidate, add_evidence
from lookup.spec_decode.costs import StepCosts
from lookup.spec_decode.draft import NODE_FIELDS, PARENT, TOKEN, Source
from lookup.spec_decode.ngram.index import LENGTH
from lookup.spec_decode.proposer import (
    CostlyProposer,
    PlannedRound,
    Price,
    ProposerState,
    Query,
    SequenceInfo,
    Trees,
    query_at,
)
from lookup.spec_decode.trained.catch_up import SMALL_LAG, CatchUp
from lookup.spec_decode.trained.guesses import GUESSES, MAX_ENTRIES, NO_ENTRY, choose_nodes, find_entry
from lookup.spec_decode.trained.passes import Expansion, passes_for
from lookup.spec_decode.trained.profile import DrafterCosts, measure_drafter
from lookup.spec_decode.trained.state import DrafterState

_PROPOSED, _LOG_SHARE, _SHARE, _BEST, _REST_KNOWN, _REST_LOG_SHARE = range(6)
_PRIORS = (0.0, 2.8, 0.6, 0.3, 0.0, 2.2)
_LEAST_LOG_SHARE = -7.0
_MEAN_GUMBEL = 0.5772
_USUAL_NODES = 2  # of a sequence in a first round: its root, and a token that the last step accepted
_CATCH_UP_TOKENS = 8  # The time that catching up may take in one step is that of decoding so many tokens.


class TrainedProposer(CostlyProposer):
    source = Source.DRAFTER.label
    priors = _PRIORS
    max_candidates = TOP

    def __init__(self, runner: Runner, max_model_len: int) -> None:
        assert runner.drafter
        self._passes = passes_for(runner.drafter)
        self._stamps = np.zeros(runner.capacity, np.int64)
        self._salts = token_salts(runner.vocab_size, torch.device("cpu")).numpy()
        self._with_guesses: list[DrafterState] = []
        self._catch_up_seconds = 0.0  # in this step
        self.set_costs(measure_drafter(runner, self._passes, max_model_len))

    def set_costs(self, costs: DrafterCosts, learns: bool = True) -> None:
        self.costs = costs
        self._catch_up = CatchUp(self._passes, costs.catch_up_seconds, costs.first_round.per_pair, learns)

    @property
    def passes(self) -> int:
        return self._passes.count

    @staticmethod
    def propose(state_address: int, query_address: int) -> None:
        guesses = array_at(state_address, 1, GUESSES)[0]
        query = query_at(query_address)
        length = query.context[LENGTH] + query.depth
        entry = find_entry(guesses, query.tail, length - guesses["root_length"])
        if entry != NO_ENTRY:
            _add_ranking(query, guesses, entry, position=length - 1)

    def open(self, sequence: SequenceInfo) -> ProposerState | None:
        return DrafterState(sequence, self._stamps, self._salts, self._passes.by_depth) if sequence.running else None

    def warm_up(self) -> None:
        nothing = np.zeros(0, np.int64)
        trees = Trees(np.zeros((0, NODE_FIELDS, 0), np.int32), probabilities=np.zeros((0, 0)), sizes=nothing)
        self.plan_round([], trees, nothing, Price(tokens_per_second=1.0, min_probability=1.0, gain_per_exposure=1.0))

    def begin_step(self) -> None:
        self._passes.begin_step()
        self._catch_up_seconds = 0.0
        for state in self._with_guesses:
            state.clear_guesses()
        self._with_guesses = []

    def plan_round(
        self, states: Sequence[ProposerState | None], trees: Trees, max_depths: np.ndarray, price: Price
    ) -> PlannedRound | None:
        is_first = not self._with_guesses
        costs = self.costs.first_round if is_first else self.costs.later_round
        if price.gain_per_exposure <= 0:
            return None
        entries = np.empty((len(states), 1 + MAX_DRAFT_NODES), np.int64)
        chosen = np.empty(entries.shape, bool)
        exposures = np.empty(len(states))
        node_seconds = costs.slowdown * (costs.curve.item(-1) - costs.curve.item(1)) / len(costs.curve)
        choose_nodes(
            np.array([state.address if state else 0 for state in states], np.int64),
            trees,
            np.minimum(max_depths, self._passes.max_depth),
            float(price.min_probability),
            node_seconds * price.tokens_per_second / price.gain_per_exposure,
            self._passes.runs_chains,
            entries,
            chosen,
            exposures,
        )
        candidates = int(np.count_nonzero(exposures))
        least_seconds = costs.seconds(nodes=min(candidates, len(costs.curve) - 1), context=0, pairs=0)
        if not candidates or price.net_gain(exposures.sum(), least_seconds) <= 0:
            return None

        planned = _Round(self, costs)
        runner = self._passes.runner
        room = min(runner.max_nodes, self._passes.free_slots)
        for index in np.argsort(-exposures)[: min(candidates, runner.max_segments)].tolist():
            state = states[index]
            assert isinstance(state, DrafterState)
            if not state.tokens:
                length = state.sequence.length
                usual_seconds = costs.seconds(_USUAL_NODES, context=length, pairs=_USUAL_NODES * length)
                shared_seconds = costs.seconds(1, context=0, pairs=0) - least_seconds / candidates
                saved_tokens = price.net_gain(exposures[index], usual_seconds - shared_seconds)
                if not (is_first and self._is_ready(state, saved_tokens, price)):
                    continue
            rows = np.flatnonzero(chosen[index, : 1 + trees.sizes[index]]).tolist()
            rows = rows[: min(self._passes.max_width, MAX_ENTRIES - len(state.tokens))]
            if rows:
                expansion = _expansion(state, trees.nodes[index], entries[index], rows)
                if planned.size + (size := self._passes.size(expansion)) <= room:
                    planned.add(expansion, size, exposures[index])
        return planned if planned.expansions else None

    def run_round(self, expansions: Sequence[Expansion]) -> None:
        self._with_guesses += [expansion.state for expansion in expansions if expansion.starts_at_root]
        self._passes.run(expansions)

    def _is_ready(self, state: DrafterState, saved_tokens: float, price: Price) -> bool:
        """Whether it can run on the sequence's root. It first catches up, if that is due."""
        catch_up = self._catch_up
        if catch_up.lag(state) <= SMALL_LAG:
            return True
        if catch_up.is_worth_it(state, max(saved_tokens, 0) / price.tokens_per_second):
            seconds_left = _CATCH_UP_TOKENS / price.tokens_per_second - self._catch_up_seconds
            if seconds_left > 0:
                self._catch_up_seconds += catch_up.run(state, seconds_left)
        return catch_up.lag(state) <= SMALL_LAG


class _Round(PlannedRound):
    def __init__(self, proposer: TrainedProposer, costs: StepCosts) -> None:
        self._proposer = proposer
        self._costs = costs
        self._context = 0
        self._pairs = 0
        self.expansions: list[Expansion] = []
        self.size = 0
        self.exposure = 0.0
        self.seconds = 0.0

    def add(self, expansion: Expansion, size: int, exposure: float) -> None:
        length = expansion.state.sequence.length
        self.expansions.append(expansion)
        self.size += size
        self._context += length
        self._pairs += size * length
        self.exposure += float(exposure)
        self.seconds = self._costs.seconds(self.size, self._context, self._pairs)

    def run(self) -> None:
        start = time.perf_counter()
        self._proposer.run_round(self.expansions)
        self._costs.observe(self.size, self._context, self._pairs, time.perf_counter() - start)


def _expansion(state: DrafterState, nodes: np.ndarray, entries: np.ndarray, rows: list[int]) -> Expansion:
    """`rows` are of a tree, as in `choose_nodes`. Their `entries` are set to the numbers that they will get."""
    expansion = Expansion(state, parents=[], tokens=[])
    for entry, row in enumerate(rows, len(state.tokens)):
        entries[row] = entry
        if row:
            expansion.parents.append(int(entries[1 + nodes[PARENT, row - 1]]))
            expansion.tokens.append(int(nodes[TOKEN, row - 1]))
        else:
            expansion.parents.append(NO_ENTRY)
            expansion.tokens.append(int(state.sequence.tokens[state.sequence.length - 1]))
    return expansion


@kernel
def _add_ranking(query: Query, guesses: np.void, entry: int, position: int) -> None:
    """The evidence for a token is its share of the drafter's probability, after the target's own Gumbel noise."""
    tokens = guesses["top_tokens"][entry]
    rest = 1.0
    for rank in range(TOP):
        logprob = guesses["top_logprobs"][entry, rank]
        if not (logprob <= 1e-3 and 0 <= tokens[rank] < query.vocab_size):  # NaN fails this too.
            return
        rest -= np.exp(logprob)
    rest = max(rest, 1e-6) * np.exp(guesses["temperature"] * _MEAN_GUMBEL)
    total = rest
    best = 0.0
    for rank in range(TOP):
        weight = _noisy_weight(query, guesses, entry, rank, position)
        total += weight
        best = max(best, weight)

    candidates = query.candidates
    for rank in range(TOP):
        weight = _noisy_weight(query, guesses, entry, rank, position)
        share = weight / total
        log_share = _log_feature(share)
        if log_share > 0:
            candidate = add_candidate(candidates, tokens[rank], query.source, 4 * share)
            add_evidence(candidates, candidate, _PROPOSED, 1.0)
            add_evidence(candidates, candidate, _LOG_SHARE, log_share)
            add_evidence(candidates, candidate, _SHARE, 2 * share)
            add_evidence(candidates, candidate, _BEST, 1.0 * (weight == best))
    # A drafter that has no idea says nothing, and leaves the node to the others.
    if _log_feature(best / total) > 0:
        add_evidence(candidates, REST, _REST_KNOWN, 1.0)
        add_evidence(candidates, REST, _REST_LOG_SHARE, _log_feature(rest / total))


@kernel
def _noisy_weight(query: Query, guesses: np.void, entry: int, rank: int, position: int) -> float:
    """The target takes the highest `logit + temperature * noise`, and that noise is known beforehand."""
    score = np.float64(guesses["top_logprobs"][entry, rank])
    if guesses["temperature"] >= GREEDY_BELOW:
        salt = array_at(guesses["salts_at"], query.vocab_size, np.int32)[guesses["top_tokens"][entry, rank]]
        key_low, key_high = position_key(guesses["seed"], position)
        score += guesses["temperature"] * gumbel_noise(salt, key_low, key_high)
    return float(np.exp(score))


@kernel
def _log_feature(share: float) -> float:
    """From 0, for a negligible share, to 2."""
    return float(2 * max(1 - np.log(max(share, 1e-30)) / _LEAST_LOG_SHARE, 0.0))
