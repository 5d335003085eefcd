"""Muse Glimmer. An answer is a series of messages, each addressed to the model itself, to the user or to a tool:

     to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Hello.<|eot|>
     to=f<|message|><atem:function_calls><atem:invoke name="f"><atem:parameter name="k">v</atem:parameter>...

The markup of a call is only text in a message to the user, or in reasoning.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from lookup.chat.answer import Answer
from lookup.chat.formats.base import AnswerSpec, AnswerStart, Format, Thinking
from lookup.chat.lark import Lark, either
from lookup.chat.reader import END, SPACE, Reading, loosely
from lookup.chat.schema import Schema
from lookup.chat.syntax.calls import NAME, NamedCall
from lookup.chat.syntax.tagged import TaggedArguments

_START = "<|start|>"
_MESSAGE = "<|message|>"
_NEXT = f"<|eom|>{_START}assistant"
_INVOKE = '<atem:invoke name="%s">\n'
_SELF = "self"
_USER = "user"
_ASIDE = "commentary"  # Muse Spark has the same format, and sends its remarks between calls there.

_ROLE = f"(?:{loosely(f'{_START}assistant')})?"
_HEADER = f"{_ROLE}(?:{SPACE}to={NAME})?{loosely(_MESSAGE)}"
# The end of the answer, which may come in the middle of a header.
_NOTHING_MORE = rf"(?:{loosely(_START)}\w{{0,9}})?(?: (?:t|to|to=[\w.:/-]{{0,260}})?)?{END}"
_ENDING = r"<\|eo[mt]\|>|(?=<\|start\|>)"


def _header(recipient: str) -> str:
    return f" to={recipient}{_MESSAGE}"


class _MuseGlimmer(Format):
    """The fields describe the text of one message to a tool."""

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        write_text = super().write
        return _NEXT.join(_header(name) + write_text([(name, values)]) for name, values in calls)

    def reasoning_markers(self, start: AnswerStart) -> tuple[str, str] | None:
        return None if start is AnswerStart.CONTINUING else ("", _header(_USER))

    def read(self, answer: Answer, start: AnswerStart) -> Reading[None]:
        if start is AnswerStart.CONTINUING:
            yield from _read_text(answer)
        while not (yield from answer.peek(_NOTHING_MORE)):
            if header := (yield from answer.match(_HEADER)):
                recipient = header["name"] or _USER
                is_for_tool = recipient not in (_SELF, _USER, _ASIDE)
                complete = None
                if is_for_tool or (yield from self._calls_namesake(answer, recipient)):
                    complete = yield from self._read_calls(answer, self._opening)
                if complete is None and is_for_tool:  # A message that is no call keeps its header.
                    answer.say(header[0])
                answer.reasoning = complete is None and recipient == _SELF
            else:
                yield from answer.match(r"<\|start\|>(?:assistant|(?!assistant))")
            yield from _read_text(answer)

    def grammar(self, lark: Lark, spec: AnswerSpec, start: AnswerStart) -> str:
        content = "TEXT" if spec.free else spec.content
        if start is AnswerStart.CONTINUING and content:
            return content
        to_user = lark.literal(_header(_USER))
        choices = [f"{to_user} {content}"] if content else []
        if spec.tools:
            preamble = f"({to_user} {lark.until(_NEXT)})?" if spec.free else ""
            call = self._any_call(lark, spec.tools)
            more = f"({lark.literal(_NEXT)} {call})*" if spec.parallel else ""
            choices.append(f"{preamble} {call} {more}")
        if start is AnswerStart.CONTINUING:
            return f"{lark.literal(_NEXT)} {either(choices)}"
        return f"({lark.literal(_header(_SELF))} {lark.until(_NEXT)})? {either(choices)}"

    def _calls_namesake(self, answer: Answer, recipient: str) -> Reading[bool]:
        """A tool may be called "user" or "self" too."""
        head = self._opening + loosely(_INVOKE % recipient)
        return recipient in answer.tools and bool((yield from answer.peek(head)))

    def _call_grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        opening = lark.literal(_header(name) + self.opener + self.lead)
        return f"{opening} {self.call.grammar(lark, name, schema)} {lark.literal(self.end)}"


def _read_text(answer: Answer) -> Reading[None]:
    """The rest of a message, and its ending."""
    ending = yield from answer.until(_ENDING, answer.say)
    answer.take(len(ending or ""))
    answer.reasoning = False


_ARGUMENTS = TaggedArguments(opener='<atem:parameter name="%s">', closer="</atem:parameter>", after="\n")
_TAGS = ("<atem:function_calls>", "</atem:function_calls>", "<atem:invoke", "</atem:invoke>", "<atem:parameter")
FORMATS = (
    _MuseGlimmer(
        name="muse-glimmer",
        opener="<atem:function_calls>",
        lead="\n",
        call=NamedCall(_INVOKE, _ARGUMENTS, "</atem:invoke>"),
        separator="\n",
        end="\n</atem:function_calls>",
        markers=(_START, _MESSAGE, "<|eom|>", "<|eot|>", *_TAGS, _ARGUMENTS.closer),
        stops=("<|eot|>",),
        thinking=Thinking(_header(_SELF), _NEXT),
        efforts=("low", "medium", "high", "xhigh"),
    ),
)
