"""Reads arguments that stand between tags, also where a tag is missing, doubled or misplaced.

A value has no escapes, so a tag within it may be text. The tool's parameters and the text after the tag tell which.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass

import regex

from lookup.chat.answer import Answer
from lookup.chat.reader import END, SPACE, Emit, Match, MismatchError, Reading, loosely
from lookup.chat.schema import Schema
from lookup.chat.syntax.ending import Ending, pattern_for
from lookup.chat.syntax.members import Members
from lookup.chat.syntax.scalars import SCALAR, in_string, typed
from lookup.chat.syntax.values import ValueReader

_KEY = rf'(?P<key>[^<>"\n{END}]{{1,256}})'


@dataclass(frozen=True, kw_only=True)
class Tags:
    """Each argument is: opener pad value pad closer after."""

    opener: str  # with the key in place of %s
    closer: str
    pad: str = ""
    after: str = ""
    json_opener: str | None = None  # in a format that itself says which values are not strings


@dataclass
class _Value:
    """What has been seen of a value so far."""

    padded: bool  # whether its opener had the format's line break after it
    empty: bool = True
    several_lines: bool = False
    open_tags: int = 0  # of the closer's kind, in its text
    closer_comes: bool = False


class TagReader:
    """The arguments of one call."""

    def __init__(self, answer: Answer, tags: Tags, schema: Schema, ending: Ending) -> None:
        self._answer = answer
        self._tags = tags
        self._members = Members(schema)
        self._ending = ending
        self._later_keys: set[str] = set()  # whose real opener is known to be ahead

        before_key, _, after_key = tags.opener.partition("%s")
        json_after_key = (tags.json_opener or tags.opener).partition("%s")[2]
        self._before_key = loosely(before_key)
        self._opener = f"{self._before_key}{_KEY}(?:(?P<bare>{loosely(after_key)})|{loosely(json_after_key)})"
        self._key_tags = [loosely(tag) for tag in regex.findall("<[^<>]*>", after_key)]
        self._closer = loosely(tags.closer)
        self._tail = pattern_for(ending.tail)
        self._continuation = f"(?:{self._before_key}|{self._tail})"
        self._open_tag = regex.escape(tags.closer.replace("/", "").removesuffix(">"))
        markup = filter(None, (tags.closer, before_key, ending.tail.strip(), ending.end.strip()))
        self._any_tag = rf"\n{{0,2}}(?:{'|'.join(map(regex.escape, markup))}|{self._open_tag}[\s>=])"

    def read(self) -> Reading[None]:
        answer = self._answer
        given = self._members.given
        while True:
            if opener := (yield from self._read_opener()):
                yield from self._read_argument(opener)
            elif (yield from answer.match(f"{self._closer}|{self._tail}(?={self._before_key})")):
                answer.repaired = True
            elif (yield from answer.peek(self._tail)):
                break
            elif (yield from answer.peek(self._ending.last)) or (yield from self._call_follows()):
                answer.repaired = True
                break
            else:
                raise MismatchError
        answer.repaired |= self._members.lacks_required()  # Another value may have swallowed it.
        answer.check_repair()  # before the brace, so that the arguments of a failed call are not valid JSON
        answer.add_arguments("}" if given else "{}")

    def _read_opener(self) -> Reading[Match | None]:
        """Where a key has tags of its own, one of those after it is enough."""
        answer = self._answer
        opener = yield from answer.match(self._opener)
        if opener or not self._key_tags:
            return opener
        if opener := (yield from answer.match(f"{self._before_key}{_KEY}(?P<bare>{'|'.join(self._key_tags)})")):
            answer.repaired = True
            while (yield from answer.match("|".join(self._key_tags))):
                pass
            yield from answer.match(regex.escape(self._tags.after))
        return opener

    def _read_argument(self, opener: Match) -> Reading[None]:
        answer = self._answer
        members = self._members
        pad = regex.escape(self._tags.pad)
        key = opener["key"].strip()
        value = _Value(padded=bool((yield from answer.match(pad)) and pad))
        if (again := (yield from answer.peek(self._opener + pad))) and again["key"] == opener["key"]:
            answer.take(len(again[0]))
            answer.repaired = True
        answer.add_arguments(f"{', ' if members.given else '{'}{json.dumps(key, ensure_ascii=False)}: ")
        answer.repaired |= key in members.given  # The opener may have strayed from the next call.
        members.given.add(key)
        types = members.value(key).types()
        if self._tags.json_opener and "string" in types:
            types = {"string"} if opener["bare"] else types - {"string"} or types
        yield from self._read_value(value, types)

    def _read_value(self, value: _Value, types: Collection[str]) -> Reading[None]:
        """Only a value whose type is in doubt waits for its end."""
        answer = self._answer
        bracket = (yield from answer.peek(rf"{SPACE}[\[{{]")) if "array" in types or "object" in types else None
        if bracket and "string" not in types:
            yield from ValueReader(answer).read_value(answer.add_arguments, Schema({}, {}))
            if not (yield from answer.match(self._closer)):
                answer.repaired = True
        elif "string" not in types or bracket or (len(types) > 1 and (yield from answer.peek(f"{SCALAR}{SPACE}<"))):
            parts: list[str] = []
            yield from self._read_text(value, parts.append)
            written = typed("".join(parts), types)
            answer.repaired |= written.startswith('"') and "string" not in types
            answer.check_repair(written)
            answer.add_arguments(written)
        else:
            answer.add_arguments('"')
            yield from self._read_text(value, lambda text: answer.add_arguments(in_string(text)))
            answer.add_arguments('"')

    def _read_text(self, value: _Value, emit: Emit) -> Reading[None]:
        """A value's text, and its closer if it has one."""

        def keep(text: str) -> None:
            value.empty = False
            value.several_lines |= "\n" in text
            emit(text)

        answer = self._answer
        tags = self._tags
        while found := (yield from answer.until(self._any_tag, keep)):
            breaks = answer.take(len(found) - len(found.lstrip("\n")))
            starts_line = bool(breaks) or value.empty or not value.padded
            is_closer = found.endswith(tags.closer)
            if is_closer and (yield from self._closes(value, starts_line)):
                emit(breaks.removesuffix(tags.pad))
                answer.take(len(tags.closer))
                return
            if (yield from self._argument_follows(starts_line)) or (yield from self._call_ends(value)):
                answer.repaired = True
                # A line break before the next tag is markup. A value of one line is not taken to end with another.
                if is_closer or not tags.after:
                    emit(breaks.removesuffix(tags.pad))
                elif value.several_lines:
                    emit(breaks.removesuffix(tags.after))
                return
            if is_closer:
                value.open_tags = max(value.open_tags - 1, 0)
            elif regex.search(self._open_tag, found):
                value.open_tags += 1
            keep(breaks + answer.take(1))
        raise MismatchError

    def _closes(self, value: _Value, starts_line: bool) -> Reading[bool]:
        """A closer ends a value only if markup follows it, so that a string can hold most text about this format."""
        answer = self._answer
        if (yield from answer.peek(f"{self._closer}(?:{self._continuation}|{SPACE}{END})")):
            return True
        doubled = f"(?:{self._closer}){{2,8}}(?:{self._continuation}|{self._ending.last})"
        return starts_line and not value.open_tags and bool((yield from answer.peek(doubled)))

    def _argument_follows(self, starts_line: bool) -> Reading[bool]:
        """Whether the opener of another of the tool's parameters comes next, and is not the value's text."""
        answer = self._answer
        opener = yield from answer.peek(self._opener + ("" if starts_line else regex.escape(self._tags.pad)))
        if not opener:
            return False
        key = opener["key"].strip()
        if key in self._later_keys or not self._members.expects(key):
            return False
        return not (yield from answer.look_ahead(self._is_quoted(opener)))

    def _is_quoted(self, opener: Match) -> Reading[bool]:
        """Whether an opener is text: the value goes on after its closer, or the same parameter is given later."""
        answer = self._answer
        key = opener["key"].strip()
        answer.take(len(opener[0]))
        encloses_text = not (yield from answer.peek(self._closer))
        while (yield from answer.until("<", len)):
            if (yield from answer.peek(self._closer + self._tail)) or (yield from self._call_follows()):
                break
            later = yield from answer.peek(self._closer + self._opener)
            if later and later["key"].strip() == key:
                self._later_keys.add(key)
                return True
            if encloses_text and (yield from answer.peek(self._closer)):
                if (yield from answer.peek(rf"{self._closer}{SPACE}[^<\s{END}]")):
                    return True
                encloses_text = False
            answer.take(1)
        return False

    def _call_ends(self, value: _Value) -> Reading[bool]:
        """Whether the tags that end a call come next, and the value's own closer never does."""
        answer = self._answer
        closers = f"(?:{self._closer}|{self._tail})"
        if value.closer_comes:
            return False
        last = yield from answer.peek(f"{closers}{{0,4}}{self._ending.last}|{closers}{{1,4}}{SPACE}{END}")
        if not last and not (yield from self._call_follows(f"{closers}{{1,4}}")):
            return False
        value.closer_comes = yield from answer.look_ahead(self._closer_comes())
        return not value.closer_comes

    def _closer_comes(self) -> Reading[bool]:
        """Before the next call does. In an answer that was cut, it might have."""
        answer = self._answer
        while (yield from answer.until("<", len)):
            if (yield from answer.peek(self._closer + self._continuation)):
                return True
            if (yield from self._call_follows()):
                return False
            answer.take(1)
        return answer.cut

    def _call_follows(self, before: str = "") -> Reading[bool]:
        return self._ending.call_follows(self._answer, before, self._continuation)
