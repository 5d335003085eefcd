"""The interface of a source of draft tokens. Calibration, the tree and the budget know nothing else of one.

The tree asks for candidates at every node, so that part of a proposer is compiled, and is called by its address.
So is the part that learns from every step. The rest is Python.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from lookup.jit import array_at, kernel
from lookup.spec_decode.calibration import Candidates, candidates_at
from lookup.spec_decode.draft import NODE_FIELDS
from lookup.spec_decode.simd import SUFFIX, inlined

TAIL = SUFFIX  # how many of the latest tokens a query has
RECENT = 3  # how many of each sequence's last known tokens a report has
ANY_LENGTH = 2**40  # for `array_at`, where the array is an n-gram index, which holds its own length

# A function of two addresses: `ProposerState.address`, and a query's or a report's. It is compiled with numba.
Hook = Callable[[int, int], None]

QUERY = np.dtype(
    [
        ("tail_at", "i8"),
        ("context_at", "i8"),
        ("candidates_at", "i8"),
        ("depth", "i8"),
        ("sampled", "i8"),
        ("source", "i8"),
        ("vocab_size", "i8"),
        ("needs_refresh", "i8"),
    ]
)


class Query(NamedTuple):
    """Asks which token comes after a node of a draft, or after the known tokens."""

    tail: np.ndarray  # [TAIL]: the latest tokens on the node's path, newest first, and then NO_TOKEN
    context: np.ndarray  # the n-gram index of the sequence's known tokens
    depth: int  # how many of the tail's tokens are guesses
    sampled: int  # -1 in a draft. After a step, each new token is asked for once more, with the answer here.
    source: int  # the number of the proposer's `source`
    vocab_size: int
    candidates: Candidates


@inlined
def query_at(address: int) -> Query:
    record = array_at(address, 1, QUERY)[0]
    return Query(
        tail=array_at(record["tail_at"], TAIL, np.int32),
        context=array_at(record["context_at"], ANY_LENGTH, np.int32),
        depth=record["depth"],
        sampled=record["sampled"],
        source=record["source"],
        vocab_size=record["vocab_size"],
        candidates=candidates_at(record["candidates_at"]),
    )


@kernel
def request_refresh(query_address: int) -> None:
    """Have `ProposerState.refresh` called before the next draft. It counts only where `Query.sampled` is a token."""
    array_at(query_address, 1, QUERY)[0]["needs_refresh"] = 1


class RunningSequence(Protocol):
    """The engine's own record of a sequence, which changes from step to step. Proposers only read it."""

    tokens: np.ndarray
    slots: np.ndarray  # of the target's KV cache, by position
    window: Any  # its WindowCacheManager, or None
    key: int  # `Segment.key`
    length: int
    prompt_length: int
    max_length: int
    decode_steps: int
    seed: int
    temperature: float

    def cache_keys(self, start: int, stop: int) -> np.ndarray:
        """These tokens, with a hash of its picture in place of each placeholder."""

    def rope_positions(self, positions: list[int]) -> np.ndarray | None:
        """[3, position]: what the target rotates by at these positions. None if no picture changes that."""


@dataclass(slots=True, kw_only=True)
class SequenceInfo:
    """What a proposer may know of a sequence."""

    context: np.ndarray  # an n-gram index of its tokens. Before a `refresh`, it may move to a larger array.
    prompt_length: int
    tenant: int
    private: bool  # whether it must leave nothing that a later request could draft from
    prediction: np.ndarray | None = None  # an n-gram index
    outline: np.ndarray | None = None  # an n-gram index
    forced_tokens: Callable[[int], list[int]] | None = None  # gives up to so many tokens that its grammar forces next
    running: RunningSequence | None = None  # None in a replay, which has no model


class ProposerState:
    """One proposer's part of one running sequence."""

    address: int  # what the proposer's hooks are passed. The state keeps that memory alive.
    changes_every_step = False  # whether `refresh` is called before every draft

    def refresh(self) -> None:
        """Do what compiled code can't."""

    def finish(self) -> None:
        """The answer is complete."""


REPORT = np.dtype(
    [
        ("recent_at", "i8"),
        ("draft_at", "i8"),
        ("draft_width", "i8"),
        ("draft_size", "i8"),
        ("top_tokens_at", "i8"),
        ("top_logprobs_at", "i8"),
        ("ranks", "i8"),
    ]
)


class Report(NamedTuple):
    """The model's likeliest tokens at a sequence's root, and in the rows after that, at each node of its draft."""

    recent: np.ndarray  # [RECENT]: the root's token and those before it, newest first, and then -1
    draft: np.ndarray  # [field, node], with room for more nodes than it has
    top_tokens: np.ndarray  # [1 + node, rank]
    top_logprobs: np.ndarray


@inlined
def report_at(address: int) -> Report:
    record = array_at(address, 1, REPORT)[0]
    shape = (1 + record["draft_size"], record["ranks"])
    return Report(
        recent=array_at(record["recent_at"], RECENT, np.int32),
        draft=array_at(record["draft_at"], (NODE_FIELDS, record["draft_width"]), np.int32),
        top_tokens=array_at(record["top_tokens_at"], shape, np.int32),
        top_logprobs=array_at(record["top_logprobs_at"], shape, np.float32),
    )


class Proposer(ABC):
    """One instance serves all of an engine's sequences, on the engine's thread."""

    source: str  # the label that its accepted tokens are credited to
    priors: Sequence[float]  # the first weight of each of its features. Calibration goes on from these.
    max_candidates: int  # how often `propose` may call `add_candidate`

    @staticmethod
    @abstractmethod
    def propose(state_address: int, query_address: int) -> None:
        """A hook, which adds candidates and the evidence for them. It also sees each token that is sampled."""

    # A hook that starts to load what `propose` will read. All proposers' run first, so that their waits overlap.
    prefetch: Hook | None = None

    @abstractmethod
    def open(self, sequence: SequenceInfo) -> ProposerState | None:
        """A sequence is about to decode, for the first time or after a preemption. None passes it over."""

    def warm_up(self) -> None:  # noqa: B027
        """Compile whatever else a request will call, and touch the memory that it will write."""

    def top_tokens_wanted(self, min_probability: float) -> int:
        """How many of the model's likeliest tokens it wants of each node, in a step whose nodes must be so likely."""
        return 0

    # A hook that takes in a `Report` of those tokens. A device may already be running the next step.
    learn: Hook | None = None


class Trees(NamedTuple):
    """A tree for each sequence, with its likeliest node first."""

    nodes: np.ndarray  # [sequence, field, node]
    probabilities: np.ndarray  # [sequence, node]: that the node's whole path is accepted
    sizes: np.ndarray  # [sequence]


class Price(NamedTuple):
    """What a round must earn in this step."""

    tokens_per_second: float  # of the step as it stands
    min_probability: float  # at which a draft node just pays
    gain_per_exposure: float  # in tokens. `rounds.py` explains it.

    def net_gain(self, exposure: float, seconds: float) -> float:
        return self.gain_per_exposure * exposure - self.tokens_per_second * seconds


class PlannedRound(Protocol):
    exposure: float
    seconds: float

    def run(self) -> None: ...


class CostlyProposer(Proposer):
    """It has candidates only at the nodes that it has run on, in rounds that take time. An engine has at most one.

    Where it has spoken, the others' evidence counts for less, so those nodes have a calibration of their own.
    """

    @property
    @abstractmethod
    def passes(self) -> int:
        """The forward passes that it has run in this step."""

    @abstractmethod
    def begin_step(self) -> None: ...

    @abstractmethod
    def plan_round(
        self, states: Sequence[ProposerState | None], trees: Trees, max_depths: np.ndarray, price: Price
    ) -> PlannedRound | None:
        """The best round that it could run on these trees."""
