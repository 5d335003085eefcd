"""Protection from DNS rebinding, for a server with no API key that only this machine should reach.

A web page can point its own name at 127.0.0.1. The browser then takes the server for the page's own origin, and only
the `Host` header gives it away. But a reverse proxy may pass on a public name too, so the name alone can't decide.
"""

import ipaddress
import socket
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from lookup_server.http.errors import ApiError

_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa")  # Nobody can register a name under these.
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")


class RefuseForeignHosts:
    def __init__(self, app: ASGIApp, hosts: Sequence[str], origins: Sequence[str]) -> None:
        """An origin that may call the API from elsewhere may also be the server's own."""
        self._app = app
        self._names = {_split_host(host)[0] for host in (*hosts, socket.gethostname())}
        self._names |= {_split_host(origin.partition("://")[2])[0] for origin in origins}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] != "/health":
            name, port = _split_host(Headers(scope=scope).get("host", ""))
            if name not in self._names and _is_public(name) and _may_be_from_a_page(scope, port):
                message = f"This server does not answer to the name {name[:200]!r}. Pass --allowed-host or --api-key."
                await ApiError(403, message, code="host").response(scope["path"])(scope, receive, send)
                return
        await self._app(scope, receive, send)


def _split_host(host: str) -> tuple[str, int | None]:
    try:
        parts = urlsplit(f"//{host}")
        return parts.hostname or "", parts.port
    except ValueError:
        return host, None


def _is_public(name: str) -> bool:
    """Whether a stranger's DNS server could answer for it."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        name = name.removesuffix(".")
        return "." in name and not name.endswith(_PRIVATE_SUFFIXES)
    return False


def _may_be_from_a_page(scope: Scope, port: int | None) -> bool:
    headers = Headers(scope=scope)
    direct = (port or 80) == scope["server"][1]
    origin = headers.get("origin")
    if origin is None:  # Browsers leave it out only when they read from their own origin.
        return direct and scope["method"] in ("GET", "HEAD")
    if origin.startswith("https://"):  # This server has no TLS, so a proxy has ended it.
        return False
    # A page can forge a proxy's headers. They count only on port 80, which is rarely a mere forwarded port.
    return direct or port is not None or not any(name in headers for name in _PROXY_HEADERS)
