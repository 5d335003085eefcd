"""The body of a request to the Messages API."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from lookup.chat.conversation import Chat
from lookup_server.api.anthropic.blocks import AnthropicTool, SystemPrompt, Turn, parts_of
from lookup_server.api.content_schema import refuse_new_media
from lookup_server.api.conversation_schema import MAX_MESSAGES, MAX_TOOLS, ConversationRequest, MessageBody, ToolChoice
from lookup_server.api.job import Job
from lookup_server.api.service import Service
from lookup_server.http.body import Schema, lower
from lookup_server.http.errors import ApiError

# Claude Code starts its system prompt with this block. It differs between requests, and so would defeat the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"


class Choice(Schema):
    type: Annotated[Literal["auto", "any", "tool", "none"], lower] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


def _as_count(keep: Any) -> Any:
    if keep in ("all", {"type": "all"}):
        return MAX_MESSAGES
    return keep.get("value") if isinstance(keep, dict) else keep


class ContextEdit(Schema):
    """The others clear tool results or summarize, by thresholds that only Anthropic's service knows how to apply."""

    type: Literal["clear_thinking_20251015"]
    keep: Annotated[int, Field(ge=1), BeforeValidator(_as_count)] = 1  # the last turns whose thinking stays


class ContextManagement(Schema):
    edits: list[ContextEdit] = Field(default=[], fail_fast=True)


class CountRequest(ConversationRequest, SystemPrompt):
    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[AnthropicTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Choice = Choice()
    context_management: ContextManagement = ContextManagement()

    def as_chat(self, service: Service) -> Chat:
        self.attach_images(service)
        roles = [
            "tool" if turn.blocks("tool_result") or turn.blocks("tool_use") else turn.role for turn in self.messages
        ]
        refuse_new_media("messages", roles, [[block.unreadable for block in turn.content] for turn in self.messages])
        messages = self._messages()
        last = messages[-1] if messages else None
        continues = last is not None and last.role == "assistant" and not last.tool_calls
        if continues and len(messages) > 1 and not any(part.text for part in messages[-1].content):
            messages.pop()  # There is nothing to continue.
            continues = messages[-1].role == "assistant" and not messages[-1].tool_calls
        return self.chat(
            messages,
            [tool.as_tool() for tool in self._tools() if tool.offered],
            self._tool_choice(),
            effort=self._effort(),
            parallel=not self.tool_choice.disable_parallel_tool_use,
            continues=continues,
        )

    def _messages(self) -> list[MessageBody]:
        system = [part for part in parts_of(self.system) if part.text and not part.text.startswith(_BILLING_HEADER)]
        messages = [MessageBody(role="system", content=system)] if system else []
        last_user = max((index for index, turn in enumerate(self.messages) if turn.role == "user"), default=0)
        first_thinking = self._first_with_thinking()
        for index, turn in enumerate(self.messages):
            if turn.clear_at == "never" or index > last_user:
                messages += turn.messages(with_thinking=index >= first_thinking)
        return messages

    def _first_with_thinking(self) -> int:
        """An assistant's turn goes on through its calls, until the user speaks again."""
        keep = min((edit.keep for edit in self.context_management.edits), default=MAX_MESSAGES)
        starts: list[int] = []
        start = 0
        for index, turn in enumerate(self.messages):
            if turn.role == "user" and not turn.blocks("tool_result"):
                start = index
            elif turn.blocks("thinking") and starts[-1:] != [start]:
                starts.append(start)
        return starts[-keep] if keep < len(starts) else 0

    def _tools(self) -> list[AnthropicTool]:
        """After the changes that system messages make."""
        changes = [(block.type, block.tool) for turn in self.messages for block in turn.content if block.tool]
        if not changes:
            return self.tools
        known = {tool.name: tool for tool in self.tools}
        current = dict(known)
        for kind, change in changes:
            name = change.definition.name if change.definition else change.name
            if change.definition:
                known[name] = change.definition
            if name not in known:
                raise ApiError(400, f"A {kind} block names {name!r:.140}, which is not in tools.", "messages")
            if kind == "tool_removal":
                current.pop(name, None)
            else:
                current[name] = known[name]
        return list(current.values())

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if choice.type != "tool":
            return ToolChoice.model_validate("required" if choice.type == "any" else choice.type)
        if any(tool.name == choice.name and not tool.offered for tool in self.tools):
            raise ApiError(400, f"tool_choice demands {choice.name}, which this server can't run.", "tool_choice")
        return ToolChoice.model_validate({"name": choice.name})

    def _effort(self) -> str | None:
        """As at Anthropic, a model doesn't think unless it is asked to, and `output_config.effort` does not ask."""
        if not (self.switches() or self.reasoning_effort or self.reasoning.effort):
            return "none"
        updates = (turn.output_config.effort for turn in reversed(self.messages))
        return self.effort(next(filter(None, updates), None))


class MessagesRequest(CountRequest):
    max_tokens: int = Field(ge=0)


def messages_job(service: Service, body: MessagesRequest) -> Job:
    return body.job(service, body.as_chat(service), "messages", max_tokens=body.limit(least=0))
