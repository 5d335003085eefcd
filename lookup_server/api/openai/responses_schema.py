"""The body of a request to the Responses API, whose input items become chat messages."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from lookup_server.api.generation import Job
from lookup_server.api.openai.conversation_schema import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ConversationRequest,
    FormatType,
    Function,
    FunctionCall,
    JsonSchema,
    MessageBody,
    ToolCall,
    joined,
    only_functions,
    schema_of,
)
from lookup_server.api.openai.sampling_schema import Content, TextPart
from lookup_server.api.service import Service
from lookup_server.http.body import Schema, lower
from lookup_server.http.errors import ApiError

_NEEDED = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name"),
    "function_call_output": ("call_id", "output"),
    "reasoning": (),
}


class Item(Schema):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Annotated[Literal["system", "developer", "user", "assistant"], lower] = "assistant"
    content: Content = []
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Content = []

    @model_validator(mode="after")
    def _complete(self) -> "Item":
        if missing := [name for name in _NEEDED[self.type] if name not in self.model_fields_set]:
            raise ValueError(f"{missing[0]} is required in an item of type {self.type}")
        return self


class Format(JsonSchema):
    type: FormatType


class Text(Schema):
    format: Format = Format.model_validate({"type": "text"})


class Reasoning(Schema):
    effort: Annotated[str | None, lower] = None


class ResponseRequest(ConversationRequest):
    unsupported = {"background": (False,), "moderation": (), "prompt": (), "top_logprobs": (0,)}

    input: Annotated[
        list[Item],
        Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(lambda value: [{"role": "user", "content": value}] if isinstance(value, str) else value),
    ]
    instructions: str | None = None
    tools: list[Annotated[Function, only_functions]] = Field(default=[], max_length=MAX_TOOLS)
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    max_output_tokens: int | None = Field(default=None, ge=1)
    metadata: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _stateless(cls, data: dict[str, Any]) -> Any:
        for name in ("previous_response_id", "conversation"):
            if data.get(name) is not None:
                message = f"{name} is not supported: this server stores nothing. Send the whole conversation as input."
                raise ApiError(400, message, name, "unsupported_parameter")
        return data

    def messages(self) -> list[MessageBody]:
        """The reasoning, text and calls of one answer are several items, and one message."""
        messages = [MessageBody(role="system", content=[TextPart(text=self.instructions)])] if self.instructions else []
        answer: dict[str, Any] = {}
        for item in self.input:
            is_text = item.type == "message" and item.role == "assistant"
            if answer and item.type != "function_call" and not (is_text and "content" not in answer):
                messages.append(MessageBody(role="assistant", **answer))
                answer = {}
            if is_text:
                answer["content"] = item.content
            elif item.type == "reasoning":
                answer["reasoning_content"] = joined(item.content)
            elif item.type == "function_call":
                function = FunctionCall(name=item.name, arguments=item.arguments)
                answer.setdefault("tool_calls", []).append(ToolCall(id=item.call_id, function=function))
            elif item.type == "function_call_output":
                messages.append(MessageBody(role="tool", content=item.output, tool_call_id=item.call_id))
            else:
                messages.append(MessageBody(role=item.role, content=item.content))
        return [*messages, MessageBody(role="assistant", **answer)] if answer else messages


def response_job(service: Service, body: ResponseRequest) -> Job:
    schema = schema_of(body.text.format.type, body.text.format, "text.format.schema")
    chat = body.chat(body.messages(), body.tools, schema, reasoning_effort=body.reasoning.effort)
    fields = {"messages": "input", "response_format": "text.format"}
    return body.job(service, chat, fields, max_tokens=body.max_output_tokens)
