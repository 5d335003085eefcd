"""POST /v1/messages and /v1/messages/count_tokens."""

import uuid
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic_core import from_json

from lookup.chat.reply import Piece
from lookup_server.api.anthropic.messages_schema import CountRequest, MessagesRequest, messages_job
from lookup_server.api.choices import Delta
from lookup_server.api.generation import Generation, generate
from lookup_server.api.preprocessing import preprocess
from lookup_server.api.service import models_of
from lookup_server.http.errors import ApiError
from lookup_server.http.in_flight import InFlightRequest
from lookup_server.http.sse import EventStream, JsonResponse, event

router = APIRouter()

Event = dict[str, Any]

# For each kind of piece: the type of its deltas, and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "arguments": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}


@router.post("/v1/messages")
async def create_message(request: Request) -> Response:
    _, generation = await generate(request, MessagesRequest, messages_job)
    writer = _Writer(generation)
    if generation.job.stream:
        return EventStream(_stream(writer, generation), generation.close)
    [choice] = await generation.collect()

    def render() -> Response:
        last, _ = deque(writer.events(choice), maxlen=2)
        return JsonResponse(writer.message() | last["delta"] | {"metrics": last["metrics"]})

    return await generation.write(render)


@router.post("/v1/messages/count_tokens")
async def count_tokens(request: Request) -> Response:
    def answer(body: CountRequest, request_state: InFlightRequest) -> Response:
        service = models_of(request).generator(body.model)
        return JsonResponse({"input_tokens": len(body.prompt_tokens(service, body.as_chat(service)))})

    return await preprocess(request, CountRequest, answer)


async def _stream(writer: "_Writer", generation: Generation) -> AsyncGenerator[bytes, None]:
    yield event({"type": "message_start", "message": writer.message()}, "message_start")
    try:
        async for delta in generation.deltas_and_pauses():
            contents = writer.events(delta) if delta else [{"type": "ping"}]
            if events := b"".join(event(content, content["type"]) for content in contents):
                yield events
    except ApiError as error:
        yield event(error.anthropic_envelope(), "error")


class _Writer:
    """Builds the message's blocks, and says so in events. An event must be serialized before the next is taken."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._id = f"msg_{uuid.uuid4().hex}"
        self._blocks: list[dict[str, Any]] = []
        self._kind: str | None = None  # of the pieces that the last block takes, while it is open
        self._text: list[str] = []

    def message(self) -> dict[str, Any]:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self._generation.model_name}
        return {**head, "content": self._blocks, "stop_reason": None, "stop_sequence": None, "usage": self._usage()}

    def events(self, delta: Delta) -> Iterator[Event]:
        for piece in delta.pieces:
            if piece.kind != self._kind:
                yield from self._close()
                yield from self._open(piece)
            if piece.kind in _DELTAS:
                self._text.append(piece.text)
                kind, field = _DELTAS[piece.kind]
                yield self._event("delta", delta={"type": kind, field: piece.text})
        if delta.finish_reason:
            yield from self._close()
            reason = "length" if delta.broke_off else delta.finish_reason
            stop = delta.stop_string if reason == "stop" else None
            ending = {"stop_reason": _STOP_REASONS.get(reason, "stop_sequence" if stop else "end_turn")}
            if delta.context_full:
                ending = {"stop_reason": "model_context_window_exceeded"}
            totals = {"usage": self._usage(), "metrics": self._generation.speculation_figures()}
            yield {"type": "message_delta", "delta": {**ending, "stop_sequence": stop}, **totals}
            yield {"type": "message_stop"}

    def _usage(self) -> dict[str, Any]:
        """Anthropic's `input_tokens` are only those that were not cached."""
        usage = self._generation.usage()
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return {
            "input_tokens": usage["prompt_tokens"] - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"thinking_tokens": usage["completion_tokens_details"]["reasoning_tokens"]},
        }

    def _open(self, piece: Piece) -> Iterator[Event]:
        block: dict[str, Any]
        match piece.kind:
            case "reasoning":
                block = {"type": "thinking", "thinking": "", "signature": ""}
            case "content":
                block = {"type": "text", "text": ""}
            case "call":
                block = {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex[:24]}", "name": piece.text, "input": {}}
            case _:
                return
        self._kind = "arguments" if piece.kind == "call" else piece.kind
        self._text = []
        self._blocks.append(block)
        yield self._event("start", content_block=block)

    def _close(self) -> Iterator[Event]:
        if self._kind is None:
            return
        block = self._blocks[-1]
        text = "".join(self._text)
        if self._kind == "arguments":
            block["input"] = _input(text)
        else:
            block[block["type"]] = text
        if self._kind == "reasoning":  # Clients drop a block that has no signature. It is never checked.
            block["signature"] = self._id
            yield self._event("delta", delta={"type": "signature_delta", "signature": self._id})
        self._kind = None
        yield self._event("stop")

    def _event(self, stage: str, **fields: Any) -> Event:
        return {"type": f"content_block_{stage}", "index": len(self._blocks) - 1, **fields}


def _input(arguments: str) -> Any:
    """Of a call that broke off, as much as was written."""
    with suppress(ValueError):
        return from_json(arguments, allow_partial="trailing-strings", allow_inf_nan=False)
    return {"arguments": arguments}
