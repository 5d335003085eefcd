"""Takes a request in: reads its body, then decodes and prepares it off the event loop, within a memory budget."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from starlette.requests import Request

from lookup import QueueFullError
from lookup_server.api.service import service_of
from lookup_server.http.body import Body, parse
from lookup_server.http.errors import ApiError

MAX_BODY_BYTES = 32 * 2**20
MAX_INTAKE_BYTES = 512 * 2**20  # of all requests together
WAITING_BYTES = 256 * 2**10  # charged for each that waits for a thread, so that small ones are bounded too
BODY_SECONDS = 120

Result = TypeVar("Result")


async def take_in(request: Request, schema: type[Body], prepare: Callable[[Body], Result]) -> Result:
    service, body, held = service_of(request), bytearray(), 0

    def hold(size: int) -> None:
        nonlocal held
        if service.intake_bytes + size > MAX_INTAKE_BYTES:
            raise QueueFullError("Too many requests are being read.")
        service.intake_bytes += size
        held += size

    def work() -> Result:
        parsed = parse(body, schema)
        service.require_model(parsed.model)
        return prepare(parsed)

    service.require_ready()
    _check_size(int(request.headers.get("content-length", 0)))
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                _check_size(len(body) + len(chunk))
                hold(len(chunk))
                body += chunk
        hold(WAITING_BYTES)
        return await asyncio.to_thread(work)
    except TimeoutError:
        message = f"The request body did not arrive within {BODY_SECONDS} seconds."
        raise ApiError(408, message, headers={"Connection": "close"}) from None
    except QueueFullError:
        service.metrics.record_rejection()
        raise
    finally:
        service.intake_bytes -= held


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"The request body is over the limit of {MAX_BODY_BYTES // 2**20} MiB.")
