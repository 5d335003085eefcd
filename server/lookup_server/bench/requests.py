"""A line of a prompts file, as the request that it stands for."""

import functools
import json
from typing import Any

from lookup.offline.reading import RecordedChat, is_function, listed

LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "num_predict")
# The measurement sets these, or they belong to the server that the line was recorded on.
_OWN_FIELDS = {
    *LIMITS,
    *("messages", "n", "n_cmpl", "stream", "stream_options", "cache_salt", "cache_prompt", "speculation", "model"),
}
# A data set's columns. As fields they belong to other routes, or are objects.
_COLUMNS = {"prompt", "text", "system", "input", "instructions", "content", "conversation", "tokens", "background"}
_TEXT_COLUMNS = ("reasoning", "thinking", "prediction")


def request_fields(chat: RecordedChat) -> dict[str, Any]:
    """The line's fields that a chat request can have. A data set's other columns would make some servers refuse it."""
    if chat.fields.get("n", 1) != 1:
        raise ValueError("`n` must be 1, since one answer is timed")
    fields = {
        key: value
        for key, value in chat.fields.items()
        if key in _chat_fields() and key != "tools" and not (key in _TEXT_COLUMNS and isinstance(value, str))
    }
    if tools := listed(chat.fields, "tools"):
        fields["tools"] = [_tool(tool) for tool in tools]
    for key, value in fields.items():
        try:
            json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
        except ValueError:
            raise ValueError(f"`{key}` holds NaN, Infinity or a lone surrogate, which can't be sent") from None
    return fields


def request_message(message: dict[str, Any]) -> dict[str, Any]:
    """From transformers' form to OpenAI's, in which a call's arguments are JSON text."""
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        calls.append({**call, "function": {**call["function"], "arguments": text}})
    return {**message, "tool_calls": calls} if calls else message


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Data sets often list a function without the object around it."""
    if not is_function(tool):
        return tool
    function = tool.get("function") or {key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": function}


@functools.cache
def _chat_fields() -> frozenset[str]:
    """What this server honours or refuses, which includes OpenAI's, vLLM's and llama-server's."""
    from lookup_server.api.openai.chat_schema import ChatRequest

    return frozenset([*ChatRequest.model_fields, *ChatRequest.unsupported]) - _OWN_FIELDS - _COLUMNS
