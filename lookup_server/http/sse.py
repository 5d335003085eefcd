"""JSON and server-sent events."""

import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send


def to_json(content: Any) -> bytes:
    """A lone surrogate, which an error message may quote, goes out as its JSON escape."""
    return json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def event(content: Any, name: str = "") -> bytes:
    # Some clients split lines at these characters too.
    data = to_json(content).replace(b"\xe2\x80\xa8", b"\\u2028").replace(b"\xe2\x80\xa9", b"\\u2029")
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + data.replace(b"\xc2\x85", b"\\u0085") + b"\n\n"


DONE = b"data: [DONE]\n\n"


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return to_json(content)


class EventStream(Response):
    """Sends `events`, and calls `on_close` however the stream ends."""

    media_type = "text/event-stream"

    def __init__(self, events: AsyncGenerator[bytes, None], on_close: Callable[[], None]) -> None:
        self._events, self._on_close = events, on_close
        self.status_code, self.background = 200, None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            with suppress(ClientDisconnect):
                async with aclosing(self._events) as events:
                    async for body in events:
                        await send({"type": "http.response.body", "body": body, "more_body": True})
            await send({"type": "http.response.body", "body": b""})
        finally:
            self._on_close()
