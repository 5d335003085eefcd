"""Reads what callers give `LLM`: one input or many, messages and tools in OpenAI's form, and schemas."""

import contextlib
import itertools
import json
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lookup.chat.constraints import Json
from lookup.chat.tools import Tool
from lookup.errors import RequestError
from lookup.offline.llm_outputs import Schema

_ROLES = ("system", "user", "assistant", "tool")


def as_prompts(given: Any) -> Iterable[Any]:
    if isinstance(given, np.ndarray):
        given = given.tolist()
    is_one = (
        isinstance(given, str | Mapping) or not isinstance(given, Iterable) or _starts_with(given, numbers.Integral)
    )
    return [given] if is_one else given


def as_conversations(given: Any) -> Iterable[Any]:
    is_one = isinstance(given, str | Mapping) or not isinstance(given, Iterable) or _starts_with(given, Mapping)
    return [given] if is_one else given


def _starts_with(given: object, kind: type) -> bool:
    return isinstance(given, Sequence) and len(given) > 0 and isinstance(given[0], kind)


def with_settings(inputs: Iterable[Any], **settings: Any) -> Iterator[tuple[Any, ...]]:
    """Each input with its value of each setting. A list or a tuple has one for each, and anything else is shared."""
    columns = [iter(each) if isinstance(each, list | tuple) else itertools.repeat(each) for each in settings.values()]
    lengths = {name: len(each) for name, each in settings.items() if isinstance(each, list | tuple)}

    def require_length(count: int, more: bool = False) -> None:
        for name, length in lengths.items():
            if length == count if more else length != count:
                inputs = "more inputs" if more else f"{count} inputs"
                raise RequestError(f"{name} has {length} items for {inputs}. Pass one, or one for each.", name)

    if isinstance(inputs, Sequence):
        require_length(len(inputs))
    count = 0
    for item in inputs:
        require_length(count, more=True)
        yield item, *map(next, columns)
        count += 1
    require_length(count)


def read_prompt(prompt: Any) -> str | list[int]:
    """Text or token ids, either of which may be in one of vLLM's dicts."""
    if isinstance(prompt, Mapping):
        if prompt.keys() - {"prompt", "prompt_token_ids"}:
            raise RequestError("A prompt's dict takes `prompt` or `prompt_token_ids`. For pictures, use `chat`.")
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, list | tuple | np.ndarray) and all(isinstance(each, numbers.Integral) for each in prompt):
        return [int(token) for token in prompt]
    raise RequestError(f"Expected a string or a list of token ids, not {prompt!r:.60}.")


def read_schema(schema: Schema | None) -> Json | None:
    if schema is None:
        return None
    if isinstance(schema, Mapping):
        return Json(schema, "schema")
    if not hasattr(schema, "model_json_schema"):
        raise RequestError(
            f"schema must be a JSON schema as a dict, or a Pydantic class, not {schema!r:.60}.", "schema"
        )
    root = schema.model_json_schema()
    for node in (root, *root.get("$defs", {}).values()):
        if "properties" in node:
            node.setdefault("additionalProperties", False)  # The class would drop other keys, so none is generated.
    return Json(root, "schema")


def read_tools(tools: Sequence[Mapping[str, Any]], choice: str) -> list[Tool]:
    """Those that `choice` allows."""
    named: dict[str, Tool] = {}
    for index, tool in enumerate(tools):
        match tool.get("function", tool) if isinstance(tool, Mapping) else None:
            case {"name": str(name), **rest} if name not in named:
                description: Any = rest.get("description") or ""
                parameters: Any = rest.get("parameters") or {"type": "object", "properties": {}}
                named[name] = Tool(name, description, parameters, bool(rest.get("strict")))
            case _:
                raise RequestError(f"tools[{index}] must be a function in OpenAI's form, with its own name.", "tools")
    if choice == "none":
        return []
    if choice == "auto" or (choice == "required" and named):
        return list(named.values())
    if not isinstance(choice, str) or choice not in named:
        message = f"tool_choice must be auto or none, or with tools, required or a tool's name. It is {choice!r:.60}."
        raise RequestError(message, "tool_choice")
    return [named[choice]]


def read_conversation(messages: Any) -> list[dict[str, Any]]:
    """From OpenAI's form to transformers'."""
    if not isinstance(messages, list | tuple) or not messages:
        example = '[{"role": "user", "content": "Hello"}]'
        raise RequestError(f"A conversation is a list of messages, such as {example}, not {messages!r:.60}.")
    return [_read_message(message, index) for index, message in enumerate(messages)]


def _read_message(message: Any, index: int) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise RequestError(f"Message {index} must be a dict with a role and content, not {message!r:.60}.")
    role = str(message.get("role")).lower().replace("developer", "system")
    if role not in _ROLES:
        raise RequestError(f"The role of message {index} must be one of {', '.join(_ROLES)}, not {role!r:.40}.")
    content = (message.get("content") or "") if role == "assistant" else message.get("content")
    if not isinstance(content, str | list | tuple):
        raise RequestError(f"The content of message {index} must be a string or a list of parts, not {content!r:.60}.")
    fields = {
        "name": message.get("name"),
        "tool_call_id": message.get("tool_call_id"),
        "reasoning_content": message.get("reasoning_content") or message.get("reasoning"),
        "tool_calls": [_read_call(call, index) for call in message.get("tool_calls") or ()],
    }
    return {"role": role, "content": content, **{name: value for name, value in fields.items() if value}}


def _read_call(call: Any, index: int) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name), **function}}:
            arguments = function.get("arguments") or {}
            if isinstance(arguments, str):
                with contextlib.suppress(ValueError):  # Those of a call that broke off stay a string.
                    arguments = json.loads(arguments)
            return {"id": call.get("id", ""), "type": "function", "function": {"name": name, "arguments": arguments}}
    raise RequestError(f"A tool call of message {index} has no `function` with a `name`.")
