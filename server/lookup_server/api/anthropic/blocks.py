"""The turns of the Messages API and their blocks, which become chat messages."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from lookup.chat.tools import Tool
from lookup_server.api.content_schema import Medium, MediumField, TextPart, as_json_text, medium_of
from lookup_server.api.conversation_schema import Function, FunctionCall, MessageBody, ToolCall, qualified
from lookup_server.api.reasoning_schema import Effort
from lookup_server.http.body import Schema, lower

_NEEDED = {
    "text": ("text",),
    "document": ("source",),
    "search_result": ("content",),
    "tool_reference": ("tool_name",),
    "thinking": ("thinking",),
    "redacted_thinking": (),
    "tool_use": ("id", "name"),
    "tool_result": ("tool_use_id",),
    "tool_addition": ("tool",),
    "tool_removal": ("tool",),
}
_ROLES = {
    "thinking": "assistant",
    "tool_use": "assistant",
    "tool_result": "user",
    "tool_addition": "system",
    "tool_removal": "system",
}
_READABLE = ("text", "document", "search_result", "tool_reference")


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _only_readable(blocks: list["Block"]) -> list["Block"]:
    for block in blocks:
        if not block.readable:
            raise ValueError(f"a block of type {block.type} belongs in a message itself")
    return blocks


ReadableBlocks = Annotated[
    list["Block"], Field(fail_fast=True), BeforeValidator(_as_blocks), AfterValidator(_only_readable)
]


class AnthropicTool(Function):
    """One with a type of its own is run or defined by Anthropic, so the model is not told of it."""

    type: str = "custom"
    parameters: dict[str, Any] = Field(default={}, alias="input_schema")
    input_examples: list[dict[str, Any]] = Field(default=[], fail_fast=True)
    allowed_callers: list[str] = Field(default=["direct"], fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _only_the_name_of_a_hosted_tool(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") not in (None, "custom"):
            return {"type": data["type"], "name": data.get("name") or "hosted"}
        return data

    @property
    def offered(self) -> bool:
        return self.type == "custom" and "direct" in self.allowed_callers

    def as_tool(self) -> Tool:
        examples = [f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples]))
        return Tool(self.name, description, super().as_tool().parameters, self.strict)


class ChangedTool(Schema):
    type: Literal["tool_reference", "tool_definition"]
    name: str = ""
    definition: AnthropicTool | None = None


class Source(Schema):
    """A document's. That of a search result is its address."""

    type: str = "text"
    data: str = ""
    content: ReadableBlocks = []

    @model_validator(mode="before")
    @classmethod
    def _only_text(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") not in ("text", "content"):
            return {"type": "content", "content": [{"type": "file"}]}
        return {"data": data} if isinstance(data, str) else data


class Block(Schema):
    type: str
    text: str = ""
    title: str = ""
    context: str = ""
    source: Source | None = None
    tool_name: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    toolset_name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: ReadableBlocks = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"
    tool: ChangedTool | None = None
    medium: MediumField = None

    @model_validator(mode="before")
    @classmethod
    def _known(cls, data: Any) -> Any:
        if not isinstance(data, dict) or not isinstance(kind := data.get("type") or "text", str):
            return data
        if kind.endswith(("_tool_use", "_tool_result")) or kind == "browser_state":  # of a tool that Anthropic runs
            return {"type": "text", "text": as_json_text(data, without=("cache_control", "caller"))}
        if kind not in _NEEDED and medium_of(kind):
            return {"type": kind, "medium": Medium(kind.lower(), data)}
        if kind not in _NEEDED:
            raise ValueError(f"blocks of type {kind!r:.40} are not supported, only text, thinking and tools")
        if missing := [name for name in _NEEDED[kind] if data.get(name) is None]:
            raise ValueError(f"{missing[0]} is required in a block of type {kind}")
        if isinstance(citations := data.get("citations"), dict) and citations.get("enabled"):
            raise ValueError("citations are not supported. Ask for quotations in the prompt")
        return {**data, "type": kind, "medium": None}

    @property
    def readable(self) -> bool:
        """Whether it is part of a message's content."""
        return self.type in _READABLE or self.type not in _NEEDED

    def parts(self) -> list[TextPart]:
        if self.type == "text":
            return [TextPart(text=self.text)]
        if self.medium:
            return [TextPart.of(self.medium)]
        source = self.source or Source()
        texts = [TextPart(text=text) for text in (self.tool_name, self.title, self.context, source.data) if text]
        return [*texts, *parts_of(source.content), *parts_of(self.content)]

    @property
    def unreadable(self) -> Medium | None:
        """The first medium that it is or holds, and that the model can't read, under the block's own type."""
        media = (part.unreadable for part in self.parts()) if self.readable else ()
        return next((replace(medium, type=self.type) for medium in media if medium), None)


Source.model_rebuild()


def parts_of(blocks: list[Block]) -> list[TextPart]:
    return [part for block in blocks if block.readable for part in block.parts()]


class SystemPrompt(Schema):
    system: ReadableBlocks = []


class TurnConfig(Schema):
    effort: Effort = None


class Turn(Schema):
    role: Annotated[Literal["user", "assistant", "system"], lower]
    content: Annotated[list[Block], Field(fail_fast=True), BeforeValidator(_as_blocks)] = []
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: TurnConfig = TurnConfig()

    @model_validator(mode="after")
    def _fits_the_role(self) -> "Turn":
        if self.role != "system" and "content" not in self.model_fields_set:
            raise ValueError("content is required")
        if self.role != "system" and self.model_fields_set & {"clear_at", "output_config"}:
            raise ValueError("Only a system message can have clear_at or output_config")
        if misplaced := [block.type for block in self.content if _ROLES.get(block.type, self.role) != self.role]:
            raise ValueError(f"a block of type {misplaced[0]} belongs in a message of the {_ROLES[misplaced[0]]}")
        return self

    def blocks(self, kind: str) -> list[Block]:
        return [block for block in self.content if block.type == kind]

    def messages(self, with_thinking: bool) -> Iterator[MessageBody]:
        results = self.blocks("tool_result")
        for result in results:
            lead = [TextPart(text="Error:")] if result.is_error or result.status == "failed" else []
            yield MessageBody(role="tool", content=[*lead, *parts_of(result.content)], tool_call_id=result.tool_use_id)
        parts = parts_of(self.content)
        if not parts and (results or self.role == "system"):
            return
        thoughts = [block.thinking for block in self.blocks("thinking") if with_thinking]
        calls = [
            ToolCall(id=use.id, function=FunctionCall(name=qualified(use.toolset_name, use.name), arguments=use.input))
            for use in self.blocks("tool_use")
        ]
        yield MessageBody(
            role=self.role, content=parts, reasoning_content="\n".join(thoughts) or None, tool_calls=calls
        )
