"""Sends lines to the server's own routes, with no socket in between."""

import asyncio
import contextlib
import json
from collections.abc import Iterator, Sequence

import httpx2
from rich.console import Console
from rich.progress import MofNCompleteColumn
from rich.progress import Progress as Bars

from lookup import EngineOptions, LoadError
from lookup.progress import Progress
from lookup_server.app import create_app
from lookup_server.batch.lines import Line
from lookup_server.batch.results import Results
from lookup_server.config import ModelConfig, ServerConfig
from lookup_server.launch import load_engine, load_models

_BUSY = 429


class Routes:
    """One loaded model, behind the app. Raises LoadError."""

    def __init__(self, model: str | None, names: Sequence[str], options: EngineOptions, progress: Progress) -> None:
        configs = [ModelConfig(model=model, names=names, options=options)]
        with contextlib.ExitStack() as closing:
            self._models = load_models(configs, ServerConfig(host="", port=0), load_engine, progress, closing)
            self._app = create_app(self._models, host_names=None, with_playground=False)
            self._closing = closing.pop_all()
        self._name = self._models.services[0].model_name
        # Twice the engine's batch, so that it never waits for a request to be prepared.
        self._at_once = min(2 * options.max_num_seqs, self._models.in_flight.max_requests)

    def answer_and_close(self, lines: Iterator[Line], count: int, results: Results) -> None:
        with self._closing:
            asyncio.run(self._answer_all(lines, count, results))

    async def _answer_all(self, lines: Iterator[Line], count: int, results: Results) -> None:
        self._models.bind_loop()
        bar = Bars(*Bars.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True))
        task = bar.add_task("Requests", total=count)
        client = httpx2.AsyncClient(transport=httpx2.ASGITransport(self._app), base_url="http://batch", timeout=None)

        async def work() -> None:
            for line in lines:
                response = await self._answer(client, line)
                results.add_response(line, response.status_code, response.headers["x-request-id"], response.json())
                bar.advance(task)

        with bar:
            async with client:
                # If one fails, `asyncio.run` cancels the others.
                await asyncio.gather(*(work() for _ in range(min(self._at_once, count))))

    async def _answer(self, client: httpx2.AsyncClient, line: Line) -> httpx2.Response:
        """What is the run's fault and not the line's is never written as its result."""
        while (response := await client.post(line.url, content=json.dumps(line.body))).status_code == _BUSY:
            await asyncio.sleep(1)
        # A dying engine fails its requests before it is known to be dead.
        if response.is_server_error:
            await asyncio.sleep(1)
            if not self._models.any_alive:
                raise LoadError(f"{self._name} has stopped. The log above has the cause. The same command resumes.")
        return response
