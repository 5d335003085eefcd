"""The body of a chat completion request."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from lookup.chat.conversation import Chat
from lookup.engine.params import MAX_TOP_LOGPROBS
from lookup_server.api.conversation_schema import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ConversationRequest,
    Function,
    MessageBody,
    ToolChoice,
)
from lookup_server.api.job import Job
from lookup_server.api.openai.format_schema import ResponseFormat
from lookup_server.api.peer_schema import Limit
from lookup_server.api.sampling_schema import ChoicesRequest
from lookup_server.api.service import Service
from lookup_server.http.body import Schema, lower
from lookup_server.http.errors import ApiError


class FunctionTool(Schema):
    function: Function

    @model_validator(mode="before")
    @classmethod
    def _only_functions(cls, tool: Any) -> Any:
        if isinstance(tool, dict) and tool.get("type") not in (None, "function"):
            raise ValueError(f"tools of type {tool['type']!r:.40} are not supported, only functions")
        return tool


class ChatRequest(ConversationRequest, ChoicesRequest):
    unsupported = {
        "audio": (),
        "echo": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"],),
        "moderation": (),
        "web_search_options": (),
    }

    messages: list[MessageBody] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[FunctionTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice.model_validate("auto")
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat.model_validate({"type": "text"})
    max_completion_tokens: Limit = None
    max_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    reasoning_effort: Annotated[str | None, lower] = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    documents: list[dict[str, Any]] | None = None

    def as_chat(self) -> Chat:
        return self.chat(
            self.messages,
            [tool.function.as_tool() for tool in self.tools],
            self.tool_choice,
            parallel=self.parallel_tool_calls,
            constraint=self.response_format.constraint(),
            effort=self.reasoning_effort,
            **self.model_dump(include={"continue_final_message", "add_generation_prompt", "documents"}),
        )


def chat_job(service: Service, body: ChatRequest) -> Job:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
    return body.job(
        service,
        body.as_chat(),
        "messages",
        n=body.n,
        max_tokens=body.limit(body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens),
        logprobs=body.top_logprobs if body.logprobs else None,
    )
