"""The body of a chat completion request."""

from typing import Annotated

from pydantic import Field

from lookup.chat.conversation import Chat
from lookup.engine.params import MAX_TOP_LOGPROBS
from lookup_server.api.generation import Job
from lookup_server.api.openai.conversation_schema import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ConversationRequest,
    FormatType,
    Function,
    JsonSchema,
    MessageBody,
    only_functions,
    schema_of,
)
from lookup_server.api.openai.sampling_schema import ChoicesRequest
from lookup_server.api.service import Service
from lookup_server.http.body import Schema, lower
from lookup_server.http.errors import ApiError


class FunctionTool(Schema):
    function: Function


class ResponseFormat(Schema):
    type: FormatType
    json_schema: JsonSchema | None = None


class ChatRequest(ConversationRequest, ChoicesRequest):
    unsupported = {
        "audio": (),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"],),
        "moderation": (),
        "web_search_options": (),
    }

    messages: list[MessageBody] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Annotated[FunctionTool, only_functions]] = Field(default=[], max_length=MAX_TOOLS)
    response_format: ResponseFormat = ResponseFormat(type="text")
    max_completion_tokens: int | None = Field(default=None, ge=1)
    max_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    reasoning_effort: Annotated[str | None, lower] = None
    continue_final_message: bool = False

    def as_chat(self) -> Chat:
        return self.chat(
            self.messages,
            [tool.function for tool in self.tools],
            schema_of(
                self.response_format.type, self.response_format.json_schema, "response_format.json_schema.schema"
            ),
            reasoning_effort=self.reasoning_effort,
            continue_final_message=self.continue_final_message,
        )


def chat_job(service: Service, body: ChatRequest) -> Job:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
    return body.job(
        service,
        body.as_chat(),
        {"messages": "messages", "response_format": "response_format"},
        n=body.n,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
    )
