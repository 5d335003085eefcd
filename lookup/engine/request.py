"""A request, and the state of each of its choices."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from lookup.draft.drafter import Drafter
from lookup.engine.events import Event, FinishReason, Summary, Token
from lookup.engine.kv.states import StateHold
from lookup.engine.kv.windows import WindowHold
from lookup.engine.params import SamplingParams, Speculation
from lookup.text.grammar import Matcher
from lookup.text.stream import TextStream


@dataclass(frozen=True, slots=True)
class Rules:
    """The fields of SamplingParams that depend on the model, settled."""

    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    bias_ids: np.ndarray
    bias_values: np.ndarray
    seed: int
    stop_ids: frozenset[int]
    speculation: Speculation


@dataclass(eq=False)
class Request:
    id: int
    prompt: np.ndarray
    params: SamplingParams
    rules: Rules
    on_event: Callable[[Event], object]
    prediction: np.ndarray | None = None  # as an index
    arrived: float = field(default_factory=time.perf_counter)
    prompt_logprobs: list[Token] = field(default_factory=list)

    @property
    def scoring_prompt(self) -> bool:
        """Whether logprobs of the prompt are still owed. No part of it can be taken from a cache until then."""
        return self.params.prompt_logprobs and len(self.prompt_logprobs) < len(self.prompt) - 1


class SequenceState:
    """One choice of a request: its tokens, and three cursors into them.

    tokens   | prompt            | answer    |
             0         computed ^     held ^ ^ length
    slots    | keys and values are in | reserved |
    """

    def __init__(self, request: Request, choice: int, text: TextStream, matcher: Matcher | None) -> None:
        self.request, self.choice, self.text, self.matcher = request, choice, text, matcher
        self.prompt_length = self.length = len(request.prompt)
        self.computed = self.held = 0
        self.tokens = np.empty(self.length + request.rules.max_tokens, np.int32)
        self.tokens[: self.length] = request.prompt
        self.slots = np.empty_like(self.tokens)
        self.window: WindowHold | None = None  # these two, while it runs on a model that has them
        self.state: StateHold | None = None
        self.drafter: Drafter | None = None  # under `auto`, from the first token on
        self.key = -1  # for the runner; new at each admission
        digest = hashlib.blake2b(f"{request.rules.seed} {choice}".encode(), digest_size=8).digest()
        self.randomness = int.from_bytes(digest, "little")

        self.finish_reason: FinishReason | None = None
        self.cached_tokens = self.decode_steps = self.spec_steps = self.draft_tokens = self.accepted_tokens = 0
        self.predicted_tokens = self.accepted_prediction_tokens = 0
        self.admitted_at: float | None = None
        self.first_token_at: float | None = None

    @property
    def generated(self) -> int:
        return self.length - self.prompt_length

    @property
    def remaining(self) -> int:
        return self.request.rules.max_tokens - self.generated

    @property
    def pending(self) -> int:
        """Known tokens that are not yet computed."""
        return self.length - self.computed

    @property
    def decoding(self) -> bool:
        return self.pending == 1 and self.generated > 0

    def append(self, token: int) -> str:
        """Add one token, note whether it ends the answer, and return the text that it releases."""
        self.tokens[self.length] = token
        self.length += 1
        text = ""
        if token in self.request.rules.stop_ids or (self.matcher and token in self.matcher.end_ids):
            self.finish_reason = "stop"
        else:
            if self.matcher:
                self.matcher.advance(token)
            text = self.text.push(token, may_stop=self.generated >= self.request.params.min_tokens)
            if self.remaining == 0:
                self.finish_reason = "length"
        if self.finish_reason:
            text += self.text.flush()
        if self.text.stopped:
            self.finish_reason = "stop"
        return text

    def summary(self) -> Summary:
        now = time.perf_counter()
        admitted, first_token = self.admitted_at or now, self.first_token_at or now
        return Summary(
            prompt_tokens=self.prompt_length,
            cached_tokens=self.cached_tokens,
            completion_tokens=self.generated,
            decode_steps=self.decode_steps,
            spec_steps=self.spec_steps,
            draft_tokens=self.draft_tokens,
            accepted_tokens=self.accepted_tokens,
            accepted_prediction_tokens=self.accepted_prediction_tokens,
            rejected_prediction_tokens=self.predicted_tokens - self.accepted_prediction_tokens,
            queue_seconds=admitted - self.request.arrived,
            prefill_seconds=first_token - admitted,
            decode_seconds=now - first_token,
            stop_string=self.text.stop_string,
        )
