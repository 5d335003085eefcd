"""A request: what all its choices have in common."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from lookup.engine.adapters import BASE_MODEL, Adapter
from lookup.engine.events import Event, Token
from lookup.engine.params import SamplingParams, Speculation
from lookup.engine.request_images import RequestImages
from lookup.engine.suppression import Suppression
from lookup.text.matcher import Matcher
from lookup.text.stream import TextStream

Pooling = Literal["last", "mean"]


@dataclass(eq=False, slots=True)
class Pooled:
    """The vector of a request that pools its prompt."""

    method: Pooling
    total: np.ndarray = field(default_factory=lambda: np.zeros(0))  # float64: the sum of the hidden states so far


@dataclass(frozen=True, slots=True)
class Penalties:
    repetition: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0
    window: int = 0  # If not 0, all three count only so many last tokens, the prompt's included.

    @property
    def active(self) -> bool:
        return self.repetition != 1 or self.frequency != 0 or self.presence != 0


@dataclass(frozen=True, slots=True)
class ResolvedParams:
    """The fields of SamplingParams that depend on the model, with the model's defaults applied."""

    max_tokens: int
    limited_by_context: bool  # whether `max_tokens` would be higher in a longer context
    min_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    penalties: Penalties
    bias_ids: np.ndarray
    bias_values: np.ndarray
    suppression: Suppression | None  # the model's, and so the same for every request
    seed: int
    stop_ids: frozenset[int]
    stop_strings: tuple[str, ...]
    speculation: Speculation


@dataclass(eq=False)
class Request:
    """Its choices copy nothing of it until they run."""

    id: int  # rises with arrival
    group: int  # Requests of one group, such as the prompts of a batch, count as one for fair scheduling.
    prompt: np.ndarray
    params: SamplingParams
    resolved: ResolvedParams
    on_event: Callable[[Event], object]
    new_text: Callable[[], TextStream]
    matcher: Matcher | None = None  # at the grammar's start
    prediction: np.ndarray | None = None  # as an n-gram index
    outline: np.ndarray | None = None  # likewise
    adapter: Adapter = BASE_MODEL
    images: RequestImages | None = None
    pooled: Pooled | None = None
    arrived: float = field(default_factory=time.perf_counter)
    prompt_logprobs: list[Token] = field(default_factory=list)

    @property
    def namespace(self) -> tuple[str, int]:
        """Only requests with the same one share a prefix."""
        return self.params.cache_salt, self.adapter.number

    @property
    def scoring_prompt(self) -> bool:
        """Whether some prompt logprobs are still missing. Their tokens can't be taken from the prefix cache."""
        return self.params.prompt_logprobs and len(self.prompt_logprobs) < len(self.prompt) - 1
