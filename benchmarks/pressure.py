"""A server's memory with every limit of docs/api.md pressed at once, and how a job's cost grows with its size.

Linux only. To run it under a memory cap, start it in a cgroup.
"""

import contextlib
import re
import socket
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from benchmarks.fairness import chat, post, tiny_server, words
from benchmarks.suite import print_table
from lookup_server.bench.client import Endpoint

_SECONDS = 45
_GROWING: dict[str, Callable[[int], bytes]] = {
    "A prompt of 2,500 tokens": lambda times: chat(words(2500 * times)),
    "12 choices of 100 tokens": lambda times: chat("Hi", 100, n=12 * times, temperature=1),
    "500 tokens with 20 logprobs each": lambda times: chat("Hi", 500 * times, logprobs=True, top_logprobs=20),
    "A refused message of 3 MB": lambda times: chat(words(750_000 * times)),
    "500 messages": lambda times: chat("", messages=[{"role": "user", "content": "a"}] * 500 * times),
}


def heavy_bodies() -> list[tuple[bytes, int]]:
    """Each with the number of clients that send it. None reads its answer."""
    settings: dict[str, Any] = {
        "stop": [f"{number:1024}" for number in range(64)],
        "stop_token_ids": list(range(40_000, 41_024)),
        "logit_bias": dict.fromkeys(range(4096), 0.1),
        "prediction": {"type": "content", "content": words(2**16)},
        "cache_salt": "s" * 1024,
    }
    tools = [{"type": "function", "function": {"name": f"f{number}"}} for number in range(512)]
    scored: dict[str, Any] = {"n": 128, "logprobs": True, "top_logprobs": 20, "temperature": 1}
    return [
        (chat("Hi", 20_000, **scored), 8),
        (chat("Hi", 20_000, stream=True, **scored), 8),
        (chat("Hi", 20_000, guided_choice=[f"{number:026}" for number in range(10_000)], n=128), 8),
        (chat("Hi", 100, tools=tools, tool_choice="required"), 8),
        (chat("", messages=[{"role": "user", "content": "a"}] * 10_000), 8),
        (chat(words(60_000), 1000, **scored, **settings), 40),
        (chat("Hi", 20_000, metadata=[[0.5] * 19] * 99_000), 8),
        (chat("Hi", 20_000, metadata="\N{PARROT}" + "a" * (2**25 - 1000)), 12),
        (chat(words(2**23 - 1000)), 12),
        (chat("Hi", 20_000, n=128), 320),
    ]


def mebibytes(pid: int, field: str) -> float:
    [size] = re.findall(rf"{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(size) / 1024


def press(endpoint: Endpoint) -> Counter[str]:
    """A client whose request has been refused sends it again. Returns the statuses."""
    address, deadline = urlsplit(endpoint.url), time.monotonic() + _SECONDS
    bodies = [body for body, clients in heavy_bodies() for _ in range(clients)]

    def client(body: bytes) -> list[str]:
        head, statuses = f"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n", []
        while (left := deadline - time.monotonic()) > 0:
            with (
                contextlib.suppress(OSError),
                socket.create_connection((address.hostname, address.port or 80), left) as link,
            ):
                link.sendall(head.encode())
                link.sendall(body)
                statuses.append(link.recv(12)[-3:].decode())
                time.sleep(left if statuses[-1] == "200" else 2)
        return statuses

    with ThreadPoolExecutor(len(bodies)) as clients:
        results = [clients.submit(client, body) for body in bodies]
        while time.monotonic() < deadline:
            if not endpoint.is_ready():
                raise RuntimeError("/health failed under the load.")
            time.sleep(1)
    return Counter(status for each in results for status in each.result())


def main() -> None:
    rows = []
    with tiny_server() as (endpoint, pid):
        post(endpoint.url, chat("Hi"))
        idle = mebibytes(pid, "VmRSS")
        for name, make in _GROWING.items():
            rows.append([name])
            for times in (1, 10):
                Path(f"/proc/{pid}/clear_refs").write_text("5")  # The peak starts again from here.
                before, seconds = mebibytes(pid, "VmRSS"), post(endpoint.url, make(times))
                rows[-1] += [f"{seconds:.2f}", f"{mebibytes(pid, 'VmHWM') - before:.0f}"]
        print_table(["Job", "Seconds", "More MiB", "Ten times the job: seconds", "More MiB"], rows)
        print("With every limit pressed, the statuses were", dict(press(endpoint)))
        print(f"Resident MiB: {idle:.0f} when idle, and {mebibytes(pid, 'VmHWM'):.0f} at the peak.")


if __name__ == "__main__":
    main()
