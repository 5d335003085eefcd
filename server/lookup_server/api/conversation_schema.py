"""Messages and tools, which every route that takes a conversation shares."""

import json
import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, model_validator

from lookup import RequestError
from lookup.chat.constraints import Constraint, Json
from lookup.chat.conversation import Chat
from lookup.chat.tools import Tool
from lookup_server.api.attachments import attach_images
from lookup_server.api.content_schema import Content, TextPart, note, template_content
from lookup_server.api.job import Job
from lookup_server.api.reasoning_schema import OutputFormat, ReasoningFields
from lookup_server.api.sampling_schema import SamplingRequest
from lookup_server.api.service import Service
from lookup_server.api.unsupported import EMPTY
from lookup_server.http.body import Schema, check_fields, lower
from lookup_server.http.errors import ApiError

MAX_MESSAGES = 10_000
MAX_TOOLS = 512

_RUNNABLE = (None, "function", "custom")
_VERBOSITY_INSTRUCTIONS = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}

Verbosity = Annotated[Literal["low", "medium", "high"] | None, lower]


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
    unsupported = {"function_call": EMPTY}

    role: Annotated[Literal["system", "developer", "user", "assistant", "tool"], lower]
    content: Content = []
    name: str | None = None
    reasoning_content: str | None = Field(default=None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[ToolCall] = Field(default=[], fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _in_place_of_content(cls, data: Any) -> Any:
        """An earlier answer may have been a refusal, or spoken."""
        if isinstance(data, dict) and not data.get("content") and (data.get("refusal") or data.get("audio")):
            return {**data, "content": data.get("refusal") or note("audio")}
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
        content = template_content(self.content)
        return {"role": role, "content": content, **message, **({"tool_calls": calls} if calls else {})}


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
                case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}} | {"name": str(name)}:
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


class ConversationRequest(SamplingRequest, ReasoningFields):
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    documents: list[dict[str, Any]] | None = None
    parallel_tool_calls: bool = True
    verbosity: Verbosity = None
    output_format: OutputFormat | None = None  # the name of `output_config.format` in Anthropic's beta

    def attach_images(self, service: Service) -> None:
        """Before any message is made of the request. For a model that reads only text, they all stay notes."""
        if service.tokenizer.images:
            attach_images(self, service.media)

    def chat(
        self,
        messages: Sequence[MessageBody],
        tools: Sequence[Tool],
        choice: ToolChoice,
        *,
        effort: str | None,
        parallel: bool = True,
        constraint: Constraint | None = None,
        verbosity: str | None = None,
        continues: bool = False,
    ) -> Chat:
        """The keyword arguments are what a route's own fields ask for. `continues` is only a default."""
        named = {tool.name: tool for tool in tools}
        if len(tools) > MAX_TOOLS:
            raise ApiError(400, f"There may be at most {MAX_TOOLS} tools.", "tools")
        if len(named) < len(tools):
            raise ApiError(400, "Two tools have the same name.", "tools")
        if unknown := [name for name in choice.names if name not in named]:
            raise ApiError(400, f"tool_choice names {unknown[0]!r:.140}, which is not in tools.", "tool_choice")
        if choice.mode == "required" and not tools:
            raise ApiError(400, "tool_choice requires a call, but there are no tools to call.", "tool_choice")
        variables = self.model_dump(
            include={"continue_final_message", "add_generation_prompt", "documents"}, exclude_none=True
        )
        if continues and not self.add_generation_prompt:
            variables.setdefault("continue_final_message", True)
        if self.reasoning.context == "current_turn":
            messages = _without_earlier_reasoning(messages)
        if instruction := _VERBOSITY_INSTRUCTIONS.get(verbosity or self.verbosity or ""):
            messages = _with_instruction(messages, instruction)
        output = self.output_config.format or self.output_format
        only_one = choice.mode == "required" and len(choice.names) == 1
        return Chat(
            messages=[message.for_template() for message in messages],
            tools=[] if choice.mode == "none" else [named[name] for name in dict.fromkeys(choice.names or named)],
            required=choice.mode == "required",
            parallel=parallel and self.parallel_tool_calls and not only_one,
            constraint=self.constraint(constraint, Json(output.value, "output_config.format") if output else None),
            effort=effort,
            variables=self.chat_template_kwargs | variables,
        )

    def prompt_tokens(self, service: Service, chat: Chat) -> list[int]:
        """What the model would be given."""
        return self.truncated(service.chat_format.render(chat), service.max_model_len)

    def job(self, service: Service, chat: Chat, messages_field: str, **sampling: Any) -> Job:
        try:
            prepared = service.chat_format.prepare(chat, self.must_fit)
        except RequestError as error:
            error.param = messages_field if error.param in ("prompt", "messages") else error.param
            raise
        grammar_field = "tools" if chat.required or chat.constraint is None else chat.constraint.param
        return Job(
            prompts=[self.truncated(prepared.prompt, service.max_model_len)],
            params=self.sampling_params(
                prepared.stop_ids,
                grammar=prepared.grammar,
                outline=prepared.outline,
                reasoning_markers=prepared.reasoning_markers,
                **sampling,
            ),
            stream=self.stream,
            new_parser=prepared.new_parser,
            markers=prepared.markers if self.skip_special_tokens else None,
            keeps_stop_string=self.include_stop_str_in_output,
            max_calls=math.inf if chat.parallel else 1,
            fields={"prompt": messages_field, "grammar": grammar_field},
        )


def _without_earlier_reasoning(messages: Sequence[MessageBody]) -> list[MessageBody]:
    turn = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    return [*(message.model_copy(update={"reasoning_content": None}) for message in messages[:turn]), *messages[turn:]]


def _with_instruction(messages: Sequence[MessageBody], instruction: str) -> list[MessageBody]:
    """At the end of the system prompt."""
    part = TextPart(text=instruction)
    if messages and messages[0].role in ("system", "developer"):
        return [messages[0].model_copy(update={"content": [*messages[0].content, part]}), *messages[1:]]
    return [MessageBody(role="system", content=[part]), *messages]
