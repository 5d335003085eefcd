"""JSON and server-sent events. A long array is made and sent a part at a time, so that other requests go on."""

import asyncio
import json
import uuid
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from json.encoder import encode_basestring
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

DONE = b"data: [DONE]\n\n"
KEEP_ALIVE = b": keep-alive\n\n"  # a comment, which makes no event

_ITEMS_AT_ONCE = 64
_YIELD_BYTES = 2**16
_GAP = uuid.uuid4().hex  # stands for a long array, or a template's text. No client can know it.


@dataclass(frozen=True, slots=True)
class Deferred:
    """A JSON array of `make(item)` for each item."""

    make: Callable[[Any], Any]
    items: Sequence[Any]


class _Encoder(json.JSONEncoder):
    def __init__(self) -> None:
        super().__init__(ensure_ascii=False, separators=(",", ":"))
        self.long: list[Deferred] = []
        self._room = _ITEMS_AT_ONCE

    def default(self, value: Any) -> Any:
        if not isinstance(value, Deferred):
            return list(value)
        if len(value.items) <= self._room:
            self._room -= len(value.items)
            return list(map(value.make, value.items))
        self.long.append(value)
        return _GAP

    def as_bytes(self, content: Any) -> bytes:
        return _to_bytes(self.encode(content))


def _to_bytes(text: str) -> bytes:
    """A lone surrogate, which an error message may quote, goes out as its JSON escape."""
    if not text.isascii():  # Some clients split lines at these characters too.
        text = text.replace("\u2028", "\\u2028").replace("\u2029", "\\u2029").replace("\x85", "\\u0085")
    return text.encode(errors="backslashreplace")


def json_parts(content: Any, before: bytes = b"", after: bytes = b"") -> Iterator[bytes]:
    """There is only one unless a `Deferred` is long."""
    encoder = _Encoder()
    whole = before + encoder.as_bytes(content) + after
    *leads, rest = whole.split(f'"{_GAP}"'.encode()) if encoder.long else [whole]
    for lead, array in zip(leads, encoder.long, strict=True):
        for start in range(0, len(array.items), _ITEMS_AT_ONCE):
            items = encoder.as_bytes(list(map(array.make, array.items[start : start + _ITEMS_AT_ONCE])))[1:-1]
            yield (b"," if start else lead + b"[") + items
        yield b"]"
    yield rest


def event_parts(content: Any, name: str = "") -> Iterator[bytes]:
    return json_parts(content, f"event: {name}\ndata: ".encode() if name else b"data: ", b"\n\n")


def event(content: Any, name: str = "") -> bytes:
    return b"".join(event_parts(content, name))


class EventTemplate:
    """Events that differ only in one string. The rest of `content(string)` is serialized once."""

    def __init__(self, content: Callable[[str], Any]) -> None:
        self._before, self._after = event(content(_GAP)).split(f'"{_GAP}"'.encode())

    def fill(self, text: str) -> bytes:
        return self._before + _to_bytes(encode_basestring(text)) + self._after


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return b"".join(json_parts(content))


def json_response(content: Any) -> Response:
    """With a length, unless it has several parts."""
    parts = json_parts(content)
    first = next(parts)
    second = next(parts, None)

    async def rest() -> AsyncGenerator[bytes, None]:
        yield first + (second or b"")
        for part in parts:
            await asyncio.sleep(0)
            yield part

    kind = JsonResponse.media_type
    return Response(first, media_type=kind) if second is None else StreamingResponse(rest(), media_type=kind)


class EventStream(Response):
    """Sends `events`, and calls `on_close` however the stream ends."""

    media_type = "text/event-stream"

    def __init__(self, events: AsyncGenerator[bytes, None], on_close: Callable[[], None]) -> None:
        self._events = events
        self._on_close = on_close
        self.status_code = 200
        self.background = None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        bytes_since_yield = 0  # bytes since other tasks were last given a turn
        try:
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            with suppress(ClientDisconnect):
                async with aclosing(self._events) as events:
                    async for body in events:
                        await send({"type": "http.response.body", "body": body, "more_body": True})
                        if (bytes_since_yield := bytes_since_yield + len(body)) > _YIELD_BYTES:
                            await asyncio.sleep(0)
                            bytes_since_yield = 0
            await send({"type": "http.response.body", "body": b""})
        finally:
            self._on_close()
