"""The fields of vLLM and llama-server that change an answer. Each is honoured or refused, and none is ignored."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from lookup.chat.constraints import Constraint, Grammar, Json, OneOf, Regex
from lookup_server.http.body import RequestBody, Schema, check_fields
from lookup_server.http.errors import ApiError

MAX_CHOICE_STRINGS = 10_000

_OTHER_NAMES = {"repeat_penalty": "repetition_penalty", "n_cmpl": "n"}
_EMPTY: tuple[Any, ...] = ("", [], {})
_OFF = (0,)  # and false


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
    value: JsonText = Field(default=None, alias="json")
    json_object: bool = False
    choice: Choices = None
    regex: str | None = None
    grammar: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _only_these(cls, data: Any) -> Any:
        for name in ("structural_tag", "whitespace_pattern", "disable_additional_properties"):
            if isinstance(data, dict) and data.get(name):
                raise ValueError(f"{name} is not supported")
        return data


class PeerRequest(RequestBody):
    unsupported = {
        # vLLM's
        **dict.fromkeys(("bad_words", "logits_processors", "structural_tag", "guided_whitespace_pattern"), _EMPTY),
        **dict.fromkeys(("chat_template", "prompt_embeds", "vllm_xargs", "repetition_detection"), _EMPTY),
        **dict.fromkeys(("allowed_token_ids", "prompt_logprobs", "thinking_token_budget"), ()),
        "logprob_token_ids": _EMPTY,
        "use_beam_search": _OFF,
        "length_penalty": (1,),
        "include_reasoning": (True,),
        # llama-server's
        **dict.fromkeys(("mirostat", "dynatemp_range", "xtc_probability", "dry_multiplier", "grammar_lazy"), _OFF),
        **dict.fromkeys(("n_probs", "n_indent", "post_sampling_probs"), _OFF),
        **dict.fromkeys(("typical_p", "typ_p", "tfs_z"), (1,)),
        **dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), (-1, 0)),
        **dict.fromkeys(("adaptive_target", "thinking_budget_tokens", "reasoning_budget_tokens"), (-1,)),
        **dict.fromkeys(("lora", "samplers", "grammar_triggers"), _EMPTY),
        "min_keep": (0, 1),
        "reasoning_format": ("auto", "deepseek"),
    }

    guided_json: JsonText = None
    guided_choice: Choices = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    json_schema: JsonText = None
    grammar: str | None = None

    n_predict: Limit = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: Limit = None

    @model_validator(mode="before")
    @classmethod
    def _by_our_names(cls, data: dict[str, Any]) -> Any:
        data = dict(data)
        for other, name in _OTHER_NAMES.items():
            if data.get(other) is not None and data.get(name) not in (None, data[other]):
                raise ApiError(400, f"{other} and {name} are one setting, and differ. Send only one.", other)
            data[name] = data.get(name) if data.get(other) is None else data[other]
        penalized = data["repetition_penalty"] not in (None, 1) or data.get("frequency_penalty")
        if (penalized or data.get("presence_penalty")) and data.get("repeat_last_n") not in (None, -1):
            message = (
                "repeat_last_n is not supported by this server: a penalty has no window. Send -1, or leave it out."
            )
            raise ApiError(400, message, "repeat_last_n", "unsupported_parameter")
        return data

    def constraint(self, own: Constraint | None) -> Constraint | None:
        """`own` is what the route's own field asks for. A request for any JSON object gives way to a schema."""
        asked = list(self._constraints())
        if own and not (own == Json({"type": "object"}, own.param) and asked and isinstance(asked[0], Json)):
            asked.insert(0, own)
        if len(asked) > 1:
            raise ApiError(400, f"{asked[0].param} and {asked[1].param} can't both be met. Send one.", asked[1].param)
        return asked[0] if asked else None

    def limit(self, max_tokens: int | None) -> int | None:
        """-1 is no limit."""
        limit = max_tokens if self.n_predict is None else self.n_predict
        return None if limit == -1 else limit

    @property
    def must_fit(self) -> bool:
        return self.truncate_prompt_tokens is None

    def truncated(self, prompt: list[int], context: int) -> list[int]:
        keep = self.truncate_prompt_tokens
        return prompt if keep is None else prompt[-(context - 1 if keep == -1 else keep) :]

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
