"""A conversation with its tools and its format, as a prompt, a grammar and a parser for the answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lookup.chat.answer import Answer
from lookup.chat.capabilities import Message, probe_capabilities
from lookup.chat.constraints import Constraint
from lookup.chat.documents import checked_documents, fit_document
from lookup.chat.effort import Efforts
from lookup.chat.formats.base import AnswerSpec, AnswerStart
from lookup.chat.lark import Lark
from lookup.chat.messages import fit, written_calls
from lookup.chat.outline import call_outline
from lookup.chat.reply import Parser
from lookup.chat.results import RESULT_MARKERS
from lookup.chat.template_parser import TemplateParser
from lookup.chat.texts import with_content_as_text
from lookup.chat.tools import Tool
from lookup.text.image_parts import take_images
from lookup.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Chat:
    # In transformers' form, with an assistant's reasoning as `reasoning_content`. Content is text, or a list of text
    # and image parts.
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    required: bool = False  # whether the answer must be calls
    parallel: bool = True
    constraint: Constraint | None = None  # on the content
    effort: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template. They win over `effort`.


@dataclass(frozen=True, kw_only=True)
class PreparedChat:
    """What the engine needs to answer a chat, and what parses that answer."""

    prompt: list[int]
    grammar: str | None
    outline: str | None
    new_parser: Callable[[], Parser]
    markers: frozenset[int] | None  # the special tokens that the parser must see; None is all of them
    stop_ids: list[int]
    reasoning_markers: tuple[str, str] | None


class ChatFormat:
    """One model's chat template, with the formats of its reasoning and its tool calls."""

    def __init__(self, tokenizer: Tokenizer, defaults: Mapping[str, Any] | None = None) -> None:
        """`defaults` are template variables, over which a request's effort and its own variables win."""
        self._defaults = defaults or {}
        self._tokenizer = tokenizer
        self.capabilities = probe_capabilities(tokenizer)
        self._efforts = Efforts(tokenizer, self.capabilities)
        form = self.capabilities.form
        thinking = (form.thinking.opener, form.thinking.closer)
        self._thinking_tokens = tokenizer.markers_in(thinking)
        self._tokens = {**tokenizer.markers_in(form.markers), **self._thinking_tokens}
        self._escaper = tokenizer.escaper([*self._tokens, *RESULT_MARKERS])

    def render(self, chat: Chat, must_fit: bool = False) -> list[int]:
        """The prompt. Special tokens in users' text are escaped first, so that the markup added later is not."""
        tools = [tool.for_template() for tool in chat.tools]
        taken, images = take_images(chat.messages)
        messages = [with_content_as_text(message) for message in taken]
        self._tokenizer.check_conversation(messages, {"tools": tools, **self._defaults, **chat.variables})
        variables = {**self._defaults, **self._efforts.variables(chat.effort), **chat.variables}
        messages, tools, variables = self._escaper.mark([messages, tools, variables])
        variables |= {"tools": tools} if tools and self.capabilities.tool_section else {}
        documents = checked_documents(variables.pop("documents", None))
        if documents and self.capabilities.document_fields:
            variables["documents"] = [fit_document(document, self.capabilities) for document in documents]
        fitted = fit(messages, tools, documents, self.capabilities)
        return self._tokenizer.render_marked(fitted, variables, self._escaper, must_fit, images)

    def prepare(self, chat: Chat, must_fit: bool = False) -> PreparedChat:
        tokenizer = self._tokenizer
        form = self.capabilities.form
        prompt = self.render(chat, must_fit)
        start = self._start(chat, prompt)
        grammar = self._grammar(chat, start)
        drops_space = start is not AnswerStart.CONTINUING and tokenizer.drops_leading_space
        new_parser: Callable[[], Parser] = partial(Answer, partial(form.read, start=start), chat.tools, drops_space)
        seen = self._tokens if chat.tools or not form.opener else self._thinking_tokens
        markers: frozenset[int] | None = tokenizer.special_ids.intersection(seen.values())
        if self.capabilities.response_template and grammar is None and (self.capabilities.calls or not chat.tools):
            new_parser = partial(self._template_parser, tokenizer.decode(prompt), chat.tools)
            markers = None
        return PreparedChat(
            prompt=prompt,
            grammar=grammar,
            outline=self.outline(chat),
            new_parser=new_parser,
            markers=markers,
            stop_ids=tokenizer.marker_ids(form.stops),
            reasoning_markers=form.reasoning_markers(start),
        )

    def outline(self, chat: Chat) -> str | None:
        """A call to each tool, with blanks for its values."""
        return None if self._has_unknown_call_format else call_outline(chat.tools, self.capabilities.form)

    def written(self, message: Message) -> str:
        """A message's content and its calls, as the model would generate them."""
        if not message.get("tool_calls"):
            return str(message["content"])
        return "\n".join(filter(None, [message["content"], written_calls(message["tool_calls"], self.capabilities)]))

    def _template_parser(self, prompt: str, tools: Sequence[Tool]) -> Parser:
        return TemplateParser(self._tokenizer.response_parser(prompt, [tool.for_template() for tool in tools]), tools)

    def _start(self, chat: Chat, prompt: list[int]) -> AnswerStart:
        thinking = self.capabilities.form.thinking
        ending = self._tokenizer.decode(prompt[-32:]).rstrip()
        if self.capabilities.thinks and ending.endswith(thinking.opener):
            return AnswerStart.THINKING
        if chat.variables.get("continue_final_message"):
            return AnswerStart.CONTINUING
        return (
            AnswerStart.FRESH
            if self.capabilities.thinks and not ending.endswith(thinking.closer)
            else AnswerStart.THOUGHT
        )

    def _grammar(self, chat: Chat, start: AnswerStart) -> str | None:
        lark = Lark(self._tokens)
        make_spec = partial(AnswerSpec, tools=chat.tools, parallel=chat.parallel, content=None)
        if chat.required:
            spec = make_spec()
        elif chat.constraint:
            spec = make_spec(content=chat.constraint.expression(lark))
        elif any(tool.strict or not chat.parallel for tool in chat.tools) and not self._has_unknown_call_format:
            spec = make_spec(free=True)
        else:
            return None
        return lark.source(self.capabilities.form.grammar(lark, spec, start))

    @property
    def _has_unknown_call_format(self) -> bool:
        """Whether only transformers' parser can read the model's calls. No grammar can be written for those."""
        return self.capabilities.response_template and self.capabilities.calls
