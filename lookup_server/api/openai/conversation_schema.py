"""Messages, tools and formats, which chat completions, responses and /tokenize share."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from lookup import RequestError
from lookup.chat.conversation import Chat
from lookup.chat.tools import Tool
from lookup_server.api.generation import Job
from lookup_server.api.openai.sampling_schema import Content, SamplingRequest
from lookup_server.api.service import Service
from lookup_server.http.body import Schema, check_fields, lower
from lookup_server.http.errors import ApiError

MAX_MESSAGES = 10_000
MAX_TOOLS = 512


def joined(content: Content) -> str:
    return "\n".join(part.text for part in content)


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
    reasoning_content: str | None = None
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


def _only_functions(tool: Any) -> Any:
    if isinstance(tool, dict) and tool.get("type") not in (None, "function"):
        raise ValueError(f"tools of type {tool['type']!r:.40} are not supported, only functions")
    return tool


only_functions = BeforeValidator(_only_functions)


class ToolChoice(Schema):
    """Read from any of OpenAI's forms. Empty `names` allow every tool."""

    mode: Annotated[Literal["none", "auto", "required"], lower] = "auto"
    names: list[str] = []

    @model_validator(mode="before")
    @classmethod
    def _from_openai(cls, choice: Any) -> Any:
        def name_of(tool: Any) -> str:
            match _only_functions(tool):
                case {"function": {"name": str(name)}} | {"name": str(name)}:
                    return name
            raise ValueError("Input should be none, auto, required, or a function with its name")

        match choice:
            case str(mode):
                return {"mode": mode}
            case {"allowed_tools": {"mode": mode, "tools": [_, *_] as tools}} | {
                "mode": mode,
                "tools": [_, *_] as tools,
            }:
                return {"mode": mode, "names": [name_of(tool) for tool in tools]}
        return {"mode": "required", "names": [name_of(choice)]}


class JsonSchema(Schema):
    name: str = "answer"
    value: dict[str, Any] = Field(default={}, alias="schema")


FormatType = Annotated[Literal["text", "json_object", "json_schema"], lower]


class ConversationRequest(SamplingRequest):
    tool_choice: ToolChoice = ToolChoice.model_validate("auto")
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    def chat(
        self,
        messages: Sequence[MessageBody],
        functions: Sequence[Function],
        schema: Mapping[str, Any] | None = None,
        **variables: Any,
    ) -> Chat:
        tools, choice = {function.name: function.as_tool() for function in functions}, self.tool_choice
        if len(tools) < len(functions):
            raise ApiError(400, "Two tools have the same name.", "tools")
        if unknown := [name for name in choice.names if name not in tools]:
            raise ApiError(400, f"tool_choice names {unknown[0]!r:.140}, which is not in tools.", "tool_choice")
        if choice.mode == "required" and not tools:
            raise ApiError(400, "tool_choice requires a call, but there are no tools.", "tool_choice")
        offered = [] if choice.mode == "none" else [tools[name] for name in dict.fromkeys(choice.names or tools)]
        return Chat(
            messages=[message.for_template() for message in messages],
            tools=offered,
            required=choice.mode == "required",
            parallel=self.parallel_tool_calls and not (choice.mode == "required" and len(choice.names) == 1),
            schema=schema,
            variables={**self.chat_template_kwargs, **{name: value for name, value in variables.items() if value}},
        )

    def job(self, service: Service, chat: Chat, fields: Mapping[str, str], **sampling: Any) -> Job:
        """`fields` has this API's names for `messages` and `response_format`."""
        grammar_field = "tools" if chat.required or chat.schema is None else fields["response_format"]
        try:
            turn = service.chat_format.prepare(chat)
        except RequestError as error:
            error.param = fields.get("messages" if error.param == "prompt" else error.param or "", error.param)
            raise
        return Job(
            prompts=[turn.prompt],
            params=self.sampling_params(grammar=turn.grammar, **sampling),
            stream=self.stream,
            new_parser=turn.new_parser,
            markers=turn.markers,
            max_calls=math.inf if chat.parallel else 1,
            fields={"prompt": fields["messages"], "grammar": grammar_field},
        )


def schema_of(kind: str, schema: JsonSchema | None, param: str) -> Mapping[str, Any] | None:
    if kind != "json_schema":
        return {"type": "object"} if kind == "json_object" else None
    if schema is None or "value" not in schema.model_fields_set:
        raise ApiError(400, f"{param} is required for the type json_schema.", param)
    return schema.value
