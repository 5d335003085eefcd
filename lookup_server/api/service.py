"""What every route works with."""

import time

from starlette.requests import Request

from lookup.chat.conversation import ChatFormat
from lookup.engine.engine import Engine, tokenizer_of, warm_up_grammars
from lookup_server.http.errors import ApiError
from lookup_server.metrics import Metrics


class Service:
    def __init__(self, engine: Engine, model_name: str, metrics: Metrics) -> None:
        self.engine, self.model_name, self.metrics = engine, model_name, metrics
        self.tokenizer = tokenizer_of(engine)
        self.chat_format = ChatFormat(self.tokenizer)
        warm_up_grammars(engine)
        self.max_model_len = engine.status().max_model_len
        self.started = int(time.time())
        self.draining = False
        self.intake_bytes = 0  # held by requests that have not reached the engine

    def require_ready(self) -> None:
        if self.draining:
            raise ApiError(503, "The server is shutting down.", code="draining", headers={"Retry-After": "1"})

    def require_model(self, name: str | None) -> None:
        if name is not None and name.casefold() != self.model_name.casefold():
            message = f"The model {name[:200]!r} does not exist. This server has {self.model_name!r}."
            raise ApiError(404, message, "model", "model_not_found")


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
