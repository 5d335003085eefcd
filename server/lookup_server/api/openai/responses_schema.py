"""The body of a request to the Responses API."""

import bisect
import dataclasses
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from lookup import RequestError
from lookup.chat.conversation import Chat
from lookup.engine.params import MAX_TOP_LOGPROBS
from lookup_server.api.content_schema import TextPart, refuse_new_media
from lookup_server.api.conversation_schema import MAX_MESSAGES, MAX_TOOLS, ConversationRequest, MessageBody, ToolChoice
from lookup_server.api.job import Job
from lookup_server.api.openai.format_schema import Format
from lookup_server.api.openai.responses_items import Item, Text, as_messages
from lookup_server.api.openai.responses_tools import Member, ResponseTool, ToolSet
from lookup_server.api.service import Service
from lookup_server.api.unsupported import NEVER, UNSUPPORTED
from lookup_server.http.body import lower
from lookup_server.http.errors import ApiError

LOGPROBS = "message.output_text.logprobs"


class ResponseRequest(ConversationRequest):
    unsupported = {**UNSUPPORTED, "prompt": NEVER}  # It names a template that OpenAI stores.

    input: Annotated[
        list[Item],
        Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(lambda value: [{"role": "user", "content": value}] if isinstance(value, str) else value),
    ]
    instructions: str | None = None
    tools: list[ResponseTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice.model_validate("auto")
    text: Text = Text()
    truncation: Annotated[Literal["auto", "disabled"], lower] = "disabled"
    include: list[str] = Field(default=[], fail_fast=True)
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    return_tokens_as_token_ids: bool = False
    metadata: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _stateless(cls, data: dict[str, Any]) -> Any:
        for name in ("previous_response_id", "conversation"):
            if data.get(name) is not None:
                message = f"{name} is not supported: this server stores nothing. Send the whole conversation as input."
                raise ApiError(400, message, name, "unsupported_parameter")
        return data

    @cached_property
    def members(self) -> dict[str, Member]:
        """The tools that the model is offered, by the names that it sees."""
        tools = ToolSet(self.tools)
        for item in self.input:
            tools.add(member for tool in item.tools for member in tool.members())
            if item.tool_update:
                tools.update(item.tool_update)
        return tools.offered

    @cached_property
    def text_format(self) -> Format:
        """The last configuration update wins."""
        formats = (*(item.text.format for item in reversed(self.input)), self.text.format)
        return next(filter(None, formats), Format(type="text"))

    def as_chat(self, service: Service) -> Chat:
        self.attach_images(service)
        roles = [item.speaker for item in self.input]
        refuse_new_media("input", roles, [[part.unreadable for part in item.content] for item in self.input])
        system = [MessageBody(role="system", content=[TextPart(text=self.instructions)])] if self.instructions else []
        efforts = (item.reasoning.effort for item in reversed(self.input))
        return self.chat(
            [*system, *as_messages(self.input)],
            [member.as_tool() for member in self.members.values()],
            self.tool_choice,
            effort=self.effort(next(filter(None, efforts), None)),
            constraint=self.text_format.constraint("text.format"),
            verbosity=self.text.verbosity,
        )


def response_job(service: Service, body: ResponseRequest) -> Job:
    chat = body.as_chat(service)
    limit = body.limit()
    if body.truncation == "auto":
        chat = _truncated(service, chat, limit)
    logprobs = body.top_logprobs if body.top_logprobs or LOGPROBS in body.include else None
    return body.job(service, chat, "input", max_tokens=limit, logprobs=logprobs)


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
            # Any other fault is reported when the job is made.
            return error.code not in ("context_length_exceeded", "too_many_images")

    starts = [number for number, message in enumerate(chat.messages) if message["role"] in ("user", "assistant")]
    if not starts or fits(0, 1):
        return chat
    room = min(max_tokens or context, context // 4)
    return from_message(starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=lambda at: fits(at, room))])
