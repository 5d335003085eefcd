"""Tokens a second of 64 sampled and penalised streams over HTTP, from a model so small that the server is the limit."""

import argparse
import contextlib
import json
import re
import shlex
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.host.load import Clients, post
from benchmarks.suite import print_table
from lookup_server.bench.client import Endpoint
from lookup_server.bench.own_server import run_server, start_server

_FIELDS = {
    "temperature": 0.7,
    "top_p": 0.9,
    "top_k": 40,
    "repetition_penalty": 1.05,
    "ignore_eos": True,
    "stream": True,
    "stream_options": {"include_usage": True},
}
_PROMPT_TOKENS = 32
_READ_SECONDS = 5e-3


def wave(endpoint: Endpoint, streams: int, tokens: int, seed: int) -> tuple[float, float]:
    """Tokens a second until the last answer has been read, and tokens a chunk."""
    prompts = np.random.default_rng(seed).integers(100, 49000, (streams, _PROMPT_TOKENS)).tolist()
    requests = [post({"prompt": prompt, "max_tokens": tokens, "seed": seed, **_FIELDS}) for prompt in prompts]
    answers: list[bytearray] = []
    with Clients(endpoint) as clients:
        start = time.perf_counter()
        for request in requests:
            clients.send(request)
        while len(clients):
            time.sleep(_READ_SECONDS)
            answers += clients.read()
        seconds = time.perf_counter() - start
    received = sum(_completion_tokens(answer) for answer in answers)
    return received / seconds, received / sum(answer.count(b'"finish_reason"') for answer in answers)


def _completion_tokens(answer: bytearray) -> int:
    *_, usage_chunk = re.findall(rb"^data: (\{.*)$", answer, re.MULTILINE)
    return int(json.loads(usage_chunk)["usage"]["completion_tokens"])


@contextlib.contextmanager
def _serving(server: str | None, model: str) -> Iterator[Endpoint]:
    if server and server.startswith("http://"):
        yield Endpoint(server)
    else:
        running = run_server([*shlex.split(server), model]) if server else start_server([model, "--device", "cpu"])
        with running as (endpoint, _):
            yield endpoint


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "servers",
        nargs="*",
        help="URLs, or commands that take the model as their last argument. They race this checkout's server.",
    )
    parser.add_argument("--model", help="Default: a random Llama of one layer.")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=256, help="of each answer")
    parser.add_argument("--rounds", type=int, default=5, help="after one to warm up")
    options = parser.parse_args(arguments)
    with contextlib.ExitStack() as stack:
        model = options.model
        if not model:
            from benchmarks.tiny import write_tiny_model  # It imports transformers, which takes seconds.

            model = str(write_tiny_model(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        endpoints = [stack.enter_context(_serving(server, model)) for server in [None, *options.servers]]
        waves: list[list[tuple[float, float]]] = [[] for _ in endpoints]
        for seed in range(1 + options.rounds):
            for endpoint, results in zip(endpoints, waves, strict=True):
                results.append(wave(endpoint, options.streams, options.tokens, seed))
    rows = []
    for name, results in zip(["this checkout", *options.servers], waves, strict=True):
        rates, per_chunk = zip(*results[1:], strict=True)
        figures = [f"{pick(rates):.0f}" for pick in (statistics.median, min, max)]
        rows.append([name, *figures, f"{statistics.median(per_chunk):.2f}"])
    print_table(["Server", "Tokens/s, median", "Slowest round", "Fastest round", "Tokens a chunk"], rows)


if __name__ == "__main__":
    main()
