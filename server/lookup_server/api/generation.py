"""Submits a job to the engine, and collects or streams its outputs on the event loop."""

import asyncio
import dataclasses
from array import array
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from lookup import Failure, Output, QueueFullError, RequestError, Summary
from lookup_server.api.backlog import Backlog
from lookup_server.api.choices import ChoiceParser, Delta
from lookup_server.api.job import Job
from lookup_server.api.memory_accounting import echo_bytes, job_bytes, output_bytes
from lookup_server.api.preprocessing import preprocess
from lookup_server.api.service import Service, models_of
from lookup_server.http.access import tenant_salt
from lookup_server.http.body import Body
from lookup_server.http.errors import ApiError, as_api_error
from lookup_server.http.in_flight import InFlightRequest
from lookup_server.metrics import RequestTimer

# What may be held of an answer that the client has not been sent.
MAX_STREAM_BYTES = 16 * 2**20
MAX_WHOLE_BYTES = 256 * 2**20
PAUSE_SECONDS = 10.0  # Agents give up on a stream that is silent for minutes, as it is during a long prompt.
_WRITTEN_AT_ONCE = 2**18  # bytes held, above which writing an answer would hold up the event loop


async def generate(
    request: Request, schema: type[Body], translate: Callable[[Service, Body], Job]
) -> tuple[Body, "Generation"]:
    """Submits before it returns, so that a refusal comes before any response. The caller must `close` the result."""
    generation = Generation(request)

    def prepare(body: Body, request_state: InFlightRequest) -> Body:
        generation.choose_model(body.model)
        generation.submit(translate(generation.service, body), request_state)
        return body

    try:
        body = await preprocess(request, schema, prepare)
    except BaseException:
        generation.close()
        raise
    generation.follow_request()
    return body, generation


class Generation:
    service: Service
    model_name: str  # for the answer: the model's, or its adapter's
    job: Job

    def __init__(self, request: Request) -> None:
        self._request = request
        self._loop = asyncio.get_running_loop()
        self._backlog = Backlog(models_of(request).frontend.pacer)
        self._ids: list[int] = []
        self._choices: list[ChoiceParser] = []
        self._summaries: dict[int, Summary] = {}
        self._completion_tokens = 0
        self._unsent_bytes = 0
        self._error: Exception | None = None

    def choose_model(self, name: str | None) -> None:
        self.service = models_of(self._request).generator(name)
        self._adapter = self.service.adapter_of(name)
        self.model_name = self._adapter or self.service.model_name
        self._drafter_time = self.service.metrics.drafter_time

    def submit(self, job: Job, request_state: InFlightRequest) -> None:
        """Not on the event loop: a grammar is compiled here."""
        self.job = job
        self._request_state = request_state
        service = self.service
        salt = tenant_salt(self._request, job.params.cache_salt)
        params = dataclasses.replace(
            job.params, adapter=self._adapter, cache_salt=salt, skip_special_tokens=job.markers == frozenset()
        )
        if echo_bytes(job) > MAX_WHOLE_BYTES:
            message = f"The prompts' logprobs would be over the limit of {MAX_WHOLE_BYTES // 2**20} MiB. Ask for fewer."
            raise ApiError(400, message, "logprobs", "answer_too_large")
        request_state.hold(job_bytes(job))
        self._choices = [ChoiceParser(index, job, service.tokenizer) for index in range(len(job.prompts) * params.n)]
        for number, prompt in enumerate(job.prompts):
            timer = service.metrics.time_request(self._request.state.arrived)
            on_event = partial(service.mailbox.post, partial(self._receive, number * params.n, timer))
            try:
                self._ids.append(service.engine.submit(prompt, params, on_event, beside=next(iter(self._ids), None)))
            except RequestError as error:
                error.param = job.fields.get(error.param or "", error.param)
                raise
            if self._error:  # The request ended while this prompt was submitted.
                self._cancel()
                return
        self.job = dataclasses.replace(job, prompts=[array("i", prompt) for prompt in job.prompts])

    def follow_request(self) -> None:
        self._request_state.ended.add_done_callback(self._on_end)

    async def write(self, render: Callable[[], Response]) -> Response:
        """Make the response to a collected answer."""
        return await asyncio.to_thread(render) if self._request_state.held > _WRITTEN_AT_ONCE else render()

    async def deltas_and_pauses(self, kept: bool = True) -> AsyncIterator[Delta | None]:
        """Yields None after PAUSE_SECONDS of silence. Deltas that the caller has `kept` stay in the memory budget."""
        deadline = self._loop.time() + PAUSE_SECONDS
        while len(self._summaries) < len(self._choices):
            while (delta := self._read(kept)) is None and self._loop.time() < deadline:
                await self._backlog.wait(deadline)
            yield delta
            if delta is None or delta.pieces:
                deadline = self._loop.time() + PAUSE_SECONDS

    async def collect(self) -> list[Delta]:
        """Each choice, whole. Raises ApiError, or ClientDisconnect."""
        choices = [Delta(index) for index in range(len(self._choices))]
        try:
            while len(self._summaries) < len(self._choices):
                if delta := self._read(kept=True):
                    choices[delta.index].extend(delta)
                else:
                    await self._backlog.wait()
        finally:
            self.close()
        return choices

    def close(self) -> None:
        self._backlog.close()
        if self._choices:
            self._request_state.ended.remove_done_callback(self._on_end)
        if len(self._summaries) < len(self._choices) or not self._choices:
            self._fail(ClientDisconnect())
            self._cancel()
        if self._ids:
            usage = self.usage()
            outcome = {name: usage[name] for name in ("prompt_tokens", "completion_tokens")}
            ended = "hung_up" if isinstance(self._error, ClientDisconnect) else "error" if self._error else "finished"
            self._request.state.outcome = {**outcome, "ended": ended}
        if isinstance(self._error, ApiError):
            self._request.state.reason = self._error.reason()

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
            "num_accepted_drafter_tokens": self._total("accepted_drafter_tokens"),
            "draft_acceptance_rate": accepted / drafted if drafted else 0.0,
            "mean_acceptance_length": 1 + accepted / drafts if drafts else 1.0,
            "drafter_seconds_per_step": self.service.metrics.drafter_time.per_step_since(self._drafter_time),
        }
        return {"speculative_decoding": figures}

    def _read(self, kept: bool) -> Delta | None:
        """What has piled up for one choice, if anything has."""
        if self._error:
            raise self._error
        if not (taken := self._backlog.take()):
            return None
        index, outputs = taken
        size = sum(map(output_bytes, outputs))
        self._unsent_bytes -= size * self.job.stream
        if not kept:
            self._request_state.hold(-size)
        if summary := outputs[-1].summary:
            self._summaries[index] = summary
        delta = self._choices[index].read(outputs)
        self._completion_tokens += len(delta.tokens)
        return delta

    def _total(self, name: str) -> int:
        return sum(getattr(summary, name) for summary in self._summaries.values())

    def _receive(self, first_choice: int, timer: RequestTimer, event: Output | Failure) -> None:
        timer.record(event)
        if self._error:
            return
        if isinstance(event, Failure):
            status = 400 if event.param else 503 if self.service.draining else 500
            self._fail(ApiError(status, event.message, self.job.fields.get(event.param or "", event.param)))
            return
        size = output_bytes(event)
        self._unsent_bytes += size
        self._backlog.put(first_choice + event.choice, event)
        if self.job.stream and self._unsent_bytes > MAX_STREAM_BYTES:
            message = f"The stream is read too slowly: {MAX_STREAM_BYTES // 2**20} MiB of the answer were waiting."
            self._fail(ApiError(408, message, code="slow_reader"))
        elif self._unsent_bytes > MAX_WHOLE_BYTES:
            message = f"The answer is over the limit of {MAX_WHOLE_BYTES // 2**20} MiB. Stream it, or ask for less."
            self._fail(ApiError(400, message, code="answer_too_large"))
        elif not self._request_state.ended.done():
            try:
                self._request_state.hold(size)
            except QueueFullError as error:
                self.service.metrics.record_rejection()
                self._fail(as_api_error(error))
            except ApiError as error:
                self._fail(error)

    def _on_end(self, ended: asyncio.Future[Exception]) -> None:
        self._fail(ended.result())

    def _fail(self, error: Exception) -> None:
        """Stop generating, drop what is unread, and wake the reader with the error."""
        if not self._error:
            self._error = error
            self._cancel()
            self._backlog.close()

    def _cancel(self) -> None:
        for request_id in self._ids:
            self.service.engine.cancel(request_id)
