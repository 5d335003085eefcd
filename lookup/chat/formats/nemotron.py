"""Nemotron Nano 2 and its kin: a JSON list of calls within <TOOLCALL>. Nemotron 3 has Qwen3-Coder's format."""

from lookup.chat.formats.base import Format
from lookup.chat.syntax.calls import ObjectCall

FORMATS = (
    Format(
        name="nemotron",
        opener="<TOOLCALL>",
        lead="[",
        call=ObjectCall(),
        separator=", ",
        end="]</TOOLCALL>",
        markers=("<TOOLCALL>", "</TOOLCALL>"),
    ),
)
