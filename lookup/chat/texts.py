"""Changes to the text of messages."""

from collections.abc import Mapping, Sequence
from typing import Any

from lookup.chat.capabilities import Message
from lookup.errors import RequestError
from lookup.text.image_parts import joined_texts

FILLER = "..."  # a turn that a template insists on. Some refuse an empty one.


def joined(messages: Sequence[Message], gap: str = "\n\n") -> Message:
    """One message with all their texts. Any other field is the last message's that has it."""
    fields = {key: value for message in messages for key, value in message.items()}
    for key in ("content", "reasoning_content"):
        if key in fields:
            fields[key] = gap.join(message[key] for message in messages if message.get(key))
    return fields


def with_content_as_text(message: Mapping[str, Any]) -> Message:
    """With its parts joined, if it has any. Its images must have been taken out."""
    parts = message.get("content")
    if not isinstance(parts, list | tuple):
        return dict(message)
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        raise RequestError("A message's parts must be text or images.", "messages", "unsupported_content")
    return {**message, "content": joined_texts([part["text"] for part in parts])}


def with_name_in_text(message: Message) -> Message:
    """With its `name` in front of its text, and no longer in a field."""
    rest = {key: value for key, value in message.items() if key != "name"}
    name = message.get("name")
    if name and name != message["role"] and message["content"]:
        rest["content"] = f"{name}: {message['content']}"
    return rest
