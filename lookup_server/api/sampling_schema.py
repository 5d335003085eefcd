"""The fields that every generating route shares. Ranges are checked by SamplingParams, for Python callers too."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator, model_validator

from lookup import SamplingParams, Speculation
from lookup.draft.classic import Match
from lookup.engine.params import Mode
from lookup_server.api.peer_schema import PeerRequest
from lookup_server.http.body import Schema, lower

MAX_LOGIT_BIASES = 4096
MAX_STOP_TOKEN_IDS = 1024

_PASSED_ON = (
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"),
    *("seed", "ignore_eos", "min_tokens", "cache_salt"),
)


class TextPart(Schema):
    text: str

    @model_validator(mode="before")
    @classmethod
    def _only_text(cls, data: Any) -> Any:
        kind = (data.get("type") or "text") if isinstance(data, dict) else "text"
        if kind not in ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"):
            raise ValueError(f"content of type {kind!r:.40} is not supported, only text")
        return {"text": data.get("refusal")} if kind == "refusal" else data


def _as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("Input should be a string or a list of text parts")
    return [{"text": content}] if isinstance(content, str) else content


Content = Annotated[list[TextPart], Field(fail_fast=True), BeforeValidator(_as_parts)]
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


class SamplingRequest(PeerRequest):
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float = 0
    presence_penalty: float = 0
    logit_bias: dict[str, float] = {}
    seed: int | None = None
    stop: Stops = []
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

    def sampling_params(self, stop_ids: Sequence[int] = (), **others: Any) -> SamplingParams:
        """`stop_ids` are the model's own, beyond its end-of-sequence tokens."""
        return SamplingParams(
            **{name: getattr(self, name) for name in _PASSED_ON},
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            stop=[stop for stop in self.stop if stop],
            stop_token_ids=[*self.stop_token_ids, *(() if self.ignore_eos else stop_ids)],
            prediction="".join(part.text for part in self.prediction.content) if self.prediction else None,
            speculation=Speculation(**self.speculation.model_dump(exclude_none=True)),
            **others,
        )


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesRequest(SamplingRequest):
    """For the two APIs that answer with `choices`."""

    n: int = 1
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_token_sources: bool = False
