"""The fields of vLLM and llama-server that are honoured. The others are in unsupported.py."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from lookup.chat.constraints import Constraint, Grammar, Json, OneOf, Regex
from lookup.multimodal.prompt import ImagePrompt
from lookup_server.api.unsupported import EMPTY, OFF, UNSUPPORTED
from lookup_server.http.body import RequestBody, Schema, check_fields, lower
from lookup_server.http.errors import ApiError

MAX_CHOICE_STRINGS = 10_000

_OTHER_NAMES = {"repeat_penalty": "repetition_penalty", "n_cmpl": "n"}


def _decoded(schema: Any) -> Any:
    """vLLM also takes a schema as JSON text."""
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError):
        raise ValueError("Input should be a JSON schema, or the JSON text of one") from None
    check_fields({"schema": schema})
    return schema


def _positive_or_none(limit: int | None) -> int | None:
    if limit is not None and limit < 1 and limit != -1:
        raise ValueError("Input should be at least 1, or -1 for no limit")
    return limit


Limit = Annotated[int | None, AfterValidator(_positive_or_none)]
JsonText = Annotated[dict[str, Any] | None, BeforeValidator(_decoded)]
Choices = Annotated[list[str] | None, Field(max_length=MAX_CHOICE_STRINGS)]


class StructuredOutputs(Schema):
    unsupported = {"structural_tag": EMPTY, "whitespace_pattern": EMPTY, "disable_additional_properties": OFF}

    value: JsonText = Field(default=None, alias="json")
    json_object: bool = False
    choice: Choices = None
    regex: str | None = None
    grammar: str | None = None


class PeerRequest(RequestBody):
    unsupported = UNSUPPORTED

    guided_json: JsonText = None
    guided_choice: Choices = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    json_schema: JsonText = None
    grammar: str | None = None

    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    cache_prompt: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: Limit = None
    truncation_side: Annotated[Literal["left", "right"], lower] = "left"

    @model_validator(mode="before")
    @classmethod
    def _by_our_names(cls, data: dict[str, Any]) -> Any:
        data = dict(data)
        for other, name in _OTHER_NAMES.items():
            if data.get(other) is not None and data.get(name) not in (None, data[other]):
                raise ApiError(400, f"{other} and {name} are one setting, and differ. Send only one.", other)
            data[name] = data.get(name) if data.get(other) is None else data[other]
        return data

    def constraint(self, *own: Constraint | None) -> Constraint | None:
        """`own` is what the route's own fields ask for. A request for any JSON object gives way to a schema."""
        asked = [*filter(None, own), *self._constraints()]
        if all(isinstance(each, Json) for each in asked):
            asked = [each for each in asked if each != Json({"type": "object"}, each.param)] or asked[:1]
        if len(asked) > 1:
            raise ApiError(400, f"{asked[0].param} and {asked[1].param} can't both be met. Send one.", asked[1].param)
        return asked[0] if asked else None

    @property
    def must_fit(self) -> bool:
        return self.truncate_prompt_tokens is None

    def truncated(self, prompt: list[int], context: int) -> list[int]:
        if self.truncate_prompt_tokens is None:
            return prompt
        keep = context - 1 if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens
        if len(prompt) <= keep:
            return prompt
        if isinstance(prompt, ImagePrompt):
            message = f"truncate_prompt_tokens can't cut a prompt with images, and this one has {len(prompt)} tokens."
            raise ApiError(400, message, "truncate_prompt_tokens")
        return prompt[:keep] if self.truncation_side == "right" else prompt[-keep:]

    def _constraints(self) -> Iterator[Constraint]:
        nested = self.structured_outputs
        fields: list[tuple[Any, Any, str]] = [
            (Json, self.guided_json, "guided_json"),
            (Json, self.json_schema, "json_schema"),
            (Json, nested.value, "structured_outputs.json"),
            (Json, {"type": "object"} if nested.json_object else None, "structured_outputs.json_object"),
            (OneOf, self.guided_choice, "guided_choice"),
            (OneOf, nested.choice, "structured_outputs.choice"),
            (Regex, self.guided_regex, "guided_regex"),
            (Regex, nested.regex, "structured_outputs.regex"),
            (Grammar, self.guided_grammar, "guided_grammar"),
            (Grammar, self.grammar, "grammar"),
            (Grammar, nested.grammar, "structured_outputs.grammar"),
        ]
        return (kind(value, param) for kind, value, param in fields if value is not None and value != "")
