"""The description of a chat format, from which its parser and its grammar follow."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import regex

from lookup.chat.answer import Answer
from lookup.chat.lark import Lark, either
from lookup.chat.reader import END, SPACE, Reading, loosely
from lookup.chat.schema import Schema
from lookup.chat.syntax.calls import Call
from lookup.chat.syntax.ending import Ending, pattern_for
from lookup.chat.tools import Tool
from lookup.text.pacing import pace

_BREAK = r"/\n\n?/?"


@dataclass(frozen=True)
class Thinking:
    """What stands around reasoning."""

    opener: str
    closer: str


THINK = Thinking("<think>", "</think>")


class AnswerStart(enum.Enum):
    """Where the prompt leaves off."""

    FRESH = enum.auto()
    THINKING = enum.auto()  # It has opened the reasoning.
    THOUGHT = enum.auto()  # It has closed the reasoning, or the model has none.
    CONTINUING = enum.auto()  # It ends inside the content.


@dataclass(frozen=True, kw_only=True)
class AnswerSpec:
    """What a grammar lets an answer be."""

    tools: Sequence[Tool]
    parallel: bool
    content: str | None  # an expression. With None there must be calls.
    free: bool = False  # whether the content is any text instead, which calls may follow


@dataclass(frozen=True, kw_only=True)
class Format:
    """Calls are written as: opener lead, then each call with the separator between, then end."""

    name: str
    opener: str
    lead: str = ""
    call: Call
    separator: str
    end: str = ""
    bare: bool = False  # The opener is optional, and an answer that starts with a call is one.
    unopened: str | None = None  # the start of a call, where models are known to forget the opener
    markers: tuple[str, ...]  # the parts that may be tokens of their own
    stops: tuple[str, ...] = ()  # tokens that end a turn, and that a generation config may not list
    thinking: Thinking = THINK
    efforts: tuple[str, ...] = ()  # the levels that the model knows, where its template would print any word

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        written = []
        for name, values in calls:
            pace()
            written.append(self.call.write(name, values))
        return ("" if self.bare else self.opener) + self.lead + self.separator.join(written) + self.end

    def reasoning_markers(self, start: AnswerStart) -> tuple[str, str] | None:
        """The markers between which stop strings don't apply. The first is empty if the answer starts there."""
        return "" if start is AnswerStart.THINKING else self.thinking.opener, self.thinking.closer

    def read(self, answer: Answer, start: AnswerStart) -> Reading[None]:
        if start is AnswerStart.THINKING or (yield from answer.match(loosely(self.thinking.opener))):
            yield from self._read_reasoning(answer)
        if answer.tools and self.bare:
            yield from self._read_calls(answer, "")
        while found := (yield from answer.until(self._opening if answer.tools else "(?!)", answer.say)):
            if (yield from self._read_calls(answer, self._opening)) is None:
                answer.say(answer.take(len(found.rstrip()) or len(found) + 1))

    def grammar(self, lark: Lark, spec: AnswerSpec, start: AnswerStart) -> str:
        choices = [] if spec.content is None else [spec.content]
        if spec.free:
            choices = [r"/\s*[^{\s](?s:.*)/" if self.bare else "TEXT"]
        if spec.tools:
            if self.bare:
                opener = f"({lark.literal(self.opener)})?"
            else:
                opener = lark.until(self.opener) if spec.free else f"{_BREAK} {lark.literal(self.opener)}"
            call = self._any_call(lark, spec.tools)
            more = f"({lark.literal(self.separator)} {call})*" if spec.parallel else ""
            choices.append(f"{opener} {lark.literal(self.lead)} {call} {more} {lark.literal(self.end)}")
        reasoning = f"{lark.until(self.thinking.closer)} {_BREAK}"
        if start is AnswerStart.FRESH:
            reasoning = f'("\\n"? {lark.literal(self.thinking.opener)} {reasoning})?'
        return f"{reasoning if start in (AnswerStart.FRESH, AnswerStart.THINKING) else ''} {either(choices)}"

    def _any_call(self, lark: Lark, tools: Sequence[Tool]) -> str:
        def call(tool: Tool) -> str:
            pace()
            subject = f"The {'grammar' if tool.takes_text else 'schema'} of the tool {tool.name}"
            schema = lark.schema(tool.arguments_schema(), not tool.strict, subject, "tools")
            return self._call_grammar(lark, tool.name, schema)

        return lark.rule(either(map(call, tools)))

    def _call_grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        return self.call.grammar(lark, name, schema)

    @cached_property
    def _opening(self) -> str:
        unopened = f"|{SPACE}(?={regex.escape(self.unopened)})" if self.unopened else ""
        return f"(?:{loosely(self.opener + self.lead)}{unopened})"

    @cached_property
    def _ending(self) -> Ending:
        return Ending(end=self.end, next_call=f"(?:{loosely(self.separator)}|{self._opening})")

    @cached_property
    def _tags(self) -> list[str]:
        """The markup of calls, up to where a name or a key would stand in it."""
        return regex.findall(r"<[^<>\s=]+[>=]?|\[[A-Z_]+\]", self.write([("f", {"key": "value"})]))

    @cached_property
    def _any_closer(self) -> str:
        """A pattern for the tags and brackets that come after a call's last value."""
        closing = self.write([("f", {"key": "VALUE"})]).rpartition("VALUE")[2]
        return "|".join(map(loosely, regex.findall(r"<[^<>]*>|[)\]}]", closing)))

    def _read_reasoning(self, answer: Answer) -> Reading[None]:
        """A call inside reasoning stays text, unless the answer ends with it."""
        answer.reasoning = True
        closer = loosely(self.thinking.closer)
        ending = f"{closer}|{SPACE}{END}"
        yield from answer.skip_space()
        while found := (yield from answer.until(f"{ending}|{self._opening}" if answer.tools else ending, answer.say)):
            if found.endswith(END) or (yield from answer.match(closer)):
                break
            start = answer.mark()
            with answer.holding() as held:
                complete = yield from self._read_calls(answer, self._opening)
                last = complete and (yield from answer.match(f"(?:{closer})?{SPACE}(?={END})"))
            if last:
                answer.pieces += held
                break
            answer.rewind(start)
            answer.say(answer.take(len(found.rstrip()) or len(found) + 1))
        answer.reasoning = False
        yield from answer.skip_space()

    def _read_calls(self, answer: Answer, before: str) -> Reading[bool | None]:
        """Whether they are complete, or None if there are none."""

        def read_call(before: str) -> Reading[None]:
            yield from answer.expect(before)
            yield from self.call.read(answer, self._ending)

        complete = yield from answer.read_call(read_call(before), self._tags)
        if not complete:
            return complete
        separator = rf"{loosely(self.separator)}|[\s,;]{{0,32}}(?=\{{)"
        while True:
            complete = yield from answer.read_call(read_call(separator), self._tags)
            if complete is False:
                return False
            if complete:
                continue
            if (yield from answer.match(pattern_for(self.end))) or not (yield from answer.match(self._any_closer)):
                break
        while (yield from answer.match(self._any_closer)):
            pass
        yield from answer.skip_space()
        return True
