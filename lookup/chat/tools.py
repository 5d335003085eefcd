"""Tools, and the ways in which models write calls to them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Mapping[str, Any]  # a JSON schema
    strict: bool = False

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are written as: opener lead, then head arguments tail for each with the separator between, then end."""

    opener: str
    lead: str = ""
    head: str = '{"name": "%s", "arguments": '
    tail: str = "}"
    separator: str
    end: str = ""
    bare: bool = False  # The opener is optional, and an answer that starts with a call's object is a call.
    markers: tuple[str, ...]  # the parts that may be tokens of their own

    def start(self, name: str) -> str:
        """Everything before the first call's arguments."""
        return ("" if self.bare else self.opener) + self.lead + self.head % name

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        written = (self.head % name + json.dumps(value, ensure_ascii=False) + self.tail for name, value in calls)
        return self.opener + self.lead + self.separator.join(written) + self.end


HERMES = CallFormat(
    opener="<tool_call>",
    lead="\n",
    separator="\n</tool_call>\n<tool_call>\n",
    end="\n</tool_call>",
    markers=("<tool_call>", "</tool_call>"),
)
LLAMA = CallFormat(
    opener="<|python_tag|>",
    head='{"name": "%s", "parameters": ',
    separator="; ",
    bare=True,
    markers=("<|python_tag|>",),
)
MISTRAL = CallFormat(opener="[TOOL_CALLS]", lead="[", separator=", ", end="]", markers=("[TOOL_CALLS]",))
MISTRAL_NAMED = CallFormat(
    opener="[TOOL_CALLS]",
    head="%s[ARGS]",
    tail="",
    separator="[TOOL_CALLS]",
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
)
FORMATS = (HERMES, MISTRAL, replace(MISTRAL, lead=" ["), MISTRAL_NAMED, LLAMA)
