"""Gemma 4: <|tool_call>call:f{k:<|"|>v<|"|>}<tool_call|>, and a thought channel."""

from lookup.chat.formats.base import Format, Thinking
from lookup.chat.syntax.calls import NamedCall
from lookup.chat.syntax.literals import GemmaArguments
from lookup.chat.syntax.strings import GEMMA_QUOTE

FORMATS = (
    Format(
        name="gemma4",
        opener="<|tool_call>",
        call=NamedCall("call:%s", GemmaArguments(), "<tool_call|>"),
        separator="<|tool_call>",
        markers=("<|tool_call>", "<tool_call|>", GEMMA_QUOTE),
        stops=("<|tool_response>",),
        thinking=Thinking("<|channel>thought", "<channel|>"),
    ),
)
