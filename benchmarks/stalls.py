"""A short request's time to its first token, beside loads that are costly outside the model.

Run with `python -m benchmarks.stalls`. The goal is three times its time alone plus one second.
"""

import contextlib
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx2

from benchmarks.fairness import chat, words
from benchmarks.suite import print_table
from benchmarks.tiny import TOKENIZER
from lookup_server.bench.own_server import start_server

_PAUSE_SECONDS = 0.05
_WATCH_SECONDS = 6.0  # after a load's clients have left, or for a load that has none
_HANG_UP_SECONDS = 1.0
_CLIENT = httpx2.Client(timeout=600, trust_env=False)

Load = Callable[[str], object]  # It returns when it is over.


def post_all(url: str, bodies: list[bytes], timeout: float = 600) -> None:
    def post(body: bytes) -> None:
        with contextlib.suppress(httpx2.ReadTimeout):
            _CLIENT.post(url, content=body, timeout=timeout).raise_for_status()

    with ThreadPoolExecutor(len(bodies)) as clients:
        list(clients.map(post, bodies))


def abandoned_tools(url: str) -> None:
    def tool(number: int) -> dict[str, Any]:
        password = {"type": "string", "pattern": "^(?=.*[A-Z]).{8,}$"}
        parameters = {"type": "object", "properties": {f"p{number}_{place}": password for place in range(10)}}
        return {"type": "function", "function": {"name": f"f{number}", "parameters": parameters}}

    body = chat("Hi", tools=[tool(number) for number in range(20)], tool_choice="required", truncate_prompt_tokens=16)
    post_all(f"{url}/chat/completions", [body] * 16, _HANG_UP_SECONDS)
    time.sleep(_WATCH_SECONDS)


def long_constant(url: str) -> None:
    schema = {"const": "lorem ipsum " * 5000}
    post_all(f"{url}/chat/completions", [chat("Hi", 16, guided_json=schema, n=32, temperature=1, ignore_eos=False)])


def near_stops(url: str) -> None:
    stops = [f"{'a' * 1020}{number:04}" for number in range(64)]
    body = chat("Hi", 300, stop=stops, guided_regex="a{3000}", ignore_eos=False)
    post_all(f"{url}/chat/completions", [body])


def truncated_prompts(url: str) -> None:
    body = {"prompt": [words(100_000) for _ in range(16)], "truncate_prompt_tokens": 8, "max_tokens": 1}
    post_all(f"{url}/completions", [json.dumps(body).encode()])


def first_start(url: str) -> None:
    time.sleep(3 * _WATCH_SECONDS)


def short() -> bytes:
    return chat("Hi")


def large() -> bytes:
    """Padded, since the model's context is far shorter."""
    return short().ljust(1_100_000)


# The load, the request that is timed beside it, and the pause between two of those.
CASES: dict[str, tuple[Load, Callable[[], bytes], float]] = {
    "16 clients send 20 tools with look-ahead patterns, and hang up": (abandoned_tools, short, _PAUSE_SECONDS),
    "32 choices of a 60 KB `const`": (long_constant, short, _PAUSE_SECONDS),
    "64 stop strings of 1,024 characters, nearly matched": (near_stops, short, _PAUSE_SECONDS),
    "16 prompts of 400 KB, truncated": (truncated_prompts, short, _PAUSE_SECONDS),
    "The same, and the timed request is padded to 1.1 MB": (truncated_prompts, large, _PAUSE_SECONDS),
    "A first start, which fills the bigram table": (first_start, short, 3.0),
}


def first_token_seconds(url: str, body: bytes) -> float:
    start = time.perf_counter()
    _CLIENT.post(f"{url}/chat/completions", content=body).raise_for_status()
    return time.perf_counter() - start


def waits_beside(url: str, load: Load, make_body: Callable[[], bytes], pause: float) -> list[float]:
    with ThreadPoolExecutor(1) as client:
        running = client.submit(load, url)
        waits: list[float] = []
        while not (waits and running.done()):
            time.sleep(pause)
            waits.append(first_token_seconds(url, make_body()))
        running.result()
    return waits


@contextlib.contextmanager
def server_with_no_bigram_table_yet() -> Iterator[str]:
    """A table is found by the times of its model's files, so a fresh copy has none."""
    from huggingface_hub import snapshot_download

    files = Path(snapshot_download(TOKENIZER, allow_patterns=["*.json", "*.safetensors"]))
    with tempfile.TemporaryDirectory() as folder:
        for file in files.glob("*.*"):
            Path(folder, file.name).write_bytes(file.read_bytes())
        with start_server([folder, "--device=cpu"]) as (endpoint, _):
            yield endpoint.url


def main() -> None:
    rows = []
    with server_with_no_bigram_table_yet() as url:
        for name, (load, make_body, pause) in CASES.items():
            alone = statistics.median(first_token_seconds(url, make_body()) for _ in range(5))
            waits = waits_beside(url, load, make_body, pause)
            figures = (alone, statistics.median(waits), max(waits), 3 * alone + 1)
            rows.append([name, *(f"{seconds:.2f}" for seconds in figures)])
    print_table(["Seconds to the first token", "Alone", "Beside it, median", "The longest", "The goal"], rows)


if __name__ == "__main__":
    main()
