"""What the engine tells its callers."""

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Token:
    id: int
    text: str = ""  # what this token released: part of a character, or of a possible stop string, is held back
    source: str | None = None  # what drafted it, if anything did
    logprob: float | None = None  # the model's own, before penalties and temperature
    top_logprobs: tuple[tuple[int, float], ...] = ()  # (id, logprob), likeliest first


@dataclass(frozen=True, slots=True, kw_only=True)
class Summary:
    """The figures of one finished choice."""

    prompt_tokens: int
    cached_tokens: int  # prompt tokens that were not computed for this choice
    completion_tokens: int
    decode_steps: int  # steps after the one that gave the first token
    spec_steps: int  # those among them with a draft
    draft_tokens: int
    accepted_tokens: int
    accepted_prediction_tokens: int  # of the drafts that came from `prediction`
    rejected_prediction_tokens: int
    queue_seconds: float
    prefill_seconds: float
    decode_seconds: float
    stop_string: str | None = None  # the one of the request's that ended the answer
    context_full: bool = False  # whether the context cut the answer short of its `max_tokens`
    accepted_drafter_tokens: int = 0  # of `accepted_tokens`, those credited to the trained drafter


@dataclass(frozen=True, slots=True, kw_only=True)
class Output:
    """One choice's new tokens from one step. Its last Output has a `finish_reason` and a `summary`."""

    choice: int
    tokens: tuple[Token, ...]
    finish_reason: FinishReason | None = None
    summary: Summary | None = None
    prompt_logprobs: tuple[Token, ...] = ()  # on a choice's first Output, if asked for: each prompt token but the first

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)


@dataclass(frozen=True, slots=True, kw_only=True)
class Failure:
    """The request, with all its choices, has ended without an answer. No event follows."""

    message: str
    param: str | None = None  # the request's field at fault, where the fault is not the engine's


Event = Output | Failure


@dataclass(frozen=True, slots=True, kw_only=True)
class StepReport:
    """What one step did, over all its requests."""

    seconds: Mapping[str, float]  # by phase: schedule, draft, forward, verify, commit. They add up to the step.
    prompt_tokens: int  # of the requests that got their first token
    generated_tokens: int
    decode_steps: int  # one for each choice that was decoding
    drafts: int
    drafted: Mapping[str, int]  # nodes by source
    accepted: Mapping[str, int]
    accepted_lengths: tuple[int, ...]  # for each draft
    preemptions: int
    prefix_queries: int  # prompt tokens looked up in the prefix cache
    prefix_hits: int
    device_seconds: float = 0.0  # for which the device worked on it
    drafter_seconds: float = 0.0  # the part of the draft phase that the trained drafter took
    drafter_passes: int = 0
    images: int = 0  # of the requests that got their first token
    image_seconds: tuple[float, ...] = ()  # for each image that was encoded since the last report


@dataclass(frozen=True, slots=True, kw_only=True)
class Status:
    model: str
    device: str
    runner: str
    dtype: str  # of the weights, or their quantization
    speculation: str  # the default mode
    has_chat_template: bool
    max_model_len: int
    kv_slots: int  # the pool's capacity, in tokens
    kv_bytes: int
    alive: bool
    running: int  # choices
    waiting: int
    kv_slots_used: int  # by running choices; the prefix cache is not counted
    device_memory_bytes: int  # on a CPU, the process's resident memory
    base_table_filled: float  # of the bigram table, 0 to 1. The engine computes the rest when idle.
    window_slots: int = 0  # for the layers with a sliding window, if the model has any
    window_slots_used: int = 0
    states: int = 0  # for the recurrent layers, if it has any
    states_used: int = 0
    state_snapshots: int = 0  # states that are only in the prefix cache
    drafter: str | None = None  # the name of the trained drafter that is loaded
    drafter_kind: str | None = None
    sees_images: bool = False
    adapters: tuple[str, ...] = ()


@dataclass(slots=True)
class StepStats:
    """A StepReport while its step is still under way."""

    seconds: dict[str, float] = field(default_factory=dict)
    prompt_tokens: int = 0
    generated_tokens: int = 0
    decode_steps: int = 0
    drafted: Counter[str] = field(default_factory=Counter)
    accepted: Counter[str] = field(default_factory=Counter)
    accepted_lengths: list[int] = field(default_factory=list)
    preemptions: int = 0
    prefix_queries: int = 0
    prefix_hits: int = 0
    device_seconds: float = 0.0
    drafter_seconds: float = 0.0
    drafter_passes: int = 0
    images: int = 0
    image_seconds: tuple[float, ...] = ()
    mark: float = field(default_factory=time.perf_counter)  # the end of the last lap

    def lap(self, phase: str) -> None:
        """Charge the time since the last lap to `phase`."""
        now = time.perf_counter()
        self.seconds[phase] = self.seconds.get(phase, 0.0) + now - self.mark
        self.mark = now

    def report(self) -> StepReport:
        return StepReport(
            seconds=self.seconds,
            prompt_tokens=self.prompt_tokens,
            generated_tokens=self.generated_tokens,
            decode_steps=self.decode_steps,
            drafts=len(self.accepted_lengths),
            drafted=self.drafted,
            accepted=self.accepted,
            accepted_lengths=tuple(self.accepted_lengths),
            preemptions=self.preemptions,
            prefix_queries=self.prefix_queries,
            prefix_hits=self.prefix_hits,
            device_seconds=self.device_seconds,
            drafter_seconds=self.drafter_seconds,
            drafter_passes=self.drafter_passes,
            images=self.images,
            image_seconds=self.image_seconds,
        )
