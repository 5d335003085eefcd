"""The body of a request to the Responses API, whose input items become chat messages."""

import bisect
import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from lookup import RequestError
from lookup.chat.conversation import Chat
from lookup.chat.tools import INPUT
from lookup.engine.params import MAX_TOP_LOGPROBS
from lookup_server.api.conversation_schema import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ConversationRequest,
    FunctionCall,
    MessageBody,
    ToolCall,
    ToolChoice,
    joined,
    qualified,
)
from lookup_server.api.job import Job
from lookup_server.api.openai.format_schema import Format
from lookup_server.api.openai.responses_tools import Member, ResponseTool
from lookup_server.api.sampling_schema import Content, TextPart
from lookup_server.api.service import Service
from lookup_server.http.body import Schema, lower
from lookup_server.http.errors import ApiError

LOGPROBS = "message.output_text.logprobs"

_NEEDED = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name"),
    "custom_tool_call": ("call_id", "name"),
    "function_call_output": ("call_id", "output"),
    "custom_tool_call_output": ("call_id", "output"),
    "reasoning": (),
}


class Item(Schema):
    type: str = "message"
    role: Annotated[Literal["system", "developer", "user", "assistant"], lower] = "assistant"
    content: Content = []
    summary: Content = []
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str = ""
    input: str = ""
    output: Content = []

    @model_validator(mode="before")
    @classmethod
    def _known(cls, data: Any) -> Any:
        if isinstance(data, dict) and (data.get("type") or "message") not in tuple(_NEEDED):
            raise ValueError(f"items of type {data['type']!r:.40} are not supported, only {', '.join(_NEEDED)}")
        return data

    @model_validator(mode="after")
    def _complete(self) -> "Item":
        if missing := [name for name in _NEEDED.get(self.type, ()) if name not in self.model_fields_set]:
            raise ValueError(f"{missing[0]} is required in an item of type {self.type}")
        return self

    def as_call(self) -> ToolCall:
        arguments = {INPUT: self.input} if self.type == "custom_tool_call" else self.arguments
        function = FunctionCall(name=qualified(self.namespace, self.name), arguments=arguments)
        return ToolCall(id=self.call_id, function=function)


class Text(Schema):
    format: Format = Format.model_validate({"type": "text"})


class Reasoning(Schema):
    effort: Annotated[str | None, lower] = None


class ResponseRequest(ConversationRequest):
    unsupported = {"background": (False,), "moderation": (), "prompt": ()}

    input: Annotated[
        list[Item],
        Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(lambda value: [{"role": "user", "content": value}] if isinstance(value, str) else value),
    ]
    instructions: str | None = None
    tools: list[ResponseTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice.model_validate("auto")
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    max_output_tokens: int | None = Field(default=None, ge=1)
    truncation: Annotated[Literal["auto", "disabled"], lower] = "disabled"
    include: list[str] = Field(default=[], fail_fast=True)
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    metadata: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _stateless(cls, data: dict[str, Any]) -> Any:
        for name in ("previous_response_id", "conversation"):
            if data.get(name) is not None:
                message = f"{name} is not supported: this server stores nothing. Send the whole conversation as input."
                raise ApiError(400, message, name, "unsupported_parameter")
        return data

    def members(self) -> Iterator[Member]:
        return (member for tool in self.tools for member in tool.members())

    def messages(self) -> list[MessageBody]:
        """The reasoning, text and calls of one answer are several items, and one message."""
        messages = [MessageBody(role="system", content=[TextPart(text=self.instructions)])] if self.instructions else []
        answer: dict[str, Any] = {}
        for item in self.input:
            is_text, is_call = item.type == "message" and item.role == "assistant", item.type.endswith("_call")
            if answer and not is_call and not (is_text and "content" not in answer):
                messages.append(MessageBody(role="assistant", **answer))
                answer = {}
            if is_text:
                answer["content"] = item.content
            elif is_call:
                answer.setdefault("tool_calls", []).append(item.as_call())
            elif item.type == "reasoning":
                answer["reasoning_content"] = joined(item.content or item.summary)
            elif item.type == "message":
                messages.append(MessageBody(role=item.role, content=item.content))
            else:
                messages.append(MessageBody(role="tool", content=item.output, tool_call_id=item.call_id))
        return [*messages, MessageBody(role="assistant", **answer)] if answer else messages


def response_job(service: Service, body: ResponseRequest) -> Job:
    chat = body.chat(
        body.messages(),
        [member.as_tool() for member in body.members()],
        body.tool_choice,
        parallel=body.parallel_tool_calls,
        constraint=body.text.format.constraint("text.format"),
        effort=body.reasoning.effort,
    )
    if body.truncation == "auto":
        chat = _truncated(service, chat, body.max_output_tokens)
    logprobs = body.top_logprobs if body.top_logprobs or LOGPROBS in body.include else None
    return body.job(service, chat, "input", max_tokens=body.limit(body.max_output_tokens), logprobs=logprobs)


def _truncated(service: Service, chat: Chat, max_tokens: int | None) -> Chat:
    """Without its oldest messages, if it is too long. Instructions stay, and no result is parted from its call."""
    context = service.max_model_len

    def from_message(first: int) -> Chat:
        instructions = [message for message in chat.messages[:first] if message["role"] == "system"]
        return dataclasses.replace(chat, messages=[*instructions, *chat.messages[first:]])

    def fits(first: int, room: int) -> bool:
        try:
            return len(service.chat_format.render(from_message(first), must_fit=True)) + room <= context
        except RequestError as error:
            return error.code != "context_length_exceeded"  # Any other fault is reported when the job is made.

    starts = [number for number, message in enumerate(chat.messages) if message["role"] in ("user", "assistant")]
    if not starts or fits(0, 1):
        return chat
    room = min(max_tokens or context, context // 4)
    return from_message(starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=lambda at: fits(at, room))])
