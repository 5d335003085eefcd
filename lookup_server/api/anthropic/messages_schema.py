"""The body of a request to the Messages API, whose blocks become chat messages."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from lookup.chat.constraints import Json
from lookup.chat.conversation import Chat
from lookup_server.api.conversation_schema import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ConversationRequest,
    Function,
    FunctionCall,
    MessageBody,
    ToolCall,
    ToolChoice,
)
from lookup_server.api.job import Job
from lookup_server.api.sampling_schema import Stops, TextPart
from lookup_server.api.service import Service
from lookup_server.http.body import Schema, lower
from lookup_server.http.errors import ApiError

# Claude Code starts its system prompt with this block. It differs between requests, and so would defeat the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"

_NEEDED = {
    "text": ("text",),
    "thinking": ("thinking",),
    "redacted_thinking": (),
    "tool_use": ("id", "name"),
    "tool_result": ("tool_use_id",),
}
_ROLES = {"thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}
_BUDGETS = ((4096, "low"), (16384, "medium"))


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _as_text(block: Any) -> Any:
    """Other blocks that hold nothing but text."""
    match block:
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return {"type": "text", "text": "\n".join(filter(None, [str(block.get("title") or ""), text]))}
        case {"type": "tool_reference", "tool_name": str(name)}:
            return {"type": "text", "text": name}
    return block


Texts = Annotated[
    list[Annotated[TextPart, BeforeValidator(_as_text)]], Field(fail_fast=True), BeforeValidator(_as_blocks)
]


class Block(Schema):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: Texts = []
    is_error: bool = False

    @model_validator(mode="before")
    @classmethod
    def _known(cls, data: Any) -> Any:
        data = _as_text(data)
        if isinstance(data, dict) and isinstance(kind := data.get("type"), str):
            if kind not in _NEEDED:
                raise ValueError(f"blocks of type {kind!r:.40} are not supported, only text, thinking and tools")
            if missing := [name for name in _NEEDED[kind] if data.get(name) is None]:
                raise ValueError(f"{missing[0]} is required in a block of type {kind}")
        return data


class Turn(Schema):
    role: Annotated[Literal["user", "assistant", "system"], lower]
    content: Annotated[list[Block], Field(fail_fast=True), BeforeValidator(_as_blocks)]

    @model_validator(mode="after")
    def _fits_the_role(self) -> "Turn":
        if misplaced := [block.type for block in self.content if _ROLES.get(block.type, self.role) != self.role]:
            raise ValueError(f"a block of type {misplaced[0]} belongs in a message of the {_ROLES[misplaced[0]]}")
        return self

    def messages(self) -> Iterator[MessageBody]:
        def blocks(kind: str) -> list[Block]:
            return [block for block in self.content if block.type == kind]

        for result in (results := blocks("tool_result")):
            content = [TextPart(text="Error:"), *result.content] if result.is_error else result.content
            yield MessageBody(role="tool", content=content, tool_call_id=result.tool_use_id)
        texts = [TextPart(text=block.text) for block in blocks("text")]
        if texts or not results:
            yield MessageBody(
                role=self.role,
                content=texts,
                reasoning_content="\n".join(block.thinking for block in blocks("thinking")) or None,
                tool_calls=[
                    ToolCall(id=use.id, function=FunctionCall(name=use.name, arguments=use.input))
                    for use in blocks("tool_use")
                ],
            )


class AnthropicTool(Function):
    """One with a type of its own is run or defined by Anthropic, so the model is not told of it."""

    type: str = "custom"
    parameters: dict[str, Any] = Field(default={}, alias="input_schema")

    @model_validator(mode="before")
    @classmethod
    def _named(cls, data: Any) -> Any:
        hosted = isinstance(data, dict) and data.get("type") not in (None, "custom")
        return {"name": "hosted", **data} if hosted else data


class Choice(Schema):
    type: Annotated[Literal["auto", "any", "tool", "none"], lower] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Schema):
    type: Annotated[str, lower] = "disabled"
    budget_tokens: int | None = Field(default=None, ge=0)


class OutputFormat(Schema):
    type: Literal["json_schema"] = "json_schema"
    value: dict[str, Any] = Field(alias="schema")


class OutputConfig(Schema):
    effort: Annotated[str | None, lower] = None
    format: OutputFormat | None = None


class CountRequest(ConversationRequest):
    unsupported = {"mcp_servers": ([],), "container": ()}

    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Texts = []
    tools: list[AnthropicTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Choice = Choice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # its name in the beta

    def as_chat(self) -> Chat:
        system = [part for part in self.system if part.text and not part.text.startswith(_BILLING_HEADER)]
        messages = [MessageBody(role="system", content=system)] if system else []
        messages += [message for turn in self.messages for message in turn.messages()]
        last, output = messages[-1], self.output_config.format or self.output_format
        if (
            last.role == "assistant"
            and len(messages) > 1
            and not (last.tool_calls or any(p.text for p in last.content))
        ):
            messages.pop()  # There is nothing to continue.
        return self.chat(
            messages,
            [tool.as_tool() for tool in self.tools if tool.type == "custom"],
            self._tool_choice(),
            parallel=not self.tool_choice.disable_parallel_tool_use,
            constraint=Json(output.value, "output_config.format") if output else None,
            effort=self._effort(),
            continue_final_message=(messages[-1].role == "assistant" and not messages[-1].tool_calls) or None,
        )

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if choice.type != "tool":
            return ToolChoice.model_validate("required" if choice.type == "any" else choice.type)
        if any(tool.name == choice.name and tool.type != "custom" for tool in self.tools):
            raise ApiError(400, f"tool_choice demands {choice.name}, which this server can't run.", "tool_choice")
        return ToolChoice.model_validate({"name": choice.name})

    def _effort(self) -> str:
        """As at Anthropic, a model doesn't think unless it is asked to."""
        if self.thinking.type == "disabled":
            return "none"
        budget = self.thinking.budget_tokens
        by_budget = next((level for limit, level in _BUDGETS if budget is not None and budget < limit), "high")
        return self.output_config.effort or by_budget


class MessagesRequest(CountRequest):
    max_tokens: int = Field(ge=1)
    stop: Stops = Field(default=[], alias="stop_sequences")


def messages_job(service: Service, body: MessagesRequest) -> Job:
    return body.job(service, body.as_chat(), "messages", max_tokens=body.limit(body.max_tokens))
