"""How much a model thinks, in the words of each API. Every route that takes a conversation reads all of them."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from lookup_server.api.unsupported import EMPTY
from lookup_server.http.body import Schema, lower
from lookup_server.http.errors import ApiError

Effort = Annotated[str | None, lower]

_BUDGETS = ((4096, "low"), (16384, "medium"))


class Reasoning(Schema):
    """OpenAI's, with OpenRouter's switch."""

    unsupported = {"mode": ("standard",), "experimental": EMPTY}

    effort: Effort = None
    enabled: bool | None = None
    context: Annotated[Literal["auto", "current_turn", "all_turns"], lower] = "auto"

    @model_validator(mode="before")
    @classmethod
    def _from_one_value(cls, data: Any) -> Any:
        if isinstance(data, bool):
            return {"enabled": data}
        return {"effort": data} if isinstance(data, str) else data


class Thinking(Schema):
    """Anthropic's."""

    type: Annotated[str | None, lower] = None
    budget_tokens: int | None = Field(default=None, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _from_a_switch(cls, data: Any) -> Any:
        return {"type": "enabled" if data else "disabled"} if isinstance(data, bool) else data


class OutputFormat(Schema):
    type: Literal["json_schema"] = "json_schema"
    value: dict[str, Any] = Field(alias="schema")


class OutputConfig(Schema):
    """Anthropic's."""

    unsupported = {"task_budget": ()}

    effort: Effort = None
    format: OutputFormat | None = None


class ReasoningFields(Schema):
    reasoning_effort: Effort = None
    reasoning: Reasoning = Reasoning()
    enable_thinking: bool | None = None
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()

    def switches(self) -> list[bool]:
        """Whether to think, by each field that says so."""
        by_type = None if self.thinking.type is None else self.thinking.type != "disabled"
        return [each for each in (self.enable_thinking, self.reasoning.enabled, by_type) if each is not None]

    def effort(self, updated: str | None = None) -> str | None:
        """A field that turns thinking off wins. `updated` is an effort that was set within the conversation."""
        levels = {
            "reasoning_effort": self.reasoning_effort,
            "reasoning.effort": self.reasoning.effort,
            "output_config.effort": self.output_config.effort,
        }
        names = {level: name for name, level in levels.items() if level}
        if len(names) > 1:
            first, second, *_ = names.values()
            raise ApiError(400, f"{first} and {second} are one setting, and differ. Send only one.", second)
        switches = self.switches()
        if not all(switches):
            return "none"
        level = updated or next(iter(names), None)
        if level or not switches:
            return level
        budget = self.thinking.budget_tokens
        return next((name for limit, name in _BUDGETS if budget is not None and budget < limit), "high")
