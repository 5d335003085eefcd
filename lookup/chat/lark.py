"""Writes the grammar of an answer that must be JSON or tool calls, in llguidance's Lark syntax."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lookup.chat.reply import END_THINK, THINK
from lookup.chat.tools import CallFormat, Tool
from lookup.errors import RequestError

MAX_SCHEMA_DEPTH = 64
MAX_SCHEMA_VALUES = 10_000
# llguidance recurses along `$ref` chains, and a full stack kills the process. This holds MAX_SCHEMA_VALUES.
STACK_BYTES = 128 * 2**20

# With one layout, everything between two values is forced, and a model can't get lost in white space.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Lark:
    """Each method adds rules and returns an expression. `marker_id` gives the token that a marker is, if it is one."""

    def __init__(self, marker_id: Callable[[str], int | None]) -> None:
        self._marker_id = marker_id
        self._rules = ["TEXT: /(?s:.+)/"]
        self._values = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def json(self, schema: Mapping[str, Any], param: str, lenient: bool = False) -> str:
        """`lenient` passes over the keywords that can't be enforced."""
        self._measure(schema, param, 1)
        options = {**_LAYOUT, "lenient": lenient, "coerce_one_of": lenient}
        return self._rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def calls(self, form: CallFormat, tools: Sequence[Tool], parallel: bool, after_text: bool = False) -> str:
        def literal(text: str) -> str:
            parts = re.split(f"({'|'.join(map(re.escape, form.markers))})", text)
            return " ".join(self._marker(part) if part in form.markers else json.dumps(part) for part in parts if part)

        choices = [f"{literal(form.head % tool.name)} {self._arguments(tool)} {literal(form.tail)}" for tool in tools]
        call = self._rule(" | ".join(choices))
        more = f"({literal(form.separator)} {call})*" if parallel else ""
        if form.bare:
            opener = f"{self._marker(form.opener)}?"
        else:
            opener = self._text_until(form.opener) if after_text else self._marker(form.opener)
        return self._rule(f"{opener} {literal(form.lead)} {call} {more} {literal(form.end)}")

    def text(self, form: CallFormat) -> str:
        """An answer with no call."""
        return r"/\s*[^{\s](?s:.*)/" if form.bare else "TEXT"

    def thought(self, opened: bool) -> str:
        rest = rf"{self._text_until(END_THINK)} /\n\n?/?"
        return rest if opened else f"({self._marker(THINK)} {rest})?"

    def _arguments(self, tool: Tool) -> str:
        schema = {**tool.parameters, "type": "object"}
        if "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref", "patternProperties"}:
            schema.setdefault("additionalProperties", False)  # A function takes no argument that it doesn't name.
        return self.json(schema, "tools", lenient=not tool.strict)

    def _marker(self, marker: str) -> str:
        token = self._marker_id(marker)
        return json.dumps(marker) if token is None else f"<[{token}]>"

    def _text_until(self, marker: str) -> str:
        if self._marker_id(marker) is None:
            return self._rule(f"/(?s:.*)/ {json.dumps(marker)}", "[lazy]")
        return f"TEXT? {self._marker(marker)}"

    def _rule(self, body: str, attributes: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name

    def _measure(self, value: object, param: str, depth: int) -> None:
        self._values += 1
        if self._values > MAX_SCHEMA_VALUES:
            raise RequestError(f"The schemas of a request may hold at most {MAX_SCHEMA_VALUES} JSON values.", param)
        if isinstance(value, Mapping | list):
            if depth > MAX_SCHEMA_DEPTH:
                raise RequestError(f"A schema may be nested at most {MAX_SCHEMA_DEPTH} levels deep.", param)
            for item in value.values() if isinstance(value, Mapping) else value:
                self._measure(item, param, depth + 1)
