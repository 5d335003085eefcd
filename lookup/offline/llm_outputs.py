"""What `LLM` returns. The names are vLLM's."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Protocol

from lookup.engine.events import FinishReason, Summary, Token


class ModelClass(Protocol):
    """A Pydantic class."""

    def model_json_schema(self) -> dict[str, Any]: ...

    def model_validate_json(self, json_data: str, /) -> Any: ...


Schema = Mapping[str, Any] | ModelClass


@dataclass(frozen=True, kw_only=True)
class CompletionOutput:
    """One choice. In a chat, `text` has neither the reasoning nor the tool calls."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | Literal["tool_calls"]
    summary: Summary = field(repr=False)
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's form
    logprobs: list[Token] | None = None
    schema: Schema | None = field(default=None, repr=False)

    @property
    def stop_reason(self) -> str | None:
        return self.summary.stop_string

    @property
    def cumulative_logprob(self) -> float | None:
        return None if self.logprobs is None else sum(token.logprob or 0.0 for token in self.logprobs)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, to go on with the conversation."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text, **{key: value for key, value in extras.items() if value}}

    @cached_property
    def parsed(self) -> Any:
        """The answer as an instance of the schema's class, or as JSON. None without a schema, or for tool calls.

        It is read on demand, so that one answer that is cut short, or fails a validator, costs none of the others.
        """
        if self.schema is None or self.tool_calls:
            return None
        try:
            if isinstance(self.schema, Mapping):
                return json.loads(self.text)
            return self.schema.model_validate_json(self.text)
        except ValueError as error:
            if self.finish_reason == "length":
                raise ValueError("The answer was cut before its JSON ended. Raise max_tokens.") from error
            raise


@dataclass(frozen=True, kw_only=True)
class RequestOutput:
    prompt: str | None  # if it was given as plain text
    prompt_token_ids: list[int] = field(repr=False)
    outputs: list[CompletionOutput]
    prompt_logprobs: list[Token] | None = field(default=None, repr=False)  # of each token but the first


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True)
class EmbeddingRequestOutput:
    outputs: EmbeddingOutput


@dataclass(frozen=True)
class ScoringOutput:
    score: float


@dataclass(frozen=True)
class ScoringRequestOutput:
    outputs: ScoringOutput
