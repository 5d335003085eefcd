"""Where a request's images may come from: the body itself, and the hosts that the operator lists. Never a file."""

import asyncio
import functools
import re
import ssl
from collections.abc import Iterable
from typing import TYPE_CHECKING

from lookup import RequestError
from lookup.text.data_urls import decode_base64, is_data_url
from lookup_server.api.memory_accounting import HOLD
from lookup_server.api.thread_pools import outside_pools

if TYPE_CHECKING:
    import httpx2

MAX_FETCHED_BYTES = 32 * 2**20
FETCH_SECONDS = 10.0  # for one image, with its redirects
MAX_REDIRECTS = 5

_WEB_URL = re.compile(r"\s{0,16}https?://", re.IGNORECASE)
_HEADERS = {"Accept": "image/*", "Accept-Encoding": "identity", "User-Agent": "lookup-server"}


class MediaPolicy:
    def __init__(self, allowed_domains: Iterable[str] = ()) -> None:
        """Each is a host, which allows any port, or `host:port`. A subdomain is another host."""
        self.allowed_domains = frozenset(_WEB_URL.sub("", domain).strip(" /").lower() for domain in allowed_domains)

    def read(self, url: str, name: str) -> bytes:
        """The file that a URL stands for. It blocks, so it is for a worker. `name` is that of the request's part."""
        if is_data_url(url):
            return read_base64(url, name)
        if not _WEB_URL.match(url):
            raise _refusal(name, "an image's URL must be a data: URL, or start with https://. No local file is read")
        if not self.allowed_domains:
            reason = "this server fetches no URL. Send a data: URL, or list the host in --allowed-media-domains"
            raise _refusal(name, reason)
        with outside_pools():
            return asyncio.run(self._fetch(url.strip(), name))

    async def _fetch(self, url: str, name: str) -> bytes:
        """The client's own timeouts start again with each read, so they would not stop a host that trickles."""
        import httpx2

        try:
            async with (
                asyncio.timeout(FETCH_SECONDS),
                httpx2.AsyncClient(headers=_HEADERS, timeout=None, verify=_ssl_context()) as client,
            ):
                request = client.build_request("GET", url)
                for redirects in range(MAX_REDIRECTS + 1):
                    self._require_listed(request.url, name, redirected=redirects > 0)
                    response = await client.send(request, stream=True, follow_redirects=False)
                    try:
                        if response.next_request is None:
                            return await _content(response, name)
                        request = response.next_request
                    finally:
                        await response.aclose()
        except TimeoutError:
            raise _failure(name, f"it did not arrive within {FETCH_SECONDS:g} seconds") from None
        except (httpx2.InvalidURL, UnicodeError):
            raise _failure(name, "its URL is not valid") from None
        except httpx2.HTTPError as error:
            raise _failure(name, f"the connection failed ({type(error).__name__})") from None
        raise _failure(name, f"it was redirected more than {MAX_REDIRECTS} times")

    def _require_listed(self, url: "httpx2.URL", name: str, redirected: bool) -> None:
        default_port = {"http": 80, "https": 443}.get(url.scheme)
        host = f"[{url.host}]" if ":" in url.host else url.host
        port = url.port or default_port
        spellings = {url.host, host, f"{host}:{port}"}
        if not (default_port and url.host and spellings & self.allowed_domains):
            subject = "the image's URL redirects to" if redirected else "the image's host is"
            raise _refusal(name, f"{subject} {url.host!r:.100}, which is not in --allowed-media-domains")
        if port and port > 65535:
            raise _failure(name, "its URL is not valid")


def read_base64(text: str, name: str) -> bytes:
    HOLD.get()(len(text) * 3 // 4)
    return decode_base64(text, name)


async def _content(response: "httpx2.Response", name: str) -> bytes:
    """As it was sent, since a compressed body could expand far beyond the limit."""
    if response.status_code != 200:
        raise _failure(name, f"its host answered with status {response.status_code}")
    too_large = f"it is over the limit of {MAX_FETCHED_BYTES // 2**20} MiB"
    if int(response.headers.get("content-length", 0)) > MAX_FETCHED_BYTES:
        raise _failure(name, too_large)
    content = bytearray()
    async for chunk in response.aiter_raw():
        if len(content) + len(chunk) > MAX_FETCHED_BYTES:
            raise _failure(name, too_large)
        HOLD.get()(len(chunk))  # This also raises once the client has left.
        content += chunk
    return bytes(content)


@functools.cache
def _ssl_context() -> ssl.SSLContext:
    import httpx2

    return httpx2.create_ssl_context()


def _refusal(name: str, reason: str) -> RequestError:
    return RequestError(f"{name}: {reason}.", name, "image_url_not_allowed")


def _failure(name: str, reason: str) -> RequestError:
    return RequestError(f"{name}: can't fetch the image: {reason}.", name, "image_fetch_failed")
