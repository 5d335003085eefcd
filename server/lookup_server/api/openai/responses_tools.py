"""The tools of the Responses API: functions, custom tools, namespaces of both, and hosted ones."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from lookup.chat.constraints import MAX_SOURCE_CHARACTERS
from lookup.chat.flatten import lark_as_regex
from lookup.chat.tools import INPUT, Tool
from lookup_server.api.conversation_schema import MAX_TOOLS, Function, qualified
from lookup_server.http.body import Schema, lower
from lookup_server.http.errors import ApiError

_FIELDS = {"function": {"parameters", "strict"}, "custom": {"format"}, "namespace": set()}


class InputFormat(Schema):
    type: Annotated[Literal["text", "grammar"], lower] = "text"
    syntax: Annotated[Literal["lark", "regex"], lower] = "lark"
    definition: str = Field(default="", max_length=MAX_SOURCE_CHARACTERS)


class ResponseTool(Function):
    """One of any other type is hosted by OpenAI. Nothing here can run it, so the model is not told of it."""

    type: Annotated[str, lower] = "function"
    format: InputFormat = InputFormat()
    tools: list["ResponseTool"] = Field(default=[], max_length=MAX_TOOLS)
    output_schema: dict[str, Any] = {}
    allowed_callers: list[str] = Field(default=["direct"], fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _only_the_type_of_a_hosted_tool(cls, data: Any) -> Any:
        kind = data.get("type") if isinstance(data, dict) else None
        return {"type": kind, "name": "hosted"} if isinstance(kind, str) and kind.lower() not in _FIELDS else data

    def members(self) -> list["Member"]:
        inner, namespace = (self.tools, self) if self.type == "namespace" else ([self], None)
        ours = [tool for tool in inner if tool.type in ("function", "custom") and "direct" in tool.allowed_callers]
        return [Member(tool, namespace) for tool in ours]

    def echo(self) -> list[dict[str, Any]]:
        """As a response lists it, if the model was offered it."""
        if self.type not in _FIELDS:
            return []
        fields = self.model_dump(include={"type", "name", "description", *_FIELDS[self.type]})
        if self.type == "namespace":
            fields["tools"] = [each for tool in self.tools for each in tool.echo()]
        return [fields | ({"format": {"type": "text"}} if self.type == "custom" and self.format.type == "text" else {})]


@dataclass(frozen=True)
class Member:
    """A function or a custom tool, and its namespace."""

    tool: ResponseTool
    namespace: ResponseTool | None

    @property
    def name(self) -> str:
        """As the model knows it."""
        return qualified(self.namespace.name if self.namespace else "", self.tool.name)

    def as_tool(self) -> Tool:
        """A template has no place for a namespace's description, so its first tool carries it."""
        tool = self.tool
        form = self.tool.format
        pattern = None
        first = self.namespace is not None and self.namespace.tools[0] is tool
        texts = [self.namespace.description if self.namespace and first else "", tool.description]
        if tool.type == "custom" and form.type == "grammar":
            texts.append(f"`{INPUT}` must follow this {form.syntax} grammar:\n{form.definition}")
            pattern = form.definition if form.syntax == "regex" else lark_as_regex(form.definition, self.name)
        if tool.output_schema:
            texts.append(f"Its result follows this JSON schema: {json.dumps(tool.output_schema, ensure_ascii=False)}")
        description = "\n\n".join(filter(None, texts))
        if tool.type == "custom":
            return Tool.for_text(self.name, description, pattern)
        return Tool(self.name, description, tool.as_tool().parameters, tool.strict)


class ToolReference(Schema):
    """One to a hosted tool names nothing that the model was offered."""

    type: str
    name: str = ""
    namespace: str = ""


class ToolEntry(Schema):
    definition: ResponseTool | None = None
    reference: ToolReference | None = None


class ToolUpdate(Schema):
    add: list[ToolEntry] = Field(default=[], max_length=MAX_TOOLS)
    remove: list[ToolReference] = Field(default=[], max_length=MAX_TOOLS)
    replace: list[ToolEntry] | None = Field(default=None, max_length=MAX_TOOLS)


class ToolSet:
    """The tools that the model is offered, as the input items change them. A later definition replaces an earlier."""

    def __init__(self, tools: Iterable[ResponseTool]) -> None:
        self.offered: dict[str, Member] = {}
        self._known: dict[str, Member] = {}
        self._namespaces: dict[str, dict[str, Member]] = {}
        members = [member for tool in tools for member in tool.members()]
        self.add(members)
        if len(self.offered) < len(members):
            raise ApiError(400, "Two tools have the same name.", "tools")

    def add(self, members: Iterable[Member]) -> None:
        for member in members:
            self._known[member.name] = member
            self.offered[member.name] = member
            if member.namespace:
                self._namespaces.setdefault(member.namespace.name, {})[member.name] = member
        if len(self._known) > MAX_TOOLS:
            raise ApiError(400, f"There may be at most {MAX_TOOLS} tools.", "tools")

    def update(self, update: ToolUpdate) -> None:
        if update.replace is not None:
            self.offered = {}
        for reference in update.remove:
            for name in self._named_by(reference).keys() & self.offered.keys():
                del self.offered[name]
        for entry in (*(update.replace or ()), *update.add):
            if entry.definition:
                self.add(entry.definition.members())
            if entry.reference:
                self.offered |= self._named_by(entry.reference)

    def _named_by(self, reference: ToolReference) -> dict[str, Member]:
        if reference.type not in _FIELDS:
            return {}
        name = qualified(reference.namespace, reference.name)
        if reference.type == "namespace" and name in self._namespaces:
            return self._namespaces[name]
        if name not in self._known:
            raise ApiError(400, f"A configuration_update names {name!r:.140}, which is not in tools.", "input")
        return {name: self._known[name]}
