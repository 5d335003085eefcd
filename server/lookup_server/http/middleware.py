"""What happens around every HTTP request."""

import logging
import re
import time
import uuid
from typing import TYPE_CHECKING
from urllib.parse import quote

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lookup_server.http.body import FIELD_NAMES
from lookup_server.http.errors import ANTHROPIC_PATH, as_api_error

if TYPE_CHECKING:
    from lookup_server.api.service import Models

logger = logging.getLogger(__name__)

_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_PARAM_STEP = re.compile(r"(\w+)(?:\[\d{1,5}\])*", re.ASCII)
_POLLED = ("/health", "/metrics")


class Observe:
    """Gives a request its id and its log line, and counts it by the route's pattern, so that labels stay few."""

    def __init__(self, app: ASGIApp, models: "Models") -> None:
        self._app = app
        self._models = models

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        state = scope.setdefault("state", {})
        state["arrived"] = time.perf_counter()
        models = self._models.for_request()
        state["models"] = models
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _REQUEST_ID.fullmatch(given) else f"req_{uuid.uuid4().hex}"
        status = 0

        async def observed_send(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)["X-Request-Id"] = request_id
                if scope["path"].startswith(ANTHROPIC_PATH):
                    MutableHeaders(scope=message)["Request-Id"] = request_id
                models.record_response(getattr(scope.get("route"), "path", "other"), status)
            await send(message)

        try:
            await self._app(scope, receive, observed_send)
        except Exception as error:
            logger.exception("Request %s failed", request_id)
            if not status:
                await as_api_error(error).response(scope["path"])(scope, receive, observed_send)
        finally:
            if request_state := state.pop("request_state", None):
                request_state.close()
            fields = {**state.get("outcome", {}), **state.get("reason", {})}
            if fields.get("param"):
                fields["param"] = _without_user_keys(fields["param"])
            logger.log(
                logging.DEBUG if status == 200 and scope["path"] in _POLLED else logging.INFO,
                "%s %s %d %.3fs id=%s%s",
                scope["method"],
                quote(scope["path"][:200], errors="replace"),
                status,
                time.perf_counter() - state["arrived"],
                request_id,
                "".join(f" {name}={value}" for name, value in fields.items() if value is not None),
            )


def _without_user_keys(param: str) -> str:
    """A path as far as it has the API's own names. A `*` stands for the rest, such as a property of a user's schema."""
    steps: list[str] = []
    for step in param.split("."):
        found = _PARAM_STEP.fullmatch(step)
        if not found or found[1] not in FIELD_NAMES:
            return ".".join([*steps, "*"])
        steps.append(step)
    return param
