"""Clients that stream one answer after another. They share the server's cores, so they parse nothing."""

import itertools
import json
import selectors
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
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

    @property
    def name(self) -> str:
        return f"{self.streams} at once" + f", a penalty, {self.padding} more tokens of context" * bool(self.padding)


def rates(endpoint: Endpoint, case: Case, seconds: float) -> dict[str, float]:
    """Each counter's growth in a second."""
    address = urlsplit(endpoint.url)
    requests = _requests(case)
    readings = list[tuple[float, dict[str, float]]]()
    due = time.perf_counter() + min(_WARM_UP_SECONDS, seconds)
    with selectors.DefaultSelector() as selector:
        while len(readings) < 2:
            while len(selector.get_map()) < case.streams:
                client = socket.create_connection((address.hostname, address.port or 80))
                client.sendall(next(requests))
                selector.register(client, selectors.EVENT_READ, (client, bytearray()))
            time.sleep(0.02 * (case.streams > 1))  # to take several chunks in each read
            for key, _ in selector.select(60):
                client, received = key.data
                received += (data := client.recv(2**20))
                if not data:
                    if b"[DONE]" not in received or b'"error"' in received:
                        raise RuntimeError(f"An answer failed: {received[-500:]!r}")
                    selector.unregister(client)
                    client.close()
            if time.perf_counter() >= due:
                readings.append((time.perf_counter(), endpoint.metrics()))
                due += seconds
        for key in selector.get_map().values():
            key.data[0].close()
    (start, before), (stop, after) = readings
    return {name: (after[name] - before[name]) / (stop - start) for name in before}


def _requests(case: Case) -> Iterator[bytes]:
    scripts = Scripts()
    fields = {"stream": True, "temperature": 0, "repetition_penalty": case.repetition_penalty}
    for number in _NUMBERS:
        prompt, length = scripts.request(number, case.padding)
        body = json.dumps({"prompt": prompt, "max_tokens": length, **fields})
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(body)}"
        yield f"{head}\r\n\r\n{body}".encode()
