"""Hermes, Qwen2.5, Qwen3, SmolLM3 and Granite 4. A model with no format of its own is taught this one."""

from lookup.chat.formats.base import Format
from lookup.chat.syntax.calls import ObjectCall

HERMES = Format(
    name="hermes",
    opener="<tool_call>",
    lead="\n",
    call=ObjectCall(),
    separator="\n</tool_call>\n<tool_call>\n",
    end="\n</tool_call>",
    markers=("<tool_call>", "</tool_call>"),
)
FORMATS = (HERMES,)
