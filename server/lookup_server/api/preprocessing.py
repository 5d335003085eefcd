"""Preprocessing: reads a request's body, then parses and tokenizes it on a worker, within the memory budget."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import TypeVar

from starlette.requests import Request

from lookup import QueueFullError
from lookup.text.pacing import pace
from lookup_server.api.memory_accounting import HOLD
from lookup_server.api.service import models_of
from lookup_server.http.blobs import split_blobs
from lookup_server.http.body import Body, decoded_bytes, parse
from lookup_server.http.errors import ApiError
from lookup_server.http.in_flight import InFlightRequest

MAX_BODY_BYTES = 32 * 2**20
MAX_BYTES_WITH_IMAGES = 96 * 2**20  # on a server with a model that sees. The limit above then holds for the rest.
BODY_SECONDS = 120

Result = TypeVar("Result")


async def preprocess(
    request: Request, schema: type[Body], prepare: Callable[[Body, InFlightRequest], Result]
) -> Result:
    """`prepare` is called on the worker. It is the one to look up the body's `model`."""
    models = models_of(request)
    takes_images = any(service.sees_images for service in models.services)
    limit = MAX_BYTES_WITH_IMAGES if takes_images else MAX_BODY_BYTES
    body = bytearray()

    def work() -> Result:
        HOLD.set(request_state.hold)
        parsed = _parse(body, schema, request_state, takes_images)
        pace()
        return prepare(parsed, request_state)

    async def read_and_prepare() -> Result:
        await _read(request, request_state, body, limit)
        request_state.watch_client()
        return await models.thread_pools.run(len(body), work, request_state.check)

    models.require_ready()
    _check_size(int(request.headers.get("content-length", 0)), limit)
    try:
        request_state = models.in_flight.begin(request)
        return await request_state.unless_ended(read_and_prepare())
    except QueueFullError:
        models.metrics.record_rejection()
        raise
    finally:
        body = bytearray()


def _parse(body: bytearray, schema: type[Body], request_state: InFlightRequest, takes_images: bool) -> Body:
    """It empties `body`, whose share of the memory budget passes to the result."""
    rest, blobs = split_blobs(body) if takes_images else (body, {})
    if len(rest) > MAX_BODY_BYTES:
        raise ApiError(413, f"Apart from its images, the request body is over {MAX_BODY_BYTES // 2**20} MiB.")
    request_state.hold(decoded_bytes(rest) + sum(map(len, blobs.values())) - len(body))
    parsed = parse(rest, schema, blobs)
    body.clear()
    return parsed


async def _read(request: Request, request_state: InFlightRequest, body: bytearray, limit: int) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                _check_size(len(body) + len(chunk), limit)
                request_state.hold(len(chunk))
                body += chunk
            return
    message = f"The request body did not arrive within {BODY_SECONDS} seconds."
    raise ApiError(408, message, headers={"Connection": "close"})


def _check_size(size: int, limit: int) -> None:
    """Starlette's own limit answers in plain text, which the SDKs don't show."""
    if size > limit:
        raise ApiError(413, f"The request body is over the limit of {limit // 2**20} MiB.")
