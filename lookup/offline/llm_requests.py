"""The requests that `LLM` makes of an engine or a pooler, and how their events become results."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lookup.chat.reply import Parser, Piece, Verbatim
from lookup.engine.engine import InternalEngine
from lookup.engine.events import Event, Failure, Output, Token
from lookup.engine.params import SamplingParams
from lookup.errors import EngineError, RequestError
from lookup.offline.llm_outputs import CompletionOutput, RequestOutput, Schema
from lookup.pooling.base import Pooler, PoolingRequest, PoolingResult


@dataclass(kw_only=True)
class Generation:
    engine: InternalEngine
    prompt: list[int]
    params: SamplingParams
    schema: Schema | None
    prompt_text: str | None = None
    new_parser: Callable[[], Parser] = Verbatim
    hidden: frozenset[int] = frozenset()  # special tokens whose text the parser must not see
    _id: int = field(init=False)
    _tokens: dict[int, list[Token]] = field(init=False, default_factory=dict)  # by unfinished choice
    _finished: list[CompletionOutput] = field(init=False, default_factory=list)
    _prompt_logprobs: tuple[Token, ...] = field(init=False, default=())

    def start(self, post: Callable[[Event], None]) -> None:
        self._id = self.engine.submit(self.prompt, self.params, post)

    def cancel(self) -> None:
        self.engine.cancel(self._id)

    def receive(self, event: Event) -> RequestOutput | None:
        if isinstance(event, Failure):
            raise RequestError(event.message, event.param) if event.param else EngineError(event.message)
        self._tokens.setdefault(event.choice, []).extend(event.tokens)
        self._prompt_logprobs = self._prompt_logprobs or event.prompt_logprobs
        if event.finish_reason:
            self._finished.append(self._choice(self._tokens.pop(event.choice), event))
        if len(self._finished) < self.params.n:
            return None
        return RequestOutput(
            prompt=self.prompt_text,
            prompt_token_ids=list(self.prompt),  # a copy, which doesn't keep the prompt's pictures alive
            outputs=sorted(self._finished, key=lambda choice: choice.index),
            prompt_logprobs=list(self._prompt_logprobs) if self.params.prompt_logprobs else None,
        )

    def _choice(self, tokens: list[Token], last: Output) -> CompletionOutput:
        assert last.finish_reason and last.summary
        parser = self.new_parser()
        pieces = [piece for token in tokens for piece in parser.feed(self._text_of(token))]
        pieces += parser.finish(cut=last.finish_reason != "stop" or last.summary.stop_string is not None)
        calls = _tool_calls(pieces)
        broke_off = any(piece.kind == "incomplete" for piece in pieces)
        called = calls and last.finish_reason == "stop"
        return CompletionOutput(
            index=last.choice,
            text="".join(piece.text for piece in pieces if piece.kind == "content"),
            reasoning="".join(piece.text for piece in pieces if piece.kind == "reasoning"),
            tool_calls=calls,
            token_ids=[token.id for token in tokens],
            finish_reason="length" if broke_off else "tool_calls" if called else last.finish_reason,
            summary=last.summary,
            logprobs=None if self.params.logprobs is None else tokens,
            schema=self.schema,
        )

    def _text_of(self, token: Token) -> str:
        if token.id not in self.hidden:
            return token.text
        return token.text.replace(self.engine.tokenizer.token_bytes(token.id).decode(errors="replace"), "")


def _tool_calls(pieces: Sequence[Piece]) -> list[dict[str, Any]]:
    calls: list[dict[str, Any]] = []
    for piece in pieces:
        if piece.kind == "call":
            function = {"name": piece.text, "arguments": ""}
            calls.append({"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function})
        elif piece.kind == "arguments":
            calls[-1]["function"]["arguments"] += piece.text
    return calls


@dataclass
class Pooling:
    """Of one input. The pooler batches the requests that it has at once."""

    pooler: Pooler
    request: PoolingRequest
    _id: int = field(init=False)

    def start(self, post: Callable[[PoolingResult | Exception], None]) -> None:
        self._id = self.pooler.submit(self.request, post)

    def cancel(self) -> None:
        self.pooler.cancel(self._id)

    def receive(self, event: PoolingResult | Exception) -> np.ndarray:
        if isinstance(event, Exception):
            raise event
        return np.asarray(event.values[0])
