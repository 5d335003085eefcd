"""Errors, in each API's envelope. A client's mistake is never a 5xx, because the SDK would retry it."""

from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lookup import EngineError, QueueFullError, RequestError
from lookup.errors import ContextError
from lookup_server.http.sse import JsonResponse

CLIENT_CLOSED = 499  # nginx's status for a client that hung up. Only the metrics see it.

ANTHROPIC_PATH = "/v1/messages"
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = headers

    @property
    def kind(self) -> str:
        if self.status == 429:
            return "rate_limit_error"
        return "server_error" if self.status >= 500 else "invalid_request_error"

    def envelope(self) -> dict[str, Any]:
        return {"error": {"message": str(self), "type": self.kind, "param": self.param, "code": self.code}}

    def anthropic_envelope(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.anthropic_message()}}

    def anthropic_message(self) -> str:
        return str(self)

    def reason(self) -> dict[str, str | None]:
        """For the request's log line. The message stays out of it, because it may quote the user."""
        return {"code": self.code or self.kind, "param": self.param}

    def response(self, path: str) -> Response:
        envelope = self.anthropic_envelope() if path.startswith(ANTHROPIC_PATH) else self.envelope()
        response = _ErrorResponse(envelope, self.status, self.headers)
        response.reason = self.reason()
        return response


class _ErrorResponse(JsonResponse):
    """Whoever sends it, a route or a middleware, leaves its reason for the log line."""

    reason: dict[str, str | None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope.setdefault("state", {})["reason"] = self.reason
        await super().__call__(scope, receive, send)


class _PromptTooLongError(ApiError):
    def __init__(self, error: ContextError) -> None:
        super().__init__(400, str(error), error.param, error.code)
        self._tokens = error.tokens
        self._maximum = min(error.context, error.tokens - 1)  # A prompt that just fills the context is too long too.

    def anthropic_message(self) -> str:
        """Claude Code reads both numbers, to know how much of the conversation to drop."""
        return f"prompt is too long: {self._tokens} tokens > {self._maximum} maximum"


def draining() -> ApiError:
    return ApiError(503, "The server is shutting down.", code="draining", headers={"Retry-After": "1"})


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case ContextError():
            return _PromptTooLongError(error)
        case RequestError():
            return ApiError(400, str(error), error.param, error.code)
        case QueueFullError():
            return ApiError(429, f"{error} Try again shortly.", code="queue_full", headers={"Retry-After": "1"})
        case EngineError():
            return ApiError(500, str(error))
        case ClientDisconnect():
            return ApiError(CLIENT_CLOSED, "The client hung up.", code="hung_up")
    return ApiError(500, "The server failed on this request. Its log has the cause.")


async def handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.url.path[:200]}"
        error = ApiError(error.status_code, message, headers=error.headers)
    return as_api_error(error).response(request.scope["path"])


HANDLED = (ApiError, RequestError, EngineError, ClientDisconnect, HTTPException)
