"""gpt-oss. An answer is a series of messages, and each one's header says what it is:

    <|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hello.<|return|>
    <|channel|>commentary to=functions.f <|constrain|>json<|message|>{...}<|call|>

The template puts a call's recipient before the channel, and the model mostly puts it after.
"""

from collections.abc import Mapping
from typing import Any

import regex

from lookup.chat.answer import Answer
from lookup.chat.formats.base import AnswerSpec, AnswerStart, Format, Thinking
from lookup.chat.lark import Lark, either
from lookup.chat.reader import END, SPACE, Reading, loosely
from lookup.chat.schema import Schema
from lookup.chat.syntax.calls import JSON, NAME, read_arguments
from lookup.chat.syntax.ending import Ending

_CHANNEL = "<|channel|>"
_MESSAGE = "<|message|>"
_CONSTRAIN = "<|constrain|>"
_END = "<|end|>"
_START = "<|start|>"
_NEXT = f"{_END}{_START}assistant"
_ANALYSIS, _PREAMBLE, _FINAL = (f"{_CHANNEL}{name}{_MESSAGE}" for name in ("analysis", "commentary", "final"))

_ROLE = f"(?:{loosely(f'{_START}assistant')})?"
_HEADER = (
    rf"{_ROLE}(?P<header>{SPACE}(?:to=|<\|channel\|>)(?:[^<{END}]|<\|channel\|>|<\|constrain\|>){{0,400}})<\|message\|>"
)
_NOTHING_MORE = rf"(?:{loosely(_START)}\w{{0,9}})?(?:<\|channel\|>\w{{0,10}})?{END}"  # or a header that was cut
_ENDING = r"<\|(?:end|call|return)\|>|(?=<\|start\|>)"
_RECIPIENT = regex.compile(rf"to=(?:functions\.)?{NAME}")


class _Call:
    def write(self, name: str, values: Mapping[str, Any]) -> str:
        return f" to=functions.{name}{_CHANNEL}commentary json{_MESSAGE}{JSON.write(values)}"

    def read(self, answer: Answer, ending: Ending) -> Reading[None]:
        recipient = _RECIPIENT.search((yield from answer.expect(_HEADER))[0])
        yield from read_arguments(answer, recipient["name"] if recipient else "", JSON, ending)
        while (yield from answer.match(loosely("}"))):
            pass
        yield from answer.match(f"{SPACE}(?:{_ENDING})")

    def grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        recipient = lark.literal(f" to=functions.{name}")
        channel = lark.literal(f"{_CHANNEL}commentary")
        kind = f'(" " ({lark.literal(_CONSTRAIN)})? "json")?'
        return f"({channel} {recipient} | {recipient} {channel}) {kind} {lark.literal(_MESSAGE)} {lark.json(schema)}"


class _Harmony(Format):
    def reasoning_markers(self, start: AnswerStart) -> tuple[str, str] | None:
        return None if start is AnswerStart.CONTINUING else ("", _FINAL)

    def read(self, answer: Answer, start: AnswerStart) -> Reading[None]:
        while not (yield from answer.peek(_NOTHING_MORE)):
            complete = yield from answer.read_call(self.call.read(answer, self._ending))
            if complete:
                continue
            header = (yield from answer.peek(_HEADER)) if complete is None else None
            if header and "to=" not in header["header"]:  # A message to an unknown tool keeps its header.
                answer.take(len(header[0]))
                answer.reasoning = "analysis" in header["header"]
            elif header:
                answer.say(answer.take(len(header[0])))
            else:
                yield from answer.match(r"<\|start\|>(?:assistant|(?!assistant))")
            found = yield from answer.until(_ENDING, answer.say)
            answer.take(len(found or ""))
            answer.reasoning = False

    def grammar(self, lark: Lark, spec: AnswerSpec, start: AnswerStart) -> str:
        content = "TEXT" if spec.free else spec.content
        if start is AnswerStart.CONTINUING and content:
            return content
        constrain = f'(" " {lark.literal(_CONSTRAIN)} "json")?'
        final = f"{lark.literal(f'{_CHANNEL}final')} {constrain} {lark.literal(_MESSAGE)} {content}"
        choices = [final] if content else []
        if spec.tools:
            preamble = f"({lark.literal(_PREAMBLE)} {lark.until(_NEXT)})?" if spec.free else ""
            choices.append(f"{preamble} {self._any_call(lark, spec.tools)}")
        return f"({lark.literal(_ANALYSIS)} {lark.until(_NEXT)})? {either(choices)}"


FORMATS = (
    _Harmony(
        name="harmony",
        opener="",
        call=_Call(),
        separator=f"<|call|>{_START}assistant",
        markers=(_CHANNEL, _MESSAGE, _CONSTRAIN, _END, _START, "<|call|>", "<|return|>"),
        stops=("<|call|>", "<|return|>"),
        thinking=Thinking(_ANALYSIS, _END),
        efforts=("low", "medium", "high"),
    ),
)
