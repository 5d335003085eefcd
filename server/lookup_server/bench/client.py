"""Requests to an OpenAI-compatible server, with the time at which each piece of an answer came."""

import contextlib
import functools
import json
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import quote, urlsplit

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from lookup import LoadError

CONNECT_SECONDS = 10
SILENCE_SECONDS = 1800  # A long prompt on a slow processor takes many minutes.


class UnreachableError(LoadError):
    """The server is not there, or has gone."""


class RefusedError(LoadError):
    """The server is there, but did not answer this request."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class Stream:
    """One streamed answer. Times are on the clock of `time.perf_counter`."""

    started: float
    ended: float = 0.0  # when it gave its finish reason
    pieces: list[tuple[float, str]] = field(default_factory=list)
    finish_reason: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)
    speculation: dict[str, Any] = field(default_factory=dict)

    @property
    def text(self) -> str:
        return "".join(text for _, text in self.pieces)

    def add(self, chunk: dict[str, Any], now: float) -> None:
        self.usage = dict(chunk.get("usage") or self.usage)
        self.speculation = dict((chunk.get("metrics") or {}).get("speculative_decoding") or self.speculation)
        for choice in (chunk.get("choices") or [])[:1]:
            # A chunk with only the role is no token: many servers send it before they have read the prompt.
            if text := _text_of(choice.get("delta") or {}):
                self.pieces.append((now, text))
                self.ended = now
            if choice.get("finish_reason") and not self.finish_reason:
                self.finish_reason = str(choice["finish_reason"])
                self.ended = now


@dataclass(frozen=True)
class Endpoint:
    url: str  # of the API, such as http://127.0.0.1:8000/v1
    key: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, text: str, key: str | None = None) -> Self:
        """Takes the URL of the server, of its API or of its chat route, with or without a scheme."""
        text = text.strip()
        try:
            parts = urlsplit(text if "://" in text else f"http://{text}")
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in parts.netloc
        except ValueError:
            valid = False
        if valid and (parts.username or parts.query):
            raise LoadError("A server's URL can't hold a password or a query. Pass its key with --api-key.")
        if not valid:
            raise LoadError(f"{text!r} is not a server's URL, such as http://127.0.0.1:8000.")
        if key and not (key.isascii() and key.isprintable()):
            raise LoadError("An API key must be printable ASCII.")
        path = quote(parts.path, safe="/%:@").rstrip("/").removesuffix("/chat/completions")
        return cls(f"{parts.scheme}://{parts.netloc.lower()}{path or '/v1'}", key)

    def models(self) -> list[dict[str, Any]]:
        with self._open(f"{self.url}/models") as response:
            return [dict(card) for card in json.loads(response.read())["data"]]

    def is_ready(self) -> bool:
        """A server may listen while it loads, and answer 503 until then. One with no such route is ready."""
        try:
            with self._open(f"{self.url.removesuffix('/v1')}/health"):
                return True
        except RefusedError as error:
            return error.status != 503
        except UnreachableError:
            return False

    def metrics(self) -> dict[str, float]:
        """Each series, summed over its labels."""
        totals: dict[str, float] = defaultdict(float)
        with self._open(f"{self.url.removesuffix('/v1')}/metrics") as response:
            for family in text_string_to_metric_families(response.read().decode()):
                for sample in family.samples:
                    totals[sample.name] += sample.value
        return dict(totals)

    def post(self, route: str, body: Mapping[str, Any]) -> None:
        """To a route outside the API."""
        with self._open(self.url.removesuffix("/v1") + route, body) as response:
            response.read()

    def usage(self, body: Mapping[str, Any]) -> dict[str, Any]:
        """Of an answer that is not streamed."""
        plain = {name: value for name, value in body.items() if name != "stream_options"}
        with self._open(f"{self.url}/chat/completions", {**plain, "stream": False}) as response:
            return dict(json.loads(response.read()).get("usage") or {})

    def stream(self, body: Mapping[str, Any]) -> Stream:
        stream = Stream(time.perf_counter())
        with self._open(f"{self.url}/chat/completions", {**body, "stream": True}) as response:
            response.headers["Content-Type"] = "text/event-stream"  # Some servers don't say so.
            for event in httpx2.EventSource(response):
                now = time.perf_counter()
                data = event.data.strip()
                if data in ("", "[DONE]"):
                    continue
                chunk = json.loads(data)
                if chunk.get("error"):
                    raise RefusedError(f"{self.url} failed during an answer: {_reason(data.encode())}")
                stream.add(chunk, now)
        if not stream.finish_reason:
            raise RefusedError(f"{self.url} did not stream a whole answer.")
        return stream

    @contextlib.contextmanager
    def _open(self, url: str, body: Mapping[str, Any] | None = None) -> Iterator[httpx2.Response]:
        """Also turns what goes wrong while the response is read into this module's errors."""
        headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {self.key}"} if self.key else {})}
        timeout = httpx2.Timeout(SILENCE_SECONDS if body else 6 * CONNECT_SECONDS, connect=CONNECT_SECONDS)
        method, content = ("POST", json.dumps(body)) if body else ("GET", None)
        try:
            with _client().stream(method, url, content=content, headers=headers, timeout=timeout) as response:
                if (status := response.status_code) in (401, 403):
                    raise RefusedError(f"{self.url} answered {status}: pass its key with --api-key.", status)
                if status != 200:
                    raise RefusedError(f"{url} answered {status}: {_reason(response.read())}", status)
                yield response
        except (httpx2.SSEError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise RefusedError(f"{url} does not answer as an OpenAI-compatible server does.") from error
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            reason = re.sub(r"^\[Errno -?\d+\]", "", str(error)).strip()[:100] or type(error).__name__
            raise UnreachableError(f"Can't reach {self.url} ({reason}): check the URL, and that it runs.") from error


def _text_of(delta: Mapping[str, Any]) -> str:
    """All that the model wrote: its reasoning, its content and its calls."""
    functions = [call.get("function") or {} for call in delta.get("tool_calls") or ()]
    calls = [function.get(key) for function in functions for key in ("name", "arguments")]
    reasoning = delta.get("reasoning_content") or delta.get("reasoning")
    return "".join(filter(None, [reasoning, delta.get("content"), *calls]))


@functools.cache
def _client() -> httpx2.Client:
    """No proxy, compression or kept connection, each of which would change some servers' times and not others'."""
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx2.Client(trust_env=False, limits=limits, headers={"Accept-Encoding": "identity"})


def _reason(body: bytes) -> str:
    reason: Any = body.decode(errors="replace")
    with contextlib.suppress(ValueError):
        reason = json.loads(reason)
    for key in ("error", "message", "detail"):
        if isinstance(reason, dict):
            reason = reason.get(key, reason)
    return (" ".join(str(reason).split())[:300].rstrip(".") or "it gave no reason") + "."
