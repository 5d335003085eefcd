"""What every route works with: the served models, and what they share."""

import asyncio
import copy
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from starlette.requests import Request

from lookup import LoadError
from lookup.chat.conversation import ChatFormat
from lookup.engine.engine import InternalEngine
from lookup.pooling.base import Pooler, Task
from lookup_server.api.backlog import Pacer
from lookup_server.api.mailbox import Mailbox
from lookup_server.api.media import MediaPolicy
from lookup_server.api.thread_pools import ThreadPools
from lookup_server.http.connections import LEAST_CONNECTIONS, connection_cap
from lookup_server.http.errors import ApiError, draining
from lookup_server.http.in_flight import InFlightRequests
from lookup_server.metrics import Metrics, ModelMetrics, PoolerMetrics, model_label
from lookup_server.process.pooler import PoolerProcess
from lookup_server.process.proxy import EngineProcess

JOBS: dict[Task, str] = {"generate": "generate text", "embed": "embed", "rerank": "rerank"}


class Frontend:
    """The limits and the state that are the whole server's."""

    def __init__(self, connections: int, media_domains: Sequence[str]) -> None:
        self.max_connections = connection_cap(connections)
        self.in_flight = InFlightRequests(self.max_connections * 3 // 4)  # The rest keeps /health answering.
        self.thread_pools = ThreadPools()
        self.pacer = Pacer()
        self.media = MediaPolicy(tuple(media_domains))
        self.started = int(time.time())
        self.draining = False


class Service:
    """A model that generates. The first of `names` is its name in answers and metrics, and the others are aliases."""

    task: Task = "generate"

    def __init__(
        self,
        engine: InternalEngine | EngineProcess,
        names: Sequence[str],
        label: str,
        frontend: Frontend,
        template_variables: Mapping[str, Any],
    ) -> None:
        self.engine = engine
        self.names = names
        self.model_name = names[0]
        self.tokenizer = engine.tokenizer
        self.chat_format = ChatFormat(self.tokenizer, template_variables)
        status = engine.status()
        self.max_model_len = status.max_model_len
        self.drafter = {"name": status.drafter, "kind": status.drafter_kind} if status.drafter else None
        self.sees_images = status.sees_images
        self.adapters = status.adapters
        self.metrics = Metrics(label, engine.status)
        self.mailbox = Mailbox()
        self.pacer = frontend.pacer
        self.media = frontend.media
        self._frontend = frontend
        engine.start_serving(self.metrics.record_step, self.mailbox.flush)

    @property
    def alive(self) -> bool:
        return self.engine.alive

    @property
    def draining(self) -> bool:
        return self._frontend.draining

    def adapter_of(self, name: str | None) -> str | None:
        """The adapter that a request's `model` names, as it is served. None is the base model."""
        return _match(name, self.adapters)

    def close(self) -> None:
        self.engine.close()


class PoolerService:
    """An embedder or a reranker."""

    drafter = None
    sees_images = False
    adapters: tuple[str, ...] = ()

    def __init__(self, pooler: Pooler, names: Sequence[str], label: str) -> None:
        self.pooler = pooler
        self.names = names
        self.model_name = names[0]
        status = pooler.status()
        self.task = status.task
        self.dimensions = status.dimensions or 1  # A reranker gives one score for each input.
        self.max_model_len = status.max_model_len
        self.metrics = PoolerMetrics(label, pooler.status)

    @property
    def alive(self) -> bool:
        """It never waits for another process."""
        return self.pooler.alive if isinstance(self.pooler, PoolerProcess) else self.pooler.status().alive

    def record(self, tokens: int, seconds: float) -> None:
        """Count a request that has been answered."""
        self.metrics.record(tokens, seconds)

    def close(self) -> None:
        self.pooler.close()


class Models:
    """Finds the model for a request. Names match in any case, and None is the first model that can do the job."""

    def __init__(self, connections: int = LEAST_CONNECTIONS, media_domains: Sequence[str] = ()) -> None:
        self.services: list[Service | PoolerService] = []
        self.frontend = Frontend(connections, media_domains)
        self.in_flight = self.frontend.in_flight
        self.thread_pools = self.frontend.thread_pools
        self._chosen: Service | PoolerService | None = None
        self._chosen_adapter: str | None = None

    def add_generator(
        self,
        engine: InternalEngine | EngineProcess,
        names: Sequence[str],
        template_variables: Mapping[str, Any] | None = None,
    ) -> Service:
        service = Service(engine, names, self._new_label(names), self.frontend, template_variables or {})
        self._add(service)
        return service

    def add_pooler(self, pooler: Pooler, names: Sequence[str]) -> PoolerService:
        service = PoolerService(pooler, names, self._new_label(names))
        self._add(service)
        return service

    def for_request(self) -> Self:
        """A copy that remembers which model one request has chosen, so that the metrics count it there."""
        return copy.copy(self)

    def generator(self, name: str | None) -> Service:
        """An adapter's name gives its base model. Raises ApiError."""
        service = self._choose(name, "generate")
        assert isinstance(service, Service)
        self._chosen_adapter = service.adapter_of(name)
        return service

    def pooler(self, name: str | None, task: Task) -> PoolerService:
        """Raises ApiError."""
        service = self._choose(name, task)
        assert isinstance(service, PoolerService)
        return service

    def find(self, name: str) -> tuple[Service | PoolerService, str]:
        """The model that has this name or adapter, and the name as it is served. Raises ApiError."""
        for service in self.services:
            if ours := _match(name, names_of(service)):
                return service, ours
        known = ", ".join(repr(each) for service in self.services for each in names_of(service))
        message = f"The model {name[:200]!r} does not exist. This server has {known}."
        raise ApiError(404, message, "model", "model_not_found")

    def require_ready(self) -> None:
        if self.frontend.draining:
            raise draining()

    @property
    def metrics(self) -> ModelMetrics:
        """Those of the request's model. The first model's count what belongs to none."""
        return (self._chosen or self.services[0]).metrics

    def record_response(self, route: str, status: int) -> None:
        self.metrics.record_response(route, status)
        if isinstance(self._chosen, Service) and self._chosen_adapter:
            self._chosen.metrics.adapter_requests[self._chosen_adapter].inc()

    @property
    def any_alive(self) -> bool:
        return any(service.alive for service in self.services)

    def bind_loop(self) -> None:
        """Call it on the event loop that serves the requests, before the first."""
        for service in self.services:
            if isinstance(service, Service):
                service.mailbox.loop = asyncio.get_running_loop()

    def close(self) -> None:
        for service in self.services:
            service.close()

    def _new_label(self, names: Sequence[str]) -> str:
        return model_label(names[0], [service.metrics.label for service in self.services])

    def _add(self, service: Service | PoolerService) -> None:
        require_distinct([(each.names, each.adapters) for each in (*self.services, service)])
        self.services.append(service)

    def _choose(self, name: str | None, task: Task) -> Service | PoolerService:
        able = [service for service in self.services if service.task == task]
        if name is not None:
            service, name = self.find(name)
        elif able:
            service = able[0]
        else:
            raise ApiError(400, _who_can(able, task), "model", "model_not_supported")
        self._chosen = service
        if service.task != task:
            message = f"The model {name!r} can {JOBS[service.task]}, but it can't {JOBS[task]}. {_who_can(able, task)}"
            raise ApiError(400, message, "model", "model_not_supported")
        if len(self.services) > 1:  # A lone model's death ends the server.
            require_alive(service)
        return service


def models_of(request: Request) -> Models:
    models: Models = request.state.models
    return models


def names_of(service: Service | PoolerService) -> list[str]:
    """Every `model` that reaches it."""
    return [*service.names, *service.adapters]


def require_alive(service: Service | PoolerService) -> None:
    if not service.alive:
        message = f"The model {service.metrics.label!r} has stopped. The server's log has the cause."
        raise ApiError(503, message, code="model_stopped")


def require_distinct(models: Sequence[tuple[Sequence[str], Iterable[str]]]) -> None:
    """Each model's names, and its adapters'. Raises LoadError if a request's `model` could mean two things."""
    seen: set[str] = set()
    for names, adapters in models:
        for name in [*{name.casefold(): name for name in names}.values(), *adapters]:
            if name.casefold() in seen:
                raise LoadError(f"Two models or adapters are named {name!r}. Give each a name of its own.")
            seen.add(name.casefold())


def _match(name: str | None, names: Sequence[str]) -> str | None:
    return next((ours for ours in names if name is not None and name.casefold() == ours.casefold()), None)


def _who_can(able: Sequence[Service | PoolerService], task: Task) -> str:
    if not able:
        return f"This server has no model that can {JOBS[task]}. Add one to `lookup serve`."
    return f"Use {' or '.join(repr(service.model_name) for service in able)}."
