"""Arguments as a list of keys and literals: Python's (k='v') and Gemma's {k:<|"|>v<|"|>}."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lookup.chat.answer import Answer
from lookup.chat.lark import NOTHING, Lark, either, length_bounds
from lookup.chat.reader import Reading
from lookup.chat.schema import Schema
from lookup.chat.syntax.ending import Ending
from lookup.chat.syntax.strings import GEMMA_QUOTE
from lookup.chat.syntax.values import ValueReader

_WORDS: dict[str, list[bool | None]] = {"boolean": [True, False], "null": [None]}


def python_words(branches: Iterable[Schema]) -> Iterator[str]:
    """Many templates print True, False and None as Python does, and so their models write them."""
    for branch in branches:
        values = _WORDS.get(branch.node["type"], [])
        yield from (f'"{value}"' for value in values if value in branch.get("enum", list, values))


@dataclass(frozen=True)
class PythonArguments:
    """Lists and objects are written as JSON, and read in either form."""

    quote: str = "'"

    def write(self, values: Mapping[str, Any]) -> str:
        def literal(value: Any) -> str:
            plain = self.quote == "'" and not isinstance(value, Mapping | list)
            return repr(value) if plain else json.dumps(value, ensure_ascii=False)

        return f"({', '.join(f'{key}={literal(value)}' for key, value in values.items())})"

    def read(self, answer: Answer, schema: Schema, ending: Ending) -> Reading[None]:
        return ValueReader(answer, ending).read_arguments(schema, "()")

    def grammar(self, lark: Lark, schema: Schema) -> str:
        def single_quoted(string: Schema) -> str:
            if values := string.get("enum", list):
                return either(lark.literal(repr(value)) for value in values)
            if string.node.keys() & {"pattern", "format"}:
                return lark.terminal(rf""""'" ({lark.string(string)} & /[^'\\]*/) "'" """)
            return rf"""/'([^'\\]|\\[\\'"nrt]){length_bounds(string)}'/"""

        def member(key: str | None, value: Schema) -> str:
            branches = value.branches()
            # A pattern can be held over escapes only in JSON's quotes, and a tool's free text needs escapes.
            strings = [
                each for each in branches if each.node["type"] == "string" and "contentMediaType" not in each.node
            ]
            choices = [lark.json(value), *python_words(branches), *map(single_quoted, strings)]
            return f"{'/[A-Za-z_][A-Za-z0-9_]*=/' if key is None else lark.literal(f'{key}=')} {either(choices)}"

        return f'"(" {either(lark.members(branch, member, ", ", sort=False) for branch in schema.branches())} ")"'


class GemmaArguments:
    """Keys are bare and sorted. A string stands between two quote tokens, with no escapes."""

    def write(self, values: Any) -> str:
        if isinstance(values, Mapping):
            return f"{{{','.join(f'{key}:{self.write(values[key])}' for key in sorted(values, key=str.lower))}}}"
        if isinstance(values, list):
            return f"[{','.join(map(self.write, values))}]"
        return GEMMA_QUOTE + values + GEMMA_QUOTE if isinstance(values, str) else json.dumps(values)

    def read(self, answer: Answer, schema: Schema, ending: Ending) -> Reading[None]:
        return ValueReader(answer, ending, gemma=True).read_arguments(schema, "{}")

    def grammar(self, lark: Lark, schema: Schema) -> str:
        def body() -> str:
            return either(self._branch(lark, branch) for branch in schema.branches())

        return lark.recursive((id(schema.root), json.dumps(schema.node)), body)

    def _branch(self, lark: Lark, schema: Schema) -> str:
        def member(key: str | None, value: Schema) -> str:
            name = r"""/[^\s:=,(){}\[\]<"'][^:=,(){}<\n]{0,256}:/""" if key is None else lark.literal(f"{key}:")
            return f"{name} {self.grammar(lark, value)}"

        kind = schema.node["type"]
        if kind == "string":
            return f"{lark.literal(GEMMA_QUOTE)} {lark.until(GEMMA_QUOTE, lark.string(schema))}"
        if kind not in ("array", "object"):
            return either([lark.json(schema), *(python_words([schema]) if kind == "null" else ())])
        if values := schema.get("enum", list):
            return either(lark.literal(self.write(value)) for value in values)
        if kind == "object":
            return f'"{{" {lark.members(schema, member, ",", sort=True)} "}}"'
        return f'"[" {self._items(lark, schema)} "]"'

    def _items(self, lark: Lark, schema: Schema) -> str:
        least = schema.get("minItems", int, 0)
        most = schema.get("maxItems", int)
        leading = (schema.get("prefixItems", list) or schema.get("items", list, []))[:most]
        other = schema.part(schema.node.get("additionalItems" if schema.get("items", list) else "items", True))
        more = bool(other.branches()) and (most is None or most > len(leading))
        nodes = leading or ([other.node] if more else [])
        items = NOTHING
        if more and most != len(nodes):
            bounds = f"{max(least - len(nodes), 0)},{'' if most is None else most - len(nodes)}"
            items = f'("," {self.grammar(lark, other)}){{{bounds}}}'
        for index, node in reversed(list(enumerate(nodes))):
            item = f"{lark.literal(',' * bool(index))} {self.grammar(lark, schema.part(node))} {items}"
            items = lark.rule(item if index < least else f"({item})?")
        return items
