"""A tool that a model may call."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

INPUT = "input"


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Mapping[str, Any]  # a JSON schema
    strict: bool = False
    takes_text: bool = False  # Its one argument is INPUT, and a call to it is reported as that text alone.
    pattern: str | None = None  # what that text must match. The model is not shown it.

    @classmethod
    def for_text(cls, name: str, description: str, pattern: str | None) -> "Tool":
        """Templates know only functions, so a tool that takes free text is a function of one string."""
        parameters = {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}
        return cls(name, description, parameters, strict=pattern is not None, takes_text=True, pattern=pattern)

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    def arguments_schema(self) -> dict[str, Any]:
        schema = {**self.parameters, "type": "object"}
        if self.pattern is not None:
            text = {"type": "string", "contentMediaType": "text/plain", "pattern": f"^(?:{self.pattern})$"}
            schema["properties"] = {INPUT: text}
        if "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref", "patternProperties"}:
            schema.setdefault("additionalProperties", False)  # A function takes no argument that it doesn't name.
        return schema
