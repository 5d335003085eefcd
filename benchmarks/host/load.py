"""Clients that stream one answer after another. They share the server's cores, so they parse nothing."""

import itertools
import json
import selectors
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

from benchmarks.host.script import Scripts
from lookup_server.bench.client import Endpoint

_WARM_UP_SECONDS = 2
_NUMBERS = itertools.count()


@dataclass(frozen=True)
class Case:
    streams: int
    padding: int = 0
    repetition_penalty: float = 1
    hybrid: bool = False  # whether the model has recurrent layers

    @property
    def name(self) -> str:
        penalty = f", a penalty, {self.padding} more tokens of context" if self.padding else ""
        return f"{self.streams} at once{penalty}{', a hybrid' if self.hybrid else ''}"


class Clients:
    """A connection for each request that is being answered."""

    def __init__(self, endpoint: Endpoint) -> None:
        address = urlsplit(endpoint.url)
        self._address = address.hostname, address.port or 80
        self._selector = selectors.DefaultSelector()

    def __len__(self) -> int:
        return len(self._selector.get_map())

    def send(self, request: bytes) -> None:
        client = socket.create_connection(self._address)
        client.sendall(request)
        self._selector.register(client, selectors.EVENT_READ, (client, bytearray()))

    def read(self) -> list[bytearray]:
        """Wait for data, and return the responses that it completes."""
        responses = []
        for key, _ in self._selector.select(60):
            client, received = key.data
            received += (data := client.recv(2**16))
            if not data:
                if b"[DONE]" not in received or b'{"error":' in received:
                    raise RuntimeError(f"An answer failed: {received[-500:]!r}")
                self._selector.unregister(client)
                client.close()
                responses.append(received)
        return responses

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for key in self._selector.get_map().values():
            key.data[0].close()
        self._selector.close()


def post(fields: dict[str, Any]) -> bytes:
    """A request for a completion."""
    body = json.dumps(fields)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


def rates(endpoint: Endpoint, case: Case, seconds: float) -> dict[str, float]:
    """Each counter's growth in a second."""
    requests = _requests(case)
    readings = list[tuple[float, dict[str, float]]]()
    due = time.perf_counter() + min(_WARM_UP_SECONDS, seconds)
    with Clients(endpoint) as clients:
        while len(readings) < 2:
            while len(clients) < case.streams:
                clients.send(next(requests))
            time.sleep(0.02 * (case.streams > 1))  # to take several chunks in each read
            clients.read()
            if time.perf_counter() >= due:
                readings.append((time.perf_counter(), endpoint.metrics()))
                due += seconds
    (start, before), (stop, after) = readings
    return {name: (after[name] - before[name]) / (stop - start) for name in before}


def _requests(case: Case) -> Iterator[bytes]:
    scripts = Scripts()
    fields = {"stream": True, "temperature": 0, "repetition_penalty": case.repetition_penalty}
    for number in _NUMBERS:
        prompt, length = scripts.request(number, case.padding)
        yield post({"prompt": prompt, "max_tokens": length, **fields})
