"""The fields that every generating route shares. Ranges are checked by SamplingParams, for Python callers too."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from lookup import SamplingParams, Speculation
from lookup.chat.constraints import Constraint
from lookup.engine.params import Mode
from lookup.spec_decode.classic import Match
from lookup_server.api.content_schema import Content
from lookup_server.api.openai.format_schema import ResponseFormat
from lookup_server.api.peer_schema import Limit, PeerRequest
from lookup_server.api.unsupported import OFF
from lookup_server.http.body import Schema, lower
from lookup_server.http.errors import ApiError

MAX_LOGIT_BIASES = 4096
MAX_STOP_TOKEN_IDS = 1024

_PASSED_ON = (
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"),
    *("repeat_penalty", "repeat_last_n", "seed", "ignore_eos", "min_tokens", "cache_salt", "cache_prompt"),
)
# The first that is sent wins. Clients often add one of these to a `max_tokens` that their library always sends.
_LIMIT_NAMES = ("n_predict", "num_predict", "max_completion_tokens", "max_output_tokens", "max_tokens")

TokenIds = Annotated[list[int], Field(fail_fast=True)]
Stops = Annotated[
    list[str], Field(fail_fast=True), BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)
]


class Prediction(Schema):
    content: Content


class SpeculationField(Schema):
    mode: Annotated[Mode | None, lower] = None
    max_ngram_size: int | None = None
    num_pred_tokens: int | None = None
    match: Annotated[Match | None, lower] = None


class UsageOptions(Schema):
    """The streams that have no `choices` always end with their usage, and have none before."""

    unsupported = {"continuous_usage_stats": OFF}

    include_usage: bool = False


class CacheOptions(Schema):
    prewarm: bool = False


class SamplingRequest(PeerRequest):
    stream: bool = False
    stream_options: UsageOptions = UsageOptions()
    max_tokens: int | None = None
    max_output_tokens: Limit = None
    max_completion_tokens: Limit = None
    num_predict: Limit = None
    n_predict: Limit = None
    prompt_cache_options: CacheOptions = CacheOptions()
    response_format: ResponseFormat = ResponseFormat.model_validate({"type": "text"})
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[str, float] = {}
    seed: int | None = None
    stop: Stops = []
    stop_sequences: Stops = []
    stop_token_ids: TokenIds = Field(default=[], max_length=MAX_STOP_TOKEN_IDS)
    ignore_eos: bool = False
    min_tokens: int = 0
    prediction: Prediction | None = None
    cache_salt: str = Field(default="", max_length=1024)
    speculation: SpeculationField = SpeculationField()

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _by_token_id(cls, biases: Any) -> Any:
        if isinstance(biases, dict) and len(biases) > MAX_LOGIT_BIASES:
            raise ValueError(f"Input should have at most {MAX_LOGIT_BIASES} entries")
        for key in biases if isinstance(biases, dict) else ():
            if not key.isdecimal() or len(key) > 18:
                raise ValueError(f"Keys should be token ids, not {key!r:.40}")
        return biases

    def constraint(self, *own: Constraint | None) -> Constraint | None:
        return super().constraint(*own, self.response_format.constraint())

    def limit(self, least: int = 1) -> int | None:
        """The most tokens of an answer. -1 is no limit."""
        if self.prompt_cache_options.prewarm:
            return 0
        limit: int | None = next((each for name in _LIMIT_NAMES if (each := getattr(self, name)) is not None), None)
        if limit is None or limit == -1:
            return None
        if limit < least:
            raise ApiError(400, f"max_tokens must be an integer of at least {least}, or -1 for no limit.", "max_tokens")
        return limit

    def sampling_params(self, stop_ids: Sequence[int] = (), **others: Any) -> SamplingParams:
        """`stop_ids` are the model's own, beyond its end-of-sequence tokens."""
        return SamplingParams(
            **{name: getattr(self, name) for name in _PASSED_ON},
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            stop=[stop for stop in (*self.stop, *self.stop_sequences) if stop],
            stop_token_ids=[*self.stop_token_ids, *(() if self.ignore_eos else stop_ids)],
            prediction="".join(part.text for part in self.prediction.content) if self.prediction else None,
            speculation=Speculation(**self.speculation.model_dump(exclude_none=True)),
            **others,
        )


class StreamOptions(UsageOptions):
    continuous_usage_stats: bool = False


class ChoicesRequest(SamplingRequest):
    """For the two APIs that answer with `choices`."""

    n: int = 1
    n_cmpl: int | None = None
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_token_sources: bool = False
    return_tokens_as_token_ids: bool = False
