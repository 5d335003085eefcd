"""The body of a chat completion request."""

from typing import Any

from pydantic import Field, model_validator

from lookup.chat.conversation import Chat
from lookup.engine.params import MAX_TOP_LOGPROBS
from lookup_server.api.content_schema import refuse_new_media
from lookup_server.api.conversation_schema import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ConversationRequest,
    Function,
    MessageBody,
    ToolChoice,
)
from lookup_server.api.job import Job
from lookup_server.api.sampling_schema import ChoicesRequest
from lookup_server.api.service import Service
from lookup_server.http.body import Schema
from lookup_server.http.errors import ApiError


class FunctionTool(Schema):
    function: Function

    @model_validator(mode="before")
    @classmethod
    def _only_functions(cls, tool: Any) -> Any:
        if isinstance(tool, dict) and tool.get("type") not in (None, "function"):
            raise ValueError(f"tools of type {tool['type']!r:.40} are not supported, only functions")
        return tool


class ChatRequest(ChoicesRequest, ConversationRequest):  # The first base gives `stream_options` its type.
    messages: list[MessageBody] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[FunctionTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice.model_validate("auto")
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)

    def as_chat(self, service: Service) -> Chat:
        self.attach_images(service)
        roles = ["tool" if message.tool_calls else message.role for message in self.messages]
        refuse_new_media("messages", roles, [[part.unreadable for part in each.content] for each in self.messages])
        tools = [tool.function.as_tool() for tool in self.tools]
        return self.chat(self.messages, tools, self.tool_choice, effort=self.effort())


def chat_job(service: Service, body: ChatRequest) -> Job:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
    return body.job(
        service,
        body.as_chat(service),
        "messages",
        n=body.n,
        max_tokens=body.limit(),
        logprobs=body.top_logprobs if body.logprobs else None,
    )
