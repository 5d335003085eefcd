"""One call: a name and arguments."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import regex

from lookup.chat.answer import Answer
from lookup.chat.lark import Lark
from lookup.chat.reader import END, SPACE, Emit, MismatchError, Reader, Reading, loosely
from lookup.chat.schema import Schema
from lookup.chat.syntax.ending import Ending
from lookup.chat.syntax.members import Members

NAME = r"(?P<name>[\w.:/-]{1,260})(?=[^\w.:/-])"
_OBJECT_HEAD = (
    rf'{loosely("{")}(?:{SPACE}"type"{SPACE}:{SPACE}"function"{SPACE},)?{SPACE}"name"{SPACE}:{SPACE}"{NAME}"{SPACE},'
    rf'{SPACE}"(?:arguments|parameters)"{SPACE}:{SPACE}(?=\{{)'
)
_CALL_KEY = rf'{SPACE}(?=\{{{SPACE}"(?:name|arguments|parameters|type|id)")'
_LATE_KEY = rf"""{SPACE},{SPACE}["']?(?P<key>[\w.$-]{{1,128}})["']?{SPACE}[:=]"""


class Arguments(Protocol):
    def write(self, values: Mapping[str, Any]) -> str: ...

    def read(self, answer: Answer, schema: Schema, ending: Ending) -> Reading[None]:
        """Give the answer the arguments as JSON."""

    def grammar(self, lark: Lark, schema: Schema) -> str: ...


class Call(Protocol):
    def write(self, name: str, values: Mapping[str, Any]) -> str: ...

    def read(self, answer: Answer, ending: Ending) -> Reading[None]: ...

    def grammar(self, lark: Lark, name: str, schema: Schema) -> str: ...


class JsonArguments:
    """They are passed on as the model wrote them."""

    def write(self, values: Mapping[str, Any]) -> str:
        return json.dumps(values, ensure_ascii=False)

    def read(self, answer: Answer, schema: Schema, ending: Ending) -> Reading[None]:
        yield from answer.expect(rf'{SPACE}(?=\{{{SPACE}["}}])')
        yield from _read_object(answer, answer.add_arguments)

    def grammar(self, lark: Lark, schema: Schema) -> str:
        return lark.json(schema)


JSON = JsonArguments()


@dataclass(frozen=True)
class NamedCall:
    """`head`, with the name in place of %s, then the arguments, then `tail`."""

    head: str
    arguments: Arguments
    tail: str = ""
    after_name: str | None = None  # a pattern for the rest of the head, where models vary it

    def write(self, name: str, values: Mapping[str, Any]) -> str:
        return self.head % name + self.arguments.write(values) + self.tail

    def read(self, answer: Answer, ending: Ending) -> Reading[None]:
        before, after = map(loosely, self.head.split("%s"))
        head = before + SPACE + NAME + (self.after_name or after)
        found = yield from answer.expect(head)
        ending = replace(ending, tail=self.tail, next_call=ending.next_call + head)
        yield from read_arguments(answer, found["name"], self.arguments, ending)
        tail = yield from answer.match(loosely(self.tail))
        # Markup that is missing around the arguments may have strayed into them.
        answer.repaired |= not tail or not regex.search(rf"{after}\Z", found[0])

    def grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        return f"{lark.literal(self.head % name)} {self.arguments.grammar(lark, schema)} {lark.literal(self.tail)}"


@dataclass(frozen=True)
class ObjectCall:
    """A JSON object with the name, and the arguments under `key`."""

    key: str = "arguments"
    needs_arguments: bool = False  # Where no marker announces a call, {"name": "f", "age": 3} is only an answer.

    def write(self, name: str, values: Mapping[str, Any]) -> str:
        return JSON.write({"name": name, self.key: values})

    def read(self, answer: Answer, ending: Ending) -> Reading[None]:
        if head := (yield from answer.match(_OBJECT_HEAD)):
            yield from read_arguments(answer, head["name"], JSON, ending, call_keys=("id", "type", "name"))
            yield from answer.match(rf'(?:{SPACE},{SPACE}"\w{{1,32}}"{SPACE}:{SPACE}"[^"]{{0,128}}")*{SPACE}\}}')
            return
        # A call with its keys in another order, or with no arguments, is known only once it is complete.
        yield from answer.expect(_CALL_KEY)
        call = yield from _read_object(answer, len)
        values = call.get("arguments", call.get("parameters"))
        if not isinstance(call.get("name"), str) or (values is None and self.needs_arguments and len(call) > 1):
            raise MismatchError
        text = arguments_text(values)
        answer.begin_call(call["name"])
        answer.add_arguments(text)

    def grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        return f"{lark.literal(self.write(name, {}).removesuffix('{}}'))} {lark.json(schema)} {lark.literal('}')}"


def read_arguments(
    answer: Answer, name: str, arguments: Arguments, ending: Ending, call_keys: Collection[str] = ()
) -> Reading[None]:
    """A call fails if a parameter follows its closing bracket, unless that key is one of the call's own."""
    parameters = answer.begin_call(name).parameters
    schema = Schema(parameters, parameters)
    yield from arguments.read(answer, schema, ending)
    late = yield from answer.peek(_LATE_KEY)
    if late and late["key"] not in call_keys and Members(schema).declares(late["key"]):
        raise MismatchError


def arguments_text(values: Any) -> str:
    """Arguments, or their JSON, as the text of a JSON object. Anything else is a mismatch."""
    text = values if isinstance(values, str) else json.dumps(values or {}, ensure_ascii=False)
    if not isinstance(_loads(text), dict):
        raise MismatchError
    return text


def _read_object(reader: Reader, emit: Emit) -> Reading[dict[str, Any]]:
    """A line break inside a string is escaped on the way. Markup outside one ends the object, unfinished."""
    parts: list[str] = []

    def keep(text: str) -> None:
        parts.append(text)
        emit(text)

    depth = 0
    while depth or not parts:
        found = yield from reader.until(r'[{}"<`]|\[[A-Z_]{4}', keep)
        if found not in ("{", "}", '"'):
            raise MismatchError
        keep(reader.take(1))
        depth += (found == "{") - (found == "}")
        while found == '"' and (special := (yield from reader.through(rf'["\x00-\x1f]|\\[^{END}]', keep))) != '"':
            keep(special if special[0] == "\\" else json.dumps(special)[1:-1])
        if found == '"':
            keep('"')
    return dict(_loads("".join(parts)))


def _loads(text: str) -> Any:
    def refuse(constant: str) -> None:
        raise MismatchError

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        raise MismatchError from None
