"""The input items of the Responses API, which become chat messages."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from lookup.chat.tools import INPUT
from lookup_server.api.content_schema import Content, Medium, TextPart, as_json_text, joined, note
from lookup_server.api.conversation_schema import MAX_TOOLS, FunctionCall, MessageBody, ToolCall, Verbosity, qualified
from lookup_server.api.openai.format_schema import Format
from lookup_server.api.openai.responses_tools import ResponseTool, ToolUpdate
from lookup_server.api.reasoning_schema import Reasoning
from lookup_server.http.body import Schema, lower

_NEEDED = {
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("call_id", "name"),
    "custom_tool_call": ("call_id", "name"),
    "function_call_output": ("output",),
    "custom_tool_call_output": ("output",),
    "additional_tools": ("tools",),
    "tool_search_output": ("tools",),
    "configuration_update": (),
}
# Calls that OpenAI runs itself. The item holds the result too.
_HOSTED_CALLS = ("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call", "mcp_call")
_RESULT_FIELDS = ("status", "results", "result", "outputs", "output", "error")
_NOTICES = (
    *("agent_message", "current_time_reminder", "reasoning_deadline"),
    *("mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
)
_BOOKKEEPING = ("type", "id", "call_id", "caller", "agent")


def _as_plain_item(kind: str, data: dict[str, Any]) -> dict[str, Any]:
    """No template knows OpenAI's own tools, so the model is shown their calls as those of functions, in JSON."""
    call_id = data.get("call_id") or data.get("id") or ""
    call = {"type": "function_call", "call_id": call_id, "name": kind.removesuffix("_call")}
    if kind in _HOSTED_CALLS:
        result = {name: data[name] for name in _RESULT_FIELDS if name in data}
        if kind == "image_generation_call" and result.get("result"):
            result["result"] = note("image")
        arguments = as_json_text(data, without=(*_BOOKKEEPING, *_RESULT_FIELDS))
        return {**call, "type": "hosted_call", "arguments": arguments, "output": as_json_text(result, without=())}
    if kind.endswith("_call") or kind == "program":
        return {**call, "arguments": as_json_text(data, without=(*_BOOKKEEPING, "status"))}
    if kind.endswith("_output"):
        output: dict[str, Any] = {"text": as_json_text(data, without=_BOOKKEEPING)}
        match data.get("output"):
            case {"type": "computer_screenshot"}:
                output["medium"] = Medium("computer_screenshot", data["output"])
        return {"type": "function_call_output", "call_id": call_id, "output": [output]}
    if kind in _NOTICES:
        return {"type": "notice", "content": f"{kind}: {as_json_text(data, without=_BOOKKEEPING)}"}
    if kind == "compaction":
        return {"type": "notice", "content": "[The conversation before this point was left out.]"}
    if kind == "item_reference":
        raise ValueError("item_reference is not supported: this server stores nothing. Send the item itself")
    raise ValueError(f"items of type {kind!r:.40} are not supported")


class Text(Schema):
    format: Format | None = None
    verbosity: Verbosity = None


class Item(Schema):
    type: str = "message"
    role: Annotated[Literal["system", "developer", "user", "assistant"], lower] = "assistant"
    content: Content = []
    summary: Content = []
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str = ""
    input: str = ""
    output: Content = []
    tools: list[ResponseTool] = Field(default=[], max_length=MAX_TOOLS)
    # These three are a configuration update's. `tool_update` is sent as `tools`.
    tool_update: ToolUpdate | None = None
    reasoning: Reasoning = Reasoning()
    text: Text = Text()

    @model_validator(mode="before")
    @classmethod
    def _known(cls, data: Any) -> Any:
        if not isinstance(data, dict) or not isinstance(kind := data.get("type") or "message", str):
            return data
        if kind == "configuration_update":
            return {**data, "tools": None, "tool_update": data.get("tools")}
        if kind in _NEEDED:
            return {**data, "tool_update": None, "reasoning": None, "text": None}
        return _as_plain_item(kind, data)

    @model_validator(mode="after")
    def _complete(self) -> "Item":
        if missing := [name for name in _NEEDED.get(self.type, ()) if name not in self.model_fields_set]:
            raise ValueError(f"{missing[0]} is required in an item of type {self.type}")
        return self

    @property
    def is_call(self) -> bool:
        return self.type.endswith("_call")

    @property
    def is_output(self) -> bool:
        return self.type.endswith("_output")

    @property
    def speaker(self) -> str:
        """Its role, "tool" for a call or a result, or else its type."""
        if self.is_call or self.is_output:
            return "tool"
        return self.role if self.type == "message" else self.type

    def as_call(self) -> ToolCall:
        arguments = {INPUT: self.input} if self.type == "custom_tool_call" else self.arguments
        function = FunctionCall(name=qualified(self.namespace, self.name), arguments=arguments)
        return ToolCall(id=self.call_id, function=function)

    def as_result(self, call_id: str) -> MessageBody:
        content = self.output
        if self.type == "tool_search_output":
            names = [member.name for tool in self.tools for member in tool.members()]
            content = [TextPart(text=f"Tools found: {', '.join(names) or 'none'}")]
        return MessageBody(role="tool", content=content, tool_call_id=call_id or None)


class _Conversation:
    """The reasoning, text and calls of one answer are several items, and one message."""

    def __init__(self) -> None:
        self.messages: list[MessageBody] = []
        self._answer: dict[str, Any] = {}
        self._hosted_results: list[MessageBody] = []  # They follow the answer that has their calls.
        self._unanswered: dict[str, str] = {}  # the names of the last answer's calls, by id

    def add(self, item: Item) -> None:
        is_text = item.speaker == "assistant"
        if not item.is_call and (not is_text or "content" in self._answer or self._hosted_results):
            self.end_answer()
        if is_text:
            self._answer["content"] = item.content
        elif item.is_call:
            self._answer.setdefault("tool_calls", []).append(item.as_call())
            if item.type == "hosted_call":
                self._hosted_results.append(item.as_result(item.call_id))
        elif item.type == "reasoning":
            self._answer["reasoning_content"] = joined(item.content or item.summary)
        elif item.is_output:
            self._add_result(item.as_result(item.call_id or self._call_id(qualified(item.namespace, item.name))))
        else:
            self.messages.append(MessageBody(role="user" if item.type == "notice" else item.role, content=item.content))

    def end_answer(self) -> None:
        if self._answer:
            answer = MessageBody(role="assistant", **self._answer)
            self.messages.append(answer)
            self._unanswered = {call.id: call.function.name for call in answer.tool_calls[:MAX_TOOLS]}
        for result in self._hosted_results:
            self._add_result(result)
        self._answer = {}
        self._hosted_results = []

    def _add_result(self, result: MessageBody) -> None:
        self.messages.append(result)
        self._unanswered.pop(result.tool_call_id or "", None)

    def _call_id(self, name: str) -> str:
        """An output with no id answers the first open call, or the first of the name that it gives."""
        return next((call_id for call_id, called in self._unanswered.items() if name in ("", called)), "")


def as_messages(items: Sequence[Item]) -> list[MessageBody]:
    conversation = _Conversation()
    for item in items:
        if item.type not in ("additional_tools", "configuration_update"):
            conversation.add(item)
    conversation.end_answer()
    return conversation.messages
