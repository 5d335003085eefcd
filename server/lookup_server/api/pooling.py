"""What the embedding and rerank routes share: their common fields, and running a request on a pooler."""

import asyncio
import contextlib
import dataclasses
import time
from concurrent.futures import Future
from typing import ClassVar, Generic, TypeVar

from pydantic import Field
from starlette.requests import Request

from lookup.pooling.base import PoolingRequest, PoolingResult, Task
from lookup_server.api.preprocessing import preprocess
from lookup_server.api.service import PoolerService, models_of
from lookup_server.http.access import tenant_salt
from lookup_server.http.body import RequestBody
from lookup_server.http.in_flight import InFlightRequest

MAX_INPUTS = 2**14
_BYTES_PER_INPUT = 1024  # for its arrays and its entry in the answer
_BYTES_PER_VALUE = 8  # A vector is held twice as it arrives. Its JSON is made a part at a time.


class PoolingBody(RequestBody):
    task: ClassVar[Task]

    truncate_prompt_tokens: int | None = None
    truncate: bool = False  # as in Ollama, TEI and Jina
    cache_salt: str = Field(default="", max_length=1024)

    def to_request(self) -> PoolingRequest:
        raise NotImplementedError

    @property
    def truncation(self) -> int | None:
        return -1 if self.truncate and self.truncate_prompt_tokens is None else self.truncate_prompt_tokens


Body = TypeVar("Body", bound=PoolingBody)


@dataclasses.dataclass(frozen=True)
class Pooled(Generic[Body]):
    body: Body
    model: str
    result: PoolingResult

    @property
    def usage(self) -> dict[str, int]:
        return {"prompt_tokens": self.result.tokens, "total_tokens": self.result.tokens}


async def run_pooling(request: Request, schema: type[Body]) -> Pooled[Body]:
    """The work stops as soon as the request ends, for whatever reason."""
    loop = asyncio.get_running_loop()
    outcome = Future[PoolingResult | Exception]()
    outcome.set_running_or_notify_cancel()

    def submit(body: Body, request_state: InFlightRequest) -> tuple[Body, PoolerService, InFlightRequest]:
        service = models_of(request).pooler(body.model, schema.task)
        job = dataclasses.replace(body.to_request(), cache_salt=tenant_salt(request, body.cache_salt))
        request_state.hold(len(job.inputs) * (_BYTES_PER_INPUT + service.dimensions * _BYTES_PER_VALUE))
        request_id = service.pooler.submit(job, outcome.set_result)

        def cancel(ended: object) -> None:
            service.pooler.cancel(request_id)

        # It is arranged here because a route that has ended in the meantime never sees the id.
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(request_state.ended.add_done_callback, cancel)
        return body, service, request_state

    async def wait() -> PoolingResult | Exception:
        return await asyncio.wrap_future(outcome)

    body, service, request_state = await preprocess(request, schema, submit)
    result = await request_state.unless_ended(wait())
    if isinstance(result, Exception):
        raise result
    service.record(result.tokens, time.perf_counter() - request.state.arrived)
    return Pooled(body, service.model_name, result)
