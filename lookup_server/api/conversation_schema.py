"""Messages and tools, which every route that takes a conversation shares."""

import json
import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, model_validator

from lookup import RequestError
from lookup.chat.constraints import Constraint
from lookup.chat.conversation import Chat
from lookup.chat.tools import Tool
from lookup_server.api.job import Job
from lookup_server.api.sampling_schema import Content, SamplingRequest
from lookup_server.api.service import Service
from lookup_server.http.body import Schema, check_fields, lower
from lookup_server.http.errors import ApiError

MAX_MESSAGES = 10_000
MAX_TOOLS = 512

_RUNNABLE = (None, "function", "custom")


def joined(content: Content) -> str:
    return "\n".join(part.text for part in content)


def qualified(namespace: str, name: str) -> str:
    """Templates have no namespaces, so a tool's is part of the name that the model sees."""
    return f"{namespace}.{name}" if namespace else name


class FunctionCall(Schema):
    name: str
    arguments: Any = ""

    def for_template(self) -> dict[str, Any]:
        """Templates encode the arguments themselves. A string that is no JSON, as of a call that was cut, stays."""
        try:
            arguments = (
                json.loads(self.arguments.strip() or "{}") if isinstance(self.arguments, str) else self.arguments
            )
        except (ValueError, RecursionError):
            arguments = self.arguments
        check_fields({"arguments": arguments})
        return {"name": self.name, "arguments": arguments}


class ToolCall(Schema):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class MessageBody(Schema):
    role: Annotated[Literal["system", "developer", "user", "assistant", "tool"], lower]
    content: Content = []
    name: str | None = None
    reasoning_content: str | None = Field(default=None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[ToolCall] = Field(default=[], fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _no_legacy_calls(cls, data: Any) -> Any:
        for name in ("function_call", "audio"):
            if isinstance(data, dict) and data.get(name):
                raise ValueError(f"{name} is not supported")
        return data

    @model_validator(mode="after")
    def _fits_the_role(self) -> "MessageBody":
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("content is required")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError("Only an assistant's message can have tool_calls")
        return self

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
        calls = [
            {"id": call.id, "type": call.type, "function": call.function.for_template()} for call in self.tool_calls
        ]
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": joined(self.content), **message, **({"tool_calls": calls} if calls else {})}


class Function(Schema):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False

    def as_tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters or {"type": "object", "properties": {}}, self.strict)


class ToolChoice(Schema):
    """Read from any of OpenAI's forms. Empty `names` allow every tool."""

    mode: Annotated[Literal["none", "auto", "required"], lower] = "auto"
    names: list[str] = []

    @model_validator(mode="before")
    @classmethod
    def _from_openai(cls, choice: Any) -> Any:
        def name_of(tool: Any) -> str:
            match tool:
                case {"type": str(kind)} if kind not in _RUNNABLE:
                    raise ValueError(f"it demands a tool of type {kind!r:.40}, which this server can't run")
                case {"function": {"name": str(name)}} | {"name": str(name)}:
                    return qualified(str(tool.get("namespace") or ""), name)
            raise ValueError("Input should be none, auto, required, or a function with its name")

        match choice:
            case str(mode):
                return {"mode": mode}
            case {"allowed_tools": {"mode": mode, "tools": [_, *_] as tools}} | {
                "mode": mode,
                "tools": [_, *_] as tools,
            }:
                ours = [each for each in tools if not isinstance(each, dict) or each.get("type") in _RUNNABLE]
                if not ours and mode == "auto":
                    return {"mode": "none"}
                return {"mode": mode, "names": [name_of(tool) for tool in ours or tools]}
        return {"mode": "required", "names": [name_of(choice)]}


class ConversationRequest(SamplingRequest):
    chat_template_kwargs: dict[str, Any] = {}

    def chat(
        self,
        messages: Sequence[MessageBody],
        tools: Sequence[Tool],
        choice: ToolChoice,
        *,
        parallel: bool,
        constraint: Constraint | None,
        effort: str | None,
        **variables: Any,
    ) -> Chat:
        """`variables` are for the template, but for those that are None."""
        named = {tool.name: tool for tool in tools}
        if len(tools) > MAX_TOOLS:
            raise ApiError(400, f"There may be at most {MAX_TOOLS} tools.", "tools")
        if len(named) < len(tools):
            raise ApiError(400, "Two tools have the same name.", "tools")
        if unknown := [name for name in choice.names if name not in named]:
            raise ApiError(400, f"tool_choice names {unknown[0]!r:.140}, which is not in tools.", "tool_choice")
        if choice.mode == "required" and not tools:
            raise ApiError(400, "tool_choice requires a call, but there are no tools to call.", "tool_choice")
        return Chat(
            messages=[message.for_template() for message in messages],
            tools=[] if choice.mode == "none" else [named[name] for name in dict.fromkeys(choice.names or named)],
            required=choice.mode == "required",
            parallel=parallel and not (choice.mode == "required" and len(choice.names) == 1),
            constraint=self.constraint(constraint),
            effort=effort,
            variables=self.chat_template_kwargs | {name: v for name, v in variables.items() if v is not None},
        )

    def job(self, service: Service, chat: Chat, messages_field: str, **sampling: Any) -> Job:
        try:
            turn = service.chat_format.prepare(chat, self.must_fit)
        except RequestError as error:
            error.param = messages_field if error.param in ("prompt", "messages") else error.param
            raise
        grammar_field = "tools" if chat.required or chat.constraint is None else chat.constraint.param
        return Job(
            prompts=[self.truncated(turn.prompt, service.max_model_len)],
            params=self.sampling_params(
                turn.stop_ids, grammar=turn.grammar, reasoning_markers=turn.reasoning_markers, **sampling
            ),
            stream=self.stream,
            new_parser=turn.new_parser,
            markers=turn.markers if self.skip_special_tokens else None,
            keeps_stop_string=self.include_stop_str_in_output,
            max_calls=math.inf if chat.parallel else 1,
            fields={"prompt": messages_field, "grammar": grammar_field},
        )
