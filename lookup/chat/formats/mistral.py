"""Mistral: [TOOL_CALLS]f[ARGS]{...} since Ministral 3, and before that a JSON list of calls."""

from dataclasses import replace

from lookup.chat.formats.base import Format, Thinking
from lookup.chat.syntax.calls import JSON, NamedCall, ObjectCall

NAMED = Format(
    name="mistral",
    opener="[TOOL_CALLS]",
    call=NamedCall("%s[ARGS]", JSON, after_name=r"(?:\[CALL_ID\]\w{0,64})?(?:\[ARGS\]|(?=\{))"),
    separator="[TOOL_CALLS]",
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    thinking=Thinking("[THINK]", "[/THINK]"),
)
LISTED = replace(NAMED, name="mistral-list", lead="[", call=ObjectCall(), separator=", ", end="]")
FORMATS = (NAMED, LISTED, replace(LISTED, lead=" ["))
