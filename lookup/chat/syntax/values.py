"""Reads values that are written as in JSON, Python or Gemma, and emits them as JSON while they arrive."""

import json

from lookup.chat.answer import Answer
from lookup.chat.reader import END, SPACE, Emit, MismatchError, Reading, loosely
from lookup.chat.schema import TYPES, Schema
from lookup.chat.syntax.ending import Ending, pattern_for
from lookup.chat.syntax.members import Members
from lookup.chat.syntax.scalars import SCALAR, WORDS, typed
from lookup.chat.syntax.strings import GEMMA_QUOTE, PLAIN_KEY, QUOTE, QUOTE_TOKEN, StringReader

MAX_DEPTH = 64

_BARE_KEY = rf"""{SPACE}(?P<key>[^\s:=,(){{}}\[\]<"'{END}][^:=,(){{}}<\n{END}]{{0,256}})(?=(?:{QUOTE_TOKEN})?[:=])"""


class ValueReader:
    """Given the call's `ending`, it repairs strings that lack a closing quote. With `gemma`, an opening one too."""

    def __init__(self, answer: Answer, ending: Ending | None = None, gemma: bool = False) -> None:
        self._answer = answer
        self._ending = ending
        self._gemma = gemma
        self._tail = pattern_for(ending.tail if ending else "")
        self._around: list[Members] = []

    def read_arguments(self, schema: Schema, brackets: str) -> Reading[None]:
        yield from self._answer.expect(loosely(brackets[0]))
        yield from self._read_object(self._answer.add_arguments, Members(schema, brackets[1]), are_arguments=True)

    def read_value(self, emit: Emit, schema: Schema) -> Reading[None]:
        answer = self._answer
        if len(self._around) > MAX_DEPTH:
            raise MismatchError
        if (yield from answer.peek(QUOTE)):
            yield from self._read_string(emit, self._ending)
        elif (yield from answer.match(rf"{SPACE}\{{")):
            yield from self._read_object(emit, Members(schema, "}"))
        elif bracket := (yield from answer.match(rf"{SPACE}[\[(]")):
            yield from self._read_list(emit, Members(schema, "]" if bracket[0][-1] == "[" else ")", keyed=False))
        elif (yield from self._is_unopened_string(schema)):
            answer.repaired = True
            yield from answer.skip_space()
            yield from StringReader(answer, GEMMA_QUOTE, self._around, self._ending).read(emit, unopened=True)
        else:
            scalar = yield from self._read_scalar()
            emit(WORDS.get(scalar.lower(), scalar))

    def _read_argument(self, emit: Emit, schema: Schema) -> Reading[None]:
        """A literal of another type than the schema's is converted."""
        answer = self._answer
        types = schema.types()
        if "string" not in types and (yield from answer.peek(QUOTE)):
            parts: list[str] = []
            yield from self._read_string(parts.append, self._ending)
            value = typed(json.loads("".join(parts)), types)
            answer.repaired |= value.startswith('"')
            emit(value)
        elif (
            types == {"string"}
            and (yield from answer.peek(f"{SPACE}[-0-9]"))
            and not (yield from self._is_unopened_string(schema))
        ):
            emit(json.dumps((yield from self._read_scalar())))
        else:
            yield from self.read_value(emit, schema)

    def _read_object(self, emit: Emit, members: Members, are_arguments: bool = False) -> Reading[None]:
        """The opening brace waits for the first key, so that a call which has none can still be taken back."""
        answer = self._answer
        self._around.append(members)
        while True:
            separated = yield from self._read_comma(members)
            if (yield from answer.match(loosely(members.closer))):
                break
            if are_arguments and members.given and (yield from answer.peek(self._tail)):
                answer.repaired = True
                break
            if not separated:
                raise MismatchError
            key = yield from self._read_key()
            emit(f"{', ' if members.given else '{'}{key}: ")
            name = json.loads(key)
            members.given.add(name)
            yield from (self._read_argument if are_arguments else self.read_value)(emit, members.value(name))
            yield from self._skip_stray_quote()
        self._around.pop()
        emit("}" if members.given else "{}")

    def _read_list(self, emit: Emit, members: Members) -> Reading[None]:
        answer = self._answer
        self._around.append(members)
        emit("[")
        count = 0
        while not (yield from answer.match(rf"{SPACE},?{SPACE}[\])]")):
            if count:
                yield from answer.expect(f"{SPACE},")
                emit(", ")
            yield from self.read_value(emit, members.item)
            yield from self._skip_stray_quote()
            count += 1
        self._around.pop()
        emit("]")

    def _read_comma(self, members: Members) -> Reading[bool]:
        """Whether a member may follow. One that the schema names needs no comma."""
        answer = self._answer
        separated = not members.given
        while (yield from answer.match(f"{SPACE},")):
            separated = True
        key = yield from answer.peek(f"(?:{SPACE}{QUOTE_TOKEN})?{PLAIN_KEY}")
        declared = key is not None and members.declares(key["key"])
        if declared or (yield from answer.peek(SPACE + QUOTE_TOKEN + loosely(members.closer))):
            yield from self._skip_stray_quote()
        return separated or declared

    def _read_key(self) -> Reading[str]:
        """As JSON. Its colon is read too."""
        answer = self._answer
        parts: list[str] = []
        if (yield from answer.peek(QUOTE)):
            yield from self._read_string(parts.append, None)
            answer.repaired |= self._gemma  # Its keys have no quotes, so this may be a part of something else.
        else:
            parts.append(json.dumps((yield from answer.expect(_BARE_KEY))["key"].rstrip(), ensure_ascii=False))
            yield from self._skip_stray_quote()
        yield from answer.expect(f"{SPACE}[:=]")
        return "".join(parts)

    def _read_string(self, emit: Emit, ending: Ending | None) -> Reading[None]:
        quote = (yield from self._answer.expect(QUOTE))["quote"]
        yield from StringReader(self._answer, quote, self._around, ending).read(emit)

    def _read_scalar(self) -> Reading[str]:
        return (yield from self._answer.expect(rf"{SCALAR}(?=[\s,)\]}}<])"))["scalar"]

    def _skip_stray_quote(self) -> Reading[None]:
        while self._gemma and (yield from self._answer.match(SPACE + QUOTE_TOKEN)):
            self._answer.repaired = True

    def _is_unopened_string(self, schema: Schema) -> Reading[bool]:
        """Bare text is a string if the schema asks for one. Where the schema is silent, a closing quote must say so."""
        answer = self._answer
        if not self._gemma:
            return False
        comma = ",[^0-9]" if self._around[-1].keyed else ","  # 1,000 is text
        if (yield from answer.peek(rf"{SCALAR}{SPACE}(?:{comma}|[\]}}{END}]|{self._tail})|{SPACE}[,:\]}}<{END}]")):
            return False
        types = schema.types()
        if "string" not in types:
            return False
        if types & {"integer", "number", "boolean"} and (yield from answer.peek(SCALAR + QUOTE_TOKEN)):
            return False
        if len(types) < len(TYPES):
            return True
        string = StringReader(answer, GEMMA_QUOTE, self._around, self._ending)
        return not (yield from answer.look_ahead(string.is_unclosed()))
