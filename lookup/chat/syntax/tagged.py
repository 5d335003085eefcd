"""Arguments that each stand between tags. A string has no quotes, so only the schema tells "1" from 1."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import regex

from lookup.chat.answer import Answer
from lookup.chat.lark import Lark, either, quoted
from lookup.chat.reader import END, SPACE, Reading, loosely
from lookup.chat.schema import Schema
from lookup.chat.syntax.literals import python_words
from lookup.chat.syntax.values import SCALAR, in_string, read_value, typed

_KEY = rf'[^<>"\n{END}]{{1,256}}'


@dataclass(frozen=True, kw_only=True)
class TaggedArguments:
    """Each is: opener pad value pad closer after."""

    opener: str  # with the key in place of %s
    closer: str
    pad: str = ""
    after: str = ""
    json_opener: str | None = None  # in a format that itself says which values are not strings

    def write(self, values: Mapping[str, Any]) -> str:
        def member(key: str, value: Any) -> str:
            bare = isinstance(value, str)
            text = value if bare else json.dumps(value, ensure_ascii=False)
            return self._opener(bare) % key + self.pad + text + self.pad + self.closer + self.after

        return "".join(member(key, value) for key, value in values.items())

    def read(self, answer: Answer, schema: Schema, tail: str) -> Reading[None]:
        before = loosely(self.opener.partition("%s")[0])
        bare, other = (loosely(self._opener(each).partition("%s")[2]) for each in (True, False))
        # A closer ends a value only if markup follows it, so that a string can hold most text about this format.
        closer = f"{regex.escape(self.closer)}(?={before}|{tail}|{SPACE}{END})"
        closer = f"(?:{regex.escape(self.pad)})?{closer}"
        lead = "{"
        while not (yield from answer.peek(tail)):
            opener = yield from answer.expect(f"{before}(?P<key>{_KEY})(?:(?P<bare>{bare})|{other})")
            yield from answer.match(regex.escape(self.pad))
            key = opener["key"].strip()
            answer.add_arguments(f"{lead}{json.dumps(key, ensure_ascii=False)}: ")
            types = schema.property_types(key)
            if self.json_opener and "string" in types:
                types = {"string"} if opener["bare"] else types - {"string"} or types
            yield from _read_value(answer, types, closer)
            lead = ", "
        answer.add_arguments("{}" if lead == "{" else "}")

    def grammar(self, lark: Lark, schema: Schema) -> str:
        ending = self.pad + self.closer + self.after

        def member(key: str | None, value: Schema) -> str:
            def opener(bare: bool) -> str:
                before, after = (self._opener(bare) + self.pad).split("%s")
                name = r'/[^<>"\n]{1,256}/' if key is None else quoted(key)
                return f"{lark.literal(before)} {name} {lark.literal(after)}"

            branches = value.branches()
            strings = [lark.string(branch) for branch in branches if branch.node["type"] == "string"]
            others = [branch for branch in branches if branch.node["type"] != "string"]
            choices = (
                [f"{opener(True)} {lark.until(ending, either(strings) if strings[1:] else strings[0])}"]
                if strings
                else []
            )
            if others:
                written = lark.json(value.part({"anyOf": [branch.node for branch in others]}) if strings else value)
                choices.append(f"{opener(False)} {either([written, *python_words(others)])} {lark.literal(ending)}")
            return either(choices)

        return either(lark.members(branch, member, "", sort=False) for branch in schema.branches())

    def _opener(self, bare: bool) -> str:
        return self.opener if bare else self.json_opener or self.opener


def _read_value(answer: Answer, types: Collection[str], closer: str) -> Reading[None]:
    """Only a value whose type is in doubt waits for its end."""
    bracket = (yield from answer.peek(rf"{SPACE}[\[{{]")) if "array" in types or "object" in types else None
    if bracket and "string" not in types:
        yield from read_value(answer, answer.add_arguments)
        yield from answer.expect(SPACE + closer)
    elif "string" not in types or bracket or (len(types) > 1 and (yield from answer.peek(SCALAR + SPACE + closer))):
        parts: list[str] = []
        yield from answer.through(closer, parts.append)
        answer.add_arguments(typed("".join(parts), types))
    else:
        answer.add_arguments('"')
        yield from answer.through(closer, lambda text: answer.add_arguments(in_string(text)))
        answer.add_arguments('"')
