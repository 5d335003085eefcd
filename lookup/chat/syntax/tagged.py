"""Arguments that each stand between tags. A string has no quotes, so only the schema tells "1" from 1."""

import json
from collections.abc import Mapping
from typing import Any

from lookup.chat.answer import Answer
from lookup.chat.lark import Lark, either, quoted
from lookup.chat.reader import Reading
from lookup.chat.schema import Schema
from lookup.chat.syntax.ending import Ending
from lookup.chat.syntax.literals import python_words
from lookup.chat.syntax.tag_reader import TagReader, Tags


class TaggedArguments(Tags):
    def write(self, values: Mapping[str, Any]) -> str:
        def member(key: str, value: Any) -> str:
            bare = isinstance(value, str)
            text = value if bare else json.dumps(value, ensure_ascii=False)
            return self._opener(bare) % key + self.pad + text + self.pad + self.closer + self.after

        return "".join(member(key, value) for key, value in values.items())

    def read(self, answer: Answer, schema: Schema, ending: Ending) -> Reading[None]:
        return TagReader(answer, self, schema, ending).read()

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
