"""What chat completions and completions share: the object around the choices, whole or in chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from typing import Any, ClassVar

from starlette.responses import Response

from lookup.chat.reply import Kind, Piece
from lookup.text.tokenizer import Tokenizer
from lookup_server.api.choices import Delta, Scored
from lookup_server.api.generation import Generation
from lookup_server.api.sampling_schema import ChoicesRequest
from lookup_server.http.errors import ApiError
from lookup_server.http.sse import (
    DONE,
    KEEP_ALIVE,
    Deferred,
    EventStream,
    EventTemplate,
    event,
    event_parts,
    json_response,
)


def finite(logprob: float | None) -> float:
    """JSON has no infinity. This is OpenAI's figure for a token that can't occur."""
    return logprob if logprob is not None and logprob > -9999 else -9999.0


def token_id_text(token: int) -> str:
    """For `return_tokens_as_token_ids`."""
    return f"token_id:{token}"


def logprob_entries(scored: Sequence[Scored], tokenizer: Tokenizer, as_ids: bool) -> Deferred:
    def entry(token: int, data: bytes, logprob: float | None) -> dict[str, Any]:
        text = token_id_text(token) if as_ids else data.decode(errors="backslashreplace")
        return {"token": text, "logprob": finite(logprob), "bytes": list(data)}

    def with_likeliest(each: Scored) -> dict[str, Any]:
        token, data = each
        likeliest = [entry(other, tokenizer.token_bytes(other), value) for other, value in token.top_logprobs]
        return {**entry(token.id, data, token.logprob), "top_logprobs": likeliest}

    return Deferred(with_likeliest, scored)


class Envelope(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: ChoicesRequest, generation: Generation) -> None:
        self._body = body
        self._generation = generation
        self._tokenizer = generation.service.tokenizer
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": generation.model_name,
        }
        self._templates: dict[tuple[int, Kind], EventTemplate] = {}  # by choice, and the kind of text

    @abstractmethod
    def whole(self, choice: Delta) -> dict[str, Any]:
        """A choice of an answer that is not streamed."""

    @abstractmethod
    def chunks(self, delta: Delta) -> list[dict[str, Any]]:
        """The choice of each chunk that a delta makes."""

    def once(self) -> dict[str, Any]:
        """Top-level fields of a whole answer, or of the first chunk."""
        return {}

    async def respond(self) -> Response:
        if self._body.stream:
            return EventStream(self._events(), self._generation.close)
        choices = await self._generation.collect()

        def render() -> Response:
            whole = [self.whole(choice) for choice in choices]
            return json_response({**self._head, "choices": whole, **self.once(), **self._totals()})

        return await self._generation.write(render)

    def _token_fields(self, delta: Delta) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if self._body.return_token_ids:
            fields["token_ids"] = [token.id for token in delta.tokens]
        if self._body.return_token_sources:
            fields["token_sources"] = [{"text": token.text, "source": token.source} for token in delta.tokens]
        return fields

    def _totals(self) -> dict[str, Any]:
        return {"usage": self._generation.usage(), "metrics": self._generation.speculation_figures()}

    def _chunk(self, choice: dict[str, Any], once: dict[str, Any]) -> dict[str, Any]:
        options = self._body.stream_options
        chunk = {**self._head, "choices": [choice], **once}
        if options.include_usage:
            chunk["usage"] = self._generation.usage() if options.continuous_usage_stats else None
        return chunk

    def _text_event(self, delta: Delta) -> bytes | None:
        """The quick way to write a started choice's delta, if it is only text of one kind."""
        if delta.finish_reason or delta.scored or not delta.pieces:
            return None
        kind = delta.pieces[0].kind
        texts = [piece.text for piece in delta.pieces if piece.kind == kind]
        if kind not in ("content", "reasoning") or len(texts) < len(delta.pieces) or not any(texts):
            return None

        def content(text: str) -> dict[str, Any]:
            [choice] = self.chunks(Delta(delta.index, pieces=[Piece(kind, text)]))
            return self._chunk(choice, {})

        if not (template := self._templates.get((delta.index, kind))):
            template = self._templates[delta.index, kind] = EventTemplate(content)
        return template.fill("".join(texts))

    async def _events(self) -> AsyncGenerator[bytes, None]:
        body = self._body
        options = body.stream_options
        only_text = not (body.return_token_ids or body.return_token_sources or options.continuous_usage_stats)
        started: set[int] = set()  # choices
        once = self.once()
        try:
            async for delta in self._generation.deltas_and_pauses(kept=False):
                if delta is None:
                    yield KEEP_ALIVE
                    continue
                if only_text and delta.index in started and (text_event := self._text_event(delta)):
                    yield text_event
                    continue
                started.add(delta.index)
                for choice in self.chunks(delta):
                    for part in event_parts(self._chunk(choice, once)):
                        yield part
                    once = {}
            if options.include_usage:
                yield event({**self._head, "choices": [], **self._totals()})
        except ApiError as error:
            yield event(error.envelope())
        yield DONE
