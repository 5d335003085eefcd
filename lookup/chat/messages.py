"""Rewrites a conversation's tools, calls and results into what a chat template accepts."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from lookup.chat.tools import HERMES, Tool

Message = dict[str, Any]

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

When a function helps with the request, call it in exactly this form, and wait for its result:
{example}"""


def as_plain_text(messages: Sequence[Message], tools: Sequence[Tool], has_system_role: bool) -> list[Message]:
    """For a template that knows nothing of tools. They are described at the start, and called in the Hermes format."""
    plain: list[Message] = []
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            written = HERMES.write([(call["function"]["name"], call["function"]["arguments"]) for call in calls])
            plain.append({"role": "assistant", "content": f"{message['content']}\n{written}".lstrip()})
        elif message["role"] == "tool":
            earlier = plain.pop()["content"] + "\n" if index and messages[index - 1]["role"] == "tool" else ""
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            plain.append({"role": "user", "content": earlier + result})
        else:
            plain.append(message)
    if not tools:
        return plain

    instructions = _INSTRUCTIONS.format(
        tools="\n".join(json.dumps(tool.for_template()["function"], ensure_ascii=False) for tool in tools),
        example=HERMES.write([("function_name", {"argument_name": "value"})]),
    )
    first, *rest = plain
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{instructions}"}, *rest]
    if has_system_role:
        return [{"role": "system", "content": instructions}, *plain]
    return [{**first, "content": f"{instructions}\n\n{first['content']}"}, *rest]


def with_short_ids(messages: Sequence[Message]) -> list[Message]:
    """Mistral's templates insist on call ids of nine letters and digits."""

    def shorten(item: Message, key: str) -> Message:
        return {**item, key: hashlib.sha256(item[key].encode()).hexdigest()[:9]} if key in item else item

    return [
        {**message, "tool_calls": [shorten(call, "id") for call in message["tool_calls"]]}
        if "tool_calls" in message
        else shorten(message, "tool_call_id")
        for message in messages
    ]


def with_single_calls(messages: Sequence[Message]) -> list[Message]:
    """Llama 3's templates insist on one call to a message."""
    single = []
    for message in messages:
        single += [{**message, "tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]
    return single
