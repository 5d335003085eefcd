"""How each peer is started, and how the servers that are not being timed are kept off the cores."""

import contextlib
import json
import os
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import psutil

from lookup_server.bench.client import Endpoint, UnreachableError
from lookup_server.bench.entrant import Entrant

# A peer's name starts with its program's.
LLAMA = "llama-server"
IK = "ik_llama.cpp"
TRANSFORMERS = "transformers"
PLAIN = (f"{LLAMA} plain", f"{IK} plain")
# Python's arguments. Without -P, transformers would import the kernels.py beside the script as its own package.
GENERATE_SERVER = ("-P", str(Path(__file__).with_name("generate_server.py")))
_START_SECONDS = 600
_EXIT_SECONDS = 5
_SETTLE_SECONDS = 0.02  # for a server's timers to catch up after a pause, and for it to tidy up after an answer


@dataclass(frozen=True)
class Peer:
    name: str
    command: tuple[str, ...]  # without --port. Peers with the same one share a process.
    parts: tuple[str, ...]  # where it races
    body: dict[str, Any] = field(default_factory=dict)
    to_the_limit: dict[str, Any] = field(default_factory=dict)
    when_warm: dict[str, Any] = field(default_factory=dict)
    remembers: bool = False
    needs_draft_model: bool = False
    saves_slots: bool = False

    def entrant(self, endpoint: Endpoint, model: str, sampling: Mapping[str, Any]) -> Entrant:
        body = {"model": model, **self.body, **sampling}
        return Entrant(self.name, endpoint, body, self.to_the_limit, remembers=self.remembers, when_warm=self.when_warm)


@dataclass(frozen=True)
class GgufSetup:
    """What llama-server and its fork have in common. Each of their settings has a process of its own."""

    gguf: str = ""
    draft_model: str = ""
    threads: int = 1
    context: Mapping[str, int] = field(default_factory=dict)  # the tokens that one request of each part may need
    at_once: int = 1
    slot_folder: str = ""  # where the settings pass a prompt's KV to each other, if they do
    in_agent: Collection[str] | None = None  # the names of those in the agent's workload, if they were chosen

    def peer(
        self, name: str, program: str, flags: str, parts: tuple[str, ...] = ("decode",), drafts: bool = False
    ) -> Peer:
        slots = self.at_once if "concurrency" in parts else 1
        if self.in_agent is not None:
            parts = (*(part for part in parts if part != "agent"), *["agent"] * (name in self.in_agent))
        # Memory is compared with the plain settings', so they always have room for the agent's conversation.
        sized_for = (*parts, "agent") if name in PLAIN else parts
        tokens = slots * max(self.context.get(part, 0) for part in sized_for)
        saves_slots = bool(self.slot_folder) and "decode" in parts and not drafts
        slot_flags = ("--slot-save-path", self.slot_folder) if saves_slots else ()
        common = f"--host 127.0.0.1 --cache-ram 0 -t {self.threads} -np {slots} -c {tokens}"
        draft_flags = ("-md", self.draft_model) if drafts else ()
        return Peer(
            name,
            (program, "-m", self.gguf, *draft_flags, *slot_flags, *common.split(), *flags.split()),
            parts,
            body={"cache_prompt": False, "repeat_penalty": 1.0},  # The file may name a penalty.
            to_the_limit={"ignore_eos": True},
            when_warm={"cache_prompt": True},
            needs_draft_model=drafts,
            saves_slots=saves_slots,
        )


def llama_peers(program: str, setup: GgufSetup) -> dict[str, Peer]:
    """The table of `mod` outlives a request and can't be emptied, so it races only where no prompt is asked twice."""

    def llama(setting: str, flags: str = "", **others: Any) -> Peer:
        return setup.peer(f"{LLAMA} {setting}", program, f"--offline --no-ui --fit off {flags}", **others)

    short = "--spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7"
    length = "--spec-draft-n-max 3"
    return {
        "llama": llama("plain", parts=("decode", "first-token", "agent")),
        "llama-mod": llama("mod", "--spec-default"),
        "llama-simple": llama("simple", "--spec-type ngram-simple"),
        "llama-short": llama("short", f"--spec-type ngram-simple {short}", parts=("decode", "agent")),
        "llama-model": llama("model", f"--spec-type draft-simple {length}", drafts=True),
        "llama-both": llama("both", f"--spec-type ngram-simple,draft-simple {short} {length}", drafts=True),
        "llama-batching": llama("batching", parts=("concurrency",)),
    }


def ik_peers(program: str, setup: GgufSetup) -> dict[str, Peer]:
    """The tree of `suffix` outlives a request too. `-rtr` repacks the weights for the processor.

    Without `--jinja` it would use a chat template of its own, and so answer other prompts than the rest.
    """

    def ik(setting: str, flags: str = "", **others: Any) -> Peer:
        return setup.peer(f"{IK} {setting}", program, f"--webui none --log-disable --jinja -rtr {flags}", **others)

    short = "--spec-type ngram-simple:n_max=7,ngram_size_n=3,ngram_size_m=7"
    model = "--spec-type draft:n_max=3,p_min=0.5"
    return {
        "ik": ik("plain", parts=("decode", "first-token", "agent")),
        "ik-suffix": ik("suffix", "--spec-type suffix:n_max=16", parts=("decode", "agent")),
        "ik-short": ik("short", short, parts=("decode", "agent")),
        "ik-model": ik("model", model, drafts=True),
        "ik-both": ik("both", f"{short} {model}", drafts=True),
        "ik-batching": ik("batching", parts=("concurrency",)),
    }


def transformers_peers(python: str, model: str, dtype: str) -> dict[str, Peer]:
    generate = (python, *GENERATE_SERVER, model, "--dtype", dtype)
    flags = ("--host=127.0.0.1", "--device=cpu", "--dtype", dtype)
    serve = (python, "-m", "transformers.cli.transformers", "serve", model, *flags)
    # Left alone, it takes nearly all free memory for its cache.
    batching = ("--continuous-batching", "--cb-num-blocks=64", "--cb-max-batch-tokens=1024")
    return {
        "transformers": Peer(TRANSFORMERS, generate, ("decode", "first-token")),
        "transformers-lookup": Peer(
            f"{TRANSFORMERS}, lookup 10", generate, ("decode",), {"prompt_lookup_num_tokens": 10}
        ),
        "transformers-serve": Peer(f"{TRANSFORMERS} serve", serve, ("first-token",)),
        "transformers-batching": Peer(
            f"{TRANSFORMERS} serve, batching",
            (*serve, *batching),
            ("first-token", "concurrency"),
            to_the_limit={"generation_config": json.dumps({"eos_token_id": -1})},
            remembers=True,
        ),
    }


def environment(threads: int) -> dict[str, str]:
    return {**os.environ, "OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}


class Servers(contextlib.ExitStack):
    """Each server is suspended outside its own turn, because an idle one may still poll or spin."""

    def __init__(self, threads: int) -> None:
        super().__init__()
        self._threads = threads
        self._processes: dict[Endpoint, list[psutil.Process]] = {}
        self.resident: dict[str, list[int]] = {}  # by entrant: its server's bytes after each of its turns
        self.peak: dict[str, int] = {}  # by entrant: the most that its server has held at any time
        self.failures: list[str] = []  # of the peers that did not start
        self.died: list[str] = []  # the names of the entrants whose server was lost in a turn
        self._launched: dict[Endpoint, tuple[subprocess.Popen[bytes], IO[str]]] = {}

    def adopt(self, endpoint: Endpoint, pid: int) -> None:
        self._processes[endpoint] = _family(pid)
        self.callback(self._each, endpoint, "resume")  # or it could not be terminated
        self._each(endpoint, "suspend")

    def start(self, peers: list[Peer], model: str, sampling: Mapping[str, Any]) -> list[Entrant]:
        """They all load at once. One that does not start is left out, and named in `failures`."""
        names = {peer.command: peer.name for peer in reversed(peers)}
        with contextlib.ExitStack() as held:  # so that no two get the same port
            ports = [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in names]
        launched = {command: self._launch(command, port) for command, port in zip(names, ports, strict=True)}
        deadline = time.monotonic() + _START_SECONDS
        for command, endpoint in launched.items():
            process, log = self._launched[endpoint]
            while not (ready := endpoint.is_ready()) and process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.05)
            if ready:
                self.adopt(endpoint, process.pid)
            else:
                _kill(process)
                self.failures.append(f"{names[command]} did not start. Its log ends:\n{_end_of(log)}")
        started = [peer for peer in peers if launched[peer.command] in self._processes]
        return [peer.entrant(launched[peer.command], model, sampling) for peer in started]

    @contextlib.contextmanager
    def awake(self, entrant: Entrant) -> Iterator[None]:
        self._each(entrant.endpoint, "resume")
        time.sleep(_SETTLE_SECONDS)
        try:
            yield
        except UnreachableError as error:
            self.died.append(entrant.name)
            raise UnreachableError(self._cause_of_death(entrant.endpoint) or str(error)) from error
        finally:
            time.sleep(_SETTLE_SECONDS)
            self._each(entrant.endpoint, "suspend")
            resident = sum(memory.rss for memory in self._each(entrant.endpoint, "memory_info"))
            self.resident.setdefault(entrant.name, []).append(resident)
            peak = sum(_peak_bytes(process.pid) for process in self._processes[entrant.endpoint])
            self.peak[entrant.name] = max(self.peak.get(entrant.name, 0), peak, resident)

    def _cause_of_death(self, endpoint: Endpoint) -> str | None:
        with contextlib.suppress(KeyError, subprocess.TimeoutExpired):
            process, log = self._launched[endpoint]
            return f"It died with status {process.wait(_EXIT_SECONDS)}. Its log ends:\n{_end_of(log)}"
        return None

    def _launch(self, command: tuple[str, ...], port: int) -> Endpoint:
        log = self.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        process = subprocess.Popen(
            [*command, "--port", str(port)], stdout=log, stderr=log, env=environment(self._threads)
        )
        self.callback(_kill, process)
        endpoint = Endpoint(f"http://127.0.0.1:{port}/v1")
        self._launched[endpoint] = process, log
        return endpoint

    def _each(self, endpoint: Endpoint, action: str) -> list[Any]:
        answers = []
        for process in self._processes[endpoint]:
            with contextlib.suppress(psutil.NoSuchProcess):
                answers.append(getattr(process, action)())
        return answers


def _end_of(log: IO[str]) -> str:
    log.seek(0)
    return log.read()[-2000:]


def _peak_bytes(pid: int) -> int:
    """Linux's high-water mark of resident memory. It is 0 on other systems, and for a process that has ended."""
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return 1024 * int(found[1])
    return 0


def _family(pid: int) -> list[psutil.Process]:
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def _kill(process: subprocess.Popen[bytes]) -> None:
    for member in _family(process.pid) if process.poll() is None else ():
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
