"""Llama 3: {"name": ..., "parameters": ...}, with or without <|python_tag|>."""

from lookup.chat.formats.base import Format
from lookup.chat.syntax.calls import ObjectCall

FORMATS = (
    Format(
        name="llama3",
        opener="<|python_tag|>",
        call=ObjectCall("parameters", needs_arguments=True),
        separator="; ",
        bare=True,
        markers=("<|python_tag|>",),
        stops=("<|eom_id|>",),
    ),
)
