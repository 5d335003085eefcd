"""Writes the grammar of an answer, in llguidance's Lark syntax."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from lookup.chat.schema import Schema
from lookup.chat.schema_sanitizer import json_rule, sanitize_schema
from lookup.errors import RequestError
from lookup.text.pacing import pace

MAX_SCHEMA_DEPTH = 64
MAX_SCHEMA_VALUES = 10_000
MAX_GRAMMAR_CHARACTERS = 2**23

ANY_TEXT = "/(?s:.*)/"
NOTHING = '""'

_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_UUID = "-".join(f"[0-9a-fA-F]{{{digits}}}" for digits in (8, 4, 4, 4, 12))
_FORMATS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}", "uuid": _UUID}


def regex_terminal(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(choices)) or NOTHING})"


class Lark:
    """Each method returns an expression, and adds the rules that it needs.

    `markers` are the pieces of markup that are tokens of their own, with their ids.
    """

    def __init__(self, markers: Mapping[str, int]) -> None:
        self._markers = markers
        self._marker = re.compile(f"({'|'.join(map(re.escape, markers)) or '(?!)'})")
        self._rules = ["TEXT: /(?s:.+)/"]
        self._named: dict[object, str] = {}
        self._unwritten: list[tuple[str, Callable[[], str]]] = []
        self._values = 0
        self._characters = 0

    def source(self, start: str) -> str:
        while self._unwritten:
            name, body = self._unwritten.pop()
            self._add(f"{name}: {body()}")
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, body: str, attributes: str = "") -> str:
        if (body, attributes) not in self._named:
            name = f"rule{len(self._named)}"
            self._named[body, attributes] = name
            self._add(f"{name}{attributes}: {body}")
        return self._named[body, attributes]

    def recursive(self, key: tuple[int, str], body: Callable[[], str]) -> str:
        """One rule for each key. Its body is written later, and so may ask for the rule itself."""
        if key not in self._named:
            self._named[key] = f"rule{len(self._named)}"
            self._characters += len(key[1])  # A schema that refers to itself may merge into ever larger ones.
            self._unwritten.append((self._named[key], body))
        return self._named[key]

    def literal(self, text: str) -> str:
        """A line break stands alone, because the lexer takes the longest match and never goes back."""
        parts = (part for run in self._marker.split(text) for part in re.split("(\n)", run) if part)
        return " ".join(f"<[{self._markers[part]}]>" if part in self._markers else quoted(part) for part in parts)

    def until(self, closer: str, text: str = ANY_TEXT) -> str:
        """What the terminal `text` matches, and then `closer`."""
        before, *rest = self._marker.split(closer, maxsplit=1)
        if not rest:
            return self.rule(f"({text}) {quoted(closer)}", "[lazy]")
        if text == ANY_TEXT and not before:
            return f"TEXT? {self.literal(closer)}"
        return f"{self.terminal(f'({text}) {quoted(before)}')} {self.literal(''.join(rest))}"

    def terminal(self, body: str) -> str:
        if body not in self._named:
            name = f"TERMINAL{len(self._named)}"
            self._named[body] = name
            self._add(f"{name}: {body}")
        return self._named[body]

    def schema(self, schema: Mapping[str, Any], lenient: bool, subject: str, param: str) -> Schema:
        """A client's schema, checked. `lenient` passes over the keywords that can't be enforced."""
        self._measure(schema, param, 1)
        root = sanitize_schema(schema, lenient, subject, param)
        return Schema(root, root, lenient)

    def json(self, schema: Schema) -> str:
        return self.rule(json_rule(schema.standalone(), schema.lenient))

    def string(self, schema: Schema) -> str:
        """A terminal for the bare text of a string."""
        if values := schema.get("enum", list):
            return either(map(quoted, values))
        limits = []
        if pattern := schema.get("pattern", str):  # It may match anywhere.
            before, after = ("" if anchored else "(?s:.*)" for anchored in (pattern[0] == "^", pattern[-1] == "$"))
            limits.append(regex_terminal(f"{before}(?:{pattern}){after}"))
        if known := _FORMATS.get(schema.get("format", str)):
            limits.append(f"/{known}/")
        if (bounds := length_bounds(schema)) != "{0,}":
            limits.append(f"/(?s:.{bounds})/")
        return " & ".join(limits) or ANY_TEXT

    def members(self, schema: Schema, member: Callable[[str | None, Schema], str], comma: str, sort: bool) -> str:
        """An object's members, in the schema's order or sorted. `member` is given None for a key of any name."""
        properties = dict(schema.get("properties", Mapping, {}))
        required = schema.get("required", list, [])
        others = schema.part(schema.node.get("additionalProperties", True))
        if patterned := schema.get("patternProperties", Mapping):
            others = schema.part({"anyOf": [*patterned.values(), others.node]})
        properties |= {key: others.node for key in required if key not in properties}
        keys = [key for key, node in properties.items() if schema.part(node).branches()]
        entries = [
            (self.rule(member(key, schema.part(properties[key]))), "" if key in required else "?")
            for key in (sorted(keys, key=str.lower) if sort else keys)
        ]
        entries += [(self.rule(member(None, others)), "*")] if others.branches() else []
        return self._sequence(entries, self.literal(comma))

    def _sequence(self, entries: Sequence[tuple[str, str]], comma: str) -> str:
        """Built from the end. `first` matches the remaining entries if none was written yet, and `rest` if one was."""
        first = NOTHING
        rest = NOTHING
        for entry, times in reversed(entries):
            longer = self.rule(f"({comma} {entry}){times} {rest}")
            taken = f"{entry} {longer if times == '*' else rest}"
            first = self.rule(f"{taken} | {first}" if times else taken)
            rest = longer
        return first

    def _add(self, rule: str) -> None:
        pace()
        self._characters += len(rule)
        if self._characters > MAX_GRAMMAR_CHARACTERS:
            raise RequestError("The schemas of this request make too large a grammar. Send fewer, or smaller.", "tools")
        self._rules.append(rule)

    def _measure(self, value: object, param: str, depth: int) -> None:
        self._values += 1
        if self._values > MAX_SCHEMA_VALUES:
            raise RequestError(f"The schemas of a request may hold at most {MAX_SCHEMA_VALUES} JSON values.", param)
        if isinstance(value, Mapping | list):
            if depth > MAX_SCHEMA_DEPTH:
                raise RequestError(f"A schema may be nested at most {MAX_SCHEMA_DEPTH} levels deep.", param)
            for item in value.values() if isinstance(value, Mapping) else value:
                self._measure(item, param, depth + 1)


def length_bounds(schema: Schema) -> str:
    """As a regex's repetition."""
    return f"{{{schema.get('minLength', int, 0)},{schema.get('maxLength', int, '')}}}"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
