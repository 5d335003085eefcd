"""A job's life, as the event loop sees it."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect, Request

from lookup import Failure, Output, RequestError, Summary
from lookup_server.api.choices import Choice, Delta
from lookup_server.api.intake import take_in
from lookup_server.api.job import Job
from lookup_server.api.service import Service, service_of
from lookup_server.http.access import pool_of
from lookup_server.http.body import Body
from lookup_server.http.errors import ApiError

# What may be held of an answer that the client has not been sent, and about what its parts take.
MAX_STREAM_BYTES, MAX_WHOLE_BYTES = 16 * 2**20, 256 * 2**20
_TOKEN_BYTES, _ALTERNATIVE_BYTES = 300, 100
PAUSE_SECONDS = 10.0  # Agents give up on a stream that is silent for minutes, as it is during a long prompt.


async def generate(
    request: Request, schema: type[Body], translate: Callable[[Service, Body], Job]
) -> tuple[Body, "Generation"]:
    """Submits before it returns, so that a refusal comes before any response. The caller must `close` the result."""
    generation = Generation(request)

    def prepare(body: Body) -> Body:
        generation.submit(translate(generation.service, body))
        return body

    try:
        body = await take_in(request, schema, prepare)
    except BaseException:
        generation.close()
        raise
    generation.watch_client()
    return body, generation


class Generation:
    job: Job

    def __init__(self, request: Request) -> None:
        self.service, self._request, self._loop = service_of(request), request, asyncio.get_running_loop()
        self._events: asyncio.Queue[tuple[int, Output] | Exception] = asyncio.Queue()
        self._ids: list[int] = []
        self._choices: list[Choice] = []
        self._summaries: dict[int, Summary] = {}
        self._completion_tokens = self._held_bytes = 0
        self._watcher: asyncio.Task[None] | None = None
        self._error: Exception | None = None

    def submit(self, job: Job) -> None:
        """Not on the event loop: a grammar is compiled here."""
        self.job, service = job, self.service
        salt = pool_of(self._request, job.params.cache_salt)
        params = dataclasses.replace(job.params, cache_salt=salt, skip_special_tokens=job.markers == frozenset())
        scored = sum(map(len, job.prompts)) * params.n if params.prompt_logprobs else 0
        if scored * (_TOKEN_BYTES + _ALTERNATIVE_BYTES * (params.logprobs or 0)) > MAX_WHOLE_BYTES:
            message = f"The prompts' logprobs would be over the limit of {MAX_WHOLE_BYTES // 2**20} MiB. Ask for fewer."
            raise ApiError(400, message, "logprobs", "answer_too_large")
        for index in range(len(job.prompts) * params.n):
            self._choices.append(Choice(index, job, service.tokenizer))
        for number, prompt in enumerate(job.prompts):
            timer = service.metrics.time_request(self._request.state.arrived)
            try:
                on_event = partial(self._hand_over, number * params.n, timer.record)
                self._ids.append(service.engine.submit(prompt, params, on_event))
            except RequestError as error:
                error.param = job.fields.get(error.param or "", error.param)
                raise

    def watch_client(self) -> None:
        async def watch() -> None:
            while (await self._request.receive())["type"] != "http.disconnect":
                pass
            self._fail(ClientDisconnect())

        self._watcher = asyncio.create_task(watch())

    async def deltas(self) -> AsyncIterator[Delta]:
        """Raises ApiError, or ClientDisconnect."""
        while len(self._summaries) < len(self._choices):
            yield self._read(await self._events.get())

    async def deltas_and_pauses(self) -> AsyncIterator[Delta | None]:
        """With a None whenever PAUSE_SECONDS pass with nothing to tell the client."""
        deadline = self._loop.time() + PAUSE_SECONDS
        while len(self._summaries) < len(self._choices):
            try:
                async with asyncio.timeout_at(deadline):
                    delta = self._read(await self._events.get())
            except TimeoutError:
                delta = None
            yield delta
            if delta is None or delta.pieces:
                deadline = self._loop.time() + PAUSE_SECONDS

    async def collect(self) -> list[Delta]:
        """Each choice, whole."""
        choices = [Delta(index) for index in range(len(self._choices))]
        try:
            async for delta in self.deltas():
                choices[delta.index].extend(delta)
        finally:
            self.close()
        return choices

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        if len(self._summaries) < len(self._choices):
            self._fail(ClientDisconnect())
            self._cancel()
        if self._ids:
            usage = self.usage()
            outcome = {name: usage[name] for name in ("prompt_tokens", "completion_tokens")}
            ended = "hung_up" if isinstance(self._error, ClientDisconnect) else "error" if self._error else "finished"
            self._request.state.outcome = {**outcome, "ended": ended}

    def usage(self) -> dict[str, Any]:
        """Of the deltas read so far."""
        prompt_tokens = sum(map(len, self.job.prompts))
        firsts = (summary for index, summary in self._summaries.items() if index % self.job.params.n == 0)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(summary.cached_tokens for summary in firsts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(choice.reasoning_tokens for choice in self._choices),
                "accepted_prediction_tokens": self._total("accepted_prediction_tokens"),
                "rejected_prediction_tokens": self._total("rejected_prediction_tokens"),
            },
        }

    def speculation_figures(self) -> dict[str, Any]:
        """The `metrics` object of a finished answer."""
        drafts, drafted, accepted = map(self._total, ("spec_steps", "draft_tokens", "accepted_tokens"))
        figures = {
            "num_decode_steps": self._total("decode_steps"),
            "num_spec_steps": drafts,
            "num_draft_tokens": drafted,
            "num_accepted_draft_tokens": accepted,
            "draft_acceptance_rate": accepted / drafted if drafted else 0.0,
            "mean_acceptance_length": 1 + accepted / drafts if drafts else 1.0,
        }
        return {"speculative_decoding": figures}

    def _read(self, event: tuple[int, Output] | Exception) -> Delta:
        if isinstance(event, Exception):
            raise event
        index, output = event
        self._held_bytes -= _weight(output) if self.job.stream else 0
        self._completion_tokens += len(output.tokens)
        if output.summary:
            self._summaries[index] = output.summary
        return self._choices[index].read(output)

    def _total(self, name: str) -> int:
        return sum(getattr(summary, name) for summary in self._summaries.values())

    def _hand_over(self, first: int, record: Callable[[Output | Failure], None], event: Output | Failure) -> None:
        """On the engine's thread."""
        record(event)
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._receive, first, event)

    def _receive(self, first: int, event: Output | Failure) -> None:
        if self._error:
            return
        if isinstance(event, Failure):
            status = 400 if event.param else 503 if self.service.draining else 500
            self._fail(ApiError(status, event.message, self.job.fields.get(event.param or "")))
            return
        self._held_bytes += _weight(event)
        self._events.put_nowait((first + event.choice, event))
        if self.job.stream and self._held_bytes > MAX_STREAM_BYTES:
            message = f"The stream is read too slowly: {MAX_STREAM_BYTES // 2**20} MiB of the answer were waiting."
            self._fail(ApiError(408, message, code="slow_reader"))
        elif self._held_bytes > MAX_WHOLE_BYTES:
            message = f"The answer is over the limit of {MAX_WHOLE_BYTES // 2**20} MiB. Stream it, or ask for less."
            self._fail(ApiError(400, message, code="answer_too_large"))

    def _fail(self, error: Exception) -> None:
        """Stop generating, drop what is unread, and wake the reader with the error."""
        if not self._error:
            self._error = error
            self._cancel()
            while not self._events.empty():
                self._events.get_nowait()
            self._events.put_nowait(error)

    def _cancel(self) -> None:
        for request_id in self._ids:
            self.service.engine.cancel(request_id)


def _weight(output: Output) -> int:
    return sum(_TOKEN_BYTES + _ALTERNATIVE_BYTES * len(token.top_logprobs) for token in output.tokens)
