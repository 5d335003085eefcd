"""How each peer is started, and how the servers that are not being timed are kept off the cores."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from lookup import LoadError
from lookup_server.bench.client import Endpoint
from lookup_server.bench.entrant import Entrant

GENERATE_SERVER = str(Path(__file__).with_name("generate_server.py"))
CONTEXT = 2048
_START_SECONDS = 600
_SETTLE_SECONDS = 0.1  # for a server's timers to catch up after a pause, and for it to tidy up after an answer


@dataclass(frozen=True)
class Peer:
    name: str
    arguments: tuple[str, ...]  # of its Python, without --port. Peers with the same ones share a process.
    parts: tuple[str, ...]  # where it races
    body: dict[str, Any] = field(default_factory=dict)
    to_the_limit: dict[str, Any] = field(default_factory=dict)
    remembers: bool = True
    quantized: bool = False


def describe_peers(model: str, f16: str, q8: str, dtype: str, threads: int) -> dict[str, Peer]:
    def llama(name: str, file: str, parts: tuple[str, ...], draft: int = 0, quantized: bool = False) -> Peer:
        server = f"-m llama_cpp.server --host 127.0.0.1 --n_ctx {CONTEXT} --verbose false --interrupt_requests false"
        drafting = f"--draft_model prompt-lookup-decoding --draft_model_num_pred_tokens {draft}"
        flags = (
            f"{server} --n_threads {threads} --n_threads_batch {threads} {drafting if draft else '--logits_all false'}"
        )
        return Peer(name, (*flags.split(), "--model", file), parts, {"repeat_penalty": 1.0}, quantized=quantized)

    generate = (GENERATE_SERVER, model, "--dtype", dtype)
    serve = (
        "-m",
        "transformers.cli.transformers",
        "serve",
        model,
        "--host=127.0.0.1",
        "--device=cpu",
        "--dtype",
        dtype,
    )
    # Left alone, it takes nearly all free memory for its cache.
    batching = ("--continuous-batching", "--cb-num-blocks=64", "--cb-max-batch-tokens=1024")
    no_end = {"generation_config": json.dumps({"eos_token_id": -1})}
    return {
        "llama": llama("llama.cpp F16", f16, ("decode", "first-token")),
        "llama-lookup10": llama("llama.cpp F16, lookup 10", f16, ("decode",), draft=10),
        "llama-lookup2": llama("llama.cpp F16, lookup 2", f16, ("decode",), draft=2),
        "llama-q8": llama("llama.cpp Q8_0", q8, ("decode",), quantized=True),
        "transformers": Peer("transformers", generate, ("decode", "first-token"), remembers=False),
        "transformers-lookup": Peer(
            "transformers, lookup 10", generate, ("decode",), {"prompt_lookup_num_tokens": 10}, remembers=False
        ),
        "transformers-serve": Peer("transformers serve", serve, ("first-token",), remembers=False),
        "transformers-batching": Peer(
            "transformers serve, batching", (*serve, *batching), ("first-token", "concurrency"), to_the_limit=no_end
        ),
    }


def environment(threads: int) -> dict[str, str]:
    return {**os.environ, "OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}


class Servers(contextlib.ExitStack):
    """Each server is suspended outside its own turn, because an idle one may still poll or spin."""

    def __init__(self, python: str, threads: int) -> None:
        super().__init__()
        self._python, self._threads = python, threads
        self._endpoints: dict[tuple[str, ...], Endpoint] = {}
        self._processes: dict[Endpoint, list[psutil.Process]] = {}

    def adopt(self, endpoint: Endpoint, pid: int) -> None:
        self._processes[endpoint] = _family(pid)
        self.callback(self._each, endpoint, "resume")  # or it could not be terminated
        self._each(endpoint, "suspend")

    def start(self, peer: Peer, model: str) -> Entrant:
        if peer.arguments not in self._endpoints:
            self._endpoints[peer.arguments] = self._launch(peer)
        body = {"model": model, **peer.body}
        return Entrant(peer.name, self._endpoints[peer.arguments], body, peer.to_the_limit, remembers=peer.remembers)

    @contextlib.contextmanager
    def awake(self, entrant: Entrant) -> Iterator[None]:
        self._each(entrant.endpoint, "resume")
        time.sleep(_SETTLE_SECONDS)
        try:
            yield
        finally:
            time.sleep(_SETTLE_SECONDS)
            self._each(entrant.endpoint, "suspend")

    def _launch(self, peer: Peer) -> Endpoint:
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        log = self.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        command = [self._python, *peer.arguments, "--port", str(port)]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment(self._threads))
        self.callback(_kill, process)
        deadline = time.monotonic() + _START_SECONDS
        while not _listening(port):
            if process.poll() is not None or time.monotonic() > deadline:
                log.seek(0)
                raise LoadError(f"{peer.name} did not start. Its log ends:\n{log.read()[-2000:]}")
            time.sleep(0.2)
        self.adopt(endpoint := Endpoint(f"http://127.0.0.1:{port}/v1"), process.pid)
        return endpoint

    def _each(self, endpoint: Endpoint, action: str) -> None:
        for process in self._processes[endpoint]:
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(process, action)()


def _family(pid: int) -> list[psutil.Process]:
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def _kill(process: subprocess.Popen[bytes]) -> None:
    for member in _family(process.pid) if process.poll() is None else ():
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
