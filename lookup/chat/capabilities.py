"""Detects a chat template's capabilities, by rendering an example of each kind of message."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any

from lookup.chat.answer import Answer
from lookup.chat.formats import FORMATS
from lookup.chat.formats.base import THINK, AnswerStart, Format
from lookup.chat.formats.hermes import HERMES
from lookup.chat.reply import Parser
from lookup.chat.template_parser import TemplateParser
from lookup.chat.tools import Tool
from lookup.errors import RequestError
from lookup.text.tokenizer import Tokenizer

Message = dict[str, Any]

AS_PART = "part"  # The reasoning is the first part of the content.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", AS_PART)

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_OFFERED = Tool("offered_tool", "A tool.", _PARAMETERS)
_CALLED = Tool("called_tool", "A tool.", _PARAMETERS)


@dataclass(frozen=True, kw_only=True)
class TemplateCapabilities:
    """Each flag says that the template accepts something, and prints all of it."""

    form: Format
    knows_form: bool  # whether the model was trained on that format. If not, the system prompt explains it.
    response_template: bool = False  # transformers' parser reads the answers
    thinks: bool = False
    content_in_parts: bool = False  # It takes only a list of parts.

    tool_section: bool = False
    calls: bool = False
    arguments_as_text: bool = False  # It takes only the JSON's text.
    broken_arguments: bool = False  # text that is no JSON object
    no_content: str | None = ""  # beside calls
    content_with_calls: bool = False
    content_with_earlier_calls: bool = False  # also once an answer has followed them
    several_calls: bool = False
    long_ids: bool = False
    results: bool = False
    nameless_results: bool = False
    results_after: frozenset[str | None] = frozenset()  # the roles that a result with no call may follow, or None
    user_after_results: bool = False
    reasoning: bool = False
    reasoning_key: str = _REASONING_KEYS[0]
    reasoning_with_content: bool = True  # both beside calls

    system: bool = False
    several_systems: bool = False
    later_systems: bool = False
    repeated_roles: bool = False
    any_start: bool = False  # a conversation that the user doesn't open
    any_start_with_tools: bool = False
    lone_answer: bool = False  # a conversation of one message, the assistant's
    needs_text: frozenset[str] = frozenset()  # the roles whose empty messages it refuses
    named_roles: frozenset[str] = frozenset()  # those whose `name` it prints

    document_fields: frozenset[str] = frozenset()  # the usual ones that it prints. Empty if it takes no documents.
    any_document_field: bool = False

    def call(self, call: Message) -> Message:
        """A call in transformers' form, as the template takes it."""
        arguments = call["function"]["arguments"]
        if self.arguments_as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": arguments}}

    def with_reasoning(self, message: Message, reasoning: str) -> Message:
        if self.reasoning_key != AS_PART:
            return {**message, self.reasoning_key: reasoning}
        text = [{"type": "text", "text": message["content"]}] if message["content"] else []
        return {**message, "content": [{"type": "thinking", "thinking": reasoning}, *text]}

    def in_parts(self, messages: Sequence[Message]) -> list[Message]:
        return [
            {**message, "content": [{"type": "text", "text": message["content"]}]} if self.content_in_parts else message
            for message in messages
        ]


def probe_capabilities(tokenizer: Tokenizer) -> TemplateCapabilities:
    probe = _Probe(tokenizer)
    probe.adopt(lambda: probe.shows([_QUESTION], "Question1"), {}, {"content_in_parts": True})
    probe.detect_roles()
    probe.detect_names()
    probe.detect_documents()
    probe.detect_calls()
    probe.detect_empty()
    probe.detect_format()
    return probe.capabilities


def _message(role: str, content: str | None) -> Message:
    return {"role": role, "content": content}


def _call(number: int = 1, value: Any = None, id_length: int = 9) -> Message:
    function = {"name": _CALLED.name, "arguments": {"key": f"Value{number}"} if value is None else value}
    return {"id": str(number).rjust(id_length, "a"), "type": "function", "function": function}


# The digit keeps each text apart from the words of a template's own system prompt.
_QUESTION = _message("user", "Question1")
_ANSWER = _message("assistant", "Answer1")
_RULE = _message("system", "Rule1")
_MORE = _message("user", "More1")


class _Probe:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.capabilities = TemplateCapabilities(form=HERMES, knows_form=False)

    def render(self, messages: Sequence[Message], tools: bool = False, **variables: Any) -> str:
        variables |= {"tools": [_OFFERED.for_template()]} if tools else {}
        return self._tokenizer.try_template(self.capabilities.in_parts(messages), **variables)

    def shows(self, messages: Sequence[Message], *texts: str, **variables: Any) -> bool:
        """Whether the prompt has the texts, in this order."""
        rest = self.render(messages, add_generation_prompt=True, **variables)
        for text in texts:
            _, found, rest = rest.partition(text)
            if not found:
                return False
        return True

    def adopt(self, works: Callable[[], bool], *choices: dict[str, Any]) -> bool:
        """Set the first of the `choices` of capabilities under which `works()` is true, and say if there was one."""
        before = self.capabilities
        for choice in choices:
            self.capabilities = replace(before, **choice)
            if works():
                return True
        self.capabilities = before
        return False

    def exchange(self, *calls: Message, content: str | None = None, reasoning: str = "") -> list[Message]:
        calls = calls or (_call(),)
        capabilities = self.capabilities
        message = {
            **_message("assistant", content or capabilities.no_content),
            "tool_calls": [*map(capabilities.call, calls)],
        }
        results = [{**_message("tool", "Result1"), "tool_call_id": call["id"], "name": _CALLED.name} for call in calls]
        return [_QUESTION, capabilities.with_reasoning(message, reasoning) if reasoning else message, *results]

    def detect_roles(self) -> None:
        shows = self.shows
        other = _message("system", "Other1")
        self.capabilities = replace(
            self.capabilities,
            system=shows([_RULE, _QUESTION], "Rule1", "Question1"),
            several_systems=shows([_RULE, other, _QUESTION], "Rule1", "Other1", "Question1"),
            later_systems=shows([_RULE, _QUESTION, _ANSWER, other, _MORE], "Rule1", "Answer1", "Other1", "More1")
            and shows([_QUESTION, other, _MORE], "Question1", "Other1", "More1"),
            repeated_roles=shows(
                [_QUESTION, _MORE, _ANSWER, _ANSWER, _QUESTION], "Question1", "More1", "Answer1", "Answer1"
            ),
            any_start=shows([_ANSWER, _QUESTION], "Answer1", "Question1") and bool(self.render([_RULE])),
            any_start_with_tools=shows([_ANSWER, _QUESTION], "Answer1", "Question1", tools=True)
            and bool(self.render([_RULE], tools=True)),
            lone_answer=shows([_ANSWER], "Answer1"),
            tool_section=shows([_QUESTION], _OFFERED.name, tools=True),
        )

    def detect_names(self) -> None:
        """Messages that have to be joined would keep only one name."""
        capabilities = self.capabilities
        talk = [_QUESTION, _ANSWER, _MORE]
        examples = {"user": talk, "assistant": talk} if capabilities.repeated_roles else {}
        if capabilities.several_systems and capabilities.later_systems:
            examples["system"] = [_RULE, *talk]
        roles = [
            role
            for role, messages in examples.items()
            if self.shows([{**each, "name": "Name1"} if each["role"] == role else each for each in messages], "Name1")
        ]
        self.capabilities = replace(capabilities, named_roles=frozenset(roles))

    def detect_documents(self) -> None:
        def prints(key: str) -> bool:
            documents = [{"title": "Title1", "text": "Text1", "doc_id": "Id1", key: "Field1"}]
            return all(
                self.shows(messages, "Field1", documents=documents, tools=tools)
                for messages in ([_QUESTION], [_RULE, _QUESTION])[: 1 + self.capabilities.system]
                for tools in (False, True)
            )

        if prints("text"):
            fields = frozenset(filter(prints, ("text", "title", "doc_id")))
            self.capabilities = replace(self.capabilities, document_fields=fields, any_document_field=prints("unheard"))

    def detect_calls(self) -> None:
        shows = partial(self.shows, tools=True)
        exchange = self.exchange
        styles = [{"arguments_as_text": text, "no_content": none} for none in ("", None) for text in (False, True)]
        calls = self.adopt(lambda: shows(exchange(), _CALLED.name, "Value1"), *styles)
        results = shows(exchange(), "Result1") and (calls or self.capabilities.tool_section)
        turn = (
            exchange if calls else lambda reasoning: [_QUESTION, self.capabilities.with_reasoning(_ANSWER, reasoning)]
        )
        keys = [{"reasoning_key": key} for key in _REASONING_KEYS]
        reasons = self.adopt(lambda: _shows_reasoning(self.render(turn(reasoning="Thought1"))), *keys)
        both = exchange(content="Answer1", reasoning="Thought1")
        self.capabilities = replace(
            self.capabilities,
            calls=calls,
            broken_arguments=shows(exchange(_call(value="Broken1")), "Broken1"),
            content_with_calls=shows(exchange(content="Answer1"), "Answer1", "Result1"),
            content_with_earlier_calls=shows([*exchange(content="Aside1"), _ANSWER, _MORE], "Aside1", "Result1"),
            several_calls=shows(exchange(_call(1), _call(2)), "Value1", "Value2"),
            long_ids=shows(exchange(_call(id_length=29)), "Question1"),
            results=results,
            nameless_results=shows(
                [*exchange()[:2], {**_message("tool", "Result1"), "tool_call_id": _call()["id"]}], "Result1"
            ),
            results_after=frozenset(
                before[-1]["role"] if before else None
                for before in ([], [_RULE], [_QUESTION], [_QUESTION, _ANSWER])
                if shows([*before, exchange()[-1]], "Result1")
            ),
            user_after_results=shows([*exchange(), _MORE], "Result1", "More1"),
            reasoning=reasons,
            reasoning_with_content=not (reasons and calls) or shows(both, "Question1"),
        )

    def detect_empty(self) -> None:
        talk = [_QUESTION, _ANSWER, _MORE]
        examples = {"system": [_RULE, *talk], "user": talk, "assistant": talk, "tool": self.exchange()}
        roles = [
            role
            for role, messages in examples.items()
            if self.render(messages)
            and not self.render([{**each, "content": ""} if each["role"] == role else each for each in messages])
        ]
        self.capabilities = replace(self.capabilities, needs_text=frozenset(roles))

    def detect_format(self) -> None:
        tokenizer = self._tokenizer
        capabilities = self.capabilities
        offer = self.render([_QUESTION], tools=True)
        if capabilities.calls:
            written = self.render(self.exchange(), tools=True).rpartition("Question1")[2]
            forms = [form for form in FORMATS if _start_of_call(form) in written]
            # Some formats differ only in what stands between calls.
            both = self.render(self.exchange(_call(1), _call(2)), tools=True)
            calls = [(_CALLED.name, {"key": value}) for value in ("Value1", "Value2")]
            forms.sort(key=lambda form: form.write(calls) not in both)
            forms += [form for form in FORMATS if _reads(form, written)]
        else:
            forms = [form for form in FORMATS if capabilities.tool_section and form.opener and form.opener in offer]
            forms += [
                form for form in FORMATS if capabilities.tool_section and tokenizer.marker_id(form.opener) is not None
            ]
        described = (
            not forms and tokenizer.has_response_template and (not capabilities.calls or self._response_is_exact())
        )

        def uses(form: Format) -> bool:
            opener = form.thinking.opener
            return form.thinking != THINK and (tokenizer.template_mentions(opener) or bool(tokenizer.marker_id(opener)))

        form = next(iter(forms), None) or next(filter(uses, FORMATS), HERMES)
        self.capabilities = replace(
            capabilities,
            form=form if uses(form) else replace(form, thinking=THINK),
            knows_form=bool(forms) or (described and capabilities.calls),
            calls=capabilities.calls and (bool(forms) or described),
            response_template=described,
            thinks=uses(form) or any(map(tokenizer.template_mentions, (THINK.opener, THINK.closer))),
        )

    def _response_is_exact(self) -> bool:
        """Whether the tokenizer's response template gives back a string as the chat template wrote it."""
        value = {"key": '  "Value"\n\tend\n'}
        prompt = self.render([_QUESTION], tools=True, add_generation_prompt=True)
        whole = self.render(self.exchange(_call(value=value))[:2], tools=True)
        shared = "".join(one for one, _ in takewhile(lambda pair: pair[0] == pair[1], zip(prompt, whole, strict=False)))
        try:
            parser = self._tokenizer.response_parser(shared, [_CALLED.for_template()])
        except RequestError:
            return False
        return _gives(TemplateParser(parser, [_CALLED]), whole[len(shared) :], value)


def _shows_reasoning(prompt: str) -> bool:
    """A template that expects text prints a list of parts as Python does."""
    return "Thought1" in prompt and "'Thought1'" not in prompt and '"Thought1"' not in prompt


def _start_of_call(form: Format) -> str:
    return "".join(form.write([(_CALLED.name, {"key": "Value1"})]).partition("Value1")[:2])


def _reads(form: Format, text: str) -> bool:
    parser = Answer(partial(form.read, start=AnswerStart.THOUGHT), [_CALLED], drops_space=False)
    return _gives(parser, text, {"key": "Value1"})


def _gives(parser: Parser, text: str, arguments: dict[str, str]) -> bool:
    pieces = parser.feed(text) + parser.finish()
    try:
        return arguments == dict(json.loads("".join(piece.text for piece in pieces if piece.kind == "arguments")))
    except ValueError:
        return False
