"""Preprocessing: reads a request's body, then parses and tokenizes it on a worker, within the memory budget."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import TypeVar

from starlette.requests import Request

from lookup import QueueFullError
from lookup.text.pacing import pace
from lookup_server.api.service import service_of
from lookup_server.http.body import Body, decoded_bytes, parse
from lookup_server.http.errors import ApiError
from lookup_server.http.in_flight import InFlightRequest

MAX_BODY_BYTES = 32 * 2**20
BODY_SECONDS = 120

Result = TypeVar("Result")


async def preprocess(
    request: Request, schema: type[Body], prepare: Callable[[Body, InFlightRequest], Result]
) -> Result:
    service = service_of(request)
    body = bytearray()

    def work() -> Result:
        request_state.hold(decoded_bytes(body) - len(body))
        parsed = parse(body, schema)
        body.clear()
        pace()
        service.require_model(parsed.model)
        return prepare(parsed, request_state)

    async def read_and_prepare() -> Result:
        await _read(request, request_state, body)
        request_state.watch_client()
        return await service.thread_pools.run(len(body), work, request_state.check)

    service.require_ready()
    _check_size(int(request.headers.get("content-length", 0)))
    try:
        request_state = service.in_flight.begin(request)
        return await request_state.unless_ended(read_and_prepare())
    except QueueFullError:
        service.metrics.record_rejection()
        raise
    finally:
        body = bytearray()


async def _read(request: Request, request_state: InFlightRequest, body: bytearray) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                _check_size(len(body) + len(chunk))
                request_state.hold(len(chunk))
                body += chunk
            return
    message = f"The request body did not arrive within {BODY_SECONDS} seconds."
    raise ApiError(408, message, headers={"Connection": "close"})


def _check_size(size: int) -> None:
    """Starlette's own limit answers in plain text, which the SDKs don't show."""
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"The request body is over the limit of {MAX_BODY_BYTES // 2**20} MiB.")
