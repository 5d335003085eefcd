"""A conversation with its tools and its format, as a prompt, a grammar and a parser for the answer."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lookup.chat.calls import CallParser
from lookup.chat.lark import Lark
from lookup.chat.messages import Message, as_plain_text, with_short_ids, with_single_calls
from lookup.chat.reply import END_THINK, THINK, Parser, ThoughtParser, Verbatim
from lookup.chat.template_parser import TemplateParser
from lookup.chat.tools import FORMATS, HERMES, LLAMA, MISTRAL, CallFormat, Tool
from lookup.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Chat:
    messages: Sequence[Message]  # in transformers' form
    tools: Sequence[Tool] = ()
    required: bool = False  # whether the answer must be calls
    parallel: bool = True
    schema: Mapping[str, Any] | None = None  # of the content
    variables: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Turn:
    prompt: list[int]
    grammar: str | None
    new_parser: Callable[[], Parser]
    markers: frozenset[int] | None  # the special tokens that the parser must see; None is all of them


class ChatFormat:
    """Learns how a model's template treats tools, by rendering examples."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        user: Message = {"role": "user", "content": "Hello"}
        tool = Tool("offered_tool", "A tool.", {"type": "object", "properties": {}})
        call = {"id": "a" * 9, "type": "function", "function": {"name": "called_tool", "arguments": {"a": "b"}}}
        result = {"role": "tool", "tool_call_id": call["id"], "name": "called_tool", "content": "Done"}
        exchange: list[Message] = [user, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
        example = re.sub(r"\[CALL_ID\]\w+", "", tokenizer.try_template(exchange, tools=[tool.for_template()]))
        known = next((form for form in FORMATS if form.start("called_tool") in example), None)

        self._takes_tools = tool.name in example and bool(known or tokenizer.has_response_template)
        self._form: CallFormat = known if known and self._takes_tools else HERMES
        self._writes_form = bool(known) or not self._takes_tools  # of its own accord, with no grammar to make it
        self._has_system_role = "Be brief" in tokenizer.try_template([{"role": "system", "content": "Be brief"}, user])
        self._thinks = tokenizer.template_mentions(END_THINK) or tokenizer.template_mentions(THINK)

    def prepare(self, chat: Chat) -> Turn:
        tokenizer, names = self._tokenizer, {tool.name for tool in chat.tools}
        described = [tool.for_template() for tool in chat.tools]
        variables = {**chat.variables, "tools": described} if described and self._takes_tools else chat.variables
        prompt = tokenizer.render(self._messages(chat), variables)
        ending = tokenizer.decode(prompt[-16:]).rstrip()
        opened = self._thinks and ending.endswith(THINK)
        grammar = self._grammar(chat, opened, may_think=self._thinks and not ending.endswith(END_THINK))

        if tokenizer.has_response_template and grammar is None:
            prefix = tokenizer.decode(prompt)
            return Turn(
                prompt=prompt,
                grammar=None,
                new_parser=lambda: TemplateParser(tokenizer.response_parser(prefix, described), names),
                markers=None,
            )
        markers = map(tokenizer.marker_id, (THINK, END_THINK, *(self._form.markers if names else ())))
        return Turn(
            prompt=prompt,
            grammar=grammar,
            new_parser=lambda: ThoughtParser(CallParser(self._form, names) if names else Verbatim(), opened),
            markers=tokenizer.special_ids.intersection(markers),
        )

    def _messages(self, chat: Chat) -> Sequence[Message]:
        if not self._takes_tools:
            return as_plain_text(chat.messages, chat.tools, self._has_system_role)
        if self._form.opener == MISTRAL.opener:
            return with_short_ids(chat.messages)
        return with_single_calls(chat.messages) if self._form is LLAMA else chat.messages

    def _grammar(self, chat: Chat, opened: bool, may_think: bool) -> str | None:
        lark, form = Lark(self._tokenizer.marker_id), self._form
        if chat.required:
            answer = lark.calls(form, chat.tools, chat.parallel)
        elif chat.schema is not None:
            answer = lark.json(chat.schema, "response_format")
            answer += f" | {lark.calls(form, chat.tools, chat.parallel)}" if chat.tools else ""
        elif self._writes_form and any(tool.strict or not chat.parallel for tool in chat.tools):
            answer = f"{lark.text(form)} | {lark.calls(form, chat.tools, chat.parallel, after_text=True)}"
        else:
            return None
        return lark.source(f"{lark.thought(opened) if may_think else ''} ({answer})")
