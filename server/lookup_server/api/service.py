"""What every route works with."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from starlette.requests import Request

from lookup.chat.conversation import ChatFormat
from lookup.engine.engine import InternalEngine
from lookup_server.api.backlog import Pacer
from lookup_server.api.mailbox import Mailbox
from lookup_server.api.thread_pools import ThreadPools
from lookup_server.http.connections import LEAST_CONNECTIONS, connection_cap
from lookup_server.http.errors import ApiError, draining
from lookup_server.http.in_flight import InFlightRequests
from lookup_server.metrics import Metrics
from lookup_server.process.proxy import EngineProcess


class Service:
    def __init__(
        self,
        engine: InternalEngine | EngineProcess,
        names: Sequence[str],
        template_variables: Mapping[str, Any] | None = None,
        connections: int = LEAST_CONNECTIONS,
    ) -> None:
        """The first of `names` is the model's in answers and metrics, and the others are aliases."""
        self.engine = engine
        self.names = names
        self.model_name = names[0]
        self.tokenizer = engine.tokenizer
        self.chat_format = ChatFormat(self.tokenizer, template_variables or {})
        status = engine.status()
        self.max_model_len = status.max_model_len
        self.drafter = {"name": status.drafter, "kind": status.drafter_kind} if status.drafter else None
        self.max_connections = connection_cap(connections)
        self.metrics = Metrics(self.model_name, engine.status)
        self.mailbox = Mailbox()
        self.pacer = Pacer()
        self.thread_pools = ThreadPools()
        self.in_flight = InFlightRequests(self.max_connections * 3 // 4)  # The rest keeps /health answering.
        self.started = int(time.time())
        self.draining = False
        engine.start_serving(self.metrics.record_step, self.mailbox.flush)

    def require_ready(self) -> None:
        if self.draining:
            raise draining()

    def require_model(self, name: str | None) -> str:
        """Matches in any case, and returns the name as it is served."""
        for ours in self.names:
            if name is None or name.casefold() == ours.casefold():
                return ours
        message = f"The model {str(name)[:200]!r} does not exist. This server has {', '.join(map(repr, self.names))}."
        raise ApiError(404, message, "model", "model_not_found")


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
