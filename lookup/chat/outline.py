"""A call to each of a request's tools with its values left blank, which speculation drafts a call's markup from."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from lookup.chat.formats.base import Format
from lookup.chat.schema import Schema
from lookup.chat.tools import Tool
from lookup.limits import MAX_OUTLINE_LENGTH, OUTLINE_BLANK

_MAX_PARAMETERS = 32  # of one tool


def call_outline(tools: Sequence[Tool], form: Format) -> str | None:
    """Tools past MAX_OUTLINE_LENGTH are left out."""
    outline = ""
    for tool in tools:
        schema = Schema(tool.parameters, tool.parameters)
        parameters = islice(schema.get("properties", dict, {}).items(), _MAX_PARAMETERS)
        values = {key: _blank(schema.part(node)) for key, node in parameters}
        outline += form.write([(tool.name, values)]) + OUTLINE_BLANK
        if len(outline) >= MAX_OUTLINE_LENGTH:
            break
    return outline[:MAX_OUTLINE_LENGTH] or None


def _blank(parameter: Schema) -> Any:
    """Formats put quotes or other markup around a string. A parameter with no one type is taken for a string."""
    return OUTLINE_BLANK if parameter.get("type", str, "string") == "string" else int(OUTLINE_BLANK)
