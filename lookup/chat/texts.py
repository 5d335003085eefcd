"""Changes to the text of messages."""

from collections.abc import Sequence

from lookup.chat.capabilities import Message

FILLER = "..."  # a turn that a template insists on. Some refuse an empty one.


def joined(messages: Sequence[Message], gap: str = "\n\n") -> Message:
    """One message with all their texts. Any other field is the last message's that has it."""
    fields = {key: value for message in messages for key, value in message.items()}
    for key in ("content", "reasoning_content"):
        if key in fields:
            fields[key] = gap.join(message[key] for message in messages if message.get(key))
    return fields


def with_name_in_text(message: Message) -> Message:
    """With its `name` in front of its text, and no longer in a field."""
    rest = {key: value for key, value in message.items() if key != "name"}
    name = message.get("name")
    if name and name != message["role"] and message["content"]:
        rest["content"] = f"{name}: {message['content']}"
    return rest
