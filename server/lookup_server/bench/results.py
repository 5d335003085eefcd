"""What a run has measured."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class Part(StrEnum):
    """Figures of different parts are never mixed."""

    FIRST_TURNS = "first_turns"
    LATER_TURNS = "later_turns"
    WARM = "warm"
    CONCURRENCY = "concurrency"
    CONTEXT = "context"
    CONTEXT_WARM = "context_warm"
    AGENT = "agent"


@dataclass(frozen=True)
class Sample:
    """One entrant's answer to one prompt, or its answers to several at once. Counts are sums over those."""

    part: Part
    group: str  # a bucket, a number of requests at once, or a context length
    prompt: str  # the same for each entrant that was asked, and distinct within the group
    entrant: str
    digest: str  # of the messages. Answers are compared only where it is the same.
    texts: list[str]
    tokens: int
    counted_by: str
    reached_limit: bool
    first_token_seconds: float  # the mean
    total_seconds: float  # from the first request to the last answer's end
    decode_tokens: int  # after each answer's first chunk
    decode_seconds: float
    prompt_tokens: int | None  # These five are None where the server does not say.
    cached_tokens: int | None
    decode_steps: int | None
    draft_tokens: int | None
    accepted_tokens: int | None
    looping_answers: int = 0
    reused_prefill: bool = False  # It got the prompt's KV from another entrant, so only its decoding is comparable.

    @property
    def loops(self) -> bool:
        """A wave lasts as long as its slowest answer, so a stray loop in a large one gains it little.

        An agent's conversation is timed whole, so none of its turns can be left out.
        """
        return self.part is not Part.AGENT and 4 * self.looping_answers > len(self.texts)

    @property
    def key(self) -> tuple[Part, str, str]:
        """What the entrants' samples of one prompt share."""
        return self.part, self.group, self.prompt


@dataclass
class Results:
    entrants: list[dict[str, Any]]  # The others are compared with the first.
    settings: dict[str, Any] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    complete: bool = False

    @property
    def names(self) -> list[str]:
        return [entrant["name"] for entrant in self.entrants]

    @property
    def left_out(self) -> set[tuple[Part, str, str]]:
        """The keys of the prompts on which any entrant looped. They count for none, so comparisons stay paired."""
        return {each.key for each in self.samples if each.loops}
