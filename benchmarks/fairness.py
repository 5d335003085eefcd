"""How long a short request waits beside each kind of large one, on a tiny model with a long context."""

import contextlib
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx2

from benchmarks.suite import print_table
from benchmarks.tiny import write_tiny_model
from lookup_server.bench.client import Endpoint
from lookup_server.bench.own_server import start_server

LAYERS = 2  # The last layer passes over most of a prompt's tokens.
# The pool holds one context. With speculation off by default, no bigram table is computed in the pauses.
FLAGS = ["--device=cpu", "--threads=1", "--speculation=off", "--max-model-len=65536", f"--kv-cache-gib={2**-5}"]
_REFUSED_BYTES = 10**6
_CLIENT = httpx2.Client(timeout=600, trust_env=False)


def words(count: int) -> str:
    """A token each."""
    return "".join(random.choices([" one", " two", " red", " sea", " and", " the"], k=count))


def chat(text: str, max_tokens: int = 1, **fields: Any) -> bytes:
    plain = {"temperature": 0, "ignore_eos": True, "speculation": {"mode": "auto"}, "cache_salt": str(random.random())}
    messages = [{"role": "user", "content": text}]
    return json.dumps({"messages": messages, "max_tokens": max_tokens, **plain, **fields}).encode()


LARGE: dict[str, Callable[[], list[bytes]]] = {
    "A prompt of 25,000 tokens": lambda: [chat(words(25_000))],
    "128 choices of 200 tokens": lambda: [chat("Hi", 200, n=128, temperature=1, seed=0)],
    "Two prompts of 35,000, which don't fit together": lambda: [chat(words(35_000)) for _ in range(2)],
    "A message of 10 MB, which is refused": lambda: [chat(words(2_500_000))],
    "3,000 tokens with 20 logprobs each": lambda: [chat("Hi", 3000, logprobs=True, top_logprobs=20, temperature=1)],
}


def post(url: str, body: bytes) -> float:
    """The seconds to the response's end."""
    start = time.perf_counter()
    status = _CLIENT.post(f"{url}/chat/completions", content=body).status_code
    if status != (400 if len(body) > _REFUSED_BYTES else 200):
        raise RuntimeError(f"A request of {len(body)} bytes got the status {status}.")
    return time.perf_counter() - start


def alone(url: str, bodies: list[bytes]) -> float:
    with ThreadPoolExecutor() as clients:
        return max(clients.map(lambda body: post(url, body), bodies))


def beside(url: str, bodies: list[bytes]) -> tuple[float, list[float]]:
    """The large request's time, and those of the short ones that were asked meanwhile, 20 ms apart."""
    with ThreadPoolExecutor() as clients:
        large, waits = [clients.submit(post, url, body) for body in bodies], list[float]()
        while not (waits and all(each.done() for each in large)):
            time.sleep(0.02)
            waits.append(post(url, chat("Hi")))
    return max(each.result() for each in large), waits


@contextlib.contextmanager
def tiny_server() -> Iterator[tuple[Endpoint, int]]:
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_model(Path(folder), num_hidden_layers=LAYERS)
        with start_server([str(model), *FLAGS]) as served:
            yield served


def main() -> None:
    rows = []
    with tiny_server() as (endpoint, _):
        url = endpoint.url
        idle = statistics.median(post(url, chat("Hi")) for _ in range(9))
        for name, make in LARGE.items():
            (shared, waits), single = beside(url, make()), alone(url, make())
            times = [f"{seconds:.3f}" for seconds in (single, shared, statistics.median(waits), max(waits))]
            rows.append([name, *times, f"{max(waits) / shared:.1%}"])
    print(f"A short request takes {idle:.3f} s on the idle server.\n")
    print_table(["Seconds", "Alone", "Beside short ones", "A short one, median", "The longest", "Its share"], rows)


if __name__ == "__main__":
    main()
