"""Who may use the server: API keys and web origins."""

import hashlib
import hmac
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from lookup_server.http.errors import ApiError

OPEN_PATHS = ("/", "/health", "/metrics")


class RequireKey:
    """Finds a request's tenant. With no keys everyone is let in, and each key that is sent is still a tenant."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [_digest(key.encode(errors="surrogateescape")) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] not in OPEN_PATHS:
            headers = Headers(scope=scope)
            digest = self._known_digest(headers) if self._digests else _unchecked_digest(headers)
            if digest is None:
                message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
                refusal = ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
                await refusal.response(scope["path"])(scope, receive, send)
                return
            scope["state"]["key_digest"] = digest
        await self._app(scope, receive, send)

    def _known_digest(self, headers: Headers) -> str | None:
        """Anthropic's clients may send both headers, with a placeholder in one."""
        for key in filter(None, (_bearer_token(headers.get("authorization", "")), headers.get("x-api-key"))):
            digest = _digest(key.strip(" \t").encode("latin-1"))
            # Digests have one length, and every one is compared, so the time taken says nothing of a key.
            if sum(hmac.compare_digest(digest, known) for known in self._digests):
                return digest
        return None


def _unchecked_digest(headers: Headers) -> str:
    """Of all the credentials together, since any of them may be a placeholder. It is empty if there are none.

    A single key has the same digest as on a server that checks it, so its history stays when keys are turned on.
    """
    sent = headers.getlist("x-api-key")
    for authorization in headers.getlist("authorization"):
        token = _bearer_token(authorization)
        sent.append(authorization if token is None else token)
    keys = sorted({key.strip(" \t") for key in sent} - {""})
    return _digest("\n".join(keys).encode("latin-1")) if keys else ""


def _bearer_token(authorization: str) -> str | None:
    scheme, _, token = authorization.partition(" ")
    return token if scheme.lower() == "bearer" else None


def tenant_salt(request: Request, cache_salt: str) -> str:
    """The cache salt for the engine. It is saved with the history, so it must be stable. A digest has no colon."""
    return f"{getattr(request.state, 'key_digest', '')}:{cache_salt}"


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


class RefuseForeignOrigins:
    """Bodies are read whatever their content type, so without this any web page could post to the server."""

    def __init__(self, app: ASGIApp, allowed: Sequence[str]) -> None:
        self._app = app
        self._allowed = allowed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope) if scope["type"] == "http" else Headers()
        origin = headers.get("origin")
        if origin is None or {"*", origin} & {*self._allowed} or _host_of(origin) == headers.get("host", "").lower():
            await self._app(scope, receive, send)
        else:
            message = f"Requests from the web origin {origin[:200]!r} are not allowed. See --cors-origin."
            await ApiError(403, message, code="origin").response(scope["path"])(scope, receive, send)


def _host_of(origin: str) -> str | None:
    try:
        return urlsplit(origin).netloc.lower() or None
    except ValueError:
        return None
